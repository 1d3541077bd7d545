"""Accuracy of the default bank on real, held-out patients. See docs/method/accuracy.md."""

import numpy as np
import pytest

from bodyrange.models.evaluation import cross_validate
from bodyrange.models.evaluation.cross_validation import LARGE_ORGANS, SMALL_ORGANS
from bodyrange.models.evaluation.report import compute_mean_error_mm
from bodyrange.models.localization.bank import Bank
from scripts.train_models import HELD_OUT_PATIENTS


@pytest.fixture(scope="module")
def results(load_shared_scans):
    return cross_validate(load_shared_scans(HELD_OUT_PATIENTS), 1, make_bank=lambda _: Bank.load_default())


def test_default_bank_excludes_held_out_patients():
    assert not HELD_OUT_PATIENTS & {prototype.name for prototype in Bank.load_default().prototypes}


def test_random_cuts_are_right_and_no_cut_organ_is_complete(results):
    cuts = [cut for group in results.cuts.values() for cut in group]
    assert {cut.outcome for cut in cuts} == {"right"}
    assert {value for cut in cuts for value in cut.is_complete_by_cut_organ.values()} == {False}


def test_segment_mean_error_is_below_7_mm(results):
    assert compute_mean_error_mm(results.methods["default"]) < 7


def test_organ_ranges_are_accurate_and_complete(results):
    metrics = results.full_scans
    assert np.mean(metrics.get_bound_errors(LARGE_ORGANS)) < 3.5
    assert np.mean(metrics.get_bound_errors(SMALL_ORGANS)) < 7
    assert np.median(np.concatenate(list(metrics.box_errors.values()))) < 3
    ranges = [organ_range for name in LARGE_ORGANS for organ_range in metrics.ranges[name]]
    assert all(organ_range.is_complete for organ_range in ranges)
    assert sum(organ_range.returned_mm for organ_range in ranges) < 1.2 * sum(
        organ_range.true_mm for organ_range in ranges
    )


def test_vertebrae_and_contrast_phase_match_ground_truth(results):
    assert np.mean(results.full_scans.vertebrae) < 2
    assert [predicted for _, predicted in results.full_scans.contrasts] == [
        truth for truth, _ in results.full_scans.contrasts
    ]


def test_term_and_direction_cases_have_no_wrong_outcome(results):
    assert {
        category: outcomes for category, outcomes in results.outcomes.items() if "wrong" in outcomes
    } == {}
