"""Tests that records from Confluent's serializers decode like the same events in JSON."""

import base64
import json
import ssl
import struct
import sys
from contextlib import closing
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
import trustme
from confluent_kafka.schema_registry import (
    Schema,
    SchemaReference,
)
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from streamdrift.config import parse_config
from streamdrift.errors import InputError
from streamdrift.events.field_collector import FieldCollector
from streamdrift.formats import RegistryUnavailableError
from streamdrift.formats.protobuf import create_protobuf_reader
from streamdrift.times import parse_time
from testkit.mock_registry import MockRegistry
from testkit.private_ca import write_private_ca
from tests.formats.loan_events import (
    LOAN_EVENTS,
    LoanMessage,
    serialize_loan_events,
    serialize_values,
)
from tests.formats.reader_driver import (
    column_to_strings,
    create_reader,
    events_to_dicts,
    read_as_plain_json,
    read_records,
)


def create_registry_reader(registry, stream="events", **settings):
    return create_reader(stream, registry={"url": registry.url, **settings})


@pytest.mark.slow
@pytest.mark.parametrize("in_header", [False, True], ids=["prefix", "header"])
@pytest.mark.parametrize("schema_type", ["avro", "protobuf", "json"])
def test_registry_records_decode_like_plain_json(registry, schema_type, in_header):
    records = serialize_loan_events(registry, schema_type, in_header)
    assert all(bool(headers) == in_header for _, headers in records)
    result = read_records(create_registry_reader(registry), records)
    assert result.rejected == []
    assert events_to_dicts(result.events) == read_as_plain_json(LOAN_EVENTS)


def test_formats_can_be_mixed_in_a_topic(registry):
    records = [
        *serialize_loan_events(registry, "avro"),
        *LOAN_EVENTS,
        *serialize_loan_events(registry, "protobuf"),
        *serialize_loan_events(registry, "json"),
    ]
    result = read_records(create_registry_reader(registry), records)
    assert events_to_dicts(result.events) == read_as_plain_json(LOAN_EVENTS * 4)


