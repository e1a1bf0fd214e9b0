"""The baseline methods that a backtest compares with streamdrift: fixed schedules and standard detectors."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from streamdrift.arrays import AnyArray, FloatArray, IntArray
from streamdrift.backtest import standard_detectors
from streamdrift.backtest.cases import BacktestCase
from streamdrift.backtest.history import BacktestHistory
from streamdrift.backtest.standard_detectors import AlarmTimesFunction, StandardDetector
from streamdrift.events.batch import EventBatch
from streamdrift.events.schema import FeatureSpec
from streamdrift.labels.extraction import extract_labeled_predictions, extract_labels
from streamdrift.labels.task import PredictionTask
from streamdrift.times import MAX_TIMESTAMP

# Target number of updates in one pass of a River detector. Each is a Python call, so on a longer history
# the detectors read the means of blocks of values.
_TARGET_RIVER_UPDATES = 100_000
# Rows before a case's onset that a detector reads to initialize its state.
_WARMUP_ROWS = 10_000


@dataclass(frozen=True)
class PeriodicBaseline:
    """An ``AlertingMethod`` that alerts at ``alert_times``, regardless of the data."""

    alert_times: range

    def get_alert_times(self) -> Sequence[int]:
        return self.alert_times

    def find_first_alert_time(self, case: BacktestCase) -> int | None:
        return _find_first_time_in_case(self.alert_times, case)


class AlwaysAlarmBaseline(PeriodicBaseline):
    """A method that is permanently in alarm: it detects every case at its onset."""

    def find_first_alert_time(self, case: BacktestCase) -> int | None:
        return case.onset


@dataclass(frozen=True)
class TimestampedColumns:
    """NumPy columns of equal length, with each row's time in ascending order."""

    times: IntArray
    columns: dict[str, AnyArray]

    def __len__(self) -> int:
        return len(self.times)

    def select_time_range(self, start: int, end: int, preceding_rows: int = 0) -> TimestampedColumns:
        """Return the rows in ``[start, end)``, and up to ``preceding_rows`` rows before them."""
        start_row, end_row = np.searchsorted(self.times, [start, end])
        rows = slice(max(0, start_row - preceding_rows), end_row)
        columns = {name: column[rows] for name, column in self.columns.items()}
        return TimestampedColumns(self.times[rows], columns)

    def concat(self, later: TimestampedColumns) -> TimestampedColumns:
        """Append the rows of ``later``. Only the columns that ``later`` has are kept."""
        columns = {name: np.append(self.columns[name], column) for name, column in later.columns.items()}
        return TimestampedColumns(np.append(self.times, later.times), columns)


