"""Train every model that ships in bodyrange/models/trained. See docs/method/accuracy.md.

python -m scripts.train_models CT_LABELS MR_LABELS --out DIRECTORY
"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from bodyrange.app.cli.common import print_stage
from bodyrange.app.cli.training import DEFAULT_COPIES, DEFAULT_VIEWS
from bodyrange.io.training_set import load_training_set
from bodyrange.models.localization.bank import Bank
from bodyrange.models.training.pipeline import train_bank_with_atlas
from bodyrange.models.wrists.training import extract_point_sets, train_wrist_detector
from scripts import train_locator

HELD_OUT_PATIENTS = frozenset({"hcc-tace-seg-3", "lidc-idri-1", "qin-lung-ct-8"})
"""The bank never sees them, so that the tests can measure its accuracy."""
_MISSING_LIMBS = {"visible-human-4": "foot"}
"""Supplements the labels file, in which this scan has neither a landmark nor a limb."""
_ATLAS_STEPS = 25_000


def main(
    ct_labels: Path,
    mr_labels: Path,
    out: Annotated[Path, typer.Option(file_okay=False, help="The output directory.")],
    copies: Annotated[int, typer.Option(min=0, help="Augmented slices per scan.")] = DEFAULT_COPIES,
    atlas_steps: Annotated[int, typer.Option(min=1, help="Steps of the organ network.")] = _ATLAS_STEPS,
    views: Annotated[int, typer.Option(min=10, help="Augmented wrist views.")] = DEFAULT_VIEWS,
) -> None:
    """Write bank.npz, which keeps the shipped vocabulary and nothing else, wrists.npz and locator.npz."""
    out.mkdir(parents=True, exist_ok=True)
    scans = load_training_set(ct_labels)
    train_bank_with_atlas(
        [
            replace(scan, limb=scan.limb or _MISSING_LIMBS.get(scan.name))
            for scan in scans
            if scan.patient not in HELD_OUT_PATIENTS
        ],
        initial_bank=replace(Bank.load_default(), atlas=None),
        copies=copies,
        atlas_steps=atlas_steps,
        seed=0,
        on_progress=print_stage,
    ).save(out / "bank.npz")
    print_stage("Training the wrist detector")
    point_sets = [point_set for scan in scans for point_set in extract_point_sets(scan)]
    train_wrist_detector(point_sets, views).save(out / "wrists.npz")
    train_locator.main(ct_labels, mr_labels, out)


if __name__ == "__main__":
    typer.run(main)
