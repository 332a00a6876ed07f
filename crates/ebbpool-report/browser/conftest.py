"""Opens pages that the real command has made, in the system's Chromium.

Every test fails if its page writes to the console, throws, opens a dialog or asks for anything.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).resolve().parents[3]
COMMAND = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug/ebbpool"

# Without these, Chromium calls its maker's servers at every start.
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]

expect.set_options(timeout=15_000)


@pytest.fixture(scope="session")
def browser():
    chromium = shutil.which(os.environ.get("EBBPOOL_TEST_CHROMIUM", "chromium"))
    assert chromium, "put chromium on the PATH, or name it in EBBPOOL_TEST_CHROMIUM"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield browser
        browser.close()


@pytest.fixture
def make_page(tmp_path):
    """Takes a file of traces/ by name, or a name and the bytes of a log. Gives the page's path."""

    def make(name, content=None):
        log, page = ROOT / "traces" / name, tmp_path / "report.html"
        if content is not None:
            log = tmp_path / name
            log.write_bytes(content)
        subprocess.run([COMMAND, "report", log, "-o", page], check=True)
        return page

    return make


@pytest.fixture
def visit(browser):
    """Opens a file. Keywords go to the browser's context."""
    faults, pages = [], []

    def visit(path, width=1280, **options):
        page = browser.new_page(viewport={"width": width, "height": 900}, **options)
        pages.append(page)
        url = path.as_uri()
        page.on("console", lambda message: faults.append(f"console: {message.text}"))
        page.on("pageerror", lambda error: faults.append(f"thrown: {error.stack}"))
        page.on("dialog", lambda dialog: (faults.append("a dialog"), dialog.dismiss()))
        page.on("request", lambda request: request.url == url or faults.append(request.url))
        page.goto(url)
        return page

    yield visit
    for page in pages:
        page.close()
    assert faults == []


@pytest.fixture
def open_report(make_page, visit):
    return lambda name, content=None, **options: visit(make_page(name, content), **options)
