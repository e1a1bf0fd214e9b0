"""Finds the category whose events have stopped, to explain a drop in traffic.

The slice search needs rows that show the change, and a slice that has stopped has none.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from streamdrift.sketches.row_sample import RowSample, SampleColumn


@dataclass(frozen=True)
class StoppedSliceTuning:
    # The category had between these fractions of the baseline. One that had nearly all was replaced.
    min_baseline_fraction: float = 0.1
    max_baseline_fraction: float = 0.95
    # It had at least this fraction of its mean in each of so many parts of the baseline, unlike a weekday.
    min_part_ratio: float = 0.3
    part_count: int = 8
    # The window has at most this fraction of its expected rows, which are at least this many.
    max_remaining_ratio: float = 0.15
    min_expected_rows: int = 15


_TUNING = StoppedSliceTuning()


def find_stopped_slice(
    baseline: RowSample,
    window: RowSample,
    columns: Sequence[SampleColumn],
    excluded_features: Collection[str] = (),
) -> str | None:
    """Return the largest category that ``window`` has lost, such as ``source=web``, or None."""
    if len(baseline) < _TUNING.min_expected_rows * _TUNING.part_count:
        return None
    candidates: list[tuple[float, str]] = []
    for index, column in enumerate(columns):
        if not column.is_categorical or column.feature in excluded_features:
            continue
        values = baseline.values[:, index]
        categories, counts = np.unique(values[~np.isnan(values)], return_counts=True)
        fractions = counts / len(values)
        is_large = (fractions >= _TUNING.min_baseline_fraction) & (fractions <= _TUNING.max_baseline_fraction)
        for category, fraction in zip(
            categories[is_large].tolist(), fractions[is_large].tolist(), strict=True
        ):
            name = baseline.category_names.get(int(category))
            expected_count = fraction * len(window)
            remaining_count = np.count_nonzero(window.values[:, index] == category)
            has_stopped = remaining_count <= _TUNING.max_remaining_ratio * expected_count
            if name is None or not has_stopped or expected_count < _TUNING.min_expected_rows:
                continue
            parts = np.array_split(values == category, _TUNING.part_count)
            if min(part.mean() for part in parts) >= _TUNING.min_part_ratio * fraction:
                candidates.append((fraction, f"{column.feature}={name}"))
    return max(candidates)[1] if candidates else None
