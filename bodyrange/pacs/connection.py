"""Remote systems (``Destination``), TCP and TLS connections to them, and connection errors.

The HTTP and DIMSE layers raise ``ProtocolError``. ``Destination.translate_error`` converts it to
the ``BodyrangeError`` that users see.
"""

import select
import socket
import ssl
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, FilePath, SecretStr, field_validator, model_validator

from bodyrange.errors import (
    BodyrangeError,
    PacsOutageError,
    PacsResponseError,
    PacsTimeoutError,
    PacsUnavailableError,
)
from bodyrange.settings import (
    AE_TITLE_PATTERN,
    DICOM_ADDRESS_PATTERN,
    HTTP_URL_PATTERN,
    Settings,
    validate_remote_url,
)

SEND_CHUNK_BYTES = 128 << 10
"""Size of one socket write. The socket timeout applies to each write separately."""
_CONNECT_TIMEOUT_S = 5
_TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25 if sys.platform == "linux" else None)
"""Python builds against old C headers lack the constant, although Linux has the option since 3.12."""

PACS_NAME = "The PACS"


class ProtocolError(Exception):
    """The peer closed the connection or violated the protocol."""


class ReadTimeoutError(ProtocolError):
    """The peer made no progress within the socket timeout."""


class ConnectError(ProtocolError):
    """No connection was established, so nothing was sent.

    The message is a lower-case clause, to be appended after a colon.
    """


class NotSentError(PacsOutageError):
    """A failure after which it is certain that the destination has received nothing."""


class UnreachableError(NotSentError, PacsUnavailableError):
    """No connection or association was established."""


class ConnectTimeoutError(NotSentError, PacsTimeoutError):
    """Establishing the connection or association timed out."""


class CredentialsError(NotSentError, PacsResponseError):
    """No bearer token could be obtained."""


class RateLimitedError(PacsResponseError):
    """The destination answered 429 or 503. ``retry_after_s`` is its Retry-After, or 0 if absent."""

    retry_after_s = 0.0


class DicomAddress(NamedTuple):
    """The AE title, host and port of a DIMSE peer."""

    ae_title: str
    host: str
    port: int

    def matches_ip(self, ip_address: str) -> bool:
        """Return whether ``host`` resolves to ``ip_address``."""
        try:
            ip_addresses = {address_info[4][0] for address_info in socket.getaddrinfo(self.host, None)}
        except OSError:
            return False
        return ip_address.removeprefix("::ffff:") in ip_addresses


class Destination(BaseModel):
    """The address and credentials of the PACS, a route's destination or a workstation.

    Each field except ``name`` has the meaning of the corresponding ``BODYRANGE_PACS_…`` setting.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    url: str
    """A DICOMweb root, ``dicom://AE_TITLE@host:port``, or ``dicoms://`` with TLS."""
    name: str = "The destination"
    """The subject of error messages about this destination."""
    user: str | None = None
    password: SecretStr = SecretStr("")
    token: SecretStr | None = None
    token_file: Path | None = None
    oauth_url: str | None = Field(None, pattern=HTTP_URL_PATTERN)
    oauth_client_id: str | None = None
    oauth_client_secret: SecretStr | None = None
    oauth_scope: str | None = None
    ca_file: FilePath | None = None
    cert_file: FilePath | None = None
    key_file: FilePath | None = None
    timeout_s: float = Field(15, gt=0)
    calling_ae_title: str = Field("BODYRANGE", pattern=f"^{AE_TITLE_PATTERN}$")

    _validate_url = field_validator("url")(validate_remote_url)

    @model_validator(mode="after")
    def _validate_oauth_fields(self) -> Self:
        if self.oauth_url and not (self.oauth_client_id and self.oauth_client_secret):
            raise ValueError("oauth_url needs oauth_client_id and oauth_client_secret")
        return self

    @classmethod
    def from_pacs_settings(cls, settings: Settings) -> Self:
        """Build the PACS of ``BODYRANGE_PACS_URL``. Raises ``no_pacs`` if that is not set."""
        if not settings.pacs_url:
            message = (
                "No PACS is configured: set BODYRANGE_PACS_URL to its DICOMweb root or dicom:// address."
            )
            raise BodyrangeError("no_pacs", message)
        return cls._from_settings(settings, settings.pacs_url)

    @classmethod
    def from_forward_settings(cls, settings: Settings) -> Self:
        """Build the destination of ``BODYRANGE_FORWARD_TO``, with the PACS's credentials."""
        forward_to = settings.forward_to
        if forward_to in (None, "pacs", "dicomweb"):
            return cls.from_pacs_settings(settings)
        return cls._from_settings(
            settings, f"dicom://{forward_to}" if "://" not in str(forward_to) else str(forward_to)
        )

    @classmethod
    def _from_settings(cls, settings: Settings, url: str) -> Self:
        field_values = {name: getattr(settings, f"pacs_{name}", None) for name in cls.model_fields}
        field_values |= {"url": url, "name": PACS_NAME, "calling_ae_title": settings.dicom_ae_title}
        return cls.model_validate(field_values)

    @property
    def is_dimse(self) -> bool:
        return self.url.startswith("dicom")

    @property
    def address(self) -> DicomAddress:
        """The address in ``url``. Valid only if ``is_dimse``."""
        match = DICOM_ADDRESS_PATTERN.fullmatch(self.url.partition("://")[2])
        assert match is not None
        return DicomAddress(match[1].strip(), match[2], int(match[3]))

    def format_setting_name(self, field: str) -> str:
        """Return the name by which the user configures ``field``, for use in error messages."""
        return f"BODYRANGE_PACS_{field}".upper() if self.name == PACS_NAME else f"its `{field}`"

    def translate_error(self, error: ProtocolError) -> BodyrangeError:
        """Convert a connection error to a user-facing error that names this destination."""
        if isinstance(error, ConnectError):
            is_untrusted = isinstance(error.__cause__, ssl.SSLCertVerificationError)
            hint = f": check {self.format_setting_name('ca_file')}" if is_untrusted else ""
            message = f"{self.name} cannot be reached: {error}{hint}."
            if isinstance(error.__cause__, TimeoutError):
                return ConnectTimeoutError("pacs_timeout", message)
            return UnreachableError("pacs_unavailable", message)
        if isinstance(error, ReadTimeoutError):
            limit = f"{self.timeout_s:g} s ({self.format_setting_name('timeout_s')})"
            return BodyrangeError("pacs_timeout", f"{self.name} timed out after {limit}.")
        return BodyrangeError("pacs_unavailable", f"{self.name} failed during the request. {error}")

    def create_tls_context(self) -> ssl.SSLContext | None:
        """Create a client TLS context, or return None if ``url`` does not use TLS.

        The context verifies the server's certificate and host name, and presents ``cert_file``.
        """
        if not self.url.startswith(("https:", "dicoms:")):
            return None
        try:
            context = create_ssl_context(ca_file=self.ca_file)
            if self.cert_file:
                context.load_cert_chain(self.cert_file, self.key_file)
        except OSError as error:
            files = ", ".join(map(self.format_setting_name, ("ca_file", "cert_file", "key_file")))
            message = f"The TLS files must be PEM, and the key must be the certificate's: check {files}."
            raise BodyrangeError("bad_setting", message) from error
        return context


