"""Single sign-on: validation of an OpenID Connect provider's access tokens, and the code exchange."""

import logging
from collections.abc import Mapping
from json import JSONDecodeError
from typing import Any
from urllib.parse import quote_plus, urlsplit

import jwt
import urllib3
from pydantic import BaseModel, Field, ValidationError

from bodyrange.app.auth import SCOPES, InvalidTokenError, Principal
from bodyrange.errors import BodyrangeError
from bodyrange.pacs.connection import create_ssl_context
from bodyrange.settings import Settings

log = logging.getLogger(__name__)

ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")
"""Asymmetric only: with HMAC, anyone who has the public key could sign."""
CLOCK_SKEW_S = 30
KEY_REFRESH_COOLDOWN_S = 1.0
"""The minimum interval between fetches of the key set that unknown key IDs cause."""
_KEY_SET_TTL_S = 300
_TIMEOUT_S = 5
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_URL_PATTERN = r"^https?://"


class ProviderMetadata(BaseModel):
    """The used fields of the provider's discovery document."""

    issuer: str
    jwks_uri: str = Field(pattern=_URL_PATTERN)
    authorization_endpoint: str | None = Field(None, pattern=_URL_PATTERN)
    token_endpoint: str | None = Field(None, pattern=_URL_PATTERN)
    end_session_endpoint: str | None = Field(None, pattern=_URL_PATTERN)


class IssuedTokens(BaseModel):
    access_token: str
    id_token: str | None = Field(None, description="Only a hint for signing out at the provider.")


