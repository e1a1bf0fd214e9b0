"""Tests of ``EventDecoder``: rejected records, value conversion, roles and limits."""

import json
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pytest

from streamdrift.config import parse_config
from streamdrift.errors import InputError
from streamdrift.events.column import ABSENT_CODE, NULL_CODE
from streamdrift.events.decoder import EventDecoder, serialize_payload, serialize_table_rows
from streamdrift.events.field_collector import MAX_FIELD_COUNT, MAX_NESTING_DEPTH, MAX_RECORD_BYTES
from streamdrift.events.hashing import hash_strings

VALID_PAYLOAD = b'{"id": "e1", "ts": 1743588960, "x": 1.5}'
NAN = np.nan
INF = np.inf


def create_decoder(stream="events", **fields):
    return EventDecoder(parse_config({"fields": fields}), stream)


def decode_records(*records, **fields):
    payloads = [json.dumps(record).encode() for record in records]
    decoded = create_decoder(**fields).decode_payloads(payloads, np.zeros(len(records), np.int64))
    assert decoded.rejected == []
    return decoded.events


def make_nested_payload(depth):
    return b'{"ts":1,"a":' + b'{"a":' * (depth - 1) + b"1" + b"}" * depth


# By case: the payload, and a substring of its rejection cause.
INVALID_PAYLOADS = {
    "tombstone": (None, "tombstone"),
    "empty": (b"", "empty"),
    "spaces": (b" \n", "empty"),
    "not UTF-8": (b'{"ts": 1, "x": "\xff"}', "UTF-8"),
    "truncated": (VALID_PAYLOAD[:20], "not valid JSON"),
    "two objects": (VALID_PAYLOAD + b"\n" + VALID_PAYLOAD, "not valid JSON"),
    "array": (b"[" + VALID_PAYLOAD + b"]", "an array"),
    "scalar": (b"7", "a single value"),
    "null": (b"null", "null"),
    "no features": (b'{"ts": 1}', "no features"),
    "no time": (b'{"x": 1}', "no time in 'ts'"),
    "unparsable time": (b'{"ts": "noon", "x": 1}', "'noon' is not a time"),
    "ambiguous date": (b'{"ts": "01/02/2025", "x": 1}', "date_order"),
    "too large": (b'{"ts": 1, "x": "' + b"a" * MAX_RECORD_BYTES + b'"}', "over the limit"),
    "too deep": (make_nested_payload(MAX_NESTING_DEPTH + 1), "nested deeper"),
    "beyond the recursion limit": (b"[" * 200_000, "nested deeper"),
    "too wide": (json.dumps(dict.fromkeys(range(MAX_FIELD_COUNT + 1), 1)).encode(), "over the limit"),
}


@pytest.mark.parametrize("case", INVALID_PAYLOADS)
def test_invalid_record_is_rejected_with_its_cause_and_others_are_kept(case):
    payload, cause = INVALID_PAYLOADS[case]
    decoded = create_decoder().decode_payloads([VALID_PAYLOAD, payload, VALID_PAYLOAD], None)
    assert decoded.row_indices.tolist() == [0, 2]
    assert decoded.events.get_feature("x").to_numbers().tolist() == [1.5, 1.5]
    assert decoded.events.feature_names == ("x",)
    [rejected] = decoded.rejected
    assert (rejected.row, rejected.payload) == (1, payload or b"")
    assert cause in rejected.cause


def test_max_depth_indented_and_bom_payloads_are_accepted():
    indented_payload = json.dumps(json.loads(VALID_PAYLOAD), indent=2).encode()
    decoded = create_decoder().decode_payloads(
        [make_nested_payload(MAX_NESTING_DEPTH), indented_payload, b"\xef\xbb\xbf" + VALID_PAYLOAD], None
    )
    assert decoded.row_indices.tolist() == [0, 1, 2]


