"""The wrist detector: cascade, detection and file format."""

import json

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from sklearn.ensemble import RandomForestClassifier

from bodyrange.errors import BodyrangeError
from bodyrange.io import find_series
from bodyrange.models.numerics.serialization import pack_arrays, unpack_arrays
from bodyrange.models.volume import Volume
from bodyrange.models.wrists import WristDetector, find_wrists, training, warm_up_wrist_kernels
from bodyrange.models.wrists.detector import DEFAULT_DETECTOR_PATH, merge_candidates
from tests import limbs


def sample_counts(rng, row_count, shift):
    return rng.poisson(3 + shift * np.linspace(0, 1, 8), (row_count, 8)).astype(np.float32)


def test_converted_forest_matches_scikit_learn():
    rng = np.random.default_rng(0)
    rows, unseen = (
        np.vstack([sample_counts(rng, 200, 2), sample_counts(rng, 200, 0)]),
        sample_counts(rng, 300, 1),
    )
    model = RandomForestClassifier(8, min_samples_leaf=3, random_state=0).fit(rows, np.arange(400) < 200)
    assert training.convert_forest(model).score(unseen) == pytest.approx(
        model.predict_proba(unseen)[:, 1], abs=1e-6
    )


def test_cascade_stages_reject_negatives_and_pass_positives():
    rng = np.random.default_rng(0)
    cascade = training.fit_cascade(sample_counts(rng, 600, 2.5), sample_counts(rng, 1500, 0))
    assert cascade.classify(sample_counts(rng, 2000, 2.5)).mean() > 0.97
    negatives = sample_counts(rng, 2000, 0)
    reached = [(cascade.score(negatives) >= stage).mean() for stage in range(training.STAGE_COUNT)]
    assert (np.diff([*reached, cascade.classify(negatives).mean()]) < -0.02).all()


@pytest.mark.parametrize("slice_mm", [2, 3, 5])
def test_find_wrists_detects_unseen_wrist_in_any_pose(slice_mm):
    volume = limbs.build_hand(Rotation.random(rng=slice_mm).as_matrix(), slice_mm)
    translated = Volume(volume.hu, volume.centres_mm + np.array([200, -30, 700]))
    (wrist,) = find_wrists(translated)
    assert wrist.position_mm == pytest.approx((200, -30, 700), abs=10)
    assert 0.5 <= wrist.score <= 1


def test_find_wrists_separates_adjacent_wrists():
    one = limbs.build_hand(side_mm=110)
    both = np.concatenate([one.hu[:, 14:42], one.hu[:, 14:42][:, ::-1]], axis=1)
    detections = find_wrists(Volume.from_axial_slices(both, one.z_mm))
    assert sorted(wrist.position_mm[1] for wrist in detections) == pytest.approx([-28, 28], abs=8)


def test_find_wrists_in_torso_returns_none(demo_volume):
    assert find_wrists(demo_volume) == []


@pytest.mark.parametrize("shape", [(1, 30, 30), (2, 1, 1), (3, 2, 40), (40, 40, 40)])
def test_find_wrists_in_noise_or_thin_volume_returns_none(shape):
    warm_up_wrist_kernels()
    hu = np.random.default_rng(0).integers(-1000, 3000, shape)
    assert find_wrists(Volume.from_axial_slices(hu, np.arange(shape[0]) * 3.0)) == []


@pytest.mark.parametrize("name", ["visible-human-2", "soft-tissue-sarcoma-12", "visible-human-4"])
def test_default_detector_matches_its_training_labels(shared, name):
    """These are training scans: the test checks that the code and the detector file are compatible."""
    scans = json.loads((shared / "ct" / "labels.json").read_text())["scans"]
    (scan,) = (scan for scan in scans if scan["file"] == f"{name}.nii.gz")
    volume, _ = find_series([shared / "ct" / scan["file"]]).series[0].read(step_mm=2)
    detections = sorted(wrist.position_mm for wrist in find_wrists(volume))
    np.testing.assert_allclose(detections, scan.get("wrists", []), atol=10)


def test_merge_candidates_weights_position_by_score():
    positions = np.float32([[0, 0, 0], [0, 0, 10], [0, 60, 0], [0, 200, 0]])
    merged, scores = merge_candidates(positions, np.float32([3, 3 + np.log(4), 1, -1]), min_score=0)
    np.testing.assert_allclose(merged, [[0, 0, 8], [0, 60, 0]], atol=1e-4)
    assert scores == pytest.approx([3 + np.log(4), 1])


def test_detector_file_is_small_and_round_trips(tmp_path):
    WristDetector.load(DEFAULT_DETECTOR_PATH).save(tmp_path / "copy")
    saved, shipped = (
        unpack_arrays("wrist detector", 1, file.read_bytes())
        for file in (tmp_path / "copy", DEFAULT_DETECTOR_PATH)
    )
    np.testing.assert_equal(saved, shipped)
    assert DEFAULT_DETECTOR_PATH.stat().st_size < 2_000_000


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("rights1", np.zeros_like),
        ("features0", lambda features: features + 500),
        ("roots2", lambda roots: -roots - 1),
        ("weights", lambda weights: weights[:-1]),
        ("thresholds", lambda thresholds: np.tile(thresholds, 2)),
    ],
)
def test_load_corrupt_detector_raises(tmp_path, name, damage):
    arrays = unpack_arrays("wrist detector", 1, DEFAULT_DETECTOR_PATH.read_bytes())
    (tmp_path / "bad").write_bytes(pack_arrays("wrist detector", 1, arrays | {name: damage(arrays[name])}))
    with pytest.raises(BodyrangeError, match="bad is damaged"):
        WristDetector.load(tmp_path / "bad")


def test_load_detector_from_other_format_raises():
    with pytest.raises(BodyrangeError, match="reads 'bodyrange wrist detector 1'"):
        WristDetector.load(DEFAULT_DETECTOR_PATH.with_name("bank.npz"))
