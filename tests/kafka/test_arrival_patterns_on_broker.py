"""Skewed, delayed, back-filled and batched events on a real broker, with arrival times as record times."""

import time
from functools import reduce

import numpy as np
import orjson
from confluent_kafka import Producer

from streamdrift.cli.main import main
from streamdrift.incidents.messages import INCIDENT_OPENED
from streamdrift.times import DAY, HOUR, MINUTE, WEEK, format_time, parse_time
from testkit.arrival_streams import (
    WEST,
    ArrivalStream,
    generate_batch,
    generate_stream,
    upload_periodically,
)
from testkit.kafka_instances import (
    InstanceGroup,
    group_by_incident,
    read_committed_records,
    read_replay_messages,
    write_config,
)

PARTITION_COUNT = 3
ONSET_OFFSET = 160 * MINUTE
DURATION = 4 * HOUR + 15 * MINUTE


def generate_mixed_stream(start_time):
    """Return a stream with all patterns, and the size of its back-fill. Only delayed events are shifted."""
    rng = np.random.default_rng(0)
    stream = generate_stream(DURATION, 0, start_time)
    is_west = stream.regions == WEST
    draws = np.where(is_west, 1, rng.random(len(stream)))
    is_delayed = draws < 0.1
    stream.x[(is_west | is_delayed) & (stream.times > start_time + ONSET_OFFSET)] += 2
    upload_periodically(stream, is_west, HOUR)
    stream.arrival_times[is_delayed] += rng.integers(MINUTE, 30 * MINUTE, is_delayed.sum())
    stream.times[(draws >= 0.1) & (draws < 0.2)] += 2 * MINUTE
    stream.times[np.flatnonzero(~is_west & (draws >= 0.2))[3000:3003]] += 2 * HOUR
    backfill = generate_stream(20 * MINUTE, 5, start_time - WEEK)
    backfill.arrival_times[:] = start_time + 30 * MINUTE
    stream = stream.append_stream(backfill)
    return stream.select_rows(stream.arrival_times < start_time + DURATION), len(backfill)


def create_group(directory, name, reference_stream, kafka_settings):
    reference_path = directory / f"{name}.jsonl"
    reference_path.write_bytes(b"\n".join(map(orjson.dumps, reference_stream.to_table().to_pylist())))
    settings = {
        "name": name,
        "topics.events": f"{name}.events",
        "reference.path": reference_path.name,
        "http.listen": "127.0.0.1:0",
        **{f"kafka.{key}": value for key, value in kafka_settings.items()},
    }
    return InstanceGroup(write_config(directory / f"{name}.toml", settings))


def produce_stream(group, stream):
    group.create_input_topics(PARTITION_COUNT)
    producer = Producer({"bootstrap.servers": group.config.kafka.bootstrap_servers, "log_level": 0})
    rows = stream.to_table().to_pylist()
    for index in np.argsort(stream.arrival_times, kind="stable").tolist():
        producer.produce(
            group.topics.events,
            orjson.dumps(rows[index]),
            partition=index % PARTITION_COUNT,
            timestamp=int(stream.arrival_times[index]) // 1000,
        )
    assert producer.flush(60) == 0


def assert_reports_only_shift_and_equals_replay(group, stream, onset_time, end_time):
    """Check the messages up to ``end_time``, and return the monitor's counters."""
    group.wait_for_counts(events=len(stream))
    group.wait_until(lambda: (group.fetch_status().feature_watermark or 0) >= end_time)
    messages = group.read_published_messages()
    [opened] = [message for message in messages if message["type"] == INCIDENT_OPENED]
    assert (messages[-1]["data"]["kind"], messages[-1]["data"]["features"]) == ("covariate", ["x"])
    assert onset_time <= parse_time(opened["time"]) <= end_time

    output_directory = group.config_path.with_suffix(".out")
    time_range = [f"--from={format_time(stream.times.min())}", f"--to={format_time(end_time + DAY)}"]
    main(
        ["replay", f"--config={group.config_path}", *time_range, f"--out={output_directory}"],
        standalone_mode=False,
    )
    expected_messages = read_replay_messages(output_directory)
    assert group_by_incident(messages, end_time + 1) == group_by_incident(expected_messages, end_time + 1)
    return group.fetch_status().counters


def test_arrival_patterns_open_no_false_incident_and_equal_replay(broker, client, unique_name, tmp_path):
    # The record times are recent, so that retention does not delete their log segments.
    start_time = time.time_ns() // 1000 // DAY * DAY - DAY
    stream, backfill_count = generate_mixed_stream(start_time)
    reference_batch, *batches = [
        generate_batch(start_time + day * DAY, 3000, day + 9) for day in range(-3, 1)
    ]
    batches[-1].x[:] += 0.5
    batch_stream = reduce(ArrivalStream.append_stream, batches)
    settings = {"bootstrap_servers": broker, "client": client, "start": "earliest"}
    reference = generate_stream(4 * HOUR, 1, start_time - 2 * WEEK)
    with (
        create_group(tmp_path, unique_name, reference, settings | {"idle_after": "1h"}) as group,
        create_group(
            tmp_path, f"{unique_name}-b", reference_batch, settings | {"idle_after": "2s"}
        ) as batch_group,
    ):
        produce_stream(group, stream)
        produce_stream(batch_group, batch_stream)
        group.start_instance(group.config_path, batch_group.config_path)

        onset_time = start_time + ONSET_OFFSET
        counters = assert_reports_only_shift_and_equals_replay(
            group, stream, onset_time, onset_time + 20 * MINUTE
        )
        assert (counters["events"], counters["stray"], counters["late"]) == (len(stream), 3, backfill_count)
        dead_letters = read_committed_records(broker, group.topics.dead_letters)
        assert ["in the future" in orjson.loads(each.value)["cause"] for each in dead_letters] == [True] * 3

        # No record follows the last batch, so only its end can advance the watermark past it.
        end_time = batch_group.wait_until(
            lambda: (
                (status := batch_group.fetch_status())
                and (status.feature_watermark or 0) > start_time
                and status.feature_watermark
            )
        )
        counters = assert_reports_only_shift_and_equals_replay(
            batch_group, batch_stream, start_time, end_time
        )
        assert (counters["events"], counters["stray"], counters["late"]) == (len(batch_stream), 0, 0)
