"""A baseline for the real-traffic benchmark: each day's column statistics against the last 28 days."""

import numpy as np
import pandas as pd

from streamdrift.events.schema import FeatureSpec
from streamdrift.times import DAY

# The name under which the daily event count is scored.
VOLUME = ""
_HISTORY_DAYS = 28
_MIN_HISTORY_DAYS = 14
_TRACKED_CATEGORY_COUNT = 5


def score_days(frame: pd.DataFrame, features: list[FeatureSpec]) -> pd.DataFrame:
    """Return [day, feature] the largest absolute z-score of its statistics, by the day's end time."""
    day_end_times = (frame.ts // DAY + 1) * DAY
    counts = frame.groupby(day_end_times).size()
    all_days = range(counts.index[0], counts.index[-1] + DAY, DAY)
    scores = {VOLUME: _compute_z_scores(np.log1p(counts.reindex(all_days, fill_value=0)).to_frame())}
    for feature in features:
        column = frame[feature.name]
        days = column.groupby(day_end_times)
        statistics = [column.isna().groupby(day_end_times).mean(), days.nunique() / counts]
        if feature.type == "numeric":
            statistics += [days.mean(), days.median(), days.std()]
        for value in column.value_counts().index[:_TRACKED_CATEGORY_COUNT]:
            statistics.append(column.isin([value]).groupby(day_end_times).mean())
        scores[feature.name] = _compute_z_scores(pd.concat(statistics, axis=1, ignore_index=True))
    return pd.DataFrame(scores).fillna(0.0).sort_index()


def _compute_z_scores(statistics: pd.DataFrame) -> pd.Series:
    history = statistics.shift().rolling(_HISTORY_DAYS, _MIN_HISTORY_DAYS)
    scale = history.std() + 1e-3 * history.mean().abs() + 1e-3
    return ((statistics - history.median()) / scale).abs().max(axis=1)
