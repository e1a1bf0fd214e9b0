"""Compiled loops that score rows against a baseline, and sum the scores. NaN means not measured."""

import math

import numpy as np

from streamdrift.arrays import AnyArray, BoolArray, FloatArray, IntArray, jit_compile
from streamdrift.features.recent.rows import ENTITY_KEY_COUNT, Float32Array
from streamdrift.features.recent.tuning import Statistic

# The normal scores of the quantiles between which values are interpolated.
KNOT_SPACING = 0.5
KNOT_SCORES = np.arange(-4, 5) * KNOT_SPACING
# A predictor with a smaller coefficient may be missing.
MIN_ESSENTIAL_COEFFICIENT = 0.15
# A float32 is a multiple of a resolution within this relative error.
RESOLUTION_TOLERANCE = 2e-7

# The columns of a baseline's ``bounds``.
LOWER_LIMIT = 0
UPPER_LIMIT = 1
RESOLUTION = 2
JUMP_SD = 3
BOUND_COUNT = 4

_MAX_SCORE = 12.0
_LARGE_RESIDUAL_SD = 4.0
# Only a value with this share of the baseline can be under-represented.
_MIN_DEFICIT_SHARE = 0.03

_MISSING = int(Statistic.MISSING)
_FAR_OUTSIDE = int(Statistic.FAR_OUTSIDE)
_UNFAMILIAR = int(Statistic.UNFAMILIAR)
_ROUNDED = int(Statistic.ROUNDED)
_REPEATED = int(Statistic.REPEATED)
_LARGE_RESIDUAL = int(Statistic.LARGE_RESIDUAL)
_OFF_SCHEDULE = int(Statistic.OFF_SCHEDULE)
_LOCATION = int(Statistic.LOCATION)
_SPREAD = int(Statistic.SPREAD)
_RESIDUAL = int(Statistic.RESIDUAL)
_JUMP = int(Statistic.JUMP)


@jit_compile
def compute_normal_scores(
    values: Float32Array, knots: FloatArray, slopes: FloatArray, output: FloatArray
) -> None:
    """Map ``values`` [row, column] to normal scores: linear between ``knots``, and logarithmic beyond them.

    ``knots`` is [column, knot], and NaN for a column without scores. ``slopes`` is [column, knot + 1]: the
    inverse width of the lower tail, of each interval, and of the upper tail.
    """
    last = knots.shape[1] - 1
    for row in range(values.shape[0]):
        for column in range(values.shape[1]):
            value = values[row, column]
            if math.isnan(value) or math.isnan(knots[column, 0]):
                output[row, column] = np.nan
                continue
            score = 0.0
            for knot in range(last):
                offset = value - (knots[column, knot] + knots[column, knot + 1]) / 2
                score += KNOT_SPACING * min(max(offset * slopes[column, knot + 1], -0.5), 0.5)
            if value < knots[column, 0]:
                score -= 2 * math.asinh((knots[column, 0] - value) * slopes[column, 0] / 2)
            elif value > knots[column, last]:
                score += 2 * math.asinh((value - knots[column, last]) * slopes[column, last + 1] / 2)
            output[row, column] = min(max(score, -_MAX_SCORE), _MAX_SCORE)


@jit_compile
def compute_residuals(
    centered_scores: FloatArray, predictors: IntArray, coefficients: FloatArray, output: FloatArray
) -> None:
    """Subtract from each score [row, column] its prediction. The other inputs are [column, predictor]."""
    for row in range(output.shape[0]):
        for column in range(output.shape[1]):
            residual = centered_scores[row, column]
            for index in range(predictors.shape[1]):
                predictor = centered_scores[row, predictors[column, index]]
                coefficient = coefficients[column, index]
                if not math.isnan(predictor) or abs(coefficient) >= MIN_ESSENTIAL_COEFFICIENT:
                    residual -= coefficient * predictor
            output[row, column] = residual


