"""Labeled streams with explicit record timestamps, and drivers that pass them to the engine."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamdrift.config import parse_config
from streamdrift.engine.aggregator_state import AggregatorState
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.events.batch import EventBatch
from streamdrift.events.decoder import EventDecoder
from streamdrift.eventtime.watermarks import ArrivalTimes
from streamdrift.incidents.messages import INCIDENT_OPENED
from streamdrift.serialization import codec
from streamdrift.times import DAY, HOUR
from testkit.label_streams import START_TIME

WALL_CLOCK_TIME = START_TIME + 1000 * DAY


def make_config(warmup="5d", **label_settings):
    return parse_config({"reference": {"warmup": warmup}, "labels": {"separate": True} | label_settings})


def compute_nightly_times(event_times):
    """Return 02:00 on the day after each event."""
    return (event_times // DAY + 1) * DAY + 2 * HOUR


def make_label_table(stream):
    """Return every label of ``stream`` in the order of its events, with its event's timestamp."""
    return stream.with_label_delays(0).to_label_table()


@dataclass(frozen=True)
class InputPartition:
    source: str
    records: EventBatch
    record_times: np.ndarray


def create_partitions(stream_kind, table, record_times, config, partition_count=1):
    """Return the rows with a record time of 0 or more, in that order, round-robin over the partitions."""
    records = EventDecoder(config, stream_kind).decode_table(table, None).events
    rows = np.flatnonzero(record_times >= 0)
    rows = rows[np.argsort(record_times[rows], kind="stable")]
    partition_rows = [rows[index::partition_count] for index in range(partition_count)]
    return [
        InputPartition(f"{stream_kind}/{index}", records.take(each), record_times[each])
        for index, each in enumerate(partition_rows)
    ]


@dataclass
class EngineRun:
    runner: LocalRunner
    messages: list = field(default_factory=list)
    metric_tables: list = field(default_factory=list)

    @staticmethod
    def start(config, partitions):
        runner = LocalRunner(config)
        runner.register_sources([partition.source for partition in partitions])
        return EngineRun(runner)

    def add_output(self, output):
        self.messages += output.messages
        self.metric_tables.append(output.metrics)

    def process_rows(self, partition, start_row, end_row):
        arrival_times = ArrivalTimes(partition.record_times[start_row:end_row], WALL_CLOCK_TIME)
        records = partition.records.slice(start_row, end_row)
        self.add_output(self.runner.process_batch(partition.source, records, arrival_times=arrival_times)[1])

    def restore_from_checkpoint(self):
        state = codec.deserialize(codec.serialize(self.runner.aggregator.state), AggregatorState, "the state")
        pre_aggregator = self.runner.pre_aggregator
        self.runner = LocalRunner(self.runner.config, state=state)
        self.runner.pre_aggregator = pre_aggregator

    @property
    def counters(self):
        return self.runner.aggregator.get_status().counters

    @property
    def label_messages(self):
        """The messages of the label pipeline, without their order among those of the feature pipeline."""
        kinds = ("label", "concept", "performance", None)
        return [
            message.to_dict()
            for message in self.messages
            if message.data.get("kind") in kinds or list(message.data["features"]) == ["label"]
        ]

    @property
    def opened_label_incidents(self):
        return [message["data"] for message in self.label_messages if message["type"] == INCIDENT_OPENED]

    def get_metric_rows(self, metric, segment=None):
        table = pa.concat_tables(self.metric_tables)
        rows = table.filter(pc.equal(table["metric"], metric)).to_pylist()
        return [row for row in rows if row["segment"] == segment]


def run_live(config, partitions, step_duration=12 * HOUR, *, should_finish=True):
    """Process the records as they are written. A label partition without new records is reported idle."""
    run = EngineRun.start(config, partitions)
    end_time = max(partition.record_times.max(initial=0) for partition in partitions)
    for time in range(START_TIME, end_time + 1, step_duration):
        for partition in reversed(partitions):
            start_row, end_row = np.searchsorted(partition.record_times, [time, time + step_duration])
            if start_row < end_row:
                run.process_rows(partition, start_row, end_row)
            if partition.source.startswith("labels"):
                aggregate = run.runner.pre_aggregator.create_idle_aggregate(partition.source, HOUR)
                run.runner.aggregator.add_partial_aggregate(aggregate)
    if should_finish:
        run.add_output(run.runner.finish())
    return run


def run_backlog(config, partitions, seed, *, should_finish=True):
    """Process the partitions in a random interleaving and batching, with restores from checkpoints."""
    rng = np.random.default_rng(seed)
    run = EngineRun.start(config, partitions)
    positions = [0] * len(partitions)
    while remaining := [i for i, each in enumerate(partitions) if positions[i] < len(each.records)]:
        index = rng.choice(remaining)
        end_row = min(positions[index] + int(rng.integers(1, 3000)), len(partitions[index].records))
        run.process_rows(partitions[index], positions[index], end_row)
        positions[index] = end_row
        if rng.random() < 0.2:
            run.restore_from_checkpoint()
    if should_finish:
        run.add_output(run.runner.finish())
    return run
