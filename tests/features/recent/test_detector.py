"""The recent-baseline detector, on a weather-like stream whose level never stops wandering."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy.signal import lfilter

from streamdrift.config import parse_config
from streamdrift.features.recent.detector import RecentDetector, RecentDetectorState
from streamdrift.incidents.finding import AcceptedChange
from streamdrift.incidents.muting import MuteSchedule
from streamdrift.serialization.codec import deserialize, serialize
from streamdrift.sketches.row_sample import RowSample, SampleColumn, hash_categories, mix_bits
from streamdrift.sketches.sample_spec import SampleSpec
from streamdrift.times import DAY, HOUR, format_time, parse_time

START_TIME = parse_time("2025-01-06")
WARMUP_END_TIME = START_TIME + 14 * DAY
ONSET = WARMUP_END_TIME + DAY + 2 * HOUR
ROWS_PER_DAY = 480
FEATURES = ("temperature", "dew_point", "fare", "noise", "region", "station")
TEMPERATURE, DEW_POINT, FARE, NOISE, REGION, STATION = range(len(FEATURES))
REGIONS = ("north", "south", "east", "west")
REGION_CODES = hash_categories(REGIONS)
SPEC = SampleSpec(
    columns=tuple(SampleColumn(name, name in ("region", "station")) for name in FEATURES),
    series_indices=(),
    sensitive_features=(),
    reference_category_names=dict(zip(REGION_CODES.astype(int).tolist(), REGIONS, strict=True)),
    pane_duration=HOUR,
    max_hash=2**64 - 1,
    max_pane_rows=1000,
    max_hourly_rows=1000,
    max_daily_rows=4000,
    max_seed_rows=2000,
)


@cache
def generate_sample(days):
    rng = np.random.default_rng(3)
    row_count = days * ROWS_PER_DAY
    times = START_TIME + np.arange(row_count) * (DAY // ROWS_PER_DAY)
    coefficient = 1 - 1 / ROWS_PER_DAY
    weather = 5 * lfilter([np.sqrt(1 - coefficient**2)], [1, -coefficient], rng.normal(size=row_count))
    temperature = 70 + weather + 4 * np.sin(2 * np.pi * (times % DAY) / DAY) + rng.normal(size=row_count)
    columns = [
        temperature.round(1),
        (temperature - 10 + 0.5 * rng.normal(size=row_count)).round(1),
        rng.lognormal(2.5, 0.5, row_count).round(2),
        rng.normal(size=row_count),
        rng.choice(REGION_CODES, row_count),
        rng.integers(1, 40, row_count),
    ]
    hashes = mix_bits(np.arange(row_count))
    values = np.column_stack(columns).astype(np.float32)
    return RowSample(times, hashes, values, np.zeros(row_count, np.float32), np.zeros_like(hashes), {})


def change_values(sample, column, function, start_time=ONSET, duration=2 * DAY, share=1.0, region=None):
    """Replace the values of ``column`` by ``function`` of the selected rows' values [row, column]."""
    is_selected = (sample.times >= start_time) & (sample.times < start_time + duration)
    is_selected &= np.random.default_rng(start_time).random(len(sample)) < share
    if region:
        is_selected &= sample.values[:, REGION] == REGION_CODES[REGIONS.index(region)]
    values = sample.values.copy()
    values[is_selected, column] = function(values[is_selected])
    return replace(sample, values=values)


def create_detector(state=None, settings=None, warmup_end_time=WARMUP_END_TIME, spec=SPEC):
    config = parse_config(settings or {})
    state = state or RecentDetectorState.create(len(FEATURES))
    return RecentDetector(spec, "UTC", warmup_end_time, config, MuteSchedule(config.alerts.mute), state)


@cache
def serialize_warm_state():
    state = RecentDetectorState.create(len(FEATURES))
    create_detector(state).process_rows(
        generate_sample(30).select_time_range(0, WARMUP_END_TIME), WARMUP_END_TIME, {}
    )
    return serialize(state)


def run_detector(sample, end_time=ONSET + 4 * DAY, settings=None, last_ignored_panes=None):
    """Return the changes from the end of the warm-up to ``end_time``."""
    detector = create_detector(
        deserialize(serialize_warm_state(), RecentDetectorState, "the detector"), settings
    )
    return detector.process_rows(
        sample.select_time_range(WARMUP_END_TIME, end_time), end_time, last_ignored_panes or {}
    )


def list_transitions(changes):
    return [(each.transition, each.finding.features[0]) for each in changes if each.transition != "revised"]


def repeat_first_fare_of_station(values):
    _, first_rows, stations = np.unique(values[:, STATION], return_index=True, return_inverse=True)
    return values[first_rows[stations], FARE]


