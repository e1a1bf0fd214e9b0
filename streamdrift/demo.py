"""Generates the demo stream: loan applications with predictions, delayed labels and four injected changes.

The model predicts whether the first payment defaults, which is known about a day later.
Times are integer microseconds. The output for a seed depends on the order of the random draws.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from streamdrift.arrays import AnyArray, BoolArray, FloatArray, IntArray
from streamdrift.times import DAY, HOUR, SECOND, format_duration, format_time, parse_time

START_TIME = parse_time("2025-03-03")  # a Monday
DURATION_DAYS = 63

CONFIG_TOML = """\
name = "loans"

[reference]
warmup = "21d"

[fields]
segments = ["region"]

[labels]
horizon = "7d"
"""

_MEAN_CREDIT_SCORE = 680
_OUTAGE_FAILURE_RATE = 0.3
_MONTHS_PER_YEAR = 12


@dataclass(frozen=True)
class DemoChange:
    """A change that is injected from ``start_time`` up to ``end_time``."""

    description: str
    start_time: int
    end_time: int
    expected_kinds: tuple[str, ...]  # the incident kinds that are a correct diagnosis
    feature: str | None = None  # None if the change affects only the labels

    def contains_times(self, times: IntArray) -> BoolArray:
        return (self.start_time <= times) & (times < self.end_time)

    def describe_detection(self, incidents: Iterable[Mapping[str, Any]]) -> str:
        """Return the kind and delay of the first matching incident that opened during the change.

        An incident matches if it names ``feature`` or, if there is none, has an expected kind.
        """
        for incident in incidents:
            opened_time = parse_time(incident["opened"])
            if self.feature:
                is_match = self.feature in incident["features"]
            else:
                is_match = incident["kind"] in self.expected_kinds
            if is_match and self.start_time <= opened_time < self.end_time:
                return f"{incident['kind']}, after {format_duration(opened_time - self.start_time)}"
        return "not found"


def _compute_time(day: int, hour: int = 0) -> int:
    return START_TIME + day * DAY + hour * HOUR


INCOME_SHIFT = DemoChange(
    description="a campaign draws higher earners",
    start_time=_compute_time(day=25, hour=9),
    end_time=_compute_time(day=29, hour=18),
    expected_kinds=("covariate",),
    feature="income",
)
CREDIT_SCORE_OUTAGE = DemoChange(
    description="a bureau fails 3 requests in 10",
    start_time=_compute_time(day=35, hour=14),
    end_time=_compute_time(day=37),
    expected_kinds=("data_quality",),
    feature="credit_score",
)
EMPLOYMENT_UNIT_CHANGE = DemoChange(
    description="a release sends years for months",
    start_time=_compute_time(day=42, hour=11),
    end_time=_compute_time(day=44, hour=16),
    expected_kinds=("schema",),
    feature="months_employed",
)
DEBT_CONCEPT_DRIFT = DemoChange(
    description="debt starts to matter more",
    start_time=_compute_time(day=52),
    end_time=_compute_time(day=DURATION_DAYS),
    expected_kinds=("concept", "performance"),
)
DEMO_CHANGES = (INCOME_SHIFT, CREDIT_SCORE_OUTAGE, EMPLOYMENT_UNIT_CHANGE, DEBT_CONCEPT_DRIFT)


def generate_lending_stream(seed: int = 0, events_per_day: int = 1200) -> tuple[pa.Table, pa.Table]:
    """Return the events and the labels, each in time order.

    The model sees the logged features, which include the data faults. The labels depend on the true ones.
    """
    rng = np.random.default_rng(seed)
    times = _generate_arrival_times(rng, events_per_day)
    event_count = len(times)
    true_features = _generate_features(rng, times)

    is_score_missing = CREDIT_SCORE_OUTAGE.contains_times(times) & (
        rng.random(event_count) < _OUTAGE_FAILURE_RATE
    )
    employment_divisor = np.where(EMPLOYMENT_UNIT_CHANGE.contains_times(times), _MONTHS_PER_YEAR, 1)
    logged_features = true_features | {
        "credit_score": np.where(is_score_missing, np.nan, true_features["credit_score"]),
        "months_employed": np.round(true_features["months_employed"] / employment_divisor, 1),
    }
    imputed_scores = np.nan_to_num(logged_features["credit_score"], nan=_MEAN_CREDIT_SCORE)
    model_inputs = logged_features | {"credit_score": imputed_scores}
    predictions = _compute_default_probability(model_inputs, has_concept_drift=False).round(4)
    ids = np.char.add("loan-", np.arange(event_count).astype(str))
    events = _build_table({"id": ids, "ts": times, **logged_features, "prediction": predictions})

    true_probabilities = _compute_default_probability(true_features, DEBT_CONCEPT_DRIFT.contains_times(times))
    has_defaulted = rng.random(event_count) < true_probabilities
    label_times = times + rng.gamma(4, 6 * HOUR, event_count).astype(np.int64)
    labels = _build_table({"id": ids, "ts": label_times, "label": has_defaulted.astype(np.int64)})
    return events, labels.filter(label_times < _compute_time(day=DURATION_DAYS)).sort_by("ts")


def write_demo_input(output_directory: Path, seed: int = 0) -> tuple[Path, Path, Path]:
    """Write the events, the labels and a config, and return their paths in that order.

    It also writes incidents.csv, which lists the changes for ``backtest --incidents``.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    events_path = output_directory / "events.csv"
    labels_path = output_directory / "labels.csv"
    config_path = output_directory / "streamdrift.toml"
    events, labels = generate_lending_stream(seed)
    csv.write_csv(events, events_path)
    csv.write_csv(labels, labels_path)
    config_path.write_text(CONFIG_TOML, encoding="utf-8")
    known_incidents = [
        {
            "start": format_time(change.start_time),
            "end": format_time(change.end_time),
            "name": change.description,
            "feature": change.feature,
        }
        for change in DEMO_CHANGES
    ]
    csv.write_csv(pa.Table.from_pylist(known_incidents), output_directory / "incidents.csv")
    return events_path, labels_path, config_path


