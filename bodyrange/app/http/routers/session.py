"""Endpoints with which the web page signs in, and learns who its user is."""

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from bodyrange.app.auth import SCOPES, InvalidTokenError
from bodyrange.app.http.dependencies import DatabaseDep, PrincipalDep, SettingsDep, reject_credentials
from bodyrange.errors import BodyrangeError
from bodyrange.store.monitoring import record_audit_entry

router = APIRouter(prefix="/v1", tags=["Signing in"])


class User(BaseModel):
    name: str = Field(description="As in the audit trail.")
    scopes: list[str] = Field(description="Includes the implied scopes.")


class SignInProvider(BaseModel):
    authorization_endpoint: str | None
    end_session_endpoint: str | None
    client_id: str
    scope: str


class SignInOptions(BaseModel):
    provider: SignInProvider | None = Field(description="Null without single sign-on.")


class AuthorizationCode(BaseModel):
    code: str
    code_verifier: str = Field(min_length=43, max_length=128)
    redirect_uri: str


class SignInResult(BaseModel):
    access_token: str
    id_token: str | None = Field(description="A hint for signing out at the provider.")


@router.get("/me")
def get_user(principal: PrincipalDep) -> User:
    """Get the name and the scopes of the request's token. Any valid token is accepted."""
    return User(name=principal.name, scopes=sorted(filter(principal.has_scope, SCOPES)))


@router.get("/sign-in")
def get_sign_in_options(request: Request, settings: SettingsDep) -> SignInOptions:
    """Get the parameters of an authorization request to the OpenID Connect provider."""
    if (oidc := request.app.state.oidc) is None:
        return SignInOptions(provider=None)
    metadata = oidc.get_metadata()
    provider = SignInProvider(
        authorization_endpoint=metadata.authorization_endpoint,
        end_session_endpoint=metadata.end_session_endpoint,
        client_id=oidc.client_id,
        scope=settings.oidc_request_scope,
    )
    return SignInOptions(provider=provider)


@router.post("/sign-in")
def sign_in(request: Request, database: DatabaseDep, grant: AuthorizationCode) -> SignInResult:
    """Exchange an authorization code and its PKCE verifier for an access token."""
    if (oidc := request.app.state.oidc) is None:
        raise BodyrangeError("not_found", "Single sign-on is off. Set BODYRANGE_OIDC_ISSUER.")
    try:
        tokens = oidc.exchange_code(grant.code, grant.code_verifier, grant.redirect_uri)
        principal = oidc.authenticate(tokens.access_token)
    except InvalidTokenError as error:
        raise reject_credentials(request, error) from None
    with database.write_session("audit") as session:
        record_audit_entry(session, principal.name, "sign_in", None, "+".join(sorted(principal.scopes)))
    return SignInResult(**tokens.model_dump())
