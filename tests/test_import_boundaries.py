"""Tests and benchmarks share code only through testkit, and the product imports none of the three."""

import ast
from pathlib import Path

import pytest

PROJECT_ROOT = Path(__file__).parents[1]
FORBIDDEN_IMPORTS = {
    "tests": {"benchmarks"},
    "benchmarks": {"tests"},
    "testkit": {"tests", "benchmarks"},
    "streamdrift": {"tests", "benchmarks", "testkit"},
}


def find_imported_packages(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


@pytest.mark.slow
@pytest.mark.parametrize("package", FORBIDDEN_IMPORTS)
def test_package_has_no_forbidden_imports(package):
    paths = list((PROJECT_ROOT / package).rglob("*.py"))
    violations = [
        f"{path.relative_to(PROJECT_ROOT)} imports {imported}"
        for path in paths
        for imported in FORBIDDEN_IMPORTS[package].intersection(find_imported_packages(path))
    ]
    assert paths
    assert violations == []
