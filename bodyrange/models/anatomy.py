"""The table of landmarks and vertebrae, and the body parts that lie between landmarks."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from bodyrange.models.array_types import Doubles


@dataclass(frozen=True)
class Landmark:
    """The population statistics of one anatomical level."""

    coordinate: float
    """The mean body coordinate."""
    spread_mm: float
    """The standard deviation between patients."""


LandmarkTable = Mapping[str, Landmark]

LANDMARKS = {
    "ankle": Landmark(-1.48, 9.8),
    "knee": Landmark(-0.77, 9.3),
    "ischium_bottom": Landmark(-0.099, 7.7),
    "bladder_bottom": Landmark(-0.007, 8.9),
    "symphysis_top": Landmark(0.0, 6.3),
    "femoral_head_top": Landmark(0.069, 5.7),
    "bladder_top": Landmark(0.084, 22.5),
    "l5_s1": Landmark(0.23, 9.5),
    "iliac_crest_top": Landmark(0.308, 9.5),
    "kidney_bottom": Landmark(0.368, 25.3),
    "liver_bottom": Landmark(0.417, 29.1),
    "pancreas_bottom": Landmark(0.451, 17.2),
    "spleen_bottom": Landmark(0.516, 19.2),
    "t12_l1": Landmark(0.565, 15.6),
    "kidney_top": Landmark(0.582, 14.5),
    "pancreas_top": Landmark(0.583, 13.1),
    "lung_bottom": Landmark(0.587, 21.9),
    "heart_bottom": Landmark(0.673, 16.0),
    "spleen_top": Landmark(0.68, 18.3),
    "liver_top": Landmark(0.72, 22.3),
    "heart_top": Landmark(0.84, 9.2),
    "carina": Landmark(0.893, 8.6),
    "aortic_arch_top": Landmark(0.968, 9.0),
    "clavicle": Landmark(1.0, 16.2),
    "thyroid_bottom": Landmark(1.032, 9.7),
    "lung_top": Landmark(1.057, 5.8),
    "thyroid_top": Landmark(1.102, 12.3),
    "hyoid": Landmark(1.17, 13.4),
    "dens_top": Landmark(1.29, 9.1),
    "brain_bottom": Landmark(1.303, 10.0),
    "eyes": Landmark(1.371, 25.9),
    "brain_top": Landmark(1.539, 7.0),
    "vertex": Landmark(1.56, 6.7),
}
"""Ordered from the feet to the head."""
VERTEBRAE = {
    "C2": Landmark(1.241, 8.1),
    "C3": Landmark(1.207, 7.6),
    "C4": Landmark(1.175, 8.0),
    "C5": Landmark(1.144, 8.2),
    "C6": Landmark(1.115, 9.1),
    "C7": Landmark(1.087, 7.5),
    "T1": Landmark(1.059, 6.1),
    "T2": Landmark(1.026, 6.2),
    "T3": Landmark(0.991, 7.5),
    "T4": Landmark(0.955, 8.1),
    "T5": Landmark(0.916, 9.1),
    "T6": Landmark(0.876, 10.0),
    "T7": Landmark(0.832, 12.0),
    "T8": Landmark(0.788, 12.6),
    "T9": Landmark(0.742, 12.9),
    "T10": Landmark(0.695, 13.5),
    "T11": Landmark(0.645, 13.7),
    "T12": Landmark(0.593, 13.6),
    "L1": Landmark(0.537, 14.4),
    "L2": Landmark(0.47, 15.3),
    "L3": Landmark(0.401, 13.7),
    "L4": Landmark(0.33, 11.4),
    "L5": Landmark(0.261, 9.5),
    "S1": Landmark(0.205, 7.4),
}
"""The centres of the vertebral bodies, ordered from the head to the feet."""
DISCS = {"l5_s1": ("L5", "S1"), "t12_l1": ("T12", "L1")}
"""The landmarks that lie between two vertebrae."""
ALL_LEVELS = LANDMARKS | VERTEBRAE
"""All landmarks and vertebrae."""

TABLE_VERSION = 3
"""Version 2 added five organs and the vertebrae, and version 3 the sides of paired organs."""
LANDMARKS_V1 = {
    "ankle": Landmark(-1.48, 9.7),
    "knee": Landmark(-0.77, 9.7),
    "ischium_bottom": Landmark(-0.097, 8.4),
    "symphysis_top": Landmark(0.0, 6.5),
    "femoral_head_top": Landmark(0.064, 7.5),
    "l5_s1": Landmark(0.228, 11.1),
    "iliac_crest_top": Landmark(0.304, 11.9),
    "kidney_bottom": Landmark(0.354, 23.3),
    "liver_bottom": Landmark(0.409, 27.9),
    "t12_l1": Landmark(0.555, 16.4),
    "kidney_top": Landmark(0.574, 14.1),
    "lung_bottom": Landmark(0.578, 20.2),
    "heart_bottom": Landmark(0.664, 15.6),
    "liver_top": Landmark(0.71, 21.6),
    "heart_top": Landmark(0.83, 9.4),
    "carina": Landmark(0.884, 8.6),
    "aortic_arch_top": Landmark(0.961, 8.8),
    "clavicle": Landmark(1.0, 14.0),
    "lung_top": Landmark(1.049, 6.1),
    "hyoid": Landmark(1.161, 12.3),
    "dens_top": Landmark(1.276, 8.2),
    "eyes": Landmark(1.36, 24.4),
    "vertex": Landmark(1.543, 7.6),
}
"""Version 1 of the table, which banks of format 1 and their labels use."""

TRUNK_MM = 522.0
"""The mean length of one unit of the body coordinate, which is 0 at the top of the pubic symphysis
and 1 at the medial heads of the clavicles.
"""
TRUNK_SPREAD_MM = 30.0
TRUNK_RANGE = (-0.1, 1.1)
"""The range in which the body coordinate is linear in z."""
_LANDMARKS_OUTSIDE_TRUNK = ("ankle", "knee", "dens_top", "vertex")


@dataclass(frozen=True)
class Part:
    """An organ or region, delimited by two landmarks."""

    bottom: str
    top: str
    term: str
    """DICOM's defined term for BodyPartExamined."""


