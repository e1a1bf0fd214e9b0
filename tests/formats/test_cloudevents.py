"""Tests of CloudEvents in binary and structured mode."""

import base64
import json
from datetime import datetime

import pytest
from cloudevents.core.bindings import kafka
from cloudevents.core.v1.event import CloudEvent

from tests.formats.envelope_builders import (
    EVENT_TIME_TEXT,
    make_binary_cloudevent,
    make_structured_cloudevent,
)
from tests.formats.reader_driver import (
    RECORD_TIME,
    create_reader,
    events_to_dicts,
    read_as_plain_json,
    read_records,
)

EVENT_DATA = {"features": {"income": 51200}, "prediction": 0.08}


@pytest.mark.parametrize(
    "record",
    [
        make_binary_cloudevent(EVENT_DATA),
        make_structured_cloudevent(EVENT_DATA),
        (
            make_structured_cloudevent(EVENT_DATA),
            {"content-type": "Application/CloudEvents+json; charset=UTF-8", "ce_id": "r1"},
        ),
        make_structured_cloudevent(None)
        | {"data_base64": base64.b64encode(json.dumps(EVENT_DATA).encode()).decode()},
        make_structured_cloudevent(json.dumps(EVENT_DATA)),
    ],
    ids=["binary", "structured", "structured with headers", "base64", "text"],
)
def test_id_and_time_default_to_the_cloudevent_attributes(record):
    result = read_records(create_reader(events="cloudevents"), [record])
    assert events_to_dicts(result.events) == read_as_plain_json(
        [{"id": "r1", "ts": EVENT_TIME_TEXT, **EVENT_DATA}]
    )


@pytest.mark.parametrize("to_kafka_record", [kafka.to_binary_event, kafka.to_structured_event])
def test_records_from_the_cloudevents_sdk(to_kafka_record):
    attributes = {"id": "r1", "source": "/m", "type": "scored", "datacontenttype": "application/json"}
    record = to_kafka_record(
        CloudEvent(attributes | {"time": datetime.fromisoformat(EVENT_TIME_TEXT)}, EVENT_DATA)
    )
    result = read_records(create_reader(events="cloudevents"), [(record.value, record.headers)])
    assert events_to_dicts(result.events) == read_as_plain_json(
        [{"id": "r1", "ts": EVENT_TIME_TEXT, **EVENT_DATA}]
    )


@pytest.mark.parametrize(
    "data_fields", [{"id": "e9", "ts": 1_700_000_000}, {"ID": "e9", "TS": 1_700_000_000}]
)
def test_id_and_time_in_the_data_take_precedence(data_fields):
    result = read_records(
        create_reader(events="cloudevents"), [make_binary_cloudevent(EVENT_DATA | data_fields)]
    )
    assert events_to_dicts(result.events) == read_as_plain_json(
        [{"id": "e9", "ts": 1_700_000_000, **EVENT_DATA}]
    )


def test_missing_time_defaults_to_the_record_time():
    result = read_records(
        create_reader(events="cloudevents"), [make_structured_cloudevent(EVENT_DATA) | {"time": None}]
    )
    assert result.events.time.tolist() == [RECORD_TIME]


def test_data_can_be_avro(registry):
    schema = {"type": "record", "name": "R", "fields": [{"name": "x", "type": "long"}]}
    reader = create_reader(events="cloudevents", registry={"url": registry.url})
    result = read_records(reader, [make_binary_cloudevent(registry.register_wire_prefix(schema) + b"\x0e")])
    assert events_to_dicts(result.events) == read_as_plain_json([{"id": "r1", "ts": EVENT_TIME_TEXT, "x": 7}])


def test_invalid_cloudevents_are_rejected_and_others_are_kept():
    records = [
        EVENT_DATA,
        make_structured_cloudevent([1]),
        make_structured_cloudevent(EVENT_DATA) | {"time": "soon"},
        make_binary_cloudevent(None),
        make_structured_cloudevent(EVENT_DATA),
    ]
    result = read_records(create_reader(events="cloudevents"), records)
    assert result.row_indices.tolist() == [4]
    causes = ["not a CloudEvent", "no object", "not a time", "tombstone"]
    assert all(cause in rejected.cause for cause, rejected in zip(causes, result.rejected, strict=True))
