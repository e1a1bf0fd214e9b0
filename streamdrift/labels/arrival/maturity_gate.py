"""Decides when labeled predictions are released to drift detection, so that delays never resemble drift.

==================  ======================================================================================
``maturity_delay``  behavior
==================  ======================================================================================
``None``            The delays are not yet known. Nothing is released, and the rows remain in the join.
0                   The delay does not depend on the outcome. A row is released when its label arrives.
positive            The delay depends on the outcome, or only positives are labeled. Every prediction is
                    released at this age, with the label that was known at this age.
==================  ======================================================================================

Times and durations are in microseconds.
"""

from collections import deque
from dataclasses import dataclass, field, replace

import numpy as np

from streamdrift.arrays import IntArray
from streamdrift.config.labels import LabelSettings
from streamdrift.incidents.muting import MuteSchedule
from streamdrift.labels.arrival.delays import DELAY_TUNING, LabelDelays, compute_label_delays
from streamdrift.labels.arrival.expected_labels import ExpectedLabels
from streamdrift.labels.baseline.model_baseline import ModelBaseline
from streamdrift.labels.baseline.outcome_model import ClassificationOutcomeModel
from streamdrift.labels.join.hash_join import LabelJoin
from streamdrift.labels.tables import LabeledPredictions, Predictions
from streamdrift.labels.task import PredictionTask
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import MaturityGateStateV2
from streamdrift.times import DAY, MAX_TIMESTAMP, MIN_TIMESTAMP, SECOND


@dataclass(frozen=True)
class MaturityGateTuning:
    # The maximum number of rows released at once when the gate opens.
    max_backlog_rows: int = 1 << 18
    # Delays are measured whenever the join has grown by its size over this divisor; more often while closed.
    closed_growth_divisor: int = 64
    open_growth_divisor: int = 4
    # Delay estimates to retain. The join may grow 35-fold over this many.
    max_delay_history: int = 16
    # The maturity delay is raised only if the estimate exceeds it by this factor.
    min_delay_increase_factor: int = 2
    # With partial coverage, a label is not released if its delay exceeds the longest known delay times this
    # factor, plus the margin. Such labels may belong to an outcome that only now starts to arrive.
    outlier_delay_factor: int = 2
    outlier_delay_margin: int = SECOND

    # The gate opens before the delay estimate is complete if this many labels have the expected proportions.
    min_agreement_labels: int = 500
    # That test needs a class whose count has this variance n p(1 - p). Each proportion may be off by
    # ``max_proportion_error`` times p(1 - p), plus ``max_proportion_z_score`` standard errors.
    min_class_count_variance: int = 50
    max_proportion_error: float = 0.1
    max_proportion_z_score: int = 2

    # Labels are overdue after a gap of this factor times the longest earlier gap.
    gap_timeout_factor: int = 4
    # A longer earlier gap was an outage, and not part of the normal schedule.
    max_normal_gap: int = 7 * DAY
    # Labels may arrive in batches, whose interval is about the range between these percentiles of the delay.
    delay_range_percentiles: tuple[int, int] = (2, 98)
    # Until labels have arrived for this many such intervals, the timeout is at least the second multiple.
    min_observed_batch_intervals: int = 2
    batch_timeout_factor: float = 1.5
    # A first batch may cover only part of its interval, which is assumed to be at least this long.
    min_batch_interval: int = DAY
    # The number of labels that should have arrived during a gap for it to be reported.
    min_overdue_labels: int = 200


_TUNING = MaturityGateTuning()


@stored_as(MaturityGateStateV2)
@dataclass
class MaturityGateState:
    delays: LabelDelays | None = None  # the latest estimate
    maturity_delay: int | None = None  # the age at which rows are released; None while the gate is closed
    released_until: int = MIN_TIMESTAMP  # predictions before this time have been released
    # Delays are next measured when this many rows in total have been appended to the join's logs.
    next_measurement_row_count: int = 0
    # (measurement time, estimate), oldest first.
    delay_history: list[tuple[int, LabelDelays]] = field(default_factory=list)


