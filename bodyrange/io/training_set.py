"""Load scans for training or evaluation from a labels file or a directory of scans with masks."""

from codecs import BOM_UTF8
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ValidationError, field_validator, model_validator

from bodyrange.concurrency import map_in_threads
from bodyrange.errors import BodyrangeError, describe_validation_error
from bodyrange.io import Series, find_series
from bodyrange.io.discovery import SeriesScanner
from bodyrange.io.masks import MaskFinder, index_seg_files, iter_volume_paths, read_segmentation
from bodyrange.io.nnunet import DESCRIPTION_NAME, get_case_name
from bodyrange.models import segmentation
from bodyrange.models.anatomy import LANDMARKS, VERTEBRAE, fit_trunk, infer_head_direction
from bodyrange.models.labelled_scan import CONTRAST_PHASES, MASKED_ORGANS, LabelledScan
from bodyrange.models.volume import PIXEL_MM, Volume

_DEFAULT_MASK_PATHS = [
    Path(stem + suffix) for stem in ("segmentations", "segmentation") for suffix in ("", ".nii", ".nii.gz")
]


class _StrictModel(BaseModel, allow_inf_nan=False):
    """Rejects unknown keys, except descriptive ones and those that start with an underscore."""

    descriptive_keys: ClassVar[tuple[str, ...]] = ()
    """Keys that document a data set and do not affect training."""

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        known_keys = [*cls.model_fields, *cls.descriptive_keys]
        keys = data if isinstance(data, dict) else ()
        if unknown := [key for key in keys if key not in known_keys and not key.startswith("_")]:
            raise ValueError(
                f"unknown keys {unknown}; expected {', '.join(cls.model_fields)}, "
                "or a key that starts with an underscore for a comment"
            )
        return data


class _ScanEntry(_StrictModel):
    """One scan in a labels file."""

    descriptive_keys = ("licence", "license", "credit", "exact", "z_mm")

    file: Path
    patient: str
    landmarks: dict[str, float] = {}
    pelvis_z: float | None = None
    clavicle_z: float | None = None
    cut: tuple[str, ...] = ()
    limb: str | None = None
    arms: Literal["down", "up", "unseen"] = "unseen"
    wrists: tuple[tuple[float, float, float], ...] = ()
    organs: Path | None = None
    masks: Path | None = None
    """Like ``organs``, but landmarks and vertebrae that are not listed are derived from the masks."""
    vertebrae: dict[str, tuple[float, float, float]] = {}
    contrast: str | None = None

    @field_validator("vertebrae")
    @classmethod
    def _validate_vertebrae(cls, vertebrae: dict[str, tuple]) -> dict[str, tuple]:
        if unknown := vertebrae.keys() - VERTEBRAE.keys():
            raise ValueError(f"unknown vertebrae {sorted(unknown)}; expected C2 to S1")
        return vertebrae

    @field_validator("contrast")
    @classmethod
    def _validate_contrast(cls, contrast: str | None) -> str | None:
        if contrast not in (*CONTRAST_PHASES, None):
            raise ValueError(f"the contrast must be one of {', '.join(CONTRAST_PHASES)}")
        return contrast

    @field_validator("landmarks")
    @classmethod
    def _validate_landmarks(cls, landmarks: dict[str, float]) -> dict[str, float]:
        if unknown := landmarks.keys() - LANDMARKS.keys():
            raise ValueError(f"unknown landmarks {sorted(unknown)}; expected {', '.join(LANDMARKS)}")
        return landmarks


class _LabelsFile(_StrictModel):
    descriptive_keys = ("licence", "license", "credit", "landmarks")

    scans: list[_ScanEntry]
    organs: dict[int, str] | None = None
    """Structure name of each mask value."""


def load_training_set(
    path: Path, masks: Sequence[Path] = (), report: Callable[[str], None] = lambda message: None
) -> list[LabelledScan]:
    """Load labelled scans.

    Args:
        path: A labels file, whose paths are relative to it; or a directory of scans, or its dataset.json.
        masks: Mask locations for a directory of scans; see ``MaskFinder``.
        report: Called with a message for each scan of a directory that is skipped.

    Raises:
        BodyrangeError: The labels are invalid, or no scan has usable masks (``bad_labels``).
    """
    if path.is_dir() or path.name == DESCRIPTION_NAME:
        return _load_segmented_scans(path if path.is_dir() else path.parent, masks, report)
    if masks:
        raise BodyrangeError(
            "bad_labels", "--masks requires a directory of scans: a labels file lists its own masks."
        )
    try:
        labels = _LabelsFile.model_validate_json(path.read_bytes().removeprefix(BOM_UTF8))
    except ValidationError as error:
        _, message = describe_validation_error(error, _LabelsFile)
        raise BodyrangeError("bad_labels", f"{path}: {message}") from error
    return [_load_entry(entry, path.parent, labels.organs) for entry in labels.scans]


