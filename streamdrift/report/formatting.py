"""Formats times, text and numbers for display, in the terminal and in the HTML reports."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from streamdrift.times import SECOND, format_duration, parse_time, to_datetime

_MICROSECONDS_PER_MILLISECOND = 1000


@dataclass(frozen=True)
class TimeFormatter:
    """Formats times, each in microseconds or as an RFC 3339 string, and durations.

    Input without timestamps is processed at one row per second, so its times are displayed as row numbers.
    """

    has_timestamps: bool = True

    @staticmethod
    def from_summary(summary: Mapping[str, Any]) -> TimeFormatter:
        """Return the formatter for the contents of a summary.json."""
        return TimeFormatter(summary.get("timed", True))

    def format_time(self, time: str | int) -> str:
        """Return ``time`` in UTC to the minute, or its row number."""
        time = to_epoch_microseconds(time)
        return f"{to_datetime(time):%Y-%m-%d %H:%M}" if self.has_timestamps else f"row {time // SECOND:,}"

    def format_span(self, duration: int) -> str:
        return format_duration(duration) if self.has_timestamps else f"{duration / SECOND:,.0f} rows"

    def to_axis_position(self, time: str | int) -> float:
        """Convert a time or a duration to the unit of a chart's x-axis: milliseconds, or rows."""
        axis_unit = _MICROSECONDS_PER_MILLISECOND if self.has_timestamps else SECOND
        return to_epoch_microseconds(time) / axis_unit


def to_epoch_microseconds(time: str | int) -> int:
    return parse_time(time) if isinstance(time, str) else time


def escape_unprintable(text: str) -> str:
    """Replace unprintable characters, such as ANSI and bidirectional controls, with backslash escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def truncate_middle(text: str, max_length: int) -> str:
    """Escape ``text``, and elide its middle to fit ``max_length``. Long names often differ at their ends."""
    text = escape_unprintable(text)
    if len(text) <= max_length:
        return text
    half_length = max_length // 2
    return f"{text[:half_length]}…{text[-(half_length - 1) :]}"


def format_display_number(value: float | None) -> str:
    """Return three significant digits, or an integer from 100 up. ``None`` and NaN are shown as a dash."""
    if value is None or math.isnan(value):
        return "\N{EN DASH}"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e15 else f"{value:.3g}"
