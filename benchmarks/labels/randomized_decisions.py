"""Retrain signals on streams with a random model, feature count, event rate, reference and label delay.

python -m benchmarks.labels.randomized_decisions [--seeds N] [--first-seed N] [--changes NAME ...]

A run is correct only if it sends exactly the expected signal, or none. Seeds cycle through the tasks.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
from scipy.special import expit, softmax
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge

from benchmarks.markdown import print_markdown_table
from streamdrift.api import replay_events
from streamdrift.arrays import AnyArray, BoolArray, FloatArray, IntArray
from streamdrift.times import DAY
from testkit.label_streams import START_TIME

_NO_SIGNAL = "no signal"
_EXPECTED_STRATEGIES = {
    "turn": "recent_only",
    "sign of one effect": "recent_only",
    "unused input matters": "recent_only",
    "category matters": "recent_only",
    "turn in a segment": "recent_only",
    "turn and shift": "recent_only",
    "slow turn": "recency_weighted",
    **dict.fromkeys(("prior rises", "prior falls", "prior rises slowly"), "recalibrate"),
    **dict.fromkeys(("nothing", "shift", "all inputs shift", "inputs widen", "category mix"), _NO_SIGNAL),
    **dict.fromkeys(("nulls", "unit", "magic value", "stuck", "swapped"), _NO_SIGNAL),
    **dict.fromkeys(("categories renamed", "constant output"), _NO_SIGNAL),
}
_GRADUAL_CHANGES = ("slow turn", "prior rises slowly")
_ROTATION_RADIANS = {"turn": 1.1, "turn and shift": 1.1, "slow turn": 1.4, "turn in a segment": 1.7}
_PRIOR_LOG_ODDS_SHIFTS = {"prior rises": 1.2, "prior rises slowly": 1.2, "prior falls": -1.4}

# A stream consists of the training rows, the reference, and the rows before and after the change.
_TRAINING_ROWS = 8000
_PRE_CHANGE_ROWS = 6000
_POST_CHANGE_ROWS = 14_000
_RAMP_ROWS = 10_000
# Of the first inputs. The others have no effect on the label.
_EFFECT_SIZES = np.array([1.3, 1, 0.8, 0.6, 0.4])
_MAX_MODEL_INPUTS = 12
_CLASS_SIGNS = np.array([1, -1, -1, 1])
_BOOSTING_PARAMETERS = {"max_iter": 40, "max_leaf_nodes": 12, "learning_rate": 0.2, "early_stopping": False}
_TIMESTAMP_TYPE = pa.timestamp("us", "UTC")


@dataclass(frozen=True)
class StreamParameters:
    task: str
    uses_boosting: bool
    feature_count: int
    input_correlation: float
    events_per_day: int
    reference_row_count: int
    uses_warmup: bool
    # Of an exponential distribution.
    mean_label_delay_days: float
    intercept: float

    @classmethod
    def from_seed(cls, seed: int) -> Self:
        rng = np.random.default_rng(seed)
        return cls(
            task=("binary", "multiclass", "regression", "binary")[seed % 4],
            uses_boosting=bool(rng.choice([0, 1])),
            feature_count=int(rng.choice([6, 12, 50])),
            input_correlation=float(rng.choice([0, 0.4])),
            events_per_day=int(rng.choice([1000, 4000, 20_000])),
            reference_row_count=int(rng.choice([5000, 20_000, 40_000])),
            uses_warmup=bool(rng.choice([0, 0, 0, 1])),
            mean_label_delay_days=float(rng.choice([0, 1 / 24, 1, 3])),
            intercept=float(rng.choice([0, -1, -2.5])),
        )


@dataclass(frozen=True)
class Covariates:
    # Standardized. Axes: [row, input].
    inputs: FloatArray
    category: IntArray
    segment: IntArray

    def take(self, rows: IntArray) -> Covariates:
        return Covariates(self.inputs[rows], self.category[rows], self.segment[rows])


def sample_covariates(
    rng: np.random.Generator, parameters: StreamParameters, change: str, magnitude: FloatArray
) -> Covariates:
    """``magnitude`` is the fraction of the change at each row. Every change draws the same random numbers."""
    row_count = len(magnitude)
    feature_count = parameters.feature_count
    correlation = parameters.input_correlation
    common_factor = rng.normal(size=(row_count, 1)) * rng.choice([-1, 1], feature_count)
    noise = rng.normal(size=(row_count, feature_count))
    inputs = np.sqrt(1 - correlation) * noise + np.sqrt(correlation) * common_factor
    category = rng.choice(4, row_count, p=[0.4, 0.3, 0.2, 0.1])
    segment = rng.choice(3, row_count, p=[0.25, 0.45, 0.3])
    first_input_shift = magnitude * rng.choice([-1, 1]) * rng.uniform(0.5, 1.2)
    inputs[:, 0] += first_input_shift * (change in ("shift", "turn and shift"))
    inputs += magnitude[:, None] * rng.normal(0, 0.5, feature_count) * (change == "all inputs shift")
    inputs[:, :2] *= 1 + 0.6 * magnitude[:, None] * (change == "inputs widen")
    category = np.where(magnitude * (change == "category mix"), 3 - category, category)
    return Covariates(inputs, category, segment)


def sample_labels(
    rng: np.random.Generator,
    parameters: StreamParameters,
    covariates: Covariates,
    change: str,
    magnitude: FloatArray,
) -> AnyArray:
    """Draw labels from a linear model whose weights rotate, or gain a term, scaled by ``magnitude``."""
    output_count = 4 if parameters.task == "multiclass" else 1
    # Axes: [input, output].
    shape = len(_EFFECT_SIZES), output_count
    weights = _EFFECT_SIZES[:, None] * rng.choice([-1, 1], shape)
    orthogonal = rng.normal(size=shape)
    # The second input must separate the classes, or reversing its sign would have no effect.
    weights[1] = _CLASS_SIGNS[:output_count]
    orthogonal -= weights * (orthogonal * weights).sum(axis=0) / (weights * weights).sum(axis=0)
    weights = 2 * weights / np.linalg.norm(weights, axis=0)
    orthogonal = 2 * orthogonal / np.linalg.norm(orthogonal, axis=0)

    angle = (_ROTATION_RADIANS.get(change, 0) * magnitude)[:, None]
    if change == "turn in a segment":
        angle[covariates.segment != 0] = 0
    relevant_inputs = covariates.inputs[:, : len(_EFFECT_SIZES)]
    # Axes: [row, output].
    scores = (
        np.cos(angle) * (relevant_inputs @ weights)
        + np.sin(angle) * (relevant_inputs @ orthogonal)
        + rng.normal(0, 0.5, (4, output_count))[covariates.category]
    )
    added_terms = {
        "sign of one effect": -2 * weights[1, 0] * covariates.inputs[:, 1],
        "unused input matters": 2 * covariates.inputs[:, -1],
        "category matters": np.array([0, 2, -2, 0])[covariates.category],
    }
    scores += (magnitude * added_terms.get(change, 0))[:, None] * _CLASS_SIGNS[:output_count]
    if parameters.task == "regression":
        return 200 + 20 * (scores[:, 0] + 0.8 * rng.standard_t(5, len(scores)))
    if parameters.task == "multiclass":
        return sample_classes(rng, softmax(scores, axis=1))
    return sample_classes(rng, expit((scores + parameters.intercept) * [-1, 1]))


def sample_classes(rng: np.random.Generator, probabilities: FloatArray) -> IntArray:
    """Draw one class per row from ``probabilities`` [row, class]."""
    return (probabilities.cumsum(axis=1)[:, :-1] < rng.random((len(probabilities), 1))).sum(axis=1)


def resample_for_prior_shift(
    rng: np.random.Generator, label: IntArray, magnitude: FloatArray, log_odds_shift: float
) -> IntArray:
    """Return source rows that shift the log odds of class 1, and preserve each class's input distribution."""
    prior = np.bincount(label) / len(label)
    shifts = np.outer(magnitude * log_odds_shift, np.arange(len(prior)) == 1)
    target_classes = sample_classes(rng, softmax(np.log(prior) + shifts, axis=1))
    source_rows = np.arange(len(label))
    for class_index in range(len(prior)):
        rows = np.flatnonzero((target_classes == class_index) & (magnitude > 0))
        source_rows[rows] = np.resize(rng.permutation(np.flatnonzero(label == class_index)), len(rows))
    return source_rows


