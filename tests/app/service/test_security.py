"""Authentication, Host and Origin checks, the audit trail, and patient privacy in logs and files."""

import ssl
import stat
import subprocess
import sys

import httpx
import pytest

from bodyrange.app.auth import TokenRegistry
from bodyrange.app.http.middleware import SecurityMiddleware
from bodyrange.errors import BodyrangeError
from bodyrange.settings import load_settings
from tests import builders
from tests.fixtures.service import wait_until

SCOPES = ("read", "write", "admin")
VIEWER_ORIGIN = "https://viewer.example"
PUBLIC_URL = "https://ct.example/bodyrange"


def build_auth_header(scope):
    return {"Authorization": f"Bearer {scope}-secret-0123456789"}


@pytest.fixture(scope="module")
def service(make_service):
    tokens = [f"{scope}er:{scope}:{scope}-secret-0123456789" for scope in SCOPES]
    settings = {
        "allowed_hosts": "pacs.example:99",
        "allowed_origins": VIEWER_ORIGIN,
        "public_url": PUBLIC_URL,
    }
    with make_service(tokens=tokens, log_level="debug", **settings) as running:
        running.http.headers.update(build_auth_header("admin"))
        yield running


@pytest.fixture
def anonymous_client(service):
    with httpx.Client(base_url=service.url, timeout=100, trust_env=False) as client:
        yield client


@pytest.mark.parametrize("header", [b"Bearer wrong", b"Bearer ", b"Basic YTpi", b"Bearer \xff"])
def test_invalid_token_returns_401_with_challenge(anonymous_client, header):
    response = anonymous_client.get("/v1/series", headers={"Authorization": header.strip()})
    assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")


def test_token_is_valid_from_creation_until_revoked(service, anonymous_client):
    command = [sys.executable, "-m", "bodyrange", "token", "ann", "--data-dir", service.data_dir]
    header = {"Authorization": f"Bearer {subprocess.check_output(command, text=True).strip()}"}
    assert anonymous_client.get("/v1/series", headers=header).status_code == 200
    assert anonymous_client.get("/dicomweb/studies", headers=header).status_code == 403
    subprocess.run([*command, "--revoke"], check=True)
    assert anonymous_client.get("/v1/series", headers=header).status_code == 401


def test_removing_last_token_keeps_authentication_required(tmp_path):
    tokens = TokenRegistry(load_settings(data_dir=tmp_path))
    assert tokens.authenticate(None).name == "local"
    secret = tokens.create("ann", "read")
    assert tokens.authenticate(secret).name == "ann" and tokens.authenticate(None) is None
    for text in ("", "ann:read:short"):
        tokens.file.write_text(text)
        assert tokens.authenticate(secret) is None and tokens.authenticate(None) is None
    with pytest.raises(BodyrangeError, match="at least 16 characters"):
        TokenRegistry(load_settings(data_dir=tmp_path))


def test_tokens_file_with_bom_and_crlf_is_parsed(tmp_path):
    (tmp_path / "tokens").write_bytes(
        "ann:read:a-secret-0123456789\r\nbob:read:b-secret-0123456789".encode("utf-8-sig")
    )
    secret = TokenRegistry(settings := load_settings(data_dir=tmp_path)).create("cy", "read")
    secrets = ["a-secret-0123456789", "b-secret-0123456789", secret]
    assert [TokenRegistry(settings).authenticate(token_secret).name for token_secret in secrets] == [
        "ann",
        "bob",
        "cy",
    ]


def test_audit_trail_records_principal_of_each_action(service, make_small_zip):
    uid = service.label(make_small_zip())["series"][0]["series_uid"]
    service.http.get(f"/v1/series/{uid}/dicom", headers=build_auth_header("read")).raise_for_status()
    service.http.delete(f"/v1/series/{uid}").raise_for_status()
    newest = service.http.get("/v1/audit", params={"series_uid": uid, "limit": 1}).json()
    older = service.http.get(newest["next"].removeprefix(PUBLIC_URL).replace("limit=1", "limit=3")).json()
    entries = [(entry["who"], entry["action"]) for entry in newest["entries"] + older["entries"]]
    history = [("adminer", "upload"), ("bodyrange", "label"), ("reader", "retrieve"), ("adminer", "delete")]
    assert (entries, older["next"]) == (history[::-1], None)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "PACS.example:8080"}, 200),
        ({"Host": "ct.example", "Origin": "https://ct.example"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}, 200),
        ({"Host": "rebound.example"}, 400),
        ({"Host": "127.0.0.1.rebound.example"}, 400),
        ({"Host": "localhost:1@rebound.example"}, 400),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}, 403),
    ],
)
def test_host_and_origin_headers_are_checked(service, headers, status):
    assert service.http.get("/v1/series", headers=headers).status_code == status


def test_non_loopback_allows_any_host_unless_hosts_are_configured():
    def check_host(**settings):
        return SecurityMiddleware(None, load_settings(**settings), is_loopback=False)._check_headers(
            {"host": "any.example"}
        )

    assert check_host() is None and check_host(allowed_hosts="ct.example").code == "bad_host"


