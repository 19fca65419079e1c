"""Headless Chromium, and server processes with the real model."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.page.driving import KEY, LAN_NAME, Server, Tab

PATIENCE = 60_000  # milliseconds
CHROMIUM_FLAGS = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server"),
    f"--host-resolver-rules=MAP {LAN_NAME} 127.0.0.1",
]


@pytest.fixture(scope="module")
def server(smol_artifact):
    with Server(smol_artifact, context=2048) as server:  # room for a reply of many seconds
        yield server


@pytest.fixture(scope="module")  # no wider, since Playwright keeps an event loop running
def browser():
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        # With none on the PATH it is Playwright's own, which `make browser` installs.
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS
        )


@pytest.fixture
def visit(browser, server):
    """Opens the page. No test may see a script fail, the policy object, or another origin asked."""
    strays, faults = [], []

    def visit(key=KEY, host="127.0.0.1", beside=None, prepare="", **device):
        url = f"http://{host}:{server.port}/"
        page = (beside.page.context if beside else browser.new_context(**device)).new_page()
        page.set_default_timeout(PATIENCE)
        page.on("request", lambda it: it.url.startswith(url) or strays.append(it.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.add_init_script(prepare)
        page.goto(url)
        tab = Tab(page)
        tab.give_key(key)
        return tab

    yield visit
    for context in browser.contexts:
        context.close()
    assert (faults, strays) == ([], [])
