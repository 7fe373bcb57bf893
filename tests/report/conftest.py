"""The browser that the tests of the pages share."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from brainsweep.utils import paths


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, study_directory):
    """Open index.html offline, and afterwards check that it logged nothing and that no request failed."""
    with browser.new_context(offline=True) as context:
        errors = []
        page = context.new_page()
        page.on("console", lambda message: errors.append(message.text))
        page.on("requestfailed", lambda request: errors.append(request.url))
        page.goto((study_directory / paths.INDEX_PATH).as_uri())
        yield page
        assert errors == []
