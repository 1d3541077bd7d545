"""Detection of damage that decoders do not report, or in slices that labelling does not need."""

import numpy as np
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate, generate_frames

from bodyrange.io import InputFile, find_series
from tests import builders

JPEG_FAMILY = (uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless, uid.HTJ2KLossless)


def read_volume(contents, step_mm=4.0):
    data = [content if isinstance(content, bytes) else builders.to_bytes(content) for content in contents]
    (series,) = find_series([InputFile(f"IM{n}", data=content) for n, content in enumerate(data)]).series
    return series.read(step_mm)


def insert_garbage(frame):
    third = len(frame) // 3
    return frame[:third] + np.random.default_rng(0).bytes(third) + frame[2 * third :]


def truncate_frame(frame):
    return frame[: len(frame) * 3 // 4]


def truncate_with_end_marker(frame):
    return truncate_frame(frame) + b"\xff\xd9"


@pytest.mark.parametrize(
    ("syntax", "damage", "step_mm"),
    [
        *((syntax, insert_garbage, step_mm) for syntax in JPEG_FAMILY for step_mm in (4, 500)),
        (uid.RLELossless, truncate_frame, 500),
        (uid.JPEG2000Lossless, truncate_with_end_marker, 500),
        (uid.JPEGLosslessSV1, truncate_with_end_marker, 4),
    ],
)
def test_corrupt_frame_is_reported_even_if_not_decoded(syntax, damage, step_mm, make_series):
    datasets = [builders.set_transfer_syntax(dataset, syntax) for dataset in make_series(every=20)]
    assert read_volume(datasets, step_mm)[1] == []
    (frame,) = generate_frames(datasets[1].PixelData, number_of_frames=1)
    datasets[1].PixelData = encapsulate([damage(frame)])
    assert [warning[:14] for warning in read_volume(datasets, step_mm)[1]] == ["IM1 is damaged"]


@pytest.mark.parametrize("content", [b"", bytes(5000)], ids=["emptied", "wiped"])
def test_non_dicom_file_is_reported_only_if_series_has_gap(content, make_series):
    datasets = make_series(every=8)
    assert read_volume([*datasets, content])[1] == []
    datasets[3] = content
    assert read_volume(datasets)[1][0].startswith("IM3 is damaged")


def test_regular_gaps_warn_unless_phases_are_interleaved(make_series):
    datasets = make_series(every=4)
    for number, dataset in enumerate(datasets):
        dataset.AcquisitionNumber = number % 3
    del datasets[2::3]
    assert read_volume(datasets)[1] == []
    for dataset in datasets:
        dataset.AcquisitionNumber = 1
    assert read_volume(datasets)[1][0].startswith("Slices are missing")


def test_signed_12_bit_jpeg2000_declared_unsigned_keeps_negative_values(make_series):
    (dataset,) = make_series(every=99)
    values = builders.get_hu_values(dataset).clip(-1024, 2047).astype(np.int16)
    builders.set_stored_values(dataset, values, BitsStored=12, RescaleIntercept=0, RescaleSlope=1)
    expected, _ = read_volume([dataset])
    builders.set_transfer_syntax(dataset, uid.JPEG2000Lossless).PixelRepresentation = 0
    assert np.array_equal(read_volume([dataset])[0].hu, expected.hu)
