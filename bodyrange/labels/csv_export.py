"""CSV export of labels, one row per series.

Consumers depend on the column order, so append new columns at the end.
"""

import csv
import datetime
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Literal, NamedTuple

from bodyrange.errors import BodyrangeError
from bodyrange.labels.schema import Label, Range
from bodyrange.models.anatomy import LANDMARKS, ORGAN_SIDES, ORGANS, REGIONS, VERTEBRAE

CsvCell = str | float | bool | datetime.date | None
CsvSeparator = Literal[",", ";"]

_V1_PARTS = (
    *("lungs", "heart", "liver", "kidneys"),
    *("head", "neck", "chest", "abdomen", "pelvis", "legs", "wrists"),
)
"""The parts of release 0.1.0, whose columns keep their positions."""
_FORMULA_START = re.compile(r"""(?:^|(?<=[,;\t\r\n]))(?=[\s"]*[=+\-@])""")
"""Matches before a formula character at any position where a spreadsheet could start a cell."""
_FORMULA_ESCAPE = re.compile(_FORMULA_START.pattern.replace("(?=", "'(?="))
_BYTE_ORDER_MARK = "\ufeff"
_CONVERTIBLE_TEXT = re.compile(
    r"(?=.*[0-9])(?:[0-9.(]|[A-Za-z]{3,9}[ ./-]?[0-9]+$)[A-Za-z0-9 .:/%()+-]{0,250}"
)
"""Text that a spreadsheet may convert to a number or a date, such as ``00123``, ``1E5`` or ``MAR1``.

It has no quote or separator, so it cannot end the string literal that protects it.
"""


@dataclass(frozen=True)
class CsvFormat:
    """The dialect and the columns of a CSV table."""

    separator: CsvSeparator = ","
    """With a semicolon, numbers have a decimal comma."""
    for_excel: bool = False
    """Whether text that resembles a number or a date is written as ``="00123"``, so that it stays text."""
    columns: Sequence[str] = ()
    """The names of the columns to write, in order; empty for all."""

    def select_columns(self, available: Sequence[str]) -> Sequence[str]:
        """Return the columns to write. Raises ``bad_query`` if one is not ``available``."""
        for name in self.columns:
            if name not in available:
                similar = get_close_matches(name, available, n=5) or available[:20]
                message = f"There is no column {name[:40]!r}. Valid columns include {', '.join(similar)}."
                raise BodyrangeError("bad_query", message)
        return self.columns or available

    def format_header(self, columns: Sequence[str]) -> str:
        """Format the header line. Excel needs a byte order mark to detect UTF-8."""
        needs_byte_order_mark = self.for_excel or self.separator == ";"
        return (_BYTE_ORDER_MARK if needs_byte_order_mark else "") + format_csv_line(columns, self.separator)

    def format_row(self, row: Mapping[str, CsvCell], columns: Sequence[str]) -> str:
        return format_csv_line(map(row.get, columns), self.separator, for_excel=self.for_excel)

    def iter_lines(self, rows: Iterable[Mapping[str, CsvCell]], available: Sequence[str]) -> Iterator[str]:
        """Return the header line, then one line per row. The columns are validated before any is produced."""
        columns = self.select_columns(available)
        return chain([self.format_header(columns)], (self.format_row(row, columns) for row in rows))


_DEFAULT_FORMAT = CsvFormat()


def iter_csv_lines(labels: Iterable[Label], csv_format: CsvFormat = _DEFAULT_FORMAT) -> Iterator[str]:
    """Return the header line, then one line per label."""
    return csv_format.iter_lines(map(build_csv_row, labels), list_csv_columns())


def list_csv_columns() -> list[str]:
    return [name for group in COLUMN_GROUPS for name in group.list_names()]


def split_column_names(values: Iterable[str]) -> list[str]:
    """Return the names in ``values``, each of which is one name or a comma-separated list."""
    return [name.strip() for value in values for name in value.split(",")]


