import numpy as np
import pyarrow as pa
import pytest

from streamdrift import replay_events
from streamdrift.incidents.messages import list_latest_incidents
from streamdrift.report.health_summary import summarize_health
from streamdrift.report.live_state import LiveState, SidecarActivity
from tests.report.builders import make_incident_message, make_retrain_message, make_summary


def summarize_messages(alerts=(), signals=(), has_recent_performance=True, **summary_overrides):
    summary = make_summary(**summary_overrides)
    return summarize_health(list_latest_incidents(alerts), signals, summary, has_recent_performance)


def test_level_is_good_with_recent_performance_and_only_resolved_incidents():
    health = summarize_messages([make_incident_message(1), make_incident_message(1, resolved=True)])
    assert health.level == "good"
    assert health.actions == ()


@pytest.mark.parametrize(
    "summary_overrides",
    [
        {"phase": "warming_up", "warmup_progress": 0.4},
        {"phase": "insufficient_data"},
        {"phase": None},
        {"rejected": 30_000},
        {"stray": 30_000},
    ],
)
def test_level_is_unknown_with_insufficient_data(summary_overrides):
    health = summarize_messages(**summary_overrides)
    assert health.level == "unknown"
    assert "all right" not in health.headline
    assert health.actions


@pytest.mark.parametrize("activity", SidecarActivity)
def test_level_is_good_only_while_the_sidecar_is_live(activity):
    health = summarize_health([], [], make_summary(), True, LiveState(activity, now=0))
    assert health.level == ("good" if activity is SidecarActivity.LIVE else "unknown")


def test_performance_is_reported_as_unknown_without_labels():
    health = summarize_messages(has_recent_performance=False)
    assert health.level == "info"
    assert "performance is unknown" in health.headline
    assert "Send predictions" in health.actions[0].title
    health = summarize_messages(has_recent_performance=False, joined=5000)
    assert health.actions[0].title == "Wait for more labels"


def test_data_fault_has_priority_over_drift_and_advises_against_retraining():
    schema_fault = make_incident_message(2, "schema", day=21, severity="critical")
    health = summarize_messages([make_incident_message(1), schema_fault])
    assert health.level == "critical"
    assert health.headline == "The model is being fed broken data"
    assert "do not retrain" in health.actions[0].title
    assert len(health.actions) == 2


def test_retrain_signal_sets_the_headline_only_while_its_incident_is_open():
    opened = make_incident_message(1, "concept")
    signals = [make_retrain_message(opened)]
    health = summarize_messages([opened], signals)
    assert health.headline == "The model needs retraining"
    assert [action.title for action in health.actions] == ["Retrain on recent data only"]
    (range_text,) = dict(health.actions[0].plan)["Range"]
    assert "1,200 labelled rows from 2025-01-21 00:00 to 2025-01-21 01:00" in range_text

    resolved = make_incident_message(1, "concept", resolved=True)
    health = summarize_messages([opened, resolved, make_incident_message(2)], signals)
    assert health.headline == "The model's inputs have changed"


@pytest.mark.parametrize(("kind", "is_accepted"), [("schema", True), ("concept", False)])
def test_retrain_signal_after_a_rebase_or_a_new_version_applies_until_its_ttl(kind, is_accepted):
    resolved = make_incident_message(1, kind, resolved=True)
    resolved["data"]["accepted"] = is_accepted
    signals = [make_retrain_message(resolved)]
    assert summarize_messages([resolved], signals, newest="2025-01-25T00:00:00Z").level == "critical"
    assert summarize_messages([resolved], signals, newest="2025-03-01T00:00:00Z").level == "good"


def test_label_volume_incident_is_reported_as_missing_labels():
    health = summarize_messages([make_incident_message(1, "volume", "label")])
    assert health.headline == "Labels have stopped arriving"


def test_unrelated_data_fault_is_listed_before_retraining():
    concept_drift = make_incident_message(1, "concept")
    data_fault = make_incident_message(2, "data_quality", day=22)
    health = summarize_messages([concept_drift, data_fault], [make_retrain_message(concept_drift)])
    assert health.headline == "The model needs retraining, once its data is fixed"
    assert [action.title.split()[0] for action in health.actions] == ["Fix", "Retrain"]


def test_rebase_is_suggested_only_for_an_old_open_incident():
    alerts = [make_incident_message(1)]
    assert "rebase" in summarize_messages(alerts, newest="2025-03-01T00:00:00Z").actions[-1].title
    assert "rebase" not in summarize_messages(alerts, newest="2025-01-25T00:00:00Z").actions[-1].title


@pytest.mark.parametrize(("invalid_count", "exceeds_limit"), [(180, False), (360, True)])
def test_replay_counts_each_invalid_timestamp_as_one_dropped_record(tmp_path, invalid_count, exceeds_limit):
    epoch_seconds = 1_736_121_600 + 200 * np.arange(6000)
    epoch_seconds[-invalid_count:] += 3650 * 86_400
    events = pa.table({"ts": epoch_seconds, "x": np.random.default_rng(0).normal(size=6000)})
    replay_events(events, out=tmp_path)
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert ("Too many records were not evaluated" in html) == exceeds_limit
    assert (f"{invalid_count} were rejected or misdated" in html) == exceeds_limit
