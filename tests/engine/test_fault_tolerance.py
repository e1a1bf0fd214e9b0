"""Bad records, sparse panes and config changes cause no crash, missed incident or false incident."""

from itertools import chain, pairwise

import numpy as np
import pyarrow as pa
import pytest

from streamdrift.engine.fitting import fit_reference
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.engine.pre_aggregator import PreAggregator
from streamdrift.times import DAY, HOUR, MINUTE
from testkit.engine_driver import filter_opened_messages, run_engine
from tests.scenarios import (
    EVENTS_PER_DAY,
    ONSET_ROW,
    START_TIME,
    decode_columns,
    generate_stationary_stream,
    list_transitions_and_kinds,
    make_config,
    process_events,
    report_idle_source,
)

pytestmark = pytest.mark.slow


def restart_runner(runner, **settings):
    return LocalRunner(make_config(**settings), state=runner.aggregator.state)


def assert_single_open_fault(messages):
    """One incident opens and stays open. The records come in bursts, so their proportion may be revised."""
    opening, *revisions = list_transitions_and_kinds(messages)
    assert opening == ("opened", "data_quality")
    assert revisions in ([], [("updated", "data_quality")])


def test_incident_stays_open_while_a_partition_has_only_rejected_records():
    events = decode_columns(generate_stationary_stream(16))
    runner = LocalRunner(make_config())
    messages = process_events(runner, events.slice(0, ONSET_ROW))
    report_idle_source(runner, "events/1", MINUTE)
    for start in range(ONSET_ROW, len(events), 100):
        runner.process_batch("events/1", events.slice(0, 0), np.zeros(30, int))
        messages += process_events(runner, events.slice(start, start + 100))
    assert_single_open_fault(messages)


def test_rejected_records_are_counted_when_the_next_panes_are_empty():
    """A job writes for two hours in every six. At its start it sends one partition invalid records."""
    columns = generate_stationary_stream(12)
    job_indices, time_offsets = np.divmod(columns["ts"] - START_TIME, 6 * HOUR)
    columns["ts"] = START_TIME + job_indices * 6 * HOUR + time_offsets // 3
    events = decode_columns(columns)
    runner = LocalRunner(make_config())
    job_start_rows = np.searchsorted(job_indices, np.arange(40, 49)).tolist()
    messages = process_events(runner, events.slice(0, job_start_rows[0]))
    report_idle_source(runner, "events/1", MINUTE)
    for first_row, end_row in pairwise(job_start_rows):
        messages += process_events(runner, events.slice(first_row, first_row + 40))
        runner.process_batch("events/1", events.slice(0, 0), np.zeros(200, int))
        for start in range(first_row + 40, end_row, 20):
            messages += process_events(runner, events.slice(start, min(start + 20, end_row)))
    assert_single_open_fault(messages)


def test_ignoring_a_feature_resolves_its_incident_without_reporting_a_removal():
    columns = generate_stationary_stream(16)
    runner = LocalRunner(make_config())
    columns["debt"][ONSET_ROW:] += 2
    first_events = decode_columns(columns).slice(0, 12 * EVENTS_PER_DAY)
    (opened,) = filter_opened_messages(process_events(runner, first_events))
    settings = {"fields": {"ignore": ["debt"]}}
    remaining_events = decode_columns(columns, make_config(**settings)).slice(
        12 * EVENTS_PER_DAY, 16 * EVENTS_PER_DAY
    )
    (message,) = run_engine(restart_runner(runner, **settings), remaining_events)
    assert (message.subject, message.type) == (opened.subject, "streamdrift.incident.resolved")


def run_with_debt_ignored(columns, first_row, end_row):
    """Ignore ``debt`` in ``[first_row, end_row)``. Return the messages from before, during and after."""
    runner = LocalRunner(make_config())
    messages_by_phase = []
    for ignored_features, row_range in (
        ([], (0, first_row)),
        (["debt"], (first_row, end_row)),
        ([], (end_row, len(columns["ts"]))),
    ):
        settings = {"fields": {"ignore": ignored_features}}
        runner = restart_runner(runner, **settings)
        events = decode_columns(columns, make_config(**settings)).slice(*row_range)
        messages_by_phase.append(process_events(runner, events))
    return messages_by_phase


