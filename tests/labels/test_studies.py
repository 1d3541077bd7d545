import pytest

from bodyrange.labels.schema import BodyPart, Label, PartInView, Range, SeriesFacts
from bodyrange.labels.studies import Study, rank_priors


def make_label(term, bottom=None, top=None, **fields):
    coordinate_range = None if bottom is None else Range(bottom=bottom, top=top)
    return Label(
        **{"status": "located"} | fields, body_part=BodyPart(found=term), body_coordinates=coordinate_range
    )


@pytest.mark.parametrize(
    ("labels", "terms"),
    [
        ([make_label("CHEST", 0.5, 1.1), make_label("ABDOMENPELVIS", 0.75, -0.12)], ["CHESTABDPELVIS"]),
        (
            [make_label("HEAD", 1.27, 1.56), make_label("ABDOMENPELVIS", -0.12, 0.75)],
            ["ABDOMENPELVIS", "HEAD"],
        ),
        ([make_label("HEART", 0.62, 0.9), make_label("CHEST", 0.62, 0.89)], ["CHEST"]),
        ([make_label("HEART", 0.62, 0.8), make_label("HEART", 0.7, 0.9)], ["HEART"]),
        ([make_label("LSPINE", 0.1, 0.6), make_label("TSPINE", 0.55, 1.05)], ["SPINE"]),
        ([make_label("WRIST"), make_label("HEAD", 1.27, 1.56)], ["HEAD", "WRIST"]),
        ([make_label("CHEST", 0.5, 1.1), make_label("PELVIS", -0.1, 0.5, status="uncertain")], ["CHEST"]),
        ([make_label(None, status="unsupported")], []),
    ],
)
def test_study_terms_cover_contiguous_ranges(labels, terms):
    part = Study.from_labels(labels, [], {}).body_part
    assert (part.terms, part.found) == (terms, terms[0] if terms else None)


def test_best_series_is_ranked_by_coverage_plane_and_thickness():
    def make_liver_label(uid, coverage, top, plane, thickness_mm):
        part = PartInView(coverage=coverage, z_mm=Range(bottom=0, top=top))
        metadata = SeriesFacts(plane=plane, thickness_mm=thickness_mm)
        return make_label("ABDOMEN", 0.3, 0.75, series_uid=uid, parts={"liver": part}, series=metadata)

    ranked = [
        make_liver_label("thin", "complete", 200, "axial", 1),
        make_liver_label("thick", "complete", 205, "axial", 5),
        make_liver_label("coronal", "complete", 200, "coronal", 0.5),
        make_liver_label("most", "partial", 150, "axial", 5),
        make_liver_label("dome", "partial", 40, "axial", 0.5),
    ]
    part = Study.from_labels(ranked[::-1], [], {}).parts["liver"]
    assert (part.coverage, part.best, part.series) == (
        "complete",
        "thin",
        [label.series_uid for label in ranked],
    )


def test_priors_of_same_modality_come_first():
    ct = make_label("ABDOMEN", 0.3, 0.8)
    mr, short_mr = (make_label("ABDOMEN", 0.3, top, series=SeriesFacts(modality="MR")) for top in (0.8, 0.5))
    assert [prior.series.modality for prior in rank_priors(ct, [mr, ct])] == [None, "MR"]
    assert [prior.series.modality for prior in rank_priors(mr, [ct, short_mr])] == ["MR", None]
