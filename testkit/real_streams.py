"""The timed public streams, with a simple model's predictions, and schedules of injected faults."""

import zlib
from dataclasses import dataclass
from itertools import cycle, product

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.ensemble import HistGradientBoostingRegressor

from streamdrift.arrays import FloatArray
from streamdrift.backtest.fault_catalog import FaultKind, FaultScope, PipelineFault, draw_fault
from streamdrift.backtest.history import BacktestHistory
from streamdrift.events.batch import EventBatch
from streamdrift.events.column import Column
from streamdrift.events.schema import FeatureSpec
from streamdrift.times import DAY, MINUTE, parse_time
from testkit.public_data import DATA_DIRECTORY

REFERENCE_DURATION = 28 * DAY
FAULT_DURATION = 2 * DAY
# One fault starts in each interval of this length, at a random time in its first part.
_FAULT_INTERVAL = 10 * DAY
_ONSET_JITTER = 4 * DAY
# A fault is used only if it changes this share of all events, or of its slice's events.
MIN_CHANGED_SHARE = 0.1
_MIN_CHANGED_SLICE_SHARE = 0.5
_MIN_SLICE_SHARE = 0.05
_MAX_DRAWS = 12
_MAX_CONTEXT_ROWS = 5000
_MAX_TRAINING_ROWS = 20_000


@dataclass(frozen=True)
class StreamDefinition:
    dataset: str
    time_field: str | None  # None for a row every 30 minutes from ``start``
    label_field: str
    start: str
    end: str
    # Leaks of the label, and clocks.
    dropped_fields: tuple[str, ...] = ()
    # Numbers that identify something.
    id_fields: tuple[str, ...] = ()


STREAM_DEFINITIONS = {
    "taxi": StreamDefinition(
        "nyc_green_taxi_2020",
        "timestamp",
        "tip_amount",
        "2020-03-01",
        "2021-01-01",
        ("file_month", "total_amount", "lpep_dropoff_datetime", "ehail_fee"),
        ("VendorID", "RatecodeID", "PULocationID", "DOLocationID"),
    ),
    "beijing_air": StreamDefinition("beijing_air", "ts", "PM25", "2014-03-01", "2015-04-01"),
    "hotel_bookings": StreamDefinition(
        "hotel_bookings",
        "ts",
        "is_canceled",
        "2016-03-01",
        "2017-04-01",
        (
            *("reservation_status", "reservation_status_date", "assigned_room_type", "booking_date"),
            *(f"arrival_date_{part}" for part in ("year", "month", "week_number", "day_of_month")),
        ),
    ),
    "bike_sharing": StreamDefinition(
        "bike_sharing",
        "timestamp",
        "cnt",
        "2011-01-01",
        "2013-01-01",
        ("instant", "dteday", "season", "yr", "mnth", "casual", "registered"),
    ),
    "elec2": StreamDefinition("elec2", None, "label", "1996-05-07", "1997-07-01", ("date",)),
    "online_retail": StreamDefinition(
        "online_retail", "ts", "is_cancelled", "2010-12-01", "2011-12-10", ("InvoiceNo",), ("CustomerID",)
    ),
    "metro_traffic": StreamDefinition(
        "metro_traffic", "timestamp", "traffic_volume", "2013-07-01", "2014-08-08"
    ),
}


@dataclass(frozen=True)
class InjectedFault:
    kind: FaultKind
    scope: FaultScope
    fault: PipelineFault
    onset: int  # the time of the first changed event, in microseconds
    end_time: int
    changed_share: float  # of the events from the onset to the end


def load_stream(definition: StreamDefinition) -> pd.DataFrame:
    """Return ``ts`` in microseconds, ``label``, and the features as floats or strings, in time order."""
    frame = pd.read_parquet(DATA_DIRECTORY / f"{definition.dataset}.parquet")
    start_time = parse_time(definition.start)
    if definition.time_field:
        times = pd.to_datetime(frame.pop(definition.time_field), utc=True).dt.as_unit("us").astype("int64")
    else:
        times = start_time + 30 * MINUTE * np.arange(len(frame))
    labels = frame.pop(definition.label_field)
    frame = frame.drop(columns=list(definition.dropped_fields))
    if "Quantity" in frame:
        frame["Quantity"] = frame["Quantity"].abs()  # its sign leaks the label
    frame = frame.astype(dict.fromkeys(frame.select_dtypes("number"), float))
    frame["ts"] = times
    frame["label"] = labels if pd.api.types.is_numeric_dtype(labels) else (labels == "UP").astype(int)
    frame = frame[(frame.ts >= start_time) & (frame.ts < parse_time(definition.end))]
    return frame.sort_values("ts", kind="stable", ignore_index=True)


def list_features(frame: pd.DataFrame, definition: StreamDefinition) -> list[FeatureSpec]:
    numeric_names = set(frame.select_dtypes("number")) - set(definition.id_fields)
    names = frame.columns.drop(["ts", "label"])
    return [FeatureSpec(name, "numeric" if name in numeric_names else "categorical") for name in names]


