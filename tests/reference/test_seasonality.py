"""Seasonal models, fitted to series with known cycles."""

import numpy as np
import pytest

from streamdrift.reference.seasonality import fit_seasonal_model, remove_seasonality
from streamdrift.sketches.calendar_terms import TERM_SCALE, get_calendar_terms, get_time_of_week_indices
from streamdrift.times import DAY, MINUTE

TIMES = np.arange(0, 28 * DAY, 10 * MINUTE)
TERMS = get_calendar_terms()[get_time_of_week_indices(TIMES, "UTC")] / TERM_SCALE
DAILY_SINE = np.sin(2 * np.pi * TIMES / DAY)


def test_only_seasonal_series_get_a_model():
    is_weekend = (TIMES // DAY + 3) % 7 >= 5
    cycle = 0.5 * DAILY_SINE + 0.3 * is_weekend
    values = np.random.default_rng(0).normal(size=(len(TIMES), 40))
    values[:, 7] += cycle
    model, _ = fit_seasonal_model(TERMS, values, np.ones(len(TIMES)), TIMES)
    assert model.seasonal_indices.tolist() == [7]
    assert np.abs(TERMS @ model.coefficients[:, 0] - cycle).max() < 0.15


def test_segment_with_seasonal_volume_is_weighted_by_its_own_sample_sizes():
    rng = np.random.default_rng(1)
    event_counts = np.full(len(TIMES), 100.0)
    sample_sizes = np.column_stack([event_counts, rng.binomial(100, 0.25 + 0.24 * DAILY_SINE)])
    cycle = 0.5 * DAILY_SINE[:, None]
    sums = sample_sizes * cycle + np.sqrt(sample_sizes) * rng.normal(size=sample_sizes.shape)
    model = remove_seasonality(TERMS, sums, sample_sizes, event_counts, TIMES)
    assert sorted(model.seasonal_indices) == [0, 1]
    assert np.abs(TERMS @ model.coefficients - cycle).max() < 0.06
    assert (sums / np.sqrt(np.maximum(sample_sizes, 1))).std(axis=0) == pytest.approx([1, 1], abs=0.05)
