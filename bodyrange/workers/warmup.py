"""Compilation of the Numba kernels, or loading from Numba's cache, before the first job."""

import fcntl
from collections.abc import Callable
from functools import partial

import numpy as np

from bodyrange.models import wrists
from bodyrange.models.features.descriptors import HISTOGRAM_BINS
from bodyrange.models.features.histogram_stack import TISSUE_CELLS, HistogramStack, describe_volume
from bodyrange.models.localization.bank import Bank
from bodyrange.models.localization.estimate import localize_stack, localize_volume
from bodyrange.models.locator.model import Locator
from bodyrange.models.numerics import resampling
from bodyrange.models.volume import AIR_HU, Volume

_Z_MM = np.array([0.0, 4.0, 8.0])


def warm_up_kernels(bank: Bank, compile_lock_fd: int | None = None) -> None:
    """Compile the kernels of the default method. Other methods and the wrist detector compile on first use.

    Args:
        bank: The bank whose feature configuration is compiled for.
        compile_lock_fd: A file through which workers that start together divide the work. Each locks
            byte n during step n, runs the unlocked steps first, and loads the rest from the cache.
    """
    steps: list[Callable[[], None]] = [
        partial(_warm_up_features, bank),
        _warm_up_matching,
        _warm_up_atlas,
        _warm_up_locator,
        resampling.warm_up_resampling,
    ]
    if compile_lock_fd is None:
        for step in steps:
            step()
        return
    remaining_steps = dict(enumerate(steps))
    for lock_flags in (fcntl.LOCK_NB, 0):
        for step_index in list(remaining_steps):
            try:
                fcntl.lockf(compile_lock_fd, fcntl.LOCK_EX | lock_flags, 1, step_index)
            except BlockingIOError, PermissionError:
                continue
            remaining_steps.pop(step_index)()
            fcntl.lockf(compile_lock_fd, fcntl.LOCK_UN, 1, step_index)


def compile_all_kernels() -> None:
    """Compile every kernel: for a container image whose cache is read-only, and before the tests."""
    warm_up_kernels(bank := Bank.load_default())
    for method in ("paper", "dtw"):
        localize_volume(_create_dummy_volume(), bank, method)
    wrists.warm_up_wrist_kernels()


def _create_dummy_volume() -> Volume:
    hu = np.full((len(_Z_MM), 40, 40), AIR_HU, np.int16)
    hu[:, 5:35, 5:35] = 0
    return Volume.from_axial_slices(hu, _Z_MM)


def _warm_up_features(bank: Bank) -> None:
    describe_volume(_create_dummy_volume(), bank.feature_config, bank.vocabulary)


def _warm_up_matching() -> None:
    """Match synthetic visual words, so that this step does not depend on the feature kernels."""
    tissue = np.zeros((len(_Z_MM), TISSUE_CELLS**2 * HISTOGRAM_BINS), np.float32)
    stack = HistogramStack(_Z_MM, np.zeros((len(_Z_MM), 8, 8), np.int16), tissue)
    bank = Bank.load_default()
    localize_stack(stack, bank.predict_slices(stack), bank)


def _warm_up_atlas() -> None:
    if atlas := Bank.load_default().atlas:
        atlas.warm_up()


def _warm_up_locator() -> None:
    Locator.load_default().collect_votes([_create_dummy_volume().to_oriented()], is_ct=True)
