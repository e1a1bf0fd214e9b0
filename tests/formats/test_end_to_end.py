"""Runs the sidecar on a broker with Avro events and Debezium labels, through a registry outage and a kill."""

import io
import json
import re
import uuid

import fastavro
import numpy as np
import pytest

from streamdrift.times import MINUTE, parse_time
from testkit.kafka_instances import InstanceGroup, read_committed_records, write_config
from testkit.loopback_http import send_http_request
from tests.formats.envelope_builders import make_debezium_change

pytestmark = pytest.mark.slow

EVENT_COUNT = 3000
DRIFT_START_INDEX = 2400
START_TIME = parse_time("2025-01-06")
AVRO_FIELD_TYPES = {"id": "long", "ts": "long", "income": "double", "prediction": "double"}
AVRO_SCHEMA = {
    "type": "record",
    "name": "E",
    "fields": [{"name": k, "type": v} for k, v in AVRO_FIELD_TYPES.items()],
}


def generate_records(wire_prefix):
    """Yield (stream, payload). Every tenth event has a label, followed by a Debezium delete."""
    rng = np.random.default_rng(0)
    for index in range(EVENT_COUNT):
        event_time = START_TIME + index * MINUTE
        income = rng.normal(3 * (index >= DRIFT_START_INDEX))
        event = {"id": index, "ts": event_time, "income": income, "prediction": rng.random()}
        body = io.BytesIO()
        fastavro.schemaless_writer(body, AVRO_SCHEMA, event)
        yield "events", wire_prefix + body.getvalue()
        if index % 10 == 0:
            label = make_debezium_change(
                "c", {"id": index, "ts": event_time + MINUTE, "label": index % 20 // 10}
            )
            yield "labels", json.dumps(label).encode()
            yield "labels", json.dumps(make_debezium_change("d", None)).encode()


@pytest.mark.extended
def test_registry_outage_and_kill_lose_no_records_and_status_page_recovers(broker, registry, tmp_path):
    name = f"test-{uuid.uuid4().hex[:10]}"
    settings = {
        "name": name,
        "kafka.bootstrap_servers": broker,
        "kafka.start": "earliest",
        "kafka.session_timeout": "6s",
        "topics.events": f"{name}.events",
        "topics.labels": f"{name}.labels",
        "reference.warmup": "1d",
        "format.labels": "debezium",
        "format.registry.url": registry.url,
        "http.listen": "127.0.0.1:0",
    }
    records = list(generate_records(registry.register_wire_prefix(AVRO_SCHEMA)))

    def wait_for_http_address(instance):
        return instances.wait_until(lambda: re.search(r"address=(\S+)", instances.read_log(instance)))[1]

    with InstanceGroup(write_config(tmp_path / "streamdrift.toml", settings)) as instances:
        instances.create_input_topics(2, 1)
        instances.send_records(records[:-120])
        registry.forced_response = (503, b"")
        first_instance = instances.start_instance()
        address = wait_for_http_address(first_instance)
        instances.wait_until(lambda: "waiting for the Schema Registry" in instances.read_log(first_instance))
        instances.wait_until(lambda: send_http_request(address, "/readyz")[0] == 503)
        assert send_http_request(address, "/healthz")[0] == 200

        registry.forced_response = None
        instances.wait_until(lambda: (status := instances.fetch_status()) and status.open_incidents)
        instances.wait_until(lambda: 'cause="deleted"' in send_http_request(address, "/metrics")[1])
        instances.kill_instance(first_instance)
        instances.send_records(records[-120:])
        address = wait_for_http_address(instances.start_instance())
        counts = instances.wait_for_counts(
            events=EVENT_COUNT, labels=EVENT_COUNT // 10, joined=EVENT_COUNT // 20
        ).counters
        assert (counts["events"], counts["labels"], counts["rejected"]) == (EVENT_COUNT, EVENT_COUNT // 10, 0)
        assert read_committed_records(broker, instances.topics.dead_letters) == []
        assert "income rose" in send_http_request(address, "/")[1]
        assert send_http_request(address, "/readyz")[0] == 200
