"""The public streams of the closed-loop benchmark, and the models that all its policies share.

A model is trained on a stream's first tenth, and the second tenth is the reference. The rest is divided into
``INTERVAL_COUNT`` intervals of equal row count. A policy can deploy a model only at the start of an interval.
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import QuantileTransformer

from streamdrift.arrays import AnyArray, FloatArray, IntArray
from streamdrift.times import MINUTE, SECOND, parse_time
from testkit.public_data import find_dataset

INTERVAL_COUNT = 63

# A longer stream is subsampled evenly.
_MAX_STREAM_ROWS = 50_000
# Sample weights stop decaying at this age, so that they stay positive.
_MAX_AGE_HALF_LIVES = 30


@dataclass(frozen=True)
class DatasetSpec:
    target: str
    is_classification: bool
    dropped_columns: tuple[str, ...] = ()  # they leak the target or the time
    is_held_out: bool = False  # not used for tuning


DATASETS = {
    "elec2": DatasetSpec("label", True, ("date",)),
    "insects_gradual": DatasetSpec("label", True),
    "bank_marketing": DatasetSpec("y", True, ("duration",)),
    "bike_sharing": DatasetSpec("cnt", False, ("casual", "registered", "instant", "yr", "dteday")),
    "metro_traffic": DatasetSpec("traffic_volume", False),
    "nyc_green_taxi_2020": DatasetSpec(
        "tip_amount", False, ("total_amount", "lpep_dropoff_datetime", "file_month", "ehail_fee")
    ),
    "hotel_bookings": DatasetSpec(
        "is_canceled",
        True,
        (
            *("reservation_status", "reservation_status_date", "assigned_room_type", "booking_date"),
            *(f"arrival_date_{part}" for part in ("year", "month", "week_number", "day_of_month")),
        ),
        is_held_out=True,
    ),
    "beijing_air": DatasetSpec("PM25", False, ("No", "year", "month", "day"), is_held_out=True),
}

_BOOSTING_PARAMETERS = {
    "max_iter": 30,
    "learning_rate": 0.2,
    "max_leaf_nodes": 15,
    "early_stopping": False,
    "random_state": 0,
}
# The regressor and the classifier of each model type.
ESTIMATORS = {
    "linear": (Ridge(10), LogisticRegression(alpha=1 / 0.3, max_iter=300)),
    "boosting": (
        HistGradientBoostingRegressor(**_BOOSTING_PARAMETERS),
        HistGradientBoostingClassifier(**_BOOSTING_PARAMETERS, l2_regularization=1),
    ),
}


@dataclass(frozen=True)
class TrainingRange:
    """The rows ``[start_row, end_row)``, optionally weighted by recency."""

    start_row: int
    end_row: int
    half_life_seconds: float | None = None


@dataclass(frozen=True)
class RetrainingCase:
    """A dataset in time order, and the type of model to fit on it."""

    dataset: str
    model_type: str
    features: pd.DataFrame  # as the monitor sees them
    inputs: FloatArray  # [row, feature] as the model sees them
    labels: AnyArray
    times: IntArray  # in microseconds
    class_count: int  # 0 for a regression
    cache_directory: Path | None = None
    _predictions: dict[TrainingRange, FloatArray] = field(default_factory=dict)

    @property
    def window_size(self) -> int:
        """The row count of the first training set, of the reference, and of each scheduled training set."""
        return len(self.labels) // 10

    @property
    def boundaries(self) -> IntArray:
        """The first row of each interval, followed by the row count."""
        return np.linspace(2 * self.window_size, len(self.labels), INTERVAL_COUNT + 1).astype(int)

    def get_window_range(self, interval: int) -> TrainingRange:
        """Return the latest window at the start of ``interval``. For 0, return the first training set."""
        end_row = int(self.boundaries[interval]) if interval else self.window_size
        return TrainingRange(end_row - self.window_size, end_row)

    def predict_rows(self, training: TrainingRange, rows: slice) -> FloatArray:
        """Return values [row, 1] or probabilities [row, class] for ``rows``, which follow ``training``."""
        if training not in self._predictions:
            self._predictions[training] = self._load_predictions(training)
        return self._predictions[training][rows.start - training.end_row : rows.stop - training.end_row]

    def compute_losses(self, predictions: FloatArray, rows: slice) -> FloatArray:
        """Return [row] the Brier score or the absolute error, which are the monitor's losses."""
        if not self.class_count:
            return np.abs(predictions[:, 0] - self.labels[rows])
        return ((predictions - np.eye(self.class_count)[self.labels[rows]]) ** 2).sum(axis=1) / 2

    def _load_predictions(self, training: TrainingRange) -> FloatArray:
        if self.cache_directory is None:
            return self._fit_and_predict(training)
        key = (self.dataset, self.model_type, *vars(training).values())
        path = self.cache_directory / f"{'-'.join(map(str, key))}.npy"
        if not path.exists():
            self.cache_directory.mkdir(parents=True, exist_ok=True)
            np.save(path, self._fit_and_predict(training))
        return np.load(path)

    def _fit_and_predict(self, training: TrainingRange) -> FloatArray:
        """Return the predictions for all rows after ``training``."""
        rows = slice(training.start_row, training.end_row)
        regressor, classifier = ESTIMATORS[self.model_type]
        if not self.class_count:
            estimator = clone(regressor)
        else:
            estimator = clone(classifier) if np.ptp(self.labels[rows]) else DummyClassifier()
        weights = None
        if training.half_life_seconds:
            ages = (self.times[rows][-1] - self.times[rows]) / SECOND / training.half_life_seconds
            weights = 0.5 ** np.minimum(ages, _MAX_AGE_HALF_LIVES)
        scaler = QuantileTransformer(n_quantiles=100, random_state=0) if self.model_type == "linear" else None
        model = Pipeline([("scaler", scaler), ("model", estimator)])
        model.fit(self.inputs[rows], self.labels[rows], model__sample_weight=weights)
        later_inputs = self.inputs[training.end_row :]
        if not self.class_count:
            return model.predict(later_inputs)[:, None].astype(np.float32)
        probabilities = np.zeros((len(later_inputs), self.class_count), np.float32)
        probabilities[:, model.classes_] = model.predict_proba(later_inputs)[:, : len(model.classes_)]
        return probabilities


