"""Reads published messages back from the alerts and retrain topics."""

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import Any

import orjson

from streamdrift.kafka.clients.bounded_reads import read_until_offsets
from streamdrift.kafka.clients.client import KafkaBatch, KafkaCluster, OffsetQuery, Partition
from streamdrift.kafka.topics import MonitorTopics, get_required_partitions

_FOLLOW_POLL_TIMEOUT_SECONDS = 0.5


def read_messages(
    cluster: KafkaCluster, topics: MonitorTopics, start: OffsetQuery, *, follow: bool
) -> Iterator[dict[str, Any]]:
    """Return an iterator over the messages from ``start`` to the current end, or endless with ``follow``.

    The topics are checked and the offsets are resolved by this call, before the iteration begins.
    """
    partitions = _get_output_partitions(cluster, topics)
    start_offsets = cluster.get_offsets(partitions, start)
    end_offsets = cluster.get_offsets(partitions, "latest")

    def generate_messages() -> Iterator[dict[str, Any]]:
        with closing(cluster.create_reader(start_offsets)) as reader:
            yield from _parse_messages(read_until_offsets(reader, end_offsets))
            while follow:
                yield from _parse_messages(reader.poll(_FOLLOW_POLL_TIMEOUT_SECONDS))

    return generate_messages()


def _get_output_partitions(cluster: KafkaCluster, topics: MonitorTopics) -> list[Partition]:
    topic_names = sorted({topics.alerts, topics.retrain})
    return get_required_partitions(cluster, topic_names, "`streamdrift run` creates it when it starts")


def _parse_messages(batches: Iterable[KafkaBatch]) -> list[dict[str, Any]]:
    """Return streamdrift's messages sorted by time, since Kafka does not order records across topics."""
    messages = []
    for batch in batches:
        for value in batch.values:
            # Other producers may write to the same topics.
            with suppress(orjson.JSONDecodeError):
                message = orjson.loads(value or b"")
                if isinstance(message, dict) and str(message.get("type")).startswith("streamdrift."):
                    messages.append(message)
    return sorted(messages, key=lambda message: str(message.get("time")).rstrip("Z"))
