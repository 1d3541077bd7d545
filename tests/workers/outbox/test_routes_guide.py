"""The example in docs/guides/routes.md with a running service, and routing of uploads and backfill."""

import re
import subprocess
import sys
from pathlib import Path

import pydicom
import pytest

from bodyrange.app import demo
from tests import builders
from tests.fixtures.faulty_pacs import FaultyPacs
from tests.fixtures.service import _run_server, find_free_port, wait_until
from tests.workers.outbox.driver import wait_for_copies

EXTRA_ROUTE = """
[[route]]
name = "old pelves"
when = {found = "PELVIS"}
send = "all"
to = "muscle"
sources = ["upload", "backfill"]
"""


@pytest.fixture(scope="module")
def muscle():
    with FaultyPacs() as running:
        yield running


@pytest.fixture(scope="module")
def nodules(program, tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("nodules"), find_free_port()
    storescp = Path(program("dcmdump", "dcmtk")).with_name("storescp")  # pynetdicom has one too.
    with _run_server([storescp, "-aet", "NODULES", "-od", directory, str(port)], port):
        yield directory, port


@pytest.fixture(scope="module")
def service(make_service, orthanc, muscle, nodules, tmp_path_factory):
    page = (Path(__file__).parents[3] / "docs/guides/routes.md").read_text()
    text = re.search("<<'END'\n(.*?)END\n", page, re.DOTALL)[1].replace(
        "localhost:11113", f"127.0.0.1:{nodules[1]}"
    )
    text = text.replace("http://localhost:8042/dicom-web", muscle.url)
    text = text.replace("localhost:11114", f"127.0.0.1:{find_free_port()}")
    (path := tmp_path_factory.mktemp("routes") / "routes.toml").write_text(text + EXTRA_ROUTE)
    listener = {"dicom_port": find_free_port(), "dicom_callers": "CT1", "quiet_s": 0.2}
    with make_service(queue="threads", routes=path, pacs_url=orthanc.dicomweb_url, **listener) as running:
        yield running


def get_route_counts(service):
    routes = service.http.get("/v1/routes").json()["routes"]
    return {item["name"]: (item["sent"], item["skipped"]) for item in routes}


def run_command(service, *arguments):
    subprocess.run(
        [sys.executable, "-m", "bodyrange", *arguments], env=service.env, check=True, capture_output=True
    )


def test_lung_route_sends_lung_slices(service, dcmtk, nodules, demo_directory):
    assert dcmtk("storescu", service.settings["dicom_port"], *demo_directory.iterdir()).returncode == 0
    wait_until(lambda: get_route_counts(service)["lungs"] == (1, 0), "the lungs to be sent")
    z_mm = [pydicom.dcmread(path).ImagePositionPatient[2] for path in nodules[0].iterdir()]
    assert min(z_mm) <= demo.LANDMARKS_MM["heart_bottom"] and max(z_mm) >= demo.LANDMARKS_MM["heart_top"]
    assert len(z_mm) < 0.6 * len(demo.Z_MM) and get_route_counts(service)["heads"] == (0, 0)


def test_uploads_and_backfill_are_routed_once_and_only_if_enabled(service, orthanc, muscle, make_series):
    before = get_route_counts(service)
    uploaded, archived = make_series("pelvis", every=3), make_series("pelvis", every=3)
    service.label(builders.make_zip(make_series(every=2)))
    service.label(builders.make_zip(uploaded))
    orthanc.clear()
    orthanc.store_files(map(builders.to_bytes, archived))
    run_command(service, "backfill", "--from", "2000-01-01", "--to", "2000-01-01")
    for datasets in (uploaded, archived):
        assert [item.PixelData for item in wait_for_copies(muscle, datasets)] == [
            item.PixelData for item in datasets
        ]
    wait_until(lambda: get_route_counts(service) == before | {"old pelves": (2, 0)}, "both to be counted")

    request_count = len(muscle.requests)
    service.label(builders.make_zip(uploaded))
    response = service.http.post("/v1/jobs", json={"series_uid": archived[0].SeriesInstanceUID})
    service.wait_for_job(response.raise_for_status().json()["id"])
    service.label(builders.make_zip(last := make_series("pelvis", every=3)))
    wait_for_copies(muscle, last)
    assert len(muscle.requests) == request_count + 1


def test_skipped_series_can_be_sent_by_operator(service, dcmtk, nodules, make_series, tmp_path):
    chest = make_series(every=2, SliceThickness=5)
    del chest[10:12]
    assert (
        dcmtk(
            "storescu", service.settings["dicom_port"], *builders.write_datasets(chest, tmp_path)
        ).returncode
        == 0
    )
    wait_until(lambda: get_route_counts(service)["lungs"][1], "the series to be skipped")
    (skipped,) = (
        item for item in service.http.get("/v1/routes").json()["skipped"] if item["route"] == "lungs"
    )
    assert "gap of 30 mm" in skipped["reason"]
    before = len(list(nodules[0].iterdir()))
    for status in (204, 202):
        response = service.http.post("/v1/routes/lungs/send", params={"series_uid": skipped["series_uid"]})
        assert response.status_code == status
    wait_until(lambda: len(list(nodules[0].iterdir())) == before + len(chest), "all of it to arrive")


def test_outbox_lists_held_backlog_until_operator_retries(service, muscle, make_series):
    path, pelvis = service.settings["routes"], make_series("pelvis", every=6)

    def list_backlog():
        return service.http.get("/v1/outbox", params={"destination": "muscle"}).json()["series"]

    muscle.fault = lambda _: "busy"
    service.label(builders.make_zip(pelvis))
    assert not wait_until(list_backlog, "the backlog")[0]["held"]
    path.write_text(path.read_text().replace(EXTRA_ROUTE, ""))
    wait_until(lambda: list_backlog()[0]["held"], "the backlog to be held")
    explanation = service.http.get(f"/v1/series/{pelvis[0].SeriesInstanceUID}/routes").json()["routes"][-1]
    assert (explanation["name"], explanation["deliveries"][0]["state"]) == ("old pelves", "held")
    muscle.fault = lambda _: None
    service.http.post("/v1/outbox/muscle/retry").raise_for_status()
    wait_for_copies(muscle, pelvis)
