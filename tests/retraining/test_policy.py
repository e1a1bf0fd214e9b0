"""When a retrain request is published, deferred or withheld."""

from dataclasses import replace

import numpy as np
import pytest

from streamdrift.config import Config
from streamdrift.incidents.history import IncidentHistory
from streamdrift.incidents.incident import Incident, Subject
from streamdrift.incidents.manager import IncidentManager
from streamdrift.retraining.requests import RetrainPublisher, RetrainPublisherState, RetrainRequest
from streamdrift.times import DAY, HOUR, parse_time
from testkit.label_driver import prepare_label_input, run_label_pipeline
from testkit.label_streams import DATA_FAULTS, START_TIME, apply_label_shift, generate_labeled_stream
from testkit.retrain_cases import RETRAIN_CASES, replay_labeled_stream
from tests.labels.scenarios import (
    CHANGE_DAY,
    CHANGE_TIME,
    generate_short_stream,
    get_incident_kinds,
    get_request_times,
    get_retrain_strategies,
    make_incident_history,
    run_with_reference,
)

pytestmark = pytest.mark.slow


@pytest.mark.extended
@pytest.mark.parametrize("fault", DATA_FAULTS)
def test_data_fault_withholds_request_when_labels_arrive_after_repair(fault):
    stream = generate_short_stream(fault, last_days=5, days=19).with_label_delays(6 * DAY)
    result = run_with_reference(
        stream, make_incident_history("data_quality", CHANGE_TIME, CHANGE_TIME + 5 * DAY)
    )
    (incident,) = result.incidents
    assert result.retrain_requests == []
    assert (incident["kind"], incident["related"], incident["features"]) == ("performance", ["cause"], ["x0"])
    assert incident["retrain"].startswith("withheld: broken data")


def test_error_burst_during_fault_is_attributed_to_fault():
    stream = generate_short_stream("removed", days=18)
    is_in_burst = stream.time > CHANGE_TIME + 6 * DAY
    result = run_with_reference(
        replace(stream, label=np.where(is_in_burst, 1 - stream.label, stream.label)),
        make_incident_history("schema", CHANGE_TIME),
    )
    assert (get_incident_kinds(result), result.retrain_requests) == (["performance"], [])


def test_faulty_input_explains_loss_detected_days_later():
    stream = generate_short_stream("concept", 2.0, days=15, change_day=CHANGE_DAY + 2.5, per_day=4000)
    stream.features["x3"][stream.time > CHANGE_TIME] = np.nan
    result = run_with_reference(stream, make_incident_history("data_quality", CHANGE_TIME, feature="x3"))
    assert (get_incident_kinds(result), result.retrain_requests) == (["performance"], [])


def test_unit_change_first_classified_as_drift_causes_no_request():
    incidents = make_incident_history("covariate", CHANGE_TIME)
    incidents.add_revision(
        CHANGE_TIME + 2 * DAY, Incident("cause", "schema", "critical", CHANGE_TIME, CHANGE_TIME, "", ("x0",))
    )
    result = run_with_reference(generate_short_stream("unit"), incidents)
    assert (get_incident_kinds(result), result.retrain_requests) == (["performance"], [])


def test_loss_that_outlasts_fault_requests_training_from_repair():
    (request,) = run_with_reference(
        generate_short_stream("concept"),
        make_incident_history("data_quality", CHANGE_TIME, CHANGE_TIME + DAY),
    ).retrain_requests
    assert parse_time(request["train_from"]) >= CHANGE_TIME + DAY


def test_harmless_earlier_fault_does_not_block_request():
    result = run_with_reference(
        generate_short_stream("concept"), make_incident_history("data_quality", CHANGE_TIME - 5 * DAY)
    )
    assert get_retrain_strategies(result) == ["recent_only"]


def test_schema_change_lasting_30_days_requests_rebuild():
    result = run_with_reference(
        generate_short_stream("unit", days=48, per_day=600), make_incident_history("schema", CHANGE_TIME)
    )
    assert get_retrain_strategies(result) == ["rebuild"]
    assert 30 * DAY <= get_request_times(result)[0] - CHANGE_TIME < 35 * DAY


def test_late_labels_do_not_extend_schema_change_duration():
    stream = generate_short_stream("unit", days=12, per_day=600)
    stream = stream.with_label_delays(np.random.default_rng(0).exponential(8 * DAY, len(stream.time)))
    assert stream.label_time.max() > CHANGE_TIME + 40 * DAY
    assert run_with_reference(stream, make_incident_history("schema", CHANGE_TIME)).retrain_requests == []


