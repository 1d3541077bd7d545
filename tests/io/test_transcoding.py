"""Transfer syntax conversion preserves values and pixels."""

import struct
import subprocess
from io import BytesIO
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from bodyrange.archive.retrieval import encoding
from bodyrange.archive.retrieval.encoding import read_json_metadata
from bodyrange.errors import BodyrangeError
from bodyrange.io import find_series, read_instance, transcoding
from bodyrange.io.dicom_attributes import is_dicomweb_syntax
from bodyrange.io.dicom_json import get_json_value
from tests import builders
from tests.input_variants import convert_to_signed

SAMPLES = Path(pydicom.data.__path__[0], "test_files")
EXPLICIT, IMPLICIT = uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian
DAMAGED_SAMPLES = {
    "MR_truncated.dcm",
    "rtplan_truncated.dcm",
    "no_meta.dcm",
    "JPEG2000-embedded-sequence-delimiter.dcm",
}
GE_PRIVATE = "1.2.840.113619.5.2"


def read_dataset(data):
    return pydicom.dcmread(BytesIO(data))


def get_values(dataset):
    """Return the values of all public elements except group lengths and those that describe pixels."""
    values = {}
    for element in dataset:
        if element.tag.element and element.tag.group not in (0x0028, 0x7FE0) and not element.is_private:
            values[element.tag] = [*map(get_values, element.value)] if element.VR == "SQ" else element.value
    return values


@pytest.mark.filterwarnings("ignore")
def test_transcode_pydicom_samples_preserves_values_and_pixels():
    compared, rejected = 0, set()
    for path in sorted(SAMPLES.glob("*.dcm")):
        try:
            results = [
                read_dataset(transcoding.transcode_instance(path.read_bytes(), item))
                for item in (EXPLICIT, IMPLICIT)
            ]
        except BodyrangeError:
            rejected.add(path.name)
            continue
        original = pydicom.dcmread(path, force=True)
        assert get_values(results[0]) == get_values(original), path.name
        assert results[0].get("PixelData") == results[1].get("PixelData"), path.name
        try:
            expected = original.pixel_array
        except Exception:  # It has no pixels, or pydicom has no decoder for them.
            continue
        assert np.array_equal(results[0].pixel_array, expected) or _is_nearly_equal(results[0], expected), (
            path.name
        )
        compared += 1
    assert compared > 45 and rejected <= DAMAGED_SAMPLES


def _is_nearly_equal(result, expected):
    """Allow for the rounding differences between two lossy JPEG decoders."""
    return (
        result.LossyImageCompression == "01" and np.abs(result.pixel_array - expected.astype(int)).max() <= 3
    )


