"""API tokens and scopes.

Each token is written ``name:scope+scope:sha256=DIGEST``, optionally followed by ``;expires=TIME``, in a
setting or on a line of the tokens file. The secret itself may stand in place of its digest.
"""

import fcntl
import hashlib
import logging
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Self

from bodyrange.errors import BodyrangeError
from bodyrange.settings import Settings

log = logging.getLogger(__name__)

_IMPLIED_SCOPES = {
    "metrics": (),
    "labels": (),
    "correct": ("labels",),
    "read": ("metrics", "labels"),
    "write": (),
    "admin": ("metrics", "labels", "correct", "read", "write"),
}
SCOPES = frozenset(_IMPLIED_SCOPES)
_SCOPE_PATTERN = f"(?:{'|'.join(_IMPLIED_SCOPES)})"
_TOKEN_PATTERN = re.compile(
    rf"(?P<name>[\w.@-]+):(?P<scopes>{_SCOPE_PATTERN}(?:\+{_SCOPE_PATTERN})*):"
    r"(?:sha256=(?P<digest>[0-9a-f]{64})(?:;expires=(?P<expiry>\S+))?|(?!sha256=)(?P<secret>[!-~]{16,}))"
)
_COMMENT_OR_ENTRY_PATTERN = re.compile(r"#.*|(?P<entry>[^\s,]+)")


class InvalidTokenError(Exception):
    """A credential is not accepted. ``reason`` is a lower-case clause; ``name`` is its owner, if known."""

    def __init__(self, reason: str, name: str = "unknown") -> None:
        super().__init__(reason)
        self.reason, self.name = reason, name


@dataclass(frozen=True)
class Principal:
    """An authenticated HTTP client: its name in the audit trail, and its scopes."""

    name: str
    scopes: frozenset[str]

    def has_scope(self, scope: str) -> bool:
        """Return whether ``scope`` is granted, or implied by a scope that is."""
        return any(scope == granted or scope in _IMPLIED_SCOPES[granted] for granted in self.scopes)


LOCAL_PRINCIPAL = Principal("local", SCOPES)
"""The principal of every request to a service without tokens, which listens on loopback only."""


@dataclass(frozen=True)
class ApiToken:
    """One entry of ``BODYRANGE_TOKENS`` or of the tokens file."""

    name: str
    scopes: tuple[str, ...]
    digest: str
    expires_at: datetime | None
    is_hashed: bool
    """False if the entry contains the secret itself."""

    @classmethod
    def parse(cls, entry: str, location: str) -> Self:
        """Parse ``entry``. The error names its ``location``, and never quotes it."""
        if match := _TOKEN_PATTERN.fullmatch(entry):
            with suppress(ValueError):
                expires_at = (
                    datetime.fromisoformat(match["expiry"]).astimezone(UTC) if match["expiry"] else None
                )
                digest = match["digest"] or _hash_secret(match["secret"])
                return cls(
                    match["name"], tuple(match["scopes"].split("+")), digest, expires_at, not match["secret"]
                )
        raise BodyrangeError(
            "bad_token_entry",
            f"{location} must be written name:scopes:secret, with scopes from {', '.join(_IMPLIED_SCOPES)} "
            "joined by +, and either a secret of at least 16 characters or sha256=DIGEST[;expires=TIME].",
        )

    @property
    def is_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= datetime.now(UTC)

    def format_entry(self) -> str:
        """Return the token's entry in hashed form."""
        expiry = f";expires={self.expires_at:%Y-%m-%dT%H:%M:%SZ}" if self.expires_at else ""
        return f"{self.name}:{'+'.join(self.scopes)}:sha256={self.digest}{expiry}"


