"""``StudyLister`` against an in-memory PACS with a result limit, since it makes thousands of searches."""

from datetime import date, timedelta
from fnmatch import fnmatchcase

from hypothesis import given
from hypothesis import strategies as st

from bodyrange.io.dicom_json import build_json_attributes
from bodyrange.pacs.client import StudyLister
from bodyrange.pacs.query_levels import ResultLimitError

FIRST_DATE = date(2024, 1, 1)


class TruncatingPacs:
    def __init__(self, studies, max_matches, truncation_mode):
        self.studies, self.max_matches, self.truncation_mode, self.search_count = (
            studies,
            max_matches,
            truncation_mode,
            0,
        )

    def search(self, level, keys, page_size):
        self.search_count += 1
        matches = [
            study
            for study in self.studies
            if all(matches_key(study[name], name, keys[name]) for name in keys)
        ]
        is_over_limit = len(matches) > self.max_matches
        yield from (
            build_json_attributes(**study)
            for study in matches[
                : 0 if is_over_limit and self.truncation_mode == "refuses" else self.max_matches
            ]
        )
        if is_over_limit and self.truncation_mode != "silent":
            raise ResultLimitError("pacs_refused", "Too many.")


def matches_key(text, keyword, key_value):
    if keyword == "PatientID":
        return fnmatchcase(text, key_value.replace("[", "[[]"))
    first, last = key_value.split("-")
    return bool(text) and first <= text <= last


def make_study(number, day=0, time="120000", patient=None):
    return {
        "StudyInstanceUID": f"1.{number}",
        "StudyDate": f"{FIRST_DATE + timedelta(day):%Y%m%d}",
        "StudyTime": time,
        "PatientID": patient or f"P{number:03}",
    }


def list_studies(pacs, day_count=3):
    lister = StudyLister(pacs, 100)
    listings = [
        lister.list_date_range(FIRST_DATE + timedelta(day), FIRST_DATE + timedelta(day), 200)
        for day in range(day_count)
    ]
    return {uid for listing in listings for uid in listing.studies}, any(
        listing.is_truncated for listing in listings
    )


@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.sampled_from(["000000", "081500", "081501", "235959"])), max_size=30
    ),
    st.integers(2, 6),
    st.sampled_from(["silent", "reports", "refuses"]),
)
def test_all_studies_are_listed_for_any_result_limit(days_and_times, max_matches, truncation_mode):
    studies = [make_study(number, *day_and_time) for number, day_and_time in enumerate(days_and_times)]
    assert list_studies(TruncatingPacs(studies, max_matches, truncation_mode)) == (
        {row["StudyInstanceUID"] for row in studies},
        False,
    )


def test_studies_without_time_are_split_by_patient_id():
    studies = [make_study(number, time="", patient=f"{'AB-z'[number % 4]}{number}") for number in range(12)]
    assert len(list_studies(TruncatingPacs(studies, 3, "reports"))[0]) == 12


def test_unsplittable_listing_is_marked_truncated():
    study_uids, is_truncated = list_studies(
        TruncatingPacs([make_study(number, patient="ONE") for number in range(5)], 3, "reports")
    )
    assert (len(study_uids), is_truncated) == (3, True)


def test_pacs_without_limit_needs_few_extra_searches():
    pacs = TruncatingPacs([make_study(number, number % 20) for number in range(100)], 1000, "silent")
    assert len(list_studies(pacs, 20)[0]) == 100
    assert pacs.search_count <= 22
