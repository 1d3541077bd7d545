"""The overhead of the library API, and a large batch on one core and on two."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import psutil
import pydicom

import bodyrange
from benchmarks.core import label_path
from benchmarks.harness import PIXEL_MM, Bench, MissingRequirementError, ResultRow, limit_to_one_core
from bodyrange.models.localization.bank import Bank

_ROUNDS = 60
_LARGE_BATCH_SIZE, _SMALL_BATCH_SIZE = 1000, 100
_POLL_INTERVAL_S = 0.25


def iter_rows(bench: Bench) -> Iterator[ResultRow]:
    if bench.is_selected(name := "What import bodyrange adds to Python's start"):
        start = partial(subprocess.run, check=True)
        yield ResultRow(
            name,
            _measure_overhead_s(
                partial(start, [sys.executable, "-c", "import bodyrange"]),
                partial(start, [sys.executable, "-c", ""]),
            ),
            max_value=0.02,
        )
    with limit_to_one_core():
        yield from _benchmark_api_overhead(bench)
    yield from _benchmark_batches(bench)


def _benchmark_api_overhead(bench: Bench) -> Iterator[ResultRow]:
    """Compare each input type with labelling the same file through the internal functions."""
    input_types: dict[str, Callable[[Path], Callable[[], object]]] = {
        "a path": lambda path: partial(bodyrange.label, path),
        "a nibabel image": lambda path: partial(bodyrange.label, nibabel.load(path)),
        "an array": lambda path: partial(
            bodyrange.label, bench.build_array(100), spacing_mm=(5, PIXEL_MM, PIXEL_MM)
        ),
        "pydicom datasets": lambda path: partial(bodyrange.label, [*map(pydicom.dcmread, path.iterdir())]),
    }
    for input_type, call in input_types.items():
        if bench.is_selected(name := f"What bodyrange.label adds for {input_type}, 100 slices"):
            path = bench.get_series(100) if input_type == "pydicom datasets" else bench.get_nifti(100)
            yield ResultRow(
                name,
                _measure_overhead_s(call(path), partial(label_path, path, Bank.load_default())),
                max_value=0.002,
            )


def _measure_overhead_s(candidate: Callable[[], object], baseline: Callable[[], object]) -> float:
    """Return the median time difference over alternating calls, or 0 if ``candidate`` is not slower."""
    differences = []
    for _ in range(_ROUNDS):
        times = [time.perf_counter()]
        for action in (candidate, baseline):
            action()
            times.append(time.perf_counter())
        differences.append(-np.diff(times, 2)[0])
    return max(statistics.median(differences), 0.0)


def _benchmark_batches(bench: Bench) -> Iterator[ResultRow]:
    speed = f"bodyrange label, {_LARGE_BATCH_SIZE:,} volumes of 100 slices, two cores"
    memory = f"Peak memory of all its processes, {_LARGE_BATCH_SIZE:,} volumes"
    if not bench.is_selected(speed) and not bench.is_selected(memory):
        return
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        raise MissingRequirementError("needs two cores")
    _, small_batch_mb = _run_batch(bench, _SMALL_BATCH_SIZE, cores[:2])
    seconds, peak_mb = _run_batch(bench, _LARGE_BATCH_SIZE, cores[:2])
    if bench.is_selected(speed):
        yield ResultRow(
            speed, seconds, _run_batch(bench, _LARGE_BATCH_SIZE, cores[:1])[0], "one core", max_value=0.6
        )
    yield ResultRow(memory, peak_mb, small_batch_mb, f"{_SMALL_BATCH_SIZE} volumes", unit="MB", max_value=1.1)


def _run_batch(bench: Bench, count: int, cores: list[int]) -> tuple[float, float]:
    """Label ``count`` hard links to one volume on ``cores``. Return the seconds and the peak MB."""
    directory, table = bench.make_directory(), bench.make_directory() / "labels.csv"
    for number in range(count):
        (directory / f"{number}.nii").hardlink_to(bench.get_nifti(100))
    command = [sys.executable, "-m", "bodyrange", "label", str(directory), "--out", str(table)]
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(
        command, stderr=subprocess.DEVNULL, preexec_fn=lambda: os.sched_setaffinity(0, cores)
    )
    while True:
        try:
            process.wait(_POLL_INTERVAL_S)
            break
        except psutil.TimeoutExpired:
            peak = max(peak, _get_total_rss(process))
    seconds = time.perf_counter() - start
    assert table.read_text().count(",located,") == count
    return seconds, peak / 1e6


def _get_total_rss(process: psutil.Process) -> int:
    try:
        return sum(member.memory_info().rss for member in (process, *process.children(recursive=True)))
    except psutil.NoSuchProcess:
        return 0
