"""The catalog of pipeline faults that ``backtest --inject`` and the real-traffic benchmark draw from.

A fault has a kind, which says what happens to a value, and a scope, which says in which rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial

import numpy as np
import pyarrow as pa

from streamdrift.arrays import BoolArray, FloatArray
from streamdrift.backtest.history import BacktestHistory
from streamdrift.events.batch import EventBatch
from streamdrift.events.column import Column
from streamdrift.events.redaction import redact_category
from streamdrift.events.schema import FeatureSpec
from streamdrift.incidents.formatting import format_number


class FaultKind(StrEnum):
    UNIT = "unit"
    OFFSET = "offset"
    NULLS = "nulls"
    DEFAULT = "default"
    ROUNDING = "rounding"
    FROZEN = "frozen"
    SWAP = "swap"
    MERGE = "merge"
    DEFAULT_CATEGORY = "default-category"
    OUTAGE = "outage"
    STALE = "stale"


class FaultScope(StrEnum):
    ALL = "all"
    SHARE = "share"
    SLICE = "slice"


@dataclass(frozen=True)
class FaultParameters:
    """The values from which a fault's parameters are drawn, uniformly."""

    # Months to years, kilograms to pounds, and dollars to cents.
    unit_factors: tuple[float, ...] = (1 / 12, 2.2, 100.0)
    offsets_sd: tuple[float, ...] = (-3.0, -2.0, -1.0, 1.0, 2.0, 3.0)
    row_shares: tuple[float, ...] = (0.15, 0.3, 0.5)
    # The bounds on a slice's share of the rows.
    min_slice_share: float = 0.05
    max_slice_share: float = 0.6
    # A numeric feature with at most this many distinct values is a code: it has slices, and no unit.
    max_code_cardinality: int = 10
    # An entity field has at least this many distinct values.
    min_entity_count: int = 5


FAULT_PARAMETERS = FaultParameters()

# From the events to the faulty column of each affected feature, for all rows.
type ColumnTransform = Callable[[EventBatch], dict[str, Column]]


@dataclass(frozen=True)
class RowSelection:
    """A random ``share`` of the rows, or of those in which ``slice_feature`` has ``slice_value``."""

    share: float = 1.0
    slice_feature: str | None = None
    slice_value: str = ""

    def select_rows(self, events: EventBatch, rng: np.random.Generator) -> BoolArray:
        is_selected = rng.random(len(events)) < self.share
        if self.slice_feature is None:
            return is_selected
        return is_selected & _match_category(events.get_feature(self.slice_feature), self.slice_value)

    def __str__(self) -> str:
        if self.slice_feature is not None:
            return f" where {self.slice_feature}={redact_category(self.slice_value)}"
        return f" in {self.share:.0%} of events" if self.share < 1 else ""


@dataclass(frozen=True)
class PipelineFault:
    """An ``InjectedChange``. ``features`` are those that an alert may name; none means a loss of volume."""

    features: tuple[str, ...]
    description: str
    transform: ColumnTransform | None  # None drops the selected rows
    selection: RowSelection = RowSelection()

    def apply(self, history: BacktestHistory, rng: np.random.Generator) -> BacktestHistory:
        events = history.events
        is_selected = self.selection.select_rows(events, rng)
        if self.transform is None:
            return replace(history, events=events.take(~is_selected))
        for name, faulty in self.transform(events).items():
            original = events.get_feature(name)
            is_replaced = is_selected & original.is_present()
            rows = np.arange(len(events)) + len(events) * is_replaced
            history = history.replace_feature(name, Column.concat([original, faulty]).take(rows))
        return history

    def __str__(self) -> str:
        return f"{self.description}{self.selection}"


def draw_fault(
    kind: FaultKind,
    scope: FaultScope,
    events: EventBatch,
    features: Sequence[FeatureSpec],
    rng: np.random.Generator,
) -> PipelineFault | None:
    """Return a random fault whose parameters suit ``events``, or ``None`` if no feature is suitable."""
    counts = {
        feature: len(events.get_feature(feature.name).to_categories().values)
        for feature in (features[index] for index in rng.permutation(len(features)))
        # A description quotes values.
        if feature.type in ("numeric", "categorical") and not feature.is_sensitive
    }
    parameters = FAULT_PARAMETERS
    measurements = [
        f.name for f, n in counts.items() if f.type == "numeric" and n > parameters.max_code_cardinality
    ]
    codes = [f.name for f, n in counts.items() if f.name not in measurements and n > 1]
    entities = [
        f.name for f, n in counts.items() if f.type == "categorical" and n >= parameters.min_entity_count
    ]

    fault = None
    match kind:
        case FaultKind.OUTAGE:
            fault = PipelineFault((), "no events", None)
        case FaultKind.NULLS if counts:
            fault = create_null_fault(next(iter(counts)).name)
        case FaultKind.MERGE | FaultKind.DEFAULT_CATEGORY if codes:
            fault = _draw_category_fault(kind, codes[0], events.get_feature(codes[0]), rng)
        case FaultKind.SWAP if len(measurements) > 1:
            fault = _create_swap(*measurements[:2])
        case FaultKind.FROZEN if measurements:
            fault = _create_stale_fault(measurements[0], None)
        case FaultKind.STALE if measurements and entities:
            fault = _create_stale_fault(measurements[0], entities[0])
        case FaultKind.UNIT | FaultKind.OFFSET | FaultKind.DEFAULT | FaultKind.ROUNDING if measurements:
            numbers = events.get_feature(measurements[0]).to_numbers()
            fault = _draw_numeric_fault(kind, measurements[0], numbers[np.isfinite(numbers)], rng)

    if fault is None or scope is FaultScope.ALL:
        return fault
    if scope is FaultScope.SHARE:
        return replace(fault, selection=RowSelection(float(rng.choice(parameters.row_shares))))
    for slice_feature in (name for name in codes if name not in fault.features):
        values, shares = _compute_category_shares(events.get_feature(slice_feature))
        is_eligible = (shares >= parameters.min_slice_share) & (shares <= parameters.max_slice_share)
        if is_eligible.any():
            selection = RowSelection(1.0, slice_feature, values[rng.choice(np.flatnonzero(is_eligible))])
            return replace(fault, features=fault.features or (slice_feature,), selection=selection)
    return None


