from streamdrift.backtest.history import BacktestHistory
from streamdrift.backtest.monitor_run import BacktestMonitorRun
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.events.batch import EventBatch
from streamdrift.times import MAX_TIMESTAMP
from tests.scenarios import ONSET_ROW, decode_columns, generate_stationary_stream, make_config


def test_duplicate_id_incident_is_not_attributed_to_the_labels():
    columns = generate_stationary_stream()
    duplicate_count = len(columns["id"][ONSET_ROW::2])
    columns["id"][ONSET_ROW::2] = columns["id"][:duplicate_count]
    events = decode_columns(columns)
    history = BacktestHistory(events, EventBatch.concat([]))
    run = BacktestMonitorRun(LocalRunner(make_config()), history, onsets=[])
    assert [message.data["kind"] for message in run.get_opened_messages()] == ["data_quality"]
    assert run.find_features_in_incidents(int(events.time[ONSET_ROW]), MAX_TIMESTAMP) == set()
