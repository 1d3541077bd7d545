"""Every retrieval, prior and clash follows the one owner of a study."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from io import BytesIO

import pydicom
import pytest
from sqlalchemy import update

from bodyrange.app.dimse.query_retrieve_scp import Identifier, InvalidIdentifierError, _resolve_views
from bodyrange.archive import ownership
from bodyrange.archive.retrieval.federated_query import FederatedQuery
from bodyrange.archive.retrieval.local_query import QidoQuery
from bodyrange.archive.retrieval.service import RetrievalService
from bodyrange.archive.studies import find_priors, summarize_study
from bodyrange.archive.study_owner import ConflictMonitor, reconcile_study
from bodyrange.errors import BodyrangeError
from bodyrange.io.dicom_json import get_json_key, get_json_value
from bodyrange.store.tables import ReceivedSeries, StoredInstance
from bodyrange.workers.queue.executors import run_worker_threads
from tests import builders
from tests.fixtures.clouds import Azure
from tests.fixtures.service import TIMEOUT_S, open_store, wait_until
from tests.workers.outbox.driver import receive_instances

OTHER_PATIENTS = [
    {"PatientID": "B"},
    {"PatientID": ""},
    {"PatientID": "A", "IssuerOfPatientID": "South"},
]


@pytest.fixture
def cloud():
    with Azure() as running:
        yield running


@pytest.fixture
def store(tmp_path, cloud):
    settings = {"pacs_url": cloud.dicomweb_url, "pacs_token": cloud.create_token(), "quiet_s": 0}
    with open_store(tmp_path, **settings) as opened, run_worker_threads(1, opened):
        yield opened


@pytest.fixture
def retrieval(store):
    with closing(RetrievalService(store)) as service:
        yield service


@pytest.fixture
def make_scan(make_series):
    def make_patient_series(study_of=None, every=30, **tags):
        study = {"StudyInstanceUID": study_of[0].StudyInstanceUID} if study_of else {}
        return make_series(every=every, **{"PatientID": "A", "IssuerOfPatientID": "North"} | study | tags)

    return make_patient_series


def read_served_uids(views):
    files = (b"".join(chunks) for view in views for *_, chunks in view.iter_files(None))
    return {pydicom.dcmread(BytesIO(file)).SOPInstanceUID for file in files}


def retrieve_study(retrieval, datasets):
    return read_served_uids(retrieval.resolve_study(datasets[0].StudyInstanceUID, None))


def retrieve_patient(retrieval, **keys):
    identifier = Identifier("PATIENT", pydicom.Dataset(), {get_json_key(name): keys[name] for name in keys})
    return read_served_uids(_resolve_views(identifier, retrieval, None))


def get_sop_uids(datasets):
    return {dataset.SOPInstanceUID for dataset in datasets}


def list_conflicting_uids(store):
    with store.read_session() as session:
        return [conflict.series_uid for conflict in ownership.list_conflicts(session)]


def upload_series(store, datasets):
    with store.spool.create_receive_directory() as directory:
        (directory / "1").write_bytes(builders.make_zip(datasets))
        job = store.queue.submit_upload(directory, {"1": "upload.zip"}, method="default", wrists=False)
    assert store.queue.wait(job.id, TIMEOUT_S).state == "done"


def set_patient_id(datasets, patient_id):
    for dataset in datasets:
        dataset.PatientID = patient_id


def list_prior_uids(retrieval, datasets):
    retrieval.resolve_series(None, datasets[0].SeriesInstanceUID, None)

    def find_finished_result():
        result = find_priors(retrieval, datasets[0].SeriesInstanceUID)
        return not any("still being labelled" in warning for warning in result.warnings) and result

    retrieval.get_deadline = lambda: 0.0
    result = wait_until(find_finished_result)
    del retrieval.get_deadline
    return [prior.series_uid for prior in result.series]


@pytest.mark.parametrize("tags", OTHER_PATIENTS)
@pytest.mark.parametrize("add_series", [upload_series, receive_instances])
def test_local_series_of_other_patient_is_not_in_pacs_study(
    store, retrieval, cloud, make_scan, add_series, tags
):
    cloud.datasets = owned = make_scan()
    add_series(store, foreign := make_scan(owned, **tags))
    assert retrieve_study(retrieval, owned) == get_sop_uids(owned)
    query = QidoQuery("series", owned[0].StudyInstanceUID)
    rows = FederatedQuery(retrieval, query, None, "").fetch_page()
    assert [get_json_value(row, "SeriesInstanceUID") for row in rows] == [owned[0].SeriesInstanceUID]
    assert retrieve_patient(retrieval, PatientID="B") == set()
    with pytest.raises(BodyrangeError, match="another patient's"):
        retrieval.resolve_series(owned[0].StudyInstanceUID, foreign[0].SeriesInstanceUID, None)
    view = retrieval.resolve_series(None, foreign[0].SeriesInstanceUID, None)
    assert read_served_uids([view]) == get_sop_uids(foreign)


def test_study_stays_with_pacs_patient_after_other_patient_is_forwarded(orthanc, make_scan, tmp_path):
    owned = make_scan(PatientID="Z")
    foreign = make_scan(owned, PatientID="B")
    orthanc.store_files(map(builders.to_bytes, owned))
    with (
        open_store(tmp_path, pacs_url=orthanc.dicomweb_url, label_wait_s=0) as store,
        closing(RetrievalService(store)) as retrieval,
    ):
        receive_instances(store, foreign)
        reconcile_study(store, retrieval.pacs, owned[0].StudyInstanceUID)
        orthanc.store_files(map(builders.to_bytes, foreign))
        assert retrieve_study(retrieval, owned) == get_sop_uids(owned)


@pytest.mark.parametrize("tags", [*OTHER_PATIENTS, {"PatientID": "UNKNOWN", "PatientName": "Other"}])
def test_two_patients_in_one_request_conflict(store, retrieval, make_scan, tags):
    first = make_scan(PatientID="UNKNOWN") if "PatientName" in tags else make_scan()
    receive_instances(store, first + (second := make_scan(first, **tags)))
    assert list_conflicting_uids(store) == [second[0].SeriesInstanceUID]
    assert retrieve_study(retrieval, first) == get_sop_uids(first)


def test_concurrent_senders_conflict(any_store, make_scan, monkeypatch):
    first = make_scan(every=99)
    is_foreign_study, barrier = ownership.is_foreign_study, threading.Barrier(2)

    def check_then_wait(*arguments):
        is_foreign = is_foreign_study(*arguments)
        with suppress(threading.BrokenBarrierError):  # The study's lock blocks the other sender.
            barrier.wait(0.5)
        return is_foreign

    monkeypatch.setattr(ownership, "is_foreign_study", check_then_wait)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(receive_instances, [any_store] * 2, [first, make_scan(first, 99, PatientID="B")]))
    assert len(list_conflicting_uids(any_store)) == 1


def test_patient_retrieval_distinguishes_issuers_and_placeholder_ids(store, retrieval, make_scan):
    north, south = make_scan(), make_scan(IssuerOfPatientID="South")
    doe, roe = (make_scan(PatientID="UNKNOWN", PatientName=name) for name in ("Doe", "Roe"))
    receive_instances(store, north + south + doe + roe)
    assert retrieve_patient(retrieval, PatientID="A", IssuerOfPatientID="South") == get_sop_uids(south)
    assert retrieve_patient(retrieval, PatientID="UNKNOWN", PatientName="Doe") == get_sop_uids(doe)
    for patient_id in ("A", "UNKNOWN"):
        with pytest.raises(InvalidIdentifierError, match="Several patients"):
            retrieve_patient(retrieval, PatientID=patient_id)


def test_series_mixed_at_pacs_is_served_for_one_patient(retrieval, cloud, make_scan):
    cloud.datasets = datasets = make_scan()
    datasets[0].PatientID = "A\0"
    set_patient_id(foreign := datasets[1::2], "B")
    view = retrieval.resolve_series(datasets[0].StudyInstanceUID, datasets[0].SeriesInstanceUID, None)
    assert read_served_uids([view]) == get_sop_uids(datasets[::2])
    assert {get_json_value(row, "SOPInstanceUID") for row in view.iter_metadata("")} == get_sop_uids(
        datasets[::2]
    )
    assert {uid for uid, _ in view.iter_outgoing()} == get_sop_uids(datasets[::2])
    with pytest.raises(BodyrangeError, match="another patient's"):
        read_served_uids([view.select_instances(foreign[0].SOPInstanceUID)])


def test_series_mixed_by_first_release_is_served_for_one_patient(store, retrieval, make_scan):
    datasets = make_scan()
    set_patient_id(foreign := datasets[1::2], "B")
    receive_instances(store, datasets)
    with store.write_session() as session:
        session.execute(update(StoredInstance).values(conflict_patient_key=None, superseded=False))
        session.execute(update(ReceivedSeries).values(patient=None))
    assert retrieve_study(retrieval, datasets) == get_sop_uids(datasets) - get_sop_uids(foreign)
    receive_instances(store, [late := builders.copy_instance(datasets[0])])
    assert retrieve_study(retrieval, datasets) == get_sop_uids([*datasets[::2], late])
    assert list_conflicting_uids(store) == [datasets[0].SeriesInstanceUID]


def test_id_corrected_in_mid_study_is_labelled_once_pacs_agrees(store, retrieval, cloud, make_scan):
    cloud.datasets = first = make_scan()
    receive_instances(store, first)
    receive_instances(store, second := make_scan(first, PatientID="B"))
    monitor = ConflictMonitor(store, retrieval.pacs)
    monitor.check_studies()
    assert list_conflicting_uids(store) == [second[0].SeriesInstanceUID]

    set_patient_id(first, "B")
    wait_until(lambda: monitor.check_studies() or not list_conflicting_uids(store))
    wait_until(lambda: retrieval.find_label(second[0].SeriesInstanceUID))
    receive_instances(store, third := make_scan(first, PatientID="B"))
    assert retrieve_study(retrieval, first) == get_sop_uids(first + second + third)
    with store.read_session() as session:
        study = summarize_study(session, first[0].StudyInstanceUID, store.settings)
    assert {label.patient_id for label in study.series} == {"B"}


def test_priors_follow_study_that_pacs_has_moved(retrieval, cloud, make_scan):
    earlier = make_scan(every=6, StudyDate="20250101", StudyTime="080000")
    current, other = (
        make_scan(every=6, StudyDate="20250101", StudyTime="170000", PatientID=patient_id)
        for patient_id in "AB"
    )
    cloud.datasets = earlier + current + other
    assert list_prior_uids(retrieval, current) == [earlier[0].SeriesInstanceUID]
    set_patient_id(earlier, "B")
    assert list_prior_uids(retrieval, current) == []
    assert list_prior_uids(retrieval, other) == [earlier[0].SeriesInstanceUID]


def test_priors_distinguish_patients_with_placeholder_id(retrieval, cloud, make_scan):
    current, same, other = (
        make_scan(every=6, PatientID="UNKNOWN", PatientName=name, StudyDate=day)
        for name, day in (("Doe", "20260101"), ("Doe", "20250101"), ("Roe", "20250101"))
    )
    cloud.datasets = current + same + other
    retrieval.resolve_study(other[0].StudyInstanceUID, None)
    assert list_prior_uids(retrieval, current) == [same[0].SeriesInstanceUID]
