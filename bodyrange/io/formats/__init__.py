"""Volume file formats. Each submodule implements the ``VolumeFormat`` protocol."""

from pathlib import Path
from typing import Protocol

from numpy.typing import NDArray

from bodyrange.io.files import InputFile
from bodyrange.io.formats import metaimage, nifti, nrrd
from bodyrange.io.volume_header import FormatName, VolumeHeader


class VolumeFormat(Protocol):
    """The functions that a format module provides."""

    def matches_signature(self, prefix: bytes) -> bool: ...

    def read_header(self, file: InputFile, prefix: bytes) -> VolumeHeader:
        """Read the header of ``file``, which starts with ``prefix``. Library exceptions propagate."""

    def write_crop(self, volume: VolumeHeader, values: NDArray, corner: tuple[int, ...], path: Path) -> None:
        """Write a crop of ``volume`` to ``path``, preserving all other header fields.

        Args:
            volume: The source file's header.
            values: The cropped part of ``volume.read_stored_values()``.
            corner: Source indices of the first voxel of ``values``.
            path: Output file. A separate data file is written next to it if the source has one.
        """


VOLUME_FORMATS: dict[FormatName, VolumeFormat] = {"NIfTI": nifti, "NRRD": nrrd, "MetaImage": metaimage}


def detect_volume_format(prefix: bytes) -> FormatName | None:
    """Return the name of the format whose signature ``prefix`` has, or None."""
    return next(
        (name for name, volume_format in VOLUME_FORMATS.items() if volume_format.matches_signature(prefix)),
        None,
    )
