"""The generated config is valid TOML with the proposed settings, whatever the field names contain."""

import tomllib

import pytest

from streamdrift.config import parse_config
from streamdrift.events.schema import FeatureSchema, FeatureSpec
from streamdrift.files.config_generator import render_config
from streamdrift.files.config_proposal import ConfigProposal


@pytest.mark.parametrize("name", ["plain", "a.b", "São Paulo", 'a"b\n=1 # c', "\\e\x1b\x7f\t\r"])
def test_rendered_config_round_trips(name):
    features = (FeatureSpec(name, "categorical"), FeatureSpec(f"{name} inferred", "numeric"))
    proposal = ConfigProposal(
        event_count=100,
        rejected_count=0,
        roles={"time": f"{name} time", "label_id": "key"},
        ambiguous_roles=("time",),
        schema=FeatureSchema(features, {f"{name} excluded": "a unique id"}),
        segments=(name,),
        possible_segments=(f"{name} possible",),
        date_order="dmy",
    )
    config = parse_config(
        {"name": "loans", "fields": {"types": {name: "categorical"}}, "files": {"delimiter": "\t"}}
    )
    text = render_config(proposal, config)
    assert tomllib.loads(text) == {
        "name": "loans",
        "kafka": {"bootstrap_servers": "localhost:9092"},
        "topics": {"events": "loans.events", "alerts": "loans.alerts", "retrain": "loans.retrain"},
        "reference": {},
        "fields": {
            "time": f"{name} time",
            "label_id": "key",
            "date_order": "dmy",
            "segments": [name],
            "sensitive": [],
            "ignore": [],
            "types": {name: "categorical"},
        },
        "files": {"delimiter": "\t"},
        "alerts": {"false_alarm_every": "30d"},
    }
    [time_line] = [line for line in text.splitlines() if line.startswith("time = ")]
    assert "# a guess, so check it" in time_line
    assert tomllib.loads(text.replace("# warmup = ", "warmup = "))["reference"] == {"warmup": "14d"}
