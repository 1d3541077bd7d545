import io
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from bodyrange.errors import BodyrangeError
from bodyrange.labels.preview import PreviewViews, render_plain_preview, render_preview
from bodyrange.labels.schema import Box, Label, PartInView, Range, Wrist
from bodyrange.models.volume import AIR_HU, Volume

WRIST_GREEN, ORGAN_ORANGE = (0x7E, 0xE7, 0x87), (0xFF, 0xB4, 0x54)
LIVER_RED = (0xFF, 0x7B, 0x72)


def make_ball_phantom(z_mm, ball_mm=(0, 0, 150), radius_mm=40):
    """Return a water cylinder that contains a ball of bone density."""
    z, y, x = np.meshgrid(
        z_mm, 2.0 * np.arange(-79.5, 80), 2.0 * np.arange(-99.5, 100), indexing="ij", sparse=True
    )
    ball = (x - ball_mm[0]) ** 2 + (y - ball_mm[1]) ** 2 + (z - ball_mm[2]) ** 2 < radius_mm**2
    hu = np.where(ball, 1500, np.where((x / 160) ** 2 + (y / 110) ** 2 < 1, 0, AIR_HU))
    return Volume.from_axial_slices(hu, z_mm)


def make_label(volume, coordinates=(0.4, 0.8), **fields):
    z_range_mm = volume.z_mm[[0, -1]]
    return Label(
        status="located",
        z_mm=Range(bottom=z_range_mm[0], top=z_range_mm[1]),
        body_coordinates=Range(bottom=coordinates[0], top=coordinates[1]),
        mapping=list(zip(z_range_mm, coordinates, strict=True)),
        **fields,
    )


def decode_png(png):
    return np.asarray(Image.open(io.BytesIO(png)))


def render_plain_pixels(volume, **options):
    return decode_png(
        render_plain_preview(
            PreviewViews.from_bytes(PreviewViews.from_volume(volume).to_bytes()),
            make_label(volume, **options),
        )
    )


@pytest.mark.parametrize("z_mm", [np.arange(0, 201, 2.0), np.r_[0:140:2, 140:201:5]], ids=["even", "uneven"])
def test_ball_has_correct_size_and_z_in_both_views(z_mm):
    grey = render_plain_pixels(make_ball_phantom(z_mm))
    pixels_per_mm = len(grey) / 200
    columns = np.flatnonzero((grey > 180).any(axis=0))
    for view in np.split(columns, np.flatnonzero(np.diff(columns) > 1) + 1):
        rows = np.flatnonzero((grey[:, view] > 180).any(axis=1))
        assert [len(view) / pixels_per_mm, len(rows) / pixels_per_mm] == pytest.approx([80, 80], abs=5)
        assert 200 - rows.mean() / pixels_per_mm == pytest.approx(150, abs=3)
    assert np.count_nonzero(np.diff(columns) > 1) == 1


def test_gantry_tilt_does_not_shear_or_shift_sagittal_view():
    z_mm, tilt = np.arange(0, 201, 4.0), np.radians(20)
    axes = np.array([[0, np.cos(tilt), np.sin(tilt)], [1, 0, 0]])
    row_offsets_mm = 2.0 * np.arange(-79.5, 80)
    ball = np.hypot(row_offsets_mm * axes[0, 1], z_mm[:, None] + row_offsets_mm * axes[0, 2] - 100) < 60
    hu = np.where(ball, 1500, 0)[..., None].repeat(8, axis=2)
    views = PreviewViews.from_volume(replace(Volume.from_axial_slices(hu, z_mm), axes=axes))
    rows, columns = np.nonzero(views.sagittal.grey > 180)
    assert abs(np.corrcoef(rows, columns)[0, 1]) < 0.03
    column_fraction = (columns.mean() + 0.5) / views.sagittal.grey.shape[1]
    # The ball's centre is at y = 0.
    assert abs(views.sagittal.edges_mm[0] + column_fraction * views.sagittal.width_mm) < 4