ORGANS = {
    "lungs": Part("lung_bottom", "lung_top", "LUNG"),
    "heart": Part("heart_bottom", "heart_top", "HEART"),
    "liver": Part("liver_bottom", "liver_top", "LIVER"),
    "kidneys": Part("kidney_bottom", "kidney_top", "KIDNEY"),
    "spleen": Part("spleen_bottom", "spleen_top", "SPLEEN"),
    "pancreas": Part("pancreas_bottom", "pancreas_top", "PANCREAS"),
    "bladder": Part("bladder_bottom", "bladder_top", "BLADDER"),
    "thyroid": Part("thyroid_bottom", "thyroid_top", "THYROID"),
    "brain": Part("brain_bottom", "brain_top", "BRAIN"),
}
REGIONS = {
    "head": Part("dens_top", "vertex", "HEAD"),
    "neck": Part("clavicle", "dens_top", "NECK"),
    "chest": Part("lung_bottom", "lung_top", "CHEST"),
    "abdomen": Part("iliac_crest_top", "liver_top", "ABDOMEN"),
    "pelvis": Part("ischium_bottom", "iliac_crest_top", "PELVIS"),
    "legs": Part("ankle", "ischium_bottom", "LOWERLIMB"),
}


@dataclass(frozen=True)
class OrganSide:
    """One of a pair of organs."""

    organ: str
    """The name of the pair in ``ORGANS``."""
    x_sign: int
    """1 for the patient's left, −1 for the right."""


ORGAN_SIDES = {
    "lung_left": OrganSide("lungs", 1),
    "lung_right": OrganSide("lungs", -1),
    "kidney_left": OrganSide("kidneys", 1),
    "kidney_right": OrganSide("kidneys", -1),
}
PARTS = ORGANS | REGIONS | {name: ORGANS[side.organ] for name, side in ORGAN_SIDES.items()}
"""A side has the landmarks of its pair, which bound it unless the atlas has measured it."""


def fit_trunk(landmarks: Mapping[str, float], table: LandmarkTable = ALL_LEVELS) -> tuple[float, float]:
    """Return the z of body coordinates 0 and 1.

    Unless both defining landmarks are given, this is a weighted linear fit with a prior on the trunk
    length. Vertebrae and the ends of the smaller organs are used only if no other landmark is given.

    Args:
        landmarks: The z in mm of at least one landmark or vertebra.
        table: The mean body coordinates to fit to.
    """
    if "symphysis_top" in landmarks and "clavicle" in landmarks:
        return landmarks["symphysis_top"], landmarks["clavicle"]
    fitted = {name: z for name, z in landmarks.items() if name in LANDMARKS_V1} or landmarks
    rows = [np.array([1, table[n].coordinate, z]) / table[n].spread_mm for n, z in fitted.items()]
    system = np.array([*rows, np.array([0, 1, TRUNK_MM]) / TRUNK_SPREAD_MM])
    pelvis_z, length_mm = np.linalg.lstsq(system[:, :2], system[:, 2])[0]
    return float(pelvis_z), float(pelvis_z + length_mm)


def compute_body_coordinates(
    z_mm: ArrayLike,
    trunk_z: tuple[float, float],
    landmarks: Mapping[str, float],
    table: LandmarkTable = ALL_LEVELS,
) -> Doubles:
    """Return the body coordinate at each of ``z_mm``.

    The coordinate is linear in the trunk. The lengths of the head and legs vary independently, so
    there it is interpolated between their landmarks.

    Args:
        z_mm: The positions to convert.
        trunk_z: The z of body coordinates 0 and 1.
        landmarks: The z in mm of the known landmarks.
        table: The landmarks' mean body coordinates.
    """
    pelvis_z, length_mm = trunk_z[0], trunk_z[1] - trunk_z[0]
    z_mm = np.asarray(z_mm, np.float64)
    knots = [(pelvis_z + coordinate * length_mm, 0.0) for coordinate in TRUNK_RANGE]
    for name in _LANDMARKS_OUTSIDE_TRUNK:
        if name in landmarks:
            knots.append((landmarks[name], table[name].coordinate - (landmarks[name] - pelvis_z) / length_mm))
    knot_z, residuals = np.array(sorted(knots)).T
    return (z_mm - pelvis_z) / length_mm + np.interp(z_mm, knot_z, residuals)


def infer_head_direction(landmarks: Mapping[str, float]) -> int:
    """Return −1 if z decreases towards the head; 1 if it increases or the landmarks are too close."""
    coordinates = np.array([ALL_LEVELS[name].coordinate for name in landmarks])
    if np.ptp(coordinates) < 0.1:
        return 1
    return 1 if (coordinates - coordinates.mean()) @ list(landmarks.values()) >= 0 else -1
