"""The streams behind the golden snapshots. They must never change, so they use only ``random.random``.

Each scenario has 8 days of reference, one or more changes from day 9, and a snapshot at ``snapshot_day``.
A label arrives 12 hours after its event, so labels are always outstanding at the snapshot.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cache
from statistics import NormalDist
from typing import Any

START = datetime(2025, 1, 6, tzinfo=UTC)
REFERENCE_DAYS, CHANGE_DAY, END_DAY = 8, 9, 18
LABEL_DELAY_DAYS = 0.5

type Record = dict[str, Any]


@dataclass
class Draw:
    """The latent values of one event. A scenario's ``change`` may overwrite any of them."""

    day: float
    uniform: Callable[[], float]
    x: float
    y: float
    score_shift: float = 0.0  # added to the model's log odds
    label_sign: float = 1.0  # multiplies the true log odds
    negative_proportion: float = 1.0  # of the events with label 0 that are sent
    version: str = "v1"
    features: Record = field(default_factory=dict)  # overrides
    is_sent: bool = True
    is_labeled: bool = True


@dataclass(frozen=True)
class Scenario:
    name: str
    change: Callable[[Draw], None]
    snapshot_day: float = 13
    task: str = "binary"
    events_per_day: int = 600
    settings: Record = field(default_factory=dict)

    @property
    def config(self) -> Record:
        defaults = {"reference": {"warmup": f"{REFERENCE_DAYS}d"}, "fields": {"segments": ["region"]}}
        return {"name": "golden", **defaults, **self.settings}

    def generate(self, first_day: float, end_day: float) -> tuple[list[Record], list[Record]]:
        """Return the events and the labels whose ``ts`` lies from ``first_day`` up to ``end_day``."""
        events, labels = (
            [record for day, record in records if first_day <= day < end_day]
            for records in _generate_records(self.change, self.task, self.events_per_day)
        )
        return events, labels


@cache
def _generate_records(
    change: Callable[[Draw], None], task: str, events_per_day: int
) -> tuple[list[tuple[float, Record]], ...]:
    """Return all events and all labels, each with the day of its ``ts``."""
    uniform, events, labels = random.Random(2).random, [], []
    for index in range(END_DAY * events_per_day):
        day = index / events_per_day
        draw = Draw(day, uniform, NormalDist().inv_cdf(uniform()), NormalDist().inv_cdf(uniform()))
        if day >= CHANGE_DAY:
            change(draw)
        event, label = _render_event(draw, task)
        draw.is_sent &= label != 0 or uniform() < draw.negative_proportion
        label_day = day + LABEL_DELAY_DAYS
        if draw.is_sent:
            events.append((day, {"id": index, "ts": _format_day(day), **event}))
        if draw.is_sent and draw.is_labeled:
            labels.append((label_day, {"id": index, "ts": _format_day(label_day), "label": label}))
    return events, labels


def _format_day(day: float) -> str:
    return (START + timedelta(seconds=round(day * 86_400))).isoformat()


def _render_event(draw: Draw, task: str) -> tuple[Record, Any]:
    uniform, log_odds = draw.uniform, 2.5 * draw.x + draw.y
    features = {
        "x": round(50 + 10 * draw.x, 2),
        "y": round(draw.y, 3),
        "months": round(60 * math.exp(0.5 * NormalDist().inv_cdf(uniform()))),
        "age": round(20 + 50 * uniform()),
        "region": "north" if uniform() < 0.6 else "south",
    }
    true_log_odds = draw.label_sign * (log_odds + draw.x * draw.y)
    probability = round(1 / (1 + math.exp(-log_odds - draw.score_shift)), 3)
    noise = math.log(1 / max(uniform(), 1e-9) - 1)
    prediction: Any = probability
    label: Any = int(true_log_odds + noise > 0)
    if task == "regression":
        features["embedding"] = [round(uniform(), 2) for _ in range(4)]
        prediction, label = round(log_odds, 3), round(true_log_odds + noise, 3)
    elif task == "multiclass":
        prediction = {"low": 0.8 * (1 - probability), "middle": 0.2, "high": 0.8 * probability}
        label = "middle" if uniform() < 0.2 else ("low", "high")[label]
    event = {"features": features | draw.features, "prediction": prediction, "model_version": draw.version}
    return event, label


def _break_features(draw: Draw) -> None:
    draw.x += 1
    if draw.day >= 10 and draw.uniform() < 0.3:
        draw.features["age"] = None
    if draw.day >= 11:
        draw.features["months"] = round(5 * math.exp(0.5 * NormalDist().inv_cdf(draw.uniform())), 2)
    draw.is_sent = draw.day < 12 or draw.uniform() < 0.3


def _reverse_concept(draw: Draw) -> None:
    draw.label_sign = -1
    draw.version = "v2" if draw.day >= 14 else "v1"


def _shift_predictions(draw: Draw) -> None:
    draw.score_shift = 2


def _shift_prior(draw: Draw) -> None:
    draw.negative_proportion = 0.2


def _break_input(draw: Draw) -> None:
    draw.features["x"], draw.score_shift = None, -2.5 * draw.x


def _stop_labels(draw: Draw) -> None:
    if draw.day >= 10:
        draw.is_labeled, draw.x, draw.y = False, 0.2 * draw.x, 0.2 * draw.y


SCENARIOS = (
    Scenario("warmup", _break_features, snapshot_day=3),
    Scenario("feature_faults", _break_features, snapshot_day=14),
    Scenario("concept", _reverse_concept),
    Scenario("redeployed", _reverse_concept, snapshot_day=16),
    Scenario("prediction", _shift_predictions),
    Scenario("prior", _shift_prior),
    Scenario("broken_input", _break_input),
    Scenario("regression", _reverse_concept, task="regression"),
    Scenario("multiclass", _reverse_concept, task="multiclass"),
)
LABEL_OUTAGE = Scenario(
    "label_outage",
    _stop_labels,
    snapshot_day=14.5,
    events_per_day=2200,
    settings={"retrain": {"without_labels": True}},
)
