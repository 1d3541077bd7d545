"""The service's settings. Each is read from the environment variable ``BODYRANGE_<NAME>``.

docs/reference/settings.md is generated from the section comments and docstrings of ``Settings``.
A field's ``title`` describes the behaviour when it is unset.
"""

import datetime
import re
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    FilePath,
    SecretStr,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from bodyrange.concurrency import count_cores
from bodyrange.errors import BodyrangeError
from bodyrange.limits import Limits
from bodyrange.modalities import Modality

AE_TITLE_PATTERN = r"[!-?A-\[\]-~](?:[ -?A-\[\]-~]{0,15})"
"""At most 16 ASCII characters, excluding backslash and also ``@``, the separator in addresses."""
DICOM_ADDRESS_PATTERN = re.compile(
    rf"({AE_TITLE_PATTERN})@\[?([\w.:-]+?)\]?:([1-9]\d{{0,3}}|[1-5]\d{{4}}|6[0-5]\d{{3}})"
)
HTTP_URL_PATTERN = r"^https?://[^\s?#@]+$"
SYSLOG_URL_PATTERN = r"^(udp|tcp|tls)://([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}$"


def validate_remote_url(url: str) -> str:
    """Return ``url`` if it is a valid DICOMweb or DIMSE URL, otherwise raise ``ValueError``."""
    scheme, _, rest = url.partition("://")
    if re.fullmatch(HTTP_URL_PATTERN, url) or (
        scheme in ("dicom", "dicoms") and DICOM_ADDRESS_PATTERN.fullmatch(rest)
    ):
        return url
    raise ValueError("must be http(s)://HOST/PATH without credentials, or dicom(s)://AE_TITLE@HOST:PORT")


@dataclass(frozen=True)
class CallingAERule:
    """An access rule for the DIMSE server: an AE title or ``*``, optionally limited to one network."""

    ae_title: str
    network: IPv4Network | IPv6Network | None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse ``AE_TITLE`` or ``AE_TITLE@NETWORK``."""
        ae_title, _, network = text.strip().partition("@")
        if not re.fullmatch(AE_TITLE_PATTERN, ae_title):
            raise ValueError(f"{ae_title!r} is not an AE title, which has 1 to 16 ASCII characters")
        return cls(ae_title, ip_network(network, strict=False) if "@" in text else None)

    def matches(self, ae_title: str, address: str) -> bool:
        """Return whether the rule allows calling AE ``ae_title`` from IP ``address``."""
        host = ip_address(address)
        host = getattr(host, "ipv4_mapped", None) or host
        return self.ae_title in ("*", ae_title) and (self.network is None or host in self.network)


def _parse_calling_ae_rules(value: object) -> object:
    return [CallingAERule.parse(text) for text in value.split(",")] if isinstance(value, str) else value


def _parse_peer_urls(value: object) -> object:
    """Parse comma-separated peers into ``dicom(s)://`` URLs. AE titles must be unique."""
    if not isinstance(value, str):
        return value
    urls = [text if "://" in text else f"dicom://{text}" for text in map(str.strip, value.split(","))]
    if not all(re.fullmatch(f"dicoms?://{DICOM_ADDRESS_PATTERN.pattern}", url) for url in urls):
        raise ValueError("each peer must be AE_TITLE@HOST:PORT, or dicoms://AE_TITLE@HOST:PORT")
    if len({url.partition("://")[2].partition("@")[0] for url in urls}) < len(urls):
        raise ValueError("two peers have the same AE title")
    return urls


def _parse_site_terms(value: object) -> object:
    if not isinstance(value, str):
        return value
    pairs = [text.upper().partition("=") for text in value.split(",") if text.strip()]
    terms = {standard_term.strip(): site_term.strip() for standard_term, _, site_term in pairs}
    for standard_term, site_term in terms.items():
        if not re.fullmatch("[A-Z0-9_ ]{1,16}", site_term):
            raise ValueError(
                f"write {standard_term}=VALUE, where VALUE has 1 to 16 letters, digits, spaces or underscores"
            )
    return terms


def _parse_scope_map(value: object) -> object:
    if not isinstance(value, str):
        return value
    pairs = [text.rpartition("=") for text in value.split(",") if text.strip()]
    if not all(claim_value.strip() for claim_value, _, _ in pairs):
        raise ValueError("each entry must be VALUE=SCOPE+SCOPE")
    return {claim_value.strip(): scopes.strip().split("+") for claim_value, _, scopes in pairs}


