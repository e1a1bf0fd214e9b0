"""Formats TOML and Pydantic errors in terms of the config file's keys and syntax."""

import difflib
import re
import tomllib
from typing import get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from streamdrift.config.model import Config

# Causes of syntax errors that are hard to see, by the characters that indicate them.
_HINTS_BY_CHARACTERS = {
    "\u00a0\u202f\u200b": "that line has a no-break or zero-width space, so type it again",
    "\u201c\u201d\u201e\u2018\u2019": 'that line has curly quotes, so replace them with "',
    "\\": "write a path with / or in 'single quotes'",
}
# For these keys, Pydantic's message would quote a regular expression.
_PATTERN_MESSAGES_BY_KEY = {
    "name": "use only letters, digits, dots, dashes and underscores, since it is part of topic names",
    "files.delimiter": 'should be one ASCII character, such as ";" or "\\t"',
    "kafka.sasl.token_url": "should be an http:// or https:// address",
}
# For these errors, Pydantic's message would name a Python type.
_MESSAGES_BY_ERROR_TYPE = {
    "tuple_type": "should be a list, in square brackets",
    "model_type": "should be a table: a [section], or keys in curly braces",
}


def format_toml_error(error: tomllib.TOMLDecodeError, toml_text: str) -> str:
    """Return the error's message, with a hint if one applies.

    The line itself is not quoted, since it may contain a password.
    """
    line_match = re.search(r"at line (\d+)", str(error))
    line = toml_text.split("\n")[int(line_match[1]) - 1] if line_match else ""
    for characters, hint in _HINTS_BY_CHARACTERS.items():
        if set(characters) & set(line):
            return f"{error}; {hint}"
    return str(error)


def format_validation_error(error: ValidationError) -> str:
    """Return one line that names each invalid key and its problem."""
    return "; ".join(map(_format_error_details, error.errors()))


def _format_error_details(details: ErrorDetails) -> str:
    # Pydantic's location also has list indices, and the union member that it tried, such as "literal[...]".
    key = ".".join(part for part in details["loc"] if isinstance(part, str) and "[" not in part)
    if details["type"] == "extra_forbidden":
        return f'unknown key "{key}"; did you mean "{_find_closest_key(key)}"?'
    if details["type"] == "string_pattern_mismatch":
        message = _PATTERN_MESSAGES_BY_KEY.get(key)
    else:
        message = _MESSAGES_BY_ERROR_TYPE.get(details["type"])
    message = message or details["msg"].removeprefix("Value error, ")
    return f"{key}: {message}" if key else message


def _find_closest_key(unknown_key: str) -> str:
    """Return the most similar valid key, preferring one with the same name in another section."""
    valid_keys = _list_keys(Config)
    name = unknown_key.rpartition(".")[2].lower()
    same_name_keys = [key for key in valid_keys if key.rpartition(".")[2] == name]
    return difflib.get_close_matches(unknown_key.lower(), same_name_keys or valid_keys, n=1, cutoff=0)[0]


def _list_keys(section_type: type[BaseModel], prefix: str = "") -> list[str]:
    """Return the dotted keys of a section and of its subsections."""
    keys = []
    for name, field in section_type.model_fields.items():
        key = prefix + (field.alias or name)
        keys.append(key)
        for field_type in (field.annotation, *get_args(field.annotation)):
            if isinstance(field_type, type) and issubclass(field_type, BaseModel):
                keys += _list_keys(field_type, key + ".")
    return keys
