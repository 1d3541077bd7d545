"""Labelling on one core, from an array or a NIfTI file."""

import os
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from benchmarks.harness import PIXEL_MM, Bench, MissingRequirementError, ResultRow, limit_to_one_core
from bodyrange.io import find_series
from bodyrange.labels.alignment import Alignment, align_series
from bodyrange.labels.pipeline import label_series
from bodyrange.labels.schema import Label, LabellingResult, Method
from bodyrange.models.features.histogram_stack import HistogramStack
from bodyrange.models.localization.bank import Bank
from bodyrange.models.localization.estimate import (
    Estimate,
    localize_stack,
    localize_volume,
    predict_upright_slices,
)
from bodyrange.models.numerics.resampling import resample_slice
from bodyrange.models.volume import Volume, select_slice_indices

_REPEATS = 15


def label_path(path: Path, bank: Bank, method: Method = "default") -> Label:
    (series,) = find_series([path]).series
    label = label_series(series, bank, method=method).label
    assert label.body_coordinates, label.reason
    return label


def iter_rows(bench: Bench) -> Iterator[ResultRow]:
    bank, array, nifti = Bank.load_default(), bench.build_array(100), bench.get_nifti(100)

    def from_array() -> None:
        z_mm = 5.0 * np.arange(len(array))
        needed = select_slice_indices(z_mm)
        hu = np.array([resample_slice(array[i], (PIXEL_MM, PIXEL_MM)) for i in needed])
        localize_volume(Volume.from_axial_slices(hu, z_mm[needed]), bank)

    with limit_to_one_core():
        if bench.is_selected(name := "Array to label, 100 slices, one core"):
            seconds = bench.time(from_array, _REPEATS)
            yield ResultRow(name, seconds, max_value=0.15)
            yield ResultRow(
                f"{name}, against the floor",
                seconds,
                bench.time(array.max, _REPEATS),
                "reading the pixels once",
            )
        if bench.is_selected(name := "Reading alone: NIfTI to 2 mm volume, 100 slices, one core"):
            yield ResultRow(name, bench.time(lambda: find_series([nifti]).series[0].read(), _REPEATS))
        if bench.is_selected(name := "The atlas, 100 slices, one core"):
            volume, backbone = find_series([nifti]).series[0].read()[0], replace(bank, atlas=None)
            with_atlas_s, without_atlas_s = (
                bench.time(partial(localize_volume, volume, test_bank), _REPEATS)
                for test_bank in (bank, backbone)
            )
            remainder_s = bench.time(partial(label_path, nifti, bank), _REPEATS) - (
                with_atlas_s - without_atlas_s
            )
            yield ResultRow(
                name, with_atlas_s - without_atlas_s, remainder_s, "the rest of the label", max_value=1.5
            )
        for method in ("paper", "dtw"):
            if bench.is_selected(name := f"NIfTI to label by --method {method}, 100 slices, one core"):
                yield ResultRow(name, bench.time(partial(label_path, nifti, bank, method), 3))
        if bench.is_selected(name := "A bank of 1,000 prototypes, NIfTI to label, one core"):
            large, small = _with_prototypes(bank, 1000), _with_prototypes(bank, 60)
            rounds = [
                [bench.time(partial(label_path, nifti, test_bank)) for test_bank in (large, small)]
                for _ in range(5)
            ]
            yield ResultRow(name, *np.median(rounds, axis=0), "60 prototypes", max_value=1.25)
        if bench.is_selected(name := "The matching slice of two 500 mm scans, from what is stored, one core"):
            yield ResultRow(name, bench.time(_prepare_alignment(nifti, bank), _REPEATS), max_value=0.02)
        if bench.is_selected("against the peer"):
            peer_s = _time_peer(100)
            stages = (("body coordinates", _estimate_coordinates, 300), ("the whole label", label_path, 150))
            for stage, run, speedup in stages:
                name = f"NIfTI to {stage}, 100 slices, one core, against the peer"
                seconds = bench.time(partial(run, nifti, bank), _REPEATS)
                yield ResultRow(name, seconds, peer_s, "VGG16 alone", max_value=1 / speedup)


def _time_peer(slice_count: int) -> float:
    """Run ``peer.py`` with the interpreter that PEER_PYTHON names, and return its time in seconds."""
    if not (python := os.environ.get("PEER_PYTHON")):
        raise MissingRequirementError("needs PEER_PYTHON: a Python 3.14 with onnx and onnxruntime installed")
    return float(
        subprocess.check_output([python, "-I", Path(__file__).with_name("peer.py"), str(slice_count)])
    )


def _estimate_coordinates(path: Path, bank: Bank) -> Estimate:
    """Run only the stage before the atlas, reading only the slices that it needs."""
    volume, _ = find_series([path]).series[0].read(None)
    stack, readings, _ = predict_upright_slices(volume, bank, np.arange(len(volume.hu)))
    return localize_stack(stack, readings, bank)


def _prepare_alignment(path: Path, bank: Bank) -> Callable[[], Alignment]:
    labelled = label_series(find_series([path]).series[0], bank)
    assert labelled.stack
    label, stack = labelled.label.to_stored_json(), labelled.stack.to_bytes()
    return lambda: align_series(
        *(LabellingResult(Label.model_validate_json(label), HistogramStack.from_bytes(stack)) for _ in "AB")
    )


def _with_prototypes(bank: Bank, count: int) -> Bank:
    """Return ``bank`` with ``count`` prototypes: copies of its own, with perturbed votes."""
    rng, prototypes = np.random.default_rng(0), []
    for number, prototype in enumerate(islice(cycle(bank.prototypes), count)):
        votes = prototype.vote_roots * rng.uniform(0.9, 1.0, prototype.vote_roots.shape)
        prototypes.append(replace(prototype, name=str(number), vote_roots=votes.round().astype(np.uint8)))
    return replace(bank, prototypes=tuple(prototypes))
