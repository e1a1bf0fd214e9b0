"""The ``[fields]`` and ``[files]`` sections."""

import json
from os import PathLike
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, TypeAdapter, ValidationInfo, field_validator, model_validator

from streamdrift.config.field_types import ConfigSection, FilePath

FEATURES_PREFIX = "features."
FIELD_ROLES = ("id", "time", "prediction", "label", "model_version", "weight", "challenger")

# "features.income" and "income" name the same feature.
FeatureName = Annotated[str, AfterValidator(lambda path: path.removeprefix(FEATURES_PREFIX))]
FeatureType = Literal["numeric", "categorical", "vector", "list"]
ImportanceWeight = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class FieldSettings(ConfigSection):
    """``[fields]``: roles and feature types. A role is a dotted path; an empty path disables it."""

    id: str = "id"
    time: str = "ts"
    prediction: str = "prediction"
    label: str = "label"
    model_version: str = "model_version"
    weight: str = "weight"
    challenger: str | None = None  # a second model's prediction
    # The paths in label records, if they differ from ``id`` and ``time``.
    label_id: str | None = None
    label_time: str | None = None
    entity: FeatureName | None = None  # identifies the customer, device or other subject of an event
    segments: tuple[FeatureName, ...] = ()
    ignore: tuple[FeatureName, ...] = ()
    sensitive: tuple[FeatureName, ...] = ()  # monitored, but their values are never quoted
    types: dict[FeatureName, FeatureType] = Field(default_factory=dict)  # overrides type inference
    # Relative weights; a feature that is not listed has 0. In the file it is a table or the path of one.
    importance: dict[FeatureName, ImportanceWeight] | None = None
    date_order: Literal["dmy", "mdy"] | None = None  # for dates such as 01/02/2025

    @field_validator("importance", mode="before")
    @classmethod
    def _read_importance_file(cls, value: object, info: ValidationInfo) -> object:
        if not isinstance(value, str | PathLike):
            return value
        path = TypeAdapter(FilePath).validate_python(value, context=info.context)
        try:
            weights = json.loads(path.read_bytes())
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from None
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(weights, dict):
            raise ValueError(f'{path} should hold an object of weights, such as {{"income": 0.4}}')
        return weights

    @field_validator("importance")
    @classmethod
    def _validate_importance(cls, weights: dict[str, float] | None) -> dict[str, float] | None:
        if weights is not None and not any(weights.values()):
            raise ValueError("should give at least one feature a weight above 0")
        return weights

    @model_validator(mode="after")
    def _validate_sensitive(self) -> Self:
        for role in ("prediction", "label", "challenger", "model_version"):
            if (path := getattr(self, role)) in self.sensitive:
                raise ValueError(
                    f"{path!r} is fields.{role}, so it cannot be sensitive: messages name its values"
                )
        return self

    @model_validator(mode="after")
    def _validate_segments(self) -> Self:
        for name in self.segments:
            if name in self.ignore:
                raise ValueError(f"{name!r} is both a segment and ignored; remove one")
            if self.types.get(name, "categorical") != "categorical":
                raise ValueError(f"{name!r} is a segment, so its type can only be categorical")
        return self


class FileSettings(ConfigSection):
    """``[files]``: the CSV dialect. A ``delimiter`` or ``decimal`` of None is detected from the file."""

    delimiter: str | None = Field(default=None, pattern=r"^[\t -~]$")
    decimal: Literal[".", ","] | None = None
    encoding: str = "utf-8"

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError(f'{encoding!r} is not an encoding; use a name such as "cp1252"') from None
        return encoding
