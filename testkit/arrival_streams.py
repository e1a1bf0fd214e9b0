"""Seeded streams with arrival times, and a driver that passes them through the engine as a topic would.

Times and durations are integer microseconds.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

import numpy as np
import pyarrow as pa

from streamdrift.arrays import BoolArray, FloatArray, IntArray
from streamdrift.config import Config, parse_config
from streamdrift.engine.aggregator import Aggregator, AggregatorOutput
from streamdrift.engine.aggregator_state import AggregatorState
from streamdrift.engine.fitting import fit_reference
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.engine.reference import Reference
from streamdrift.events.batch import EventBatch
from streamdrift.eventtime.watermarks import ArrivalTimes
from streamdrift.incidents.messages import INCIDENT_OPENED, Message
from streamdrift.serialization import codec
from streamdrift.times import HOUR, MAX_TIMESTAMP, MINUTE, SECOND, parse_time
from testkit.engine_driver import decode_table, run_engine

START_TIME = parse_time("2025-03-10T06:00:00Z")
REGIONS = np.array(["north", "south", "east", "west"], object)
WEST = 3
CONFIG = parse_config({"labels": {"separate": False}})

_EVENTS_PER_SECOND = 2
_NETWORK_DELAY = SECOND // 20
_REFERENCE_DURATION = 4 * HOUR
_REFERENCE_SEED = 10**6


@dataclass(frozen=True)
class ArrivalStream:
    """Events with three features. Every array is [event], and may be modified in place."""

    times: IntArray  # as the producer stamps them
    arrival_times: IntArray
    x: FloatArray
    y: FloatArray
    regions: IntArray  # indices into REGIONS

    def __len__(self) -> int:
        return len(self.times)

    def select_rows(self, rows: IntArray | BoolArray) -> ArrivalStream:
        return ArrivalStream(*(column[rows] for column in vars(self).values()))

    def append_stream(self, other: ArrivalStream) -> ArrivalStream:
        return ArrivalStream(
            *map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def to_table(self) -> pa.Table:
        times = pa.array(self.times, pa.timestamp("us", "UTC"))
        ids = np.arange(len(self))
        return pa.table({"id": ids, "ts": times, "x": self.x, "y": self.y, "region": REGIONS[self.regions]})

    def to_events(self, config: Config = CONFIG) -> EventBatch:
        return decode_table(self.to_table(), config)


@dataclass(frozen=True)
class LiveResult:
    messages: list[Message]
    publish_times: list[int]  # [message] the arrival time at which it was published; MAX_TIMESTAMP at the end
    metrics: pa.Table
    counters: dict[str, int]

    @property
    def openings(self) -> list[tuple[int, Message]]:
        """The publish time and the first message of each incident."""
        pairs = zip(self.publish_times, self.messages, strict=True)
        return [(time, message) for time, message in pairs if message.type == INCIDENT_OPENED]

    def count_metric_events(self) -> dict[int, int]:
        """Return, by period start, the latest value of the ``events`` metric."""
        is_count = np.array(self.metrics["metric"].to_pylist()) == "events"
        starts = self.metrics["start"].cast(pa.int64()).to_numpy()[is_count]
        return dict(zip(starts.tolist(), self.metrics["events"].to_numpy()[is_count].tolist(), strict=True))


def generate_stream(duration: int, seed: int = 0, start_time: int = START_TIME) -> ArrivalStream:
    """Return a punctual stream without drift, at two events per second."""
    rng = np.random.default_rng(seed)
    count = rng.poisson(_EVENTS_PER_SECOND * duration / SECOND)
    times = start_time + np.sort(rng.integers(0, duration, count))
    x, y = rng.normal(size=(2, count))
    return ArrivalStream(
        times, times + _NETWORK_DELAY, 10 + x, np.exp(y / 2), rng.integers(0, len(REGIONS), count)
    )


def generate_batch(time: int, row_count: int, seed: int) -> ArrivalStream:
    """Return ``row_count`` events with the timestamp ``time``, written within the next two minutes."""
    stream = generate_stream(row_count * SECOND, seed).select_rows(np.arange(row_count))
    arrival_times = time + np.linspace(SECOND, 2 * MINUTE, row_count).astype(np.int64)
    return replace(stream, times=np.full(row_count, time), arrival_times=arrival_times)


def upload_periodically(stream: ArrivalStream, rows: BoolArray, interval: int, phase: int = 0) -> None:
    """Delay ``rows`` until ``phase`` after the next multiple of ``interval``."""
    stream.arrival_times[rows] = ((stream.times[rows] - phase) // interval + 1) * interval + phase


def fit_stream_reference(stream: ArrivalStream, config: Config = CONFIG) -> Reference:
    events = stream.to_events(config)
    return fit_reference(lambda: [events], config)


@cache
def fit_default_reference() -> Reference:
    """Return the reference of four hours on the day before ``START_TIME``."""
    return fit_stream_reference(generate_stream(_REFERENCE_DURATION, _REFERENCE_SEED, START_TIME - 24 * HOUR))


def run_sorted(stream: ArrivalStream, reference: Reference, config: Config = CONFIG) -> list[Message]:
    """Return the messages of a replay of the sorted file."""
    events = stream.to_events(config).take(np.argsort(stream.times, kind="stable"))
    return run_engine(LocalRunner(config, reference=reference), events)


def run_live(
    stream: ArrivalStream,
    reference: Reference | None,
    partitions: IntArray | int = 1,
    *,
    poll_interval: int = 5 * MINUTE,
    extra_poll_times: Iterable[int] = (),
    config: Config = CONFIG,
    restart_interval: int = 0,
) -> LiveResult:
    """Process ``stream`` in order of arrival, one batch per partition and poll, and then finish.

    ``partitions`` is each event's partition, or their number. A partition without a usable record for
    ``kafka.idle_after`` is reported as idle. Every ``restart_interval`` polls, the aggregator is restored
    from its serialized state. ``extra_poll_times`` measure a publish time more finely than ``poll_interval``.
    """
    if isinstance(partitions, int):
        partitions = np.random.default_rng(0).integers(0, partitions, len(stream))
    order = np.argsort(stream.arrival_times, kind="stable")
    events = stream.to_events(config).take(order)
    arrival_times = stream.arrival_times[order]
    partitions = partitions[order]
    runner = LocalRunner(config, reference=reference)
    last_active_times = dict.fromkeys(range(partitions.max() + 1), int(arrival_times[0]))
    runner.register_sources(f"events/{partition}" for partition in last_active_times)
    outputs: list[tuple[int, AggregatorOutput]] = []
    regular_times = range(arrival_times[0], arrival_times[-1] + poll_interval + 1, poll_interval)
    for poll_index, (previous_time, now) in enumerate(pairwise(sorted({*regular_times, *extra_poll_times}))):
        rows = np.arange(*np.searchsorted(arrival_times, (previous_time, now)))
        for spec in runner.aggregator.specs:
            runner.pre_aggregator.add_spec(spec)
        for partition in last_active_times:
            source = f"events/{partition}"
            if len(batch_rows := rows[partitions[rows] == partition]):
                result = runner.pre_aggregator.process_batch(
                    source,
                    events.take(batch_rows),
                    arrival_times=ArrivalTimes(arrival_times[batch_rows], now),
                )
                runner.aggregator.add_partial_aggregate(result.partial_aggregate)
                if len(result.delayed_rows) + len(result.invalid_timestamp_rows) < len(batch_rows):
                    last_active_times[partition] = now
            idle_duration = now - last_active_times[partition]
            if idle_duration >= config.kafka.idle_after:
                aggregate = runner.pre_aggregator.create_idle_aggregate(source, idle_duration)
                runner.aggregator.add_partial_aggregate(aggregate)
        outputs.append((now, runner.aggregator.advance_watermark()))
        if restart_interval and poll_index % restart_interval == 0:
            state = codec.deserialize(codec.serialize(runner.aggregator.state), AggregatorState, "the state")
            runner.aggregator = Aggregator(config, state)
    outputs.append((MAX_TIMESTAMP, runner.finish()))
    return LiveResult(
        messages=[message for _, output in outputs for message in output.messages],
        publish_times=[time for time, output in outputs for _ in output.messages],
        metrics=pa.concat_tables(output.metrics for _, output in outputs),
        counters=runner.aggregator.get_status().counters,
    )
