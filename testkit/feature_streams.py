"""Seeded streams of numeric and categorical features, and changes to inject into them.

Every feature is a function of a standard normal latent variable, so a change can be stated in standard
deviations regardless of the feature's distribution. A traffic pattern adds seasonality or serial dependence
to the latents. Tests and published results depend on the order in which random numbers are drawn.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from scipy.signal import lfilter
from scipy.special import expit, ndtr

from streamdrift.arrays import AnyArray, FloatArray, IntArray
from streamdrift.times import DAY, parse_time

# A Monday.
START_TIME = parse_time("2025-01-06")
TRAFFIC_PATTERNS = (
    "independent",
    "seasonal",
    "autocorrelated",
    "visitors",
    "heavy_tails",
    "rare_categories",
    "office_hours",
    "bursts",
)

# From the latent z to the feature's value.
_NUMERIC_TRANSFORMS: dict[str, Callable[[FloatArray], FloatArray]] = {
    "income": lambda z: 50_000 * np.exp(0.5 * z),
    "spend": lambda z: 900 * np.exp(0.8 * z),
    "age": lambda z: np.clip(np.rint(44 + 12 * z), 18, 90),
    "score": lambda z: 650 + 60 * z,
    "balance": lambda z: 1000 * z,
    "tenure": lambda z: np.rint(60 * np.exp(0.6 * z)),
    "ratio": ndtr,
    "wait": lambda z: -30 * np.log(ndtr(-z)),
    "visits": lambda z: np.floor(2 * np.exp(0.7 * z)),
    "refund": lambda z: np.maximum(z - 0.8, 0) * 200,
    "height": lambda z: 170 + 9 * z,
    "drift_free": lambda z: z,
    "load": lambda z: 5 + z,
    "flagged": lambda z: (z > 2.326).astype(float),
}
_CATEGORY_PROBABILITIES = {
    "region": (0.4, 0.25, 0.2, 0.15),
    "device": (0.55, 0.35, 0.1),
    "plan": (0.7, 0.3),
    "channel": (0.3, 0.25, 0.2, 0.1, 0.08, 0.05, 0.02),
    "country": tuple(1 / np.arange(1, 31) / (1 / np.arange(1, 31)).sum()),
    "product": (1 / 12,) * 12,
}
# Under "rare_categories", these features follow a Zipf law over the ranks below this limit.
_ZIPF_RANK_LIMITS = {"country": 200, "product": 50_000}
_HEAVY_TAILED_FEATURES = ("income", "spend", "score", "balance", "load")
_LATENT_CORRELATIONS = (("income", "spend", 0.6), ("age", "tenure", 0.5), ("score", "balance", 0.4))
_SMALL_SHIFT_FEATURES = tuple(_NUMERIC_TRANSFORMS)[:12]
# The part of the prediction that no feature explains. It has no column.
_PREDICTION_LATENT = "prediction0"
# Seasonal streams are thinned from a Poisson process with this multiple of the mean rate.
_SEASONAL_OVERSAMPLING = 1.8
_AUTOREGRESSION_BURN_IN = 2000


@dataclass
class FeatureStream:
    """Event times in microseconds, latents by feature, and the columns that ``compute_columns`` derives."""

    times: IntArray
    latents: dict[str, FloatArray]
    rng: np.random.Generator
    traffic_pattern: str
    # Categories are integer codes.
    columns: dict[str, AnyArray] = field(default_factory=dict)
    # None means the row numbers.
    ids: IntArray | None = None

    def compute_columns(self) -> FeatureStream:
        """Fill ``columns`` from the latents, and return this stream."""
        for name, latent in self.latents.items():
            if name != _PREDICTION_LATENT:
                self.columns[name] = self._compute_feature(name.rstrip("0123456789"), latent)
        latents = self.latents
        self.columns["prediction"] = expit(
            -1.5 + 0.5 * latents["income"] - 0.6 * latents["score"] + 0.7 * latents[_PREDICTION_LATENT]
        )
        return self

    def select_rows(self, rows: IntArray) -> None:
        """Keep only ``rows`` of the times and columns. A repeated row repeats its id."""
        self.ids = self._get_ids()[rows]
        self.times = self.times[rows]
        self.columns = {name: values[rows] for name, values in self.columns.items()}

    def to_table(self) -> pa.Table:
        """Return the events. A category is named by its feature's initial and its code, such as ``r3``."""
        columns = {"id": self._get_ids(), "ts": pa.array(self.times, pa.timestamp("us", "UTC"))}
        for name, values in self.columns.items():
            if values.dtype.kind == "i":
                categories = pa.array([f"{name[0]}{code}" for code in range(values.max() + 1)])
                columns[name] = pa.DictionaryArray.from_arrays(values.astype(np.int32), categories)
            else:
                columns[name] = values
        return pa.table(columns)

    def _get_ids(self) -> IntArray:
        return np.arange(len(self.times)) if self.ids is None else self.ids

    def _compute_feature(self, base_name: str, latent: FloatArray) -> AnyArray:
        if base_name in _NUMERIC_TRANSFORMS:
            return _NUMERIC_TRANSFORMS[base_name](latent)
        weights = np.array(_CATEGORY_PROBABILITIES[base_name])
        if self.traffic_pattern == "rare_categories" and base_name in _ZIPF_RANK_LIMITS:
            weights = 1 / np.arange(1, _ZIPF_RANK_LIMITS[base_name]) ** 1.4
        return np.searchsorted(np.cumsum(weights / weights.sum())[:-1], ndtr(latent))


