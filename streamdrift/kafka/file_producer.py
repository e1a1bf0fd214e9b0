"""Sends the records of files to the input topics, for ``streamdrift produce``."""

import heapq
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import cycle
from operator import itemgetter

from streamdrift.arrays import IntArray
from streamdrift.kafka.clients.client import KafkaCluster, KafkaRecord, TopicSpec
from streamdrift.kafka.topics import create_missing_topics

MAX_PAYLOAD_BYTES = 999_000  # within the default limits of both clients and of the broker

_RECORDS_PER_PROGRESS_REPORT = 100

PayloadBatches = Iterable[tuple[IntArray, list[bytes]]]  # (event times, payloads), in time order


@dataclass
class ProduceResult:
    record_counts: Counter[str] = field(default_factory=Counter)  # records sent, by topic
    oversized_count: int = 0  # records skipped for exceeding MAX_PAYLOAD_BYTES


def send_in_time_order(
    cluster: KafkaCluster,
    batches_by_topic: Mapping[str, PayloadBatches],
    partition_count: int,
    records_per_second: float | None,
    report_progress: Callable[[float], None],
) -> ProduceResult:
    """Merge the topics' payloads by event time, and send them round-robin to each topic's partitions.

    A missing topic is created with ``partition_count`` partitions. ``records_per_second`` is a rate limit,
    and ``report_progress`` receives the number of records since its previous call.

    Record timestamps are the time of sending: with event times, retention would delete old events at once.
    """
    topics = list(batches_by_topic)
    create_missing_topics(cluster, [TopicSpec(topic, partition_count, {}) for topic in topics])
    partition_cycles = {topic: cycle(each) for topic, each in cluster.get_partitions(topics).items()}
    streams = [_iterate_payloads(topic, batches) for topic, batches in batches_by_topic.items()]
    result = ProduceResult()

    def generate_records() -> Iterator[KafkaRecord]:
        start_seconds = time.monotonic()
        for index, (_, topic, payload) in enumerate(heapq.merge(*streams, key=itemgetter(0))):
            if records_per_second:
                delay_seconds = start_seconds + index / records_per_second - time.monotonic()
                if delay_seconds > 0:
                    time.sleep(delay_seconds)
            if (index + 1) % _RECORDS_PER_PROGRESS_REPORT == 0:
                report_progress(_RECORDS_PER_PROGRESS_REPORT)
            if len(payload) > MAX_PAYLOAD_BYTES:
                result.oversized_count += 1
                continue
            result.record_counts[topic] += 1
            yield KafkaRecord(topic, None, payload, partition=next(partition_cycles[topic]).number)

    cluster.send_records(generate_records())
    return result


def _iterate_payloads(topic: str, batches: PayloadBatches) -> Iterator[tuple[int, str, bytes]]:
    for event_times, payloads in batches:
        for event_time, payload in zip(event_times.tolist(), payloads, strict=True):
            yield event_time, topic, payload
