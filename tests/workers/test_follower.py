"""Following a real Orthanc, one poll or sweep at a time, and the header updates of old labels."""

from contextlib import ExitStack
from datetime import date

import pytest
from sqlalchemy import select, update

from bodyrange.archive import search
from bodyrange.errors import PacsOutageError
from bodyrange.labels.filters import Filters
from bodyrange.labels.schema import Patient, SeriesFacts
from bodyrange.pacs import PacsClient
from bodyrange.store import labels
from bodyrange.store.tables import FollowerState, Job, PendingHeaderUpdate, RoutingTask
from bodyrange.workers.follower import Follower, run_follower
from bodyrange.workers.header_updates import HeaderUpdater
from bodyrange.workers.queue.executors import run_worker_threads
from tests import builders
from tests.fixtures.dimse_pacs import create_dimse_orthanc
from tests.fixtures.faulty_pacs import FaultyPacs
from tests.fixtures.service import open_store, wait_until

TODAY = f"{date.today():%Y%m%d}"


@pytest.fixture(scope="module")
def orthanc(make_orthanc):
    with make_orthanc(DicomAlwaysAllowFind=True) as server:
        yield server


@pytest.fixture
def store(orthanc, tmp_path, monkeypatch):
    monkeypatch.setattr("bodyrange.workers.follower.LEASE_S", 600)
    orthanc.clear()
    (routes := tmp_path / "routes.toml").touch()
    settings = {"pacs_poll_s": 0.001, "pacs_sweep_s": 0.001, "pacs_follow_per_minute": 1e6, "routes": routes}
    with (
        open_store(
            tmp_path, pacs_url=orthanc.dicomweb_url, pacs_sweep_from="2020-01-01", **settings
        ) as opened,
        run_worker_threads(1, opened),
    ):
        yield opened


@pytest.fixture
def start_follower(store):
    with ExitStack() as stack:

        def create_follower():
            follower = Follower(stack.enter_context(PacsClient(store.settings)), store)
            follower.renew_lease()
            return follower

        yield create_follower


@pytest.fixture
def add_series(orthanc, make_series):
    """Store all but ``withheld_count`` instances of a new series. Return its UID and the other files."""

    def store_series(study_date=TODAY, withheld_count=0, **tags):
        datasets = make_series(every=20, StudyDate=study_date, **tags)
        files = [builders.to_bytes(dataset) for dataset in datasets]
        orthanc.store_files(files[withheld_count:])
        return datasets[0].SeriesInstanceUID, files[:withheld_count]

    return store_series


def get_image_counts(store):
    return {
        label.series_uid: label.series.images
        for label in search.iter_matching_labels(store.database, Filters())
    }


def list_column(store, *columns):
    with store.read_session() as session:
        return session.execute(select(*columns)).all()


def test_poll_labels_mr_only_once_it_is_followed(store, start_follower, add_series):
    ct_uid, _ = add_series(StudyInstanceUID="1.2.3")
    mr_uid, _ = add_series(StudyInstanceUID="1.2.3", Modality="MR")
    follower = start_follower()
    for expected_uids in ({ct_uid}, {ct_uid, mr_uid}):
        follower.poll()
        follower.poll()
        assert get_image_counts(store).keys() == expected_uids
        store.settings.pacs_follow_modalities.append("MR")


def test_poll_labels_series_once_stable_and_again_when_grown(store, orthanc, start_follower, add_series):
    follower = start_follower()
    series_uid, late_files = add_series(withheld_count=2)
    follower.poll()
    orthanc.store_files(late_files[1:])
    follower.poll()
    assert get_image_counts(store) == {}
    follower.poll()
    image_count = get_image_counts(store)[series_uid]
    orthanc.store_files(late_files[:1])
    follower.poll()
    follower.poll()
    assert get_image_counts(store) == {series_uid: image_count + 1} and len(list_column(store, Job.id)) == 2
    assert list_column(store, RoutingTask.series_uid, RoutingTask.origin) == [(series_uid, "follow")]

    follower.release_lease()
    restarted, levels = start_follower(), []
    search_pacs = restarted.pacs.search

    def record_search(level, *arguments, **options):
        levels.append(level)
        return search_pacs(level, *arguments, **options)

    restarted.pacs.search = record_search
    restarted.poll()
    assert set(levels) == {"studies"}