def open_connection(
    host: str, port: int, tls_context: ssl.SSLContext | None, timeout_s: float
) -> socket.socket:
    """Open a TCP connection to ``host`` and ``port``, with TLS unless ``tls_context`` is None.

    ``timeout_s`` becomes the socket timeout. Connecting takes at most ``_CONNECT_TIMEOUT_S``.

    Raises:
        ConnectError: The connection or handshake failed. ``__cause__`` is the system's error.
    """
    with translate_connect_errors():
        connection = socket.create_connection((host, port), min(_CONNECT_TIMEOUT_S, timeout_s))
        connection.settimeout(timeout_s)
        configure_low_latency(connection)
        return tls_context.wrap_socket(connection, server_hostname=host) if tls_context else connection


@contextmanager
def translate_connect_errors() -> Iterator[None]:
    """Convert the errors of connecting and of the TLS handshake to ``ConnectError``."""
    try:
        yield
    except ssl.SSLCertVerificationError as error:
        raise ConnectError(f"its certificate is not trusted ({error.verify_message})") from error
    except (OSError, UnicodeError) as error:  # UnicodeError: the host name cannot be IDNA-encoded.
        raise ConnectError(getattr(error, "strerror", None) or str(error)) from error


def create_ssl_context(
    purpose: ssl.Purpose = ssl.Purpose.SERVER_AUTH, ca_file: Path | None = None
) -> ssl.SSLContext:
    """Create a default context for ``purpose`` that trusts ``ca_file``, without ``VERIFY_X509_STRICT``.

    That flag rejects a CA certificate without a keyUsage extension, as created by a plain
    ``openssl req -x509`` and accepted by DCMTK. The chain, validity period and host name are still
    verified. Without ``ca_file``, a client context trusts the system's certificate authorities.
    """
    context = ssl.create_default_context(purpose, cafile=ca_file)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def describe_tls_error(error: ssl.SSLError) -> str:
    """Return the reason for a failed handshake, including why a certificate was rejected."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"{error.reason} ({error.verify_message})"
    return str(error.reason)


def configure_low_latency(connection: socket.socket) -> None:
    """Disable Nagle's algorithm and limit the unsent data in the socket's buffer.

    Without the limit, the timeout for a response would start with megabytes still unsent.
    """
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if _TCP_NOTSENT_LOWAT:
        connection.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, SEND_CHUNK_BYTES)


def is_readable(connection: socket.socket, timeout_s: float = 0.0) -> bool:
    """Return whether ``connection`` has unread data or is closed, waiting up to ``timeout_s``."""
    if isinstance(connection, ssl.SSLSocket) and connection.pending():
        return True
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(timeout_s * 1000))


@contextmanager
def translate_socket_errors() -> Iterator[None]:
    """Convert ``OSError`` to ``ProtocolError``, so that callers can distinguish it from disk errors."""
    try:
        yield
    except TimeoutError as error:
        raise ReadTimeoutError("The connection timed out.") from error
    except OSError as error:
        raise ProtocolError(f"The connection failed: {error.strerror or error}.") from error
