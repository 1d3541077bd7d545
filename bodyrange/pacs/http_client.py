"""HTTP on urllib3: connections, proxies, timeouts, bearer tokens, and retries.

``HttpClient`` is the transport, and raises ``ProtocolError``. ``DicomWebSession`` adds a
destination's credentials and retries, and raises subclasses of ``PacsError``.
"""

import base64
import http.client
import io
import json
import socket
import ssl
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import cache, partial
from ipaddress import ip_address, ip_network
from itertools import count
from typing import Any
from urllib.parse import quote_plus, unquote, urlencode
from urllib.request import getproxies_environment, proxy_bypass

from urllib3 import (
    BaseHTTPResponse,
    HTTPConnectionPool,
    HTTPSConnectionPool,
    PoolManager,
    ProxyManager,
    exceptions,
)
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.util import Url, parse_url

from bodyrange.errors import BodyrangeError
from bodyrange.pacs.connection import (
    SEND_CHUNK_BYTES,
    ConnectError,
    CredentialsError,
    Destination,
    ProtocolError,
    RateLimitedError,
    ReadTimeoutError,
    UnreachableError,
    create_ssl_context,
    open_connection,
    translate_connect_errors,
)
from bodyrange.pacs.multipart import Chunks

_MAX_POOLED_CONNECTIONS = 32
_LOOPBACK_NETWORKS = ("127.0.0.0/8", "::1/128")
_READ_CHUNK_BYTES = 1 << 20
_MAX_BUFFERED_BODY_BYTES = 16 << 20
_MIN_PROGRESS_BYTES = 4 << 10
"""Bytes that must arrive within twice the timeout, so that a very slow response times out."""

_TOKEN_RENEWAL_FRACTION = 0.8
"""Fraction of a token's lifetime after which a new token is fetched."""
_DEFAULT_TOKEN_LIFETIME_S = 3600

DICOM_JSON = "application/dicom+json"
RATE_LIMIT_TIMEOUT_S = 120.0
"""Maximum total time that one request waits for a destination that answers 429 or 503."""
_INITIAL_BACKOFF_S = 0.25
_MAX_UNAVAILABLE_ATTEMPTS = 4
"""Attempts after a 503 without Retry-After, which may be a proxy's report of an outage."""


class HttpResponse:
    """A response whose body has not been read yet. The caller must close it."""

    def __init__(self, response: BaseHTTPResponse) -> None:
        self._response = response
        self.status, self.headers = response.status, response.headers

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    def iter_chunks(self) -> Iterator[bytes]:
        with _translate_urllib3_errors():
            while chunk := self._response.read1(_READ_CHUNK_BYTES):
                yield chunk

    def read(self) -> bytes:
        """Read the complete body, which must not exceed ``_MAX_BUFFERED_BODY_BYTES``."""
        body = bytearray()
        for chunk in self.iter_chunks():
            body += chunk
            if len(body) > _MAX_BUFFERED_BODY_BYTES:
                raise ProtocolError(f"The response body exceeds {_MAX_BUFFERED_BODY_BYTES} bytes.")
        return bytes(body)

    def close(self) -> None:
        """Release the connection. It is reused only if the body was read to its end."""
        self._response.close()
        self._response.release_conn()


_SendRequest = Callable[[Mapping[str, str]], HttpResponse]
"""Sends one request with the given authorization headers."""


