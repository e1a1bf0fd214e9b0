"""The ``[labels]`` and ``[retrain]`` sections. Durations are in microseconds."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, FiniteFloat, model_validator

from streamdrift.config.field_types import ConfigSection, Duration, PositiveDuration
from streamdrift.times import DAY

_MIN_INFERRED_HARM = 0.05


def _to_class_name(value: object) -> object:
    """Convert a TOML boolean or number to a string, so that ``positive = 1`` means "1"."""
    return str(value).lower() if isinstance(value, bool | int | float) else value


ClassName = Annotated[str, BeforeValidator(_to_class_name)]


class LabelSettings(ConfigSection):
    """``[labels]``: the prediction task, the label join and the performance metrics."""

    horizon: PositiveDuration = 90 * DAY  # how long a prediction is kept for its label
    task: Literal["binary", "multiclass", "regression"] | None = None
    positive: ClassName | None = None
    classes: tuple[ClassName, ...] = ()  # the order of a list of probabilities
    threshold: FiniteFloat = 0.5
    negative_after: PositiveDuration | None = None
    values: dict[str, dict[str, float]] = Field(default_factory=dict)  # by actual, then predicted class
    max_waiting: int = Field(10_000_000, ge=1_000, le=500_000_000)
    separate: bool | None = None  # whether labels arrive separately from their events
    metrics: bool = True  # whether to compute performance metrics; detection does not need them
    revisions: bool = True  # whether to publish a period's metrics while its labels are still arriving

    @model_validator(mode="after")
    def _validate_negative_after(self) -> Self:
        if self.negative_after and self.negative_after > self.horizon:
            raise ValueError('"negative_after" is longer than "horizon"; increase "horizon"')
        return self


class RetrainSettings(ConfigSection):
    """``[retrain]``: the conditions for a retrain signal."""

    cooldown: Duration = 7 * DAY
    min_labels: int = Field(500, ge=50)
    min_harm: float = Field(0.02, gt=0)
    schema_after: PositiveDuration = 30 * DAY
    without_labels: bool = False

    @property
    def min_inferred_harm(self) -> float:
        """The threshold for harm that is inferred from residuals, which vary more than a measured gain."""
        return max(self.min_harm, _MIN_INFERRED_HARM)
