"""Sparse linear functions of a summary's slots, and their evaluation on many summaries at once."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from streamdrift.arrays import AnyArray, FloatArray, IntArray, jit_compile

# A matrix [form, slot] in compressed sparse row form: the row offsets, the slots and the weights.
type SparseMatrix = tuple[AnyArray, AnyArray, FloatArray]


class LinearForm(NamedTuple):
    """A weighted sum of some slots of a summary."""

    slots: Sequence[int] | IntArray
    weights: Sequence[float] | FloatArray

    @classmethod
    def from_slots(cls, *slots: int) -> Self:
        """Return the unweighted sum of ``slots``."""
        return cls(slots, [1.0] * len(slots))

    def evaluate(self, summary: FloatArray) -> float:
        return float(summary[np.asarray(self.slots)] @ np.asarray(self.weights))


def build_sparse_matrix(forms: Sequence[LinearForm]) -> SparseMatrix:
    """Return a matrix with one row for each of ``forms``."""
    row_offsets = np.cumsum([0, *(len(form.slots) for form in forms)])
    slots = np.concatenate([form.slots for form in forms])
    weights = np.concatenate([form.weights for form in forms])
    return row_offsets.astype(np.uint32), slots.astype(np.uint32), weights.astype(float)


@jit_compile
def write_standardized_sums(
    summaries: IntArray,  # [row, slot]
    matrix: SparseMatrix,
    means: FloatArray,  # [statistic]
    standard_deviations: FloatArray,  # [statistic]
    sums: FloatArray,  # [row, statistic] output
    sample_sizes: FloatArray,  # [row, statistic] output
) -> None:
    """Compute each statistic's sample size n and its sum (raw sum - n * mean) / standard deviation.

    Row 2k of ``matrix`` is the raw sum of statistic k, and row 2k + 1 is its sample size.
    """
    row_offsets, slots, weights = matrix
    for row in range(len(summaries)):
        for k in range(len(means)):
            raw_sum = 0.0
            for entry in range(row_offsets[2 * k], row_offsets[2 * k + 1]):
                raw_sum += weights[entry] * summaries[row, slots[entry]]
            sample_size = 0.0
            for entry in range(row_offsets[2 * k + 1], row_offsets[2 * k + 2]):
                sample_size += weights[entry] * summaries[row, slots[entry]]
            sums[row, k] = (raw_sum - means[k] * sample_size) / standard_deviations[k]
            sample_sizes[row, k] = sample_size