def inject_data_fault(
    rng: np.random.Generator, values: FloatArray, category: IntArray, change: str, is_faulty: BoolArray
) -> None:
    """Corrupt ``values`` [row, input] or ``category`` in place, if ``change`` is a data fault."""
    original = values[is_faulty, 0]
    is_sampled = rng.random(len(original)) < 0.4
    replacements = {
        "nulls": np.where(is_sampled, np.nan, original),
        "unit": original * rng.choice([100, 0.01, 2.2]),
        "magic value": np.where(is_sampled, -999, original),
        "stuck": original[0],
        "swapped": values[is_faulty, 3],
    }
    values[is_faulty, 0] = replacements.get(change, original)
    if change == "swapped":
        values[is_faulty, 3] = original
    if change == "categories renamed":
        category[is_faulty] += 4


def compute_predictions(parameters: StreamParameters, inputs: FloatArray, label: AnyArray) -> FloatArray:
    """Fit a model on the training rows, and return its output for all rows."""
    training_data = inputs[:_TRAINING_ROWS], label[:_TRAINING_ROWS]
    uses_boosting = parameters.uses_boosting
    if parameters.task == "regression":
        model = HistGradientBoostingRegressor(**_BOOSTING_PARAMETERS) if uses_boosting else Ridge()
        return model.fit(*training_data).predict(inputs)
    model = HistGradientBoostingClassifier(**_BOOSTING_PARAMETERS) if uses_boosting else LogisticRegression()
    probabilities = model.fit(*training_data).predict_proba(inputs)
    return probabilities[:, 1] if parameters.task == "binary" else probabilities


