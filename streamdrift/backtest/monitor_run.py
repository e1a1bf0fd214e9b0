"""Runs streamdrift on a history: once unmodified, and then one trial per injected change, from a snapshot."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from streamdrift.backtest.cache import cache_feature_columns
from streamdrift.backtest.cases import BacktestCase, CaseKind
from streamdrift.backtest.history import BacktestHistory
from streamdrift.backtest.snapshots import RunnerSnapshotStore
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.incidents.messages import INCIDENT_OPENED, INCIDENT_RESOLVED, RETRAIN_REQUESTED, Message
from streamdrift.replay.session import EVENTS_SOURCE, LABELS_SOURCE
from streamdrift.times import MAX_TIMESTAMP, MIN_TIMESTAMP

# A trial's batch size doubles from the initial to the maximum, because most trials stop early.
_INITIAL_BATCH_EVENTS = 1_000
_MAX_BATCH_EVENTS = 20_000
_LABEL_INCIDENT_KINDS = ("concept", "performance", "label")
_ALARM_DRIFT_SCORE = 1  # a drift score is a statistic divided by its threshold


class BacktestMonitorRun:
    """streamdrift with one configuration, as an ``AlertingMethod``.

    The constructor runs ``runner`` over the unmodified ``history``, and saves a snapshot at each of
    ``onsets``. A case with an injected change must start at one of them. ``messages`` and ``status`` are the
    results of the unmodified run.
    """

    def __init__(self, runner: LocalRunner, history: BacktestHistory, onsets: Collection[int]) -> None:
        self._history = history
        self._snapshots = RunnerSnapshotStore()
        # The onset of the latest trial, and the history from that time with cached columns.
        self._cached_history: tuple[int, BacktestHistory] | None = None
        self.messages: list[Message] = []
        start_time = MIN_TIMESTAMP
        for onset in sorted(set(onsets)):
            self._run_unmodified(runner, start_time, onset)
            self._snapshots.save_snapshot(onset, runner)
            start_time = onset
        self._run_unmodified(runner, start_time, MAX_TIMESTAMP)
        self.messages += runner.finish().messages
        self.messages.sort(key=attrgetter("time"))
        self.status = runner.aggregator.get_status()

    def get_opened_messages(self) -> list[Message]:
        return [message for message in self.messages if message.type == INCIDENT_OPENED]

    def get_alert_times(self) -> Sequence[int]:
        return [message.time for message in self.get_opened_messages()]

    def find_first_alert_time(self, case: BacktestCase) -> int | None:
        """Return the time of the first message that matches ``case``, or ``None`` for a miss.

        An update of an incident that was open at the onset matches only through a new kind or feature.
        """
        prior_attributions = _extract_attributions(self._get_latest_messages_before(case.onset))
        messages: Iterable[Message] = self.messages
        if case.change:
            messages = chain.from_iterable(
                self._run_trial(self._snapshots.restore_snapshot(case.onset), case)
            )
        for message in messages:
            if case.onset <= message.time < case.deadline:
                new_attributions = _extract_attributions([message]) - prior_attributions
                if any(attribution.matches_case(case) for attribution in new_attributions):
                    return message.time
        return None

    def find_detected_features(self, case: BacktestCase, features: Collection[str]) -> set[str]:
        """Run a trial of ``case``, and return those of ``features`` that are detected.

        A feature is detected if an alert names it. Incident updates are rate-limited, so it also counts as
        detected if its drift score reaches the threshold.
        """
        runner = self._snapshots.restore_snapshot(case.onset)
        detected: set[str | None] = set()
        for messages in self._run_trial(runner, case):
            attributions = _extract_attributions(m for m in messages if m.time <= case.deadline)
            detected.update(attribution.feature for attribution in attributions)
            drift_scores = runner.aggregator.get_status().drift_scores
            detected.update(name for name, score in drift_scores.items() if score >= _ALARM_DRIFT_SCORE)
            if detected.issuperset(features):
                break
        return {feature for feature in features if feature in detected}

    def find_features_in_incidents(self, start_time: int, end_time: int) -> set[str | None]:
        """Return the features that are in an incident of the unmodified run in ``[start_time, end_time)``.

        The result contains ``None`` if an incident concerns the labels. Volume incidents are ignored.
        """
        messages_in_range = (message for message in self.messages if start_time <= message.time < end_time)
        messages = chain(self._get_latest_messages_before(start_time), messages_in_range)
        return {
            attribution.feature
            for attribution in _extract_attributions(messages)
            if attribution.kind != "volume"
            and (attribution.feature or attribution.kind in _LABEL_INCIDENT_KINDS)
        }

    def _run_unmodified(self, runner: LocalRunner, start_time: int, end_time: int) -> None:
        history = self._history.select_time_range(start_time, end_time)
        for messages in feed_history(runner, history, _MAX_BATCH_EVENTS):
            self.messages += messages

    def _run_trial(self, runner: LocalRunner, case: BacktestCase) -> Iterator[list[Message]]:
        """Lazily feed the modified history of ``case`` to ``runner``, and yield each batch's messages."""
        if not self._cached_history or self._cached_history[0] != case.onset:
            remaining_history = self._history.select_time_range(case.onset, MAX_TIMESTAMP)
            self._cached_history = case.onset, cache_feature_columns(remaining_history)
        modified_history = case.build_modified_history(self._cached_history[1])
        if case.kind is not CaseKind.CONCEPT:
            # Feature drift detection does not use labels, so dropping them only saves time.
            modified_history = replace(modified_history, labels=modified_history.labels.slice(0, 0))
        yield from feed_history(runner, modified_history)
        yield runner.finish().messages

    def _get_latest_messages_before(self, time: int) -> Iterable[Message]:
        """Return the last message of each incident before ``time``."""
        return {m.subject: m for m in self.messages if m.time < time and m.type != RETRAIN_REQUESTED}.values()


