"""Export of series to an output directory: unchanged, with enriched tags, or cropped to one part.

Files are written atomically, and never overwrite an input or another output of the same run.
"""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path, PurePosixPath

from bodyrange.errors import BodyrangeError
from bodyrange.io import InputFile, Instance, Series
from bodyrange.io.discovery import encode_dataset
from bodyrange.io.files import READ_ERRORS, iter_chunks
from bodyrange.io.formats import VOLUME_FORMATS
from bodyrange.io.volume_header import CropSlices, VolumeHeader
from bodyrange.labels.cropping import CropRegion, crop_dicom_series, extract_frames, get_crop_origin
from bodyrange.labels.schema import Label
from bodyrange.labels.selection import PartSelector, compute_frame_positions, select_frames
lazy from bodyrange.io.transcoding import load_dataset
lazy from bodyrange.labels.enrichment import Enricher

_MAX_SEQUENTIAL_SUFFIXES = 10
"""Thousands of slices may share a UID, and probing suffixes from 2 each time would be quadratic."""
_FORMAT_SUFFIX = re.compile(r"(\.seg)?\.(nii|hdr|img|nrrd|nhdr|mha|mhd|dcm|png)(\.gz)?$", re.IGNORECASE)


class OutputDirectory:
    """A directory that allocates unique output paths and writes files atomically.

    Args:
        path: The output directory.
        input_paths: The paths that were searched. ``get_mirrored_path`` is relative to their common parent.
        input_files: The files found there, which must not be overwritten.
    """

    def __init__(self, path: Path, input_paths: Sequence[Path], input_files: Iterable[InputFile]) -> None:
        self.path = path
        self._resolved_path = path.resolve()
        self._input_root = _find_common_directory(input_paths)
        self._protected_paths: set[Path] = set()
        if path.is_dir() and any(path.iterdir()):
            self.register_inputs(input_files)
        self._used_paths: set[Path] = set()

    def register_inputs(self, input_files: Iterable[InputFile]) -> None:
        """Protect those of ``input_files`` that are inside the output directory from being overwritten."""
        resolved_paths = (file.path.resolve() for file in input_files if file.path)
        self._protected_paths.update(
            path for path in resolved_paths if path.is_relative_to(self._resolved_path)
        )

    def get_mirrored_path(self, name: str) -> Path:
        """Return the output path that preserves the relative path of input ``name``.

        An archive becomes a directory.
        """
        relative_path = PurePosixPath(os.path.relpath(name, self._input_root))
        return self.path.joinpath(*(part for part in relative_path.parts if part != ".."))

    def allocate_path(self, path: Path) -> Path:
        """Return ``path``, with a numeric suffix if it was already allocated."""
        return allocate_unique_path(path, self._used_paths)

    def write(self, path: Path, chunks: Iterable[bytes | memoryview]) -> None:
        """Write ``chunks`` to ``path`` atomically."""
        with self.write_atomically(path) as temp_path, temp_path.open("wb") as file:
            file.writelines(chunks)

    @contextmanager
    def write_atomically(self, path: Path) -> Iterator[Path]:
        """Yield a temporary path, then move every file in its directory next to ``path``, with mode 0600.

        Raises:
            BodyrangeError: ``out_is_input`` if a target is one of the input files.
        """
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as temp_directory:
            yield Path(temp_directory) / path.name
            targets = {
                temp_path: path.with_name(temp_path.name) for temp_path in Path(temp_directory).iterdir()
            }
            for target in targets.values():
                if self._protected_paths and target.resolve() in self._protected_paths:
                    raise BodyrangeError(
                        "out_is_input",
                        f"{target} is one of the inputs. Specify a different output directory.",
                    )
            for temp_path, target in targets.items():
                temp_path.chmod(0o600)
                temp_path.replace(target)


def allocate_unique_path(path: Path, used_paths: set[Path]) -> Path:
    """Return ``path``, with a numeric suffix if it is in ``used_paths``, and add the result to that set."""
    candidate, number = path, 1
    while candidate in used_paths:
        number += 1
        if number > _MAX_SEQUENTIAL_SUFFIXES:
            number = max(number, len(used_paths))
        candidate = append_to_stem(path, f"-{number}")
    used_paths.add(candidate)
    return candidate


def get_file_stem(name: str) -> str:
    """Return ``name`` without its directories and its format suffix, such as ``.nii.gz``."""
    return _FORMAT_SUFFIX.sub("", name.rpartition("/")[2])


def append_to_stem(path: Path, suffix: str) -> Path:
    """Insert ``suffix`` before the format suffix: ``ct.nii.gz`` becomes ``ct_liver.nii.gz``."""
    stem = get_file_stem(path.name)
    return path.with_name(stem + suffix + path.name[len(stem) :])


def replace_format_suffix(path: Path, suffix: str) -> Path:
    """Return ``path`` with ``suffix`` instead of its format suffix, if it has one."""
    return path.with_name(get_file_stem(path.name) + suffix)


def list_series_files(series: Series) -> list[InputFile]:
    """Return every file that ``series`` was read from, including a volume's separate data file."""
    files_by_name: dict[str, InputFile] = {}
    for instance in series.instances:
        volume = instance.volume_header
        files_by_name |= {
            file.name: file
            for file in ((volume.header_file, volume.data_file) if volume else (instance.file,))
        }
    return list(files_by_name.values())


def read_file_chunks(file: InputFile, *, as_stored: bool = False) -> Iterator[bytes]:
    """Yield the content of ``file``, decompressing gzip unless ``as_stored`` is true."""
    try:
        with file.open(gunzip=not as_stored) as stream:
            yield from iter_chunks(stream)
    except READ_ERRORS as error:
        raise BodyrangeError("damaged", f"{file.name} cannot be read: {error}") from error


