"""The ``enrich``, ``extract`` and ``dictionary`` commands."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import typer

from bodyrange.app.cli import filter_options
from bodyrange.app.cli.common import (
    BankOption,
    JobsOption,
    ModalityOption,
    import_models,
    print_message,
    sanitize_text,
)
from bodyrange.errors import DamagedFileError, NotAcceptableError
lazy from bodyrange.io.dicom_attributes import PRIVATE_CREATOR, PRIVATE_ELEMENTS, PRIVATE_GROUP
lazy from bodyrange.labels.export import OutputDirectory, export_enriched
lazy from bodyrange.library.batch import Labeller, LabellingBatch
lazy from bodyrange.library.cohort import CohortExtraction, ExtractionOptions

commands = typer.Typer()

OutputDirectoryOption = Annotated[
    Path, typer.Option(metavar="DIR", file_okay=False, help="Output directory.")
]
ReplaceOption = Annotated[bool, typer.Option("--replace", help="Replace a contradicted BodyPartExamined.")]


@commands.command("enrich")
def enrich_series(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="DICOM files, directories and archives.")
    ],
    out: OutputDirectoryOption,
    replace: ReplaceOption = False,
    bank: BankOption = None,
    jobs: JobsOption = None,
) -> None:
    """Copy series, with the body part written into their tags."""
    import_models()
    errors = []
    with LabellingBatch(paths, Labeller(bank), jobs) as batch:
        outputs = OutputDirectory(out, paths, batch.iter_files())
        for series, outcome in batch.iter_results():
            label = None if outcome.error else outcome.label
            if outcome.error:
                errors.append(f"{series.source} is not labelled: {outcome.error}")
            if series.instances and series.instances[0].volume_header:
                errors.append(f"{series.source} is not copied: it is not DICOM, so it has no tags.")
            elif series.instances:
                directory = outputs.allocate_path(out / (series.series_uid or "series"))
                try:
                    copied = export_enriched(series, label, None, directory, outputs, replace=replace)
                    _print_result(directory, copied.format_summary(label))
                except (DamagedFileError, NotAcceptableError) as error:  # They affect one series.
                    errors.append(f"{series.source} is not copied in full: {error}")
        errors += [
            f"{entry.file} is not copied: {entry.reason}" for entry in batch.skipped if entry.is_failure
        ]
    for message in errors:
        print_message(f"error: {message}")
    raise typer.Exit(bool(errors))


@commands.command("extract")
def extract_parts(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="DICOM files, volumes, directories and archives.")
    ],
    part: Annotated[
        list[str],
        typer.Option(
            help="An organ, a region, wrists, L3, T12..L5, L3.centre, or a range such as 0.62..0.85. "
            "Repeat it for several crops; liver+spleen is one crop of both."
        ),
    ],
    out: OutputDirectoryOption,
    output_format: Annotated[
        Literal["source", "nifti"],
        typer.Option("--format", help="Keep the format of each input, or write compressed NIfTI files."),
    ] = "source",
    margin_mm: Annotated[
        float | None,
        typer.Option(
            "--margin-mm", "--margin", help="Margin around a box, or at both ends of the slice range."
        ),
    ] = None,
    box: Annotated[
        bool | None,
        typer.Option(
            "--box/--slices",
            help="Also crop an organ in-plane. Default: --slices for DICOM output, otherwise --box.",
        ),
    ] = None,
    mask: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH",
            help="A mask, a DICOM SEG or a directory of them to crop identically, or its name next to "
            "each scan.",
        ),
    ] = None,
    per_study: Annotated[
        Literal["all", "best"], typer.Option(help="Crop all matching series, or the best one of each study.")
    ] = "all",
    modality: ModalityOption = None,
    replace: ReplaceOption = False,
    bank: BankOption = None,
    jobs: JobsOption = None,
    coverage: filter_options.Coverage = None,
    contrast: filter_options.Contrast = None,
    vertebra: filter_options.Vertebra = None,
    status: filter_options.Status = None,
    found: filter_options.Found = None,
    plane: filter_options.Plane = None,
    max_thickness_mm: filter_options.MaxThickness = None,
    where: filter_options.Where = None,
) -> None:
    """Crop scans and their masks to body parts, and list every crop and exclusion in manifest.csv.

    Running it again resumes. Exits with 1 if a series failed.
    """
    import_models()
    filters = filter_options.collect_values(
        where,
        coverage=coverage,
        contrast=contrast,
        vertebra=vertebra,
        status=status,
        found=found,
        plane=plane,
        max_thickness_mm=max_thickness_mm,
    )
    options = ExtractionOptions(
        part,
        margin_mm,
        box,
        to_nifti=output_format == "nifti",
        replace_tags=replace,
        masks=mask or (),
        filters=filters,
        is_best_per_study=per_study == "best",
    )
    extraction = CohortExtraction(paths, out, options, Labeller(bank, modality=modality), jobs)
    for row, summary in extraction.iter_results():
        if row["outcome"] == "failed":
            print_message(f"error: {row['source']}: {row['reason']}")
        elif summary:
            _print_result(out / row["output"] if "output" in row else row["source"], summary)
    _print_totals(extraction)
    raise typer.Exit(bool(extraction.outcome_counts["failed"]))


def _print_totals(extraction: CohortExtraction) -> None:
    totals = ", ".join(f"{count} {outcome}" for outcome, count in sorted(extraction.outcome_counts.items()))
    resumed = (
        f" {extraction.resumed_count} of them are from an earlier run." if extraction.resumed_count else ""
    )
    print_message(f"{extraction.manifest.path}: {totals}.{resumed}")
    if stale_count := extraction.manifest.stale_count:
        print_message(
            f"warning: {stale_count} crops from a run with other options or inputs remain in the output "
            "directory and the manifest. Use an empty --out to get only this selection."
        )


class Program(StrEnum):
    """A program for which a private dictionary can be generated."""

    DCMTK = "dcmtk"
    ORTHANC = "orthanc"
    PYDICOM = "pydicom"


@commands.command("dictionary")
def print_dictionary(
    program: Annotated[Program, typer.Argument(help="The program whose dictionary format to use.")],
) -> None:
    """Print a dictionary of bodyrange's private tags, with which another program can name and search them."""
    format_dictionary = {
        Program.DCMTK: _format_dcmtk_dictionary,
        Program.ORTHANC: _format_orthanc_dictionary,
        Program.PYDICOM: _format_pydicom_dictionary,
    }[program]
    print("\n".join(format_dictionary()))


