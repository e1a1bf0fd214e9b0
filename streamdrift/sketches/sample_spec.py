"""The columns and sizes of a stream's row sample. Times and durations are integer microseconds."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from streamdrift.arrays import find_run_boundaries
from streamdrift.sketches.row_sample import RowSample, SampleColumn, hash_categories
from streamdrift.sketches.series import BinnedSeries
from streamdrift.times import DAY, MINUTE, SECOND

# The store keeps all sampled rows for one to two buckets of this duration.
DENSE_BUCKET_DURATION = 10 * MINUTE

_MAX_HASH = 2**64 - 1


@dataclass(frozen=True)
class SampleTuning:
    # Rows that the store keeps of a complete day, unless the limit in bytes allows fewer.
    max_daily_rows: int = 4000
    # The complete days take at most this many bytes, and reach back at least this many days.
    max_history_bytes: int = 32 << 20
    min_history_days: int = 29
    # A faster stream is sampled more densely than its days need, because its incidents open in minutes.
    # The dense rows are limited as a fraction of the events, per second, and in bytes.
    max_dense_fraction: float = 0.125
    max_dense_rows_per_second: float = 8.0
    max_dense_bytes: int = 8 << 20
    # A pane keeps at most this multiple of its expected rows, which bounds a surge.
    max_surge_factor: int = 6
    # An hour keeps at most this fraction of a day's rows, which is four times its mean.
    max_hourly_fraction: float = 1 / 6
    # The bytes of a row besides its values: the time, hashes, prediction, position, and a UUID as its id.
    row_overhead_bytes: int = 80
    # The seed sample of a reference, in rows and in bytes. The minimum has precedence.
    min_seed_rows: int = 300
    max_seed_rows: int = 4000
    max_seed_bytes: int = 512 << 10


SAMPLE_TUNING = SampleTuning()


@dataclass(frozen=True)
class SampleSpec:
    """Which rows of a stream are sampled, and how many are stored."""

    columns: tuple[SampleColumn, ...]
    series_indices: tuple[int, ...]  # [column] its series in the feature layout
    sensitive_features: tuple[str, ...]  # the columns that are in ``fields.sensitive``
    reference_category_names: dict[int, str]  # of the reference's frequent categories, by 24-bit hash
    pane_duration: int
    max_hash: int  # rows with a hash up to this are sampled
    max_pane_rows: int
    max_hourly_rows: int
    max_daily_rows: int
    max_seed_rows: int

    def merge_samples(self, parts: Iterable[RowSample]) -> RowSample:
        """Return the sample of the combined input of ``parts``, whatever their order and grouping.

        A pane keeps its rows up to ``max_hash``, but at most ``max_pane_rows``. It always keeps its smallest
        hash, so that a collapse in traffic does not leave the sample empty.
        """
        sample = RowSample.merge(parts, len(self.columns))
        is_kept = sample.hashes <= np.uint64(self.max_hash)
        if not is_kept.all():
            boundaries = find_run_boundaries(sample.times // self.pane_duration)
            min_hashes = np.minimum.reduceat(sample.hashes, boundaries[:-1])
            is_kept |= sample.hashes == np.repeat(min_hashes, np.diff(boundaries))
        if not is_kept.all():
            sample = sample.take(is_kept)
        return sample.select_bottom_k(self.max_pane_rows, self.pane_duration)


def derive_sample_spec(
    series: Iterable[BinnedSeries], pane_duration: int, events_per_second: float, burst_factor: float
) -> SampleSpec:
    """Return the spec for the scalar features among ``series``.

    ``burst_factor`` is the size of a typical non-empty pane, as a multiple of the mean size of all panes.
    """
    tuning = SAMPLE_TUNING
    scalars = {index: each for index, each in enumerate(series) if each.is_scalar}
    row_bytes = 4 * len(scalars) + tuning.row_overhead_bytes
    daily_rows = min(tuning.max_daily_rows, tuning.max_history_bytes // tuning.min_history_days // row_bytes)
    dense_rows_per_second = min(
        tuning.max_dense_fraction * events_per_second,
        tuning.max_dense_rows_per_second,
        tuning.max_dense_bytes / row_bytes / (2 * DENSE_BUCKET_DURATION / SECOND),
    )
    rows_per_second = min(max(dense_rows_per_second, daily_rows * SECOND / DAY), events_per_second)
    sampling_rate = rows_per_second / events_per_second if events_per_second else 1.0
    pane_rows = tuning.max_surge_factor * max(rows_per_second * pane_duration / SECOND, 1)
    names = sorted({name for each in scalars.values() for name in each.frequent_categories})
    seed_rows = min(tuning.max_seed_bytes // row_bytes, tuning.max_seed_rows)
    return SampleSpec(
        columns=tuple(SampleColumn(each.feature, not each.is_numeric) for each in scalars.values()),
        series_indices=tuple(scalars),
        sensitive_features=tuple(each.feature for each in scalars.values() if each.is_sensitive),
        reference_category_names=dict(zip(hash_categories(names).astype(int).tolist(), names, strict=True)),
        pane_duration=pane_duration,
        max_hash=min(int(sampling_rate * 2**64), _MAX_HASH),
        max_pane_rows=math.ceil(max(pane_rows, min(pane_rows * burst_factor, daily_rows))),
        max_hourly_rows=math.ceil(daily_rows * min(tuning.max_hourly_fraction * burst_factor, 1)),
        max_daily_rows=daily_rows,
        max_seed_rows=max(seed_rows, tuning.min_seed_rows),
    )
