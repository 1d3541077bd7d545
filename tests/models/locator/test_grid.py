"""Resampling of oriented volumes onto the patient grid."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from bodyrange.models.locator.grid import resample_to_grid
from bodyrange.models.volume import OrientedVolume, Volume

GRADIENT = np.array([1.0, -2.0, 0.5])


def make_linear_volume(rotation, spacing_mm, shape, origin_mm=(10, -20, 300)):
    """Return a volume whose values are a linear function of the patient position."""
    affine = np.eye(4)
    affine[:3] = np.column_stack([rotation * spacing_mm, origin_mm])
    positions_mm = np.moveaxis(np.indices(shape), 0, -1) @ affine[:3, :3].T + origin_mm
    return OrientedVolume(positions_mm @ GRADIENT, affine)


@pytest.mark.parametrize("seed", range(5))
def test_oblique_volume_is_interpolated_at_patient_positions(seed):
    rng = np.random.default_rng(seed)
    volume = make_linear_volume(Rotation.random(rng=rng).as_matrix(), (7.0, 1.0, 2.0), (9, 80, 50))
    grid = resample_to_grid([volume], 4.0)
    positions_mm = (grid.origin_mm + 4.0 * np.argwhere(grid.is_imaged))[:, ::-1]
    errors = np.abs(grid.values[grid.is_imaged] - positions_mm @ GRADIENT)
    assert np.median(errors) < 1e-3
    assert errors.max() < 12  # The outermost half voxel repeats the edge.
    assert grid.is_imaged.sum() * 4.0**3 == pytest.approx(63 * 80 * 100, rel=0.1)
    assert not grid.values[~grid.is_imaged].any()


def test_single_thin_slice_fills_one_layer():
    grid = resample_to_grid([make_linear_volume(np.eye(3), (1.0, 2.0, 2.0), (1, 60, 60))], 4.0)
    assert grid.is_imaged.shape[2] == 1 and grid.is_imaged.mean() > 0.9


def test_separate_stacks_leave_gap_not_imaged():
    stacks = [make_linear_volume(np.eye(3), (4.0, 4.0, 4.0), (9, 9, 4), (0, 0, z_mm)) for z_mm in (0, 40)]
    is_imaged = resample_to_grid(stacks, 4.0).is_imaged
    assert is_imaged.all(axis=(1, 2)).tolist() == [True] * 4 + [False] * 6 + [True] * 4


def test_tilted_ct_keeps_positions_as_oriented_volume():
    centres_mm = np.array([[5.0, 0.0, 0.0], [5.0, 1.0, 5.0], [5.0, 2.0, 10.0]])
    volume = Volume(np.zeros((3, 6, 8), np.int16), centres_mm, np.array([[0, 0.8, 0.6], [1.0, 0, 0]]))
    np.testing.assert_allclose(
        (volume.to_oriented().affine @ (2, 4, 7, 1))[:3], volume.get_position_mm(10, 4, 7)
    )
