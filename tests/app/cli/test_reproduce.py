"""The ``reproduce`` command, and training with the paper's feature configurations."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from bodyrange.app.cli import app
from bodyrange.errors import BodyrangeError
from bodyrange.models.evaluation.paper_tables import list_published_methods
from bodyrange.models.features.config import FeatureConfig
from bodyrange.models.localization.bank import Bank
from tests import builders


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def parse_table(result):
    return {line.split(" | ")[0][2:]: line.split(" | ")[1:] for line in result.stdout.splitlines()}


@pytest.fixture(scope="module")
def write_labels(demo_volume, tmp_path_factory):
    """Write labels for patients that differ only in noise: the demo chest, downsampled for speed."""
    directory, chest = tmp_path_factory.mktemp("scans"), demo_volume.select_slices(slice(60, 100))
    for number in range(3):
        hu = chest.hu[:, ::2, ::2] + np.random.default_rng(number).integers(0, 20, (40, 96, 96), np.int16)
        builders.write_nifti(replace(chest, hu=hu), directory / f"{number}.nii")

    def write_file(name, shifts_mm):
        scans = [
            {"file": f"{k}.nii", "patient": str(k), "pelvis_z": shift_mm, "clavicle_z": 522 + shift_mm}
            for k, shift_mm in enumerate(shifts_mm)
        ]
        (directory / name).write_text(json.dumps({"scans": scans}))
        return directory / name

    return write_file


def test_reproduce_uses_cache_until_labels_change(write_labels, tmp_path):
    def run_reproduce(labels, *names):
        return run_cli("reproduce", labels, "--out", tmp_path, *(f"--only={name}" for name in names))

    labels = write_labels("right.json", [0, 0, 0])
    first = run_reproduce(labels, "hounsfield")
    second = run_reproduce(labels, "hounsfield", "2-surf-4 u")
    assert "Hounsfield" in first.stderr
    assert "Hounsfield" not in second.stderr
    assert parse_table(second)["Hounsfield"] == parse_table(first)["Hounsfield"]
    assert float(parse_table(second)["2-SURF-4 U 300"][5].strip("*")) < 3
    assert float(parse_table(second)["2-SURF-4 U"][0]) >= 0
    assert (tmp_path / "tables.md").read_text(encoding="utf-8") == second.stdout

    # The labels differ by 20 mm or more, so a smaller error would mean that a scan matched itself.
    shifted = run_reproduce(write_labels("shifted.json", [0, 20, -20]), "2-surf-4 u 300")
    assert float(parse_table(shifted)["2-SURF-4 U 300"][5].strip("*")) > 18


def test_reproduce_writes_figures(write_labels, tmp_path):
    run_cli("reproduce", write_labels("right.json", [0, 0, 0]), "--out", tmp_path, "--only", "pictures")
    for name in ("words", "stack", "objective", "match"):
        assert np.asarray(Image.open(tmp_path / f"{name}.png").convert("L")).std() > 20


def test_docs_list_all_published_rows(request):
    page = (request.config.rootpath / "docs/method/paper.md").read_text(encoding="utf-8")
    assert len({row.name for row in list_published_methods()}) == 13
    for row in list_published_methods():
        assert re.search(rf"\| {row.name} \|.* {row.published_mm:.2f} \|", page)


@pytest.mark.parametrize(
    ("shifts_mm", "only", "message"),
    [([0, 0], "dtw", "3 patients need"), ([0, 0, 0], "sift", "No row name contains sift")],
)
def test_reproduce_invalid_input_raises(write_labels, tmp_path, shifts_mm, only, message):
    with pytest.raises(BodyrangeError, match=message):
        run_cli("reproduce", write_labels("refused.json", shifts_mm), "--out", tmp_path, "--only", only)


@pytest.mark.parametrize(
    "feature_config",
    [FeatureConfig("3-surf-2", "r2", 20, 1, True), FeatureConfig("hounsfield", words=8)],
    ids=str,
)
def test_bank_stores_and_applies_its_feature_config(write_labels, tmp_path, feature_config):
    labels, bank = write_labels("one.json", [0]), tmp_path / "bank.npz"
    options = [
        f"--{name}={getattr(feature_config, name)}"
        for name in ("descriptor", "orientation", "words", "levels")
    ]
    run_cli(
        "train",
        labels,
        "--out",
        bank,
        "--copies=0",
        "--window" if feature_config.windowed else "--no-window",
        *options,
    )
    assert Bank.load(bank).feature_config == feature_config
    for method in ("paper", "dtw"):
        label = json.loads(
            run_cli("label", labels.with_name("1.nii"), "--json", "--bank", bank, "--method", method).stdout
        )
        assert label["body_coordinates"] == pytest.approx({"bottom": 265 / 522, "top": 460 / 522}, abs=0.02)
