"""Label previews: low-resolution coronal and sagittal views, and their rendering as PNG.

The views are stored with a label and remain after its pixel data is deleted. They are rendered to scale,
head up, with the body coordinate ruler, parts, boxes, vertebrae and wrists.
"""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
lazy from scipy.ndimage import map_coordinates

from bodyrange.labels.schema import Label, LabellingResult
from bodyrange.models.anatomy import REGIONS
from bodyrange.models.numerics.serialization import pack_arrays, unpack_arrays
from bodyrange.models.volume import AIR_HU, PIXEL_MM, STEP_MM, OrientedVolume, Volume, select_slice_indices

SAGITTAL_BIN_SIZE = 2
"""The sagittal view crosses the face, so its columns are binned by this factor to blur the profile."""

_TISSUE_HU, _BONE_HU = -300, 150
_SAMPLE_SLICE_COUNT, _SAMPLE_STRIDE = 16, 4
"""The body outline is detected in about this many slices, subsampled with this pixel stride."""
_MARGIN_PIXELS = 12
_MAX_ROW_SHIFT_PIXELS = 250
_SPINE_SEARCH_RADIUS_PIXELS = 16
_MIN_CENTRE_FRACTION, _BODY_EDGE_FRACTION = 0.6, 0.03
"""Fractions of the maximum of the tissue profile."""
_GREY_LOOKUP_TABLE = np.interp(
    np.arange(AIR_HU, 1001), [AIR_HU, -600, -160, 240, 1000], [0, 26, 44, 200, 255]
).astype(np.uint8)
"""A soft-tissue window with shallow tails, so that lung and bone keep some detail."""

_MAX_MR_EXTENT_MM = np.array([900.0, 900.0, 2500.0])
"""The x, y and z of an MR preview, which only a wrong header exceeds."""
_MR_WHITE_PERCENTILE = 99

_MAX_SIZE_PIXELS = (820, 900)
"""Maximum combined width and height of the two views."""
_MAX_PIXELS_PER_MM = 1.6
_LEFT_MARGIN, _TOP_MARGIN, _BOTTOM_MARGIN, _GAP, _PART_COLUMN_WIDTH = 64, 64, 44, 12, 76
"""In pixels. ``_GAP`` separates the two views."""
_WRIST_RADIUS_MM = 25
_MISSING_GREY = 22
_TEXT_COLOUR, _SECONDARY_COLOUR = "#e8edf2", "#93a1b0"
_REGION_COLOUR, _WRIST_COLOUR, _VERTEBRA_COLOUR = "#5cc8ff", "#7ee787", "#ffe9a8"
_DEFAULT_ORGAN_COLOUR = "#ffb454"
_PART_COLOURS = {
    "lungs": "#6fe3d2",
    "liver": "#ff7b72",
    "kidneys": "#f2e05a",
    "spleen": "#d2a8ff",
    "pancreas": "#ff9bce",
    "wrists": _WRIST_COLOUR,
}
"""Distinct colours for organs whose boxes overlap."""
_CONTRAST_CAPTIONS = {
    "none": "no contrast",
    "arterial": "arterial phase",
    "venous": "venous phase",
    "late": "late phase",
}
_VERTEBRA_FONT_SIZE = 11
"""In pixels. Also the minimum distance between two vertebra names."""

__all__ = ["PreviewViews", "render_plain_preview", "render_preview"]


@dataclass(frozen=True)
class PreviewView:
    """A coronal or sagittal section of a volume."""

    grey: NDArray[np.uint8]
    """``[z, x]`` or ``[z, y]``."""
    edges_mm: NDArray[np.float64]
    """The patient x or y of the left and right edges."""

    @property
    def width_mm(self) -> float:
        return float(self.edges_mm[1] - self.edges_mm[0])


