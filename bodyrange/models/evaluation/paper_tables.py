"""Reproduction of the paper's Table 1 (run times) and Table 2 (errors) from labelled scans."""

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bodyrange.errors import BodyrangeError
from bodyrange.models.array_types import Doubles, Floats
from bodyrange.models.evaluation.cross_validation import cross_validate
from bodyrange.models.evaluation.report import format_markdown_table, group_errors_by_size
from bodyrange.models.features.config import MAX_COMPONENTS, FeatureConfig
from bodyrange.models.features.histogram_stack import (
    HistogramStack,
    describe_volume,
    describe_with_vocabularies,
    sample_random_features,
)
from bodyrange.models.features.patient import compute_patient_mask
from bodyrange.models.features.vocabulary import Vocabulary
from bodyrange.models.labelled_scan import LabelledScan
from bodyrange.models.localization.bank import Bank
from bodyrange.models.paper.matching import compute_slice_distances, match_distances, match_histograms
from bodyrange.models.paper.protocol import (
    SEGMENT_SIZES_MM,
    assign_folds,
    compute_paper_error_mm,
    iter_segments,
)
from bodyrange.models.training.bank_training import train_bank
from bodyrange.models.volume import PIXEL_MM, STEP_MM, Volume, sample_uniform_levels, select_slice_indices

PAPER_FOLD_COUNT = 3
_TRAINING_FEATURE_COUNT = 60_000

ErrorsBySize = list[list[float]]
"""For each of ``SEGMENT_SIZES_MM``, the error of every segment in mm."""

TIMING_SLICE_COUNT = 100
TIMING_PROTOTYPE_COUNT = 28
_TIMING_REPEATS = 3


@dataclass(frozen=True)
class PublishedMethod:
    """One row of Table 2."""

    feature_config: FeatureConfig
    published_mm: float
    """The paper's mean error over the five sizes."""
    warp: bool = False

    @property
    def name(self) -> str:
        if self.feature_config.descriptor == "hounsfield":
            return get_variant_name(self.feature_config)
        flat, warp = " F" if self.feature_config.levels == 1 else "", " DTW" if self.warp else ""
        return f"{get_variant_name(self.feature_config)} {self.feature_config.words}{flat}{warp}"


def get_variant_name(feature_config: FeatureConfig) -> str:
    """Return the paper's name for a descriptor and its orientation, such as ``3-SURF-3 U``."""
    if feature_config.descriptor == "hounsfield":
        return "Hounsfield"
    return f"{feature_config.descriptor} {feature_config.orientation.removesuffix('pright')}".upper()


def list_published_methods() -> list[PublishedMethod]:
    """Return the rows of Table 2, with the errors that Feulner et al. report."""
    return [
        PublishedMethod(FeatureConfig("2-surf-4", "upright", 300), 15.52),
        PublishedMethod(FeatureConfig("3-surf-3", "upright", 400), 15.50),
        PublishedMethod(FeatureConfig("2-surf-4", "r1", 300), 16.42),
        PublishedMethod(FeatureConfig("2-surf-4", "r2", 150), 16.09),
        PublishedMethod(FeatureConfig("3-surf-3", "r1", 150), 16.44),
        PublishedMethod(FeatureConfig("3-surf-2", "r2", 100), 17.15),
        PublishedMethod(FeatureConfig("3-surf-3", "r2", 150), 16.74),
        PublishedMethod(FeatureConfig("3-surf-4", "r2", 200), 16.23),
        PublishedMethod(FeatureConfig("3-surf-3", "upright", 200, levels=1), 17.40),
        PublishedMethod(FeatureConfig("3-surf-3", "upright", 200), 16.02),
        PublishedMethod(FeatureConfig("3-surf-3", "upright", 100), 19.27, warp=True),
        PublishedMethod(FeatureConfig("3-surf-3", "upright", 100), 16.19),
        PublishedMethod(FeatureConfig("hounsfield", words=16), 33.64),
    ]


