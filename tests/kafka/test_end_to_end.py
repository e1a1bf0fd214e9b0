"""Real processes on a real broker. Longer fault scenarios are in ``benchmarks/kafka/chaos.py``."""

import signal
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import orjson
import pytest
from kafka import KafkaAdminClient

from streamdrift.config import load_config
from streamdrift.incidents.messages import INCIDENT_OPENED, RETRAIN_REQUESTED
from streamdrift.times import DAY, format_time, parse_time
from testkit.broker import find_free_port
from testkit.kafka_instances import (
    CLI_COMMAND,
    InstanceGroup,
    count_duplicate_messages,
    group_by_incident,
    read_committed_records,
    read_replay_messages,
    run_cli,
    write_config,
)
from testkit.kafka_public_streams import (
    INSECTS_CHANGE_TIME,
    compare_live_with_replay,
    write_insects_files,
    write_taxi_files,
)
from testkit.kafka_traffic import START_TIME
from testkit.public_data import find_dataset
from tests.kafka.scenario import MONITOR_NAME, KafkaScenario, select_events

pytestmark = pytest.mark.slow


def write_scenario_files(
    scenario: KafkaScenario, directory: Path, broker: str, client: str, topic_prefix: str
) -> Path:
    """Write the data files and a config with its own topics and group, and return the config's path."""
    scenario.traffic.write_files(directory)
    settings = {
        "name": MONITOR_NAME,
        "kafka.bootstrap_servers": broker,
        "kafka.client": client,
        "kafka.group": topic_prefix,
        "kafka.start": "earliest",
        "kafka.session_timeout": "6s",
        "kafka.idle_after": "1h",
        "topics.internal_prefix": topic_prefix,
        "reference.path": "reference.jsonl",
        "http.listen": "127.0.0.1:0",
    }
    for role in ("events", "labels", "alerts", "retrain", "dead_letters"):
        settings[f"topics.{role}"] = f"{topic_prefix}.{role}"
    return write_config(directory / f"{topic_prefix}.toml", settings)


def assert_faults_preserve_output(scenario: KafkaScenario, config_path: Path) -> None:
    quarters = scenario.split_records(4)
    end_time = scenario.traffic.comparison_end_time

    with InstanceGroup(config_path) as group:

        def send_quarter(index: int) -> None:
            group.send_records([(record.role, record.payload) for record in quarters[index]])

        def wait_for_quarters(count: int) -> None:
            group.wait_for_counts(events=sum(len(select_events(records)) for records in quarters[:count]))

        def count_event_partitions() -> int:
            return len(group.cluster.get_partitions([group.topics.events])[group.topics.events])

        def fetch_min_watermark() -> int:
            status = group.fetch_status()
            return min(status.feature_watermark, status.label_watermark)

        group.create_input_topics(3, 2)
        send_quarter(0)
        suspended_instance = group.start_instance()
        wait_for_quarters(1)

        # The leader is suspended with unread records, and another instance is assigned all partitions.
        suspended_instance.send_signal(signal.SIGSTOP)
        send_quarter(1)
        killed_instance = group.start_instance()
        wait_for_quarters(2)

        # It resumes as a zombie and reads those records again, while its successor is killed.
        send_quarter(2)
        suspended_instance.send_signal(signal.SIGCONT)
        with KafkaAdminClient(bootstrap_servers=group.config.kafka.bootstrap_servers) as admin:
            admin.create_partitions({group.topics.events: 4})
        group.kill_instance(killed_instance)
        group.wait_until(lambda: count_event_partitions() == 4)
        send_quarter(3)
        group.wait_for_counts(**scenario.expected_counts)
        group.wait_until(lambda: fetch_min_watermark() >= end_time)
        assert group.stop_instance(suspended_instance) == 0

        messages = group.read_published_messages()
        counters = group.fetch_status().counters
        expected_incidents = group_by_incident(scenario.expected_messages, end_time)
        assert count_duplicate_messages(messages) == 0
        assert group_by_incident(messages, end_time) == expected_incidents
        assert {key: counters[key] for key in scenario.expected_counts} == scenario.expected_counts
        assert "Traceback" not in group.read_log(suspended_instance)


def test_kill_suspension_and_new_partition_preserve_output_with_both_clients(
    scenario, broker, unique_name, tmp_path_factory
):
    config_paths = [
        write_scenario_files(
            scenario, tmp_path_factory.mktemp(client), broker, client, f"{unique_name}-{client}"
        )
        for client in ("kafka-python", "confluent")
    ]
    # Concurrently, because most of the time is spent waiting for session timeouts.
    with ThreadPoolExecutor() as executor:
        list(executor.map(lambda path: assert_faults_preserve_output(scenario, path), config_paths))


