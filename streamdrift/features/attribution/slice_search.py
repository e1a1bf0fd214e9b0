"""Finds the slice of at most two conditions in which a score's mean rose.

It is an expectation-based scan statistic (Neill 2012) with a beam search. A slice's excess is its score sum
minus the sum that its own baseline mean predicts, so a change in the mix of slices is no excess. Its gain is
the squared z-score of that excess. A cell is one row, or a group of rows with the same attribute codes.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import rel_entr

from streamdrift.arrays import AnyArray, BoolArray, FloatArray, IntArray


@dataclass(frozen=True)
class SearchTuning:
    # Single conditions that are extended by a second one.
    beam_width: int = 4
    # A slice's baseline mean is shrunk towards the overall one, as if that had this many rows.
    prior_row_count: float = 5.0
    # A slice must hold this fraction of the excess. One with a second condition must hold this fraction of
    # the excess of each condition alone.
    min_explained_fraction: float = 0.5
    min_refined_fraction: float = 0.8
    # The rows that a condition leaves out may have at most this fraction of the slice's excess per row.
    max_outside_ratio: float = 0.3
    # The squared z-score of that contrast must exceed this plus twice the log of the number of candidates.
    min_contrast: float = 9.0


SEARCH_TUNING = SearchTuning()
_EPSILON = 1e-9


@dataclass(frozen=True)
class Condition:
    """The cells whose code of one attribute is in ``[start_code, stop_code)``."""

    attribute_index: int
    start_code: int
    stop_code: int

    def select_cells(self, codes: AnyArray) -> BoolArray:
        """Return [cell] whether it meets the condition. ``codes`` is [attribute, cell]."""
        attribute_codes = codes[self.attribute_index]
        return (attribute_codes >= self.start_code) & (attribute_codes < self.stop_code)


@dataclass(frozen=True)
class ScoredCells:
    """The baseline's and the window's cells together."""

    codes: AnyArray  # [attribute, cell] non-negative integers
    is_window: BoolArray  # [cell]
    row_counts: FloatArray  # [cell]
    score_sums: FloatArray  # [cell] of scores from 0 to 1
    score_variance: float  # of one row


@dataclass(frozen=True)
class FoundSlice:
    conditions: tuple[Condition, ...]  # by attribute index
    gain: float


def find_slice(
    cells: ScoredCells, candidates: IntArray, tuning: SearchTuning = SEARCH_TUNING
) -> FoundSlice | None:
    """Return the slice that holds most of the rise in the score, or None if no slice does.

    ``candidates`` is [condition, 3]: the fields of each ``Condition`` that may be used. Of two equally good
    conditions, the earlier is chosen.
    """
    if not len(candidates) or cells.is_window.all() or not cells.is_window.any() or cells.score_variance <= 0:
        return None
    scan = _Scan(cells, candidates, tuning)
    single_sums = scan.sum_conditions(slice(None))
    single_gains = scan.compute_gains(single_sums)
    is_valid = scan.is_confined(single_sums, scan.totals, tuning.min_explained_fraction)
    # Each option is one or two candidate indices, with the sums of their slice.
    options: list[tuple[tuple[int, ...], FloatArray]] = [
        ((index,), single_sums[:, index]) for index in _select_best(single_gains * is_valid, 1)
    ]
    for first in _select_best(single_gains, tuning.beam_width):
        pair_sums = scan.sum_conditions(_get_condition(candidates, first).select_cells(cells.codes))
        is_valid = (
            scan.is_confined(pair_sums, scan.totals, tuning.min_explained_fraction)
            & scan.is_confined(pair_sums, single_sums[:, first, None], tuning.min_refined_fraction)
            & scan.is_confined(pair_sums, single_sums, tuning.min_refined_fraction)
        )
        for second in _select_best(scan.compute_gains(pair_sums) * is_valid, 1):
            options.append(((first, second), pair_sums[:, second]))
    if not options:
        return None
    indices, sums = max(options, key=lambda option: float(scan.compute_gains(option[1])))
    return FoundSlice(
        tuple(_get_condition(candidates, index) for index in sorted(indices)),
        float(scan.compute_gains(sums)),
    )


class _Scan:
    """Evaluates all candidates at once.

    An array of sums has a first axis of four: the baseline's rows and score, then the window's.
    """

    def __init__(self, cells: ScoredCells, candidates: IntArray, tuning: SearchTuning) -> None:
        self._cells = cells
        self._candidates = candidates
        self._tuning = tuning
        self._code_count = max(int(cells.codes.max()), int(candidates[:, 2].max())) + 1
        sums = [np.bincount(cells.is_window, each) for each in (cells.row_counts, cells.score_sums)]
        self.totals = np.transpose(sums).reshape(4, 1)
        self._baseline_mean = self.totals[1, 0] / self.totals[0, 0]
        mean = cells.score_sums.sum() / cells.row_counts.sum()
        self._dispersion = cells.score_variance / max(mean * (1 - mean), _EPSILON)

    def sum_conditions(self, selection: BoolArray | slice) -> FloatArray:
        """Return the sums [4, candidate] of the selected cells that meet each candidate."""
        cells = self._cells
        attribute_count = len(cells.codes)
        row_counts = cells.row_counts[selection]
        score_sums = cells.score_sums[selection]
        offsets = cells.is_window[selection] * self._code_count
        histograms = np.zeros((2, attribute_count, 2 * self._code_count))
        for index, codes in enumerate(cells.codes[:, selection]):
            keys = codes + offsets
            histograms[0, index] = np.bincount(keys, row_counts, 2 * self._code_count)
            histograms[1, index] = np.bincount(keys, score_sums, 2 * self._code_count)
        by_period = histograms.reshape(2, attribute_count, 2, self._code_count).transpose(2, 0, 1, 3)
        cumulative = np.cumulative_sum(
            by_period.reshape(4, attribute_count, -1), axis=2, include_initial=True
        )
        attributes, starts, stops = self._candidates.T
        return cumulative[:, attributes, stops] - cumulative[:, attributes, starts]

    def compute_excess(self, sums: FloatArray) -> FloatArray:
        prior_count = self._tuning.prior_row_count
        return sums[3] - sums[2] * (sums[1] + prior_count * self._baseline_mean) / (sums[0] + prior_count)

    def compute_gains(self, sums: FloatArray) -> FloatArray:
        excess = np.maximum(self.compute_excess(sums), 0)
        gains = excess**2 / np.maximum(sums[2], 1) / self._cells.score_variance
        # Two descriptions of the same rows must tie, whatever the rounding errors of their sums.
        return gains.astype(np.float32).astype(np.float64)

    def is_confined(self, sums: FloatArray, parent_sums: FloatArray, min_fraction: float) -> BoolArray:
        """Return [candidate] whether the slice holds the excess of a parent slice that contains it."""
        outside_sums = parent_sums - sums
        excess = self.compute_excess(sums)
        outside_excess = self.compute_excess(outside_sums)
        rate = excess / np.maximum(sums[2], 1)
        outside_rate = outside_excess / np.maximum(outside_sums[2], 1)
        variance = self._compute_rate_variance(sums) + self._compute_rate_variance(outside_sums)
        # A fall outside the slice is no evidence that the slice rose.
        contrast = (rate - np.maximum(outside_rate, 0)) ** 2 / variance
        # The normal approximation overrates a few rare rows that fall in one small slice.
        uniform_rate = (excess + outside_excess) / np.maximum(parent_sums[2], 1)
        deviance = self._compute_deviance(sums, uniform_rate) + self._compute_deviance(
            outside_sums, uniform_rate
        )
        contrast = np.minimum(contrast, deviance)
        return (
            (excess > 0)
            & (excess >= min_fraction * (excess + outside_excess))
            & (outside_rate <= self._tuning.max_outside_ratio * rate)
            & (contrast >= self._tuning.min_contrast + 2 * np.log(len(self._candidates)))
        )

    def _compute_deviance(self, sums: FloatArray, excess_rate: FloatArray) -> FloatArray:
        """Return the quasi-binomial deviance of the window's score from an excess of ``excess_rate``."""
        row_count = np.maximum(sums[2], 1)
        observed = np.clip(sums[3] / row_count, 0, 1)
        expected = np.clip(
            observed - self.compute_excess(sums) / row_count + excess_rate, _EPSILON, 1 - _EPSILON
        )
        divergence = rel_entr(observed, expected) + rel_entr(1 - observed, 1 - expected)
        return 2 * sums[2] * divergence / self._dispersion

    def _compute_rate_variance(self, sums: FloatArray) -> FloatArray:
        """Return the sampling variance of the excess per row."""
        baseline_count = sums[0] + self._tuning.prior_row_count
        baseline_variance = (sums[0] + 1) / baseline_count**2
        return self._cells.score_variance * (1 / np.maximum(sums[2], _EPSILON) + baseline_variance)


def _get_condition(candidates: IntArray, index: int) -> Condition:
    return Condition(*candidates[index].tolist())


def _select_best(gains: FloatArray, count: int) -> list[int]:
    """Return the indices of up to ``count`` positive gains, largest first."""
    return [index for index in np.argsort(-gains, kind="stable")[:count].tolist() if gains[index] > 0]
