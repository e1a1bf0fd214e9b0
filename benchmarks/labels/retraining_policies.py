"""The policies of the closed-loop benchmark, and the loop that scores them."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import pandas as pd
from river.drift import ADWIN

from benchmarks.labels.retraining_cases import INTERVAL_COUNT, RetrainingCase, TrainingRange
from streamdrift.api import Monitor
from streamdrift.arrays import FloatArray
from streamdrift.incidents.messages import RETRAIN_REQUESTED
from streamdrift.times import parse_time

_MIN_TRAINING_ROWS = 500
# Added to both class priors, so that their ratio is finite.
_PRIOR_SMOOTHING = 0.01
# A gain is realized over this many intervals, which is the period of the schedule with 20 retrains.
_GAIN_INTERVALS = 3


@dataclass(frozen=True)
class Deployment:
    """A fitted model, whose class probabilities may be multiplied by ``prior_ratios``."""

    training: TrainingRange
    prior_ratios: FloatArray | None = None
    expected_gain: dict[str, float] | None = None

    def predict_rows(self, case: RetrainingCase, rows: slice) -> FloatArray:
        predictions = case.predict_rows(self.training, rows).astype(float)
        if self.prior_ratios is None:
            return predictions
        return predictions * self.prior_ratios / (predictions @ self.prior_ratios)[:, None]

    def compute_total_loss(self, case: RetrainingCase, rows: slice) -> float:
        return float(case.compute_losses(self.predict_rows(case, rows), rows).sum())


class RetrainPolicy(Protocol):
    def decide_deployment(self, interval: int, rows: slice, current: Deployment) -> Deployment | None:
        """Return the model for ``interval``, given that ``current`` has just served ``rows``."""


@dataclass(frozen=True)
class PolicyResult:
    mean_loss: float
    retrain_count: int
    # For each deployment with an expected gain: its value, low and high, and the realized gain.
    gains: tuple[tuple[float, float, float, float], ...] = ()


def evaluate_policy(case: RetrainingCase, policy: RetrainPolicy) -> PolicyResult:
    """Score every interval before ``policy`` sees its labels."""
    boundaries = case.boundaries.tolist()
    current = Deployment(case.get_window_range(0))
    total_loss = 0.0
    retrain_count = 0
    gains = []
    for next_interval, (start, end) in enumerate(pairwise(boundaries), 1):
        total_loss += current.compute_total_loss(case, slice(start, end))
        if next_interval == INTERVAL_COUNT:
            break
        if deployment := policy.decide_deployment(next_interval, slice(start, end), current):
            if expected := deployment.expected_gain:
                rows = slice(end, boundaries[min(next_interval + _GAIN_INTERVALS, INTERVAL_COUNT)])
                realized = 1 - deployment.compute_total_loss(case, rows) / current.compute_total_loss(
                    case, rows
                )
                gains.append((expected["value"], expected["low"], expected["high"], realized))
            current = deployment
            retrain_count += 1
    return PolicyResult(total_loss / (boundaries[-1] - boundaries[0]), retrain_count, tuple(gains))


def compute_oracle_losses(case: RetrainingCase) -> FloatArray:
    """Return [retrain count]: the mean loss of retraining on the latest window at the best times."""
    boundaries = case.boundaries
    # [i, j]: the loss of the model deployed at interval i, over the intervals from i to before j.
    span_losses = np.full((INTERVAL_COUNT + 1, INTERVAL_COUNT + 1), np.inf)
    for interval in range(INTERVAL_COUNT):
        rows = slice(boundaries[interval], boundaries[-1])
        losses = case.compute_losses(case.predict_rows(case.get_window_range(interval), rows), rows)
        span_losses[interval, interval + 1 :] = losses.cumsum()[boundaries[interval + 1 :] - rows.start - 1]
    least_losses = [span_losses[0]]
    for _ in range(INTERVAL_COUNT - 1):
        least_losses.append((least_losses[-1][:, None] + span_losses).min(axis=0))
    return np.array(least_losses)[:, -1] / (boundaries[-1] - boundaries[0])


@dataclass(frozen=True)
class SchedulePolicy:
    """Retrains ``retrain_count`` times at equal distances, on the latest window."""

    case: RetrainingCase
    retrain_count: int

    def decide_deployment(self, interval: int, rows: slice, current: Deployment) -> Deployment | None:
        due_intervals = np.linspace(0, INTERVAL_COUNT, self.retrain_count + 2).round()
        return Deployment(self.case.get_window_range(interval)) if interval in due_intervals else None


class AdwinPolicy:
    """Retrains on the latest window when ADWIN detects an increase in the loss, scaled to at most 1."""

    def __init__(self, case: RetrainingCase) -> None:
        self._case = case
        self._adwin = ADWIN()
        self._loss_scale = 1.0 if case.class_count else 3 * case.labels[: case.window_size].std()

    def decide_deployment(self, interval: int, rows: slice, current: Deployment) -> Deployment | None:
        losses = self._case.compute_losses(current.predict_rows(self._case, rows), rows)
        for loss in np.minimum(losses / self._loss_scale, 1).tolist():
            previous_mean = self._adwin.estimation
            self._adwin.update(loss)
            if self._adwin.drift_detected and self._adwin.estimation > previous_mean:
                self._adwin = ADWIN()
                return Deployment(self._case.get_window_range(interval))
        return None


class SignalPolicy:
    """Runs the whole monitor, and applies the strategy of the newest retrain signal of each interval."""

    def __init__(self, case: RetrainingCase) -> None:
        self._case = case
        self._version = 0
        reference_rows = slice(case.window_size, 2 * case.window_size)
        reference = self._build_events(reference_rows, Deployment(case.get_window_range(0)))
        self._monitor = Monitor(reference, config={"labels": {"metrics": False}})
        self.messages: list[dict[str, Any]] = []

    def decide_deployment(self, interval: int, rows: slice, current: Deployment) -> Deployment | None:
        messages = self._monitor.update(self._build_events(rows, current))
        self.messages += messages
        requests = [message["data"] for message in messages if message["type"] == RETRAIN_REQUESTED]
        if not requests or requests[-1]["model_version"] != f"v{self._version}":
            return None
        request = requests[-1]
        self._version += 1
        if request["strategy"] != "recalibrate":
            return Deployment(self._get_training_range(request, rows.stop), None, request["expected_gain"])
        ratios = self._smooth_prior(request["prior"]) / self._smooth_prior(request["reference_prior"])
        if current.prior_ratios is not None:
            ratios *= current.prior_ratios
        return replace(current, prior_ratios=ratios, expected_gain=request["expected_gain"])

    def _smooth_prior(self, prior: dict[str, float]) -> FloatArray:
        return np.array([prior.get(str(i), 0) + _PRIOR_SMOOTHING for i in range(self._case.class_count)])

    def _get_training_range(self, request: dict[str, Any], end_row: int) -> TrainingRange:
        requested_row = int(self._case.times.searchsorted(parse_time(request["train_from"])))
        start_row = min(requested_row, end_row - _MIN_TRAINING_ROWS)
        if request["strategy"] in ("all_data", "recency_weighted") and start_row <= self._case.window_size:
            start_row = 0  # the first training set precedes the reference, and is equally valid
        return TrainingRange(start_row, end_row, request["half_life_seconds"])

    def _build_events(self, rows: slice, deployment: Deployment) -> pd.DataFrame:
        case = self._case
        predictions = deployment.predict_rows(case, rows)
        return case.features.iloc[rows].assign(
            ts=pd.to_datetime(case.times[rows], unit="us", utc=True),
            prediction=list(predictions) if case.class_count > 2 else predictions[:, -1],
            label=case.labels[rows],
            model_version=f"v{self._version}",
        )