class HttpClient:
    """HTTP client for one base URL, to which each request's path is appended. Thread-safe.

    Requests use the proxy that ``find_proxy_url`` selects. Redirects are not followed. urllib3's
    ``Retry`` is disabled, because it logs the URL, whose query may identify a patient, and cannot
    retry a dropped connection without also retrying a timeout.

    Args:
        url: The base URL. Credentials in it are sent as Basic authorization.
        tls_context: For https. None uses the system's certificate authorities.
        timeout_s: The timeout of each socket operation.
    """

    def __init__(self, url: str, tls_context: ssl.SSLContext | None, timeout_s: float) -> None:
        self._url = _parse_url_or_empty(url)
        self._proxy_url = find_proxy_url(self._url)
        self._tls_context = None if self._url.scheme == "http" else tls_context or create_ssl_context()
        self._timeout_s = timeout_s
        self._headers = {
            "User-Agent": "bodyrange",
            # Orthanc takes 10 times as long to gzip a slice as to send it.
            "Accept-Encoding": "identity",
        }
        if self._url.auth:
            self._headers["Authorization"] = _encode_userinfo(self._url.auth)
        self._shared_manager = self._create_manager(_MAX_POOLED_CONNECTIONS)

    def close(self) -> None:
        self._shared_manager.clear()

    def get(self, path: str, headers: Mapping[str, str]) -> HttpResponse:
        """Send a GET request. It is retried once, on a new connection, if the connection breaks."""
        try:
            return self._send_request(self._shared_manager, "GET", path, headers)
        except ReadTimeoutError, ConnectError:
            raise
        except ProtocolError:  # Orthanc closes a connection after 1 s idle, which can race with its reuse.
            return self._send_request(self._create_manager(1), "GET", path, headers)

    def post(self, path: str, headers: Mapping[str, str], body: bytes | Chunks) -> HttpResponse:
        """Send a POST request on a new connection, because a streamed ``body`` cannot be resent.

        Exceptions raised by ``body`` propagate unchanged.
        """
        chunks = body if isinstance(body, bytes) else _split_body(body)
        headers = {**headers, "Connection": "close"}
        try:
            return self._send_request(self._create_manager(1), "POST", path, headers, chunks)
        except _BodyReadError as error:
            raise error.args[0] from None

    def _send_request(
        self, manager: PoolManager, method: str, path: str, headers: Mapping[str, str], body: Any = None
    ) -> HttpResponse:
        headers = {**self._headers, **headers}
        if not self._url.host:
            raise ConnectError("its URL has no valid host and port")
        if self._proxy_url and not self._proxy_url.host:
            raise ConnectError(
                f"{self._url.scheme}_proxy".upper() + " is not a valid http:// or https:// URL"
            )
        if not all(text.isascii() and text.isprintable() for text in headers.values()):
            raise ConnectError("the token is not plain ASCII")
        root = self._url.request_uri.rstrip("/") if path else self._url.request_uri
        url = f"{self._url.scheme}://{self._url.netloc}/{(root + path).lstrip('/')}"
        with _translate_urllib3_errors():
            response = manager.urlopen(
                method, url, body=body, headers=headers, redirect=False, preload_content=False
            )
        return HttpResponse(response)

    def _create_manager(self, max_connections: int) -> PoolManager:
        options: dict[str, Any] = {
            "maxsize": max_connections,
            "timeout": self._timeout_s,
            "retries": False,
            "ssl_context": self._tls_context,
        }
        manager: PoolManager
        if (proxy := self._proxy_url) and proxy.host:
            proxy_headers = {"Proxy-Authorization": _encode_userinfo(proxy.auth)} if proxy.auth else None
            manager = ProxyManager(
                f"{proxy.scheme}://{proxy.netloc}",
                proxy_headers=proxy_headers,
                proxy_ssl_context=create_ssl_context() if proxy.scheme == "https" else None,
                **options,
            )
        else:
            manager = PoolManager(**options)
        manager.pool_classes_by_scheme = {"http": _HttpPool, "https": _HttpsPool}
        return manager