def get_published_seconds() -> dict[FeatureConfig, float]:
    """Return Table 1. It omits the vocabulary sizes, so these are Table 2's largest in 2-D and 3-D."""
    return {
        FeatureConfig("2-surf-4", "upright", 300): 9.0,
        FeatureConfig("2-surf-4", "r1", 300): 10.8,
        FeatureConfig("2-surf-4", "r2", 300): 11.0,
        FeatureConfig("3-surf-2", "upright", 400): 53.7,
        FeatureConfig("3-surf-3", "upright", 400): 102.2,
        FeatureConfig("3-surf-3", "r1", 400): 148.5,
        FeatureConfig("3-surf-3", "r2", 400): 154.3,
        FeatureConfig("3-surf-4", "upright", 400): 236.2,
    }


class PaperPrototype(NamedTuple):
    """A prototype in the form that ``match_histograms`` takes."""

    histograms: Floats
    coordinates: Doubles

    @classmethod
    def from_stack(
        cls, scan: LabelledScan, stack: HistogramStack, feature_config: FeatureConfig
    ) -> PaperPrototype:
        """Build the prototype of ``scan`` from its ``stack``, resampled to ``STEP_MM``."""
        levels_mm, rows = sample_uniform_levels(stack.z_mm)
        return cls(stack.compute_histograms(feature_config)[rows], scan.compute_coordinates(levels_mm))


def validate_paper_scans(scans: Sequence[LabelledScan]) -> None:
    """Raise ``bad_labels`` unless enough patients have a usable scan for cross-validation."""
    patients = {scan.patient for scan in scans if any(iter_segments(scan, scan.volume.z_mm))}
    if len(patients) < PAPER_FOLD_COUNT:
        raise BodyrangeError(
            "bad_labels",
            f"{PAPER_FOLD_COUNT} patients need a scan with landmarks and at least 160 mm of trunk "
            f"for cross-validation; only {len(patients)} have one.",
        )


def evaluate_variant(
    scans: Sequence[LabelledScan], rows: Sequence[PublishedMethod], seed: int
) -> list[ErrorsBySize]:
    """Return the errors of each of ``rows``, which must have the same descriptor and orientation.

    The features are computed once. A fold's vocabulary and prototypes come only from the patients of
    the other folds.
    """
    patient_folds, feature_config = assign_folds(scans, PAPER_FOLD_COUNT), rows[0].feature_config
    scans = [scan for scan in scans if scan.trunk_z]
    features = sample_training_features(scans, feature_config, seed)
    vocabularies = {}
    for fold in range(PAPER_FOLD_COUNT):
        training_features = np.vstack(
            [f for f, scan in zip(features, scans, strict=True) if patient_folds[scan.patient] != fold]
        )
        for word_count in {row.feature_config.words for row in rows}:
            vocabularies[fold, word_count] = Vocabulary.fit(
                training_features, word_count, seed, MAX_COMPONENTS
            )
    described = [
        describe_with_vocabularies(scan.volume, feature_config, list(vocabularies.values())) for scan in scans
    ]
    stacks = dict(zip(vocabularies, zip(*described, strict=True), strict=True))

    results = []
    for row in rows:
        errors: ErrorsBySize = [[] for _ in SEGMENT_SIZES_MM]
        for fold in range(PAPER_FOLD_COUNT):
            pairs = list(
                zip(
                    scans,
                    map(HistogramStack.select_patient_slices, stacks[fold, row.feature_config.words]),
                    strict=True,
                )
            )
            training_pairs = [(scan, stack) for scan, stack in pairs if patient_folds[scan.patient] != fold]
            references = [
                PaperPrototype.from_stack(scan, stack, row.feature_config) for scan, stack in training_pairs
            ]
            for scan, stack in pairs:
                if patient_folds[scan.patient] == fold:
                    _add_errors(errors, scan, stack, references, row)
        results.append(errors)
    return results