@pytest.mark.extended
@pytest.mark.parametrize("row_count", [40, 150, 300, 600, 1100, 2100, 4500])
@pytest.mark.parametrize("other_drift", [0, 2])
def test_temporarily_ignored_feature_opens_no_incident(other_drift, row_count):
    columns = generate_stationary_stream(15)
    columns["months"][ONSET_ROW:] *= 1 + other_drift
    messages = chain(*run_with_debt_ignored(columns, ONSET_ROW, ONSET_ROW + row_count))
    reported_features = {name for message in messages for name in message.data["features"]}
    assert reported_features == ({"months"} if other_drift else set())


def test_feature_ignored_only_by_the_pre_aggregator_is_not_reported_as_removed():
    columns = generate_stationary_stream()
    runner = LocalRunner(make_config())
    runner.process_batch("events/0", decode_columns(columns).slice(0, ONSET_ROW))
    config = make_config(fields={"ignore": ["debt"]})
    runner.pre_aggregator = PreAggregator(config)
    assert run_engine(runner, decode_columns(columns, config).slice(ONSET_ROW, 14 * EVENTS_PER_DAY)) == []


@pytest.mark.parametrize(("change", "kind"), [(2, "covariate"), (np.nan, "data_quality")])
def test_persistent_change_is_reported_once_its_feature_is_no_longer_ignored(change, kind):
    columns = generate_stationary_stream(17)
    end_row = 16 * EVENTS_PER_DAY
    columns["debt"][ONSET_ROW:] += change
    _, _, later_messages = run_with_debt_ignored(columns, 11 * EVENTS_PER_DAY, end_row)
    (reopened,) = filter_opened_messages(later_messages)
    assert (reopened.data["kind"], reopened.data["features"]) == (kind, ["debt"])
    assert reopened.time < columns["ts"][end_row + 200]


def test_pane_with_only_a_prediction_produces_no_message():
    """This happens when a response is logged just after its request, and its id is not sampled."""
    columns = generate_stationary_stream(10)
    config = make_config(format={"events": "kserve"})
    columns["prediction"] = np.random.default_rng(0).random(len(columns["ts"]))
    runner = LocalRunner(config, reference=fit_reference(lambda: [decode_columns(columns)], config))
    responses = {"ts": START_TIME + DAY * np.arange(3), "prediction": np.full(3, 0.5)}
    assert run_engine(runner, decode_columns(responses, config)) == []


def test_metrics_of_an_evicted_model_version_are_independent_of_the_batch_size():
    columns = generate_stationary_stream(14)
    columns["prediction"] = np.random.default_rng(0).random(len(columns["ts"]))
    columns["model_version"] = np.maximum((columns["id"] - ONSET_ROW) // 200, 0).astype(str)
    events = decode_columns(columns)

    def collect_first_version_psi_rows(batch_size):
        runner = LocalRunner(make_config())
        parts = [events.slice(start, start + batch_size) for start in range(0, len(events), batch_size)]
        tables = [runner.process_batch("events/0", part)[1].metrics for part in parts]
        tables.append(runner.finish().metrics)
        rows = pa.concat_tables(tables).to_pylist()
        return [row for row in rows if (row["metric"], row["model_version"]) == ("psi", "0")]

    assert collect_first_version_psi_rows(len(events)) == collect_first_version_psi_rows(1000) != []


def test_time_zone_change_takes_effect_only_with_a_rebase():
    columns = generate_stationary_stream()
    runner = LocalRunner(make_config())
    columns["debt"] += 3 * np.sin(2 * np.pi * columns["ts"] / DAY)
    events = decode_columns(columns)
    runner.process_batch("events/0", events.slice(0, ONSET_ROW))
    runner = restart_runner(runner, time={"zone": "Asia/Tokyo"})
    assert run_engine(runner, events.slice(ONSET_ROW, len(events))) == []
    assert any("takes effect with a rebase" in warning for warning in runner.aggregator.get_status().warnings)