class DicomWebSession:
    """Authenticated requests to a destination's DICOMweb root. Thread-safe.

    Each request returns a context manager for a successful response with an unread body. A
    ValueError raised inside the ``with`` block is reported as a response that is not DICOMweb.
    """

    def __init__(self, destination: Destination) -> None:
        self.destination = destination
        self._client = HttpClient(
            destination.url.rstrip("/"), destination.create_tls_context(), destination.timeout_s
        )
        self._retry_at = 0.0

    def close(self) -> None:
        self._client.close()

    def get(self, path: str, accept: str) -> AbstractContextManager[HttpResponse]:
        """Send a GET for ``path`` with the Accept header ``accept``, retrying after 429 and 503."""

        def send_request(auth_headers: Mapping[str, str]) -> HttpResponse:
            return self._client.get(path, {"Accept": accept, **auth_headers})

        return self._open_response(partial(self._send_with_retries, send_request, is_repeatable=True))

    def post(
        self, path: str, content_type: str, body: Chunks, *, allowed_statuses: Collection[int]
    ) -> AbstractContextManager[HttpResponse]:
        """Send a POST of ``body`` to ``path``. ``allowed_statuses`` are returned in addition to 2xx.

        ``body`` can be sent only once, so 429 and 503 raise ``RateLimitedError`` immediately.
        """

        def send_request(auth_headers: Mapping[str, str]) -> HttpResponse:
            return self._client.post(
                path, {"Accept": DICOM_JSON, "Content-Type": content_type, **auth_headers}, body
            )

        return self._open_response(
            partial(self._send_with_retries, send_request, is_repeatable=False), allowed_statuses
        )

    @contextmanager
    def _open_response(
        self, send_request: Callable[[], HttpResponse], allowed_statuses: Collection[int] = ()
    ) -> Iterator[HttpResponse]:
        name, format_setting_name = self.destination.name, self.destination.format_setting_name
        try:
            with closing(send_request()) as response:
                if not (response.is_success or response.status in allowed_statuses):
                    raise self._build_status_error(response.status)
                try:
                    yield response
                except ValueError as error:
                    message = (
                        f"{name}'s response is not DICOMweb ({error}): check {format_setting_name('url')}."
                    )
                    raise BodyrangeError("pacs_error", message) from error
        except ProtocolError as error:
            raise self.destination.translate_error(error) from error

    def _send_with_retries(self, send_request: _SendRequest, *, is_repeatable: bool) -> HttpResponse:
        deadline = time.monotonic() + RATE_LIMIT_TIMEOUT_S
        for attempt in count(1):
            # Another thread may extend the backoff.
            while (wait_s := self._retry_at - time.monotonic()) > 0:
                time.sleep(wait_s)
            response = self._send_authorized(send_request, is_repeatable)
            if response.status not in (429, 503):
                break
            response.close()
            retry_after_s = parse_retry_after_s(response.headers.get("retry-after", ""))
            backoff_s = (
                max(retry_after_s, _INITIAL_BACKOFF_S)
                if retry_after_s
                else _INITIAL_BACKOFF_S * 2 ** (attempt - 1)
            )
            is_outage = (
                response.status == 503 and retry_after_s is None and attempt == _MAX_UNAVAILABLE_ATTEMPTS
            )
            if is_outage or not is_repeatable or time.monotonic() + backoff_s > deadline:
                error = RateLimitedError(
                    "pacs_error", f"{self.destination.name} answered {response.status}: it is busy."
                )
                error.retry_after_s = retry_after_s or 0.0
                raise error
            self._retry_at = max(self._retry_at, time.monotonic() + backoff_s)
        return response

    def _send_authorized(self, send_request: _SendRequest, is_repeatable: bool) -> HttpResponse:
        """Send with credentials. After a 401, retry once if the bearer token has been renewed."""
        destination = self.destination
        if destination.user:
            return send_request(
                build_basic_auth_header(destination.user, destination.password.get_secret_value())
            )
        if not (token := get_bearer_token(destination)):
            return send_request({})
        response = send_request({"Authorization": f"Bearer {token}"})
        if response.status == 401:
            response.close()
            renewed_token = get_bearer_token(destination, rejected_token=token)
            if renewed_token != token and is_repeatable:
                return send_request({"Authorization": f"Bearer {renewed_token}"})
        return response

    def _build_status_error(self, status: int) -> BodyrangeError:
        url_setting, user_setting = map(self.destination.format_setting_name, ("url", "user"))
        if status in (401, 403):
            code, hint = "pacs_error", f"check {user_setting}, or the token"
        elif status in (404, 410):
            code, hint = "pacs_not_found", f"the resource does not exist, or {url_setting} is wrong"
        elif status in (400, 406, 413, 414, 415, 422):
            code, hint = "pacs_refused", "it rejected the request"
        elif status == 407:
            code, hint = "pacs_error", "check the credentials in HTTP_PROXY"
        elif status in (408, 504):
            code, hint = "pacs_timeout", "the request timed out"
        elif 300 <= status < 400:
            code, hint = "pacs_error", f"redirects are not followed, so set {url_setting} to the new location"
        else:
            code, hint = "pacs_error", "see its log"
        return BodyrangeError(code, f"{self.destination.name} answered {status}: {hint}.")


