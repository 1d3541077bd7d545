import datetime
import random

import pytest
from sqlalchemy import event

from benchmarks.search import fill_database
from bodyrange.archive import publishing, search
from bodyrange.archive.search import query
from bodyrange.archive.search.index import _BOUND_STEPS
from bodyrange.errors import BodyrangeError
from bodyrange.io import PatientInfo
from bodyrange.label_warnings import LabelWarning
from bodyrange.labels.filters import FILTER_NAMES, Filters
from bodyrange.labels.schema import BodyPart, Label, PartInView, Patient, Range, SeriesFacts
from bodyrange.models.anatomy import VERTEBRAE
from bodyrange.store import labels

STATUSES = ("located", "uncertain", "unsupported")
DAYS = [datetime.date(2027, 1, day) for day in (1, 2, 3)]
TIMESTAMPS = [datetime.datetime(2027, 1, day, tzinfo=datetime.UTC) for day in (1, 2, 3)]
FILTER_VALUES = {
    "part": ["heart", "wrists", "0.3..0.6", "spleen", "L3", "T12..L5", "C2..T1"],
    "vertebra": ["L3", "T12"],
    "contrast": ["none", "venous", "enhanced"],
    "status": STATUSES,
    "found": ["CHEST"],
    "agrees": [True, False],
    "q": ["p1", "A2", "1.7", "2.1", "20270102", "2027-01-03", "SCHÄDEL", "nii", "%"],
    "study_uid": ["2.1"],
    "series_uid": ["1.7"],
    "patient_id": ["P1"],
    "accession": ["A2"],
    "date": [*DAYS, "20270102"],
    "date_from": DAYS,
    "date_to": DAYS,
    "description": ["ädel", "thorax 1", "50%", "_"],
    "file_name": ["CASE"],
    "plane": ["axial"],
    "min_thickness_mm": [0, 1.25],
    "max_thickness_mm": [1.25],
    "kernel": ["br"],
    "min_images": [100],
    "max_images": [100],
    "min_field_of_view_mm": [380],
    "max_field_of_view_mm": [380],
    "labelled_from": TIMESTAMPS,
    "labelled_to": TIMESTAMPS,
    "bank": ["b1"],
    "corrected": [True, False],
    "modality": ["ct", "MR"],
    "manufacturer": ["siemens", "GE"],
    "model": ["force"],
    "protocol": ["SCHÄDEL", "%"],
    "station": ["ct1", "CT10"],
    "image_type": ["derived", "AXIAL", "AX"],
    "stated": ["none", "chest"],
    "warning": ["gaps", "child"],
    "min_age_years": [12, 61],
    "max_age_years": [11, 61],
    "sex": ["f", "M"],
}


