"""Several monitors in one config file, and their selection."""

import pytest

from streamdrift.config.loading import load_config, load_configs
from streamdrift.errors import InputError
from streamdrift.times import MINUTE

FLEET_TEXT = """
kafka = { bootstrap_servers = "broker:9092", idle_after = "5m" }
topics = { events = "predictions", filter = { stage = "live" } }
fields.ignore = ["debug"]

[[monitor]]
name = "fraud"
kafka.idle_after = "1m"
topics.filter = { model = "fraud" }
fields.ignore = ["note"]

[[monitor]]
name = "churn"
"""


@pytest.fixture
def fleet_path(tmp_path):
    path = tmp_path / "fleet.toml"
    path.write_text(FLEET_TEXT)
    return path


def test_tables_are_merged_and_other_values_are_replaced(fleet_path):
    fraud, churn = load_configs([fleet_path])
    assert (fraud.kafka.bootstrap_servers, fraud.kafka.idle_after) == ("broker:9092", MINUTE)
    assert fraud.topics.filter == {"stage": ("live",), "model": ("fraud",)}
    assert fraud.fields.ignore == ("note",)
    assert (churn.kafka.idle_after, churn.fields.ignore) == (5 * MINUTE, ("debug",))
    assert churn.topics.filter == {"stage": ("live",)}


def test_monitor_is_selected_from_several_files(fleet_path):
    single_path = fleet_path.with_name("loans.toml")
    single_path.write_text('name = "loans"')
    assert [each.name for each in load_configs([fleet_path, single_path])] == ["fraud", "churn", "loans"]
    assert [each.name for each in load_configs([fleet_path, single_path], "churn")] == ["churn"]
    with pytest.raises(InputError, match="select one with --monitor: fraud, churn"):
        load_config(fleet_path)
    with pytest.raises(InputError, match=r"no monitor 'loans' in .*, only fraud, churn"):
        load_config(fleet_path, "loans")


def test_only_the_selected_monitor_needs_its_variables(fleet_path):
    fleet_path.write_text(FLEET_TEXT + 'kafka.group = "${STREAMDRIFT_UNSET_VARIABLE}"')
    assert load_config(fleet_path, "fraud").name == "fraud"
    with pytest.raises(InputError, match="not set in the environment"):
        load_configs([fleet_path])


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('[monitor]\nname = "a"', r"start each with \[\[monitor\]\]"),
        ('[[monitor]]\nname = "a"\n[[monitor]]', "number 2 has no name"),
        ('[[monitor]]\nname = "a"\n[[monitor]]\nname = "a"', "the same name, 'a'"),
        ('[[monitor]]\nname = "a"\ntopics.evnts = "x"', "monitor 'a': unknown key \"topics.evnts\""),
    ],
)
def test_invalid_monitor_table_is_an_input_error(fleet_path, text, expected_message):
    fleet_path.write_text(text)
    with pytest.raises(InputError, match=expected_message):
        load_configs([fleet_path])
