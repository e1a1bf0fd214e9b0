"""Loads broker credentials from the config, from files or from an OAuth server.

Every secret is registered for redaction from the logs.
"""

import base64
import ssl
import urllib.request
from http.client import HTTPException
from pathlib import Path
from urllib.parse import quote_plus, urlencode

import orjson
from pydantic import SecretStr

from streamdrift.config.kafka import KafkaSettings, SaslSettings, TlsSettings
from streamdrift.config.secrets import read_secret
from streamdrift.errors import InputError
from streamdrift.kafka.clients.client import RetriableKafkaError
from streamdrift.serving.logs import register_secrets

_DEFAULT_TOKEN_LIFETIME_SECONDS = 60  # a token without a known expiry is reloaded after this time
_TOKEN_REQUEST_TIMEOUT_SECONDS = 10


def read_sasl_password(sasl: SaslSettings) -> str:
    return _load_secret(sasl.password, sasl.password_file)


def read_key_password(tls: TlsSettings) -> str:
    return _load_secret(tls.key_password, tls.key_password_file)


def read_properties(settings: KafkaSettings) -> dict[str, str]:
    """Return ``[kafka.properties]``, with the secrets as plain text."""
    return {
        name: _load_secret(value, None) if isinstance(value, SecretStr) else value
        for name, value in settings.properties.items()
    }


def fetch_bearer_token(sasl: SaslSettings) -> tuple[str, float]:
    """Return a bearer token and its lifetime in seconds.

    With ``token_url`` it uses the client credentials grant (RFC 6749, sections 4.4 and 2.3.1), and raises
    ``RetriableKafkaError`` if that fails.
    """
    if not sasl.token_url:
        return _load_secret(sasl.token, sasl.token_file), _DEFAULT_TOKEN_LIFETIME_SECONDS
    form_fields = {"grant_type": "client_credentials"} | ({"scope": sasl.scope} if sasl.scope else {})
    client_credentials = f"{quote_plus(sasl.username or '')}:{quote_plus(read_sasl_password(sasl))}"
    authorization = "Basic " + base64.b64encode(client_credentials.encode()).decode()
    request = urllib.request.Request(sasl.token_url, urlencode(form_fields).encode())
    request.add_unredirected_header("Authorization", authorization)
    context = create_tls_context(TlsSettings())
    try:
        with urllib.request.urlopen(
            request, timeout=_TOKEN_REQUEST_TIMEOUT_SECONDS, context=context
        ) as response:
            response_body = orjson.loads(response.read())
        token = str(response_body["access_token"])
        lifetime_seconds = float(response_body.get("expires_in", _DEFAULT_TOKEN_LIFETIME_SECONDS))
    except (OSError, HTTPException, ValueError, KeyError, TypeError) as error:
        raise RetriableKafkaError(f"kafka.sasl.token_url returned no access token: {error}") from None
    register_secrets([token])
    return token, lifetime_seconds


def create_tls_context(tls: TlsSettings) -> ssl.SSLContext:
    """Return a client context. Raises ``InputError`` if a certificate or the key cannot be loaded."""
    try:
        context = ssl.create_default_context(cafile=tls.ca)
    except OSError as error:
        raise InputError(
            f"cannot use kafka.tls.ca, {tls.ca}, as PEM certificates: {error.strerror}"
        ) from None
    # As librdkafka and Java do, accept a CA without the keyUsage extension, which `openssl req -x509` omits.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.check_hostname = tls.check_hostname
    try:
        if tls.certificate:
            context.load_cert_chain(tls.certificate, tls.key, read_key_password(tls))
    except OSError as error:
        raise InputError(
            f"cannot use the certificate {tls.certificate} with the key {tls.key}: {error.strerror}; "
            "both must be PEM files, and an encrypted key needs kafka.tls.key_password"
        ) from None
    return context


def _load_secret(inline_value: SecretStr | None, path: Path | None) -> str:
    """Return the secret. ``path`` is read on every call, so the next connection uses a rotated secret."""
    secret = read_secret(inline_value, path)
    register_secrets([secret])
    return secret
