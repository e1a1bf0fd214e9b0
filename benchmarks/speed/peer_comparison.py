"""The throughput of streamdrift and of peer libraries, on the same events of 50 features."""

from collections.abc import Iterator
from functools import partial
from itertools import chain

import pyarrow.json
import pyarrow.parquet as pq

from benchmarks.markdown import print_markdown_table
from benchmarks.speed.harness import REFERENCE_EVENT_COUNT, SpeedBenchmark, measure_interleaved
from benchmarks.speed.traffic import BenchmarkTraffic
from streamdrift import Monitor, save_reference

type _Row = tuple[str, str, str, str]

_SLOW_PEER_EVENT_COUNT = 20_000


def print_comparison_report(benchmark: SpeedBenchmark) -> None:
    traffic = benchmark.create_traffic(500_000)
    rows = chain(_generate_json_rows(benchmark, traffic), _generate_columnar_rows(benchmark, traffic))
    print_markdown_table(("workload", "events per CPU-second", "streamdrift against it", "target"), rows)


def _generate_json_rows(benchmark: SpeedBenchmark, traffic: BenchmarkTraffic) -> Iterator[_Row]:
    events_path = benchmark.write_traffic_file(traffic, ".jsonl")
    labels_path = benchmark.write_traffic_file(traffic, ".jsonl", labels=True)
    malformed_path = benchmark.write_traffic_file(traffic, ".jsonl", malformed_fraction=0.01)
    reference_path = benchmark.write_traffic_file(benchmark.create_reference_traffic(traffic), ".jsonl")
    parse_json = partial(pyarrow.json.read_json, events_path, pyarrow.json.ReadOptions(use_threads=False))

    def measure_peer(peer: str, max_events: int | None = None) -> float:
        return benchmark.measure_peer_throughput(peer, reference_path, events_path, max_events)

    replay, labeled_replay, malformed_replay, parsing, nannyml, river = measure_interleaved(
        lambda: benchmark.measure_replay_throughput(traffic, events_path),
        lambda: benchmark.measure_replay_throughput(traffic, events_path, labels_path),
        lambda: benchmark.measure_replay_throughput(traffic, malformed_path),
        lambda: traffic.event_count / benchmark.measure_cpu_seconds(parse_json),
        lambda: measure_peer("nannyml"),
        lambda: measure_peer("river", _SLOW_PEER_EVENT_COUNT),
    )
    yield _format_baseline_row("**replay of JSON Lines**", replay)
    yield _format_peer_row("`pyarrow.json`, parsing alone", parsing, replay, min_speedup=0.6)
    yield _format_peer_row("NannyML", nannyml, replay, min_speedup=2)
    yield _format_peer_row("River and SciPy loop", river, replay, min_speedup=8)
    yield _format_peer_row(
        "whylogs, profiling alone", measure_peer("whylogs", _SLOW_PEER_EVENT_COUNT), replay
    )
    yield _format_peer_row("Evidently", measure_peer("evidently", _SLOW_PEER_EVENT_COUNT // 2), replay)
    yield _format_overhead_row("replay, a label for every event", labeled_replay, replay, max_cpu_ratio=1.4)
    yield _format_overhead_row("replay, 1% bad records", malformed_replay, replay, max_cpu_ratio=2)


def _generate_columnar_rows(benchmark: SpeedBenchmark, traffic: BenchmarkTraffic) -> Iterator[_Row]:
    events_path = benchmark.write_traffic_file(traffic, ".parquet")
    reference_traffic = benchmark.create_reference_traffic(traffic)
    reference_path = benchmark.write_traffic_file(reference_traffic, ".jsonl")
    reference_table = pq.read_table(benchmark.write_traffic_file(reference_traffic, ".parquet"))
    fit_reference = partial(save_reference, reference_table, benchmark.directory / "fitted.sdref")

    def run_monitor() -> None:
        monitor = Monitor(benchmark.write_reference_file(traffic))
        monitor.update(pq.read_table(events_path))
        monitor.finish()

    replay, python_api, nannyml, fitting, nannyml_fitting = measure_interleaved(
        lambda: benchmark.measure_replay_throughput(traffic, events_path),
        lambda: traffic.event_count / benchmark.measure_cpu_seconds(run_monitor),
        lambda: benchmark.measure_peer_throughput("nannyml", reference_path, events_path),
        lambda: REFERENCE_EVENT_COUNT / benchmark.measure_cpu_seconds(fit_reference),
        lambda: benchmark.measure_peer_throughput("nannyml-fit", reference_path, reference_path),
    )
    yield _format_baseline_row("**replay of Parquet**", replay)
    yield _format_peer_row("NannyML", nannyml, replay, min_speedup=2)
    yield _format_baseline_row("**`Monitor` on an Arrow table**, read from Parquet", python_api)
    yield _format_peer_row("NannyML", nannyml, python_api, min_speedup=2)
    yield _format_baseline_row(f"**fitting a reference** of {REFERENCE_EVENT_COUNT:,} events", fitting)
    yield _format_peer_row("NannyML's fit", nannyml_fitting, fitting, min_speedup=1)


def _format_baseline_row(title: str, throughput: float) -> _Row:
    return title, f"{throughput:,.0f}", "", ""


def _format_peer_row(
    title: str, throughput: float, baseline: float, min_speedup: float | None = None
) -> _Row:
    speedup = baseline / throughput
    target = f"at least {min_speedup}: {'met' if speedup >= min_speedup else 'missed'}" if min_speedup else ""
    return title, f"{throughput:,.0f}", f"{speedup:.2f} times as fast", target


def _format_overhead_row(title: str, throughput: float, baseline: float, max_cpu_ratio: float) -> _Row:
    cpu_ratio = baseline / throughput
    target = f"at most {max_cpu_ratio}: {'met' if cpu_ratio <= max_cpu_ratio else 'missed'}"
    return title, f"{throughput:,.0f}", f"{cpu_ratio:.2f} times the CPU", target
