"""Location by frame of reference in the service: arrival order, retrieval, corrections and routes."""

from contextlib import closing

import pytest

from bodyrange.archive import publishing, search
from bodyrange.archive.retrieval.service import RetrievalService
from bodyrange.archive.routing_rules import Route
from bodyrange.archive.studies import summarize_study
from bodyrange.io import Limits
from bodyrange.labels.correction import Correction
from bodyrange.labels.filters import Filters
from bodyrange.pacs import PacsClient
from bodyrange.pacs.series_loader import load_pacs_series
from bodyrange.settings import Settings
from bodyrange.store import jobs, labels
from bodyrange.workers.queue.executors import run_worker_threads
from tests import builders
from tests.fixtures.service import TIMEOUT_S, open_store, wait_until
from tests.labels.test_frame_of_reference import LIVER, LOCALIZER_TAGS, PET_TAGS, copy_series
from tests.workers.outbox.driver import receive_instances


@pytest.fixture
def ct(make_series):
    return make_series("torso", every=4)


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path, quiet_s=0) as opened, run_worker_threads(1, opened):
        yield opened


def get_label(store, datasets):
    with store.read_session() as session:
        row = labels.find_label_row(session, datasets[0].SeriesInstanceUID)
        return row and row.label


def receive_and_label(store, datasets):
    receive_instances(store, datasets)
    return wait_until(lambda: get_label(store, datasets))


@pytest.mark.parametrize("is_pet_first", [True, False])
def test_service_serves_pet_part_and_follows_correction(store, ct, is_pet_first):
    pet, localizer = copy_series(ct, **PET_TAGS), copy_series(ct[-1:], **LOCALIZER_TAGS)
    for datasets in (pet, localizer, ct)[:: 1 if is_pet_first else -1]:
        receive_and_label(store, datasets)
    assert {get_label(store, datasets).located_by for datasets in (pet, localizer)} == {"frame_of_reference"}
    assert len(search.search_labels(store.database, Filters(part=["liver"], modality=["PT"]), 10).labels) == 1
    with closing(RetrievalService(store)) as retrieval:
        views = {view.series_uid: view for view in retrieval.resolve_study(ct[0].StudyInstanceUID, LIVER)}
        localizer_view = retrieval.resolve_series(None, localizer[0].SeriesInstanceUID, None)
        assert [b"".join(chunks) for *_, chunks in localizer_view.iter_files(None)] == [
            builders.to_bytes(*localizer)
        ]
    ct_view, pet_view = (views.pop(datasets[0].SeriesInstanceUID) for datasets in (ct, pet))
    assert not views and len(ct_view.frame_counts) == len(pet_view.frame_counts) < len(pet) / 2

    liver_top = get_label(store, ct).landmarks["liver_top"] + 20
    with store.write_session() as session:
        row = labels.get_label_row(session, ct[0].SeriesInstanceUID)
        publishing.save_correction(session, row.id, Correction(landmarks={"liver_top": liver_top}))
        publishing.publish_label(session, row, store.settings)
        assert summarize_study(session, row.study_uid, store.settings).parts["liver"].best == row.series_uid
    assert get_label(store, pet).landmarks["liver_top"] == liver_top


def test_deleting_the_reference_revokes_the_location(store, ct):
    receive_and_label(store, ct)
    assert receive_and_label(store, pet := copy_series(ct, **PET_TAGS)).status == "located"
    store.deletion.delete_series(ct[0].SeriesInstanceUID, "me")
    assert get_label(store, pet).status == "unsupported"


def test_other_patient_with_the_uid_revokes_the_location(store, ct, make_series):
    receive_and_label(store, ct)
    assert receive_and_label(store, pet := copy_series(ct, **PET_TAGS)).status == "located"
    receive_and_label(
        store, make_series(every=30, PatientID="B", FrameOfReferenceUID=ct[0].FrameOfReferenceUID)
    )
    assert get_label(store, pet).status == "unsupported"


@pytest.mark.parametrize("keep", [True, False])
def test_upload_job_result_includes_the_location(store, ct, keep):
    with store.spool.create_receive_directory() as directory:
        (directory / "1").write_bytes(builders.make_zip(copy_series(ct, **PET_TAGS) + ct))
        job = store.queue.submit_upload(
            directory, {"1": "study.zip"}, method="default", wrists=False, keep=keep
        )
    assert store.queue.wait(job.id, TIMEOUT_S).state == "done"
    with store.read_session() as session:
        assert [label.located_by for label in jobs.get_job_labels(session, job.id)] == [
            "frame_of_reference",
            "pixels",
        ]


def test_route_matches_dependent_series_only_if_it_names_them(store, ct):
    pet, localizer = copy_series(ct, **PET_TAGS), copy_series(ct[-1:], **LOCALIZER_TAGS)
    for datasets in (ct, pet, localizer):
        receive_and_label(store, datasets)

    def select_images(datasets, send="heart", **when):
        with store.read_session() as session:
            current_label = labels.get_current_label(session, datasets[0].SeriesInstanceUID)
        return Route(name="test", when=when, send=send, to="other").select_images(current_label, None, None)

    assert select_images(pet) is select_images(localizer) is select_images(localizer, modality="CT") is None
    assert 0 < len(select_images(pet, modality="PT").frames) < len(pet) / 2
    assert select_images(localizer, image_type="LOCALIZER").frames
    assert select_images(localizer, "all", status="unsupported").frames


@pytest.mark.parametrize("returns_positions", [True, False])
def test_pull_by_dimse_gives_each_pet_slice_its_position(nonconforming_pacs, ct, tmp_path, returns_positions):
    nonconforming_pacs.datasets = pet = copy_series(ct[:12], Modality="PT")
    nonconforming_pacs.supported_keys |= {"ImagePositionPatient"} if returns_positions else set()
    settings = Settings(pacs_url=nonconforming_pacs.dicom_url, data_dir=tmp_path, min_free_bytes=0)
    with PacsClient(settings, tmp_path) as pacs:
        (series,) = load_pacs_series(pacs, pet[0].StudyInstanceUID, pet[0].SeriesInstanceUID, Limits()).series
    expected = {dataset.SOPInstanceUID: float(dataset.ImagePositionPatient[2]) for dataset in pet}
    assert {instance.sop_uid: instance.z_span_mm[0] for instance in series.instances} == pytest.approx(
        expected
    )
    assert len(nonconforming_pacs.sent_uids) == (3 if returns_positions else len(pet))
