"""Bank training, evaluation and adaptation on augmented copies of the synthetic torso."""

import json
import subprocess
import sys

import numpy as np
import pytest

from bodyrange.app import demo
from bodyrange.errors import BodyrangeError
from bodyrange.io.training_set import load_training_set
from bodyrange.models.features.histogram_stack import HistogramStack
from bodyrange.models.labelled_scan import LabelledScan
from bodyrange.models.localization.bank import DEFAULT_BANK_PATH, Bank
from bodyrange.models.localization.estimate import localize_volume
from bodyrange.models.numerics.serialization import pack_arrays
from bodyrange.models.paper.protocol import assign_folds, compute_paper_error_mm, iter_segments
from bodyrange.models.training.adaptation import (
    AccuracyMetrics,
    TrainingExample,
    adapt_bank,
    evaluate_adaptation,
    measure_accuracy,
)
from bodyrange.models.training.augmentation import (
    AugmentationParams,
    crop_to_patient,
    reslice_augmented,
    simulate_acquisition,
)
from bodyrange.models.training.bank_training import _apply_adam_step, train_bank
from bodyrange.models.training.examples import build_body_targets
from bodyrange.models.volume import Volume
from tests import builders


def simulate_patient(volume, number, bottom_mm=-40, top_mm=600):
    rng = np.random.default_rng(number)
    params = AugmentationParams(scale=rng.uniform(0.9, 1.1), roll_degrees=rng.uniform(-4, 4), noise_hu=8)
    z_mm = volume.z_mm[(volume.z_mm > bottom_mm) & (volume.z_mm < top_mm)][::2]
    landmarks = {name: z for name, z in demo.LANDMARKS_MM.items() if z_mm[0] <= z <= z_mm[-1]}
    augmented = Volume.from_axial_slices(
        simulate_acquisition(reslice_augmented(crop_to_patient(volume), z_mm, params, rng), params, rng), z_mm
    )
    return LabelledScan(f"scan-{number}", f"person-{number}", augmented, landmarks, (0.0, 522.0))


@pytest.fixture(scope="module")
def lower_scans(demo_volume):
    return [simulate_patient(demo_volume, number, top_mm=330) for number in range(2)]


@pytest.fixture(scope="module")
def lower_bank(lower_scans):
    """A bank trained on the pelvis and the abdomen only."""
    return train_bank(lower_scans, augmented_slices_per_scan=120)


def test_trained_bank_locates_unseen_patient(demo_volume, lower_bank):
    knots = np.array(
        localize_volume(simulate_patient(demo_volume, 9, 60, 260).volume, lower_bank).extent.get_knots()
    )
    np.testing.assert_allclose(522 * knots[:, 1], knots[:, 0], atol=10)


def test_train_bank_is_deterministic_and_round_trips(demo_volume, lower_scans, lower_bank):
    assert train_bank(lower_scans, augmented_slices_per_scan=120).to_bytes() == lower_bank.to_bytes()
    loaded = Bank.from_bytes(lower_bank.to_bytes())
    assert loaded.id == lower_bank.id != Bank.load_default().id
    assert (
        localize_volume(demo_volume, loaded).extent.get_knots()
        == localize_volume(demo_volume, lower_bank).extent.get_knots()
    )


def test_adapt_bank_adds_region_and_preserves_others(demo_volume, lower_bank):
    def build_example(number, *span_mm):
        scan = simulate_patient(demo_volume, number, *span_mm)
        stack = HistogramStack.from_bytes(localize_volume(scan.volume, lower_bank).stack.to_bytes())
        return TrainingExample(
            scan.name, stack, scan.landmarks, organ_ends=("lung_top",) * (span_mm == (380,))
        )

    chests = [build_example(number, 380) for number in (3, 4, 5)]
    before, after = evaluate_adaptation(lower_bank, chests)
    assert before == AccuracyMetrics(located_count=0, error_mm=None, organ_ends_mm=None)
    assert after.located_count == 3 and after.error_mm < 10 and after.organ_ends_mm < 40
    adapted = Bank.from_bytes(adapt_bank(lower_bank, chests).to_bytes())
    assert [prototype.name for prototype in adapted.prototypes[2:]] == ["scan-3", "scan-4", "scan-5"]
    assert adapted.id != lower_bank.id
    assert measure_accuracy([(adapted, build_example(6, 40, 280))]).error_mm < 10
    with pytest.raises(BodyrangeError, match="another bank"):
        adapt_bank(Bank.load_default(), chests)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a bodyrange bank"),
        (DEFAULT_BANK_PATH.read_bytes()[:9999], "damaged"),
        (pack_arrays("bank", 99, {}), "bank 99"),
    ],
    ids=["empty", "cut", "newer"],
)
def test_load_invalid_bank_raises(data, message):
    with pytest.raises(BodyrangeError, match=message):
        Bank.from_bytes(data)


