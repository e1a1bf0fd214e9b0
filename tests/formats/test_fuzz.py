"""Fuzz tests: a mutated record never raises, is counted exactly once, and does not affect valid records.

The environment variable FUZZ_ROUNDS sets the number of seeds.
"""

import json
import os
import random

import pytest

from streamdrift.formats.kserve import REQUEST_EVENT_TYPE, RESPONSE_EVENT_TYPE
from tests.formats.envelope_builders import (
    make_binary_cloudevent,
    make_debezium_change,
    make_kserve_tensor,
    make_structured_cloudevent,
)
from tests.formats.loan_events import serialize_loan_events
from tests.formats.reader_driver import create_reader, events_to_dicts, read_records, split_record

ROUND_COUNT = int(os.environ.get("FUZZ_ROUNDS", 8))
EDGE_CASE_VALUES = [
    None,
    True,
    0,
    -1,
    2**70,
    1e308,
    float("nan"),
    "",
    "\ud800",
    "AQ==",
    "d",
    [],
    [[]],
    [{}],
    [1, [2]],
    {},
]
EDGE_CASE_VALUES += [
    {"scale": 10**12, "value": "AQ=="},
    {"scale": [], "value": 3},
    [0, 10**12],
    {"": {"": None}},
]

DECIMAL_COLUMN = {
    "field": "label",
    "name": "org.apache.kafka.connect.data.Decimal",
    "parameters": {"scale": "2"},
}
VALID_RECORDS = {
    "cloudevents": [
        make_structured_cloudevent({"id": 1, "x": 1.5, "features": {"y": "a"}}),
        make_structured_cloudevent(None, data_base64="eyJ4IjogMX0="),
        make_binary_cloudevent({"x": [1, 2]}),
    ],
    "kserve": [
        make_binary_cloudevent({"instances": [[1, 2], {"a": [3]}]}, REQUEST_EVENT_TYPE),
        make_structured_cloudevent(
            {
                "inputs": [
                    make_kserve_tensor("a", [2, 2], [1, 2, 3, 4]),
                    make_kserve_tensor("b", [2], ["u", "v"]),
                ]
            },
            REQUEST_EVENT_TYPE,
        ),
        make_structured_cloudevent(
            {"predictions": [0.5, {"no": 0.25, "yes": 0.75}]}, RESPONSE_EVENT_TYPE, component="predictor"
        ),
        make_binary_cloudevent(
            {"model_version": "1", "outputs": [make_kserve_tensor("p", [1, 2], [[0.5, 0.5]])]},
            RESPONSE_EVENT_TYPE,
        ),
    ],
    "debezium": [
        make_debezium_change("c", {"id": 1, "label": 1, "ts": 20_000}),
        {
            "schema": {"fields": [{"field": "after", "fields": [DECIMAL_COLUMN]}]},
            "payload": make_debezium_change("u", {"id": 2, "label": "AQ=="}),
        },
    ],
}


def mutate_value(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return rng.choice(EDGE_CASE_VALUES)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.2:
        del value[key]
    else:
        value[key] = mutate_value(value[key], rng)
    return value


def mutate_bytes(data, rng):
    offset = rng.randrange(len(data) + 1)
    return (
        data[:offset]
        + rng.randbytes(rng.randrange(3))
        + data[offset + rng.choice([0, 1, 1, 1, 4, len(data)]) :]
    )


def mutate_record(record, rng):
    payload, headers = split_record(record)
    if headers and rng.random() < 0.2:
        key = rng.choice(list(headers))
        return payload, headers | {key: rng.choice([None, mutate_bytes(headers[key], rng)])}
    if not isinstance(payload, bytes) and rng.random() < 0.8:
        return json.dumps(mutate_value(payload, rng)).encode(), headers
    return mutate_bytes(payload if isinstance(payload, bytes) else json.dumps(payload).encode(), rng), headers


def assert_mutations_are_isolated(reader, valid_records):
    expected = events_to_dicts(read_records(reader, valid_records).events)
    assert expected
    for seed in range(ROUND_COUNT):
        rng = random.Random(seed)
        records = valid_records + [mutate_record(rng.choice(valid_records), rng) for _ in range(100)]
        result = read_records(reader, records)
        assert events_to_dicts(result.events)[: len(expected)] == expected, seed
        reported_rows = {*result.row_indices.tolist(), *(rejected.row for rejected in result.rejected)}
        assert len(reported_rows) + sum(result.skipped_counts.values()) == len(records), seed
        assert all(rejected.cause.encode() for rejected in result.rejected)


@pytest.mark.parametrize("envelope", VALID_RECORDS)
def test_mutated_envelopes(envelope):
    stream = "labels" if envelope == "debezium" else "events"
    assert_mutations_are_isolated(create_reader(stream, **{stream: envelope}), VALID_RECORDS[envelope])


@pytest.mark.slow
@pytest.mark.parametrize("schema_type", ["avro", "protobuf", "json"])
def test_mutated_registry_records(registry, schema_type):
    records = serialize_loan_events(registry, schema_type)
    records += serialize_loan_events(registry, schema_type, in_header=True)
    assert_mutations_are_isolated(create_reader(registry={"url": registry.url}), records)
