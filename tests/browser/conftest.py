"""Headless Chromium, and servers for it to visit. Mark the tests with `pytest.mark.browser`."""

import itertools
import os
import shutil
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.clients import PATIENCE
from tests.rig.process import Process, free_port, scratch_environment

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # Pages ask for web fonts and send analytics; with no name resolving, they stay on loopback.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


# Playwright keeps an event loop running in this thread, so it must not outlive the module:
# `asyncio.run` would fail in later tests.
@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium")
    if chromium is None:
        pytest.fail("The browser tests need `chromium` on PATH. On Debian: apt-get install chromium")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_FLAGS)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """A page with a profile of its own. `page.context.new_page()` opens a second tab."""
    with browser.new_context(viewport={"width": 1100, "height": 800}) as context:
        context.set_default_timeout(PATIENCE * 1000)
        yield context.new_page()


@pytest.fixture
def screenshot(tmp_path):
    """`screenshot(page_or_locator, "name")` writes name.png to $TURNSYNC_SCREENSHOTS, or else to tmp_path."""
    directory = Path(os.environ.get("TURNSYNC_SCREENSHOTS") or tmp_path)

    def take(target, name, **options):
        path = directory / f"{name}.png"
        target.screenshot(path=path, **options)
        return path

    return take


@pytest.fixture
def serve(tmp_path):
    """Starts a web server in a scratch home, and returns its URL once it listens. It ends with the test.

    `serve([sys.executable, "-m", "http.server", "{port}"], env={...}, cwd=...)`: `{port}` in an argument
    or a variable's value becomes a free port. The output is in `tmp_path / "server-N" / "output.log"`.
    """
    numbers = itertools.count(1)

    def start(command, *, env=None, cwd=None):
        root, port = tmp_path / f"server-{next(numbers)}", free_port()
        root.mkdir()

        def fill(value):
            return str(value).replace("{port}", str(port))

        def listens():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        variables = scratch_environment(root) | {name: fill(value) for name, value in (env or {}).items()}
        process = Process([fill(each) for each in command], cwd or root, variables, root / "output.log")
        stack.callback(process.terminate)
        process.wait_ready(listens)
        return f"http://127.0.0.1:{port}"

    with ExitStack() as stack:
        yield start
