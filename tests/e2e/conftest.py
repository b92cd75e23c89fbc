"""The dashboard of a module's `run_directory`, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import Error, expect, sync_playwright

from ..support.dashboard_server import serve_dashboard, wait_for_page

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def server(run_directory):
    with serve_dashboard(run_directory) as client:
        wait_for_page(client, "/", "Stages")
        yield client


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        try:
            yield playwright.chromium.launch(executable_path=shutil.which("chromium"))
        except Error as error:
            if "Executable doesn't exist" not in error.message:
                raise
            pytest.skip("needs Chromium; run `make chromium`")


@pytest.fixture
def page(browser, server):
    """A browser page whose test fails on any script error, blocked resource, or request to another host."""
    page, page_errors = browser.new_page(base_url=server.origin), []
    page.on("pageerror", page_errors.append)
    page.on("console", lambda message: "409" in message.text or page_errors.append(message.text))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or page_errors.append(request.url))
    page.context.request.get(server.printed_url)
    yield page
    page.close()
    assert not page_errors
