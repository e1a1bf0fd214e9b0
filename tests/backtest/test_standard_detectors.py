import numpy as np
import pytest
from river.drift import ADWIN, PageHinkley
from scipy import stats

from streamdrift.backtest.standard_detectors import (
    _assign_bins,
    apply_cooldown,
    create_adwin,
    create_ks,
    create_page_hinkley,
    create_psi,
    tune_level,
)

DETECTORS = [create_adwin(), create_page_hinkley(), create_adwin(stride=8), create_ks(), create_psi()]
TIMES = np.arange(12_000)  # each row's time is its index


def generate_columns(seed):
    rng = np.random.default_rng(seed)
    return {
        "numeric": rng.normal(size=len(TIMES)),
        "categorical": rng.choice(["a", "b", "c"], len(TIMES), p=[0.6, 0.3, 0.1]),
    }


@pytest.mark.parametrize(
    ("create_detector", "river_class"), [(create_adwin, ADWIN), (create_page_hinkley, PageHinkley)]
)
def test_alarms_at_the_default_level_match_river(create_detector, river_class):
    reference = generate_columns(0)["numeric"]
    stream = generate_columns(1)["numeric"] + (TIMES > 6000)
    river_detector = river_class()
    expected_times = []
    for time, z_score in enumerate(((stream - reference.mean()) / reference.std()).tolist()):
        river_detector.update(z_score)
        if river_detector.drift_detected:
            expected_times.append(time)
    assert expected_times
    detector = create_detector()
    get_alarm_times = detector.run({"x": reference}, {"x": stream}, TIMES)
    assert list(get_alarm_times(detector.default_level)) == expected_times


@pytest.mark.parametrize("column", ["numeric", "categorical"])
def test_p_values_match_scipy(column):
    reference = generate_columns(0)[column]
    stream = generate_columns(1)[column][:2000]
    if column == "numeric":
        # With few distinct values, the binned KS distance is exact.
        reference = reference.round()
        stream = (stream + 0.1).round()
        effective_size = len(reference) * len(stream) / (len(reference) + len(stream))
        p_value = stats.kstwobign.sf(effective_size**0.5 * stats.ks_2samp(reference, stream).statistic)
    else:
        counts = [np.unique(sample, return_counts=True)[1] for sample in (reference, stream)]
        p_value = stats.chi2_contingency(counts).pvalue
    get_alarm_times = create_ks().run({column: reference}, {column: stream}, TIMES[:2000])
    assert list(get_alarm_times(p_value * 1.001)) == [1999]
    assert list(get_alarm_times(p_value * 0.999)) == []


@pytest.mark.parametrize("quantile_bin_count", [2, 4, 5, 10, 200])
def test_numeric_bins_match_searchsorted(quantile_bin_count):
    reference, stream = np.random.default_rng(0).normal(size=(2, 3000)).round(2)
    stream[:4] = np.nan, np.inf, -np.inf, 100
    probabilities = np.arange(1, quantile_bin_count) / quantile_bin_count
    edges = np.unique(np.quantile(reference, probabilities, method="lower"))
    _, stream_bins, bin_count = _assign_bins(reference, stream, quantile_bin_count)
    missing_bin = bin_count - 1
    assert stream_bins.tolist() == [missing_bin] * 3 + np.searchsorted(edges, stream[3:]).tolist()


def test_psi_equals_the_symmetric_kl_divergence():
    reference = np.repeat([0, 1], [500, 500])
    stream = np.repeat([0, 1], [700, 300])
    expected_psi = stats.entropy([0.5, 0.5], [0.7, 0.3]) + stats.entropy([0.7, 0.3], [0.5, 0.5])
    get_alarm_times = create_psi().run({"x": reference}, {"x": stream}, TIMES[:1000])
    assert list(get_alarm_times(expected_psi - 1e-6)) == [999]
    assert list(get_alarm_times(expected_psi + 1e-6)) == []


@pytest.mark.parametrize("detector", DETECTORS, ids=lambda detector: detector.name)
def test_tuned_detector_meets_its_budget_and_detects_a_shift_after_a_nan(detector):
    reference = generate_columns(0)
    stream = generate_columns(1)
    stream["numeric"][10] = np.nan
    get_false_alarm_times = detector.run(reference, stream, TIMES)
    level = tune_level(detector, [get_false_alarm_times], max_alert_count=0, cooldown=500)
    assert list(get_false_alarm_times(level)) == []
    more_sensitive_levels = detector.candidate_levels[: detector.candidate_levels.index(level)]
    assert not more_sensitive_levels or list(get_false_alarm_times(more_sensitive_levels[-1]))

    stream["numeric"][8000:] += 1
    assert 8000 < next(detector.run(reference, stream, TIMES)(level)) < 9000


@pytest.mark.parametrize("detector", DETECTORS, ids=lambda detector: detector.name)
@pytest.mark.parametrize("row_count", [0, 5, 3000])
def test_empty_and_constant_columns_raise_no_alarm(detector, row_count):
    def make_constant_columns(size):
        return {"null": np.full(size, np.nan), "numeric": np.ones(size), "categorical": np.zeros(size, int)}

    get_alarm_times = detector.run(
        make_constant_columns(500), make_constant_columns(row_count), TIMES[:row_count]
    )
    assert list(get_alarm_times(detector.default_level)) == []


def test_cooldown_suppresses_the_alarms_that_follow_an_alert():
    assert list(apply_cooldown([0, 3, 9, 10, 15, 21], cooldown=10)) == [0, 10, 21]
