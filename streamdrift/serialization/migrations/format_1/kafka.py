"""Format 1: the records on the three internal topics."""

from msgspec import field

from streamdrift.serialization.migrations.format_1.engine import (
    AggregatorStateV1,
    AggregatorStatusV1,
    ReferenceV1,
)
from streamdrift.serialization.record import Record, StoredArray


class IncompleteValueV1(Record):
    checksum: int = field(name="digest")
    chunks: list[StoredArray] = field(name="frames")


class ChunkAssemblerV1(Record):
    incomplete_values: dict[str, IncompleteValueV1] = field(name="unfinished")


class AggregatorCheckpointV1(Record):
    aggregator_state: AggregatorStateV1 = field(name="judge")
    number: int
    summaries_offset: int = field(name="offset")
    chunk_assembler: ChunkAssemblerV1 = field(name="assembler")
    input_offsets: dict[str, int] = field(name="reached")
    idle_partitions: set[str] = field(name="idle")
    gap_warnings: list[str] = field(name="gaps")
    missed_offset_count: int = field(name="missed")
    file_reference_id: str | None = field(name="file_reference")


class StartOffsetsV1(Record):
    topic: str
    offsets: dict[int, int]


class PartitionV1(Record, array_like=True):
    topic: str
    number: int


class PartitionCheckpointV1(Record):
    partition: PartitionV1
    offset: int
    last_active_at: int = field(name="active_at")
    watermark_state: str | None = field(name="mark")
    watermark: int
    is_idle: bool = field(name="idle")


class StatusRecordV1(Record):
    status: AggregatorStatusV1
    checkpoint_number: int = field(name="checkpoint")
    published_at: int = field(name="posted_at")


class SummaryRecordV1(Record):
    partition: PartitionV1
    start_offset: int = field(name="start")
    end_offset: int = field(name="end")
    is_idle: bool = field(name="idle")
    serialized_aggregates: list[bytes] = field(name="parcels")


class RebaseRequestV1(Record):
    reference: ReferenceV1
    backlog_end_time: int = field(name="newest")
