"""The variance profile, compared with the theory of an AR(1) process."""

import numpy as np
import pytest

from streamdrift.stats.long_run_variance import fit_variance_profile


def test_variance_grows_with_window_length_only_for_autocorrelated_series():
    autocorrelation = 0.8
    innovation_scale = np.sqrt(1 - autocorrelation**2)
    values = np.random.default_rng(0).normal(size=(30_000, 2))
    for row in range(1, len(values)):
        values[row, 1] = autocorrelation * values[row - 1, 1] + innovation_scale * values[row, 1]
    profile = fit_variance_profile(values - values.mean(axis=0), np.ones_like(values), 1)

    # Row 5 of the profile is for windows of 32 values.
    lags = np.arange(1, 32)
    expected_variance = 1 + 2 * ((1 - lags / 32) * autocorrelation**lags).sum()
    assert profile.variance[5].tolist() == pytest.approx([1, expected_variance], rel=0.2)
    assert profile.is_dependent.tolist() == [False, True]
