"""Format 1: feature schemas, bins and pane summaries."""

from typing import Literal

from msgspec import field

from streamdrift.serialization.record import Record, StoredArray


class FeatureSpecV1(Record):
    name: str
    type: Literal["numeric", "categorical", "vector", "list"]
    width: int


class FeatureSchemaV1(Record):
    features: tuple[FeatureSpecV1, ...]
    excluded_features: dict[str, str] = field(name="left_out")


class RandomProjectionV1(Record):
    center: StoredArray = field(name="centre")
    quantization_step: float = field(name="step")
    signs: StoredArray


class FeatureEncoderV1(Record):
    feature: FeatureSpecV1
    projection: RandomProjectionV1 | None
    frequent_items: tuple[str, ...] = field(name="items")


class BinnedSeriesV1(Record):
    feature: str
    component: str = field(name="part")
    edges: StoredArray | None
    bin_maxima: StoredArray | None = field(name="tops")
    is_discrete: bool = field(name="whole")
    log_offset: int = field(name="size")
    frequent_categories: tuple[str, ...] = field(name="common")
    category_hashes: StoredArray | None = field(name="known")
    unseen_probability: float = field(name="novelty")


class SegmentFieldV1(Record):
    series_index: int = field(name="track")
    segment_names: tuple[str, ...] = field(name="names")


class SummaryLayoutV1(Record):
    encoders: tuple[FeatureEncoderV1, ...] = field(name="readings")
    series: tuple[BinnedSeriesV1, ...] = field(name="tracks")
    bin_scores: StoredArray = field(name="scores")
    pairs: StoredArray
    pair_moments: StoredArray
    segment_fields: tuple[SegmentFieldV1, ...] = field(name="segmentings")
    segment_moments: StoredArray


class StepBatchV1(Record):
    summaries: StoredArray = field(name="sums")
    calendar_terms: StoredArray = field(name="terms")
    start_times: StoredArray = field(name="starts")
    end_times: StoredArray = field(name="ends")


class StepAssemblerV1(Record):
    pane_duration: int = field(name="pane")
    timezone: str = field(name="zone")
    partial_step: StepBatchV1 = field(name="unfinished")


class UnseenValueSketchV1(Record):
    series_keys: StoredArray = field(name="tracks")
    pane_starts: StoredArray = field(name="panes")
    value_hashes: StoredArray = field(name="values")
    counts: StoredArray
    text_by_hash: dict[int, str] = field(name="names")


class DuplicateCounterStateV1(Record):
    previous_generation: StoredArray = field(name="older")
    current_generation: StoredArray = field(name="newer")
    current_id_count: int = field(name="filled")


class PaneSummariesV1(Record):
    pane_starts: StoredArray = field(name="panes")
    event_counts: StoredArray = field(name="events")
    dense_values: StoredArray = field(name="small")
    sparse_offsets: StoredArray = field(name="bounds")
    sparse_slots: StoredArray = field(name="slots")
    sparse_values: StoredArray = field(name="values")


class PaneSketchV1(Record):
    summaries: list[PaneSummariesV1] = field(name="parts")
    unseen_values: UnseenValueSketchV1 = field(name="unknown")


class PaneIdsV1(Record):
    pane_starts: StoredArray = field(name="panes")
    id_hashes: StoredArray = field(name="ids")