def make_random_label(rng, number):
    def choose_or_none(*values):
        return rng.choice([*values, None])

    bottom, top = rng.sample(range(11), 2)
    z_mm, bounds = Range(bottom=0, top=50 * abs(top - bottom)), Range(bottom=bottom / 10, top=top / 10)
    levels = {
        name: (vertebra.coordinate - bounds.bottom) / (bounds.top - bounds.bottom)
        for name, vertebra in VERTEBRAE.items()
    }
    vertebrae = {name: (0, 0, z_mm.top * level) for name, level in levels.items() if 0 <= level <= 1}
    anatomy = {
        "z_mm": z_mm,
        "body_coordinates": bounds,
        "mapping": [(z_mm.bottom, bounds.bottom), (z_mm.top, bounds.top)],
        "parts": {
            name: PartInView(coverage=rng.choice(["complete", "partial"]), z_mm=z_mm)
            for name in rng.sample(["heart", "liver", "wrists"], rng.randrange(4))
        },
        "vertebrae": vertebrae if rng.random() < 0.5 else {},
        "numbering": rng.choice(["sure", "unsure"]),
        "anatomy": rng.choice([1, 2]),
    }
    status = rng.choice([*STATUSES, "located"])
    return Label(
        series_uid=f"1.{number}",
        study_uid=f"2.{number % 2}",
        patient_id=choose_or_none("P1", "p1", "P2"),
        accession=choose_or_none("A1", "A2"),
        labelled_at=choose_or_none(*TIMESTAMPS),
        series=SeriesFacts(
            description=choose_or_none("Thorax 1.0", "Schädel", "MPR 50%"),
            study_description=choose_or_none("CT_Schädel"),
            date=choose_or_none(*DAYS),
            plane=choose_or_none("axial", "coronal"),
            thickness_mm=choose_or_none(1, 1.25, 5),
            kernel=choose_or_none("Br40", "LUNG"),
            images=choose_or_none(99, 100, 101),
            field_of_view_mm=choose_or_none(200, 380, 500),
            file_name=choose_or_none("Case 1.nii"),
            modality=choose_or_none("CT", "MR"),
            manufacturer=choose_or_none("SIEMENS", "Siemens Healthineers", "GE"),
            model=choose_or_none("SOMATOM Force", "Revolution"),
            station=choose_or_none("CT1", "CT10"),
            protocol=choose_or_none("Schädel", "Thorax"),
            image_type=choose_or_none(("ORIGINAL", "PRIMARY", "AXIAL"), ("DERIVED", "SECONDARY")),
        ),
        patient=Patient(age_years=choose_or_none(0, 11, 61, 90), sex=choose_or_none("F", "M")),
        warnings=[LabelWarning(code, "Text.") for code in rng.sample(["gaps", "child"], rng.randrange(3))],
        status=status,
        body_part=BodyPart(
            stated=choose_or_none("CHEST", "Head"),
            agrees=choose_or_none(True, False),
            found=choose_or_none("CHEST", "HEAD"),
        ),
        contrast=choose_or_none("none", "arterial", "venous"),
        bank=choose_or_none("b1", "b2"),
        corrected=rng.random() < 0.5,
        **anatomy if status != "unsupported" else {},
    )


def save_labels(store, *new_labels):
    with store.write_session() as session:
        for label in new_labels:
            new_label = labels.NewLabel(label, {}, patient=PatientInfo(label.patient_id))
            publishing.save_label(session, new_label, "pull", store.settings)


def get_series_uids(results):
    return [label.series_uid for label in results]


def test_search_every_filter_agrees_with_filters_matches(any_store, monkeypatch):
    assert FILTER_VALUES.keys() | {"coverage"} == set(FILTER_NAMES)
    monkeypatch.setitem(_BOUND_STEPS, "id", 4)
    rng = random.Random(0)
    save_labels(
        any_store, *(make_random_label(rng, number) for number in range(10))
    )  # These are then relabelled.
    archive = [make_random_label(rng, number) for number in range(60)]
    save_labels(any_store, *archive)
    single_filters = [{name: value} for name, values in FILTER_VALUES.items() for value in values]
    single_filters += [
        {"part": part, "coverage": coverage}
        for part in FILTER_VALUES["part"]
        for coverage in ("complete", "partial")
    ]
    single_filters += [{name: rng.sample(values, 2)} for name, values in FILTER_VALUES.items() if values[1:]]
    single_filters += [{f"not_{name}": values[:2]} for name, values in FILTER_VALUES.items()]
    single_filters += [{"not_part": part} for part in ("0.3..0.6", "L3", "L3.centre")]
    single_filters += [{"part": ["heart", "liver"], "not_coverage": "partial"}]
    single_filters += [{"part": "L3.centre"}, {"part": "T12.centre", "coverage": "complete"}]
    combined_filters = [
        rng.choice(single_filters) | rng.choice(single_filters) | rng.choice(single_filters)
        for _ in range(40)
    ]
    combined_filters = [
        filter_values for filter_values in combined_filters if "centre" not in filter_values.get("part", "")
    ]
    match_count = 0
    for selective_count in (1, 25):  # Forces a scan from the newest series, then the use of each index.
        monkeypatch.setattr(query, "MAX_SELECTIVE_COUNT", selective_count)
        monkeypatch.setattr(query, "NEARBY_ID_COUNT", 10)
        for filter_values in single_filters + combined_filters:
            filters = Filters.parse(filter_values)
            expected = get_series_uids(filter(filters.matches, archive[::-1]))
            assert get_series_uids(search.iter_matching_labels(any_store.database, filters)) == expected, (
                filter_values
            )
            match_count += len(expected)
    assert match_count > 2000


