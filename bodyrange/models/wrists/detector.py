"""The wrist detector: its classifier cascade, its file format and the detection pipeline."""

from dataclasses import asdict, astuple, dataclass, fields
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from bodyrange.errors import BodyrangeError
from bodyrange.models.array_types import Floats
from bodyrange.models.numerics.jit import compile_kernel
from bodyrange.models.numerics.serialization import pack_arrays, unpack_arrays
from bodyrange.models.volume import Volume
from bodyrange.models.wrists.bone_check import (
    INVARIANT_COUNT,
    BoneCheck,
    compute_shell_invariants,
    find_bone_centres,
)
from bodyrange.models.wrists.interest_points import (
    DESCRIPTOR_LENGTH,
    build_isotropic_grids,
    compute_point_descriptors,
    find_interest_points,
)

DEFAULT_DETECTOR_PATH = Path(__file__).parents[1] / "trained" / "wrists.npz"
MERGE_DISTANCE_MM = 35.0
"""Candidates closer than this are one wrist. The centres of crossed wrists are further apart."""

_FORMAT = "wrist detector", 1
_BONE_CHECK_KEYS = ("usual", "spread", "modes", "weights", "bias")
"""The array names in the detector file, in the order of the fields of ``BoneCheck``."""
_SCORE_TEMPERATURE = 3.0  # Prevents the score of every clear wrist from rounding to 1.


@dataclass(frozen=True)
class Forest:
    """A random forest as flat node arrays in depth-first order: a node's left child is the next node.

    The field names are keys of the detector file.
    """

    roots: NDArray[np.int32]
    features: NDArray[np.int16]
    """The descriptor index that each node tests, or -1 at a leaf."""
    values: Floats
    """The largest value that goes left, or at a leaf the fraction of wrists."""
    rights: NDArray[np.int32]

    def score(self, descriptors: Floats) -> Floats:
        """Return the mean leaf value over all trees for each row of ``descriptors``."""
        out = np.zeros(len(descriptors), np.float32)
        _accumulate_votes(
            self.roots, self.features, self.values, self.rights, np.ascontiguousarray(descriptors), out
        )
        return out / np.float32(len(self.roots))

    def is_valid(self, descriptor_length: int) -> bool:
        """Return whether every traversal ends at a leaf and indexes only below ``descriptor_length``."""
        nodes = np.arange(len(self.features))
        return bool(
            self.features.shape == self.values.shape == self.rights.shape == nodes.shape
            and self.roots.ndim == 1
            and self.roots.size
            and np.isin(self.roots, nodes).all()
            and (self.features < descriptor_length).all()
            and ((self.features < 0) | ((nodes < self.rights) & (self.rights < len(nodes)))).all()
        )


@dataclass(frozen=True)
class Cascade:
    """The cascade of random forests that classifies interest points (section 2.3)."""

    forests: tuple[Forest, ...]
    thresholds: Floats
    """The minimum score that passes each stage."""

    def score(self, descriptors: Floats) -> Floats:
        """Return the index of the last stage that each point reached, plus its score in that stage."""
        scores = np.zeros(len(descriptors), np.float32)
        remaining = np.arange(len(descriptors))
        for stage, (forest, threshold) in enumerate(zip(self.forests, self.thresholds, strict=True)):
            votes = forest.score(descriptors[remaining])
            scores[remaining] = stage + votes
            remaining = remaining[votes >= threshold]
        return scores

    def classify(self, descriptors: Floats) -> NDArray[np.bool_]:
        """Return whether each row of ``descriptors`` passes all stages."""
        return self.score(descriptors) >= len(self.forests) - 1 + self.thresholds[-1]


@compile_kernel
def _accumulate_votes(
    roots: NDArray[np.int32],
    features: NDArray[np.int16],
    values: Floats,
    rights: NDArray[np.int32],
    descriptors: Floats,
    out: Floats,
) -> None:
    for root in roots:
        for i in range(len(out)):
            node = np.intp(root)
            while features[node] >= 0:
                node = node + 1 if descriptors[i, features[node]] <= values[node] else rights[node]
            out[i] += values[node]


@dataclass(frozen=True)
class WristDetection:
    """One detected wrist."""

    position_mm: tuple[float, float, float]
    """x, y and z of the centre of the carpus, in DICOM's patient system."""
    score: float
    """From 0.5, at the detector's threshold, to 1."""


