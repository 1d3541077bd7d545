"""Backfill, retrieval and Key Objects against fakes of Azure, Google and dcm4chee."""

from contextlib import closing
from email.utils import formatdate
from io import BytesIO
from time import time

import pydicom
import pytest
from pydicom.encaps import encapsulate

from bodyrange.archive.key_objects import KeyObjectBuilder, encode_key_object
from bodyrange.archive.retrieval.encoding import AcceptHeader
from bodyrange.archive.retrieval.federated_query import FederatedQuery
from bodyrange.archive.retrieval.local_query import QidoQuery
from bodyrange.archive.retrieval.service import RetrievalService
from bodyrange.errors import BodyrangeError
from bodyrange.io.dicom_json import get_json_key, get_json_value
from bodyrange.io.patient_key import compute_id_key
from bodyrange.labels.selection import PartSelector
from bodyrange.pacs import PacsClient
from bodyrange.pacs.connection import Destination, RateLimitedError
from bodyrange.pacs.http_client import parse_retry_after_s
from bodyrange.pacs.sender import OutgoingInstance, Sender
from bodyrange.settings import Settings
from bodyrange.workers.backfill import Backfill, BackfillOptions
from bodyrange.workers.queue.executors import run_worker_threads
from tests import builders
from tests.fixtures.clouds import Azure, Dcm4chee, Google
from tests.fixtures.service import open_store

HEART = PartSelector.parse("heart")
UNKNOWN_SYNTAX = "1.2.840.10008.1.2.4.250"


def build_oauth_settings(cloud, secret="s3cret"):
    oauth = {"pacs_oauth_url": f"{cloud.root_url}/token", "pacs_oauth_client_id": "us"}
    return oauth | {"pacs_url": cloud.dicomweb_url, "pacs_oauth_client_secret": secret}


def search_studies(**settings):
    with PacsClient(Settings(**settings)) as pacs:
        return list(pacs.search("studies", {}))


def get_series_uids(dataset):
    return dataset.StudyInstanceUID, dataset.SeriesInstanceUID


@pytest.mark.parametrize("archive_class", [Azure, Google, Dcm4chee])
def test_archive_supports_backfill_retrieval_and_key_objects(archive_class, make_series, tmp_path):
    chest, enhanced = make_series(every=5), builders.make_enhanced_ct(make_series(every=5))
    with (
        archive_class() as cloud,
        open_store(tmp_path, workers=1, **build_oauth_settings(cloud)) as store,
        run_worker_threads(1, store),
        closing(RetrievalService(store)) as retrieval_service,
    ):
        cloud.datasets, cloud.busy_responses = [*chest, enhanced], [(429, 1), (503, None)]
        for dataset in chest:
            stored = builders.encode_with_syntax(dataset, UNKNOWN_SYNTAX, encapsulate([b"no codec of ours"]))
            cloud.stored_bytes[dataset.SOPInstanceUID] = stored
        backfill = Backfill(retrieval_service.pacs, BackfillOptions(), lambda *_: None, store)
        assert (backfill.run().series, cloud.early_retry_count, cloud.issued_token_count) == (
            {"labelled": 2},
            0,
            1,
        )
        assert [
            retrieval_service.find_label(get_series_uids(dataset)[1]).label.status
            for dataset in (chest[0], enhanced)
        ] == ["located"] * 2
        assert cloud.fetched_uids.count(enhanced.SOPInstanceUID) == 1

        cloud.tokens.clear()
        view = retrieval_service.resolve_series(*get_series_uids(chest[0]), HEART)
        served = [
            pydicom.dcmread(BytesIO(b"".join(file)))
            for *_, file in view.iter_files(AcceptHeader.parse("*/*"))
        ]
        assert served and {dataset.PixelData for dataset in served} < {dataset.PixelData for dataset in chest}
        assert {syntax for _, syntax, _ in view.iter_files(None)} == {UNKNOWN_SYNTAX}
        assert len(
            FederatedQuery(
                retrieval_service, QidoQuery("instances", *get_series_uids(chest[0])), HEART, ""
            ).fetch_page()
        ) == len(served)
        rows = FederatedQuery(retrieval_service, QidoQuery("studies"), HEART, "").fetch_page()
        assert [get_json_value(row, "NumberOfStudyRelatedInstances") for row in rows] == [len(served), 1]
        (metadata,) = retrieval_service.resolve_series(*get_series_uids(enhanced), None).iter_metadata("")
        assert (
            len(metadata[get_json_key("PerFrameFunctionalGroupsSequence")]["Value"])
            == enhanced.NumberOfFrames
        )

        document = KeyObjectBuilder(
            retrieval_service, get_series_uids(chest[0])[1], needs_wrists=False
        ).build_document(HEART)
        with closing(Sender(Destination.from_pacs_settings(store.settings))) as sender:
            assert sender.send([OutgoingInstance.from_bytes(encode_key_object(document))]).accepted == {
                document.SOPInstanceUID
            }


@pytest.mark.parametrize("archive_class", [Azure, Google, Dcm4chee])
def test_stow_with_one_duplicate_accepts_other_instances(archive_class, make_series):
    old, *new = make_series(every=30)
    with (
        archive_class() as cloud,
        closing(Sender(Destination(url=cloud.dicomweb_url, token=cloud.create_token()))) as sender,
    ):
        cloud.datasets = [old]
        result = sender.send(
            [OutgoingInstance.from_bytes(builders.to_bytes(dataset)) for dataset in (old, *new)]
        )
    assert (result.already_stored, result.error) == ({old.SOPInstanceUID}, None)
    assert result.accepted == {dataset.SOPInstanceUID for dataset in new}


