"""STOW-RS and its effects, on a service with tokens and without a PACS."""

import gzip
import re
from collections import Counter
from xml.etree import ElementTree

import pytest
from dicomweb_client import DICOMwebClient
from pydicom import Dataset, uid
from sqlalchemy import select

from bodyrange.io.dicom_json import get_json_value
from bodyrange.store import instances
from bodyrange.store.tables import AuditEntry, CatalogueEntry, StoredInstance
from tests import builders
from tests.fixtures.service import wait_until
from tests.input_variants import with_implicit_file_meta

TOKENS = {name: name.ljust(32, "0") for name in ("read", "write", "admin")}
MULTIPART_CONTENT_TYPE = 'multipart/related; type="application/dicom"; boundary=cut'


def build_auth_header(scope):
    return {"Authorization": f"Bearer {TOKENS[scope]}"}


@pytest.fixture(scope="module")
def service(make_service):
    tokens = ",".join(f"{scope}-token:{scope}:{secret}" for scope, secret in TOKENS.items())
    settings = {"public_url": "https://example.org/ct", "max_instances": 1100, "quiet_s": 0.2}
    with make_service(queue="threads", tokens=tokens, **settings) as running:
        running.http.headers.update(build_auth_header("admin"))
        yield running


@pytest.fixture(scope="module")
def client(service):
    return DICOMwebClient(f"{service.url}/dicomweb", headers=build_auth_header("admin"), timeout=120)


def build_multipart_body(files):
    files = (file if isinstance(file, bytes) else builders.to_bytes(file) for file in files)
    parts = (b"--cut\r\nContent-Type: application/dicom\r\n\r\n%s\r\n" % file for file in files)
    return b"".join(parts) + b"--cut--\r\n"


def post_instances(service, body, path="", **headers):
    body = build_multipart_body(body) if isinstance(body, list) else body
    return service.http.post(
        f"/dicomweb/studies{path}", content=body, headers={"Content-Type": MULTIPART_CONTENT_TYPE} | headers
    )


def list_stored_uids(client, dataset):
    rows = client.search_for_instances(search_filters={"SeriesInstanceUID": dataset.SeriesInstanceUID})
    return [get_json_value(row, "SOPInstanceUID") for row in rows]


def make_report(**tags):
    """Return a minimal non-image instance (Basic Text SR)."""
    uids = {f"{level}InstanceUID": uid.generate_uid() for level in ("Study", "Series", "SOP")}
    dataset = builders.make_item(**({"SOPClassUID": uid.BasicTextSRStorage, "Modality": "SR"} | uids | tags))
    dataset.ensure_file_meta()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return dataset


def test_stow_series_is_reported_and_labelled_when_stable(service, client, make_series):
    datasets = make_series(every=2)
    report = client.store_instances(datasets)
    first = datasets[0]
    assert report.RetrieveURL == f"https://example.org/ct/dicomweb/studies/{first.StudyInstanceUID}"
    assert [(item.ReferencedSOPClassUID, item.RetrieveURL) for item in report.ReferencedSOPSequence] == [
        (
            uid.CTImageStorage,
            f"{report.RetrieveURL}/series/{first.SeriesInstanceUID}/instances/{dataset.SOPInstanceUID}",
        )
        for dataset in datasets
    ]
    assert "FailedSOPSequence" not in report
    label = wait_until(lambda: service.http.get(f"/v1/series/{first.SeriesInstanceUID}").json().get("parts"))
    assert "heart" in label


@pytest.mark.parametrize(
    "content_type",
    [
        MULTIPART_CONTENT_TYPE,
        'multipart/related; boundary="cut"; type=application/dicom',
        "Multipart/Related;boundary=cut",
    ],
)
@pytest.mark.parametrize("chunked", [False, True])
def test_stow_accepts_boundary_variants_and_chunked_encoding(service, client, content_type, chunked):
    body = b"a preamble\r\n" + build_multipart_body([dataset := make_report()])
    chunks = (body[start : start + 7] for start in range(0, len(body), 7))
    assert (
        post_instances(service, chunks if chunked else body, **{"Content-Type": content_type}).status_code
        == 200
    )
    assert list_stored_uids(client, dataset) == [dataset.SOPInstanceUID]


