"""The ``train``, ``evaluate``, ``reproduce``, ``train-wrists`` and ``evaluate-wrists`` commands."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
lazy import numpy as np
lazy import rich
lazy from rich.console import Console
lazy from rich.progress import track
lazy from rich.table import Column, Table
lazy from rich.text import Text
lazy from threadpoolctl import threadpool_limits

from bodyrange.app.cli.common import LabelsArgument, print_message, print_stage
from bodyrange.errors import BodyrangeError
lazy from bodyrange.io.training_set import load_training_set
lazy from bodyrange.models.evaluation import cross_validate
lazy from bodyrange.models.evaluation.paper_figures import save_paper_figures
lazy from bodyrange.models.evaluation.paper_tables import PaperTables, validate_paper_scans
lazy from bodyrange.models.evaluation.report import format_report, plot_results
lazy from bodyrange.models.features.config import FeatureConfig
lazy from bodyrange.models.labelled_scan import LabelledScan
lazy from bodyrange.models.localization.bank import Bank
lazy from bodyrange.models.training.pipeline import train_bank_with_atlas
lazy from bodyrange.models.wrists.evaluation import (
    WristEvaluation,
    compute_point_roc,
    evaluate_wrist_detector,
    plot_wrist_curves,
)
lazy from bodyrange.models.wrists.training import InterestPointSet, extract_point_sets, train_wrist_detector

commands = typer.Typer()

MasksOption = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="PATH", help="For a directory of scans: the masks' path, or their name next to each scan."
    ),
]
SeedOption = Annotated[int, typer.Option(min=0, help="The same seed gives the same bank.")]
CopiesOption = Annotated[int, typer.Option(min=0, help="Augmented slices per scan; fewer train faster.")]
AtlasStepsOption = Annotated[
    int,
    typer.Option(
        min=0,
        help="Atlas training steps, about four per second. Requires masks and PyTorch. 0 trains no atlas.",
    ),
]
DEFAULT_COPIES = 1200
_DEFAULT_ATLAS_STEPS = 7500

WristLabelsArgument = Annotated[
    Path, typer.Argument(exists=True, dir_okay=False, help="A labels file whose scans list their wrists.")
]
ViewsOption = Annotated[int, typer.Option(min=10, help="Total number of augmented wrist views.")]
DEFAULT_VIEWS = 1200


def _load_scans(labels: Path, masks: list[Path] | None) -> list[LabelledScan]:

    return load_training_set(labels, masks or (), print_message)


@commands.command("train")
def run_train_command(
    labels: LabelsArgument,
    out: Annotated[Path, typer.Option(dir_okay=False, help="The bank to write.")],
    descriptor: Annotated[
        str, typer.Option(help="2-surf-B or 3-surf-B (B is 2, 3 or 4), or hounsfield.")
    ] = "2-surf-4",
    orientation: Annotated[str, typer.Option(help="upright, r1 or r2.")] = "upright",
    words: Annotated[int, typer.Option(help="The size of the vocabulary.")] = 300,
    levels: Annotated[int, typer.Option(help="Levels of the paper's spatial pyramid: 2, or 1 for none.")] = 2,
    window: Annotated[bool, typer.Option(help="Clip to soft tissue before SURF; the paper does not.")] = True,
    start_from: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            help="A bank whose descriptor and vocabulary to keep, and whose atlas to train further.",
        ),
    ] = None,
    leave_out: Annotated[
        list[str] | None, typer.Option(help="A patient to exclude from training. Repeatable.")
    ] = None,
    copies: CopiesOption = DEFAULT_COPIES,
    atlas_steps: AtlasStepsOption = _DEFAULT_ATLAS_STEPS,
    seed: SeedOption = 0,
    masks: MasksOption = None,
) -> None:
    """Train a prototype bank on labelled scans."""

    initial_bank = Bank.load(start_from) if start_from else None
    feature_config = FeatureConfig(descriptor.lower(), orientation.lower(), words, levels, window)
    out.parent.mkdir(parents=True, exist_ok=True)
    scans = _load_scans(labels, masks)
    if unknown := set(leave_out or ()) - {scan.patient for scan in scans}:
        raise BodyrangeError("bad_labels", f"{labels} has no patient {min(unknown)} to leave out.")
    scans = [scan for scan in scans if scan.patient not in (leave_out or ())]
    bank = train_bank_with_atlas(
        scans,
        feature_config,
        initial_bank,
        copies=copies,
        atlas_steps=atlas_steps,
        seed=seed,
        on_progress=print_stage,
    )
    bank.save(out)
    typer.echo(f"Bank {bank.id} with {len(bank.prototypes)} prototypes is in {out}.")


@commands.command("evaluate")
def run_evaluate_command(
    labels: LabelsArgument,
    out: Annotated[
        Path | None, typer.Option(file_okay=False, help="Output directory for accuracy.md and accuracy.png.")
    ] = None,
    folds: Annotated[int, typer.Option(min=2, help="Number of folds, split by patient.")] = 5,
    first_folds: Annotated[
        int | None, typer.Option(min=1, help="Evaluate only this number of folds.")
    ] = None,
    conditions: Annotated[
        bool, typer.Option(help="Also simulate other positions, bodies and protocols.")
    ] = True,
    keep_vocabulary: Annotated[
        bool, typer.Option(help="Use the shipped vocabulary in every fold instead of clustering one.")
    ] = False,
    copies: CopiesOption = DEFAULT_COPIES,
    atlas_steps: AtlasStepsOption = _DEFAULT_ATLAS_STEPS,
    seed: SeedOption = 0,
    masks: MasksOption = None,
    bank: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Evaluate this bank (a file, or `shipped`) without training."),
    ] = None,
) -> None:
    """Cross-validate by patient, or measure one bank. Prints tables for the default and paper methods."""

    if out:
        out.mkdir(parents=True, exist_ok=True)
    fixed_bank = None
    if bank:
        fixed_bank = Bank.load_default() if bank == "shipped" else Bank.load(Path(bank))
    train_fold = partial(
        train_bank_with_atlas,
        initial_bank=replace(Bank.load_default(), atlas=None) if keep_vocabulary else None,
        copies=copies,
        atlas_steps=atlas_steps,
        seed=seed,
        on_progress=print_stage,
    )
    results = cross_validate(
        _load_scans(labels, masks),
        1 if fixed_bank else folds,
        max_folds=first_folds,
        methods=("default", "paper"),
        conditions=conditions,
        make_bank=lambda scans: fixed_bank or train_fold(scans),
        on_progress=(lambda stage: None) if fixed_bank else print_stage,
    )
    typer.echo(text := format_report(results))
    if out:
        (out / "accuracy.md").write_text(text, encoding="utf-8")
        plot_results(results, out / "accuracy.png")


@commands.command("reproduce")
def run_reproduce_command(
    labels: LabelsArgument,
    out: Annotated[
        Path,
        typer.Option(file_okay=False, help="Output directory for tables.md, the pictures and the cache."),
    ],
    only: Annotated[
        list[str] | None,
        typer.Option(
            help="Only rows whose name contains this text, such as 3-SURF-3, DTW, default, time or pictures."
        ),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same errors.")] = 0,
) -> None:
    """Reproduce the body-region paper's tables and figures from labelled scans. A stopped run resumes."""

    def is_selected(name: str) -> bool:
        return not only or any(text.lower() in name.lower() for text in only)

    scans = load_training_set(labels)
    validate_paper_scans(scans)
    tables = PaperTables(scans, out / "cache", seed, on_progress=print_stage)
    errors = tables.format_error_table(is_selected)
    with threadpool_limits(1):
        times = tables.format_timing_table(lambda name: is_selected(f"time of {name}"))
    if text := "\n".join(filter(None, (errors, times))):
        (out / "tables.md").write_text(text, encoding="utf-8")
        typer.echo(text, nl=False)
    if is_selected("pictures"):
        save_paper_figures(scans, out, seed)
    elif not text:
        raise BodyrangeError("no_such_row", f"No row name contains {' or '.join(only or ())}. See --help.")


