"""Validates the engine's output against the shipped schemas and the CloudEvents SDK."""

import json
import re
from importlib.resources import files
from pathlib import Path

import orjson
import pyarrow as pa
import pytest
from cloudevents.core.formats.json import JSONFormat
from jsonschema import Draft202012Validator

from streamdrift import demo
from streamdrift.config import load_config
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.events.decoder import EventDecoder
from streamdrift.incidents.messages import (
    INCIDENT_OPENED,
    INCIDENT_RESOLVED,
    INCIDENT_UPDATED,
    RETRAIN_REQUESTED,
)
from streamdrift.kafka.clients.client import Partition
from streamdrift.kafka.dead_letters import create_dead_letter

pytestmark = pytest.mark.slow

DOCS_TEXT = (Path(__file__).parents[2] / "docs/reference/messages.md").read_text(encoding="utf-8")
SCHEMA_NAMES = ("incident", "retrain", "metric", "dead-letter")


def load_schema(name):
    return json.loads(files("streamdrift").joinpath(f"schemas/{name}.json").read_text())


def create_validator(name):
    """Return a validator that, unlike the shipped schema, rejects fields that it does not describe."""

    def forbid_additional_properties(node):
        if not isinstance(node, dict):
            return node
        extra = {"additionalProperties": False} if "required" in node else {}
        return {key: forbid_additional_properties(value) for key, value in node.items()} | extra

    strict_schema = forbid_additional_properties(load_schema(name))
    return Draft202012Validator(strict_schema, format_checker=Draft202012Validator.FORMAT_CHECKER)


@pytest.fixture(scope="module")
def demo_output(tmp_path_factory):
    """The messages and the metric tables of the demo's stream."""
    config_path = tmp_path_factory.mktemp("demo") / "streamdrift.toml"
    config_path.write_text(demo.CONFIG_TOML)
    config = load_config(config_path)
    runner = LocalRunner(config)
    runner.register_sources(["events/0", "labels/0"])
    outputs = []
    for stream, table in zip(("events", "labels"), demo.generate_lending_stream(), strict=True):
        records = EventDecoder(config, stream).decode_table(table).events
        _, output = runner.process_batch(f"{stream}/0", records, is_sorted=True)
        outputs.append(output)
    outputs.append(runner.finish())
    messages = [message for output in outputs for message in output.messages]
    return messages, [output.metrics for output in outputs]


@pytest.mark.parametrize("name", SCHEMA_NAMES)
def test_schema_is_valid_and_its_fields_are_documented(name):
    schema = load_schema(name)
    Draft202012Validator.check_schema(schema)
    fields = schema["properties"].get("data", schema)["required"]
    assert [field for field in fields if f"`{field}`" not in DOCS_TEXT] == []


def test_messages_match_their_schemas(demo_output):
    messages, _ = demo_output
    assert {message.type for message in messages} >= {INCIDENT_OPENED, INCIDENT_RESOLVED, RETRAIN_REQUESTED}
    for message in messages:
        schema_name = "retrain" if message.type == RETRAIN_REQUESTED else "incident"
        create_validator(schema_name).validate(json.loads(message.to_json()))


def test_messages_are_cloudevents(demo_output):
    messages, _ = demo_output
    assert len({(message.source, message.id) for message in messages}) == len(messages)
    for message in messages:
        event = JSONFormat().read(None, message.to_json())
        assert event.get_specversion() == "1.0"
        assert (event.get_id(), event.get_data()) == (message.id, message.data)
        assert event.get_time().timestamp() == message.time / 1e6


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"time": "noon"},
        {"type": INCIDENT_RESOLVED},
        {"type": INCIDENT_UPDATED + "x"},
        {"data": {}},
        {"source": "a b"},
    ],
)
def test_schema_rejects_an_invalid_message(demo_output, invalid_fields):
    opened = next(message for message in demo_output[0] if message.type == INCIDENT_OPENED)
    assert not create_validator("incident").is_valid(opened.to_dict() | invalid_fields)


def test_documented_example_matches_the_schema():
    create_validator("incident").validate(
        json.loads(re.search(r"```json\n(.*?)```", DOCS_TEXT, re.DOTALL)[1])
    )


def test_rows_of_every_metric_match_the_schema(demo_output):
    rows = pa.concat_tables(demo_output[1]).to_pylist()
    samples = {(row["metric"], row["value"] is None): row for row in rows}.values()
    assert {"psi", "auc"} <= {row["metric"] for row in samples}
    validate_row = create_validator("metric").validate
    for row in samples:
        validate_row(orjson.loads(orjson.dumps(row)))


def test_dead_letter_matches_the_schema():
    dead_letter = create_dead_letter("dead", Partition("loans.events", 3), 17, "not UTF-8", b"\xff")
    create_validator("dead-letter").validate(json.loads(dead_letter.value))