@pytest.mark.extended
def test_commands_from_produce_to_rebase_with_two_monitors_in_one_process(
    scenario, broker, unique_name, tmp_path
):
    events_topic = f"{unique_name}.events"
    config_path = write_scenario_files(scenario, tmp_path, broker, "kafka-python", unique_name)
    second_settings = {
        "name": f"{unique_name}-2",
        "topics.events": events_topic,
        "kafka.start": "earliest",
        "kafka.bootstrap_servers": broker,
        "http.listen": "127.0.0.1:0",
    }
    second_config_path = write_config(tmp_path / "second.toml", second_settings)
    events_path = tmp_path / "events.jsonl"
    with events_path.open("ab") as file:
        file.write(b"not json\n")
    event_count = scenario.expected_counts["events"] + 1
    label_count = scenario.expected_counts["labels"]
    end_time = scenario.traffic.comparison_end_time

    output = run_cli("produce", events_path, "--labels", tmp_path / "labels.jsonl", "--config", config_path)
    assert f"Sent {label_count:,} records to {unique_name}.labels" in output
    with InstanceGroup(config_path) as group, InstanceGroup(second_config_path) as second_group:
        instance = group.start_instance(config_path, second_config_path)
        group.wait_for_counts(events=event_count, labels=label_count)
        second_group.wait_for_counts(events=event_count)

        status = orjson.loads(run_cli("status", "--config", config_path, "--json"))
        assert status["phase"] == "watching"
        assert status["rejected"] == 1
        assert [partition["lag"] for partition in status["partitions"]] == [0] * 6
        [dead_letter] = read_committed_records(broker, group.topics.dead_letters)
        assert orjson.loads(dead_letter.value)["payload"].strip() == "not json"

        expected_incidents = group_by_incident(scenario.expected_messages, end_time)
        output = run_cli("tail", "--config", config_path, "--no-follow", "--json")
        assert group_by_incident(map(orjson.loads, output.splitlines()), end_time) == expected_incidents

        output_directory = tmp_path / "out"
        range_options = ["--from", format_time(START_TIME), "--to", format_time(START_TIME + 18 * DAY)]
        run_cli("replay", "--config", config_path, *range_options, "--out", output_directory)
        assert group_by_incident(read_replay_messages(output_directory), end_time) == expected_incidents

        generated_config_path = tmp_path / "generated.toml"
        run_cli("init", events_topic, "--bootstrap-servers", broker, "--out", generated_config_path)
        assert load_config(generated_config_path).topics.events == events_topic

        output = run_cli("rebase", "--config", config_path, "--from", "2025-03-10", "--to", "2025-03-18")
        [rebase_entry] = tomllib.loads(output[output.index("[[") :])["reference"]["rebase"]
        new_specs = group.wait_until(lambda: group.fetch_status() and group.metadata_store.specs[1:])
        assert parse_time(rebase_entry["at"]) == new_specs[0].effective_from >= end_time
        assert group.stop_instance(instance) == 0
    assert "Processed up to: 2025-03-18" in run_cli("status", "--config", config_path)


@pytest.mark.parametrize("command", ["run", "tail"])
def test_unreachable_broker_prints_one_line_and_exits_with_status_1(command, tmp_path):
    address = f"127.0.0.1:{find_free_port()}"
    settings = {"kafka.bootstrap_servers": address, "kafka.connect_timeout": "0.3s", "http.listen": "off"}
    config_path = write_config(tmp_path / "streamdrift.toml", settings)
    result = subprocess.run(
        [*CLI_COMMAND, command, "--config", config_path], capture_output=True, text=True, timeout=60
    )
    [error_line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert result.stdout == ""
    assert f"cannot connect to Kafka at {address}" in error_line


@pytest.mark.extended
@pytest.mark.skipif(not find_dataset("nyc_green_taxi_2020"), reason="needs the public datasets")
def test_taxi_trips_of_march_2020_open_incidents_and_equal_replay(broker, tmp_path):
    settings = write_taxi_files(tmp_path, end_time=datetime(2020, 3, 27))
    comparison = compare_live_with_replay(broker, "kafka-python", tmp_path, settings)
    opened_kinds = {
        message["data"]["kind"]
        for message in comparison.live_messages
        if message["type"] == INCIDENT_OPENED and message["time"] < "2020-03-25"
    }
    assert {"volume", "covariate"} <= opened_kinds
    assert comparison.comparison_end_time > parse_time("2020-03-26")
    assert comparison.is_equal


@pytest.mark.extended
@pytest.mark.skipif(not find_dataset("insects_gradual"), reason="needs the public datasets")
def test_model_degradation_on_insects_dataset_requests_retraining(broker, tmp_path):
    comparison = compare_live_with_replay(broker, "confluent", tmp_path, write_insects_files(tmp_path))
    messages = comparison.live_messages
    retrain_times = [parse_time(each["time"]) for each in messages if each["type"] == RETRAIN_REQUESTED]
    assert max(retrain_times) > INSECTS_CHANGE_TIME
    assert comparison.is_equal
    assert not any(message["data"].get("kind") == "data_quality" for message in messages)
