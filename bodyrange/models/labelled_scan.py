"""Scans with ground-truth anatomy, for training and evaluation."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bodyrange.models.anatomy import TRUNK_MM, compute_body_coordinates
from bodyrange.models.array_types import Doubles
from bodyrange.models.volume import OrientedVolume, Volume

MASKED_ORGANS = {
    1: "liver",
    2: "spleen",
    3: "right_kidney",
    4: "left_kidney",
    5: "pancreas",
    6: "heart",
    7: "bladder",
    8: "lungs",
    9: "thyroid",
    10: "brain",
}
CONTRAST_PHASES = ("none", "arterial", "venous", "late")


@dataclass(frozen=True)
class LabelledScan:
    """A volume with its ground truth. Positions are in mm in the volume's patient coordinates."""

    name: str
    patient: str
    volume: Volume
    landmarks: dict[str, float] = field(default_factory=dict)
    """z of each landmark in view."""
    trunk_z: tuple[float, float] | None = None
    """z of body coordinates 0 and 1, also where they lie outside the scan; None if they are unknown."""
    cut: tuple[str, ...] = ()
    """The organs that extend past an end of the scan, by landmark prefix: ``lung``, ``kidney``."""
    limb: str | None = None
    """For a crop of one limb: the part at its centre, such as ``thigh`` or ``forearm``."""
    arms: str = "unseen"
    wrists: tuple[tuple[float, float, float], ...] = ()
    organs: NDArray[np.uint8] | None = None
    """On the volume's grid: 0, or a key of ``MASKED_ORGANS``. None if the scan has no mask."""
    unmasked: tuple[str, ...] = ()
    """The organs that were not segmented, and so may be in view although the mask lacks them."""
    vertebrae: dict[str, tuple[float, float, float]] = field(default_factory=dict)
    """The centre of each vertebral body in view."""
    contrast: str | None = None
    """One of ``CONTRAST_PHASES``; None if it is unknown."""

    def compute_coordinates(self, z_mm: ArrayLike) -> Doubles:
        """Return the true body coordinate at each of ``z_mm``."""
        assert self.trunk_z is not None
        return compute_body_coordinates(z_mm, self.trunk_z, self.landmarks)


@dataclass(frozen=True)
class LabelledMr:
    """An MR volume with its BodyPartExamined term and the position of its centre in the body."""

    name: str
    person: str
    volume: OrientedVolume
    term: str
    centre_level: float
    """The body coordinate of the volume's centre."""
    level_spread: float
    """The standard deviation of the error of ``centre_level``."""
    centre_offset_mm: tuple[float, float]
    """y and x of the volume's centre relative to the vertebral bodies. NaN if unknown."""

    def compute_coordinates(self, z_mm: ArrayLike) -> Doubles:
        """Return the body coordinate at each of ``z_mm``, assuming the mean trunk length."""
        return self.centre_level + (np.asarray(z_mm) - self.volume.corners_mm[:, 2].mean()) / TRUNK_MM
