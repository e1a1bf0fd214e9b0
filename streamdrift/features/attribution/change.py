"""Locates a change between two row samples: its slice, the fraction of rows, and the rows that show it.

These are pure functions of their arguments, for any detector that has a baseline and a window.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from streamdrift.arrays import AnyArray, BoolArray, FloatArray, IntArray
from streamdrift.events.positions import NO_POSITION, InputNames
from streamdrift.features.attribution.column_filter import rank_columns
from streamdrift.features.attribution.conditions import SliceConditions
from streamdrift.features.attribution.signal import HistogramDifference, Signal, compute_midranks
from streamdrift.features.attribution.slice_search import SEARCH_TUNING, ScoredCells, find_slice
from streamdrift.incidents.incident import Example
from streamdrift.sketches.row_sample import RowSample, SampleColumn

MAX_EXAMPLE_COUNT = 10


@dataclass(frozen=True)
class LocationTuning:
    # Fewer baseline rows than this are too few for a comparison.
    min_baseline_rows: int = 30
    # A condition is associated with the signal if it splits the baseline by this total variation distance.
    # It can then select the rows in which a change everywhere is most visible, such as the largest values.
    # So the distance outside such a slice may be at most this fraction of the distance inside.
    min_association: float = 0.1
    max_outside_distance_ratio: float = 0.3
    # Nor does a condition count if the rows that it leaves out could not show a change: if the signal is
    # usually missing in this fraction of them, or if they are under this fraction of the window's rows.
    max_outside_missing_fraction: float = 0.5
    min_outside_fraction: float = 0.15
    # A condition may only stand for a part of the window, as the hour does if the onset is too early. The
    # search is repeated in the best time interval if that adds this fraction of what the condition adds.
    min_time_gain_fraction: float = 0.5
    time_boundary_count: int = 48
    # A search is repeated without the features of conditions that these rules reject.
    max_search_count: int = 4
    # Of more columns than this, only those with the most promising single conditions are searched.
    max_searched_columns: int = 16
    # Examples have at least this fraction of the highest probability of being affected.
    min_example_probability_fraction: float = 0.8
    # Below this, they must be a minority of the rows, unlike those that a stopped source leaves.
    min_majority_probability: float = 0.5


_TUNING = LocationTuning()


@dataclass(frozen=True)
class ChangeLocation:
    segment: str | None  # such as "app=a3 & country=fr"; None unless one slice holds most of the change
    affected_fraction: float  # a lower bound, of all rows of the window
    example_rows: IntArray  # indices into the window: the latest of the rows most likely to be affected


@dataclass(frozen=True)
class _NamedSlice:
    name: str
    baseline_rows: IntArray
    window_rows: IntArray


def get_feature_signal(
    baseline: RowSample, window: RowSample, columns: Sequence[SampleColumn], features: Sequence[str]
) -> Signal | None:
    """Return the signal of one feature, or of the relation of two numbers, or None if there is none."""
    indices = {column.feature: index for index, column in enumerate(columns)}
    if not features or not indices.keys() >= set(features):
        return None
    if len(features) != 2:
        index = indices[features[0]]
        return Signal(
            baseline.values[:, index], window.values[:, index], columns[index].is_categorical, tuple(features)
        )
    if any(columns[indices[name]].is_categorical for name in features):
        return None
    products = np.ones(len(baseline) + len(window))
    for name in features:
        values = np.concatenate([baseline.values[:, indices[name]], window.values[:, indices[name]]])
        products *= compute_midranks(values, np.sort(values[~np.isnan(values)])) - 0.5
    return Signal(products[: len(baseline)], products[len(baseline) :], features=tuple(features))


def locate_change(
    baseline: RowSample,
    window: RowSample,
    columns: Sequence[SampleColumn],
    signal: Signal,
    *,
    excluded_features: Collection[str] = (),
    should_search: bool = True,
) -> ChangeLocation | None:
    """Return where ``signal`` changed, or None if the rows are too few to show a change.

    A slice has no condition on ``excluded_features``. ``should_search=False`` skips the slice search, whose
    cost is proportional to the rows times the columns.
    """
    if len(baseline) < _TUNING.min_baseline_rows or not len(window):
        return None
    difference = HistogramDifference(signal)
    found = None
    if should_search:
        found = _search_slice(baseline, window, columns, signal, {*excluded_features, *signal.features})
    if found:
        slice_difference = _compare_rows(signal, found.baseline_rows, found.window_rows)
        if slice_difference.is_measurable:
            fraction = slice_difference.estimate_affected_fraction() * len(found.window_rows) / len(window)
            return ChangeLocation(found.name, fraction, found.window_rows[_select_examples(slice_difference)])
    if not difference.is_measurable:
        return None
    return ChangeLocation(None, difference.estimate_affected_fraction(), _select_examples(difference))


def build_examples(window: RowSample, rows: IntArray, input_names: InputNames) -> tuple[Example, ...]:
    """Return the ids and positions of ``rows``. A row with neither is left out."""
    examples = []
    for row in rows.tolist():
        event_id = None if window.ids is None else window.ids[row].decode() or None
        position = NO_POSITION if window.positions is None else int(window.positions[row])
        examples.append(Example(event_id, **input_names.decode_position(position)))
    return tuple(example for example in examples if example != Example(None))


def _search_slice(
    baseline: RowSample,
    window: RowSample,
    columns: Sequence[SampleColumn],
    signal: Signal,
    excluded_features: Collection[str],
    *,
    can_narrow_window: bool = True,
) -> _NamedSlice | None:
    """Return the slice with the highest gain for any of the signal's scores."""
    all_scores = list(HistogramDifference(signal).iter_scores())
    if not all_scores:
        return None
    features = [column.feature for column in columns if column.feature not in excluded_features]
    skipped_features: list[str] = []
    search_tuning = SEARCH_TUNING
    if len(features) > _TUNING.max_searched_columns:
        is_categorical = [column.is_categorical for column in columns]
        order = rank_columns(baseline.values, window.values, is_categorical, np.array(all_scores))
        ranked = [columns[i].feature for i in order.tolist() if columns[i].feature not in excluded_features]
        skipped_features = ranked[_TUNING.max_searched_columns :]
        # The skipped columns were tested too, so they count in the correction for multiple tests.
        penalty = 2 * np.log(len(features) / _TUNING.max_searched_columns)
        search_tuning = replace(SEARCH_TUNING, min_contrast=SEARCH_TUNING.min_contrast + penalty)
    conditions = SliceConditions(baseline, window, columns, {*excluded_features, *skipped_features})
    is_window = np.arange(len(baseline) + len(window)) >= len(baseline)
    all_cells = [
        ScoredCells(conditions.codes, is_window, np.ones(len(scores)), scores, float(scores.var()))
        for scores in all_scores
    ]
    candidates = conditions.candidates
    for _ in range(_TUNING.max_search_count):
        results = [
            (found, cells) for cells in all_cells if (found := find_slice(cells, candidates, search_tuning))
        ]
        if not results:
            break
        found, cells = max(results, key=lambda result: result[0].gain)
        masks = [condition.select_cells(conditions.codes) for condition in found.conditions]
        is_inside = np.logical_and.reduce(masks)
        # [condition] The slice without that condition.
        parents = masks[::-1] if len(masks) > 1 else [np.ones_like(is_inside)]
        rejected_attributes = []
        for condition, parent in zip(found.conditions, parents, strict=True):
            if not _is_unchanged_outside(signal, is_inside, parent & ~is_inside):
                rejected_attributes.append(condition.attribute_index)
            elif interval := _find_rival_interval(window.times, cells.score_sums, parent, is_inside):
                if not can_narrow_window:
                    rejected_attributes.append(condition.attribute_index)
                    continue
                narrowed = _search_slice(
                    baseline,
                    window.take(interval),
                    columns,
                    signal.select_rows(slice(None), interval),
                    excluded_features,
                    can_narrow_window=False,
                )
                return narrowed and replace(narrowed, window_rows=narrowed.window_rows + interval.start)
        if not rejected_attributes:
            return _NamedSlice(
                conditions.format_slice(found.conditions), *_split_rows(is_inside, len(baseline))
            )
        candidates = candidates[~np.isin(candidates[:, 0], rejected_attributes)]
    return None


