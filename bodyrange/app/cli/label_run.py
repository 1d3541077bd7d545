"""The batch loop of ``bodyrange label``, and its outputs: the terminal table and the resumable result file."""

import csv
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, Self

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Column, Table
from rich.text import Text

from bodyrange.app.cli.common import print_message, sanitize_text
from bodyrange.errors import BodyrangeError, DamagedFileError
from bodyrange.io import Series
from bodyrange.io.grouping import MAX_FILES_IN_ERROR
from bodyrange.labels.csv_export import (
    CsvFormat,
    build_csv_row,
    iter_csv_lines,
    list_csv_columns,
    unwrap_excel_text,
)
from bodyrange.labels.export import OutputDirectory, allocate_unique_path, export_unchanged, get_file_stem
from bodyrange.labels.filters import Filters
from bodyrange.labels.schema import Label
from bodyrange.library.batch import Labeller, LabellingBatch

_STATUS_COLOURS = {"located": "green", "uncertain": "yellow", "unsupported": "red"}
_NON_TERMINAL_WIDTH = 200


OutputFormat = Literal["table", "json"] | CsvFormat

_MAX_SKIPPED_FILES_LISTED = 20

_SeriesKey = tuple[str, str]
_JSON_PREFIX = b'{"study_uid"'


@dataclass
class LabelRun:
    """One run of ``bodyrange label``: filters, previews, copies and outputs each label as it arrives."""

    paths: list[Path]
    labeller: Labeller
    output_format: OutputFormat = "table"
    jobs: int | None = None
    filters: Filters | None = None
    output_path: Path | None = None
    preview_directory: Path | None = None
    copy_directory: Path | None = None
    _counts: Counter[str] = field(default_factory=Counter, init=False)

    def run(self) -> bool:
        """Write labels to stdout or ``output_path``. Return whether every input could be read."""
        csv_format = self.output_format if isinstance(self.output_format, CsvFormat) else None
        with ExitStack() as stack:
            result_file = (
                stack.enter_context(ResultFile(self.output_path, csv_format)) if self.output_path else None
            )
            show_progress = self.output_format == "table" or bool(self.output_path) or not sys.stdout.isatty()
            progress = stack.enter_context(_create_progress_bar(show_progress))
            batch = stack.enter_context(LabellingBatch(self.paths, self.labeller, self.jobs))
            stack.callback(self._report_skipped, batch)
            labels = self._iter_labels(batch, result_file, progress)
            if result_file:
                for label in labels:
                    result_file.add(label)
            elif csv_format:
                sys.stdout.writelines(iter_csv_lines(labels, csv_format))
            elif self.output_format == "json":
                for label in labels:
                    print(label.model_dump_json(), flush=True)
            else:
                rows = [LabelRow.from_label(label) for label in labels]
        if self.output_format == "table" and rows:
            print_label_table(rows)
        self._print_summary(result_file)
        return not self._counts["failed"]

    def _iter_labels(
        self, batch: LabellingBatch, result_file: ResultFile | None, progress: Progress
    ) -> Iterator[Label]:
        outputs = (
            OutputDirectory(self.copy_directory, self.paths, batch.iter_files())
            if self.copy_directory
            else None
        )
        preview_paths: set[Path] = set()
        (task,) = progress.task_ids
        progress.update(task, description="Labelling", total=len(batch), refresh=True)

        def needs_label(series: Series) -> bool:
            if result_file is None or result_file.needs_label(series):
                return True
            # Reserve its preview's name.
            self._reserve_preview_path(series.series_uid, series.source, preview_paths)
            progress.advance(task)
            return False

        for series, outcome in batch.iter_results(needs_label):
            label = outcome.label
            progress.advance(task)
            self._counts["labelled"] += 1
            if outcome.error:
                self._report_failure(label.source, outcome.error)
            if self.filters and not self.filters.matches(label):
                if label.status == "uncertain" and self.filters.matches_metadata(label):
                    self._counts["uncertain"] += 1
                continue
            self._counts["matching"] += 1
            if outcome.preview_png and (
                path := self._reserve_preview_path(label.series_uid, label.source, preview_paths)
            ):
                path.write_bytes(outcome.preview_png)
            if outputs and not outcome.error and not self._copy_series(series, outputs):
                continue  # Omit it from the result file, so that the next run retries it.
            yield label

    def _reserve_preview_path(
        self, series_uid: str | None, source: str | None, used_paths: set[Path]
    ) -> Path | None:
        if not self.preview_directory:
            return None
        return allocate_unique_path(
            self.preview_directory / f"{series_uid or get_file_stem(source or '') or 'series'}.png",
            used_paths,
        )

    def _copy_series(self, series: Series, outputs: OutputDirectory) -> bool:
        try:
            export_unchanged(series, outputs)
        except DamagedFileError as error:
            self._report_failure(series.source, error.message)
            return False
        return True

    def _report_skipped(self, batch: LabellingBatch) -> None:
        if not batch.series_count and len(batch.skipped) <= MAX_FILES_IN_ERROR:
            return  # The "no series" error lists these files.
        output_path = self.output_path and self.output_path.resolve()
        skipped = [
            entry
            for entry in batch.skipped
            if not entry.is_failure and Path(entry.file).resolve() != output_path
        ]
        for entry in skipped[:_MAX_SKIPPED_FILES_LISTED]:
            print_message(f"skipped: {entry.file}: {entry.reason}")
        if len(skipped) > _MAX_SKIPPED_FILES_LISTED:
            print_message(
                f"skipped: {len(skipped) - _MAX_SKIPPED_FILES_LISTED} more files that are not CT slices"
            )
        for entry in batch.list_failures():
            self._report_failure(entry.file, entry.reason)

    def _print_summary(self, result_file: ResultFile | None) -> None:
        counts = self._counts
        if result_file:
            resumed_text = (
                f", and {result_file.resumed_count} were in it already" if result_file.resumed_count else ""
            )
            print_message(f"{counts['matching']} series were added to {self.output_path}{resumed_text}.")
        if self.filters:
            uncertain_text = (
                f" Of the others, {counts['uncertain']} are uncertain." if counts["uncertain"] else ""
            )
            print_message(f"{counts['matching']} of {counts['labelled']} series match.{uncertain_text}")

    def _report_failure(self, source: str | None, reason: str) -> None:
        self._counts["failed"] += 1
        print_message(f"error: {reason}" if source and source in reason else f"error: {source}: {reason}")


