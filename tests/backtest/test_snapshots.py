from itertools import pairwise

import pytest

from streamdrift.backtest.snapshots import RunnerSnapshotStore
from streamdrift.engine.local_runner import LocalRunner
from testkit.engine_driver import filter_opened_messages, run_engine
from tests.scenarios import EVENTS_PER_DAY, ONSET_ROW, decode_columns, generate_stationary_stream, make_config


@pytest.mark.slow
def test_restored_runner_matches_the_original_regardless_of_other_restores():
    columns = generate_stationary_stream()
    columns["debt"][ONSET_ROW:] += 1
    columns["id"][ONSET_ROW + EVENTS_PER_DAY :: 2] = columns["id"][: 3 * EVENTS_PER_DAY : 2]
    events = decode_columns(columns)
    other_columns = generate_stationary_stream(seed=1) | {"ts": columns["ts"], "months": -columns["months"]}
    other_events = decode_columns(other_columns)
    # During the warm-up, before the onset, and during an incident.
    snapshot_rows = (EVENTS_PER_DAY, ONSET_ROW - EVENTS_PER_DAY, ONSET_ROW + EVENTS_PER_DAY // 2)

    runner = LocalRunner(make_config())
    snapshots = RunnerSnapshotStore()
    messages = []
    message_counts_by_row = {}
    for start_row, end_row in pairwise((0, *snapshot_rows)):
        _, output = runner.process_batch("events/0", events.slice(start_row, end_row))
        messages += output.messages
        snapshots.save_snapshot(end_row, runner)
        message_counts_by_row[end_row] = len(messages)
    messages += run_engine(runner, events.slice(snapshot_rows[-1], len(events)))
    opened_kinds = [message.data["kind"] for message in filter_opened_messages(messages)]
    assert opened_kinds == ["covariate", "data_quality"]

    for row in reversed(snapshot_rows):
        expected = messages[message_counts_by_row[row] :]
        assert run_engine(snapshots.restore_snapshot(row), other_events.slice(row, len(events))) != expected
        assert run_engine(snapshots.restore_snapshot(row), events.slice(row, len(events))) == expected