def test_adam_kernel_matches_reference():
    rng = np.random.default_rng(0)
    values = rng.normal(size=50).astype(np.float32)
    expected, mean, square, moments = values.astype(float), 0, 0, np.zeros((2, 50), np.float32)
    for step in range(1, 6):
        gradient = rng.normal(size=50).astype(np.float32)
        _apply_adam_step(values, gradient, *moments, 0.01, 0.1, step)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
        expected -= 0.01 * (0.1 * expected + mean / (1 - 0.9**step) / np.sqrt(square / (1 - 0.99**step)))
    np.testing.assert_allclose(values, expected, atol=1e-4)


def test_reslice_augmented_scales_mirrors_and_tilts():
    z, y, x = np.ogrid[-60:61:2, -40:40, -40:40]
    ramps = Volume.from_axial_slices(3 * x + 5 * z + 0 * y, z.ravel())
    params = AugmentationParams(scale=2, is_mirrored=True, tilt_degrees=(45, 0))
    (image,) = reslice_augmented(ramps, np.zeros(1), params, np.random.default_rng(0))
    centre = image[len(image) // 2 - 20 :, image.shape[1] // 2 - 20 :][:41, :41]
    assert np.diff(centre, axis=1).mean() == pytest.approx(-1.5, abs=0.01)
    assert np.diff(centre, axis=0).mean() == pytest.approx(5 * np.cos(np.pi / 4), abs=0.3)


def test_body_targets_are_nan_for_unknown_landmarks(demo_volume):
    scan = LabelledScan("a", "a", demo_volume, {"carina": 460.0}, (0.0, 522.0))
    assert np.isfinite(build_body_targets(scan, np.array([450.0, 0.0]))).sum(axis=1) @ [1, -1] == 2


def test_paper_protocol_folds_segments_and_error(demo_volume):
    scans = [LabelledScan(str(n), f"person-{n // 2}", demo_volume, trunk_z=(0.0, 500.0)) for n in range(12)]
    assert sorted(assign_folds(scans, 3).values()) == [0, 0, 1, 1, 2, 2]
    z_mm = np.arange(-200.0, 700, 2)
    segments = [(size, z_mm[rows]) for size, rows in iter_segments(scans[0], z_mm)]
    assert {size for size, _ in segments} == {44, 86, 140, 206, 427}
    assert all(abs(np.ptp(z) - size) <= 2 and z[0] >= -50 and z[-1] <= 550 for size, z in segments)
    assert not any(iter_segments(scans[0], z_mm[z_mm > 400]))
    assert compute_paper_error_mm(scans[0], [0, 250], [0.02, 0.46]) == pytest.approx(15)


def test_train_and_evaluate_commands_accept_labels_file(demo_volume, tmp_path):
    entries = []
    for scan in (simulate_patient(demo_volume, number, 250, 480) for number in range(2)):
        builders.write_nifti(scan.volume, tmp_path / f"{scan.name}.nii")
        entries.append({"file": f"{scan.name}.nii", "patient": scan.patient, "landmarks": scan.landmarks})
    (tmp_path / "labels.json").write_text(json.dumps({"scans": entries}))

    def run_command(*arguments):
        command = [sys.executable, "-m", "bodyrange", *arguments, "labels.json", "--copies", "60"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    run_command("train", "--out", "own.npz", "--words", "40")
    assert Bank.load(tmp_path / "own.npz").feature_config.words == 40
    rows = {
        line.split(" | ")[0]: line.split(" | ")
        for line in run_command("evaluate", "--folds", "2", "--out", "report").splitlines()
    }
    assert float(rows["| default"][-3].strip("*")) < 15
    assert {"| paper", "| Arms down", "| heart"} <= rows.keys()
    assert (tmp_path / "report" / "accuracy.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "Invalid JSON"),
        ('{"scans": [{"file": "a.nii"}]}', "scans.0.patient"),
        ('{"scans": [{"file": "a", "patient": "p", "landmarks": {"elbow": 1}}]}', "elbow"),
    ],
)
def test_load_invalid_labels_file_reports_cause(tmp_path, text, message):
    (tmp_path / "labels.json").write_text(text)
    with pytest.raises(BodyrangeError, match=message):
        load_training_set(tmp_path / "labels.json")
