"""The ``[[rules]]`` entries: limits that the user declares on a feature's values or on a metric."""

import difflib
from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple, Self

import xxhash
from pydantic import Field, FiniteFloat, StrictBool, StrictInt, StrictStr, field_validator, model_validator

from streamdrift.config.field_types import ConfigSection
from streamdrift.config.fields import FeatureName, FieldSettings
from streamdrift.config.labels import LabelSettings
from streamdrift.config.metric_names import (
    FEATURE_PIPELINE_METRICS,
    GAIN_METRICS,
    METRIC_NAMES,
    PER_FEATURE_METRICS,
    TABLE_METRICS,
)


class DeclaredRange(NamedTuple):
    """The inclusive limits of one rule on a feature's values. None means not declared."""

    feature: str
    min: float | None
    max: float | None


def widen_range(
    low: float, high: float, feature: str, ranges: Sequence[DeclaredRange]
) -> tuple[float, float]:
    """Return the learned range from ``low`` to ``high``, extended to the declared limits of ``feature``."""
    for declared in ranges:
        if declared.feature.casefold() == feature.casefold():
            low = low if declared.min is None else min(low, declared.min)
            high = high if declared.max is None else max(high, declared.max)
    return low, high


class RuleSettings(ConfigSection):
    """One rule. With ``metric`` it limits that metric's rows, and otherwise the values of ``feature``."""

    feature: FeatureName | None = Field(default=None, min_length=1)
    metric: str | None = None
    min: FiniteFloat | None = None  # inclusive
    max: FiniteFloat | None = None  # inclusive
    values: tuple[StrictStr | StrictBool | StrictInt | FiniteFloat, ...] | None = None  # the allowed ones
    nullable: bool = True  # whether the value may be null or absent
    max_share: float = Field(default=0, ge=0, lt=1)  # the fraction of events that may violate the rule
    severity: Literal["info", "warning", "critical"] = "warning"

    @cached_property
    def key(self) -> str:
        """Identifies what the rule tests. Its severity and its position in the file are not part of it."""
        values = None if self.values is None else sorted(map(repr, self.values))
        limits = (self.feature, self.metric, self.min, self.max, values, self.nullable, float(self.max_share))
        return xxhash.xxh3_64_hexdigest(repr(limits).encode())

    @property
    def has_range(self) -> bool:
        return self.min is not None or self.max is not None

    @property
    def is_on_label_metric(self) -> bool:
        """Whether the label pipeline publishes its metric."""
        return self.metric is not None and self.metric not in FEATURE_PIPELINE_METRICS

    @field_validator("metric")
    @classmethod
    def _validate_metric(cls, metric: str | None) -> str | None:
        if metric is not None and metric not in METRIC_NAMES:
            closest_name = difflib.get_close_matches(metric.lower(), METRIC_NAMES, n=1, cutoff=0)[0]
            raise ValueError(f'unknown metric "{metric}"; did you mean "{closest_name}"?')
        return metric

    @model_validator(mode="after")
    def _validate_limits(self) -> Self:
        if not (self.feature or self.metric):
            raise ValueError('a rule needs "feature" or "metric"')
        subject = f'the rule on "{self.metric or self.feature}"'
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f'{subject} has "min" above "max"')
        if self.values == ():
            raise ValueError(f'{subject} has an empty "values"')
        if not self.metric:
            if not (self.has_range or self.values or not self.nullable):
                raise ValueError(f'{subject} needs "min", "max", "values" or "nullable = false"')
        elif not self.has_range:
            raise ValueError(f'{subject} needs "min" or "max"')
        elif self.values or not self.nullable or self.max_share:
            raise ValueError(f'{subject} limits a metric, so it takes no "values", "nullable" or "max_share"')
        elif self.feature and self.metric not in (*PER_FEATURE_METRICS, *TABLE_METRICS):
            raise ValueError(f'{subject} takes no "feature", because that metric is not per feature')
        return self


def validate_rules(rules: Sequence[RuleSettings], fields: FieldSettings, labels: LabelSettings) -> None:
    """Raise ``ValueError`` for a duplicate rule, or for one whose subject another setting disables."""
    keys = set()
    for rule in rules:
        subject = f'the rule on "{rule.metric or rule.feature}"'
        if rule.key in keys:
            raise ValueError(f"{subject} occurs twice with the same limits; remove one")
        keys.add(rule.key)
        if rule.is_on_label_metric:
            if not labels.metrics and rule.metric not in GAIN_METRICS:
                raise ValueError(f"{subject} needs labels.metrics = true")
        elif any(f"{rule.feature}.".casefold().startswith(f"{name}.".casefold()) for name in fields.ignore):
            raise ValueError(f'{subject} cannot be evaluated, because fields.ignore covers "{rule.feature}"')
