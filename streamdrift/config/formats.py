"""The ``[format]`` section: the serialization formats and envelopes of the input topics."""

from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import SecretStr, field_validator, model_validator

from streamdrift.config.field_types import ConfigSection, FilePath

type EnvelopeName = Literal["plain", "cloudevents", "kserve", "debezium"]


class RegistrySettings(ConfigSection):
    """``[format.registry]``: the Schema Registry. ``ca``, ``certificate`` and ``key`` are PEM files."""

    url: str
    username: str | None = None
    password: SecretStr | None = None
    password_file: FilePath | None = None
    ca: FilePath | None = None
    certificate: FilePath | None = None
    key: FilePath | None = None

    @field_validator("url")
    @classmethod
    def _validate_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if "@" in url:
            raise ValueError('put the credentials in "username" and "password", not in the URL')
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError('should be an address such as "https://registry.example.com:8081"')
        return url

    @model_validator(mode="after")
    def _validate_credentials(self) -> Self:
        password_count = (self.password is not None) + (self.password_file is not None)
        if password_count != (self.username is not None):
            raise ValueError('set "username" with one of "password" and "password_file"')
        if self.key and not self.certificate:
            raise ValueError('"key" needs "certificate"')
        return self


class KServeSettings(ConfigSection):
    """``[format.kserve]``: how to map KServe inference logs to events."""

    features: tuple[str, ...] = ()  # the names of an instance's values, in order
    output: str | None = None  # the name of the output that is the prediction
    component: Literal["predictor", "transformer"] = "predictor"

    @field_validator("features")
    @classmethod
    def _validate_unique_features(cls, features: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(features)) < len(features):
            raise ValueError("has duplicate names; list each feature once")
        return features


class FormatSettings(ConfigSection):
    """``[format]``: the envelope of each input topic."""

    events: EnvelopeName = "plain"
    labels: Literal["plain", "cloudevents", "debezium"] = "plain"
    registry: RegistrySettings | None = None
    kserve: KServeSettings = KServeSettings()

    @property
    def split_request_response(self) -> bool:
        """Whether an event's features (request) and its prediction (response) are separate rows."""
        return self.events == "kserve"