def test_rebase_that_accepts_schema_change_requests_rebuild():
    stream = generate_short_stream("unit", days=16)
    config = Config()
    rebase_time = CHANGE_TIME + 3 * DAY
    events = stream.to_event_table(include_labels=True)
    split_row = int(np.searchsorted(stream.time, rebase_time))
    old_input = prepare_label_input(config, events[12_000:split_row], reference=events[:12_000])
    new_input = prepare_label_input(
        config, events[split_row:], reference=events[stream.change_row : stream.change_row + 4000]
    )
    pipeline = old_input.create_pipeline(
        config, make_incident_history("schema", CHANGE_TIME, rebase_time, accepted=True)
    )
    pipeline.schedule_reference(new_input.setup, new_input.baseline, rebase_time, None)
    pipeline.add(*old_input.row_batches)
    pipeline.add(*new_input.row_batches)
    pipeline.finish()
    messages = pipeline.incidents.drain_messages()
    request, resolution = messages[-2:]
    assert (request.time, request.data["strategy"]) == (rebase_time, "rebuild")
    assert resolution.data["accepted"] and pipeline.incidents.list_open_incidents() == []


@pytest.mark.parametrize(("first_strategy", "is_rebuild_kept"), [("recent_only", True), ("rebuild", False)])
def test_deferred_rebuild_is_cleared_only_by_another_rebuild(first_strategy, is_rebuild_kept):
    publisher = RetrainPublisher(
        IncidentManager(Config()), 7 * DAY, RetrainPublisherState(last_request_time=START_TIME)
    )
    rebuild = RetrainRequest("rebuild", "", ("schema",), START_TIME, START_TIME + DAY, 500)
    publisher.request_retrain(rebuild, START_TIME + DAY)
    publisher.request_retrain(
        replace(rebuild, strategy=first_strategy, incidents=("other",)), START_TIME + 7 * DAY
    )
    assert [message.subject for message in publisher.incidents.drain_messages()] == ["other"]
    assert publisher.state.deferred_request == (rebuild if is_rebuild_kept else None)


@pytest.mark.extended
@pytest.mark.parametrize(("cooldown", "days"), [("1h", 4), ("7d", 7)])
def test_second_change_is_requested_after_cooldown(cooldown, days):
    stream = generate_short_stream("concept", 0.6, days=22)
    stream = replace(
        stream, label=np.where(stream.time > CHANGE_TIME + 4 * DAY, 1 - stream.label, stream.label)
    )
    first_time, second_time = get_request_times(run_with_reference(stream, retrain={"cooldown": cooldown}))
    assert days - 1 <= (second_time - first_time) / DAY < days + 1.5


@pytest.mark.extended
@pytest.mark.parametrize(("ramp", "strategy"), [(0, "recent_only"), (8, "recency_weighted")])
@pytest.mark.parametrize("shift", [1.0, -1.2])
def test_label_shift_does_not_mask_later_concept_drift(shift, ramp, strategy):
    drifting_stream = generate_short_stream("concept", 0.9, days=34, change_day=19, ramp_days=ramp)
    result = run_with_reference(apply_label_shift(drifting_stream, shift, CHANGE_DAY))
    assert (get_retrain_strategies(result), get_incident_kinds(result)) == (
        ["recalibrate", strategy],
        ["concept"],
    )
    if not ramp:
        assert abs(parse_time(result.retrain_requests[1]["train_from"]) - START_TIME - 19 * DAY) < 6 * HOUR


def test_second_sudden_change_has_its_own_onset():
    stream = generate_short_stream("concept", 0.6, days=22)
    second_onset = CHANGE_TIME + 4 * DAY
    result = run_with_reference(
        replace(stream, label=np.where(stream.time > second_onset, 1 - stream.label, stream.label))
    )
    assert abs(parse_time(result.retrain_requests[1]["train_from"]) - second_onset) < HOUR


@pytest.mark.extended
def test_weekly_seasonality_of_degraded_model_is_not_a_second_change():
    stream = generate_labeled_stream(1, traffic="seasonal", days=40)
    result = run_with_reference(apply_label_shift(stream, 1.0, CHANGE_DAY))
    assert get_retrain_strategies(result) == ["recalibrate"]


