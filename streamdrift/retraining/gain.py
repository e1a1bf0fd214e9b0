"""Measures the fraction of the loss that retraining would remove, by forward validation of challengers."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from threadpoolctl import threadpool_limits

from streamdrift.arrays import FloatArray
from streamdrift.retraining.challenger import ChallengerRows, ChallengerType, predict_with_challenger
from streamdrift.retraining.objectives import Objective
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.labels import GainV2


@dataclass(frozen=True)
class GainTuning:
    # The rows are split into this many folds. Each but the first is predicted from all earlier ones.
    fold_count: int = 3
    # This bounds the time of one measurement.
    max_rows: int = 6144
    # Neighboring rows are correlated, so the standard error is that of this many contiguous blocks.
    block_count: int = 12
    # The 95th percentile of Student's t for that many blocks, which gives a 90% interval.
    interval_t_score: float = 1.8


GAIN_TUNING = GainTuning()


@stored_as(GainV2)
@dataclass(frozen=True)
class Gain:
    """A reduction of the loss, as a fraction of the loss. It is negative for an increase."""

    value: float
    standard_error: float

    @staticmethod
    def from_losses(old_losses: FloatArray, new_losses: FloatArray, weights: FloatArray) -> Gain:
        """Compare two models' losses [row] on the same rows, in time order."""
        block_count = min(GAIN_TUNING.block_count, len(weights))
        starts = np.arange(block_count) * len(weights) // block_count
        totals = np.add.reduceat(old_losses * weights, starts)
        savings = np.add.reduceat((old_losses - new_losses) * weights, starts)
        total = float(totals.sum())
        if total <= 0:
            return Gain(0.0, 0.0)
        value = float(savings.sum()) / total
        # The linearized variance of a ratio estimator.
        variance = np.sum((savings - value * totals) ** 2) * block_count / max(block_count - 1, 1)
        return Gain(round(value, 6), round(float(np.sqrt(variance)) / total, 6))

    @property
    def low(self) -> float:
        return self.value - GAIN_TUNING.interval_t_score * self.standard_error

    @property
    def high(self) -> float:
        return min(self.value + GAIN_TUNING.interval_t_score * self.standard_error, 1.0)

    def subtract(self, allowance: Gain) -> Gain:
        """Return what remains after the independently measured ``allowance`` has been gained first.

        A negative allowance counts as an exact 0. Its standard error is capped at its value, so that the
        interval is continuous there.
        """
        if allowance.value <= 0:
            return self
        remaining_loss = max(1 - allowance.value, 1e-3)
        loss_ratio = (1 - self.value) / remaining_loss
        allowance_error = min(allowance.standard_error, allowance.value)
        error = np.hypot(self.standard_error, loss_ratio * allowance_error) / remaining_loss
        return Gain(round(1 - loss_ratio, 6), round(float(error), 6))

    def to_dict(self) -> dict[str, float]:
        return {"value": round(self.value, 4), "low": round(self.low, 4), "high": round(self.high, 4)}


def measure_gain(
    objective: Objective, rows: ChallengerRows, challenger_type: ChallengerType = ChallengerType.CORRECTION
) -> Gain:
    """Return the gain of a challenger over the served model, on the later folds of ``rows``."""
    rows = rows.resample(GAIN_TUNING.max_rows)
    boundaries = np.arange(1, GAIN_TUNING.fold_count + 1) * len(rows) // GAIN_TUNING.fold_count
    with threadpool_limits(1):
        scores = [
            predict_with_challenger(challenger_type, objective, rows[:start], rows[start:end])
            for start, end in pairwise(boundaries)
        ]
    test = rows[boundaries[0] :]
    served_losses = objective.compute_losses(test.scores, test.targets)
    return Gain.from_losses(
        served_losses, objective.compute_losses(np.vstack(scores), test.targets), test.weights
    )
