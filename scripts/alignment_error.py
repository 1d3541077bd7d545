"""Measure the slice alignment error on the one real pair of scans, and on simulated second scans of the others.

python -m scripts.alignment_error ../shared/ct/labels.json
"""

import argparse
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from scipy import ndimage

from bodyrange.errors import BodyrangeError
from bodyrange.io import InputFile, find_series
from bodyrange.io.training_set import load_training_set
from bodyrange.labels.alignment import align_series
from bodyrange.labels.pipeline import label_series
from bodyrange.labels.schema import LabellingResult
from bodyrange.models.labelled_scan import LabelledScan
from bodyrange.models.localization.bank import Bank
from bodyrange.models.training.augmentation import AugmentationParams, crop_to_patient, simulate_acquisition
from bodyrange.models.volume import AIR_HU, PIXEL_MM, Volume, select_slice_indices
from tests import builders

REAL_PAIR = ("c4kc-kits-2", "c4kc-kits-4")
BREATHING_ORGANS = ("lung_bottom", "heart", "liver", "kidney", "spleen", "pancreas")
DIAPHRAGM_COORDINATE, BREATH_RADIUS_MM = 0.62, 110
"""The body coordinate that breathing moves most, and the distance over which that motion fades."""
BEND_WAVELENGTH_MM = 500


@dataclass(frozen=True)
class Scenario:
    """How a simulated second scan differs. Slice positions, z range and table offset always do."""

    breath_mm: float = 0.0
    """Displacement of the organs at the diaphragm. Spine and skin do not move."""
    pose: float = 0.0
    """At 1: 6° of roll, 3° of tilt, 4 % of girth, and a stretch along the body that moves slices by 5 mm."""
    scanner: AugmentationParams = field(default_factory=AugmentationParams)
    length_fraction: float = 0.8
    """Length, as a fraction of the first scan's."""


SCENARIOS = {
    "Another breath (15 mm)": Scenario(breath_mm=15),
    "Another pose": Scenario(pose=1),
    "Other contrast": Scenario(scanner=AugmentationParams(contrast_gain=0.2, offset_hu=-10)),
    "Noise (40 HU) and a sharp kernel": Scenario(scanner=AugmentationParams(noise_hu=40, sharpness=1)),
    "All four": Scenario(
        15, 1, AugmentationParams(contrast_gain=0.2, offset_hu=-10, noise_hu=40, sharpness=1)
    ),
    "Pose and noise, a quarter of the length": Scenario(
        pose=1, scanner=AugmentationParams(noise_hu=20), length_fraction=0.25
    ),
    "Pose and noise, a 200 mm field": Scenario(pose=1, scanner=AugmentationParams(noise_hu=20, field_mm=200)),
}