class OidcProvider:
    """The provider of ``BODYRANGE_OIDC_ISSUER``. It is first contacted on use. Thread-safe."""

    def __init__(self, settings: Settings) -> None:
        assert settings.oidc_issuer and settings.oidc_audience
        self._settings, self._issuer = settings, settings.oidc_issuer
        self.client_id = settings.oidc_client_id or settings.oidc_audience
        url = urlsplit(self._issuer)
        if url.scheme != "https" and url.hostname not in _LOOPBACK_HOSTS:
            raise BodyrangeError("bad_setting", "BODYRANGE_OIDC_ISSUER must use https, except on loopback.")
        try:
            self._ssl_context = create_ssl_context(ca_file=settings.oidc_ca_file)
        except OSError:
            raise BodyrangeError("bad_setting", "BODYRANGE_OIDC_CA_FILE must be PEM.") from None
        self._http = urllib3.PoolManager(ssl_context=self._ssl_context, timeout=_TIMEOUT_S, retries=False)
        self._discovery: tuple[ProviderMetadata, jwt.PyJWKClient] | None = None

    def get_metadata(self) -> ProviderMetadata:
        return self._discover()[0]

    def authenticate(self, token: str) -> Principal:
        """Return the principal of the access token ``token``.

        Raises:
            InvalidTokenError: Its signature, algorithm, issuer, audience or lifetime is not valid.
            BodyrangeError: ``issuer_unavailable``, if the provider's keys cannot be fetched.
        """
        try:
            header = jwt.get_unverified_header(token)
            key = self._discover()[1].get_signing_key(header.get("kid", ""))
            claims = jwt.decode(
                token,
                key,
                algorithms=ALGORITHMS,
                issuer=self._issuer,
                audience=self._settings.oidc_audience,
                leeway=CLOCK_SKEW_S,
                options={"require": ["exp", "iss", "aud"]},
            )
        except (jwt.PyJWKClientConnectionError, jwt.PyJWKSetError, JSONDecodeError, OSError) as error:
            raise self._build_outage_error(f"its keys cannot be fetched: {error}") from None
        except jwt.PyJWKClientError:
            raise InvalidTokenError("the provider has no key with the token's key ID") from None
        except jwt.MissingRequiredClaimError as error:
            raise InvalidTokenError(f"the token has no {error.claim} claim") from None
        # The library's messages can quote the token.
        except jwt.PyJWTError as error:
            raise InvalidTokenError(_REASONS.get(type(error), "the token is malformed")) from None
        return self._build_principal(claims)

    def exchange_code(self, code: str, code_verifier: str, redirect_uri: str) -> IssuedTokens:
        """Redeem the authorization ``code`` with its PKCE ``code_verifier`` (RFC 7636).

        Raises:
            InvalidTokenError: The provider rejects the code or the client.
        """
        if (url := self.get_metadata().token_endpoint) is None:
            raise self._build_outage_error("it has no token_endpoint")
        fields = {"grant_type": "authorization_code", "client_id": self.client_id, "code": code}
        fields |= {"code_verifier": code_verifier, "redirect_uri": redirect_uri}
        headers = {}
        if secret := self._settings.oidc_client_secret:
            credentials = f"{quote_plus(self.client_id)}:{quote_plus(secret.get_secret_value())}"
            headers = urllib3.make_headers(basic_auth=credentials)
        response = self._send_request("POST", url, fields=fields, headers=headers, encode_multipart=False)
        if 400 <= response.status < 500:
            raise InvalidTokenError(f"the provider rejected the code or the client with {response.status}")
        return self._parse_response(response, IssuedTokens)

    def _build_principal(self, claims: Mapping[str, Any]) -> Principal:
        settings = self._settings
        values = _get_claim(claims, settings.oidc_scope_claim)
        values = values.split() if isinstance(values, str) else values if isinstance(values, list) else []
        scope_map: Mapping[str, Any] = settings.oidc_scope_map or {scope: [scope] for scope in SCOPES}
        scopes = frozenset(scope for value in values for scope in scope_map.get(str(value), ()))
        user = _get_claim(claims, settings.oidc_user_claim) or claims.get("sub") or claims.get("client_id")
        if not user:
            raise InvalidTokenError("the token has no sub claim")
        return Principal(f"oidc:{user}", scopes)

    def _discover(self) -> tuple[ProviderMetadata, jwt.PyJWKClient]:
        if self._discovery is None:
            url = f"{self._issuer.rstrip('/')}/.well-known/openid-configuration"
            metadata = self._parse_response(self._send_request("GET", url), ProviderMetadata)
            if metadata.issuer != self._issuer:
                raise self._build_outage_error(f"it names itself {metadata.issuer}")
            keys = jwt.PyJWKClient(
                metadata.jwks_uri,
                lifespan=_KEY_SET_TTL_S,
                timeout=_TIMEOUT_S,
                ssl_context=self._ssl_context,
                cooldown_duration=KEY_REFRESH_COOLDOWN_S,
            )
            self._discovery = metadata, keys
        return self._discovery

    def _send_request(self, method: str, url: str, **options: Any) -> urllib3.BaseHTTPResponse:
        try:
            return self._http.request(method, url, **options)
        except urllib3.exceptions.HTTPError as error:
            raise self._build_outage_error(str(error)) from None

    def _parse_response[Model: BaseModel](
        self, response: urllib3.BaseHTTPResponse, model: type[Model]
    ) -> Model:
        try:
            return model.model_validate_json(response.data)
        except ValidationError:
            raise self._build_outage_error(
                f"its response, with status {response.status}, is not valid"
            ) from None

    def _build_outage_error(self, reason: str) -> BodyrangeError:
        log.warning("The provider of BODYRANGE_OIDC_ISSUER cannot be used: %s.", reason)
        return BodyrangeError(
            "issuer_unavailable", "The sign-in provider cannot be used. The service's log has the cause."
        )


_REASONS: dict[type, str] = {
    jwt.ExpiredSignatureError: "the token has expired",
    jwt.ImmatureSignatureError: "the token is not valid yet",
    jwt.InvalidAlgorithmError: "the token's algorithm is not allowed",
    jwt.InvalidAudienceError: "the token's audience is not BODYRANGE_OIDC_AUDIENCE",
    jwt.InvalidIssuerError: "the token's issuer is not BODYRANGE_OIDC_ISSUER",
    jwt.InvalidSignatureError: "the token's signature is not valid",
}


def _get_claim(claims: Mapping[str, Any], name: str) -> Any:
    """Return the claim ``name``. If there is none, its dots select nested claims."""
    if name in claims:
        return claims[name]
    value: Any = claims
    for key in name.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value
