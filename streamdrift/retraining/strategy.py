"""Selects the training range, by fitting one challenger per strategy and testing all on the newest rows."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from threadpoolctl import threadpool_limits

from streamdrift.retraining.challenger import ChallengerRows, ChallengerType, predict_with_challenger
from streamdrift.retraining.gain import Gain
from streamdrift.retraining.objectives import Objective
from streamdrift.times import MIN_TIMESTAMP, SECOND

type RetrainStrategy = Literal["recent_only", "recency_weighted", "all_data", "recalibrate", "rebuild"]


@dataclass(frozen=True)
class StrategyTuning:
    # The newest rows since the onset, one in this many, are the test set.
    test_divisor: int = 3
    # The half-lives that compete, as multiples of the time since the onset. The first has no rows from before
    # the onset, and so few that it is never the default.
    half_life_factors: tuple[float, ...] = (0.2, 0.5, 2.0)
    # The range of a weighted plan. Older rows hardly count in a sum, yet a tree can give them leaves.
    max_age_half_lives: int = 5


STRATEGY_TUNING = StrategyTuning()


@dataclass(frozen=True)
class TrainingPlan:
    strategy: RetrainStrategy
    start_time: int  # of the training range, in microseconds
    half_life_seconds: float | None = None  # for ``recency_weighted``


def list_training_plans(onset_time: int, end_time: int) -> list[TrainingPlan]:
    """Return the plans that compete."""
    tuning = STRATEGY_TUNING
    half_lives = [factor * max(end_time - onset_time, 1) for factor in tuning.half_life_factors]
    weighted_plans = [
        TrainingPlan(
            "recency_weighted", end_time - int(tuning.max_age_half_lives * half_life), half_life / SECOND
        )
        for half_life in half_lives
    ]
    return [TrainingPlan("recent_only", onset_time), *weighted_plans, TrainingPlan("all_data", MIN_TIMESTAMP)]


def select_training_plan(
    objective: Objective,
    rows: ChallengerRows,
    onset_time: int,
    proposed: RetrainStrategy,
    min_gain: float,
    earlier_onset: int | None = None,
) -> TrainingPlan:
    """Return the ``proposed`` strategy's best plan, unless another's loss is ``min_gain`` lower beyond doubt.

    ``rows`` are the whole history, of any model version, including the rows since ``onset_time``. If the last
    known change is at an ``earlier_onset``, the rows since then are proposed instead.
    """
    plans = list_training_plans(onset_time, int(rows.times[-1]) + 1)
    proposed_plans = [plan for plan in plans if plan.strategy == proposed][-2:]
    if earlier_onset is not None:
        proposed_plans = [TrainingPlan("recent_only", min(earlier_onset, onset_time))]
        plans += proposed_plans
    onset_index = int(np.searchsorted(rows.times, onset_time))
    test_count = (len(rows) - onset_index) // STRATEGY_TUNING.test_divisor
    if not onset_index or not test_count:
        return proposed_plans[0]
    history = rows[:-test_count]
    test = rows[-test_count:]
    losses = {}
    for plan in plans:
        training = history[min(int(np.searchsorted(history.times, plan.start_time)), onset_index) :]
        if plan.half_life_seconds:
            ages = (training.times[-1] - training.times) / SECOND / plan.half_life_seconds
            training = replace(training, weights=training.weights * 0.5**ages)
        with threadpool_limits(1):
            scores = predict_with_challenger(ChallengerType.STANDALONE, objective, training, test)
        losses[plan] = objective.compute_losses(scores, test.targets)
    default_plan = min(proposed_plans, key=lambda plan: np.average(losses[plan], weights=test.weights))
    gains = {plan: Gain.from_losses(losses[default_plan], losses[plan], test.weights) for plan in plans}
    winners = [plan for plan in plans if gains[plan].low >= min_gain]
    return max(winners, key=lambda plan: (plan.strategy == proposed, gains[plan].value), default=default_plan)
