"""The examples in the manual run as written, its configs load, and its relative links resolve.

A page's ``sh`` blocks and then its ``python`` blocks run in one directory that holds the demo's input files.
``console`` and ``text`` blocks are not run.
"""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from streamdrift.config import parse_config
from streamdrift.config.loading import load_configs
from streamdrift.demo import write_demo_input

ROOT = Path(__file__).resolve().parents[2]
README = ROOT / "README.md"
MANUAL_PAGES = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", *MANUAL_PAGES]
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def parse_page(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def find_code_blocks(page, *languages):
    return [token for token in parse_page(page) if token.type == "fence" and token.info in languages]


def find_relative_links(page):
    """Return the target file and the anchor, which may be empty, of each relative link and image."""
    children = (child for token in parse_page(page) for child in token.children or ())
    urls = {child.attrGet("href") or child.attrGet("src") for child in children} - {None}
    parts = (url.partition("#") for url in sorted(urls) if not re.match(r"[a-z]+:", url))
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


def find_anchors(page):
    tokens = parse_page(page)
    titles = (tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def parametrize_pages(*languages):
    """Parametrize ``page`` over the pages with a code block in ``languages``, or over all pages if empty."""
    pages = [page for page in PAGES if not languages or find_code_blocks(page, *languages)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.relative_to(ROOT).as_posix())


def run_command(command, working_directory):
    result = subprocess.run(
        command, cwd=working_directory, env=ENVIRONMENT, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, f"{command[-1]}\n{result.stdout}\n{result.stderr}"


@pytest.mark.extended
@parametrize_pages("sh", "python")
def test_commands_and_programs_run(page, tmp_path):
    write_demo_input(tmp_path / "streamdrift-demo" / "input")
    for block in find_code_blocks(page, "sh"):
        run_command(["bash", "-euo", "pipefail", "-c", block.content], tmp_path)
    # A page's Python blocks form one program, since a block may use names from an earlier one.
    if program := "\n".join(block.content for block in find_code_blocks(page, "python")):
        run_command([sys.executable, "-c", program], tmp_path)


@parametrize_pages("toml")
def test_configs_load(page, tmp_path):
    for block in find_code_blocks(page, "toml"):
        if "[[monitor]]" in block.content:
            (tmp_path / page.name).write_text(block.content)
            load_configs([tmp_path / page.name])
        else:
            parse_config(tomllib.loads(block.content), source_name=f"{page.name}, line {block.map[0] + 1}")


@parametrize_pages()
def test_relative_links_resolve(page):
    for target, anchor in find_relative_links(page):
        assert target.exists()
        assert not anchor or anchor in find_anchors(target), f"{target} has no heading #{anchor}"


def test_readme_links_to_every_page():
    assert set(MANUAL_PAGES) - {target for target, _ in find_relative_links(README)} == set()


def test_documented_benchmark_modules_exist():
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    paths = {ROOT / name.replace(".", "/") for name in re.findall(r"python -m (benchmarks[\w.]*)", text)}
    assert paths
    for path in paths:
        assert path.with_suffix(".py").exists() or (path / "__main__.py").exists()