class MaturityGate:
    """Releases the rows of ``join`` once their labels are mature, and updates ``state`` in place.

    Released rows have their release time as ``label_time``, and are sorted by it.
    """

    def __init__(self, settings: LabelSettings, join: LabelJoin, state: MaturityGateState) -> None:
        self._settings = settings
        self._join = join
        self.state = state

    def release_mature_rows(
        self, task: PredictionTask, joined_rows: LabeledPredictions | None, start: int, end: int
    ) -> LabeledPredictions | None:
        """Return the rows that are due before time ``end``, with release times of at least ``start``.

        ``joined_rows`` are the rows that the join has produced since the previous call.
        """
        state = self.state
        if state.maturity_delay is None:
            return None
        if state.maturity_delay:
            return self._release_cohort(task, state.maturity_delay, start, end)
        if joined_rows and state.delays and state.delays.coverage < DELAY_TUNING.min_full_coverage:
            longest_delay = state.delays.percentiles[-1]
            max_delay = _TUNING.outlier_delay_factor * longest_delay + _TUNING.outlier_delay_margin
            joined_rows = joined_rows.filter_rows(compute_label_delays(joined_rows) <= max_delay)
        if not joined_rows:
            return None
        return _assign_release_times(joined_rows, np.maximum(joined_rows.label_time, joined_rows.time), start)

    def claim_measurement(self) -> bool:
        """Return whether a measurement of the delays is due and, if so, schedule the next one."""
        state = self.state
        join_state = self._join.state
        appended_count = join_state.predictions.end_position + join_state.labels.end_position
        if appended_count < state.next_measurement_row_count or not len(join_state.labels):
            return False
        retained_count = len(join_state.predictions) + len(join_state.labels)
        is_closed = state.maturity_delay is None
        divisor = _TUNING.closed_growth_divisor if is_closed else _TUNING.open_growth_divisor
        state.next_measurement_row_count = appended_count + retained_count // divisor
        return True

    def update_delays(
        self, task: PredictionTask, sample: LabeledPredictions, baseline: ModelBaseline | None, now: int
    ) -> bool:
        """Estimate the delays from ``sample``, and open the gate or raise its maturity delay as needed.

        Return whether the maturity delay of an open gate changed, which invalidates the baselines.
        """
        state = self.state
        delays = LabelDelays.from_sample(task, sample, now, self._settings.horizon) or state.delays
        state.delays = delays
        if self._settings.negative_after:
            state.maturity_delay = self._settings.negative_after
            return False
        if delays is None:
            return False
        previous_delay = state.maturity_delay
        if (
            previous_delay is None
            and not delays.is_complete
            and not _has_expected_proportions(task, sample, delays, baseline)
        ):
            return False
        state.delay_history = [*state.delay_history, (now, delays)][-_TUNING.max_delay_history :]
        if previous_delay is None or (
            delays.is_outcome_dependent
            and delays.maturity_delay > _TUNING.min_delay_increase_factor * previous_delay
        ):
            state.maturity_delay = max(delays.maturity_delay, 1) if delays.is_outcome_dependent else 0
            state.released_until = MIN_TIMESTAMP if previous_delay is None else now - state.maturity_delay
        return previous_delay is not None and previous_delay != state.maturity_delay

    def release_backlog(self, now: int) -> LabeledPredictions | None:
        """Return the newest rows that were joined while the gate was closed, if the maturity delay is 0."""
        if self.state.maturity_delay != 0:
            return None
        batches: deque[LabeledPredictions] = deque()
        for batch in self._join.iter_predictions(MIN_TIMESTAMP, MAX_TIMESTAMP):
            batches.append(batch.drop_unlabeled())
            while sum(map(len, batches)) - len(batches[0]) >= _TUNING.max_backlog_rows:
                batches.popleft()
        if not any(batches):
            return None
        rows = LabeledPredictions.concat(list(batches))[-_TUNING.max_backlog_rows :]
        return _assign_release_times(rows, rows.time, now)

    def get_maturity_age(self) -> int:
        """Return the age at which a prediction is no longer expected to receive a label."""
        if self._settings.negative_after:
            return self._settings.negative_after
        if self.state.delays and self.state.maturity_delay is not None:
            return self.state.delays.maturity_delay
        return self._settings.horizon

    def count_overdue_labels(self, now: int) -> int:
        """Return how many labels should have arrived since the last one, or 0 if the gap is normal."""
        join_state = self._join.state
        delays = self.state.delays
        first_label_time = join_state.first_label_time
        last_label_time = join_state.last_label_time
        if delays is None or first_label_time is None or last_label_time is None:
            return 0
        timeout = _TUNING.gap_timeout_factor * min(join_state.max_label_gap, _TUNING.max_normal_gap)
        low_percentile, high_percentile = _TUNING.delay_range_percentiles
        delay_range = delays.percentiles[high_percentile] - delays.percentiles[low_percentile]
        if last_label_time - first_label_time <= _TUNING.min_observed_batch_intervals * delay_range:
            batch_interval = max(delay_range, _TUNING.min_batch_interval)
            timeout = max(timeout, int(_TUNING.batch_timeout_factor * batch_interval))
        if now - last_label_time <= timeout:
            return 0
        median_delay = int(delays.percentiles[50])
        due = join_state.predictions.iter_time_range(last_label_time - median_delay + 1, now - median_delay)
        overdue_count = int(sum(map(len, due)) * delays.coverage)
        return overdue_count if overdue_count >= _TUNING.min_overdue_labels else 0

    def estimate_expected_labels(
        self, task: PredictionTask, mutes: MuteSchedule, now: int, rows: LabeledPredictions
    ) -> ExpectedLabels | None:
        """Return the labels expected in the time range of ``rows``, under the delays measured before it.

        ``rows`` belong to one model version and are in time order. Return ``None`` if there is no delay
        estimate, or the join holds no predictions in that range.
        """
        history = self.state.delay_history
        start = int(rows.time[0])
        end = min(int(rows.time[-1]), now)
        batches = list(self._join.state.predictions.iter_time_range(start, end))
        if not history or not batches:
            return None
        earlier_delays = next((delays for time, delays in reversed(history) if time <= start), history[0][1])
        predictions = Predictions.concat(batches)
        is_scorable = task.has_prediction(predictions) & (predictions.weight > 0)
        is_monitored = is_scorable & ~mutes.find_muted(predictions.time)
        predictions = predictions.filter_rows(is_monitored & (predictions.version == rows.version[0]))
        ages = np.minimum(now - predictions.time, self.state.maturity_delay or MAX_TIMESTAMP)
        return ExpectedLabels(predictions, earlier_delays.compute_coverage_at(ages), now)

    def _release_cohort(
        self, task: PredictionTask, maturity_delay: int, start: int, end: int
    ) -> LabeledPredictions | None:
        """Release the predictions that reach the age ``maturity_delay`` before ``end``."""
        state = self.state
        batches = list(self._join.iter_predictions(state.released_until, end - maturity_delay))
        state.released_until = max(state.released_until, end - maturity_delay)
        if not batches:
            return None
        rows = LabeledPredictions.concat(batches)
        default_label = task.class_values[0] if self._settings.negative_after and task.classes else np.nan
        labels = np.where(rows.label_time - rows.time <= maturity_delay, rows.label, default_label)
        rows = replace(rows, label=labels).drop_unlabeled()
        return _assign_release_times(rows, rows.time + maturity_delay, start) if rows else None


