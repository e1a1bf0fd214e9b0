"""Applies the operator's commands to incidents and baselines, at recorded points of event time.

=========  ==========================================  ===============================================
action     effect                                      effect of its undo
=========  ==========================================  ===============================================
ack        sets ``acknowledged``                       clears it
silence    sets ``silenced`` until its end time        ends it now
accept     resolves the incident, moves its baseline   restores the baseline, so the change is reported
=========  ==========================================  ===============================================

A command is applied once for each ``Clock``, to that clock's incidents. Times are integer microseconds.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from operator import methodcaller

from streamdrift.engine.feature_pipeline import FeaturePipeline
from streamdrift.incidents.commands import CLOCKS, MAX_RETAINED_COMMANDS, Clock, Command, CommandError
from streamdrift.incidents.finding import AcceptedChange
from streamdrift.incidents.grouping import FindingGrouper
from streamdrift.incidents.incident import Acknowledgement, Incident, IncidentSource
from streamdrift.incidents.manager import IncidentManager
from streamdrift.labels.baseline.model_baseline import ModelBaseline
from streamdrift.labels.pipeline import LabelPipeline
from streamdrift.serialization.binding import stored_as
from streamdrift.serialization.schemas.engine import CommandProcessorStateV2, ReversibleCommandV2

# These bound the status record. An accept beyond the limit stays in effect, but can no longer be undone.
_MAX_SILENCES = 100
_MAX_REVERSIBLE_ACCEPTS = 100
# The names that incidents of the label pipeline have in place of a feature.
_LABEL_NAMES = ("label", "loss")
_NOT_REACHED_REASON = "the input ends before its time"


@stored_as(ReversibleCommandV2)
@dataclass(frozen=True)
class ReversibleCommand:
    """An applied ack or accept, with what its undo needs."""

    command: Command
    clock: Clock  # of its incident
    accepted_change: AcceptedChange | None = None  # of an accept in the feature pipeline
    replaced_baseline: ModelBaseline | None = None  # of an accept in the label pipeline


@stored_as(CommandProcessorStateV2)
@dataclass
class CommandProcessorState:
    history: list[Command] = field(default_factory=list)  # the latest submitted commands, oldest first
    command_count: int = 0  # of all submitted commands
    reversible_commands: list[ReversibleCommand] = field(default_factory=list)  # oldest first


class CommandProcessor:
    """Updates ``state`` in place. Each ``pipeline`` is the active feature pipeline, or None without one."""

    def __init__(
        self,
        state: CommandProcessorState,
        incidents: IncidentManager,
        grouper: FindingGrouper,
        label_pipeline: LabelPipeline,
    ) -> None:
        self.state = state
        self._incidents = incidents
        self._grouper = grouper
        self._label_pipeline = label_pipeline
        # Only a replay schedules commands, and it has no checkpoints, so these are not stored.
        self._queues = {clock: deque[Command]() for clock in CLOCKS}
        self._unapplied_reasons: dict[Command, str] = {}

    def submit_command(
        self, command: Command, pipeline: FeaturePipeline | None, times: Mapping[Clock, int], now: int | None
    ) -> Command:
        """Apply ``command`` at the current ``times``, and return it with them. Raises ``CommandError``.

        A silence lasts from the event time ``now``. If that is None, ``start_silences`` must follow.
        """
        command.validate_fields()
        state = self.state
        in_force = self.list_commands_in_force(pipeline)
        state.reversible_commands = [each for each in state.reversible_commands if each.command in in_force]
        command = replace(
            command,
            time=max(times["features"], 0),
            label_time=max(times["labels"], 0),
            rule_time=max(times["rules"], 0),
        )
        if command.action == "silence":
            self._validate_silence(command, pipeline)
            command = command if now is None else _start_silence(command, now)
        elif command.action == "undo":
            targets = [each for each in in_force if command.target_id in (each.id, each.target_id)]
            if not targets:
                raise CommandError(f"no command in force has the id or the incident {command.target_id!r}")
            command = replace(command, target_id=targets[-1].id)
        elif command.target_id not in self._incidents.state.open_incidents:
            raise CommandError(f"no open incident has the id {command.target_id!r}")
        for clock in CLOCKS:
            self._apply_command(command, clock, pipeline)
        state.history = [*state.history, command][-MAX_RETAINED_COMMANDS:]
        state.command_count += 1
        return command

    def start_silences(self, first_event_time: int) -> None:
        """Set the end time of the silences that were submitted before the stream's first event."""
        for commands in (self.state.history, *self._incidents.state.silences.values()):
            commands[:] = [_start_silence(command, first_event_time) for command in commands]

    def list_commands_in_force(self, pipeline: FeaturePipeline | None) -> list[Command]:
        """Return the commands that can be undone: the silences, then the acks and accepts, oldest first."""
        open_incidents = self._incidents.state.open_incidents

        def is_in_force(command: Command) -> bool:
            if command.action == "accept":
                return pipeline is not None and command.time >= pipeline.spec.effective_from
            incident = open_incidents.get(command.target_id or "")
            return incident is not None and incident.acknowledged is not None

        reversible = (each.command for each in self.state.reversible_commands)
        return [*self._incidents.list_silences("features"), *filter(is_in_force, reversible)]

    def schedule_commands(self, commands: Iterable[Command]) -> None:
        """Queue recorded ``commands`` for a replay, before its first event."""
        self._unapplied_reasons = dict.fromkeys(commands, _NOT_REACHED_REASON)
        ordered = list(self._unapplied_reasons)
        for clock in CLOCKS:
            self._queues[clock] = deque(sorted(ordered, key=methodcaller("get_time", clock)))
            self.apply_due_commands(clock, 0, None)

    def describe_unapplied_commands(self) -> list[str]:
        """Return a sentence for each scheduled command that has had no effect."""
        return [
            f"The command {command.id} ({command.action} {command.format_target()}) had no effect: {reason}."
            for command, reason in self._unapplied_reasons.items()
        ]

    def iter_due_times(self, clock: Clock, end_time: int, alignment: int) -> Iterator[int]:
        """Yield the time of each scheduled command or expiry up to ``end_time``, rounded up to ``alignment``.

        The caller must advance ``clock`` to each, and then call ``apply_due_commands``.
        """
        queue = self._queues[clock]
        while True:
            times = [
                each.end_time for each in self._incidents.list_silences(clock) if each.end_time is not None
            ]
            times += [queue[0].get_time(clock)] if queue else []
            if not times or (time := min(times) + -min(times) % alignment) > end_time:
                return
            yield time

    def apply_due_commands(self, clock: Clock, time: int, pipeline: FeaturePipeline | None) -> None:
        """Expire silences and apply scheduled commands, when ``clock`` has advanced exactly to ``time``."""
        for silence in self._incidents.list_silences(clock):
            if silence.end_time is not None and silence.end_time <= time:
                self._incidents.remove_silence(clock, silence.id, time)
        queue = self._queues[clock]
        reasons = self._unapplied_reasons
        while queue and queue[0].get_time(clock) <= time:
            command = queue.popleft()
            try:
                if self._apply_command(command, clock, pipeline):
                    reasons.pop(command, None)
                elif reasons.get(command) == _NOT_REACHED_REASON:
                    reasons[command] = "its target was not open or in force at its time"
            except CommandError as error:
                reasons[command] = str(error)

    def _validate_silence(self, command: Command, pipeline: FeaturePipeline | None) -> None:
        if len(self._incidents.list_silences("features")) >= _MAX_SILENCES:
            raise CommandError(f"{_MAX_SILENCES} silences are in force, which is the limit; undo one first")
        if not (command.feature and pipeline):
            return
        incident_names = (name for each in self._incidents.list_open_incidents() for name in each.features)
        output_names = (series.feature for series in pipeline.spec.prediction_layout.series)
        names = sorted({*pipeline.spec.field_names, *output_names, *_LABEL_NAMES, *incident_names})
        if command.feature not in names:
            hint = "".join(
                f"; did you mean {name!r}?" for name in get_close_matches(command.feature, names, 1)
            )
            raise CommandError(f"the monitor has no feature {command.feature!r}{hint}")

    def _apply_command(self, command: Command, clock: Clock, pipeline: FeaturePipeline | None) -> bool:
        """Apply ``command`` to the incidents of ``clock``, and return whether its target is among them."""
        time = command.get_time(clock)
        if command.action == "silence":
            self._incidents.add_silence(clock, command, time)
            return True
        if command.action == "undo":
            return self._undo_command(command, clock, pipeline)
        incident = self._incidents.state.open_incidents.get(command.target_id or "")
        if incident is None or self._incidents.get_clock(incident) != clock:
            return False
        applied = ReversibleCommand(command, clock)
        if command.action == "ack":
            acknowledgement = Acknowledgement(command.by, max(time, incident.opened), command.comment)
            self._incidents.acknowledge_incident(incident.id, acknowledgement, time)
        else:
            applied = self._accept_incident(applied, incident, pipeline, time)
        retained = [each for each in self.state.reversible_commands if each.command.target_id != incident.id]
        accepts = [each for each in retained if each.command.action == "accept"]
        if command.action == "accept" and len(accepts) >= _MAX_REVERSIBLE_ACCEPTS:
            retained = [each for each in retained if each is not accepts[0]]
        self.state.reversible_commands = [*retained, applied]
        return True

    def _accept_incident(
        self, applied: ReversibleCommand, incident: Incident, pipeline: FeaturePipeline | None, time: int
    ) -> ReversibleCommand:
        command = applied.command
        resolution = f"accepted by {command.by}" + (f": {command.comment}" if command.comment else "")
        if any(evidence.detector == "rule" for evidence in incident.evidence):
            raise CommandError(
                f"the incident {incident.id} violates a declared rule, which has no baseline to move; "
                "change [[rules]] in the config, or acknowledge it"
            )
        if pipeline and incident.source is IncidentSource.FEATURE_PIPELINE:
            # The resolution follows all that the label pipeline has read of the incident history.
            change = self._grouper.accept_incident(incident.id, max(time, command.label_time) + 1, resolution)
            pipeline.accept_change(change)
            return replace(applied, accepted_change=change)
        if incident.source is IncidentSource.LABEL_PIPELINE and (
            baseline := self._label_pipeline.accept_incident(incident, time, resolution)
        ):
            return replace(applied, replaced_baseline=baseline)
        raise CommandError(
            f"the incident {incident.id} reports missing or unusable input, which cannot become a baseline; "
            "acknowledge or silence it"
        )

    def _undo_command(self, undo: Command, clock: Clock, pipeline: FeaturePipeline | None) -> bool:
        time = undo.get_time(clock)
        if self._incidents.remove_silence(clock, undo.target_id or "", time):
            return True
        targets = (
            each
            for each in self.state.reversible_commands
            if undo.target_id in (each.command.id, each.command.target_id) and each.clock == clock
        )
        if (target := next(targets, None)) is None:
            return False
        self.state.reversible_commands = [e for e in self.state.reversible_commands if e is not target]
        if target.replaced_baseline:
            resolution = f"{undo.by} restored the previous baseline"
            self._label_pipeline.restore_baseline(target.replaced_baseline, time, resolution)
        elif target.accepted_change and pipeline:
            pipeline.revert_change(target.accepted_change)
        elif incident := self._incidents.state.open_incidents.get(target.command.target_id or ""):
            self._incidents.acknowledge_incident(incident.id, None, time)
        return True


def _start_silence(command: Command, start_time: int) -> Command:
    if command.end_time is not None or command.duration is None:
        return command
    return replace(command, end_time=start_time + command.duration)
