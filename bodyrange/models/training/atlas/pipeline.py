"""Entry point of atlas training. Importing it does not require PyTorch."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec

from bodyrange.models.atlas.pipeline import Atlas
from bodyrange.models.labelled_scan import LabelledScan
lazy from bodyrange.models.training.atlas.fitting import Schedule, fit_organ_network, fit_spine_network
lazy from bodyrange.models.training.atlas.subjects import Subject

_SPINE_STEP_FRACTION, _SPINE_BATCH_FACTOR = 0.3, 8 / 3
"""The spine network's step count and batch size, relative to the organ network's."""
_LEARNING_RATE, _FINE_TUNING_LEARNING_RATE = 0.011, 0.005
_PROGRESS_REPORT_COUNT = 10


def find_missing_atlas_requirement(scans: Sequence[LabelledScan]) -> str | None:
    """Return the reason why an atlas cannot be trained on ``scans``, or None if it can."""
    if not any(scan.organs is not None and scan.trunk_z for scan in scans):
        return "no scan has organ masks"
    if not any(len(scan.vertebrae) > 1 and scan.trunk_z for scan in scans):
        return "no scan has vertebrae"
    return None if find_spec("torch") else "PyTorch is not installed (pip install torch)"


def train_atlas(
    scans: Sequence[LabelledScan],
    *,
    initial_atlas: Atlas | None = None,
    steps: int,
    batch_size: int = 3,
    seed: int = 0,
    on_progress: Callable[[str], None] = lambda stage: None,
) -> Atlas:
    """Train the organ and spine networks, on a CUDA GPU if there is one.

    Args:
        scans: Training scans. Those without ``trunk_z`` are ignored.
        initial_atlas: An atlas to fine-tune. By default the weights are initialized randomly.
        steps: Number of optimiser steps of the organ network.
        batch_size: Number of slabs per step of the organ network.
        seed: The same seed gives the same atlas.
        on_progress: Called with a progress message about ten times per network.
    """

    def make_step_callback(name: str, total_steps: int) -> Callable[[int, float], None]:
        def on_step(step: int, loss: float) -> None:
            if step % max(total_steps // _PROGRESS_REPORT_COUNT, 1) == 0:
                on_progress(f"Fitting the {name} network: step {step} of {total_steps}, loss {loss:.2f}")

        return on_step

    subjects = [Subject.from_scan(scan) for scan in scans if scan.trunk_z]
    spine_steps = max(round(_SPINE_STEP_FRACTION * steps), 1)
    # Fine-tuning with the same seed would repeat the samples of the first training.
    learning_rate, seed = (_FINE_TUNING_LEARNING_RATE, seed + 1) if initial_atlas else (_LEARNING_RATE, seed)
    organ_schedule = Schedule(steps, batch_size, learning_rate, seed)
    spine_schedule = Schedule(spine_steps, round(_SPINE_BATCH_FACTOR * batch_size), learning_rate, seed)
    initial = initial_atlas or Atlas({}, {})
    return Atlas(
        fit_organ_network(subjects, initial.organs, organ_schedule, make_step_callback("organ", steps)),
        fit_spine_network(subjects, initial.spine, spine_schedule, make_step_callback("spine", spine_steps)),
    )