def format_csv_line(cells: Iterable[CsvCell], separator: CsvSeparator, *, for_excel: bool = False) -> str:
    """Format ``cells`` as one line. ``CsvFormat`` describes the other parameters."""
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerow(
        _format_cell(cell, separator, for_excel) for cell in cells
    )
    return buffer.getvalue()


def escape_formulas(text: str) -> str:
    """Insert an apostrophe wherever a spreadsheet could interpret ``text`` as a formula."""
    return _FORMULA_START.sub("'", text)


def unescape_formulas(text: str) -> str:
    """Remove the apostrophes that ``escape_formulas`` inserted."""
    return _FORMULA_ESCAPE.sub("", text)


def unwrap_excel_text(cell: str) -> str:
    """Return the text of a ``cell`` that may have been written with ``for_excel``."""
    return cell[2:-1] if cell.startswith('="') else cell


def build_csv_row(label: Label) -> dict[str, CsvCell]:
    """Flatten ``label`` into cells by column name, in column order."""
    row: dict[str, CsvCell] = {}
    for group in COLUMN_GROUPS:
        row |= group.build_cells(label)
    return row


class ColumnGroup(NamedTuple):
    """Consecutive columns that share one description in the manual."""

    description: str
    build_cells: Callable[[Label], dict[str, CsvCell]]

    def list_names(self) -> list[str]:
        return list(self.build_cells(Label(status="unsupported")))


def _copy_fields(description: str, *paths: str, **renamed_paths: str) -> ColumnGroup:
    """Define columns for the label attributes at ``paths``. A column has the name of its attribute or keyword."""
    paths_by_column = {path.rpartition(".")[2]: path for path in paths} | renamed_paths
    getters = {column: attrgetter(path) for column, path in paths_by_column.items()}
    return ColumnGroup(description, lambda label: {column: get(label) for column, get in getters.items()})


def _define_part_columns(name: str) -> ColumnGroup:
    def build_cells(label: Label) -> dict[str, CsvCell]:
        part = label.parts.get(name)
        return {name: part.coverage if part else None} | _build_range_cells(
            name + "_{}_mm", part.z_mm if part else None
        )

    return ColumnGroup(
        "The part's coverage, `complete` or `partial`, and its z range to retrieve.", build_cells
    )


def _build_vertebra_cells(label: Label) -> dict[str, CsvCell]:
    cells: dict[str, CsvCell] = {}
    for name in VERTEBRAE:
        centre = label.vertebrae.get(name, (None, None, None))
        cells |= {f"{name}_{axis}_mm": mm for axis, mm in zip("xyz", centre, strict=True)}
    return cells


def _build_box_cells(names: Iterable[str], label: Label) -> dict[str, CsvCell]:
    cells: dict[str, CsvCell] = {}
    for name in names:
        box = label.parts[name].box_mm if name in label.parts else None
        for axis in "xyz":
            minimum, maximum = getattr(box, axis, (None, None))
            cells |= {f"{name}_box_{axis}_min_mm": minimum, f"{name}_box_{axis}_max_mm": maximum}
    return cells


def _build_over_ranging_cells(names: Iterable[str], label: Label) -> dict[str, CsvCell]:
    cells: dict[str, CsvCell] = {}
    over_ranging_mm = label.over_ranging_mm
    for name in names:
        cells |= _build_range_cells(name + "_over_{}_mm", over_ranging_mm.get(name))
    return cells


def _build_range_cells(column_template: str, bounds: Range | None) -> dict[str, CsvCell]:
    return {column_template.format(end): getattr(bounds, end, None) for end in ("bottom", "top")}


def _format_cell(cell: CsvCell, separator: CsvSeparator, for_excel: bool) -> CsvCell:
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, str):
        return f'="{cell}"' if for_excel and _CONVERTIBLE_TEXT.fullmatch(cell) else escape_formulas(cell)
    if isinstance(cell, datetime.date):
        return cell.isoformat()
    if isinstance(cell, float) and separator == ";":
        return str(cell).replace(".", ",")
    return cell


def _build_spacing_cells(label: Label) -> dict[str, CsvCell]:
    row_spacing_mm, column_spacing_mm = label.series.pixel_spacing_mm or (None, None)
    return {"row_spacing_mm": row_spacing_mm, "column_spacing_mm": column_spacing_mm}