def generate_feature_stream(
    traffic_pattern: str, seed: int, days: float, per_day: int = 4000, feature_count: int = 20
) -> FeatureStream:
    """Generate the latents of a stationary stream with a mean of ``per_day`` events per day.

    Call ``compute_columns`` on the result, or pass it to ``FeatureChange.inject_into``. Beyond 20 features,
    the names repeat with a numeric suffix.
    """
    rng = np.random.default_rng([seed, TRAFFIC_PATTERNS.index(traffic_pattern)])
    base_names = [*_NUMERIC_TRANSFORMS, *_CATEGORY_PROBABILITIES]
    names = [f"{base_names[i % len(base_names)]}{i // len(base_names) or ''}" for i in range(feature_count)]
    names.append(_PREDICTION_LATENT)
    day = _sample_event_days(rng, days, per_day, is_seasonal=traffic_pattern == "seasonal")
    # Axes: [feature, event].
    values = rng.standard_normal((len(names), len(day)))
    match traffic_pattern:
        case "seasonal":
            _add_seasonality(rng, values, day)
        case "autocorrelated":
            _add_autocorrelation(rng, values)
        case "visitors":
            values = _mix_visitor_effects(rng, values)
        case "heavy_tails":
            _apply_heavy_tails(rng, values, names)
        case "office_hours":
            _add_office_hours(rng, values, names, day)
        case "bursts":
            values = _mix_burst_effects(rng, values)
    latents = dict(zip(names, values, strict=True))
    for source, target, correlation in _LATENT_CORRELATIONS:
        latents[target] = correlation * latents[source] + np.sqrt(1 - correlation**2) * latents[target]
    return FeatureStream(START_TIME + (day * DAY).astype(np.int64), latents, rng, traffic_pattern)


def _sample_event_days(rng: np.random.Generator, days: float, per_day: int, is_seasonal: bool) -> FloatArray:
    """Return sorted Poisson arrival times, in days since ``START_TIME``."""
    event_count = rng.poisson(days * per_day * (_SEASONAL_OVERSAMPLING if is_seasonal else 1))
    day = np.sort(rng.uniform(0, days, event_count))
    if not is_seasonal:
        return day
    relative_rate = (1 + 0.6 * np.sin(2 * np.pi * (day - 0.33))) * np.where(day % 7 >= 5, 0.75, 1.1)
    return day[rng.random(len(day)) < relative_rate / _SEASONAL_OVERSAMPLING]


def _add_seasonality(rng: np.random.Generator, values: FloatArray, day: FloatArray) -> None:
    """Add a daily cycle with two harmonics, and a weekend offset, to two of every three latents."""
    is_weekend = day % 7 >= 5
    for index in range(len(values)):
        if index % 3 == 2:
            continue
        amplitude = rng.uniform(0.2, 0.7)
        phase = rng.random()
        harmonic_amplitude = rng.uniform(0, 0.2)
        weekend_offset = rng.normal(0, 0.25)
        values[index] += (
            amplitude * np.sin(2 * np.pi * (day - phase))
            + harmonic_amplitude * np.sin(4 * np.pi * (day + phase))
            + weekend_offset * is_weekend
        )


