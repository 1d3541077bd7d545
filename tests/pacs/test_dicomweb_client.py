"""The DICOMweb client against Orthanc, and its streaming parsers."""

import json
import ssl

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bodyrange.errors import BodyrangeError
from bodyrange.io import Limits, find_series
from bodyrange.io.dicom_json import get_json_value
from bodyrange.pacs import PacsClient, build_resource_path
from bodyrange.pacs.dicomweb_client import iter_json_items
from bodyrange.pacs.multipart import MessagePart, read_parts, write_parts
from bodyrange.pacs.series_loader import load_pacs_series
from bodyrange.settings import Settings
from tests import builders
from tests.fixtures.relay import Relay


def create_client(server, **settings):
    return PacsClient(Settings(pacs_url=server.dicomweb_url, **settings))


def get_error_code(call):
    with pytest.raises(BodyrangeError) as raised:
        call()
    return raised.value.code


def split_into_chunks(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@pytest.fixture
def stored_series(orthanc, make_series):
    datasets = make_series(every=8)
    orthanc.store_files(map(builders.to_bytes, datasets))
    return datasets, (datasets[0].StudyInstanceUID, datasets[0].SeriesInstanceUID)


def test_stored_instances_are_paged_and_retrieved_unchanged(orthanc, make_series):
    datasets = make_series(every=6)
    files = {dataset.SOPInstanceUID: builders.to_bytes(dataset) for dataset in datasets}
    uids = datasets[0].StudyInstanceUID, datasets[0].SeriesInstanceUID
    orthanc.store_files(files.values())
    with create_client(orthanc) as pacs:
        sop_uids = [
            get_json_value(row, "SOPInstanceUID") for row in pacs.search("instances", {}, *uids, page_size=3)
        ]
        assert sorted(sop_uids) == sorted(files)
        assert {
            get_json_value(row, "SOPInstanceUID") for row in pacs.protocol_client.iter_metadata(*uids)
        } == files.keys()
        assert pacs.retrieve_instance(*uids, sop_uids[0]).read() == files[sop_uids[0]]
        assert get_error_code(lambda: pacs.retrieve_instance(*uids, "1.2")) == "pacs_not_found"


@pytest.mark.parametrize("page_size", [1, 2, 5])
def test_search_by_modalities_returns_all_pages(orthanc, make_series, page_size):
    orthanc.clear()
    image = make_series(every=100)[0]
    for number in range(5):
        image.StudyInstanceUID = f"1.2.{number}"
        orthanc.store_files([builders.to_bytes(image)])
    with create_client(orthanc) as pacs:
        assert len(list(pacs.search("studies", {"ModalitiesInStudy": "CT"}, page_size=page_size))) == 5


def search_studies(server, **settings):
    with create_client(server, **settings) as pacs:
        return list(pacs.search("studies", {"PatientID": "nobody"}))


def test_basic_auth_accepts_only_correct_password(make_orthanc):
    with make_orthanc(AuthenticationEnabled=True, RegisteredUsers={"reader": "secret"}) as server:
        assert search_studies(server, pacs_user="reader", pacs_password="secret") == []
        with pytest.raises(BodyrangeError, match=r"401.*BODYRANGE_PACS_USER"):
            search_studies(server, pacs_user="reader", pacs_password="wrong")


def test_mutual_tls_verifies_both_certificates(orthanc, certificate):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    tls.load_cert_chain(certificate)
    tls.verify_mode = ssl.CERT_REQUIRED
    client_settings = {"pacs_cert_file": certificate}
    with Relay(orthanc.url, tls) as server:
        assert search_studies(server, pacs_ca_file=certificate, **client_settings) == []
        assert get_error_code(lambda: search_studies(server, **client_settings)) == "pacs_unavailable"
        assert get_error_code(lambda: search_studies(server, pacs_ca_file=certificate)) == "pacs_unavailable"


def test_token_is_sent_as_bearer_authorization(relay):
    search_studies(relay, pacs_token="abc")
    assert relay.authorization == "Bearer abc"


@pytest.mark.parametrize(
    ("modify_response", "code"),
    [
        (lambda path, status, body: (status, body[:-40]), "pacs_error"),
        (lambda path, status, body: (status, b"<html>Sign in</html>"), "pacs_error"),
        (lambda path, status, body: (500, b""), "pacs_error"),
        (lambda path, status, body: (status, None), "pacs_timeout"),
    ],
    ids=["truncated", "not DICOMweb", "failing", "silent"],
)
def test_invalid_response_raises_instead_of_partial_result(relay, stored_series, modify_response, code):
    (datasets, uids), relay.modify_response = stored_series, modify_response
    with create_client(relay, pacs_timeout_s=0.2 if code == "pacs_timeout" else 60) as pacs:
        assert get_error_code(lambda: list(pacs.search("instances", {}, *uids))) == code
        assert get_error_code(lambda: list(pacs.protocol_client.iter_metadata(*uids))) == code
        assert get_error_code(lambda: pacs.retrieve_instance(*uids, datasets[0].SOPInstanceUID)) == code


def test_search_terminates_if_pacs_ignores_offset(relay, stored_series):
    with create_client(relay) as pacs:
        pages = []
        relay.modify_response = lambda path, status, body: (status, (pages.append(body) or pages)[0])
        assert (
            get_error_code(lambda: list(pacs.search("instances", {}, *stored_series[1], page_size=2)))
            == "pacs_error"
        )
        pages.clear()
        assert len(list(pacs.search("instances", {}, *stored_series[1]))) == len(stored_series[0])


@pytest.mark.parametrize("uid", ["..", "1.2/../../system", "1.2?x=1", "", "1.2\n"])
def test_build_resource_path_rejects_invalid_uid(uid):
    assert get_error_code(lambda: build_resource_path("1.2", uid)) == "bad_uid"


def test_load_series_retrieves_only_required_slices(orthanc, relay, make_series, tmp_path):
    datasets = make_series(every=2)
    for number, dataset in enumerate(datasets):
        dataset.ImagePositionPatient[2] = number
    orthanc.store_files(paths := builders.write_datasets(datasets, tmp_path))
    with create_client(relay) as pacs:
        (series,) = load_pacs_series(pacs, None, datasets[0].SeriesInstanceUID, Limits()).series
        assert (len(series.instances), relay.list_retrieved_uids()) == (len(datasets), [])
        volume, _ = series.read()
    assert len(relay.list_retrieved_uids()) == len(volume.hu) <= len(datasets) / 4 + 2
    assert (volume.hu == find_series(paths).series[0].read()[0].hu).all()


@given(
    st.lists(st.dictionaries(st.text(), st.text() | st.lists(st.integers(-(2**62), 2**62)))),
    st.integers(1, 60),
)
def test_iter_json_items_accepts_any_chunking_and_rejects_truncation(items, size):
    text = json.dumps(items, indent=size % 3 or None)
    assert list(iter_json_items(split_into_chunks(text, size))) == items
    with pytest.raises(ValueError, match="ends early"):
        list(iter_json_items(split_into_chunks(text[: max(1, len(text) - size)], size)))


@given(st.lists(st.binary(), min_size=1, max_size=4), st.integers(1, 99))
def test_multipart_round_trips(contents, size):
    content_type, body = write_parts("a/b", (MessagePart("a/b; c=d", [content]) for content in contents))
    parts = read_parts(content_type, split_into_chunks(b"".join(body), size))
    assert [(media_type, file.read()) for media_type, file in parts] == [
        ("a/b; c=d", content) for content in contents
    ]
