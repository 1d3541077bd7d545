"""The conditions, defaults and ranking of one route, without a database."""

import tomllib

import pytest

from bodyrange.archive.routing_rules import Route
from bodyrange.label_warnings import LabelWarning
from bodyrange.labels.schema import Label
from bodyrange.labels.selection import PartSelector, select_frames
from bodyrange.store.labels import CurrentLabel

CHILD = {"patient": {"age_years": 7}}
MIP = {"warnings": [LabelWarning("projection", "The slices are projections.")]}
MR = {"series": {"modality": "MR"}}


def parse_route(keys="", send="all"):
    return Route.model_validate({"name": "test", "send": send, "to": "ai"} | tomllib.loads(keys))


def select_images(route, sender="dicom:CT1", instances=None, **fields):
    label = Label(**{"status": "located"} | fields)
    return route.select_images(
        CurrentLabel(1, label, 0.0, "stored", instances or {"1.1": [0.0]}), sender, None
    )


@pytest.mark.parametrize(
    ("keys", "fields", "is_match"),
    [
        ("", {}, True),
        ("", {"patient": {"age_years": 12}}, True),
        ("", CHILD, False),
        ("", {"warnings": [LabelWarning("child", "Its label states no age.")]}, False),
        ("when = {max_age_years = 80}", CHILD, False),
        ("when = {max_age_years = 17}", CHILD, True),
        ("when = {min_age_years = 5}", CHILD, True),
        ('include = "children"', CHILD, True),
        ('uncertain = "send"', CHILD | {"status": "uncertain"}, False),
        ('when = {plane = "axial"}', MIP | {"series": {"plane": "axial"}}, False),
        ("", {"series": {"description": "Lung_MIP 8/4"}}, False),
        ("", {"series": {"description": "Maximum inspiration"}}, True),
        ('include = ["projections"]', MIP, True),
        ('when = {image_type = "MIP"}', MIP | {"series": {"image_type": ["DERIVED", "MIP"]}}, True),
        ('when = {image_type = "DERIVED"}', MIP | {"series": {"image_type": ["DERIVED", "MIP"]}}, False),
        ("", MR, False),
        ("", MR | {"status": "unsupported"}, False),
        ('when = {modality = "MR"}', MR | {"status": "unsupported"}, True),
        ('when = {modality = "CT, MR"}', MR, True),
        ('when = {not_modality = "CT"}', MR, True),
    ],
)
def test_children_projections_and_other_modalities_match_only_on_request(keys, fields, is_match):
    assert (select_images(parse_route(keys), **fields) is not None) == is_match


@pytest.mark.parametrize("senders", ['"CT1, CT2"', '"CT1,CT2"', '["CT1", "CT2"]', '["CT2, CT1"]'])
def test_senders_in_one_string_match_each_title(senders):
    route = parse_route(f"when = {{sender = {senders}}}")
    matches = [bool(select_images(route, sender)) for sender in ("dicom:CT1", "dicom:CT2", "dicom:CT3", None)]
    assert matches == [True, True, False, False]


def test_centre_is_the_same_single_image_for_route_and_download():
    fields = {
        "vertebrae": {"L3": (0, 0, 11)},
        "numbering": "sure",
        "mapping": [(0, 0.38), (20, 0.42)],
        "anatomy": 2,
    }
    instances = {f"{phase}.{z}": [z] for phase in (1, 2) for z in (0, 10, 20)} | {"3.0": [1e9]}
    routed = select_images(parse_route(send="L3.centre"), instances=instances, **fields)
    assert routed == select_frames(
        Label(status="located", **fields), PartSelector.parse("L3.centre"), instances
    )
    assert routed.frames == {"1.10": (1,)}
    assert select_images(parse_route(send="L3.centre"), instances={"1.1": []}, **fields) is None


@pytest.mark.parametrize(
    ("preference", "expected_uid"),
    [
        ("", "1"),
        ('prefer = "thinnest"', "2"),
        ('prefer = "thickest"', "3"),
        ('prefer = [{kernel = "B30"}, "thinnest"]', "4"),
    ],
)
def test_preference_overrides_default_ranking(preference, expected_uid):
    facts = {
        "1": ("axial", 1, "B70"),
        "2": ("coronal", 0.6, "B70"),
        "3": ("axial", 5, "B30"),
        "4": ("axial", 3, "B30"),
    }
    labels = [
        Label(
            status="located",
            series_uid=uid,
            series={"plane": plane, "thickness_mm": thickness_mm, "kernel": kernel},
        )
        for uid, (plane, thickness_mm, kernel) in reversed(facts.items())
    ]
    assert (
        parse_route(f'per_study = "best"\n{preference}').choose_best_label(labels).series_uid == expected_uid
    )
