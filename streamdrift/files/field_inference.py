"""Maps roles (id, time, prediction, label and so on) to the fields of a source, and infers its date order.

A path in the config takes priority. Other roles are inferred from conventional field names.
"""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from streamdrift.config import Config
from streamdrift.config.fields import FEATURES_PREFIX, FIELD_ROLES, FieldSettings
from streamdrift.errors import InputError
from streamdrift.events.batch import casefold_name
from streamdrift.events.column import Column
from streamdrift.events.decoder import EventDecoder
from streamdrift.events.roles import RoleMapper, StreamKind
from streamdrift.events.schema import is_timestamp_column, to_snake_case
from streamdrift.events.timestamps import AMBIGUOUS_TIME, DateOrder, infer_date_order, parse_timestamps
from streamdrift.files.sources import RecordSource

# Space-separated field names by role, in order of preference. A replay applies these and reports it.
UNAMBIGUOUS_ROLE_NAMES = {
    "id": "id event_id request_id prediction_id inference_id",
    "time": "ts timestamp event_time event_timestamp prediction_time label_time time datetime date index",
    "prediction": "prediction y_pred_proba y_proba y_prob pred_proba y_score y_pred y_hat",
    "label": "label target y_true ground_truth true_label",
    "model_version": "model_version",
    "weight": "sample_weight",
}
# Names that could also be features. Only ``init`` uses them, as proposals.
AMBIGUOUS_ROLE_NAMES = {
    "id": "uuid identifier transaction_id",
    "time": "created_at",
    "prediction": "predicted_probability pred predicted proba probability model_score score",
    "label": "y actual outcome class",
    "model_version": "model_id",
}
SAMPLE_ROW_COUNT = 2_000

# About the year 1990, in microseconds. Smaller numbers are not inferred to be epoch times.
_MIN_INFERRED_TIMESTAMP = 6.3e14
# The years 2000 and 2050 as spreadsheet serial dates, which count days from 1900.
_MIN_SERIAL_DATE = 36_526
_MAX_SERIAL_DATE = 54_789
_MAX_SUGGESTED_FIELDS = 6
# With this config, the decoder returns every field as a column.
_CONFIG_WITHOUT_ROLES = Config.model_validate({"fields": dict.fromkeys(FIELD_ROLES, "")})


@dataclass(frozen=True)
class FieldMapping:
    """The roles of one source's fields."""

    config: Config  # with the inferred paths and date order applied
    role_paths: dict[str, str]  # role -> field path, for the roles that the source has
    field_paths: tuple[str, ...]  # all fields in the sample
    notes: tuple[str, ...]  # for the user, on what was inferred

    @property
    def has_timestamps(self) -> bool:
        return "time" in self.role_paths


def read_sample_columns(source: RecordSource) -> dict[str, Column]:
    """Return all fields of the first records, by path. Raises ``InputError`` if none is readable."""
    block = next(filter(len, source.read_blocks()), None)
    if block is None:
        condition = " that match topics.filter" if source.record_filter else ""
        raise InputError(f"{source.name} holds no records{condition}")
    fields = block.take_first(SAMPLE_ROW_COUNT).collect_fields(EventDecoder(_CONFIG_WITHOUT_ROLES, "events"))
    if fields.rejection_causes and len(fields.rejection_causes) == fields.row_count:
        position = f"{block.position_prefix} {block.record_numbers[0]}"
        raise InputError(f"no record can be read: {position}: {fields.rejection_causes[0]}")
    return fields.build_columns()


def infer_role_path(role: str, columns: Mapping[str, Column], names_by_role: Mapping[str, str]) -> str | None:
    """Return the path in ``columns`` with the most preferred name for ``role``, or None.

    Fields nested in ``features`` are never selected, and a time field must contain timestamps.
    """
    paths = [path for path in columns if not path.startswith(FEATURES_PREFIX)]
    for name in names_by_role.get(role, "").split():
        for path in paths:
            if to_snake_case(path) == name and (role != "time" or contains_timestamps(columns[path])):
                return path
    return None


def contains_timestamps(column: Column) -> bool:
    """Return whether the values are dates, or numbers whose median is an epoch time after 1990."""
    times = parse_timestamps(column, None)[column.is_present()]
    return is_timestamp_column(column) or (
        len(times) > 0 and bool(np.median(times) > _MIN_INFERRED_TIMESTAMP)
    )


