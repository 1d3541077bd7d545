import pytest


@pytest.fixture(scope="module")
def proxy(make_service, module_relay):
    """A service in front of Orthanc that labels only on demand."""
    with make_service(
        queue="threads", pacs_url=module_relay.dicomweb_url, quiet_s=600, label_wait_s=120
    ) as running:
        yield running
