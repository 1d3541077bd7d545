"""The locator's evaluation: targeted CT fields, real MR and objects, on persons that it has not seen."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import ndimage

from bodyrange.models.anatomy import TRUNK_MM
from bodyrange.models.evaluation.scenarios import crop_to_circular_field, generate_phantom_volume
from bodyrange.models.labelled_scan import LabelledMr, LabelledScan
from bodyrange.models.localization.bank import Bank
from bodyrange.models.localization.estimate import choose_arm_term
from bodyrange.models.localization.extent import CoordinateMapping
from bodyrange.models.locator.ct import localize_ct
from bodyrange.models.locator.location import Location
from bodyrange.models.locator.model import Locator
from bodyrange.models.volume import AIR_HU, PIXEL_MM, OrientedVolume, Volume, select_slice_indices

_MAX_ERROR_MM = 50.0
_FIELD_WIDTHS_MM, _FIELD_LENGTHS_MM = (120, 220), (80, 220)
_CHILD_SCALE = 0.6


@dataclass
class LocatorResults:
    """For each kind of input, how many were tried, located, wrong, within ``error_mm`` and rightly named."""

    counts: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def add(self, category: str, *, located: bool, **outcomes: bool) -> None:
        """Count one input. ``outcomes`` count only if it is ``located``."""
        self.counts[category].update({"tried": 1, "located": int(located)})
        self.counts[category].update({name: int(located and value) for name, value in outcomes.items()})

    def format_table(self) -> str:
        """Return the counts as a Markdown table."""
        columns = ("tried", "located", "wrong", "within_bound", "right_term")
        rows = [
            "| Input | Count | Located | Of those, wrong | Within `error_mm` | Right term |",
            "|---" * 6 + "|",
        ]
        for category, counts in self.counts.items():
            rows.append(f"| {category} | {' | '.join(str(counts.get(name, '–')) for name in columns)} |")
        return "\n".join(rows) + "\n"


def sample_targeted_fields(scan: LabelledScan, count: int, rng: np.random.Generator) -> Iterator[Volume]:
    """Yield narrow square or circular fields, each centred on a random voxel of soft tissue or bone."""
    volume = scan.volume
    centres = 4 * np.argwhere(ndimage.minimum_filter(volume.hu[::4, ::4, ::4], 3) > -200)
    for row, *centre in rng.choice(centres, count):
        width_mm, length_mm = rng.uniform(*_FIELD_WIDTHS_MM), rng.uniform(*_FIELD_LENGTHS_MM)
        z_range_mm = volume.z_mm[row] - length_mm / 2, volume.z_mm[row] + length_mm / 2
        cropped = crop_to_circular_field(volume, z_range_mm, np.array(centre), rng.choice([1, 2]) * width_mm)
        cropped = cropped.select_slices(select_slice_indices(cropped.z_mm))
        radius = round(width_mm / 2 / PIXEL_MM)
        rows, columns = (slice(max(index - radius, 0), index + radius) for index in centre)
        yield Volume.from_axial_slices(cropped.hu[:, rows, columns], cropped.z_mm)


def evaluate_ct_fields(
    scans: Sequence[LabelledScan], locator: Locator, fields_per_scan: int, results: LocatorResults
) -> None:
    """Add the outcomes for targeted fields of ``scans``: by the locator alone, and by the whole method."""
    for scan in scans:
        if not scan.trunk_z:
            continue
        for volume in sample_targeted_fields(
            scan, fields_per_scan, np.random.default_rng(list(scan.name.encode()))
        ):
            truth = scan.compute_coordinates(volume.z_mm[[0, -1]])
            for category, scale in (
                ("locator alone", 1),
                (f"locator alone, body × {_CHILD_SCALE}", _CHILD_SCALE),
            ):
                oriented = volume.to_oriented()
                scaled = replace(oriented, affine=np.diag([scale, scale, scale, 1]) @ oriented.affine)
                votes = locator.collect_votes([scaled], is_ct=True)
                location = Location.from_votes(votes, *scale * volume.z_mm[[0, -1]], is_ct=True)
                error_mm = _compute_error_mm(location.mapping, truth)
                results.add(
                    f"Targeted CT, {category}",
                    located=not location.uncertainty_reason,
                    wrong=error_mm > _MAX_ERROR_MM,
                    within_bound=scale * error_mm <= location.error_mm,
                )
            _add_ct_outcome("Targeted CT, whole method", volume, truth, locator, results)


def evaluate_mr(scans: Sequence[LabelledMr], locator: Locator, results: LocatorResults) -> None:
    """Add the outcome for each of ``scans``. The tolerance grows with the error of its true level."""
    for scan in scans:
        z_mm = np.sort(scan.volume.corners_mm[:, 2])[[0, -1]]
        location = Location.from_votes(locator.collect_votes([scan.volume], is_ct=False), *z_mm, is_ct=False)
        error_mm = TRUNK_MM * abs(float(location.mapping.coordinates.mean()) - scan.centre_level)
        for category in ("MR, all", f"MR, {scan.term}"):
            results.add(
                category,
                located=not location.uncertainty_reason,
                wrong=error_mm > _MAX_ERROR_MM + TRUNK_MM * scan.level_spread,
                right_term=location.choose_term() == scan.term,
            )


def evaluate_objects(locator: Locator, count: int, rng: np.random.Generator, results: LocatorResults) -> None:
    """Add the outcomes for drawn phantoms, as CT and as MR. Every located one is wrong."""
    for _ in range(count):
        volume = generate_phantom_volume(rng)
        _add_ct_outcome("Drawn phantoms, CT", volume, None, locator, results)
        oriented = volume.to_oriented()
        votes = locator.collect_votes(
            [OrientedVolume(oriented.values - AIR_HU, oriented.affine)], is_ct=False
        )
        location = Location.from_votes(votes, *volume.z_mm[[0, -1]], is_ct=False)
        results.add("Drawn phantoms, MR", located=not location.uncertainty_reason, wrong=True)


def _add_ct_outcome(
    category: str, volume: Volume, truth: np.ndarray | None, locator: Locator, results: LocatorResults
) -> None:
    """Count a label as wrong if it is too far from ``truth``, reversed, or of an arm."""
    estimate = localize_ct(volume, Bank.load_default(), locator=locator)
    if choose_arm_term(estimate, volume, has_wrist=False):
        results.add(category, located=True, wrong=True)
    elif truth is None or not estimate.extent:
        results.add(category, located=not estimate.uncertainty_reason, wrong=True)
    else:
        error_mm = _compute_error_mm(estimate.extent.mapping, truth)
        results.add(
            category,
            located=not estimate.uncertainty_reason,
            wrong=error_mm > _MAX_ERROR_MM or estimate.extent.direction < 0,
            within_bound=error_mm <= (estimate.error_mm or 0),
        )


def _compute_error_mm(mapping: CoordinateMapping, truth: np.ndarray) -> float:
    """Return the mean error at the two ends of the scan."""
    return float(TRUNK_MM * np.abs(mapping.coordinates[[0, -1]] - truth).mean())
