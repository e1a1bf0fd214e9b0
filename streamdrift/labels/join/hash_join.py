"""A symmetric hash join of predictions and labels by id, so that either may arrive first.

Each side is a log, in time order except for late rows. Of several predictions or labels with the same id only
the first is used, so a duplicate can never change a published metric. To bound memory, both sides are sampled
by the hash of the id. Times and durations are in microseconds.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from streamdrift.arrays import BoolArray, HashArray, IntArray
from streamdrift.config.labels import LabelSettings
from streamdrift.labels.batches import MAX_ID_HASH
from streamdrift.labels.join.columnar_log import ColumnarLog
from streamdrift.labels.join.index import LABEL_SIDE, PREDICTION_SIDE, JoinIndex
from streamdrift.labels.tables import LabeledPredictions, Labels, Predictions
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import JoinCountsV2, LabelJoinStateV2
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP

# Both logs together may hold this many times ``labels.max_waiting`` rows.
_MAX_ROWS_PER_WAITING_PREDICTION = 1.2
# Below this fraction of the limit, the sampling rate is doubled.
_MIN_UTILIZATION = 1 / 8
# ``labels.max_waiting`` divided by this many predictions are retained only to detect duplicates.
_DEDUPLICATION_ROWS_DIVISOR = 10
_TARGET_SAMPLE_LABELS = 8192
_MAX_SAMPLE_ROWS = 1 << 18
_FIBONACCI_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@stored_as(JoinCountsV2)
@dataclass
class JoinCounts:
    """The number of labels by the result of joining them."""

    joined: int = 0
    repeated_labels: int = 0  # duplicates with the same value
    conflicts: int = 0  # duplicates with another value
    unmatched_labels: int = 0  # their prediction has not arrived, or was evicted
    expired_labels: int = 0  # more than ``labels.horizon`` after their prediction
    unusable_labels: int = 0  # without an id or a value
    unsampled_labels: int = 0  # their id is above ``max_id_hash``


@stored_as(LabelJoinStateV2)
@dataclass
class LabelJoinState:
    predictions: ColumnarLog[Predictions] = field(default_factory=ColumnarLog)
    labels: ColumnarLog[Labels] = field(default_factory=ColumnarLog)
    counts: JoinCounts = field(default_factory=JoinCounts)
    max_id_hash: int = MAX_ID_HASH  # both sides keep only the ids up to this hash
    missing_id_count: int = 0  # events that had no id
    first_label_time: int | None = None
    last_label_time: int | None = None
    max_label_gap: int = 0  # the longest interval between consecutive labels
    evicted_time_range: tuple[int, int] = (MAX_TIMESTAMP, MIN_TIMESTAMP)  # min and max over predictions

    def has_evicted_rows(self, start: int, end: int) -> bool:
        """Return whether predictions with a time in ``[start, end)`` may have been evicted."""
        min_time, max_time = self.evicted_time_range
        return min_time < end and max_time >= start


class LabelJoin:
    """Joins predictions with labels, and updates ``state`` in place."""

    def __init__(self, settings: LabelSettings, state: LabelJoinState) -> None:
        self._settings = settings
        self.state = state
        self._index = JoinIndex(state.predictions, state.labels)

    def add(
        self, events: LabeledPredictions | None, labels: Labels | None
    ) -> tuple[Predictions | None, LabeledPredictions | None]:
        """Add ``events``, which may carry inline labels, and separate ``labels``.

        Return the predictions that are not duplicates, and the newly joined rows within the horizon.
        """
        predictions = None
        matches: list[LabeledPredictions | None] = []
        if events:
            events = self._assign_missing_ids(events)
            predictions = events.to_predictions().filter_rows(events.id <= self.state.max_id_hash)
            duplicate_positions, label_positions = self._index.add(PREDICTION_SIDE, predictions)
            is_new = duplicate_positions < 0
            predictions = predictions.filter_rows(is_new)
            matches.append(self._join_predictions(predictions, label_positions[is_new]))
            labeled_events = events.drop_unlabeled()
            inline_labels = Labels(labeled_events.id, labeled_events.time, labeled_events.label)
            labels = Labels.concat([inline_labels, labels or inline_labels[:0]])
        if labels:
            self._record_label_times(labels.time)
            matches.append(self._join_labels(labels.sort_rows()))
        non_empty_matches = [rows for rows in matches if rows]
        if not non_empty_matches:
            return predictions, None
        joined = LabeledPredictions.concat(non_empty_matches)
        is_within_horizon = self._is_within_horizon(joined)
        joined_count = int(is_within_horizon.sum())
        self.state.counts.expired_labels += len(joined) - joined_count
        self.state.counts.joined += joined_count
        return predictions, joined.filter_rows(is_within_horizon) or None

    def attach_labels(self, predictions: Predictions) -> LabeledPredictions:
        """Return ``predictions`` with their labels, or NaN where none arrived within the horizon."""
        label_positions = self._index.find_positions(predictions.id)[LABEL_SIDE]
        rows = self._attach_labels_at(predictions, label_positions)
        return replace(rows, label=np.where(self._is_within_horizon(rows), rows.label, np.nan))

    def iter_predictions(self, start: int, end: int) -> Iterator[LabeledPredictions]:
        """Yield the predictions whose time is in ``[start, end)``, with their labels, in log order."""
        return map(self.attach_labels, self.state.predictions.iter_time_range(start, end))

    def sample_predictions(self) -> LabeledPredictions | None:
        """Return a systematic sample of predictions, sized to include several thousand labels.

        Return ``None`` if either log is empty.
        """
        log = self.state.predictions
        label_count = len(self.state.labels)
        if not len(log) or not label_count:
            return None
        sample_size = min(_TARGET_SAMPLE_LABELS * len(log) // label_count, _MAX_SAMPLE_ROWS, len(log)) or 1
        positions = log.start_position + np.arange(sample_size) * len(log) // sample_size
        return self.attach_labels(log.take(positions))

    def evict_expired(self, retain_from: int, now: int, grace_period: int) -> None:
        """Evict the predictions before time ``retain_from``, except some that serve to detect duplicates.

        Labels are retained for ``grace_period`` longer, since a label may precede its prediction.
        """
        predictions = self.state.predictions
        labels = self.state.labels
        expiry_time = min(retain_from, now - self._settings.horizon)
        deduplication_start = self._find_deduplication_start(retain_from)
        start_position = max(predictions.find_position(expiry_time), deduplication_start)
        for _, rows in predictions.iter_blocks(0, start_position):
            min_time, max_time = self.state.evicted_time_range
            self.state.evicted_time_range = (
                int(rows.time.min(initial=min_time)),
                int(rows.time.max(initial=max_time)),
            )
        predictions.drop_before(start_position)
        if predictions.start_position and len(predictions):
            first_row = predictions.slice(predictions.start_position, predictions.start_position + 1)
            expiry_time = max(expiry_time, min(int(first_row.time[0]), retain_from))
        labels.drop_before(labels.find_position(expiry_time - grace_period))

    def adjust_sampling(self, unlabeled_count: int) -> bool:
        """Halve the sampling rate until the join fits ``labels.max_waiting``; double it if far below.

        ``unlabeled_count`` is the number of predictions that await a label. Return whether rows were dropped.
        """
        state = self.state
        row_count = len(state.predictions) + len(state.labels)
        load = max(unlabeled_count, row_count / _MAX_ROWS_PER_WAITING_PREDICTION)
        utilization = load / self._settings.max_waiting
        if utilization < _MIN_UTILIZATION:
            state.max_id_hash = min(2 * state.max_id_hash + 1, MAX_ID_HASH)
        if utilization <= 1:
            return False
        state.max_id_hash >>= int(np.ceil(np.log2(utilization)))
        state.predictions.filter_by_id_hash(state.max_id_hash)
        state.labels.filter_by_id_hash(state.max_id_hash)
        self._index.rebuild()
        return True

    def _record_label_times(self, times: IntArray) -> None:
        state = self.state
        times = np.sort(times)
        if state.last_label_time is None:
            state.first_label_time = int(times[0])
            state.last_label_time = int(times[0])
        gaps = np.diff(times, prepend=state.last_label_time)
        state.max_label_gap = max(state.max_label_gap, int(gaps.max()))
        state.last_label_time = max(state.last_label_time, int(times[-1]))

    def _find_deduplication_start(self, retain_from: int) -> int:
        """Return the position of the first prediction that is retained to detect duplicates."""
        log = self.state.predictions
        has_joined = self.state.counts.joined > 0
        row_count = self._settings.max_waiting // _DEDUPLICATION_ROWS_DIVISOR if has_joined else 0
        return log.find_position(retain_from) - row_count if len(log) > row_count else 0

    def _assign_missing_ids(self, events: LabeledPredictions) -> LabeledPredictions:
        """Assign a unique id to each event without one, so that an inline label is joined like any other."""
        missing_rows = np.flatnonzero(events.id == 0)
        if not len(missing_rows):
            return events
        sequence_numbers = self.state.missing_id_count + 1 + np.arange(len(missing_rows), dtype=np.uint64)
        ids = events.id.copy()
        ids[missing_rows] = _hash_sequence_numbers(sequence_numbers)
        self.state.missing_id_count += len(missing_rows)
        return replace(events, id=ids)

    def _join_predictions(self, predictions: Predictions, label_positions: IntArray) -> LabeledPredictions:
        """Return those of the new ``predictions`` whose label arrived before them."""
        has_label = label_positions >= 0
        joined = self._attach_labels_at(predictions.filter_rows(has_label), label_positions[has_label])
        self.state.counts.unmatched_labels -= len(joined)
        return joined

    def _join_labels(self, labels: Labels) -> LabeledPredictions | None:
        """Add ``labels`` to their log, and return the predictions that they match."""
        counts = self.state.counts
        sampled = labels.filter_rows(labels.id <= self.state.max_id_hash)
        counts.unsampled_labels += len(labels) - len(sampled)
        prediction_positions, duplicate_positions = self._index.add(LABEL_SIDE, sampled)
        is_duplicate = duplicate_positions >= 0
        if is_duplicate.any():
            originals = self.state.labels.take(duplicate_positions[is_duplicate])
            conflict_count = int((originals.label != sampled.label[is_duplicate]).sum())
            counts.conflicts += conflict_count
            counts.repeated_labels += int(is_duplicate.sum()) - conflict_count
        new_labels = sampled.filter_rows(~is_duplicate)
        prediction_positions = prediction_positions[~is_duplicate]
        has_prediction = prediction_positions >= 0
        matched = new_labels.filter_rows(has_prediction)
        counts.unmatched_labels += len(new_labels) - len(matched)
        if not matched:
            return None
        predictions = self.state.predictions.take(prediction_positions[has_prediction])
        return predictions.with_labels(matched.label, matched.time)

    def _attach_labels_at(self, predictions: Predictions, label_positions: IntArray) -> LabeledPredictions:
        """Attach the labels at ``label_positions`` in the label log, where -1 means no label."""
        values = np.full(len(predictions), np.nan)
        label_times = np.full(len(predictions), MAX_TIMESTAMP)
        has_label = label_positions >= 0
        if has_label.any():
            labels = self.state.labels.take(label_positions[has_label])
            values[has_label] = labels.label
            label_times[has_label] = labels.time
        return predictions.with_labels(values, label_times)

    def _is_within_horizon(self, rows: LabeledPredictions) -> BoolArray:
        return rows.label_time - rows.time <= self._settings.horizon


def _hash_sequence_numbers(numbers: HashArray) -> HashArray:
    """Map distinct ``numbers`` to distinct, uniformly distributed ids by Fibonacci hashing."""
    return numbers * _FIBONACCI_HASH_MULTIPLIER
