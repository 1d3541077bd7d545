"""Content negotiation, frames, metadata and bulk data."""

import base64
import json
from io import BytesIO

import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.encaps import generate_frames
from pydicom.uid import ExplicitVRBigEndian, ExplicitVRLittleEndian, ImplicitVRLittleEndian, JPEG2000Lossless

from bodyrange.archive.retrieval import encoding
from bodyrange.archive.retrieval.encoding import (
    AcceptHeader,
    add_bulk_data_uris,
    read_bulk_data,
    read_json_metadata,
)
from bodyrange.concurrency import map_concurrently
from bodyrange.errors import BodyrangeError
from tests import builders

EXPLICIT_LITTLE_ENDIAN = uid.ExplicitVRLittleEndian
LOSSLESS_SYNTAXES = [
    EXPLICIT_LITTLE_ENDIAN,
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.HTJ2KLossless,
]

EXPLICIT, J2K = ExplicitVRLittleEndian, JPEG2000Lossless
ACCEPT_DICOM, ACCEPT_OCTETS = (
    f'multipart/related; type="application/{name}"' for name in ("dicom", "octet-stream")
)


@pytest.mark.parametrize("syntax", LOSSLESS_SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_lossless_syntax_yields_same_instance_frames_and_bulk_data(demo_datasets, syntax):
    slices = demo_datasets[40:43]
    dataset = builders.make_enhanced_ct(slices)
    pixels, data = dataset.PixelData, builders.to_bytes(builders.set_transfer_syntax(dataset, syntax))
    transcoded = pydicom.dcmread(encoding.transcode_to_default_syntax(BytesIO(data)))
    assert (transcoded.file_meta.TransferSyntaxUID, transcoded.SOPInstanceUID) == (
        EXPLICIT_LITTLE_ENDIAN,
        dataset.SOPInstanceUID,
    )
    assert transcoded.PixelData == pixels == read_bulk_data(BytesIO(data), "7fe00010")
    assert transcoded.PerFrameFunctionalGroupsSequence == dataset.PerFrameFunctionalGroupsSequence
    assert list(encoding.iter_encoded_frames(BytesIO(data), [3, 1], EXPLICIT_LITTLE_ENDIAN)) == [
        slices[2].PixelData,
        slices[0].PixelData,
    ]
    if syntax.is_encapsulated:
        stored_frames = list(generate_frames(dataset.PixelData, number_of_frames=3))
        assert list(encoding.iter_encoded_frames(BytesIO(data), None, syntax)) == stored_frames
    with pytest.raises(BodyrangeError, match="no frame 4"):
        list(encoding.iter_encoded_frames(BytesIO(data), [1, 4], EXPLICIT_LITTLE_ENDIAN))


def test_frames_of_colour_image_are_decoded():
    dataset = pydicom.examples.rgb_color
    expected = dataset.pixel_array.tobytes()
    dataset.compress(uid.RLELossless)
    assert list(
        encoding.iter_encoded_frames(BytesIO(builders.to_bytes(dataset)), [1], EXPLICIT_LITTLE_ENDIAN)
    ) == [expected]


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_metadata_with_invalid_values_is_valid_json_with_bulk_data_uris(demo_datasets):
    dataset = demo_datasets[0]
    dataset.update({"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Müller", "SliceLocation": "7.777"})
    dataset.IconImageSequence = [builders.make_item(), builders.make_item(ICCProfile=bytes(range(250)) * 8)]
    dataset.add_new(0x00189306, "FD", np.nan)
    dataset.add_new(0x00091001, "OB", b"\1\2")
    data = builders.to_bytes(dataset).replace(b"7.777", b"seven")
    result = json.loads(
        json.dumps(add_bulk_data_uris(read_json_metadata(BytesIO(data)), "URL"), allow_nan=False)
    )
    assert result["00100010"]["Value"] == [{"Alphabetic": "Müller"}]
    assert result["00080005"]["Value"] == ["ISO_IR 192"]
    assert base64.b64decode(result["00091001"]["InlineBinary"]) == b"\1\2"
    assert result["7FE00010"]["BulkDataURI"] == "URL/7FE00010"
    path = result["00880200"]["Value"][1]["00282000"]["BulkDataURI"].removeprefix("URL/")
    assert read_bulk_data(BytesIO(data), path) == bytes(range(250)) * 8
    for invalid_path in (
        "00880200",
        "00880200/2/00282000",
        "00880200/1",
        "x",
        "00100010/0/00100010",
        "00420011",
    ):
        with pytest.raises(BodyrangeError, match="no such value"):
            read_bulk_data(BytesIO(data), invalid_path)


def test_map_concurrently_limits_started_items():
    started = []
    for consumed_count, item in enumerate(
        map_concurrently(lambda item: started.append(item) or item, range(50), 3)
    ):
        assert item == consumed_count
        assert len(started) <= consumed_count + 3


def get_syntax_or_error_code(choose, stored_syntax):
    try:
        return choose(stored_syntax)
    except BodyrangeError as error:
        return error.code


@pytest.mark.parametrize(
    ("header", "stored_syntax", "expected"),
    [
        ("", J2K, EXPLICIT),
        (ACCEPT_DICOM, J2K, EXPLICIT),
        (f"{ACCEPT_DICOM}; transfer-syntax=*", J2K, J2K),
        (f"{ACCEPT_DICOM}; transfer-syntax=*", ImplicitVRLittleEndian, EXPLICIT),
        (f"{ACCEPT_DICOM}; transfer-syntax=*", ExplicitVRBigEndian, EXPLICIT),
        (f'Multipart/Related;type=application/dicom;transfer-syntax="{J2K}"', J2K, J2K),
        (f"{ACCEPT_DICOM}; transfer-syntax={J2K}", EXPLICIT, "not_acceptable"),
        (f"{ACCEPT_DICOM}; transfer-syntax={J2K}, {ACCEPT_DICOM}", EXPLICIT, EXPLICIT),
        (f"{ACCEPT_DICOM}; q=0.5, {ACCEPT_DICOM}; transfer-syntax=*", J2K, J2K),
        (f"{ACCEPT_DICOM}; transfer-syntax=*; q=0", J2K, "not_acceptable"),
        (
            f"{ACCEPT_DICOM}; transfer-syntax={ImplicitVRLittleEndian}",
            ImplicitVRLittleEndian,
            "not_acceptable",
        ),
    ],
)
def test_choose_instance_syntax_follows_accept_header(header, stored_syntax, expected):
    assert (
        get_syntax_or_error_code(AcceptHeader.parse(header).choose_instance_syntax, stored_syntax) == expected
    )


@pytest.mark.parametrize(
    ("header", "stored_syntax", "expected"),
    [
        ("*/*", J2K, EXPLICIT),
        ('multipart/related; type="*/*"', J2K, EXPLICIT),
        (ACCEPT_OCTETS, J2K, EXPLICIT),
        ("multipart/related; type=application/octet-stream; transfer-syntax=*", J2K, J2K),
        ('multipart/related; type="application/octet-stream; transfer-syntax=*"', J2K, J2K),
        (f"{ACCEPT_OCTETS}; transfer-syntax=*", ImplicitVRLittleEndian, EXPLICIT),
        ('multipart/related; type="image/jp2"', J2K, J2K),
        ('multipart/related; type="image/*"', J2K, J2K),
        ('multipart/related; type="image/jls"', J2K, "not_acceptable"),
        (f'multipart/related; type="image/jls", {ACCEPT_OCTETS}', J2K, EXPLICIT),
        ('multipart/related; type="image/jp2"', EXPLICIT, "not_acceptable"),
    ],
)
def test_choose_frame_syntax_follows_accept_header(header, stored_syntax, expected):
    assert get_syntax_or_error_code(AcceptHeader.parse(header).choose_frame_syntax, stored_syntax) == expected


def test_choose_instance_syntax_undecodable_is_sent_as_stored_if_accepted():
    private, dicom = "1.2.840.113619.5.2", 'multipart/related; type="application/dicom"'
    accept = AcceptHeader.parse(f"{dicom}, {dicom}; transfer-syntax=*; q=0.5")
    assert accept.choose_instance_syntax(private) == private
    assert accept.choose_instance_syntax("1.2.840.10008.1.2.4.110") == "1.2.840.10008.1.2.1"
