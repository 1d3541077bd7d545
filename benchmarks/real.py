"""Real series in their original encoding, labelled in process and through the service."""

import shutil
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
from pydicom.misc import is_dicom

from benchmarks.core import label_path
from benchmarks.harness import REAL_SERIES_DIRECTORY, Bench, MissingRequirementError, ResultRow
from benchmarks.service import measure_upload_baseline, start_service, time_first_upload
from bodyrange.models.localization.bank import Bank

_SERIES_NAMES = ("abdomen", "chest", "chest-jpeg2000", "head-tilted")
_VOLUME_NAMES = ("4d-lung-1", "c4kc-kits-1", "cmb-crc-1")


def iter_rows(bench: Bench) -> Iterator[ResultRow]:
    if not REAL_SERIES_DIRECTORY.exists():
        raise MissingRequirementError(f"needs real series in {REAL_SERIES_DIRECTORY}")
    yield from _benchmark_volumes(bench)
    with start_service(bench) as service:
        for name in _SERIES_NAMES:
            archive = REAL_SERIES_DIRECTORY / f"{name}.zip"
            directory = _extract_dicom_files(bench, archive)
            title = f"{name}, {len(list(directory.iterdir()))} files"
            if bench.is_selected(row_name := f"Folder to label: {title}"):
                seconds = bench.time(partial(label_path, directory, Bank.load_default()))
                yield ResultRow(
                    row_name, seconds, bench.time_dcmread_loop(directory), "dcmread loop", max_value=0.6
                )
            if bench.is_selected(row_name := f"POST /v1/jobs?wait, deflated zip: {title}"):
                seconds = statistics.median([time_first_upload(service, archive) for _ in range(6)][1:])
                yield ResultRow(
                    row_name, seconds, *measure_upload_baseline(bench, directory, archive), max_value=1.25
                )


def _benchmark_volumes(bench: Bench) -> Iterator[ResultRow]:
    for path in (REAL_SERIES_DIRECTORY.parent / "ct" / f"{name}.nii.gz" for name in _VOLUME_NAMES):
        if path.exists() and bench.is_selected(row_name := f"Gzipped NIfTI to label: {path.name}"):
            seconds = bench.time(partial(label_path, path, Bank.load_default()))
            yield ResultRow(
                row_name, seconds, bench.time(partial(_load_nifti, path)), "nibabel, only loading it"
            )


def _load_nifti(path: Path) -> np.ndarray:
    return np.asarray(nibabel.load(path).dataobj)


def _extract_dicom_files(bench: Bench, archive: Path) -> Path:
    """Return a directory that contains only the DICOM files of ``archive``."""
    extraction_directory, directory = bench.make_directory(), bench.make_directory()
    shutil.unpack_archive(archive, extraction_directory)
    for number, file in enumerate(sorted(extraction_directory.rglob("*"))):
        if file.is_file() and is_dicom(file):
            file.rename(directory / f"{number:05}.dcm")
    return directory
