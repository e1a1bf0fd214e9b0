"""Detection when the relation between predictions and labels varies slowly in the baseline."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit

from streamdrift.config import Config
from streamdrift.stats.residual_variance import ResidualVarianceProfile
from streamdrift.times import DAY, parse_time
from testkit.label_driver import prepare_label_input, run_label_pipeline
from testkit.label_streams import START_TIME
from tests.labels.scenarios import generate_short_stream


def get_request_days_under_slow_variation(seed, bias):
    """Return the request days for 50 labels a day, whose log odds rise by ``bias`` on day 90."""
    stream = generate_short_stream(days=330, per_day=50, seed=seed)
    rng = np.random.default_rng(seed)
    day = (stream.time - START_TIME) / DAY
    log_odds = logit(stream.prediction) + np.interp(day, np.arange(0, 333, 3), rng.normal(0, 0.8, 111))
    stream = replace(stream, label=(rng.random(len(day)) < expit(log_odds + bias * (day > 90))).astype(int))
    reference = stream.to_event_table(include_labels=True)[:3000]
    result = run_label_pipeline(
        Config(),
        prepare_label_input(
            Config(), stream.to_event_table()[3000:], stream.to_label_table()[3000:], reference=reference
        ),
    )
    return [(parse_time(request["train_to"]) - START_TIME) / DAY for request in result.retrain_requests]


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "max_day"), [(3, 145), (5, 120)])
def test_low_frequency_variation_does_not_mask_sustained_degradation(seed, max_day):
    assert get_request_days_under_slow_variation(seed, 0) == []
    [day] = get_request_days_under_slow_variation(seed, 1.5)
    assert 90 < day < max_day


def test_variation_slower_than_a_week_does_not_widen_thresholds():
    row_count = 4096
    rows_per_week = 256
    values = np.random.default_rng(0).normal(size=(1, row_count)) + np.linspace(-1, 1, row_count)
    capped_profile, uncapped_profile = (
        ResidualVarianceProfile.fit(values, row_count, max_timescale)
        for max_timescale in (rows_per_week, np.inf)
    )
    assert capped_profile.compute_standard_error(rows_per_week) <= uncapped_profile.compute_standard_error(
        rows_per_week
    )
    assert (
        capped_profile.compute_standard_error(row_count)
        < uncapped_profile.compute_standard_error(row_count) / 2
    )