@jit_compile
def score_values(
    values: Float32Array,
    is_tested: BoolArray,
    repeat_flags: AnyArray,
    scheduled_values: Float32Array,
    normal_scores: FloatArray,
    previous_scores: FloatArray,
    residuals: FloatArray,
    bounds: FloatArray,
    output: Float32Array,
) -> None:
    """Write each ``Statistic`` that needs no list of values to ``output`` [row, column, statistic].

    ``output`` must be filled with NaN. ``bounds`` is [column, bound], and the other inputs are [row, column].
    """
    for row in range(values.shape[0]):
        for column in range(values.shape[1]):
            if not is_tested[row, column]:
                continue
            value = values[row, column]
            output[row, column, _MISSING] = math.isnan(value)
            if math.isnan(value):
                continue
            flags = repeat_flags[row, column]
            for key in range(ENTITY_KEY_COUNT):
                if (flags >> (key + ENTITY_KEY_COUNT)) & 1:
                    output[row, column, _REPEATED + key] = (flags >> key) & 1
            if not math.isnan(scheduled_values[row, column]):
                output[row, column, _OFF_SCHEDULE] = value != scheduled_values[row, column]
            if math.isnan(bounds[column, RESOLUTION]):
                continue
            is_outside = value < bounds[column, LOWER_LIMIT] or value > bounds[column, UPPER_LIMIT]
            output[row, column, _FAR_OUTSIDE] = is_outside
            ratio = abs(value / bounds[column, RESOLUTION])
            output[row, column, _UNFAMILIAR] = abs(ratio - np.rint(ratio)) > RESOLUTION_TOLERANCE * ratio
            for level in range(2 if value else 0):
                ratio *= 0.1
                output[row, column, _ROUNDED + level] = (
                    abs(ratio - np.rint(ratio)) <= RESOLUTION_TOLERANCE * ratio
                )
            score = normal_scores[row, column]
            output[row, column, _LOCATION] = score
            output[row, column, _SPREAD] = abs(score)
            jump = abs(score - previous_scores[row, column]) / bounds[column, JUMP_SD]
            if not math.isnan(jump):
                output[row, column, _JUMP] = min(jump, _MAX_SCORE)
            residual = residuals[row, column]
            if not math.isnan(residual):
                output[row, column, _RESIDUAL] = min(max(residual, -_MAX_SCORE), _MAX_SCORE)
                output[row, column, _LARGE_RESIDUAL] = abs(residual) > _LARGE_RESIDUAL_SD


@jit_compile
def sum_scores(
    scores: Float32Array, membership: BoolArray, terms: Float32Array, output: Float32Array
) -> None:
    """Add ``scores`` [row, score] to ``output`` [group, 2 * score]: the sums, followed by the counts.

    ``membership`` is [row, group]. ``terms`` [2 * score] is a work array.
    """
    score_count = scores.shape[1]
    for row in range(scores.shape[0]):
        for index in range(score_count):
            is_measured = not math.isnan(scores[row, index])
            terms[index] = scores[row, index] if is_measured else np.float32(0)
            terms[score_count + index] = is_measured
        for group in range(membership.shape[1]):
            if membership[row, group]:
                sums = output[group]
                for index in range(2 * score_count):
                    sums[index] += terms[index]


@jit_compile
def compute_binomial_deviance(share: float, expected_share: float) -> float:
    """Return the signed root of the binomial deviance per row: a z-score, once multiplied by sqrt(rows)."""
    divergence = 0.0
    if share > 0:
        divergence += share * math.log(share / expected_share)
    if share < 1:
        divergence += (1 - share) * math.log((1 - share) / (1 - expected_share))
    return math.copysign(math.sqrt(2 * max(divergence, 0.0)), share - expected_share)


@jit_compile
def _count_value(sorted_values: Float32Array, value: float) -> int:
    count = 0
    for is_upper_bound in range(2):
        low = 0
        high = len(sorted_values)
        while low < high:
            middle = (low + high) >> 1
            if sorted_values[middle] < value or (is_upper_bound and sorted_values[middle] == value):
                low = middle + 1
            else:
                high = middle
        count = low - count
    return count


