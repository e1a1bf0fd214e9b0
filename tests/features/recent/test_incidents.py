"""The recent-baseline detector inside the engine, beside the reference detectors."""

import numpy as np
import pytest

from streamdrift import Monitor, replay_events
from streamdrift.times import DAY, HOUR, parse_time
from testkit.feature_streams import START_TIME, generate_feature_stream

ONSET = START_TIME + 15 * DAY + HOUR
CONFIG = {"reference": {"warmup": "14d"}}


@pytest.fixture(scope="module")
def events():
    """``load`` has a default filled in for two days."""
    stream = generate_feature_stream(
        "seasonal", seed=1, days=19, per_day=600, feature_count=15
    ).compute_columns()
    is_faulty = (stream.times >= ONSET) & (stream.times < ONSET + 2 * DAY)
    stream.columns["load"][is_faulty & (np.random.default_rng(0).random(len(is_faulty)) < 0.4)] = 5.0
    return stream.to_table()


@pytest.mark.slow
@pytest.mark.parametrize("has_reference", [False, True])
def test_fault_that_both_baselines_see_is_one_incident(events, has_reference):
    if has_reference:
        row_count = int(np.searchsorted(events["ts"].cast("int64"), START_TIME + 14 * DAY))
        result = replay_events(events.slice(row_count), reference=events.slice(0, row_count))
    else:
        result = replay_events(events, config=CONFIG)
    [incident] = [each for each in result.incidents if each["severity"] != "info"]
    assert incident["features"][0] == "load"
    assert {each["detector"].startswith("recent_") for each in incident["evidence"]} == {False, True}
    assert 0 < parse_time(incident["resolved"]) - (ONSET + 2 * DAY) <= DAY


@pytest.mark.slow
def test_restarted_monitor_equals_replay(events, tmp_path):
    monitor = Monitor(config=CONFIG)
    messages = []
    for start in range(0, len(events), 1100):
        messages += monitor.update(events.slice(start, 1100))
        monitor.save(tmp_path / "state")
        monitor = Monitor.load(tmp_path / "state", config=CONFIG)
    messages += monitor.finish()
    expected = replay_events(events, config=CONFIG).alerts
    assert expected
    assert [(each["id"], each["data"]["summary"]) for each in messages] == [
        (each["id"], each["data"]["summary"]) for each in expected
    ]