def find_proxy_url(url: Url) -> Url | None:
    """Return the proxy for ``url`` from ``HTTP_PROXY`` or ``HTTPS_PROXY``, or None to connect directly.

    Loopback hosts, and the hosts, domains and CIDR ranges in ``NO_PROXY``, are never proxied. The
    result has no ``host`` if the variable is not a valid proxy URL.
    """
    proxies = getproxies_environment()
    if not (url.host and (proxy := proxies.get(url.scheme or ""))):
        return None
    if url.host == "localhost" or proxy_bypass(url.netloc or ""):
        return None
    direct_networks = [*_LOOPBACK_NETWORKS, *proxies.get("no", "").split(",")]
    for network in direct_networks:
        with suppress(ValueError):  # The host or the entry is a name.
            if ip_address(url.host.strip("[]")) in ip_network(network.strip(), strict=False):
                return None
    return _parse_url_or_empty(proxy if "://" in proxy else f"http://{proxy}")


def _parse_url_or_empty(text: str) -> Url:
    """Parse an http or https URL. If it is invalid, return one without a host, which fails on use."""
    with suppress(exceptions.LocationParseError):
        if (url := parse_url(text)).scheme in ("http", "https"):
            return url
    return Url("http")


def _encode_userinfo(userinfo: str) -> str:
    user, _, password = userinfo.partition(":")
    return build_basic_auth_header(unquote(user), unquote(password))["Authorization"]


