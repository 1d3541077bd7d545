"""Cropping of a scan to one body part: crop regions, frame extraction and cropped DICOM series."""

import io
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
lazy import pydicom
lazy from pydicom import Dataset
lazy from pydicom.encaps import encapsulate, generate_frames
lazy from pydicom.uid import generate_uid
lazy from pydicom.valuerep import DSfloat

from bodyrange.io import Instance, Series
from bodyrange.io.dicom_volume import make_frame_grid
from bodyrange.io.instance import Frame, Plane
from bodyrange.io.volume_header import CropSlices, VoxelGrid
from bodyrange.labels.schema import Label
from bodyrange.labels.selection import Z_TOLERANCE_MM, PartSelector
lazy from bodyrange.io.transcoding import transcode_instance
lazy from bodyrange.labels.enrichment.tags import MAX_DESCRIPTION_LENGTH, make_dataset

DEFAULT_BOX_MARGIN_MM = 15.0
"""Default margin at the x and y faces of a box: about three times their mean error."""
_UNION_SEPARATOR = "+"
_MAX_DESCRIBED_NAME_LENGTH = 24
"""Keeps the suffix of a SeriesDescription within that attribute's maximum length."""

_FRAME_SET_KEYWORDS = (
    "ExtendedOffsetTable",
    "ExtendedOffsetTableLengths",
    "ConcatenationUID",
    "ConcatenationFrameOffsetNumber",
    "InConcatenationNumber",
    "InConcatenationTotalNumber",
    "SOPInstanceUIDOfConcatenationSource",
)
"""Attributes that become invalid when frames are removed."""

_FULL_IMAGE_KEYWORDS = ("IconImageSequence", "SmallestImagePixelValue", "LargestImagePixelValue")
"""Attributes that become invalid when the image is cropped."""
_OVERLAY_GROUPS = range(0x6000, 0x6020)


@dataclass(frozen=True, eq=False)
class CropRegion:
    """The region of a scan to keep: a box, a z range, or the full scan if neither is set."""

    z_mm: tuple[float, float] | None = None
    box_mm: NDArray[np.float64] | None = None
    """``[3, 2]``: the minimum and maximum of x, y and z."""
    warning: str | None = None
    """Why the region is larger or smaller than the requested part."""

    def get_slices(self, grid: VoxelGrid) -> CropSlices | None:
        """Return the index slices of the region in ``grid``, or None if they do not intersect."""
        if self.box_mm is not None:
            return grid.crop_to_box(self.box_mm)
        return grid.crop_to_z_range(*self.z_mm) if self.z_mm else grid.full_slices

    def shift_z(self, offset_mm: float) -> CropRegion:
        """Return the region moved by ``offset_mm`` along z."""
        return CropRegion(
            self.z_mm and (self.z_mm[0] + offset_mm, self.z_mm[1] + offset_mm),
            None if self.box_mm is None else self.box_mm + np.array([[0], [0], [offset_mm]]),
            self.warning,
        )


@dataclass(frozen=True)
class _PartUnion(PartSelector):
    """The range that spans those of ``members`` that are in view. It is complete only if all of them are."""

    members: tuple[PartSelector, ...] = ()

    @property
    def needs_wrists(self) -> bool:
        return any(member.needs_wrists for member in self.members)

    def get_numbering_warning(self, label: Label) -> str | None:
        return next(filter(None, (member.get_numbering_warning(label) for member in self.members)), None)

    def format_description_suffix(
        self, selected_count: int, total_count: int, label: Label | None
    ) -> str | None:
        shortened = replace(self, name=self.name[:_MAX_DESCRIBED_NAME_LENGTH])
        return PartSelector.format_description_suffix(shortened, selected_count, total_count, label)

    def _resolve_range(self, label: Label) -> tuple[Sequence[float], bool] | None:
        resolved = [member._resolve_range(label) for member in self.members]
        bounds_mm = [z for item in resolved if item for z in item[0]]
        return (bounds_mm, all(item and item[1] for item in resolved)) if bounds_mm else None