@dataclass(frozen=True)
class ScanPair:
    """Two labelled scans, and the true correspondence between them."""

    name: str
    patient: str
    first: LabellingResult
    second: LabellingResult
    levels_mm: dict[str, tuple[float, float]]
    """The z of each landmark and vertebra in the first scan and in the second."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("labels", type=Path)
    parser.add_argument(
        "--tuning", action="store_true", help="use the half of the patients on which the constants were tuned"
    )
    arguments = parser.parse_args()
    scans = load_training_set(arguments.labels)
    print_report(list(iter_scan_pairs(scans, Bank.load_default(), tuning=arguments.tuning)))


def iter_scan_pairs(scans: list[LabelledScan], bank: Bank, *, tuning: bool) -> Iterator[ScanPair]:
    """Yield the real pair, one simulated pair per scan and scenario, and pairs of different patients.

    The patients are split in half, and ``tuning`` selects the half on which the constants were tuned.
    """
    first, second = (next(scan for scan in scans if scan.name == name) for name in REAL_PAIR)
    first_levels, second_levels = _get_levels_mm(first), _get_levels_mm(second)
    common_levels = {
        name: (first_levels[name], second_levels[name]) for name in first_levels if name in second_levels
    }
    yield ScanPair(
        "Real",
        first.patient,
        _label_volume(first.volume, bank),
        _label_volume(second.volume, bank),
        common_levels,
    )
    usable = [scan for scan in scans if len(_get_levels_mm(scan)) >= 10 and scan.name not in REAL_PAIR]
    selected = [scan for scan in usable if zlib.crc32(scan.patient.encode()) % 2 == tuning]
    for scan, other in zip(selected, selected[1:] + selected[:1], strict=True):
        rng = np.random.default_rng(zlib.crc32(scan.name.encode()))
        first_result, body = _label_volume(scan.volume, bank), crop_to_patient(scan.volume)
        for name, scenario in SCENARIOS.items():
            volume, levels_mm = _simulate_second_scan(scan, body, scenario, rng)
            yield ScanPair(name, scan.patient, first_result, _label_volume(volume, bank), levels_mm)
        first_levels, second_levels = _get_levels_mm(scan), _get_levels_mm(other)
        if (
            len(
                common_levels := {
                    name: (first_levels[name], second_levels[name])
                    for name in first_levels
                    if name in second_levels
                }
            )
            >= 3
        ):
            yield ScanPair(
                "Another person", scan.patient, first_result, _label_volume(other.volume, bank), common_levels
            )


def print_report(scan_pairs: list[ScanPair]) -> None:
    """Align each pair, and print a Markdown table of the errors per scenario."""
    print(
        "| | Pairs | Refused | Bones, mm | Organs, mm | All, mm | Worst pair, mm | Within error_mm | CPU, ms |"
    )
    pairs_by_name = defaultdict(list)
    for pair in scan_pairs:
        pairs_by_name[pair.name].append(pair)
    for name, group in pairs_by_name.items():
        bones, organs, means, within_bound, seconds = [], [], [], [], []
        for pair in group:
            start = time.process_time()
            try:
                alignment = align_series(pair.first, pair.second)
            except BodyrangeError:
                continue
            seconds.append(time.process_time() - start)
            errors = {level: abs(alignment.z_mm(a) - b) for level, (a, b) in pair.levels_mm.items()}
            organs += [error for level, error in errors.items() if level.startswith(BREATHING_ORGANS)]
            bones += [error for level, error in errors.items() if not level.startswith(BREATHING_ORGANS)]
            means.append(np.mean(list(errors.values())))
            within_bound.append(means[-1] <= alignment.error_mm)
        figures = (np.mean(bones), np.mean(organs), np.mean(bones + organs), max(means))
        cells = (name, len(group), len(group) - len(means), *(f"{figure:.1f}" for figure in figures))
        print(
            "|",
            *(f"{cell} |" for cell in cells),
            f"{np.mean(within_bound):.0%} | {1000 * np.median(seconds):.0f} |",
        )


def _get_levels_mm(scan: LabelledScan) -> dict[str, float]:
    return scan.landmarks | {name: centre[2] for name, centre in scan.vertebrae.items()}


def _label_volume(volume: Volume, bank: Bank) -> LabellingResult:
    [series] = find_series([InputFile.from_source(builders.make_nifti_image(volume).to_bytes())]).series
    labelled = label_series(series, bank)
    return LabellingResult(labelled.label, labelled.stack)


def _simulate_second_scan(
    scan: LabelledScan, body: Volume, scenario: Scenario, rng: np.random.Generator
) -> tuple[Volume, dict[str, tuple[float, float]]]:
    """Return the simulated volume, and the z of each level in ``scan`` and in that volume."""
    breath_mm, roll, tilt, girth, bend_mm = rng.choice([-1, 1], 5) * [
        scenario.breath_mm,
        *(scenario.pose * np.array([np.radians(6), np.radians(3), 0.04, 5])),
    ]
    bottom_mm, length_mm = body.z_mm[0], np.ptp(body.z_mm)
    step_mm = max(
        np.diff(sampled_z_mm := body.z_mm[select_slice_indices(body.z_mm, None)]).mean()
        * rng.uniform(0.6, 1),
        3,
    )
    z_mm = np.arange(0, scenario.length_fraction * np.ptp(sampled_z_mm), step_mm)
    z_mm += bottom_mm + (length_mm - z_mm[-1]) * rng.uniform(0.3, 0.7)
    bones_mm = z_mm + bend_mm * np.sin(2 * np.pi * (z_mm / BEND_WAVELENGTH_MM + rng.random()))
    diaphragm_mm = np.interp(DIAPHRAGM_COORDINATE, [0, 1], scan.trunk_z)
    breaths_mm = breath_mm * np.exp(-(((bones_mm - diaphragm_mm) / BREATH_RADIUS_MM) ** 2))

    middle = np.array(body.hu.shape[1:])[:, None, None] / 2
    y, x = np.indices(body.hu.shape[1:]) - middle - rng.uniform(-3, 3, (2, 1, 1))
    y, x = (1 + girth) * np.array([y * np.cos(roll) - x * np.sin(roll), y * np.sin(roll) + x * np.cos(roll)])
    organ_weights = _compute_organ_weights(y / middle[0], x / middle[1])
    hu = np.empty((len(z_mm), *y.shape), np.float32)
    for image, bone_mm, organ_mm in zip(hu, bones_mm, breaths_mm, strict=True):
        source_mm = bone_mm + organ_mm * organ_weights + np.tan(tilt) * PIXEL_MM * x
        coordinates = [np.interp(source_mm, body.z_mm, range(len(body.hu))), y + middle[0], x + middle[1]]
        ndimage.map_coordinates(body.hu, coordinates, image, order=1, cval=AIR_HU)

    table_mm, levels_mm = rng.uniform(-500, 500), {}
    for name, level_mm in _get_levels_mm(scan).items():
        source_z_mm = bones_mm + breaths_mm * name.startswith(BREATHING_ORGANS)
        if source_z_mm[0] <= level_mm <= source_z_mm[-1]:
            levels_mm[name] = level_mm, float(np.interp(level_mm, source_z_mm, z_mm)) + table_mm
    return Volume.from_axial_slices(
        simulate_acquisition(hu, scenario.scanner, rng), z_mm + table_mm
    ), levels_mm


def _compute_organ_weights(y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return 1 where organs lie, fading to 0 at the skin and the spine. ``y`` and ``x`` span −1 to 1."""
    within_skin = np.clip((0.85 - np.hypot(y, x)) / 0.25, 0, 1)
    outside_spine = np.clip((np.hypot((y - 0.45) / 0.35, x / 0.15) - 1) / 0.7, 0, 1)
    return within_skin * outside_spine


if __name__ == "__main__":
    main()
