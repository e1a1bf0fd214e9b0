"""A replay of a topic gives the messages of a live monitor, whatever the order of arrival."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import orjson
import pytest

from streamdrift.config import parse_config
from streamdrift.kafka import input_reader
from streamdrift.kafka.clients.client import KafkaRecord
from streamdrift.replay.inputs import read_topic_inputs
from streamdrift.replay.session import run_replay
from streamdrift.times import HOUR, MINUTE, WEEK
from testkit.arrival_streams import START_TIME, fit_default_reference, generate_stream, run_live
from tests.kafka.memory_broker import MemoryCluster
from tests.kafka.simulation import ClusterSimulation


@pytest.mark.slow
def test_topic_replay_equals_live_with_skewed_delayed_and_backfilled_events(monkeypatch):
    rng = np.random.default_rng(0)
    stream = generate_stream(90 * MINUTE)
    is_delayed = rng.random(len(stream)) < 0.1
    stream.arrival_times[is_delayed] += rng.integers(MINUTE, 10 * MINUTE, is_delayed.sum())
    stream.y[stream.times > START_TIME + HOUR] *= 3
    stream.times[np.flatnonzero(~is_delayed)[3000:3003]] += 2 * HOUR
    backfill = generate_stream(20 * MINUTE, 5, START_TIME - WEEK)
    backfill.arrival_times[:] = START_TIME + 30 * MINUTE
    backfill.x[:] += 1
    stream = stream.append_stream(backfill)
    partitions = rng.integers(0, 3, len(stream))
    config = parse_config({"kafka": {"idle_after": "1d"}})
    reference = fit_default_reference()
    live = run_live(stream, reference, partitions, poll_interval=20 * MINUTE, config=config)

    simulation = ClusterSimulation(config, reference)
    simulation.set_partition_counts(3)
    simulation.broker.fetch_sizes = [1000]
    rows = stream.to_table().to_pylist()
    for index in np.argsort(stream.arrival_times, kind="stable").tolist():
        payload = orjson.dumps(rows[index])
        record = KafkaRecord(simulation.topics.events, None, payload, partition=int(partitions[index]))
        simulation.broker.append_record(record, int(stream.arrival_times[index]))
    host = SimpleNamespace(now=lambda: simulation.time, sleep=lambda _: None, inject_fault=lambda _: None)
    monkeypatch.setattr(
        input_reader, "open_cluster", lambda _: nullcontext(MemoryCluster(simulation.broker, host))
    )
    inputs = read_topic_inputs(input_reader.read_time_range(config, START_TIME - 2 * WEEK, START_TIME + WEEK))
    result = run_replay(inputs, config, reference)

    assert [incident["features"] for incident in result.incidents] == [["x"], ["y"]]
    assert result.messages == [message.to_dict() for message in live.messages]
    assert (result.summary["stray"], result.summary["late"]) == (3, live.counters["late"])
    assert live.counters["late"] >= len(backfill)
