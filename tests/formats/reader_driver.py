"""Calls ``RecordReader`` as the Kafka worker does, and converts its result to comparable values."""

import json

import numpy as np

from streamdrift.config import parse_config
from streamdrift.formats.reader import RecordReader
from streamdrift.times import parse_time

RECORD_TIME = parse_time("2030-01-01")


def create_reader(stream="events", fields=None, **format_settings):
    return RecordReader(parse_config({"format": format_settings, "fields": fields or {}}), stream)


def split_record(record):
    """Return (payload, headers as a dict of bytes) for a record: a payload, or a (payload, headers) tuple."""
    payload, headers = record if isinstance(record, tuple) else (record, {})
    return payload, {k: v.encode() if isinstance(v, str) else v for k, v in dict(headers).items()}


def read_records(reader, records):
    """Read ``records`` as one batch. A payload that is neither bytes nor None is encoded as JSON."""
    payloads = []
    header_lists = []
    for payload, headers in map(split_record, records):
        payloads.append(payload if isinstance(payload, bytes | None) else json.dumps(payload).encode())
        header_lists.append(list(headers.items()))
    return reader.read_batch(payloads, lambda: header_lists, np.full(len(records), RECORD_TIME))


def column_to_strings(column):
    categories = column.to_categories()
    values = categories.values.to_pylist()
    return [
        values[code] if code >= 0 else ("null", "absent", "invalid")[-code - 1] for code in categories.codes
    ]


def events_to_dicts(events):
    """Return one dict per row, with its features and, under "@" keys, its roles."""
    columns = {name: events.get_feature(name) for name in events.feature_names}
    columns |= {"@prediction": events.prediction, "@label": events.label, "@version": events.model_version}
    rows = [
        {"@time": int(time), "@id": int(id_hash)}
        for time, id_hash in zip(events.time, events.id, strict=True)
    ]
    for name, column in columns.items():
        for row, text in zip(rows, column_to_strings(column), strict=True):
            if text != "absent":
                row[name] = text
    return rows


def read_as_plain_json(objects, stream="events"):
    """Return the ``events_to_dicts`` of ``objects`` sent as plain JSON."""
    result = read_records(create_reader(stream), objects)
    assert not result.rejected
    return events_to_dicts(result.events)
