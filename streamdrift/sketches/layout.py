"""The layout of a summary: the series, pairs and segments fitted to the reference, and their slots."""

from dataclasses import dataclass

import numpy as np

from streamdrift.arrays import AnyArray, FloatArray, IntArray
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.sketches import SegmentFieldV2, SummaryLayoutV2
from streamdrift.sketches.series import BinnedSeries, FeatureEncoder
from streamdrift.sketches.slots import CODE_COUNT, HEADER_SIZE, SERIES_STRIDE


@stored_as(SegmentFieldV2)
@dataclass(frozen=True)
class SegmentField:
    """A categorical feature whose values also partition the events into segments."""

    series_index: int
    segment_names: tuple[str, ...]  # such as "region=north"; the last segment holds all other values


@stored_as(SummaryLayoutV2)
@dataclass(frozen=True)
class SummaryLayout:
    """Defines every slot of a summary. Only summaries of the same layout can be added."""

    encoders: tuple[FeatureEncoder, ...]
    series: tuple[BinnedSeries, ...]  # in the order in which ``encoders`` produce them
    # int16 [series, code]: standardized normal scores in fixed point; 0 for a code without a score.
    bin_scores: AnyArray
    pairs: IntArray  # [pair, 2] the indices of the series whose correlation is monitored
    # [pair, 4]: the correlation, then the standard deviation, skewness and kurtosis of the pair's statistic.
    pair_moments: FloatArray
    segment_fields: tuple[SegmentField, ...]
    # [segment, series, 3]: the standard deviation, skewness and kurtosis of the score within the segment.
    segment_moments: FloatArray

    def __post_init__(self) -> None:
        assert self.bin_scores.shape == (len(self.series), CODE_COUNT)

    @property
    def segment_names(self) -> list[str]:
        return [name for field in self.segment_fields for name in field.segment_names]

    @property
    def segment_series_indices(self) -> list[int]:
        """[segment] the index of the series whose values define the segment."""
        return [field.series_index for field in self.segment_fields for _ in field.segment_names]

    @property
    def other_segment_indices(self) -> list[int]:
        """[segment field] the index of the field's last segment, which holds all other values."""
        segment_counts = [len(field.segment_names) for field in self.segment_fields]
        return (np.cumsum(segment_counts, dtype=int) - 1).tolist()

    @property
    def first_pair_slot(self) -> int:
        return self.get_series_offset(len(self.series))

    @property
    def segment_stride(self) -> int:
        """The number of slots per segment."""
        return 1 + 2 * len(self.series)

    @property
    def slot_count(self) -> int:
        return self.get_segment_offset(len(self.segment_names))

    def get_series_offset(self, series_index: int) -> int:
        """Return the first slot of a series."""
        return HEADER_SIZE + series_index * SERIES_STRIDE

    def get_segment_offset(self, segment_index: int) -> int:
        """Return the slot of a segment's event count. Its score sums follow, then its faulty value counts."""
        return self.first_pair_slot + len(self.pairs) + segment_index * self.segment_stride

    def reshape_by_series(self, summaries: AnyArray) -> AnyArray:
        """Return a view of ``summaries`` [..., slot] as [..., series, slot of the series]."""
        series_slots = summaries[..., HEADER_SIZE : self.first_pair_slot]
        return series_slots.reshape(*summaries.shape[:-1], len(self.series), SERIES_STRIDE)

    def get_segment_codes(self, codes: AnyArray) -> AnyArray:
        """Map ``codes`` [series, row] to [segment field, row]: the row's segment index within the field."""
        segment_codes = [
            np.minimum(codes[field.series_index], len(field.segment_names) - 1)
            for field in self.segment_fields
        ]
        return np.array(segment_codes, np.uint8).reshape(len(segment_codes), codes.shape[1])
