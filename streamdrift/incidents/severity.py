"""The severity of a finding, from its impact. A detector proposes an upper bound, which these rules lower.

==========  ==========================================================================================
severity    meaning
==========  ==========================================================================================
critical    a sudden fault in a material fraction of an input that matters, or broken predictions
warning     any other fault, and drift that is large and unusual
info        a change that is ordinary for its feature lately, a rare or gradual fault, and small drift
==========  ==========================================================================================

Measured harm is critical too. The label pipeline reports it in an incident of its own.
"""

from dataclasses import dataclass, replace

from streamdrift.incidents.finding import Finding
from streamdrift.incidents.incident import DATA_FAULT_KINDS, SEVERITIES, Impact, Severity


@dataclass(frozen=True)
class SeverityTuning:
    """Fractions are of the events since the onset."""

    min_warning_fraction: float = 0.01  # a fault in fewer events is rare
    min_critical_fraction: float = 0.05  # a fault in this many is material
    min_warning_effect_sd: float = 0.15  # of drift, in standard deviations of one event
    # An input matters unless both its share of the importance and its effect on predictions are below these.
    min_critical_importance: float = 0.01
    min_critical_prediction_change_sd: float = 0.05


SEVERITY_TUNING = SeverityTuning()


def get_drift_severity(effect: float) -> Severity:
    """Return the upper bound for drift of ``effect`` standard deviations."""
    return "warning" if abs(effect) >= SEVERITY_TUNING.min_warning_effect_sd else "info"


def limit_severity(
    max_severity: Severity, *, is_unusual: bool, fault_fraction: float | None = None
) -> Severity:
    """Lower ``max_severity`` by what a detector has measured.

    ``is_unusual`` is whether the change exceeds its recent history. ``fault_fraction`` is None for drift.
    """
    fraction = 1 if fault_fraction is None else fault_fraction
    if not is_unusual or fraction < SEVERITY_TUNING.min_warning_fraction:
        return "info"
    if fraction < SEVERITY_TUNING.min_critical_fraction:
        return min(max_severity, "warning", key=SEVERITIES.index)
    return max_severity


def assess_severity(finding: Finding) -> Finding:
    """Return ``finding`` as a warning if it is critical, but its impact is not. Unknown counts as high."""
    if finding.severity != "critical" or finding.kind == "volume":
        return finding
    tuning = SEVERITY_TUNING
    impact = finding.impact or Impact()
    is_sudden_fault = finding.kind in DATA_FAULT_KINDS and finding.shape != "gradual"
    is_material = impact.affected_fraction is None or impact.affected_fraction >= tuning.min_critical_fraction
    is_important = (
        finding.is_model_output
        or impact.importance is None
        or impact.importance >= tuning.min_critical_importance
        or abs(impact.prediction_change or 0) >= tuning.min_critical_prediction_change_sd
    )
    return (
        finding if is_sudden_fault and is_material and is_important else replace(finding, severity="warning")
    )
