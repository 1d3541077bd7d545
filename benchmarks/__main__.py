"""Benchmark every feature against a peer or baseline, and print the tables in Markdown."""

import argparse
import importlib
import os
import pkgutil
import platform
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Bench, MissingRequirementError, ResultRow

RESULTS_PATH = Path(__file__).resolve().parents[1] / "docs/method/performance.md"
_TABLE_HEADER = "| What | Ours | Baseline | Ratio |\n|---|--:|---|--:|"
_SUPPORT_MODULES = {"__main__", "harness", "peer"}
_FIRST_AREAS = ["core", "real", "cli", "memory", "service"]


def list_areas() -> list[str]:
    module_names = {
        module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])
    } - _SUPPORT_MODULES
    return [*_FIRST_AREAS, *sorted(module_names - set(_FIRST_AREAS))]


def format_row(row: ResultRow) -> str:
    cells = (
        row.name,
        _format_quantity(row.measured, row.unit),
        f"{_format_quantity(row.baseline, row.unit)}, {row.baseline_name}" if row.baseline else "",
        _format_ratio(row.value) if row.baseline else "",
    )
    return f"| {' | '.join(cells)} |"


def format_missed_goal(row: ResultRow) -> str:
    """Describe the goal that ``row`` misses, if any. Goals are printed, but not saved to the page."""
    if row.meets_goal:
        return ""
    exceeds_max = row.max_value is not None and row.value > row.max_value
    relation, bound = ("at most", row.max_value) if exceeds_max else ("at least", row.min_value)
    return f" goal: {relation} {_format_ratio(bound) if row.baseline else _format_quantity(bound, row.unit)}"


def replace_table(page: str, area: str, table: str) -> str:
    """Return ``page`` with ``table`` between the markers of ``area``, appending them if missing."""
    start, end = f"<!-- {area} -->", f"<!-- /{area} -->"
    if start not in page:
        page += f"\n## {area.capitalize()}\n\n{start}{end}\n"
    return f"{page.partition(start)[0]}{start}\n{table}\n{end}{page.partition(end)[2]}"


def _format_quantity(value: float, unit: str) -> str:
    if unit == "s" and abs(value) < 1:
        value, unit = value * 1000, "ms"
    return f"{value:,.0f} {unit}" if abs(value) >= 100 else f"{value:.3g} {unit}"


def _format_ratio(value: float) -> str:
    return f"1/{1 / value:.0f}" if 0 < value < 0.02 else f"{value:.2f}×"


def _describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor, cores = model[1] if model else platform.machine(), len(os.sched_getaffinity(0))
    return f"Measured on {cores} cores of an {processor} processor, with Linux and Python {platform.python_version()}."


def _run_area(area: str, bench: Bench) -> Iterator[str]:
    print(f"\n## {area}\n\n{_TABLE_HEADER}", flush=True)
    for row in importlib.import_module(f"benchmarks.{area}").iter_rows(bench):
        if bench.is_selected(row.name):
            print(format_row(row) + format_missed_goal(row), flush=True)
            yield format_row(row)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "areas", nargs="*", metavar="AREA", help=f"of {', '.join(list_areas())}; by default all"
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="only the rows with this in their name")
    parser.add_argument(
        "--save", action="store_true", help="write each area's table into docs/method/performance.md"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.areas) - set(list_areas()):
        parser.error(f"there is no area {unknown.pop()}")
    if arguments.save and arguments.only:
        parser.error("--save writes whole tables, so it does not go with --only")

    print(_describe_machine())
    failed = False
    with tempfile.TemporaryDirectory(prefix="bodyrange-benchmarks-") as root:
        bench = Bench(Path(root), arguments.only)
        for area in arguments.areas or list_areas():
            start = time.monotonic()
            try:
                table = "\n".join([_TABLE_HEADER, *_run_area(area, bench)])
            except MissingRequirementError as reason:
                print(f"\nThe rest of {area} was skipped: it {reason}.")
            except Exception:  # Continue with the other areas.
                traceback.print_exc()
                failed = True
            else:
                if arguments.save:
                    RESULTS_PATH.write_text(
                        replace_table(
                            replace_table(RESULTS_PATH.read_text(), area, table),
                            "machine",
                            _describe_machine(),
                        )
                    )
            print(f"\n{area} took {time.monotonic() - start:.0f} s.", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
