"""Turns a diagnosis into a finding, with a description that an on-call engineer can act on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from streamdrift.events.redaction import redact_category
from streamdrift.features.quality.tuning import FAULT_TUNING
from streamdrift.features.quality.unit_change import describe_unit_change_of_values
from streamdrift.features.recent.classification import ChangeClass
from streamdrift.features.recent.diagnosis import Diagnosis
from streamdrift.features.recent.rows import Float32Array
from streamdrift.features.recent.tuning import ALARM_TUNING, INDICATOR_COUNT, WINDOW_TUNING, Statistic
from streamdrift.incidents.finding import RECENT_DETECTOR_PREFIX, Finding
from streamdrift.incidents.formatting import (
    format_distinct_pair,
    format_list,
    format_number,
    format_percent,
    format_value,
    round_significant,
)
from streamdrift.incidents.incident import Evidence, Impact, IncidentKind, Severity
from streamdrift.incidents.severity import limit_severity
from streamdrift.sketches.row_sample import SampleColumn

# A change of unit can show in these statistics.
_UNIT_STATISTICS = (
    Statistic.FAR_OUTSIDE,
    Statistic.UNFAMILIAR,
    Statistic.ROUNDED,
    Statistic.COARSELY_ROUNDED,
    Statistic.LARGE_RESIDUAL,
    Statistic.LOCATION,
    Statistic.SPREAD,
    Statistic.RESIDUAL,
    Statistic.JUMP,
)
# A value with this share of the rows is stuck.
_STUCK_SHARE = 0.98
_SPREAD_QUANTILES = (0.1, 0.9)


@dataclass(frozen=True)
class FindingWriter:
    columns: Sequence[SampleColumn]
    is_sensitive: Sequence[bool]  # [column] its values must not be quoted
    entity_names: Sequence[str]  # of the entity keys after the first, which is the stream itself
    category_names: Mapping[int, str]  # by 24-bit hash

    def build_finding(self, diagnosis: Diagnosis, change_class: ChangeClass, key: str) -> Finding:
        signal = diagnosis.signal
        feature = self.columns[signal.column].feature
        unit_change = self._describe_unit_change(diagnosis, change_class)
        description = unit_change or self._describe_change(diagnosis, change_class)
        segment = " & ".join(self._format_condition(*condition) for condition in signal.conditions) or None
        if segment:
            description = f"in {segment}, {description}"
        elif (
            diagnosis.statistic is Statistic.DEFICIT and signal.value is not None and _has_vanished(diagnosis)
        ):
            segment = self._format_condition(signal.column, signal.value)
        kind, max_severity = self._get_kind(diagnosis, change_class, is_unit_change=bool(unit_change))
        fraction = round_significant(diagnosis.affected_fraction)
        has_fraction = signal.statistic < INDICATOR_COUNT and not unit_change
        score, threshold = map(round_significant, (diagnosis.score, diagnosis.threshold))
        return Finding(
            key=key,
            kind=kind,
            severity=limit_severity(max_severity, is_unusual=True, fault_fraction=fraction),
            features=(feature, *(self.columns[column].feature for column in diagnosis.partner_columns)),
            description=description,
            onset_time=diagnosis.onset_time,
            earliest_onset_time=diagnosis.earliest_onset_time,
            effect_size=round_significant(diagnosis.effect_size),
            is_increase=signal.sign > 0,
            evidence=(
                Evidence(
                    _get_detector_name(diagnosis.statistic),
                    feature,
                    score,
                    diagnosis.row_count,
                    threshold,
                    segment,
                ),
            ),
            segment=segment,
            expected_clear_delay=WINDOW_TUNING.step_duration,
            impact=Impact(affected_fraction=fraction) if has_fraction else None,
        )

    def _get_kind(
        self, diagnosis: Diagnosis, change_class: ChangeClass, *, is_unit_change: bool
    ) -> tuple[IncidentKind, Severity]:
        """Return the kind, and the upper bound of the severity."""
        if is_unit_change:
            # In one slice, it leaves the feature with a mix of units.
            return "data_quality" if diagnosis.signal.conditions else "schema", "critical"
        if change_class is not ChangeClass.FAULT:
            is_lasting_level = change_class is ChangeClass.LEVEL and diagnosis.is_lasting
            return (
                "covariate",
                "warning" if is_lasting_level or change_class is ChangeClass.GROSS_LEVEL else "info",
            )
        if (
            diagnosis.statistic is Statistic.UNFAMILIAR
            and self.columns[diagnosis.signal.column].is_categorical
        ):
            is_majority = diagnosis.affected_fraction >= FAULT_TUNING.min_critical_unseen_rate
            return "schema", "critical" if is_majority else "warning"
        return "data_quality", "critical"

    def _describe_unit_change(self, diagnosis: Diagnosis, change_class: ChangeClass) -> str | None:
        column = self.columns[diagnosis.signal.column]
        if column.is_categorical or diagnosis.statistic not in _UNIT_STATISTICS:
            return None
        is_suspicious = diagnosis.statistic in (Statistic.FAR_OUTSIDE, Statistic.UNFAMILIAR)
        if change_class is ChangeClass.HARMLESS or (change_class is ChangeClass.LEVEL and not is_suspicious):
            return None
        detail = describe_unit_change_of_values(column.feature, diagnosis.baseline_values, diagnosis.values)
        return detail and f"{column.feature} looks like a change of unit: {detail}"

    def _describe_change(self, diagnosis: Diagnosis, change_class: ChangeClass) -> str:
        signal = diagnosis.signal
        feature = self.columns[signal.column].feature
        observed, expected = map(format_percent, (abs(diagnosis.observed_mean), abs(diagnosis.expected_mean)))
        rates = f"in {observed} of events (recently {expected})"
        match diagnosis.statistic:
            case Statistic.MISSING:
                return f"{feature} is missing {rates}"
            case Statistic.FAR_OUTSIDE:
                return f"{feature} is far outside its recent range {rates}{self._format_outliers(diagnosis)}"
            case Statistic.UNFAMILIAR if self.columns[signal.column].is_categorical:
                example = self._format_categories(signal.column, diagnosis.flagged_values)
                return f"{feature} has new values {rates}{example}"
            case Statistic.UNFAMILIAR:
                return f"{feature} has more decimals than usual {rates}{self._format_medians(diagnosis)}"
            case Statistic.ROUNDED | Statistic.COARSELY_ROUNDED:
                step = format_number(diagnosis.rounding_step)
                return f"{feature} looks rounded: it is a multiple of {step} {rates}"
            case Statistic.REPEATED:
                return f"{feature} repeats the previous event's value {rates}"
            case (
                Statistic.REPEATED_IN_ENTITY_1
                | Statistic.REPEATED_IN_ENTITY_2
                | Statistic.REPEATED_IN_ENTITY_3
            ):
                entity = self.entity_names[signal.statistic - Statistic.REPEATED_IN_ENTITY_1]
                return f"{feature} looks stale: it repeats the last value of the same {entity} {rates}"
            case Statistic.OFF_SCHEDULE:
                return f"{feature} no longer follows the hour of the week {rates}"
            case Statistic.POINT_MASS | Statistic.DEFICIT:
                return self._describe_value(diagnosis, change_class, rates)
            case Statistic.RESIDUAL | Statistic.LARGE_RESIDUAL:
                partners = format_list([self.columns[column].feature for column in diagnosis.partner_columns])
                medians = self._format_medians(diagnosis)
                return f"{feature} no longer agrees with {partners or 'the other features'}{medians}"
            case Statistic.LOCATION:
                verb = "rose" if signal.sign > 0 else "fell"
                return f"{feature} {verb} suddenly{self._format_medians(diagnosis)}"
            case Statistic.SPREAD:
                return f"{feature} has more extreme values than recently{self._format_spreads(diagnosis)}"
            case Statistic.JUMP:
                ratio = format_number(diagnosis.observed_mean / max(diagnosis.expected_mean, 0.1), 2)
                return f"{feature} jumps between consecutive events, {ratio} times as far as recently"

    def _describe_value(self, diagnosis: Diagnosis, change_class: ChangeClass, rates: str) -> str:
        column = diagnosis.signal.column
        feature = self.columns[column].feature
        text = self._format_value(column, diagnosis.signal.value) or "one value"
        usual_rate = f"(recently {format_percent(diagnosis.expected_mean)} of events)"
        if diagnosis.statistic is Statistic.DEFICIT:
            if diagnosis.observed_mean == 0:
                return f"{feature} no longer has {text} {usual_rate}"
            return f"{feature} is {text} only {rates}"
        if diagnosis.observed_mean >= _STUCK_SHARE:
            return f"{feature} is stuck at {text} {usual_rate}"
        return f"{feature} is {text} {rates}" + (
            ", as if a default were filled in" if change_class is ChangeClass.FAULT else ""
        )

    def _format_value(self, column: int, value: float | None) -> str | None:
        """Return None if the value is unknown or must not be quoted."""
        if value is None or self.is_sensitive[column]:
            return None
        if not self.columns[column].is_categorical:
            return format_value(value)
        name = self.category_names.get(int(value))
        return None if name is None else format_value(redact_category(name))

    def _format_condition(self, column: int, value: float) -> str:
        text = self._format_value(column, value) or "?"
        text = text[1:-1] if text.startswith('"') else text.replace(",", "")
        return f"{self.columns[column].feature}={text}"

    def _format_categories(self, column: int, values: Float32Array) -> str:
        distinct, counts = np.unique(values, return_counts=True)
        text = self._format_value(column, float(distinct[counts.argmax()]))
        return f", such as {text}" if text else ""

    def _format_outliers(self, diagnosis: Diagnosis) -> str:
        if self.is_sensitive[diagnosis.signal.column]:
            return ""
        typical = format_number(float(np.quantile(diagnosis.flagged_values, 0.5, method="lower")))
        low, high = format_distinct_pair(
            float(diagnosis.baseline_values.min()), float(diagnosis.baseline_values.max())
        )
        return f": typically {typical}, against {low} to {high}"

    def _format_medians(self, diagnosis: Diagnosis) -> str:
        """Return the change of the median, if it is material."""
        before, after = (
            float(np.median(each.astype(float))) for each in (diagnosis.baseline_values, diagnosis.values)
        )
        spread = np.ptp(np.quantile(diagnosis.baseline_values.astype(float), _SPREAD_QUANTILES))
        if (
            self.is_sensitive[diagnosis.signal.column]
            or abs(after - before) <= ALARM_TUNING.min_effect_sd * spread / 2
        ):
            return ""
        return ": median {} to {}".format(*format_distinct_pair(before, after))

    def _format_spreads(self, diagnosis: Diagnosis) -> str:
        if self.is_sensitive[diagnosis.signal.column]:
            return ""
        before, after = (
            " to ".join(format_distinct_pair(*np.quantile(values.astype(float), _SPREAD_QUANTILES).tolist()))
            for values in (diagnosis.baseline_values, diagnosis.values)
        )
        return f": its middle 80% is {after} (recently {before})"


def _has_vanished(diagnosis: Diagnosis) -> bool:
    return diagnosis.observed_mean * ALARM_TUNING.min_vanished_ratio <= diagnosis.expected_mean


def _get_detector_name(statistic: Statistic) -> str:
    """Return the ``detector`` of the evidence, such as ``recent_point_mass``."""
    return RECENT_DETECTOR_PREFIX + statistic.name.lower().rstrip("_123")