def _add_autocorrelation(rng: np.random.Generator, values: FloatArray) -> None:
    """Mix each latent with an AR(1) process whose time constant is 10 to 500 events."""
    for index, latent in enumerate(values):
        coefficient = 1 - 1 / rng.choice([10, 100, 500])
        variance_fraction = rng.uniform(0.03, 0.3)
        innovations = rng.standard_normal(len(latent) + _AUTOREGRESSION_BURN_IN)
        process = lfilter([np.sqrt(1 - coefficient**2)], [1, -coefficient], innovations)
        process = process[_AUTOREGRESSION_BURN_IN:]
        values[index] = np.sqrt(1 - variance_fraction) * latent + np.sqrt(variance_fraction) * process


def _mix_visitor_effects(rng: np.random.Generator, values: FloatArray) -> FloatArray:
    """Draw half of each latent's variance per visitor. A visitor causes about 8 nearby events."""
    latent_count, event_count = values.shape
    visitor = np.cumsum(rng.random(event_count) < 1 / 8)
    visitor = visitor[np.argsort(np.arange(event_count) + rng.normal(0, 30, event_count))]
    return np.sqrt(0.5) * (values + rng.standard_normal((latent_count, visitor.max() + 1))[:, visitor])


def _mix_burst_effects(rng: np.random.Generator, values: FloatArray) -> FloatArray:
    """Draw half of each latent's variance per burst. Burst lengths are Pareto, up to 500 events."""
    event_count = values.shape[1]
    burst_lengths = np.minimum(1 + rng.pareto(1.5, event_count), 500).astype(int)
    burst = np.repeat(np.arange(event_count), burst_lengths)[:event_count]
    return np.sqrt(0.5) * (values + rng.standard_normal(values.shape)[:, burst])


def _apply_heavy_tails(rng: np.random.Generator, values: FloatArray, names: list[str]) -> None:
    """Convert some latents to Student's t with 2.5 degrees of freedom."""
    for index, name in enumerate(names):
        if name.startswith(_HEAVY_TAILED_FEATURES):
            scale = np.sqrt(rng.chisquare(2.5, values.shape[1]) / 2.5)
            values[index] = np.clip(values[index] / scale, -300, 300)


def _add_office_hours(
    rng: np.random.Generator, values: FloatArray, names: list[str], day: FloatArray
) -> None:
    """Add a step during weekday office hours to every other latent, including the segment field's."""
    is_office_hours = (np.abs(day % 1 - 0.54) < 0.17) & (day % 7 < 5)
    for index in range(0, len(names), 2):
        values[index] += is_office_hours * (1.0 if names[index] == "region" else rng.normal(0, 0.5))


# Modifies a stream in place, given the rows from the onset on.
type StreamTransform = Callable[[FeatureStream, IntArray], None]


@dataclass(frozen=True)
class FeatureChange:
    """A change to inject into a stream, and the diagnosis that is expected for it."""

    name: str
    expected_kind: str
    # The features that an incident may list first. Empty means any.
    expected_top_features: tuple[str, ...]
    transform_latents: StreamTransform | None = None
    transform_columns: StreamTransform | None = None
    traffic_pattern: str = "independent"
    expected_segment: str | None = None

    def inject_into(self, stream: FeatureStream, onset: int) -> FeatureStream:
        """Modify ``stream`` from the time ``onset`` on, compute its columns, and return it."""
        rows = np.flatnonzero(stream.times >= onset)
        if self.transform_latents:
            self.transform_latents(stream, rows)
        stream.compute_columns()
        if self.transform_columns:
            self.transform_columns(stream, rows)
        return stream


def _map_latent(
    name: str, function: Callable[[FloatArray, FeatureStream, IntArray], FloatArray]
) -> StreamTransform:
    def transform_stream(stream: FeatureStream, rows: IntArray) -> None:
        stream.latents[name][rows] = function(stream.latents[name][rows], stream, rows)

    return transform_stream


def _shift_latent(name: str, shift_sd: float) -> StreamTransform:
    return _map_latent(name, lambda z, *_: z + shift_sd)


def _map_column(
    name: str, function: Callable[[AnyArray], AnyArray | float], row_fraction: float = 1.0
) -> StreamTransform:
    def transform_stream(stream: FeatureStream, rows: IntArray) -> None:
        sampled_rows = _sample_rows(stream, rows, row_fraction)
        stream.columns[name][sampled_rows] = function(stream.columns[name][sampled_rows])

    return transform_stream


