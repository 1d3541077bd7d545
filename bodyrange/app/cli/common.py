"""Options, terminal output and progress reporting that several commands share.

Results go to stdout; messages and progress go to stderr.
"""

import os
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import Annotated, Self

import typer
lazy from rich.console import Console

from bodyrange.modalities import Modality
from bodyrange.workers.runtime import disable_gc_then_freeze

_LOG_INTERVAL_S = 5

BankOption = Annotated[
    Path | None, typer.Option("--bank", metavar="FILE", help="Bank file to use in place of the shipped one.")
]
ModalityOption = Annotated[
    Modality | None,
    typer.Option(
        case_sensitive=False, help="The modality of volume files. DICOM states its own.", show_default="CT"
    ),
]
JobsOption = Annotated[
    int | None, typer.Option("--jobs", "-j", min=1, help="Number of cores to use. Default: all.")
]
DataDirOption = Annotated[
    Path | None,
    typer.Option(
        help="Directory of the service's files and labels.", show_default="bodyrange-data", file_okay=False
    ),
]
LabelsArgument = Annotated[
    Path,
    typer.Argument(
        exists=True, help="A labels file, or a directory of scans with TotalSegmentator or nnU-Net masks."
    ),
]


def import_models() -> None:
    """Import the labelling code with garbage collection off. This dominates a run on a single scan.

    Call it before the first use of a lazy import that loads NumPy, because NumPy starts the BLAS threads.
    """
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Series and slices run in parallel instead.
    with disable_gc_then_freeze():
        import_module("bodyrange.library.batch")


def print_message(message: str) -> None:
    """Print a sanitized ``message`` to stderr, so that stdout contains only results."""
    print(sanitize_text(message), file=sys.stderr)


def print_stage(stage: str) -> None:
    """Report that ``stage`` of a long task is starting."""
    print_message(f"{stage}…")


def sanitize_text(text: str) -> str:
    """Replace unprintable characters, so that a file name or a tag cannot inject escape sequences."""
    return "".join(character if character.isprintable() else "?" for character in text)


class StatusLine:
    """Progress of a long-running command: a live line on a terminal, periodic log lines otherwise."""

    def __init__(self, initial_text: str) -> None:

        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._status, self._next_log_time = self._console.status(initial_text), 0.0

    def __enter__(self) -> Self:
        self._status.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._status.stop()

    def update(self, line: str, error: str | None, *, should_log: bool = True) -> None:
        """Display ``line``, and print ``error`` if given. ``should_log`` allows a periodic log line."""
        self._status.update(line)
        if error:
            self._console.print(error)
        if should_log and not self._console.is_terminal and time.monotonic() >= self._next_log_time:
            self._console.print(line)
            self._next_log_time = time.monotonic() + _LOG_INTERVAL_S
