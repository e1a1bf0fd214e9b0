"""The base class of config sections, and the value types that they share."""

from datetime import date, datetime
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from streamdrift.times import format_duration, from_datetime, parse_duration, parse_time

# The key, in Pydantic's validation context, of the directory that relative paths are resolved against.
BASE_DIRECTORY_CONTEXT_KEY = "base_directory"


class ConfigSection(BaseModel):
    """An immutable TOML table that rejects unknown keys. Errors omit the input, which may be a secret."""

    model_config = ConfigDict(extra="forbid", frozen=True, populate_by_name=True, hide_input_in_errors=True)


def create_duration_validator(min_duration: int, max_duration: int) -> AfterValidator:
    """Return a validator of inclusive bounds, in microseconds. Unlike Pydantic's, its error has units."""

    def validate_duration(duration: int) -> int:
        if not min_duration <= duration <= max_duration:
            raise ValueError(
                f"should be from {format_duration(min_duration)} to {format_duration(max_duration)}"
            )
        return duration

    return AfterValidator(validate_duration)


def _parse_duration_value(value: object) -> int:
    return parse_duration(str(value))


def _parse_timestamp_value(value: object) -> int:
    """Convert a TOML date, a TOML date-time or an ISO 8601 string."""
    if isinstance(value, datetime):
        return from_datetime(value)
    return parse_time(value.isoformat() if isinstance(value, date) else str(value))


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    base_directory = (info.context or {}).get(BASE_DIRECTORY_CONTEXT_KEY, Path())
    try:
        return base_directory / path.expanduser()
    except RuntimeError:
        raise ValueError(f"{path.parts[0]!r} is not a known home directory; use an absolute path") from None


# Durations ("30d") and timestamps are strings in the file, and integer microseconds in the model.
Duration = Annotated[int, BeforeValidator(_parse_duration_value)]
PositiveDuration = Annotated[Duration, Field(gt=0)]
Timestamp = Annotated[int, BeforeValidator(_parse_timestamp_value)]
FilePath = Annotated[Path, AfterValidator(_resolve_path)]
