"""Steps, the unit of sequential testing: runs of complete panes with at least ``MIN_STEP_EVENTS`` events.

A step is normally one pane. At low traffic it spans as many panes as it needs, so an empty or very small
window is never tested, and a gap of any duration has no cost. Times are integer microseconds.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from streamdrift.arrays import IntArray, find_run_boundaries
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.sketches import StepAssemblerV2, StepBatchV2
from streamdrift.sketches.calendar_terms import TERM_COUNT, get_calendar_terms, get_time_of_week_indices
from streamdrift.sketches.slots import (
    BIN_COUNT,
    EVENT_COUNT_SLOT,
    LOG_COUNT_SLOT,
    LOG_SQUARE_SUM_SLOT,
    LOG_SUM_SLOT,
    STUCK_COUNT_SLOT,
)
from streamdrift.sketches.summaries import CompletePanes
from streamdrift.times import MAX_TIMESTAMP

MIN_STEP_EVENTS = 16

# Summary cells (steps times slots) in one batch, so that the batch stays in the CPU cache.
_BATCH_CELL_COUNT = 1 << 18
_MIN_BATCH_PANES = 8


@stored_as(StepBatchV2)
@dataclass(frozen=True)
class StepBatch:
    """Consecutive steps, in time order."""

    summaries: IntArray  # [step, slot]
    calendar_terms: IntArray  # [step, term] summed over the step's events
    start_times: IntArray  # [step]
    end_times: IntArray  # [step]

    @classmethod
    def zeros(cls, step_count: int, slot_count: int) -> Self:
        """Return empty steps, whose start and end times are MAX_TIMESTAMP."""
        summaries = np.zeros((step_count, slot_count), np.int64)
        calendar_terms = np.zeros((step_count, TERM_COUNT), np.int64)
        start_times, end_times = np.full((2, step_count), MAX_TIMESTAMP)
        return cls(summaries, calendar_terms, start_times, end_times)

    def __len__(self) -> int:
        return len(self.summaries)

    def __getitem__(self, rows: slice | IntArray) -> StepBatch:
        return StepBatch(
            self.summaries[rows], self.calendar_terms[rows], self.start_times[rows], self.end_times[rows]
        )

    @property
    def event_counts(self) -> IntArray:
        return self.summaries[:, EVENT_COUNT_SLOT]


def fill_stuck_counts(series_summaries: IntArray) -> None:
    """Set STUCK_COUNT_SLOT in ``series_summaries`` [step, series, slot of the series].

    A series is stuck in a step if all its values have the same bin and the same log magnitude.
    """
    log_counts = series_summaries[..., LOG_COUNT_SLOT]
    log_sums = series_summaries[..., LOG_SUM_SLOT]
    log_means = log_sums // np.maximum(log_counts, 1)
    has_zero_variance = log_sums * log_means == series_summaries[..., LOG_SQUARE_SUM_SLOT]
    is_candidate = (log_counts >= MIN_STEP_EVENTS) & has_zero_variance
    value_counts = log_counts[is_candidate]
    max_bin_counts = series_summaries[is_candidate, :BIN_COUNT].max(axis=1, initial=0)
    series_summaries[is_candidate, STUCK_COUNT_SLOT] = value_counts * (max_bin_counts == value_counts)


@stored_as(StepAssemblerV2)
@dataclass
class StepAssembler:
    """Groups panes into steps, and buffers the step that has too few events so far."""

    pane_duration: int
    timezone: str
    partial_step: StepBatch  # of length 1

    @classmethod
    def create(cls, pane_duration: int, timezone: str, slot_count: int) -> Self:
        return cls(pane_duration, timezone, StepBatch.zeros(1, slot_count))

    def assemble_steps(self, panes: CompletePanes) -> Iterator[StepBatch]:
        """Consume ``panes``, and yield the steps that they complete, in non-empty batches."""
        panes_per_batch = max(_MIN_BATCH_PANES, _BATCH_CELL_COUNT // self.partial_step.summaries.shape[1])
        for first_index in range(0, len(panes), panes_per_batch):
            start_times = panes.start_times[first_index : first_index + panes_per_batch]
            steps = self._assemble_batch(panes.select_time_range(start_times[0], start_times[-1] + 1))
            if len(steps):
                yield steps

    def _assemble_batch(self, panes: CompletePanes) -> StepBatch:
        step_indices = np.empty(len(panes), np.int64)  # [pane]
        complete_step_count = 0
        pending_event_count = int(self.partial_step.event_counts[0])
        for pane_index, event_count in enumerate(panes.event_counts.tolist()):
            step_indices[pane_index] = complete_step_count
            pending_event_count += event_count
            if pending_event_count >= MIN_STEP_EVENTS:
                complete_step_count += 1
                pending_event_count = 0

        # The first row continues the partial step, and the last row becomes the next partial step.
        steps = StepBatch.zeros(complete_step_count + 1, self.partial_step.summaries.shape[1])
        steps.summaries[0] = self.partial_step.summaries[0]
        steps.calendar_terms[0] = self.partial_step.calendar_terms[0]
        panes.accumulate_into(steps.summaries, step_indices)

        midpoints = panes.start_times + self.pane_duration // 2
        pane_terms = get_calendar_terms()[get_time_of_week_indices(midpoints, self.timezone)]
        term_sums = pane_terms * panes.event_counts[:, None]
        first_pane_indices = find_run_boundaries(step_indices)[:-1]
        steps.calendar_terms[: len(first_pane_indices)] += np.add.reduceat(term_sums, first_pane_indices)
        steps.start_times[: len(first_pane_indices)] = panes.start_times[first_pane_indices]
        steps.start_times[0] = min(steps.start_times[0], self.partial_step.start_times[0])
        steps.end_times[step_indices] = panes.start_times + self.pane_duration

        # Indexing with an array copies the row, so the state does not keep the batch alive.
        self.partial_step = steps[np.array([complete_step_count])]
        return steps[:complete_step_count]
