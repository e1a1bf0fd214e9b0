"""A multiscale scan statistic: residual means over windows of geometric sizes, compared with thresholds.

Windows begin and end at steps of ``LABELS_PER_STEP`` labels. A score is a window's mean divided by its
threshold, so a score of 1 or more is an exceedance.
"""

from dataclasses import dataclass

import numpy as np

from streamdrift.arrays import BoolArray, FloatArray, IntArray, jit_compile
from streamdrift.stats.residual_variance import PROFILE_WINDOW_SIZES

WINDOW_SIZES = PROFILE_WINDOW_SIZES  # in labels
LABELS_PER_STEP = int(WINDOW_SIZES[0])
MAX_WINDOW_SIZE = int(WINDOW_SIZES[-1])


@dataclass(frozen=True)
class ScanWindowTuning:
    # A window with this score, as a fraction of its threshold, is evidence that keeps an alarm active.
    min_evidence_score: float = 0.7
    # Overlapping windows are correlated: a sliding window makes this many independent tests per window size.
    independent_tests_per_window: int = 4
    # Adjacent window sizes are correlated too: all sizes together count as this many independent tests.
    independent_window_sizes: int = 8


_TUNING = ScanWindowTuning()

MIN_EVIDENCE_SCORE = _TUNING.min_evidence_score

_FIXED_POINT_SCALE = 1 << 16  # sums are integers, so that they do not depend on batch boundaries


def compute_step_alphas(alarms_per_label: FloatArray | float) -> FloatArray:
    """Return [window, statistic]: the significance level per test for a false alarm rate [statistic]."""
    labels_per_test = np.maximum(LABELS_PER_STEP, WINDOW_SIZES / _TUNING.independent_tests_per_window)
    return alarms_per_label * labels_per_test[:, None] / _TUNING.independent_window_sizes


@dataclass(frozen=True)
class ResidualThresholds:
    """The thresholds of standardized window means, and the joint tests of pools of statistics."""

    upper: FloatArray  # [window, statistic]
    lower: FloatArray  # [window, statistic] as a magnitude; infinite for a one-sided test
    # [pool, window, axis, conditional residual] maps signed scores to a vector whose norm is a pool's score.
    pooled_projections: FloatArray
    # [statistic] of these statistics, the one with the highest score is assigned the pools' scores.
    pooled_score_mask: BoolArray


class ResidualPrefixSums:
    """The prefix sums of each statistic by step, retained for the length of the longest window."""

    def __init__(self, statistic_count: int, first_step: int) -> None:
        self._prefix_sums = np.zeros((1, statistic_count), np.int64)  # [step, statistic]
        self.end_step = first_step

    def extend(self, step_sums: FloatArray) -> None:
        """Append ``step_sums`` [step, statistic], and drop the sums that no new window needs."""
        fixed_point_sums = np.rint(step_sums * _FIXED_POINT_SCALE).astype(np.int64, order="C")
        appended = self._prefix_sums[-1] + np.cumsum(fixed_point_sums, axis=0)
        retained = self._prefix_sums[-1 - MAX_WINDOW_SIZE // LABELS_PER_STEP :]
        self._prefix_sums = np.concatenate([retained, appended])
        self.end_step += len(step_sums)

    def compute_window_means(self, end_steps: IntArray, step_counts: IntArray | int) -> FloatArray:
        """Return [window, statistic] for the windows of ``step_counts`` steps that end at ``end_steps``."""
        end_indices = end_steps - self.end_step - 1  # negative: counted from the end of the array
        sums = self._prefix_sums[end_indices] - self._prefix_sums[end_indices - step_counts]
        return sums / (np.reshape(step_counts, (-1, 1)) * LABELS_PER_STEP * _FIXED_POINT_SCALE)

    def compute_scores(
        self, after_step: int, last_step: int, min_window_start: int, thresholds: ResidualThresholds
    ) -> tuple[FloatArray, IntArray]:
        """Return the highest score of any window and its index in ``WINDOW_SIZES``, both [step, statistic].

        Windows end at each step in ``(after_step, last_step]``, and none begins before the step
        ``min_window_start``. A score below ``MIN_EVIDENCE_SCORE`` is returned as 0.
        """
        first_step = self.end_step + 1 - len(self._prefix_sums)
        statistic_count = self._prefix_sums.shape[1]
        max_scores = np.zeros((last_step - after_step, statistic_count))
        window_indices = np.zeros(max_scores.shape, np.int64)
        sum_scale = WINDOW_SIZES[:, None] * _FIXED_POINT_SCALE
        _scan_windows(
            self._prefix_sums[max(min_window_start - first_step, 0) : max(last_step + 1 - first_step, 0)],
            WINDOW_SIZES // LABELS_PER_STEP,
            np.stack([1 / (thresholds.upper * sum_scale), -1 / (thresholds.lower * sum_scale)]),
            thresholds.pooled_projections,
            np.flatnonzero(thresholds.pooled_score_mask),
            max_scores,
            window_indices,
            *np.empty((2, statistic_count)),
        )
        return max_scores, window_indices


@jit_compile
def _scan_windows(
    prefix_sums: IntArray,
    window_steps: IntArray,
    score_factors: FloatArray,
    pooled_projections: FloatArray,
    pooled_indices: IntArray,
    max_scores: FloatArray,
    window_indices: IntArray,
    scores: FloatArray,
    signed_scores: FloatArray,
) -> None:
    """Write ``max_scores`` and ``window_indices`` [step, statistic] for the last steps of ``prefix_sums``.

    ``score_factors`` [(upper, lower), window, statistic] converts a window's sum to its score. ``scores`` and
    ``signed_scores`` are scratch buffers [statistic].
    """
    for step in range(len(max_scores)):
        end = len(prefix_sums) - len(max_scores) + step
        step_scores = max_scores[step]
        step_windows = window_indices[step]
        for window in range(len(window_steps)):
            if window_steps[window] > end:
                break
            start = np.uint64(end - window_steps[window])
            for i in range(len(scores)):
                window_sum = prefix_sums[np.uint64(end), i] - prefix_sums[start, i]
                upper_score = window_sum * score_factors[0, window, i]
                lower_factor = score_factors[1, window, i]
                scores[i] = max(upper_score, window_sum * lower_factor)
                signed_scores[i] = upper_score if window_sum > 0 or not lower_factor else -scores[i]
            squared_norm = 0.0
            for i in range(pooled_projections.shape[3]):
                squared_norm += signed_scores[i] * signed_scores[i]
            # With a smaller norm, a pool almost never reaches the evidence score, so skip the projections.
            if squared_norm >= MIN_EVIDENCE_SCORE and len(pooled_indices):
                top_index = pooled_indices[0]
                for i in pooled_indices:
                    top_index = i if scores[i] > scores[top_index] else top_index
                for pool in range(len(pooled_projections)):
                    pool_score = _compute_projected_norm(pooled_projections[pool, window], signed_scores)
                    scores[top_index] = max(scores[top_index], pool_score)
            for i in range(len(scores)):
                if scores[i] >= MIN_EVIDENCE_SCORE and scores[i] > step_scores[i]:
                    step_scores[i] = scores[i]
                    step_windows[i] = window


@jit_compile
def _compute_projected_norm(projection: FloatArray, scores: FloatArray) -> float:
    """Return the Euclidean norm of ``projection`` [axis, residual] times the leading ``scores``."""
    squared_norm = 0.0
    for axis in projection:
        component = 0.0
        for i, coefficient in enumerate(axis):
            component += coefficient * scores[i]
        squared_norm += component * component
    return np.sqrt(squared_norm)
