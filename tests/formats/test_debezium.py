"""Tests of Debezium change events, as its documentation shows them."""

import base64
import json

import pytest

from streamdrift.times import parse_time
from tests.formats.envelope_builders import (
    EVENT_TIME_TEXT,
    make_debezium_change,
)
from tests.formats.reader_driver import (
    create_reader,
    events_to_dicts,
    read_as_plain_json,
    read_records,
)


def read_debezium(records, **fields):
    return read_records(create_reader("labels", fields, labels="debezium"), records)


@pytest.mark.parametrize("operation", ["c", "u", "r"])
@pytest.mark.parametrize("with_schema", [False, True])
def test_label_time_defaults_to_the_commit_time(operation, with_schema):
    record = make_debezium_change(operation, {"id": 7, "label": True})
    result = read_debezium([{"schema": {"type": "struct"}, "payload": record} if with_schema else record])
    assert events_to_dicts(result.events) == read_as_plain_json(
        [{"id": "7", "ts": EVENT_TIME_TEXT, "label": True}], "labels"
    )


@pytest.mark.parametrize(
    ("value", "time"), [(1_743_601_200_000_001, "2025-04-02T13:40:00.000001"), (20_180, "2025-04-02")]
)
def test_time_column_can_be_microseconds_or_days(value, time):
    row = {"LOAN_ID": 7, "DEFAULTED": 0, "DECIDED_AT": value}
    result = read_debezium(
        [make_debezium_change("c", row)], label_id="loan_id", label="defaulted", label_time="decided_at"
    )
    assert result.events.time.tolist() == [parse_time(time)]


def test_changes_without_a_label_are_skipped():
    records = [
        make_debezium_change("c", {"id": 7, "label": None}),
        make_debezium_change("u", {"id": 7, "label": 1}),
        make_debezium_change("d", None),
        None,
        make_debezium_change("t", None),
        {"id": 8, "label": 1, "__deleted": "true"},
        {"id": 9, "label": 1, "__deleted": "false"},
        make_debezium_change("c", json.dumps({"id": 10, "label": 0})),
    ]
    result = read_debezium(records)
    assert (result.row_indices.tolist(), result.rejected) == ([1, 6, 7], [])
    assert result.skipped_counts == {"no_label_yet": 1, "deleted": 3, "no_row": 1}


def test_row_without_the_label_column_is_rejected():
    (rejected,) = read_debezium([make_debezium_change("c", {"id": 7, "outcome": 1})]).rejected
    assert "'label'" in rejected.cause


def test_decimals_decode_to_numbers():
    unscaled = base64.b64encode((-1250).to_bytes(2, signed=True)).decode()
    column = {"field": "label", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}}
    schema = {"fields": [{"field": "after", "fields": [column]}]}
    records = [
        {"schema": schema, "payload": make_debezium_change("c", {"id": 1, "label": unscaled})},
        make_debezium_change("c", {"id": 2, "label": {"scale": 1, "value": unscaled}}),
    ]
    assert read_debezium(records).events.label.to_numbers().tolist() == [-12.5, -125]
