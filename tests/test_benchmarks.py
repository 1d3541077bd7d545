"""The benchmark harness. These tests measure no timings."""

from importlib import import_module

import pytest

from benchmarks.__main__ import format_missed_goal, format_row, list_areas, replace_table
from benchmarks.harness import TRANSFER_SYNTAXES, Bench, ResultRow
from bodyrange.io import find_series


@pytest.mark.parametrize(
    ("row", "expected", "missed"),
    [
        (ResultRow("a", 0.05, 0.1, "loop", max_value=1.0), "| a | 50 ms | 100 ms, loop | 0.50× |", ""),
        (
            ResultRow("b", 0.1, 11, "peer", max_value=1 / 200),
            "| b | 100 ms | 11 s, peer | 1/110 |",
            " goal: at most 1/200",
        ),
        (ResultRow("c", 30, unit="/s", min_value=40), "| c | 30 /s |  |  |", " goal: at least 40 /s"),
        (ResultRow("d", 1200, unit="MB"), "| d | 1,200 MB |  |  |", ""),
    ],
)
def test_format_row_reports_missed_goal(row, expected, missed):
    assert (format_row(row), format_missed_goal(row)) == (expected, missed)


@pytest.mark.parametrize("area", list_areas())
def test_area_module_defines_iter_rows(area):
    assert callable(import_module(f"benchmarks.{area}").iter_rows)


def test_replace_table_changes_only_its_area():
    page = replace_table(replace_table("Intro\n", "core", "old"), "cli", "kept")
    assert replace_table(page, "core", "new") == page.replace("old", "new")


@pytest.mark.parametrize("syntax", TRANSFER_SYNTAXES)
def test_generated_series_has_requested_syntax_and_geometry(syntax, tmp_path):
    (series,) = find_series([Bench(tmp_path).get_zip(2, syntax, spacing_mm=1.5)]).series
    assert [(i.transfer_syntax, i.z_mm, i.layout.shape) for i in series.instances] == [
        (TRANSFER_SYNTAXES[syntax], (z_mm,), (512, 512)) for z_mm in (0, 1.5)
    ]
