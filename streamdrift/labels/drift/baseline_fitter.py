"""Fitting of a model version's baseline from the live stream: which rows to use, and when to refit."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from streamdrift.config import Config
from streamdrift.eventtime.periods import is_outside_periods
from streamdrift.labels.baseline.fitting import BaselineSample, fit_model_baseline
from streamdrift.labels.baseline.model_baseline import MIN_BASELINE_ROWS, ModelBaseline
from streamdrift.labels.baseline.scan_windows import LABELS_PER_STEP, MAX_WINDOW_SIZE
from streamdrift.labels.drift.monitor_state import PerformanceMonitorState
from streamdrift.labels.tables import LabeledPredictions
from streamdrift.labels.task import PredictionTask
from streamdrift.times import MIN_TIMESTAMP, WEEK


@dataclass(frozen=True)
class FittingTuning:
    """Durations are in microseconds."""

    # A warm-up with fewer labeled rows is extended with later ones.
    min_sample_rows: int = 4096
    # A sample is complete once it covers a weekly cycle and the longest scan window,
    target_sample_duration: int = WEEK
    target_sample_rows: int = MAX_WINDOW_SIZE
    # or on a slow stream, once it has ``min_sample_rows`` after this duration.
    max_sample_duration: int = 4 * WEEK
    # A baseline is refitted when its sample has grown by this factor, below and above ``target_sample_rows``.
    small_refit_factor: int = 2
    large_refit_factor: int = 4
    # A final baseline with fewer rows, or a short one, has its variance updated from live rows.
    min_reliable_variance_rows: int = MAX_WINDOW_SIZE // 2
    # That happens each time they have grown by this factor, up to this count.
    variance_update_factor: int = 2
    max_variance_rows: int = 2 * MAX_WINDOW_SIZE
    # The newest rows, one in this many, are left out, since a change in them has not raised an alarm yet.
    variance_holdout_divisor: int = 4


FITTING_TUNING = FittingTuning()


@dataclass(frozen=True)
class BaselineFitter:
    """Maintains the sample in ``state``. The caller installs the baselines that it returns."""

    state: PerformanceMonitorState
    has_timestamps: bool
    config: Config
    # Fitting is postponed while this returns True, so that a degradation does not become the baseline.
    is_loss_near_threshold: Callable[[], bool]

    def add_rows(self, rows: LabeledPredictions) -> None:
        """Sample the rows of the warm-up, or all rows if there was no warm-up or it had too few."""
        state = self.state
        if state.sample is None or state.is_fitting_paused:
            return
        is_growing = state.warmup_end_time == MIN_TIMESTAMP or state.sample_growth_start_time is not None
        is_selected = (rows.time < state.warmup_end_time) | is_growing
        if state.baseline is None:
            is_selected |= state.sample.seen_count + np.arange(len(rows)) < MIN_BASELINE_ROWS
        is_selected &= is_outside_periods(rows.time, self.config.reference.exclude)
        state.sample.add(rows.filter_rows(is_selected))

    def fit_if_due(
        self, task: PredictionTask, now: int, other_baseline: ModelBaseline | None
    ) -> ModelBaseline | None:
        """Return a new baseline, or None to keep the current one.

        ``other_baseline`` is another version's. If it has more rows, its variance inflation is a lower bound.
        """
        tuning = FITTING_TUNING
        state = self.state
        sample = state.sample
        if sample is None:
            return self._update_variance()
        is_complete = self._is_sample_complete(sample, now)
        fitted_count = state.baseline.row_count if state.baseline else 0
        is_small = fitted_count < tuning.target_sample_rows
        refit_factor = tuning.small_refit_factor if is_small else tuning.large_refit_factor
        is_due = is_complete or sample.seen_count >= refit_factor * fitted_count
        if not is_due or self.is_loss_near_threshold():
            return None
        baseline = fit_model_baseline(state.version, sample, task, self.config)
        if baseline is None:
            return None
        if state.sample_growth_start_time is None and (
            state.warmup_end_time == MIN_TIMESTAMP or sample.seen_count < tuning.min_sample_rows
        ):
            state.sample_growth_start_time = now
        if is_complete or baseline.degraded_row_count:
            state.sample = None
        if other_baseline and other_baseline.row_count > baseline.row_count:
            return baseline.with_variance_from_baseline(other_baseline)
        return baseline

    def _is_sample_complete(self, sample: BaselineSample, now: int) -> bool:
        tuning = FITTING_TUNING
        state = self.state
        if state.sample_growth_start_time is None:
            # The warm-up's labels are assumed to have arrived once equally many later ones have.
            return (
                state.warmup_end_time > MIN_TIMESTAMP
                and state.recent_log.end_position >= sample.seen_count >= tuning.min_sample_rows
            )
        duration = (
            now - state.sample_growth_start_time if self.has_timestamps else tuning.target_sample_duration
        )
        if duration >= tuning.target_sample_duration and sample.seen_count >= tuning.target_sample_rows:
            return True
        return duration >= tuning.max_sample_duration and sample.seen_count >= tuning.min_sample_rows

    def _update_variance(self) -> ModelBaseline | None:
        """Return a short or small baseline with the variance inflation of the live rows, when that is due."""
        tuning = FITTING_TUNING
        state = self.state
        baseline = state.baseline
        if not baseline or state.alarm:
            return None
        is_short = baseline.get_short_baseline_factor(self.has_timestamps) != 1
        if not is_short and baseline.row_count >= tuning.min_reliable_variance_rows:
            return None
        log = state.recent_log
        # Rows before ``min_window_start`` may belong to a resolved alarm.
        start_position = max(log.start_position, state.scan.min_window_start * LABELS_PER_STEP)
        row_count = log.end_position - start_position
        min_row_count = tuning.variance_update_factor * max(state.variance_row_count, MIN_BASELINE_ROWS)
        is_due = state.variance_row_count < tuning.max_variance_rows and row_count >= min_row_count
        if not is_due or self.is_loss_near_threshold():
            return None
        state.variance_row_count = row_count
        state.initial_variance_profile = state.initial_variance_profile or baseline.variance_profile
        rows = log.slice(start_position, log.end_position - row_count // tuning.variance_holdout_divisor)
        return replace(baseline, variance_profile=state.initial_variance_profile).with_variance_from_rows(
            rows
        )