def _find_rival_interval(
    window_times: IntArray, scores: FloatArray, is_parent: BoolArray, is_inside: BoolArray
) -> slice | None:
    """Return the window's rows in a time interval that explains the parent's excess as well as the slice."""
    baseline_size = len(scores) - len(window_times)
    baseline_scores = scores[:baseline_size][is_parent[:baseline_size]]
    expected_score = (baseline_scores.sum() + scores[:baseline_size].mean()) / (len(baseline_scores) + 1)
    in_parent = is_parent[baseline_size:]
    residuals = (scores[baseline_size:] - expected_score) * in_parent
    quantile_rows = np.arange(_TUNING.time_boundary_count) * len(window_times) // _TUNING.time_boundary_count
    boundaries = np.unique(
        np.append(window_times.searchsorted(window_times[quantile_rows]), len(window_times))
    )
    sums, counts = (
        np.cumulative_sum(each, include_initial=True)[boundaries] for each in (residuals, in_parent)
    )
    # [start boundary, stop boundary]
    gains = np.triu(_compute_gain(sums - sums[:, None], counts - counts[:, None]))
    parent_gain = gains[0, -1]
    slice_residuals = residuals[is_inside[baseline_size:]]
    slice_gain = _compute_gain(slice_residuals.sum(), len(slice_residuals))
    if gains.max() - parent_gain <= _TUNING.min_time_gain_fraction * max(slice_gain - parent_gain, 0):
        return None
    start, stop = boundaries[list(np.unravel_index(gains.argmax(), gains.shape))].tolist()
    return slice(start, stop)


