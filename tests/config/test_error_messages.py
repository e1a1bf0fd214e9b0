"""Tests of the error messages for invalid settings."""

import pytest
from click.testing import CliRunner

from streamdrift.cli.main import main
from streamdrift.config import parse_config
from streamdrift.errors import InputError


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"kafka": {"session_timeout": "10m"}}, "kafka.session_timeout: should be from 1 s to 4 min"),
        ({"kafka": {"transaction_timeout": "10ms"}}, "should be from 1 s to 2 min"),
        ({"kafka": "localhost:9092"}, "kafka: should be a table"),
        ({"alerts": {"mute": ["2025-01-01"]}}, "alerts.mute: should be a table"),
        ({"files": {"delimiter": "tab"}}, "files.delimiter: should be one ASCII character"),
        ({"labels": {"horizon": "999999999d"}}, "labels.horizon: .*at most 1,000 years"),
        ({"reference": {"path": "~reference.csv"}}, "reference.path: .*home directory"),
        ({"labels": {"threshold": float("nan")}}, "labels.threshold: .*finite"),
    ],
)
def test_validation_error_names_the_key_and_the_fix(settings, expected_message):
    with pytest.raises(InputError, match=expected_message):
        parse_config(settings)


def test_init_rejects_an_invalid_broker_address_and_writes_no_config(tmp_path):
    sample_path = tmp_path / "sample.csv"
    sample_path.write_text("x\n1\n2\n")
    output_path = tmp_path / "streamdrift.toml"
    arguments = [
        "init",
        str(sample_path),
        "--bootstrap-servers",
        "kafka://broker:9092",
        "--out",
        str(output_path),
    ]
    result = CliRunner().invoke(main, arguments)
    assert (result.exit_code, output_path.exists()) == (2, False)
    assert "--bootstrap-servers" in result.stderr
