"""Training of a complete bank: the rigid match, and then the atlas."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from bodyrange.models.features.config import FeatureConfig
from bodyrange.models.labelled_scan import LabelledScan
from bodyrange.models.localization.bank import Bank
from bodyrange.models.training.atlas.pipeline import find_missing_atlas_requirement, train_atlas
from bodyrange.models.training.bank_training import train_bank


def train_bank_with_atlas(
    scans: Sequence[LabelledScan],
    feature_config: FeatureConfig | None = None,
    initial_bank: Bank | None = None,
    *,
    copies: int,
    atlas_steps: int,
    seed: int,
    on_progress: Callable[[str], None],
) -> Bank:
    """Train a bank, with an atlas if ``scans`` and the installed packages allow it.

    Args:
        scans: The training scans.
        feature_config: The descriptor's parameters. ``initial_bank`` overrides them.
        initial_bank: A bank whose vocabulary to keep, and whose atlas, if any, to train further.
        copies: Number of augmented slices per scan.
        atlas_steps: Number of optimiser steps of the organ network. 0 trains no atlas.
        seed: The same seed gives the same bank.
        on_progress: Called with a description of each stage.
    """
    vocabulary, atlas = (initial_bank.vocabulary, initial_bank.atlas) if initial_bank else (None, None)
    bank = train_bank(
        scans,
        initial_bank.feature_config if initial_bank else feature_config,
        vocabulary=vocabulary,
        seed=seed,
        augmented_slices_per_scan=copies,
        on_progress=on_progress,
    )
    if atlas_steps and (reason := find_missing_atlas_requirement(scans)):
        fallback_text = "the atlas of --start-from" if atlas else "the shipped atlas"
        on_progress(f"No atlas is trained: {reason}. Labelling will use {fallback_text}.")
    elif atlas_steps:
        atlas = train_atlas(scans, initial_atlas=atlas, steps=atlas_steps, seed=seed, on_progress=on_progress)
    return replace(bank, atlas=atlas)
