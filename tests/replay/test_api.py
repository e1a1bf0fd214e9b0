"""The Python API returns the messages of a replay, in whichever form the events are passed."""

import numpy as np
import pytest

import streamdrift
from streamdrift import InputError, Monitor, StateError, api, replay_events

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def expected_messages(loans):
    messages = replay_events(loans[1_000:], reference=loans[:1_000]).messages
    assert messages[0]["data"]["features"] == ["income"]
    return messages


SPLITTERS_BY_INPUT_FORM = {
    "table": lambda table: [table],
    "shuffled table": lambda table: [table.take(np.random.default_rng(0).permutation(len(table)))],
    "batches": lambda table: table.to_batches(700),
    "frames": lambda table: [batch.to_pandas() for batch in table.to_batches(900)],
    "frame indexed by time": lambda table: [table.to_pandas().set_index("ts")],
    "list": lambda table: [table.to_pylist(), []],
    "one at a time": lambda table: table.to_pylist(),
    "rows of a frame": lambda table: [row.to_dict() for _, row in table.to_pandas().iterrows()],
}


@pytest.mark.parametrize("input_form", SPLITTERS_BY_INPUT_FORM)
def test_monitor_returns_the_messages_of_a_replay(input_form, loans, expected_messages):
    monitor = Monitor(loans[:1_000])
    messages = [
        message
        for part in SPLITTERS_BY_INPUT_FORM[input_form](loans[1_000:])
        for message in monitor.update(part)
    ]
    assert messages + monitor.finish() == expected_messages


def test_replay_and_monitor_return_both_pipelines_messages_in_time_order(loans, outcomes):
    labels = outcomes["label"].to_numpy()
    flipped_events = loans.append_column(
        "label", [np.where(np.arange(len(loans)) < 1_200, labels, 1 - labels)]
    )
    result = replay_events(flipped_events[1_000:], reference=flipped_events[:1_000])
    times = [message["time"] for message in result.messages]
    assert times == sorted(times)
    assert [incident["kind"] for incident in result.incidents][-1] == "covariate"
    assert len(result.incidents) > 1
    monitor = Monitor(flipped_events[:1_000])
    assert monitor.update(flipped_events[1_000:]) + monitor.finish() == result.messages


def test_buffered_record_is_unaffected_by_later_changes_to_its_dict(loans, expected_messages, monkeypatch):
    monkeypatch.setattr(api, "_MAX_BUFFERED_RECORDS", 300)
    monitor = Monitor(loans[:1_000])
    messages = []
    record = {"features": {}}
    for row in loans[1_000:].to_pylist():
        record.update({key: row.pop(key) for key in ("id", "ts", "prediction")})
        record["features"].update(row)
        messages += monitor.update(record)
    assert messages
    assert messages + monitor.finish() == expected_messages


def test_loaded_monitor_continues_where_it_was_saved(loans, expected_messages, working_directory):
    streamdrift.save_reference(loans[:1_000], "loans.sdref")
    monitor = Monitor("loans.sdref")
    messages = monitor.update(loans[1_000:2_010].rename_columns({"ts": "timestamp"}))
    monitor.save("monitor.bin")
    monitor = Monitor.load("monitor.bin")
    messages += monitor.update(loans[2_010:].rename_columns({"ts": "timestamp"}))
    assert messages + monitor.finish() == expected_messages
    with pytest.raises(InputError, match="has finished"):
        monitor.update({"x": 1})
    with pytest.raises(StateError, match=r"loans\.sdref"):
        Monitor.load("loans.sdref")


def test_labels_added_one_at_a_time_produce_the_metrics_of_a_replay(loans, outcomes):
    config = {"reference": {"warmup": "10d"}, "labels": {"revisions": False}}
    monitor = Monitor(config=config)
    for event, label in zip(loans.to_pylist(), outcomes.drop_columns("ts").to_pylist(), strict=True):
        monitor.update(event)
        monitor.update_labels(label)
    monitor.finish()

    def list_auc_values(metrics):
        return [row["value"] for row in metrics.to_pylist() if row["metric"] == "auc"]

    assert monitor.status()["joined"] == len(loans)
    replay_result = replay_events(loans, labels=outcomes, config=config)
    assert list_auc_values(monitor.take_metrics()) == list_auc_values(replay_result.metrics) != []
    assert len(monitor.take_metrics()) == 0


def test_invalid_records_and_values_do_not_stop_the_monitor(loans):
    frame = loans[1_000:1_200].to_pandas().astype({"income": object})
    frame.loc[3, "income"] = "n/a"
    monitor = Monitor(loans[:1_000])
    monitor.update(frame)
    monitor.update([{"ts": "never", "age": 1}, 7])
    assert [record.position for record in monitor.rejected] == ["events record 201", "events record 202"]
    assert (monitor.status()["events"], monitor.status()["rejected"]) == (202, 2)
    with pytest.raises(InputError, match="found int"):
        monitor.update(7)
