"""Regressors for daily and weekly seasonality in local time: Fourier terms and day indicators."""

from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamdrift.arrays import FloatArray, IntArray
from streamdrift.times import DAY, MINUTE, WEEK

# The integer that represents 1.0. Terms are fixed-point, so that their sums over a step are exact.
TERM_SCALE = 1024

# Column indices of the terms. Harmonics alternate sine and cosine, lowest frequency first.
INTERCEPT_TERMS = [0]
DAILY_TERMS = list(range(1, 21))
WEEKEND_TERMS = [21]
WEEKEND_DAILY_TERMS = list(range(22, 30))
DAY_OF_WEEK_TERMS = list(range(30, 37))
WEEKLY_TERMS = list(range(37, 41))
TERM_COUNT = 41

# The resolution of the table of terms.
_INTERVAL_DURATION = 5 * MINUTE
# The Unix epoch was a Thursday.
_FIRST_MONDAY = 4 * DAY
_SATURDAY_INDEX = 5


def to_local_times(times: IntArray, timezone: str) -> IntArray:
    """Convert UTC ``times`` to wall-clock times in ``timezone``. Both are microseconds since the epoch."""
    if timezone == "UTC":
        return times
    return pc.local_timestamp(pa.array(times, pa.timestamp("us", timezone))).cast(pa.int64()).to_numpy()


def get_time_of_week_indices(times: IntArray, timezone: str) -> IntArray:
    """Return the row of ``get_calendar_terms()`` for each of the UTC ``times``, in microseconds."""
    return (to_local_times(times, timezone) - _FIRST_MONDAY) % WEEK // _INTERVAL_DURATION


@cache
def get_calendar_terms() -> IntArray:
    """Return [interval, term]: the fixed-point terms at the midpoint of each interval, from Monday 00:00."""
    days = (np.arange(WEEK // _INTERVAL_DURATION) + 0.5) * _INTERVAL_DURATION / DAY
    is_weekend = days[:, None] >= _SATURDAY_INDEX
    terms = np.ones((len(days), TERM_COUNT))
    terms[:, DAILY_TERMS] = _compute_harmonics(days, len(DAILY_TERMS))
    terms[:, WEEKEND_TERMS] = is_weekend
    terms[:, WEEKEND_DAILY_TERMS] = is_weekend * _compute_harmonics(days, len(WEEKEND_DAILY_TERMS))
    terms[:, DAY_OF_WEEK_TERMS] = days.astype(int)[:, None] == np.arange(7)
    terms[:, WEEKLY_TERMS] = _compute_harmonics(days / 7, len(WEEKLY_TERMS))
    return np.rint(terms * TERM_SCALE).astype(np.int64)


def _compute_harmonics(periods: FloatArray, term_count: int) -> FloatArray:
    """Return [time, term]: sin(2πkt) and cos(2πkt) for k = 1, 2, ..., where t is the time in ``periods``."""
    term_indices = np.arange(term_count)
    return np.sin(2 * np.pi * periods[:, None] * (term_indices // 2 + 1) + np.pi / 2 * (term_indices % 2))