@commands.command()
def train_wrists(
    labels: WristLabelsArgument,
    out: Annotated[Path, typer.Option(dir_okay=False, help="The detector file to write.")],
    views: ViewsOption = DEFAULT_VIEWS,
) -> None:
    """Train a wrist detector. Every wrist in the scans must be labelled."""

    _require_parent_directory(out)
    point_sets = _load_point_sets(labels)
    train_wrist_detector(point_sets, views, _track_progress).save(out)
    wrist_count = sum(len(point_set.complete_wrists_mm) for point_set in point_sets)
    print(
        f"Wrote {out}, trained on {wrist_count} complete wrists. "
        f"Use it with: bodyrange label --wrist-detector {out}"
    )


@commands.command()
def evaluate_wrists(
    labels: WristLabelsArgument,
    roc: Annotated[Path | None, typer.Option(dir_okay=False, help="Draw the ROC curves in this PNG.")] = None,
    views: ViewsOption = DEFAULT_VIEWS,
    poses: Annotated[int, typer.Option(min=1, help="Test views of each type per wrist.")] = 50,
) -> None:
    """Cross-validate the wrist detector by patient, with and without the bone check."""

    if roc:
        _require_parent_directory(roc)
    evaluation = evaluate_wrist_detector(_load_point_sets(labels), views, poses, _track_progress)
    _print_wrist_report(evaluation)
    if roc:
        plot_wrist_curves(evaluation, roc)