def test_wandering_weather_raises_nothing():
    assert run_detector(generate_sample(30), START_TIME + 30 * DAY) == []


@pytest.mark.parametrize(
    ("column", "function", "share", "expected_text"),
    [
        (FARE, lambda values: np.nan, 0.2, "fare is missing in"),
        (FARE, lambda values: 12.18, 0.2, "fare is 12.18 in"),
        (FARE, lambda values: 7.5, 1, "fare is stuck at 7.5"),
        (FARE, lambda values: 100 * values[:, FARE], 1, "about 100 times the recent ones"),
        (FARE, lambda values: 100 * values[:, FARE], 0.2, "fare is far outside its recent range"),
        (FARE, lambda values: values[:, FARE].round(-1), 1, "a multiple of 10 in 100% of events"),
        (FARE, repeat_first_fare_of_station, 1, "it repeats the last value of the same station"),
        (
            TEMPERATURE,
            lambda values: ((values[:, TEMPERATURE] - 32) / 1.8).round(1),
            1,
            "Fahrenheit to Celsius",
        ),
        (REGION, lambda values: REGION_CODES[0], 1, 'region is stuck at "north"'),
    ],
)
def test_fault_is_described_and_clears_after_its_repair(column, function, share, expected_text):
    changes = run_detector(change_values(generate_sample(30), column, function, share=share))
    assert list_transitions(changes) == [("raised", FEATURES[column]), ("cleared", FEATURES[column])]
    finding = changes[-1].finding
    assert expected_text in finding.description
    assert (finding.severity, finding.segment) == ("critical", None)
    assert changes[0].time <= ONSET + 18 * HOUR
    assert abs(finding.onset_time - ONSET) <= 2 * HOUR
    assert ONSET + 2 * DAY < changes[-1].time <= ONSET + 2 * DAY + 12 * HOUR
    assert abs(finding.recovery_time - (ONSET + 2 * DAY)) <= 2 * HOUR


def test_offset_within_the_range_breaks_a_relation():
    changes = run_detector(
        change_values(generate_sample(30), DEW_POINT, lambda values: values[:, DEW_POINT] + 5)
    )
    assert [each.transition for each in changes if each.transition != "revised"] == ["raised", "cleared"]
    assert set(changes[-1].finding.features) == {"temperature", "dew_point"}
    assert "no longer agrees with" in changes[-1].finding.description


@pytest.mark.parametrize(
    ("fare_factor", "has_joint_shift", "expected_kind"),
    [(7, True, "covariate"), (7, False, "data_quality"), (100, True, "data_quality")],
)
def test_far_outside_values_are_drift_only_in_a_joint_tail_shift(fare_factor, has_joint_shift, expected_kind):
    sample = change_values(generate_sample(30), FARE, lambda values: fare_factor * values[:, FARE], share=0.3)
    if has_joint_shift:
        sample = change_values(sample, NOISE, lambda values: values[:, NOISE] + 3, share=0.3)
        sample = change_values(sample, TEMPERATURE, lambda values: values[:, TEMPERATURE] + 25, share=0.3)
    findings = [each.finding for each in run_detector(sample)]
    assert {each.kind for each in findings if each.key == "recent fare far_outside"} == {expected_kind}


def test_fault_in_a_slice_names_the_slice():
    sample = change_values(generate_sample(30), FARE, lambda values: 0, region="east")
    finding = run_detector(sample)[-1].finding
    assert finding.segment == "region=east"
    assert finding.description.startswith("in region=east, fare is stuck at 0")
    assert finding.impact.affected_fraction == pytest.approx(0.25, abs=0.06)


def test_source_that_stops_is_the_segment():
    sample = generate_sample(30)
    sample = sample.take((sample.times < ONSET) | (sample.values[:, REGION] != REGION_CODES[1]))
    finding = run_detector(sample)[-1].finding
    assert (finding.segment, finding.kind) == ("region=south", "data_quality")


def test_harmless_level_settles_and_becomes_the_baseline():
    sample = change_values(
        generate_sample(30), NOISE, lambda values: values[:, NOISE] + 0.7, duration=30 * DAY
    )
    changes = run_detector(sample, START_TIME + 30 * DAY, {"alerts": {"settle_after": "4d"}})
    assert list_transitions(changes) == [("raised", "noise"), ("settled", "noise")]
    assert (changes[-1].finding.kind, changes[-1].finding.severity) == ("covariate", "warning")
    assert 0 <= changes[-1].time - changes[-1].finding.onset_time - 4 * DAY < 6 * HOUR


