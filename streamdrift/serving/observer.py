"""The interface through which a worker reports to the sidecar. No call blocks, or affects the detection."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import pyarrow as pa

    from streamdrift.engine.status import AggregatorStatus
    from streamdrift.incidents.messages import Message
    from streamdrift.serving.history import OutputHistory


@dataclass(frozen=True)
class IngestCounts:
    """The number of records read from one source, such as ``events/3``, and of those not used."""

    source: str
    record_count: int
    rejected_count: int = 0
    invalid_timestamp_count: int = 0
    skipped_counts: Mapping[str, int] = field(default_factory=dict)  # by cause


@dataclass(frozen=True)
class Backlog:
    """The unread records of the whole monitor, as the leader measures them."""

    record_count: int
    is_catching_up: bool  # False if they are only the records of the last few seconds


class WorkerObserver(Protocol):
    def record_heartbeat(self, is_ready: bool, problem: str | None = None, /) -> None:
        """Record an iteration of the worker's loop. It is ready while it can process its input.

        ``problem`` says why it makes no progress. A worker that is restoring state is unready without one.
        """

    def record_ingest_counts(self, counts: IngestCounts, /) -> None:
        """Add the counts of records that have been committed."""

    def record_lag(self, lag_by_source: Mapping[str, int], /) -> None:
        """Replace the number of unread records of each source that this instance owns."""

    def handle_leadership_change(self, status: AggregatorStatus | None, /) -> None:
        """Record that this instance has restored the aggregator, or with ``None`` that it has released it."""

    def record_backlog(self, backlog: Backlog, /) -> None:
        """Replace the backlog. Only the leader reports one."""

    def record_history(self, history: OutputHistory, /) -> None:
        """Replace the committed history, which is displayed and never sent. Only the leader reports one."""

    def handle_commit(
        self,
        messages: Sequence[Message],
        metrics: pa.Table,
        status: AggregatorStatus,
        backfill_ids: Collection[str],
        /,
    ) -> None:
        """Record committed output. ``backfill_ids`` has the ids of the messages with the backfill header."""