class _AlertAttribution(NamedTuple):
    """An incident's kind, with one of the features that it names."""

    incident_id: str
    kind: str
    feature: str | None  # None for an incident that concerns the labels, or names no feature

    def matches_case(self, case: BacktestCase) -> bool:
        if case.kind is CaseKind.CONCEPT:
            return self.kind in _LABEL_INCIDENT_KINDS
        return case.feature in (None, self.feature)


def _extract_attributions(messages: Iterable[Message]) -> set[_AlertAttribution]:
    """Return the attributions of those ``messages`` that open or update an incident."""
    attributions: set[_AlertAttribution] = set()
    for message in messages:
        if message.type in (INCIDENT_RESOLVED, RETRAIN_REQUESTED):
            continue
        kind = message.data["kind"]
        features = () if kind in _LABEL_INCIDENT_KINDS else message.data["features"]
        attributions.update(_AlertAttribution(message.subject, kind, name) for name in features or [None])
    return attributions


def feed_history(
    runner: LocalRunner, history: BacktestHistory, batch_size: int = _INITIAL_BATCH_EVENTS
) -> Iterator[list[Message]]:
    """Lazily feed ``history`` to ``runner``, and yield each batch's messages.

    Events and labels are interleaved by time, so no label is processed before its arrival. ``batch_size`` is
    the event count of the first batch; it doubles up to ``_MAX_BATCH_EVENTS``.
    """
    start_time = MIN_TIMESTAMP
    while start_time < MAX_TIMESTAMP:
        remaining_count = len(history.events) - np.searchsorted(history.events.time, start_time)
        is_last_batch = batch_size >= remaining_count
        end_time = MAX_TIMESTAMP if is_last_batch else history.get_time_after_events(start_time, batch_size)
        chunk = history.select_time_range(start_time, end_time)
        for source, batch in ((EVENTS_SOURCE, chunk.events), (LABELS_SOURCE, chunk.labels)):
            if len(batch):
                _, output = runner.process_batch(source, batch, is_sorted=True)
                yield output.messages
        start_time = end_time
        batch_size = min(2 * batch_size, _MAX_BATCH_EVENTS)