@pytest.mark.parametrize(
    ("filter_values", "expected"),
    [
        ({"part": ["lungs", "liver"]}, True),
        ({"part": ["lungs", "liver"], "coverage": "complete"}, False),
        ({"part": ["liver", "head"]}, False),
        ({"part": "liver", "coverage": "complete", "not_part": "lungs"}, False),
        ({"not_part": ["head", "legs"]}, True),
        ({"station": ["CT2", "ct10"]}, True),
        ({"station": "CT1"}, False),
        ({"not_station": ["CT2", "CT10"]}, False),
        ({"stated": "none"}, True),
        ({"max_age_years": 11}, False),
        ({"not_max_age_years": 11}, True),
    ],
)
def test_filters_combine_repeated_and_negated_values(filter_values, expected):
    coverages = {"lungs": "partial", "liver": "complete"}
    parts = {name: PartInView(coverage=item, z_mm=Range(bottom=0, top=1)) for name, item in coverages.items()}
    label = Label(status="located", parts=parts, series=SeriesFacts(station="CT10"))
    assert Filters.parse(filter_values).matches(label) == expected


def test_search_cursors_are_bidirectional_and_stable_under_inserts(store):
    archive = [Label(series_uid=f"1.{number}", status="located") for number in range(7)]
    save_labels(store, *archive[:6])
    first = search.search_labels(store.database, Filters(), 3)
    save_labels(store, archive[6])
    second = search.search_labels(store.database, Filters(), 3, first.before)
    assert get_series_uids(first.labels + second.labels) == get_series_uids(archive[5::-1])
    assert (first.after, second.before) == (None, None)
    previous = search.search_labels(store.database, Filters(), 3, after=second.after)
    assert (previous.labels, previous.before) == (first.labels, first.before)
    newest = search.search_labels(store.database, Filters(), 3, after=previous.after)
    assert (get_series_uids(newest.labels), newest.after) == (["1.6"], None)


def test_search_page_does_not_scan_whole_archive(store, monkeypatch):
    monkeypatch.setattr("benchmarks.search.TEMPLATE_COUNT", 100)
    monkeypatch.setattr("benchmarks.search.DESCRIPTIONS_PER_TEMPLATE", 3)
    monkeypatch.setattr(query, "MAX_SELECTIVE_COUNT", 100)
    fill_database(store.database, series_count := 20_000)
    progress_calls = []

    @event.listens_for(store.database.engine, "checkout")
    def count_steps(connection, *_):
        connection.set_progress_handler(lambda: progress_calls.append(1), 10)

    for filter_values in (
        {"agrees": True},
        {"part": "lungs", "coverage": "complete", "plane": "axial", "max_thickness_mm": 1.5},
        {"part": "heart", "status": "uncertain", "agrees": True},
        {"part": "0.2..1.5", "coverage": "complete"},
        {"part": "pelvis", "description": "head"},
        {"part": "head", "min_images": 500},
        {"patient_id": "P7"},
        {"q": "a7"},
        {"file_name": "nii"},
    ):
        progress_calls.clear()
        search.search_labels(store.database, Filters.parse(filter_values), 10)
        assert 0 < 10 * len(progress_calls) < series_count, filter_values


@pytest.mark.parametrize(
    ("filter_values", "message"),
    [
        ({"plain": "axial"}, "There is no filter plain. Use part, coverage"),
        ({"max_thickness_mm": "thin"}, "The filter max_thickness_mm is not valid"),
        ({"coverage": "complete"}, "requires the filter part"),
        ({"station": []}, "station is not valid: it takes 1 to 64 values, but has 0"),
        ({"not_part": "nose"}, "'nose' is not a part"),
        ({"part": "nose"}, "'nose' is not a part"),
        ({"vertebra": "L7"}, "'L7' is not a vertebra"),
    ],
)
def test_filters_parse_invalid_filter_is_named_in_error(filter_values, message):
    with pytest.raises(BodyrangeError, match=message):
        Filters.parse(filter_values)
