"""Peak memory of a process that labels one long series, for each file format."""

import gzip
import io
import shutil
import struct
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import nibabel
import numpy as np

from benchmarks.harness import PIXEL_MM, SIDE, Bench, ResultRow, get_torso_indices, get_torso_slice
from bodyrange.app import demo
from bodyrange.models.volume import Volume
from tests import builders

_SIZES = ((2000, 1.0, 600), (5000, 0.4, 1000))
"""Slice count, slice spacing in mm, and the memory goal in MB. Both scans are 2 m long."""
# Reads VmHWM, because on Linux a child's ru_maxrss starts at the size of its parent.
_LABEL_SCRIPT = """
import atexit
from bodyrange.app.cli import main
atexit.register(lambda: print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]))
main()
"""


def iter_rows(bench: Bench) -> Iterator[ResultRow]:
    writers = {
        "DICOM files": _write_dicom_files,
        "one multi-frame file": _write_multi_frame,
        "gzipped NIfTI": _write_gzipped_nifti,
    }
    for slice_count, spacing_mm, max_mb in _SIZES:
        for format_name, write in writers.items():
            if bench.is_selected(name := f"Peak memory, {slice_count:,} slices, {format_name}"):
                directory = write(bench, slice_count, spacing_mm)
                command = [sys.executable, "-c", _LABEL_SCRIPT, "label", "--json", directory]
                label, peak_kib = subprocess.check_output(command, text=True).splitlines()
                assert '"mapping":[[' in label, label
                shutil.rmtree(directory)
                yield ResultRow(name, int(peak_kib) * 1024 / 1e6, unit="MB", max_value=max_mb)


def _write_dicom_files(bench: Bench, slice_count: int, spacing_mm: float) -> Path:
    return bench.get_series(slice_count, "uncompressed", spacing_mm)


def _write_multi_frame(bench: Bench, slice_count: int, spacing_mm: float) -> Path:
    frames = demo.build_datasets(
        Volume.from_axial_slices(np.zeros((slice_count, 1, 1), np.int16), spacing_mm * np.arange(slice_count))
    )
    frames[0].PixelSpacing = [PIXEL_MM, PIXEL_MM]
    dataset = builders.make_enhanced_ct(frames)
    dataset.update({"Rows": SIDE, "Columns": SIDE})
    del dataset.PixelData
    with ((directory := bench.make_directory()) / "ct.dcm").open("wb") as file:
        file.write(builders.to_bytes(dataset))
        file.write(struct.pack("<HH2s2xI", 0x7FE0, 0x0010, b"OW", slice_count * SIDE * SIDE * 2))
        file.writelines(
            get_torso_slice(slice_index) + 1024 for slice_index in get_torso_indices(slice_count, spacing_mm)
        )
    return directory


def _write_gzipped_nifti(bench: Bench, slice_count: int, spacing_mm: float) -> Path:
    header, header_buffer = nibabel.Nifti1Header(), io.BytesIO()
    header.set_data_dtype(np.int16)
    header.set_data_shape((SIDE, SIDE, slice_count))
    header.set_sform(np.diag([-PIXEL_MM, -PIXEL_MM, spacing_mm, 1]), 1)
    header.write_to(header_buffer)
    # Concatenated gzip members form one valid stream.
    member = cache(lambda slice_index: gzip.compress(get_torso_slice(slice_index).tobytes(), 1))
    with ((directory := bench.make_directory()) / "ct.nii.gz").open("wb") as file:
        file.write(gzip.compress(header_buffer.getvalue()))
        file.writelines(map(member, get_torso_indices(slice_count, spacing_mm)))
    return directory
