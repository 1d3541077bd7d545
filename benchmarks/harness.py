"""The benchmark harness: result rows, timing, generated input and external programs."""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import nibabel
import numpy as np
import pydicom
from pydicom import uid
from scipy import ndimage

from bodyrange.app import demo
from bodyrange.models.volume import Volume
from tests import builders
from tests.fixtures.orthanc import PLUGIN

TRANSFER_SYNTAXES = {
    "uncompressed": uid.ExplicitVRLittleEndian,
    "jpeg-lossless": uid.JPEGLosslessSV1,
    "jpeg2000": uid.JPEG2000Lossless,
}
SIDE, PIXEL_MM = 512, 0.75
REAL_SERIES_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "dicom"
"""Zip files of real series. Optional, and located next to the checkout."""


class MissingRequirementError(Exception):
    """A benchmark area cannot run on this machine. The message names the requirement."""


@dataclass(frozen=True)
class ResultRow:
    """One measurement. Its goal applies to ``measured / baseline``, or to ``measured`` alone."""

    name: str
    measured: float
    baseline: float | None = None
    baseline_name: str = ""
    unit: str = "s"
    max_value: float | None = None
    min_value: float | None = None

    @property
    def value(self) -> float:
        return self.measured / self.baseline if self.baseline else self.measured

    @property
    def meets_goal(self) -> bool:
        return (self.min_value or 0) <= self.value <= (self.max_value or np.inf)


