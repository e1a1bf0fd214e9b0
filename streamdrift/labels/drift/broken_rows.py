"""Finds the rows that a data fault has broken, and tests whether the loss lies in them."""

from dataclasses import dataclass

import numpy as np

from streamdrift.arrays import BoolArray, CodeArray
from streamdrift.incidents.incident import Incident
from streamdrift.labels.baseline.model_baseline import MIN_BASELINE_ROWS, ModelBaseline
from streamdrift.labels.tables import LabeledPredictions
from streamdrift.labels.training_sample import SampledPredictions, SampledSeries
from streamdrift.sketches.slots import (
    ABOVE_RANGE_BIN,
    BELOW_RANGE_BIN,
    BIN_COUNT,
    CODE_COUNT,
    UNSEEN_CATEGORY_BIN,
)
from streamdrift.times import MAX_TIMESTAMP


@dataclass(frozen=True)
class BrokenRowTuning:
    # A code marks broken rows if its proportion has grown by this factor.
    min_growth_factor: int = 2
    # Values in the other codes may be wrong too, as after an offset, unless the marked codes hold this
    # fraction of the change in the distribution. Missing values and new categories need no such test.
    min_change_fraction: float = 0.5
    # The rows on each side of a fault's onset that are compared.
    comparison_rows: int = 4000


BROKEN_ROW_TUNING = BrokenRowTuning()


def mask_broken_rows(
    fault: Incident, rows: LabeledPredictions, series: tuple[SampledSeries, ...]
) -> BoolArray:
    """Return which of the time-sorted ``rows`` may be broken.

    These are the rows in the fault's period that have its faulty values, or all of them if those look valid.
    """
    start, end = np.searchsorted(rows.time, (fault.onset, fault.end_time or MAX_TIMESTAMP))
    is_broken = np.zeros(len(rows), bool)
    is_broken[start:end] = True
    if not isinstance(rows, SampledPredictions) or start >= end:
        return is_broken
    columns = [
        (each, codes)
        for each, codes in zip(series, rows.bin_codes.T, strict=False)
        if each.feature in fault.features[:1]
    ]
    if fault.kind == "schema" and len(columns) == 1 and not columns[0][0].is_numeric:
        return is_broken & (columns[0][1] >= UNSEEN_CATEGORY_BIN)
    earlier = slice(max(start - BROKEN_ROW_TUNING.comparison_rows, 0), start)
    is_faulty = np.any(
        [_mask_faulty_codes(codes[earlier], codes[start:end], each) for each, codes in columns], axis=0
    )
    if is_faulty.any():
        is_broken[start:end] = is_faulty
    return is_broken


def compute_loss_increase(baseline: ModelBaseline, rows: LabeledPredictions, is_broken: BoolArray) -> float:
    """Return the fraction by which the loss from the first broken row on exceeds that of intact rows nearby.

    ``rows`` are in time order. With too few intact ones, the comparison is with the baseline's loss.
    """
    if not is_broken.any():
        return 0.0
    first_index = int(is_broken.argmax())
    count = BROKEN_ROW_TUNING.comparison_rows
    nearby = slice(max(first_index - count, 0), first_index + count)
    intact_rows = rows[nearby][~is_broken[nearby]]
    has_enough_rows = len(intact_rows) >= MIN_BASELINE_ROWS
    intact_loss = baseline.compute_mean_loss(intact_rows) if has_enough_rows else baseline.mean_loss
    return baseline.compute_mean_loss(rows[first_index : nearby.stop]) / max(intact_loss, 1e-300) - 1


def _mask_faulty_codes(earlier_codes: CodeArray, codes: CodeArray, series: SampledSeries) -> BoolArray:
    before, after = (np.bincount(c, minlength=CODE_COUNT) / max(len(c), 1) for c in (earlier_codes, codes))
    all_codes = np.arange(CODE_COUNT)
    has_grown = after > BROKEN_ROW_TUNING.min_growth_factor * before
    is_faulty = has_grown & (all_codes >= (BIN_COUNT if series.is_numeric else UNSEEN_CATEGORY_BIN))
    if not is_faulty.any() and len(earlier_codes):
        # Values outside the range, or one value that has been filled in.
        increases = np.maximum(after - before, 0)
        is_outside = series.is_numeric & ((all_codes <= BELOW_RANGE_BIN) | (all_codes >= ABOVE_RANGE_BIN))
        is_faulty = has_grown & (is_outside | (increases == increases.max()))
        is_faulty &= increases[is_faulty].sum() >= BROKEN_ROW_TUNING.min_change_fraction * increases.sum()
    return is_faulty[codes]
