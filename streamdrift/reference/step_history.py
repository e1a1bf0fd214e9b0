"""The steps of a reference period, accumulated in bounded memory until the period ends."""

from dataclasses import dataclass, field

import numpy as np

from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.reference import StepHistoryV2
from streamdrift.sketches.steps import StepBatch

# The memory budget in summary cells (blocks times slots): 38 MB.
_MAX_CELL_COUNT = 4_700_000
# The bounds on the capacity in blocks, which apply to the widest and the narrowest summaries.
_MIN_BLOCK_CAPACITY = 512
_MAX_BLOCK_CAPACITY = 8192
# A full page is immutable, so a snapshot does not write it again.
_BLOCKS_PER_PAGE = 64


@stored_as(StepHistoryV2)
@dataclass
class StepHistory:
    """Blocks, each the sum of ``steps_per_block`` consecutive steps, stored in pages.

    At capacity, adjacent blocks are merged and ``steps_per_block`` doubles.
    """

    pages: list[StepBatch] = field(default_factory=list)
    steps_per_block: int = 1
    step_count: int = 0
    event_count: int = 0

    def add(self, steps: StepBatch) -> None:
        """Append ``steps``, which must follow all earlier ones in time."""
        slot_count = steps.summaries.shape[1]
        block_capacity = int(np.clip(_MAX_CELL_COUNT // slot_count, _MIN_BLOCK_CAPACITY, _MAX_BLOCK_CAPACITY))
        # Pages are merged in twos, so the capacity is an even number of pages.
        block_capacity -= block_capacity % (2 * _BLOCKS_PER_PAGE)
        for step_index in range(len(steps)):
            if self.step_count == block_capacity * self.steps_per_block:
                self._merge_adjacent_blocks()
            page_index, row = divmod(self.step_count // self.steps_per_block, _BLOCKS_PER_PAGE)
            if page_index == len(self.pages):
                if self.pages:
                    self.pages[-1].summaries.flags.writeable = False
                self.pages.append(StepBatch.zeros(_BLOCKS_PER_PAGE, slot_count))
            page = self.pages[page_index]
            page.summaries[row] += steps.summaries[step_index]
            page.calendar_terms[row] += steps.calendar_terms[step_index]
            page.start_times[row] = min(page.start_times[row], steps.start_times[step_index])
            page.end_times[row] = steps.end_times[step_index]
            self.step_count += 1
        self.event_count += int(steps.event_counts.sum())

    def drain_blocks(self) -> StepBatch:
        """Return the complete blocks, and release all pages."""
        blocks = _concatenate_pages(self.pages)
        self.pages = []
        return blocks[: self.step_count // self.steps_per_block]

    def _merge_adjacent_blocks(self) -> None:
        old_pages = self.pages
        self.pages = []
        self.steps_per_block *= 2
        while old_pages:
            blocks = _concatenate_pages(old_pages[:2])
            # Dropping the old pages as they are merged bounds the peak memory.
            old_pages = old_pages[2:]
            earlier = blocks[::2]
            later = blocks[1::2]
            merged = StepBatch(
                earlier.summaries + later.summaries,
                earlier.calendar_terms + later.calendar_terms,
                earlier.start_times.copy(),
                later.end_times.copy(),
            )
            self.pages.append(merged)


def _concatenate_pages(pages: list[StepBatch]) -> StepBatch:
    return StepBatch(
        np.concatenate([page.summaries for page in pages]),
        np.concatenate([page.calendar_terms for page in pages]),
        np.concatenate([page.start_times for page in pages]),
        np.concatenate([page.end_times for page in pages]),
    )