@pytest.mark.slow
def test_fault_outlasts_the_baseline_and_hides_no_other():
    sample = change_values(generate_sample(50), FARE, lambda values: 0, duration=30 * DAY, share=0.3)
    sample = change_values(sample, NOISE, lambda values: np.nan, ONSET + 10 * DAY)
    sample = change_values(sample, FARE, lambda values: np.nan, ONSET + 20 * DAY, share=0.2)
    changes = create_detector().process_rows(sample, START_TIME + 50 * DAY, {})
    assert [(each.transition, each.finding.key) for each in changes if each.transition != "revised"] == [
        ("raised", "recent fare point_mass"),
        ("raised", "recent noise missing"),
        ("cleared", "recent noise missing"),
        ("raised", "recent fare missing"),
        ("cleared", "recent fare missing"),
        ("cleared", "recent fare point_mass"),
    ]
    assert changes[-1].time > ONSET + 30 * DAY


def test_accepted_fault_is_not_raised_again():
    sample = change_values(generate_sample(30), FARE, lambda values: 100 * values[:, FARE], duration=30 * DAY)
    accept_time = ONSET + DAY + 4 * HOUR
    detector = create_detector(deserialize(serialize_warm_state(), RecentDetectorState, "the detector"))
    changes = detector.process_rows(sample.select_time_range(WARMUP_END_TIME, accept_time), accept_time, {})
    changes += detector.accept_change(AcceptedChange(("fare",), accept_time, False, {}), accept_time)
    changes += detector.process_rows(
        sample.select_time_range(accept_time, ONSET + 9 * DAY), ONSET + 9 * DAY, {}
    )
    assert list_transitions(changes) == [("raised", "fare"), ("accepted", "fare")]


def test_changes_do_not_depend_on_batching_or_restarts():
    sample = change_values(generate_sample(30), FARE, lambda values: 0, region="east")
    stored = serialize_warm_state()
    changes = []
    for start_time in range(WARMUP_END_TIME, ONSET + 4 * DAY, 5 * HOUR):
        state = deserialize(stored, RecentDetectorState, "the detector")
        rows = sample.select_time_range(start_time, start_time + 5 * HOUR)
        changes += create_detector(state).process_rows(rows, start_time + 5 * HOUR, {})
        stored = serialize(state)
    assert len(changes) >= 2
    assert changes == run_detector(sample)


def test_thinned_seed_lets_it_detect_on_the_first_day():
    sample = change_values(generate_sample(30), FARE, lambda values: 0, WARMUP_END_TIME, share=0.3)
    detector = create_detector(warmup_end_time=0)
    detector.learn_seed(sample.select_time_range(0, WARMUP_END_TIME).select_bottom_k(SPEC.max_seed_rows))
    changes = detector.process_rows(
        sample.select_time_range(WARMUP_END_TIME, ONSET + 9 * DAY), ONSET + 9 * DAY, {}
    )
    assert list_transitions(changes) == [("raised", "fare"), ("cleared", "fare")]
    assert changes[0].time <= WARMUP_END_TIME + 12 * HOUR


def test_declared_entity_finds_stale_values():
    sample = generate_sample(30)
    entity_indices = np.random.default_rng(1).integers(150, size=len(sample))
    sample = replace(sample, entities=mix_bits(entity_indices))
    stale_fares = sample.values[entity_indices, FARE]
    sample = change_values(sample, FARE, lambda _: stale_fares[sample.times >= ONSET], duration=30 * DAY)
    changes = create_detector().process_rows(sample.select_time_range(0, ONSET + DAY), ONSET + DAY, {})
    assert "repeats the last value of the same entity" in changes[-1].finding.description


def test_muted_and_ignored_values_raise_nothing():
    sample = change_values(generate_sample(30), FARE, lambda values: np.nan)
    mute = {"from": format_time(ONSET), "to": format_time(ONSET + 2 * DAY)}
    assert run_detector(sample, settings={"alerts": {"mute": [mute]}}) == []
    assert run_detector(sample, last_ignored_panes={"fare": ONSET + 2 * DAY}) == []


def test_sensitive_values_are_not_quoted():
    sample = change_values(generate_sample(30), FARE, lambda values: 12.18, region="east")
    detector = create_detector(spec=replace(SPEC, sensitive_features=("fare", "region")))
    finding = detector.process_rows(sample.select_time_range(0, ONSET + DAY), ONSET + DAY, {})[-1].finding
    assert finding.description.startswith("fare is one value in")
    assert finding.segment is None


@pytest.mark.parametrize("value", [np.nan, 0.0, 3e38, -3e38, 1e-44])
def test_degenerate_column_does_not_blind_the_others(value):
    sample = change_values(generate_sample(30), NOISE, lambda values: value, START_TIME, 30 * DAY)
    sample = change_values(sample, FARE, lambda values: 0).select_time_range(
        START_TIME + 5 * DAY, ONSET + DAY
    )
    assert list_transitions(create_detector().process_rows(sample, ONSET + DAY, {})) == [("raised", "fare")]
