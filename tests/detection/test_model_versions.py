"""The choice of a reference baseline for a new model version."""

import pytest

from streamdrift.detection.model_versions import NO_VERSION, select_reference_version


@pytest.mark.parametrize(
    ("version", "reference_versions", "is_first_version", "allow_ambiguous", "expected"),
    [
        ("v1", ["v1", "v2"], False, False, "v1"),
        ("v2", ["v1"], True, True, None),
        ("v1", [NO_VERSION], True, False, NO_VERSION),
        ("v2", [NO_VERSION], False, True, None),
        (NO_VERSION, [], True, True, None),
        (NO_VERSION, ["v1"], True, False, "v1"),
        (NO_VERSION, ["v1", "v2"], True, False, None),
        (NO_VERSION, ["v1", "v2"], True, True, "v2"),
    ],
)
def test_select_reference_version(version, reference_versions, is_first_version, allow_ambiguous, expected):
    selected = select_reference_version(
        version,
        reference_versions,
        unnamed_version=NO_VERSION,
        is_first_version=is_first_version,
        allow_ambiguous=allow_ambiguous,
    )
    assert selected == expected
