"""The scope of every route. A new route fails this test until it has a row in ``ROUTES_BY_SCOPE``."""

import re

import pytest

from tests.api_client import open_api

ROUTES_BY_SCOPE = {
    "public": """
        GET /healthz
        GET /readyz
        GET /readyz/api
        GET /v1/sign-in
        POST /v1/sign-in
    """,
    "any": """
        GET /v1/me
    """,
    "metrics": """
        GET /metrics
    """,
    "labels": """
        GET /v1/anatomy
        GET /v1/backfill
        GET /v1/bank
        GET /v1/clashes
        GET /v1/jobs
        GET /v1/jobs/{id}
        GET /v1/outbox
        GET /v1/prototypes
        GET /v1/routes
        GET /v1/routes/explain
        GET /v1/routes/{name}/deliveries
        GET /v1/sends
        GET /v1/sends/{id}
        GET /v1/series
        GET /v1/series/{uid}
        GET /v1/series/{uid}/correction
        GET /v1/series/{uid}/custody
        GET /v1/series/{uid}/routes
        GET /v1/statistics
        GET /v1/status
        GET /v1/studies
        GET /v1/studies/{uid}
        GET /v1/tags/corrections
        GET /v1/tags/problems
    """,
    "correct": """
        DELETE /v1/series/{uid}/correction
        POST /v1/series/{uid}/correction/trial
        PUT /v1/series/{uid}/correction
    """,
    "read": """
        GET /dicomweb/**
        GET /parts/{part}/dicomweb/**
        GET /v1/series/{uid}/alignment
        GET /v1/series/{uid}/dicom
        GET /v1/series/{uid}/key-objects
        GET /v1/series/{uid}/preview.png
        GET /v1/series/{uid}/priors
        GET /v1/series/{uid}/subset
    """,
    "write": """
        DELETE /v1/sends/{id}
        POST /dicomweb/**
        POST /v1/jobs
        POST /v1/jobs/{id}/retry
        POST /v1/outbox/{destination}/retry
        POST /v1/routes/{name}/send
    """,
    "read+write": """
        POST /v1/series/{uid}/key-objects
    """,
    "admin": """
        DELETE /v1/clashes/{uid}
        DELETE /v1/jobs/{id}
        DELETE /v1/outbox/{destination}/{uid}
        DELETE /v1/prototypes/{uid}
        DELETE /v1/series/{uid}
        DELETE /v1/series/{uid}/problems/{kind}
        GET /v1/audit
        POST /v1/bank/trial
        PUT /v1/bank
        PUT /v1/prototypes/{uid}
    """,
}
TOKEN_SCOPES = ("metrics", "labels", "correct", "read", "write", "read+write", "admin")
ACCEPTED_TOKENS = {
    "public": {None, *TOKEN_SCOPES},
    "any": set(TOKEN_SCOPES),
    "metrics": {"metrics", "read", "read+write", "admin"},
    "labels": {"labels", "correct", "read", "read+write", "admin"},
    "correct": {"correct", "admin"},
    "read": {"read", "read+write", "admin"},
    "write": {"write", "read+write", "admin"},
    "read+write": {"read+write", "admin"},
    "admin": {"admin"},
}


@pytest.fixture
def client(tmp_path):
    tokens = ",".join(f"user:{scopes}:{scopes}-secret-0123456789" for scopes in TOKEN_SCOPES)
    with open_api(tmp_path, tokens=tokens) as api_client:
        yield api_client


def test_every_route_accepts_exactly_the_tokens_with_its_scope(client):
    def is_accepted(method, path, scopes):
        headers = {"Authorization": f"Bearer {scopes}-secret-0123456789"} if scopes else {}
        url = re.sub(r"{.*?}", "1", path.replace("{part}", "heart"))
        return client.request(method, url, headers=headers).status_code != (403 if scopes else 401)

    expected = {
        row.strip(): ACCEPTED_TOKENS[scope]
        for scope, rows in ROUTES_BY_SCOPE.items()
        for row in rows.strip().splitlines()
    }
    actual = {}
    for path, operations in client.get("/openapi.json").json()["paths"].items():
        for method in map(str.upper, operations):
            row = f"{method} {re.sub('/dicomweb/.*', '/dicomweb/**', path)}"
            accepted = {scopes for scopes in (None, *TOKEN_SCOPES) if is_accepted(method, path, scopes)}
            assert actual.setdefault(row, accepted) == accepted, (method, path)
    assert actual == expected
