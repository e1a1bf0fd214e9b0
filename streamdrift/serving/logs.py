"""Logging to standard error: one line per entry, as JSON or text, with secrets redacted.

Pass structured fields as ``extra``: ``log.info("became the leader", extra={"monitor": name})``.
"""

import logging
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

import orjson
from pydantic import BaseModel, SecretStr

_STANDARD_RECORD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_URL_CREDENTIALS_PATTERN = re.compile(r"(?<=://)[^/\s]+(?=@)")
_REDACTED_TEXT = "***"

_secrets: set[str] = set()


def configure_logging(level: str = "info", use_json: bool = False) -> None:
    """Install the handler, with ``level`` for streamdrift's own loggers.

    Libraries never log below warning, because they would then print their settings and requests.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(SingleLineFormatter(use_json))
    level_number = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(level=max(level_number, logging.WARNING), handlers=[handler], force=True)
    logging.getLogger("streamdrift").setLevel(level_number)
    logging.captureWarnings(True)


def register_secrets(secrets: Iterable[str]) -> None:
    """Redact ``secrets`` from every later log entry, whichever library writes it."""
    _secrets.update(filter(None, secrets))


def find_secrets(settings: object) -> Iterator[str]:
    """Yield the value of every ``SecretStr`` in nested models, dicts and tuples."""
    if isinstance(settings, SecretStr):
        yield settings.get_secret_value()
    elif isinstance(settings, BaseModel | dict):
        for value in dict(settings).values():
            yield from find_secrets(value)
    elif isinstance(settings, tuple):
        for value in settings:
            yield from find_secrets(value)


class SingleLineFormatter(logging.Formatter):
    """Formats an entry as a JSON object, or as text with ``key=value`` fields and escaped control codes."""

    def __init__(self, use_json: bool) -> None:
        super().__init__()
        self._use_json = use_json

    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        base_fields = {
            "time": timestamp.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _redact_value(record.getMessage()),
        }
        extra_fields = {
            key: _redact_value(value)
            for key, value in vars(record).items()
            if key not in _STANDARD_RECORD_ATTRIBUTES
        }
        if record.exc_info:
            extra_fields["traceback"] = _redact_value(self.formatException(record.exc_info))
        if self._use_json:
            return orjson.dumps(base_fields | extra_fields).decode()
        parts = [base_fields["time"], base_fields["level"].ljust(7), base_fields["message"]]
        parts += [f"{key}={value}" for key, value in extra_fields.items()]
        return _CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], " ".join(parts))


def _redact_value(value: Any) -> Any:
    """Return a number or ``None`` unchanged, and anything else as valid Unicode without secrets."""
    if value is None or isinstance(value, int | float):
        return value
    return redact_secrets(str(value))


def redact_secrets(text: str) -> str:
    """Return ``text`` as valid Unicode, without registered secrets or the credentials in URLs."""
    text = _URL_CREDENTIALS_PATTERN.sub(_REDACTED_TEXT, text)
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, _REDACTED_TEXT)
    return text.encode(errors="backslashreplace").decode()
