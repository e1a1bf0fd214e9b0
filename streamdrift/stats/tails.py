"""Approximate upper quantiles of standardized statistics that are not normal. All arguments broadcast."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri

from streamdrift.arrays import FloatArray

# The approximations are for the far tail, so a larger tail probability is reduced to this.
_MAX_ALPHA = 0.01
_MIN_DOF = 3.0
_MAX_DOF = 1e9
# With very few degrees of freedom Student's quantile is so large that even a gross change would be missed,
# so it is capped at this multiple of the normal quantile.
_MAX_STUDENT_TO_NORMAL_RATIO = 1.75
# Skewness lowers the threshold of the short tail by at most the normal quantile over this.
_SKEW_REDUCTION_DIVISOR = 10


def compute_student_quantile(alpha: ArrayLike, degrees_of_freedom: ArrayLike) -> FloatArray:
    """Return the value that Student's t exceeds with probability ``alpha``, capped relative to the normal's.

    It inverts the normalizing transform z² = ln(1 + t²/dof) (dof - 1)² / (dof - 1.5).
    """
    z = _compute_normal_quantile(alpha)
    dof = np.clip(degrees_of_freedom, _MIN_DOF, _MAX_DOF)
    t = np.sqrt(dof * np.expm1(z * z * (dof - 1.5) / (dof - 1) ** 2))
    return np.minimum(t, _MAX_STUDENT_TO_NORMAL_RATIO * z)


def compute_upper_threshold(
    alpha: ArrayLike, degrees_of_freedom: ArrayLike, skew: ArrayLike, kurtosis: ArrayLike
) -> FloatArray:
    """Return the threshold, in standard deviations, that is exceeded with probability ``alpha``.

    For the lower tail, pass ``-skew``. The skewness term is that of the Cornish-Fisher expansion, which is
    accurate for a gamma distribution and conservative for a Poisson. The excess ``kurtosis`` beyond a
    gamma's 1.5 skew² enters under a square root, which stays accurate where that expansion diverges.
    """
    z = _compute_normal_quantile(alpha)
    skew = np.asarray(skew)
    residual_kurtosis = np.maximum(kurtosis - 1.5 * skew**2, 0)
    kurtosis_term = z * (np.sqrt(1 + residual_kurtosis * (z * z - 3) / 12) - 1)
    skew_term = np.maximum(skew * (z * z - 1) / 6, -z / _SKEW_REDUCTION_DIVISOR)
    return compute_student_quantile(alpha, degrees_of_freedom) + kurtosis_term + skew_term


def _compute_normal_quantile(alpha: ArrayLike) -> FloatArray:
    return -ndtri(np.minimum(alpha, _MAX_ALPHA))
