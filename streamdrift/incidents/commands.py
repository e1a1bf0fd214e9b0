"""The operator's commands, and their public JSON. Times and durations are integer microseconds.

A live monitor applies a command at once, and records how far each ``Clock`` had advanced. A replay stops each
clock at its recorded time and applies the command there, so both publish the same messages.
"""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import msgspec

from streamdrift.errors import InputError
from streamdrift.incidents.incident import Incident, IncidentKind
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.incidents import CommandV2
from streamdrift.times import format_optional_time, parse_time

type CommandAction = Literal["ack", "silence", "accept", "undo"]
# The three parts of the aggregator that advance through event time independently: the feature pipeline, the
# label pipeline, and the rules on values. Each incident is revised by one of them.
type Clock = Literal["features", "labels", "rules"]

CLOCKS: tuple[Clock, ...] = get_args(Clock.__value__)
INCIDENT_KINDS: tuple[str, ...] = get_args(IncidentKind.__value__)

# How many of the latest commands a monitor keeps for the export.
MAX_RETAINED_COMMANDS = 2000

# In characters. These values are repeated in messages, and in every status record.
_MAX_NAME_LENGTH = 200
_MAX_COMMENT_LENGTH = 1000


class CommandError(InputError):
    """A command is invalid, or does not apply to the monitor's current state. It has had no effect."""


@stored_as(CommandV2)
@dataclass(frozen=True)
class Command:
    """One instruction from an operator. The monitor sets the last four fields when it applies it."""

    id: str
    action: CommandAction
    by: str
    comment: str | None = None
    target_id: str | None = None  # an incident's id; for an undo, a command's id or an incident's
    # A silence has a feature, a kind or both, and a duration or an end time.
    feature: str | None = None
    kind: str | None = None
    duration: int | None = None
    time: int = 0  # of the clock "features"; 0 before it has started
    label_time: int = 0  # likewise, of "labels"
    rule_time: int = 0  # likewise, of "rules"
    end_time: int | None = None  # of a silence; None until the stream has an event time

    def get_time(self, clock: Clock) -> int:
        return {"features": self.time, "labels": self.label_time, "rules": self.rule_time}[clock]

    def validate_fields(self) -> None:
        """Raise ``CommandError`` if a field is missing or out of range."""
        if not isinstance(self.by, str) or not 0 < len(self.by.strip()) <= len(self.by) <= _MAX_NAME_LENGTH:
            raise CommandError(f"by must be a name of 1 to {_MAX_NAME_LENGTH} characters")
        if not isinstance(self.comment, str | None) or len(self.comment or "") > _MAX_COMMENT_LENGTH:
            raise CommandError(f"comment must be text of at most {_MAX_COMMENT_LENGTH:,} characters")
        if self.action != "silence":
            if not (self.target_id and isinstance(self.target_id, str)):
                raise CommandError(f"{self.action} needs the id of its target, but got {self.target_id!r}")
            return
        if not (self.feature or self.kind):
            raise CommandError("a silence needs a feature, a kind or both")
        if self.kind is not None and self.kind not in INCIDENT_KINDS:
            raise CommandError(f"kind must be one of {', '.join(INCIDENT_KINDS)}, but is {self.kind!r}")
        if self.end_time is None and (self.duration or 0) <= 0:
            raise CommandError('a silence needs a positive duration, such as "2d"')

    def silences_incident(self, incident: Incident, time: int) -> bool:
        """Return whether this silence covers ``incident`` at ``time``.

        Only the first feature, the likeliest cause, counts: a silenced side effect must not hide a fault.
        """
        return (
            (self.end_time is None or time < self.end_time)
            and (not self.kind or self.kind == incident.kind)
            and (not self.feature or (self.feature,) == incident.features[:1])
        )

    def format_target(self) -> str:
        """Return what the command applies to, for display."""
        parts = (self.feature and f"feature {self.feature}", self.kind and f"kind {self.kind}")
        return self.target_id or " and ".join(filter(None, parts))


class _CommandJson(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    id: str | None = None
    action: CommandAction
    target: str | None = None
    feature: str | None = None
    kind: str | None = None
    until: str | None = None
    by: str = "unknown"
    comment: str | None = None
    at: str
    labels_at: str | None = None
    rules_at: str | None = None


def command_to_dict(command: Command) -> dict[str, Any]:
    """Return the public JSON of an applied command."""
    return {
        "id": command.id,
        "action": command.action,
        "target": command.target_id,
        "feature": command.feature,
        "kind": command.kind,
        "until": format_optional_time(command.end_time),
        "by": command.by,
        "comment": command.comment,
        "at": format_optional_time(command.time),
        "labels_at": format_optional_time(command.label_time),
        "rules_at": format_optional_time(command.rule_time),
    }


def parse_command(value: object, default_id: str) -> Command:
    """Invert ``command_to_dict``. ``labels_at`` and ``rules_at`` default to ``at``.

    Raises ``CommandError``.
    """
    try:
        fields = msgspec.convert(value, _CommandJson)
        command = Command(
            fields.id or default_id,
            fields.action,
            fields.by,
            fields.comment,
            fields.target,
            fields.feature,
            fields.kind,
            time=parse_time(fields.at),
            label_time=parse_time(fields.labels_at or fields.at),
            rule_time=parse_time(fields.rules_at or fields.at),
            end_time=parse_time(fields.until) if fields.until else None,
        )
    except (msgspec.ValidationError, ValueError) as error:
        raise CommandError(str(error)) from None
    if command.action == "silence" and command.end_time is None:
        raise CommandError('a silence needs "until"')
    command.validate_fields()
    return command
