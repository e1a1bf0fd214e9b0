"""Stores the row sample of the last weeks, and downsamples it with age.

=====================================  ==========================================================
rows before                            are limited to the smallest hashes
=====================================  ==========================================================
the previous bucket of ten minutes     ``max_hourly_rows`` per ten minutes
the previous hour                      ``max_hourly_rows`` per hour
the previous day (UTC)                 ``max_daily_rows`` per day, in one read-only block
=====================================  ==========================================================

A query names the event time that it is made at, and these limits are applied as of that time. So its result
does not depend on how far a batch reaches beyond it, or on when the store was last compacted.
Times and durations are integer microseconds.
"""

from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from streamdrift.arrays import find_run_boundaries
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.sketches import SampleStoreStateV2
from streamdrift.sketches.row_sample import RowSample, mix_bits
from streamdrift.sketches.sample_spec import DENSE_BUCKET_DURATION, SAMPLE_TUNING, SampleSpec
from streamdrift.times import DAY, HOUR, MAX_TIMESTAMP, MIN_TIMESTAMP, WEEK

# A slow stream keeps more than ``min_history_days``, up to this many days that have events.
_MAX_HISTORY_DAYS = 56
_SEED_DURATION = 4 * WEEK
# Blocks are merged up to this size, so that a checkpoint neither lists many nor rewrites a large one.
_TARGET_BLOCK_BYTES = 256 << 10


@stored_as(SampleStoreStateV2)
@dataclass
class SampleStoreState:
    seed: RowSample = field(default_factory=RowSample.create_empty)  # of the reference
    day_blocks: list[RowSample] = field(default_factory=list)  # one for each complete day, oldest first
    recent_blocks: list[RowSample] = field(default_factory=list)  # the later rows
    compacted_at: int = MIN_TIMESTAMP


class SampleStore:
    """The sampled rows of one spec. It updates ``state`` in place."""

    def __init__(self, spec: SampleSpec, state: SampleStoreState) -> None:
        self.spec = spec
        self._state = state
        for block in (state.seed, *state.day_blocks, *state.recent_blocks):
            block.set_read_only()

    @property
    def seed(self) -> RowSample:
        """A small sample of the reference's last weeks; see ``create_seed``. It may be empty."""
        seed = self._state.seed
        return self._add_category_names(seed if len(seed) else RowSample.create_empty(len(self.spec.columns)))

    @property
    def nbytes(self) -> int:
        state = self._state
        return sum(block.nbytes for block in (state.seed, *state.day_blocks, *state.recent_blocks))

    def add_rows(self, rows: RowSample) -> None:
        """Add the merged sample of complete panes."""
        if not len(rows):
            return
        blocks = self._state.recent_blocks
        blocks.append(rows.copy_read_only())
        while len(blocks) > 1 and blocks[-2].nbytes < min(2 * blocks[-1].nbytes, _TARGET_BLOCK_BYTES):
            blocks[-2:] = [RowSample.merge(blocks[-2:]).set_read_only()]

    def get_rows(self, start_time: int, end_time: int, as_of: int | None = None) -> RowSample:
        """Return the rows in ``[start_time, end_time)`` that the store holds at the event time ``as_of``.

        ``as_of`` defaults to ``end_time``. The result is independent of batching if ``as_of`` is not before
        the last ``compact_blocks``, which is so for any time in the panes that are being processed.
        """
        as_of = end_time if as_of is None else as_of
        new_day_blocks, recent_rows = self._downsample_recent_rows(as_of)
        blocks = [*self._select_retained_days(new_day_blocks), recent_rows]
        parts = (block.select_time_range(start_time, end_time) for block in blocks)
        return self._add_category_names(RowSample.merge(parts, len(self.spec.columns)))

    def compact_blocks(self, time: int) -> None:
        """Free the rows that no query as of ``time`` or later can return."""
        state = self._state
        if time // DENSE_BUCKET_DURATION <= state.compacted_at // DENSE_BUCKET_DURATION:
            return
        is_same_day = time // DAY == state.compacted_at // DAY
        block_sizes = [block.nbytes for block in state.recent_blocks]
        # Waiting until the blocks have grown by half keeps the amortized cost linear.
        if not block_sizes or (is_same_day and sum(block_sizes[1:]) < block_sizes[0] / 2):
            return
        new_day_blocks, recent_rows = self._downsample_recent_rows(time)
        state.day_blocks = self._select_retained_days([block.copy_read_only() for block in new_day_blocks])
        state.recent_blocks = [recent_rows.copy_read_only()]
        state.compacted_at = time

    def create_seed(self, end_time: int) -> RowSample:
        """Return a small sample of the weeks before ``end_time``, which a reference file may hold.

        It has no ids, positions, entities or category names, and its hashes are unrelated to the ids.
        The values of sensitive features are NaN.
        """
        rows = self.get_rows(MIN_TIMESTAMP, end_time)
        if len(rows):
            rows = rows.select_time_range(int(rows.times[-1]) - _SEED_DURATION, MAX_TIMESTAMP)
        rows = rows.select_bottom_k(self.spec.max_seed_rows)
        hashes = mix_bits(np.arange(len(rows)))
        is_sensitive = [column.feature in self.spec.sensitive_features for column in self.spec.columns]
        values = np.where(is_sensitive, np.float32(np.nan), rows.values)
        seed = RowSample(rows.times, hashes, values, rows.predictions, np.zeros_like(hashes), {})
        return replace(seed, model_versions=rows.model_versions).sort_rows().copy_read_only()

    def set_seed(self, seed: RowSample) -> None:
        self._state.seed = seed

    def _downsample_recent_rows(self, as_of: int) -> tuple[list[RowSample], RowSample]:
        """Return the recent blocks' rows before ``as_of``: the blocks of complete days, and the rest."""
        spec = self.spec
        remaining = RowSample.merge(
            block.select_time_range(MIN_TIMESTAMP, as_of) for block in self._state.recent_blocks
        )
        tiers = []
        for duration, max_row_count in (
            (DENSE_BUCKET_DURATION, spec.max_hourly_rows),
            (HOUR, spec.max_hourly_rows),
            (DAY, spec.max_daily_rows),
        ):
            cutoff_time = max(as_of - as_of % duration - duration, MIN_TIMESTAMP)
            tiers.append(remaining.select_time_range(cutoff_time, MAX_TIMESTAMP))
            remaining = remaining.select_time_range(MIN_TIMESTAMP, cutoff_time)
            remaining = remaining.select_bottom_k(max_row_count, duration)
        remaining = replace(remaining, category_names={})
        boundaries = find_run_boundaries(remaining.times // DAY)
        day_blocks = [remaining.take(slice(start, stop)) for start, stop in pairwise(boundaries)]
        return day_blocks, RowSample.merge(reversed(tiers)).prune_category_names(spec.columns)

    def _select_retained_days(self, new_day_blocks: list[RowSample]) -> list[RowSample]:
        """Return the newest of the stored and the new day blocks that fit the limits."""
        blocks = [*self._state.day_blocks, *new_day_blocks][-_MAX_HISTORY_DAYS:]
        row_counts = np.cumsum([len(block) for block in reversed(blocks)])
        max_row_count = SAMPLE_TUNING.min_history_days * self.spec.max_daily_rows
        return blocks[np.count_nonzero(row_counts > max_row_count) :]

    def _add_category_names(self, rows: RowSample) -> RowSample:
        return replace(rows, category_names=rows.category_names | self.spec.reference_category_names)
