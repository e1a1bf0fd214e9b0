"""The records on the summaries topic: every instance's partial aggregates, commands and rebase requests."""

from dataclasses import dataclass

from streamdrift.engine.reference import Reference
from streamdrift.incidents.commands import Command
from streamdrift.kafka.clients.client import KafkaRecord, Partition
from streamdrift.kafka.state.chunking import split_into_chunks
from streamdrift.serialization import codec
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.kafka import RebaseRequestV2, SummaryRecordV2

# Record keys are part of the stored format.
_SUMMARY_KEY_PREFIX = "letter/"
_REBASE_KEY_PREFIX = "rebase/"
_COMMAND_KEY_PREFIX = "command/"


@stored_as(SummaryRecordV2)
@dataclass(frozen=True)
class SummaryRecord:
    """The partial aggregates of one input partition from ``start_offset`` up to ``end_offset``.

    Consecutive records of a partition have adjacent ranges, so the leader can detect a gap.
    """

    partition: Partition
    start_offset: int
    end_offset: int
    is_idle: bool
    serialized_aggregates: list[bytes]  # serialized individually, which takes less memory than the objects
    first_event_time: int | None = None  # the approximate event time at start_offset; None without events


@stored_as(RebaseRequestV2)
@dataclass(frozen=True)
class RebaseRequest:
    """A request from ``streamdrift rebase`` to replace the active reference."""

    reference: Reference
    # The event time at the end of the input when the request was made. A lagging monitor has not reached it.
    backlog_end_time: int
    # These keep their baseline. None selects those under an open fault when the leader reads this.
    kept_features: tuple[str, ...] | None = None


def serialize_record(topic: str, record: SummaryRecord | RebaseRequest | Command) -> list[KafkaRecord]:
    """Return the chunks that store ``record`` in ``topic``."""
    if isinstance(record, SummaryRecord):
        value = codec.serialize(record, fast_compression=True)
        return split_into_chunks(topic, f"{_SUMMARY_KEY_PREFIX}{record.partition}", value)
    if isinstance(record, Command):
        return split_into_chunks(topic, f"{_COMMAND_KEY_PREFIX}{record.id}", codec.serialize(record))
    return split_into_chunks(topic, f"{_REBASE_KEY_PREFIX}{record.reference.id}", codec.serialize(record))


def deserialize_record(topic: str, name: str, value: bytes) -> SummaryRecord | RebaseRequest | Command:
    """Decode the ``name`` and ``value`` from a ``ChunkAssembler``. ``topic`` is used in error messages."""
    description = f"{name} in the topic {topic}"
    if name.startswith(_REBASE_KEY_PREFIX):
        return codec.deserialize(value, RebaseRequest, description)
    if name.startswith(_COMMAND_KEY_PREFIX):
        return codec.deserialize(value, Command, description)
    return codec.deserialize(value, SummaryRecord, description)
