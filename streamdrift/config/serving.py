"""The sidecar's ``[http]`` section and ``[[webhook]]`` entries."""

import re
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator, model_validator

from streamdrift.config.field_types import ConfigSection, FilePath

DEFAULT_LISTEN_ADDRESS = "127.0.0.1:9464"

_LISTEN_ADDRESS_PATTERN = re.compile(
    r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<host>[A-Za-z0-9._-]+)):(?P<port>[0-9]{1,5})"
)
_MAX_PORT = 65535

# The kinds of incidents, and "retrain" for retrain signals.
type MessageKind = Literal[
    "data_quality",
    "schema",
    "volume",
    "covariate",
    "prediction",
    "label",
    "concept",
    "performance",
    "retrain",
]


def parse_listen_address(listen: str) -> tuple[str, int]:
    """Split "host:port" or "[IPv6]:port" into (host, port). Raise ``ValueError`` if it is neither."""
    match = _LISTEN_ADDRESS_PATTERN.fullmatch(listen)
    if not match or int(match["port"]) > _MAX_PORT:
        raise ValueError(
            f'{listen!r} is not an address; write a host and a port, as in "{DEFAULT_LISTEN_ADDRESS}"'
        )
    return match["ipv6"] or match["host"], int(match["port"])


def validate_webhook_url(url: str) -> None:
    """Raise ``ValueError`` for an invalid URL. The message omits it, since a Slack URL is a credential."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not re.fullmatch(r"[!-~]+", url):
        raise ValueError("should be an http:// or https:// address in ASCII, without spaces")


class HttpSettings(ConfigSection):
    """``[http]``. ``listen = "off"`` disables the server."""

    listen: str = DEFAULT_LISTEN_ADDRESS
    public_url: str | None = None  # where the readers of notifications reach this server

    @field_validator("public_url")
    @classmethod
    def _validate_public_url(cls, url: str | None) -> str | None:
        if url is not None:
            validate_webhook_url(url)
            if "@" in urlsplit(url).netloc or set(url) & set("?#|<>"):
                raise ValueError("should have no credentials, query or fragment, because messages link to it")
        return url

    @field_validator("listen")
    @classmethod
    def _validate_listen_address(cls, listen: str) -> str:
        if listen != "off":
            parse_listen_address(listen)
        return listen


class WebhookSettings(ConfigSection):
    """``[[webhook]]``: one endpoint, the messages that it receives, and their format."""

    url: SecretStr | None = None
    url_file: FilePath | None = None
    format: Literal["slack", "alertmanager", "cloudevents"] | None = None
    min_severity: Literal["info", "warning", "critical"] = "warning"  # of the incidents that are sent
    kinds: tuple[MessageKind, ...] | None = Field(default=None, min_length=1)  # None means all

    @field_validator("url")
    @classmethod
    def _validate_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None:
            validate_webhook_url(url.get_secret_value())
        return url

    @model_validator(mode="after")
    def _validate_single_source(self) -> Self:
        if self.url and self.url_file:
            raise ValueError('set "url" or "url_file", not both')
        for key in ("format", "kinds"):
            if getattr(self, key) and not (self.url or self.url_file):
                raise ValueError(f'"{key}" needs "url" or "url_file"')
        return self
