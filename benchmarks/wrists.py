"""Wrist detection in a scan of 1,000 mm, against a plain scipy.ndimage scale space."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

from benchmarks.harness import Bench, ResultRow
from benchmarks.service import get_peak_memory_mb
from bodyrange.app import demo
from bodyrange.models.volume import AIR_HU, Volume
from bodyrange.models.wrists import find_wrists
from bodyrange.models.wrists.interest_points import build_isotropic_grids
from tests import limbs


def iter_rows(bench: Bench) -> Iterator[ResultRow]:
    volume = _build_full_body()
    assert len(find_wrists(volume)) == 2, "The benchmark's two wrists were not found."
    detection_s = bench.time(lambda: find_wrists(volume))
    yield ResultRow("wrists, 1,000 mm", detection_s, max_value=1.0)

    if bench.is_selected(name := "wrists, 1,000 mm, against SciPy"):
        (grid,) = build_isotropic_grids(volume)
        start = time.perf_counter()
        limbs.find_reference_extrema(grid.hu)
        yield ResultRow(
            name, detection_s, time.perf_counter() - start, "scipy.ndimage scale space", max_value=0.1
        )

    if bench.is_selected(name := "wrists, 1,000 mm, peak memory"):
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            yield ResultRow(
                name, executor.submit(_measure_detection_peak_mb, volume).result(), unit="MB", max_value=1500
            )


def _build_full_body() -> Volume:
    """Build the demo torso, extended by its mirror image, in a 500 mm field with a hand on each side."""
    torso, hand = demo.volume().hu, limbs.build_hand(slice_mm=5.0).hu[:, :, 15:65]
    hu = np.full((201, 250, 250), AIR_HU, np.int16)
    hu[:, 29:221, 29:221] = np.concatenate([torso, torso[::-1]])[:201]
    for target_region, limb in ((hu[10:41, 20:96, :50], hand), (hu[10:41, 20:96, -50:], hand[:, :, ::-1])):
        np.maximum(target_region, limb, out=target_region)
    noisy = hu + np.random.default_rng(0).normal(0, 15, hu.shape)
    return Volume.from_axial_slices(np.maximum(noisy, AIR_HU), np.arange(201) * 5.0)


def _measure_detection_peak_mb(volume: Volume) -> float:
    find_wrists(volume)
    return get_peak_memory_mb(os.getpid())
