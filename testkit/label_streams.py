"""Seeded streams of an imperfect binary model's predictions and labels, with one known change.

Times are integer microseconds. Tests and published results depend on the order in which random numbers are
drawn.
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from scipy.signal import lfilter
from scipy.special import expit

from streamdrift.arrays import AnyArray, BoolArray, FloatArray, IntArray
from streamdrift.times import DAY, HOUR, parse_time

# A Monday.
START_TIME = parse_time("2025-01-06")
TRAFFIC_PATTERNS = ("independent", "seasonal", "autocorrelated", "repeat visitors")
DATA_FAULTS = ("nulls", "unit", "magic value", "stuck", "removed")

_REGIONS = np.array(["north", "south", "east", "west"])
_WEIGHTS = np.array([1.2, -0.9, 0.7, 0.5, 0.0, 0.0])
# Orthogonal to _WEIGHTS, and of about the same norm.
_ROTATED_WEIGHTS = np.array([0.0, 0.0, -0.5, 0.5, 1.2, -1.0])
_TIMESTAMP_TYPE = pa.timestamp("us", "UTC")


@dataclass(frozen=True)
class LabeledStream:
    """One array element per event, in time order. An event's id is its row number."""

    time: IntArray
    features: dict[str, AnyArray]
    prediction: FloatArray
    label: AnyArray
    # When each label arrives. Negative if it never does.
    label_time: IntArray
    # The first row that the change affects.
    change_row: int
    model_version: AnyArray | None = None

    def to_event_table(self, *, include_labels: bool = False) -> pa.Table:
        columns = {
            "id": np.arange(len(self.time)),
            "ts": pa.array(self.time, _TIMESTAMP_TYPE),
            **self.features,
            "prediction": self.prediction,
        }
        if include_labels:
            columns["label"] = self.label
        if self.model_version is not None:
            columns["model_version"] = self.model_version
        return pa.table({name: pa.array(column, from_pandas=True) for name, column in columns.items()})

    def to_label_table(self) -> pa.Table:
        """Return the labels that arrive, in arrival order."""
        rows = np.flatnonzero(self.label_time >= 0)
        rows = rows[np.argsort(self.label_time[rows], kind="stable")]
        timestamps = pa.array(self.label_time[rows], _TIMESTAMP_TYPE)
        return pa.table({"id": rows, "ts": timestamps, "label": self.label[rows]})

    def with_label_delays(self, delays: AnyArray | int) -> LabeledStream:
        """Return a copy with these label delays. A label with a negative delay never arrives."""
        label_time = self.time + np.asarray(delays).astype(np.int64)
        return replace(self, label_time=np.where(np.less(delays, 0), -1, label_time))


def generate_labeled_stream(
    seed: int,
    change: str | None = None,
    size: float = 1.0,
    *,
    traffic: str = "independent",
    days: float = 35,
    change_day: float = 30,
    ramp_days: float = 0,
    last_days: float = np.inf,
    per_day: int = 4000,
    intercept: float = -1.2,
) -> LabeledStream:
    """Generate a stream of ``per_day`` events per day, whose labels arrive after one hour.

    The true model is logistic with an interaction term. The predictions omit that term and are overconfident.
    The change starts on ``change_day``, grows linearly to ``size`` over ``ramp_days``, and ends ``last_days``
    after its start. ``traffic`` is one of ``TRAFFIC_PATTERNS``. At ``size`` 1, each ``change`` does this:

    - "concept" rotates the true weights by 90 degrees, and "segment" does so in the north region only.
    - "noise" flips half of the labels.
    - "intercept" adds 1 to the true log odds, and "prior" adds 1 to the log odds of the class prior.
    - "covariate" shifts x0 by one standard deviation, and "spread" doubles every feature's.
    - Each of ``DATA_FAULTS`` corrupts x0, at any positive ``size``.
    """
    rng = np.random.default_rng(seed)
    row_count = int(days * per_day)
    time = _sample_times(rng, row_count, days, is_seasonal=traffic == "seasonal")
    days_since_change = (time - START_TIME) / DAY - change_day
    magnitude = (
        size * np.clip(days_since_change / max(ramp_days, 1e-9), 0, 1) * (days_since_change < last_days)
    )
    inputs, unobserved_effect = _sample_inputs(rng, time, traffic)
    region = _REGIONS[rng.choice(4, row_count, p=[0.2, 0.4, 0.25, 0.15])]
    if change == "covariate":
        inputs[:, 0] += magnitude
    if change == "spread":
        inputs *= (1 + magnitude)[:, None]

    is_rotated = region == "north" if change == "segment" else change == "concept"
    angle = magnitude * np.pi / 2 * is_rotated
    log_odds = (
        np.cos(angle) * (inputs @ _WEIGHTS)
        + np.sin(angle) * (inputs @ _ROTATED_WEIGHTS)
        + 0.25 * inputs[:, 1] * inputs[:, 2]
    )
    probability = expit(log_odds + intercept + unobserved_effect + magnitude * (change == "intercept"))
    label = rng.random(row_count) < probability
    if change == "noise":
        label ^= rng.random(row_count) < magnitude / 2
    if change == "prior":
        source_rows = _resample_for_prior_shift(rng, label, magnitude)
        inputs = inputs[source_rows]
        label = label[source_rows]

    features: dict[str, AnyArray] = {f"x{index}": 50 + 10 * values for index, values in enumerate(inputs.T)}
    features["region"] = region
    if change in DATA_FAULTS:
        inputs[:, 0] = _corrupt_feature(rng, features["x0"], change, magnitude > 0)
    return LabeledStream(
        time=time,
        features=features,
        prediction=expit(1.25 * (inputs @ _WEIGHTS + intercept) + 0.2),
        label=label.astype(int),
        label_time=time + HOUR,
        change_row=int(np.searchsorted(days_since_change, 0)),
    )