class TokenRegistry:
    """The API tokens. A change to the tokens file takes effect with the next request."""

    def __init__(self, settings: Settings) -> None:
        self.file = settings.tokens_file or settings.data_dir / "tokens"
        self.environment_tokens = [
            ApiToken.parse(entry, f"Entry {number} of BODYRANGE_TOKENS")
            for number, (_, entry) in enumerate(_iter_entries(settings.tokens.get_secret_value()), 1)
        ]
        self._load_file(self._read_file(), is_strict=True)
        self._is_token_required = bool(self._tokens or settings.tokens_file or settings.oidc_issuer)

    def __len__(self) -> int:
        return len(self._tokens)

    def authenticate(self, secret: str | None) -> Principal | None:
        """Return the principal that owns ``secret``, or None if there is none.

        Once any token has existed, a token is required for the lifetime of the process.

        Raises:
            InvalidTokenError: The token has expired.
        """
        if (text := self._read_file()) != self._file_text:
            self._is_token_required = True
            self._load_file(text, is_strict=False)
        if not self._is_token_required:
            return LOCAL_PRINCIPAL
        if not secret or (token := self._tokens.get(_hash_secret(secret))) is None:
            return None
        if token.is_expired:
            raise InvalidTokenError("the token has expired", token.name)
        return Principal(token.name, frozenset(token.scopes))

    def create(
        self, name: str, scopes: str, expires_at: datetime | None = None, *, is_hashed: bool = True
    ) -> str:
        """Append token ``name`` with ``scopes`` (joined by ``+``) to the file, and return its secret.

        Without ``is_hashed``, the file gets the secret itself, and the token cannot expire.
        """
        secret = secrets.token_urlsafe(32)
        token = ApiToken.parse(entry := f"{name}:{scopes}:{secret}", "The new token")
        if is_hashed:
            entry = replace(token, expires_at=expires_at).format_entry()
        with self._lock_file():
            if any(other.name == name for other in self._tokens.values()):
                raise BodyrangeError("token_exists", f"A token named {name} already exists.")
            line_break = "\n" if self._file_text and not self._file_text.endswith("\n") else ""
            with self.file.open("a") as file:
                file.write(f"{line_break}{entry}\n")
        return secret

    def revoke(self, name: str) -> None:
        """Remove each token ``name`` from the file."""
        if not any(token.name == name for token in self.file_tokens):
            is_in_setting = any(token.name == name for token in self.environment_tokens)
            hint = " Remove it from BODYRANGE_TOKENS, and restart the service." if is_in_setting else ""
            raise BodyrangeError("token_not_found", f"{self.file} has no token named {name}.{hint}")
        self._rewrite_entries(lambda token, entry: "" if token.name == name else entry)

    def hash_secrets(self) -> None:
        """Replace each secret in the file by its digest."""
        self._rewrite_entries(lambda token, _: token.format_entry())

    def _rewrite_entries(self, convert: Callable[[ApiToken, str], str]) -> None:
        """Atomically replace each entry of the file by ``convert(token, entry)``. Comments are retained."""

        def convert_match(match: re.Match[str]) -> str:
            return convert(ApiToken.parse(match[0], str(self.file)), match[0]) if match["entry"] else match[0]

        with self._lock_file():
            path = self.file.resolve()
            temporary_path, metadata = path.with_name(f".{path.name}.new"), path.stat()
            temporary_path.touch(mode=0o600)
            with temporary_path.open("w") as file:
                for line in self._file_text.splitlines(keepends=True):
                    new_line = _COMMENT_OR_ENTRY_PATTERN.sub(convert_match, line)
                    file.write(new_line if new_line.strip() or not line.strip() else "")
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(path, temporary_path)
            os.chown(temporary_path, metadata.st_uid, metadata.st_gid)
            temporary_path.replace(path)

    @contextmanager
    def _lock_file(self) -> Iterator[None]:
        """Exclude other commands that change the file, and load it before and after the block."""
        self.file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        while True:
            self.file.touch(mode=0o600)
            with self.file.open("a") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                if os.path.samestat(os.fstat(file.fileno()), self.file.stat()):  # Not replaced meanwhile.
                    self._load_file(self._read_file(), is_strict=True)
                    yield
                    break
        self._load_file(self._read_file(), is_strict=True)
        self._is_token_required = True

    def _load_file(self, text: str, *, is_strict: bool) -> None:
        """Load the file's ``text``. A malformed entry raises if ``is_strict``, and is skipped otherwise."""
        tokens = []
        for line_number, entry in _iter_entries(text):
            try:
                tokens.append(ApiToken.parse(entry, f"Line {line_number} of {self.file}"))
            except BodyrangeError as error:
                if is_strict:
                    raise
                log.error("%s That entry is ignored.", error)
        self.file_tokens = tokens
        self._tokens = {token.digest: token for token in self.environment_tokens + tokens}
        self._file_text = text

    def _read_file(self) -> str:
        return self.file.read_text("utf-8-sig", "replace") if self.file.exists() else ""


def _iter_entries(text: str) -> Iterator[tuple[int, str]]:
    """Yield the line number and text of each entry. A ``#`` outside an entry starts a comment."""
    for line_number, line in enumerate(text.splitlines(), 1):
        for match in _COMMENT_OR_ENTRY_PATTERN.finditer(line):
            if match["entry"]:
                yield line_number, match["entry"]


def _hash_secret(secret: str) -> str:
    """Hash ``secret``. A generated secret has 256 random bits, so it needs no salt or key stretching."""
    return hashlib.sha256(secret.encode()).hexdigest()
