"""Confidence intervals of performance metrics, by the delete-a-block jackknife.

Every metric is a function of sums over rows, so it is cheap to compute once on all rows and once without each
block. The variance of those replicates determines the interval. Blocks are contiguous in time, which accounts
for dependence within them.
"""

import math
from typing import NamedTuple

import numpy as np

from streamdrift.arrays import FloatArray, IntArray

JACKKNIFE_BLOCK_COUNT = 10

# The two-sided 95% quantile of Student's t with JACKKNIFE_BLOCK_COUNT - 1 degrees of freedom.
_T_QUANTILE_95 = 2.262
_MIN_INTERVAL_ROWS = 2 * JACKKNIFE_BLOCK_COUNT
_PROPORTION_METRICS = frozenset(
    {"accuracy", "precision", "recall", "f1", "f1_macro", "f1_weighted", "auc", "pr_auc"}
)
_BOUNDS_BY_METRIC = {
    **dict.fromkeys((*_PROPORTION_METRICS, "prior", "calibration_error", "calibration_observed"), (0.0, 1.0)),
    **dict.fromkeys(("log_loss", "brier", "mae", "rmse", "mape"), (0.0, np.inf)),
    "r2": (-np.inf, 1.0),
    "spearman": (-1.0, 1.0),
    "durbin_watson": (0.0, 4.0),
}

# [replicate, ...]: index 0 is computed on all rows, and index 1 + k on all but block k.
type JackknifeReplicates = FloatArray


class MetricValue(NamedTuple):
    """A metric over ``events`` rows, and its 95% confidence interval from ``low`` to ``high``."""

    metric: str
    value: float  # NaN if it is undefined, for the reason in ``note``
    events: int
    low: float = np.nan
    high: float = np.nan
    feature: str | None = None
    note: str | None = None


def assign_blocks(row_count: int) -> IntArray:
    """Return the block index of each row, for contiguous blocks of nearly equal size."""
    # Ceiling division.
    block_offsets = -(-np.arange(JACKKNIFE_BLOCK_COUNT + 1) * row_count // JACKKNIFE_BLOCK_COUNT)
    return np.repeat(np.arange(JACKKNIFE_BLOCK_COUNT), np.diff(block_offsets))


def sum_by_group(group_indices: IntArray, values: FloatArray, min_group_count: int = 0) -> FloatArray:
    """Return [group]: the sum of the ``values`` with each of the ``group_indices``."""
    return np.asarray(np.bincount(group_indices, values, min_group_count), float)


def compute_replicate_sums(block_indices: IntArray, values: FloatArray) -> JackknifeReplicates:
    """Return [replicate]: the sum of ``values`` [row], whose blocks are ``block_indices``."""
    return compute_replicates(sum_by_group(block_indices, values, JACKKNIFE_BLOCK_COUNT))


def compute_replicates(block_sums: FloatArray) -> JackknifeReplicates:
    """Return the sums [replicate, ...] of ``block_sums`` [block, ...]."""
    total = block_sums.sum(axis=0, keepdims=True)
    return np.concatenate([total, total - block_sums])


def compute_margins(replicates: JackknifeReplicates, row_count: int) -> FloatArray:
    """Return the half-width of each 95% interval, or NaN if ``row_count`` is too small."""
    margins = _T_QUANTILE_95 * np.sqrt((JACKKNIFE_BLOCK_COUNT - 1) * replicates[1:].var(axis=0))
    return margins if row_count >= _MIN_INTERVAL_ROWS else np.full_like(margins, np.nan)


def build_metric_value(
    metric: str, value: float, margin: float, event_count: int, feature: str | None = None
) -> MetricValue:
    """Return ``value`` with the interval of half-width ``margin``, clipped to the metric's bounds."""
    lower_bound, upper_bound = _BOUNDS_BY_METRIC.get(metric, (-np.inf, np.inf))
    if metric in _PROPORTION_METRICS and margin == 0:
        # The rule of three: the 95% bound on a rate of which no occurrence was observed.
        margin = 3 / event_count
    low = max(value - margin, lower_bound)
    high = min(value + margin, upper_bound)
    return MetricValue(metric, value, event_count, low, high, feature)


def summarize_replicates(
    replicates_by_metric: dict[str, JackknifeReplicates], row_count: int, undefined_reasons: dict[str, str]
) -> list[MetricValue]:
    """Return each metric with its interval. An undefined one gets its note from ``undefined_reasons``."""
    replicates = np.stack(list(replicates_by_metric.values()), axis=1)  # [replicate, metric]
    replicates[~np.isfinite(replicates)] = np.nan
    margins = compute_margins(replicates, row_count).tolist()
    return [
        MetricValue(metric, value, row_count, note=undefined_reasons.get(metric, "no weight"))
        if math.isnan(value)
        else build_metric_value(metric, value, margin, row_count)
        for metric, value, margin in zip(replicates_by_metric, replicates[0].tolist(), margins, strict=True)
    ]
