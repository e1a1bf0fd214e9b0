"""Infers field roles, feature types and segments from a sample of events, for ``streamdrift init``."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamdrift.config import Config
from streamdrift.errors import InputError
from streamdrift.events.batch import EventBatch
from streamdrift.events.column import Column
from streamdrift.events.masking import mask_values
from streamdrift.events.schema import FeatureSchema, infer_schema, is_timestamp_column, to_snake_case
from streamdrift.files.field_inference import (
    AMBIGUOUS_ROLE_NAMES,
    UNAMBIGUOUS_ROLE_NAMES,
    infer_role_path,
    read_sample_columns,
    resolve_fields,
)
from streamdrift.files.rule_proposal import propose_rules
from streamdrift.files.source_decoder import SourceDecoder
from streamdrift.files.sources import RecordSource

SAMPLE_EVENT_COUNT = 50_000

_TIME_NAME_PATTERN = re.compile(r"time|stamp|_at$|_ts$")
_SEGMENT_NAME_PATTERN = re.compile(
    r"(^|_)(segment|region|country|market|channel|platform|device|tier|tenant)(_|$)"
)
_MAX_PROPOSED_SEGMENTS = 2
_MAX_SEGMENT_VALUES = 16
# A segment field must be present in more than this proportion of the events.
_MIN_SEGMENT_COVERAGE = 0.9
# Its most frequent value must have less than this proportion, so that the others have enough traffic.
_MAX_SEGMENT_VALUE_PROPORTION = 0.9


@dataclass(frozen=True)
class ConfigProposal:
    """The settings inferred from a sample."""

    event_count: int  # usable events in the sample
    rejected_count: int
    roles: dict[str, str]  # key in [fields] -> field path
    ambiguous_roles: tuple[str, ...]  # roles whose field could also be a feature
    schema: FeatureSchema
    segments: tuple[str, ...]
    possible_segments: tuple[str, ...]  # suitable as segments, but not selected
    date_order: str | None
    rules: tuple[dict[str, Any], ...] = ()  # the keys of each proposed rule


def propose_config(
    event_source: RecordSource, label_source: RecordSource | None, config: Config
) -> ConfigProposal:
    """Infer settings from the first records of the sources. Settings stated in ``config`` take priority."""
    roles, ambiguous_roles = _infer_event_roles(event_source, config, has_label_source=bool(label_source))
    config = resolve_fields(event_source, config.with_overrides("fields", **roles), "events").config
    if label_source:
        label_paths = resolve_fields(label_source, config, "labels").role_paths
        roles["label"] = label_paths["label"]
        for role in ("id", "time"):
            if role in label_paths and label_paths[role] != roles.get(role):
                roles[f"label_{role}"] = label_paths[role]

    sample, rejected_count = _read_sample(event_source, config, has_timestamps="time" in roles)
    schema = infer_schema(sample, config)
    candidates = [
        feature.name
        for feature in schema.features
        if feature.type == "categorical" and _is_segment_candidate(sample, feature.name)
    ]
    named_like_segments = [name for name in candidates if _SEGMENT_NAME_PATTERN.search(to_snake_case(name))]
    segments = config.fields.segments or tuple(named_like_segments[:_MAX_PROPOSED_SEGMENTS])
    return ConfigProposal(
        event_count=len(sample),
        rejected_count=rejected_count,
        roles=roles,
        ambiguous_roles=tuple(ambiguous_roles),
        schema=schema,
        segments=segments,
        possible_segments=tuple(name for name in candidates if name not in segments),
        date_order=config.fields.date_order,
        rules=propose_rules(sample, schema),
    )


def _infer_event_roles(
    source: RecordSource, config: Config, *, has_label_source: bool
) -> tuple[dict[str, str], list[str]]:
    """Return the field path of each role that was found, and the roles whose match is ambiguous."""
    roles = dict(resolve_fields(source, config, "events").role_paths)
    columns = read_sample_columns(source)
    ambiguous_roles = []
    for role in UNAMBIGUOUS_ROLE_NAMES:
        if role in roles or (role == "label" and has_label_source):
            continue
        unassigned = {path: column for path, column in columns.items() if path not in roles.values()}
        if path := infer_role_path(role, unassigned, UNAMBIGUOUS_ROLE_NAMES):
            roles[role] = path
            continue
        path = infer_role_path(role, unassigned, AMBIGUOUS_ROLE_NAMES)
        if not path and role == "time":
            path = _find_timestamp_path(unassigned)
        if path:
            roles[role] = path
            ambiguous_roles.append(role)
    return roles, ambiguous_roles


def _find_timestamp_path(columns: Mapping[str, Column]) -> str | None:
    """Return the first date field whose name suggests an event time, unlike a date of birth."""
    date_paths = (path for path, column in columns.items() if is_timestamp_column(column))
    return next((path for path in date_paths if _TIME_NAME_PATTERN.search(to_snake_case(path))), None)


def _read_sample(source: RecordSource, config: Config, *, has_timestamps: bool) -> tuple[EventBatch, int]:
    """Decode whole blocks up to ``SAMPLE_EVENT_COUNT`` records. Return the events and the rejected count."""
    batches = []
    rejected = []
    record_count = 0
    for block, decoded in SourceDecoder(source, config, "events", has_timestamps).decode_blocks():
        batches.append(mask_values(decoded.events, config))
        rejected += decoded.rejected
        record_count += len(block)
        if record_count >= SAMPLE_EVENT_COUNT:
            break
    sample = EventBatch.concat(batches)
    if not len(sample):
        first = rejected[0]
        raise InputError(f"no record of {source.name} can be used; {first.position}: {first.cause}")
    return sample, len(rejected)


def _is_segment_candidate(sample: EventBatch, feature_name: str) -> bool:
    """Return whether the feature is rarely missing and has a few values, none of them dominant."""
    codes = sample.get_feature(feature_name).to_categories().codes
    value_counts = np.bincount(codes[codes >= 0])
    present_count = value_counts.sum()
    return bool(
        present_count > _MIN_SEGMENT_COVERAGE * len(sample)
        and 2 <= len(value_counts) <= _MAX_SEGMENT_VALUES
        and value_counts.max() < _MAX_SEGMENT_VALUE_PROPORTION * present_count
    )
