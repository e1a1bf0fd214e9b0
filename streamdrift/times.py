"""Times and durations. In the core both are integer microseconds; times count from 1970 UTC."""

import re
from datetime import UTC, datetime, timedelta

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY

# Sentinels before and after every real time. A duration can be added to them without overflowing int64.
MIN_TIMESTAMP = -(2**62)
MAX_TIMESTAMP = 2**62

_MAX_DURATION = 365_000 * DAY  # a real time plus this is still a valid datetime
_MAX_ROW_NUMBER_TIME = 1000 * DAY  # a later time is a real timestamp, not a row number
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECONDS_BY_UNIT = {"ms": 1000, "s": SECOND, "m": MINUTE, "h": HOUR, "d": DAY, "w": WEEK}
_DURATION_PATTERN = re.compile(
    r"(\d+(?:\.\d+)?)\s*(ms|s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?|w(?:eeks?)?)"
)


def parse_duration(text: str) -> int:
    """Return the microseconds in text such as ``90s``, ``1.5h`` or ``30 days``, or raise ``ValueError``."""
    match = _DURATION_PATTERN.fullmatch(text.strip().lower())
    if not match:
        raise ValueError(f'{text!r} is not a duration; write a number and a unit, such as "90s" or "30d"')
    unit = match[2] if match[2] == "ms" else match[2][0]
    duration = float(match[1]) * _MICROSECONDS_BY_UNIT[unit]
    if duration > _MAX_DURATION:
        raise ValueError(f'{text!r} is too long; write at most 1,000 years, which is "365000d"')
    return round(duration)


def format_duration(duration: int) -> str:
    """Format a duration in the largest unit that it holds twice, such as ``36 s`` or ``2.5 days``."""
    for unit, unit_name in ((DAY, "days"), (HOUR, "h"), (MINUTE, "min")):
        if duration >= 2 * unit:
            return f"{round(duration / unit, 1):g} {unit_name}"
    return f"{round(duration / SECOND, 1):g} s"


def from_datetime(value: datetime) -> int:
    """Return the microseconds since the epoch. A naive datetime is taken as UTC."""
    if value.tzinfo is None:
        value = value.replace(tzinfo=UTC)
    return (value - _EPOCH) // timedelta(microseconds=1)


def to_datetime(time: int) -> datetime:
    """Return ``time`` as an aware datetime in UTC."""
    return _EPOCH + timedelta(microseconds=int(time))


def parse_time(text: str) -> int:
    """Parse an ISO 8601 date or time from a config or the command line, or raise ``ValueError``."""
    try:
        return from_datetime(datetime.fromisoformat(text.strip()))
    except ValueError:
        raise ValueError(
            f"{text!r} is not a time; write it like 2025-04-02 or 2025-04-02T10:16:00Z"
        ) from None


def format_time(time: int) -> str:
    """Format ``time`` as RFC 3339, in UTC."""
    return to_datetime(time).isoformat().replace("+00:00", "Z")


def format_optional_time(time: int | None) -> str | None:
    """Return ``format_time(time)``, or ``None`` for ``None``."""
    return None if time is None else format_time(time)


def format_display_time(time: int, has_timestamps: bool = True) -> str:
    """Format ``time`` to the minute for display, or as a row number for a file without timestamps.

    Such a file is numbered at one row per second from the epoch.
    """
    if not has_timestamps and 0 <= time < _MAX_ROW_NUMBER_TIME:
        return f"row {time // SECOND:,}"
    return to_datetime(time).strftime("%Y-%m-%d %H:%M UTC")