class Bench:
    """Generates and caches input under ``root``: the demo torso at 512 × 512, with scanner-like noise."""

    def __init__(self, root: Path, only: str = "") -> None:
        self.root, self._name_filter = root, only.lower()

    def is_selected(self, name: str) -> bool:
        """Return whether the row ``name`` matches ``--only``, so that an area can skip expensive rows."""
        return self._name_filter in name.lower()

    def make_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.root))

    def get_series(
        self, slice_count: int = 100, syntax: str = "uncompressed", spacing_mm: float = 5.0, seed: int = 0
    ) -> Path:
        """Return a directory with one DICOM file per slice. ``seed`` selects the UIDs."""
        directory = self.root / f"{slice_count}-{syntax}-{spacing_mm}-{seed}"
        if not directory.exists():
            directory.mkdir()
            _write_series(directory, slice_count, syntax, spacing_mm, seed)
        return directory

    def get_zip(
        self, slice_count: int = 100, syntax: str = "uncompressed", spacing_mm: float = 5.0, seed: int = 0
    ) -> Path:
        """Return the series of ``get_series`` as an uncompressed zip file."""
        directory = self.get_series(slice_count, syntax, spacing_mm, seed)
        path = directory.with_name(directory.name + ".zip")
        if not path.exists():
            with zipfile.ZipFile(path, "w") as archive:
                for file in sorted(directory.iterdir()):
                    archive.write(file, file.name)
        return path

    def build_array(self, slice_count: int = 100, spacing_mm: float = 5.0) -> np.ndarray:
        """Return a ``[z, y, x]`` array in Hounsfield units."""
        return np.array(
            [get_torso_slice(slice_index) for slice_index in get_torso_indices(slice_count, spacing_mm)]
        )

    def get_nifti(self, slice_count: int = 100, spacing_mm: float = 5.0, suffix: str = ".nii") -> Path:
        path = self.root / f"{slice_count}-{spacing_mm}{suffix}"
        if not path.exists():
            affine = np.diag([-PIXEL_MM, -PIXEL_MM, spacing_mm, 1])
            nibabel.Nifti1Image(self.build_array(slice_count, spacing_mm).T, affine).to_filename(path)
        return path

    @staticmethod
    def time(action: Callable[[], object], repeats: int = 5) -> float:
        """Return the median wall time of ``action`` in seconds, after one warm-up call."""
        action()
        return statistics.median(time_once(action) for _ in range(repeats))

    def time_write_and_sync(self, source: Path) -> float:
        """Return the seconds needed to copy ``source`` in 1 MiB chunks and fsync it."""
        target = self.root / "plain-write"

        def write_copy() -> None:
            with source.open("rb") as source_file, target.open("wb") as target_file:
                shutil.copyfileobj(source_file, target_file, 1 << 20)
                target_file.flush()
                os.fsync(target_file.fileno())

        times = []
        for _ in range(3 if source.stat().st_size < 1 << 30 else 1):
            times.append(time_once(write_copy))
            target.unlink()
        return statistics.median(times)

    def time_dcmread_loop(self, directory: Path) -> float:
        """Return the seconds for ``dcmread(file).pixel_array`` on all files, extrapolated from about 100."""
        files = sorted(directory.iterdir())
        sample = files[:: max(1, len(files) // 100)]

        def decode_files(paths: list[Path]) -> None:
            for file in paths:
                _ = pydicom.dcmread(file).pixel_array

        _register_codecs()
        decode_files(sample[:2])
        first = time_once(lambda: decode_files(sample))
        rest = [time_once(lambda: decode_files(sample)) for _ in range(4 if first < 0.3 else 0)]
        return statistics.median([first, *rest]) * len(files) / len(sample)


@contextmanager
def limit_to_one_core() -> Iterator[None]:
    """Pin this thread, the threads that it starts, and BLAS to one core."""
    from threadpoolctl import threadpool_limits

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        with threadpool_limits(1):
            yield
    finally:
        os.sched_setaffinity(0, cores)


def time_once(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def is_available(syntax: str) -> bool:
    """Part of pydicom's decoder plugin interface."""
    return True


def decode_jpeg(source: bytes, runner: object) -> bytes:
    import imagecodecs

    return imagecodecs.jpeg8_decode(source).tobytes()


@cache
def _register_codecs() -> None:
    """Register imagecodecs for JPEG Lossless, which pydicom cannot decode without a plugin."""
    pydicom.pixels.get_decoder(uid.JPEGLosslessSV1).add_plugin("imagecodecs", (__name__, "decode_jpeg"))


def get_torso_indices(slice_count: int, spacing_mm: float) -> np.ndarray:
    """Return the torso slice index for each slice. A series longer than the torso stretches it."""
    span = min(len(demo.Z_MM) - 1, (slice_count - 1) * spacing_mm / np.diff(demo.Z_MM)[0])
    top = min(len(demo.Z_MM) - 1, 85 + span / 2)
    return np.linspace(top - span, top, slice_count).round().astype(int)


@cache
def _get_torso() -> Volume:
    return demo.volume()


@cache
def get_torso_slice(slice_index: int) -> np.ndarray:
    hu = _get_torso().hu[slice_index].astype(np.float32)
    upsampled = ndimage.zoom(hu, SIDE / len(hu), order=1, grid_mode=True, mode="nearest")
    noise = ndimage.gaussian_filter(np.random.default_rng(slice_index).standard_normal(upsampled.shape), 0.7)
    return np.clip(upsampled + 25 * noise, -1024, 3071).round().astype(np.int16)


@cache
def _encode_pixel_data(slice_index: int, syntax: str) -> pydicom.DataElement:
    dataset = demo.build_datasets(Volume.from_axial_slices(get_torso_slice(slice_index)[None], [0.0]))[0]
    return builders.set_transfer_syntax(dataset, TRANSFER_SYNTAXES[syntax])["PixelData"]


def _write_series(directory: Path, slice_count: int, syntax: str, spacing_mm: float, seed: int) -> None:
    dataset = demo.build_datasets(Volume.from_axial_slices(get_torso_slice(0)[None], [0.0]), seed=seed)[0]
    dataset.update({"PixelSpacing": [PIXEL_MM, PIXEL_MM], "SliceThickness": spacing_mm})
    dataset.SeriesInstanceUID = uid.generate_uid(entropy_srcs=[directory.name])
    dataset.file_meta.TransferSyntaxUID = TRANSFER_SYNTAXES[syntax]
    # A typical scanner header has about 250 elements, most of them private.
    for group in (0x19, 0x43):
        block = dataset.private_block(group, "BODYRANGE BENCHMARK", create=True)
        for number in range(100):
            block.add_new(number, "DS", "123.456")
    dataset = pydicom.dcmread(
        pydicom.filebase.DicomBytesIO(builders.to_bytes(_set_pixel_data(dataset, 0, syntax)))
    )
    for number, slice_index in enumerate(get_torso_indices(slice_count, spacing_mm)):
        dataset.SOPInstanceUID = uid.generate_uid(entropy_srcs=[directory.name, str(number)])
        dataset.InstanceNumber = number + 1
        dataset.ImagePositionPatient = [-191.625, -191.625, round(number * spacing_mm, 3)]
        _set_pixel_data(dataset, slice_index, syntax).save_as(
            directory / f"{number:05}.dcm", enforce_file_format=True
        )


def _set_pixel_data(dataset: pydicom.Dataset, slice_index: int, syntax: str) -> pydicom.Dataset:
    dataset["PixelData"] = _encode_pixel_data(int(slice_index), syntax)
    return dataset


def find_orthanc() -> str:
    executable = shutil.which("Orthanc") or shutil.which("/usr/sbin/Orthanc")
    if not (executable and PLUGIN.exists()):
        raise MissingRequirementError("needs Orthanc: apt-get install orthanc orthanc-dicomweb")
    return executable


def run_dcmtk(name: str, *arguments: object) -> None:
    """Run the DCMTK tool ``name`` with TCP_NODELAY.

    The tool is looked up next to dcmdump, because pynetdicom installs scripts with the other names.
    """
    if (dcmdump := shutil.which("dcmdump")) is None:
        raise MissingRequirementError("needs dcmtk: apt-get install dcmtk")
    command = [Path(dcmdump).with_name(name), *map(str, arguments)]
    subprocess.run(command, check=True, env=os.environ | {"TCP_NODELAY": "1"})