def _format_dcmtk_dictionary() -> list[str]:

    return [
        f'({PRIVATE_GROUP:04x},"{PRIVATE_CREATOR}",{number:02x})\t'
        f"{element.vr}\t{element.keyword}\t{element.multiplicity}\tPrivateTag"
        for number, element in PRIVATE_ELEMENTS.items()
    ]


def _format_orthanc_dictionary() -> list[str]:
    """Return a configuration file. In Orthanc, a maximum multiplicity of 0 means unbounded."""

    entries = [
        f'    "{PRIVATE_GROUP:04x},10{number:02x}": '
        + json.dumps([element.vr, element.keyword, 1, int(element.multiplicity == "1"), PRIVATE_CREATOR])
        for number, element in PRIVATE_ELEMENTS.items()
    ]
    return ["{", '  "Dictionary": {', ",\n".join(entries), "  }", "}"]


def _format_pydicom_dictionary() -> list[str]:
    """Return a Python module that registers the tags on import."""

    entries = [
        f"    0x{PRIVATE_GROUP:04X}10{number:02X}: {tuple(element)!r},"
        for number, element in PRIVATE_ELEMENTS.items()
    ]
    return [
        "from pydicom.datadict import add_private_dict_entries",
        "",
        f"add_private_dict_entries({PRIVATE_CREATOR!r}, {{",
        *entries,
        "})",
    ]


def _print_result(subject: Path | str, text: str) -> None:
    print(sanitize_text(f"{subject}: {text}"), flush=True)
