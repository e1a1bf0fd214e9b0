"""Decides what a rebase leaves unchanged: broken data must not become the reference."""

from collections.abc import Collection, Iterable

from streamdrift.incidents.incident import Incident, IncidentSource

# Stands for the feature of a fault in whole records, such as duplicates.
RECORDS_NAME = "(records)"

# These report a gross shift as a fault, though each value is plausible. A rebase accepts such a shift.
_LEVEL_DETECTORS = frozenset({"recent_location", "recent_spread", "recent_residual", "recent_jump"})
# These count values that are broken in themselves.
_BROKEN_VALUE_DETECTORS = frozenset({"missing", "invalid", "outliers", "stuck", "recent_missing"})


def select_kept_features(open_incidents: Iterable[Incident]) -> tuple[str, ...]:
    """Return the sorted features of the open faults, which keep their previous baseline.

    A schema change is not among them: a new unit or category needs new bins, which only a rebase fits.
    """
    faults = filter(_has_broken_data, open_incidents)
    return tuple(sorted({name for fault in faults for name in fault.features or (RECORDS_NAME,)}))


def is_incident_kept(incident: Incident, kept_features: Collection[str]) -> bool:
    """Return whether an incident of the feature pipeline stays open through a rebase."""
    if incident.features:
        return incident.features[0] in kept_features
    return incident.kind == "data_quality" and RECORDS_NAME in kept_features


def _has_broken_data(incident: Incident) -> bool:
    detectors = [evidence.detector for evidence in incident.evidence]  # the lead finding's first
    is_shift = not _LEVEL_DETECTORS.isdisjoint(detectors[:1]) and _BROKEN_VALUE_DETECTORS.isdisjoint(
        detectors
    )
    is_fault = incident.kind == "data_quality" and incident.is_data_fault
    return incident.source is IncidentSource.FEATURE_PIPELINE and is_fault and not is_shift
