from contextlib import ExitStack

import pytest

from tests.fixtures.service import open_store


@pytest.fixture
def new_store(faulty_pacs, tmp_path):
    """A factory of components that forward to the faulty PACS, waiting only for the label."""
    defaults = {
        "pacs_url": faulty_pacs.url,
        "forward_to": "pacs",
        "quiet_s": 0,
        "retry_s": 0.1,
        "forward_wait_s": 999,
    }
    with ExitStack() as stack:
        yield lambda **overrides: stack.enter_context(open_store(tmp_path, **defaults | overrides))


@pytest.fixture(params=["stow", "c-store"])
def forward_settings(request, faulty_pacs):
    return {"forward_to": "pacs" if request.param == "stow" else faulty_pacs.address}
