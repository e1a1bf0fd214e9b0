"""Format 2: the records on the three internal topics."""

from streamdrift.serialization.record import Record, StoredArray
from streamdrift.serialization.schemas.engine import AggregatorStateV2, AggregatorStatusV2, ReferenceV2
from streamdrift.serialization.schemas.incidents import CommandV2


class IncompleteValueV2(Record):
    checksum: int
    chunks: list[StoredArray]


class ChunkAssemblerV2(Record):
    incomplete_values: dict[str, IncompleteValueV2]


class MetricBlockV2(Record):
    start_time: int
    tier_index: int
    has_feature_metrics: bool
    parquet_bytes: StoredArray


class MetricHistoryV2(Record):
    blocks: tuple[MetricBlockV2, ...]
    latest_time: int


class IncidentLogV2(Record):
    resolved_time: int | None
    json_bytes: StoredArray


class OutputHistoryV2(Record):
    incident_logs: dict[str, IncidentLogV2]
    metrics: MetricHistoryV2
    sensitive_paths: tuple[str, ...]


class AggregatorCheckpointV2(Record):
    aggregator_state: AggregatorStateV2
    number: int
    summaries_offset: int
    chunk_assembler: ChunkAssemblerV2
    input_offsets: dict[str, int]
    idle_partitions: set[str]
    gap_warnings: list[str]
    missed_offset_count: int
    file_reference_id: str | None
    file_reference_format: int
    summaries_topic_id: str | None
    partitions_in_gap: set[str]
    output_history: OutputHistoryV2


class StartOffsetsV2(Record):
    topic: str
    offsets: dict[int, int]
    topic_id: str | None


class PartitionV2(Record, array_like=True):
    topic: str
    number: int


class LastRecordV2(Record):
    offset: int
    record_time: int
    max_record_time: int


class PartitionCheckpointV2(Record):
    partition: PartitionV2
    offset: int
    last_active_at: int
    watermark_state: str | None
    watermark: int
    is_idle: bool
    topic_id: str | None
    last_record: LastRecordV2 | None


class StatusRecordV2(Record):
    status: AggregatorStatusV2
    checkpoint_number: int
    published_at: int
    file_reference_id: str | None


class SummaryRecordV2(Record):
    partition: PartitionV2
    start_offset: int
    end_offset: int
    is_idle: bool
    serialized_aggregates: list[bytes]
    first_event_time: int | None


class RebaseRequestV2(Record):
    reference: ReferenceV2
    backlog_end_time: int
    kept_features: tuple[str, ...] | None


class CommandResultV2(Record):
    command: CommandV2
    sequence_number: int
    error: str | None
