"""Runs subcommands in the test process, and reads their output files."""

import json
import shlex
from pathlib import Path

from click.testing import CliRunner

from streamdrift.cli.main import main


def run_command(command_line, expected_exit_code=0):
    """Run ``streamdrift <command_line>``, assert its exit code, and return Click's result."""
    result = CliRunner().invoke(main, shlex.split(command_line), catch_exceptions=False)
    assert result.exit_code == expected_exit_code, result.output
    return result


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]
