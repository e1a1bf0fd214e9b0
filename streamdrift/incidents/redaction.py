"""Removes the values of sensitive features from the text of findings.

Categories are redacted where they are first kept, by ``redact_category``. Numbers cannot be, because
detection needs them, so they are removed here, from every finding that names a sensitive feature.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from streamdrift.events.redaction import is_sensitive_feature, redact_category
from streamdrift.incidents.finding import Finding
from streamdrift.incidents.incident import Distribution

_REDACTED_NUMBER = "<redacted>"
_NUMBER = r"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[+-]?\d+)?"
# A proportion, an effect size, a factor or a count is not a value of the feature.
_STATISTIC = _NUMBER + r"(?:%| standard deviations| times| more\b)"
_TIME = r"\d{4}-\d\d-\d\d(?: \d\d:\d\d(?::\d\d)?)?"
_STAND_IN = r"<(?:redacted|long text) [0-9a-f]{6}>"
_STATUS_BIN_LABELS = ("missing", "invalid", "(rare values)", "(new values)")
_NUMERIC_BIN_PATTERN = re.compile(rf"(below |above |{_NUMBER} to )?{_NUMBER}")


def redact_finding(
    finding: Finding, sensitive_paths: Sequence[str], *, checks_patterns: bool = False
) -> Finding:
    """Return ``finding`` without values of the features in ``sensitive_paths``.

    ``checks_patterns`` also redacts the personal data of other features, for a finding of stored format 1.
    """
    if not (checks_patterns or any(is_sensitive_feature(name, sensitive_paths) for name in finding.features)):
        return finding
    return replace(
        finding,
        description=redact_text(finding.description, finding.features, finding.segment, sensitive_paths),
        distribution=finding.distribution and redact_distribution(finding.distribution, sensitive_paths),
    )


def redact_text(
    text: str, features: Sequence[str], segment: str | None, sensitive_paths: Sequence[str]
) -> str:
    """Redact the quoted categories in a description of ``features`` and, if one is sensitive, its numbers."""
    is_sensitive = any(is_sensitive_feature(name, sensitive_paths) for name in features)
    names = sorted(filter(None, (*features, segment)), key=len, reverse=True)
    kept = "|".join((*map(re.escape, names), _STAND_IN, _TIME, _STATISTIC))

    def redact_match(match: re.Match[str]) -> str:
        if match["category"] is not None:
            return f'"{redact_category(match["category"], is_sensitive)}"'
        return _REDACTED_NUMBER if match["number"] and is_sensitive else match[0]

    return re.sub(rf'"(?P<category>.*?)"(?![^\s,:;.)])|{kept}|(?P<number>{_NUMBER})', redact_match, text)


def redact_distribution(distribution: Distribution, sensitive_paths: Sequence[str]) -> Distribution:
    """Redact the bin labels. The numeric bins of a sensitive feature are numbered instead."""
    is_sensitive = is_sensitive_feature(distribution.feature, sensitive_paths)

    def redact_label(index: int, label: str) -> str:
        if label in _STATUS_BIN_LABELS or label.startswith("(bin "):
            return label
        if is_sensitive and _NUMERIC_BIN_PATTERN.fullmatch(label):
            return f"(bin {index + 1})"
        return redact_category(label, is_sensitive)

    return replace(distribution, bins=tuple(redact_label(*item) for item in enumerate(distribution.bins)))