def generate_tables(seed: int, parameters: StreamParameters, change: str) -> tuple[pa.Table, pa.Table]:
    """Return the events and their labels, both in event order and including the training rows."""
    rng = np.random.default_rng([seed, 1])
    change_row = _TRAINING_ROWS + parameters.reference_row_count + _PRE_CHANGE_ROWS
    rows_since_change = np.arange(-change_row, _POST_CHANGE_ROWS)
    magnitude = np.clip(rows_since_change / (_RAMP_ROWS if change in _GRADUAL_CHANGES else 1), 0, 1)
    covariates = sample_covariates(rng, parameters, change, magnitude)
    label = sample_labels(rng, parameters, covariates, change, magnitude)
    if change in _PRIOR_LOG_ODDS_SHIFTS:
        source_rows = resample_for_prior_shift(rng, label, magnitude, _PRIOR_LOG_ODDS_SHIFTS[change])
        covariates = covariates.take(source_rows)
        label = label[source_rows]

    means = 40.0 + 10 * (1 + np.arange(parameters.feature_count) % 7)
    values = means + 8 * covariates.inputs
    is_faulty = (rows_since_change > 0) & (rows_since_change < rng.choice([5000, _POST_CHANGE_ROWS]))
    inject_data_fault(rng, values, covariates.category, change, is_faulty)
    numeric_inputs = np.nan_to_num((values - means) / 8)[:, :_MAX_MODEL_INPUTS].clip(-8, 8)
    model_inputs = np.c_[numeric_inputs, covariates.category[:, None] == np.arange(4)]
    predictions = compute_predictions(parameters, model_inputs, label)
    if change == "constant output":
        predictions[is_faulty] = predictions[:_TRAINING_ROWS].mean(axis=0)

    intervals = rng.exponential(DAY / parameters.events_per_day, len(label))
    time = START_TIME + np.cumsum(intervals).astype(np.int64)
    label_time = time + rng.exponential(parameters.mean_label_delay_days * DAY, len(label)).astype(np.int64)
    events = {
        "id": rows_since_change,
        "ts": pa.array(time, _TIMESTAMP_TYPE),
        **{f"x{i}": pa.array(column.round(3), from_pandas=True) for i, column in enumerate(values.T)},
        "plan": np.array(list("abcdefgh"))[covariates.category],
        "region": np.array(list("NSE"))[covariates.segment],
        "prediction": predictions.tolist(),
    }
    labels = {"id": rows_since_change, "ts": pa.array(label_time, _TIMESTAMP_TYPE), "label": label}
    return pa.table(events), pa.table(labels)


def replay_change(seed: int, change: str) -> list[str]:
    """Return the strategies of the retrain signals that the monitor sends."""
    parameters = StreamParameters.from_seed(seed)
    events, labels = generate_tables(seed, parameters, change)
    config: dict[str, Any] = {"fields": {"segments": ["region"]}, "labels": {"metrics": False}}
    if parameters.uses_warmup:
        warmup_hours = 24 * parameters.reference_row_count // parameters.events_per_day
        config["reference"] = {"warmup": f"{warmup_hours}h"}
        start_row = _TRAINING_ROWS
        reference = None
    else:
        start_row = _TRAINING_ROWS + parameters.reference_row_count
        reference = events.append_column("label", labels["label"])[_TRAINING_ROWS:start_row]
    result = replay_events(
        events[start_row:], labels=labels[start_row:].sort_by("ts"), reference=reference, config=config
    )
    return [message["data"]["strategy"] for message in result.retrain]


def is_applicable(seed: int, change: str) -> bool:
    """A regression has no class prior to shift."""
    return change not in _PRIOR_LOG_ODDS_SHIFTS or StreamParameters.from_seed(seed).task != "regression"


def generate_rows(changes: Sequence[str], seeds: range) -> Iterator[list[str]]:
    for change in changes:
        expected = _EXPECTED_STRATEGIES[change]
        results = {
            seed: "/".join(replay_change(seed, change)) or _NO_SIGNAL
            for seed in seeds
            if is_applicable(seed, change)
        }
        errors = [f"seed {seed}: {actual}" for seed, actual in results.items() if actual != expected]
        yield [change, expected, f"{len(results) - len(errors)} of {len(results)}", "; ".join(errors)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=18_000)
    parser.add_argument("--changes", nargs="+", choices=_EXPECTED_STRATEGIES, default=[*_EXPECTED_STRATEGIES])
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    print_markdown_table(("change", "expected", "correct", "errors"), generate_rows(options.changes, seeds))


if __name__ == "__main__":
    main()
