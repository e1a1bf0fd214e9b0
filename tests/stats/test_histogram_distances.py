"""The chi-square and population stability statistics."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import rel_entr

from streamdrift.stats.chi_square import ChiSquareTest
from streamdrift.stats.population_stability import PopulationStabilityTest


def test_chi_square_and_psi_match_scipy():
    proportions, counts = np.array([0.5, 0.3, 0.15, 0.05]), np.array([430, 310, 170, 90])
    assert 1000 * ChiSquareTest().compute_statistic(counts, proportions) == pytest.approx(
        stats.chisquare(counts, 1000 * proportions)[0]
    )
    jeffreys = (rel_entr(counts / 1000, proportions) + rel_entr(proportions, counts / 1000)).sum()
    assert PopulationStabilityTest().compute_statistic(counts, proportions) == pytest.approx(
        jeffreys, rel=0.01
    )


def test_psi_is_symmetric_and_finite_with_an_empty_bin():
    with_empty_bin, without_empty_bin = np.array([0.5, 0.5, 0]), np.array([0.4, 0.4, 0.2])
    compute_psi = PopulationStabilityTest().compute_statistic
    assert compute_psi(1000 * with_empty_bin, without_empty_bin) == pytest.approx(
        compute_psi(1000 * without_empty_bin, with_empty_bin)
    )
    assert np.isfinite(compute_psi(1000 * with_empty_bin, without_empty_bin))
