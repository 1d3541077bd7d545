"""Selection includes every slice of an organ, for any arrangement of a series' acquisitions."""

import numpy as np
import pytest

from bodyrange.io import find_series
from bodyrange.labels.pipeline import label_series
from bodyrange.labels.selection import (
    PartSelector,
    compute_frame_positions,
    get_body_coordinates,
    select_frames,
)
from bodyrange.models.localization.bank import Bank
from tests import builders


def label_and_select(datasets, part="heart"):
    """Return the label, the UIDs selected for ``part``, and the frame positions by UID."""
    (series,) = find_series([builders.to_bytes(dataset) for dataset in datasets]).series
    label = label_series(series, Bank.load_default()).label
    z_mm = dict(
        zip(
            (instance.sop_uid for instance in series.instances),
            compute_frame_positions(series, label),
            strict=True,
        )
    )
    return label, set(select_frames(label, PartSelector.parse(part), z_mm).frames), z_mm


def shift_instance(dataset, offset_mm, **tags):
    x, y, z = dataset.ImagePositionPatient
    return builders.copy_instance(dataset, ImagePositionPatient=[x, y, z + offset_mm], **tags)


@pytest.fixture(scope="module")
def chest(make_series):
    return make_series("chest", every=2)


@pytest.fixture(scope="module")
def reference_label(chest):
    return label_and_select(chest)[0]


@pytest.fixture(scope="module")
def heart_indices(chest, reference_label):
    """The indices of the slices that show the heart."""
    low, high = reference_label.landmarks["heart_bottom"], reference_label.landmarks["heart_top"]
    return [index for index, dataset in enumerate(chest) if low <= dataset.ImagePositionPatient[2] <= high]


def get_uids(datasets, indices):
    return {datasets[index].SOPInstanceUID for index in indices}


@pytest.mark.parametrize(("offset_mm", "tags"), [(50, {"AcquisitionNumber": 9}), (-52.5, {}), (700, {})])
def test_shifted_phase_selects_heart_in_both_phases(chest, reference_label, heart_indices, offset_mm, tags):
    second_phase = [shift_instance(dataset, offset_mm, **tags) for dataset in chest]
    label, selected_uids, z_mm = label_and_select(chest + second_phase)
    assert get_uids(chest, heart_indices) | get_uids(second_phase, heart_indices) <= selected_uids
    assert len(selected_uids) <= 2 * len(label_and_select(chest)[1]) + 2
    assert label.body_part.found == reference_label.body_part.found
    assert "images are shifted by" in label.warnings[0]
    assert max(abs(acquisition.offset_mm) for acquisition in label.acquisitions) == pytest.approx(
        abs(offset_mm), abs=1
    )
    coordinates = [
        get_body_coordinates(label, z_mm[phase[9].SOPInstanceUID]) for phase in (chest, second_phase)
    ]
    assert coordinates[0] == pytest.approx(coordinates[1], abs=0.005)


@pytest.mark.parametrize("offset_mm", [-140, -500, 200])
def test_stations_with_rezeroed_table_are_merged(chest, reference_label, heart_indices, offset_mm):
    middle = heart_indices[len(heart_indices) // 2]
    stations = chest[:middle] + [shift_instance(dataset, offset_mm) for dataset in chest[middle:]]
    label, selected_uids, _ = label_and_select(stations)
    assert get_uids(stations, heart_indices) <= selected_uids and len(selected_uids) < 0.8 * len(chest)
    assert (label.body_part.found, label.parts["heart"].coverage) == ("CHEST", "complete")
    assert [warning.code for warning in label.warnings] == ["shifted_acquisition"]


def test_unshifted_phases_are_labelled_as_one_acquisition(chest, reference_label):
    label, selected_uids, _ = label_and_select(
        chest + [shift_instance(dataset, 0, AcquisitionNumber=2) for dataset in chest]
    )
    assert (label.parts, label.acquisitions, label.warnings) == (reference_label.parts, [], [])
    assert len(selected_uids) == 2 * len(label_and_select(chest)[1])


@pytest.mark.parametrize("offset_mm", [150, -900, 50_000])
def test_slice_with_outlier_position_is_selected(chest, reference_label, heart_indices, offset_mm):
    datasets = list(chest)
    datasets[heart_indices[2]] = shift_instance(chest[heart_indices[2]], offset_mm)
    label, selected_uids, z_mm = label_and_select(datasets)
    assert get_uids(datasets, heart_indices) <= selected_uids and len(selected_uids) < 0.8 * len(chest)
    assert label.z_mm == reference_label.z_mm
    assert "One image has an unknown position" in label.warnings[-1]
    assert get_body_coordinates(label, z_mm[datasets[heart_indices[2]].SOPInstanceUID]) == []
    assert label_and_select(datasets, "brain")[1] == set()


def test_slice_without_position_in_two_phase_series_is_selected(chest, heart_indices):
    second_phase = [shift_instance(dataset, 0, AcquisitionNumber=2) for dataset in chest]
    del second_phase[heart_indices[0]].ImagePositionPatient
    selected_uids = label_and_select(chest + second_phase)[1]
    assert get_uids(second_phase, heart_indices) <= selected_uids


def test_unlocated_acquisition_is_selected_for_any_part(chest):
    blank = [shift_instance(dataset, 900, AcquisitionNumber=2) for dataset in chest[:6]]
    for dataset in blank:
        builders.set_stored_values(dataset, np.zeros_like(builders.get_stored_values(dataset)))
    label, selected_uids, _ = label_and_select(chest + blank, "bladder")
    assert (label.status, selected_uids) == ("located", get_uids(blank, range(6)))


@pytest.mark.parametrize("positions", [1, 2])
def test_different_images_at_same_position_are_uncertain(chest, positions):
    flat = [
        builders.copy_instance(dataset, ImagePositionPatient=[0, 0, index % positions])
        for index, dataset in enumerate(chest)
    ]
    label, selected_uids, _ = label_and_select(flat)
    assert (label.status, label.body_part.found, len(selected_uids)) == ("uncertain", None, len(chest))
    assert "Different images share one position" in label.reason


def test_bolus_tracking_series_is_located(chest, heart_indices):
    rng, level, images = np.random.default_rng(0), chest[heart_indices[-1]], []
    for second in range(12):
        images.append(builders.copy_instance(level, InstanceNumber=second + 1, AcquisitionNumber=second + 1))
        values = builders.get_stored_values(level)
        enhancement = 25 * second * (builders.get_hu_values(level) > 30) + rng.normal(0, 30, values.shape)
        builders.set_stored_values(images[-1], (values + enhancement).clip(0).astype(values.dtype))
    assert label_and_select(images)[0].status == "located"
