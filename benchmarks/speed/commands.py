"""Time and memory of whole commands, from interpreter startup to the last file written."""

import compileall
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from benchmarks.markdown import print_markdown_table
from benchmarks.speed.harness import ResourceUsage, SpeedBenchmark
from benchmarks.speed.peer_environment import PROJECT_ROOT
from benchmarks.speed.traffic import START_TIME, BenchmarkTraffic, write_tables

USAGE_HEADERS = ("command", "wall s", "CPU s", "wall / CPU", "peak MB")

_FORMAT_NAMES = {".jsonl": "JSON Lines", ".csv": "CSV", ".parquet": "Parquet"}
_LARGE_EVENT_COUNT = 10_000_000


def print_command_report(benchmark: SpeedBenchmark) -> None:
    compile_bytecode()
    print_markdown_table(USAGE_HEADERS, _generate_command_rows(benchmark))


def print_memory_report(benchmark: SpeedBenchmark) -> None:
    compile_bytecode()
    print_markdown_table(USAGE_HEADERS, _generate_large_input_rows(benchmark))


def compile_bytecode() -> None:
    """Compile as an installation does. Under PYTHONDONTWRITEBYTECODE, every command would compile again."""
    compileall.compile_dir(PROJECT_ROOT / "streamdrift", quiet=1)


def format_usage_row(title: str, usage: ResourceUsage) -> tuple[str, ...]:
    return (
        title,
        f"{usage.wall_seconds:.2f}",
        f"{usage.cpu_seconds:.2f}",
        f"{usage.wall_seconds / usage.cpu_seconds:.2f}",
        f"{usage.peak_memory_mb:.0f}",
    )


def describe_traffic(traffic: BenchmarkTraffic) -> str:
    return f"{traffic.event_count:,} events of {traffic.feature_count} features"


def _measure_row(
    benchmark: SpeedBenchmark, description: str, command: str, *arguments: object, **environment: str
) -> tuple[str, ...]:
    usage = benchmark.measure_command(command, *arguments, **environment)
    return format_usage_row(f"`{command}`, {description}", usage)


def _generate_command_rows(benchmark: SpeedBenchmark) -> Iterator[tuple[str, ...]]:
    yield format_usage_row("`--help`", benchmark.measure_command("--help"))
    yield _measure_row(benchmark, "the first time", "demo", "--out", "demo", NUMBA_CACHE_DIR="compiled")
    # Fill the default Numba cache.
    benchmark.measure_command("demo", "--out", "demo")
    yield _measure_row(benchmark, "once compiled", "demo", "--out", "demo")

    for feature_count in (5, 50, 500):
        traffic = BenchmarkTraffic(10_000, feature_count, events_per_second=0.05, seed=benchmark.seed)
        path = benchmark.write_traffic_file(traffic, ".jsonl")
        yield _measure_row(benchmark, describe_traffic(traffic), "init", path, "--force")
        yield _measure_row(benchmark, describe_traffic(traffic), "replay", path, "--out", "out")
        yield _measure_row(benchmark, describe_traffic(traffic), "backtest", path, "--out", "out")

    traffic = benchmark.create_traffic(1_000_000)
    path = benchmark.write_traffic_file(traffic, ".parquet")
    yield _measure_row(benchmark, describe_traffic(traffic), "backtest", path, "--out", "out")

    traffic = benchmark.create_traffic(2_000_000)
    reference_path = benchmark.write_reference_file(traffic)
    for suffix, format_name in _FORMAT_NAMES.items():
        path = benchmark.write_traffic_file(traffic, suffix)
        description = f"{describe_traffic(traffic)}, {format_name}"
        yield _measure_row(
            benchmark, description, "replay", path, "--reference", reference_path, "--out", "out"
        )
        path.unlink()


def _generate_large_input_rows(benchmark: SpeedBenchmark) -> Iterator[tuple[str, ...]]:
    """No reference is passed, so the measurements include fitting one."""
    narrow_traffic = benchmark.create_traffic(_LARGE_EVENT_COUNT, feature_count=5)
    for suffix in (".jsonl", ".csv"):
        path = benchmark.write_traffic_file(narrow_traffic, suffix)
        description = f"{describe_traffic(narrow_traffic)}, {_FORMAT_NAMES[suffix]}"
        yield _measure_row(benchmark, description, "init", path, "--force")
        yield _measure_row(benchmark, description, "replay", path, "--out", "out")
        path.unlink()

    traffic = benchmark.create_traffic(_LARGE_EVENT_COUNT)
    duration_ms = int(traffic.event_count * 1000 / traffic.events_per_second)
    rng = np.random.default_rng(benchmark.seed)

    def randomize_times(table: pa.Table) -> pa.Table:
        times_ms = START_TIME // 1000 + rng.integers(duration_ms, size=len(table))
        return table.set_column(1, "ts", pa.array(times_ms, pa.timestamp("ms", "UTC")))

    tables_by_order = {
        "in time order": traffic.generate_event_tables(),
        "shuffled": map(randomize_times, traffic.generate_event_tables()),
    }
    for order, tables in tables_by_order.items():
        path = write_tables(tables, benchmark.directory / "large.parquet")
        description = f"{describe_traffic(traffic)}, Parquet, {order}"
        yield _measure_row(benchmark, description, "replay", path, "--out", "out")
        path.unlink()
