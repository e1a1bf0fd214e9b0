"""Redacts stored references and state that predate redaction, or a new entry in ``fields.sensitive``.

Categories keep their hashes and segments their codes, so both go on matching the same events.
"""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from streamdrift.config import Config
from streamdrift.engine.spec import AggregationSpec
from streamdrift.events.redaction import is_sensitive_feature, redact_category, redact_field_name
from streamdrift.events.schema import FeatureSchema, FeatureSpec
from streamdrift.features.drift.alarm import FeatureAlarm
from streamdrift.incidents.finding import Finding
from streamdrift.incidents.incident import Distribution, Incident
from streamdrift.incidents.redaction import redact_distribution, redact_finding, redact_text
from streamdrift.labels.batches import LabelSpec
from streamdrift.labels.encoding import hash_names
from streamdrift.sketches.row_sample import RowSample
from streamdrift.sketches.series import BinnedSeries, FeatureEncoder
from streamdrift.sketches.unseen_values import ADDED_FIELDS_KEY, UnseenValueSketch


def needs_redaction(specs: Sequence[AggregationSpec], config: Config) -> bool:
    """Return whether any of ``specs`` can hold a value that ``config`` does not allow to be quoted."""
    return any(
        (paths := spec.schema.sensitive_paths) is None or not set(config.fields.sensitive) <= set(paths)
        for spec in specs
    )


def redact_stored_value[T](value: T, specs: Sequence[AggregationSpec], config: Config) -> T:
    """Return a redacted copy of ``value``, a spec, reference or state that contains ``specs``.

    Arrays are shared with ``value``. If nothing needs redaction, return ``value`` itself.
    """
    return _StateRedactor(specs, config).redact_value(value) if needs_redaction(specs, config) else value


class _StateRedactor:
    def __init__(self, specs: Sequence[AggregationSpec], config: Config) -> None:
        stored_paths = (path for spec in specs for path in spec.schema.sensitive_paths or ())
        self._sensitive_paths = tuple(sorted({*config.fields.sensitive, *stored_paths}))
        self._sensitive_series_indices = []
        # Segment names and the components of list items are substrings of other stored texts.
        self._replacements: dict[str, str] = {}
        for spec in specs:
            layout = spec.feature_layout
            segment_series_indices = {field.series_index for field in layout.segment_fields}
            for index, series in enumerate(layout.series):
                redacted = series.redact_categories(self._is_sensitive(series.feature))
                if redacted.is_sensitive:
                    self._sensitive_series_indices.append(index)
                self._replacements[series.name] = redacted.name
                self._replacements[f"{series.feature} {series.component} in"] = (
                    f"{series.feature} {redacted.component} in"
                )
                if index in segment_series_indices:
                    for old, new in zip(
                        series.frequent_categories, redacted.frequent_categories, strict=True
                    ):
                        self._replacements[f"{series.name}={old}"] = f"{series.name}={new}"
        changed = sorted(
            (old for old, new in self._replacements.items() if old != new), key=len, reverse=True
        )
        self._pattern = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, changed)) or '(?!)'})(?!\w)")

    def redact_value(self, value: Any) -> Any:
        """Return ``value`` with every text in it redacted."""
        if type(value) is str:
            return self._pattern.sub(lambda match: self._replacements[match[0]], value)
        if type(value) in (list, tuple, set):
            return type(value)(map(self.redact_value, value))
        if type(value) is dict:
            return {self.redact_value(key): self.redact_value(item) for key, item in value.items()}
        if isinstance(value, BinnedSeries):
            return value.redact_categories(self._is_sensitive(value.feature))
        if not dataclasses.is_dataclass(value) or isinstance(value, type):
            return value
        if isinstance(value, LabelSpec):
            value = self._preserve_segment_codes(value)
        names = [field.name for field in dataclasses.fields(value)]
        redacted = replace(value, **{name: self.redact_value(getattr(value, name)) for name in names})
        return self._redact_own_fields(redacted)

    def _redact_own_fields(self, value: Any) -> Any:
        """Redact the fields that hold values of a feature in another form than its names in the spec."""
        paths = self._sensitive_paths
        match value:
            case FeatureSpec():
                return replace(value, is_sensitive=self._is_sensitive(value.name))
            case FeatureSchema():
                reasons = {redact_field_name(name): text for name, text in value.excluded_features.items()}
                return replace(value, excluded_features=reasons, sensitive_paths=paths)
            case FeatureEncoder():
                return value.redact_items()
            case Distribution():
                return redact_distribution(value, paths)
            case Finding():
                return redact_finding(value, paths, checks_patterns=True)
            case Incident():
                return replace(
                    value, summary=redact_text(value.summary, value.features, value.segment, paths)
                )
            case FeatureAlarm():
                is_sensitive = any(map(self._is_sensitive, value.finding.features))
                names = [redact_category(name, is_sensitive) for name in value.reported_names]
                return replace(value, reported_names=names)
            case UnseenValueSketch():
                return replace(value, text_by_hash=self._redact_unseen_values(value))
            case RowSample() if paths:
                return replace(value, category_names={})  # it does not record the feature of a name
        return value

    def _redact_unseen_values(self, sketch: UnseenValueSketch) -> dict[int, str]:
        keys = dict(zip(sketch.value_hashes.tolist(), sketch.series_keys.tolist(), strict=True))
        return {
            value_hash: redact_field_name(text)
            if keys.get(value_hash) == ADDED_FIELDS_KEY
            else redact_category(text, keys.get(value_hash) in self._sensitive_series_indices)
            for value_hash, text in sketch.text_by_hash.items()
        }

    def _preserve_segment_codes(self, spec: LabelSpec) -> LabelSpec:
        renamed = [
            name
            for names in spec.segment_names
            for name in names
            if self._replacements.get(name, name) != name
        ]
        codes = dict(zip(renamed, hash_names(renamed).tolist(), strict=True))
        return replace(spec, renamed_segment_codes=codes | spec.renamed_segment_codes)

    def _is_sensitive(self, feature: str) -> bool:
        return is_sensitive_feature(feature, self._sensitive_paths)
