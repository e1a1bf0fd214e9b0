"""The metadata topic (suffix ``.board``): a compacted topic that every instance reads into memory.

| key                | written by             | value                   |
|--------------------|------------------------|-------------------------|
| origin/TOPIC       | the leader             | ``StartOffsets``        |
| plan/FROM/ID       | the leader             | ``AggregationSpec``     |
| bulletin           | the leader             | ``StatusRecord``        |
| command/SLOT       | the leader             | ``CommandResult``       |
| refusal/SLOT       | the leader             | ``CommandResult``       |
| position/TOPIC/N   | the partition's owner  | ``PartitionCheckpoint`` |
| failure            | a failed instance      | ``FailureRecord``       |

Offsets are restored from this topic, because the consumer group's offsets expire while a monitor is stopped.
"""

from dataclasses import dataclass
from enum import StrEnum

from streamdrift.engine.spec import AggregationSpec
from streamdrift.engine.status import AggregatorStatus
from streamdrift.incidents.commands import MAX_RETAINED_COMMANDS, Command
from streamdrift.kafka.clients.bounded_reads import read_to_end
from streamdrift.kafka.clients.client import KafkaBatch, KafkaCluster, KafkaRecord, Partition
from streamdrift.kafka.state.chunking import ChunkAssembler, split_into_chunks
from streamdrift.serialization import codec
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.kafka import (
    CommandResultV2,
    LastRecordV2,
    PartitionCheckpointV2,
    StartOffsetsV2,
    StatusRecordV2,
)
from streamdrift.times import MIN_TIMESTAMP

# A refusal is needed only until its sender has read it.
_REFUSAL_SLOT_COUNT = 256
# Even without traffic, a running leader publishes its status each time a partition is declared idle.
# A status older than this multiple of ``kafka.idle_after`` therefore suggests that no instance is running.
_STALE_STATUS_FACTOR = 2


class _KeyPrefix(StrEnum):
    """The first segment of a record key. The values are part of the stored format."""

    START_OFFSETS = "origin"
    SPEC = "plan"
    STATUS = "bulletin"
    PARTITION_CHECKPOINT = "position"
    APPLIED_COMMAND = "command"
    REFUSED_COMMAND = "refusal"
    FAILURE = "failure"


@stored_as(StartOffsetsV2)
@dataclass(frozen=True)
class StartOffsets:
    """Where the monitor's first run started in an input topic."""

    topic: str
    offsets: dict[int, int]  # by partition number; a partition added later starts at its earliest offset
    topic_id: str | None = None


@stored_as(LastRecordV2)
@dataclass(frozen=True)
class LastRecord:
    """The last record read from a partition. If its offset holds another one, the log was truncated."""

    offset: int
    record_time: int  # Kafka's timestamp
    max_record_time: int  # of all records read

    @staticmethod
    def from_batch(batch: KafkaBatch, previous: LastRecord | None) -> LastRecord:
        max_time = max(int(batch.record_times.max()), previous.max_record_time if previous else MIN_TIMESTAMP)
        return LastRecord(int(batch.offsets[-1]), int(batch.record_times[-1]), max_time)


@stored_as(PartitionCheckpointV2)
@dataclass(frozen=True)
class PartitionCheckpoint:
    """Everything that the next owner of an input partition needs to resume."""

    partition: Partition
    offset: int  # of the next record
    last_active_at: int  # wall-clock time of the last valid record, or of the first assignment
    watermark_state: str | None = None  # a serialized WatermarkState
    watermark: int = MIN_TIMESTAMP
    is_idle: bool = False
    topic_id: str | None = None  # of the topic to which the offsets belong
    last_record: LastRecord | None = None


@stored_as(StatusRecordV2)
@dataclass(frozen=True)
class StatusRecord:
    """The leader's status at a commit."""

    status: AggregatorStatus
    checkpoint_number: int  # of the last checkpoint in the state topic
    published_at: int  # wall-clock time
    file_reference_id: str | None  # of the reference.path that the leader has applied

    def is_stale(self, now: int, idle_timeout: int) -> bool:
        """Return whether no leader seems to be running. ``idle_timeout`` is ``kafka.idle_after``."""
        return now - self.published_at > _STALE_STATUS_FACTOR * idle_timeout


@dataclass(frozen=True)
class FailureRecord:
    """Why a monitor of a fleet stopped. It is stored as UTF-8 text, and the next status supersedes it."""

    cause: str


@stored_as(CommandResultV2)
@dataclass(frozen=True)
class CommandResult:
    """The leader's answer to a command. Keys form a ring buffer, so compaction bounds the topic."""

    command: Command  # with its times, unless it was refused
    sequence_number: int  # among the applied commands, from 0; for a refusal, its summaries offset
    error: str | None = None  # why it was refused


