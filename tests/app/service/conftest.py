import re
import socket
from pathlib import Path

import pytest
from pydicom import uid

from tests import builders
from tests.fixtures.service import wait_until


class DecoderFaultInjector:
    """Makes the JPEG-LS decoder in a service's processes pause, hang or crash.

    The processes load fault_injection/sitecustomize.py, which reads the mode from a file.
    """

    def __init__(self, directory, make_series):
        self._mode_file, self._pid_file = directory / "mode", directory / "decoder.pid"
        self._make_series = make_series
        self.env = {
            "PYTHONPATH": str(Path(__file__).with_name("fault_injection")),
            "FAULT_CONTROL_DIRECTORY": str(directory),
        }

    def make_jpeg_ls_series(self):
        return [
            builders.set_transfer_syntax(dataset, uid.JPEGLSLossless)
            for dataset in self._make_series(every=6)
        ]

    def set_mode(self, mode):
        self._pid_file.unlink(missing_ok=True)
        self._mode_file.write_text(mode)

    def release(self):
        self._mode_file.unlink(missing_ok=True)

    def wait_for_decoder_pid(self):
        """Wait until a process enters the decoder, and return its pid."""
        return int(wait_until(lambda: self._pid_file.exists() and self._pid_file.read_text(), "the decoder"))

    def submit_paused_job(self, service, datasets=None):
        """Submit a job, and return its id once a worker is paused in the decoder."""
        self.set_mode("pause")
        job_id = service.submit(builders.make_zip(datasets or self.make_jpeg_ls_series()))
        self.wait_for_decoder_pid()
        return job_id


@pytest.fixture(scope="module")
def fault_injector(tmp_path_factory, make_series):
    return DecoderFaultInjector(tmp_path_factory.mktemp("faults"), make_series)


@pytest.fixture
def make_small_zip(make_series):
    """A factory for a zipped chest series of a few slices, with new UIDs on each call."""
    return lambda **tags: builders.make_zip(make_series(every=6, **tags))


@pytest.fixture
def start_upload():
    """Send only the start of a POST /v1/jobs. Return the socket and a function that reads the status."""
    sockets = []

    def send_partial_request(service, headers, start=b""):
        sockets.append(connection := socket.create_connection(("127.0.0.1", service.settings["port"]), 100))
        connection.sendall(f"POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n".encode() + start)
        return connection, lambda: int(re.match(rb"HTTP/1.1 (\d+)", connection.recv(9999))[1])

    yield send_partial_request
    for connection in sockets:
        connection.close()
