import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

from bodyrange.models.volume import Volume
from bodyrange.models.wrists import interest_points
from bodyrange.models.wrists.interest_points import SCALES_MM, build_isotropic_grids, find_interest_points
from tests import limbs


def build_texture(seed, shape=(49, 56, 43)):
    noise = np.random.default_rng(seed).standard_normal(shape)
    mixed = sum(ndimage.gaussian_filter(noise, sigma) * sigma**1.5 for sigma in (1.2, 3, 6))
    return (240 + 400 * mixed).astype(np.int16)


def get_point_voxels(points, shape):
    """Return each point's voxel in its octave and its scale, excluding points on the border."""
    return exclude_border(
        np.column_stack([np.round(points.positions_mm / (2 << points.scales[:, None] // 3)), points.scales]),
        shape,
    )


def exclude_border(rows, shape):
    last = (np.array(shape) - 1) >> rows[:, 3:].astype(int) // 3
    return {tuple(row) for row in rows[((rows[:, :3] > 0) & (rows[:, :3] < last)).all(axis=1)].astype(int)}


def build_sphere(volume, centre_mm, radius_mm):
    """Return a sphere of bone with the geometry of ``volume``."""
    y, x = np.indices(volume.hu.shape[1:]) - (np.array(volume.hu.shape[1:])[:, None, None] - 1) / 2
    positions = volume.centres_mm[:, None, None] + 2 * np.stack([y, x], axis=-1) @ volume.axes
    hu = np.interp(np.linalg.norm(positions - centre_mm, axis=-1) - radius_mm, [-2, 2], [400, 80])
    return Volume(hu.astype(np.int16), volume.centres_mm, volume.axes)


@pytest.mark.parametrize("seed", range(3))
def test_interest_points_match_reference_scale_space(seed):
    hu = build_texture(seed)
    actual, expected = (
        get_point_voxels(find_interest_points(hu), hu.shape),
        exclude_border(limbs.find_reference_extrema(hu), hu.shape),
    )
    assert len(expected) > 30
    assert len(actual ^ expected) <= 1  # Fixed-point rounding may break a near tie differently.


def test_interest_points_are_independent_of_thread_count(monkeypatch):
    hu = build_texture(0)
    single_threaded = find_interest_points(hu)
    monkeypatch.setattr(interest_points, "_VOXELS_PER_SLAB", 20_000)
    np.testing.assert_equal(vars(find_interest_points(hu)), vars(single_threaded))


def test_point_limit_retains_strongest_points(monkeypatch):
    strengths = np.sort(np.abs(find_interest_points(build_texture(0)).contrasts))
    monkeypatch.setattr(interest_points, "MAX_POINTS", 10)
    assert sorted(np.abs(find_interest_points(build_texture(0)).contrasts)) == list(strengths[-10:])


@pytest.mark.parametrize("radius_mm", [7, 15, 30])
@pytest.mark.parametrize(
    ("z_mm", "tilt"),
    [
        (np.arange(-60, 61, 2), 0),
        (np.arange(-60, 61, 5), 0),
        (np.r_[-60:0:1.5, 0:61:4], 0),
        (np.arange(-70, 71, 3), 25),
    ],
    ids=["2 mm", "5 mm", "uneven", "tilted"],
)
def test_sphere_is_detected_at_its_position_and_scale(radius_mm, z_mm, tilt):
    empty = Volume.from_axial_slices(np.zeros((len(z_mm), 64, 70)), z_mm)
    axes = Rotation.from_euler("x", tilt, degrees=True).apply(empty.axes)
    centre_mm = np.array([104.3, -41.6, 2.7])
    (grid,) = build_isotropic_grids(
        build_sphere(Volume(empty.hu, empty.centres_mm + np.array([100, -40, 0]), axes), centre_mm, radius_mm)
    )
    points = find_interest_points(grid.hu)
    best = points.contrasts.argmax()
    assert np.linalg.norm(grid.to_patient_coordinates(points.positions_mm[best]) - centre_mm) < 1.5
    # A sphere's Laplacian peaks at radius / √3, between the two Gaussians of the difference.
    assert SCALES_MM[points.scales[best]] * 2 ** (1 / 6) == pytest.approx(radius_mm / 3**0.5, rel=0.2)


def test_isotropic_grids_split_at_gaps():
    volume = Volume.from_axial_slices(np.zeros((6, 4, 4)), [0, 4, 8, 100, 200, 204])
    assert [(grid.origin_mm[2], len(grid.hu)) for grid in build_isotropic_grids(volume)] == [(0, 5), (200, 3)]