def test_route_sends_series_followed_over_dimse_and_its_late_instances(make_orthanc, make_series, tmp_path):
    files = [builders.to_bytes(dataset) for dataset in make_series(every=5, StudyDate=TODAY)]
    with create_dimse_orthanc(make_orthanc) as pacs, FaultyPacs() as destination:
        route = '[[route]]\nname = "all"\nsend = "all"\nto = "tool"\nsources = "follow"\nuncertain = "send"'
        (routes := tmp_path / "routes.toml").write_text(
            f'[destinations]\ntool = "{destination.url}"\n{route}'
        )
        settings = {
            "pacs_url": pacs.dicom_url,
            "pacs_poll_s": 0.2,
            "pacs_sweep_from": date.today(),
            "routes": routes,
        }
        with (
            open_store(tmp_path, **settings) as store,
            run_worker_threads(1, store),
            store.run_gateway(),
            run_follower(store),
        ):
            pacs.store_files(files[:-1])
            wait_until(lambda: len(destination.stored) == len(files) - 1, "the series", 60)
            pacs.store_files(files[-1:])
            wait_until(lambda: len(destination.stored) == len(files), "the late instance", 60)


def test_sweep_finds_archive_then_imports_and_additions(store, start_follower, add_series):
    follower = start_follower()
    archived_uid, _ = add_series("20210301", StudyInstanceUID="1.2.3")
    follower.poll()
    assert get_image_counts(store) == {}
    follower.sweep_if_due()
    added_uid, _ = add_series("20210301", StudyInstanceUID="1.2.3")
    imported_uid, _ = add_series("20200101")
    follower.sweep_if_due()
    assert get_image_counts(store).keys() == {archived_uid}
    follower.poll()
    origins = dict(list_column(store, RoutingTask.series_uid, RoutingTask.origin))
    assert origins == {archived_uid: "backfill", added_uid: "follow", imported_uid: "follow"}


def test_only_lease_holder_follows_until_its_lease_expires(store, start_follower, add_series):
    first, second = start_follower(), start_follower()
    add_series("20210301")
    second.sweep_if_due()
    assert list_column(store, Job.id) == []
    with store.write_session() as session:
        session.execute(update(FollowerState).values(leased_until=0))
    second.renew_lease()
    first.renew_lease()
    first.sweep_if_due()
    assert list_column(store, Job.id) == []
    second.sweep_if_due()
    assert len(get_image_counts(store)) == 1


def test_poll_catches_up_after_outage_of_many_days(store, orthanc, start_follower, add_series):
    follower = start_follower()
    series_uid, _ = add_series("20210301")
    with store.write_session() as session:
        session.execute(update(FollowerState).values(polled_day=date(2021, 3, 1).toordinal()))
    orthanc.stop()
    try:
        with pytest.raises(PacsOutageError):
            follower.poll()
    finally:
        orthanc.start()
    follower.poll()
    follower.poll()
    assert series_uid in get_image_counts(store)


def test_unreadable_series_is_not_fetched_in_every_poll(store, orthanc, start_follower, make_series):
    follower = start_follower()
    orthanc.store_files(map(builders.to_bytes, make_series(every=100, StudyDate=TODAY, PixelData=bytes(100))))
    for _ in range(4):
        follower.poll()
    assert list_column(store, Job.state) == [("failed",)]


def test_series_pulled_on_request_still_reaches_follow_routes(store, start_follower, add_series):
    series_uid, _ = add_series(StudyInstanceUID="1.2.3")
    with store.write_session() as session:
        job = store.queue.submit(session, "pull", study_uid="1.2.3", series_uid=series_uid)
    assert store.queue.wait(job.id, 60).state == "done"
    start_follower().poll()
    assert list_column(store, RoutingTask.origin) == [("follow",)]


@pytest.mark.parametrize("protocol", ["dicomweb", "dimse"])
def test_old_label_gets_equipment_and_patient_from_pacs_headers(
    store, orthanc, start_follower, add_series, protocol
):
    tags = {
        "StationName": "CT1",
        "ProtocolName": "Thorax",
        "KVP": 120,
        "PatientAge": "061Y",
        "PatientSex": "F",
    }
    series_uid, _ = add_series("20210301", Manufacturer="ACME", InstitutionName="North", **tags)
    start_follower().sweep_if_due()
    with store.write_session() as session:
        row = labels.get_label_row(session, series_uid)
        expected = row.label
        old_fields = SeriesFacts(**dict(list(expected.series)[:10]))
        changes = {"series": old_fields, "patient": Patient()}
        labels.update_series_labels(session, row, lambda label: label.model_copy(update=changes))
        search.index_label(session, row.id, row.label)
        session.add(PendingHeaderUpdate(series_id=row.id))
    assert old_fields.modality is None and expected.series.pixel_spacing_mm and expected.series.kvp == 120
    url = (
        orthanc.dicomweb_url if protocol == "dicomweb" else f"dicom://ORTHANC@127.0.0.1:{orthanc.dicom_port}"
    )
    with PacsClient(store.settings.model_copy(update={"pacs_url": url})) as pacs:
        pacs.retrieve_instances = None
        updater = HeaderUpdater(pacs, store)
        assert (updater.update_batch(), updater.update_batch()) == (1, 0)
    assert search.search_labels(store.database, Filters(station="CT1", sex="F"), 5).labels == [expected]
