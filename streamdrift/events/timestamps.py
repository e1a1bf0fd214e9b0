"""Parses event times into integer microseconds since the Unix epoch. A time without a zone is UTC.

=====================================  ==================================================================
input                                  parser
=====================================  ==================================================================
Arrow timestamps, epoch numbers        NumPy, vectorized
common ISO 8601 forms                  Arrow's cast, vectorized
other ISO 8601 forms                   ``datetime.fromisoformat``, once per distinct string
other strings (``2 Apr 2025 22:16``)   dateutil, once per distinct date and once per distinct hour and zone
=====================================  ==================================================================
"""

import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser as dateutil_parser

from streamdrift.arrays import AnyArray, IntArray
from streamdrift.events.column import Column
from streamdrift.events.conversion import NULL_STRINGS, NUMBER_PATTERN, is_null, to_numpy_mask
from streamdrift.times import MIN_TIMESTAMP, MINUTE, SECOND, from_datetime

type DateOrder = Literal["dmy", "mdy"] | None

# Sentinels, in ascending order. Every valid timestamp is greater than AMBIGUOUS_TIME.
MISSING_TIME = MIN_TIMESTAMP
UNPARSABLE_TIME = MIN_TIMESTAMP + 1
AMBIGUOUS_TIME = MIN_TIMESTAMP + 2  # a date such as 01/02/2025, without a date order

# Years 1000 to 9000, so that adding any window or horizon still yields a date that can be formatted.
_VALID_RANGE_START = from_datetime(datetime(1000, 1, 1))
_VALID_RANGE_END = from_datetime(datetime(9000, 1, 1))

# The magnitude of an epoch number determines its unit: 1e11 is the year 5138 in seconds, and 1973 in
# milliseconds. Numbers from the last bound up are nanoseconds.
_MAX_EPOCH_SECONDS = 1e11
_MAX_EPOCH_MILLISECONDS = 1e14
_MAX_EPOCH_MICROSECONDS = 1e17
_MICROSECONDS_PER_UNIT = {"s": 10**6, "ms": 10**3, "us": 1}

_MAX_STRING_LENGTH = 80
_INT64_PATTERN = r"^-?\d{1,18}$|^[1-8]\d{18}$"
_ISO_CAST_TYPES = tuple(pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in ("UTC", None))
# With and without a zone: one Arrow cast cannot parse both.
_COMMON_ISO_PATTERNS = tuple(
    rf"^\d{{4}}-[01]\d-[0-3]\d[T ][0-2]\d:[0-5]\d:[0-5]\d(\.\d{{1,9}})?{zone}$"
    for zone in (r"(Z|[+-]\d\d:\d\d)", "")
)

# Splits a lowercase string into parts that repeat across rows, because dateutil is too slow to call per
# row. It also keeps from dateutil the strings that it would misread: it takes the product code "AD250402"
# for a date, and inverts the sign of "GMT+01:00".
_DATE_FIELD_PATTERN = r"(?:\d{1,4}(?:st|nd|rd|th)?|[a-z]{3,9})"
_DATE_TIME_PATTERN = re.compile(
    rf"""(?P<date>(?:[a-z]+,?\s+)?  # the weekday
        {_DATE_FIELD_PATTERN} (?P<separator>[-/.\s])\s* {_DATE_FIELD_PATTERN} [-/.,\s]+ \d{{1,4}})
    (?:(?:,?\s+(?:at\s+)?|t)
        (?P<hour>\d\d?) [:.](?P<minute>[0-5]\d) (?:[:.](?P<second>[0-5]\d) (?:[.,](?P<fraction>\d+))?)?
        \s*(?P<meridiem>[ap]m)? \s*(?:z|utc|gmt)? \s*(?P<utc_offset>[+-]\d\d(?::?\d\d)?)? (?:\s*utc)?)?""",
    re.VERBOSE | re.ASCII,
)
_DATE_CACHE_SIZE = 2**16  # 179 years of days
_HOUR_CACHE_SIZE = 2**11  # 24 hours for each of 85 UTC offsets
_EPOCH = datetime(1970, 1, 1)


class _ParserInfo(dateutil_parser.parserinfo):  # type: ignore[misc]
    """Makes dateutil independent of the current year, and matches names by their first three letters."""

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """Expand a two-digit year as POSIX does, to 1969 through 2068."""
        if year >= 100:
            return year
        return year + (1900 if year >= 69 else 2000)

    def month(self, name: str) -> int | None:
        return super().month(name[:3])

    def weekday(self, name: str) -> int | None:
        return super().weekday(name[:3])


_PARSER_INFO = _ParserInfo()
_PARSER = dateutil_parser.parser(_PARSER_INFO)


def parse_timestamps(column: Column, date_order: DateOrder) -> IntArray:
    """Return each row's timestamp, or MISSING_TIME, UNPARSABLE_TIME or AMBIGUOUS_TIME.

    ``date_order`` applies to numeric dates whose year is last, such as 01/02/2025.
    """
    return column.map_chunks(lambda array: _parse_array(array, date_order), MISSING_TIME)


