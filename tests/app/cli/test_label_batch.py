"""``bodyrange label`` on batches: filters, copies, resuming and multiprocessing."""

import csv
import json
import tracemalloc

import pytest
from pydicom import uid
from typer.testing import CliRunner

from bodyrange.app.cli import app
from bodyrange.errors import BodyrangeError
from bodyrange.io.discovery import SeriesScanner
from tests import builders
from tests.research_formats import build_tar


def run_label(*arguments):
    return CliRunner().invoke(app, ["label", *map(str, arguments)], catch_exceptions=False)


def read_files(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def read_sources(table):
    text = table.read_text("utf-8-sig")
    if table.suffix == ".jsonl":
        return [json.loads(line)["source"] for line in text.splitlines()]
    return [row["source"] for row in csv.DictReader(text.splitlines(), delimiter=text[6])]


@pytest.fixture(scope="module")
def scans(demo_volume, make_series, tmp_path_factory):
    """A chest split over two directories, a pelvis in a tar.gz, and a chest as gzipped NIfTI."""
    directory = tmp_path_factory.mktemp("scans")
    chest = make_series("chest", every=3)
    builders.write_datasets(chest[::2], directory / "a" / "even")
    builders.write_datasets(chest[1::2], directory / "a" / "odd")
    pelvis = {str(n): builders.to_bytes(dataset) for n, dataset in enumerate(make_series("pelvis", every=3))}
    (directory / "b.tgz").write_bytes(build_tar(pelvis, "gz"))
    builders.write_nifti(demo_volume.select_slices(slice(62, None, 3)), directory / "c;=1.nii.gz")
    return directory


def test_copy_to_copies_matching_series_unchanged(scans, tmp_path):
    result = run_label(scans, "--part", "heart", "--coverage", "complete", "--copy-to", tmp_path, "--json")
    assert [json.loads(line)["body_part"]["found"] for line in result.stdout.splitlines()] == ["CHEST"] * 2
    assert "2 of 3 series match" in result.stderr
    assert read_files(tmp_path) == {name: data for name, data in read_files(scans).items() if name != "b.tgz"}
    with pytest.raises(BodyrangeError, match="one of the inputs"):
        run_label(tmp_path, "--copy-to", tmp_path)


def test_where_accepts_search_filters_and_rejects_invalid_ones(scans):
    assert (
        run_label(scans, "--json", "--where", "file_name=NII", "--where", "min-images=5").stdout.count("\n")
        == 1
    )
    for invalid_options in (
        ("--where", "organ=liver"),
        ("--part", "livver"),
        ("--contrast", "portal"),
        ("--where", "x"),
    ):
        assert run_label(scans, *invalid_options).exit_code == 2


@pytest.mark.parametrize("options", [("labels.csv",), ("labels.csv", "--semicolons"), ("labels.jsonl",)])
def test_label_resumes_truncated_result_file(scans, options, tmp_path, monkeypatch):
    table = tmp_path / options[0]
    run_label(scans, "--out", table, *options[1:])
    content, expected = table.read_bytes(), read_sources(table)
    last_line_offset = content.rindex(b"\n", 0, -1) + 1
    table.write_bytes(content[: last_line_offset + 150])
    monkeypatch.chdir(scans.parent)
    result = run_label(scans.name, "--out", table)
    assert (result.stdout, result.exit_code) == ("", 0) and "2 were in it already" in result.stderr
    assert table.read_bytes().startswith(content[:last_line_offset])
    assert read_sources(table) == [*expected[:2], f"{scans.name}/b.tgz"]


def test_label_resumes_excel_table_with_chosen_columns(demo_directory, tmp_path):
    options = ("--out", table := tmp_path / "labels.csv", "--excel", "--columns", "found,status")
    run_label(demo_directory, *options)
    assert "1 were in it already" in run_label(demo_directory, *options).stderr
    header, row = table.read_text("utf-8").splitlines()
    assert header == "\ufefffound,status,source,series_uid" and ',"=""' in row


def test_resume_preserves_columns_and_rejects_unrelated_csv(scans, tmp_path):
    (table := tmp_path / "old.csv").write_text(
        f'source;note;series_uid;found\n"{scans}/c;\'=1.nii.gz";mine;;X'
    )
    run_label(scans, "--out", table)
    rows = list(csv.DictReader(table.read_text().splitlines(), delimiter=";"))
    assert [(row["note"], row["found"]) for row in rows] == [("mine", "X"), ("", "CHEST"), ("", "PELVIS")]
    (other := tmp_path / "doses.csv").write_text("name,dose\nA,3")
    with pytest.raises(BodyrangeError, match="not a UTF-8 CSV table of labels"):
        run_label(scans, "--out", other)
    assert other.read_text() == "name,dose\nA,3"


def test_multiprocess_labels_equal_single_process_labels(scans, monkeypatch):
    def get_labels(jobs):
        lines = run_label(scans, "--json", "--jobs", jobs).stdout.splitlines()
        return [(label["source"], label["landmarks"]) for label in map(json.loads, lines)]

    monkeypatch.setattr("bodyrange.library.batch.MIN_ITEMS_FOR_PROCESSES", 1)
    assert get_labels(2) == get_labels(1) and len(get_labels(1)) == 3


def test_scanner_does_not_retain_headers_in_memory(demo_nifti, tmp_path):
    def measure_peak_bytes(count):
        (directory := tmp_path / str(count)).mkdir()
        for number in range(count):
            (directory / f"{number}.nii").symlink_to(demo_nifti)
        tracemalloc.start()
        with SeriesScanner([directory]) as scanner:
            assert sum(len(result.series) for result in scanner) == count
            peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    measure_peak_bytes(1)
    assert (
        measure_peak_bytes(90) - measure_peak_bytes(30) < 60 * 10_000
    )  # One volume's frames take 30,000 bytes.


def test_enrich_keeps_different_images_that_share_a_uid(make_series, tmp_path):
    scan = make_series(every=12, Modality="MR", SOPClassUID=uid.MRImageStorage, SOPInstanceUID="1.2.3")
    paths = builders.write_datasets([*scan, scan[0]], tmp_path / "in")
    assert (
        CliRunner().invoke(app, ["enrich", str(tmp_path / "in"), "--out", str(tmp_path / "out")]).exit_code
        == 0
    )
    assert sorted(read_files(tmp_path / "out").values()) == sorted(path.read_bytes() for path in paths[:-1])


def test_version():
    import bodyrange

    assert CliRunner().invoke(app, ["--version"]).stdout == f"bodyrange {bodyrange.__version__}\n"
