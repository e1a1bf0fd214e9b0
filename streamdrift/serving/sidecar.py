"""Starts and stops the HTTP servers and webhook threads that run beside the workers of one process."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Self

from streamdrift.config import Config
from streamdrift.serving import logs
from streamdrift.serving.monitor_observer import MonitorObserver
from streamdrift.serving.server import bind_server
from streamdrift.serving.webhook import create_webhook_notifier

log = logging.getLogger(__name__)


class Sidecar:
    """A context manager for those threads. Monitors with the same ``http.listen`` use one server."""

    def __init__(self, configs: Sequence[Config]) -> None:
        self.monitor_urls: dict[str, str] = {}  # by monitor name; filled on entering the context
        self._monitors: dict[str, MonitorObserver] = {}
        self._monitors_by_address: dict[str, list[MonitorObserver]] = {}
        self._exit_stack = ExitStack()
        for config in configs:
            logs.register_secrets(logs.find_secrets(config))
            monitor = MonitorObserver(config.name, create_webhook_notifier(config))
            self._monitors[config.name] = monitor
            if config.http.listen != "off":
                self._monitors_by_address.setdefault(config.http.listen, []).append(monitor)

    def get_observer(self, name: str) -> MonitorObserver:
        """Return the observer for the worker of the monitor called ``name``."""
        return self._monitors[name]

    def __enter__(self) -> Self:
        with ExitStack() as exit_stack:
            for address, monitors in self._monitors_by_address.items():
                server = bind_server(address, monitors)
                server.start()
                exit_stack.callback(server.stop)
                self.monitor_urls |= {monitor.name: server.url for monitor in monitors}
                log.info("serving the report, metrics and probes", extra={"address": server.url})
            # The webhooks stop concurrently, or their timeouts would add up beyond a grace period.
            executor = exit_stack.enter_context(ThreadPoolExecutor(len(self._monitors)))
            for name, monitor in self._monitors.items():
                if monitor.webhook:
                    monitor.webhook.start(self.monitor_urls.get(name))
                    exit_stack.callback(executor.submit, monitor.webhook.stop)
            self._exit_stack = exit_stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()
