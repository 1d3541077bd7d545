"""The ``label``, ``demo`` and ``align`` commands."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from bodyrange.app.cli import filter_options
from bodyrange.app.cli.common import BankOption, JobsOption, ModalityOption, import_models, print_message
from bodyrange.errors import BodyrangeError
lazy from bodyrange.app.cli.label_run import LabelRun, OutputFormat
lazy from bodyrange.app.demo import write_series
lazy from bodyrange.labels.alignment import Alignment
lazy from bodyrange.labels.csv_export import CsvFormat, split_column_names
lazy from bodyrange.labels.filters import Filters
lazy from bodyrange.library import api
lazy from bodyrange.library.batch import Labeller

commands = typer.Typer()

JsonOption = Annotated[bool, typer.Option("--json", help="Print only JSON, one label per line.")]
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

_MIN_ROW_SPACING_MM = 20


@commands.command("label")
def label_paths(
    paths: Annotated[list[Path], typer.Argument(help="DICOM files, volumes, directories and archives.")],
    as_json: JsonOption = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print one CSV row per series.")] = False,
    semicolons: Annotated[
        bool,
        typer.Option(
            "--semicolons", help="CSV with semicolons and decimal commas, for Excel in some locales."
        ),
    ] = False,
    for_excel: Annotated[
        bool, typer.Option("--excel", help="CSV in which Excel keeps accents and leading zeros.")
    ] = False,
    columns: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="The CSV columns, separated by commas.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", dir_okay=False, help="Append to this file, skipping the series already in it."
        ),
    ] = None,
    copy_to: Annotated[
        Path | None,
        typer.Option(metavar="DIR", file_okay=False, help="Copy each series' files here, unchanged."),
    ] = None,
    method: Annotated[
        Literal["default", "paper", "dtw"],
        typer.Option(help="The learned distance, or the paper's rigid matching or time warping."),
    ] = "default",
    modality: ModalityOption = None,
    wrists: Annotated[bool, typer.Option("--wrists", help="Also detect wrists.")] = False,
    wrist_detector: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Detect wrists with this trained detector.")
    ] = None,
    bank: BankOption = None,
    preview: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a preview of each label to this directory.")
    ] = None,
    jobs: JobsOption = None,
    part: filter_options.Part = None,
    coverage: filter_options.Coverage = None,
    contrast: filter_options.Contrast = None,
    vertebra: filter_options.Vertebra = None,
    status: filter_options.Status = None,
    found: filter_options.Found = None,
    plane: filter_options.Plane = None,
    max_thickness_mm: filter_options.MaxThickness = None,
    where: filter_options.Where = None,
) -> None:
    """Label every series under the paths, without a server. Exits with 1 if one could not be read."""
    as_csv = as_csv or semicolons or for_excel or bool(columns)
    if as_json and as_csv:
        raise typer.BadParameter("choose one of --json and --csv")
    import_models()

    output_format: OutputFormat = "table"
    if as_json or (out and out.suffix in _JSON_SUFFIXES and not as_csv):
        output_format = "json"
    elif as_csv or out:
        output_format = CsvFormat(";" if semicolons else ",", for_excel, split_column_names(columns or []))
    filter_values = filter_options.collect_values(
        where,
        part=part,
        coverage=coverage,
        contrast=contrast,
        vertebra=vertebra,
        status=status,
        found=found,
        plane=plane,
        max_thickness_mm=max_thickness_mm,
    )
    filters = _parse_filters(filter_values)
    wrists |= bool(filters and filters.needs_wrists)
    if preview:
        preview.mkdir(parents=True, exist_ok=True)
    labeller = Labeller(
        bank, method, wrists, wrist_detector, render_previews=bool(preview), modality=modality
    )
    if not LabelRun(paths, labeller, output_format, jobs, filters, out, preview, copy_to).run():
        raise typer.Exit(1)


def _parse_filters(values: dict[str, list[str]]) -> Filters | None:
    try:
        return Filters.parse(values) if values else None
    except BodyrangeError as error:
        raise typer.BadParameter(error.message) from error


@commands.command("demo")
def run_demo(
    output_directory: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="Output directory for the DICOM files.")
    ] = Path("bodyrange-demo"),
    as_json: JsonOption = False,
) -> None:
    """Write a synthetic CT series of a torso, and label it."""

    paths = write_series(output_directory)
    print_message(
        f"Wrote a synthetic torso (not a patient's scan) to {output_directory}: {len(paths)} files."
    )
    label_paths(paths, as_json)


@commands.command("align")
def align_scans(
    first: Annotated[
        Path, typer.Argument(metavar="A", help="A file, directory or archive with one CT series.")
    ],
    second: Annotated[Path, typer.Argument(metavar="B", help="A second series of the same patient.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the complete mapping as JSON.")] = False,
    bank: BankOption = None,
) -> None:
    """Map each slice position of A to the matching position in B. Exits with 1 if they do not overlap."""
    import_models()

    alignment = api.align(first, second, bank=bank)
    print(alignment.model_dump_json() if as_json else _format_alignment(alignment))


def _format_alignment(alignment: Alignment) -> str:
    knots = alignment.mapping[:1]
    for knot in alignment.mapping[1:]:
        if knot[0] - knots[-1][0] >= _MIN_ROW_SPACING_MM or knot == alignment.mapping[-1]:
            knots.append(knot)
    method_text = (
        "Registered directly"
        if alignment.direct
        else "Too dissimilar to register, so matched by their labels"
    )
    lines = [f"{first_z_mm:10.1f}{second_z_mm:10.1f}" for first_z_mm, second_z_mm in reversed(knots)]
    return "\n".join(
        [f"{'z in A':>10}{'z in B':>10}", *lines, f"{method_text}: within about {alignment.error_mm} mm."]
    )
