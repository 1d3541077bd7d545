"""Location of PET, NM, RT dose, segmentation and localizer series by the CT in their frame of reference."""

import json
from dataclasses import replace

import pytest
from pydicom.uid import generate_uid

import bodyrange
from bodyrange.io import read_instance
from bodyrange.labels.frame_of_reference import REACH_MM, FrameMember, locate_by_frame
from bodyrange.labels.schema import Acquisition, BodyPart, SeriesFacts
from bodyrange.labels.selection import PartSelector, select_frames
from bodyrange.library.batch import Labeller, LabellingBatch
from tests import builders

LIVER = PartSelector.parse("liver")
PET_TAGS = {"Modality": "PT", "SOPClassUID": "1.2.840.10008.5.1.4.1.1.128"}
LOCALIZER_TAGS = {
    "ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"],
    "ImageOrientationPatient": [1, 0, 0, 0, 0, -1],
}


def copy_series(datasets, **tags):
    series_uid = generate_uid()
    return [builders.copy_instance(dataset, SeriesInstanceUID=series_uid, **tags) for dataset in datasets]


def get_z_mm(dataset):
    return float(dataset.ImagePositionPatient[2])


@pytest.fixture
def ct(make_series):
    return make_series("torso", every=4)


@pytest.fixture(scope="module")
def reference(make_series):
    label = bodyrange.label(make_series("torso", every=4))
    return FrameMember(label, "A", None)


def locate_span(span_mm, *members, **fields):
    label = bodyrange.Label(status="unsupported", study_uid=members[0].label.study_uid)
    dependent = FrameMember(label.model_copy(update=fields), "A", span_mm)
    return locate_by_frame(dependent, [dependent, *members])


def modify_member(member, **fields):
    return replace(member, label=member.label.model_copy(update=fields))


@pytest.mark.parametrize(
    ("tags", "expected_mm"),
    [
        ({"Modality": "PT"}, (0, 0)),
        ({"Modality": "RTDOSE", "NumberOfFrames": 3, "GridFrameOffsetVector": [0, -2, -10]}, (-10, 0)),
        (
            {
                "Modality": "RTDOSE",
                "NumberOfFrames": 401,
                "GridFrameOffsetVector": [n * 2.5 for n in range(401)],
            },
            (0, 1000),
        ),
        ({"Modality": "NM", "NumberOfFrames": 11, "ImageType": "ORIGINAL\\PRIMARY\\RECON TOMO"}, (-40, 0)),
        ({"Modality": "NM", "NumberOfFrames": 11, "ImageType": "ORIGINAL\\PRIMARY\\TOMO"}, None),
        ({"Modality": "CT", "Rows": 11, "PixelSpacing": [3, 3], **LOCALIZER_TAGS}, (-30, 0)),
        ({"Modality": "PT", "ImageOrientationPatient": [0] * 6}, None),
        ({"Modality": "US"}, None),
    ],
)
def test_z_span_comes_from_the_header(make_series, tags, expected_mm):
    dataset = make_series(every=99, ImagePositionPatient=[0, 0, 0], SpacingBetweenSlices=-4, **tags)[0]
    if tags["Modality"] == "NM":
        geometry = {
            name: dataset.pop(name).value for name in ("ImagePositionPatient", "ImageOrientationPatient")
        }
        dataset.DetectorInformationSequence = [builders.make_item(**geometry)]
    assert read_instance(builders.to_bytes(dataset)).z_span_mm == expected_mm


def test_dependent_has_only_the_parts_within_its_extent(reference):
    liver = reference.label.parts["liver"].z_mm
    label = locate_span((liver.bottom - 5, liver.top + 5), reference)
    assert (label.status, label.located_by, label.reason) == ("located", "frame_of_reference", None)
    assert label.parts["liver"] == reference.label.parts["liver"]
    assert label.parts["heart"].coverage == "partial" and "bladder" not in label.parts
    assert "ABDOMEN" in label.body_part.found


def test_mapping_reaches_only_a_little_beyond_the_reference(reference):
    bottom, top = reference.label.z_mm.bottom, reference.label.z_mm.top
    assert locate_span((top + 100, top + 300), reference).status == "unsupported"
    label = locate_span((bottom, top + 400), reference)
    assert label.mapping[-1][0] == pytest.approx(top + REACH_MM, abs=0.1) and label.z_mm.top == top + 400
    assert (label.warning_codes, label.body_part.found) == (["beyond_reference"], None)
    assert "brain" not in label.parts
    z_mm = {str(z): [float(z)] for z in range(int(bottom), int(top) + 400, 10)}
    assert len(select_frames(label, PartSelector.parse("brain"), z_mm).frames) == len(z_mm)
    assert len(select_frames(label, LIVER, z_mm).frames) < len(z_mm) / 3