def infer_date_order(text: str) -> DateOrder:
    """Return the only order in which ``text`` is valid ("dmy" for 13/02/2025), or None if both or neither."""
    is_valid_day_first = _parse_string(text, "dmy") > AMBIGUOUS_TIME
    is_valid_month_first = _parse_string(text, "mdy") > AMBIGUOUS_TIME
    if is_valid_day_first == is_valid_month_first:
        return None
    return "dmy" if is_valid_day_first else "mdy"


def _parse_array(array: pa.Array, date_order: DateOrder) -> IntArray:
    if pa.types.is_string(array.type):
        return _parse_string_array(array, date_order)
    if pa.types.is_timestamp(array.type):
        timestamps = _convert_arrow_timestamps(array)
    elif pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
        timestamps = _convert_epoch_numbers(array.fill_null(0).to_numpy())
    else:
        timestamps = np.full(len(array), UNPARSABLE_TIME)
    return np.where(is_null(array), MISSING_TIME, timestamps)


def _mask_out_of_range(timestamps: IntArray) -> IntArray:
    is_in_range = (timestamps >= _VALID_RANGE_START) & (timestamps < _VALID_RANGE_END)
    return np.where(is_in_range, timestamps, UNPARSABLE_TIME)


def _convert_arrow_timestamps(array: pa.Array) -> IntArray:
    ticks = array.cast(pa.int64()).fill_null(0).to_numpy()
    if array.type.unit == "ns":
        return _mask_out_of_range(ticks // 1000)
    scale = _MICROSECONDS_PER_UNIT[array.type.unit]
    # Clipping prevents an int64 overflow in the multiplication.
    return _mask_out_of_range(ticks.clip(MIN_TIMESTAMP // scale, -MIN_TIMESTAMP // scale) * scale)


def _convert_epoch_numbers(numbers: AnyArray) -> IntArray:
    """Convert epoch seconds, milliseconds, microseconds or nanoseconds, and YYYYMMDD[hhmmss] numbers."""
    magnitudes = np.abs(numbers.astype(np.float64))
    fits_int64 = magnitudes < 2.0**63
    numbers = np.where(fits_int64, numbers, 0)
    integers = numbers.astype(np.int64)
    scales = np.select(
        [magnitudes < _MAX_EPOCH_SECONDS, magnitudes < _MAX_EPOCH_MILLISECONDS], [10**6, 10**3], 1
    )
    scaled = integers * scales + np.rint((numbers - integers) * scales).astype(int)
    timestamps = np.where(magnitudes < _MAX_EPOCH_MICROSECONDS, scaled, integers // 1000)

    # 20250402 and 20250402101600 are dates: as epoch numbers they would be in 1970 and 2611.
    is_compact_date = (numbers == integers) & (((integers // 10**6) == 20) | ((integers // 10**12) == 20))
    if is_compact_date.any():
        distinct, inverse = np.unique(integers[is_compact_date], return_inverse=True)
        iso_strings = (f"{digits[:8]}T{digits[8:] or '00'}" for digits in map(str, distinct))
        parsed = np.array([_parse_iso_string(text) for text in iso_strings])[inverse]
        timestamps[is_compact_date] = np.where(parsed == UNPARSABLE_TIME, timestamps[is_compact_date], parsed)
    return np.where(fits_int64, _mask_out_of_range(timestamps), UNPARSABLE_TIME)


def _parse_string_array(strings: pa.Array, date_order: DateOrder) -> IntArray:
    if (timestamps := _cast_iso_strings(strings)) is not None:
        return timestamps
    # Cast the common ISO forms separately, so that a few other values do not force all onto the slow path.
    timestamps = np.empty(len(strings), np.int64)
    is_pending = np.ones(len(strings), bool)
    for pattern in _COMMON_ISO_PATTERNS:
        is_match = to_numpy_mask(pc.match_substring_regex(strings.filter(is_pending), pattern))
        rows = np.flatnonzero(is_pending)[is_match]
        if (parsed := _cast_iso_strings(strings.take(rows))) is not None:
            timestamps[rows] = parsed
            is_pending[rows] = False
    timestamps[is_pending] = _parse_distinct_strings(strings.filter(is_pending), date_order)
    return timestamps


def _cast_iso_strings(strings: pa.Array) -> IntArray | None:
    """Parse with Arrow's cast. Return None unless one timestamp type accepts all of ``strings``."""
    first_string = strings.drop_null()[:1]
    for timestamp_type in _ISO_CAST_TYPES:
        with suppress(pa.ArrowInvalid):
            # A failing cast of the whole array is slow, so try one value first.
            first_string.cast(timestamp_type)
            return _parse_array(strings.cast(timestamp_type), None)
    return None


def _parse_distinct_strings(strings: pa.Array, date_order: DateOrder) -> IntArray:
    """Parse strings of any format, each distinct value once."""
    encoded = pc.utf8_trim_whitespace(strings.fill_null("")).dictionary_encode()
    distinct = encoded.dictionary
    timestamps = np.empty(len(distinct), np.int64)
    is_integer = to_numpy_mask(pc.match_substring_regex(distinct, _INT64_PATTERN))
    is_number = to_numpy_mask(pc.match_substring_regex(distinct, NUMBER_PATTERN))
    for mask, number_type in ((is_integer, pa.int64()), (is_number & ~is_integer, pa.float64())):
        timestamps[mask] = _convert_epoch_numbers(distinct.filter(mask).cast(number_type).to_numpy())
    timestamps[~is_number] = [
        _parse_string(text, date_order) for text in distinct.filter(~is_number).to_pylist()
    ]
    return timestamps[encoded.indices.to_numpy()]


def _parse_iso_string(text: str) -> int:
    try:
        timestamp = from_datetime(datetime.fromisoformat(text))
    except ValueError, OverflowError:
        return UNPARSABLE_TIME
    return timestamp if _VALID_RANGE_START <= timestamp < _VALID_RANGE_END else UNPARSABLE_TIME


def _parse_string(text: str, date_order: DateOrder) -> int:
    """Return the timestamp of one non-numeric string, or a sentinel."""
    if text in NULL_STRINGS:
        return MISSING_TIME
    if len(text) > _MAX_STRING_LENGTH:
        return UNPARSABLE_TIME
    if (timestamp := _parse_iso_string(text)) != UNPARSABLE_TIME:
        return timestamp
    if not (match := _DATE_TIME_PATTERN.fullmatch(text.lower())):
        return UNPARSABLE_TIME
    date, separator, hour, minute, second, fraction, meridiem, utc_offset = match.groups("")
    if date_order is None and separator == ".":
        date_order = "dmy"  # no locale writes the month first with dots
    if (hour_start := _parse_hour(hour, meridiem, utc_offset)) is None:
        return UNPARSABLE_TIME
    if (midnight := _parse_date(date, date_order)) <= AMBIGUOUS_TIME:
        return midnight
    microseconds = int(fraction[:6].ljust(6, "0"))
    timestamp = midnight + hour_start + int(minute or 0) * MINUTE + int(second or 0) * SECOND + microseconds
    return timestamp if _VALID_RANGE_START <= timestamp < _VALID_RANGE_END else UNPARSABLE_TIME


@lru_cache(_HOUR_CACHE_SIZE)
def _parse_hour(hour: str, meridiem: str, utc_offset: str) -> int | None:
    """Return the microseconds from midnight UTC to the start of the hour, or None if it is invalid."""
    # dateutil rejects a 24-hour value with a redundant meridiem, such as "22:16 PM".
    hour_number = int(hour) % 12 if meridiem else int(hour or 0)
    try:
        return from_datetime(_PARSER.parse(f"{hour_number}:00 {meridiem} {utc_offset}", _EPOCH))
    except ValueError:
        return None


@lru_cache(_DATE_CACHE_SIZE)
def _parse_date(date: str, date_order: DateOrder) -> int:
    """Return the timestamp of midnight UTC on ``date``, or UNPARSABLE_TIME or AMBIGUOUS_TIME."""
    tokens = re.findall(r"\d+|[a-z]+", date)
    numbers = [token for token in tokens if token.isdigit()]
    is_year_first = len(numbers[0]) == 4
    if any(map(_PARSER_INFO.month, tokens)):
        return _parse_date_tokens(tokens, numbers, "yd" if is_year_first else "dy")
    if is_year_first:
        return _parse_date_tokens(tokens, numbers, "ymd")
    if date_order is not None:
        return _parse_date_tokens(tokens, numbers, date_order)
    is_valid = any(_parse_date_tokens(tokens, numbers, order) != UNPARSABLE_TIME for order in ("dmy", "mdy"))
    return AMBIGUOUS_TIME if is_valid else UNPARSABLE_TIME


def _parse_date_tokens(tokens: list[str], numbers: list[str], field_order: str) -> int:
    """Parse a date with dateutil. ``field_order`` has one of "y", "m" and "d" for each of ``numbers``.

    Where that order is invalid, dateutil silently tries another, so the result is checked against it.
    """
    if len(numbers) != len(field_order):
        return UNPARSABLE_TIME
    fields = dict(zip(field_order, numbers, strict=True))
    # These lengths exclude version numbers (1.2.3) and telephone numbers.
    if len(fields["y"]) not in (2, 4) or len(fields["d"]) > 2 or len(fields.get("m", "")) > 2:
        return UNPARSABLE_TIME
    try:
        parsed = _PARSER.parse(" ".join(tokens), _EPOCH, dayfirst=field_order == "dmy")
    except ValueError:
        return UNPARSABLE_TIME
    parsed_fields = {"y": parsed.year % 10 ** len(fields["y"]), "m": parsed.month, "d": parsed.day}
    if any(parsed_fields[name] != int(digits) for name, digits in fields.items()):
        return UNPARSABLE_TIME
    timestamp = from_datetime(parsed)
    return timestamp if _VALID_RANGE_START <= timestamp < _VALID_RANGE_END else UNPARSABLE_TIME