@pytest.mark.parametrize(
    "command", ["dcmcjpls", "dcmcjpls +in", "dcmcjpeg", "dcmcjpeg +eb", "dcmcjpeg +eb +cr", "dcmcrle"]
)
def test_decoded_colour_frames_match_their_metadata(program, tmp_path, command):
    original, (name, *options) = pydicom.examples.rgb_color, command.split()
    subprocess.run([program(name, "dcmtk"), *options, original.filename, tmp_path / "file"], check=True)
    data = (tmp_path / "file").read_bytes()
    json_metadata, (frame,) = (
        read_json_metadata(BytesIO(data)),
        encoding.iter_encoded_frames(BytesIO(data), [1], EXPLICIT),
    )
    transcoded = read_dataset(transcoding.transcode_instance(data))
    assert (
        get_json_value(json_metadata, "PhotometricInterpretation")
        == transcoded.PhotometricInterpretation
        == "RGB"
    )
    assert get_json_value(json_metadata, "PlanarConfiguration") == transcoded.PlanarConfiguration == 0
    assert frame == transcoded.PixelData
    assert np.abs(transcoded.pixel_array - original.pixel_array.astype(int)).mean() <= (
        6 if "+eb" in options else 0
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("syntax", [IMPLICIT, uid.ExplicitVRBigEndian, uid.JPEGLosslessSV1])
def test_transcode_preserves_bytes_of_invalid_values(make_series, syntax):
    (image,) = make_series(every=100, SpecificCharacterSet="ISO_IR 13")
    pixels, text = image.PixelData, "ｷｮｳﾌﾞ CT".encode("shift_jis")
    image.update({"SeriesDescription": text, "RevolutionTime": 0.5, "SliceLocation": "7.7777"})
    byte_order = ">" if syntax == uid.ExplicitVRBigEndian else "<"
    valid_header, invalid_header = (
        struct.pack(byte_order + "HHI", 0x18, 0x9305, size)
        if syntax == IMPLICIT
        else struct.pack(byte_order + "HH2sH", 0x18, 0x9305, b"FD", size)
        for size in (8, 6)
    )
    data = builders.to_bytes(builders.set_transfer_syntax(image, syntax)).replace(b"7.7777", b"seven!")
    data = data.replace(valid_header + struct.pack(byte_order + "d", 0.5), invalid_header + b"abcdef")
    result = read_dataset(transcoding.transcode_instance(data))
    raw = [
        result.get_item(keyword).value for keyword in ("SeriesDescription", "RevolutionTime", "SliceLocation")
    ]
    assert raw == [text, b"abcdef", b"seven!"] and result.PixelData == pixels
    assert get_json_value(read_json_metadata(BytesIO(data)), "SeriesDescription") == "ｷｮｳﾌﾞ CT"
    assert list(encoding.iter_encoded_frames(BytesIO(data), [1], EXPLICIT)) == [pixels]


@pytest.mark.parametrize("variant", ["12 bits", "16 bits", "signed", "container"])
def test_jpeg_xl_is_decoded(make_series, variant, tmp_path):
    datasets = make_series(every=30)
    if variant == "signed":
        for dataset in datasets:
            convert_to_signed(dataset)
    original = builders.make_enhanced_ct(datasets)
    options = {"bitspersample": 12 if variant == "12 bits" else 16, "usecontainer": variant == "container"}
    frames = [
        imagecodecs.jpegxl_encode(item.view(np.uint16), lossless=True, effort=1, **options)
        for item in builders.get_stored_values(original)
    ]
    data = builders.encode_with_syntax(
        original, "1.2.840.10008.1.2.4.110", encapsulate([*map(bytes, frames)], 2, has_bot=False)
    )
    assert read_dataset(transcoding.transcode_instance(data)).PixelData == original.PixelData
    # Cropping uses this path.
    assert read_dataset(builders.to_bytes(transcoding.load_dataset(data))).PixelData == original.PixelData
    (tmp_path / "xl").write_bytes(data)
    (tmp_path / "clean").write_bytes(builders.to_bytes(original))
    volumes = [find_series([tmp_path / name]).series[0].read()[0].hu for name in ("xl", "clean")]
    assert np.array_equal(*volumes)


@pytest.mark.parametrize(
    ("syntax", "fragments"),
    [
        (GE_PRIVATE, None),
        ("1.2.752.24.3.7.7", [b"secret"]),
        ("1.2.840.10008.1.2.4.110", [b"what"]),
        (uid.MPEG4HP41, [b"film"]),
    ],
)
def test_undecodable_syntax_is_valid_and_sent_only_as_stored(make_series, syntax, fragments):
    data = builders.encode_with_syntax(
        make_series(every=100)[0], syntax, fragments and encapsulate(fragments)
    )
    instance = read_instance(data)
    assert (instance.transfer_syntax, instance.frames) == (
        syntax,
        (),
    ) and "cannot decode" in instance.unusable_reason
    assert transcoding.load_dataset(data).SOPInstanceUID == instance.sop_uid
    sent_syntax, chunks = transcoding.prepare_for_sending([data], is_dicomweb_syntax)
    assert (sent_syntax, b"".join(chunks)) == (syntax, data)
    with pytest.raises(BodyrangeError, match="cannot be decoded"):
        transcoding.prepare_for_sending([data], lambda item: item == EXPLICIT)


def test_transcode_decompresses_icon(make_series):
    (image,) = make_series(every=100)
    values = np.arange(64, dtype=np.uint8).reshape(8, 8)
    icon = builders.make_item(
        Rows=8, Columns=8, BitsAllocated=8, BitsStored=8, SamplesPerPixel=1, PixelRepresentation=0
    )
    icon.add_new("PixelData", "OB", encapsulate([bytes(imagecodecs.jpegls_encode(values))]))
    icon["PixelData"].is_undefined_length = True
    image.IconImageSequence = [icon]
    result = read_dataset(
        transcoding.transcode_instance(
            builders.to_bytes(builders.set_transfer_syntax(image, uid.JPEGLSLossless))
        )
    )
    assert result.IconImageSequence[0].PixelData == values.tobytes()


def test_valid_file_is_sent_unchanged_and_invalid_item_is_repaired(make_series):
    (image,) = make_series(
        every=100, ProcedureCodeSequence=[builders.make_item(CodeValue="12", CodeMeaning="Scan")]
    )
    valid = builders.to_bytes(image)
    nonconformant = valid.replace(b"LO\4\0Scan", b"\4\0\0\0Scan")
    assert nonconformant != valid
    for data in (valid, nonconformant):
        assert (
            b"".join(transcoding.prepare_for_sending([data[:300], data[300:]], is_dicomweb_syntax)[1])
            == valid
        )
