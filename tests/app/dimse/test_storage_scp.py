"""DCMTK and pynetdicom against the in-process listener: negotiation, C-ECHO and C-STORE."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pydicom
import pytest
from pydicom import uid
from pynetdicom import AE, evt
from pynetdicom.pdu import P_DATA_TF

from bodyrange.errors import BodyrangeError
from bodyrange.pacs.connection import Destination
from bodyrange.pacs.dimse.association import C_STORE_RQ
from bodyrange.pacs.dimse.negotiation import open_association
from bodyrange.store import instances
from tests import builders
from tests.fixtures.service import find_free_port, open_store, wait_until
from tests.input_variants import encode_without_file_meta

GE_PRIVATE = "1.2.840.113619.5.2"
STORESCU_OPTIONS = {
    uid.ImplicitVRLittleEndian: "-xi",
    uid.ExplicitVRLittleEndian: "-xe",
    uid.ExplicitVRBigEndian: "-xb",
    uid.DeflatedExplicitVRLittleEndian: "-xd",
    uid.RLELossless: "-xr",
    uid.JPEGLosslessSV1: "-xs",
    uid.JPEGExtended12Bit: "-xx",
    uid.JPEGLSLossless: "-xt",
    uid.JPEG2000Lossless: "-xv",
    uid.JPEG2000: "-xw",
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    settings = {"dicom_callers": "CT1, CT 2@127.0.0.0/8, CT3@192.0.2.1", "max_request_bytes": 1 << 20}
    directory = tmp_path_factory.mktemp("listener")
    with open_store(directory, dicom_port=find_free_port(), **settings) as opened, opened.run_gateway():
        yield opened


@pytest.fixture
def port(store):
    return store.settings.dicom_port


def read_stored_instances(store, dataset):
    with store.read_session() as session:
        rows = instances.get_stored_instances(session, dataset.SeriesInstanceUID)
    return [pydicom.dcmread(store.spool.root / row.file) for row in rows]


def list_partial_files(store):
    return list(store.spool.root.glob("incoming/*/*/*"))


def request_association(port, dataset, **options):
    entity = AE("CT1")
    entity.add_requested_context(dataset.SOPClassUID, dataset.file_meta.TransferSyntaxUID)
    return entity.associate("127.0.0.1", port, ae_title="BODYRANGE", **options)


@pytest.mark.parametrize(
    ("calling", "called", "refusal"),
    [
        ("CT1", "BODYRANGE", None),
        ("CT 2", "BODYRANGE", None),
        ("CT3", "BODYRANGE", "Calling AE Title Not Recognized"),
        ("OTHER", "BODYRANGE", "Calling AE Title Not Recognized"),
        ("CT1", "PACS", "Called AE Title Not Recognized"),
    ],
)
def test_c_echo_accepts_only_configured_ae_titles(dcmtk, port, caplog, calling, called, refusal):
    result = dcmtk("echoscu", port, calling=calling, called=called)
    assert refusal in result.stderr if refusal else result.returncode == 0
    if refusal:
        wait_until(lambda: f"Rejected {calling!r}" in caplog.text, "a line in the log")


@pytest.mark.parametrize(("syntax", "proposal"), STORESCU_OPTIONS.items())
def test_c_store_preserves_transfer_syntax(dcmtk, store, port, make_series, tmp_path, syntax, proposal):
    (path,) = builders.write_datasets(
        [builders.set_transfer_syntax(make_series(every=100)[0], syntax)], tmp_path
    )
    assert dcmtk("storescu", port, path, options=[proposal, "-R"]).returncode == 0
    sent = pydicom.dcmread(path)
    (stored,) = read_stored_instances(store, sent)
    assert stored.file_meta.TransferSyntaxUID == syntax
    assert (stored.PixelData, stored.SOPInstanceUID) == (sent.PixelData, sent.SOPInstanceUID)


@pytest.mark.parametrize(
    ("proposed", "accepted"),
    [
        ([GE_PRIVATE, uid.ImplicitVRLittleEndian], 1),
        ([uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian, uid.ExplicitVRLittleEndian], 2),
        ([uid.JPEGExtended12Bit, uid.JPEG2000, uid.ImplicitVRLittleEndian], 2),
        ([uid.MPEG4HP41, uid.JPEGBaseline8Bit], 1),
        ([uid.JPEGLSLossless, uid.ExplicitVRLittleEndian], 0),
        ([GE_PRIVATE], 0),
    ],
)
def test_negotiation_selects_least_lossy_syntax(port, proposed, accepted):
    entity = AE("CT1")
    entity.add_requested_context(uid.CTImageStorage, proposed)
    association = entity.associate("127.0.0.1", port, ae_title="BODYRANGE")
    assert association.accepted_contexts[0].transfer_syntax == [proposed[accepted]]
    association.release()


def test_c_store_failure_omits_file_content_and_paths(store, port, make_series, caplog):
    (image,) = make_series(every=100)
    valid = encode_without_file_meta(image, uid.ExplicitVRLittleEndian)
    series_uid = image.SeriesInstanceUID.encode()
    invalid_data_sets = [
        valid.replace(series_uid, b"Smith^John 1/2/60".ljust(len(series_uid))),
        valid[:-100],
        valid.replace(b"\x20\0\x0d\0UI", b"\x20\0\x0c\0UI"),
        b"Smith^John" * 50,
        b"\x1f\x8b\x08Smith^John",
    ]
    destination = Destination(url=f"dicom://BODYRANGE@127.0.0.1:{port}", calling_ae_title="CT1")
    with open_association(destination, [(uid.CTImageStorage, uid.ExplicitVRLittleEndian)]) as association:
        responses = []
        for data in invalid_data_sets:
            association.send_request(1, C_STORE_RQ, [data], AffectedSOPInstanceUID="1.2.3")
            responses.append(association.receive_command())
    assert {response.status for response in responses} == {0xC000} and caplog.text.count(
        "was refused"
    ) == len(invalid_data_sets)
    comments = [response.get_text("ErrorComment") for response in responses]
    assert "SeriesInstanceUID is not a UID" in comments[0] and all(comments)
    assert not re.search("Smith|/", "".join([*comments, *caplog.messages]))


def test_c_store_htj2k_private_class_twice_stores_once(store, port, make_series):
    (image,) = make_series(every=100, SOPClassUID="1.2.826.0.1.3680043.8.498.1")
    association = request_association(port, builders.set_transfer_syntax(image, uid.HTJ2KLossless))
    assert [association.send_c_store(image).Status for _ in range(2)] == [0, 0]
    association.release()
    assert [dataset.PixelData for dataset in read_stored_instances(store, image)] == [image.PixelData]


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_c_store_failure_stores_nothing_and_keeps_association(store, port, make_series, monkeypatch):
    invalid, large, sent_on_full_disk, valid = make_series(every=18)
    invalid.StudyInstanceUID, large.PixelData = "../study", bytes(2 << 20)
    association = request_association(port, valid)
    statuses = [association.send_c_store(dataset).Status for dataset in (invalid, large)]
    with monkeypatch.context() as patch:
        patch.setattr(store.spool, "min_free_bytes", 1 << 60)
        statuses.append(association.send_c_store(sent_on_full_disk).Status)
    statuses.append(association.send_c_store(valid).Status)
    association.release()
    assert statuses == [0xC000, 0xA700, 0xA700, 0]
    assert [dataset.SOPInstanceUID for dataset in read_stored_instances(store, valid)] == [
        valid.SOPInstanceUID
    ]
    assert not list_partial_files(store)


def test_disconnect_during_c_store_leaves_no_file(store, port, make_series):
    (image,) = make_series(every=100, PixelData=bytes(3 << 20))
    sent = []

    def close_after_first_fragment(event):
        sent.append(isinstance(event.pdu, P_DATA_TF))
        if sum(sent) == 2:
            wait_until(lambda: list_partial_files(store), "the first fragment")
            event.assoc.dul.socket.socket.shutdown(socket.SHUT_RDWR)

    association = request_association(
        port, image, evt_handlers=[(evt.EVT_PDU_SENT, close_after_first_fragment)]
    )
    association.dimse_timeout = 1
    assert "Status" not in association.send_c_store(image)
    wait_until(lambda: not list_partial_files(store), "the partial file to be deleted")
    assert sum(sent) >= 2 and not read_stored_instances(store, image)


@pytest.mark.parametrize(
    "payload", [b"GET / HTTP/1.1\r\n\r\n", b"\x01\x00\xff\xff\xff\xff", b"\x01\0\0\0\0\1x"]
)
def test_non_dicom_connection_is_aborted(dcmtk, port, payload):
    with socket.create_connection(("127.0.0.1", port), timeout=50) as connection:
        connection.sendall(payload)
        with suppress(ConnectionResetError):
            assert connection.recv(1) == b"\x07"  # A-ABORT
    assert dcmtk("echoscu", port).returncode == 0


def test_concurrent_senders_with_different_pdu_sizes_succeed(dcmtk, store, port, make_series, tmp_path):
    chest = make_series(every=5)
    paths, sizes = builders.write_datasets(chest, tmp_path), ["4096", "16384", "131072"]

    def send_files(index):
        return dcmtk("storescu", port, *paths[index::3], options=["--max-send-pdu", sizes[index]]).returncode

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(send_files, range(3))) == [0, 0, 0]
    assert sorted(dataset.PixelData for dataset in read_stored_instances(store, chest[0])) == sorted(
        dataset.PixelData for dataset in chest
    )


def test_association_over_limit_is_rejected_as_transient(dcmtk, make_series, tmp_path):
    settings = {"dicom_port": (port := find_free_port()), "dicom_callers": "*", "dicom_max_associations": 1}
    with open_store(tmp_path, **settings) as store, store.run_gateway():
        association = request_association(port, make_series(every=100)[0])
        assert "Local Limit Exceeded" in dcmtk("echoscu", port).stderr
        association.release()
        wait_until(lambda: dcmtk("echoscu", port).returncode == 0, "a free association slot")
        association = request_association(port, make_series(every=100)[0])
    wait_until(lambda: association.is_aborted, "the stopping listener to abort the association")


def test_c_find_without_reader_permission_has_no_context(dcmtk, port):
    assert (
        "No Acceptable Presentation Contexts"
        in dcmtk("findscu", port, options=["-S", "-k", "PatientID"]).stderr
    )


def test_port_in_use_error_names_setting(store):
    with pytest.raises(BodyrangeError, match="BODYRANGE_DICOM_PORT"), store.run_gateway():
        pass