def sample_training_features(
    scans: Sequence[LabelledScan], feature_config: FeatureConfig, seed: int
) -> list[Floats]:
    """Return the same number of random feature vectors from each of ``scans``."""
    rng, count_per_scan = np.random.default_rng(seed), _TRAINING_FEATURE_COUNT // len(scans)
    return [
        sample_random_features(
            scan.volume, select_slice_indices(scan.volume.z_mm), feature_config, count_per_scan, rng
        )
        for scan in scans
    ]


def _add_errors(
    errors: ErrorsBySize,
    scan: LabelledScan,
    stack: HistogramStack,
    references: Sequence[PaperPrototype],
    row: PublishedMethod,
) -> None:
    if not (segments := list(iter_segments(scan, stack.z_mm))):
        return
    histograms = stack.compute_histograms(row.feature_config)
    distances = [compute_slice_distances(histograms, reference.histograms) for reference in references]
    coordinates = [reference.coordinates for reference in references]
    for size_mm, segment in segments:
        levels_mm, slices = sample_uniform_levels(stack.z_mm[segment])
        predicted, _ = match_distances(
            [table[segment][slices] for table in distances], coordinates, warp=row.warp
        )
        errors[SEGMENT_SIZES_MM.index(size_mm)].append(
            compute_paper_error_mm(scan, levels_mm[[0, -1]], predicted[[0, -1]])
        )


def find_largest_scan(scans: Sequence[LabelledScan]) -> LabelledScan:
    """Return the scan with the largest patient volume, which is a long scan of the trunk."""
    candidates = (scan for scan in scans if scan.trunk_z)
    return max(
        candidates,
        key=lambda scan: (
            compute_patient_mask(scan.volume.hu).sum(axis=(1, 2)).mean() * np.ptp(scan.volume.z_mm)
        ),
    )


def measure_cpu_seconds(scan: LabelledScan, feature_config: FeatureConfig, seed: int) -> float:
    """Return the median CPU time to describe and match a resampled volume (Table 1).

    The volume has 100 described slices. The 28 prototypes are copies of its own stack.
    """
    z_mm = np.arange(0, (TIMING_SLICE_COUNT - 1) * STEP_MM + 1, PIXEL_MM)
    volume = Volume.from_axial_slices(
        scan.volume.hu[np.linspace(0, len(scan.volume.hu) - 1, len(z_mm)).astype(int)], z_mm
    )
    features = sample_training_features([scan], feature_config, seed)[0][::6]
    vocabulary = Vocabulary.fit(features, feature_config.words, seed, feature_config.component_count)
    reference = PaperPrototype.from_stack(
        scan, describe_volume(volume, feature_config, vocabulary), feature_config
    )
    prototypes = [
        reference._replace(histograms=reference.histograms.copy()) for _ in range(TIMING_PROTOTYPE_COUNT)
    ]
    times = []
    for _ in range(_TIMING_REPEATS):
        start = time.process_time()
        match_histograms(
            describe_volume(volume, feature_config, vocabulary).compute_histograms(feature_config),
            prototypes,
            warp=False,
        )
        times.append(time.process_time() - start)
    return float(np.median(times))


