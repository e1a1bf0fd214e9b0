"""Posts messages to Slack, Alertmanager or a CloudEvents receiver, in threads that never block a worker."""

import base64
import logging
import socket
import threading
import time
import urllib.error
import urllib.request
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from http import HTTPStatus
from http.client import HTTPException
from urllib.parse import unquote, urlsplit

import orjson

from streamdrift.config import Config
from streamdrift.config.secrets import read_secret
from streamdrift.config.serving import WebhookSettings, validate_webhook_url
from streamdrift.engine.status import AggregatorStatus
from streamdrift.errors import InputError
from streamdrift.incidents.messages import Message
from streamdrift.serving import logs
from streamdrift.serving.notification_policy import NotificationPolicy
from streamdrift.serving.payloads import AlertmanagerEncoder, NotificationContext, build_slack_payload

log = logging.getLogger(__name__)

MAX_QUEUED_MESSAGES = 1000  # beyond this, the oldest are dropped
RETRY_DELAYS_SECONDS: tuple[float, ...] = (1, 2, 4, 8, 15, 30, *[60] * 59)  # one hour in total
RESEND_INTERVAL_SECONDS = 60  # Alertmanager expects firing alerts to be sent again
DELIVERY_OUTCOMES = ("delivered", "retried", "failed", "dropped")

_REQUEST_TIMEOUT_SECONDS = 10
_MAX_RETRY_AFTER_SECONDS = 300
_SHUTDOWN_TIMEOUT_SECONDS = 3  # for the queue to drain
_RETRIABLE_CLIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class WebhookNotifier:
    """Passes one monitor's output to each of its webhooks. One that is slow or down delays no other."""

    def __init__(self, config: Config) -> None:
        self._context = NotificationContext(config.command_options, config.http.public_url)
        self._channels = [
            _WebhookChannel(config.name, number, settings)
            for number, settings in enumerate(config.webhook, start=1)
            if settings.url or settings.url_file
        ]

    @property
    def outcome_counts(self) -> dict[str, int]:
        """The number of posts with each of ``DELIVERY_OUTCOMES``, over all webhooks."""
        return {name: sum(each.outcome_counts[name] for each in self._channels) for name in DELIVERY_OUTCOMES}

    def start(self, server_url: str | None = None) -> None:
        """Start delivering. Messages link to ``http.public_url``, or else to ``server_url``."""
        page_url = self._context.page_url or (server_url and _replace_wildcard_host(server_url))
        for channel in self._channels:
            channel.start(replace(self._context, page_url=page_url))

    def stop(self) -> None:
        """Wait briefly for the queued messages to be delivered, and log a warning if any remain."""
        deadline_seconds = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
        for channel in self._channels:
            channel.request_stop()
        for channel in self._channels:
            channel.join(max(deadline_seconds - time.monotonic(), 0))

    def handle_heartbeat(self, is_ready: bool) -> None:
        for channel in self._channels:
            channel.handle_heartbeat(is_ready)

    def handle_leadership_change(self, status: AggregatorStatus | None) -> None:
        for channel in self._channels:
            channel.handle_leadership_change(status)

    def handle_commit(
        self, messages: Sequence[Message], status: AggregatorStatus, backfill_ids: Collection[str]
    ) -> None:
        for channel in self._channels:
            channel.handle_commit(messages, status, backfill_ids)


def create_webhook_notifier(config: Config) -> WebhookNotifier | None:
    """Return a notifier that is not yet started, or ``None`` if no webhook of ``config`` has a URL."""
    return WebhookNotifier(config) if any(each.url or each.url_file for each in config.webhook) else None


def _read_url(settings: WebhookSettings) -> str:
    url = read_secret(settings.url, settings.url_file).strip()
    try:
        validate_webhook_url(url)
    except ValueError as error:
        raise InputError(f"the text in webhook.url_file {settings.url_file} {error}") from None
    return url


def _replace_wildcard_host(url: str) -> str:
    """Return ``url`` with this machine's name in place of an address that stands for all interfaces."""
    parts = urlsplit(url)
    is_wildcard = parts.hostname in ("0.0.0.0", "::")
    return parts._replace(netloc=f"{socket.gethostname()}:{parts.port}").geturl() if is_wildcard else url


