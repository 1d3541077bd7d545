"""Every accepted instance encoding is served by every output interface, and pydicom can parse it."""

from contextlib import closing
from dataclasses import replace
from io import BytesIO

import numpy as np
import pydicom
import pytest

from bodyrange.archive import publishing
from bodyrange.archive.retrieval.encoding import AcceptHeader
from bodyrange.archive.retrieval.service import RetrievalService
from bodyrange.io import InputFile, read_instance
from bodyrange.io.dicom_attributes import NATIVE_SYNTAXES, is_dicomweb_syntax
from bodyrange.io.dicom_json import get_json_value
from bodyrange.io.pixels import read_frames
from bodyrange.labels.schema import Label
from bodyrange.pacs.connection import Destination
from bodyrange.pacs.sender import OutgoingInstance, Sender
from bodyrange.store import labels
from tests.fixtures.service import find_free_port, open_store
from tests.input_variants import EQUIVALENT_VARIANTS, build_variant_files

EXCLUDED_FORM_KEYWORDS = ("nifti", "nrrd", "metaimage", "coronal", "sagittal", "one_uid", "copies")
FORMS = [
    name for name in sorted(EQUIVALENT_VARIANTS) if not any(word in name for word in EXCLUDED_FORM_KEYWORDS)
]
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    settings = {"dicom_port": find_free_port(), "dicom_readers": "WS", "label_wait_s": 0}
    with open_store(tmp_path_factory.mktemp("store"), **settings) as components, components.run_gateway():
        yield components


def read_stored_frames(file):
    """Return the stored values from bodyrange's reader, which tests/app/test_inputs.py verifies."""
    instance = read_instance(file)
    layout = replace(instance.layout, padding=None)
    return np.array(list(read_frames(instance.file, layout, instance.frames, 1e-3)))


def assert_valid_instance(data, originals, interface):
    """Assert that pydicom reads the enriched tags and the pixel data, and that the pixels are unchanged."""
    dataset = pydicom.dcmread(BytesIO(data))
    assert dataset.file_meta.MediaStorageSOPInstanceUID == dataset.SOPInstanceUID, interface
    assert dataset.BodyPartExamined == "CHEST" and len(dataset.PixelData) > 100, interface
    assert read_instance(data).transfer_syntax == dataset.file_meta.TransferSyntaxUID, interface
    expected = originals[dataset.SOPInstanceUID]
    assert np.array_equal(read_stored_frames(data), expected), interface
    if dataset.file_meta.TransferSyntaxUID in NATIVE_SYNTAXES:
        actual = dataset.pixel_array.reshape(expected.shape)
        assert np.array_equal(actual.astype(expected.dtype), expected), interface
    return dataset


def ingest_series(store, files):
    """Store ``files`` as a received series, label it as a chest, and return the label."""
    with store.spool.create_receive_directory() as directory:
        paths = [directory / str(number) for number in range(len(files))]
        for path, data in zip(paths, files, strict=True):
            path.write_bytes(data)
        ingest_results = store.ingestor.ingest_files(paths, "test")
    assert [item.error for item in ingest_results] == [None] * len(files)
    uids = {name: getattr(ingest_results[0].uids, name) for name in ("study_uid", "series_uid")}
    label = Label(status="located", mapping=[(0, 0.5), (999, 1)], body_part={"found": "CHEST"}, **uids)
    z_mm = {item.sop_uid: list(item.z_mm) for item in map(read_instance, files)}
    with store.write_session() as session:
        publishing.save_label(
            session,
            labels.NewLabel(label, z_mm, patient=read_instance(files[0]).patient),
            "stored",
            store.settings,
        )
    return label


@pytest.mark.parametrize("form", FORMS)
def test_every_output_interface_preserves_pixels(form, store, orthanc, dcmtk, make_series, tmp_path):
    files = list(build_variant_files(EQUIVALENT_VARIANTS[form], make_series(every=30)[:2]).values())
    originals = {read_instance(data).sop_uid: read_stored_frames(data) for data in files}
    label = ingest_series(store, files)

    with closing(RetrievalService(store)) as retrieval_service:
        view = retrieval_service.resolve_series(label.study_uid, label.series_uid, None)
        for accept in ("*/*", "*/*; transfer-syntax=*"):
            for _, syntax, chunks in view.iter_files(AcceptHeader.parse(accept)):
                dataset = assert_valid_instance(b"".join(chunks), originals, f"WADO-RS {accept}")
                assert dataset.file_meta.TransferSyntaxUID == syntax and is_dicomweb_syntax(syntax)
        for _, _, chunks in view.iter_files(AcceptHeader.parse("*/*")):
            dataset = pydicom.dcmread(BytesIO(b"".join(chunks)))
            instance_view = view.select_instances(dataset.SOPInstanceUID)
            ((_, frame),), (metadata,) = (
                instance_view.iter_frames([1], AcceptHeader.parse("*/*")),
                instance_view.iter_metadata(""),
            )
            assert (
                len(frame) == dataset.Rows * dataset.Columns * get_json_value(metadata, "BitsAllocated") // 8
            )
            assert (
                dataset.PixelData.startswith(frame)
                and get_json_value(metadata, "BodyPartExamined") == "CHEST"
            )
        as_stored = [b"".join(chunks) for _, _, chunks in view.iter_files(None)]

    for data in as_stored:
        assert_valid_instance(data, originals, "zip")
    for url in (orthanc.dicomweb_url, f"dicom://ORTHANC@127.0.0.1:{orthanc.dicom_port}"):
        orthanc.clear()
        with closing(Sender(Destination(url=url))) as sender:
            assert sender.send([*map(OutgoingInstance.from_bytes, as_stored)]).accepted == originals.keys(), (
                url
            )
        assert len(
            [
                assert_valid_instance(data, originals, url)
                for data in orthanc.download_series(label.series_uid)
            ]
        ) == len(files)

    getscu_options = [
        "-S",
        "-od",
        tmp_path,
        "-k",
        "QueryRetrieveLevel=STUDY",
        "-k",
        f"StudyInstanceUID={label.study_uid}",
    ]
    assert dcmtk("getscu", store.settings.dicom_port, options=getscu_options, calling="WS").returncode == 0
    assert len(
        [assert_valid_instance(path.read_bytes(), originals, "C-GET") for path in tmp_path.iterdir()]
    ) == len(files)
    for data in files:
        assert_valid_instance(
            b"".join(view.enricher.enrich_stream([InputFile.from_source(data).read_bytes()])),
            originals,
            "a folder",
        )