def _create_progress_bar(is_enabled: bool) -> Progress:
    """Create a bar with one task. It is displayed only if ``is_enabled`` and stderr is a terminal."""
    progress = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not (is_enabled and sys.stderr.isatty()),
    )
    progress.add_task("Reading headers", total=None)
    return progress


class LabelRow(NamedTuple):
    """The table cells of one label."""

    source: str
    status: str
    body_part: str
    in_view: str
    notes: list[str]

    @classmethod
    def from_label(cls, label: Label) -> LabelRow:
        notes = [sanitize_text(note) for note in (label.reason, *label.warnings) if note]
        return cls(sanitize_text(label.source or ""), label.status, *_format_estimates(label), notes)


def print_label_table(rows: Sequence[LabelRow]) -> None:
    """Print the table, then each series' reason and warnings. Cells are never parsed as markup."""

    columns = Column("#"), Column("Source", overflow="fold"), "Status", "Body part", "In view (z in mm)"
    table, notes = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False), []
    for column in table.columns[2:]:
        column.no_wrap = True
    for number, row in enumerate(rows, 1):
        status = Text(row.status, _STATUS_COLOURS[row.status])
        table.add_row(str(number), Text(row.source), status, Text(row.body_part), Text(row.in_view))
        notes += [f"{number}: {note}" for note in row.notes]
    console = Console(width=None if sys.stdout.isatty() else _NON_TERMINAL_WIDTH)
    console.print(table)
    if notes:
        console.print(Text("\n" + "\n".join(notes)), soft_wrap=True)


def _format_estimates(label: Label) -> tuple[str, str]:
    """Return the "Body part" and "In view" cells."""
    part, bounds = label.body_part, label.body_coordinates
    body_part_lines = [
        part.found,
        f"{bounds.bottom:.2f} to {bounds.top:.2f}" if bounds else None,
        f"± {label.error_mm:.0f} mm" if label.error_mm is not None else None,
        f"not {sanitize_text(part.stated or '')[:16]}" if part.agrees is False else None,
        f"contrast: {label.contrast}" if label.contrast else None,
    ]
    parts = sorted(label.unsided_parts.items(), key=lambda item: -item[1].z_mm.top)
    in_view = [
        f"{name:9}{extent.z_mm.bottom:.0f} to {extent.z_mm.top:.0f}{' (part)' * (extent.coverage == 'partial')}"
        for name, extent in parts
    ]
    if names := sorted(label.vertebrae, key=lambda name: -label.direction * label.vertebrae[name][2]):
        span = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
        in_view.append(f"{'spine':9}{span}{' (unsure)' * (label.numbering == 'unsure')}")
    return "\n".join(filter(None, body_part_lines)), "\n".join(in_view)


