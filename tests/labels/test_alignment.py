from dataclasses import replace

import numpy as np
import pytest

from bodyrange.errors import BodyrangeError
from bodyrange.io import InputFile, find_series
from bodyrange.labels.alignment import align_series
from bodyrange.labels.pipeline import label_series
from bodyrange.labels.schema import Label, LabellingResult
from bodyrange.models.features.histogram_stack import HistogramStack
from bodyrange.models.localization.bank import Bank
from bodyrange.models.volume import Volume
from tests import builders


def label_source(source):
    if isinstance(source, Volume):
        source = InputFile.from_source(builders.make_nifti_image(source).to_bytes())
    result = label_series(find_series([source]).series[0], Bank.load_default())
    return LabellingResult(result.label, HistogramStack.from_bytes(result.stack.to_bytes()))


@pytest.fixture(scope="module")
def torso(demo_volume):
    return label_source(demo_volume)


@pytest.fixture(scope="module")
def chest(demo_volume):
    """The chest, scaled by 1.04 and shifted by 700 mm along z."""
    subvolume = demo_volume.select_slices(slice(61, None, 2))
    return label_source(Volume.from_axial_slices(subvolume.hu, 700 + 1.04 * subvolume.z_mm))


def replace_label_fields(result, **fields):
    return replace(result, label=result.label.model_copy(update=fields))


def test_mapping_spans_overlap_and_recovers_scale_in_both_directions(torso, chest):
    source_mm, target_mm = np.array(align_series(torso, chest).mapping).T
    assert target_mm == pytest.approx(700 + 1.04 * source_mm, abs=3)
    assert target_mm[0] == pytest.approx(chest.label.z_mm.bottom, abs=0.1)
    target_mm, source_mm = np.array(align_series(chest, torso).mapping).T
    assert target_mm == pytest.approx(700 + 1.04 * source_mm, abs=3) and np.ptp(target_mm) > 240


def test_label_error_of_30_mm_does_not_affect_alignment(torso, chest):
    mislabelled = replace_label_fields(
        chest, mapping=[(z, coordinate + 0.06) for z, coordinate in chest.label.mapping]
    )
    assert align_series(torso, mislabelled).z_mm(450) == pytest.approx(700 + 1.04 * 450, abs=2)


@pytest.mark.parametrize("fields", [{"status": "uncertain"}, {"mapping": None, "body_coordinates": None}])
def test_unlocated_series_is_registered_directly(torso, chest, fields):
    assert align_series(torso, replace_label_fields(chest, **fields)).z_mm(450) == pytest.approx(
        700 + 1.04 * 450, abs=2
    )


def test_swapped_head_and_feet_gives_decreasing_mapping(torso, demo_volume):
    swapped = label_source(Volume.from_axial_slices(demo_volume.hu[::-2], -demo_volume.z_mm[::-2]))
    for pair in ((torso, swapped), (swapped, torso)):
        source_mm, target_mm = np.array(align_series(*pair).mapping).T
        assert (np.diff(source_mm) > 0).all() and target_mm == pytest.approx(-source_mm, abs=2)


def test_visual_words_of_different_vocabulary_are_ignored(torso, chest):
    other_stack = replace(
        chest.stack, vocabulary="other", words=np.where(chest.stack.words < 0, -1, 0).astype(np.int16)
    )
    alignment = align_series(torso, replace(chest, stack=other_stack))
    assert alignment.direct and alignment.z_mm(450) == pytest.approx(700 + 1.04 * 450, abs=2)


def test_single_slice_falls_back_to_label_matching(torso, demo_volume):
    single_slice = replace_label_fields(
        label_source(demo_volume.select_slices(slice(90, 91))), status="located"
    )
    for alignment in (align_series(single_slice, torso), align_series(torso, single_slice)):
        [(source_mm, target_mm)] = alignment.mapping
        assert not alignment.direct and abs(source_mm - target_mm) < alignment.error_mm


def test_unsupported_series_is_rejected(torso):
    with pytest.raises(BodyrangeError, match=r"second series is not a CT volume\. It is MR"):
        align_series(torso, LabellingResult(Label(status="unsupported", reason="It is MR.")))


def test_real_scans_of_same_patient_have_lower_error_than_different_patients(shared):
    first, second, other_patient = (label_source(shared / "ct" / f"c4kc-kits-{n}.nii.gz") for n in (2, 4, 1))
    alignment = align_series(first, second)
    spine_mm = {161: 163, 185: 189, 218: 222, 255: 257, 293: 293, 328: 328, 361: 360, 392: 390, 419: 419}
    assert alignment.direct and np.mean([abs(alignment.z_mm(a) - b) for a, b in spine_mm.items()]) < 2.5
    assert align_series(first, other_patient).error_mm > 2 * alignment.error_mm
