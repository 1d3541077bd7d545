"""``bodyrange label``: start-up time, and directories of each size and syntax against pydicom."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.core import label_path
from benchmarks.harness import TRANSFER_SYNTAXES, Bench, ResultRow, limit_to_one_core
from bodyrange.library.batch import Labeller
from bodyrange.library.cohort import CohortExtraction, ExtractionOptions
from bodyrange.models.localization.bank import Bank

_SIZES = ((1, 5.0), (30, 5.0), (100, 5.0), (100, 1.0), (600, 1.0), (3000, 0.5))
"""Pairs of slice count and slice spacing in mm."""
_BASELINE_NAME = "dcmread loop"


def run_cli(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "bodyrange", *map(str, arguments)], check=True, capture_output=True)


def _extract_liver(directory: Path, output_directory: Path) -> None:
    options = ExtractionOptions(["liver"], to_nifti=True)
    (result,) = CohortExtraction([directory], output_directory, options, Labeller()).iter_results()
    assert result.row["outcome"] == "cropped"


def iter_rows(bench: Bench) -> Iterator[ResultRow]:
    if bench.is_selected(name := "bodyrange --help"):
        yield ResultRow(name, bench.time(partial(run_cli, "--help")), max_value=0.3)
    if bench.is_selected(name := "A first label from a new process, 100 slices"):
        yield ResultRow(name, bench.time(partial(run_cli, "label", bench.get_series(100)), 3), max_value=1.5)
    if bench.is_selected(name := "Folder to a NIfTI crop of the liver, 600 × 1 mm"):
        directory = bench.get_series(600, "uncompressed", 1.0)
        yield ResultRow(
            name,
            bench.time(lambda: _extract_liver(directory, bench.make_directory()), 3),
            bench.time_dcmread_loop(directory),
            _BASELINE_NAME,
        )
    bank = Bank.load_default()
    for syntax in TRANSFER_SYNTAXES:
        target = 0.3 if syntax == "jpeg2000" else 0.6
        for slice_count, spacing_mm in _SIZES:
            if not bench.is_selected(
                name := f"Folder to label, {syntax}, {slice_count:,} × {spacing_mm:g} mm"
            ):
                continue
            directory = bench.get_series(slice_count, syntax, spacing_mm)
            label, baseline_s = partial(label_path, directory, bank), bench.time_dcmread_loop(directory)
            yield ResultRow(
                name,
                bench.time(label, 3 if slice_count > 100 else 7),
                baseline_s,
                _BASELINE_NAME,
                max_value=2 if slice_count == 1 else target,
            )
            if (slice_count, spacing_mm) == (100, 5.0):
                with limit_to_one_core():
                    yield ResultRow(f"{name}, one core", bench.time(label, 3), baseline_s, _BASELINE_NAME)
            if slice_count > 100:
                shutil.rmtree(directory)