def test_stow_stores_1050_parts_and_rejects_more_than_limit(service, client):
    dataset = make_report(SOPInstanceUID="1.2.3.99999")
    data = builders.to_bytes(dataset)
    files = [data.replace(b"1.2.3.99999", b"1.2.3.1%04d" % number) for number in range(1101)]
    assert (post_instances(service, files).status_code, list_stored_uids(client, dataset)) == (413, [])
    assert len(post_instances(service, files[:1050]).json()["00081199"]["Value"]) == 1050
    (series,) = client.search_for_series(dataset.StudyInstanceUID)
    assert get_json_value(series, "NumberOfSeriesRelatedInstances") == 1050


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_stow_reports_each_failure_and_stores_valid_instances(service, client, make_series):
    valid, foreign = make_report(), make_report()
    truncated = make_series(every=99, StudyInstanceUID=valid.StudyInstanceUID)[0]
    path_traversal = make_report(StudyInstanceUID=valid.StudyInstanceUID, SOPInstanceUID="../../outside")
    response = post_instances(
        service,
        [valid, foreign, path_traversal, builders.to_bytes(truncated)[:-999], b"not DICOM"],
        f"/{valid.StudyInstanceUID}",
    )
    report = Dataset.from_json(response.json())
    assert (response.status_code, response.headers["Content-Type"]) == (202, "application/dicom+json")
    assert [item.ReferencedSOPInstanceUID for item in report.ReferencedSOPSequence] == [valid.SOPInstanceUID]
    failed = [item.ReferencedSOPInstanceUID for item in report.FailedSOPSequence]
    assert failed == [dataset.SOPInstanceUID for dataset in (foreign, path_traversal, truncated)]
    failures = [*report.FailedSOPSequence, *report.OtherFailuresSequence]
    assert [item.FailureReason for item in failures] == [0x0110, 0xA900, 0xC000, 0xC000]
    assert (list_stored_uids(client, valid), list_stored_uids(client, foreign)) == (
        [valid.SOPInstanceUID],
        [],
    )
    assert post_instances(service, [path_traversal, b"not DICOM"]).status_code == 409
    assert not list(service.data_dir.parent.rglob("outside*"))


def test_stow_invalid_request_stores_nothing(service, client):
    body = build_multipart_body([first := make_report(), make_report()])
    refusals = [
        (post_instances(service, body[:-30]), 400, "body_incomplete"),
        (post_instances(service, b"--cut--\r\n"), 400, "empty_body"),
        (post_instances(service, body, "/not a UID"), 400, "bad_uid"),
        (post_instances(service, body, **{"Content-Type": "multipart/related"}), 400, "bad_multipart"),
        (
            post_instances(service, body, **{"Content-Type": "application/dicom"}),
            415,
            "unsupported_media_type",
        ),
        (
            post_instances(service, body, **{"Content-Type": MULTIPART_CONTENT_TYPE.replace("dicom", "pdf")}),
            415,
            "unsupported_media_type",
        ),
        (post_instances(service, body, Accept="text/html"), 406, "not_acceptable"),
    ]
    for response, status, code in refusals:
        assert (response.status_code, response.json()["code"]) == (status, code)
    assert list_stored_uids(client, first) == []


def test_stow_is_idempotent_and_warns_on_replacement(service, client):
    dataset = make_report(SeriesDescription="first")
    assert [post_instances(service, [dataset]).status_code for _ in range(2)] == [200, 200]
    assert (
        get_json_value(client.search_for_series(dataset.StudyInstanceUID)[0], "SeriesDescription") == "first"
    )
    dataset.SeriesDescription = "second"
    response = post_instances(service, [dataset], Accept="application/dicom+xml")
    assert response.status_code == 202
    assert ElementTree.fromstring(response.content).find(".//*[@keyword='WarningReason']/*").text == str(
        0xB006
    )
    assert (
        get_json_value(client.search_for_series(dataset.StudyInstanceUID)[0], "SeriesDescription") == "second"
    )
    assert client.retrieve_study(dataset.StudyInstanceUID) == [dataset]