class ResultFile:
    """A CSV or JSON Lines file of labels that a later run can resume. Flushed after each label.

    The file is JSON Lines if ``csv_format`` is None. An existing CSV file keeps its own separator and
    columns, so it may have been saved by a spreadsheet program.
    """

    def __init__(self, path: Path, csv_format: CsvFormat | None) -> None:
        self._path, self._is_csv, self._format = path, csv_format is not None, csv_format or CsvFormat()
        requested_columns = self._format.select_columns(list_csv_columns())
        # Resuming needs the two key columns.
        self._columns = list(dict.fromkeys([*requested_columns, "source", "series_uid"]))
        self._existing_counts: Counter[_SeriesKey] = Counter()
        self.resumed_count = 0
        """Number of input series that were already in the file."""

    def __enter__(self) -> Self:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch()
        with self._path.open("r+b") as file:
            try:
                valid_length = self._read_csv(file) if self._is_csv else self._read_json(file)
            except (ValueError, KeyError, TypeError, csv.Error) as error:
                format_name = "CSV table" if self._is_csv else "JSON file"
                raise BodyrangeError(
                    "bad_table",
                    f"{self._path} exists and is not a UTF-8 {format_name} of labels. Choose another --out.",
                ) from error
            file.truncate(valid_length)  # A killed run may have left a partial line.
            ends_with_newline = not valid_length or _has_trailing_newline(file)
        self._file = self._path.open("a", encoding="utf-8", newline="")
        if not ends_with_newline:
            self._file.write("\r\n")
        if self._is_csv and not valid_length:
            self._file.write(self._format.format_header(self._columns))
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def needs_label(self, series: Series) -> bool:
        """Return whether ``series`` is missing from the file.

        Each row matches only once, because series without a UID may have the same source.
        """
        key = _make_series_key(series.source, series.series_uid)
        if self._existing_counts[key]:
            self._existing_counts[key] -= 1
            self.resumed_count += 1
            return False
        return True

    def add(self, label: Label) -> None:
        if self._is_csv:
            self._file.write(self._format.format_row(build_csv_row(label), self._columns))
        else:
            self._file.write(label.model_dump_json() + "\n")
        self._file.flush()

    def _read_json(self, file: BinaryIO) -> int:
        """Record the file's series, and return the length in bytes of its complete lines."""
        valid_length = 0
        for line in file:
            if not line.endswith(b"\n") and _JSON_PREFIX.startswith(line[: len(_JSON_PREFIX)]):
                break
            if line.strip():
                label = json.loads(line)
                self._existing_counts[_make_series_key(label["source"], label["series_uid"])] += 1
            valid_length += len(line)
        return valid_length

    def _read_csv(self, file: BinaryIO) -> int:
        """Record the file's separator, columns and series, and return the byte length of its complete rows."""
        header = file.readline().decode("utf-8-sig")
        if not header.endswith("\n") and ",".join(self._columns).startswith(header.replace(";", ",")):
            return 0
        self._format = replace(self._format, separator=";" if header.count(";") > header.count(",") else ",")
        self._columns = next(csv.reader([header], delimiter=self._format.separator))
        source_index, uid_index = self._columns.index("source"), self._columns.index("series_uid")
        valid_length, size = file.tell(), os.fstat(file.fileno()).st_size
        lines = (line.decode(errors="replace") for line in iter(file.readline, b""))
        for cells in csv.reader(lines, delimiter=self._format.separator):
            if file.tell() == size and len(cells) < len(self._columns) and not _has_trailing_newline(file):
                break
            if len(cells) > max(source_index, uid_index):
                key_cells = map(unwrap_excel_text, (cells[source_index], cells[uid_index]))
                self._existing_counts[_make_series_key(*key_cells)] += 1
            valid_length = file.tell()
        return valid_length


def _has_trailing_newline(file: BinaryIO) -> bool:
    file.seek(-1, os.SEEK_END)
    return file.read(1) == b"\n"


def _make_series_key(source: str | None, series_uid: str | None) -> _SeriesKey:
    """Normalize the path, and remove the apostrophes that CSV formula escaping adds."""
    return os.path.normpath(Path((source or "").replace("'", "")).absolute()), series_uid or ""
