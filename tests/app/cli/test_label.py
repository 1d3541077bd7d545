"""The ``label``, ``demo`` and ``align`` commands."""

import csv
import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from typer.testing import CliRunner

from bodyrange.app.cli import app, main
from bodyrange.errors import BodyrangeError
from bodyrange.models.localization.bank import Bank
from tests import builders


def run_align(*arguments):
    return CliRunner().invoke(app, ["align", *map(str, arguments)], catch_exceptions=False).stdout


def test_align_directory_with_volume(make_series, demo_nifti, tmp_path):
    scout = builders.make_localizer(make_series(every=30)[0])
    builders.write_datasets([*make_series(every=2), scout], tmp_path / "chest")
    first_z_mm, second_z_mm = np.array(
        json.loads(run_align(tmp_path / "chest", demo_nifti, "--json"))["mapping"]
    ).T
    assert np.ptp(first_z_mm) > 250 and second_z_mm == pytest.approx(first_z_mm, abs=2)
    assert "Registered directly: within about" in run_align(tmp_path / "chest", demo_nifti)

    builders.write_datasets(make_series("pelvis", every=6), tmp_path / "pelvis")
    with pytest.raises(BodyrangeError, match="do not overlap"):
        run_align(tmp_path / "chest", tmp_path / "pelvis")
    with pytest.raises(BodyrangeError, match="There are 2 series"):
        run_align(tmp_path, demo_nifti)


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture(scope="module")
def scans(make_series, tmp_path_factory):
    directory = tmp_path_factory.mktemp("scans")
    builders.write_datasets(
        make_series("chest", every=2, BodyPartExamined="HEAD"), directory / "[bold]chest\x1b[2J"
    )
    (directory / "pelvis.zip").write_bytes(builders.make_zip(make_series("pelvis", every=2)))
    (directory / "notes.txt").write_text("Two scans.")
    return directory


def test_label_table_sanitizes_file_names(scans):
    result = run_cli("label", scans)
    assert result.exit_code == 0
    assert all(text in result.stdout for text in ("[bold]chest?[2J", "CHEST", "not HEAD", "PELVIS", "heart"))
    assert "notes.txt: not DICOM" in result.stderr


def test_label_json_and_csv_print_one_label_per_line(scans):
    labels = [json.loads(line) for line in run_cli("label", scans, "--json").stdout.splitlines()]
    rows = list(csv.DictReader(run_cli("label", scans, "--csv").stdout.splitlines()))
    assert (
        [label["body_part"]["found"] for label in labels]
        == [row["found"] for row in rows]
        == ["CHEST", "PELVIS"]
    )
    assert labels[1]["source"] == str(scans / "pelvis.zip")
    assert run_cli("label", scans, "--csv", "--json").exit_code == 2


def test_label_continues_after_unreadable_input(scans, demo_nifti, tmp_path):
    (tmp_path / "cut.nii").write_bytes(demo_nifti.read_bytes()[:9000])
    result = run_cli("label", "--json", tmp_path / "cut.nii", tmp_path / "absent", scans / "pelvis.zip")
    truncated, pelvis = map(json.loads, result.stdout.splitlines())
    assert (result.exit_code, truncated["status"], pelvis["status"]) == (1, "unsupported", "located")
    assert "is truncated" in truncated["reason"] and "absent: not a file" in result.stderr


def test_label_applies_method_bank_and_wrists_options(scans, tmp_path):
    Bank.load_default().save(tmp_path / "bank")
    result = run_cli(
        "label", scans / "pelvis.zip", "--json", "--method", "paper", "--wrists", "--bank", tmp_path / "bank"
    )
    label = json.loads(result.stdout)
    assert (label["method"], label["wrists"], label["bank"]) == ("paper", [], Bank.load_default().id)
    assert "notes.txt" in str(run_cli("label", scans, "--bank", scans / "notes.txt").exception)


def test_label_previews_have_unique_names(demo_nifti, tmp_path):
    (tmp_path / "demo.nii").symlink_to(demo_nifti)
    assert (
        run_cli("label", demo_nifti, tmp_path / "demo.nii", "--preview", tmp_path / "pictures").exit_code == 0
    )
    previews = {path.name: path.read_bytes()[:4] for path in (tmp_path / "pictures").iterdir()}
    assert previews == {"demo.png": b"\x89PNG", "demo-2.png": b"\x89PNG"}


def test_demo_in_terminal_shows_progress_and_label(tmp_path):
    master_fd, slave_fd = pty.openpty()
    command = [sys.executable, "-m", "bodyrange", "demo"]
    process = subprocess.Popen(
        command, cwd=tmp_path, stdout=slave_fd, stderr=slave_fd, env=os.environ | {"TERM": "xterm"}
    )
    os.close(slave_fd)
    output = b""
    # Linux signals the end of a pty with EIO.
    with suppress(OSError), os.fdopen(master_fd, "rb", 0) as terminal:
        while chunk := terminal.read(4096):
            output += chunk
    assert process.wait() == 0
    assert all(word in output for word in (b"synthetic", b"Labelling", b"located", b"CHESTABDPELVIS"))
    assert len(list((tmp_path / "bodyrange-demo").iterdir())) > 100


def test_error_message_sanitizes_file_name(monkeypatch, capsys, tmp_path):
    (tmp_path / "a\x1b[2J").write_text("No scan.")
    monkeypatch.setattr(sys, "argv", ["bodyrange", "label", str(tmp_path)])
    with pytest.raises(SystemExit):
        main()
    assert "a?[2J: not DICOM" in capsys.readouterr().err


def test_help_imports_nothing_heavy():
    code = (
        "import sys, bodyrange.app.cli; print({'numpy', 'pydantic', 'pydicom', 'fastapi'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
