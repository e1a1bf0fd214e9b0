"""The metric rows of the live report, downsampled by age into immutable Parquet blocks.

A row's age selects a tier, and its start time a block of that tier. An update rewrites only the blocks that
receive rows, so a checkpoint stores only those. Times and durations are microseconds of event time.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from streamdrift.arrays import CodeArray, IntArray
from streamdrift.report.charts import MAX_TIME_STEPS
from streamdrift.report.performance import CALIBRATION_METRICS, HEADLINE_METRICS
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.kafka import MetricBlockV2, MetricHistoryV2
from streamdrift.serving.downsampling import HISTORY_SCHEMA, downsample_rows
from streamdrift.times import DAY, HOUR, MIN_TIMESTAMP, MINUTE


class Tier(NamedTuple):
    step_duration: int  # the periods of one step are pooled into one row per series
    block_duration: int  # divides that of the next tier, so a block moves there as a whole
    retention: int  # how long after its end a block stays in this tier


TIERS = (
    Tier(MINUTE, 5 * MINUTE, HOUR),
    Tier(15 * MINUTE, 2 * HOUR, DAY),
    Tier(2 * HOUR, DAY, 7 * DAY),
    Tier(12 * HOUR, 4 * DAY, 30 * DAY),
    Tier(3 * DAY, 24 * DAY, 366 * DAY),
)

_FEATURE_METRICS = ("drift_score", "median", "missing_rate", "invalid_rate")  # those that the report draws


class _BlockKey(NamedTuple):
    start_time: int
    tier_index: int
    has_feature_metrics: bool


@stored_as(MetricBlockV2)
@dataclass(frozen=True)
class MetricBlock:
    start_time: int
    tier_index: int
    # Feature metrics are many and final. They have their own blocks, which a revised label metric spares.
    has_feature_metrics: bool
    parquet_bytes: CodeArray

    def __post_init__(self) -> None:
        self.parquet_bytes.flags.writeable = False  # a checkpoint then hashes it only once

    @property
    def key(self) -> _BlockKey:
        return _BlockKey(self.start_time, self.tier_index, self.has_feature_metrics)

    def read_rows(self) -> pa.Table:
        return pq.ParquetFile(pa.BufferReader(pa.py_buffer(self.parquet_bytes))).read(use_threads=False)


@stored_as(MetricHistoryV2)
@dataclass(frozen=True)
class MetricHistory:
    blocks: tuple[MetricBlock, ...] = ()  # sorted by key
    latest_time: int = MIN_TIMESTAMP  # the latest start of a period, from which ages are measured

    def add_rows(self, metrics: pa.Table) -> MetricHistory:
        """Return a history that also has the rows of ``metrics`` that the report draws."""
        new_rows = _select_drawn_rows(metrics)
        if not len(new_rows):
            return self
        latest_time = max(self.latest_time, int(_get_start_times(new_rows).max()))
        blocks = {}
        added_tables: defaultdict[_BlockKey, list[pa.Table]] = defaultdict(list)  # oldest revisions first
        for block in self.blocks:
            key = _find_block_key(block.start_time, block.has_feature_metrics, latest_time)
            if key == block.key:
                blocks[key] = block
            elif key:
                added_tables[key].append(block.read_rows())
        for key, rows in _split_by_block(new_rows, latest_time):
            added_tables[key].append(rows)
        for key, tables in added_tables.items():
            stored_tables = [blocks[key].read_rows()] if key in blocks else []
            blocks[key] = _create_block(key, pa.concat_tables([*stored_tables, *tables]))
        return MetricHistory(tuple(blocks[key] for key in sorted(blocks)), latest_time)

    def to_table(self, feature_start_time: int | None = None) -> pa.Table:
        """Return the latest revision of each row, with the columns of ``HISTORY_SCHEMA``.

        To bound memory, feature metrics are limited to the blocks that end after ``feature_start_time``, and
        are pooled as far as a chart of that range allows.
        """
        tables = [HISTORY_SCHEMA.empty_table()]
        if not self.blocks:
            return tables[0]
        start_time = max(self.blocks[0].start_time, feature_start_time or MIN_TIMESTAMP)
        chart_step = (self.latest_time - start_time) // MAX_TIME_STEPS
        step_duration = max((t.step_duration for t in TIERS if t.step_duration <= chart_step), default=0)
        for block in self.blocks:
            tier = TIERS[block.tier_index]
            if not block.has_feature_metrics:
                tables.append(block.read_rows())
            elif block.start_time + tier.block_duration > start_time:
                rows = block.read_rows()
                is_too_fine = tier.step_duration < step_duration
                tables.append(downsample_rows(rows, step_duration) if is_too_fine else rows)
        return pa.concat_tables(tables)


def _select_drawn_rows(metrics: pa.Table) -> pa.Table:
    """Return the rows that the report uses, with the columns of ``HISTORY_SCHEMA``."""
    is_drawn = pc.if_else(
        metrics["segment"].is_valid(),
        _has_metric(metrics, HEADLINE_METRICS),
        pc.or_(metrics["feature"].is_null(), _has_metric(metrics, (*_FEATURE_METRICS, *CALIBRATION_METRICS))),
    )
    rows = metrics.filter(is_drawn)
    rows = rows.append_column("is_pooled", pa.array(np.zeros(len(rows), bool)))
    return rows.select(HISTORY_SCHEMA.names)


def _has_metric(rows: pa.Table, metrics: Sequence[str]) -> pa.ChunkedArray:
    return pc.is_in(rows["metric"], pa.array(metrics))


def _get_start_times(rows: pa.Table) -> IntArray:
    return rows["start"].cast(pa.int64()).to_numpy()


def _find_block_key(time: int, has_feature_metrics: bool, latest_time: int) -> _BlockKey | None:
    """Return the key of the block for a period that starts at ``time``, or ``None`` if it has expired."""
    for tier_index, tier in enumerate(TIERS):
        start_time = time - time % tier.block_duration
        if start_time + tier.block_duration + tier.retention > latest_time:
            return _BlockKey(start_time, tier_index, has_feature_metrics)
    return None


def _split_by_block(rows: pa.Table, latest_time: int) -> Iterator[tuple[_BlockKey, pa.Table]]:
    """Yield the rows of each block in their order in ``rows``, without the expired ones."""
    is_feature_metric = _has_metric(rows, _FEATURE_METRICS).to_numpy()
    for has_feature_metrics in (False, True):
        selected_rows = rows.filter(is_feature_metric == has_feature_metrics)
        start_times = _get_start_times(selected_rows)
        times_by_key = defaultdict(list)
        for time in np.unique(start_times).tolist():
            times_by_key[_find_block_key(time, has_feature_metrics, latest_time)].append(time)
        for key, times in times_by_key.items():
            if key:
                yield key, selected_rows.filter((times[0] <= start_times) & (start_times <= times[-1]))


def _create_block(key: _BlockKey, rows: pa.Table) -> MetricBlock:
    sink = pa.BufferOutputStream()
    pq.write_table(
        downsample_rows(rows, TIERS[key.tier_index].step_duration),
        sink,
        compression="zstd",
        use_dictionary=["start", "end", "metric", "feature", "segment", "events"],
        write_statistics=False,
        store_schema=False,
    )
    return MetricBlock(*key, np.frombuffer(sink.getvalue().to_pybytes(), np.uint8))