class _WebhookChannel:
    """Delivers messages to one URL in order, with retries, from a bounded queue.

    It has a thread only while a message is queued or an alert must be resent, so an idle monitor has none.
    ``number`` is the position of ``settings`` in the config, from 1. It stands for the URL in the log.
    """

    def __init__(self, monitor_name: str, number: int, settings: WebhookSettings) -> None:
        url = _read_url(settings)
        payload_format = settings.format or ("alertmanager" if "/api/v2/alerts" in url else "slack")
        self.outcome_counts = Counter(dict.fromkeys(DELIVERY_OUTCOMES, 0))
        self._log_fields = {"monitor": monitor_name, "webhook": number}
        self._client = _WebhookClient(url)
        self._payload_format = payload_format
        self._policy = NotificationPolicy(monitor_name, settings.min_severity, settings.kinds, payload_format)
        self._context = NotificationContext()
        self._alert_encoder = AlertmanagerEncoder()
        self._takeover_seconds = 0.0  # on the monotonic clock
        self._queue: deque[Message] = deque(maxlen=MAX_QUEUED_MESSAGES)
        self._condition = threading.Condition()  # guards the policy and the queue
        self._stop_requested = threading.Event()
        self._next_resend_seconds = 0.0  # on the monotonic clock
        self._is_started = False
        self._thread: threading.Thread | None = None

    def start(self, context: NotificationContext) -> None:
        with self._condition:
            self._context = context
            self._is_started = True
            self._start_thread_if_needed()

    def request_stop(self) -> None:
        self._stop_requested.set()
        with self._condition:
            self._condition.notify()

    def join(self, timeout_seconds: float) -> None:
        if thread := self._thread:
            thread.join(timeout_seconds)
        if self._queue or self._thread:
            log.warning("stopped with undelivered webhook messages", extra=self._log_fields)

    def handle_heartbeat(self, is_ready: bool) -> None:
        """Queue the deferred messages that are due.

        Only heartbeats advance the policy's clock, so one slow iteration is not mistaken for catching up.
        """
        with self._condition:
            self._enqueue_messages(self._policy.release_backfill_messages(time.monotonic(), is_ready))

    def handle_leadership_change(self, status: AggregatorStatus | None) -> None:
        with self._condition:
            self._policy.handle_leadership_change(status)
            if status:
                self._takeover_seconds = time.monotonic()
            self._start_thread_if_needed()

    def handle_commit(
        self, messages: Sequence[Message], status: AggregatorStatus, backfill_ids: Collection[str]
    ) -> None:
        with self._condition:
            self._enqueue_messages(self._policy.handle_commit(messages, status, backfill_ids))

    def _enqueue_messages(self, messages: Sequence[Message]) -> None:
        overflow_count = len(self._queue) + len(messages) - MAX_QUEUED_MESSAGES
        if overflow_count > 0:
            self.outcome_counts["dropped"] += overflow_count
            log.warning(
                "the webhook's queue is full",
                extra=self._log_fields | {"dropped": overflow_count},
            )
        if messages:
            self._queue.extend(messages)
            self._condition.notify()
        self._start_thread_if_needed()

    def _has_work(self) -> bool:
        is_resending = self._payload_format == "alertmanager"
        return bool(
            self._queue or (is_resending and self._policy.get_firing_messages(includes_inherited=True))
        )

    def _start_thread_if_needed(self) -> None:
        """The caller must hold ``_condition``."""
        if self._is_started and not self._thread and self._has_work():
            self._next_resend_seconds = time.monotonic() + RESEND_INTERVAL_SECONDS
            self._thread = threading.Thread(target=self._run_delivery_loop, name="webhook", daemon=True)
            self._thread.start()

    def _run_delivery_loop(self) -> None:
        while messages := self._wait_for_messages():
            is_delivered = self._deliver_messages(messages)
            if self._payload_format == "alertmanager":
                self._alert_encoder.record_delivery(messages)
            self.outcome_counts["delivered" if is_delivered else "failed"] += 1

    def _wait_for_messages(self) -> list[Message]:
        """Block until there are messages for one request. Return an empty list to end the thread."""
        with self._condition:
            while True:
                if self._queue:
                    return [self._queue.popleft()]
                if self._stop_requested.is_set() or not self._has_work():
                    self._thread = None
                    return []
                now_seconds = time.monotonic()
                if now_seconds >= self._next_resend_seconds:
                    self._next_resend_seconds = now_seconds + RESEND_INTERVAL_SECONDS
                    # A long backlog must not let the previous leader's alerts expire.
                    is_overdue = now_seconds - self._takeover_seconds >= RESEND_INTERVAL_SECONDS
                    if firing_messages := self._policy.get_firing_messages(includes_inherited=is_overdue):
                        return firing_messages
                self._condition.wait(self._next_resend_seconds - now_seconds)

    def _deliver_messages(self, messages: list[Message]) -> bool:
        """Post ``messages`` in one request, with retries. Return whether it succeeded."""
        log_fields = self._log_fields | {"incident": messages[0].subject}
        for delay_seconds in (*RETRY_DELAYS_SECONDS, None):
            try:
                self._client.post_payload(*self._encode_payload(messages))
                return True
            except _WebhookDeliveryError as error:
                log_fields["cause"] = error.reason
                if delay_seconds is None or error.retry_after_seconds is None:
                    break
                log.warning("a webhook request failed, and will be retried", extra=log_fields)
                self.outcome_counts["retried"] += 1
                if self._stop_requested.wait(max(delay_seconds, error.retry_after_seconds)):
                    break
        log.error("webhook delivery failed permanently; the message is still in Kafka", extra=log_fields)
        return False

    def _encode_payload(self, messages: list[Message]) -> tuple[bytes, str]:
        """Return the request's body and content type. Only Alertmanager is sent several messages at once."""
        if self._payload_format == "alertmanager":
            alerts = self._alert_encoder.build_payload(messages, self._context, datetime.now(UTC))
            return orjson.dumps(alerts), "application/json"
        if self._payload_format == "slack":
            return orjson.dumps(build_slack_payload(messages[0], self._context)), "application/json"
        return messages[0].to_json(), "application/cloudevents+json"


