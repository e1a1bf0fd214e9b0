"""``streamdrift replay`` on files."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.cli.commands import read_json_lines, run_command

pytestmark = pytest.mark.usefixtures("input_files")


@pytest.mark.slow
def test_replay_writes_all_output_files_and_reports_its_warmup():
    with Path("events.csv").open("a") as file:
        file.write("too,short\n")
    result = run_command("replay events.csv --labels labels.csv --out out")
    assert "first fifth" in result.stderr
    assert "income rose" in result.stdout
    assert "events.csv row 3002" in result.stdout
    summary = json.loads(Path("out/summary.json").read_text())
    counts = [summary[key] for key in ("events", "labels", "joined", "rejected", "late", "duplicates")]
    assert counts == [3_001, 3_000, 3_000, 1, 0, 0]
    assert read_json_lines("out/alerts.jsonl")[0]["data"]["features"] == ["income"]
    assert read_json_lines("out/retrain.jsonl") == []
    assert read_json_lines("out/rejected.jsonl")[0]["payload"] == "too,short"
    assert {"psi", "auc"} <= set(pq.read_table("out/metrics.parquet")["metric"].to_pylist())
    assert "income" in Path("out/report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_fail_on_drift_exits_with_status_3_only_if_an_incident_opens(loans):
    run_command("replay events.csv --out out --fail-on-drift", expected_exit_code=3)
    pq.write_table(loans[1_000:2_000], "stationary.parquet")
    run_command("replay stationary.parquet --reference reference.parquet --out out --fail-on-drift")


@pytest.mark.slow
def test_insufficient_data_is_not_reported_as_healthy(loans):
    pq.write_table(loans[:10], "short.parquet")
    result = run_command("replay short.parquet --reference reference.parquet --out out")
    assert "Insufficient data" in result.stdout
    result = run_command("replay short.parquet --out out --fail-on-drift", expected_exit_code=2)
    assert "too few events" in result.stderr


@pytest.mark.slow
def test_saved_reference_reproduces_the_incidents_and_detects_truncation():
    fitted = run_command(
        "replay events.csv --reference reference.parquet --save-reference a.sdref --out a --json"
    )
    loaded = run_command("replay events.csv --reference a.sdref --out b --json")
    assert json.loads(fitted.stdout)["incidents"] == json.loads(loaded.stdout)["incidents"] != []
    Path("a.sdref").write_bytes(Path("a.sdref").read_bytes()[:-9])
    assert (
        "damaged" in run_command("replay events.csv --reference a.sdref --out b", expected_exit_code=1).stderr
    )


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("replay --out out", "pass either EVENTS"),
        ("replay --from 2025-01-01 --out out", "needs --config"),
        ("replay missing.csv --out out", "missing.csv does not exist"),
        ("replay events.csv --reference missing.csv --out out", "missing.csv does not exist"),
        ("replay events.csv --labels reference.parquet --out out", 'has no field "label"'),
        ("replay events.csv --out labels.csv", "cannot write to the directory labels.csv"),
    ],
)
def test_invalid_usage_exits_with_status_2_and_the_cause(command_line, expected_message):
    assert expected_message in run_command(command_line, expected_exit_code=2).stderr