def predict_labels(training_frame: pd.DataFrame, frame: pd.DataFrame) -> FloatArray:
    """Return predictions for ``frame``, from boosted trees on the first 28 days of ``training_frame``."""
    training = training_frame[training_frame.ts < training_frame.ts.iloc[0] + REFERENCE_DURATION]
    training = training.dropna(subset="label")
    training = training.sample(min(len(training), _MAX_TRAINING_ROWS), random_state=0)
    names = [name for name in frame.columns.drop(["ts", "label"]) if training[name].nunique() > 1]

    def encode_features(rows: pd.DataFrame) -> FloatArray:
        """A string is encoded as its count in the training rows."""
        columns = [
            rows[name] if rows[name].dtype == float else rows[name].map(training[name].value_counts())
            for name in names
        ]
        return np.column_stack([column.to_numpy(float, na_value=np.nan) for column in columns])

    model = HistGradientBoostingRegressor(learning_rate=0.2, max_iter=15, max_depth=4, early_stopping=False)
    predictions: FloatArray = model.fit(encode_features(training), training.label).predict(
        encode_features(frame)
    )
    return predictions.clip(0.001, 0.999) if training.label.nunique() == 2 else predictions


def inject_faults(
    frame: pd.DataFrame, definition: StreamDefinition, seed: int
) -> tuple[pd.DataFrame, list[InjectedFault]]:
    """Return ``frame`` with a fault every ten days after the reference, of each kind and scope in turn."""
    rng = np.random.default_rng([seed, zlib.crc32(definition.dataset.encode())])
    features = list_features(frame, definition)
    combinations = list(product(FaultKind, FaultScope))
    pending = cycle([combinations[index] for index in rng.permutation(len(combinations))])
    times = frame.ts.to_numpy()
    parts = []
    faults = []
    next_row = 0
    for interval_start in range(
        times[0] + REFERENCE_DURATION + DAY, times[-1] - _ONSET_JITTER - FAULT_DURATION, _FAULT_INTERVAL
    ):
        start_row = int(np.searchsorted(times, interval_start + rng.integers(_ONSET_JITTER)))
        if times[start_row] >= interval_start + _FAULT_INTERVAL - 2 * FAULT_DURATION:
            continue  # a gap in the stream
        end_row = int(np.searchsorted(times, times[start_row] + FAULT_DURATION))
        context = frame.iloc[np.searchsorted(times, times[start_row] - REFERENCE_DURATION) : start_row]
        context = context.sample(min(len(context), _MAX_CONTEXT_ROWS), random_state=seed)
        context_events = _to_events(context)
        for _ in combinations:
            kind, scope = next(pending)
            if result := _try_inject(
                kind, scope, frame.iloc[start_row:end_row], context_events, features, rng
            ):
                parts += [frame.iloc[next_row:start_row], result[0]]
                faults.append(result[1])
                next_row = end_row
                break
    return pd.concat([*parts, frame.iloc[next_row:]], ignore_index=True), faults


def _try_inject(
    kind: FaultKind,
    scope: FaultScope,
    rows: pd.DataFrame,
    context_events: EventBatch,
    features: list[FeatureSpec],
    rng: np.random.Generator,
) -> tuple[pd.DataFrame, InjectedFault] | None:
    """Draw faults until one changes enough of ``rows``."""
    events = _to_events(rows)
    for _ in range(_MAX_DRAWS):
        fault = draw_fault(kind, scope, context_events, features, rng)
        if fault is None:
            return None
        faulty_events = fault.apply(BacktestHistory(events, events.slice(0, 0)), rng).events
        kept_rows = faulty_events.id.astype(np.int64)
        faulty_rows = rows.iloc[kept_rows].copy()
        is_changed = ~np.isin(np.arange(len(rows)), kept_rows)
        for name in fault.features if fault.transform else ():
            column = faulty_events.get_feature(name)
            is_changed |= column.to_hashes() != events.get_feature(name).to_hashes()
            faulty_rows[name] = _to_series(column, rows[name])
        if scope is FaultScope.SLICE:
            slice_share = fault.selection.select_rows(events, rng).mean()
            is_usable = _MIN_SLICE_SHARE <= slice_share < 1
            is_usable &= is_changed.mean() >= _MIN_CHANGED_SLICE_SHARE * slice_share
        else:
            is_usable = is_changed.mean() >= MIN_CHANGED_SHARE
        if is_usable:
            onset = int(events.time[is_changed.argmax()])
            end_time = int(events.time[0]) + FAULT_DURATION
            return faulty_rows, InjectedFault(kind, scope, fault, onset, end_time, float(is_changed.mean()))
    return None


def _to_events(rows: pd.DataFrame) -> EventBatch:
    """Convert ``rows`` to a batch whose ids are the row indices."""
    columns = {name: Column.from_arrow(pa.array(rows[name])) for name in rows.columns.drop(["ts", "label"])}
    return EventBatch(rows.ts.to_numpy(), np.arange(len(rows), dtype=np.uint64), columns)


def _to_series(column: Column, original: pd.Series) -> pd.Series:
    """Convert ``column`` to the type and index of ``original``."""
    if original.dtype == float:
        return pd.Series(column.to_numbers(), original.index)
    categories = column.to_categories()
    values = categories.values.take(pa.array(categories.codes, mask=categories.codes < 0))
    return pd.Series(values.to_pylist(), original.index, original.dtype)
