"""Fixtures that open report.html in real Chromium."""

import shutil

import builders as b
import large_run
import pytest
from playwright.sync_api import sync_playwright

from matrixrun.report.writer import write_reports

# Unless these are disabled, Chromium contacts Google's servers.
DISABLED_FEATURES = "gpu quic background-networking component-update sync"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{feature}" for feature in DISABLED_FEATURES.split())]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture(scope="module")
def context(browser):
    return browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"])


@pytest.fixture
def open_report(context):
    """Return a function that opens a folder's page. Any fetch, script error or CSP violation fails."""
    page, problems = context.new_page(), []
    page.on("request", lambda request: request.url.endswith("report.html") or problems.append(request.url))
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: problems.append(dialog.dismiss()))

    def open_page(folder, run=None, fragment=""):
        if run:
            write_reports(run, folder)
        page.goto((folder / "report.html").as_uri() + fragment)
        return page

    yield open_page
    page.close()
    assert problems == []


@pytest.fixture(scope="module")
def nightly_report(tmp_path_factory):
    """A folder that holds only report.html, as a CI server may serve it."""
    folder, alone = tmp_path_factory.mktemp("night"), tmp_path_factory.mktemp("alone")
    write_reports(b.replay(large_run.make_events(folder)), folder)
    shutil.copy(folder / "report.html", alone)
    return alone
