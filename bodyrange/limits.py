"""Input size limits, checked from headers and archive directories alone, and the free disk space check."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from bodyrange.errors import BodyrangeError

MAX_SERIES_PER_FRAME = 500
"""A FrameOfReferenceUID with more series is an anonymiser's, and locates none of them."""


@dataclass(frozen=True)
class Limits:
    """Upper bounds on one job's input. Each ``check_`` method raises ``too_large`` if its bound is exceeded."""

    max_bytes: int = 8 << 30
    """Total decompressed size of all zipped, gzipped or deflated data."""
    max_instances: int = 20_000
    max_pixels: int = 4096
    max_side_mm: float = 2000.0
    max_length_mm: float = 3000.0

    @property
    def max_files(self) -> int:
        """Bound on all files, since a job may also contain files that are not instances (viewers, ``__MACOSX``)."""
        return 3 * self.max_instances

    def check_image(self, shape: tuple[int, int], frame_count: int) -> None:
        if max(shape) > self.max_pixels:
            raise _make_limit_error(f"{shape[1]} × {shape[0]} pixels", f"{self.max_pixels} a side")
        if frame_count > self.max_instances:
            raise _make_limit_error(f"{frame_count} frames", str(self.max_instances))

    def check_side(self, side_mm: float, *, along_the_body: bool) -> None:
        limit_mm = self.max_length_mm if along_the_body else self.max_side_mm
        if side_mm > limit_mm:
            raise _make_limit_error(f"an image {side_mm:.6g} mm wide", f"{limit_mm:g} mm")

    def check_bytes(self, byte_count: int) -> None:
        if byte_count > self.max_bytes:
            raise _make_limit_error(f"{byte_count:,} bytes", f"{self.max_bytes:,}")


DEFAULT_LIMITS = Limits()


@dataclass
class LimitTracker:
    """Running totals of one job, checked against its ``limits``."""

    limits: Limits
    file_count: int = 0
    instance_count: int = 0
    decompressed_bytes: int = 0

    def add(self, file_count: int = 0, instance_count: int = 0, decompressed_bytes: int = 0) -> None:
        """Add to the totals. Raises ``too_many_instances`` or ``too_large`` if one exceeds its limit."""
        self.file_count += file_count
        self.instance_count += instance_count
        self.decompressed_bytes += decompressed_bytes
        max_instances = self.limits.max_instances
        if self.instance_count > max_instances or self.file_count > self.limits.max_files:
            raise BodyrangeError(
                "too_many_instances",
                f"There are more than {max_instances:,} instances or files. Send fewer at a time.",
            )
        if self.decompressed_bytes > self.limits.max_bytes:
            raise BodyrangeError(
                "too_large",
                f"Unpacked, the files are larger than the limit of {self.limits.max_bytes:,} bytes. "
                "Send fewer at a time.",
            )


def check_free_space(directory: Path, required_bytes: int, min_free_bytes: int) -> None:
    """Raise ``disk_full`` if writing ``required_bytes`` in ``directory`` would leave under ``min_free_bytes``."""
    if shutil.disk_usage(directory).free - required_bytes < min_free_bytes:
        raise make_disk_full_error()


def make_disk_full_error() -> BodyrangeError:
    return BodyrangeError("disk_full", "The service's disk is nearly full. Free some space and try again.")


def _make_limit_error(declared: str, limit: str) -> BodyrangeError:
    return BodyrangeError("too_large", f"its header promises {declared}, and the limit is {limit}")