def test_allowed_origin_gets_cors_headers(anonymous_client):
    preflight_headers = {
        "Origin": VIEWER_ORIGIN,
        "Access-Control-Request-Method": "GET",
        "Access-Control-Request-Headers": "authorization",
    }
    assert (
        anonymous_client.options("/dicomweb/studies", headers=preflight_headers).headers[
            "access-control-allow-origin"
        ]
        == VIEWER_ORIGIN
    )
    refused = anonymous_client.get("/dicomweb/studies", headers={"Origin": VIEWER_ORIGIN})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, VIEWER_ORIGIN)
    assert "Warning" in refused.headers["access-control-expose-headers"]


def test_links_use_public_url(service):
    assert (
        service.http.post("/v1/jobs", content=b"x").headers["location"].startswith(f"{PUBLIC_URL}/v1/jobs/")
    )


def test_log_and_metrics_omit_patient_data_and_files_are_private(service, make_series):
    datasets = make_series(every=6, PatientName="Secretname^Jo", PatientID="SECRETID")
    files = {f"Secretname/{n}": builders.to_bytes(dataset) for n, dataset in enumerate(datasets)}
    job = service.label(builders.make_zip(files | {"Secretname/cut": files["Secretname/0"][:2000]}))
    service.label(builders.make_zip({"Secretname.txt": b"x"}))
    service.http.get("/dicomweb/studies", params={"PatientID": "SECRETID"}).raise_for_status()
    wait_until(lambda: job["id"] in service.read_log(), "the job's line in the log")
    assert "secret" not in (service.read_log() + service.http.get("/metrics").text).lower()
    paths = [service.data_dir, *service.data_dir.glob("*"), *service.data_dir.glob("spool-*/instances/*")]
    assert [
        path for path in paths if not path.is_symlink() and stat.S_IMODE(path.stat().st_mode) & 0o077
    ] == []


def test_thread_queue_expires_upload_but_retains_label_and_preview(make_service, make_series):
    datasets = make_series(every=6, PatientName="Brief^Jo")
    files = {str(n): builders.to_bytes(dataset) for n, dataset in enumerate(datasets)} | {
        "Brief^Jo.txt": b"x"
    }
    files["Brief^Jo.dcm"] = files.pop("3")[:-999]
    with make_service(queue="auto", env={"PATH": ""}, upload_expiry_s=2) as service:
        assert service.http.get("/readyz").json()["queue"] == "threads" and not service.list_children()
        assert "apt-get install redis-server" in service.read_log()
        job = service.label(builders.make_zip(files))
        service.http.get("/dicomweb/studies")
        url = f"/v1/series/{datasets[0].SeriesInstanceUID}"
        wait_until(
            lambda: not service.list_spool_files() and not service.get_job(job["id"])["skipped"], "the expiry"
        )
        assert [service.http.get(url + view).status_code for view in ("/dicom", "", "/preview.png")] == [
            410,
            200,
            200,
        ]
        (before,), (after,) = job["series"], service.get_job(job["id"])["series"]
        assert before["warnings"][0].startswith("upload/Brief^Jo.dcm is damaged")
        assert after == before | {
            "warnings": [w.replace("upload/Brief^Jo.dcm", "A file") for w in before["warnings"]],
            "patient_id": None,
            "series": before["series"] | dict.fromkeys(["description", "study_description", "date"]),
        }
        database = list(service.data_dir.glob("*.sqlite*"))
        wait_until(lambda: not any(b"Brief^Jo" in file.read_bytes() for file in database), "the name to go")


def test_mutual_tls_and_first_token_authenticate_client(make_service, program, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=localhost"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run(
        [program("openssl", "openssl"), *request.split(), *options], check=True, capture_output=True
    )
    with_certificate, anonymous = (ssl.create_default_context(cafile=cert) for _ in range(2))
    with_certificate.load_cert_chain(cert, key)

    service = make_service(
        queue="threads", workers=0, tls_cert_file=cert, tls_key_file=key, tls_client_ca_file=cert
    )
    service.arguments.append("--first-token")
    url = service.url.replace("http", "https")
    service.http = httpx.Client(base_url=url, verify=with_certificate, timeout=100, trust_env=False)
    with service:
        secret = (service.data_dir / "tokens").read_text().strip().removeprefix("admin:admin:")
        assert str(service.data_dir / "tokens") in service.read_log() and secret not in service.read_log()
        assert service.http.get("/v1/audit").status_code == 401
        assert service.http.get("/v1/audit", headers={"Authorization": f"Bearer {secret}"}).status_code == 200
        for address, context in ((service.url, with_certificate), (url, anonymous)):
            with pytest.raises(httpx.TransportError):
                httpx.get(f"{address}/healthz", verify=context, trust_env=False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"host": "0.0.0.0"}, "needs API tokens"),
        ({"max_instances": "many"}, "BODYRANGE_MAX_INSTANCES"),
        ({"tls_cert_file": __file__}, "TLS"),
        (lambda running: {"port": running.settings["port"]}, "Cannot listen on 127.0.0.1"),
        (lambda running: {"data_dir": running.data_dir}, "Another bodyrange serves"),
    ],
)
def test_startup_failure_reports_cause_without_traceback(service, make_service, settings, message):
    other = make_service(**(settings(service) if callable(settings) else settings)).launch()
    try:
        wait_until(lambda: other.process.poll() is not None or "Listening" in other.read_log(), "its verdict")
    finally:
        status = other.stop()
    assert status == 1 and message in other.read_log() and "Traceback" not in other.read_log()
    assert service.http.get("/readyz").status_code == 200
