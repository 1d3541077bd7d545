import hashlib
import hmac
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from bodyrange.archive import publishing
from bodyrange.errors import BodyrangeError
from bodyrange.labels.schema import Label
from bodyrange.settings import load_settings
from bodyrange.store import labels
from tests.fixtures.service import open_store, wait_until
from tests.workers.outbox.driver import get_pending_deliveries, publish_test_label, receive_instances


class WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        status = self.server.status
        self.server.posts.append((status, self.headers, self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    with HTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        server.status, server.posts = 204, []
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


@pytest.fixture
def store(receiver, tmp_path):
    url = f"http://127.0.0.1:{receiver.server_port}/labels"
    with open_store(tmp_path, webhook_url=url, webhook_secret="s3cret", retry_s=0.05, quiet_s=0) as opened:
        yield opened


def publish_unsupported_label(store, reason):
    label = Label(study_uid="1.2", series_uid="1.2.3", status="unsupported", reason=reason)
    with store.write_session() as session:
        publishing.save_label(session, labels.NewLabel(label, {}), "upload", store.settings)


def get_pending_events(store):
    return get_pending_deliveries(store, "webhook")


def test_label_is_posted_once_with_signature(store, receiver):
    with store.run_gateway(), store.run_gateway():
        publish_unsupported_label(store, "Ünsupported")
        wait_until(lambda: not get_pending_events(store))
    ((_, headers, body),) = receiver.posts
    signed = headers["Bodyrange-Timestamp"].encode() + b"." + body
    assert (
        headers["Bodyrange-Signature"] == "sha256=" + hmac.new(b"s3cret", signed, hashlib.sha256).hexdigest()
    )
    assert json.loads(body)["label"]["reason"] == "Ünsupported"


@pytest.mark.parametrize("allowed", [False, True])
def test_event_contains_patient_data_only_if_enabled(store, receiver, allowed):
    store.configure(store.settings.model_copy(update={"webhook_identity": allowed}))
    metadata = {
        "description": "secret",
        "study_description": "secret",
        "file_name": "secret",
        "date": "1987-06-05",
    }
    label = Label(
        series_uid="1.2.3", status="unsupported", patient_id="secret", accession="secret", series=metadata
    )
    with store.run_gateway():
        with store.write_session() as session:
            publishing.save_label(session, labels.NewLabel(label, {}), "upload", store.settings)
        ((_, _, body),) = wait_until(lambda: receiver.posts)
    assert (body.count(b"secret"), b"1987" in body) == ((5, True) if allowed else (0, False))


@pytest.mark.parametrize("status", [307, 500])
def test_event_is_retried_after_restart_with_latest_label(store, receiver, status):
    receiver.status = status
    with store.run_gateway():
        publish_unsupported_label(store, "first")
        wait_until(lambda: len(receiver.posts) > 1, "a retry")
    publish_unsupported_label(store, "second")
    receiver.status = 200
    with store.run_gateway():
        wait_until(lambda: not get_pending_events(store))
    first, retry, *_, accepted = (json.loads(body) for _, _, body in receiver.posts)
    assert first == retry and accepted["id"] != first["id"] and accepted["label"]["reason"] == "second"


@pytest.mark.parametrize("is_complete", [True, False])
def test_event_reports_finality_and_sender(store, receiver, make_series, is_complete):
    def get_events():
        return [json.loads(body) for _, _, body in receiver.posts]

    chest = make_series(every=10)
    receive_instances(store, chest, "dicom:CT1")
    store.ingestor.extend_transfer("dicom:CT1")
    with store.run_gateway():
        publish_test_label(store, chest)
        wait_until(get_events, "the first label")
        store.ingestor.finish_transfer([chest[0].SeriesInstanceUID], None if is_complete else "It broke off.")
        wait_until(lambda: len(get_events()) == 2, "the last word")
    assert [(event["final"], event["incomplete"]) for event in get_events()] == [
        (False, None),
        (True, None) if is_complete else (False, "It broke off."),
    ]
    assert {(event["source"], event["sender"]) for event in get_events()} == {("stored", "dicom:CT1")}


def test_delete_series_cancels_event(store):
    publish_unsupported_label(store, "first")
    assert get_pending_events(store)
    store.deletion.delete_series("1.2.3", "test")
    assert not get_pending_events(store)


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"webhook_url": "http://localhost/"}, "BODYRANGE_WEBHOOK_SECRET"),
        ({"dicom_port": 11112}, "BODYRANGE_DICOM_CALLERS"),
        ({"dicom_callers": "A_TITLE_THAT_IS_TOO_LONG"}, "not an AE title"),
        ({"dicom_callers": "CT1@scanner"}, "IPv4 or IPv6 network"),
        ({"forward_to": "dicomweb"}, "BODYRANGE_PACS_URL"),
        ({"forward_to": "pacs:104"}, "AE_TITLE@HOST:PORT"),
    ],
)
def test_incomplete_gateway_settings_are_rejected(settings, expected_message):
    with pytest.raises(BodyrangeError, match=expected_message):
        load_settings(**settings)