def _generate_arrival_times(rng: np.random.Generator, events_per_day: int) -> IntArray:
    """Sample a Poisson process whose hourly rate peaks at 14:00 and is lower on weekends."""
    hours = np.arange(DURATION_DAYS * 24)
    daily_factor = 1 + 0.6 * np.cos(2 * np.pi * (hours - 14) / 24)
    weekly_factor = np.where(hours // 24 % 7 < 5, 1.08, 0.8)
    hourly_counts = rng.poisson(events_per_day / 24 * (daily_factor * weekly_factor))
    hour_starts = np.repeat(START_TIME + hours * HOUR, hourly_counts)
    return np.sort(hour_starts + rng.integers(0, HOUR, len(hour_starts)))


def _generate_features(rng: np.random.Generator, times: IntArray) -> dict[str, AnyArray]:
    """Return the true feature values by name, one per time. They include the income shift."""
    count = len(times)
    # A latent variable that correlates income, amount and credit score.
    wealth = rng.normal(size=count)
    # Daily seasonality with its peak at 20:00. It must not be reported as drift.
    daily_cycle = np.cos(2 * np.pi * (times % DAY - 20 * HOUR) / DAY)
    return {
        "income": np.exp(10.8 + 0.45 * (wealth + 0.5 * INCOME_SHIFT.contains_times(times))).round(-2),
        "amount": np.exp(9 + 0.2 * wealth + 0.1 * daily_cycle + rng.normal(0, 0.5, count)).round(-1),
        "credit_score": np.clip(
            _MEAN_CREDIT_SCORE + 20 * wealth + rng.normal(0, 55, count), 300, 850
        ).round(),
        "debt_ratio": rng.beta(3, 7, count).round(3),
        "months_employed": np.ceil(rng.gamma(2, 30, count)),
        "region": rng.choice(["north", "south", "east", "west"], count, p=[0.35, 0.3, 0.2, 0.15]),
        "purpose": rng.choice(
            ["car", "home", "debt", "study", "other"], count, p=[0.3, 0.25, 0.25, 0.1, 0.1]
        ),
        "channel": np.where(rng.random(count) < 0.55 + 0.15 * daily_cycle, "mobile", "web"),
    }


def _compute_default_probability(
    features: dict[str, AnyArray], has_concept_drift: BoolArray | bool
) -> FloatArray:
    """Evaluate a logistic model. Under concept drift, debt weighs more and the credit score less."""
    log_odds = (
        -2.1
        - (1 - 0.6 * has_concept_drift) * (features["credit_score"] - _MEAN_CREDIT_SCORE) / 50
        + (3 + 4 * has_concept_drift) * (features["debt_ratio"] - 0.3)
        + 0.4 * np.log(6 * features["amount"] / features["income"])
        - 0.25 * np.log(features["months_employed"] / 50)
        + 0.4 * (features["purpose"] == "debt")
        + 0.6 * has_concept_drift
    )
    return 1 / (1 + np.exp(-log_odds))


def _build_table(columns: dict[str, AnyArray]) -> pa.Table:
    """Convert NaN to null, and the ``ts`` column to timestamps in whole seconds."""
    arrays = {name: pa.array(values, from_pandas=True) for name, values in columns.items()}
    return pa.table(arrays | {"ts": pa.array(columns["ts"] // SECOND, pa.timestamp("s", "UTC"))})
