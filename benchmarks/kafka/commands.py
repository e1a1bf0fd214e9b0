"""Time and memory of the commands that connect to Kafka, including interpreter startup.

python -m benchmarks.kafka.commands [--client NAME]

``benchmarks.kafka.speed`` measures ``run``.
"""

import argparse
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from benchmarks.markdown import print_markdown_table
from benchmarks.speed.commands import USAGE_HEADERS, compile_bytecode, describe_traffic, format_usage_row
from benchmarks.speed.harness import SpeedBenchmark
from benchmarks.speed.traffic import START_TIME, BenchmarkTraffic
from streamdrift.times import DAY, format_time
from testkit.broker import run_broker
from testkit.kafka_instances import InstanceGroup, write_config

# The event count and the feature count.
_TRAFFIC_SIZES = ((10_000, 5), (10_000, 500), (1_000_000, 50))


def generate_command_rows(
    benchmark: SpeedBenchmark, broker_address: str, client: str, traffic: BenchmarkTraffic
) -> Iterator[tuple[str, ...]]:
    settings = {
        "name": f"commands-{uuid.uuid4().hex[:8]}",
        "kafka.bootstrap_servers": broker_address,
        "kafka.client": client,
        "kafka.start": "earliest",
        "reference.path": str(benchmark.write_reference_file(traffic)),
        "http.listen": "127.0.0.1:0",
    }
    config_path = write_config(benchmark.directory / "streamdrift.toml", settings)
    period_options = "--from", format_time(START_TIME), "--to", format_time(START_TIME + DAY)

    def measure_row(command: str, *arguments: object) -> tuple[str, ...]:
        usage = benchmark.measure_command(command, *arguments, "--config", config_path)
        return format_usage_row(f"`{command}`, {describe_traffic(traffic)}", usage)

    yield measure_row("produce", benchmark.write_traffic_file(traffic, ".parquet"))
    yield measure_row("replay", *period_options, "--out", "out")
    with InstanceGroup(config_path) as group:
        group.start_instance()
        group.wait_for_counts(900, events=traffic.event_count)
        yield measure_row("status")
        yield measure_row("tail", "--no-follow")
        yield measure_row("rebase", *period_options)


def generate_rows(benchmark: SpeedBenchmark, broker_address: str, client: str) -> Iterator[tuple[str, ...]]:
    for event_count, feature_count in _TRAFFIC_SIZES:
        traffic = benchmark.create_traffic(event_count, feature_count)
        yield from generate_command_rows(benchmark, broker_address, client, traffic)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--client", default="confluent")
    options = parser.parse_args()
    compile_bytecode()
    with run_broker() as broker_address, tempfile.TemporaryDirectory() as directory:
        benchmark = SpeedBenchmark(Path(directory), size_factor=1, repeat_count=1, seed=0)
        print_markdown_table(USAGE_HEADERS, generate_rows(benchmark, broker_address, options.client))


if __name__ == "__main__":
    main()