COLUMN_GROUPS = (
    _copy_fields("The path that was labelled; empty in the service.", "source"),
    _copy_fields("The UIDs from the headers.", "study_uid", "series_uid"),
    _copy_fields("`located`, `uncertain` or `unsupported`, and why it is not located.", "status", "reason"),
    _copy_fields(
        "The detected term, the series' BodyPartExamined, and whether the two agree.",
        *("body_part.found", "body_part.stated", "body_part.agrees"),
    ),
    ColumnGroup(
        "z of the lowest and the highest slice.", lambda label: _build_range_cells("z_{}_mm", label.z_mm)
    ),
    ColumnGroup(
        "The body coordinates of those two slices.",
        lambda label: _build_range_cells("coordinate_{}", label.body_coordinates),
    ),
    _copy_fields("A 90% bound on the mean error at the two ends of the scan.", "error_mm"),
    *map(_define_part_columns, _V1_PARTS),
    ColumnGroup(
        "The warnings, separated by vertical bars.", lambda label: {"warnings": " | ".join(label.warnings)}
    ),
    _copy_fields("Whether a user has corrected the landmarks.", "corrected"),
    _copy_fields("The matching method and the ID of the bank.", "method", "bank"),
    _copy_fields("PatientID and AccessionNumber.", "patient_id", "accession"),
    _copy_fields("The series date, or the study date if it is missing.", "series.date"),
    _copy_fields("SeriesNumber.", series_number="series.number"),
    _copy_fields("SeriesDescription and StudyDescription.", "series.description", "series.study_description"),
    _copy_fields(
        "The image plane, the slice thickness and ConvolutionKernel.",
        *("series.plane", "series.thickness_mm", "series.kernel"),
    ),
    _copy_fields(
        "The number of images, and their width perpendicular to z.",
        "series.images",
        "series.field_of_view_mm",
    ),
    _copy_fields("The file name, for a volume file only.", "series.file_name"),
    _copy_fields("The time of labelling, in UTC.", "labelled_at"),
    _copy_fields("The phase of intravenous contrast.", "contrast"),
    *(_define_part_columns(name) for name in ORGANS if name not in _V1_PARTS),
    ColumnGroup(
        "z of each landmark.",
        lambda label: {f"landmark_{name}_mm": label.landmarks.get(name) for name in LANDMARKS},
    ),
    _copy_fields("`sure`, or `unsure` if the vertebra numbering may be off by one.", "numbering"),
    ColumnGroup("The centre of each vertebral body.", _build_vertebra_cells),
    ColumnGroup("The bounding box of each organ.", partial(_build_box_cells, ORGANS)),
    ColumnGroup(
        "The scan length below and above each complete part.",
        partial(_build_over_ranging_cells, ORGANS | REGIONS),
    ),
    _copy_fields("`pixels` or `frame_of_reference`, for a located series.", "located_by"),
    _copy_fields(
        "The patient's age in completed years, at most 90, and sex.", "patient.age_years", "patient.sex"
    ),
    _copy_fields(
        "Modality, Manufacturer and ManufacturerModelName.",
        *("series.modality", "series.manufacturer", "series.model"),
    ),
    _copy_fields(
        "StationName, InstitutionName and ProtocolName.",
        *("series.station", "series.institution", "series.protocol"),
    ),
    ColumnGroup(
        "The values of ImageType, separated by backslashes.",
        lambda label: {"image_type": "\\".join(label.series.image_type or ()) or None},
    ),
    _copy_fields("The peak tube voltage in kV.", "series.kvp"),
    ColumnGroup("PixelSpacing: the distance between rows and between columns.", _build_spacing_cells),
    *map(_define_part_columns, ORGAN_SIDES),
    ColumnGroup("The bounding box of each side of a paired organ.", partial(_build_box_cells, ORGAN_SIDES)),
    ColumnGroup(
        "The scan length below and above each complete side.", partial(_build_over_ranging_cells, ORGAN_SIDES)
    ),
)
"""All columns, in order."""
