"""Voxel grids: conversion from DICOM, registration of masks, ``uncrop``, and ``crop`` with several parts."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import bodyrange
from bodyrange.io.discovery import find_series_in_datasets
from bodyrange.io.grids import register_grid, resample_nearest
from bodyrange.io.masks import read_mask, register_mask
from bodyrange.io.volume_header import VoxelGrid
from bodyrange.labels.cropping import CropRegion
from bodyrange.labels.voxel_crop import find_voxel_crop
from tests import builders
from tests.research_formats import build_itk_image


@pytest.fixture(scope="module")
def abdomen(demo_volume):
    return demo_volume.select_slices(slice(33, 90, 2))


@pytest.fixture(scope="module")
def path(abdomen, tmp_path_factory):
    return builders.write_nifti(abdomen, tmp_path_factory.mktemp("uncrop") / "ct.nii")


@pytest.fixture(scope="module")
def label(path):
    return bodyrange.label(path)


@settings(max_examples=12)
@given(seed=st.integers(0, 2**32), degrees=st.sampled_from([0.02, 3, 25]), tilt=st.sampled_from([0, 0.31]))
def test_converted_dicom_has_exact_geometry_and_uncrops(make_series, tmp_path_factory, seed, degrees, tilt):
    rng, datasets = np.random.default_rng(seed), make_series(every=12)
    axes = Rotation.from_rotvec(rng.uniform(-1, 1, 3) * degrees, degrees=True).as_matrix().T
    origin_mm, values = rng.uniform(-300, 300, 3), rng.integers(30, 2000, (len(datasets), 10, 12), np.uint16)
    positions_mm = origin_mm + np.outer(range(len(datasets)), 2.5 * (axes[2] + tilt * axes[1]))
    for dataset, position_mm, image in zip(datasets, positions_mm, values, strict=True):
        builders.set_stored_values(dataset, image, PixelSpacing=[0.7, 0.9])
        dataset.ImageOrientationPatient = axes[:2].ravel().round(6).tolist()
        dataset.ImagePositionPatient = position_mm.round(4).tolist()
    (series,) = find_series_in_datasets(datasets[::-1]).series
    file = tmp_path_factory.mktemp("converted") / "ct.nii"
    find_voxel_crop(series, None, CropRegion()).build_image().to_filename(file)
    itk_image, image = sitk.ReadImage(file), nibabel.load(file)
    for index in ((0, 0, 0), (len(datasets) - 1, 9, 11), (2, 3, 4)):
        point_mm = positions_mm[index[0]] + 0.7 * index[1] * axes[1] + 0.9 * index[2] * axes[0]
        voxel = itk_image.TransformPhysicalPointToIndex(point_mm.tolist())
        assert itk_image[voxel] == image.dataobj[voxel] == int(values[index]) - 1024
        itk_mm = np.array(itk_image.TransformIndexToPhysicalPoint(voxel))
        assert np.allclose(itk_mm, (image.affine @ [*voxel, 1])[:3] * [-1, -1, 1], atol=1e-3)
        assert np.linalg.norm(itk_mm - point_mm) < (0.351 if tilt else 1e-3)
    assert np.array_equal(
        bodyrange.uncrop(image, [*make_series(every=30), *datasets], series_uid=series.series_uid).dataobj,
        values.T.astype(int) - 1024,
    )


@given(st.integers(0, 2**32))
def test_reoriented_block_is_placed_exactly_and_shifted_mask_is_rejected(seed):
    rng = np.random.default_rng(seed)
    steps_mm = Rotation.random(rng=rng).as_matrix() * rng.uniform(1, 5, 3)
    affine = np.vstack([np.column_stack([steps_mm, rng.uniform(-99, 99, 3)]), [0, 0, 0, 1]])
    image = nibabel.Nifti1Image(rng.integers(1, 99, (12, 15, 9), np.int16), affine)
    grid, block = VoxelGrid(image.shape, affine[:3]), np.s_[2:9, 1:15, 0:4]
    part = image.slicer[block].as_reoriented(np.column_stack([rng.permutation(3), rng.choice([-1, 1], 3)]))
    part_grid = register_grid(VoxelGrid(part.shape, part.affine[:3]), grid, "a")
    expected = np.zeros(image.shape)
    expected[block] = image.dataobj[block]
    assert np.array_equal(resample_nearest(part.dataobj, part_grid, grid), expected)
    assert np.array_equal(resample_nearest(image.dataobj, grid, part_grid), part.dataobj)
    with pytest.raises(bodyrange.BodyrangeError, match="contradicts"):
        register_grid(grid.crop(np.s_[0:12, 0:15, 1:10]), grid, "a")


@pytest.mark.parametrize("library", ["nibabel", "SimpleITK"])
def test_uncrop_restores_position_for_any_orientation(abdomen, path, label, library):
    original = nibabel.load(path) if library == "nibabel" else build_itk_image(abdomen)
    cropped = bodyrange.crop(original, "liver", label=label)
    if library == "nibabel":
        restored = bodyrange.uncrop(nibabel.as_closest_canonical(cropped), path, fill_value=-9999)
        assert np.array_equal(restored.affine, original.affine)
        values, size = np.asarray(restored.dataobj).T, np.prod(cropped.shape)
    else:
        restored = bodyrange.uncrop(sitk.DICOMOrient(cropped, "SAR"), original, fill_value=-9999)
        assert restored.GetOrigin() == original.GetOrigin() and restored.GetSize() == original.GetSize()
        values, size = sitk.GetArrayFromImage(restored), cropped.GetNumberOfPixels()
    assert values.dtype == np.int16 and (values == abdomen.hu).sum() == (values != -9999).sum() == size


def test_uncrop_accepts_channels_and_rejects_another_scan(path, label):
    cropped = bodyrange.crop(path, "liver", label=label)
    probabilities = nibabel.Nifti1Image(np.ones((*cropped.shape, 2), np.float32), cropped.affine)
    restored = bodyrange.uncrop(probabilities, path)
    assert restored.shape == (*nibabel.load(path).shape, 2)
    assert restored.get_fdata().sum() == probabilities.get_fdata().sum()
    for shift_mm in (1, 900):
        shifted = nibabel.Nifti1Image(
            cropped.dataobj, cropped.affine + np.outer([shift_mm, 0, 0, 0], [0, 0, 0, 1])
        )
        with pytest.raises(bodyrange.BodyrangeError, match="The scan has 192"):
            bodyrange.uncrop(shifted, path)
    with pytest.raises(TypeError, match="an array has no position"):
        bodyrange.uncrop(cropped.get_fdata(), path)


def test_crop_takes_list_of_parts_and_union(path, label):
    crops = bodyrange.crop(path, ["liver", "spleen", "liver+spleen"], label=label)
    liver, spleen, both = (
        bodyrange.uncrop(image, path, fill_value=-9999).get_fdata() > -9999 for image in crops.values()
    )
    indices = np.argwhere(liver | spleen)
    assert np.array_equal(np.ptp(indices, axis=0) + 1, crops["liver+spleen"].shape)
    assert both[liver | spleen].all() and not np.array_equal(liver, both)


def test_crop_rejects_label_of_another_scan(demo_volume, abdomen, make_series, path, label, tmp_path):
    mirrored = builders.make_nifti_image(abdomen)
    nibabel.Nifti1Image(mirrored.dataobj[::-1], mirrored.affine).to_filename(tmp_path / "other.nii")
    others = {
        "differs from": tmp_path / "other.nii",
        "spans z": builders.make_nifti_image(demo_volume.select_slices(slice(50, None))),
        "series.images": builders.make_nifti_image(demo_volume),
    }
    for message, other in others.items():
        with pytest.raises(bodyrange.BodyrangeError, match=message):
            bodyrange.crop(other, "liver", label=label)
    with pytest.raises(bodyrange.BodyrangeError, match="series UID"):
        bodyrange.crop(make_series(every=9), "liver", label=label.model_copy(update={"series_uid": "1.2"}))


@pytest.mark.parametrize("thin_count", [5, 30])
def test_changing_slice_spacing_converts_to_nearest_slices(make_series, thin_count, tmp_path):
    datasets = make_series()
    datasets = datasets[:thin_count] + datasets[thin_count + 2 :: 3]
    (series,) = find_series_in_datasets(datasets).series
    image = find_voxel_crop(series, None, CropRegion()).build_image()
    assert image.header.get_zooms()[2] == 5
    for dataset in datasets:
        index = round((dataset.ImagePositionPatient[2] - image.affine[2, 3]) / 5)
        assert np.array_equal(image.dataobj[..., index].T, builders.get_hu_values(dataset))
    nibabel.Nifti1Image(image.dataobj[..., : len(datasets)], image.affine).to_filename(tmp_path / "mask.nii")
    with pytest.raises(bodyrange.BodyrangeError, match="not evenly spaced"):
        register_mask(read_mask(tmp_path / "mask.nii"), series, None)
