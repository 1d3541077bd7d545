"""``HttpClient`` against a loopback server that sends scripted bytes."""

import socket
import threading
import time
from contextlib import closing, contextmanager, suppress

import pytest

from bodyrange.pacs.connection import ConnectError, ProtocolError, ReadTimeoutError
from bodyrange.pacs.http_client import HttpClient

OK_RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


@contextmanager
def run_server(*handlers, url="http://127.0.0.1:{}/root", timeout_s=60):
    """Serve one connection with each of ``handlers``, and yield a client and the received headers.

    A handler is called with two functions: one reads a request's header, and one sends bytes.
    """
    request_headers = []

    def serve_connections():
        for handler in handlers:
            with suppress(OSError), listener.accept()[0] as connection, connection.makefile("rb") as file:
                handler(
                    lambda: request_headers.append(b"".join(iter(file.readline, b"\r\n"))), connection.sendall
                )

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve_connections, daemon=True).start()
        with closing(HttpClient(url.format(listener.getsockname()[1]), None, timeout_s)) as client:
            yield client, request_headers


def respond_with(*responses):
    def handle_connection(read_request, send):
        for response in responses:
            read_request()
            send(response)

    return handle_connection


def read_body(response):
    with closing(response):
        return response.read()


def test_get_retries_if_reused_connection_is_closed():
    with run_server(respond_with(OK_RESPONSE, OK_RESPONSE, b""), respond_with(OK_RESPONSE)) as (
        client,
        request_headers,
    ):
        assert [read_body(client.get(f"/{number}", {})) for number in range(3)] == [b"ok"] * 3
    assert [header.split()[1] for header in request_headers] == [
        b"/root/0",
        b"/root/1",
        b"/root/2",
        b"/root/2",
    ]


def test_unread_body_is_not_parsed_as_next_response():
    unread = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(OK_RESPONSE)
    with run_server(respond_with(unread + OK_RESPONSE.replace(b"ok", b"no")), respond_with(OK_RESPONSE)) as (
        client,
        _,
    ):
        client.get("", {}).close()
        assert read_body(client.get("", {})) == b"ok"


@pytest.mark.parametrize(
    "response",
    [
        OK_RESPONSE[:-2],
        OK_RESPONSE[:-1],
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n",
        b"SSH-2.0\r\n",
    ],
)
def test_truncated_response_raises_protocol_error(response):
    with (
        run_server(respond_with(response), respond_with(response)) as (client, _),
        pytest.raises(ProtocolError),
    ):
        read_body(client.get("", {}))


def test_interim_and_surplus_responses_are_ignored():
    responses = b"HTTP/1.1 100 Continue\r\n\r\n" + OK_RESPONSE + OK_RESPONSE.replace(b"ok", b"no")
    with run_server(respond_with(responses), respond_with(OK_RESPONSE)) as (client, _):
        assert [read_body(client.get("", {})) for _ in range(2)] == [b"ok"] * 2


def test_header_value_with_line_break_is_rejected():
    with run_server(respond_with()) as (client, _), pytest.raises(ConnectError, match="plain ASCII"):
        client.get("", {"Authorization": "Bearer a\r\nX-Other: b"})


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\n\r\n", b"HTTP/1.1 200 OK\r\nX-Slow:"])
def test_very_slow_response_times_out(start):
    def send_slowly(read_request, send):
        read_request()
        send(start)
        while True:
            send(b" ")
            time.sleep(0.02)

    with run_server(send_slowly, timeout_s=0.2) as (client, _), pytest.raises(ReadTimeoutError):
        read_body(client.get("", {}))


def test_post_returns_error_response_sent_before_end_of_body():
    refusal, body = b"HTTP/1.1 413 Too Large\r\n\r\n", (bytes(1 << 20) for _ in range(64))
    with run_server(respond_with(refusal)) as (client, _), closing(client.post("", {}, body)) as response:
        assert response.status == 413


def test_post_propagates_body_read_error():
    def iter_body():
        yield b"start"
        raise FileNotFoundError("gone")

    with run_server(lambda read_request, _: time.sleep(1)) as (client, _), pytest.raises(FileNotFoundError):
        client.post("", {}, iter_body())


def test_url_credentials_and_query_are_sent():
    with run_server(respond_with(OK_RESPONSE), url="http://me:p%40ss@127.0.0.1:{}/höök?key=a%20b") as (
        client,
        request_headers,
    ):
        assert read_body(client.get("", {})) == b"ok"
    assert (
        b"GET /h%C3%B6%C3%B6k?key=a%20b " in request_headers[0]
        and b"Basic bWU6cEBzcw==" in request_headers[0]
    )


@pytest.mark.parametrize("url", ["http://127.0.0.1:eighty/", "http://[::1/", "http:///path"])
def test_url_with_invalid_host_or_port_raises_connect_error(url):
    with pytest.raises(ConnectError, match="valid"):
        HttpClient(url, None, 1).get("", {})
