import csv
import io
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from bodyrange.errors import BodyrangeError
from bodyrange.labels.csv_export import CsvFormat, iter_csv_lines
from bodyrange.labels.schema import BodyPart, Box, Label, PartInView, Range


def export_rows(*labels):
    return list(csv.DictReader(iter_csv_lines(labels)))


def make_label_with_body_part(text):
    return Label(status="uncertain", body_part=BodyPart(stated=text))


def test_negative_numbers_are_not_escaped_and_absent_parts_are_empty():
    heart = PartInView(coverage="partial", z_mm=Range(bottom=-171, top=-66.5))
    [row] = export_rows(Label(status="located", parts={"heart": heart}, body_part=BodyPart(agrees=False)))
    assert (row["heart"], row["heart_bottom_mm"], row["heart_top_mm"]) == ("partial", "-171.0", "-66.5")
    assert (row["liver"], row["liver_top_mm"], row["agrees"]) == ("", "", "false")


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " =1"])
def test_formula_in_attribute_is_escaped(text):
    cell = export_rows(make_label_with_body_part(text))[0]["stated"]
    assert cell.startswith("'") and cell.replace("'", "") == text


@given(st.text('a,;"\n\r\t =+-@'), st.sampled_from(",;"), st.sampled_from(",;\t"))
@example("A;=1+1;", ",", ";")
@example('A;"=1+1";', ",", ";")
@example("A,=1+1,", ";", ",")
def test_no_cell_is_formula_for_any_delimiter(text, write_delimiter, read_delimiter):
    table = "".join(iter_csv_lines([make_label_with_body_part(text)], CsvFormat(write_delimiter)))
    cells = [
        cell for row in csv.reader(io.StringIO(table, newline=""), delimiter=read_delimiter) for cell in row
    ]
    assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for cell in cells)


def test_new_columns_follow_released_columns():
    parts = "lungs heart liver kidneys head neck chest abdomen pelvis legs wrists".split()  # noqa: SIM905
    released = "source,study_uid,series_uid,status,reason,found,stated,agrees,z_bottom_mm,z_top_mm,"
    released += "coordinate_bottom,coordinate_top,error_mm,"
    released += "".join(f"{name},{name}_bottom_mm,{name}_top_mm," for name in parts)
    assert next(iter_csv_lines([])).startswith(released + "warnings,corrected,method,bank,")


def test_semicolon_dialect_uses_decimal_commas():
    box = Box(x=(-142.5, 61), y=(-98, 79), z=(171, 377))
    liver = PartInView(coverage="complete", z_mm=Range(bottom=158, top=388), box_mm=box)
    label = Label(
        status="located",
        parts={"liver": liver},
        landmarks={"liver_top": 377.5},
        vertebrae={"L3": (2.1, 31, 214)},
    )
    [row] = csv.DictReader(iter_csv_lines([label], CsvFormat(";")), delimiter=";")
    names = ("liver_top_mm", "landmark_liver_top_mm", "L3_x_mm", "L4_x_mm", "liver_box_x_min_mm")
    assert [row[name] for name in names] == ["388,0", "377,5", "2,1", "", "-142,5"]


@given(st.text('ab,;"\n\r =é'))
def test_any_text_round_trips_in_one_cell(text):
    [row] = export_rows(make_label_with_body_part(text))
    assert row["stated"].replace("'", "") == text
    assert row["method"] == "default"


def test_empty_input_gives_only_header():
    [header] = iter_csv_lines([])
    assert header.startswith("source,study_uid,series_uid,status,")


def test_columns_are_selected_in_order_and_validated():
    label = Label(status="located", patient_id="7")
    lines = iter_csv_lines([label], CsvFormat(columns=["patient_id", "status"]))
    assert "".join(lines) == "patient_id,status\r\n7,located\r\n"
    with pytest.raises(BodyrangeError, match=r"no column 'staton'\. Valid columns include station"):
        iter_csv_lines([label], CsvFormat(columns=["staton"]))


@pytest.mark.parametrize("text", ["00123", "1234567890123456789", "1E5", "3-4", "1.2.3", "MAR1", "12:30"])
def test_excel_format_keeps_numeric_text_as_text(text):
    label = Label(status="located", patient_id=text, error_mm=7.5, accession="Schädel")
    header, row = iter_csv_lines([label], CsvFormat(",", True, ["patient_id", "error_mm", "accession"]))
    assert header.startswith("\ufeff") and next(csv.reader([row])) == [f'="{text}"', "7.5", "Schädel"]


@given(st.text('1a,;"\n\t =+-@&()'), st.sampled_from(",;"))
@example('1"&A1&"', ",")
def test_excel_format_has_no_formula_except_string_literals(text, delimiter):
    _, line = iter_csv_lines([make_label_with_body_part(text)], CsvFormat(delimiter, True, ["stated"]))
    [[cell]] = csv.reader(io.StringIO(line, newline=""), delimiter=delimiter)
    assert not cell.lstrip().startswith(("=", "+", "-", "@")) or re.fullmatch(r'="[^"]*"', cell)
