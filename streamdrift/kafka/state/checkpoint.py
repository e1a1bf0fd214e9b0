"""Stores the aggregator's state in a compacted topic, as an incremental snapshot.

A snapshot is a head, under the key ``head``, that refers to content-addressed chunks, each under the key
``chunk/HASH``. A new checkpoint writes only the chunks that changed, and tombstones for the unused ones.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from streamdrift.config import Config
from streamdrift.engine.aggregator_state import AggregatorState
from streamdrift.engine.warmup import reduce_stored_array
from streamdrift.errors import StateError
from streamdrift.kafka.clients.bounded_reads import read_to_end
from streamdrift.kafka.clients.client import KafkaBatch, KafkaCluster, KafkaRecord, Partition
from streamdrift.kafka.state.chunk_cache import CHUNK_KEY_PREFIX, ChunkCache
from streamdrift.kafka.state.chunking import ChunkAssembler, split_into_chunks
from streamdrift.serialization import codec
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.framing import FORMAT_VERSION
from streamdrift.serialization.schemas.kafka import AggregatorCheckpointV2
from streamdrift.serving.history import OutputHistory

# Record keys are part of the stored format.
_HEAD_KEY = "head"


@stored_as(AggregatorCheckpointV2)
@dataclass
class AggregatorCheckpoint:
    """Everything that a new leader needs to resume. Partitions are named ``TOPIC/NUMBER``."""

    aggregator_state: AggregatorState
    number: int = 0  # incremented for each checkpoint written
    summaries_offset: int = 0  # of the next record on the summaries topic
    chunk_assembler: ChunkAssembler = field(default_factory=ChunkAssembler)
    input_offsets: dict[str, int] = field(default_factory=dict)  # end offset of the last summary record
    idle_partitions: set[str] = field(default_factory=set)
    gap_warnings: list[str] = field(default_factory=list)  # the most recent ones
    missed_offset_count: int = 0  # total size of all gaps in the input
    file_reference_id: str | None = None  # of the reference last loaded from reference.path
    file_reference_format: int = FORMAT_VERSION  # content ids are comparable only within one format
    summaries_topic_id: str | None = None  # of the topic to which summaries_offset belongs
    partitions_in_gap: set[str] = field(default_factory=set)  # with no event since their last gap
    output_history: OutputHistory = field(default_factory=OutputHistory)  # for the live report


class CheckpointStore:
    """Reads and writes the state topic. It tracks the stored chunks, so a failed commit invalidates it."""

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._snapshot_writer = codec.IncrementalSnapshotWriter()
        self._stored_chunk_ids: set[str] = set()

    def restore_checkpoint(
        self,
        cluster: KafkaCluster,
        expected_number: int | None,
        record_heartbeat: Callable[[], None],
        config: Config,
    ) -> AggregatorCheckpoint | None:
        """Return the last checkpoint, or ``None`` on the first run. Calls ``record_heartbeat`` per batch.

        ``expected_number`` is the checkpoint number in the status record. Any other checkpoint would repeat
        or lose output, and raises ``StateError``.
        """

        def read_batches(start_offset: int) -> Iterator[KafkaBatch]:
            for batch in read_to_end(cluster, Partition(self._topic, 0), start_offset):
                record_heartbeat()
                yield batch

        head = None
        chunks = ChunkCache(read_batches)
        head_assembler = ChunkAssembler()
        for batch in read_batches(0):
            for key, value, offset in zip(
                batch.get_keys(), batch.values, batch.offsets.tolist(), strict=True
            ):
                if key and key.startswith(CHUNK_KEY_PREFIX):
                    chunks.add_record(key, value, offset)
                elif assembled := head_assembler.add_chunk(key, value, self._topic):
                    _, head = assembled
        self._stored_chunk_ids = set(chunks)
        description = f"the state in the topic {self._topic}"
        checkpoint = None
        if head:
            reduce_array = partial(reduce_stored_array, config=config)
            checkpoint = codec.restore_snapshot(head, chunks, AggregatorCheckpoint, description, reduce_array)
        actual_number = checkpoint.number if checkpoint else None
        if actual_number != expected_number:
            raise StateError(
                f"{description} is damaged: it holds {_describe_checkpoint(actual_number)}, "
                f"and the status in the .board topic refers to {_describe_checkpoint(expected_number)}"
            )
        return checkpoint

    def to_records(self, checkpoint: AggregatorCheckpoint) -> list[KafkaRecord]:
        """Return the records that store ``checkpoint``: new chunks, the head, and then tombstones."""
        snapshot = self._snapshot_writer.create_snapshot(checkpoint)
        chunk_records = [
            self._create_chunk_record(chunk_id, codec.serialize_chunk(chunk))
            for chunk_id, chunk in snapshot.chunks.items()
            if chunk_id not in self._stored_chunk_ids
        ]
        unused_chunk_ids = sorted(self._stored_chunk_ids - snapshot.chunks.keys())
        tombstones = [self._create_chunk_record(chunk_id, None) for chunk_id in unused_chunk_ids]
        self._stored_chunk_ids = set(snapshot.chunks)
        return [*chunk_records, *split_into_chunks(self._topic, _HEAD_KEY, snapshot.head), *tombstones]

    def _create_chunk_record(self, chunk_id: str, value: bytes | None) -> KafkaRecord:
        return KafkaRecord(self._topic, CHUNK_KEY_PREFIX + chunk_id.encode(), value, partition=0)


def _describe_checkpoint(number: int | None) -> str:
    return "no checkpoint" if number is None else f"checkpoint {number}"
