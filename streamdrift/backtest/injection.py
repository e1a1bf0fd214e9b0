"""The synthetic drift that a backtest injects. Each change is seeded, and modifies one column only."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Protocol

import numpy as np
from scipy import special

from streamdrift.arrays import BoolArray, FloatArray, IntArray
from streamdrift.backtest.history import BacktestHistory
from streamdrift.events.column import Column
from streamdrift.events.redaction import redact_category
from streamdrift.events.schema import FeatureSpec
from streamdrift.report.formatting import format_display_number

_PCA_SAMPLE_ROWS = 1000  # vectors from which the first principal component is estimated


class InjectedChange(Protocol):
    def apply(self, history: BacktestHistory, rng: np.random.Generator) -> BacktestHistory:
        """Return ``history`` with the change applied over its whole time range."""


@dataclass(frozen=True)
class QuantileShift:
    """Shifts a feature's normal scores by ``size_sd`` standard deviations.

    The value at quantile q is replaced by the value at quantile Φ(Φ⁻¹(q) + size_sd), so the mean of a normal
    feature rises by ``size_sd`` standard deviations. Adding a constant would instead make counts fractional
    and move every zero, which is far easier to detect. ``compute_ranking_scores`` orders non-numeric values.
    """

    feature: FeatureSpec
    size_sd: float

    def apply(self, history: BacktestHistory, rng: np.random.Generator) -> BacktestHistory:
        column = history.events.get_feature(self.feature.name)
        scores, _ = compute_ranking_scores(column, self.feature)
        return history.replace_feature(self.feature.name, column.take(self._select_donor_rows(scores, rng)))

    def describe_effect(self, history: BacktestHistory) -> str:
        """Describe the shift of ``history`` in the feature's own units."""
        column = history.events.get_feature(self.feature.name)
        scores, statistic_name = compute_ranking_scores(column, self.feature)
        is_valid = np.isfinite(scores)
        donor_rows = self._select_donor_rows(scores, np.random.default_rng(0))
        original_mean = scores[is_valid].mean()
        shifted_mean = scores[donor_rows][is_valid].mean()
        if self.feature.type in ("categorical", "list"):
            return f"{statistic_name} from {original_mean:.1%} to {shifted_mean:.1%}"
        if self.feature.is_sensitive:
            return f"{statistic_name} up by {self.size_sd:g} standard deviations"
        increase = format_display_number(shifted_mean - original_mean)
        return f"{statistic_name} {format_display_number(original_mean)}, up by {increase}"

    def _select_donor_rows(self, scores: FloatArray, rng: np.random.Generator) -> IntArray:
        """Return, for each row, the row that supplies its new value."""
        donor_rows = np.arange(len(scores))
        # Shuffling before the stable sort breaks ties at random.
        valid_rows = rng.permutation(np.flatnonzero(np.isfinite(scores)))
        sorted_rows = valid_rows[_stable_argsort(scores[valid_rows])]
        shifted_rows = sorted_rows[_compute_shifted_ranks(len(sorted_rows), self.size_sd)]
        is_higher = scores[shifted_rows] > scores[sorted_rows]
        donor_rows[sorted_rows] = np.where(is_higher, shifted_rows, sorted_rows)
        return donor_rows


@dataclass(frozen=True)
class LabelShuffle:
    """Permutes the labels of a ``proportion`` of the events: P(y|x) changes, while P(x) and P(y) do not.

    Labels keep their arrival times. Labels of events before the history's time range are not changed.
    """

    proportion: float

    def apply(self, history: BacktestHistory, rng: np.random.Generator) -> BacktestHistory:
        events = history.events
        labels = history.labels
        inline_labels = self._shuffle_labels(events.label, events.label.is_present(), rng)
        has_event = np.isin(labels.id, events.id[events.id != 0])
        separate_labels = self._shuffle_labels(labels.label, has_event, rng)
        return BacktestHistory(
            replace(events, roles={**events.roles, "label": inline_labels}),
            replace(labels, roles={**labels.roles, "label": separate_labels}),
        )

    def _shuffle_labels(self, labels: Column, is_eligible: BoolArray, rng: np.random.Generator) -> Column:
        donor_rows = np.arange(len(labels))
        selected_rows = np.flatnonzero(is_eligible & (rng.random(len(labels)) < self.proportion))
        donor_rows[selected_rows] = rng.permutation(selected_rows)
        return labels.take(donor_rows)


def compute_ranking_scores(column: Column, feature: FeatureSpec) -> tuple[FloatArray, str]:
    """Return a score per row that orders the feature's values, and the display name of the scores' mean.

    The score is a number's value, a vector's projection on the first principal component, or an indicator of
    one frequent category or list item. It is not finite for a row without a valid value.
    """
    if feature.type == "numeric":
        return column.to_numbers(), "mean"
    if feature.type == "vector":
        return _project_on_first_component(column.to_vectors(feature.width)), "mean along the main axis"
    if feature.type == "list":
        items = column.to_list_items()
        categories = items.categories
        item_rows = items.row_indices
        is_valid = items.status_codes == 0
    else:
        categories = column.to_categories()
        item_rows = np.arange(len(column))
        is_valid = categories.codes >= 0
    if not len(categories.values):
        return np.full(len(column), np.nan), ""
    counts = np.bincount(categories.codes[categories.codes >= 0])
    # The most frequent value that is in at most half of the rows, so that its proportion can still rise.
    target_code = int(np.where(counts <= is_valid.sum() / 2, counts, 0).argmax())
    scores = np.where(is_valid, 0.0, np.nan)
    scores[item_rows[categories.codes == target_code]] = 1
    return (
        scores,
        f'share of "{redact_category(categories.values[target_code].as_py(), feature.is_sensitive)}"',
    )


def _project_on_first_component(vectors: FloatArray) -> FloatArray:
    """Project ``vectors`` [row, dimension] on their first principal component. Invalid rows yield NaN."""
    is_valid = np.isfinite(vectors[:, 0])
    projections = np.full(len(vectors), np.nan)
    if is_valid.any():
        sample = vectors[is_valid][:_PCA_SAMPLE_ROWS]
        first_component = np.linalg.svd(sample - sample.mean(axis=0), full_matrices=False).Vh[0]
        projections[is_valid] = vectors[is_valid] @ first_component
    return projections


def _stable_argsort(values: FloatArray) -> IntArray:
    """Equal to ``np.argsort(values, kind="stable")``, but several times faster: it uses the SIMD sorts."""
    order = np.argsort(values)
    is_new_value = np.diff(values[order], prepend=-np.inf) > 0
    if is_new_value.all():
        return order
    # Sort keys with the dense rank in the high 32 bits and the row in the low 32 bits.
    return np.sort(np.cumsum(is_new_value) << 32 | order) & 0xFFFFFFFF


# Cached because the sensitivity search applies the same few sizes to every feature.
@lru_cache(16)
def _compute_shifted_ranks(row_count: int, size_sd: float) -> IntArray:
    """Return, for each rank, the rank whose normal score is ``size_sd`` higher."""
    quantiles = special.ndtr(special.ndtri((np.arange(row_count) + 0.5) / row_count) + size_sd)
    return np.minimum(quantiles * row_count, row_count - 1).astype(np.int64)
