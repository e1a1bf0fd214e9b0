"""The tail approximations, compared with SciPy's exact distributions."""

import numpy as np
import pytest
from scipy import stats

from streamdrift.stats.tails import compute_student_quantile, compute_upper_threshold


@pytest.mark.parametrize("dof", [15, 40, 1000])
def test_student_quantile_matches_scipy(dof):
    assert compute_student_quantile(1e-6, dof) == pytest.approx(stats.t.isf(1e-6, dof), rel=0.01)


@pytest.mark.parametrize("mean", [0.05, 0.5, 5, 50])
def test_poisson_count_exceeds_threshold_with_probability_below_alpha(mean):
    alpha = 1e-7
    threshold = mean + np.sqrt(mean) * compute_upper_threshold(alpha, 1e9, mean**-0.5, 1 / mean)
    assert 1e-13 < stats.poisson.sf(threshold, mean) < alpha