@dataclass(frozen=True)
class CropOptions:
    """The part to crop to, and how to crop it."""

    part_selector: PartSelector
    use_box: bool = True
    """Whether to crop x and y too. Only organs have boxes; other parts keep full slices."""
    margin_mm: float | None = None
    """Margin around the box, or at both ends of a z range. None selects margins that contain the organ."""

    @classmethod
    def parse(cls, part: str, *, use_box: bool, margin_mm: float | None) -> CropOptions:
        """Build the options from ``part``: one selector, or several joined by ``+`` for one crop of all."""
        members = tuple(PartSelector.parse(name, margin_mm or 0.0) for name in part.split(_UNION_SEPARATOR))
        union = _PartUnion(part, margin_mm=margin_mm or 0.0, members=members)
        return cls(union if len(members) > 1 else members[0], use_box, margin_mm)

    @property
    def part_names(self) -> list[str]:
        return self.part_selector.name.split(_UNION_SEPARATOR)

    def get_region(self, label: Label | None) -> CropRegion | None:
        """Return the region to keep, or None if the part is not in view.

        If ``label`` is None or not ``located``, the region is the full scan, with a warning.
        """
        if label is None:
            return CropRegion(warning="The scan could not be labelled, so it is not cropped.")
        if label.status != "located":
            return CropRegion(warning=f"The scan is {label.status}, so it is not cropped. {label.reason}")
        if reason := self.part_selector.get_unsearched_reason(label):
            return CropRegion(warning=f"{reason}, so the scan is not cropped.")
        if (z_range_mm := self.part_selector.get_z_range_mm(label)) is None:
            return None
        warning = self.part_selector.get_numbering_warning(label)
        if self.part_selector.get_coverage(label) == "partial":
            warning = f"The part {self.part_selector.name} is only partially in view. {warning or ''}".strip()
        visible_names = [name for name in self.part_names if PartSelector.parse(name).get_coverage(label)]
        boxes = [part.box_mm for name in visible_names if (part := label.parts.get(name)) and part.box_mm]
        # A box covers only the reference acquisition, so it is not used if there are others.
        if not self.use_box or len(boxes) < len(visible_names) or label.acquisitions:
            return CropRegion(
                (z_range_mm[0] - Z_TOLERANCE_MM, z_range_mm[1] + Z_TOLERANCE_MM), warning=warning
            )
        margin_mm = DEFAULT_BOX_MARGIN_MM if self.margin_mm is None else self.margin_mm
        bounds_mm = np.hstack([[box.x, box.y, box.z] for box in boxes])
        box_mm = np.column_stack([bounds_mm.min(axis=1) - margin_mm, bounds_mm.max(axis=1) + margin_mm])
        if self.margin_mm is None:
            box_mm[2] = min(z_range_mm[0], *bounds_mm[2]), max(z_range_mm[1], *bounds_mm[2])
        return CropRegion(z_range_mm, box_mm, warning)


def get_crop_origin(crop_slices: CropSlices) -> tuple[int, ...]:
    """Return the index of the first voxel of ``crop_slices``."""
    return tuple(axis.start for axis in crop_slices)


def extract_frames(dataset: Dataset, frame_numbers: Sequence[int]) -> None:
    """Turn a multi-frame ``dataset`` into a new instance of some of its frames (PS3.4 Y.3.3).

    Args:
        dataset: Modified in place. It gets a deterministic new SOP Instance UID.
        frame_numbers: The frames to keep, 1-based. Their pixel bytes are copied without decoding.
    """
    pixel_data, source_uid = dataset["PixelData"], dataset.SOPInstanceUID
    frame_count = int(dataset.NumberOfFrames)
    if pixel_data.is_undefined_length:
        frames = list(generate_frames(pixel_data.value, number_of_frames=frame_count))
        pixel_data.value = encapsulate([frames[number - 1] for number in frame_numbers])
    else:
        frame_bytes = dataset.Rows * dataset.Columns * dataset.BitsAllocated // 8
        pixel_data.value = b"".join(
            pixel_data.value[(number - 1) * frame_bytes : number * frame_bytes] for number in frame_numbers
        )
    groups = dataset.PerFrameFunctionalGroupsSequence
    dataset.PerFrameFunctionalGroupsSequence = [groups[number - 1] for number in frame_numbers]
    dataset.NumberOfFrames = len(frame_numbers)
    for keyword in _FRAME_SET_KEYWORDS:
        dataset.pop(keyword, None)
    extraction = make_dataset(MultiFrameSourceSOPInstanceUID=source_uid, SimpleFrameList=list(frame_numbers))
    dataset.FrameExtractionSequence = [*dataset.get("FrameExtractionSequence", []), extraction]
    dataset.SOPInstanceUID = generate_uid(entropy_srcs=[source_uid, str(list(frame_numbers))])
    dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID


def crop_dicom_series(
    series: Series, box_mm: NDArray[np.float64], part_name: str, read_bytes: Callable[[Instance], bytes]
) -> Iterator[Dataset]:
    """Yield a new DICOM series of the pixels inside a box, uncompressed and with deterministic UIDs.

    Args:
        series: The source series. It must have a slice stack.
        box_mm: ``[3, 2]``: the minimum and maximum of patient x, y and z.
        part_name: Recorded in SeriesDescription and DerivationDescription.
        read_bytes: Returns a source instance as a Part 10 file.
    """
    assert series.stack
    levels_mm = series.stack.positions_mm[series.stack.get_distinct_indices()]
    step_mm = float(np.median(np.diff(levels_mm))) if len(levels_mm) > 1 else 1.0
    frames_by_instance: dict[int, list[Frame]] = defaultdict(list)
    slices_by_plane: dict[Plane, list[tuple[slice, ...]]] = defaultdict(list)
    for instance, frame in series.stack.slices:
        if crop_slices := make_frame_grid(frame, step_mm).crop_to_box(box_mm):
            frames_by_instance[id(instance)].append(frame)
            slices_by_plane[frame.plane].append(crop_slices)
    # With gantry tilt the box's pixel window differs between slices. Use the union, so that all have one
    # size.
    window_by_plane = {
        plane: [
            slice(
                min(crop[axis].start for crop in plane_slices), max(crop[axis].stop for crop in plane_slices)
            )
            for axis in (0, 1)
        ]
        for plane, plane_slices in slices_by_plane.items()
    }
    uid_entropy = [str(series.series_uid or series.instances[0].sop_uid), str(box_mm.tolist())]
    for index, instance in enumerate(series.instances):
        if frames := sorted(frames_by_instance.get(id(instance), ())):
            dataset = pydicom.dcmread(io.BytesIO(transcode_instance(read_bytes(instance))))
            _crop_dataset(dataset, frames, *window_by_plane[frames[0].plane])
            _mark_as_derived(dataset, part_name, uid_entropy, index)
            yield dataset


def _crop_dataset(dataset: Dataset, frames: list[Frame], columns: slice, rows: slice) -> None:
    """Crop ``dataset`` in place to ``frames``, ``columns`` and ``rows``, and update its positions."""
    position_items = [dataset]
    if "PerFrameFunctionalGroupsSequence" in dataset:
        extract_frames(dataset, [frame.number + 1 for frame in frames])
        position_items = [Dataset() for _ in frames]
        for groups, position_item in zip(
            dataset.PerFrameFunctionalGroupsSequence, position_items, strict=True
        ):
            groups.PlanePositionSequence = [position_item]
        for groups in dataset.get("SharedFunctionalGroupsSequence", []):
            groups.pop("PlanePositionSequence", None)
    for position_item, frame in zip(position_items, frames, strict=True):
        origin_mm = make_frame_grid(frame, 1.0).to_position_mm([columns.start, rows.start, 0])
        position_item.ImagePositionPatient = [
            DSfloat(round(mm, 5), auto_format=True) for mm in origin_mm.tolist()
        ]
    pixel_data = dataset["PixelData" if "PixelData" in dataset else "FloatPixelData"]
    shape = (len(frames), dataset.Rows, dataset.Columns)
    values = np.frombuffer(pixel_data.value, f"u{dataset.BitsAllocated // 8}", np.prod(shape)).reshape(shape)
    values = values[:, rows, columns]
    pixel_data.value, (dataset.Rows, dataset.Columns) = values.tobytes(), values.shape[1:]
    # Iterating a Dataset yields elements, not tags.
    overlay_tags = [tag for tag in dataset.keys() if tag.group in _OVERLAY_GROUPS]  # noqa: SIM118
    for tag in overlay_tags:
        del dataset[tag]
    for keyword in _FULL_IMAGE_KEYWORDS:
        dataset.pop(keyword, None)


def _mark_as_derived(dataset: Dataset, part_name: str, uid_entropy: list[str], index: int) -> None:
    """Give ``dataset`` new UIDs, and record its source and derivation (in place)."""
    if "PerFrameFunctionalGroupsSequence" not in dataset and "SOPInstanceUID" in dataset:
        dataset.SourceImageSequence = [
            make_dataset(
                ReferencedSOPClassUID=dataset.get("SOPClassUID"),
                ReferencedSOPInstanceUID=dataset.SOPInstanceUID,
            )
        ]
    if dataset.get("ImageType") and dataset["ImageType"].VM > 1:
        dataset.ImageType = ["DERIVED", *dataset.ImageType[1:]]
    dataset.DerivationDescription = f"Cut to the box that bodyrange estimated for: {part_name}"
    description_suffix = f" [{part_name[:_MAX_DESCRIBED_NAME_LENGTH]} only, cropped]"
    description = dataset.get("SeriesDescription") or ""
    dataset.SeriesDescription = (
        str(description)[: MAX_DESCRIPTION_LENGTH - len(description_suffix)] + description_suffix
    ).strip()
    dataset.SeriesInstanceUID = generate_uid(entropy_srcs=uid_entropy)
    dataset.SOPInstanceUID = generate_uid(entropy_srcs=[*uid_entropy, str(index)])
    dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