type MetadataEntry = (
    StartOffsets | AggregationSpec | PartitionCheckpoint | StatusRecord | CommandResult | FailureRecord
)


class MetadataStore:
    """The contents of the metadata topic, up to ``offset``.

    It holds only committed records, so it remains valid across aborts, rebalances and reconnections.
    """

    def __init__(self, topic: str) -> None:
        self.partition = Partition(topic, 0)
        self.offset = 0
        self.start_offsets: dict[str, StartOffsets] = {}  # by topic
        self.specs: list[AggregationSpec] = []  # in order of publication
        self.partition_checkpoints: dict[Partition, PartitionCheckpoint] = {}
        self._command_results: dict[str, CommandResult] = {}  # by key
        self.failure_record: FailureRecord | None = None
        self._serialized_status: bytes | None = None  # deserialized on demand
        self._chunk_assembler = ChunkAssembler()

    @property
    def status_record(self) -> StatusRecord | None:
        """The latest status, or ``None`` if no leader has committed yet."""
        if not self._serialized_status:
            return None
        description = f"the status record in the topic {self.partition.topic}"
        return codec.deserialize(self._serialized_status, StatusRecord, description)

    def list_command_results(self) -> list[CommandResult]:
        """Return the retained results, in no particular order."""
        return list(self._command_results.values())

    def get_last_topic_id(self, topic: str) -> str | None:
        """Return the id that an input topic had when it was last read, if that is known."""
        checkpoint = self.partition_checkpoints.get(Partition(topic, 0))
        return checkpoint.topic_id if checkpoint else None

    def read_updates(self, cluster: KafkaCluster) -> None:
        """Read the topic from ``offset`` to its current end."""
        for batch in read_to_end(cluster, self.partition, self.offset):
            self.add_batch(batch)

    def add_batch(self, batch: KafkaBatch) -> None:
        """Apply the next records of the topic, and advance ``offset``."""
        for key, value in zip(batch.get_keys(), batch.values, strict=True):
            self.add_record(key, value)
        self.offset = batch.next_offset

    def add_record(self, key: bytes | None, value: bytes | None) -> None:
        """Apply one record. Raises ``StateError`` if it is damaged."""
        if assembled := self._chunk_assembler.add_chunk(key, value, self.partition.topic):
            self._apply_entry(*assembled)

    def to_records(self, entry: MetadataEntry) -> list[KafkaRecord]:
        """Return the records that publish ``entry``. The store changes only when they are read back."""
        match entry:
            case StartOffsets():
                name = f"{_KeyPrefix.START_OFFSETS}/{entry.topic}"
            case AggregationSpec():
                name = f"{_KeyPrefix.SPEC}/{entry.effective_from}/{entry.id}"
            case PartitionCheckpoint():
                name = f"{_KeyPrefix.PARTITION_CHECKPOINT}/{entry.partition}"
            case StatusRecord():
                name = _KeyPrefix.STATUS
            case CommandResult(error=None):
                name = f"{_KeyPrefix.APPLIED_COMMAND}/{entry.sequence_number % MAX_RETAINED_COMMANDS}"
            case CommandResult():
                name = f"{_KeyPrefix.REFUSED_COMMAND}/{entry.sequence_number % _REFUSAL_SLOT_COUNT}"
            case FailureRecord():
                return split_into_chunks(self.partition.topic, _KeyPrefix.FAILURE, entry.cause.encode())
        return split_into_chunks(self.partition.topic, name, codec.serialize(entry))

    def _apply_entry(self, name: str, value: bytes) -> None:
        description = f"{name} in the topic {self.partition.topic}"
        match name.partition("/")[0]:
            case _KeyPrefix.START_OFFSETS:
                start_offsets = codec.deserialize(value, StartOffsets, description)
                self.start_offsets[start_offsets.topic] = start_offsets
            case _KeyPrefix.SPEC:
                self.specs.append(codec.deserialize(value, AggregationSpec, description))
            case _KeyPrefix.PARTITION_CHECKPOINT:
                checkpoint = codec.deserialize(value, PartitionCheckpoint, description)
                self.partition_checkpoints[checkpoint.partition] = checkpoint
            case _KeyPrefix.STATUS:
                self._serialized_status = value
                self.failure_record = None
            case _KeyPrefix.FAILURE:
                self.failure_record = FailureRecord(value.decode(errors="replace"))
            case _KeyPrefix.APPLIED_COMMAND | _KeyPrefix.REFUSED_COMMAND:
                self._command_results[name] = codec.deserialize(value, CommandResult, description)
