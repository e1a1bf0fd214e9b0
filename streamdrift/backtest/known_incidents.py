"""Reads the ``--incidents`` file: the real incidents that the user knows to be in the history."""

from collections.abc import Mapping
from dataclasses import dataclass

from streamdrift.config import Config
from streamdrift.errors import InputError
from streamdrift.events.batch import casefold_name
from streamdrift.events.column import Column
from streamdrift.events.timestamps import AMBIGUOUS_TIME, MISSING_TIME, parse_timestamps
from streamdrift.files.field_inference import read_sample_columns, resolve_date_order
from streamdrift.files.sources import RecordSource

MAX_KNOWN_INCIDENTS = 1000

_COLUMN_ALIASES = {"from": "start", "onset": "start", "to": "end"}


@dataclass(frozen=True)
class KnownIncident:
    name: str
    start_time: int
    end_time: int  # equals ``start_time`` if the file has no end for it
    feature: str | None  # if set, only an alert that names this feature detects the incident


def read_known_incidents(path: str, config: Config) -> list[KnownIncident]:
    """Read one incident per row. ``start`` is required; ``end``, ``name`` and ``feature`` are optional."""
    source = RecordSource(path, config.files)
    columns_by_header = read_sample_columns(source)
    keys_by_header = {header: _normalize_header(header) for header in columns_by_header}
    columns = {key: columns_by_header[header] for header, key in keys_by_header.items()}
    if "start" not in columns:
        raise InputError(
            f'{path} has no column "start", only {", ".join(columns_by_header)}; '
            'rename the column of onset times to "start"'
        )
    if len(columns["start"]) > MAX_KNOWN_INCIDENTS:
        raise InputError(f"{path} lists over {MAX_KNOWN_INCIDENTS:,} incidents; backtest a shorter period")
    time_headers = [header for header, key in keys_by_header.items() if key in ("start", "end")]
    date_order = resolve_date_order(source, time_headers, columns_by_header, config.fields.date_order)

    def parse_times(key: str, *, is_required: bool) -> list[int]:
        column = _get_column(columns, key)
        times = parse_timestamps(column, date_order).tolist()
        for row, time in enumerate(times):
            # All sentinels for unparsed values are at or below AMBIGUOUS_TIME.
            if time <= AMBIGUOUS_TIME and (is_required or time != MISSING_TIME):
                raise InputError(
                    f"{path}, incident {row + 1}: the {key} {column.get_value(row)!r} is an invalid or "
                    "ambiguous time; write it like 2025-04-02 or 2025-04-02T10:16:00Z"
                )
        return times

    rows = zip(
        parse_times("start", is_required=True),
        parse_times("end", is_required=False),
        _to_strings(_get_column(columns, "name")),
        _to_strings(_get_column(columns, "feature")),
        strict=True,
    )
    incidents = []
    for row_number, (start_time, end_time, name, feature) in enumerate(rows, start=1):
        if MISSING_TIME < end_time < start_time:
            raise InputError(f"{path}, incident {row_number}: it ends before it starts")
        incidents.append(
            KnownIncident(name or f"incident {row_number}", start_time, max(start_time, end_time), feature)
        )
    return incidents


def _normalize_header(header: str) -> str:
    key = casefold_name(header)
    return _COLUMN_ALIASES.get(key, key)


def _get_column(columns: Mapping[str, Column], key: str) -> Column:
    """Return the column ``key``, or a column without values if the file has none."""
    return columns.get(key, Column(len(columns["start"])))


def _to_strings(column: Column) -> list[str | None]:
    categories = column.to_categories()
    return [categories.values[code].as_py() if code >= 0 else None for code in categories.codes.tolist()]
