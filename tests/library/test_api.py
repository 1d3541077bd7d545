"""The library returns the same label for every input type, and crops with correct geometry."""

import pickle
import subprocess
import sys

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid
from scipy.spatial.transform import Rotation

import bodyrange
from bodyrange.io.volume_header import VoxelGrid
from bodyrange.labels.schema import Box, Label, PartInView, Range
from tests import builders
from tests.research_formats import build_itk_image

BOX = Box(x=(-120, 40), y=(-70, 60), z=(200, 330))
LIVER_LABEL = Label(
    status="located",
    z_mm=Range(bottom=140, top=390),
    parts={"liver": PartInView(coverage="complete", z_mm=Range(bottom=190, top=340), box_mm=BOX)},
)


@pytest.fixture(scope="module")
def abdomen(demo_volume):
    return demo_volume.select_slices(slice(35, 86, 2))


@pytest.fixture(scope="module")
def path(abdomen, tmp_path_factory):
    return builders.write_nifti(abdomen, tmp_path_factory.mktemp("library") / "ct.nii")


@pytest.fixture(scope="module")
def reference_label(path):
    return bodyrange.label(path)


@pytest.fixture
def datasets(make_series):
    return make_series("abdomen", every=2)


def write_and_read(datasets, directory):
    return [pydicom.dcmread(file) for file in builders.write_datasets(datasets, directory)]


FORMS = {
    "text": lambda path, datasets, directory: str(path),
    "nibabel": lambda path, datasets, directory: nibabel.load(path),
    "nibabel reoriented": lambda path, datasets, directory: nibabel.load(path).as_reoriented(
        [[2, -1], [0, 1], [1, -1]]
    ),
    "itk": lambda path, datasets, directory: sitk.DICOMOrient(sitk.ReadImage(path), "RAI"),
    "datasets as made": lambda path, datasets, directory: datasets[::-1],
    "datasets as read": lambda path, datasets, directory: iter(write_and_read(datasets, directory)),
    "compressed": lambda path, datasets, directory: [
        builders.set_transfer_syntax(dataset, uid.JPEGLSLossless) for dataset in datasets
    ],
    "enhanced": lambda path, datasets, directory: builders.make_enhanced_ct(datasets),
    "files": lambda path, datasets, directory: builders.write_datasets(
        [*datasets, builders.make_localizer(datasets[0])], directory
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_input_type_gives_same_label_with_preview(form, path, datasets, reference_label, tmp_path):
    label = bodyrange.label(FORMS[form](path, datasets, tmp_path))
    assert (label.status, label.warnings, label.z_mm) == ("located", [], reference_label.z_mm)
    assert label.landmarks == pytest.approx(reference_label.landmarks, abs=1)
    assert pickle.loads(pickle.dumps(label))._repr_png_().startswith(b"\x89PNG")
    assert label == Label.model_validate_json(label.to_stored_json())


def test_array_starts_at_origin(abdomen, reference_label):
    label = bodyrange.label(abdomen.hu.astype(np.float64), spacing_mm=(10, 2, 2))
    assert label.landmarks["liver_top"] == pytest.approx(
        reference_label.landmarks["liver_top"] - abdomen.z_mm[0], abs=0.2
    )
    assert label.source is None


def test_text_in_datasets_is_decoded(datasets, tmp_path):
    for dataset in datasets:
        dataset.update({"SpecificCharacterSet": "ISO_IR 192", "SeriesDescription": "Bauch – spät"})
    for form in (datasets, write_and_read(datasets, tmp_path)):
        assert bodyrange.label(form).series.description == "Bauch – spät"


def test_invalid_arguments_raise_descriptive_errors(abdomen, path, tmp_path):
    with pytest.raises(TypeError, match="spacing_mm"):
        bodyrange.label(abdomen.hu)
    with pytest.raises(ValueError, match="three positive"):
        bodyrange.label(abdomen.hu, spacing_mm=(5, 0, 1))
    with pytest.raises(TypeError, match="not int"):
        bodyrange.label(3)
    with pytest.raises(bodyrange.BodyrangeError, match="not a file"):
        bodyrange.label(tmp_path / "absent")
    with pytest.raises(bodyrange.BodyrangeError, match="label_all"):
        bodyrange.label([path, builders.write_nifti(abdomen, tmp_path / "other.nii")])


def test_label_all_results_convert_to_table(path, reference_label, tmp_path):
    (tmp_path / "cut.nii").write_bytes(path.read_bytes()[:9000])
    (tmp_path / "half.zip").write_bytes(b"PK\x03\x04 and no more")
    with pytest.warns(bodyrange.BodyrangeWarning, match=r"half\.zip"):
        table = bodyrange.table(bodyrange.label_all([path, tmp_path]))
    assert table.status.tolist() == ["located", "unsupported"] and "is truncated" in table.reason[1]
    assert table.landmark_liver_top_mm[0] == reference_label.landmarks["liver_top"]
    assert table.brain_top_mm.dtype == float


def test_align_recovers_shift(abdomen, path):
    alignment = bodyrange.align(path, abdomen.hu[3:], spacing_mm=(None, (10, 2, 2)))
    assert alignment.z_mm(300) == pytest.approx(300 - abdomen.z_mm[3], abs=3)


def test_importing_starts_and_loads_nothing():
    code = "import sys, threading, bodyrange; print(sum(m.startswith(('bodyrange.', 'numpy')) for m in sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "0\n"


def assert_cropped_to_box(cropped, original, margin_mm):
    """Assert that ``cropped`` is ``BOX`` plus ``margin_mm`` of ``original``. Both are SimpleITK images."""
    corners = [
        cropped.TransformContinuousIndexToPhysicalPoint(np.subtract(index, 0.5).tolist())
        for index in ((0, 0, 0), cropped.GetSize())
    ]
    expected = np.array([BOX.x, BOX.y, BOX.z]).T + np.array([[-margin_mm], [margin_mm]])
    excess_mm = (np.sort(corners, axis=0) - expected) * [[-1], [1]]
    assert (excess_mm >= -1e-3).all() and (excess_mm <= np.array([2, 2, 10]) + 1e-3).all()
    resampled = sitk.Resample(original, cropped, interpolator=sitk.sitkNearestNeighbor)
    assert np.array_equal(sitk.GetArrayFromImage(cropped), sitk.GetArrayFromImage(resampled))


@pytest.mark.parametrize("orientation", ["LPS", "RAS", "IRP"])
def test_crop_preserves_type_and_geometry_of_images_and_masks(abdomen, orientation, tmp_path):
    original = sitk.DICOMOrient(build_itk_image(abdomen), orientation)
    mask = build_itk_image(abdomen, (abdomen.hu > 200).astype(np.uint8))
    sitk.WriteImage(original, file := tmp_path / "ct.nii")
    cropped, (cropped_mask,) = bodyrange.crop(
        original, "liver", margin_mm=10, label=LIVER_LABEL, masks=[mask]
    )
    assert_cropped_to_box(cropped, original, 10)
    assert_cropped_to_box(cropped_mask, mask, 10)
    for form in (nibabel.load(file), file):
        mask_array = np.asarray(nibabel.load(file).dataobj)
        image, (cropped_array,) = bodyrange.crop(
            form, "liver", margin_mm=10, label=LIVER_LABEL, masks=[mask_array]
        )
        image.to_filename(tmp_path / "liver.nii")
        assert_cropped_to_box(sitk.ReadImage(tmp_path / "liver.nii"), original, 10)
        assert np.array_equal(cropped_array, image.dataobj)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.JPEGLosslessSV1])
