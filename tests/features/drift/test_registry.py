"""The properties that every registered window test and change detector must have."""

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

from streamdrift.detection.river_adapter import RiverDetectorState
from streamdrift.engine.local_runner import LocalRunner
from streamdrift.events.column import Column
from streamdrift.events.schema import FeatureSpec
from streamdrift.features.drift.registry import CHANGE_DETECTORS, WINDOW_TESTS
from streamdrift.reference.layout_fitting import fit_layout
from streamdrift.serialization import codec
from streamdrift.sketches.binning import bin_columns
from streamdrift.sketches.slots import BIN_COUNT
from streamdrift.stats.kolmogorov_smirnov import KolmogorovSmirnovTest
from testkit.engine_driver import filter_opened_messages, run_engine
from tests.scenarios import decode_columns, generate_stationary_stream, make_config

for_each_window_test = pytest.mark.parametrize("test", WINDOW_TESTS, ids=lambda test: test.name)
for_each_change_detector = pytest.mark.parametrize("name", CHANGE_DETECTORS)


def bin_samples(reference, window):
    """Return the window's bin counts and the reference's bin proportions."""
    layout = fit_layout(
        [FeatureSpec("x", "numeric")], lambda _: Column.from_arrow(pa.array(reference)), len(reference)
    )

    def count_bins(values):
        codes = bin_columns(
            layout.encoders, layout.series, lambda _: Column.from_arrow(pa.array(values)), len(values)
        ).codes
        return np.bincount(codes[0], minlength=BIN_COUNT)

    return count_bins(window), count_bins(reference) / len(reference)


@pytest.mark.parametrize("seed", range(5))
def test_binned_ks_statistic_is_close_to_scipy(seed):
    rng = np.random.default_rng(seed)
    reference, window = rng.gamma(2, size=20_000), rng.gamma(2, size=5000) * rng.uniform(1, 1.6)
    expected = stats.ks_2samp(reference, window).statistic
    assert (
        expected - 0.01
        < KolmogorovSmirnovTest().compute_statistic(*bin_samples(reference, window))
        <= expected + 1e-12
    )


@for_each_window_test
def test_window_test_controls_alpha_and_has_power(test):
    rng = np.random.default_rng(0)
    proportions = rng.dirichlet(np.full(20, 5.0))
    threshold = test.compute_threshold(0.01, np.array([1000.0]), np.array([20]), np.zeros(1))
    assert (
        np.mean(test.compute_statistic(rng.multinomial(1000, proportions, 5000), proportions) > threshold)
        < 0.02
    )
    shifted_weights = proportions * np.linspace(0.5, 1.5, 20)
    assert (
        np.mean(
            test.compute_statistic(
                rng.multinomial(1000, shifted_weights / shifted_weights.sum(), 200), proportions
            )
            > threshold
        )
        > 0.9
    )


@for_each_window_test
def test_window_test_is_zero_on_the_reference_and_finite_on_an_empty_window(test):
    proportions = np.array([0.25, 0, 0.75])
    assert test.compute_statistic(400 * proportions, proportions) == pytest.approx(0)
    assert np.isfinite(test.compute_statistic(np.zeros(3), proportions))


@for_each_window_test
def test_window_test_is_scale_invariant(test):
    rng = np.random.default_rng(1)
    reference, window = rng.normal(size=5000), rng.normal(0.3, size=900)
    assert test.compute_statistic(*bin_samples(reference, window)) == test.compute_statistic(
        *bin_samples(1000 * reference, 1000 * window)
    )


def generate_step_series():
    return (np.random.default_rng(0).normal(size=900) + 3 * (np.arange(900) // 300 == 1)).tolist()


@for_each_change_detector
def test_change_detector_detects_exactly_both_steps(name):
    detector = CHANGE_DETECTORS[name](1e-5, None)
    detection_indices = [k for k, z_score in enumerate(generate_step_series()) if detector.update(z_score)]
    assert [k // 30 for k in detection_indices] == [10, 20]


@for_each_change_detector
def test_change_detector_skips_non_finite_values_and_restores_its_state(name):
    uninterrupted, restarted = CHANGE_DETECTORS[name](1e-5, None), CHANGE_DETECTORS[name](1e-5, None)
    for z_score in generate_step_series():
        assert not restarted.update(float("nan")) and not restarted.update(float("inf"))
        restarted = CHANGE_DETECTORS[name](
            1e-5, codec.deserialize(codec.serialize(restarted.get_state()), RiverDetectorState, "state")
        )
        assert restarted.update(z_score) == uninterrupted.update(z_score)


@pytest.mark.extended
@pytest.mark.parametrize("name", [*(test.name for test in WINDOW_TESTS), *CHANGE_DETECTORS])
def test_each_detector_can_open_an_incident_alone(name, monkeypatch):
    # The scan would detect the change first, so it is disabled, as are the other detectors.
    monkeypatch.setattr("streamdrift.features.drift.detector.open_scan_alarms", lambda context: ())
    monkeypatch.setattr("streamdrift.features.recent.detector.RecentDetector.process_rows", lambda *_: [])
    monkeypatch.setattr(
        "streamdrift.features.drift.periodic_tests.WINDOW_TESTS", [t for t in WINDOW_TESTS if t.name == name]
    )
    monkeypatch.setattr(
        "streamdrift.features.drift.periodic_tests.CHANGE_DETECTORS",
        {k: v for k, v in CHANGE_DETECTORS.items() if k == name},
    )
    columns = generate_stationary_stream(50)
    columns["debt"][40 * 1500 :] += 1.5
    columns["region"][40 * 1500 :][::2] = "west"
    first_message = filter_opened_messages(run_engine(LocalRunner(make_config()), decode_columns(columns)))[0]
    assert name in {evidence["detector"] for evidence in first_message.data["evidence"]}
