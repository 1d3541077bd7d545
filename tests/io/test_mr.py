"""The reading of MR series into oriented volumes."""

from dataclasses import replace

import numpy as np
import pytest
from pydicom import uid
from scipy.spatial.transform import Rotation

from bodyrange.io import find_series, read_instance
from bodyrange.io.discovery import find_series_in_datasets
from bodyrange.io.mr_attributes import describe_non_anatomical_frame
from bodyrange.limits import Limits
from bodyrange.models.volume import OrientedVolume
from tests import builders
from tests.mr_builders import make_enhanced_mr, make_mr_series, select_slices


def make_volume(seed=0, slice_count=5, steps_mm=(6.0, 2.0, 2.0)):
    """Return a volume of random obliquity, whose values exceed the range of int16."""
    rng, affine = np.random.default_rng(seed), np.eye(4)
    affine[:3] = np.column_stack([Rotation.random(rng=rng).as_matrix() * steps_mm, rng.uniform(-99, 99, 3)])
    return OrientedVolume(rng.integers(30_000, 60_000, (slice_count, 12, 16)).astype(float), affine)


def read_volumes(datasets):
    (series,) = find_series_in_datasets(datasets).series
    return series.read_mr()[0]


def assert_same_volume(actual, expected):
    if actual.affine[:3, 0] @ expected.affine[:3, 0] < 0:
        actual = select_slices(actual, len(actual.values) - 1, step=-1)
    np.testing.assert_allclose(actual.values, expected.values, rtol=1e-6)
    np.testing.assert_allclose(actual.affine, expected.affine, atol=0.01)


@pytest.mark.parametrize(("seed", "slice_count"), list(enumerate([1, 2, 3, 9])))
def test_oblique_stack_is_read_in_any_file_order(seed, slice_count):
    expected = make_volume(seed, slice_count)
    (actual,) = read_volumes(make_mr_series([expected])[::-1])
    assert_same_volume(actual, expected)


def test_binning_preserves_patient_positions():
    volume = make_volume(slice_count=9, steps_mm=(1.0, 0.5, 0.7))

    def compute_ramp(volume):
        indices = np.moveaxis(np.indices(volume.values.shape), 0, -1)
        return 30_000 + (indices @ volume.affine[:3, :3].T + volume.affine[:3, 3]) @ (50, 70, 90)

    (actual,) = read_volumes(make_mr_series([replace(volume, values=compute_ramp(volume))]))
    assert actual.values.shape == (5, 3, 8)
    np.testing.assert_allclose(actual.values, compute_ramp(actual), atol=2)


def test_planes_slabs_and_stations_become_separate_volumes():
    volume = make_volume(slice_count=16)
    station = replace(volume, affine=volume.affine @ (np.eye(4) + 12 * np.eye(4, k=2) * [0, 0, 0, 1]))
    expected = [select_slices(volume, 0, 5), select_slices(volume, 12), select_slices(station, 0, 3)]
    expected.append(make_volume(seed=1, slice_count=1))
    for actual_volume, expected_volume in zip(read_volumes(make_mr_series(expected)), expected, strict=True):
        assert_same_volume(actual_volume, expected_volume)


@pytest.mark.parametrize(("gains", "expected_index"), [((0.9, 1, 0.95), 0), ((0.3, 0.5, 1), 2)])
def test_first_image_at_each_position_is_read_unless_another_is_much_brighter(gains, expected_index):
    volume = make_volume()
    repeats = [replace(volume, values=(gain * volume.values).round()) for gain in gains]
    (actual,) = read_volumes(make_mr_series(repeats)[::-1])
    assert_same_volume(actual, repeats[expected_index])


def test_enhanced_mr_is_read_without_its_phase_frames(tmp_path):
    magnitude = make_volume()
    slices = make_mr_series([replace(magnitude, values=magnitude.values[::-1]), magnitude])
    builders.write_datasets([make_enhanced_mr(slices, ["PHASE"] * 5 + ["MAGNITUDE"] * 5)], tmp_path)
    (series,) = find_series([tmp_path]).series
    assert series.non_anatomical_type is None
    assert_same_volume(*series.read_mr()[0], magnitude)


def test_damaged_slice_is_replaced_and_reported(tmp_path):
    volume = make_volume()
    paths = builders.write_datasets(make_mr_series([volume]), tmp_path)
    paths[2].write_bytes(paths[2].read_bytes()[:-50])
    (actual,), warnings = find_series([tmp_path]).series[0].read_mr()
    assert actual.values.shape == volume.values.shape
    assert [warning.code for warning in warnings] == ["damaged_file", "gaps"]


def test_compressed_slices_are_decoded(tmp_path):
    datasets = make_mr_series([volume := make_volume()])
    for dataset in datasets:
        builders.set_transfer_syntax(dataset, uid.JPEG2000Lossless)
    builders.write_datasets(datasets, tmp_path)
    assert_same_volume(*find_series([tmp_path]).series[0].read_mr()[0], volume)


def test_image_beyond_limits_is_accepted_without_slices():
    (dataset,) = make_mr_series([make_volume(slice_count=1, steps_mm=(5, 900, 900))])
    instance = read_instance(builders.to_bytes(dataset), Limits())
    assert not instance.mr_frames and "MR without a decodable" in instance.unusable_reason


@pytest.mark.parametrize(
    ("image_type", "description", "expected"),
    [
        (r"ORIGINAL\PRIMARY\M\NORM\DIS2D", "t2_tse_sag", None),
        (r"ORIGINAL\PRIMARY\M_FFE\M\FFE", "T1 map FA 15", None),
        (r"DERIVED\PRIMARY\DIFFUSION\TRACEW\ND", "ep2d_diff_TRACEW", None),
        (r"DERIVED\PRIMARY\DIXON\FAT", "vibe FA 10", None),
        (r"ORIGINAL\PRIMARY\P\ND", "gre_field_mapping", "a phase or velocity image"),
        (r"ORIGINAL\PRIMARY\VELOCITY MAP\P\PCA", "", "a phase or velocity image"),
        (r"DERIVED\PRIMARY\DIFFUSION\ADC\ND", "", "a parameter map"),
        (r"ORIGINAL\PRIMARY\ADC_UNSPECIFIED\ADC\UNSPECIFIED", "", "a parameter map"),
        (r"DERIVED\PRIMARY\T1 MAP\ND\MOCO", "", "a parameter map"),
        (r"DERIVED\SECONDARY\PROCESSED", "Apparent Diffusion Coefficient (mm2/s)", "a parameter map"),
        (r"DERIVED\SECONDARY\PROJECTION IMAGE\COLLAPSE", "", "a projection"),
    ],
)
def test_header_reveals_non_anatomical_frames(image_type, description, expected):
    frame = {"ImageType": image_type, "SeriesDescription": description}
    assert describe_non_anatomical_frame(frame) == expected
