"""Modifications by research tools and anonymisers are corrected or reported."""

import hashlib

import numpy as np
import pytest
from pydicom import uid
from scipy import ndimage

from bodyrange.io import InputFile, find_series
from tests import builders

pytestmark = pytest.mark.filterwarnings("ignore:Invalid value for VR UI")


@pytest.fixture(scope="module")
def chest(demo_volume):
    return demo_volume.select_slices(slice(60, 110, 2))


def read_as_nifti(volume, values):
    image = builders.make_nifti_image(volume)
    image = type(image)(values.astype(np.int32).T, image.affine)
    volume, warnings = find_series([InputFile("ct", data=image.to_bytes())]).series[0].read()
    return volume.hu, {warning.code: warning for warning in warnings}


def find_in_datasets(datasets):
    return find_series(
        [InputFile(f"ct/{n}", data=builders.to_bytes(item)) for n, item in enumerate(datasets)]
    )


def mask_outside_circle(hu):
    y, x = np.indices(hu.shape[1:]) - np.array(hu.shape[1:])[:, None, None] / 2
    return np.broadcast_to(np.hypot(y, x) > hu.shape[1] / 2, hu.shape)


def mask_outside_body(hu):
    return ~np.array([ndimage.binary_fill_holes(image > -500) for image in hu])


def mask_band(hu):
    return np.broadcast_to(np.arange(hu.shape[1])[:, None] < 20, hu.shape)


def mask_box(hu):
    inside = np.zeros(hu.shape, bool)
    inside[:, 6:30, 8:60] = True
    return inside


@pytest.mark.parametrize("padding", [None, -2000, -1024])
@pytest.mark.parametrize("offset", [1024, -1024, 2048, 32768, 500])
def test_offset_is_corrected_and_reported(chest, offset, padding):
    values, outside = chest.hu.astype(np.int32) + offset, mask_outside_circle(chest.hu)
    if padding:
        values[outside] = padding + min(offset, 0)
    hu, warnings = read_as_nifti(chest, values)
    assert warnings.keys() == {"offset"} and ("above" if offset > 0 else "below") in warnings["offset"]
    assert np.abs(hu - chest.hu)[~outside].max() <= (0 if offset % 1024 == 0 else 20)


@pytest.mark.parametrize("fill", [0, -300, 255, 4000])
@pytest.mark.parametrize("region", [mask_outside_circle, mask_outside_body, mask_band, mask_box])
def test_fill_value_becomes_air_and_body_is_unchanged(chest, region, fill):
    filled = region(chest.hu)
    hu, warnings = read_as_nifti(chest, np.where(filled, fill, chest.hu))
    assert warnings.keys() == {"fill"}
    assert (hu != np.where(filled, -1000, chest.hu)).mean() < 0.001


@pytest.mark.parametrize(
    ("window", "expected_text"),
    [
        ((-160, 240), "below -160 HU or above 240 HU"),
        ((-500, 1500), "below -500 HU."),
        ((-1350, 150), "above 150"),
    ],
)
def test_clipping_window_is_reported(chest, window, expected_text):
    hu, warnings = read_as_nifti(chest, chest.hu.clip(*window))
    assert warnings.keys() == {"clipped"} and expected_text in warnings["clipped"]
    assert hu.min() == -1000


@pytest.mark.parametrize("project", [ndimage.maximum_filter1d, ndimage.minimum_filter1d])
def test_sliding_projection_is_detected_from_pixels(chest, project):
    assert read_as_nifti(chest, project(chest.hu, 3, axis=0))[1].keys() == {"projection"}


VALID_VARIANTS = {
    "padded": lambda hu: np.where(mask_outside_circle(hu), -3024, hu),
    "a narrow field": lambda hu: hu[:, 60:130, 70:140],
    "a wide window": lambda hu: hu.clip(-1000, 1000),
    "rounded": lambda hu: hu // 16 * 16,
    "slices repeated": lambda hu: hu[::2].repeat(2, axis=0),
}


