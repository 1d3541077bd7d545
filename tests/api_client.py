"""The HTTP API and the gateway in the test's own process, without workers."""

from contextlib import contextmanager

from starlette.testclient import TestClient

from bodyrange.app.auth import TokenRegistry
from bodyrange.app.http.application import create_app
from bodyrange.archive.routes_file import RoutesFile
from tests.fixtures.service import open_store

CLIENT_ADDRESS = "192.0.2.7"
"""The address that the application sees. The requests use no socket."""


@contextmanager
def open_api(directory, broker=None, **settings):
    """Yield a client of the API. Its attribute ``store`` has the ``Components``."""
    with open_store(directory, **settings) as store, store.run_gateway():
        app = create_app(
            store, broker, TokenRegistry(store.settings), RoutesFile(store.settings), is_loopback=True
        )
        with TestClient(app, base_url="http://localhost", client=(CLIENT_ADDRESS, 1)) as client:
            client.store = store
            yield client


def store_by_stow(client, *files, headers=None):
    """Send the Part 10 ``files``, as bytes, in one STOW-RS request."""
    body = b"".join(b"--b\r\nContent-Type: application/dicom\r\n\r\n" + file + b"\r\n" for file in files)
    content_type = {"Content-Type": 'multipart/related; type="application/dicom"; boundary=b'}
    return client.post(
        "/dicomweb/studies", content=body + b"--b--\r\n", headers=content_type | (headers or {})
    )
