"""CPU cost of the pre-aggregator and of the aggregator, and the instances needed for a million events/s."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import batched

import numpy as np

from benchmarks.markdown import print_markdown_table
from benchmarks.speed.harness import SpeedBenchmark
from benchmarks.speed.traffic import START_TIME, BenchmarkTraffic
from streamdrift.config import parse_config
from streamdrift.engine.aggregator import Aggregator
from streamdrift.engine.fitting import fit_reference
from streamdrift.engine.partial_aggregate import PartialAggregate
from streamdrift.engine.pre_aggregator import PreAggregator
from streamdrift.events.batch import EventBatch
from streamdrift.events.decoder import EventDecoder
from streamdrift.events.roles import StreamKind
from streamdrift.serialization import codec
from streamdrift.times import SECOND

# In events per second of event time.
_EVENT_RATES = (100, 1_000, 10_000, 100_000)
_TARGET_EVENT_RATE = 1_000_000
# The records that a busy instance reads per poll.
_BATCH_SIZE = 8_000
_POOL_EVENT_COUNT = 10 * _BATCH_SIZE
# Minimum sizes of the reference, and of the measured stream after it.
_MIN_EVENT_TIME_SECONDS = 40
_MIN_EVENT_COUNT = 400_000
# The fraction of a core that each instance is sized to use.
_TARGET_UTILIZATION = 0.7
# Fibonacci hashing spreads consecutive integers evenly, like hashed ids.
_ID_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class _CostPerEvent:
    """The CPU times include serialization and exclude decoding."""

    pre_aggregator_seconds: float
    aggregator_seconds: float
    partial_aggregate_bytes: float


def print_scaling_report(benchmark: SpeedBenchmark) -> None:
    headers = (
        "events a second",
        "labels",
        "pre-aggregator, µs per event",
        "aggregator, µs per event",
        "partial aggregate bytes per event",
        f"instances for {_TARGET_EVENT_RATE:,} a second",
        "aggregator's core utilization at that rate",
    )
    print_markdown_table(headers, _generate_rows(benchmark))


def _generate_rows(benchmark: SpeedBenchmark) -> Iterator[list[str]]:
    traffic = BenchmarkTraffic(_POOL_EVENT_COUNT, seed=benchmark.seed)
    events, event_decode_seconds = _decode_payloads(benchmark, traffic.generate_payloads(), "events")
    labels, label_decode_seconds = _decode_payloads(benchmark, traffic.generate_label_payloads(), "labels")
    # Exclude compilation from the measurements.
    _measure_cost(events, labels, _EVENT_RATES[0], _POOL_EVENT_COUNT)
    for rate in _EVENT_RATES:
        full_event_count = max(rate * _MIN_EVENT_TIME_SECONDS, _MIN_EVENT_COUNT)
        event_count = max(round(benchmark.size_factor * full_event_count), _POOL_EVENT_COUNT)
        for has_labels in (False, True):
            cost = _measure_cost(events, labels if has_labels else None, rate, event_count)
            decode_seconds = event_decode_seconds + (label_decode_seconds if has_labels else 0)
            pre_aggregator_seconds = cost.pre_aggregator_seconds + decode_seconds
            sizing_cells = ["", ""]
            if rate == _EVENT_RATES[-1]:
                core_count = _TARGET_EVENT_RATE * (pre_aggregator_seconds + cost.aggregator_seconds)
                instance_count = math.ceil(core_count / _TARGET_UTILIZATION)
                sizing_cells = [str(instance_count), f"{_TARGET_EVENT_RATE * cost.aggregator_seconds:.0%}"]
            yield [
                f"{rate:,}",
                "all" if has_labels else "none",
                f"{pre_aggregator_seconds * 1e6:.1f}",
                f"{cost.aggregator_seconds * 1e6:.2f}",
                f"{cost.partial_aggregate_bytes:.1f}",
                *sizing_cells,
            ]


def _decode_payloads(
    benchmark: SpeedBenchmark, payloads: Iterator[bytes], stream: StreamKind
) -> tuple[list[EventBatch], float]:
    """Return the decoded batches, and the CPU-seconds per record of decoding them."""
    decoder = EventDecoder(parse_config({}), stream)
    batches = [list(batch) for batch in batched(payloads, _BATCH_SIZE, strict=True)]

    def decode_batches() -> list[EventBatch]:
        return [decoder.decode_payloads(batch).events for batch in batches]

    return decode_batches(), benchmark.measure_cpu_seconds(decode_batches) / sum(map(len, batches))


def _repeat_batches(
    pool: list[EventBatch], rate: int, start_index: int, event_count: int
) -> Iterator[EventBatch]:
    """Cycle through ``pool`` with new times and ids, which avoids decoding millions of events."""
    for batch_start in range(start_index, start_index + event_count, _BATCH_SIZE):
        indices = np.arange(batch_start, batch_start + _BATCH_SIZE)
        ids = (indices.astype(np.uint64) + 1) * _ID_MULTIPLIER
        batch = pool[batch_start // _BATCH_SIZE % len(pool)]
        yield replace(batch, time=START_TIME + indices * SECOND // rate, id=ids)


def _measure_cost(
    events: list[EventBatch], labels: list[EventBatch] | None, rate: int, event_count: int
) -> _CostPerEvent:
    """Fit a reference on ``event_count`` events, and measure the same number after it."""
    event_count -= event_count % _BATCH_SIZE
    config = parse_config({"labels": {"separate": labels is not None}})
    pre_aggregator = PreAggregator(config)
    aggregator = Aggregator(config)
    aggregator.schedule_reference(
        fit_reference(lambda: _repeat_batches(events, rate, 0, event_count), config)
    )
    pre_aggregator.add_spec(aggregator.specs[0])
    pools = {"events/0": events} | ({"labels/0": labels} if labels else {})
    aggregator.register_sources(pools)
    streams = [_repeat_batches(pool, rate, event_count, event_count) for pool in pools.values()]

    pre_aggregator_seconds = 0.0
    aggregator_seconds = 0.0
    byte_count = 0
    for batches in zip(*streams, strict=True):
        start = time.process_time()
        results = [pre_aggregator.process_batch(*item) for item in zip(pools, batches, strict=True)]
        blobs = [codec.serialize(result.partial_aggregate, fast_compression=True) for result in results]
        aggregator_start = time.process_time()
        for blob in blobs:
            aggregator.add_partial_aggregate(codec.deserialize(blob, PartialAggregate, "a partial aggregate"))
        aggregator.advance_watermark()
        aggregator_seconds += time.process_time() - aggregator_start
        pre_aggregator_seconds += aggregator_start - start
        byte_count += sum(map(len, blobs))
    # Include the panes that are still open for late events.
    start = time.process_time()
    aggregator.finish()
    aggregator_seconds += time.process_time() - start
    return _CostPerEvent(
        pre_aggregator_seconds / event_count, aggregator_seconds / event_count, byte_count / event_count
    )
