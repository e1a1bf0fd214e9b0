"""Proposes ``[[rules]]`` that a sample of events satisfies, for ``streamdrift init`` to write as comments."""

import math
from typing import Any

import numpy as np

from streamdrift.events.batch import EventBatch
from streamdrift.events.column import Column
from streamdrift.events.redaction import redact_category
from streamdrift.events.schema import FeatureSchema

_MAX_PROPOSED_RULES = 20
_MAX_LISTED_VALUES = 12
# A category that is rarer than this in the sample suggests others that the sample lacks.
_MIN_CATEGORY_COUNT = 5


def propose_rules(sample: EventBatch, schema: FeatureSchema) -> tuple[dict[str, Any], ...]:
    """Return the keys of one rule for each feature that has any. They name no sensitive or personal value."""
    rules = []
    for feature in schema.features:
        column = sample.get_feature(feature.name)
        limits: dict[str, Any] = {}
        if feature.type == "numeric" and not feature.is_sensitive:
            limits = _propose_range(column)
        elif feature.type == "categorical" and not feature.is_sensitive:
            limits = _propose_values(column)
        if column.is_present().all() and not (limits and np.isnan(column.to_numbers()).any()):
            limits["nullable"] = False
        if limits:
            rules.append({"feature": feature.name, **limits})
        if len(rules) == _MAX_PROPOSED_RULES:
            break
    return tuple(rules)


def _propose_range(column: Column) -> dict[str, Any]:
    """Round the extremes outwards to the leading digit of their distance, so that no event is quoted."""
    numbers = column.to_numbers()
    finite = numbers[np.isfinite(numbers)]
    if not len(finite) or (numbers == np.inf).any():
        return {}
    low, high = float(finite.min()), float(finite.max())
    if not 0 < high - low < math.inf:
        return {}
    step = 10.0 ** math.floor(math.log10(high - low))
    bounds = {"min": math.floor(low / step) * step, "max": math.ceil(high / step) * step}
    rounded = {key: float(f"{bound:.15g}") for key, bound in bounds.items()}
    return {
        key: int(bound) if bound.is_integer() and abs(bound) < 2**53 else bound
        for key, bound in rounded.items()
    }


def _propose_values(column: Column) -> dict[str, Any]:
    categories = column.to_categories()
    if not 0 < len(categories.values) <= _MAX_LISTED_VALUES:
        return {}
    values = sorted(categories.values.to_pylist())
    is_complete = np.bincount(categories.codes[categories.codes >= 0]).min() >= _MIN_CATEGORY_COUNT
    return {"values": values} if is_complete and all(redact_category(each) == each for each in values) else {}
