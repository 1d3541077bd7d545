"""The audit trail: what it records, how it is searched, its retention and its export to syslog."""

import json
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from sqlalchemy import select, text

from bodyrange.errors import BodyrangeError
from bodyrange.store.monitoring import MAX_FAILURES_PER_MINUTE, write_audit_entry
from bodyrange.store.tables import AuditEntry
from bodyrange.workers.audit import delete_expired_audit_entries, export_audit_entries
from bodyrange.workers.labelling_job import JobRunner
from tests import builders
from tests.api_client import CLIENT_ADDRESS, open_api, store_by_stow
from tests.fixtures.service import find_free_port, open_store

TOKENS = "ada:admin:ada-secret-0123456789,rex:read:rex-secret-0123456789"
REX_HEADERS = {"Authorization": "Bearer rex-secret-0123456789"}


@pytest.fixture(params=["sqlite", "postgresql"])
def client(request, tmp_path):
    url = request.getfixturevalue("make_postgresql_url")() if request.param == "postgresql" else None
    listener = {"dicom_port": find_free_port(), "dicom_readers": "WS1"}
    with open_api(tmp_path, tokens=TOKENS, database_url=url, **listener) as api_client:
        api_client.headers["Authorization"] = "Bearer ada-secret-0123456789"
        yield api_client


def list_entries(client, **query):
    entries = client.get("/v1/audit", params=query).raise_for_status().json()["entries"]
    return [(entry["who"], entry["address"], entry["action"]) for entry in reversed(entries)]


def write_entries(store, *names):
    for name in names:
        write_audit_entry(store.database, name, "search", None, ["SECRET-1"])


def test_patient_history_outlives_series_and_stores_no_id(client, make_series, dcmtk):
    images, other_images = (make_series(every=30, Modality="OT", PatientID=f"SECRET-{n}") for n in (1, 2))
    series_url = f"/v1/series/{images[0].SeriesInstanceUID}"
    job = client.post("/v1/jobs", content=builders.make_zip(images)).json()
    JobRunner("worker", client.store).run(job["id"])
    store_by_stow(client, *map(builders.to_bytes, other_images)).raise_for_status()
    for path in (
        "/v1/series",
        "/v1/studies",
        "/v1/series?format=csv",
        "/v1/series?patient_id=SECRET-3",
        "/dicomweb/studies?PatientID=SECRET-2",
        f"/dicomweb/studies/{images[0].StudyInstanceUID}/series",
        f"{series_url}/dicom",
    ):
        client.get(path, headers=REX_HEADERS).raise_for_status()
    keys = ["-S", "-k", "QueryRetrieveLevel=STUDY", "-k", "PatientID=SECRET*"]
    assert dcmtk("findscu", client.store.settings.dicom_port, options=keys, calling="WS1").returncode == 0
    client.delete(series_url).raise_for_status()

    find_entry = ("dicom:WS1", "127.0.0.1", "c_find")
    assert list_entries(client, patient_id="SECRET-1") == [
        ("ada", CLIENT_ADDRESS, "upload"),
        ("bodyrange", None, "label"),
        *(("rex", CLIENT_ADDRESS, action) for action in ("search", "search", "export", "qido", "retrieve")),
        find_entry,
        ("ada", CLIENT_ADDRESS, "delete"),
    ]
    assert list_entries(client, patient_id="SECRET-2") == [
        ("ada", CLIENT_ADDRESS, "receive"),
        ("rex", CLIENT_ADDRESS, "qido"),
        find_entry,
    ]
    assert list_entries(client, patient_id="SECRET-3") == [("rex", CLIENT_ADDRESS, "search")]
    assert list_entries(client, who="WS1") == [find_entry]
    assert len(list_entries(client, action="audit_search")) == 3
    with client.store.read_session() as session:
        rows = str(session.execute(text("SELECT * FROM audit")).all())
    assert "SECRET" not in rows and "0 series, by patient_id" in rows and "2 studies, by PatientID" in rows


def test_failures_are_audited_up_to_limit_and_found_by_time(client, dcmtk):
    client.get("/v1/series", headers={"Authorization": ""})  # No credential, so no attempt to sign in.
    client.delete("/v1/series/1", headers=REX_HEADERS)
    dcmtk("echoscu", client.store.settings.dicom_port, calling="CT9")
    now = datetime.now(UTC).isoformat()
    for _ in range(MAX_FAILURES_PER_MINUTE + 5):
        assert client.get("/v1/series", headers={"Authorization": "Bearer wrong"}).status_code == 401
    earlier = [("rex", CLIENT_ADDRESS, "denied"), ("dicom:CT9", "127.0.0.1", "sign_in_failed")]
    assert list_entries(client, until=now) == earlier
    assert (
        list_entries(client, since=now)
        == [("unknown", CLIENT_ADDRESS, "sign_in_failed")] * MAX_FAILURES_PER_MINUTE
    )


@pytest.mark.parametrize("scheme", ["tcp", "tls"])
def test_syslog_gets_each_entry_once_after_outage_and_retention_waits_for_it(tmp_path, private_ca, scheme):
    def receive_names(listener):
        connection = listener.accept()[0]
        if scheme == "tls":
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(private_ca.cert_file, private_ca.key_file)
            connection = context.wrap_socket(connection, server_side=True)
        with connection, connection.makefile("rb") as stream:
            data, names = stream.read(), []
        while data:
            length, _, data = data.partition(b" ")
            message, data = data[: int(length)], data[int(length) :]
            assert message.startswith(b"<85>1 ") and b"SECRET" not in message
            names.append(json.loads(message.split(b" ", 7)[7])["who"])
        return names

    def list_retained_names():
        time.sleep(0.002)
        delete_expired_audit_entries(store)
        with store.read_session() as session:
            return session.scalars(select(AuditEntry.principal).order_by(AuditEntry.id)).all()

    port = find_free_port()
    settings = {
        "audit_syslog_url": f"{scheme}://127.0.0.1:{port}",
        "audit_syslog_ca_file": private_ca.ca_file,
    }
    with open_store(tmp_path, audit_retention_s=0.001, **settings) as store, ThreadPoolExecutor() as pool:
        write_entries(store, "ann")
        with pytest.raises(BodyrangeError, match="Cannot send the audit trail"):
            export_audit_entries(store)
        with socket.create_server(("127.0.0.1", port)) as listener:
            listener.settimeout(30)
            for new_names, expected in ((["bø\nb"], ["ann", "bø\nb"]), (["cy"], ["cy"])):
                write_entries(store, *new_names)
                assert list_retained_names() == expected
                received = pool.submit(receive_names, listener)
                export_audit_entries(store)
                assert received.result() == expected


def test_retention_keeps_recent_entries(tmp_path):
    with open_store(tmp_path, audit_retention_s=3600) as store:
        write_entries(store, "old", "recent", "newest")
        with store.write_session() as session:
            session.execute(text("UPDATE audit SET at = at - 3601 WHERE who = 'old'"))
        delete_expired_audit_entries(store)
        with store.read_session() as session:
            assert set(session.scalars(select(AuditEntry.principal))) == {"recent", "newest"}
