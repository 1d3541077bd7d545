"""Unusual instances reach the PACS, and one that is too large to inflate is refused."""

import struct
import tracemalloc
import zlib
from contextlib import closing
from io import BytesIO

import pydicom
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from bodyrange.archive import ownership
from bodyrange.errors import TooLargeError
from bodyrange.io import transcoding
from bodyrange.io.dicom_writer import encode_file_meta
from bodyrange.pacs.connection import Destination
from bodyrange.pacs.sender import OutgoingInstance, Sender
from bodyrange.settings import Settings
from tests import builders
from tests.archive.test_ingest import ingest_items
from tests.workers.outbox.driver import receive_instances, wait_for_copies


def encode_with_odd_length(dataset, location):
    """Encode ``dataset`` with one value of odd length."""
    if location == "second fragment":
        dataset.file_meta.TransferSyntaxUID = uid.JPEGLosslessSV1
        dataset.PixelData = encapsulate([b"\xff\xd8\xff\xc3" + b"even"], fragments_per_frame=2, has_bot=False)
        dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
        return builders.to_bytes(dataset).replace(b"\4\0\0\0even", b"\3\0\0\0odd")
    if location == "implicit header":
        builders.set_transfer_syntax(dataset, uid.ImplicitVRLittleEndian)
    dataset.ImageComments = "odd"
    padding = b"\0\0" if location == "implicit header" else b""
    return builders.to_bytes(dataset).replace(b"\4\0" + padding + b"odd ", b"\3\0" + padding + b"odd")


@pytest.mark.parametrize("location", ["explicit header", "implicit header", "second fragment"])
def test_value_of_odd_length_is_accepted_by_dcmtk(orthanc, make_series, location):
    dataset = make_series(every=99)[0]
    assert len(file := encode_with_odd_length(dataset, location)) % 2
    settings = Settings(forward_to=f"ORTHANC@127.0.0.1:{orthanc.dicom_port}")
    with closing(Sender(Destination.from_forward_settings(settings))) as sender:
        assert sender.send([OutgoingInstance.from_bytes(file)]).accepted == {dataset.SOPInstanceUID}
    (copy,) = (pydicom.dcmread(BytesIO(data)) for data in orthanc.download_series(dataset.SeriesInstanceUID))
    assert copy.get("ImageComments") == dataset.get("ImageComments")
    assert copy.PixelData == dataset.PixelData or location == "second fragment"


@pytest.mark.filterwarnings("ignore:Invalid value")
@pytest.mark.parametrize(
    "tags",
    [
        {"Rows": 2, "Columns": 4400, "PixelSpacing": [1, 1], "PixelData": bytes(17600)},
        {"SOPInstanceUID": "1.2.3.", "SeriesInstanceUID": "1.2.4.", "StudyInstanceUID": "1.2.5."},
    ],
    ids=["4400 pixels wide", "UID ends in a dot"],
)
def test_instance_beyond_limits_of_labeller_is_forwarded(new_store, faulty_pacs, make_series, tags):
    store, datasets = new_store(forward_wait_s=0), make_series(every=99, **tags)[:1]
    receive_instances(store, datasets)
    with store.run_gateway():
        assert wait_for_copies(faulty_pacs, datasets)[0].PixelData == datasets[0].PixelData


def test_corrected_study_uid_is_forwarded_and_listed(new_store, faulty_pacs, make_series):
    store, chest = new_store(forward_wait_s=0), make_series(every=40)
    receive_instances(store, chest)
    moved = [builders.copy_instance(chest[0], StudyInstanceUID="1.2.3", SOPInstanceUID="1.2.3.4")]
    receive_instances(store, moved)
    with store.run_gateway():
        assert wait_for_copies(faulty_pacs, moved)[0].StudyInstanceUID == "1.2.3"
    with store.read_session() as session:
        assert [conflict.study_uid for conflict in ownership.list_conflicts(session)] == ["1.2.3"]


def test_deflated_instance_over_limit_is_refused_in_constant_memory(store, make_series):
    dataset, pixel_bytes = make_series(every=99)[0], 128 << 20
    del dataset.PixelData
    compressor = zlib.compressobj(1, wbits=-zlib.MAX_WBITS)
    header = b"".join(transcoding.strip_file_meta(iter([builders.to_bytes(dataset)])))
    chunks = [header + b"\xe0\x7f\x10\0OW\0\0" + struct.pack("<I", pixel_bytes), *[bytes(1 << 20)] * 128]
    file = encode_file_meta(dataset.SOPClassUID, dataset.SOPInstanceUID, uid.DeflatedExplicitVRLittleEndian)
    file += b"".join(map(compressor.compress, chunks)) + compressor.flush()
    tracemalloc.start()
    try:
        assert ingest_items(store, file) == ["too_large"]
        with pytest.raises(TooLargeError):
            transcoding.transcode_instance(file)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 16 << 20
    deflated = builders.set_transfer_syntax(make_series(every=99)[0], uid.DeflatedExplicitVRLittleEndian)
    assert ingest_items(store, deflated) == ["stored"]
