"""This instance's view of one monitor. The worker writes it, and the HTTP threads read it."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from streamdrift.engine.status import AggregatorStatus
from streamdrift.incidents.messages import MESSAGE_TYPES, Message
from streamdrift.report.live_state import LiveState, SidecarActivity
from streamdrift.serving.history import OutputHistory
from streamdrift.serving.logs import redact_secrets
from streamdrift.serving.observer import Backlog, IngestCounts
from streamdrift.serving.webhook import WebhookNotifier
from streamdrift.times import SECOND

# Longer than any one iteration of a healthy worker, such as fitting a reference or waiting for a rebalance.
HEARTBEAT_TIMEOUT_SECONDS = 120
# Longer than a failover under the default settings, during which every instance reports a problem.
PROBLEM_TIMEOUT_SECONDS = 30
# A call to an unreachable broker blocks until it times out. After this long, the report shows its age.
MAX_STATUS_AGE_SECONDS = 15


@dataclass(frozen=True)
class MonitorSnapshot:
    """Immutable, so that readers need no lock."""

    last_heartbeat_seconds: float  # on the monotonic clock
    is_connected: bool = False
    problem: str | None = None  # why the worker makes no progress
    failure: str | None = None  # the error that stopped the worker, until a new one is ready
    # Returns the last status that any leader has published, unless it is stale.
    get_published_status: Callable[[], AggregatorStatus | None] = field(default=lambda: None, repr=False)
    problem_start_seconds: float = 0.0  # on the monotonic clock; a change of the problem does not reset it
    status: AggregatorStatus | None = None  # None unless this instance is the leader
    # These two outlast an error that ends the leadership, until the instance is ready in another role.
    last_known_status: AggregatorStatus | None = None
    history: OutputHistory = field(default_factory=OutputHistory)
    last_progress_seconds: float = 0.0  # of the last commit or ready heartbeat, on the monotonic clock
    has_been_ready: bool = False
    backlog: Backlog | None = None  # None unless this instance is the leader and has measured it
    lag: Mapping[str, int] = field(default_factory=dict)  # unread records, by source
    # The counters start with every label at zero, so that Prometheus sees their first increase.
    record_counts: Mapping[str, int] = field(default_factory=lambda: {"events": 0, "labels": 0})
    dropped_counts: Mapping[tuple[str, str], int] = field(default_factory=dict)  # by stream and cause
    message_counts: Mapping[str, int] = field(default_factory=lambda: dict.fromkeys(MESSAGE_TYPES, 0))

    @property
    def is_alive(self) -> bool:
        return time.monotonic() - self.last_heartbeat_seconds < HEARTBEAT_TIMEOUT_SECONDS

    @property
    def is_healthy(self) -> bool:
        is_stalled = self.problem and time.monotonic() - self.problem_start_seconds >= PROBLEM_TIMEOUT_SECONDS
        return self.is_alive and not (is_stalled or self.failure)

    @property
    def is_ready(self) -> bool:
        return self.is_connected and self.is_alive

    def get_live_state(self) -> LiveState:
        """Return what this instance is doing now, for display."""
        age_seconds = time.monotonic() - self.last_progress_seconds
        if not self.has_been_ready and self.is_healthy:
            activity = SidecarActivity.STARTING
        elif not self.is_ready or age_seconds > MAX_STATUS_AGE_SECONDS:
            activity = SidecarActivity.INTERRUPTED
        elif self.backlog and self.backlog.is_catching_up:
            activity = SidecarActivity.CATCHING_UP
        else:
            activity = SidecarActivity.LIVE
        return LiveState(
            activity,
            now=round(time.time() * SECOND),
            unread_record_count=self.backlog.record_count if self.backlog else None,
            problem=self.problem,
            status_age=round(age_seconds) * SECOND if self.last_known_status else None,
        )


class MonitorObserver:
    """Implements ``WorkerObserver``: replaces ``snapshot`` on each call, and notifies the webhook."""

    def __init__(self, name: str, webhook: WebhookNotifier | None = None) -> None:
        self.name = name
        self.webhook = webhook
        self.snapshot = MonitorSnapshot(last_heartbeat_seconds=time.monotonic())
        self._lock = threading.RLock()
        for stream in self.snapshot.record_counts:
            self.record_ingest_counts(IngestCounts(f"{stream}/0", 0))

    def record_heartbeat(self, is_ready: bool, problem: str | None = None) -> None:
        now_seconds = time.monotonic()
        self._update_snapshot(
            last_heartbeat_seconds=now_seconds,
            is_connected=is_ready,
            failure=None if is_ready else self.snapshot.failure,
            problem=problem and redact_secrets(problem),
            problem_start_seconds=self.snapshot.problem_start_seconds
            if self.snapshot.problem
            else now_seconds,
        )
        if is_ready:
            self._update_snapshot(has_been_ready=True, last_progress_seconds=now_seconds)
            if self.snapshot.last_known_status and not self.snapshot.status:
                self._update_snapshot(last_known_status=None, history=OutputHistory())
        if self.webhook:
            self.webhook.handle_heartbeat(is_ready)

    def record_failure(self, cause: str) -> None:
        """Record that the worker has stopped or hung. The next ready heartbeat clears that."""
        self._update_snapshot(failure=cause, is_connected=False)

    def record_status_source(self, get_published_status: Callable[[], AggregatorStatus | None]) -> None:
        self._update_snapshot(get_published_status=get_published_status)

    def record_ingest_counts(self, counts: IngestCounts) -> None:
        stream = counts.source.partition("/")[0]
        counts_by_cause = {
            "rejected": counts.rejected_count,
            "late": 0,  # late events are used, but dashboards may still query this series
            "stray": counts.invalid_timestamp_count,
            **counts.skipped_counts,
        }
        dropped_counts = {(stream, cause): count for cause, count in counts_by_cause.items()}
        with self._lock:
            self._update_snapshot(
                record_counts=_add_counts(self.snapshot.record_counts, {stream: counts.record_count}),
                dropped_counts=_add_counts(self.snapshot.dropped_counts, dropped_counts),
            )

    def record_lag(self, lag_by_source: Mapping[str, int]) -> None:
        self._update_snapshot(lag=dict(lag_by_source))

    def handle_leadership_change(self, status: AggregatorStatus | None) -> None:
        if status:
            self._record_status(status)
        else:
            self._update_snapshot(status=None, backlog=None)
        if self.webhook:
            self.webhook.handle_leadership_change(status)

    def record_backlog(self, backlog: Backlog) -> None:
        self._update_snapshot(backlog=backlog)

    def record_history(self, history: OutputHistory) -> None:
        self._update_snapshot(history=history)

    def handle_commit(
        self,
        messages: Sequence[Message],
        metrics: pa.Table,
        status: AggregatorStatus,
        backfill_ids: Collection[str],
    ) -> None:
        with self._lock:
            message_counts = _add_counts(
                self.snapshot.message_counts, Counter(message.type for message in messages)
            )
            self._update_snapshot(message_counts=message_counts)
            self._record_status(status)
        if self.webhook:
            self.webhook.handle_commit(messages, status, backfill_ids)

    def _record_status(self, status: AggregatorStatus) -> None:
        self._update_snapshot(status=status, last_known_status=status, last_progress_seconds=time.monotonic())

    def _update_snapshot(self, **changes: Any) -> None:
        with self._lock:
            self.snapshot = replace(self.snapshot, **changes)


def _add_counts(counts: Mapping[Any, int], increments: Mapping[Any, int]) -> dict[Any, int]:
    return {**counts, **{key: counts.get(key, 0) + count for key, count in increments.items()}}