def resolve_fields(
    source: RecordSource, config: Config, stream: StreamKind, required_roles: Iterable[str] = ()
) -> FieldMapping:
    """Match the roles in ``config`` with the fields of ``source``.

    Raises ``InputError`` if ``config`` sets a non-default path for one of ``required_roles`` and the source
    lacks it, or if a label source lacks an id or a label. Other missing roles are inferred by name.
    """
    columns = read_sample_columns(source)
    existing_paths = {casefold_name(prefix) for path in columns for prefix in _list_path_prefixes(path)}
    configured_paths = RoleMapper(config, stream).role_paths
    fields = config.fields
    assigned_names = (*fields.ignore, *fields.segments, *fields.types, *configured_paths.values())
    assigned_paths = set(map(casefold_name, assigned_names))
    unassigned_columns = {
        path: column for path, column in columns.items() if casefold_name(path) not in assigned_paths
    }

    role_paths = {}
    notes = []
    overrides: dict[str, str | None] = {}
    for role, path in configured_paths.items():
        key = f"label_{role}" if stream == "labels" and role in ("id", "time") else role
        if casefold_name(path) in existing_paths:
            role_paths[role] = path
        elif role in required_roles and getattr(fields, key) != getattr(FieldSettings(), key):
            raise InputError(format_missing_field_error(source, key, path, columns))
        elif (role == "time" or config.allows_role_inference) and (
            inferred_path := infer_role_path(role, unassigned_columns, UNAMBIGUOUS_ROLE_NAMES)
        ):
            role_paths[role] = inferred_path
            overrides[key] = inferred_path
            role_name = role.replace("_", " ")
            notes.append(f'{source.name}: reading "{inferred_path}" as the {role_name} (fields.{key}).')

    if "weight" in role_paths and "weight" not in fields.model_fields_set | overrides.keys():
        notes.append(
            f'{source.name}: reading "weight" as a sample weight. For a feature, set fields.weight = "".'
        )
    if stream == "labels":
        for role in ("id", "label"):
            if role not in role_paths:
                path = configured_paths.get(role, "")
                raise InputError(format_missing_field_error(source, role, path, columns))
    elif "time" not in role_paths:
        notes.append(_describe_missing_time(source, unassigned_columns))
    if "time" in role_paths:
        overrides["date_order"] = resolve_date_order(source, [role_paths["time"]], columns, fields.date_order)
    return FieldMapping(
        config.with_overrides("fields", **overrides), role_paths, tuple(columns), tuple(notes)
    )


def _list_path_prefixes(path: str) -> list[str]:
    """Return ``["a", "a.b"]`` for ``"a.b"``. A role may refer to an object, such as class probabilities."""
    return [path[:end] for end, character in enumerate(f"{path}.") if character == "."]


def _describe_missing_time(source: RecordSource, unassigned_columns: Mapping[str, Column]) -> str:
    date_paths = [path for path, column in unassigned_columns.items() if is_timestamp_column(column)]
    advice = f' If "{date_paths[0]}" is the time of the event, set fields.time to it.' if date_paths else ""
    return f"{source.name} has no time, so its rows are taken in order, one a second.{advice}"


def format_missing_field_error(source: RecordSource, key: str, path: str, field_paths: Iterable[str]) -> str:
    """Return the message for a ``path``, set by ``fields.<key>``, that is not among ``field_paths``."""
    suggestions = difflib.get_close_matches(path, list(field_paths), n=_MAX_SUGGESTED_FIELDS, cutoff=0)
    return f'{source.name} has no field "{path}" (fields.{key}); the nearest are {", ".join(suggestions)}'


def resolve_date_order(
    source: RecordSource,
    paths: Iterable[str],
    sample_columns: Mapping[str, Column],
    configured_order: DateOrder,
) -> DateOrder:
    """Return the order of day and month in the fields at ``paths``, or None if no date depends on it.

    If there is no ``configured_order`` and the sample has dates such as 01/02/2025, ``source`` is scanned
    until a date determines the order. Raises ``InputError`` if none does.
    """
    date_paths = set(map(casefold_name, paths))
    for path, column in sample_columns.items():
        if casefold_name(path) in date_paths:
            _check_serial_dates(source, path, column)
    if configured_order:
        return configured_order
    sample_dates = _list_order_dependent_dates(sample_columns, date_paths)
    if not sample_dates:
        return configured_order
    decoder = EventDecoder(_CONFIG_WITHOUT_ROLES, "events")
    for block in source.read_blocks():
        for date in _list_order_dependent_dates(block.collect_fields(decoder).build_columns(), date_paths):
            if order := infer_date_order(date):
                return order
    raise InputError(
        f'in {source.name}, dates such as "{sample_dates[0]}" may have the day or the month first; '
        'set fields.date_order to "dmy" or "mdy"'
    )


def _list_order_dependent_dates(columns: Mapping[str, Column], date_paths: set[str]) -> list[str]:
    """Return the distinct values at the case-folded ``date_paths`` that need a date order to be parsed."""
    dates = []
    for path, column in columns.items():
        if casefold_name(path) in date_paths:
            ambiguous_rows = np.flatnonzero(parse_timestamps(column, None) == AMBIGUOUS_TIME)
            dates += column.take(ambiguous_rows).to_categories().values.to_pylist()
    return dates


def _check_serial_dates(source: RecordSource, path: str, column: Column) -> None:
    """Raise ``InputError`` for spreadsheet serial dates. As epoch seconds they would all be 1970-01-01."""
    numbers = column.to_numbers()[column.is_present()]
    if len(numbers) and ((numbers > _MIN_SERIAL_DATE) & (numbers < _MAX_SERIAL_DATE)).all():
        raise InputError(
            f'in {source.name}, "{path}" holds spreadsheet serial dates, such as {numbers[0]:g}; '
            "format the column as a date and time, and save it again"
        )
