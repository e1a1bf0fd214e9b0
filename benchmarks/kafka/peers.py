"""The peers of ``benchmarks.kafka.speed``, each consuming a topic. This runs in the peer environment.

    python -m benchmarks.kafka.peers PEER CLIENT BROKER TOPIC REFERENCE.jsonl EVENT_COUNT

After imports and fitting, it prints a line and waits for a line on standard input. It then consumes the
events and prints the CPU-seconds of all threads. No peer publishes, and only Quix Streams commits offsets.
"""

import sys
import tempfile
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from benchmarks.speed.peers import PEER_FACTORIES, EventDict, create_river_updater, read_events

_POLL_BATCH_SIZE = 5000


def consume_with_confluent(broker_address: str, topic: str) -> Iterator[Any]:
    from confluent_kafka import Consumer

    consumer = Consumer(
        {
            "bootstrap.servers": broker_address,
            "enable.auto.commit": False,
            "group.id": uuid.uuid4().hex,
            "auto.offset.reset": "earliest",
            "fetch.queue.backoff.ms": 10,
        }
    )
    consumer.subscribe([topic])
    while True:
        for message in consumer.consume(_POLL_BATCH_SIZE, 0.1):
            yield message.value()


def consume_with_kafka_python(broker_address: str, topic: str) -> Iterator[Any]:
    from kafka import KafkaConsumer

    consumer = KafkaConsumer(topic, bootstrap_servers=broker_address, auto_offset_reset="earliest")
    while True:
        for records in consumer.poll(100, _POLL_BATCH_SIZE).values():
            for record in records:
                yield record.value


def create_quix_workload(
    broker_address: str, topic: str, reference: list[EventDict], event_count: int, state_directory: str
) -> Callable[[], object]:
    from quixstreams import Application

    app = Application(
        broker_address,
        consumer_group=uuid.uuid4().hex,
        auto_offset_reset="earliest",
        state_dir=state_directory,
        loglevel="ERROR",
    )
    app.dataframe(app.topic(topic)).update(create_river_updater(reference))
    return lambda: app.run(count=event_count, collect=False)


def main() -> None:
    # Imported here to exclude them from the measurement.
    import confluent_kafka  # noqa: F401
    import kafka  # noqa: F401

    warnings.simplefilter("ignore")
    peer, client, broker_address, topic, reference_path, event_count = sys.argv[1:]
    reference = read_events(reference_path)
    with tempfile.TemporaryDirectory() as state_directory:
        if peer == "quix":
            workload = create_quix_workload(
                broker_address, topic, reference, int(event_count), state_directory
            )
        else:
            consume_topic = consume_with_confluent if client == "confluent" else consume_with_kafka_python
            payloads = islice(consume_topic(broker_address, topic), int(event_count))
            workload = partial(PEER_FACTORIES[peer](reference), payloads)
        print("ready", flush=True)
        input()
        start = time.process_time()
        workload()
        print(time.process_time() - start)


if __name__ == "__main__":
    main()
