"""Evaluation beyond the paper's protocol: simulated acquisition conditions and pass/fail cases."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import ndimage

from bodyrange.models.anatomy import TRUNK_RANGE
from bodyrange.models.array_types import Doubles
from bodyrange.models.labelled_scan import LabelledScan
from bodyrange.models.localization.bank import Bank
from bodyrange.models.localization.estimate import choose_arm_term, localize_volume
from bodyrange.models.localization.extent import Extent
from bodyrange.models.segmentation import STRUCTURE_LABELS
from bodyrange.models.training.augmentation import (
    AugmentationParams,
    add_limb_pair,
    crop_to_patient,
    reslice_augmented,
    simulate_acquisition,
    synthesize_object,
)
from bodyrange.models.training.examples import ExampleSampler
from bodyrange.models.volume import AIR_HU, PIXEL_MM, Volume, select_slice_indices

ExtentPredicate = Callable[[Extent], bool]
EvaluationCase = tuple[str, Volume, ExtentPredicate | str | None]
"""A category, a volume and the expected result: a predicate, a term, or None if nothing is correct."""

_LIMB_TERMS = {
    "hip": "HIP",
    "thigh": "THIGH",
    "knee": "KNEE",
    "lower leg": "LOWERLEG",
    "ankle": "ANKLE",
    "foot": "FOOT",
}
_SPINE_EXAMINATIONS = {"CSPINE": ("T1", "C2", 140), "TSPINE": ("T12", "T1", 160), "LSPINE": ("L4", "L1", 160)}
"""The lowest and highest vertebra of each examination, and its field of view in mm."""


@dataclass(frozen=True)
class Condition:
    """An acquisition condition that the training scans lack."""

    variation: AugmentationParams
    step_mm: float = 4.0
    stature: float = 1.0
    """Magnification along z."""
    has_arms_down: bool = False

    def apply(self, scan: LabelledScan, simulator: ExampleSampler, rng: np.random.Generator) -> LabelledScan:
        """Return ``scan`` as acquired under this condition, with its ground truth transformed to match."""
        assert scan.trunk_z is not None
        z_mm = scan.volume.z_mm[select_slice_indices(scan.volume.z_mm, self.step_mm)]
        hu = reslice_augmented(crop_to_patient(scan.volume), z_mm, self.variation, rng)
        if self.has_arms_down and scan.arms != "down":
            hu = add_limb_pair(hu, simulator.sample_arms(len(hu), rng), rng)
        return replace(
            scan,
            volume=Volume.from_axial_slices(
                simulate_acquisition(hu, self.variation, rng), self.stature * z_mm
            ),
            landmarks={name: self.stature * z for name, z in scan.landmarks.items()},
            trunk_z=(self.stature * scan.trunk_z[0], self.stature * scan.trunk_z[1]),
            vertebrae={name: (x, y, self.stature * z) for name, (x, y, z) in scan.vertebrae.items()},
            organs=None,  # Only z positions are transformed, so the masks no longer apply.
        )


CONDITIONS = {
    "Prone, header says supine": Condition(AugmentationParams(roll_degrees=180, aspect=0.95)),
    "On the side, right header (25° of roll left)": Condition(
        AugmentationParams(roll_degrees=25, aspect=1.05)
    ),
    "On the side, header says supine": Condition(AugmentationParams(roll_degrees=80, aspect=1.05)),
    "Arms down": Condition(AugmentationParams(), has_arms_down=True),
    "Cardiac field of view (200 mm)": Condition(AugmentationParams(field_mm=200, field_centre_mm=(-10, 15))),
    "Spine field of view (160 mm)": Condition(AugmentationParams(field_mm=160, field_centre_mm=(45, 0))),
    "Sharp kernel": Condition(AugmentationParams(sharpness=1.5, noise_hu=20)),
    "Low dose (40 HU of noise at 2 mm)": Condition(AugmentationParams(noise_hu=40)),
    "Metal on every slice": Condition(AugmentationParams(has_metal=True)),
    "Little contrast agent (×0.3)": Condition(AugmentationParams(contrast_gain=0.3)),
    "Much contrast agent (×2)": Condition(AugmentationParams(contrast_gain=2)),
    "0.5 mm slices (their noise)": Condition(AugmentationParams(sharpness=0.5, noise_hu=25)),
    "10 mm slices": Condition(AugmentationParams(thickness_mm=10), step_mm=10),
    "Child-sized body (×0.55)": Condition(AugmentationParams(scale=0.55), stature=0.55),
    "Very small body (×0.75)": Condition(AugmentationParams(scale=0.75), stature=0.75),
    "Very large body (×1.15, 30 mm more fat)": Condition(
        AugmentationParams(scale=1.15, fat_mm=30, field_mm=500), stature=1.15
    ),
}


def evaluate_case(volume: Volume, bank: Bank, expected: ExtentPredicate | str | None) -> str:
    """Localize ``volume`` and return ``right``, ``uncertain`` or ``wrong``, according to ``expected``."""
    estimate = localize_volume(volume.select_slices(select_slice_indices(volume.z_mm)), bank)
    if term := choose_arm_term(estimate, volume, has_wrist=False):
        return "right" if term == expected else "wrong"
    if estimate.uncertainty_reason or not estimate.extent:
        return "uncertain"
    passed = expected(estimate.extent) if callable(expected) else estimate.extent.choose_term() == expected
    return "right" if passed else "wrong"


def generate_cases(scan: LabelledScan, rng: np.random.Generator) -> Iterator[EvaluationCase]:
    """Yield the pass/fail cases that can be derived from ``scan``."""
    volume = scan.volume
    if scan.limb:
        yield "Hips, legs and arms, by their term", volume, _LIMB_TERMS.get(scan.limb, "UPPERLIMB")
    if not scan.trunk_z:
        return
    coordinates = scan.compute_coordinates(volume.z_mm)
    if coordinates.mean() > -0.2 and np.ptp(volume.z_mm) > 100:
        upside_down = Volume.from_axial_slices(volume.hu[::-1, :, ::-1], -volume.z_mm[::-1])
        yield "Head and feet swapped", upside_down, lambda extent: extent.direction < 0
        yield "Head and feet as stated", volume, lambda extent: extent.direction > 0
    if coordinates[-1] > 1.42:
        for category, degrees in (("Heads", 0), ("Heads tilted by ±20°", 20), ("Heads tilted by ±20°", -20)):
            variation = AugmentationParams(tilt_degrees=(degrees, 0), field_mm=250)
            z_mm = volume.z_mm[coordinates > 1.27]
            hu = simulate_acquisition(
                reslice_augmented(crop_to_patient(volume), z_mm, variation, rng), variation, rng
            )
            yield category, Volume.from_axial_slices(hu, z_mm), "HEAD"
    if (neck := np.flatnonzero((coordinates > 1.0) & (coordinates < 1.28))).size and coordinates[-1] > 1.22:
        yield "Necks", volume.select_slices(neck), "NECK"
    yield from _generate_narrow_field_cases(scan)
    for row in range(5, len(coordinates), 20):
        category = "Single slices (right: within 0.1, or a leg as such)"
        yield (
            category,
            volume.select_slices(slice(row, row + 1)),
            partial(_is_near_coordinate, coordinates[row]),
        )


def crop_to_circular_field(
    volume: Volume, z_range_mm: tuple[float, float], centre: Doubles, width_mm: float
) -> Volume:
    """Return the slices in ``z_range_mm``, with air outside a circle of diameter ``width_mm``.

    ``centre`` is the circle's (y, x) pixel index.
    """
    selected = volume.select_slices(
        np.flatnonzero((volume.z_mm >= z_range_mm[0]) & (volume.z_mm <= z_range_mm[1]))
    )
    y, x = np.ogrid[: selected.hu.shape[1], : selected.hu.shape[2]]
    selected.hu[:, PIXEL_MM * np.hypot(y - centre[0], x - centre[1]) > width_mm / 2] = AIR_HU
    return selected


def _generate_narrow_field_cases(scan: LabelledScan) -> Iterator[EvaluationCase]:
    volume = scan.volume
    for term, (lowest, highest, width_mm) in _SPINE_EXAMINATIONS.items():
        if lowest in scan.vertebrae and highest in scan.vertebrae:
            low_mm, high_mm = scan.vertebrae[lowest][2] - 20, scan.vertebrae[highest][2] + 20
            middle_mm = np.mean(
                [position for position in scan.vertebrae.values() if low_mm < position[2] < high_mm], axis=0
            )
            centre = volume.axes @ (middle_mm - volume.get_position_mm(middle_mm[2], 0, 0)) / PIXEL_MM
            field = crop_to_circular_field(volume, (low_mm, high_mm), centre, width_mm)
            category = "Spines in a narrow field (right: so named, no large organ complete)"
            yield category, field, partial(_is_narrow_field_correct, term)
    if scan.organs is not None and {"heart_bottom", "heart_top"} <= scan.landmarks.keys():
        levels_mm = scan.landmarks["heart_bottom"] - 15, scan.landmarks["heart_top"] + 25
        field = crop_to_circular_field(
            volume, levels_mm, np.argwhere(scan.organs == STRUCTURE_LABELS["heart"])[:, 1:].mean(axis=0), 200
        )
        yield (
            "Hearts in a field of 200 mm (likewise, but the heart)",
            field,
            partial(_is_narrow_field_correct, "HEART"),
        )


def _is_narrow_field_correct(term: str, extent: Extent) -> bool:
    complete = {name for name, part in extent.get_visible_parts().items() if part.complete}
    is_heart_correct = "heart" in complete or term != "HEART"
    return (
        extent.choose_term() == term
        and is_heart_correct
        and not complete & {"lungs", "liver", "chest", "abdomen"}
    )


def _is_near_coordinate(truth: float, extent: Extent) -> bool:
    predicted = extent.get_knots()[0][1]
    return abs(predicted - truth) < 0.1 or max(predicted, truth) < TRUNK_RANGE[0]


def generate_phantom_volume(rng: np.random.Generator) -> Volume:
    """Return a cylinder or a spindle with a random synthetic cross-section."""
    section, slices = synthesize_object(rng), int(rng.choice([1, 10, 40]))
    sizes = np.sqrt(1 - rng.choice([0, 0.8]) * np.linspace(-1, 1, slices) ** 2)
    centre = np.array(section.shape) / 2
    hu = np.array(
        [
            ndimage.affine_transform(section, [1 / s] * 2, centre * (1 - 1 / s), order=1, cval=AIR_HU)
            for s in sizes
        ]
    )
    return Volume.from_axial_slices(
        simulate_acquisition(hu, AugmentationParams(noise_hu=rng.uniform(0, 20)), rng),
        5.0 * np.arange(slices),
    )
