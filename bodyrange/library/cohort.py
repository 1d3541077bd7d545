"""One run of ``bodyrange extract``: plan the outputs of every series, run them in parallel, and resume."""

import hashlib
import json
import os
import pickle
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any

from bodyrange.errors import BodyrangeError
from bodyrange.io import InputFile, Series
from bodyrange.io.masks import MaskFinder, iter_volume_paths
from bodyrange.io.nnunet import DESCRIPTION_NAME, VOLUME_SUFFIX_PATTERN, NnunetDataset
from bodyrange.labels.cropping import CropOptions
from bodyrange.labels.export import (
    OutputDirectory,
    allocate_unique_path,
    append_to_stem,
    get_file_stem,
    list_series_files,
    replace_format_suffix,
)
from bodyrange.labels.filters import Filters
from bodyrange.labels.studies import rank_series
from bodyrange.library.batch import BatchResult, Labeller, LabellingBatch
from bodyrange.library.extraction import NIFTI_SUFFIX, CropPlan, CropResult, MaskPlan, SeriesExtractor
from bodyrange.library.manifest import MANIFEST_NAME, Manifest, Row

_WRITTEN_OUTCOMES = ("cropped", "uncropped")
_StudyKey = tuple[str, ...]


@dataclass(frozen=True)
class ExtractionOptions:
    """Everything that determines the outputs of a series, apart from its files and the labeller."""

    parts: Sequence[str]
    margin_mm: float | None = None
    box: bool | None = None
    """None crops volume output in-plane, and keeps the full slices of DICOM output."""
    to_nifti: bool = False
    replace_tags: bool = False
    masks: Sequence[Path] = ()
    filters: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Values by filter name. ``coverage`` applies to each of ``parts`` in turn."""
    is_best_per_study: bool = False

    def parse_parts(self) -> list[tuple[CropOptions, Filters | None]]:
        """Return the crop options and the filters of each part. Raises ``BodyrangeError`` if invalid."""
        parsed = []
        for part in dict.fromkeys(self.parts):
            options = CropOptions.parse(part, use_box=self.box is not False, margin_mm=self.margin_mm)
            values = dict(self.filters)
            if values.keys() & {"coverage", "not_coverage"}:
                values["part"] = [*options.part_names, *values.get("part", [])]
            parsed.append((options, Filters.parse(values) if values else None))
        return parsed


class CohortExtraction:
    """Extracts parts from every series under ``paths`` into ``directory``, and records a manifest there."""

    def __init__(
        self,
        paths: Sequence[Path],
        directory: Path,
        options: ExtractionOptions,
        labeller: Labeller,
        jobs: int | None = None,
    ) -> None:
        self._paths, self._directory, self._options, self._jobs = paths, directory, options, jobs
        self._parts = options.parse_parts()
        needs_wrists = any(
            crop.part_selector.needs_wrists or (filters and filters.needs_wrists)
            for crop, filters in self._parts
        )
        self._labeller = replace(labeller, wrists=needs_wrists)
        self._mask_finder = MaskFinder(options.masks) if options.masks else None
        self._datasets: dict[Path, NnunetDataset] = {}
        self._chosen_by_study: dict[_StudyKey, Row] = {}
        self.manifest = Manifest(directory)
        self._used_paths = {self.manifest.path, *self.manifest.list_previous_outputs()}
        self.outcome_counts: Counter[str] = Counter()
        """The number of this run's rows with each outcome, including resumed rows."""
        self.resumed_count = 0

    def iter_results(self) -> Iterator[CropResult]:
        """Run the extraction, and yield each new row of the manifest once it is recorded."""
        paths = self._paths
        if self.manifest.path.exists():  # Earlier outputs inside an input directory are not inputs.
            paths = [kept for path in paths for kept in _exclude_directory(path, self._directory.resolve())]
        with LabellingBatch(paths, self._labeller, self._jobs) as batch, self.manifest:
            self._outputs = OutputDirectory(self._directory, self._paths, batch.iter_files())
            self._is_only_scan = bool(self._mask_finder) and batch.count_matching(self._is_scan) == 1
            try:
                for result in self._iter_series_results(batch):
                    yield self._record(result)
            finally:
                self._write_dataset_descriptions()
            if not self.outcome_counts:
                raise BodyrangeError("no_series", "Every input is a mask or a further channel, not a scan.")
            for entry in batch.skipped:
                if Path(entry.file).name not in (MANIFEST_NAME, DESCRIPTION_NAME):
                    outcome = "failed" if entry.is_failure else "excluded"
                    row = {"source": _normalize_path(entry.file), "outcome": outcome, "reason": entry.reason}
                    yield self._record(CropResult(row | {"version": self._version}, ""))

    def _record(self, result: CropResult) -> CropResult:
        self.manifest.add(result.row)
        self.outcome_counts[result.row["outcome"]] += 1
        return result

    def _iter_series_results(self, batch: LabellingBatch) -> Iterator[CropResult]:
        options = self._options
        extractor = SeriesExtractor(
            self._outputs, options.to_nifti, bool(options.box) and not options.to_nifti, options.replace_tags
        )

        def make_task(series: Series) -> Callable[[Labeller], Any] | None:
            plans = self._plan_series(series)
            return partial(extractor.extract_parts, series, plans, None) if plans else None

        tasks = self._choose_per_study(batch, extractor) if options.is_best_per_study else make_task
        for _, (_, results) in batch.map_series(tasks):
            yield from results

    def _choose_per_study(
        self, batch: LabellingBatch, extractor: SeriesExtractor
    ) -> Callable[[Series], Callable[[Labeller], Any] | None]:
        """Label every series in a dry run, and return the task factory for a second pass in the same order."""
        plans_by_series: list[list[CropPlan]] = []

        def make_dry_task(series: Series) -> Callable[[Labeller], Any] | None:
            plans_by_series.append(plans := self._plan_series(series))
            return partial(extractor.extract_parts, series, plans, None, is_dry_run=True) if plans else None

        compressed_labels: list[bytes] = []  # A cohort's labels would otherwise dominate the memory use.
        candidates: dict[_StudyKey, list[tuple[int, Row]]] = defaultdict(list)
        for index, (_, (labelled, results)) in enumerate(batch.map_series(make_dry_task)):
            compressed_labels.append(zlib.compress(pickle.dumps(labelled), 1))
            for row, _ in results:
                if row["outcome"] in _WRITTEN_OUTCOMES and row["study_uid"]:
                    candidates[_get_study_key(row)].append((index, row))

        def load_label(index: int) -> BatchResult:
            return pickle.loads(zlib.decompress(compressed_labels[index]))

        names_by_part = {options.part_selector.name: options.part_names for options, _ in self._parts}
        for key, study_candidates in candidates.items():
            labels = [load_label(index).label for index, _ in study_candidates]
            best = rank_series(labels, names_by_part[study_candidates[0][1]["part"]])[0]
            self._chosen_by_study.setdefault(key, study_candidates[labels.index(best)][1])
        remaining_plans, label_indices = iter(plans_by_series), count()

        def make_task(series: Series) -> Callable[[Labeller], Any] | None:
            if not (plans := [self._exclude_unless_chosen(plan) for plan in next(remaining_plans)]):
                return None
            return partial(extractor.extract_parts, series, plans, load_label(next(label_indices)))

        return make_task

    def _exclude_unless_chosen(self, plan: CropPlan) -> CropPlan:
        chosen = self._chosen_by_study.get(_get_study_key(plan.row), plan.row)
        if chosen["fingerprint"] == plan.row["fingerprint"]:
            return plan
        name = chosen["series_uid"] or chosen["source"]
        return replace(plan, exclusion=f"Another series of the study was chosen: {name}.")

    def _is_scan(self, series: Series) -> bool:
        if series.instances and series.instances[0].is_dicom:
            return True
        path = Path(series.source)
        if dataset := self._get_dataset(path):
            return dataset.is_primary_image(path)
        return not (self._mask_finder and self._mask_finder.is_mask(path))

    def _get_dataset(self, path: Path) -> NnunetDataset | None:
        if (root := NnunetDataset.find_root(path)) and root not in self._datasets:
            self._datasets[root] = NnunetDataset.read(root)
        return self._datasets[root] if root else None

    def _plan_series(self, series: Series) -> list[CropPlan]:
        """Return a plan for each part that the manifest does not already have for ``series``."""
        if not self._is_scan(series):
            return []
        source = Path(series.source)
        is_volume_file = bool(series.instances and series.instances[0].volume_header)
        dataset = self._get_dataset(source) if is_volume_file else None
        masks, needs_mask = self._find_masks(series, dataset)
        inputs_digest = self._digest_inputs(series, masks)
        plans = []
        for options, filters in self._parts:
            part = options.part_selector.name
            row = {
                "source": _normalize_path(series.source),
                "study_uid": series.study_uid or "",
                "series_uid": series.series_uid or "",
                "patient_id": series.patient.id or "",
                "part": part,
                "version": self._version,
                "fingerprint": hashlib.sha256(f"{inputs_digest} {part}".encode()).hexdigest()[:24],
            }
            if previous_row := self.manifest.resume(row["fingerprint"]):
                self.resumed_count += 1
                self.outcome_counts[previous_row["outcome"]] += 1
                if previous_row["outcome"] in _WRITTEN_OUTCOMES and row["study_uid"]:
                    self._chosen_by_study[_get_study_key(row)] = row
                continue
            self._used_paths.difference_update(self.manifest.pop_previous_outputs(row))
            if dataset:
                output, *mask_outputs = (
                    self._allocate_dataset_path(dataset, path, part) for path in (source, *masks)
                )
            else:
                output = self._allocate_scan_path(series, part, is_volume_file)
                mask_outputs = [self._allocate_mask_path(mask, source, output, part) for mask in masks]
            mask_plans = [
                MaskPlan(mask, mask_output, self._options.to_nifti or _is_seg_path(mask))
                for mask, mask_output in zip(masks, mask_outputs, strict=True)
            ]
            plans.append(CropPlan(options, filters, row, output, mask_plans, needs_mask))
        return plans

    def _find_masks(self, series: Series, dataset: NnunetDataset | None) -> tuple[list[Path], bool]:
        """Return the files and directories to crop with ``series``, and whether it must have any."""
        source, masks = Path(series.source), []
        if series.unsupported_reason and not dataset:
            return [], False
        if self._mask_finder:
            masks = self._mask_finder.find(source, series.series_uid, is_only_scan=self._is_only_scan)
        if dataset is None:
            return masks, bool(self._mask_finder)
        label_path = dataset.get_label_path(source)
        masks = list(
            dict.fromkeys(map(Path, map(_normalize_path, [label_path] * label_path.is_file() + masks)))
        )
        is_training_case = source.absolute().parent.name == "imagesTr"
        if not masks and is_training_case and (self._mask_finder or label_path.parent.is_dir()):
            return [], True
        return [*dataset.list_other_channels(source), *masks], False

    def _allocate_scan_path(self, series: Series, part: str, is_volume_file: bool) -> Path:
        if is_volume_file:
            return self._allocate_path(
                append_to_stem(self._outputs.get_mirrored_path(series.source), f"_{part}")
            )
        return self._allocate_path(self._directory / f"{series.series_uid or 'series'}_{part}")

    def _allocate_mask_path(self, mask: Path, scan: Path, scan_output: Path, part: str) -> Path:
        if _is_seg_path(mask):
            return self._allocate_path(
                scan_output.with_name(f"{get_file_stem(scan_output.name)}_seg{NIFTI_SUFFIX}")
            )
        directory = scan_output.parent
        # Masks in a directory of their own often have the names of their scans.
        if not self._is_only_scan and mask.absolute().parent != scan.absolute().parent:
            directory /= mask.absolute().parent.name
        return self._allocate_path(
            append_to_stem(directory / mask.name, f"_{part}"), is_directory=mask.is_dir()
        )

    def _allocate_dataset_path(self, dataset: NnunetDataset, path: Path, part: str) -> Path:
        output = self._get_dataset_output(dataset, part) / path.absolute().parent.name / path.name
        return self._allocate_path(output, is_directory=path.is_dir())

    def _allocate_path(self, path: Path, *, is_directory: bool = False) -> Path:
        if self._options.to_nifti and not is_directory:
            path = replace_format_suffix(path, NIFTI_SUFFIX)
        return allocate_unique_path(path, self._used_paths)

    def _get_dataset_output(self, dataset: NnunetDataset, part: str) -> Path:
        """Return the root of a dataset's copy. Its file names are fixed, so each part needs its own."""
        root = self._outputs.get_mirrored_path(str(dataset.root))
        return root if len(self._parts) == 1 else self._directory / part / root.relative_to(self._directory)

    def _write_dataset_descriptions(self) -> None:
        for dataset in self._datasets.values():
            self._outputs.register_inputs([InputFile.from_source(dataset.root / DESCRIPTION_NAME)])
            for options, _ in self._parts if dataset.description is not None else ():
                root = self._get_dataset_output(dataset, options.part_selector.name)
                description = dataset.describe_copy(root, NIFTI_SUFFIX if self._options.to_nifti else None)
                self._outputs.write(root / DESCRIPTION_NAME, [json.dumps(description, indent=2).encode()])

    def _digest_inputs(self, series: Series, masks: Sequence[Path]) -> str:
        """Return a digest that changes with the options, the version, the bank or any input file."""
        paths = {file.path for file in list_series_files(series) if file.path}
        paths.update(path for mask in masks for path in iter_volume_paths(mask))
        states = sorted((_normalize_path(path), *_get_file_state(path)) for path in paths)
        identity = _normalize_path(series.source), [instance.sop_uid for instance in series.instances[:1]]
        return hashlib.sha256(repr((self._settings_text, identity, states)).encode()).hexdigest()

    @cached_property
    def _settings_text(self) -> str:
        options = replace(
            self._options, parts=(), masks=(), filters=dict(sorted(self._options.filters.items()))
        )
        bank_id, modality = self._labeller.load_models()[0].id, self._labeller.modality
        return repr((options, bool(self._options.masks), self._version, bank_id, modality))

    @cached_property
    def _version(self) -> str:
        return metadata.version("bodyrange")


def _exclude_directory(path: Path, directory: Path) -> Iterator[Path]:
    """Yield paths that together contain everything in ``path`` except its subdirectory ``directory``."""
    if path.resolve() not in directory.parents:
        yield path
        return
    for child in sorted(path.iterdir()):
        if child.resolve() != directory:
            yield from [child] if child.is_symlink() else _exclude_directory(child, directory)


def _is_seg_path(mask: Path) -> bool:
    return mask.is_file() and not VOLUME_SUFFIX_PATTERN.search(mask.name)


def _get_study_key(row: Row) -> _StudyKey:
    return row["patient_id"], row["study_uid"], row["part"]


def _get_file_state(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:  # Reading the file reports the error.
        return ()
    return status.st_size, status.st_mtime_ns


def _normalize_path(path: str | Path) -> str:
    return os.path.normpath(Path(path).absolute())