def _assign_release_times(rows: LabeledPredictions, due_times: IntArray, min_time: int) -> LabeledPredictions:
    rows = replace(rows, label_time=np.maximum(due_times, min_time))
    return rows.sort_rows(rows.label_time)


def _has_expected_proportions(
    task: PredictionTask, sample: LabeledPredictions, delays: LabelDelays, baseline: ModelBaseline | None
) -> bool:
    """Return whether the labels' class proportions match the predictions, so that no class is delayed."""
    rows = sample.filter_rows(task.has_prediction(sample) & task.has_label(sample.label))
    if delays.is_outcome_dependent or len(rows) < _TUNING.min_agreement_labels:
        return False
    if task.kind == "regression":
        return True
    if baseline and isinstance(baseline.outcome_model, ClassificationOutcomeModel):
        expected = baseline.outcome_model.predict_probabilities(rows).mean(axis=1)
    else:
        expected = task.get_class_scores(rows).mean(axis=1).clip(0, 1)
    variances = expected * (1 - expected)
    errors = np.abs(task.encode_one_hot(rows.label).mean(axis=1) - expected)
    standard_errors = np.sqrt(variances / len(rows))
    tolerances = _TUNING.max_proportion_error * variances + _TUNING.max_proportion_z_score * standard_errors
    has_enough_labels = variances.max() * len(rows) >= _TUNING.min_class_count_variance
    return bool(has_enough_labels and np.all(errors <= tolerances))