def _require_parent_directory(file: Path) -> None:
    """Check the output path before minutes of computation."""
    if not file.parent.is_dir():
        raise BodyrangeError(
            "not_found", f"Cannot write {file.name}: the directory {file.parent} does not exist."
        )


def _load_point_sets(labels: Path) -> list[InterestPointSet]:

    scans = load_training_set(labels)
    return [
        point_set
        for index in _track_progress(range(len(scans)), "Finding points")
        for point_set in extract_point_sets(scans[index])
    ]


def _track_progress(steps: Iterable[int], name: str) -> Iterable[int]:

    return track(steps, name, console=Console(stderr=True))


def _print_wrist_report(evaluation: WristEvaluation) -> None:

    view_types = next(list(wrist.detected) for wrist in evaluation.wrists if wrist.is_complete)
    scan_column = Column("Scan", overflow="fold")
    wrist_table = Table(
        scan_column, "In view", "Error", *view_types, title="Held-out wrists, and detection rate by view type"
    )
    for wrist in evaluation.wrists:
        error = "none found" if wrist.error_mm is None else f"{wrist.error_mm:.1f} mm"
        detection_rates = (f"{np.mean(detected):.0%}" for detected in wrist.detected.values())
        wrist_table.add_row(
            Text(wrist.scan_name), "complete" if wrist.is_complete else "partial", error, *detection_rates
        )
    rates = 0.1, 1, 10
    method_table = Table(
        "Method",
        "Point AUC",
        *map(str, rates),
        title="Sensitivity on rotated views, by false positives per scan",
    )
    for method, scores in evaluation.scores.items():
        area = f"{np.trapezoid(*compute_point_roc(scores)[::-1]):.3f}" if scores.positive_points else ""
        method_table.add_row(
            method, area, *(f"{evaluation.compute_sensitivity(method, rate):.0%}" for rate in rates)
        )
    rich.print(wrist_table, method_table)
    print(
        f"False positives at the detector's threshold: {len(evaluation.false_positive_scans)} "
        f"in {evaluation.scan_count} scans."
    )
    for scan, count in Counter(evaluation.false_positive_scans).most_common():
        print(f"  {scan}: {count}")
