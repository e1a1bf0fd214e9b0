"""An HTTP client, a polling wait and a mock webhook receiver, for servers on the loopback interface."""

import json
import queue
import threading
import time
from collections.abc import Callable
from email.message import Message
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

_TIMEOUT_SECONDS = 30


def send_http_request(base_url: str, path: str, method: str = "GET", **headers: str) -> tuple[int, str]:
    """Return the response's status code and its body as text."""
    connection = HTTPConnection(base_url.removeprefix("http://"), timeout=_TIMEOUT_SECONDS)
    connection.request(method, path, headers=headers)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def wait_until[T](condition: Callable[[], T | None], timeout_seconds: float = _TIMEOUT_SECONDS) -> T:
    """Poll ``condition`` until its result is true, and return that result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_seconds} s"
        time.sleep(timeout_seconds / 1000)
    return result


class MockWebhookServer(ThreadingHTTPServer):
    """Records the JSON requests that are posted to ``url``. Clear ``responses_enabled`` to make it block."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _MockWebhookHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.received_requests: queue.Queue[tuple[Message, Any]] = queue.Queue()
        self.response_statuses: list[int] = []  # for the next requests, after which the status is 200
        self.responses_enabled = threading.Event()
        self.responses_enabled.set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def wait_for_body(self) -> Any:
        """Return the next request's parsed body, and store its headers in ``last_headers``."""
        self.last_headers, body = self.received_requests.get(timeout=_TIMEOUT_SECONDS)
        return body

    def close(self) -> None:
        self.responses_enabled.set()
        self.shutdown()
        self.server_close()


class _MockWebhookHandler(BaseHTTPRequestHandler):
    server: MockWebhookServer

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.received_requests.put((self.headers, body))
        self.server.responses_enabled.wait()
        self.send_response(self.server.response_statuses.pop(0) if self.server.response_statuses else 200)
        self.send_header("Location", "/moved")
        self.send_header("Retry-After", "0")
        self.end_headers()

    def do_GET(self) -> None:
        """Succeed, so that a client which follows a redirect would miss the failure."""
        self.send_response(200)
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass
