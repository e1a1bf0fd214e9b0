"""Tests of detecting an envelope that is not configured."""

import json

import pytest

from streamdrift.config import Config
from streamdrift.formats.envelope_detection import unwrap_sample
from streamdrift.formats.kserve import REQUEST_EVENT_TYPE
from tests.formats.envelope_builders import (
    make_binary_cloudevent,
    make_debezium_change,
    make_structured_cloudevent,
)
from tests.formats.reader_driver import (
    create_reader,
    read_records,
)

EVENT_DATA = {"features": {"income": 51200}, "prediction": 0.08}


def test_rejection_cause_names_the_envelope_setting():
    records = [make_debezium_change("c", {"id": 7, "label": 1}), make_structured_cloudevent({"label": 1})]
    debezium_record, cloudevent_record = read_records(create_reader("labels"), records).rejected
    assert 'format.labels = "debezium"' in debezium_record.cause
    assert 'format.labels = "cloudevents"' in cloudevent_record.cause


@pytest.mark.parametrize(
    ("record", "envelope", "key"),
    [
        (EVENT_DATA, "plain", "prediction"),
        (make_structured_cloudevent(EVENT_DATA), "cloudevents", "prediction"),
        (make_binary_cloudevent(EVENT_DATA), "cloudevents", "ts"),
        (make_binary_cloudevent({"instances": [[1]]}, REQUEST_EVENT_TYPE), "kserve", "features"),
        (make_debezium_change("c", EVENT_DATA), "debezium", "prediction"),
    ],
)
def test_envelope_is_detected_from_a_sample(record, envelope, key):
    payload, headers = record if isinstance(record, tuple) else (record, {})
    header_list = [(name, value.encode()) for name, value in headers.items()]
    detected_envelope, (row,) = unwrap_sample(
        Config(), "events", [json.dumps(payload).encode(), b"junk"], [header_list, None]
    )
    assert (detected_envelope, key in row) == (envelope, True)