@dataclass(frozen=True)
class PreviewViews:
    """The coronal and the sagittal view of a volume."""

    z_mm: NDArray[np.float64]
    """The z of each row, in increasing order."""
    coronal: PreviewView
    sagittal: PreviewView

    @classmethod
    def from_result(cls, result: LabellingResult) -> PreviewViews | None:
        """Return the views of the pixel data that ``result`` was computed from, or None if it has none."""
        if result.mr_volumes:
            return cls.from_mr(result.mr_volumes)
        return cls.from_volume(result.volume) if result.volume else None

    @classmethod
    def from_mr(cls, volumes: Sequence[OrientedVolume]) -> PreviewViews:
        """Extract sections of the stacks ``volumes`` through the centroid of the first one's signal."""
        corners_mm = np.concatenate([volume.corners_mm for volume in volumes])
        centre_mm = _compute_centroid_mm(volumes[0])
        low_mm = np.maximum(corners_mm.min(axis=0), centre_mm - _MAX_MR_EXTENT_MM / 2)
        high_mm = np.minimum(corners_mm.max(axis=0), centre_mm + _MAX_MR_EXTENT_MM / 2)
        z_mm = np.linspace(low_mm[2], high_mm[2], math.ceil((high_mm[2] - low_mm[2]) / STEP_MM) + 1)
        sections, edges_mm = [], []
        for axis, step_mm in enumerate((PIXEL_MM, PIXEL_MM * SAGITTAL_BIN_SIZE)):
            columns_mm = np.arange(low_mm[axis], high_mm[axis] + step_mm / 2, step_mm)
            points_mm = np.tile(centre_mm, (len(z_mm), len(columns_mm), 1))
            points_mm[..., axis], points_mm[..., 2] = columns_mm, z_mm[:, None]
            sections.append(np.max([_sample_volume(volume, points_mm) for volume in volumes], axis=0))
            edges_mm.append(columns_mm[[0, -1]] + (-step_mm / 2, step_mm / 2))
        white = max(np.percentile(section, _MR_WHITE_PERCENTILE) for section in sections) or 1.0
        greys = ((255 * np.clip(section / white, 0, 1)).astype(np.uint8) for section in sections)
        return cls(z_mm, *map(PreviewView, greys, edges_mm, strict=True))

    @classmethod
    def from_volume(cls, volume: Volume) -> PreviewViews:
        """Extract sections through the centre of the patient, cropped to the body."""
        rows = select_slice_indices(volume.z_mm)
        sample = volume.hu[:: max(1, len(volume.hu) // _SAMPLE_SLICE_COUNT), ::_SAMPLE_STRIDE]
        tissue = sample[..., ::_SAMPLE_STRIDE] > _TISSUE_HU
        # Erosion removes the table.
        tissue &= np.roll(tissue, 1, axis=1) & np.roll(tissue, -1, axis=1)
        tissue_counts = tissue.sum(axis=0)
        y, y_span = _find_centre_and_span(tissue_counts.sum(axis=1), volume.hu.shape[1])
        x, x_span = _find_centre_and_span(tissue_counts.sum(axis=0), volume.hu.shape[2])
        coronal = volume.hu[rows, _get_slab_slice(y), x_span].mean(axis=1)
        # Gantry tilt offsets each slice in y, which would shear this view. Align the rows to the middle
        # slice.
        middle_mm = volume.centres_mm[rows[len(rows) // 2]]
        row_shifts = (volume.centres_mm[rows] - middle_mm) @ volume.axes[0] / PIXEL_MM
        sagittal = volume.hu[rows, y_span, _get_slab_slice(_find_spine_column(sample, x))].mean(axis=2)
        sagittal, y_span = _shift_rows(sagittal, y_span, row_shifts)
        bins = np.arange(0, sagittal.shape[1], SAGITTAL_BIN_SIZE)
        sagittal = np.add.reduceat(sagittal, bins, axis=1) / np.diff(bins, append=sagittal.shape[1])
        corner_mm = middle_mm[:2] - PIXEL_MM * np.array(volume.hu.shape[:0:-1]) / 2
        return cls(
            volume.z_mm[rows],
            _make_view(coronal, x_span, corner_mm[0]),
            _make_view(sagittal, y_span, corner_mm[1]),
        )

    def to_bytes(self) -> bytes:
        arrays = {"z_mm": self.z_mm, "coronal": self.coronal.grey, "sagittal": self.sagittal.grey}
        return pack_arrays(
            "preview", 1, arrays | {"edges_mm": [self.coronal.edges_mm, self.sagittal.edges_mm]}
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> PreviewViews:
        arrays = unpack_arrays("preview", 1, data)
        x_mm, y_mm = arrays["edges_mm"]
        return cls(
            arrays["z_mm"], PreviewView(arrays["coronal"], x_mm), PreviewView(arrays["sagittal"], y_mm)
        )


def _compute_centroid_mm(volume: OrientedVolume) -> NDArray[np.float64]:
    """Return the centroid of the voxels that are brighter than the mean."""
    is_bright = volume.values > volume.values.mean()
    profiles = (is_bright.sum(axis=tuple({0, 1, 2} - {axis})) + 1e-9 for axis in range(3))
    indices = [np.average(np.arange(len(profile)), weights=profile) for profile in profiles]
    return np.asarray(volume.affine[:3] @ [*indices, 1])


def _sample_volume(volume: OrientedVolume, points_mm: NDArray[np.float64]) -> NDArray[np.float64]:
    """Interpolate ``volume`` at ``points_mm`` ``[..., 3]``. Points outside its voxels get 0."""
    indices = (points_mm - volume.affine[:3, 3]) @ np.linalg.pinv(volume.affine[:3, :3]).T
    is_inside = ((indices >= -0.5) & (indices <= np.subtract(volume.values.shape, 0.5))).all(axis=-1)
    values = map_coordinates(volume.values, np.moveaxis(indices, -1, 0), order=1, mode="nearest")
    return np.where(is_inside, values, 0.0)


def _find_centre_and_span(tissue_counts: NDArray[np.int64], size: int) -> tuple[int, slice]:
    """Return the body's centre and its extent, with a margin, along one axis of length ``size``.

    ``tissue_counts`` has one entry per ``_SAMPLE_STRIDE`` pixels. If the centroid has little tissue, as
    between the legs, the maximum is used instead.
    """
    weights = tissue_counts + 1e-9
    centre = float(np.average(np.arange(len(tissue_counts)), weights=weights))
    if tissue_counts[round(centre)] < _MIN_CENTRE_FRACTION * tissue_counts.max():
        centre = float(tissue_counts.argmax())
    body = np.flatnonzero(tissue_counts >= _BODY_EDGE_FRACTION * tissue_counts.max()) * _SAMPLE_STRIDE
    span = slice(max(0, body[0] - _MARGIN_PIXELS), min(size, body[-1] + _MARGIN_PIXELS))
    return round(centre * _SAMPLE_STRIDE), span


def _find_spine_column(sample: NDArray[np.int16], x: int) -> int:
    """Return the centroid of the bone near column ``x``."""
    columns = np.arange(
        max(0, x - _SPINE_SEARCH_RADIUS_PIXELS), min(sample.shape[2], x + _SPINE_SEARCH_RADIUS_PIXELS + 1)
    )
    bone_counts = (sample[..., columns] > _BONE_HU).sum(axis=(0, 1))
    return round(np.average(columns, weights=bone_counts**2 + 1e-9))


def _get_slab_slice(centre: int) -> slice:
    return slice(max(0, centre - 1), centre + 2)


def _shift_rows(
    hu: NDArray[np.float64], span: slice, row_shifts: NDArray[np.float64]
) -> tuple[NDArray[np.float64], slice]:
    """Shift each row of ``hu`` by ``row_shifts`` pixels. Return the result and the widened ``span``."""
    starts = np.clip(row_shifts, -_MAX_ROW_SHIFT_PIXELS, _MAX_ROW_SHIFT_PIXELS).round().astype(np.intp)
    shifted = np.full((len(hu), hu.shape[1] + np.ptp(starts)), float(AIR_HU))
    np.put_along_axis(shifted, (starts - starts.min())[:, None] + np.arange(hu.shape[1]), hu, axis=1)
    return shifted, slice(span.start + starts.min(), span.stop + starts.max())


def _make_view(hu: NDArray[np.float64], span: slice, corner_mm: float) -> PreviewView:
    grey = _GREY_LOOKUP_TABLE.take(hu.astype(np.intp) - AIR_HU, mode="clip")
    return PreviewView(grey, corner_mm + PIXEL_MM * np.array([span.start, span.stop]))


@dataclass(frozen=True)
class _VerticalScale:
    """Maps patient z to the pixel rows of the views."""

    first_mm: float
    """The z of the top row."""
    last_mm: float
    pixels_per_mm: float

    @classmethod
    def from_views(cls, views: PreviewViews, label: Label) -> _VerticalScale:
        low, high = (label.z_mm.bottom, label.z_mm.top) if label.z_mm else views.z_mm[[0, -1]]
        width_mm = views.coronal.width_mm + views.sagittal.width_mm
        pixels_per_mm = min(
            _MAX_PIXELS_PER_MM, _MAX_SIZE_PIXELS[0] / width_mm, _MAX_SIZE_PIXELS[1] / max(high - low, 1)
        )
        return cls(low, high, pixels_per_mm) if label.direction < 0 else cls(high, low, pixels_per_mm)

    @property
    def height(self) -> int:
        return round(max(abs(self.first_mm - self.last_mm), STEP_MM) * self.pixels_per_mm)

    def to_row(self, z_mm: float) -> float:
        span_mm = self.last_mm - self.first_mm
        return self.height * ((z_mm - self.first_mm) / span_mm if span_mm else 0.5)


@dataclass(frozen=True)
class _Panel:
    """A view and its position in the rendered image."""

    view: PreviewView
    axis: int
    """The horizontal patient axis: 0 for x, 1 for y."""
    left: int
    scale: _VerticalScale

    def to_pixel(self, horizontal_mm: float, z_mm: float) -> tuple[float, float]:
        """Convert a patient position to an image pixel, clamped to the view."""
        offset_mm = float(np.clip(horizontal_mm - self.view.edges_mm[0], 0, self.view.width_mm))
        row = float(np.clip(self.scale.to_row(z_mm), 0, self.scale.height))
        return self.left + offset_mm * self.scale.pixels_per_mm, _TOP_MARGIN + row


def render_plain_preview(views: PreviewViews, label: Label) -> bytes:
    """Render only the two views as PNG. The top and bottom edges are the bounds of ``label.z_mm``."""
    scale = _VerticalScale.from_views(views, label)
    view_images = [np.asarray(_render_view(view, views, scale)) for view in (views.coronal, views.sagittal)]
    return _encode_png(Image.fromarray(np.hstack(view_images)))


def render_preview(views: PreviewViews, label: Label) -> bytes:
    """Render ``views`` as PNG, annotated with ``label``."""
    scale = _VerticalScale.from_views(views, label)
    view_images = [_render_view(view, views, scale) for view in (views.coronal, views.sagittal)]
    left_edges = [_LEFT_MARGIN, _LEFT_MARGIN + view_images[0].width + _GAP]
    right = left_edges[1] + view_images[1].width
    part_columns = _assign_part_columns(label)
    size = (
        max(480, right + 2 * _GAP + _PART_COLUMN_WIDTH * len(part_columns)),
        _TOP_MARGIN + scale.height + _BOTTOM_MARGIN,
    )
    image = Image.new("RGB", size)
    draw = ImageDraw.Draw(image, "RGBA")
    draw.font = ImageFont.load_default(13)
    # If the header swaps head and feet, its other directions are unreliable too.
    captions = ("R   coronal   L", "A   sagittal   P") if label.direction > 0 else ("coronal", "sagittal")
    for view_image, left, caption in zip(view_images, left_edges, captions, strict=True):
        image.paste(view_image, (left, _TOP_MARGIN))
        draw.text(
            (left + view_image.width / 2, _TOP_MARGIN + scale.height + 20),
            caption,
            _SECONDARY_COLOUR,
            anchor="mm",
        )
    _draw_title(draw, label)
    _draw_ruler(draw, scale, label)
    for index, part_names in enumerate(part_columns):
        for name in part_names:
            _draw_part(draw, scale, label, name, right + _GAP + index * _PART_COLUMN_WIDTH)
    for axis, (view, left) in enumerate(zip((views.coronal, views.sagittal), left_edges, strict=True)):
        panel = _Panel(view, axis, left, scale)
        _draw_boxes(draw, panel, label)
        _draw_vertebrae(draw, panel, label, show_names=view is views.sagittal)
        for wrist in label.wrists or []:
            centre = panel.to_pixel(wrist.position_mm[axis], wrist.position_mm[2])
            draw.circle(centre, _WRIST_RADIUS_MM * scale.pixels_per_mm, outline=_WRIST_COLOUR, width=2)
    return _encode_png(image)


def _render_view(view: PreviewView, views: PreviewViews, scale: _VerticalScale) -> Image.Image:
    """Resample ``view`` to ``scale``, interpolating between slices. Gaps in the series stay dark."""
    z_mm = views.z_mm
    rows_mm = np.linspace(scale.first_mm, scale.last_mm, scale.height)
    index = np.interp(rows_mm, z_mm, np.arange(len(z_mm)))
    below, above = np.floor(index).astype(int), np.ceil(index).astype(int)
    weight = (index - below)[:, None]
    grey = view.grey[below] * (1 - weight) + view.grey[above] * weight
    if len(z_mm) > 2:
        grey[z_mm[above] - z_mm[below] > max(3 * np.median(np.diff(z_mm)), 4 * STEP_MM)] = _MISSING_GREY
    size = (max(1, round(view.width_mm * scale.pixels_per_mm)), scale.height)
    return Image.fromarray(grey.round().astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def _draw_title(draw: ImageDraw.ImageDraw, label: Label) -> None:
    title = label.body_part.found or "No part found"
    if label.status != "located":
        title = f"{label.status.capitalize()}. Best guess: {title}"
    draw.text((_LEFT_MARGIN, 12), title, _TEXT_COLOUR, ImageFont.load_default(19))
    details = [f"error within {label.error_mm:.0f} mm"] if label.error_mm is not None else []
    if label.contrast:
        details.append(_CONTRAST_CAPTIONS[label.contrast])
    if label.corrected:
        details.append("corrected")
    if label.body_part.agrees is False:
        details.append("the BodyPartExamined tag disagrees")
    draw.text((_LEFT_MARGIN, 37), "; ".join(details), _SECONDARY_COLOUR)


def _draw_ruler(draw: ImageDraw.ImageDraw, scale: _VerticalScale, label: Label) -> None:
    if not label.mapping:
        return
    z_mm, coordinates = np.array(sorted(label.mapping, key=lambda knot: knot[1])).T
    draw.line(
        [(_LEFT_MARGIN - 6, _TOP_MARGIN), (_LEFT_MARGIN - 6, _TOP_MARGIN + scale.height)], _SECONDARY_COLOUR
    )
    for step in range(math.ceil(coordinates[0] * 20), math.floor(coordinates[-1] * 20) + 1):
        row = _TOP_MARGIN + scale.to_row(float(np.interp(step / 20, coordinates, z_mm)))
        draw.line(
            [(_LEFT_MARGIN - (10 if step % 2 else 15), row), (_LEFT_MARGIN - 6, row)], _SECONDARY_COLOUR
        )
        if step % 2 == 0:
            draw.text((_LEFT_MARGIN - 20, row), f"{step / 20:.1f}", _TEXT_COLOUR, anchor="rm")


def _assign_part_columns(label: Label) -> list[list[str]]:
    """Distribute the parts into columns, regions first, so that no two in a column overlap."""
    columns: list[list[str]] = []
    for name in sorted(
        label.unsided_parts, key=lambda name: (name not in REGIONS, label.parts[name].z_mm.bottom)
    ):
        bottom = label.parts[name].z_mm.bottom
        available_columns = (
            column for column in columns if label.parts[column[-1]].z_mm.top + 2 * STEP_MM < bottom
        )
        if column := next(available_columns, None):
            column.append(name)
        else:
            columns.append([name])
    return columns


def _draw_part(draw: ImageDraw.ImageDraw, scale: _VerticalScale, label: Label, name: str, left: int) -> None:
    part = label.parts[name]
    colour = _get_part_colour(name)
    top, bottom = sorted(_TOP_MARGIN + scale.to_row(z_mm) for z_mm in (part.z_mm.bottom, part.z_mm.top))
    is_complete = part.coverage == "complete"
    draw.rectangle([left, top, left + 4, bottom], colour if is_complete else None, colour)
    text = name if is_complete else f"{name}\n(partial)"
    draw.text((left + 10, (top + bottom) / 2), text, colour, anchor="lm", spacing=1)


def _get_part_colour(part_name: str) -> str:
    return _REGION_COLOUR if part_name in REGIONS else _PART_COLOURS.get(part_name, _DEFAULT_ORGAN_COLOUR)


def _draw_boxes(draw: ImageDraw.ImageDraw, panel: _Panel, label: Label) -> None:
    """Draw the projection of each box, whether or not the section intersects it."""
    for name, part in label.unsided_parts.items():
        if box := part.box_mm:
            corners = [
                panel.to_pixel(*corner) for corner in zip((box.x, box.y)[panel.axis], box.z, strict=True)
            ]
            columns, rows = (sorted(values) for values in zip(*corners, strict=True))
            draw.rectangle([columns[0], rows[0], columns[1], rows[1]], outline=_get_part_colour(name))


def _draw_vertebrae(draw: ImageDraw.ImageDraw, panel: _Panel, label: Label, *, show_names: bool) -> None:
    font, last_row = ImageFont.load_default(_VERTEBRA_FONT_SIZE), -math.inf
    for name, centre in label.vertebrae.items():
        column, row = panel.to_pixel(centre[panel.axis], centre[2])
        draw.circle((column, row), 2.5, _VERTEBRA_COLOUR, "black")
        if show_names and abs(row - last_row) >= _VERTEBRA_FONT_SIZE:
            text = f"{name}?" if label.numbering == "unsure" else name
            last_row = row
            text_position = (column - 24 * panel.scale.pixels_per_mm, row)
            draw.text(text_position, text, _VERTEBRA_COLOUR, font, "rm", stroke_width=2, stroke_fill="black")


def _encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()