@pytest.mark.parametrize("archive_class", [Azure, Google, Dcm4chee])
def test_list_study_patients_returns_patient_key(archive_class, make_series):
    with archive_class() as cloud, PacsClient(Settings(**build_oauth_settings(cloud))) as pacs:
        (image,) = cloud.datasets = make_series(every=100, PatientID="P7", IssuerOfPatientID="North")
        assert pacs.list_study_patients(image.StudyInstanceUID) == [compute_id_key("P7", "North")]


def test_search_finds_new_series_after_unchanged_first_page():
    with Dcm4chee() as cloud, PacsClient(Settings(**build_oauth_settings(cloud))) as pacs:
        for count in (cloud.max_page_size, cloud.max_page_size + 1):
            cloud.datasets = [
                builders.make_item(StudyInstanceUID="1", SeriesInstanceUID=f"1.{n}") for n in range(count)
            ]
            assert len(list(pacs.search("series", {}, "1"))) == count


def test_retrieve_rejects_response_with_other_instance(make_series):
    with Azure() as cloud, PacsClient(Settings(**build_oauth_settings(cloud))) as pacs:
        requested, other, *_ = cloud.datasets = make_series(every=30)
        cloud.stored_bytes[requested.SOPInstanceUID] = builders.to_bytes(other)
        with pytest.raises(BodyrangeError, match="another instance"):
            pacs.retrieve_instance(*get_series_uids(requested), requested.SOPInstanceUID)


def test_search_with_url_unsafe_uid_omits_only_its_retrieve_url(tmp_path):
    with (
        Google() as cloud,
        open_store(tmp_path, **build_oauth_settings(cloud)) as store,
        closing(RetrievalService(store)) as retrieval_service,
        pydicom.config.disable_value_validation(),
    ):
        cloud.datasets = [builders.make_item(StudyInstanceUID=name) for name in ("1.2/3", "1.2")]
        rows = FederatedQuery(retrieval_service, QidoQuery("studies"), None, "http://us").fetch_page()
    assert [get_json_value(row, "RetrieveURL") for row in rows] == [None, "http://us/studies/1.2"]


def test_search_page_size_respects_azure_limit():
    with Azure() as cloud, PacsClient(Settings(**build_oauth_settings(cloud))) as pacs:
        cloud.datasets = [builders.make_item(StudyInstanceUID=f"1.{number}") for number in range(400)]
        assert len(list(pacs.search("studies", {}, page_size=1000))) == 400


def test_token_file_is_reread_after_renewal(tmp_path):
    file = tmp_path / "token"
    with Google() as cloud, PacsClient(Settings(pacs_url=cloud.dicomweb_url, pacs_token_file=file)) as pacs:
        with pytest.raises(BodyrangeError, match="BODYRANGE_PACS_TOKEN_FILE: No such file"):
            list(pacs.search("studies", {}))
        for _ in range(2):
            file.write_text(f"{cloud.create_token()}\n")
            assert list(pacs.search("studies", {})) == []


def test_wrong_oauth_secret_error_names_setting_and_omits_secret():
    with (
        Azure() as cloud,
        pytest.raises(BodyrangeError, match=r"401.*BODYRANGE_PACS_OAUTH_CLIENT_ID") as raised,
    ):
        search_studies(**build_oauth_settings(cloud, secret="hunter2"))
    assert "hunter2" not in str(raised.value)


def test_long_retry_after_raises_rate_limited_error():
    with Google() as cloud, pytest.raises(RateLimitedError) as raised:
        cloud.busy_responses = [(429, 3600)]
        search_studies(**build_oauth_settings(cloud))
    assert raised.value.retry_after_s == 3600


def test_parse_retry_after_accepts_date():
    assert 3000 < parse_retry_after_s(formatdate(time() + 3600, usegmt=True)) <= 3600
    assert parse_retry_after_s("soon") is None


@pytest.mark.parametrize("supports_uid_lists", [True, False])
def test_list_sop_uids_detects_replaced_instance_at_any_index(make_series, supports_uid_lists):
    class Archive(Dcm4chee):
        def find_datasets(self, keys):
            requested_uids = keys.pop("SOPInstanceUID", None)
            matches = super().find_datasets(keys)
            return (
                [dataset for dataset in matches if dataset.SOPInstanceUID in requested_uids]
                if requested_uids and supports_uid_lists
                else matches
            )

    datasets = make_series(every=2)
    cached_uids = [dataset.SOPInstanceUID for dataset in datasets]
    with (
        Archive() as cloud,
        PacsClient(Settings(pacs_url=cloud.dicomweb_url, pacs_token=cloud.create_token())) as pacs,
    ):
        for index in (0, 1, 14, 15, len(datasets) - 1):
            cloud.datasets = [
                *datasets[:index],
                builders.copy_instance(datasets[index]),
                *datasets[index + 1 :],
            ]
            matches = pacs.list_sop_uids(*get_series_uids(datasets[0]), len(cached_uids), cached_uids)
            assert matches == [dataset.SOPInstanceUID for dataset in cloud.datasets]
