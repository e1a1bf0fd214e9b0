"""Fitting, serializing and replacing a reference."""

import numpy as np
import pytest

from streamdrift.engine.fitting import fit_reference
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.engine.reference import Reference
from streamdrift.errors import InputError
from streamdrift.serialization import codec
from streamdrift.times import DAY
from testkit.engine_driver import filter_opened_messages, run_engine
from tests.scenarios import (
    EVENTS_PER_DAY,
    ONSET_ROW,
    decode_columns,
    detect_incidents,
    detect_single_incident,
    generate_stationary_stream,
    make_config,
    make_period_setting,
    process_events,
)


@pytest.mark.slow
def test_rebase_accepts_open_incidents_and_continues_monitoring():
    columns = generate_stationary_stream(30)
    columns["months"][ONSET_ROW:] /= 12
    columns["debt"][26 * EVENTS_PER_DAY :] += 1.5
    events = decode_columns(columns)
    runner = LocalRunner(make_config(alerts={"settle_after": "30d"}))
    messages = process_events(runner, events.slice(0, 20 * EVENTS_PER_DAY))
    reference_events = events.slice(11 * EVENTS_PER_DAY, 19 * EVENTS_PER_DAY)
    runner.schedule_reference(fit_reference(lambda: [reference_events], make_config()))
    messages += run_engine(runner, events.slice(20 * EVENTS_PER_DAY, len(events)))
    transitions = [
        (m.data["features"][0], m.data["accepted"]) for m in messages if not m.type.endswith("updated")
    ]
    assert transitions == [("months", False), ("months", True), ("debt", False)]
    assert "during_rebase" not in runner.aggregator.get_status().counters


@pytest.mark.slow
def test_excluded_period_is_not_part_of_the_reference():
    columns = generate_stationary_stream()
    columns["debt"][3 * EVENTS_PER_DAY + 200 : 4 * EVENTS_PER_DAY - 200] = np.nan
    columns["debt"][ONSET_ROW : ONSET_ROW + 500] = np.nan
    assert detect_incidents(columns) == []
    incident = detect_single_incident(
        columns, reference={"warmup": "8d", "exclude": [make_period_setting(3, 4)]}
    )
    assert incident["kind"] == "data_quality"


def test_too_few_events_are_neither_healthy_nor_drifted():
    reference_events = decode_columns(generate_stationary_stream(8))
    runner = LocalRunner(make_config())
    run_engine(runner, reference_events.slice(0, 60))
    assert runner.aggregator.get_status().phase == "warming_up"
    columns = generate_stationary_stream(1, seed=2)
    columns["debt"] += 50
    runner = LocalRunner(make_config(), reference=fit_reference(lambda: [reference_events], make_config()))
    assert run_engine(runner, decode_columns(columns).slice(0, 10)) == []
    assert runner.aggregator.get_status().phase == "insufficient_data"
    with pytest.raises(InputError, match="at least 100"):
        fit_reference(lambda: [reference_events.slice(0, 99)], make_config())


def test_short_reference_has_a_warning_and_detects_a_large_change():
    columns = generate_stationary_stream(3)
    columns["debt"][3000:] += 4
    events = decode_columns(columns)
    runner = LocalRunner(
        make_config(), reference=fit_reference(lambda: [events.slice(0, 500)], make_config())
    )
    opened_messages = filter_opened_messages(run_engine(runner, events.slice(500, len(events))))
    assert [message.data["features"] for message in opened_messages] == [["debt"]]
    assert "cannot show a weekly cycle" in runner.aggregator.get_status().warnings[0]


@pytest.mark.slow
def test_serialized_reference_is_small_and_produces_the_same_messages():
    columns = generate_stationary_stream()
    columns["debt"][ONSET_ROW:] += 1
    events = decode_columns(columns)
    reference = fit_reference(lambda: [events.slice(0, 8 * EVENTS_PER_DAY)], make_config())
    serialized = codec.serialize(reference)
    remaining_events = events.slice(8 * EVENTS_PER_DAY, len(events))
    restored = codec.deserialize(serialized, Reference, "the reference")
    messages = run_engine(LocalRunner(make_config(), reference=restored), remaining_events)
    assert messages == run_engine(LocalRunner(make_config(), reference=reference), remaining_events) != []
    assert len(serialized) - len(codec.serialize(reference.seed_sample)) < 50_000
    assert 0 < reference.seed_sample.nbytes < 200_000


def test_reference_fits_two_days_that_are_five_days_apart():
    columns = generate_stationary_stream(2)
    columns["ts"][columns["ts"] >= columns["ts"][0] + DAY] += 4 * DAY
    reference = fit_reference(lambda: [decode_columns(columns).slice(0, 2900)], make_config())
    assert reference.feature_null_model.event_count > 2800


def test_reference_id_depends_on_the_labels():
    columns = generate_stationary_stream(4)
    rng = np.random.default_rng(0)
    columns["prediction"] = rng.random(len(columns["ts"]))
    labeled_streams = [
        {**columns, "label": rng.random(len(columns["ts"])) < probability}
        for probability in (0.5, columns["prediction"])
    ]
    references = [
        fit_reference(lambda each=each: [decode_columns(each)], make_config()) for each in labeled_streams
    ]
    assert references[0].id != references[1].id
