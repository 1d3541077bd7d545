"""Searches that a PACS refuses, or answers with nothing, unless they are adapted to it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest

from bodyrange.archive.retrieval.local_query import QidoQuery
from bodyrange.archive.retrieval.pacs_query import search_pacs
from bodyrange.errors import PacsRefusedError, PacsResponseError
from bodyrange.io.dicom_json import build_json_attributes, get_json_value
from bodyrange.pacs import PacsClient
from bodyrange.pacs.client import StudyLister
from bodyrange.pacs.dimse.association import Command
from bodyrange.pacs.query_levels import may_have_modality
from bodyrange.settings import Settings
from tests import builders
from tests.fixtures.clouds import Azure, Dcm4chee

DAY = date(2024, 1, 1)


def make_row(number, **tags):
    uids = {
        "StudyInstanceUID": f"1.{number}",
        "SeriesInstanceUID": f"2.{number}",
        "SOPInstanceUID": f"3.{number}",
    }
    defaults = {"PatientID": f"P{number}", "StudyDate": f"{DAY:%Y%m%d}", "StudyTime": f"{number:02}0000"}
    return builders.make_item(**uids | defaults | tags)


def connect_to_cloud(cloud):
    return PacsClient(Settings(pacs_url=cloud.dicomweb_url, pacs_token=cloud.create_token()))


def find_study_uids(pacs, level, *scope, **parameters):
    query = QidoQuery(level, *scope).add_parameters(parameters.items())
    return [get_json_value(row, "StudyInstanceUID") for row in search_pacs(pacs, query, 100)]


def test_lists_and_commas_reach_dicomweb_pacs_as_intended():
    with Dcm4chee() as cloud, connect_to_cloud(cloud) as pacs:
        cloud.datasets = [
            make_row(1, Modality="CT", StudyDescription="Chest, abdomen"),
            make_row(2, Modality="MR", StudyDescription="Chest"),
            make_row(3, Modality="US"),
        ]
        assert find_study_uids(pacs, "series", Modality="CT\\MR") == ["1.1", "1.2"]
        assert find_study_uids(pacs, "studies", StudyInstanceUID="1.1\\1.3") == ["1.1", "1.3"]
        assert find_study_uids(pacs, "studies", StudyDescription="Chest, abdomen") == ["1.1"]


def test_orthanc_matches_lists_and_commas(orthanc, make_series):
    tags = {"PatientID": "LISTS"}
    first = make_series(every=99, StudyDescription="Chest, abdomen", **tags)[0]
    second = make_series(every=99, StudyDescription="Chest and abdomen", Modality="MR", **tags)[0]
    orthanc.store_files(map(builders.to_bytes, (first, second)))
    uids = [first.StudyInstanceUID, second.StudyInstanceUID]
    with PacsClient(Settings(pacs_url=orthanc.dicomweb_url)) as pacs:
        assert {*find_study_uids(pacs, "studies", StudyInstanceUID="\\".join(uids))} == {*uids}
        assert {*find_study_uids(pacs, "studies", PatientID="LISTS", ModalitiesInStudy="CT\\MR")} == {*uids}
        assert find_study_uids(pacs, "studies", StudyDescription="Chest, abdomen") == uids[:1]


def test_keys_that_azure_refuses_are_matched_locally():
    with Azure() as cloud, connect_to_cloud(cloud) as pacs:
        request = [builders.make_item(RequestedProcedureID="R1")]
        cloud.datasets = [
            make_row(1, PatientSex="F", RequestAttributesSequence=request),
            make_row(2, PatientSex="M"),
        ]
        assert find_study_uids(pacs, "studies", StudyDate="20240101", PatientSex="M") == ["1.2"]
        assert len(find_study_uids(pacs, "series", "1.1", PatientID="P1")) == 1
        assert find_study_uids(pacs, "series", "1.1", PatientID="P2") == []
        path = "RequestAttributesSequence.RequestedProcedureID"
        assert find_study_uids(pacs, "series", **{path: "R1"}) == ["1.1"]
        assert find_study_uids(pacs, "series", **{path: ""}) == ["1.1", "1.2"]


def test_listing_splits_a_search_that_exceeds_the_hard_limit(nonconforming_pacs, tmp_path):
    datasets = [make_row(number) for number in range(1, 8)]
    nonconforming_pacs.datasets, nonconforming_pacs.max_matches = datasets, 3
    nonconforming_pacs.refuses_over_limit = True
    dimse_settings = Settings(pacs_url=nonconforming_pacs.dicom_url, data_dir=tmp_path)
    with Dcm4chee() as cloud, connect_to_cloud(cloud) as web_pacs, PacsClient(dimse_settings) as dimse_pacs:
        cloud.datasets, cloud.max_result_count = datasets, 3
        for pacs in (web_pacs, dimse_pacs):
            listing = StudyLister(pacs, 100).list_date_range(DAY, DAY, 200)
            assert (len(listing.studies), listing.is_truncated) == (7, False)
        cloud.datasets = [make_row(1, SOPInstanceUID=f"3.{number}") for number in range(5)]
        assert len(web_pacs.list_sop_uids("1.1", "2.1", 5)) == 5
        cloud.can_search = lambda levels, keyword: False
        with pytest.raises(PacsRefusedError):
            StudyLister(web_pacs, 100).list_date_range(DAY, DAY, 200)


def test_c_find_response_without_status_is_an_error(nonconforming_pacs, tmp_path, monkeypatch):
    monkeypatch.setattr(Command, "status", None)
    with (
        PacsClient(Settings(pacs_url=nonconforming_pacs.dicom_url, data_dir=tmp_path)) as pacs,
        pytest.raises(PacsResponseError, match="without a Status"),
    ):
        list(pacs.search("studies", {}))


@pytest.mark.parametrize(
    ("modalities", "expected"), [(["OCT"], False), (["RTSTRUCT"], False), (["SR\\CT"], True), ([], True)]
)
def test_may_have_modality_compares_whole_values(modalities, expected):
    assert may_have_modality(build_json_attributes(ModalitiesInStudy=modalities), "CT") is expected


def test_different_series_are_retrieved_concurrently(nonconforming_pacs, make_series, tmp_path):
    nonconforming_pacs.datasets = datasets = [make_series(every=99)[0] for _ in range(2)]
    barrier, find_matches = threading.Barrier(2), nonconforming_pacs._find_matches

    def find_after_barrier(identifier):
        barrier.wait(20)
        return find_matches(identifier)

    def count_retrieved(dataset):
        client = pacs.protocol_client
        return len(client.retrieve_series(dataset.StudyInstanceUID, dataset.SeriesInstanceUID, 1).byte_ranges)

    nonconforming_pacs._find_matches = find_after_barrier
    settings = Settings(pacs_url=nonconforming_pacs.dicom_url, data_dir=tmp_path, min_free_bytes=0)
    with PacsClient(settings, tmp_path) as pacs, ThreadPoolExecutor(2) as pool:
        assert list(pool.map(count_retrieved, datasets)) == [1, 1]
