"""The ``train-wrists`` and ``evaluate-wrists`` commands."""

import json

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation
from typer.testing import CliRunner

from bodyrange.app.cli import app
from bodyrange.errors import BodyrangeError
from bodyrange.models.wrists import training
from tests import builders, limbs


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, env={"COLUMNS": "120"})


@pytest.fixture(scope="module")
def scan_directory(tmp_path_factory, demo_volume):
    directory = tmp_path_factory.mktemp("wrists")
    for index, rotation in enumerate(Rotation.random(2, rng=0).as_matrix()):
        builders.write_nifti(limbs.build_hand(rotation, 3, 130), directory / f"hand{index}.nii")
    for index, first in enumerate((10, 70)):
        builders.write_nifti(
            demo_volume.select_slices(slice(first, first + 12)), directory / f"trunk{index}.nii"
        )
    return directory


@pytest.fixture
def write_labels(scan_directory):
    def write_file(*wrists):
        scans = [{"file": f"trunk{index}.nii", "patient": f"trunk{index}"} for index in range(2)]
        for index, positions in enumerate(wrists):
            scans.append({"file": f"hand{index}.nii", "patient": f"hand{index}", "wrists": positions})
        (scan_directory / "labels.json").write_text(json.dumps({"scans": scans}))
        return scan_directory / "labels.json"

    return write_file


def test_label_uses_site_trained_detector(scan_directory, write_labels, tmp_path):
    """The label is 35 mm up the forearm, a position that the default detector would not report."""
    z, y, x = Rotation.random(2, rng=0)[0].apply([-35, 0, 0])
    detector = tmp_path / "site.npz"
    assert (
        "1 complete wrists"
        in run_cli("train-wrists", write_labels([[x, y, z]]), "--out", detector, "--views", 24).stdout
    )
    label = json.loads(
        run_cli("label", scan_directory / "hand0.nii", "--json", "--wrist-detector", detector).stdout
    )
    assert np.linalg.norm(np.subtract(label["wrists"][0]["position_mm"], [x, y, z])) < 15


def test_evaluate_wrists_holds_out_each_patient_and_plots_roc(write_labels, tmp_path, monkeypatch):
    trained_on, original = [], training.generate_examples

    def record_patients(point_sets, *arguments):
        trained_on.append({point_set.patient for point_set in point_sets})
        return original(point_sets, *arguments)

    monkeypatch.setattr(training, "generate_examples", record_patients)
    file = write_labels([[0, 0, 0]], [[0, 0, 0]])
    report = run_cli(
        "evaluate-wrists", file, "--views", 12, "--poses", 1, "--roc", tmp_path / "roc.png"
    ).stdout
    assert trained_on == [{"hand1", "trunk1"}, {"hand0", "trunk0"}]
    rows = [line for line in report.splitlines() if "complete" in line]
    assert len(rows) == 2
    assert any(" mm" in row and "100%" in row for row in rows)
    assert all(text in report for text in ("one histogram", "cascade, bone check", "in 4 scans"))
    assert Image.open(tmp_path / "roc.png").size == (1000, 440)


@pytest.mark.parametrize(
    ("command", "wrists", "message"),
    [
        ("train-wrists --out site.npz", [[]], "completely in view"),
        ("train-wrists --out site.npz", [[[0, 0, 60]]], "completely in view"),
        ("train-wrists --out site.npz", [[[300, 0, 0]]], "outside hand0.*opposite sign"),
        ("train-wrists --out nowhere/site.npz", [[[0, 0, 0]]], "directory nowhere does not exist"),
        ("evaluate-wrists", [[[0, 0, 0]]], "at least two"),
    ],
)
def test_wrist_commands_report_invalid_input(write_labels, tmp_path, monkeypatch, command, wrists, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BodyrangeError, match=message):
        run_cli(*command.split(), write_labels(*wrists))
    assert not list(tmp_path.iterdir())
