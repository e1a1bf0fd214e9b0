"""``streamdrift init`` on files."""

import json
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from streamdrift.config import load_config
from tests.cli.commands import run_command

pytestmark = pytest.mark.usefixtures("input_files")


@pytest.mark.slow
def test_generated_config_has_the_inferred_roles_and_works_in_a_replay(loans, outcomes):
    events = loans.rename_columns(
        ["request_id", "timestamp", "income", 'a"b\n=1+1', "region", "y_pred_proba"]
    )
    events = events.append_column("target", outcomes["label"]).append_column("trace", loans["id"])
    pq.write_table(events, "loans 2025.parquet")
    assert "a unique id" in run_command("init loans*.parquet").stdout
    fields = load_config("streamdrift.toml").fields
    role_paths = (fields.id, fields.time, fields.prediction, fields.label)
    assert role_paths == ("request_id", "timestamp", "y_pred_proba", "target")
    assert fields.segments == ("region",)
    output = json.loads(
        run_command("replay loans*.parquet --config streamdrift.toml --out out --json").stdout
    )
    assert output["incidents"][0]["features"][0] == "income"
    assert output["summary"]["unwatched"] == {"trace": "a unique id"}


def test_json_output_has_the_public_keys(loans):
    events = loans.rename_columns({"prediction": "score"})
    events = events.append_column("trace", loans["id"]).append_column("branch", loans["region"])
    pq.write_table(events, "sample.parquet")
    assert json.loads(run_command("init sample.parquet --labels labels.csv --json").stdout) == {
        "events": 3_000,
        "rejected": 0,
        "roles": {"id": "id", "time": "ts", "prediction": "score", "label": "label"},
        "unsure": ["prediction"],
        "schema": {
            "features": [
                {"name": "age", "type": "numeric", "width": 0},
                {"name": "branch", "type": "categorical", "width": 0},
                {"name": "income", "type": "numeric", "width": 0},
                {"name": "region", "type": "categorical", "width": 0},
            ],
            "left_out": {"trace": "a unique id"},
        },
        "segments": ["region"],
        "possible_segments": ["branch"],
        "date_order": None,
    }


@pytest.mark.slow
def test_sample_is_read_from_standard_input():
    process = subprocess.run(
        [Path(sys.executable).with_name("streamdrift"), "init", "-", "--json"],
        input=Path("events.csv").read_bytes(),
        capture_output=True,
        check=True,
    )
    assert json.loads(process.stdout)["events"] == 3_000


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [("init missing.csv", "missing.csv does not exist"), ("init events.csv --out labels.csv", "--force")],
)
def test_invalid_usage_exits_with_status_2_and_the_cause(command_line, expected_message):
    assert expected_message in run_command(command_line, expected_exit_code=2).stderr
