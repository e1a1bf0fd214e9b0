"""A multiscale scan statistic over windows of geometrically spaced lengths that all end at the latest step.

The cumulative sums are snapshotted at the start of every step, and the snapshots are thinned as they age:
three are kept for each power of two. Any window is then one subtraction, memory is constant, and the retained
starts lie about a quarter of their age apart. A window is tested each time it has grown by an eighth.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from streamdrift.arrays import AnyArray, FloatArray, IntArray, jit_compile
from streamdrift.features.drift.thresholds import SCAN_TUNING, ScanThresholds
from streamdrift.reference.null_model import MAX_OMNIBUS_Z_SQUARED
from streamdrift.reference.seasonality import SeasonalModel
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.features import MultiscaleScanV2
from streamdrift.sketches.calendar_terms import TERM_SCALE
from streamdrift.sketches.slots import EVENT_COUNT_SLOT
from streamdrift.sketches.steps import StepBatch

# A `min_window_start` that no window reaches.
SUPPRESSED_STEP = 2**62
# The index of the omnibus statistic in arrays of shape [statistic + 1].
OMNIBUS_INDEX = -1

_LEVEL_COUNT = 18
_SNAPSHOTS_PER_LEVEL = 3
# The row of the current cumulative sums. All earlier rows are snapshots.
_CURRENT_ROW = _LEVEL_COUNT * _SNAPSHOTS_PER_LEVEL

# Numba reads these as compile-time constants.
_MIN_SAMPLE_SIZE = SCAN_TUNING.min_sample_size
_MAX_STRIDES_PER_WINDOW = SCAN_TUNING.max_strides_per_window


@dataclass(frozen=True)
class ScanWindows:
    """Windows that end at the latest step, shortest first."""

    scan_rows: IntArray  # [window] its row in the MultiscaleScan
    start_steps: IntArray  # [window]
    start_times: IntArray  # [window] microseconds
    event_counts: IntArray  # [window]
    sums: FloatArray  # [window, statistic] standardized, seasonally adjusted, and centered on the baseline
    sample_sizes: FloatArray  # [window, statistic] the events that contribute to the sum
    threshold_ratios: FloatArray  # [window, statistic] |z| / threshold; 0 if the sample is too small

    @property
    def z_scores(self) -> FloatArray:
        return self.sums / np.sqrt(np.maximum(self.sample_sizes, 1))

    @property
    def effects(self) -> FloatArray:
        """The means, in standard deviations of one reference event."""
        return self.sums / np.maximum(self.sample_sizes, 1)


@stored_as(MultiscaleScanV2)
@dataclass
class MultiscaleScan:
    """The current cumulative sums and their snapshots. Each snapshot row is the start of one window."""

    cumulative_summaries: IntArray  # [row, slot] may overflow, since only differences are read
    cumulative_sums: FloatArray  # [row, statistic] seasonally adjusted
    cumulative_sample_sizes: FloatArray  # [row, statistic]
    start_steps: IntArray  # [row] the number of steps before the snapshot; -1 while the row is unused
    start_times: IntArray  # [row] microseconds
    last_exceedance: IntArray  # [statistic + 1] the latest start step of a window over its threshold
    min_window_start: IntArray  # [statistic + 1] the scan stops for exceedances from this start step on

    @classmethod
    def create(cls, slot_count: int, statistic_count: int) -> Self:
        row_count = _CURRENT_ROW + 1
        start_steps = np.full(row_count, -1)
        start_steps[_CURRENT_ROW] = 0
        return cls(
            cumulative_summaries=np.zeros((row_count, slot_count), np.int64),
            cumulative_sums=np.zeros((row_count, statistic_count)),
            cumulative_sample_sizes=np.zeros((row_count, statistic_count)),
            start_steps=start_steps,
            start_times=np.zeros(row_count, np.int64),
            last_exceedance=np.full(statistic_count + 1, -1),
            min_window_start=np.zeros(statistic_count + 1, np.int64),
        )

    @property
    def step_count(self) -> int:
        return int(self.start_steps[_CURRENT_ROW])

    @property
    def event_count(self) -> int:
        return int(self.cumulative_summaries[_CURRENT_ROW, EVENT_COUNT_SLOT])

    def scan_steps(
        self,
        steps: StepBatch,
        measurements: tuple[FloatArray, FloatArray],
        rows: range,
        seasonal_model: SeasonalModel,
        thresholds: ScanThresholds,
    ) -> int:
        """Add ``rows`` of ``steps``, stopping after an unsuppressed exceedance. Return the next row.

        ``measurements`` are the sums and sample sizes [step, statistic] of ``steps``.
        """
        return _scan_steps(
            (
                self.cumulative_summaries,
                self.cumulative_sums,
                self.cumulative_sample_sizes,
                self.start_steps,
                self.start_times,
                self.last_exceedance,
                self.min_window_start,
            ),
            (steps.summaries, steps.calendar_terms, steps.start_times, *measurements),
            rows.start,
            rows.stop,
            (seasonal_model.seasonal_indices, seasonal_model.coefficients),
            (
                thresholds.window_sizes,
                thresholds.centers,
                thresholds.upper,
                thresholds.lower,
                thresholds.null_deviations,
                thresholds.omnibus,
                thresholds.min_coverage,
                thresholds.location_count,
            ),
        )

    def get_active_rows(self) -> IntArray:
        """Return the snapshot rows in use, newest first."""
        rows = np.flatnonzero(self.start_steps[:_CURRENT_ROW] >= 0)
        return rows[np.argsort(-self.start_steps[rows])]

    def get_event_counts(self, rows: IntArray) -> IntArray:
        cumulative_counts = self.cumulative_summaries[:, EVENT_COUNT_SLOT]
        return cumulative_counts[_CURRENT_ROW] - cumulative_counts[rows]

    def find_window_index(self, rows: IntArray, start_time: int) -> int:
        """Return the index of the one of ``rows``, newest first, that starts nearest to ``start_time``."""
        return int(np.argmin(np.abs(self.start_times[rows] - start_time)))

    def get_interval_summary(self, start_row: int, end_row: int | None = None) -> IntArray:
        """Return the summary between two snapshots. ``end_row`` defaults to the latest step."""
        end_row = _CURRENT_ROW if end_row is None else end_row
        return self.cumulative_summaries[end_row] - self.cumulative_summaries[start_row]

    def get_interval_effects(
        self, start_row: int, end_row: int | None = None
    ) -> tuple[FloatArray, FloatArray]:
        """Return the means against the reference and the sample sizes [statistic] between two snapshots."""
        end_row = _CURRENT_ROW if end_row is None else end_row
        sample_sizes = self.cumulative_sample_sizes[end_row] - self.cumulative_sample_sizes[start_row]
        sums = self.cumulative_sums[end_row] - self.cumulative_sums[start_row]
        return sums / np.maximum(sample_sizes, 1), sample_sizes

    def get_summary_since(self, start_step: int) -> IntArray:
        """Return the summary from ``start_step`` on, which must be the latest multiple of a power of two."""
        return self.get_interval_summary(int(np.argmax(self.start_steps == start_step)))

    def get_windows(
        self, rows: IntArray, statistic_indices: IntArray, thresholds: ScanThresholds
    ) -> ScanWindows:
        """Return the windows that start at snapshot ``rows``, with one column per statistic index."""
        event_counts = self.get_event_counts(rows)
        scale_indices = thresholds.get_scale_indices(event_counts)
        parent_indices = thresholds.parent_indices[statistic_indices]
        sums = _subtract_snapshots(self.cumulative_sums, rows, statistic_indices)
        sample_sizes = _subtract_snapshots(self.cumulative_sample_sizes, rows, statistic_indices)
        sums -= thresholds.centers[statistic_indices] * sample_sizes
        parent_sums = _subtract_snapshots(self.cumulative_sums, rows, parent_indices)
        parent_sums -= thresholds.centers[parent_indices] * sample_sizes
        upper = _take_submatrix(thresholds.upper, scale_indices, statistic_indices)
        lower = _take_submatrix(thresholds.lower, scale_indices, statistic_indices)
        sum_thresholds = np.where(sums > 0, upper, lower) * np.sqrt(np.maximum(sample_sizes, 1))
        # The reference's own error does not shrink, so an overlong window needs the longest one's effect.
        is_overlong = (event_counts > thresholds.window_sizes[-1]) & (
            self.step_count - self.start_steps[rows] > 1
        )
        sum_thresholds *= np.sqrt(np.where(is_overlong, event_counts / thresholds.window_sizes[-1], 1))[
            :, None
        ]
        min_sample_sizes = np.outer(event_counts, thresholds.min_coverage[statistic_indices])
        is_testable = sample_sizes >= np.maximum(min_sample_sizes, _MIN_SAMPLE_SIZE)
        # A location shift below its own threshold must not be reported as a change of scale or shape.
        side_effects = (
            SCAN_TUNING.shift_side_effect
            * (parent_indices >= 0)
            * parent_sums**2
            / np.maximum(sample_sizes, 1)
        )
        ratios = np.maximum(np.abs(sums) - side_effects, 0) / sum_thresholds * is_testable
        return ScanWindows(
            rows, self.start_steps[rows], self.start_times[rows], event_counts, sums, sample_sizes, ratios
        )


def _subtract_snapshots(cumulative: FloatArray, rows: IntArray, columns: IntArray) -> FloatArray:
    return cumulative[_CURRENT_ROW].take(columns) - _take_submatrix(cumulative, rows, columns)


def _take_submatrix(matrix: FloatArray, rows: IntArray, columns: IntArray) -> FloatArray:
    """Return ``matrix[np.ix_(rows, columns)]``. One ``take`` per axis is several times faster."""
    if len(columns) < len(rows):
        return matrix.take(columns, axis=1).take(rows, axis=0)
    return matrix.take(rows, axis=0).take(columns, axis=1)


@jit_compile
def _scan_steps(
    scan: tuple[IntArray, FloatArray, FloatArray, IntArray, IntArray, IntArray, IntArray],
    steps: tuple[IntArray, IntArray, IntArray, FloatArray, FloatArray],
    start_index: int,
    stop_index: int,
    seasonal_model: tuple[IntArray, AnyArray],
    thresholds: tuple[
        FloatArray, FloatArray, FloatArray, FloatArray, FloatArray, FloatArray, FloatArray, int
    ],
) -> int:
    """The compiled loop of ``MultiscaleScan.scan_steps``, which packs the arguments."""
    summaries, sums, sample_sizes, start_steps, start_times, last_exceedance, min_window_start = scan
    step_summaries, calendar_terms, step_start_times, step_sums, step_sample_sizes = steps
    seasonal_indices, seasonal_coefficients = seasonal_model
    window_sizes, centers, upper, lower, null_deviations, omnibus, min_coverage, location_count = thresholds
    statistic_count = sums.shape[1]
    for step in range(start_index, stop_index):
        # The snapshot goes to the level of the largest power of two that divides the step's number.
        step_count = start_steps[_CURRENT_ROW]
        level = 0
        while level < _LEVEL_COUNT - 1 and not (step_count >> level) & 1:
            level += 1
        index_in_level = (step_count >> (level + (level < _LEVEL_COUNT - 1))) % _SNAPSHOTS_PER_LEVEL
        snapshot_row = level * _SNAPSHOTS_PER_LEVEL + index_in_level
        start_steps[snapshot_row] = step_count
        start_times[snapshot_row] = step_start_times[step]

        # Take the snapshot, add the step, and subtract its seasonal expectation.
        for slot in range(summaries.shape[1]):
            summaries[snapshot_row, slot] = summaries[_CURRENT_ROW, slot]
            summaries[_CURRENT_ROW, slot] += step_summaries[step, slot]
        for i in range(statistic_count):
            sums[snapshot_row, i] = sums[_CURRENT_ROW, i]
            sample_sizes[snapshot_row, i] = sample_sizes[_CURRENT_ROW, i]
            sums[_CURRENT_ROW, i] += step_sums[step, i]
            sample_sizes[_CURRENT_ROW, i] += step_sample_sizes[step, i]
        for k in range(len(seasonal_indices)):
            seasonal_sum = 0.0
            for term in range(calendar_terms.shape[1]):
                seasonal_sum += calendar_terms[step, term] * seasonal_coefficients[term, k]
            i = seasonal_indices[k]
            term_divisor = TERM_SCALE * step_summaries[step, EVENT_COUNT_SLOT]
            sums[_CURRENT_ROW, i] -= seasonal_sum * step_sample_sizes[step, i] / term_divisor
        step_count += 1
        start_steps[_CURRENT_ROW] = step_count

        # Test each window that is due.
        for row in range(_CURRENT_ROW):
            start_step = start_steps[row]
            stride = 1
            while _MAX_STRIDES_PER_WINDOW * stride <= step_count - start_step:
                stride *= 2
            event_count = summaries[_CURRENT_ROW, EVENT_COUNT_SLOT] - summaries[row, EVENT_COUNT_SLOT]
            if start_step < 0 or step_count & (stride - 1):
                continue
            if event_count >= window_sizes[-1] and step_count - start_step > 1:
                continue
            scale = 0
            while scale + 1 < len(upper) and event_count >= window_sizes[scale + 1]:
                scale += 1
            for i in range(statistic_count):
                sample_size = sample_sizes[_CURRENT_ROW, i] - sample_sizes[row, i]
                window_sum = sums[_CURRENT_ROW, i] - sums[row, i] - centers[i] * sample_size
                # Both loads and the bitwise ands keep the loop free of branches.
                upper_threshold = upper[scale, i]
                lower_threshold = lower[scale, i]
                threshold = upper_threshold if window_sum > 0 else lower_threshold
                is_exceeded = (
                    (window_sum * window_sum > threshold * threshold * sample_size)
                    & (sample_size >= _MIN_SAMPLE_SIZE)
                    & (sample_size >= min_coverage[i] * event_count)
                )
                last_exceedance[i] = max(last_exceedance[i], start_step if is_exceeded else -1)
            omnibus_statistic = 0.0
            for i in range(location_count):
                sample_size = sample_sizes[_CURRENT_ROW, i] - sample_sizes[row, i]
                window_sum = sums[_CURRENT_ROW, i] - sums[row, i] - centers[i] * sample_size
                null_variance = max(sample_size, 1.0) * null_deviations[scale, i] ** 2
                z_squared = min(window_sum * window_sum / null_variance, MAX_OMNIBUS_Z_SQUARED)
                # A suppressed location contributes its null expectation of 1.
                omnibus_statistic += z_squared if min_window_start[i] <= start_step else 1.0
            if omnibus_statistic > omnibus[scale]:
                last_exceedance[statistic_count] = max(last_exceedance[statistic_count], start_step)

        for i in range(statistic_count + 1):
            if last_exceedance[i] >= min_window_start[i]:
                return step + 1
    return stop_index
