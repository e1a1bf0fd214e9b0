"""CPU time per event for each input format and API, with 5, 50 and 500 features."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any

import orjson
import pyarrow as pa

from benchmarks.markdown import print_markdown_table
from benchmarks.speed.harness import SpeedBenchmark
from benchmarks.speed.traffic import BenchmarkTraffic, encode_avro_records
from streamdrift import Monitor
from streamdrift.config import parse_config
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.events.batch import EventBatch
from streamdrift.formats.reader import RecordReader
from streamdrift.replay.references import load_reference
from testkit.mock_registry import MockRegistry

_FEATURE_COUNTS = (5, 50, 500)
_POLL_BATCH_SIZE = 5_000


@dataclass(frozen=True)
class _InputCase:
    # Returns events per CPU-second.
    measure_throughput: Callable[[SpeedBenchmark, BenchmarkTraffic], float]
    # The same for each feature count, because the setup cost also grows with the features.
    event_count: int = 100_000
    events_per_second: float = 100


def print_feature_count_report(benchmark: SpeedBenchmark) -> None:
    headers = ("CPU µs per event", *(f"{count} features" for count in _FEATURE_COUNTS))
    print_markdown_table(headers, _generate_rows(benchmark))


def _generate_rows(benchmark: SpeedBenchmark) -> Iterator[list[str]]:
    for name, case in _CASES.items():
        cells = [name]
        for feature_count in _FEATURE_COUNTS:
            traffic = benchmark.create_traffic(case.event_count, feature_count, case.events_per_second)
            cells.append(f"{1e6 / case.measure_throughput(benchmark, traffic):.1f}")
        yield cells


def _measure_replay(
    benchmark: SpeedBenchmark,
    traffic: BenchmarkTraffic,
    suffix: str,
    nested: bool = False,
    config: dict[str, Any] | None = None,
) -> float:
    path = benchmark.write_traffic_file(traffic, suffix, nested=nested)
    return benchmark.measure_replay_throughput(traffic, path, config=config)


def _measure_monitor(benchmark: SpeedBenchmark, traffic: BenchmarkTraffic, inputs: Sequence[Any]) -> float:
    reference_path = benchmark.write_reference_file(traffic)

    def run_monitor() -> None:
        monitor = Monitor(reference_path)
        for events in inputs:
            monitor.update(events)
        monitor.finish()

    return traffic.event_count / benchmark.measure_cpu_seconds(run_monitor)


def _measure_monitor_on_tables(benchmark: SpeedBenchmark, traffic: BenchmarkTraffic) -> float:
    return _measure_monitor(benchmark, traffic, list(traffic.generate_event_tables()))


def _measure_monitor_on_frame(benchmark: SpeedBenchmark, traffic: BenchmarkTraffic) -> float:
    frame = pa.concat_tables(traffic.generate_event_tables()).to_pandas()
    return _measure_monitor(benchmark, traffic, [frame])


def _measure_monitor_on_dicts(benchmark: SpeedBenchmark, traffic: BenchmarkTraffic) -> float:
    return _measure_monitor(benchmark, traffic, list(map(orjson.loads, traffic.generate_payloads())))


def _measure_avro(benchmark: SpeedBenchmark, traffic: BenchmarkTraffic) -> float:
    """Time the record reader and the engine, with a Schema Registry on loopback and without a broker."""
    records = list(map(orjson.loads, traffic.generate_payloads()))
    fields = [
        {"name": name, "type": "string" if isinstance(value, str) else "double"}
        for name, value in records[0].items()
    ]
    schema = {"type": "record", "name": "Event", "fields": fields}
    with closing(MockRegistry()) as registry:
        payloads = encode_avro_records(records, schema, registry.register_wire_prefix(schema))
        batches = [list(batch) for batch in batched(payloads, _POLL_BATCH_SIZE, strict=False)]
        config = parse_config({"format": {"registry": {"url": registry.url}}, "labels": {"separate": False}})
        reference = load_reference(benchmark.write_reference_file(traffic), config)
        reader = RecordReader(config, "events")

        def decode_batch(batch: list[bytes]) -> EventBatch:
            return reader.read_batch(batch, lambda: [None] * len(batch), None).events

        def process_batches() -> None:
            runner = LocalRunner(config, reference=reference)
            for batch in batches:
                runner.process_batch("events/0", decode_batch(batch))
            runner.finish()

        return traffic.event_count / benchmark.measure_cpu_seconds(process_batches)


_CASES = {
    "replay, flat JSON Lines": _InputCase(partial(_measure_replay, suffix=".jsonl")),
    "replay, nested JSON Lines": _InputCase(partial(_measure_replay, suffix=".jsonl", nested=True)),
    "replay, CSV": _InputCase(partial(_measure_replay, suffix=".csv")),
    "replay, Parquet": _InputCase(partial(_measure_replay, suffix=".parquet")),
    "replay, Parquet, a segment of 4 values": _InputCase(
        partial(_measure_replay, suffix=".parquet", config={"fields": {"segments": ["c0"]}})
    ),
    "replay, Parquet, 4,300 events a day": _InputCase(
        partial(_measure_replay, suffix=".parquet"), event_count=50_000, events_per_second=0.05
    ),
    "`Monitor`, Arrow tables": _InputCase(_measure_monitor_on_tables),
    "`Monitor`, a DataFrame": _InputCase(_measure_monitor_on_frame),
    "`Monitor`, one dict at a time": _InputCase(_measure_monitor_on_dicts, event_count=20_000),
    "Avro records, as `run` reads them": _InputCase(_measure_avro, event_count=20_000),
}