def test_crop_datasets_creates_derived_series(abdomen, datasets, syntax, tmp_path):
    datasets = [builders.set_transfer_syntax(dataset, syntax) for dataset in datasets]
    before = [builders.to_bytes(dataset) for dataset in datasets]
    cropped_datasets = bodyrange.crop(datasets, "liver", margin_mm=5, label=LIVER_LABEL)
    assert [builders.to_bytes(dataset) for dataset in datasets] == before
    assert_cropped_to_box(
        sitk.ReadImage([str(file) for file in builders.write_datasets(cropped_datasets, tmp_path)]),
        build_itk_image(abdomen),
        5,
    )
    (series_uid,) = {dataset.SeriesInstanceUID for dataset in cropped_datasets}
    assert series_uid != datasets[0].SeriesInstanceUID and cropped_datasets[0].ImageType[0] == "DERIVED"
    slices = bodyrange.crop(datasets, "liver", box=False, label=LIVER_LABEL)
    assert slices == [dataset for dataset in datasets if 190 <= dataset.ImagePositionPatient[2] <= 340]


def test_crop_multi_frame_matches_single_frame(datasets):
    slices = bodyrange.crop(datasets, "liver", label=LIVER_LABEL)
    (frames,) = bodyrange.crop(builders.make_enhanced_ct(datasets), "liver", label=LIVER_LABEL)
    assert frames.PixelData == b"".join(item.PixelData for item in slices)
    positions = [
        item.PlanePositionSequence[0].ImagePositionPatient for item in frames.PerFrameFunctionalGroupsSequence
    ]
    assert positions == [item.ImagePositionPatient for item in slices]


def test_crop_range_keeps_full_slices_and_absent_part_raises(abdomen):
    cropped, (mask,) = bodyrange.crop(abdomen.hu, "0.45..0.6", spacing_mm=(10, 2, 2), masks=[abdomen.hu > 0])
    assert cropped.shape[1:] == abdomen.hu.shape[1:] and 6 <= len(cropped) <= 10
    assert np.array_equal(mask, cropped > 0)
    with pytest.raises(bodyrange.BodyrangeError, match="does not show head"):
        bodyrange.crop(abdomen.hu, "head", spacing_mm=(10, 2, 2))


def test_crop_uncertain_scan_returns_full_scan_with_warning(abdomen):
    clipped = abdomen.hu.clip(-160, 240)
    with pytest.warns(bodyrange.BodyrangeWarning, match="not cropped.*clipped"):
        assert np.array_equal(bodyrange.crop(clipped, "liver", spacing_mm=(10, 2, 2)), clipped)


@given(st.integers(0, 2**32))
def test_crop_slices_contain_every_box_voxel_at_any_rotation(seed):
    rng = np.random.default_rng(seed)
    steps_mm = Rotation.random(rng=rng).as_matrix() * rng.uniform(1, 5, 3)
    grid = VoxelGrid((12, 15, 9), np.column_stack([steps_mm, rng.uniform(-99, 99, 3)]))
    centres_mm = grid.to_position_mm(np.moveaxis(np.indices(grid.shape), 0, -1))
    box_mm = centres_mm[6, 7, 4][:, None] + rng.uniform(0, 15, (3, 2)) * [-1, 1]
    inside = ((centres_mm >= box_mm[:, 0]) & (centres_mm <= box_mm[:, 1])).all(axis=-1)
    assert inside[grid.crop_to_box(box_mm)].sum() == inside.sum() > 0