@dataclass(frozen=True)
class WristDetector:
    """A trained detector: the paper's cascade, followed by the bone check."""

    cascade: Cascade
    bone_check: BoneCheck

    def find_candidates(self, hu: NDArray[np.int16]) -> tuple[Floats, Floats]:
        """Return the grid coordinates in ``hu`` that pass the cascade, and their bone check logits."""
        points = find_interest_points(hu)
        passed = self.cascade.classify(compute_point_descriptors(points))
        positions_mm = find_bone_centres(hu, points.positions_mm[passed])
        return positions_mm, self.bone_check.compute_logits(compute_shell_invariants(hu, positions_mm))

    def save(self, path: Path) -> None:
        arrays = {
            "thresholds": self.cascade.thresholds,
            **dict(zip(_BONE_CHECK_KEYS, astuple(self.bone_check), strict=True)),
        }
        for stage, forest in enumerate(self.cascade.forests):
            arrays |= {f"{name}{stage}": array for name, array in asdict(forest).items()}
        path.write_bytes(pack_arrays(*_FORMAT, arrays))

    @classmethod
    def load(cls, path: Path) -> WristDetector:
        """Read a detector file.

        Raises:
            BodyrangeError: If ``path`` has another format, or its arrays are inconsistent.
        """
        arrays = unpack_arrays(*_FORMAT, path.read_bytes(), str(path))
        try:
            forests = tuple(
                Forest(*(arrays[f"{field.name}{stage}"] for field in fields(Forest)))
                for stage in range(len(arrays["thresholds"]))
            )
            bone_check = BoneCheck(*(arrays[key] for key in _BONE_CHECK_KEYS))
            bone_check.compute_logits(np.zeros((1, INVARIANT_COUNT), np.float32))
            if not forests or not all(forest.is_valid(DESCRIPTOR_LENGTH) for forest in forests):
                raise ValueError("a forest is missing, or has invalid node indices")
        except (KeyError, TypeError, ValueError) as error:
            raise BodyrangeError(
                "bad_wrist_detector", f"{path} is damaged; train it again: {error}"
            ) from error
        return cls(Cascade(forests, arrays["thresholds"]), bone_check)

    @staticmethod
    @cache
    def load_default() -> WristDetector:
        """Return the detector that ships with the package (cached)."""
        return WristDetector.load(DEFAULT_DETECTOR_PATH)


def find_wrists(volume: Volume, detector: WristDetector | None = None) -> list[WristDetection]:
    """Detect wrists in any pose, by decreasing score. ``detector`` defaults to the shipped one."""
    detector = detector or WristDetector.load_default()
    detections = []
    for grid in build_isotropic_grids(volume):
        for position_mm, logit in zip(
            *merge_candidates(*detector.find_candidates(grid.hu), min_score=0), strict=True
        ):
            x, y, z = grid.to_patient_coordinates(position_mm).tolist()
            detections.append(WristDetection((x, y, z), float(expit(logit / _SCORE_TEMPERATURE))))
    return sorted(detections, key=lambda detection: -detection.score)


def merge_candidates(
    positions_mm: Floats, scores: Floats, min_score: float = -np.inf
) -> tuple[Floats, Floats]:
    """Merge nearby candidates, dropping clusters whose best score is below ``min_score``.

    Returns:
        Each cluster's softmax-weighted mean position, and its best score.
    """
    order = np.argsort(-scores, kind="stable")
    positions_mm, scores = positions_mm[order], scores[order]
    merged = []
    while len(scores) and scores[0] >= min_score:
        in_cluster = np.linalg.norm(positions_mm - positions_mm[0], axis=1) < MERGE_DISTANCE_MM
        merged.append(
            [*np.average(positions_mm[in_cluster], 0, np.exp(scores[in_cluster] - scores[0])), scores[0]]
        )
        positions_mm, scores = positions_mm[~in_cluster], scores[~in_cluster]
    rows = np.array(merged, np.float32).reshape(-1, 4)
    return rows[:, :3], rows[:, 3]


def warm_up_wrist_kernels() -> None:
    """Compile the kernels, or load them from their cache."""
    hu = np.zeros((2, 4, 4), np.int16)
    find_wrists(Volume.from_axial_slices(hu, [0, 2]))
    compute_shell_invariants(hu, find_bone_centres(hu, np.zeros((1, 3), np.float32)))
