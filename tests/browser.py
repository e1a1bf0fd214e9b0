"""Headless Chromium for tests. Any request but for the page itself, and any dialog or error, fails a test."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

_EXECUTABLE_NAMES = ("chromium", "chromium-browser", "google-chrome")
_CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]
_VIEWPORT = {"width": 1280, "height": 720}


@contextmanager
def launch_chromium():
    """Yield a Playwright browser. Without Chromium on the PATH, fail in CI and skip elsewhere."""
    executable_path = next(filter(None, map(shutil.which, _EXECUTABLE_NAMES)), None)
    if not executable_path:
        abort_test = pytest.fail if os.environ.get("CI") else pytest.skip
        abort_test(f"none of {', '.join(_EXECUTABLE_NAMES)} is on the PATH; install Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=_CHROMIUM_FLAGS)


@contextmanager
def open_page(browser, location, *, expected_errors=(), **context_options):
    """Yield the page at ``location``, a path or a URL, once its charts are drawn.

    On exit, assert that it had no errors but those that contain a text of ``expected_errors``.
    """
    page_url = location if isinstance(location, str) else location.as_uri()
    errors = []

    def record_console_message(message):
        if message.type in ("warning", "error"):
            errors.append(message.text)

    def record_dialog(dialog):
        errors.append(dialog.message)
        dialog.dismiss()

    def record_request(request):
        if request.url.partition("#")[0] != page_url.partition("#")[0]:
            errors.append(request.url)

    default_options = {"offline": page_url.startswith("file:"), "viewport": _VIEWPORT}
    with browser.new_context(**default_options | context_options) as context:
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", record_console_message)
        page.on("dialog", record_dialog)
        page.on("request", record_request)
        page.goto(page_url)
        try:
            page.locator("body[data-state=drawn]").wait_for()
            yield page
        finally:
            assert [
                error for error in errors if not any(text in str(error) for text in expected_errors)
            ] == []