def test_suspect_reference_or_reused_uid_locates_nothing(reference):
    label, span_mm = reference.label, (100.0, 300.0)
    shifted_mapping = [(z + 400, coordinate) for z, coordinate in label.mapping]
    acquisitions = [Acquisition(images=9, z_mm=label.z_mm, offset_mm=80)]
    for members in (
        [modify_member(reference, status="uncertain")],
        [modify_member(reference, acquisitions=acquisitions)],
        [replace(reference, patient_key="B")],
        [reference, replace(modify_member(reference, status="unsupported"), patient_key="B")],
        [reference, modify_member(reference, study_uid="1.2")],
        [reference, modify_member(reference, mapping=shifted_mapping)],
    ):
        assert locate_span(span_mm, *members).status == "unsupported"
    assert locate_span(span_mm, reference, study_uid="1.2").status == "unsupported"
    assert locate_span(span_mm, reference, reference).status == "located"


def test_batch_locates_dependents_in_any_order_and_on_resume(ct, make_series, tmp_path):
    segmentation = builders.make_enhanced_ct(copy_series(ct[5:20]))
    segmentation.Modality = "SEG"
    inputs = {
        "a": copy_series(ct, **PET_TAGS),
        "b": copy_series(make_series(every=30), **PET_TAGS),
        "c": ct,
        "d": [segmentation],
        "e": copy_series(ct, ImagePositionPatient=[0, 0, 100], **PET_TAGS),
    }
    for name, datasets in inputs.items():
        (tmp_path / f"{name}.zip").write_bytes(builders.make_zip(datasets))
    results = {label.source[-5]: label for label in bodyrange.label_all(tmp_path, jobs=1)}
    assert [results[name].located_by for name in inputs] == [
        "frame_of_reference",
        None,
        "pixels",
        "frame_of_reference",
        None,
    ]
    assert results["a"].parts["liver"] == results["c"].parts["liver"]
    assert results["a"].body_part.found == results["c"].body_part.found
    assert json.loads(results["d"].model_dump_json())["z_mm"]["top"] == pytest.approx(
        get_z_mm(ct[19]), abs=0.01
    )
    with LabellingBatch([tmp_path], Labeller(), 1) as batch:
        ((_, resumed),) = batch.iter_results(lambda series: series.source.endswith("a.zip"))
    assert resumed.label.parts == results["a"].parts


def make_mr_member(z_mm, level, status="located", term=None):
    span_mm = z_mm - 52.2, z_mm + 52.2
    label = bodyrange.Label(
        status=status,
        series=SeriesFacts(modality="MR"),
        mapping=level and list(zip(span_mm, (level - 0.1, level + 0.1), strict=True)),
        error_mm=20,
        body_part=BodyPart(found=term),
    )
    return FrameMember(label, "A", span_mm)


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        ([(0, 1.4)], ["pixels"]),
        ([(0, 0.35), (400, 1.15)], ["pixels", "pixels"]),
        ([(0, -0.77), (10, -0.74), (0, 1.4)], ["pixels", "pixels", None]),
        ([(0, -0.77), (0, 1.4)], [None, None]),
        ([(0, -0.77), (0, 1.4, "uncertain")], ["pixels", None]),
        ([(0, -0.77), (0, -0.75, "uncertain")], ["pixels", "frame_of_reference"]),
        ([(0, -0.77), (0, 1.4), (0, None, "uncertain")], [None, None, None]),
    ],
    ids=[
        "alone",
        "two stations",
        "majority",
        "tie",
        "contrary guess",
        "agreeing guess",
        "tie locates nothing",
    ],
)
def test_mr_series_vote_on_each_other(series, expected):
    members = [make_mr_member(*arguments) for arguments in series]
    assert [locate_by_frame(member, members).located_by for member in members] == expected


def test_uncertain_mr_series_takes_spine_term_of_reference():
    members = [make_mr_member(0, 0.4, term="LSPINE"), make_mr_member(10, None, "uncertain")]
    assert locate_by_frame(members[1], members).body_part.found == "LSPINE"