@pytest.mark.parametrize("variant", VALID_VARIANTS)
def test_valid_values_are_unchanged(chest, variant):
    values = VALID_VARIANTS[variant](chest.hu)
    hu, warnings = read_as_nifti(chest, values)
    assert warnings == {} and np.array_equal(hu, values.clip(-1000, 3000))


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_modality_lut_replaces_rescale(make_series, is_wrapped):
    datasets = make_series(every=8)
    expected, _ = find_in_datasets(datasets).series[0].read()
    table = (4095 - np.arange(4096) - 1024 * is_wrapped).astype("<i2")
    for dataset in datasets:
        builders.set_stored_values(dataset, (4095 - 1024 - builders.get_hu_values(dataset)).astype(np.uint16))
        del dataset.RescaleSlope, dataset.RescaleIntercept
        dataset.ModalityLUTSequence = [builders.make_item(ModalityLUTType="HU")]
        dataset.ModalityLUTSequence[0].add_new("LUTDescriptor", "US", [4096, 0, 16])
        dataset.ModalityLUTSequence[0].add_new("LUTData", "OW", table.tobytes())
    assert np.array_equal(find_in_datasets(datasets).series[0].read()[0].hu, expected.hu)


@pytest.mark.parametrize(
    ("units", "is_rejected"),
    [
        (units, False)
        for units in ("US", "hu", "H.U.", "Hounsfield Unit", "CT", "UNSPECIFIED", "N/A", "normalized")
    ]
    + [(units, True) for units in ("MGML", "mg/cm3", "100ug/cm3", "Z_EFF", "EFFECTIVE Z", "ED", "OD", "%")],
)
def test_only_known_non_hu_rescale_types_are_rejected(make_series, units, is_rejected):
    (series,) = find_in_datasets(make_series(every=99, RescaleType=units)).series
    assert bool(series.unsupported_reason) == is_rejected


@pytest.mark.parametrize("digest", [hashlib.md5, hashlib.sha256])
def test_digest_is_accepted_as_uid(make_series, digest):
    datasets = make_series(every=20)
    for dataset in datasets:
        for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"):
            dataset[keyword].value = digest(dataset[keyword].value.encode()).hexdigest()
    (series,) = find_in_datasets(datasets).series
    assert (series.series_uid, len(series.instances)) == (datasets[0].SeriesInstanceUID, len(datasets))


@pytest.mark.parametrize("text", ["SMITH_JOHN", "Smith-John-19700101", "1.2.3.smith"])
def test_patient_name_is_rejected_as_uid(make_series, text):
    result = find_in_datasets(make_series(every=20, SeriesInstanceUID=text))
    assert result.series == [] and {item.reason for item in result.skipped} == {
        "its SeriesInstanceUID is not a UID"
    }


@pytest.mark.parametrize("replaced_keywords", [(), ("StudyInstanceUID", "FrameOfReferenceUID")])
def test_slices_with_separate_series_uids_are_merged(make_series, replaced_keywords):
    datasets = make_series(every=2)[:6]
    for dataset in datasets:
        dataset.update({keyword: uid.generate_uid() for keyword in ("SeriesInstanceUID", *replaced_keywords)})
    (series,) = find_in_datasets(datasets).series
    assert [warning.code for warning in series.read()[1]] == ["series_uid_per_slice"]
    assert len(series.instances) == 6


@pytest.mark.parametrize("difference", ["patients", "levels", "places"])
def test_single_slices_of_different_scans_are_not_merged(make_series, difference):
    datasets = make_series(every=2)[:5]
    for number, dataset in enumerate(datasets):
        dataset.SeriesInstanceUID = uid.generate_uid()
        if difference == "patients":
            dataset.PatientID = str(number)
        else:
            dataset.ImagePositionPatient[2 if difference == "levels" else 0] += 2 * number**2
    assert len(find_in_datasets(datasets).series) == 5
