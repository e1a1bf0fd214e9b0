"""A write that fails, here at a file size limit, leaves the previous output and stops nothing else."""

import resource
import subprocess
import sys
from contextlib import contextmanager

import pyarrow as pa
import pytest

from streamdrift import api
from streamdrift.atomic_files import replace_file
from streamdrift.errors import InputError
from streamdrift.replay.output import write_result
from tests.scenarios import generate_stationary_stream


@contextmanager
def limit_file_size(max_bytes):
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_a_failed_replay_output_leaves_all_previous_files(tmp_path):
    table = pa.table(generate_stationary_stream(2))
    api.replay_events(table.slice(0, 2000), out=tmp_path)
    expected = read_directory(tmp_path)
    result = api.replay_events(table)
    # Only the report, which is written last, exceeds the limit.
    with pytest.raises(InputError, match="cannot write"), limit_file_size(len(expected["report.html"]) // 2):
        write_result(result, tmp_path)
    assert read_directory(tmp_path) == expected


def test_a_failed_save_leaves_the_previous_monitor(tmp_path):
    monitor = api.Monitor()
    monitor.save(tmp_path / "monitor.bin")
    expected = read_directory(tmp_path)
    monitor.update(pa.table(generate_stationary_stream(1)))
    with pytest.raises(InputError, match="cannot write"), limit_file_size(4096):
        monitor.save(tmp_path / "monitor.bin")
    assert read_directory(tmp_path) == expected


def test_a_replaced_file_keeps_its_mode_and_symbolic_links(tmp_path):
    target = tmp_path / "target"
    target.touch(0o600)
    (tmp_path / "link").symlink_to(target)
    replace_file(tmp_path / "link", b"new")
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (b"new", 0o600)


@pytest.mark.slow
def test_a_loop_runs_when_its_cache_cannot_be_written(tmp_path):
    script = tmp_path / "loop.py"
    script.write_text(
        "import resource\n"
        "from streamdrift.arrays import jit_compile\n"
        "@jit_compile\n"
        "def add_one(value):\n"
        "    return value + 1\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (16, 16))\n"
        "print(add_one(41))\n"
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.stdout == "42\n", result.stderr
