"""The latest value of each performance metric, estimate and gain, which the status carries to Prometheus.

They are part of the checkpoint, because a period can last longer than the interval between two restarts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from streamdrift.config.metric_names import PERFORMANCE_METRICS
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.engine import LatestMetricV2

# A fixed list, which bounds the result.
_RETAINED_NAMES = (
    *(name + suffix for name in PERFORMANCE_METRICS for suffix in ("", "_estimated", "_reference")),
    "retrain_gain",
    "retrain_gain_realised",
)


@stored_as(LatestMetricV2)
@dataclass(frozen=True)
class LatestMetric:
    """A metric's value for all traffic, with its confidence interval if it has one."""

    metric: str
    is_provisional: bool
    end_time: int  # of its period, in microseconds
    value: float
    low: float | None = None
    high: float | None = None


def update_latest_metrics(
    latest: tuple[LatestMetric, ...], tables: Sequence[pa.Table]
) -> tuple[LatestMetric, ...]:
    """Return each metric's latest final value and, if one is newer, its latest provisional value.

    ``tables`` have the label pipeline's new rows, in the order of publication.
    """
    if not tables:
        return latest
    rows = pa.concat_tables(tables)
    is_overall = pc.and_(rows["segment"].is_null(), rows["value"].is_valid())
    rows = rows.filter(pc.and_(is_overall, pc.is_in(rows["metric"], pa.array(_RETAINED_NAMES))))
    columns = (rows["metric"], rows["provisional"].fill_null(False), rows["end"].cast(pa.int64()))
    value_lists = (column.to_pylist() for column in (*columns, rows["value"], rows["low"], rows["high"]))
    by_key = {(each.metric, each.is_provisional): each for each in latest}
    for row in map(LatestMetric, *value_lists, strict=True):
        # A reference value is the same whether or not the period that repeats it is provisional.
        row = replace(row, is_provisional=False) if row.metric.endswith("_reference") else row
        key = row.metric, row.is_provisional
        if row.end_time >= by_key.get(key, row).end_time:
            by_key[key] = row

    def is_superseded(row: LatestMetric) -> bool:
        """A final value supersedes provisional ones, and a deployed retrain the gain that it was to have."""
        name = "retrain_gain_realised" if row.metric == "retrain_gain" else row.metric
        successor = by_key.get((name, False), row)
        if row.is_provisional:
            return successor is not row and successor.end_time >= row.end_time
        return successor.end_time > row.end_time

    return tuple(row for _, row in sorted(by_key.items()) if not is_superseded(row))
