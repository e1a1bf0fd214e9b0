"""Format 2: feature schemas, bins and pane summaries."""

from typing import Literal

from streamdrift.serialization.record import Record, StoredArray


class FeatureSpecV2(Record):
    name: str
    type: Literal["numeric", "categorical", "vector", "list"]
    width: int
    is_sensitive: bool


class FeatureSchemaV2(Record):
    features: tuple[FeatureSpecV2, ...]
    excluded_features: dict[str, str]
    map_paths: tuple[str, ...]
    sensitive_paths: tuple[str, ...] | None


class RandomProjectionV2(Record):
    center: StoredArray
    quantization_step: float
    signs: StoredArray


class FeatureEncoderV2(Record):
    feature: FeatureSpecV2
    projection: RandomProjectionV2 | None
    frequent_items: tuple[str, ...]
    redacted_item_hashes: StoredArray | None


class BinnedSeriesV2(Record):
    feature: str
    component: str
    edges: StoredArray | None
    bin_maxima: StoredArray | None
    is_discrete: bool
    log_offset: int
    frequent_categories: tuple[str, ...]
    category_hashes: StoredArray | None
    unseen_probability: float
    is_sensitive: bool
    redacted_category_hashes: StoredArray | None


class SegmentFieldV2(Record):
    series_index: int
    segment_names: tuple[str, ...]


class SummaryLayoutV2(Record):
    encoders: tuple[FeatureEncoderV2, ...]
    series: tuple[BinnedSeriesV2, ...]
    bin_scores: StoredArray
    pairs: StoredArray
    pair_moments: StoredArray
    segment_fields: tuple[SegmentFieldV2, ...]
    segment_moments: StoredArray


class StepBatchV2(Record):
    summaries: StoredArray
    calendar_terms: StoredArray
    start_times: StoredArray
    end_times: StoredArray


class StepAssemblerV2(Record):
    pane_duration: int
    timezone: str
    partial_step: StepBatchV2


class UnseenValueSketchV2(Record):
    series_keys: StoredArray
    pane_starts: StoredArray
    value_hashes: StoredArray
    counts: StoredArray
    text_by_hash: dict[int, str]


class DuplicateCounterStateV2(Record):
    previous_generation: StoredArray
    current_generation: StoredArray
    current_id_count: int


class PaneSummariesV2(Record):
    pane_starts: StoredArray
    event_counts: StoredArray
    dense_values: StoredArray
    sparse_offsets: StoredArray
    sparse_slots: StoredArray
    sparse_values: StoredArray


class PaneSketchV2(Record):
    summaries: list[PaneSummariesV2]
    unseen_values: UnseenValueSketchV2


class PaneIdsV2(Record):
    pane_starts: StoredArray
    id_hashes: StoredArray


class RowSampleV2(Record):
    times: StoredArray
    hashes: StoredArray
    values: StoredArray
    predictions: StoredArray
    entities: StoredArray
    category_names: dict[int, str]
    ids: StoredArray | None
    positions: StoredArray | None
    model_versions: StoredArray | None


class SampleStoreStateV2(Record):
    seed: RowSampleV2
    day_blocks: list[RowSampleV2]
    recent_blocks: list[RowSampleV2]
    compacted_at: int
