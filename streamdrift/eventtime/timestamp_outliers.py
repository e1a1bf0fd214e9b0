"""Distinguishes a few wrong dates, such as 2008 or 2041 in a file of 2020, from a real gap in traffic."""

from dataclasses import dataclass

import numpy as np

from streamdrift.arrays import IntArray
from streamdrift.times import DAY

MIN_OUTLIER_GAP = 4 * DAY  # longer than a long weekend


@dataclass(frozen=True)
class _OutlierThresholds:
    # A small group is as many rows as a smoke test, a broken clock or a typing error explains: one in
    # small_group_divisor, within the two bounds, and never more than one in small_group_cap_divisor.
    small_group_divisor: int = 100
    min_small_group_rows: int = 32
    max_small_group_rows: int = 100
    small_group_cap_divisor: int = 3
    # The gap after a small group must be this many times the stream's longest normal gap.
    small_group_gap_factor: int = 3
    # The longest normal gap is the third longest, so that up to two outages are not taken as normal.
    normal_gap_rank: int = 3
    # A large group is up to one row in this many, as when a missing time defaults to 1970.
    large_group_divisor: int = 10
    # The gap after a large group must exceed both a multiple of the stream's span and a fixed duration.
    large_group_span_factor: int = 4
    min_large_group_gap: int = 730 * DAY


_THRESHOLDS = _OutlierThresholds()


def find_valid_time_range(sorted_times: IntArray) -> tuple[int, int]:
    """Return the half-open range of ``sorted_times`` without the outliers at either end."""
    leading_count = count_leading_outliers(sorted_times)
    trailing_count = count_leading_outliers(-sorted_times[::-1])
    return int(sorted_times[leading_count]), int(sorted_times[-1 - trailing_count]) + 1


def count_leading_outliers(sorted_times: IntArray, min_gap: int = MIN_OUTLIER_GAP) -> int:
    """Return how many of the first ``sorted_times`` are separated from the rest by an implausible gap.

    They are either a small group before a gap that exceeds ``min_gap`` and is much longer than the stream's
    normal gaps, or a large group before a gap that is much longer than the whole stream.
    """
    limits = _THRESHOLDS
    row_count = len(sorted_times)
    small_group_rows = min(
        max(row_count // limits.small_group_divisor, limits.min_small_group_rows),
        limits.max_small_group_rows,
        row_count // limits.small_group_cap_divisor,
    )
    large_group_rows = row_count // limits.large_group_divisor
    inner_gaps = np.diff(sorted_times[small_group_rows : row_count - small_group_rows])
    if len(inner_gaps) < limits.normal_gap_rank:
        return 0
    max_normal_gap = int(np.partition(inner_gaps, -limits.normal_gap_rank)[-limits.normal_gap_rank])
    inner_span = int(sorted_times[row_count - 1 - large_group_rows] - sorted_times[large_group_rows])

    outlier_count = 0
    for max_rows, gap_threshold in (
        (small_group_rows, max(limits.small_group_gap_factor * max_normal_gap, min_gap)),
        (large_group_rows, max(limits.large_group_span_factor * inner_span, limits.min_large_group_gap)),
    ):
        gap_indices = np.flatnonzero(np.diff(sorted_times[: max_rows + 1]) > gap_threshold)
        if len(gap_indices):
            outlier_count = max(outlier_count, int(gap_indices[-1]) + 1)
    return outlier_count