@jit_compile
def find_extreme_values(
    sorted_values: Float32Array,
    counts: IntArray,
    sorted_baseline: Float32Array,
    baseline_counts: IntArray,
    output: Float32Array,
) -> None:
    """Write each column's most over-represented and most under-represented value to ``output`` [column, 2].

    The values are [column, row], and the counts are those of the values before the first NaN.
    """
    for column in range(len(counts)):
        values = sorted_values[column, : counts[column]]
        baseline = sorted_baseline[column, : baseline_counts[column]]
        highest = 0.0
        start = 0
        for stop in range(1, len(values) + 1):
            if stop < len(values) and values[stop] == values[start]:
                continue
            if stop - start > 1:
                expected_share = (_count_value(baseline, values[start]) + 1) / (len(baseline) + 2)
                deviance = compute_binomial_deviance((stop - start) / len(values), expected_share)
                if deviance > highest:
                    highest = deviance
                    output[column, 0] = values[start]
            start = stop
        # A frequent value spans at least one multiple of the stride.
        stride = max(int(_MIN_DEFICIT_SHARE * len(baseline)), 1)
        lowest = 0.0
        for index in range(stride, len(baseline) if len(values) else 0, stride):
            value = baseline[index]
            is_repeated = value == baseline[index - 1] or value == baseline[min(index + 1, len(baseline) - 1)]
            if is_repeated and (index == stride or value != baseline[index - stride]):
                expected_share = _count_value(baseline, value) / (len(baseline) + 1)
                deviance = compute_binomial_deviance(
                    _count_value(values, value) / len(values), expected_share
                )
                if deviance < lowest and expected_share >= _MIN_DEFICIT_SHARE:
                    lowest = deviance
                    output[column, 1] = value


@jit_compile
def sum_matching_weights(
    values: Float32Array, weights: IntArray, targets: Float32Array, output: FloatArray
) -> None:
    """Sum the ``weights`` [row] of the ``values`` [column, row] equal to each target [column, target]."""
    for column in range(targets.shape[0]):
        column_values = values[column]
        for index in range(targets.shape[1]):
            target = targets[column, index]
            # An integer sum can be vectorized without changing its result.
            total = 0
            for row in range(len(weights)):
                total += weights[row] * (column_values[row] == target)
            output[column, index] = total


_INDICATOR_COUNT = _LOCATION
# The expected share of an indicator is at least this many rows of the baseline.
_PRIOR_ROWS = 0.3
_MIN_ROWS = 2
_MIN_BASELINE_ROWS = 5

# The first axis of the output of ``compare_sums``.
Z_SCORE = 0
EFFECT = 1
ROW_COUNT = 2


@jit_compile
def compare_sums(
    sums: Float32Array, baseline_sums: Float32Array, variances: FloatArray, output: FloatArray
) -> None:
    """Test all rows, and then each slice against the other rows.

    The sums are [group, sum or count, column, statistic], where group 0 has all rows, and others slices.
    ``output`` is [quantity, scope, column, statistic], filled with NaN. Its scope 0 receives the test of all
    rows, and its scope 1 that of the slice with the largest z-score. An effect is a difference of shares for
    an indicator, and otherwise is in standard deviations.
    """
    for group in range(sums.shape[0]):
        for column in range(sums.shape[2]):
            for statistic in range(sums.shape[3]):
                total = sums[group, 0, column, statistic]
                count = float(sums[group, 1, column, statistic])
                baseline_total = baseline_sums[group, 0, column, statistic]
                baseline_count = float(baseline_sums[group, 1, column, statistic])
                if count < _MIN_ROWS or baseline_count < _MIN_BASELINE_ROWS:
                    continue
                mean = total / count
                expected = baseline_total / baseline_count
                inverse_count = 1 / count + 1 / baseline_count
                if group:
                    rest_count = sums[0, 1, column, statistic] - count
                    baseline_rest_count = baseline_sums[0, 1, column, statistic] - baseline_count
                    if rest_count < _MIN_ROWS or baseline_rest_count < _MIN_BASELINE_ROWS:
                        continue
                    rest_effect = (sums[0, 0, column, statistic] - total) / rest_count
                    rest_effect -= (
                        baseline_sums[0, 0, column, statistic] - baseline_total
                    ) / baseline_rest_count
                    # A larger change outside the slice is no change of the slice.
                    expected = mean if abs(rest_effect) > abs(mean - expected) else expected + rest_effect
                    inverse_count += 1 / rest_count
                effect = mean - expected
                min_share = _PRIOR_ROWS / (baseline_count + 1)
                if statistic >= _INDICATOR_COUNT:
                    effect /= math.sqrt(variances[column, statistic])
                    z_score = effect
                elif abs(effect) > min_share and (effect > 0 or not group):
                    z_score = compute_binomial_deviance(mean, min(max(expected, min_share), 1 - min_share))
                else:
                    z_score = 0.0
                z_score /= math.sqrt(inverse_count)
                scope = min(group, 1)
                if not abs(z_score) <= abs(output[Z_SCORE, scope, column, statistic]):
                    output[Z_SCORE, scope, column, statistic] = z_score
                    output[EFFECT, scope, column, statistic] = effect
                    output[ROW_COUNT, scope, column, statistic] = count