def _compute_gain(excess: AnyArray | float, row_count: AnyArray | int) -> AnyArray:
    return np.maximum(excess, 0) ** 2 / np.maximum(row_count, 1)


def _is_unchanged_outside(signal: Signal, is_inside: BoolArray, is_outside: BoolArray) -> bool:
    """Return False if the slice is only where a change in all rows is most visible."""
    baseline_size = len(signal.baseline_values)
    inside_rows = _split_rows(is_inside, baseline_size)
    outside_rows = _split_rows(is_outside, baseline_size)
    if len(outside_rows[1]) < _TUNING.min_outside_fraction * (len(inside_rows[1]) + len(outside_rows[1])):
        return False
    if not (len(inside_rows[0]) and len(outside_rows[0])):
        return True
    is_missing = np.isnan(signal.baseline_values)
    if is_missing[outside_rows[0]].mean() > max(
        _TUNING.max_outside_missing_fraction, is_missing[inside_rows[0]].mean()
    ):
        return False
    split = Signal(
        signal.baseline_values[outside_rows[0]], signal.baseline_values[inside_rows[0]], signal.is_categorical
    )
    if HistogramDifference(split).distance < _TUNING.min_association:
        return True
    max_distance = _TUNING.max_outside_distance_ratio * _compare_rows(signal, *inside_rows).distance
    return _compare_rows(signal, *outside_rows).distance <= max_distance


def _split_rows(mask: BoolArray, baseline_size: int) -> tuple[IntArray, IntArray]:
    return np.flatnonzero(mask[:baseline_size]), np.flatnonzero(mask[baseline_size:])


def _compare_rows(signal: Signal, baseline_rows: IntArray, window_rows: IntArray) -> HistogramDifference:
    """Compare the given rows. A slice that the baseline hardly has is compared with all of the baseline."""
    has_baseline = len(baseline_rows) >= _TUNING.min_baseline_rows
    return HistogramDifference(
        signal.select_rows(baseline_rows if has_baseline else slice(None), window_rows)
    )


def _select_examples(difference: HistogramDifference) -> IntArray:
    probabilities = difference.get_affected_probabilities()
    min_probability = _TUNING.min_example_probability_fraction * probabilities.max()
    rows = np.flatnonzero((probabilities > 0) & (probabilities >= min_probability))
    if probabilities.max() < _TUNING.min_majority_probability and 2 * len(rows) > len(probabilities):
        return rows[:0]
    return np.sort(rows[np.argsort(probabilities[rows], kind="stable")[-MAX_EXAMPLE_COUNT:]])