def test_degradation_within_reference_is_excluded_from_baseline():
    stream = generate_short_stream("concept", days=22)
    config = Config()
    events = stream.to_event_table(include_labels=True)
    split_row = int(np.searchsorted(stream.time, START_TIME + 20 * DAY))
    result = run_label_pipeline(
        config, prepare_label_input(config, events[split_row:], reference=events[:split_row])
    )
    (request,) = result.retrain_requests
    assert abs(parse_time(request["train_from"]) - CHANGE_TIME) < DAY
    assert any("got much worse" in warning for warning in result.pipeline.collect_warnings())


@pytest.mark.parametrize(("change", "expected"), [("concept", ["recent_only"]), ("stuck", [])])
def test_rare_fault_explains_only_loss_of_affected_rows(change, expected):
    stream = generate_short_stream(change)
    if change == "concept":
        is_missing = (stream.time > CHANGE_TIME) & (np.arange(len(stream.time)) % 30 == 0)
        stream.features["x0"][is_missing] = np.nan
    result = run_with_reference(stream, make_incident_history("data_quality", CHANGE_TIME))
    assert get_retrain_strategies(result) == expected


@pytest.mark.parametrize(("feature", "days"), [("prediction", 1), ("x0", 8)])
def test_input_fault_reclassified_as_drift_withholds_request_for_a_week(feature, days):
    subject = Subject.PREDICTIONS if feature == "prediction" else Subject.INPUTS
    fault = Incident(
        "cause", "data_quality", "critical", CHANGE_TIME, CHANGE_TIME, "", (feature,), subjects=(subject,)
    )
    incidents = IncidentHistory()
    incidents.add_revision(CHANGE_TIME, fault)
    incidents.add_revision(
        CHANGE_TIME + DAY, replace(fault, kind="covariate" if feature == "x0" else "prediction")
    )
    [request_time] = get_request_times(
        run_with_reference(generate_short_stream("concept", days=22), incidents)
    )
    assert days - 0.2 <= (request_time - CHANGE_TIME) / DAY < days + 1.5


def test_prediction_fault_reclassified_as_covariate_drift_does_not_withhold_request():
    fault = Incident(
        "cause",
        "schema",
        "critical",
        CHANGE_TIME,
        CHANGE_TIME,
        "",
        ("prediction",),
        subjects=(Subject.PREDICTIONS,),
    )
    incidents = IncidentHistory()
    incidents.add_revision(CHANGE_TIME, fault)
    incidents.add_revision(CHANGE_TIME + DAY, replace(fault, kind="covariate", features=("x5", "prediction")))
    result = run_with_reference(generate_short_stream("concept"), incidents)
    assert get_retrain_strategies(result) == ["recent_only"]


@pytest.mark.parametrize(("change", "expected"), [("concept", ["rebuild"]), (None, [])])
def test_lasting_prediction_schema_change_requests_rebuild_only_if_harmful(change, expected):
    incidents = IncidentHistory()
    incidents.add_revision(
        CHANGE_TIME,
        Incident(
            "cause",
            "schema",
            "critical",
            CHANGE_TIME,
            CHANGE_TIME,
            "",
            ("prediction",),
            subjects=(Subject.PREDICTIONS,),
        ),
    )
    result = run_with_reference(generate_short_stream(change, days=48, per_day=600), incidents)
    assert get_retrain_strategies(result) == expected


@pytest.mark.parametrize(
    "name", ["sudden concept drift", "prior rises", "harmless covariate drift", "broken data: nulls"]
)
def test_full_replay_requests_expected_strategy(name):
    case = RETRAIN_CASES[name]
    _, requests = replay_labeled_stream(
        generate_labeled_stream(
            1, case.change, case.size, days=18, change_day=15, per_day=1000, **case.stream_options
        )
    )
    assert [request["strategy"] for request in requests] == (
        [case.expected_strategy] if case.expected_strategy else []
    )


def test_repaired_fault_resolves_and_later_drift_opens_new_incident():
    stream = generate_short_stream("magic value", last_days=2, days=20)
    label = np.where(
        stream.time > CHANGE_TIME + 5 * DAY, np.random.default_rng(0).permutation(stream.label), stream.label
    )
    result = run_with_reference(
        replace(stream, label=label),
        make_incident_history("data_quality", CHANGE_TIME, CHANGE_TIME + 2 * DAY),
    )
    assert (get_incident_kinds(result), get_retrain_strategies(result)) == (
        ["performance", "concept"],
        ["recent_only"],
    )
    assert parse_time(result.incidents[0]["resolved"]) < CHANGE_TIME + 4 * DAY
