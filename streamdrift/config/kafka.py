"""The ``[kafka]`` and ``[topics]`` sections. Times and durations are in microseconds."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, field_validator, model_validator

from streamdrift.config.field_types import (
    ConfigSection,
    Duration,
    FilePath,
    PositiveDuration,
    create_duration_validator,
)
from streamdrift.config.kafka_properties import ClientProperties
from streamdrift.times import MINUTE, SECOND, parse_time

_BROKER_ADDRESS_PATTERN = re.compile(r"(?:[\w.-]+|\[[\w:.%]+\])(?::(?P<port>\d{1,5}))?")
_MAX_PORT = 65535


def _validate_topic_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,230}", name):
        raise ValueError(f"{name!r} is not a topic name; use letters, digits, '.', '_' and '-'")
    return name


def _parse_start_position(value: object) -> object:
    if value in ("latest", "earliest"):
        return value
    try:
        return parse_time(str(value))
    except ValueError:
        raise ValueError(f'found {value!r}; write "latest", "earliest" or a time like 2025-04-02') from None


TopicName = Annotated[str, AfterValidator(_validate_topic_name)]
FilterValue = str | int | bool
StartPosition = Annotated[Literal["latest", "earliest"] | int, BeforeValidator(_parse_start_position)]


class TlsSettings(ConfigSection):
    """``[kafka.tls]``. ``ca``, ``certificate`` and ``key`` are PEM files."""

    ca: FilePath | None = None
    certificate: FilePath | None = None
    key: FilePath | None = None
    key_password: SecretStr | None = None
    key_password_file: FilePath | None = None
    check_hostname: bool = True

    @model_validator(mode="after")
    def _validate_key_pair(self) -> Self:
        if bool(self.certificate) != bool(self.key):
            raise ValueError('mutual TLS needs both "certificate" and "key"')
        return self


class SaslSettings(ConfigSection):
    """``[kafka.sasl]``. With ``token_url``, the username and password are OAuth client credentials."""

    mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"]
    username: str | None = None
    password: SecretStr | None = None
    password_file: FilePath | None = None
    token: SecretStr | None = None
    token_file: FilePath | None = None
    token_url: str | None = Field(None, pattern=r"^https?://")
    scope: str | None = None
    extensions: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _validate_credentials(self) -> Self:
        if self.mechanism == "OAUTHBEARER" and not self.token_url:
            if not (self.token or self.token_file):
                raise ValueError('OAUTHBEARER needs "token", "token_file" or "token_url"')
        elif not (self.username and (self.password or self.password_file)):
            raise ValueError(f'{self.mechanism} needs "username", and "password" or "password_file"')
        return self


class KafkaSettings(ConfigSection):
    """``[kafka]``: the connection, the consumer group and its timeouts."""

    bootstrap_servers: str = "localhost:9092"
    client: Literal["kafka-python", "confluent"] | None = None
    start: StartPosition = "latest"
    group: str | None = Field(None, min_length=1)
    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] | None = None
    tls: TlsSettings | None = None
    sasl: SaslSettings | None = None
    properties: ClientProperties = Field(default_factory=dict)
    replication_factor: int | None = Field(None, ge=1, le=32767)
    commit_interval: PositiveDuration = SECOND
    idle_after: PositiveDuration = MINUTE
    blocked_after: PositiveDuration | None = None
    session_timeout: Annotated[Duration, create_duration_validator(SECOND, 4 * MINUTE)] = 10 * SECOND
    transaction_timeout: Annotated[Duration, create_duration_validator(SECOND, 2 * MINUTE)] = 5 * SECOND
    connect_timeout: Annotated[PositiveDuration, create_duration_validator(0, 2 * MINUTE)] = 10 * SECOND

    @field_validator("bootstrap_servers", mode="before")
    @classmethod
    def _parse_bootstrap_servers(cls, value: object) -> str:
        """Convert a list or a comma-separated string of addresses to a comma-separated string."""
        entries = value if isinstance(value, list) else str(value).split(",")
        addresses = [str(entry).strip() for entry in entries]
        for address in addresses:
            match = _BROKER_ADDRESS_PATTERN.fullmatch(address)
            if not match or int(match["port"] or 0) > _MAX_PORT:
                raise ValueError('write each broker as "host:port", with no scheme and commas between them')
        return ",".join(addresses)

    @model_validator(mode="after")
    def _validate_protocol(self) -> Self:
        protocol = self.effective_security_protocol
        if protocol.startswith("SASL") != bool(self.sasl):
            raise ValueError(f"{protocol} {'takes no' if self.sasl else 'needs a'} [kafka.sasl] section")
        if self.tls and not protocol.endswith("SSL"):
            raise ValueError(f"{protocol} takes no [kafka.tls] section")
        return self

    @property
    def effective_security_protocol(self) -> str:
        """``security_protocol``, or else the one that the subsections imply. SASL defaults to TLS."""
        return self.security_protocol or ("SASL_SSL" if self.sasl else "SSL" if self.tls else "PLAINTEXT")

    @property
    def effective_blocked_after(self) -> int:
        """How long an input may be unreadable before that is reported."""
        return self.blocked_after or min(max(self.idle_after, 10 * SECOND), MINUTE)


class TopicSettings(ConfigSection):
    """``[topics]``. The names of output and internal topics default to ones derived from ``name``."""

    events: TopicName | None = None
    labels: TopicName | None = None
    alerts: TopicName | None = None
    retrain: TopicName | None = None
    metrics: TopicName | None = None
    dead_letters: TopicName | None = None
    internal_prefix: TopicName | None = None
    # This monitor's share of the input topics: the accepted values, by the dotted path of a field.
    filter: dict[str, tuple[FilterValue, ...]] = Field(default_factory=dict)

    @field_validator("filter", mode="before")
    @classmethod
    def _parse_filter(cls, table: object) -> dict[str, tuple[FilterValue, ...]]:
        if not isinstance(table, dict):
            raise ValueError('should be a table of fields and values, such as { model = "fraud" }')
        return _flatten_filter(table)


def _flatten_filter(table: dict[str, object], prefix: str = "") -> dict[str, tuple[FilterValue, ...]]:
    """Return the values by dotted path. TOML parses an unquoted ``meta.model`` as a nested table."""
    values_by_path: dict[str, tuple[FilterValue, ...]] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            values_by_path |= _flatten_filter(value, f"{prefix}{key}.")
            continue
        values = tuple(value) if isinstance(value, list | tuple) else (value,)
        if not values or not all(isinstance(each, FilterValue) for each in values):
            raise ValueError(f"{prefix}{key} should be a string, an integer, a boolean or a list of those")
        values_by_path[f"{prefix}{key}"] = values
    return values_by_path