def apply_label_shift(stream: LabeledStream, size: float, start_day: float) -> LabeledStream:
    """Add ``size`` to the log odds of the class prior from ``start_day`` on.

    Each six-hour interval is resampled from its own rows, which preserves any other change in the stream.
    """
    rng = np.random.default_rng(len(stream.time))
    source_rows = np.arange(len(stream.time))
    intervals = (stream.time - START_TIME) // (6 * HOUR)
    for interval in range(int(4 * start_day), int(intervals[-1]) + 1):
        rows = np.flatnonzero(intervals == interval)
        shifts = np.full(len(rows), size)
        source_rows[rows] = rows[_resample_for_prior_shift(rng, stream.label[rows] == 1, shifts)]
    return replace(
        stream,
        features={name: values[source_rows] for name, values in stream.features.items()},
        prediction=stream.prediction[source_rows],
        label=stream.label[source_rows],
    )


def delay_labels_by_class(stream: LabeledStream) -> LabeledStream:
    """Delay positive labels by a mean of 6 hours, and negative labels by a mean of 4 days."""
    rng = np.random.default_rng(len(stream.time))
    return stream.with_label_delays(rng.exponential(np.where(stream.label, 6 * HOUR, 4 * DAY)))


def drop_unapproved_labels(stream: LabeledStream) -> LabeledStream:
    """Keep only the labels of predictions below 0.3, as when only low-risk loans are approved."""
    return stream.with_label_delays(np.where(stream.prediction < 0.3, DAY, -1))


def batch_labels_nightly(stream: LabeledStream) -> LabeledStream:
    """Deliver each label at the next midnight."""
    return stream.with_label_delays(DAY - stream.time % DAY)


def _sample_times(rng: np.random.Generator, row_count: int, days: float, is_seasonal: bool) -> IntArray:
    # Oversampled, so that enough remain after thinning.
    day = rng.uniform(0, days, 3 * row_count)
    if is_seasonal:
        day = day[rng.random(len(day)) < 0.6 + 0.4 * np.sin(2 * np.pi * day)]
    return START_TIME + np.sort(day[:row_count] * DAY).astype(np.int64)


def _sample_inputs(rng: np.random.Generator, time: IntArray, traffic: str) -> tuple[FloatArray, FloatArray]:
    """Return the standardized inputs [row, feature], and a term of the log odds that the model lacks."""
    row_count = len(time)
    values = rng.normal(size=(row_count, 7))
    if traffic == "seasonal":
        day = (time - START_TIME) / DAY
        cycle = np.sin(2 * np.pi * day[:, None] + rng.uniform(0, 6, 7)) + (day % 7 >= 5)[:, None] * 0.6
        values = 0.95 * values + 0.4 * cycle
    elif traffic == "autocorrelated":
        process = lfilter([np.sqrt(1 - 0.995**2)], [1, -0.995], rng.normal(size=values.shape), axis=0)
        values = 0.92 * values + 0.4 * process
    elif traffic == "repeat visitors":
        visitor = np.repeat(np.arange(row_count), rng.geometric(0.15, row_count))[:row_count]
        visitor = visitor[np.argsort(np.arange(row_count) + rng.normal(0, 30, row_count))]
        values = 0.3 * values + 0.95 * rng.normal(size=values.shape)[visitor]
    return values[:, :6], 0.7 * values[:, 6]


def _resample_for_prior_shift(
    rng: np.random.Generator, label: BoolArray, log_odds_shift: FloatArray
) -> IntArray:
    """Return a source row for each row: itself, or a random row of the other class."""
    prior = label.mean()
    target_prior = expit(np.log(prior / (1 - prior)) + log_odds_shift)
    swap_probability = np.where(label, (prior - target_prior) / prior, (target_prior - prior) / (1 - prior))
    is_swapped = rng.random(len(label)) < swap_probability
    source_rows = np.arange(len(label))
    for new_label in (False, True):
        rows = np.flatnonzero(is_swapped & (label != new_label))
        source_rows[rows] = rng.choice(np.flatnonzero(label == new_label), len(rows))
    return source_rows


def _corrupt_feature(
    rng: np.random.Generator, values: FloatArray, fault: str, is_affected: BoolArray
) -> FloatArray:
    """Corrupt ``values`` in place, and return the standardized input that the model derives from them."""
    if fault in ("nulls", "magic value"):
        is_affected = is_affected & (rng.random(len(values)) < 0.5)
    if fault == "unit":
        values[is_affected] /= 12
    else:
        values[is_affected] = {"magic value": -999.0, "stuck": 50.0}.get(fault, np.nan)
    return np.clip(np.nan_to_num((values - 50) / 10), -5, 5)