def load_case(dataset: str, model_type: str, cache_directory: Path | None = None) -> RetrainingCase:
    """Load ``dataset``. The model gets categories as integers, and -1 for a missing value."""
    spec = DATASETS[dataset]
    frame = pd.read_parquet(find_dataset(dataset)).rename(columns={"ts": "timestamp"})
    frame = frame.drop(columns=list(spec.dropped_columns), errors="ignore").dropna(subset=spec.target)
    if "timestamp" in frame:
        frame = frame.sort_values("timestamp", kind="stable")
        if dataset == "nyc_green_taxi_2020":  # a few trips have timestamps in other years
            frame = frame[frame["timestamp"].dt.year == 2020]
        frame = frame.iloc[:: 1 + len(frame) // _MAX_STREAM_ROWS].reset_index(drop=True)
        timestamps = pd.to_datetime(frame.pop("timestamp"), utc=True)
        frame = frame.assign(hour=timestamps.dt.hour, weekday=timestamps.dt.day_of_week)
        times = timestamps.dt.as_unit("us").astype("int64").to_numpy()
    else:
        times = parse_time("2020-01-01") + 30 * MINUTE * np.arange(len(frame))  # the interval of elec2
    target = frame.pop(spec.target)
    codes = {column: pd.factorize(frame[column])[0] for column in frame.select_dtypes(exclude="number")}
    inputs = frame.assign(**codes).to_numpy(float, na_value=-1)
    labels = pd.factorize(target, sort=True)[0] if spec.is_classification else target.to_numpy(float)
    class_count = target.nunique() if spec.is_classification else 0
    return RetrainingCase(dataset, model_type, frame, inputs, labels, times, class_count, cache_directory)