def test_invalid_value_does_not_reject_its_record():
    values = [12.5, "12.5", 7, True, NAN, None, "", "n/a", INF, -INF, [1], 10**400]
    events = decode_records(*({"x": value, "y": 2} for value in values), {"y": 2})
    expected = [12.5, 12.5, 7, 1, NAN, NAN, NAN, INF, INF, INF, INF, INF, -INF]
    np.testing.assert_array_equal(events.get_feature("x").to_numbers(), expected)
    assert (events.get_feature("y").to_numbers() == 2).all()


def test_absent_key_differs_from_null_and_new_key_becomes_a_feature():
    decoder = create_decoder()
    decoder.decode_payloads([b'{"ts": 1, "a": "u", "b": 1}'] * 10)
    payloads = [b'{"ts":1,"a":null,"b":1}', b'{"ts":1,"b":1}', b'{"ts":1,"a":"u","c":1}']
    events = decoder.decode_payloads(payloads).events
    assert events.get_feature("a").to_categories().codes.tolist() == [NULL_CODE, ABSENT_CODE, 0]
    assert events.feature_names == ("a", "b", "c")


def test_null_object_makes_its_fields_null():
    events = decode_records({"geo": {"lat": 1}}, {"geo": None}, {"geo": {}, "x": 1})
    np.testing.assert_array_equal(events.get_feature("geo.lat").to_numbers(), [1, NAN, -INF])


def test_equivalent_ids_have_equal_hashes():
    ids = decode_records(
        *({"id": value, "x": 1} for value in (7, "7", 7.0, " 7", "007", None, 2**53, 2**53 + 1))
    ).id
    assert len(set(ids[:4])) == 1
    assert len(set(ids)) == 5
    assert ids[5] == 0


def test_hash_matches_published_xxh3_value():
    assert hash_strings(pa.array([""])).tolist() == [0x2D06800538D394C2]  # XXH3's published value


def test_equivalent_labels_decode_equally_and_incomplete_labels_are_rejected():
    labels = [{"id": 1, "label": label} for label in (1, 1.0, "1", True, None)] + [{"label": 1}]
    decoded = create_decoder("labels").decode_objects(labels, np.arange(6))
    assert decoded.events.label.to_numbers().tolist() == [1] * 4
    assert [rejected.cause for rejected in decoded.rejected] == [
        "the label has no value in 'label'",
        "the label has no id in 'id'",
    ]


def test_flat_and_nested_records_yield_the_same_features():
    events = decode_records({"features": {"x": 1, "weight": 80}, "weight": 2}, {"x": 3})
    assert events.get_feature("x").to_numbers().tolist() == [1, 3]
    assert (events.get_feature("weight").to_numbers()[0], events.weight.to_numbers()[0]) == (80, 2)


def test_roles_are_dotted_paths_and_ignored_objects_are_dropped():
    record = {"meta": {"at": "1970-01-02", "host": "h"}, "out": {"p": {"cat": 0.25, "dog": 0.75}}, "x": 1}
    events = decode_records(record, time="meta.at", prediction="out.p", ignore=["meta"])
    assert (events.feature_names, events.time.tolist()) == (("x",), [86_400_000_000])
    assert events.prediction.get_class_names() == ("cat", "dog")
    assert events.prediction.to_probabilities(["dog", "cow", "cat"]).tolist() == [[0.75, 0, 0.25]]


def test_field_names_are_case_insensitive():
    table = pa.table({"TS": [5], "Label ": [1], "REGION": ["n"], "Income": [2.0]})
    events = create_decoder(segments=["region"]).decode_table(table).events.normalize_names(["income"])
    assert (events.time.tolist(), events.label.to_numbers().tolist()) == ([5_000_000], [1])
    assert sorted(events.feature_names) == ["income", "region"]


def test_record_time_replaces_only_a_missing_time():
    decoded = create_decoder().decode_payloads(
        [b'{"x":1}', b'{"ts":2,"x":1}', b'{"ts":"?","x":1}'], np.array([7, 8, 9])
    )
    assert decoded.events.time.tolist() == [7, 2_000_000]