def build_basic_auth_header(user: str, password: str) -> dict[str, str]:
    return {"Authorization": "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()}


class _MinThroughputReader(io.RawIOBase):
    """Socket reader that enforces ``_MIN_PROGRESS_BYTES``. Only time spent in reads is counted."""

    def __init__(self, stream: io.RawIOBase, timeout_s: float) -> None:
        self._stream, self._timeout_s = stream, timeout_s
        self._waited_s, self._byte_count = 0.0, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._waited_s > 2 * self._timeout_s:
            raise TimeoutError
        start_time = time.monotonic()
        byte_count = self._stream.readinto(buffer) or 0
        self._waited_s += time.monotonic() - start_time
        self._byte_count += byte_count
        if self._byte_count >= _MIN_PROGRESS_BYTES:
            self._waited_s, self._byte_count = 0.0, 0
        return byte_count

    def close(self) -> None:
        self._stream.close()
        super().close()


class _MinThroughputResponse(http.client.HTTPResponse):
    def __init__(self, connection: socket.socket, method: str) -> None:
        super().__init__(connection, method=method)
        self.fp = io.BufferedReader(
            _MinThroughputReader(self.fp.detach(), connection.gettimeout() or float("inf"))
        )


class _HttpConnection(HTTPConnection):
    """Uses the DIMSE layer's socket options, and raises ``ConnectError`` while nothing has been sent."""

    response_class = _MinThroughputResponse

    def _new_conn(self) -> socket.socket:
        assert isinstance(self.timeout, int | float)
        try:
            return open_connection(self.host, self.port, None, self.timeout)
        except ConnectError as error:
            if self.proxy:
                raise ConnectError(f"proxy {self.proxy.netloc}: {error}") from error.__cause__
            raise

    def connect(self) -> None:
        try:
            with translate_connect_errors():
                super().connect()
        except http.client.HTTPException as error:
            raise ConnectError("the proxy's response to CONNECT is not HTTP") from error


class _HttpsConnection(_HttpConnection, HTTPSConnection):
    pass


class _HttpPool(HTTPConnectionPool):
    ConnectionCls = _HttpConnection


class _HttpsPool(HTTPSConnectionPool):
    ConnectionCls = _HttpsConnection


class _BodyReadError(Exception):
    """Wraps an ``OSError`` of the request body, which urllib3 would report as a network error."""


def _split_body(body: Chunks) -> Iterator[memoryview]:
    """Split ``body`` into chunks of at most ``SEND_CHUNK_BYTES``, each of which gets a full timeout."""
    try:
        for chunk in body:
            for start in range(0, len(chunk), SEND_CHUNK_BYTES):
                yield memoryview(chunk)[start : start + SEND_CHUNK_BYTES]
    except OSError as error:
        raise _BodyReadError(error) from error


@contextmanager
def _translate_urllib3_errors() -> Iterator[None]:
    """Convert urllib3's errors to ``ProtocolError``. Their messages contain the URL's query values."""
    try:
        yield
    except exceptions.HTTPError as error:
        cause = error.args[-1]
        if isinstance(error, exceptions.TimeoutError) or isinstance(cause, TimeoutError):
            raise ReadTimeoutError("The response timed out, or arrived too slowly.") from error
        if isinstance(cause, OSError):
            raise ProtocolError(f"The connection failed: {cause.strerror or 'it was closed'}.") from error
        raise ProtocolError("The response is truncated, or is not HTTP.") from error


def get_bearer_token(destination: Destination, rejected_token: str | None = None) -> str | None:
    """Return the token for ``destination``: from its OAuth server, its token file or its settings.

    ``rejected_token`` is a token that has just received a 401; it is renewed if it is still cached.
    """
    if destination.oauth_url:
        return _get_oauth_client(destination).get_token(rejected_token)
    if destination.token_file:
        return _read_token_file(destination)
    return destination.token.get_secret_value() if destination.token else None


def _read_token_file(destination: Destination) -> str:
    """Read the token. Called for each request, because another process renews the file."""
    assert destination.token_file
    cause = "the file does not contain exactly one ASCII token"
    try:
        token = destination.token_file.read_text("utf-8-sig", "replace").strip()
        if token and token.isascii() and token.isprintable():
            return token
    except OSError as error:
        cause = str(error.strerror)
    setting_name = destination.format_setting_name("token_file")
    message = f"{destination.name} was not contacted. Cannot read {setting_name}: {cause}."
    raise CredentialsError("pacs_error", message)


class _OAuthClient:
    """Caches a token from the client credentials grant (RFC 6749 4.4). Thread-safe."""

    def __init__(self, destination: Destination) -> None:
        self._destination, self._lock = destination, threading.Lock()
        self._token, self._renew_at = "", 0.0

    def get_token(self, rejected_token: str | None) -> str:
        with self._lock:
            if self._token == rejected_token or time.monotonic() >= self._renew_at:
                requested_at = time.monotonic()
                self._token, lifetime_s = self._fetch_token()
                self._renew_at = requested_at + _TOKEN_RENEWAL_FRACTION * lifetime_s
            return self._token

    def _fetch_token(self) -> tuple[str, float]:
        destination = self._destination
        server_name = f"{destination.name}'s OAuth server"
        try:
            status, body = self._request_token()
        except ProtocolError as error:
            cause = str(error).removesuffix(".")
            raise UnreachableError(
                "pacs_unavailable", f"{server_name} cannot be reached: {cause}."
            ) from error
        try:
            grant = json.loads(body)
            return str(grant["access_token"]), float(grant.get("expires_in") or _DEFAULT_TOKEN_LIFETIME_S)
        except ValueError, LookupError, TypeError:
            setting_names = f"{destination.format_setting_name('oauth_client_id')}, the secret and the scope"
            message = f"{server_name} answered {status} without an access token: check {setting_names}."
            raise CredentialsError("pacs_error", message) from None

    def _request_token(self) -> tuple[int, bytes]:
        """Send the secret in the form and, if that is rejected, in a header. RFC 6749 allows both."""
        destination = self._destination
        assert destination.oauth_url and destination.oauth_client_id and destination.oauth_client_secret
        client_id, secret = destination.oauth_client_id, destination.oauth_client_secret.get_secret_value()
        form = {"grant_type": "client_credentials"}
        if destination.oauth_scope:
            form["scope"] = destination.oauth_scope
        tls_context = create_ssl_context()
        if destination.ca_file:
            tls_context.load_verify_locations(destination.ca_file)
        client = HttpClient(destination.oauth_url, tls_context, destination.timeout_s)
        status, body = _post_form(client, form | {"client_id": client_id, "client_secret": secret}, {})
        if status in (400, 401):
            return _post_form(
                client, form, build_basic_auth_header(quote_plus(client_id), quote_plus(secret))
            )
        return status, body


def _post_form(client: HttpClient, form: dict[str, str], auth_headers: dict[str, str]) -> tuple[int, bytes]:
    headers = {"Content-Type": "application/x-www-form-urlencoded", "Accept": "application/json"}
    with closing(client.post("", headers | auth_headers, urlencode(form).encode())) as response:
        return response.status, response.read()


@cache
def _get_oauth_client(destination: Destination) -> _OAuthClient:
    """Return the process-wide client for ``destination``, so that jobs share one token."""
    return _OAuthClient(destination)


def parse_retry_after_s(header: str) -> float | None:
    """Parse a Retry-After header (seconds or a date, RFC 9110 10.2.3). Return None if invalid."""
    try:
        if header[:1].isdigit():
            return float(header)
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    except ValueError:
        return None
