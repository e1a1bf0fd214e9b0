"""``Config``, the root of the settings model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from streamdrift.config.detection import AlertSettings, ReferenceSettings, TimeSettings
from streamdrift.config.field_types import ConfigSection
from streamdrift.config.fields import FieldSettings, FileSettings
from streamdrift.config.formats import FormatSettings
from streamdrift.config.kafka import KafkaSettings, TopicSettings
from streamdrift.config.labels import LabelSettings, RetrainSettings
from streamdrift.config.rules import DeclaredRange, RuleSettings, validate_rules
from streamdrift.config.run_mode import RunMode
from streamdrift.config.serving import HttpSettings, WebhookSettings


@dataclass(frozen=True)
class ConfigOrigin:
    """Where a config was loaded from. Configs with the same settings are equal, whatever their origin."""

    path: Path | None = field(default=None, compare=False)
    is_monitor_table: bool = field(default=False, compare=False)


class Config(ConfigSection):
    """One monitor's settings, with one field per top-level TOML key. It is immutable."""

    name: str = Field(default="streamdrift", pattern=r"^[A-Za-z0-9._-]{1,200}$")
    kafka: KafkaSettings = Field(default_factory=KafkaSettings)
    topics: TopicSettings = Field(default_factory=TopicSettings)
    format: FormatSettings = Field(default_factory=FormatSettings)
    reference: ReferenceSettings = Field(default_factory=ReferenceSettings)
    fields: FieldSettings = Field(default_factory=FieldSettings)
    files: FileSettings = Field(default_factory=FileSettings)
    time: TimeSettings = Field(default_factory=TimeSettings)
    labels: LabelSettings = Field(default_factory=LabelSettings)
    retrain: RetrainSettings = Field(default_factory=RetrainSettings)
    alerts: AlertSettings = Field(default_factory=AlertSettings)
    rules: tuple[RuleSettings, ...] = ()
    http: HttpSettings = Field(default_factory=HttpSettings)
    webhook: tuple[WebhookSettings, ...] = ()

    _run_mode: RunMode = PrivateAttr(RunMode.EMBEDDED)
    _origin: ConfigOrigin = PrivateAttr(ConfigOrigin())

    @field_validator("webhook", mode="before")
    @classmethod
    def _wrap_single_webhook(cls, value: object) -> object:
        """A ``[webhook]`` table is the same as one ``[[webhook]]`` entry."""
        return (value,) if isinstance(value, Mapping | WebhookSettings) else value

    @model_validator(mode="after")
    def _validate_rules(self) -> Self:
        validate_rules(self.rules, self.fields, self.labels)
        return self

    @property
    def value_rules(self) -> list[RuleSettings]:
        """The rules on the values of a feature, as opposed to those on a metric."""
        return [rule for rule in self.rules if not rule.metric]

    @property
    def declared_ranges(self) -> tuple[DeclaredRange, ...]:
        return tuple(
            DeclaredRange(rule.feature or "", rule.min, rule.max)
            for rule in self.value_rules
            if rule.has_range
        )

    @property
    def has_label_metric_rules(self) -> bool:
        return any(rule.is_on_label_metric for rule in self.rules)

    @property
    def run_mode(self) -> RunMode:
        return self._run_mode

    @property
    def events_topic(self) -> str:
        """``topics.events``, or its default."""
        return self.topics.events or f"{self.name}.events"

    @property
    def has_separate_labels(self) -> bool:
        """Whether labels can arrive separately from their events, so that predictions must be buffered."""
        if self.labels.separate is not None:
            return self.labels.separate
        return self._run_mode is not RunMode.SIDECAR or self.topics.labels is not None

    @property
    def allows_role_inference(self) -> bool:
        """Whether a role may be inferred from a conventional field name, such as ``y_pred``.

        The sidecar infers no roles. A config that sets ``topics.events`` is a sidecar's, so a replay with it
        infers none either, and produces the same messages.
        """
        if self._run_mode is RunMode.REFERENCE:
            return True
        return self._run_mode is not RunMode.SIDECAR and not self.topics.events

    @property
    def command_options(self) -> tuple[str, ...]:
        """The command-line options that select this monitor. Empty if it was not loaded from a file."""
        path_options = ("--config", str(self._origin.path)) if self._origin.path else ()
        return (*path_options, "--monitor", self.name) if self._origin.is_monitor_table else path_options

    def with_origin(self, origin: ConfigOrigin) -> Self:
        config = self.model_copy()
        config._origin = origin
        return config

    def with_run_mode(self, run_mode: RunMode) -> Self:
        config = self.model_copy()
        config._run_mode = run_mode
        return config

    def for_replay(self, *, has_label_files: bool) -> Self:
        """Return the config for a replay, which computes revisions of metrics only if a rule tests them."""
        revisions = self.labels.revisions and self.has_label_metric_rules
        config = self.with_overrides("labels", separate=has_label_files, revisions=revisions)
        return config.with_run_mode(RunMode.REPLAY)

    def with_overrides(self, section: str, **values: Any) -> Self:
        """Return a copy with ``values`` set in ``section``. They are not validated or converted."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})
