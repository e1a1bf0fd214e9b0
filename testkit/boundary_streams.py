"""Concept drift streams whose label is a deterministic rule plus noise, predicted by a tree model."""

from collections.abc import Callable

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

from streamdrift.arrays import BoolArray, FloatArray
from streamdrift.times import DAY, HOUR
from testkit.label_streams import START_TIME, LabeledStream

_TRAINING_ROW_COUNT = 5000
_EVENTS_PER_DAY = 4000
_LABEL_FLIP_PROBABILITY = 0.1
# The oracle must also consider this many labels before the change as onsets.
_ORACLE_PRE_CHANGE_LABELS = 4000
_HYPERPLANE_WEIGHTS = np.linspace(0.2, 1, 10)

# From inputs [feature, row], each between 0 and 1, to the noise-free labels.
type BoundaryRule = Callable[[FloatArray], BoolArray]

# The rule before the change, and the rule after it.
BOUNDARY_RULES: dict[str, tuple[BoundaryRule, BoundaryRule]] = {
    "a threshold on a sum moves": (lambda x: x[0] + x[1] <= 0.8, lambda x: x[0] + x[1] <= 0.9),
    "a curve changes": (lambda x: x[1] < np.sin(x[0]), lambda x: x[1] < 0.5 + 0.3 * np.sin(3 * np.pi * x[0])),
    "a hyperplane turns": (
        lambda x: _HYPERPLANE_WEIGHTS @ (x - 0.5) > 0,
        lambda x: _HYPERPLANE_WEIGHTS[::-1] @ (x - 0.5) > 0,
    ),
    "a circle moves": (
        lambda x: np.hypot(x[8] - 0.4, x[9] - 0.5) < 0.3,
        lambda x: np.hypot(x[8] - 0.5, x[9] - 0.5) < 0.3,
    ),
}


def generate_boundary_stream(
    seed: int, rule_name: str, *, days: int, change_day: float, ramp_days: float = 0
) -> LabeledStream:
    """Generate a stream that switches between the two rules of ``BOUNDARY_RULES[rule_name]``.

    During the ramp, the fraction of events that the new rule labels grows linearly from 0 to 1.
    """
    rng = np.random.default_rng(seed)
    old_rule, new_rule = BOUNDARY_RULES[rule_name]
    # The training rows have negative days.
    day = np.arange(-_TRAINING_ROW_COUNT, days * _EVENTS_PER_DAY) / _EVENTS_PER_DAY
    inputs = rng.random((len(_HYPERPLANE_WEIGHTS), len(day)))
    uses_new_rule = rng.random(len(day)) * ramp_days <= day - change_day
    is_flipped = rng.random(len(day)) < _LABEL_FLIP_PROBABILITY
    label = (np.where(uses_new_rule, new_rule(inputs), old_rule(inputs)) ^ is_flipped).astype(int)
    model = HistGradientBoostingClassifier(max_iter=40, max_leaf_nodes=12, early_stopping=False)
    model.fit(inputs.T[:_TRAINING_ROW_COUNT], label[:_TRAINING_ROW_COUNT])

    stream_inputs = inputs[:, _TRAINING_ROW_COUNT:]
    time = START_TIME + (day[_TRAINING_ROW_COUNT:] * DAY).astype(np.int64)
    return LabeledStream(
        time=time,
        features={f"x{index}": values for index, values in enumerate(stream_inputs)},
        prediction=model.predict_proba(stream_inputs.T)[:, 1],
        label=label[_TRAINING_ROW_COUNT:],
        label_time=time + HOUR,
        change_row=int(change_day * _EVENTS_PER_DAY),
    )


def compute_oracle_delay(
    stream: LabeledStream, rule_name: str, ramp_days: float, labels_per_false_alarm: float
) -> int:
    """Return the delay, in labels, of a Shiryaev-Roberts test that knows everything except the onset.

    At the same false alarm rate, a detector that must estimate the rules and the ramp cannot be much faster.
    """
    rows = slice(stream.change_row - _ORACLE_PRE_CHANGE_LABELS, None)
    inputs = np.array(list(stream.features.values()))[:, rows]
    label = stream.label[rows]
    old_likelihoods, new_likelihoods = (
        np.where(rule(inputs) == label, 1 - _LABEL_FLIP_PROBABILITY, _LABEL_FLIP_PROBABILITY)
        for rule in BOUNDARY_RULES[rule_name]
    )
    # Indexed by the number of rows since the onset.
    new_rule_fractions = np.minimum(np.arange(1, len(label) + 1) / max(ramp_days * _EVENTS_PER_DAY, 1), 1)
    # The cumulative likelihood ratio of each candidate onset row.
    onset_ratios = np.ones(len(label))
    for row, ratio in enumerate(new_likelihoods / old_likelihoods):
        onset_ratios[: row + 1] *= 1 + new_rule_fractions[row::-1] * (ratio - 1)
        if row >= _ORACLE_PRE_CHANGE_LABELS and onset_ratios[: row + 1].sum() >= labels_per_false_alarm:
            return row - _ORACLE_PRE_CHANGE_LABELS
    return len(label) - _ORACLE_PRE_CHANGE_LABELS