def _load_segmented_scans(
    directory: Path, masks: Sequence[Path], report: Callable[[str], None]
) -> list[LabelledScan]:
    """Load the volumes that have masks, and the DICOM series that have a SEG. Report the unusable ones."""
    if not masks and (directory / "labelsTr").is_dir():
        directory, masks = directory / "imagesTr", [directory / "labelsTr"]
    finder = MaskFinder(masks, sibling_paths=() if masks else _DEFAULT_MASK_PATHS)
    files = [file for file in iter_volume_paths(directory) if not finder.is_mask(file)]

    def try_load_scan(scan: Path | tuple[Series, list[Path]]) -> LabelledScan | str:
        try:
            if isinstance(scan, Path):
                if not (mask_paths := finder.find(scan, is_only_scan=len(files) == 1)[:1]):
                    return f"{scan} has no masks."
                series = _find_single_series(scan)
                name = patient = get_case_name(scan.relative_to(directory).as_posix())
            else:
                series, mask_paths = scan
                name = str(series.series_uid)
                patient = series.patient.id or name
            entry = _ScanEntry(file=Path(series.source), patient=patient, masks=mask_paths[0])
            labelled_scan = _load_scan(entry, series, mask_paths, None)
        except BodyrangeError as error:
            return error.message
        if not labelled_scan.trunk_z:
            return f"{series.source}: its masks show no landmark."
        return replace(labelled_scan, name=name)

    scans: list[Path | tuple[Series, list[Path]]] = [*files, *_find_segmented_series(directory, masks)]
    results = list(map_in_threads(try_load_scan, scans))
    failures = [result for result in results if isinstance(result, str)]
    for failure in dict.fromkeys(failures):
        report(f"Left out: {failure}")
    if len(failures) < len(results):
        return [result for result in results if not isinstance(result, str)]
    raise BodyrangeError(
        "bad_labels",
        f"{directory} contains no scan with usable masks. {''.join(f'{text} ' for text in failures[:1])}"
        "Masks are searched for in labelsTr, in 'segmentations' in each scan's directory, in DICOM SEG "
        "files, or at the paths in --masks.",
    )


def _find_segmented_series(directory: Path, masks: Sequence[Path]) -> list[tuple[Series, list[Path]]]:
    """Return each DICOM series under ``directory`` with the SEG files, there or in ``masks``, that cite it."""
    indices = [index_seg_files(path) for path in masks or [directory] if path.exists()]
    if not any(indices):
        return []
    with SeriesScanner([directory]) as scanner:
        return [
            (series, seg_paths)
            for discovery in scanner
            for series in discovery.series
            if (seg_paths := [path for index in indices for path in index.get(series.series_uid or "", [])])
        ]


def _load_entry(entry: _ScanEntry, directory: Path, names: dict[int, str] | None) -> LabelledScan:
    mask_paths = [directory / mask] if (mask := entry.masks or entry.organs) else []
    return _load_scan(entry, _find_single_series(directory / entry.file), mask_paths, names)


def _load_scan(
    entry: _ScanEntry, series: Series, mask_paths: Sequence[Path], names: dict[int, str] | None
) -> LabelledScan:
    volume = _read_volume(series)
    fields = entry.model_dump(exclude={"file", "pelvis_z", "clavicle_z", "organs", "masks"})
    if mask_paths:
        mask_data = read_segmentation(
            mask_paths, series, volume, names or (None if entry.masks else MASKED_ORGANS)
        )
        fields |= {
            "organs": segmentation.build_organ_mask(volume, mask_data.label_map),
            "unmasked": mask_data.unmasked_organs,
        }
        if entry.masks or not entry.landmarks:
            derived = segmentation.derive_anatomy(volume, mask_data.label_map)
            fields["landmarks"] = derived.landmarks | entry.landmarks
            fields["vertebrae"] = derived.vertebrae | entry.vertebrae
            fields["cut"] = entry.cut or derived.cut
    landmark_z_mm = fields["landmarks"] or {name: centre[2] for name, centre in fields["vertebrae"].items()}
    trunk_z = fit_trunk(landmark_z_mm) if landmark_z_mm else None
    if entry.pelvis_z is not None and entry.clavicle_z is not None:
        trunk_z = entry.pelvis_z, entry.clavicle_z
    if trunk_z and (trunk_z[1] <= trunk_z[0] or (entry.masks and infer_head_direction(landmark_z_mm) < 0)):
        raise BodyrangeError(
            "bad_labels",
            f"{series.source}: the clavicle must lie above the pelvis (z increases towards the head).",
        )
    return LabelledScan(name=get_case_name(entry.file.name), volume=volume, trunk_z=trunk_z, **fields)


def _find_single_series(path: Path) -> Series:
    """Return the only volume at ``path``, ignoring other objects such as its SEG."""
    result = find_series([path])
    volumes = [series for series in result.series if not series.unsupported_reason]
    if len(volumes) != 1:
        reasons = [skipped.reason for skipped in result.skipped] + [
            series.unsupported_reason for series in result.series if series.unsupported_reason
        ]
        details = f"it has {len(volumes)} series" if volumes else "; ".join(reasons[:3])
        raise BodyrangeError("bad_labels", f"{path} is not one CT volume: {details}")
    return volumes[0]


def _read_volume(series: Series) -> Volume:
    try:
        return series.read(step_mm=PIXEL_MM)[0]
    except BodyrangeError as error:
        raise BodyrangeError("bad_labels", f"{series.source}: {error}") from error
