"""A ``WorkerObserver`` for workers that run without a sidecar."""

from collections.abc import Collection, Mapping, Sequence

import pyarrow as pa

from streamdrift.engine.status import AggregatorStatus
from streamdrift.incidents.messages import Message
from streamdrift.serving.history import OutputHistory
from streamdrift.serving.observer import Backlog, IngestCounts


class NullObserver:
    """Ignores every call."""

    def record_heartbeat(self, is_ready: bool, problem: str | None = None) -> None: ...

    def record_ingest_counts(self, counts: IngestCounts) -> None: ...

    def record_lag(self, lag_by_source: Mapping[str, int]) -> None: ...

    def handle_leadership_change(self, status: AggregatorStatus | None) -> None: ...

    def record_backlog(self, backlog: Backlog) -> None: ...

    def record_history(self, history: OutputHistory) -> None: ...

    def handle_commit(
        self,
        messages: Sequence[Message],
        metrics: pa.Table,
        status: AggregatorStatus,
        backfill_ids: Collection[str],
    ) -> None: ...
