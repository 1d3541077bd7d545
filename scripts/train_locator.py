"""Train the 3-D locator and cross-validate it by person. Training needs PyTorch and, in practice, a GPU.

    python -m scripts.train_locator CT_LABELS MR_LABELS --out DIRECTORY

writes locator.npz, which ships in bodyrange/models/trained, one locator for each fold, and locator.md.
MR_LABELS lists each NIfTI file with its `person` and `region`; locator_mr_centres.json has their positions.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import nibabel
import numpy as np
import typer
from rich.progress import track

from bodyrange.io.training_set import load_training_set
from bodyrange.models.evaluation.locator import (
    LocatorResults,
    evaluate_ct_fields,
    evaluate_mr,
    evaluate_objects,
)
from bodyrange.models.labelled_scan import LabelledMr
from bodyrange.models.locator.model import Locator
from bodyrange.models.training.atlas.subjects import Subject
from bodyrange.models.training.locator.sources import Source, build_ct_source, build_mr_source
from bodyrange.models.volume import OrientedVolume
lazy from bodyrange.models.training.locator.fitting import LocatorTrainer

_CENTRES_PATH = Path(__file__).with_name("locator_mr_centres.json")
_FOLD_COUNT, _SHIPPED_NETWORK_COUNT = 3, 2
_FIELDS_PER_SCAN, _PHANTOMS_PER_FOLD = 5, 100
_RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])


def load_mr_scans(labels: Path) -> list[LabelledMr]:
    """Return the volumes that ``labels`` lists."""
    centres, scans = json.loads(_CENTRES_PATH.read_bytes()), []
    for entry in json.loads(labels.read_bytes()):
        name = entry["file"].partition(".")[0]
        image, centre = nibabel.Nifti1Image.from_filename(labels.parent / entry["file"]), centres[name]
        volume = OrientedVolume(image.get_fdata(dtype=np.float32), _RAS_TO_LPS @ image.affine)
        y_mm, x_mm = np.array(centre.get("offset_mm", [None, None]), float)
        scans.append(
            LabelledMr(
                name,
                entry["person"],
                volume,
                entry["region"],
                centre["level"],
                centre["spread"],
                (y_mm, x_mm),
            )
        )
    return scans


def split_persons(sources: Sequence[Source]) -> list[set[str]]:
    """Deal the persons into folds in the order of their levels, so that every fold covers every level."""
    keys = [(s.kind, round(float(np.nan_to_num(s.profile[:, 0].mean())), 2), s.person) for s in sources]
    persons = list(dict.fromkeys(person for _, _, person in sorted(keys)))
    return [set(persons[fold::_FOLD_COUNT]) for fold in range(_FOLD_COUNT)]


def main(
    ct_labels: Path,
    mr_labels: Path,
    out: Annotated[Path, typer.Option(file_okay=False, help="The output directory.")],
    steps: Annotated[
        int, typer.Option(min=0, help="0 evaluates the fold locators that are in --out.")
    ] = 8000,
    batch_voxels: Annotated[int, typer.Option(min=1, help="Input voxels per step.")] = 6_000_000,
    seed: int = 0,
) -> None:
    """Train the shipped locator and the folds' locators on the same batches, and evaluate the latter."""
    out.mkdir(parents=True, exist_ok=True)
    scans, mr_scans = load_training_set(ct_labels), load_mr_scans(mr_labels)
    sources = [source for scan in scans if (source := build_ct_source(Subject.from_scan(scan)))]
    sources += map(build_mr_source, mr_scans)
    folds = split_persons(sources)
    if steps:
        trainer = LocatorTrainer(sources, [*folds, *[set()] * _SHIPPED_NETWORK_COUNT], batch_voxels, seed)
        for step in track(range(steps), "Training"):
            trainer.run_step(step / steps)
        networks = trainer.get_weights()
        Locator(networks[_FOLD_COUNT:]).save(out / "locator.npz")
        for fold, weights in enumerate(networks[:_FOLD_COUNT]):
            Locator([weights]).save(out / f"locator-fold{fold}.npz")
    results, rng = LocatorResults(), np.random.default_rng(seed + 1)
    for fold, persons in enumerate(folds):
        locator = Locator.load(out / f"locator-fold{fold}.npz")
        evaluate_ct_fields(
            [scan for scan in scans if scan.patient in persons], locator, _FIELDS_PER_SCAN, results
        )
        evaluate_mr([scan for scan in mr_scans if scan.person in persons], locator, results)
        evaluate_objects(locator, _PHANTOMS_PER_FOLD, rng, results)
    (out / "locator.md").write_text(results.format_table(), encoding="utf-8")
    typer.echo(results.format_table())


if __name__ == "__main__":
    typer.run(main)