class _WebhookDeliveryError(Exception):
    def __init__(self, reason: str, retry_after_seconds: float | None) -> None:
        self.reason = reason  # never contains the URL or the response body
        self.retry_after_seconds = retry_after_seconds  # the minimum delay, or None if not retriable


class _NoRedirectHandler(urllib.request.HTTPRedirectHandler):
    """urllib follows a redirect with a GET, whose success would hide that the message was lost."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


class _WebhookClient:
    """Posts to one URL, which is kept out of the logs. Credentials in it are sent as basic authentication."""

    def __init__(self, url: str) -> None:
        url_parts = urlsplit(url)
        credentials, _, host = url_parts.netloc.rpartition("@")
        self._url = url_parts._replace(netloc=host).geturl()
        self._headers = {"User-Agent": "streamdrift"}
        if credentials:
            encoded_credentials = base64.b64encode(unquote(credentials).encode()).decode()
            self._headers["Authorization"] = f"Basic {encoded_credentials}"
        self._opener = urllib.request.build_opener(_NoRedirectHandler)
        logs.register_secrets([url, self._url])

    def post_payload(self, body: bytes, content_type: str) -> None:
        """Send one request. Raise ``_WebhookDeliveryError`` unless the response status is 2xx."""
        request = urllib.request.Request(self._url, body, self._headers | {"Content-Type": content_type})
        try:
            self._opener.open(request, timeout=_REQUEST_TIMEOUT_SECONDS).close()
        except urllib.error.HTTPError as response:
            response.close()
            retry_after = response.headers.get("Retry-After", "")
            delay_seconds = (
                min(float(retry_after), _MAX_RETRY_AFTER_SECONDS) if retry_after.isdecimal() else 0
            )
            is_retriable = response.code >= 500 or response.code in _RETRIABLE_CLIENT_STATUSES
            reason = f"HTTP status {response.code}"
            raise _WebhookDeliveryError(reason, delay_seconds if is_retriable else None) from None
        except (OSError, HTTPException, UnicodeError) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            reason = getattr(cause, "strerror", None) or type(cause).__name__
            raise _WebhookDeliveryError(reason, 0) from None