def _find_common_directory(paths: Sequence[Path]) -> str:
    directories = [path if path.is_dir() else path.parent for path in paths]
    return os.path.commonpath([os.path.normpath(directory.absolute()) for directory in directories])


@dataclass(frozen=True)
class ExportResult:
    """The size of an exported series."""

    frame_count: int
    """The number of frames written."""
    total_frame_count: int
    warning: str | None
    """Why the export contains more than the requested part."""

    def format_summary(self, label: Label | None) -> str:
        """Describe the export of a series with ``label`` in one line."""
        if label is None or label.status != "located":
            reason_text = f" ({label.status}). {label.reason}" if label else " (not labelled)."
            return f"all {self.total_frame_count} images, unchanged{reason_text}"
        if label.located_by == "frame_of_reference" or label.series.modality == "MR":
            text = f"{self.frame_count} of {self.total_frame_count} images, unchanged (not a CT volume)."
            return f"{text} {self.warning}" if self.warning else text
        part = label.body_part
        contradiction = f", which contradicts the stated {part.stated}" if part.is_contradicted else ""
        text = f"{self.frame_count} of {self.total_frame_count} images, {part.found}{contradiction}."
        return f"{text} {self.warning}" if self.warning else text


def export_unchanged(series: Series, output_directory: OutputDirectory) -> None:
    """Copy the files of ``series`` byte for byte, preserving their relative paths."""
    for file in list_series_files(series):
        output_directory.write(
            output_directory.get_mirrored_path(file.name), read_file_chunks(file, as_stored=True)
        )


def export_enriched(
    series: Series,
    label: Label | None,
    part_selector: PartSelector | None,
    directory: Path,
    output_directory: OutputDirectory,
    *,
    replace: bool,
) -> ExportResult:
    """Write a DICOM series with enriched tags as ``directory/SOP_UID.dcm``.

    Args:
        series: The series to export.
        label: Its label, or None if labelling failed.
        part_selector: The part whose frames to export, or None for all frames.
        directory: The destination, inside ``output_directory``.
        output_directory: Writes the files.
        replace: Whether to overwrite a BodyPartExamined that the label contradicts.
    """
    # Keyed by index, because some anonymisers give every slice the same UID.
    z_mm = {
        str(index): frames_z_mm for index, frames_z_mm in enumerate(compute_frame_positions(series, label))
    }
    frame_counts = {key: max(len(frames_z_mm), 1) for key, frames_z_mm in z_mm.items()}
    selected_frames, warning = {key: tuple(range(1, count + 1)) for key, count in frame_counts.items()}, None
    if part_selector:
        selection = select_frames(label, part_selector, z_mm)
        selected_frames, warning = selection.frames, selection.warning
    frame_count, total_frame_count = sum(map(len, selected_frames.values())), sum(frame_counts.values())
    # UIDs may repeat, so each entry is set just before its use.
    z_mm_by_uid: dict[str, list[float]] = {}
    enricher = Enricher(
        label,
        z_mm_by_uid,
        replace=replace,
        description_suffix=part_selector.format_description_suffix(frame_count, total_frame_count, label)
        if part_selector
        else None,
    )
    used_paths: set[Path] = set()
    for key, frame_numbers in selected_frames.items():
        instance, frames_z_mm = series.instances[int(key)], z_mm[key]
        sop_uid, chunks = instance.sop_uid or "", read_file_chunks(instance.file)
        if len(frame_numbers) < len(frames_z_mm):
            frames_z_mm = [frames_z_mm[number - 1] for number in frame_numbers]
            sop_uid, chunks = _encode_frame_subset(instance, frame_numbers)
        z_mm_by_uid[sop_uid] = frames_z_mm
        output_directory.write(
            allocate_unique_path(directory / f"{sop_uid or 'instance'}.dcm", used_paths),
            enricher.enrich_stream(chunks),
        )
    return ExportResult(frame_count, total_frame_count, warning)


def export_cropped_dicom(
    series: Series,
    region: CropRegion,
    part_selector: PartSelector,
    directory: Path,
    output_directory: OutputDirectory,
) -> ExportResult:
    """Write the pixels inside ``region.box_mm`` to ``directory`` as a new DICOM series."""
    assert region.box_mm is not None and series.stack
    frame_count = 0
    for dataset in crop_dicom_series(
        series, region.box_mm, part_selector.name, lambda instance: instance.file.read_bytes()
    ):
        output_directory.write(directory / f"{dataset.SOPInstanceUID}.dcm", [encode_dataset(dataset)])
        frame_count += int(dataset.get("NumberOfFrames") or 1)
    return ExportResult(frame_count, len(series.stack.slices), region.warning)


def export_cropped_volume(
    volume: VolumeHeader, crop_slices: CropSlices, path: Path, output_directory: OutputDirectory
) -> None:
    """Write ``crop_slices`` of ``volume`` to ``path`` in the same format, with stored values unchanged."""
    values = volume.read_stored_values()[(slice(None), *crop_slices)]
    with output_directory.write_atomically(path) as temp_path:
        VOLUME_FORMATS[volume.format].write_crop(volume, values, get_crop_origin(crop_slices), temp_path)


def _encode_frame_subset(instance: Instance, frame_numbers: Sequence[int]) -> tuple[str, Iterator[bytes]]:
    """Return the SOP Instance UID and bytes of a new instance that has only ``frame_numbers``."""
    dataset = load_dataset(instance.file)
    extract_frames(dataset, frame_numbers)
    dataset.save_as(buffer := BytesIO())
    return dataset.SOPInstanceUID, iter([buffer.getvalue()])
