"""Personal and sensitive values are counted, and appear in no message, metric, page, reference or state."""

import numpy as np
import pyarrow as pa
import pytest

from streamdrift import api
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.errors import InputError
from streamdrift.events.redaction import redact_category
from streamdrift.serialization import codec
from streamdrift.serialization.framing import read_frame
from tests.scenarios import (
    ONSET_ROW,
    add_predictions,
    decode_columns,
    generate_stationary_stream,
    make_config,
    process_events,
)

pytestmark = pytest.mark.slow

ADDRESSES = np.array([f"person{index}@example.com" for index in range(400)], object)


def read_state(runner):
    return read_frame(codec.serialize(runner.aggregator.state), "state")[1]


def generate_stream(values):
    """Return a labeled stream with the feature ``contact``, whose first value is replaced at the onset."""
    columns = add_predictions(generate_stationary_stream(13))
    rng = np.random.default_rng(3)
    columns["label"] = (rng.random(len(columns["ts"])) < columns["prediction"]).astype(int)
    columns["contact"] = contacts = rng.choice(values[:-1], len(columns["ts"]))
    contacts[ONSET_ROW:][np.isin(contacts[ONSET_ROW:], values[: len(values) // 4])] = values[-1]
    return columns


def test_repeating_addresses_are_monitored_and_never_quoted(tmp_path):
    table = pa.table(generate_stream(ADDRESSES))
    config = {"reference": {"warmup": "8d"}, "fields": {"segments": ["contact"]}}
    result = api.replay_events(table, config=config, out=tmp_path)
    assert f'the new value "{redact_category(ADDRESSES[-1])}"' in str(result.incidents)
    assert "contact=<redacted " in str(result.metrics["segment"].unique())
    api.save_reference(table.slice(0, 5000), tmp_path / "a.sdref", config=config)
    assert b"@example" not in read_frame((tmp_path / "a.sdref").read_bytes(), "reference")[1]
    assert not [path.name for path in tmp_path.iterdir() if b"@example" in path.read_bytes()]


def test_state_holds_no_address_and_messages_do_not_depend_on_batching():
    config = make_config(fields={"segments": ["contact"]})
    events = decode_columns(generate_stream(ADDRESSES[:8]), config)
    runner = LocalRunner(config)
    messages = []
    for start in range(0, len(events), 2500):
        messages += process_events(runner, events.slice(start, start + 2500))
        assert b"@example" not in read_state(runner)
    expected = process_events(LocalRunner(config), events)
    assert sorted(m.to_json() for m in messages) == sorted(m.to_json() for m in expected) != []


def test_numbers_of_a_sensitive_field_are_not_quoted():
    columns = generate_stationary_stream(12)
    columns["income"][ONSET_ROW:] *= 1.3
    config = {"reference": {"warmup": "8d"}, "fields": {"sensitive": ["income"]}}
    result = api.replay_events(pa.table(columns), config=config)
    (incident,) = result.incidents
    descriptions = [message["data"]["summary"].partition(" since ")[0] for message in result.messages]
    assert descriptions[0] == "income rose: median <redacted> to <redacted>"
    assert not any(character.isdigit() for description in descriptions for character in description)
    assert all(label.startswith("(bin ") for label in incident["distributions"][0]["bins"])
    medians = {row["feature"] for row in result.metrics.to_pylist() if row["metric"] == "median"}
    assert medians == {"debt", "months"}


def test_state_that_holds_values_stops_quoting_them_and_matches_the_same_categories():
    values = np.array([f"secret-{letter}" for letter in "abcdefgh"], object)
    config = make_config(fields={"segments": ["contact"]})
    events = decode_columns(generate_stream(values), config)
    runner = LocalRunner(config)
    assert process_events(runner, events.slice(0, ONSET_ROW + 1500))
    assert b"secret" in read_state(runner)
    state = codec.deserialize(
        codec.serialize(runner.aggregator.state), type(runner.aggregator.state), "state"
    )
    restored = LocalRunner(
        make_config(fields={"segments": ["contact"], "sensitive": ["contact"]}), state=state
    )
    restored.pre_aggregator.restore_watermark_state(
        "events/0", runner.pre_aggregator.serialize_watermark_state("events/0")
    )
    assert b"secret" not in read_state(restored)

    remaining = events.slice(ONSET_ROW + 1500, len(events))
    expected, actual = (each.process_batch("events/0", remaining)[1] for each in (runner, restored))
    assert [message.id for message in actual.messages] == [message.id for message in expected.messages]
    stand_ins = {f"contact={value}": f"contact={redact_category(value, True)}" for value in values}
    expected_rows = [
        row | {"segment": stand_ins.get(row["segment"], row["segment"])}
        for row in expected.metrics.to_pylist()
    ]
    assert sorted(map(str, actual.metrics.to_pylist())) == sorted(map(str, expected_rows))
    assert b"secret" not in read_state(restored)


def test_a_role_whose_values_name_classes_cannot_be_sensitive():
    with pytest.raises(InputError, match="cannot be sensitive"):
        make_config(fields={"sensitive": ["label"]})
