"""A monitor with ``topics.filter`` on a topic that it shares, on the in-memory broker."""

import orjson
import pytest

from streamdrift.serving.monitor_observer import MonitorObserver
from testkit.kafka_traffic import TimestampedRecord
from tests.kafka.scenario import build_scenario

pytestmark = pytest.mark.slow

OTHER_EVENT = TimestampedRecord(0, "events", b'{"model": "other", "ts": "2031-01-01T00:00:00Z", "size": 1}')
OTHER_INVALID_EVENT = TimestampedRecord(0, "events", b'{"model": "other", "ts": "never"}')


def test_records_of_other_monitors_have_no_effect():
    scenario = build_scenario(is_short=True)
    simulation = scenario.create_simulation(2, 1, idle_after="20s")
    simulation.config = simulation.config.with_overrides("topics", filter={"model": ("loans",)})
    records = []
    for record in scenario.traffic.records:
        if record.role == "events":
            payload = orjson.dumps(orjson.loads(record.payload) | {"model": "loans"})
            records += [OTHER_EVENT, TimestampedRecord(record.time, "events", payload), OTHER_INVALID_EVENT]
        else:
            records.append(record)
    simulation.send_records(records, partition=0)
    observer = MonitorObserver("loans")
    simulation.start_instance(observer)
    for _ in range(30):
        simulation.send_records([OTHER_EVENT], partition=1)
        simulation.run_for(1)
    assert "events/1" in simulation.read_status().idle_sources
    scenario.assert_equals_replay(simulation)
    assert simulation.read_counter("rejected") == simulation.read_counter("stray") == 0
    assert simulation.read_messages(simulation.topics.dead_letters) == []
    assert observer.snapshot.record_counts == scenario.expected_counts
