"""Tests of event time parsing."""

from datetime import UTC, datetime

import pyarrow as pa
import pytest

from streamdrift.events.column import Column
from streamdrift.events.timestamps import (
    AMBIGUOUS_TIME,
    MISSING_TIME,
    UNPARSABLE_TIME,
    infer_date_order,
    parse_timestamps,
)
from streamdrift.times import parse_time

DATETIME = datetime(2025, 4, 2, 22, 16, tzinfo=UTC)
EPOCH_SECONDS = int(DATETIME.timestamp())
EQUIVALENT_VALUES = [
    *(EPOCH_SECONDS * 10**digits for digits in (0, 3, 6, 9)),
    *(float(EPOCH_SECONDS), str(EPOCH_SECONDS), f"{EPOCH_SECONDS}000000000", 20250402221600),
    "2025-04-02T22:16:00Z",
    "2025-04-02 22:16",
    "2025-04-03T03:46:00+05:30",
    "2025-04-02T18:16:00.000-0400",
    "2025-04-02T22:16:00.000000001Z",
    "2025-04-02 22:16:00 UTC",
    "2025-04-02 22:16:00+00",
    "20250402T221600Z",
    "2025/04/02 22:16:00",
    "02.04.2025 22:16",
    "2 Apr 2025 22:16",
    "April 2, 2025 10:16 PM",
    "02-APR-25 22:16",
    "Wed, 02 Apr 2025 22:16:00 GMT",
    "2025-04-02 23:16:00 +0100",
    "Wed Apr 02 2025 23:16:00 GMT+0100",
    "2025-04-02 22:16:00 +0000 UTC",
    "April 2nd, 2025 at 22:16 PM",
    "3 Apr 2025 12:16 AM +02:00",
    "02-APR-25 10.16.00.000000 PM",
    DATETIME,
]


def parse_value(value, date_order=None):
    return int(parse_timestamps(Column.from_values([value]), date_order)[0])


@pytest.mark.parametrize("value", EQUIVALENT_VALUES, ids=str)
def test_equivalent_values_parse_to_the_same_timestamp(value):
    assert parse_value(value) == EPOCH_SECONDS * 10**6


def test_formats_can_be_mixed_in_a_column():
    assert set(parse_timestamps(Column.from_values(EQUIVALENT_VALUES), None)) == {EPOCH_SECONDS * 10**6}


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_arrow_timestamps_of_each_unit(unit):
    column = Column.from_arrow(pa.array([DATETIME, None], pa.timestamp(unit, "Asia/Tokyo")))
    assert parse_timestamps(column, None).tolist() == [EPOCH_SECONDS * 10**6, MISSING_TIME]


def test_ambiguous_date_requires_a_date_order():
    assert parse_value("4/2/2025 10:16 PM") == AMBIGUOUS_TIME
    assert (
        parse_value("4/2/2025 10:16 PM", "mdy")
        == parse_value("02/04/25 22:16", "dmy")
        == EPOCH_SECONDS * 10**6
    )


@pytest.mark.parametrize(
    "value", ["2025-13-01", "31/31/2025", "9999-12-31", 1e300, -(2**63), True, [1], "now"]
)
def test_invalid_value_is_unparsable(value):
    assert parse_value(value) == UNPARSABLE_TIME


def test_invalid_string_does_not_affect_other_rows():
    iso_strings = [
        "2025-04-02T10:16:00.25Z",
        "2025-04-02 12:16:00.250+02:00",
        "2025-04-02T10:16:00.250000000",
    ]
    expected = parse_time("2025-04-02T10:16:00.25Z")
    for invalid_strings in ([], ["soon"], ["2025-02-30T10:16:00Z"]):
        timestamps = parse_timestamps(Column.from_values(iso_strings + invalid_strings), None)
        assert timestamps.tolist() == [expected] * 3 + [UNPARSABLE_TIME] * len(invalid_strings)


@pytest.mark.parametrize(
    ("text", "date_order", "expected"),
    [
        ("2 Apr 2025", "mdy", "2025-04-02"),
        ("2025/04/02", "dmy", "2025-04-02"),
        ("02.04.2025", "mdy", "2025-02-04"),
        ("2 Apr 68", None, "2068-04-02"),
        ("2 Apr 69", None, "1969-04-02"),
        ("2025/04/02 10:16:07,1234567", None, "2025-04-02T10:16:07.123456"),
    ],
)
def test_field_order_century_and_fraction(text, date_order, expected):
    assert parse_value(text, date_order) == parse_time(expected)


def test_date_is_never_reordered_to_make_it_valid():
    assert parse_value("13/04/2025") == AMBIGUOUS_TIME
    assert parse_value("13/04/2025", "mdy") == UNPARSABLE_TIME
    assert parse_value("04/13/2025", "dmy") == UNPARSABLE_TIME
    assert parse_value("32 Apr 25") == UNPARSABLE_TIME


@pytest.mark.parametrize(
    "text", ["1.2.3", "AD250402", "April 2025", "10:16", "Monday", "2 Apr 2025 22:16 EST", "2 Apr 2025 25:16"]
)
def test_partial_dates_codes_and_invalid_times_are_unparsable(text):
    assert parse_value(text) == UNPARSABLE_TIME


@pytest.mark.parametrize(
    ("text", "expected"),
    [("13/04/2025", "dmy"), ("04/13/2025 10:16", "mdy"), ("02/04/2025", None), ("13/13/2025", None)],
)
def test_infer_date_order(text, expected):
    assert infer_date_order(text) == expected
