"""The service in front of a DIMSE-only PACS that supports C-MOVE but not C-GET."""

from datetime import date

import pytest
from pydicom import uid

from bodyrange.io.dicom_json import get_json_value
from bodyrange.pacs import PacsClient
from bodyrange.pacs.dimse.retrieve_scu import MoveInboxes
from bodyrange.settings import Settings
from bodyrange.workers.backfill import Backfill, BackfillOptions
from tests import builders
from tests.app.http.dicomweb.clients import create_client, get_uids
from tests.fixtures.dimse_pacs import create_dimse_orthanc
from tests.fixtures.service import find_free_port, wait_until


@pytest.fixture(scope="module", params=["Orthanc", "dcmqrscp"])
def deployment(request, make_orthanc, new_dcmqrscp, make_service):
    """The PACS and the service. The worker is a separate process; the PACS is not an allowed sender."""
    port = find_free_port()
    if request.param == "Orthanc":
        pacs_manager = create_dimse_orthanc(make_orthanc, port, {"AllowGet": False}, LimitFindResults=3)
    else:
        pacs_manager = new_dcmqrscp(port, "--disable-get")
    settings = {"dicom_port": port, "dicom_callers": "CT1", "forward_to": "pacs", "quiet_s": 0.1}
    with pacs_manager as pacs, make_service(pacs_url=pacs.dicom_url, **settings) as service:
        yield pacs, service


def get_audit_actions(service, series_uid):
    entries = service.http.get("/v1/audit", params={"series_uid": series_uid}).json()["entries"]
    return {entry["action"] for entry in entries}


def test_retrieve_part_stores_and_forwards_nothing(deployment, make_series):
    pacs, service = deployment
    pacs.store_files(map(builders.to_bytes, chest := make_series(every=3)))
    heart, series = create_client(service, "heart"), get_uids(chest[0])[:2]
    served = heart.retrieve_series(*series)
    assert served and {dataset.PixelData for dataset in served} < {dataset.PixelData for dataset in chest}
    (row,) = heart.search_for_series(series[0])
    assert (
        get_json_value(row, "NumberOfSeriesRelatedInstances")
        == len(served)
        == len(heart.retrieve_series_metadata(*series))
    )
    assert heart.retrieve_instance_frames(*get_uids(served[0]), [1]) == [served[0].PixelData]
    assert get_audit_actions(service, series[1]) == {"label", "retrieve"}
    assert service.list_spool_files() == list((service.data_dir / "moves").glob("*/*")) == []


def test_c_store_from_scanner_bypasses_open_move_inbox(deployment, dcmtk, make_series, tmp_path):
    _, service = deployment
    chest, settings = make_series(every=10), Settings(**service.settings)
    with (
        MoveInboxes(settings).open_inbox(chest[0].SeriesInstanceUID) as inbox,
        PacsClient(settings) as pacs_client,
    ):
        assert (
            dcmtk("storescu", settings.dicom_port, *builders.write_datasets(chest, tmp_path)).returncode == 0
        )
        assert list(inbox.drain()) == []
        wait_until(
            lambda: len(list(pacs_client.search("instances", {}, *get_uids(chest[0])[:2]))) == len(chest)
        )


def test_unrequested_c_store_from_pacs_is_refused(deployment, dcmtk, make_series, tmp_path):
    pacs, service = deployment
    files, ae_title = (
        builders.write_datasets(make_series(every=100), tmp_path),
        pacs.dicom_url[8:].partition("@")[0],
    )
    assert dcmtk("storescu", service.settings["dicom_port"], *files, calling=ae_title).returncode != 0


def test_key_objects_are_sent_by_c_store(deployment, make_series):
    pacs, service = deployment
    pacs.store_files(map(builders.to_bytes, chest := make_series(every=6)))
    response = service.http.post(f"/v1/series/{chest[0].SeriesInstanceUID}/key-objects?part=heart")
    (stored,) = response.raise_for_status().json()["documents"]
    document = create_client(service).retrieve_instance(
        chest[0].StudyInstanceUID, stored["series_uid"], stored["sop_uid"]
    )
    assert document.SOPClassUID == uid.KeyObjectSelectionDocumentStorage


def test_backfill_exceeds_result_limit_and_records_run(deployment, make_series):
    pacs, service = deployment
    dates_and_times = [("20200301", f"1{hour}0000") for hour in range(4)] + [("20200227", "100000")]
    for day, time in dates_and_times:
        pacs.store_files(map(builders.to_bytes, make_series(every=30, StudyDate=day, StudyTime=time)))
    with service.open_store() as store, PacsClient(store.settings) as pacs_client:
        plan = BackfillOptions(date(2020, 1, 1), date(2020, 12, 31))
        for outcome in ("labelled", "known"):
            backfill = Backfill(pacs_client, plan, lambda *_: None, store)
            assert backfill.run().series == {outcome: len(dates_and_times)}
    (run,) = service.http.get("/v1/backfill").json()["runs"]
    assert (run["first"], run["state"], run["known"], run["error"]) == (
        "2020-01-01",
        "done",
        len(dates_and_times),
        None,
    )