def create_unit_fault(name: str, factor: float) -> PipelineFault:
    """Return the fault that multiplies the feature ``name`` by ``factor``."""
    return _create_numeric_fault(name, f"multiplied by {factor:.3g}", lambda numbers: numbers * factor)


def _create_numeric_fault(
    name: str, description: str, function: Callable[[FloatArray], FloatArray]
) -> PipelineFault:
    def transform(events: EventBatch) -> dict[str, Column]:
        return {name: Column.from_arrow(pa.array(function(events.get_feature(name).to_numbers())))}

    return PipelineFault((name,), f"{name} {description}", transform)


def _draw_numeric_fault(
    kind: FaultKind, name: str, values: FloatArray, rng: np.random.Generator
) -> PipelineFault:
    create_fault = partial(_create_numeric_fault, name)
    if kind is FaultKind.UNIT:
        return create_unit_fault(name, float(rng.choice(FAULT_PARAMETERS.unit_factors)))
    if kind is FaultKind.DEFAULT:
        default = float(rng.choice([0.0, -1.0, np.median(values), values.mean()]))
        return create_fault(
            f"set to {format_number(default)}", lambda numbers: np.full_like(numbers, default)
        )
    if kind is FaultKind.ROUNDING:
        step = 10.0 ** np.round(np.log10(values.std()))
        return create_fault(
            f"rounded to multiples of {step:g}", lambda numbers: np.round(numbers / step) * step
        )
    # The offset is a multiple of the values' typical step, so that their last digits do not reveal it.
    spacing = float(np.median(np.diff(np.unique(values))))
    spacing = 10.0 ** np.ceil(np.log10(spacing) - 1e-6)
    offset_sd = float(rng.choice(FAULT_PARAMETERS.offsets_sd))
    offset = np.sign(offset_sd) * max(round(abs(offset_sd) * values.std() / spacing), 1) * spacing
    return create_fault(f"offset by {format_number(offset)}", lambda numbers: numbers + offset)


def _draw_category_fault(
    kind: FaultKind, name: str, column: Column, rng: np.random.Generator
) -> PipelineFault:
    """Replace one category, or all, by another existing one. Both are drawn in proportion to their shares."""
    values, shares = _compute_category_shares(column)
    target, source = (values[index] for index in rng.choice(len(values), 2, False, shares / shares.sum()))
    target_row = column.take(np.flatnonzero(_match_category(column, target))[:1])

    def transform(events: EventBatch) -> dict[str, Column]:
        original = events.get_feature(name)
        is_replaced = _match_category(original, source) | (kind is FaultKind.DEFAULT_CATEGORY)
        rows = np.where(is_replaced, len(events), np.arange(len(events)))
        return {name: Column.concat([original, target_row]).take(rows)}

    action = f'"{redact_category(source)}" merged into' if kind is FaultKind.MERGE else "set to"
    return PipelineFault((name,), f'{name} {action} "{redact_category(target)}"', transform)


def create_null_fault(name: str) -> PipelineFault:
    """Return the fault that sets the feature ``name`` to null."""
    return PipelineFault(
        (name,), f"{name} null", lambda events: {name: Column.from_arrow(pa.nulls(len(events)))}
    )


def _create_swap(first: str, second: str) -> PipelineFault:
    return PipelineFault(
        (first, second),
        f"{first} swapped with {second}",
        lambda events: {first: events.get_feature(second), second: events.get_feature(first)},
    )


def _create_stale_fault(name: str, entity_feature: str | None) -> PipelineFault:
    """Repeat the first value of each entity, or of the whole stream if ``entity_feature`` is ``None``."""

    def transform(events: EventBatch) -> dict[str, Column]:
        column = events.get_feature(name)
        entities = events.get_feature(entity_feature).to_hashes() if entity_feature else np.zeros(len(events))
        valid_rows = np.flatnonzero(column.is_present())
        _, first_indices, entity_indices = np.unique(entities[valid_rows], True, True)
        donor_rows = np.arange(len(events))
        donor_rows[valid_rows] = valid_rows[first_indices[entity_indices]]
        return {name: column.take(donor_rows)}

    description = f"{name} stale per {entity_feature}" if entity_feature else f"{name} frozen"
    return PipelineFault((name,), description, transform)


def _compute_category_shares(column: Column) -> tuple[list[str], FloatArray]:
    """Return the distinct values, and each one's share of all rows."""
    categories = column.to_categories()
    counts = np.bincount(categories.codes[categories.codes >= 0], minlength=len(categories.values))
    return categories.values.to_pylist(), counts / len(column)


def _match_category(column: Column, value: str) -> BoolArray:
    categories = column.to_categories()
    return np.isin(
        categories.codes, np.flatnonzero(categories.values.to_numpy(zero_copy_only=False) == value)
    )