def _sample_rows(stream: FeatureStream, rows: IntArray, fraction: float) -> IntArray:
    return rows[stream.rng.random(len(rows)) < fraction]


def _add_small_shifts(stream: FeatureStream, rows: IntArray) -> None:
    for name in _SMALL_SHIFT_FEATURES:
        stream.latents[name][rows] += stream.rng.choice([-0.1, 0.1])


def _drop_rows(stream: FeatureStream, rows: IntArray) -> None:
    stream.select_rows(np.r_[: rows[0], _sample_rows(stream, rows, 0.4)])


def _duplicate_rows(stream: FeatureStream, rows: IntArray) -> None:
    stream.select_rows(np.sort(np.r_[: len(stream.times), _sample_rows(stream, rows, 0.15)]))


def _make_bimodal(latent: FloatArray, stream: FeatureStream, _rows: IntArray) -> FloatArray:
    """The mean and the variance are unchanged."""
    return 0.5 * latent + np.sqrt(0.75) * stream.rng.choice([-1, 1], len(latent))


def _resample_independently(latent: FloatArray, stream: FeatureStream, _rows: IntArray) -> FloatArray:
    return stream.rng.standard_normal(len(latent))


def _shift_last_region(latent: FloatArray, stream: FeatureStream, rows: IntArray) -> FloatArray:
    return latent + 0.5 * (ndtr(stream.latents["region"][rows]) >= 0.85)


def _add_linear_trend(latent: FloatArray, stream: FeatureStream, rows: IntArray) -> FloatArray:
    return latent + 0.1 * (stream.times[rows] - stream.times[rows[0]]) / DAY


def _make_column_fault(
    name: str,
    expected_kind: str,
    feature: str,
    function: Callable[[AnyArray], AnyArray | float],
    row_fraction: float = 1.0,
) -> FeatureChange:
    transform = _map_column(feature, function, row_fraction)
    return FeatureChange(name, expected_kind, (feature,), transform_columns=transform)


DRIFT_CHANGES = (
    FeatureChange("shift of 0.25", "covariate", ("height",), _shift_latent("height", 0.25)),
    FeatureChange("shift of 0.75", "covariate", ("income",), _shift_latent("income", 0.75)),
    FeatureChange("spread x 1.3", "covariate", ("load",), _map_latent("load", lambda z, *_: 1.3 * z)),
    FeatureChange("shape", "covariate", ("height",), _map_latent("height", _make_bimodal)),
    FeatureChange("category mix", "covariate", ("device",), _shift_latent("device", 0.3)),
    FeatureChange(
        "correlation", "covariate", ("income", "spend"), _map_latent("spend", _resample_independently)
    ),
    FeatureChange("many small shifts", "covariate", _SMALL_SHIFT_FEATURES, _add_small_shifts),
    FeatureChange(
        "one segment",
        "covariate",
        ("height",),
        _map_latent("height", _shift_last_region),
        expected_segment="region=r3",
    ),
    FeatureChange("gradual", "covariate", ("load",), _map_latent("load", _add_linear_trend)),
    FeatureChange(
        "under a cycle", "covariate", ("height",), _shift_latent("height", 0.3), traffic_pattern="seasonal"
    ),
    FeatureChange("prediction", "prediction", ("prediction",), _shift_latent(_PREDICTION_LATENT, 0.45)),
)
FAULT_CHANGES = (
    _make_column_fault("10% nulls", "data_quality", "income", lambda x: np.nan, 0.1),
    _make_column_fault("5% are -999", "data_quality", "age", lambda x: -999, 0.05),
    _make_column_fault("2% outliers", "data_quality", "load", lambda x: x * 40, 0.02),
    _make_column_fault("stuck", "data_quality", "score", lambda x: 655.0),
    _make_column_fault("20% filled in", "data_quality", "height", lambda x: 170.0, 0.2),
    FeatureChange("15% duplicates", "data_quality", (), transform_columns=_duplicate_rows),
    _make_column_fault("months to years", "schema", "tenure", lambda x: x / 12),
    _make_column_fault("new category", "schema", "channel", lambda x: 7, 0.05),
    _make_column_fault("vanished category", "schema", "device", lambda x: x % 2),
    FeatureChange("1% to 4%", "covariate", ("flagged",), _shift_latent("flagged", 0.575)),
    FeatureChange("traffic falls 60%", "volume", (), transform_columns=_drop_rows),
)