def test_avro_logical_types_and_references(registry):
    decimal_type = {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}
    basket_schema = {
        "type": "record",
        "name": "shop.Basket",
        "fields": [{"name": "total", "type": decimal_type}],
    }
    registry.register_schema("basket", {"schema": json.dumps(basket_schema)})
    fields = [
        {"name": "ts", "type": {"type": "int", "logicalType": "date"}},
        {"name": "seen", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {"name": "blob", "type": "bytes"},
        {"name": "features", "type": "shop.Basket"},
    ]
    order_schema = json.dumps({"type": "record", "name": "Order", "fields": fields})
    schema = Schema(order_schema, "AVRO", [SchemaReference("shop.Basket", "basket", 1)])
    order = {"ts": date(2025, 4, 2), "seen": datetime(2025, 1, 1, tzinfo=UTC), "blob": b"\xff\0"}
    order["features"] = {"total": Decimal("-12.50")}
    records = serialize_values(registry, "avro", [order], schema=schema)
    events = read_records(create_registry_reader(registry), records).events
    assert events.time.tolist() == [parse_time("2025-04-02")]
    assert events.get_feature("total").to_numbers().tolist() == [-12.5]


def test_avro_timestamps_use_the_fast_path(registry, monkeypatch):
    fallback_rows = []
    monkeypatch.setattr(FieldCollector, "add_objects", lambda _, objects, __: fallback_rows.extend(objects))
    result = read_records(create_registry_reader(registry), serialize_loan_events(registry, "avro"))
    assert len(result.events) == len(LOAN_EVENTS)
    assert fallback_rows == []


def test_optional_protobuf_scalar_is_null_only_when_unset():
    file = FileDescriptorProto(name="a.proto")
    fields = file.message_type.add(name="Event").field
    for number, default in enumerate(("0", "7", "nan"), 1):
        fields.add(name=f"x{number}", number=number, type="TYPE_FLOAT", default_value=default)
    read_body = create_protobuf_reader(base64.b64encode(file.SerializeToString()).decode(), {})
    assert read_body(b"", (0,)) == {"x1": None, "x2": None, "x3": None}
    assert read_body(struct.pack("<BfBf", 0x0D, 0, 0x15, 7), (0,)) == {"x1": 0, "x2": 7, "x3": None}


def test_protobuf_zeros_are_values_and_unset_fields_are_null(registry):
    loan = LoanMessage(features={"region": "north"}, extras={"bonus": 3.0})
    loan.ts.FromSeconds(1_700_000_000)
    events = read_records(
        create_registry_reader(registry), serialize_values(registry, "protobuf", [loan])
    ).events
    assert column_to_strings(events.prediction) == ["0"]
    assert column_to_strings(events.get_feature("income")) == ["null"]
    assert column_to_strings(events.get_feature("grade")) == ["A"]
    assert column_to_strings(events.get_feature("extras.bonus")) == ["3"]


def test_schema_is_fetched_once(registry):
    records = serialize_loan_events(registry, "avro")
    reader = create_registry_reader(registry)
    registry.request_paths.clear()
    read_records(reader, records * 20)
    registry.forced_response = (503, b"")
    assert len(read_records(reader, records).events) == len(LOAN_EVENTS)
    assert len(registry.request_paths) == 1


@pytest.mark.parametrize(
    "response",
    [
        (500, {"error_code": 50001, "message": "store"}),
        (503, b"<html>"),
        (429, b""),
        (401, {"error_code": 401}),
        (404, {"error_code": 404}),
        (200, b"<html>sign in</html>"),
        (200, {"status": "ok"}),
    ],
)
def test_error_response_raises_and_the_batch_can_be_retried(registry, response):
    records = serialize_loan_events(registry, "protobuf")
    reader = create_registry_reader(registry)
    registry.forced_response = response
    with pytest.raises(RegistryUnavailableError, match=registry.url):
        read_records(reader, records)
    registry.forced_response = None
    assert events_to_dicts(read_records(reader, records).events) == read_as_plain_json(LOAN_EVENTS)


def test_stopped_registry_raises(registry):
    records = serialize_loan_events(registry, "avro")
    reader = create_registry_reader(registry)
    registry.close()
    with pytest.raises(RegistryUnavailableError):
        read_records(reader, records)


def test_invalid_records_are_rejected_and_others_are_kept(registry):
    avro_payload = serialize_loan_events(registry, "avro")[0][0]
    protobuf_payload = serialize_loan_events(registry, "protobuf")[0][0]
    null_array_schema = {
        "type": "record",
        "name": "N",
        "fields": [{"name": "n", "type": {"type": "array", "items": "null"}}],
    }
    recursive_schema = {"type": "record", "name": "C", "fields": [{"name": "next", "type": ["null", "C"]}]}
    causes_by_payload = {
        None: "tombstone",
        b"": "empty",
        b"\0\0\0": "truncated",
        b"\0\0\0\1\0abc": "has no schema 256",
        b"\0\xff\xff\xff\xffabc": "has no schema",
        b"\1" + b"\xab" * 20: "has no schema abababab-",
        avro_payload[:-3]: "not valid Avro",
        avro_payload + b"more": "left over",
        protobuf_payload[:-2]: "not valid Protobuf",
        protobuf_payload[:5] + b"\x02\x7e": "names no message",
        protobuf_payload[:5] + b"\xff" * 100_000: "index is malformed",
        registry.register_wire_prefix(null_array_schema) + b"\xfe" * 8 + b"\x7f": "take no bytes",
        registry.register_wire_prefix(recursive_schema) + b"\2" * 100_000 + b"\0": "not valid Avro",
        registry.register_wire_prefix('"long"') + b"\2": "not a record",
        registry.register_wire_prefix("{") + b"\2": "schema cannot be used",
        registry.register_wire_prefix("?", "PROTOBUF") + b"\0": "schema cannot be used",
        registry.register_wire_prefix("{}", "THRIFT") + b"\0": "not supported",
        avro_payload + bytes(5_000_000): "over the limit",
    }
    result = read_records(
        create_registry_reader(registry), [avro_payload, *causes_by_payload, protobuf_payload]
    )
    assert result.row_indices.tolist() == [0, len(causes_by_payload) + 1]
    for rejected, (payload, cause) in zip(result.rejected, causes_by_payload.items(), strict=True):
        assert cause in rejected.cause
        assert rejected.payload == (payload or b"")


def test_unknown_id_is_fetched_once_per_batch_and_can_be_registered_later(registry):
    reader = create_registry_reader(registry)
    record = b'\0\0\0\0\1{"x": 1}'
    assert len(read_records(reader, [record] * 50).rejected) == 50
    assert len(registry.request_paths) == 1
    registry.register_wire_prefix("{}", "JSON")
    assert len(read_records(reader, [record]).events) == 1


def test_lookups_resume_after_the_batch_timeout(registry, monkeypatch):
    monkeypatch.setattr("streamdrift.formats.schema_registry._BATCH_LOOKUP_TIMEOUT_SECONDS", 1e-9)
    reader = create_registry_reader(registry)
    records = [b"\0" + number.to_bytes(4) for number in (7, 8, 9)]
    for _ in range(2):
        with pytest.raises(RegistryUnavailableError, match="still looking"):
            read_records(reader, records)
    assert len(read_records(reader, records).rejected) == 3


def test_credentials_are_sent_and_omitted_from_errors(registry, tmp_path):
    records = serialize_loan_events(registry, "avro")
    registry.required_authorization = "Basic " + base64.b64encode(b"drift:s3:cret").decode()
    password_path = tmp_path / "password"
    password_path.write_text("s3:cret\n")
    for password in ({"password": "s3:cret"}, {"password_file": str(password_path)}):
        reader = create_registry_reader(registry, username="drift", **password)
        assert len(read_records(reader, records).events) == len(LOAN_EVENTS)
    with pytest.raises(RegistryUnavailableError, match="credentials") as raised:
        read_records(create_registry_reader(registry, username="drift", password="hunter2"), records)
    assert "hunter2" not in str(raised.value)
    with pytest.raises(InputError, match="not in the URL") as raised:
        parse_config({"format": {"registry": {"url": "http://drift:hunter2@127.0.0.1"}}})
    assert "hunter2" not in str(raised.value)


def test_mutual_tls(tmp_path):
    authority = trustme.CA()
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.verify_mode = ssl.CERT_REQUIRED
    authority.issue_cert("127.0.0.1").configure_cert(tls_context)
    authority.configure_trust(tls_context)
    client = authority.issue_cert("streamdrift.example")
    pems = {"ca": authority.cert_pem, "certificate": client.cert_chain_pems[0], "key": client.private_key_pem}
    pem_paths = {name: str(tmp_path / name) for name in pems}
    for name, pem in pems.items():
        pem.write_to_path(pem_paths[name])
    with closing(MockRegistry(tls_context)) as registry:
        record = registry.register_wire_prefix("{}", "JSON") + b'{"x": 1}'
        assert len(read_records(create_registry_reader(registry, **pem_paths), [record]).events) == 1
        for names in (["ca"], ["certificate", "key"]):
            with pytest.raises(RegistryUnavailableError):
                read_records(
                    create_registry_reader(registry, **{name: pem_paths[name] for name in names}), [record]
                )


@pytest.mark.slow
def test_private_ca_without_key_usage_is_trusted(tmp_path):
    ca_path, server_path = write_private_ca(tmp_path)
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain(server_path)
    with closing(MockRegistry(tls_context)) as registry:
        record = registry.register_wire_prefix("{}", "JSON") + b'{"x": 1}'
        assert len(read_records(create_registry_reader(registry, ca=str(ca_path)), [record]).events) == 1


def test_missing_pem_file_or_extra_raises_input_error(registry, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"absent\.pem"):
        create_registry_reader(registry, ca=str(tmp_path / "absent.pem"))
    monkeypatch.setitem(sys.modules, "streamdrift.formats.schema_registry", None)
    with pytest.raises(InputError, match="registry extra"):
        create_registry_reader(registry)


def test_rejection_cause_names_the_registry_setting(registry):
    (rejected,) = read_records(create_reader(), serialize_loan_events(registry, "avro")[:1]).rejected
    assert "format.registry.url" in rejected.cause