def _split_list(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


StringList = Annotated[list[str], NoDecode, BeforeValidator(_split_list)]
"""A list that is separated by commas or whitespace."""
ModalityList = Annotated[list[Modality], NoDecode, BeforeValidator(_split_list)]
Scope = Literal["metrics", "labels", "correct", "read", "write", "admin"]
ScopeMap = Annotated[dict[str, list[Scope]], NoDecode, BeforeValidator(_parse_scope_map)]
CallingAERules = Annotated[list[CallingAERule], NoDecode, BeforeValidator(_parse_calling_ae_rules)]
DicomPeers = Annotated[list[str], NoDecode, BeforeValidator(_parse_peer_urls)]


class Settings(BaseSettings):
    """Validated, immutable configuration of the service."""

    model_config = SettingsConfigDict(env_prefix="BODYRANGE_", env_ignore_empty=True, frozen=True)

    # Storage
    data_dir: Path = Path("bodyrange-data")
    """The directory for stored files and the SQLite database."""
    database_url: SecretStr | None = Field(None, title="SQLite in the data directory")
    """A `postgresql://…` URL, for deployments on several machines."""
    redis_url: SecretStr | None = Field(None, title="a private Redis")
    """A `redis://`, `rediss://` or `unix://` URL."""

    # HTTP access
    host: str = "127.0.0.1"
    """The address to listen on. A non-loopback address requires API tokens."""
    port: int = Field(8000, ge=0, le=65535)
    """The HTTP port. 0 selects a free port."""
    public_url: str | None = Field(None, pattern=r"^https?://[^\s?#@]+$", title="the request's base URL")
    """The base URL of every link in a response."""
    allowed_hosts: StringList = []
    """Additional names allowed in the `Host` header. `*` allows all."""
    allowed_origins: StringList = []
    """Origins allowed to make cross-origin requests. `*` allows all."""
    tokens: SecretStr = SecretStr("")
    """API tokens, each written `name:scopes:secret`."""
    tokens_file: Path | None = Field(None, title="`tokens` in the data directory")
    """A file of additional API tokens, one per line."""
    tls_cert_file: FilePath | None = None
    """The server certificate, in PEM. If set, the port serves only HTTPS."""
    tls_key_file: FilePath | None = None
    """The server's private key, if it is not in the certificate file."""
    tls_client_ca_file: FilePath | None = None
    """CA certificates. If set, clients must present a certificate signed by one of them."""

    # Single sign-on
    oidc_issuer: str | None = Field(None, pattern=HTTP_URL_PATTERN, title="off")
    """An OpenID Connect provider whose access tokens are accepted, exactly as in their `iss` claim."""
    oidc_audience: str | None = None
    """The value that an access token's `aud` claim must contain."""
    oidc_scope_claim: str = "scope"
    """The claim that grants scopes. Dots select a nested claim, as in `realm_access.roles`."""
    oidc_scope_map: ScopeMap = Field({}, title="each scope's own name")
    """The scopes that each value of that claim grants, such as `radiologists=read+correct,pacs-team=admin`."""
    oidc_user_claim: str = "preferred_username"
    """The claim that names the user in the audit trail. If a token lacks it, `sub` is used."""
    oidc_client_id: str | None = Field(None, title="`BODYRANGE_OIDC_AUDIENCE`")
    """The client ID with which the web page signs in."""
    oidc_client_secret: SecretStr | None = None
    """That client's secret, unless it is a public client. It is never sent to the browser."""
    oidc_request_scope: str = "openid profile"
    """The OAuth scope that the web page requests."""
    oidc_ca_file: FilePath | None = Field(None, title="the system's CAs")
    """CA certificates that verify the provider, in PEM."""

    # The audit trail and the log
    audit_retention_s: float | None = Field(None, gt=0, title="unlimited")
    """How long an entry of the audit trail is retained."""
    audit_syslog_url: str | None = Field(None, pattern=SYSLOG_URL_PATTERN, title="off")
    """A syslog server that receives every entry: `tls://host:6514`, `tcp://host:514` or `udp://host:514`."""
    audit_syslog_ca_file: FilePath | None = Field(None, title="the system's CAs")
    """CA certificates that verify the syslog server, in PEM."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """`debug`, `info`, `warning` or `error`."""
    log_format: Literal["text", "json"] = "text"
    """`text`, or `json` for one object per line."""

    # Jobs
    queue: Literal["auto", "redis", "threads"] = "auto"
    """`redis` refuses to start without Redis; `threads` never uses it."""
    workers: int = Field(default_factory=lambda: min(count_cores(), 4), ge=0, title="one per core, up to 4")
    """The number of concurrent jobs. 0 runs only the API."""
    bank: FilePath | None = Field(None, title="the shipped bank")
    """A bank file written by `bodyrange train`."""
    wrists: bool = False
    """Detect wrists in every job."""
    wrist_detector: FilePath | None = Field(None, title="the shipped detector")
    """A detector file written by `bodyrange train-wrists`."""
    quiet_s: float = Field(3, ge=0)
    """A series received by STOW-RS or C-STORE is labelled this long after its latest instance."""
    job_timeout_s: float = Field(300, gt=0)
    """The timeout for one attempt at a job."""
    job_attempts: int = Field(3, ge=1)
    """The maximum number of attempts at a job whose worker dies or times out."""
    worker_silence_s: float = Field(10, gt=0)
    """The heartbeat timeout. A worker that exceeds it loses its job."""
    stop_timeout_s: float = Field(5, ge=0)
    """The time that running jobs have to finish when the service stops."""
    upload_expiry_s: float = Field(24 * 3600, gt=0)
    """How long an upload's instances and file names are retained."""
    job_expiry_s: float = Field(30 * 24 * 3600, gt=0)
    """How long a finished job is retained."""

    # Limits
    max_request_bytes: ByteSize = ByteSize(Limits.max_bytes)
    """A larger request gets 413. If an upload is larger only when unzipped, its job fails with `too_large`."""
    max_instances: int = Field(Limits.max_instances, ge=1)
    """Per job or request. A larger multipart body gets 413; otherwise the job fails with `too_many_instances`."""
    max_pixels_a_side: int = Field(Limits.max_pixels, ge=1)
    """An instance whose header declares more rows or columns is rejected with `too_large`."""
    max_mm_a_side: float = Field(Limits.max_side_mm, gt=0)
    """An instance whose header declares a larger side in mm is rejected with `too_large`."""
    max_series_mm: float = Field(Limits.max_length_mm, gt=0)
    """A longer series is rejected with `too_large`."""
    max_queued_jobs: int = Field(10_000, ge=0)
    """At this queue length, new jobs get 429. Series sent by STOW-RS or C-STORE are still accepted."""
    min_free_bytes: ByteSize = ByteSize(1 << 30)
    """With less free disk space, uploads get 507. Reading and deleting still work."""
    upload_timeout_s: float = Field(60, gt=0)
    """A sender that is idle for this long gets 408, or loses its association."""

    # The PACS
    pacs_url: Annotated[str, AfterValidator(validate_remote_url)] | None = None
    """The PACS's DICOMweb root, such as `http://localhost:8042/dicom-web`, without credentials. For DIMSE, `dicom://AE_TITLE@host:port`, or `dicoms://` with TLS."""  # noqa: E501
    pacs_user: str | None = None
    """The user for HTTP basic authentication."""
    pacs_password: SecretStr = SecretStr("")
    """The password for HTTP basic authentication."""
    pacs_token: SecretStr | None = None
    """A bearer token, used instead of basic authentication."""
    pacs_token_file: Path | None = None
    """A file that contains the bearer token. It is read for each request, so it can be rotated at any time."""
    pacs_oauth_url: str | None = Field(None, pattern=HTTP_URL_PATTERN)
    """An OAuth token endpoint, from which tokens are fetched and renewed with client credentials."""
    pacs_oauth_client_id: str | None = None
    """The OAuth client ID."""
    pacs_oauth_client_secret: SecretStr | None = None
    """The OAuth client secret."""
    pacs_oauth_scope: str | None = None
    """The OAuth scope to request."""
    pacs_ca_file: FilePath | None = Field(None, title="the system's CAs")
    """CA certificates that verify the PACS, in PEM."""
    pacs_cert_file: FilePath | None = None
    """A client certificate to present to the PACS, in PEM."""
    pacs_key_file: FilePath | None = None
    """The client's private key, if it is not in the certificate file."""
    pacs_sending_ae_title: str | None = Field(
        None, pattern=f"^{AE_TITLE_PATTERN}$", title="the AE title in its URL"
    )
    """The calling AE title that the PACS uses for C-MOVE sub-operations."""
    pacs_timeout_s: float = Field(15, gt=0)
    """The inactivity timeout for connections to the PACS."""
    pacs_prefetch: int = Field(4, ge=1, le=32)
    """The number of instances that one retrieval fetches and buffers concurrently."""
    pacs_poll_s: float | None = Field(None, gt=0, title="off")
    """Follow the PACS: label the series that are new there, at this interval."""
    pacs_poll_days: int = Field(2, ge=0, le=365)
    """The number of days before today whose studies each poll checks. The sweep checks older ones."""
    pacs_stable_s: float | None = Field(None, ge=0, title="one polling interval")
    """How long the instance count of a followed series must be unchanged before it is labelled."""
    pacs_sweep_s: float | None = Field(None, gt=0, title="adaptive")
    """The pause between sweeps. By default it is ten times the longer of the last sweep and the polling interval, and at most a day."""  # noqa: E501
    pacs_sweep_from: datetime.date | None = Field(None, title="all studies")
    """The earliest study date that the sweep checks, such as `2020-12-31`."""
    pacs_follow_modalities: ModalityList = Field(["CT"], min_length=1, title="`CT`")
    """The modalities that the poll and the sweep label: `CT`, `MR` or `CT,MR`."""
    pacs_follow_per_minute: float = Field(120, gt=0)
    """The maximum number of series per minute that the poll, and separately the sweep, fetches."""
    label_wait_s: float = Field(60, ge=0)
    """How long a retrieval waits for a label before it serves the complete series."""

    # The DICOM listener
    dicom_port: int | None = Field(None, ge=1, le=65535, title="off")
    """The listener's port. Each `serve` on one machine needs its own."""
    dicom_tls_port: int | None = Field(None, ge=1, le=65535, title="off")
    """A separate port for TLS. If it is set, `BODYRANGE_DICOM_PORT` stays plain, for scanners without TLS."""
    dicom_host: str | None = Field(None, title="`BODYRANGE_HOST`")
    """The listener's address. Scanners need a non-loopback address."""
    dicom_ae_title: str = Field("BODYRANGE", pattern=f"^{AE_TITLE_PATTERN}$")
    """The called AE title that the listener accepts, and the calling AE title towards the PACS."""
    dicom_callers: CallingAERules = []
    """The calling AEs that may store: `CT1`, `CT2@10.1.2.3`, `*@10.1.0.0/16`, or `*` for any."""
    dicom_readers: CallingAERules = []
    """The calling AEs that may query and retrieve, in the same format. Permission to store does not imply it."""
    dicom_peers: DicomPeers = []
    """C-MOVE destinations and recipients of Storage Commitment reports: `WS1@10.1.2.4:104`, or with TLS
    `dicoms://CT1@ct1.example:2762`.
    """
    dicom_max_associations: int = Field(32, ge=1)
    """The limit on concurrent associations of senders. Read-only AEs have a separate limit of the same size."""
    dicom_tls_cert_file: FilePath | None = None
    """A certificate in PEM. Without a separate TLS port, the listener then accepts only TLS. It is also the
    client certificate for peers.
    """
    dicom_tls_key_file: FilePath | None = None
    """The listener's private key, if it is not in the certificate file."""
    dicom_tls_client_ca_file: FilePath | None = None
    """CA certificates. If set, calling AEs must present a certificate signed by one of them."""
    dicom_tls_ca_file: FilePath | None = Field(None, title="the system's CAs")
    """CA certificates that verify a peer that is called with TLS."""
    dicom_commitment_wait_s: float = Field(3600, ge=0)
    """How long a scanner's request for Storage Commitment waits for instances that the PACS does not have yet."""

    # Forwarding and notifications
    replace_body_part: bool = False
    """Replace a BodyPartExamined that the pixels contradict."""
    fill_mr_tags: bool = False
    """Fill an empty BodyPartExamined in MR too. MR then waits for its label before it is forwarded."""
    terms: Annotated[dict[str, str], NoDecode, BeforeValidator(_parse_site_terms)] = Field({}, title="none")
    """Site-specific BodyPartExamined values, such as `CHEST=THORAX,ABDOMENPELVIS=ABD PELV`."""
    forward_to: str | None = Field(None, title="off")
    """`pacs` (or `dicomweb`) for `BODYRANGE_PACS_URL`, or `dicom://ORTHANC@pacs.example:4242` for C-STORE."""
    forward_quiet_s: float | None = Field(None, ge=0, title="4.5 × `BODYRANGE_QUIET_S`")
    """A series counts as complete this long after its latest instance, or later if its sender pauses for longer."""
    forward_wait_s: float = Field(300, ge=0)
    """The maximum time that an instance waits for the rest of its series and for the label."""
    forward_keep_s: float = Field(300, ge=0)
    """How long a series' files are retained after the PACS has accepted all of them."""
    forward_commitment: bool = False
    """Also retain forwarded files until the PACS confirms them by Storage Commitment."""
    retention_s: float | None = Field(None, gt=0, title="unlimited")
    """Without forwarding, how long a received series' files are retained. Its label is not deleted."""
    routes: FilePath | None = None
    """A TOML file of rules that route series to other systems by anatomy."""
    retry_s: float = Field(15, gt=0)
    """The maximum backoff between delivery attempts, for every destination."""
    webhook_url: str | None = Field(None, pattern=r"^https?://\S+$", title="off")
    """The URL to which each new label is posted."""
    webhook_secret: SecretStr | None = None
    """The secret that signs webhook requests."""
    webhook_identity: bool = False
    """Whether webhook requests include the patient ID, accession, date, descriptions and file names."""

    @model_validator(mode="after")
    def _check_dependent_settings(self) -> Self:
        is_dimse_pacs = (self.pacs_url or "").startswith("dicom")
        if self.dicom_port and not (self.dicom_callers or self.dicom_readers or is_dimse_pacs):
            raise ValueError("BODYRANGE_DICOM_PORT needs BODYRANGE_DICOM_CALLERS or BODYRANGE_DICOM_READERS")
        if (self.dicom_tls_key_file or self.dicom_tls_client_ca_file) and not self.dicom_tls_cert_file:
            raise ValueError("a DICOM TLS key or client CA file needs BODYRANGE_DICOM_TLS_CERT_FILE")
        if self.dicom_tls_port and not (self.dicom_port and self.dicom_tls_cert_file):
            raise ValueError(
                "BODYRANGE_DICOM_TLS_PORT needs BODYRANGE_DICOM_PORT and BODYRANGE_DICOM_TLS_CERT_FILE"
            )
        if bool(self.oidc_issuer) != bool(self.oidc_audience):
            raise ValueError("BODYRANGE_OIDC_ISSUER and BODYRANGE_OIDC_AUDIENCE need each other")
        if self.webhook_url and not self.webhook_secret:
            raise ValueError("BODYRANGE_WEBHOOK_URL needs BODYRANGE_WEBHOOK_SECRET")
        if self.pacs_poll_s and not self.pacs_url:
            raise ValueError("BODYRANGE_PACS_POLL_S needs BODYRANGE_PACS_URL")
        if self.pacs_oauth_url and not (self.pacs_oauth_client_id and self.pacs_oauth_client_secret):
            raise ValueError("BODYRANGE_PACS_OAUTH_URL needs BODYRANGE_PACS_OAUTH_CLIENT_ID and its _SECRET")
        if self.forward_to in ("pacs", "dicomweb"):
            if not self.pacs_url:
                raise ValueError(f"BODYRANGE_FORWARD_TO={self.forward_to} needs BODYRANGE_PACS_URL")
        elif self.forward_to and not DICOM_ADDRESS_PATTERN.fullmatch(
            re.sub("^dicoms?://", "", self.forward_to)
        ):
            raise ValueError("BODYRANGE_FORWARD_TO must be `pacs` or dicom(s)://AE_TITLE@HOST:PORT")
        return self

    @property
    def limits(self) -> Limits:
        return Limits(
            max_bytes=self.max_request_bytes,
            max_instances=self.max_instances,
            max_pixels=self.max_pixels_a_side,
            max_side_mm=self.max_mm_a_side,
            max_length_mm=self.max_series_mm,
        )

    @property
    def dicom_ports(self) -> tuple[int | None, int | None]:
        """The listener's plain port and its TLS port. Either is None if it is off."""
        if self.dicom_tls_cert_file and not self.dicom_tls_port:
            return None, self.dicom_port
        return self.dicom_port, self.dicom_tls_port

    @property
    def effective_database_url(self) -> str:
        """``database_url`` if it is set, otherwise the URL of the SQLite file in ``data_dir``."""
        if self.database_url:
            return self.database_url.get_secret_value()
        return f"sqlite:///{self.data_dir.resolve() / 'bodyrange.sqlite'}"


def load_settings(**overrides: Any) -> Settings:
    """Load the settings from the environment, overridden by the ``overrides`` that are not None."""
    try:
        return Settings(**{name: value for name, value in overrides.items() if value is not None})
    except ValidationError as error:
        messages = [
            "".join(f"BODYRANGE_{name}: ".upper() for name in item["loc"][:1]) + item["msg"]
            for item in error.errors()
        ]
        raise BodyrangeError("bad_setting", "; ".join(messages)) from None