class StandardDetectorInput:
    """The series that the standard detectors monitor from ``start_time``: each feature, and the model's loss.

    ``stride`` is the number of values that River's detectors read as one mean.
    """

    def __init__(
        self,
        reference: BacktestHistory,
        history: BacktestHistory,
        start_time: int,
        features: Sequence[FeatureSpec],
        task: PredictionTask,
    ) -> None:
        self._history = history
        self._start_time = start_time
        self._task = task
        self._features_by_name = {feature.name: feature for feature in features}
        self._reference_features = _extract_features(reference.events, features)
        self._reference_losses = compute_losses(reference, task)
        monitored_events = history.select_time_range(start_time, MAX_TIMESTAMP).events
        self._stream_features = _extract_features(monitored_events, features)
        self._stream_losses = compute_losses(history, task).select_time_range(start_time, MAX_TIMESTAMP)
        self.stride = max(1, len(self._stream_features) * len(features) // _TARGET_RIVER_UPDATES)

    def create_detectors(self) -> list[StandardDetector]:
        return [
            standard_detectors.create_adwin(self.stride),
            standard_detectors.create_page_hinkley(self.stride),
            standard_detectors.create_ks(),
            standard_detectors.create_psi(),
        ]

    def run_unmodified(self, detector: StandardDetector) -> AlarmTimesFunction:
        """Return the alarms of ``detector`` on all series of the unmodified history."""
        feature_alarms = _run_detector(detector, self._reference_features, self._stream_features)
        loss_alarms = _run_detector(detector, self._reference_losses, self._stream_losses)
        return lambda level: heapq.merge(feature_alarms(level), loss_alarms(level))

    def run_case(self, case: BacktestCase, detector: StandardDetector) -> AlarmTimesFunction:
        """Return the alarms of ``detector`` on the feature of ``case``, or on the loss if it names none."""
        modified_history = case.build_modified_history(self._history)
        if case.feature is None:
            reference = self._reference_losses
            unmodified = self._stream_losses
            modified = self._compute_modified_losses(modified_history, case.onset)
        else:
            reference = self._reference_features
            unmodified = self._stream_features
            modified = _extract_features(modified_history.events, [self._features_by_name[case.feature]])
        warmup = unmodified.select_time_range(case.onset, case.onset, _WARMUP_ROWS)
        stream = warmup.concat(modified.select_time_range(case.onset, MAX_TIMESTAMP))
        return _run_detector(detector, reference, stream)

    def _compute_modified_losses(self, modified_history: BacktestHistory, onset: int) -> TimestampedColumns:
        # A label that arrives after the onset may belong to an event before it.
        warmup_times = self._history.select_time_range(self._start_time, onset).events.time[-_WARMUP_ROWS:]
        warmup_start = warmup_times[0] if len(warmup_times) else onset
        warmup_events = self._history.select_time_range(warmup_start, onset).events
        events = EventBatch.concat([warmup_events, modified_history.events])
        return compute_losses(BacktestHistory(events, modified_history.labels), self._task)


@dataclass(frozen=True)
class StandardDetectorBaseline:
    """An ``AlertingMethod`` made of a standard detector at one level."""

    detector_input: StandardDetectorInput
    detector: StandardDetector
    level: float
    alarm_times: Sequence[int]  # on the unmodified history
    cooldown: int  # the minimum interval between alerts

    def get_alert_times(self) -> Sequence[int]:
        return list(standard_detectors.apply_cooldown(self.alarm_times, self.cooldown))

    def find_first_alert_time(self, case: BacktestCase) -> int | None:
        if case.feature is None and case.change is None:
            return _find_first_time_in_case(self.alarm_times, case)
        get_alarm_times = self.detector_input.run_case(case, self.detector)
        return _find_first_time_in_case(get_alarm_times(self.level), case)


def create_default_and_tuned_baselines(
    detector_input: StandardDetectorInput,
    detector: StandardDetector,
    is_false_alarm: Callable[[int], bool],
    max_false_alarms: int,
    cooldown: int,
) -> tuple[StandardDetectorBaseline, StandardDetectorBaseline]:
    """Return ``detector`` at its default level, and tuned to at most ``max_false_alarms``.

    ``is_false_alarm`` takes an alarm's time. Tuning is in-sample, which favors the baseline.
    """
    get_alarm_times = detector_input.run_unmodified(detector)

    def get_false_alarm_times(level: float) -> Iterator[int]:
        return filter(is_false_alarm, get_alarm_times(level))

    def create_baseline(level: float) -> StandardDetectorBaseline:
        alarm_times = list(get_alarm_times(level))
        return StandardDetectorBaseline(detector_input, detector, level, alarm_times, cooldown)

    tuned_level = standard_detectors.tune_level(detector, [get_false_alarm_times], max_false_alarms, cooldown)
    return create_baseline(detector.default_level), create_baseline(tuned_level)


def compute_losses(history: BacktestHistory, task: PredictionTask) -> TimestampedColumns:
    """Return the column ``loss`` of the labeled predictions, timestamped by when each label is available.

    The loss is the absolute error in regression, and else one minus the score of the true class.
    """
    no_segments = np.empty((len(history.events), 0), np.uint32)
    predictions = extract_labeled_predictions(history.events, no_segments, {})
    labels = predictions.label.copy()
    label_times = predictions.time.copy()
    event_rows, label_rows = history.join_label_rows()
    labels[event_rows] = extract_labels(history.labels, {}).label[label_rows]
    label_times[event_rows] = np.maximum(label_times[event_rows], history.labels.time[label_rows])

    has_loss = task.has_label(labels) & task.has_prediction(predictions) & (task.output_type != "none")
    rows = np.flatnonzero(has_loss)
    rows = rows[np.argsort(label_times[rows], kind="stable")]
    losses: FloatArray
    if task.kind == "regression":
        losses = np.abs(predictions.value[rows] - labels[rows])
    else:
        class_scores = task.get_class_scores(predictions[rows])  # [class, row]
        losses = 1 - (class_scores * task.encode_one_hot(labels[rows])).sum(axis=0)
    return TimestampedColumns(label_times[rows], {"loss": losses.astype(float)})


def _extract_features(events: EventBatch, features: Sequence[FeatureSpec]) -> TimestampedColumns:
    columns = {feature.name: _extract_scalar_values(events, feature) for feature in features}
    return TimestampedColumns(events.time, columns)


def _extract_scalar_values(events: EventBatch, feature: FeatureSpec) -> AnyArray:
    """Return one scalar per row: a number, a category's hash, a list's length or a vector's first element."""
    column = events.get_feature(feature.name)
    match feature.type:
        case "numeric":
            return column.to_numbers()
        case "categorical":
            return column.to_hashes()
        case "list":
            return column.get_list_lengths()
        case "vector":
            return column.to_vectors(feature.width)[:, 0].copy()


def _run_detector(
    detector: StandardDetector, reference: TimestampedColumns, stream: TimestampedColumns
) -> AlarmTimesFunction:
    """Run ``detector`` on ``stream``. With an empty ``reference`` there are no alarms."""
    if not len(reference):
        return lambda _level: iter(())
    return detector.run(reference.columns, stream.columns, stream.times)


def _find_first_time_in_case(sorted_times: Iterable[int], case: BacktestCase) -> int | None:
    first_time = next((time for time in sorted_times if time >= case.onset), MAX_TIMESTAMP)
    return first_time if first_time < case.deadline else None
