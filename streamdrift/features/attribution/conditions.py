"""Encodes the columns of a row sample as the attributes of a slice search, and names their conditions."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from streamdrift.arrays import AnyArray, IntArray
from streamdrift.features.attribution.slice_search import Condition
from streamdrift.sketches.row_sample import RowSample, SampleColumn


@dataclass(frozen=True)
class ConditionTuning:
    # The window's most frequent categories of a feature are conditions, if they have this many rows.
    max_categories: int = 250
    min_category_rows: int = 3
    # A number with at most this many values has equality conditions, and a threshold at each value.
    max_discrete_values: int = 32
    # Any other has thresholds at this many quantiles, rounded to this many significant digits.
    quantile_count: int = 10
    threshold_digits: int = 3
    # A threshold is a symptom if the fraction of rows that it selects has changed, as when two features are
    # swapped. The tolerance is a fraction of its smaller side, plus a number of standard errors.
    max_fraction_change: float = 0.15
    fraction_margin_se: float = 3.0
    # So is a number that has become this many times more frequent. A new category is a likely cause instead.
    max_growth_factor: float = 2.0


_TUNING = ConditionTuning()


@dataclass(frozen=True)
class _Attribute:
    feature: str
    labels: Sequence[str]  # [code] the category or value, or else the lower bound of the bin
    is_discrete: bool


class SliceConditions:
    """The conditions that may define a slice of ``window``, on all columns but ``excluded_features``."""

    def __init__(
        self,
        baseline: RowSample,
        window: RowSample,
        columns: Sequence[SampleColumn],
        excluded_features: Collection[str],
    ) -> None:
        self._attributes: list[_Attribute] = []
        self._baseline_size = len(baseline)
        all_values = np.concatenate([baseline.values, window.values]).T
        names = baseline.category_names | window.category_names
        all_codes: list[AnyArray] = []
        all_candidates = [np.zeros((0, 3), np.int64)]
        # Categories come first, so that one wins a tie with a number.
        for index, column in sorted(enumerate(columns), key=lambda item: not item[1].is_categorical):
            if column.feature in excluded_features:
                continue
            values = np.ascontiguousarray(all_values[index])
            if column.is_categorical:
                attribute, codes, ranges = self._encode_categories(column.feature, values, names)
            else:
                attribute, codes, ranges = self._encode_numbers(column.feature, values)
            if len(ranges):
                all_candidates.append(np.column_stack([np.full(len(ranges), len(all_codes)), ranges]))
                all_codes.append(codes)
                self._attributes.append(attribute)
        # [attribute, row] The baseline's rows come first. A missing value has a code in no condition.
        self.codes = np.array(all_codes, np.uint8).reshape(len(all_codes), all_values.shape[1])
        self.candidates: IntArray = np.concatenate(all_candidates)

    def format_slice(self, conditions: Sequence[Condition]) -> str:
        """Return text such as ``age<30 & app=a3``, in the order of the features' names."""
        ordered = sorted(
            conditions, key=lambda each: (self._attributes[each.attribute_index].feature, -each.start_code)
        )
        return " & ".join(map(self._format_condition, ordered))

    def _format_condition(self, condition: Condition) -> str:
        attribute = self._attributes[condition.attribute_index]
        if attribute.is_discrete and condition.stop_code == condition.start_code + 1:
            return f"{attribute.feature}={attribute.labels[condition.start_code]}"
        if condition.start_code:
            return f"{attribute.feature}>={attribute.labels[condition.start_code]}"
        return f"{attribute.feature}<{attribute.labels[condition.stop_code]}"

    def _encode_categories(
        self, feature: str, values: AnyArray, names: Mapping[int, str]
    ) -> tuple[_Attribute, AnyArray, IntArray]:
        """Return the attribute, its codes [row], and the code ranges [condition, 2] of its conditions."""
        categories, counts = np.unique(values[self._baseline_size :], return_counts=True)
        is_frequent = (counts >= _TUNING.min_category_rows) & ~np.isnan(categories)
        by_frequency = categories[is_frequent][np.argsort(-counts[is_frequent], kind="stable")]
        named = sorted(
            [code for code in by_frequency.astype(int).tolist() if code in names][: _TUNING.max_categories]
        )
        # The last element matches no value, and its index is the code of all other rows.
        known_values = np.array([*named, np.inf], np.float32)
        codes = np.minimum(known_values.searchsorted(values), len(named))
        codes[known_values[codes] != values] = len(named)
        starts = np.arange(len(named))
        attribute = _Attribute(feature, [names[code] for code in named], is_discrete=True)
        return attribute, codes, np.column_stack([starts, starts + 1])

    def _encode_numbers(self, feature: str, values: AnyArray) -> tuple[_Attribute, AnyArray, IntArray]:
        # A value outside the baseline's range is a symptom too, so it meets no condition.
        baseline_values = values[: self._baseline_size]
        is_missing = ~(
            (values >= np.fmin.reduce(baseline_values)) & (values <= np.fmax.reduce(baseline_values))
        )
        ordered = np.sort(values[~is_missing])
        lower_bounds = np.unique(ordered)
        is_discrete = len(lower_bounds) <= _TUNING.max_discrete_values
        if not is_discrete:
            quantiles = ordered[np.arange(1, _TUNING.quantile_count) * len(ordered) // _TUNING.quantile_count]
            rounded = [float(f"{value:.{_TUNING.threshold_digits}g}") for value in quantiles.tolist()]
            lower_bounds = np.unique(
                np.clip([ordered[0], *rounded], ordered[0], ordered[-1]).astype(np.float32)
            )
        code_count = len(lower_bounds)
        codes = np.where(is_missing, code_count, lower_bounds.searchsorted(values, "right") - 1)
        ranges = [(code, code + 1) for code in range(code_count)] if is_discrete else []
        for threshold_code in range(1, code_count):
            ranges += [(0, threshold_code), (threshold_code, code_count)]
        code_ranges = np.array(list(dict.fromkeys(ranges)), np.int64).reshape(-1, 2)
        baseline_fractions, window_fractions = (
            np.diff(
                np.cumulative_sum(np.bincount(side, minlength=code_count), include_initial=True)[code_ranges]
            )[:, 0]
            / len(side)
            for side in np.split(codes, [self._baseline_size])
        )
        minority_fractions = np.minimum(baseline_fractions, 1 - baseline_fractions)
        inverse_size = 1 / self._baseline_size + 1 / (len(values) - self._baseline_size)
        standard_errors = np.sqrt(baseline_fractions * (1 - baseline_fractions) * inverse_size)
        tolerances = (
            _TUNING.max_fraction_change * minority_fractions + _TUNING.fraction_margin_se * standard_errors
        )
        is_stable = np.where(
            is_discrete & (code_ranges[:, 1] == code_ranges[:, 0] + 1),
            window_fractions <= _TUNING.max_growth_factor * baseline_fractions,
            np.abs(window_fractions - baseline_fractions) <= tolerances,
        )
        labels = [np.format_float_positional(bound, trim="-") for bound in lower_bounds + np.float32(0)]
        return _Attribute(feature, labels, is_discrete), codes, code_ranges[is_stable]