def test_stow_requires_write_scope_and_retrieval_is_audited(service, make_series):
    datasets = make_series(every=4)
    series_uid = datasets[0].SeriesInstanceUID
    assert post_instances(service, datasets, **build_auth_header("read")).status_code == 403
    assert post_instances(service, datasets, **build_auth_header("write")).status_code == 200
    path = f"/parts/heart/dicomweb/studies/{datasets[0].StudyInstanceUID}/series/{series_uid}"
    assert service.http.get(path, headers={"Authorization": "Bearer wrong"}).status_code == 401
    for row in service.http.get(f"{path}/instances", headers=build_auth_header("read")).json():
        frame = f"{path}/instances/{get_json_value(row, 'SOPInstanceUID')}/frames/1"
        assert service.http.get(frame, headers=build_auth_header("read")).status_code == 200
    assert service.http.get(f"/v1/series/{series_uid}/dicom").status_code == 200
    with service.open_store() as store, store.read_session() as session:
        rows = select(AuditEntry.principal, AuditEntry.detail).filter_by(
            series_uid=series_uid, action="retrieve"
        )
        assert Counter(map(tuple, session.execute(rows))) == {
            ("read-token", "heart"): 1,
            ("admin-token", None): 1,
        }


def test_deleted_series_is_absent_from_search_and_retrieval(service, client):
    client.store_instances([dataset := make_report(PatientName="Gone^Soon")])
    path = f"/dicomweb/studies/{dataset.StudyInstanceUID}/series/{dataset.SeriesInstanceUID}"
    assert service.http.get(instance := f"{path}/instances/{dataset.SOPInstanceUID}").status_code == 200
    assert len(client.search_for_studies(search_filters={"PatientName": "gone*"})) == 1
    assert service.http.delete(f"/v1/series/{dataset.SeriesInstanceUID}").is_success
    assert service.http.get("/dicomweb/studies?PatientName=gone*").status_code == 204
    assert [service.http.get(url).status_code for url in (instance, path)] == [404, 404]
    with service.open_store() as store, store.read_session() as session:
        assert "Gone^Soon" not in str(session.scalars(select(CatalogueEntry.attributes)).all())


def test_upload_is_served_until_expiry(service, client, make_series):
    datasets = make_series(every=10)
    job = service.label(builders.make_zip(datasets))
    study_uid, series_uid = datasets[0].StudyInstanceUID, datasets[0].SeriesInstanceUID
    assert len(client.retrieve_series(study_uid, series_uid)) == len(datasets)
    with service.open_store() as store, store.write_session() as session:
        instances.delete_instances(
            store.spool, session, [instances.Proof.UPLOAD], StoredInstance.upload == job["id"]
        )
    for url in (f"/dicomweb/studies/{study_uid}", f"/v1/series/{series_uid}/dicom"):
        assert service.http.get(url).status_code == 410


def test_stow_stores_implicit_vr_file_meta(service, client, make_series):
    datasets = make_series(every=30)
    assert post_instances(service, list(with_implicit_file_meta(datasets).values())).status_code == 200
    assert sorted(list_stored_uids(client, datasets[0])) == sorted(
        dataset.SOPInstanceUID for dataset in datasets
    )


def test_stow_error_comment_omits_values_and_paths(service, make_series):
    (image,) = make_series(every=100)
    valid, series_uid = builders.to_bytes(image), image.SeriesInstanceUID.encode()
    name_in_uid = valid.replace(series_uid, b"Smith^John".ljust(len(series_uid)))
    invalid_files = [
        name_in_uid,
        valid[:-9],
        gzip.compress(valid)[:-999],
        gzip.compress(valid)[:-8] + bytes(8),
        b"Smith" * 99,
    ]
    response = post_instances(service, invalid_files)
    comments = re.findall(r'"00000902":{"vr":"LO","Value":\["(.+?)"', response.text)
    assert response.status_code == 409 and len(comments) == len(invalid_files)
    assert not re.search("Smith|/", "".join(comments)) and "Smith" not in service.read_log()
