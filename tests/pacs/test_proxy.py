"""HTTP_PROXY, HTTPS_PROXY and NO_PROXY, with a proxy on loopback that connects only to the test's server."""

import select
import socket
import ssl
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from urllib3.util import parse_url

from bodyrange.pacs.connection import ConnectError, create_ssl_context
from bodyrange.pacs.http_client import HttpClient, find_proxy_url

TUNNEL_ESTABLISHED = b"HTTP/1.1 200 OK\r\n\r\n"


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


class EchoHandler(BaseHTTPRequestHandler):
    """Responds with the request line and the request headers."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{self.requestline}\n{self.headers}".encode())

    do_POST = do_GET


@contextmanager
def run_echo_server(private_ca=None):
    with HTTPServer(("127.0.0.1", 0), EchoHandler) as server:
        if private_ca:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(private_ca.cert_file, private_ca.key_file)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@contextmanager
def run_tunnel(server_port, response=TUNNEL_ESTABLISHED):
    """Answer one CONNECT and relay it to ``server_port``. Yield the proxy's port and the received headers."""
    request_headers = []

    def serve_connection():
        with suppress(OSError), listener.accept()[0] as client:
            with client.makefile("rb") as file:
                request_headers.append(b"".join(iter(file.readline, b"\r\n")))
            client.sendall(response)
            with socket.create_connection(("127.0.0.1", server_port)) as upstream:
                while True:
                    source = select.select([client, upstream], [], [])[0][0]
                    if not (data := source.recv(1 << 16)):
                        return
                    (upstream if source is client else client).sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve_connection, daemon=True).start()
        yield listener.getsockname()[1], request_headers


def send_request(url, tls_context=None, method="GET"):
    with closing(HttpClient(url, tls_context, 60)) as client:
        headers = {"Authorization": "Bearer abc"}
        response = client.get("/x", headers) if method == "GET" else client.post("/x", headers, b"body")
        with closing(response):
            return response.read()


def test_http_request_is_forwarded_with_proxy_credentials(monkeypatch):
    with run_echo_server() as port:
        monkeypatch.setenv("HTTP_PROXY", f"http://me:p%40ss@127.0.0.1:{port}")
        request = send_request("http://pacs.test:8042/root")
    assert request.startswith(b"GET http://pacs.test:8042/root/x ")
    assert b"Proxy-Authorization: Basic bWU6cEBzcw==" in request


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_https_request_is_tunnelled_and_credentials_stay_separate(monkeypatch, private_ca, method):
    with run_echo_server(private_ca) as server_port, run_tunnel(server_port) as (port, request_headers):
        monkeypatch.setenv("HTTPS_PROXY", f"me:secret@127.0.0.1:{port}")
        request = send_request("https://pacs.test", create_ssl_context(ca_file=private_ca.ca_file), method)
    (connect,) = request_headers
    assert connect.startswith(b"CONNECT pacs.test:443 ")
    assert b"Proxy-Authorization" in connect and b"Bearer" not in connect
    assert request.startswith(f"{method} /x ".encode())
    assert b"Bearer abc" in request and b"Proxy-Authorization" not in request


@pytest.mark.parametrize(
    ("host", "response", "message"),
    [
        ("other.test", TUNNEL_ESTABLISHED, "not trusted.*mismatch"),
        ("pacs.test", b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n", "407"),
        ("pacs.test", b"SSH-2.0\r\n", "not HTTP"),
    ],
)
def test_failed_tunnel_raises_connect_error(monkeypatch, private_ca, host, response, message):
    with run_echo_server(private_ca) as server_port, run_tunnel(server_port, response) as (port, _):
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{port}")
        with pytest.raises(ConnectError, match=message):
            send_request(f"https://{host}", create_ssl_context(ca_file=private_ca.ca_file))


def test_unreachable_proxy_is_named_without_its_password(monkeypatch):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed_port.getsockname()[1]}"
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:secret@{address}")
        with pytest.raises(ConnectError, match=f"^proxy {address}: Connection refused$"):
            send_request("https://pacs.test")


@pytest.mark.parametrize("proxy", ["socks5://127.0.0.1:1", "http://127.0.0.1:port"])
def test_invalid_proxy_url_names_its_variable(monkeypatch, proxy):
    monkeypatch.setenv("HTTPS_PROXY", proxy)
    with pytest.raises(ConnectError, match="HTTPS_PROXY"):
        send_request("https://pacs.test")


@pytest.mark.parametrize(
    ("url", "no_proxy", "is_proxied"),
    [
        ("https://pacs.test", "", True),
        ("http://pacs.test", "", False),
        ("https://localhost:8042", "", False),
        ("https://127.0.0.2", "", False),
        ("https://[::1]:8042", "", False),
        ("https://pacs.hospital.test:8042", "other.test, .hospital.test", False),
        ("https://pacs.test", "other.test", True),
        ("https://pacs.test", "*", False),
        ("https://192.0.2.7", "other.test,192.0.2.0/24", False),
        ("https://192.0.2.7", "198.51.100.0/24", True),
    ],
)
def test_find_proxy_url_honours_scheme_loopback_and_no_proxy(monkeypatch, url, no_proxy, is_proxied):
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (find_proxy_url(parse_url(url)) is not None) == is_proxied
