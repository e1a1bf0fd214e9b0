"""Log formatting and the redaction of secrets, in a subprocess because logging is process-wide."""

import json
import subprocess
import sys

import pytest

LOGGING_SCRIPT = r"""
import logging, sys
from streamdrift.config import parse_config
from streamdrift.serving import logs

sasl = {"mechanism": "PLAIN", "username": "u", "password": 'hun"ter2'}
logs.configure_logging("debug", use_json=sys.argv[1] == "json")
logs.register_secrets(logs.find_secrets(parse_config({"kafka": {"sasl": sasl}})))
logging.getLogger("kafka").debug("settings")
logging.getLogger("kafka").warning("refused %s at https://u:other@registry/x", 'hun"ter2')
log = logging.getLogger("streamdrift.kafka")
log.debug("rejected", extra={"cause": "a\nb\x1b[2J\ud800", "rows": 3})
try:
    raise ValueError('hun"ter2')
except ValueError:
    log.exception("failed", extra={"settings": {"password": 'hun"ter2'}})
"""


@pytest.mark.slow
@pytest.mark.parametrize("log_format", ["json", "text"])
def test_each_entry_is_one_line_without_secrets(log_format):
    command = [sys.executable, "-c", LOGGING_SCRIPT, log_format]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    lines = process.stderr.splitlines()
    assert len(lines) == 3
    assert not any(text in process.stderr for text in ("ter2", "other", "\x1b"))
    if log_format == "json":
        warning, debug, error = map(json.loads, lines)
        assert warning["message"] == "refused *** at https://***@registry/x"
        assert (debug["level"], debug["rows"]) == ("debug", 3)
        assert "ValueError" in error["traceback"]
    else:
        assert lines[1].endswith(r"rejected cause=a\nb\x1b[2J\ud800 rows=3")
