"""DCMTK against a listener that requires TLS with a client certificate."""

import ssl
import subprocess

import pytest
from pydicom import uid
from pynetdicom import AE, evt

from bodyrange.errors import BodyrangeError
from bodyrange.pacs.connection import Destination
from bodyrange.pacs.dimse.negotiation import open_association
from tests import builders
from tests.fixtures.service import find_free_port, open_store, wait_until


@pytest.fixture(scope="module")
def key_pairs(program, tmp_path_factory):
    """The paths of a key and a self-signed certificate, by owner."""
    directory, paths = tmp_path_factory.mktemp("tls"), {}
    for name in ("service", "scanner", "stranger"):
        key, certificate = paths[name] = directory / f"{name}.key", directory / f"{name}.pem"
        request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        command = [program("openssl", "openssl"), *request.split(), "-keyout", key, "-out", certificate]
        subprocess.run(command, check=True, capture_output=True)
    return paths


@pytest.fixture(scope="module")
def store(key_pairs, tmp_path_factory):
    files = dict(
        zip(
            ("key", "cert", "client_ca", "ca"),
            (*key_pairs["service"], key_pairs["scanner"][1], key_pairs["scanner"][1]),
            strict=True,
        )
    )
    settings = {f"dicom_tls_{name}_file": path for name, path in files.items()}
    settings |= {
        "dicom_callers": "CT1",
        "dicom_readers": "CT1",
        "dicom_peers": f"dicoms://WS@127.0.0.1:{find_free_port()}",
    }
    with (
        open_store(
            tmp_path_factory.mktemp("store"), dicom_port=find_free_port(), label_wait_s=0, **settings
        ) as opened,
        opened.run_gateway(),
    ):
        yield opened


def test_c_store_and_c_move_work_over_tls(dcmtk, store, key_pairs, make_series, tmp_path):
    images, port, moved = make_series(every=20), store.settings.dicom_port, []
    tls_options = ["+tls", *key_pairs["scanner"], "+cf", key_pairs["service"][1]]
    assert (
        dcmtk("storescu", port, *builders.write_datasets(images, tmp_path), options=tls_options).returncode
        == 0
    )

    client = ssl.create_default_context(cafile=key_pairs["service"][1])
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=key_pairs["service"][1])
    server.verify_mode = ssl.CERT_REQUIRED
    for context in (client, server):
        context.load_cert_chain(*reversed(key_pairs["scanner"]))
    entity, model = AE("CT1"), "1.2.840.10008.5.1.4.1.2.2.2"
    entity.add_supported_context(uid.CTImageStorage)
    entity.add_requested_context(model)
    address = "127.0.0.1", int(store.settings.dicom_peers[0].rpartition(":")[2])
    handlers = [(evt.EVT_C_STORE, lambda event: moved.append(event.dataset.PixelData) or 0)]
    entity.start_server(address, False, ssl_context=server, evt_handlers=handlers)
    association = entity.associate("127.0.0.1", port, ae_title="BODYRANGE", tls_args=(client, "127.0.0.1"))
    identifier = builders.make_item(QueryRetrieveLevel="STUDY", StudyInstanceUID=images[0].StudyInstanceUID)
    *_, (final_status, _) = association.send_c_move(identifier, "WS", model)
    entity.shutdown()
    assert final_status.Status == 0 and sorted(moved) == sorted(image.PixelData for image in images)


@pytest.mark.parametrize("client_type", ["plain", "anonymous", "stranger"])
def test_client_without_trusted_certificate_is_rejected(dcmtk, store, key_pairs, caplog, client_type):
    options = {
        "plain": [],
        "anonymous": ["+tla", "-ic"],
        "stranger": ["+tls", *key_pairs["stranger"], "-ic"],
    }[client_type]
    assert dcmtk("echoscu", store.settings.dicom_port, options=options).returncode != 0
    wait_until(lambda: "TLS with 127.0.0.1 failed" in caplog.text, "a line in the log")
    if client_type == "stranger":
        wait_until(lambda: "self-signed certificate" in caplog.text, "the reason in the log")


def test_mismatched_key_fails_startup(key_pairs, tmp_path):
    files = {"dicom_tls_cert_file": key_pairs["service"][1], "dicom_tls_key_file": key_pairs["scanner"][0]}
    with (
        open_store(tmp_path, dicom_port=find_free_port(), dicom_callers="*", **files) as store,
        pytest.raises(BodyrangeError, match="the key must be the certificate's"),
        store.run_gateway(),
    ):
        pass


def test_ca_without_key_usage_is_accepted_in_both_directions(private_ca, tmp_path):
    port = find_free_port()
    files = {
        "dicom_tls_cert_file": private_ca.cert_file,
        "dicom_tls_key_file": private_ca.key_file,
        "dicom_tls_client_ca_file": private_ca.ca_file,
    }
    listener = Destination(url=f"dicoms://BODYRANGE@127.0.0.1:{port}", **private_ca._asdict())
    with (
        open_store(tmp_path, dicom_port=port, dicom_callers="*", **files) as store,
        store.run_gateway(),
        open_association(listener, [(uid.CTImageStorage, uid.ExplicitVRLittleEndian)]) as association,
    ):
        assert association.contexts
