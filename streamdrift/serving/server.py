"""The read-only HTTP server: metrics, probes and the live report."""

import errno
import ipaddress
import logging
import socket
import socketserver
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qs

import orjson
from prometheus_client.exposition import choose_encoder

from streamdrift.config.serving import DEFAULT_LISTEN_ADDRESS, parse_listen_address
from streamdrift.errors import InputError
from streamdrift.serving.monitor_observer import MonitorObserver, MonitorSnapshot
from streamdrift.serving.overview import render_overview
from streamdrift.serving.pages import LiveReportPage, snapshot_to_dict
from streamdrift.serving.prometheus import create_registry

log = logging.getLogger(__name__)

_FALLBACK_PORT_COUNT = 16  # ports after the default one, for more instances on the same host
_SHUTDOWN_POLL_SECONDS = 0.25
# The text of a probe's failure, and the condition that each monitor must meet.
_PROBES_BY_PATH: dict[str, tuple[str, Callable[[MonitorSnapshot], bool]]] = {
    "/livez": ("stuck", lambda snapshot: snapshot.is_alive),
    "/healthz": ("stuck", lambda snapshot: snapshot.is_healthy),
    "/readyz": ("not ready", lambda snapshot: snapshot.is_ready),
}


@dataclass(frozen=True)
class HttpResponse:
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    status: HTTPStatus = HTTPStatus.OK


class MonitorHttpServer(socketserver.ThreadingTCPServer):
    """Serves ``monitors`` at ``url``. It binds at once, and serves after ``start``."""

    allow_reuse_address = sys.platform != "win32"  # on Windows it would let two instances bind one port
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, monitors: Sequence[MonitorObserver]) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _MonitorRequestHandler)
        bound_host, port = self.socket.getsockname()[:2]
        self.url = f"http://[{bound_host}]:{port}" if ":" in bound_host else f"http://{bound_host}:{port}"
        # None unless the address is loopback. Only then is the Host header checked.
        self._loopback_host_name = host.lower() if ipaddress.ip_address(bound_host).is_loopback else None
        self._monitors = monitors
        self._pages = {monitor.name: LiveReportPage(monitor) for monitor in monitors}
        self._registry = create_registry(monitors)

    def start(self) -> None:
        threading.Thread(
            target=self.serve_forever, args=(_SHUTDOWN_POLL_SECONDS,), name="http", daemon=True
        ).start()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()

    def build_response(self, target: str, host: str, accept: str) -> HttpResponse:
        """Return the response for a request's ``target``, and its Host and Accept headers."""
        path, _, query = target.partition("?")
        match path:
            case "/livez" | "/healthz" | "/readyz":
                return self._build_probe_response(path, parse_qs(query).get("monitor"))
            case _ if not self._is_host_allowed(host):
                text = b"On loopback, the Host header must be localhost or an IP address.\n"
                return HttpResponse(text, status=HTTPStatus.FORBIDDEN)
            case "/metrics":
                encode, content_type = choose_encoder(accept)
                return HttpResponse(encode(self._registry), content_type)
            case "/status":
                statuses = {monitor.name: snapshot_to_dict(monitor.snapshot) for monitor in self._monitors}
                return HttpResponse(orjson.dumps(statuses), "application/json")
            case "/":
                default_names = list(self._pages) if len(self._pages) == 1 else [""]
                page = self._pages.get(parse_qs(query).get("monitor", default_names)[0])
                range_name = parse_qs(query).get("range", [""])[0]
                html = page.render_html(range_name) if page else render_overview(self._monitors)
                return HttpResponse(html.encode(), "text/html; charset=utf-8")
        return HttpResponse(
            b"Try /, /status, /metrics, /livez, /healthz or /readyz.\n", status=HTTPStatus.NOT_FOUND
        )

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # a client's disconnect is not an error
            log.exception("an HTTP request failed")

    def _build_probe_response(self, path: str, monitor_names: Sequence[str] | None) -> HttpResponse:
        """Return 200, or 503 with each failing monitor's problem. Without ``monitor_names``, test all."""
        failure_text, is_passing = _PROBES_BY_PATH[path]
        snapshots = {monitor.name: monitor.snapshot for monitor in self._monitors}
        names = monitor_names or list(snapshots)
        if not snapshots.keys() >= set(names):
            return HttpResponse(b"No monitor has that name.\n", status=HTTPStatus.NOT_FOUND)
        problems = [
            _describe_problem(name, snapshots[name]) for name in names if not is_passing(snapshots[name])
        ]
        if not problems:
            return HttpResponse(b"ok\n")
        body = f"{failure_text}: {', '.join(problems)}\n".encode()
        return HttpResponse(body, status=HTTPStatus.SERVICE_UNAVAILABLE)

    def _is_host_allowed(self, host: str) -> bool:
        """Prevent DNS rebinding, where a web page points its own domain at 127.0.0.1 to read the report."""
        name = host.lower().partition(":")[0]
        is_ip_address = name.startswith("[") or name.replace(".", "").isdecimal()
        return (
            self._loopback_host_name is None
            or is_ip_address
            or name in ("", "localhost", self._loopback_host_name)
        )


def bind_server(address: str, monitors: Sequence[MonitorObserver]) -> MonitorHttpServer:
    """Return a server that is bound to ``address``, or raise ``InputError``.

    Only the default address falls back to another port when in use. Probes and scrapes rely on any other.
    """
    host, port = parse_listen_address(address)
    fallback_ports = (
        [*range(port + 1, port + 1 + _FALLBACK_PORT_COUNT), 0] if address == DEFAULT_LISTEN_ADDRESS else []
    )
    while True:
        try:
            return MonitorHttpServer(host, port, monitors)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or not fallback_ports:
                raise InputError(
                    f"cannot listen on {address}: {error.strerror}; set http.listen to another address, "
                    'or to "127.0.0.1:0" for any free port'
                ) from None
            port = fallback_ports.pop(0)


def _describe_problem(name: str, snapshot: MonitorSnapshot) -> str:
    if snapshot.failure:
        return f"{name} (failed: {snapshot.failure})"
    return f"{name} ({snapshot.problem})" if snapshot.problem else name


class _MonitorRequestHandler(BaseHTTPRequestHandler):
    server: MonitorHttpServer
    timeout = 10  # seconds, so that an idle client cannot occupy a thread

    def do_GET(self) -> None:
        self.wfile.write(self._send_headers())

    def do_HEAD(self) -> None:
        self._send_headers()

    def _send_headers(self) -> bytes:
        """Send the status line and the headers, and return the body."""
        response = self.server.build_response(
            self.path, self.headers.get("Host", ""), self.headers.get("Accept", "")
        )
        self.send_response(response.status)
        self.send_header("Content-Type", response.content_type)
        self.send_header("Content-Length", str(len(response.body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        return response.body

    def version_string(self) -> str:
        return "streamdrift"

    def log_message(self, format: str, *args: Any) -> None:
        log.debug(format, *args)
