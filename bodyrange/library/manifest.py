"""The manifest.csv of ``bodyrange extract``: one row per crop or exclusion, from which a run resumes."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self

from bodyrange.errors import BodyrangeError
from bodyrange.labels.csv_export import CsvSeparator, format_csv_line, unescape_formulas

MANIFEST_NAME = "manifest.csv"
MASK_SEPARATOR = " | "
COLUMNS = (
    *("source", "study_uid", "series_uid", "patient_id", "part", "outcome", "reason", "output", "masks"),
    *("status", "coverage", "contrast"),
    *(f"{name}_{axis}" for name in ("offset", "size", "source_size") for axis in "ijk"),
    *("version", "bank", "fingerprint"),
)
"""Consumers may depend on the order, so insert new columns before ``fingerprint``, which ends a row."""

Outcome = Literal["cropped", "uncropped", "excluded", "failed"]
Row = dict[str, str]
"""Cells by column name. A missing cell is empty."""


class Manifest:
    """The manifest of ``directory``. Rows are flushed as they are added, so a killed run can resume.

    An existing manifest keeps its separator and any further columns, so it may have been saved by a
    spreadsheet program. Leaving the context removes the rows that this run has superseded.
    """

    def __init__(self, directory: Path) -> None:
        self.path = directory / MANIFEST_NAME
        self._separator: CsvSeparator = ","
        self._columns = list(COLUMNS)
        self._previous_rows = self._read_rows() if self.path.exists() else []
        self._previous_by_fingerprint = {row.get("fingerprint"): row for row in self._previous_rows}
        self._previous_outputs: dict[tuple[str, ...], list[Path]] = {}
        for row in self._previous_rows:
            self._previous_outputs.setdefault(_get_key(row), []).extend(self._list_outputs(row))
        self._current_rows: list[Row] = []
        self.stale_count = 0
        """After the run: the number of outputs that remain from a run with other options or inputs."""

    def __enter__(self) -> Self:
        self._write_rows(self._previous_rows)
        self._file = self.path.open("a", encoding="utf-8", newline="")
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
        keys, outputs = (
            set(map(_get_key, self._current_rows)),
            {row.get("output") for row in self._current_rows},
        )
        latest_by_output = {row.get("output"): row for row in self._previous_rows}
        retained_rows = []
        for row in self._previous_rows:
            if not (output := row.get("output")):
                retained_rows += [] if _get_key(row) in keys else [row]
            elif output not in outputs and row is latest_by_output[output] and self._has_outputs(row):
                retained_rows.append(row)
                self.stale_count += _get_key(row) in keys
        self._write_rows([*retained_rows, *self._current_rows])

    def add(self, row: Row) -> None:
        self._current_rows.append(row)
        self._file.write(self._format_row(row))
        self._file.flush()

    def resume(self, fingerprint: str) -> Row | None:
        """Keep and return the row with ``fingerprint``, unless it failed or one of its outputs is gone."""
        row = self._previous_by_fingerprint.pop(fingerprint, None)
        if row is None or row["outcome"] == "failed" or not self._has_outputs(row):
            return None
        self._current_rows.append(row)
        return row

    def pop_previous_outputs(self, row: Row) -> list[Path]:
        """Return, only once, the outputs of earlier runs for the series and part of ``row``."""
        return self._previous_outputs.pop(_get_key(row), [])

    def list_previous_outputs(self) -> list[Path]:
        return [path for paths in self._previous_outputs.values() for path in paths]

    def _list_outputs(self, row: Row) -> list[Path]:
        names = [row.get("output"), *row.get("masks", "").split(MASK_SEPARATOR)]
        return [self.path.parent / name for name in names if name]

    def _has_outputs(self, row: Row) -> bool:
        return all(path.exists() for path in self._list_outputs(row))

    def _read_rows(self) -> list[Row]:
        try:
            text = self.path.read_text("utf-8-sig", newline="")
            header = text.partition("\n")[0]
            self._separator = ";" if header.count(";") > header.count(",") else ","
            reader = csv.DictReader(io.StringIO(text, newline=""), delimiter=self._separator)
            columns, rows = list(reader.fieldnames or COLUMNS), list(reader)
            if not {"source", "part", "outcome", "output"} <= set(columns):
                raise ValueError("it lacks one of the columns source, part, outcome and output")
        except (ValueError, csv.Error) as error:
            raise BodyrangeError(
                "bad_table",
                f"{self.path} exists and is not a UTF-8 manifest of crops: {error}. Choose another --out.",
            ) from error
        self._columns = list(dict.fromkeys([*columns, *COLUMNS]))
        # A killed run may have left a partial row, whose missing cells are None.
        complete_rows = (row for row in rows if None not in row.values() and row["source"])
        return [{name: unescape_formulas(row[name]) for name in columns} for row in complete_rows]

    def _write_rows(self, rows: Iterable[Row]) -> None:
        """Replace the file atomically. It lists patient IDs, so it has the crops' permissions."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        (temp_path := self.path.with_name(f".{MANIFEST_NAME}")).touch(0o600)
        with temp_path.open(
            "w", encoding="utf-8-sig" if self._separator == ";" else "utf-8", newline=""
        ) as file:
            file.write(format_csv_line(self._columns, self._separator))
            file.writelines(map(self._format_row, rows))
        temp_path.replace(self.path)

    def _format_row(self, row: Row) -> str:
        return format_csv_line(map(row.get, self._columns), self._separator)


def _get_key(row: Row) -> tuple[str, ...]:
    return tuple(row.get(name, "") for name in ("source", "series_uid", "part"))
