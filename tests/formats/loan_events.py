"""Sample loan events, their Avro and Protobuf schemas, and their serialization for a Schema Registry."""

import json
from datetime import datetime

from confluent_kafka.schema_registry import (
    SchemaRegistryClient,
    header_schema_id_serializer,
    topic_subject_name_strategy,
)
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pool, message_factory, text_format, timestamp_pb2, wrappers_pb2
from google.protobuf.descriptor_pb2 import FileDescriptorProto

LOAN_EVENTS = [
    {
        "id": f"e{n}",
        "ts": f"2025-04-02T10:16:0{n}Z",
        "features": {"income": income, "region": region, "grade": grade, "visits": 2**40 * n},
        "prediction": n / 8,
    }
    for n, (income, region, grade) in enumerate([(51200.5, "north", "A"), (None, "süd", "B"), (0.0, "", "A")])
]

LOAN_AVRO_SCHEMA = {
    "type": "record",
    "name": "Loan",
    "fields": [
        {"name": "id", "type": "string"},
        {"name": "ts", "type": {"type": "long", "logicalType": "timestamp-micros"}},
        {
            "name": "features",
            "type": {
                "type": "record",
                "name": "Features",
                "fields": [
                    {"name": "income", "type": ["null", "double"]},
                    {"name": "region", "type": "string"},
                    {"name": "grade", "type": {"type": "enum", "name": "Grade", "symbols": ["A", "B"]}},
                    {"name": "visits", "type": "long"},
                ],
            },
        },
        {"name": "prediction", "type": "double"},
    ],
}

# The event is a nested message of the second type in its file, and it imports another file.
_FEATURES_FILE = """
name: "lending/features.proto" package: "lending" syntax: "proto3"
dependency: "google/protobuf/wrappers.proto"
enum_type { name: "Grade" value { name: "A" number: 0 } value { name: "B" number: 1 } }
message_type {
  name: "Features"
  field { name: "income" number: 1 type: TYPE_MESSAGE type_name: ".google.protobuf.DoubleValue" }
  field { name: "region" number: 2 type: TYPE_STRING }
  field { name: "grade" number: 3 type: TYPE_ENUM type_name: ".lending.Grade" }
  field { name: "visits" number: 4 type: TYPE_INT64 }
}
"""
_LOAN_FILE = """
name: "lending/loan.proto" package: "lending" syntax: "proto3"
dependency: "google/protobuf/timestamp.proto" dependency: "lending/features.proto"
message_type { name: "Unused" }
message_type {
  name: "Book"
  nested_type {
    name: "Loan"
    field { name: "id" number: 1 type: TYPE_STRING }
    field { name: "ts" number: 2 type: TYPE_MESSAGE type_name: ".google.protobuf.Timestamp" }
    field { name: "features" number: 3 type: TYPE_MESSAGE type_name: ".lending.Features" }
    field { name: "prediction" number: 4 type: TYPE_DOUBLE }
    field {
      name: "extras" number: 5 label: LABEL_REPEATED type: TYPE_MESSAGE
      type_name: ".lending.Book.Loan.ExtrasEntry"
    }
    nested_type {
      name: "ExtrasEntry" options { map_entry: true }
      field { name: "key" number: 1 type: TYPE_STRING }
      field { name: "value" number: 2 type: TYPE_DOUBLE }
    }
  }
}
"""

_pool = descriptor_pool.DescriptorPool()
for module in (timestamp_pb2, wrappers_pb2):
    _pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
for text in (_FEATURES_FILE, _LOAN_FILE):
    _pool.Add(text_format.Parse(text, FileDescriptorProto()))
LoanMessage = message_factory.GetMessageClass(_pool.FindMessageTypeByName("lending.Book.Loan"))


def to_avro_record(event):
    return {**event, "ts": datetime.fromisoformat(event["ts"])}


def to_protobuf_message(event):
    income = event["features"]["income"]
    features = {**event["features"], "income": None if income is None else {"value": income}}
    loan = LoanMessage(id=event["id"], features=features, prediction=event["prediction"])
    loan.ts.FromJsonString(event["ts"])
    return loan


def serialize_values(registry, schema_type, values, in_header=False, schema=None):
    """Return (payload, headers) per value. With ``in_header``, the schema id is a header, not a prefix."""
    client = SchemaRegistryClient({"url": registry.url})
    serializer_config = {"subject.name.strategy": topic_subject_name_strategy}
    if in_header:
        serializer_config["schema.id.serializer"] = header_schema_id_serializer
    if schema_type == "avro":
        serializer = AvroSerializer(client, schema or json.dumps(LOAN_AVRO_SCHEMA), conf=serializer_config)
    elif schema_type == "protobuf":
        serializer = ProtobufSerializer(LoanMessage, client, serializer_config)
    else:
        serializer = JSONSerializer('{"title": "Loan", "type": "object"}', client, conf=serializer_config)
    contexts = [SerializationContext("loans", MessageField.VALUE, []) for _ in values]
    return [
        (serializer(value, context), context.headers) for value, context in zip(values, contexts, strict=True)
    ]


def serialize_loan_events(registry, schema_type, in_header=False):
    convert = {"avro": to_avro_record, "protobuf": to_protobuf_message, "json": dict}[schema_type]
    return serialize_values(registry, schema_type, [convert(event) for event in LOAN_EVENTS], in_header)
