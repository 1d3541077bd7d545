"""Validation of access tokens. tests/app/page/test_sign_in.py uses a real provider."""

import base64
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from bodyrange.app import oidc
from bodyrange.errors import BodyrangeError
from bodyrange.settings import load_settings
from tests.api_client import CLIENT_ADDRESS, open_api

KEY, OTHER_KEY = (rsa.generate_private_key(65537, 2048) for _ in range(2))


class ProviderHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, keys = self.server.url, self.server.keys.items()
        jwks = [
            jwt.algorithms.RSAAlgorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": kid}
            for kid, key in keys
        ]
        self.send_json(
            {"keys": jwks}
            if self.path == "/keys"
            else {"issuer": url, "jwks_uri": f"{url}/keys", "token_endpoint": url}
        )

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        is_valid = self.headers["Authorization"] == f"Basic {base64.b64encode(b'api:a%3Ab').decode()}"
        self.send_json({"access_token": form["code"][0]}, 200 if is_valid else 401)

    def send_json(self, body, status=200):
        self.send_response(self.server.status or status)
        self.end_headers()
        self.wfile.write(b"<html>" if self.server.status else json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def provider():
    with ThreadingHTTPServer(("127.0.0.1", 0), ProviderHandler) as server:
        server.url, server.keys, server.status = f"http://127.0.0.1:{server.server_port}", {"one": KEY}, None
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def client(provider, tmp_path_factory):
    settings = {"oidc_issuer": provider.url, "oidc_audience": "api", "oidc_client_secret": "a:b"}
    with open_api(tmp_path_factory.mktemp("oidc"), **settings) as api_client:
        yield api_client


@pytest.fixture
def make_token(provider):
    def sign_claims(key=KEY, algorithm="RS256", kid="one", **claims):
        defaults = {"iss": provider.url, "aud": ["other", "api"], "exp": time.time() + 60, "sub": "u1"}
        claims = {name: value for name, value in (defaults | claims).items() if value is not None}
        return jwt.encode(claims, key and jwt.Key.load(key, algorithm), algorithm, {"kid": kid})

    return sign_claims


def to_headers(token):
    return {"Authorization": f"Bearer {token}"}


def test_scope_claim_grants_scopes_and_token_is_required(client, make_token):
    headers = to_headers(make_token(scope="openid correct", preferred_username="ann"))
    assert client.get("/v1/me", headers=headers).json() == {
        "name": "oidc:ann",
        "scopes": ["correct", "labels"],
    }
    assert [client.get(path, headers=headers).status_code for path in ("/v1/series", "/metrics")] == [
        200,
        403,
    ]
    assert client.get("/v1/series").status_code == 401


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"exp": 1}, "has expired"),
        ({"exp": None}, "no exp claim"),
        ({"nbf": 2**33}, "not valid yet"),
        ({"iss": "https://other.example"}, "issuer"),
        ({"aud": "other"}, "audience"),
        ({"aud": None}, "no aud claim"),
        ({"key": OTHER_KEY}, "signature"),
        ({"kid": "absent"}, "no key"),
        ({"key": None, "algorithm": "none"}, "algorithm"),
        ({"key": "s" * 32, "algorithm": "HS256"}, "algorithm"),
        ({"key": ec.generate_private_key(ec.SECP256R1()), "algorithm": "ES256"}, "algorithm"),
    ],
)
def test_invalid_token_is_rejected_with_reason(client, make_token, changes, reason):
    response = client.get("/v1/me", headers=to_headers(make_token(scope="admin", **changes)))
    assert response.status_code == 401 and reason in response.json()["detail"]


def test_code_is_redeemed_with_client_secret_and_audited(client, make_token):
    grant = {"code": (token := make_token(scope="admin")), "code_verifier": "v" * 43, "redirect_uri": "x"}
    assert client.post("/v1/sign-in", json=grant).json()["access_token"] == token
    assert client.post("/v1/sign-in", json=grant | {"code": "a.b.c"}).status_code == 401
    [entry] = client.get("/v1/audit?action=sign_in&who=u1", headers=to_headers(token)).json()["entries"]
    assert (entry["address"], entry["detail"]) == (CLIENT_ADDRESS, "admin")


def test_scope_map_reads_nested_claim_and_disables_default_names(provider, make_token):
    settings = {"oidc_scope_claim": "realm.roles", "oidc_scope_map": "CT Team=read+correct, it=write"}
    verifier = oidc.OidcProvider(load_settings(oidc_issuer=provider.url, oidc_audience="api", **settings))
    token = make_token(realm={"roles": ["CT Team", "admin"]}, scope="write")
    assert verifier.authenticate(token).scopes == {"read", "correct"}


def test_key_rotation_and_outage_need_no_restart(provider, make_token, monkeypatch):
    monkeypatch.setattr(oidc, "KEY_REFRESH_COOLDOWN_S", 0)
    verifier = oidc.OidcProvider(load_settings(oidc_issuer=provider.url, oidc_audience="api"))
    old_token, new_token = make_token(), make_token(OTHER_KEY, kid="two")
    for token, keys in ((old_token, {"one": KEY}), (new_token, {"two": OTHER_KEY})):
        monkeypatch.setattr(provider, "keys", keys)
        for status in (503, 200):  # Both with an HTML body.
            monkeypatch.setattr(provider, "status", status)
            with pytest.raises(BodyrangeError, match="provider cannot be used"):
                verifier.authenticate(token)
        monkeypatch.setattr(provider, "status", None)
        assert verifier.authenticate(token).name == "oidc:u1"
    with pytest.raises(oidc.InvalidTokenError, match="no key"):
        verifier.authenticate(old_token)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"oidc_issuer": "http://sso.example", "oidc_audience": "api"}, "must use https"),
        ({"oidc_issuer": "https://sso.example"}, "need each other"),
        ({"oidc_scope_map": "it=root"}, "BODYRANGE_OIDC_SCOPE_MAP"),
    ],
)
def test_unsafe_or_incomplete_settings_are_rejected(settings, message):
    with pytest.raises(BodyrangeError, match=message):
        oidc.OidcProvider(load_settings(**settings))