def test_swapped_head_and_feet_is_rendered_head_up():
    volume = make_ball_phantom(np.arange(0, 201, 4.0))
    assert (
        np.abs(
            render_plain_pixels(volume, coordinates=(0.8, 0.4))[::-1]
            - render_plain_pixels(volume).astype(int)
        ).max()
        <= 1
    )


def test_gap_is_rendered_dark():
    grey = render_plain_pixels(make_ball_phantom(np.r_[0:61:4, 140:201:4]))
    assert grey[len(grey) // 2].max() < 30 < grey[-1].max()


def test_sagittal_view_resolution_is_limited_to_4_mm():
    volume = make_ball_phantom(np.arange(0, 40.1, 0.5))
    views = PreviewViews.from_volume(volume)
    assert views.sagittal.width_mm / views.sagittal.grey.shape[1] > 3.9
    assert np.diff(views.z_mm).mean() > 3.9


def test_wrist_circle_and_part_bar_align_with_ball():
    volume = make_ball_phantom(np.arange(0, 201, 4.0), ball_mm=(90, 0, 60), radius_mm=20)
    heart = PartInView(coverage="complete", z_mm=Range(bottom=40, top=80))
    label = make_label(volume, wrists=[Wrist(position_mm=(90, 0, 60), score=1)], parts={"heart": heart})
    image = decode_png(render_preview(PreviewViews.from_volume(volume), label))
    ball = np.argwhere((image > 250).all(axis=2)).mean(axis=0)
    rings, bar = (np.argwhere((image == colour).all(axis=2)) for colour in (WRIST_GREEN, ORGAN_ORANGE))
    coronal_ring = rings[rings[:, 1] < rings[:, 1].mean()]
    assert coronal_ring.mean(axis=0) == pytest.approx(ball, abs=3)
    assert bar[:, 0].mean() == pytest.approx(ball[0], abs=3)


def test_box_outline_and_vertebra_marker_align_with_ball():
    volume = make_ball_phantom(np.arange(0, 201, 4.0), ball_mm=(0, 10, 60), radius_mm=30)
    box = Box(x=(-30, 30), y=(-20, 40), z=(30, 90))
    liver = PartInView(coverage="complete", z_mm=Range(bottom=20, top=100), box_mm=box)
    unannotated = decode_png(render_preview(PreviewViews.from_volume(volume), make_label(volume)))
    image = decode_png(
        render_preview(
            PreviewViews.from_volume(volume),
            make_label(volume, parts={"liver": liver}, vertebrae={"L3": (0, 10, 60)}),
        )
    )
    for columns in (slice(0, 600), slice(600, unannotated.shape[1] - 24)):
        ball = np.argwhere((unannotated[:, columns] > 250).all(axis=2))
        box_pixels = np.argwhere((image[:, columns] == LIVER_RED).all(axis=2))
        assert [*box_pixels.min(axis=0), *box_pixels.max(axis=0)] == pytest.approx(
            [*ball.min(axis=0), *ball.max(axis=0)], abs=8
        )
        assert tuple(image[:, columns][tuple(ball.mean(axis=0).round().astype(int))]) != (255, 255, 255)


@given(
    st.tuples(st.integers(1, 6), st.integers(1, 40), st.integers(1, 40)), st.floats(0.1, 500), st.booleans()
)
def test_any_volume_can_be_rendered(shape, spacing_mm, empty):
    hu = np.full(shape, AIR_HU) if empty else np.random.default_rng(0).integers(AIR_HU, 3000, shape)
    volume = Volume.from_axial_slices(hu, spacing_mm * np.arange(shape[0]))
    for label in (make_label(volume), Label(status="uncertain")):
        for render in (render_preview, render_plain_preview):
            assert 1 <= len(decode_png(render(PreviewViews.from_volume(volume), label))) < 1100


def test_from_bytes_rejects_other_format():
    with pytest.raises(BodyrangeError, match="not a bodyrange preview"):
        PreviewViews.from_bytes(b"something else")