class PaperTables:
    """Computes both tables as Markdown.

    Each result is cached as soon as it is computed, so an interrupted run resumes. The cache key is a
    digest of the scans, their labels, the seed and the release.

    Args:
        scans: The labelled scans.
        cache_directory: The parent directory of the cache.
        seed: The seed for feature sampling and training.
        on_progress: Called with a description of each stage.
    """

    def __init__(
        self,
        scans: Sequence[LabelledScan],
        cache_directory: Path,
        seed: int,
        on_progress: Callable[[str], None],
    ) -> None:
        digest = hashlib.sha256(repr((version("bodyrange"), seed)).encode())
        for scan in scans:
            digest.update(repr((scan.patient, scan.trunk_z, scan.landmarks, scan.limb, scan.arms)).encode())
            digest.update(scan.volume.z_mm.tobytes())
            digest.update(scan.volume.hu.data)
        self._cache_directory = cache_directory / digest.hexdigest()[:12]
        self._cache_directory.mkdir(parents=True, exist_ok=True)
        self._scans, self._seed, self._on_progress = scans, seed, on_progress

    def format_error_table(self, is_selected: Callable[[str], bool]) -> str:
        """Return Table 2 for the rows whose name ``is_selected`` accepts, then bodyrange's own methods."""
        rows, lines = [row for row in list_published_methods() if is_selected(row.name)], []
        for row in rows:
            if not self._get_cache_path(row.name).exists():
                self._on_progress(f"Cross-validating {get_variant_name(row.feature_config)}")
                same_variant = [
                    other
                    for other in rows
                    if get_variant_name(other.feature_config) == get_variant_name(row.feature_config)
                ]
                missing = [other for other in same_variant if not self._get_cache_path(other.name).exists()]
                results = evaluate_variant(self._scans, missing, self._seed)
                for other, errors in zip(missing, results, strict=True):
                    self._save_result(other.name, errors)
            lines.append((row.name, self._load_result(row.name), f"{row.published_mm:.2f}"))
        if is_selected("default"):
            methods = self._load_or_compute(
                f"default {Bank.load_default().id}", self._evaluate_product_methods
            )
            lines += [(f"`--method {method}`", errors, "") for method, errors in methods.items()]
        if not lines:
            return ""
        cells = [[name, *_format_error_cells(errors), published] for name, errors, published in lines]
        counts = ["Pieces", *(str(len(errors)) for errors in lines[0][1]), "", ""]
        return format_markdown_table(
            ["Method", *(f"{size} mm" for size in SEGMENT_SIZES_MM), "Mean", "Paper"], [*cells, counts]
        )

    def format_timing_table(self, is_selected: Callable[[str], bool]) -> str:
        """Return Table 1 for the variants whose name ``is_selected`` accepts."""
        scan, cells = find_largest_scan(self._scans), []
        for feature_config, published in get_published_seconds().items():
            if is_selected(name := get_variant_name(feature_config)):
                measured = self._load_or_compute(
                    f"time of {name}", partial(measure_cpu_seconds, scan, feature_config, self._seed)
                )
                cells.append([name, f"{measured:.2f}", f"{published:.1f}", f"{published / measured:.0f}×"])
        return format_markdown_table(["Variant", "Seconds", "Paper", "Faster by"], cells)

    def _evaluate_product_methods(self) -> dict[str, ErrorsBySize]:
        """Return the errors of ``bodyrange label``, which receives each segment alone and may reject it."""
        results = cross_validate(
            self._scans,
            PAPER_FOLD_COUNT,
            methods=("default", "paper", "dtw"),
            make_bank=partial(train_bank, seed=self._seed),
            on_progress=self._on_progress,
        )
        by_size = {method: group_errors_by_size(segments) for method, segments in results.methods.items()}
        return {
            method: [errors.get(size, []) for size in SEGMENT_SIZES_MM] for method, errors in by_size.items()
        }

    def _load_or_compute(self, name: str, compute: Callable[[], Any]) -> Any:
        if not self._get_cache_path(name).exists():
            self._on_progress(f"Measuring {name}")
            self._save_result(name, compute())
        return self._load_result(name)

    def _get_cache_path(self, name: str) -> Path:
        return self._cache_directory / f"{name.replace(' ', '_')}.json"

    def _save_result(self, name: str, result: Any) -> None:
        temp_path = self._get_cache_path(name).with_suffix(".part")
        temp_path.write_text(json.dumps(result, default=float))
        temp_path.replace(self._get_cache_path(name))

    def _load_result(self, name: str) -> Any:
        return json.loads(self._get_cache_path(name).read_text())


def _format_error_cells(errors: ErrorsBySize) -> list[str]:
    """Return mean ± standard deviation for each size that has segments, and the mean of those means."""
    mean = np.mean([np.mean(size_errors) for size_errors in errors if size_errors])
    return [*(f"{np.mean(e):.1f} ± {np.std(e):.1f}" if e else "" for e in errors), f"**{mean:.1f}**"]
