"""The ``[reference]``, ``[time]`` and ``[alerts]`` sections. Times and durations are in microseconds."""

from typing import Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import Field, field_validator, model_validator

from streamdrift.config.field_types import ConfigSection, Duration, FilePath, PositiveDuration, Timestamp
from streamdrift.times import DAY


class PeriodSettings(ConfigSection):
    """A range of event time, with the keys ``from`` and ``to``."""

    start: Timestamp = Field(alias="from")
    end: Timestamp = Field(alias="to")

    @model_validator(mode="after")
    def _validate_order(self) -> Self:
        if self.end <= self.start:
            raise ValueError('"to" must come after "from"')
        return self


class RebaseSettings(PeriodSettings):
    """A period that becomes the reference at time ``at`` of a replay, like the ``rebase`` command."""

    at: Timestamp | None = None
    keep: tuple[str, ...] | None = None  # features that keep their baseline; default: those of open faults


class ReferenceSettings(ConfigSection):
    """``[reference]``: the data that the stream is compared with."""

    path: FilePath | None = None
    warmup: PositiveDuration | None = None  # fit the reference on this much of the stream's start
    exclude: tuple[PeriodSettings, ...] = ()
    rebase: tuple[RebaseSettings, ...] = ()

    @model_validator(mode="after")
    def _validate_single_source(self) -> Self:
        if self.path and self.warmup:
            raise ValueError('set "path" or "warmup", not both')
        return self


class TimeSettings(ConfigSection):
    """``[time]``: event-time processing."""

    lateness: Duration | None = None  # the allowed lateness of out-of-order events
    zone: str = "UTC"  # an IANA name

    @field_validator("zone")
    @classmethod
    def _validate_zone(cls, zone: str) -> str:
        try:
            if zone != "UTC":
                ZoneInfo(zone)
        except ZoneInfoNotFoundError, ValueError, OSError:
            raise ValueError(f'{zone!r} is not a time zone; use a name such as "Europe/Lisbon"') from None
        return zone


class AlertSettings(ConfigSection):
    """``[alerts]``: the sensitivity of detection, and muted periods."""

    false_alarm_every: PositiveDuration = 30 * DAY  # the false-alarm budget, as a mean interval
    min_effect: float = Field(default=0.08, ge=0, le=10)
    settle_after: PositiveDuration = 3 * DAY  # a harmless level that holds this long becomes the baseline
    mute: tuple[PeriodSettings, ...] = ()
