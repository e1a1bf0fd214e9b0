"""Nightly labels with their events' timestamps, on a real broker whose record times are the arrival times."""

import time

import orjson
import pytest
from confluent_kafka import Producer

from streamdrift.incidents.messages import INCIDENT_OPENED
from streamdrift.kafka.input_reader import read_time_range
from streamdrift.replay.inputs import read_topic_inputs
from streamdrift.replay.session import run_replay
from streamdrift.times import DAY, HOUR, MINUTE, format_time, parse_time
from testkit.kafka_instances import InstanceGroup, group_by_incident, write_config
from testkit.label_streams import START_TIME, generate_labeled_stream
from tests.labels.arrival_streams import compute_nightly_times


@pytest.mark.extended
def test_nightly_labels_are_known_at_their_record_times(broker, client, unique_name, tmp_path):
    stream = generate_labeled_stream(1, "concept", days=8, change_day=4, per_day=800)
    settings = {
        "name": unique_name,
        "kafka.bootstrap_servers": broker,
        "kafka.client": client,
        "kafka.start": "earliest",
        "kafka.idle_after": "1h",
        "topics.events": f"{unique_name}.events",
        "topics.labels": f"{unique_name}.labels",
        "reference.warmup": "3d",
        "http.listen": "127.0.0.1:0",
    }
    # The stream ends yesterday, so that retention does not delete its log segment.
    offset = time.time_ns() // 1000 // DAY * DAY - 9 * DAY - START_TIME
    event_times = stream.time + offset
    label_record_times = compute_nightly_times(event_times)
    with InstanceGroup(write_config(tmp_path / "monitor.toml", settings)) as group:
        group.create_input_topics(1, 1)
        producer = Producer({"bootstrap.servers": broker, "log_level": 0})
        for row, event_time in enumerate(event_times.tolist()):
            key = {"id": row, "ts": format_time(event_time)}
            features = {name: float(stream.features[name][row]) for name in ("x0", "x1", "x4")}
            event = key | features | {"prediction": float(stream.prediction[row])}
            producer.produce(group.topics.events, orjson.dumps(event), timestamp=event_time // 1000)
            label = orjson.dumps(key | {"label": int(stream.label[row])})
            producer.produce(group.topics.labels, label, timestamp=int(label_record_times[row]) // 1000)
        assert producer.flush(60) == 0

        end_time = START_TIME + offset + 7 * DAY + 12 * HOUR
        group.start_instance()
        group.wait_until(
            lambda: (status := group.fetch_status()) and (status.label_watermark or 0) >= end_time
        )
        messages = group.read_published_messages()
        inputs = read_topic_inputs(read_time_range(group.config, START_TIME + offset, end_time + DAY))

    assert inputs.labels.times.tolist() == label_record_times.tolist()
    (opened,) = (message for message in messages if message["type"] == INCIDENT_OPENED)
    assert opened["data"]["kind"] == "concept"
    assert parse_time(opened["time"]) == pytest.approx(label_record_times[stream.change_row], abs=MINUTE)
    expected_messages = run_replay(inputs, group.config, None).messages
    assert group_by_incident(messages, end_time) == group_by_incident(expected_messages, end_time)
