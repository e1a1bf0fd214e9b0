"""The format of the dead letter topic: one JSON object per rejected input record."""

import orjson

from streamdrift.events.batch import format_payload
from streamdrift.kafka.clients.client import KafkaRecord, Partition

_MAX_CAUSE_CHARACTERS = 1000


def create_dead_letter(
    topic: str, partition: Partition, offset: int, cause: str, payload: bytes | None
) -> KafkaRecord:
    """Return a record for ``topic`` that describes the input record at ``offset`` of ``partition``.

    ``cause`` and ``payload`` are truncated. The field ``bytes`` holds the payload's original size.
    """
    fields = {
        "topic": partition.topic,
        "partition": partition.number,
        "offset": offset,
        "cause": cause[:_MAX_CAUSE_CHARACTERS],
        "payload": format_payload(payload or b""),
        "bytes": len(payload or b""),
    }
    return KafkaRecord(topic, f"{partition}@{offset}".encode(), orjson.dumps(fields))
