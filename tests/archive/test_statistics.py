"""Statistics, totals, search by study and the correction list, compared with plain Python over random labels."""

import random
import statistics
from collections import defaultdict
from operator import attrgetter

import pytest

from bodyrange.archive import search
from bodyrange.archive.search.statistics import compute_statistics
from bodyrange.archive.search.studies import search_studies
from bodyrange.archive.search.tag_corrections import iter_tag_corrections
from bodyrange.labels.filters import Filters
from bodyrange.labels.schema import Label, PartInView, Range, SeriesFacts
from tests.archive.test_search import make_random_label, save_labels

FILTERS = [{}, {"part": "liver"}, {"q": "ädel", "not_station": "CT1"}, {"q": "p1"}, {"station": "absent"}]


def make_archive():
    rng = random.Random(1)
    archive = []
    for number in range(60):
        label = make_random_label(rng, number)
        landmarks = {"liver_bottom": rng.randrange(20), "liver_top": rng.randrange(20, 50)}
        date = label.series.date and label.series.date.replace(month=rng.choice([1, 12]))
        changes = {"study_uid": f"2.{number // 4}", "patient_id": f"P{number // 8}", "landmarks": landmarks}
        archive.append(
            label.model_copy(update=changes | {"series": label.series.model_copy(update={"date": date})})
        )
    return archive


def get_dimension(label, name):
    match name:
        case "month":
            return label.series.date and f"{label.series.date:%Y-%m}"
        case "stated":
            return label.body_part.stated
        case "found":
            return label.body_part.found if label.status == "located" else None
        case "contrast":
            return label.contrast
    return getattr(label.series, name)


def summarize_labels(labels):
    located = [label for label in labels if label.status == "located"]
    lengths_mm = [label.over_ranging_mm["liver"] for label in labels if "liver" in label.over_ranging_mm]
    return {
        "series": len(labels),
        "studies": len({label.study_uid for label in labels}),
        "located": len(located),
        "tag_right": sum(label.body_part.agrees is True for label in located),
        "tag_wrong": sum(label.body_part.agrees is False for label in located),
        "tag_empty": sum(label.body_part.stated is None for label in labels),
        "complete": len(lengths_mm),
        **{
            f"median_over_{end}_mm": statistics.median(map(attrgetter(end), lengths_mm))
            if lengths_mm
            else None
            for end in ("bottom", "top")
        },
    }


def test_statistics_and_totals_agree_with_labels(any_store):
    assert compute_statistics(any_store.database, Filters(), ["month", "station"], "liver") == []
    save_labels(any_store, *(archive := make_archive()))
    assert summarize_labels(archive)["complete"] > 3
    for filters in map(Filters.parse, FILTERS):
        matches = list(filter(filters.matches, archive))
        assert search.count_matching_labels(any_store.database, filters) == len(matches)
        for dimensions in (
            [],
            ["station", "protocol"],
            ["month", "manufacturer", "model"],
            ["modality", "stated", "found", "contrast"],
        ):
            groups = defaultdict(list)
            for label in matches:
                groups[tuple(get_dimension(label, name) for name in dimensions)].append(label)
            expected = [
                dict(zip(dimensions, key, strict=True)) | summarize_labels(groups[key])
                for key in sorted(groups, key=lambda key: [(value is None, value) for value in key])
            ]
            assert compute_statistics(any_store.database, filters, dimensions, "liver") == expected


@pytest.mark.parametrize("filter_values", FILTERS[:3])
def test_study_pages_list_each_matching_study_once(store, filter_values):
    archive = make_archive()
    random.Random(0).shuffle(archive)  # The series of a study are labelled at different times.
    save_labels(store, *archive)
    filters = Filters.parse(filter_values)
    studies, before = search_studies(store.database, filters, 2)
    while before:
        page, before = search_studies(store.database, filters, 2, before)
        studies += page
    uids = [label.study_uid for label in archive if filters.matches(label)]
    expected = [(uid, uids.count(uid)) for uid in reversed(dict.fromkeys(uids))]
    assert [(study.study_uid, study.matching_series) for study in studies] == expected and len(expected) > 4


def test_study_search_returns_best_matching_series_of_each_patient(store):
    def make_label(series_uid, coverage, thickness_mm, contrast="venous", patient_id="P1"):
        return Label(
            study_uid="2.1",
            series_uid=series_uid,
            patient_id=patient_id,
            status="located",
            contrast=contrast,
            parts={"liver": PartInView(coverage=coverage, z_mm=Range(bottom=0, top=100))},
            series=SeriesFacts(thickness_mm=thickness_mm),
        )

    save_labels(
        store,
        make_label("1.1", "complete", 5),
        make_label("1.2", "complete", 2),
        make_label("1.3", "partial", 1),
        make_label("1.4", "complete", 1, contrast="arterial"),
        make_label("1.5", "complete", 1, patient_id="P2"),
    )
    studies, _ = search_studies(store.database, Filters(part="liver", contrast="venous"), 10)
    assert [(study.best.series_uid, study.matching_series) for study in studies] == [("1.5", 1), ("1.2", 3)]


def test_correction_list_has_only_located_series_with_wrong_or_empty_tag(store):
    save_labels(store, *(archive := make_archive()))
    expected = [
        (label.series_uid, label.body_part.stated, label.body_part.found)
        for label in reversed(archive)
        if label.status == "located" and label.body_part.found and label.series.station != "CT1"
        if label.body_part.agrees is False or label.body_part.stated is None
    ]
    corrections = iter_tag_corrections(store.database, Filters(not_station="CT1"))
    assert [(item.series_uid, item.stated, item.proposed) for item in corrections] == expected and expected
