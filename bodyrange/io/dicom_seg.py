"""DICOM Segmentation (SEG) objects as masks. Decoding requires highdicom, which is the ``seg`` extra."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import highdicom
lazy import pydicom

from bodyrange.errors import BodyrangeError
from bodyrange.io.series import Series
from bodyrange.io.volume_header import VoxelGrid

SEG_SOP_CLASSES = ("1.2.840.10008.5.1.4.1.1.66.4", "1.2.840.10008.5.1.4.1.1.66.7")
"""Segmentation Storage and Label Map Segmentation Storage."""
_FRACTIONAL_THRESHOLD = 0.5


@dataclass(frozen=True, eq=False)
class DicomSeg:
    """A SEG file. Its grid is indexed ``[column, row, slice]``, and spans the slices that have frames."""

    name: str
    grid: VoxelGrid
    segmentation: Any

    @classmethod
    def read(cls, path: Path) -> DicomSeg:
        """Read the SEG at ``path``. Raises ``bad_mask`` if it is invalid or highdicom is not installed."""
        if not find_spec("highdicom"):
            raise BodyrangeError(
                "bad_mask", f"{path} is a DICOM SEG, which requires highdicom: pip install highdicom."
            )
        with _translate_errors(path):
            segmentation = highdicom.seg.segread(path)
            if (geometry := segmentation.get_volume_geometry()) is None:
                raise ValueError("its frames do not lie on a regular grid")
        slice_count, rows, columns = geometry.spatial_shape
        return cls(
            str(path),
            VoxelGrid((columns, rows, slice_count), geometry.affine[:3, [2, 1, 0, 3]]),
            segmentation,
        )

    @property
    def names(self) -> dict[int, str]:
        """The SegmentLabel of each segment number."""
        return {number: str(segment.get("SegmentLabel", "")) for number, segment in self._list_segments()}

    @property
    def coded_names(self) -> dict[int, str]:
        """The meaning of each segment's property type and its modifiers, such as ``Kidney Left``."""
        return {
            number: " ".join(
                str(item.get("CodeMeaning", ""))
                for code in segment.get("SegmentedPropertyTypeCodeSequence", [])
                for item in (code, *code.get("SegmentedPropertyTypeModifierCodeSequence", []))
            )
            for number, segment in self._list_segments()
        }

    def _list_segments(self) -> list[tuple[int, Any]]:
        segments = self.segmentation.SegmentSequence
        return [(int(segment.SegmentNumber), segment) for segment in segments if segment.SegmentNumber]

    def check_reference(self, series: Series) -> None:
        """Raise ``bad_mask`` if ``series`` is DICOM, and is neither the SEG's source nor in its frame."""
        source_uids, first = _list_source_uids(self.segmentation), series.instances[0]
        frame_of_reference = self.segmentation.get("FrameOfReferenceUID")
        is_same_frame = frame_of_reference and frame_of_reference == first.frame_of_reference
        if series.series_uid and series.series_uid not in source_uids and not is_same_frame:
            raise BodyrangeError(
                "bad_mask",
                f"{self.name} is a segmentation of the series {', '.join(source_uids) or '(not stated)'}, "
                f"not of {series.series_uid}, and has another FrameOfReferenceUID.",
            )

    def read_values(self, numbers: Collection[int] | None = None) -> NDArray:
        """Return a label map of the segments in ``numbers``, or of all.

        Where segments overlap, the smallest takes precedence, so that a lesion remains within its organ.
        """
        numbers = list(self.names if numbers is None else numbers)
        label_map = np.zeros(self.grid.shape[::-1], np.min_scalar_type(max(numbers, default=0)))
        voxel_counts = np.full(max(numbers, default=0) + 1, np.inf)
        for number in numbers:
            with _translate_errors(self.name):
                segment = self.segmentation.get_volume(segment_numbers=[number]).array[..., 0]
            indices = np.nonzero(segment > _FRACTIONAL_THRESHOLD)
            voxel_counts[number], previous = len(indices[0]), label_map[indices]
            label_map[indices] = np.where(voxel_counts[previous] < voxel_counts[number], previous, number)
        return label_map.T


def read_source_uids(path: Path) -> list[str]:
    """Return the UIDs of the series that the SEG at ``path`` was derived from."""
    with _translate_errors(path):
        return _list_source_uids(
            pydicom.dcmread(path, force=True, specific_tags=["ReferencedSeriesSequence"])
        )


def _list_source_uids(dataset: Any) -> list[str]:
    return [str(item.get("SeriesInstanceUID", "")) for item in dataset.get("ReferencedSeriesSequence", [])]


@contextmanager
def _translate_errors(path: Path | str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # highdicom and pydicom raise various exception types for an invalid file.
        raise BodyrangeError("bad_mask", f"{path} is not a valid DICOM SEG: {error}") from error