def test_arrow_types_decode_like_json():
    uuid = UUID(int=5)
    table = pa.table(
        {
            "ts": pa.array([date(1970, 1, 2)]),
            "id": pa.array([uuid.bytes], pa.uuid()),
            "price": pa.array([Decimal("12.50")]),
            "small": pa.array([3], pa.uint8()),
            "huge": pa.array([2**64 - 1], pa.uint64()),
            "kind": pa.array(["a"], pa.large_string()).dictionary_encode(),
            "features": pa.array([{"m": 4.0}], pa.map_(pa.string(), pa.float64())),
            "geo": pa.array([{"lat": 5}]),
            "vector": pa.array([[1, 2]], pa.list_(pa.float32(), 2)),
        }
    )
    events = create_decoder().decode_table(table).events
    assert events.id == decode_records({"id": str(uuid), "x": 1}).id
    numbers = [events.get_feature(name).to_numbers()[0] for name in ("price", "small", "m", "geo.lat")]
    assert numbers == [12.5, 3, 4, 5]
    assert events.get_feature("huge").to_categories().values.to_pylist() == [str(2**64 - 1)]
    assert events.get_feature("kind").to_categories().values.to_pylist() == ["a"]
    assert events.get_feature("vector").to_vectors(2).tolist() == [[1, 2]]


def test_objects_accept_numpy_decimal_and_datetime_values():
    record = {
        "ts": datetime(1970, 1, 2, tzinfo=UTC),
        "a": np.float32(0.5),
        "b": Decimal("1.25"),
        "c": np.bool_(True),
        "d": np.float64("nan"),
        "v": np.array([1.0, 2.0]),
    }
    events = create_decoder().decode_objects([record]).events
    assert events.time.tolist() == [86_400_000_000]
    np.testing.assert_array_equal(
        [events.get_feature(name).to_numbers()[0] for name in "abcd"], [0.5, 1.25, 1, NAN]
    )
    assert events.get_feature("v").to_vectors(2).tolist() == [[1, 2]]


def test_duplicate_column_names_raise():
    with pytest.raises(InputError, match="two columns are named 'x'"):
        create_decoder().decode_table(pa.table([[1], [2]], ["x", "x"]))


def test_numpy_scalars_and_subclasses_decode_like_builtins():
    class StringSubclass(str):
        pass

    records = [{"ts": 1743588960, "x": 1.5, "c": "a"}] * 300
    records[200] = {"ts": np.int64(1743588960), "x": np.float64(2.5), "c": StringSubclass("b")}
    events = EventDecoder(parse_config({}), "events").decode_objects(records).events
    assert events.get_feature("x").to_numbers().tolist() == [1.5] * 200 + [2.5] + [1.5] * 99
    categories = events.get_feature("c").to_categories()
    assert categories.values.take(categories.codes[199:202]).to_pylist() == ["a", "b", "a"]


def test_serialized_table_rows_match_the_json_module():
    table = pa.table(
        {
            "number": [1.5, float("nan"), float("-inf"), None, 1e300],
            "text": ["null", "é", None, '"', ""],
            "large": pa.array([2**64 - 1] * 5, pa.uint64()),
            "list": [[1.0], [float("inf")], [None], None, []],
            "map": pa.array([[("a", 1)]] * 5, pa.map_(pa.string(), pa.int8())),
            "price": [Decimal("1.10")] * 5,
            "day": [date(2025, 1, 2)] * 5,
            "wait": [timedelta(hours=1)] * 5,
            "bytes": [b"\xff"] * 5,
        }
    )
    parsed_rows = [
        json.loads(payload, parse_constant=str) for payload in serialize_table_rows(table, [*range(5)])
    ]
    assert parsed_rows == [
        json.loads(serialize_payload(row), parse_constant=str) for row in table.to_pylist()
    ]
    assert [row["number"] for row in parsed_rows] == [1.5, "NaN", "-Infinity", None, 1e300]
