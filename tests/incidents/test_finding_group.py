"""The summary of an incident with several findings."""

from streamdrift.incidents.finding import Finding
from streamdrift.incidents.finding_group import FindingGroup
from streamdrift.incidents.incident import Evidence, Incident


def create_finding(detector, kind, description):
    evidence = (Evidence(detector, "fare", 9.0, 100),)
    return Finding(detector, kind, "critical", ("fare",), description, 0, 0, 1.0, True, evidence)


def test_summary_lists_each_kind_of_fault_against_one_baseline():
    findings = [
        create_finding("recent_far_outside", "data_quality", "fare is far outside its recent range"),
        create_finding("location", "schema", "fare looks like a change of unit"),
        create_finding("missing", "data_quality", "fare is missing"),
    ]
    draft = Incident("1", "schema", "critical", 0, 1, "")
    summaries = [
        FindingGroup("1", 1, {each.key: each for each in findings[:count]}).build_incident(draft).summary
        for count in (2, 3)
    ]
    assert [summary.partition(" since ")[0] for summary in summaries] == [
        "fare looks like a change of unit",
        "fare looks like a change of unit; fare is missing",
    ]
