"""Resolves a secret that the config has either inline (usually from the environment) or as a file path."""

from pathlib import Path

from pydantic import SecretStr

from streamdrift.errors import InputError


def read_secret(inline_value: SecretStr | None, path: Path | None) -> str:
    """Return the file at ``path`` without trailing newlines, or else ``inline_value``, or else ""."""
    if not path:
        return inline_value.get_secret_value() if inline_value else ""
    try:
        return path.read_text(encoding="utf-8-sig").rstrip("\r\n")
    except OSError as error:
        raise InputError(f"cannot read the secret in {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"the secret in {path} is not UTF-8 text") from None
