"""Fixtures that run the page in Chromium, against a real service that requires a token."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests import builders
from tests.app.page.actions import ADMIN_TOKEN, READER_TOKEN
from tests.fixtures.faulty_pacs import FaultyPacs
from tests.fixtures.service import Service

TIMEOUT_MS = 90_000


@pytest.fixture(scope="package")
def pacs():
    with FaultyPacs() as running:
        yield running


@pytest.fixture(scope="package")
def service(tmp_path_factory, pacs):
    settings = {
        "tokens": f"ada:admin:{ADMIN_TOKEN},rex:read:{READER_TOKEN}",
        "forward_to": pacs.address,
        "quiet_s": 0.1,
    }
    with Service(tmp_path_factory.mktemp("page"), queue="threads", **settings) as running:
        running.http.headers["Authorization"] = f"Bearer {ADMIN_TOKEN}"
        yield running


@pytest.fixture(scope="package")
def browser(program):
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium", "chromium"))


@pytest.fixture
def page(browser, service):
    """Fails the test on a script error, a CSP violation, or a request to another origin."""
    errors = []
    with browser.new_context(base_url=service.url, viewport={"width": 1280, "height": 900}) as context:
        context.set_default_timeout(TIMEOUT_MS)
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Policy" in message.text and errors.append(message.text))
        page.on("request", lambda request: service.url not in request.url and errors.append(request.url))
        yield page
    assert errors == []


@pytest.fixture
def upload_series(service):
    return lambda datasets: service.label(builders.make_zip(datasets))["series"][0]
