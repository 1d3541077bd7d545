"""One service between a scanner, Orthanc and two storescp, which is restarted while each feature has work pending."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pydicom
import pytest
from pydicom.uid import generate_uid

from tests import builders
from tests.fixtures.service import _run_server, find_free_port, wait_until
from tests.workers.outbox.driver import publish_test_label, receive_instances

GUIDE_PATH = Path(__file__).parents[3] / "docs/guides/research-copies.md"
ROUTES = """
[destinations]
ai = "dicom://AI@127.0.0.1:{ai_port}"
workstation = "dicom://WS@127.0.0.1:{workstation_port}"

[[route]]
name = "hearts"
when = {{part = "heart", coverage = "complete", plane = "axial"}}
send = "heart"
to = "ai"
per_study = "best"
study_quiet_s = 3

[[route]]
name = "prefetch"
when = {{accession = "NEW"}}
send = "priors"
max_priors = 1
to = "workstation"
"""


class StoreScp:
    """DCMTK's storescp, which writes every instance that it receives to a new file."""

    def __init__(self, executable, directory):
        self.port, self._executable, self._directory = find_free_port(), executable, directory

    @contextmanager
    def run(self):
        with _run_server(
            [self._executable, "--unique-filenames", "-od", self._directory, str(self.port)], self.port
        ):
            yield

    def list_files(self):
        return list(self._directory.iterdir())

    def count_copies(self, datasets):
        copies = [pydicom.dcmread(path, stop_before_pixels=True) for path in self.list_files()]
        return sum(copy.SeriesInstanceUID == datasets[0].SeriesInstanceUID for copy in copies)


@pytest.fixture
def make_store_scp(program, tmp_path_factory):
    executable = Path(program("dcmdump", "dcmtk")).with_name("storescp")  # pynetdicom has one too.
    return lambda: StoreScp(executable, tmp_path_factory.mktemp("storescp"))


def explain_route(service, datasets, name):
    response = service.http.get(f"/v1/series/{datasets[0].SeriesInstanceUID}/routes").raise_for_status()
    return next(route for route in response.json()["routes"] if route["name"] == name)


def list_delivery_states(service, datasets, name):
    return [delivery["state"] for delivery in explain_route(service, datasets, name)["deliveries"]]


def list_failed_conditions(service, datasets):
    conditions = explain_route(service, datasets, "hearts")["conditions"]
    return {item["filter"]: (item["expected"], item["actual"]) for item in conditions if not item["passed"]}


def get_routes(service):
    body = service.http.get("/v1/routes").raise_for_status().json()
    return body | {route["name"]: route for route in body["routes"]}


def wait_for_send(service, run):
    def get_finished_run():
        progress = service.http.get(f"/v1/sends/{run['id']}").json()
        return progress["state"] != "running" and progress

    return wait_until(get_finished_run, "the send to end")


def test_routes_choose_explain_prefetch_send_and_reload(
    make_service, make_postgresql_url, orthanc, dcmtk, make_store_scp, make_series, tmp_path
):
    ai, workstation = make_store_scp(), make_store_scp()
    (path := tmp_path / "routes.toml").write_text(
        ROUTES.format(ai_port=ai.port, workstation_port=workstation.port)
    )
    study = {"StudyInstanceUID": generate_uid(), "AccessionNumber": "NEW", "PatientID": "P1"}
    study |= dict.fromkeys(("StudyDate", "SeriesDate"), "20260601")
    thick, thin, late = (
        make_series(every=4, SliceThickness=mm, SeriesDescription=f"Thorax {mm} mm", **study)
        for mm in (5, 2, 1)
    )
    mip = make_series(
        every=4, SliceThickness=0.5, ImageType=["DERIVED", "SECONDARY", "AXIAL", "MIP"], **study
    )
    child = make_series(every=4, PatientID="P2", PatientAge="007Y")
    older, prior = (
        make_series(every=4, PatientID="P1", StudyDate=date, SeriesDate=date)
        for date in ("20150101", "20250101")
    )
    orthanc.store_files(map(builders.to_bytes, older + prior))
    settings = {
        "dicom_port": find_free_port(),
        "dicom_callers": "CT1",
        "database_url": make_postgresql_url(),  # Stricter than the SQLite of the other routing tests.
        "quiet_s": 0.2,
        "retry_s": 0.2,
        "forward_keep_s": 0,
    }

    def send_series(datasets):
        files = builders.write_datasets(datasets, tmp_path / datasets[0].SeriesInstanceUID)
        assert dcmtk("storescu", settings["dicom_port"], *files).returncode == 0

    with make_service(
        queue="threads", routes=path, pacs_url=orthanc.dicomweb_url, forward_to="pacs", **settings
    ) as service:
        send_series(child + thick + mip + thin)
        wait_until(lambda: list_delivery_states(service, thin, "hearts") == ["waiting"], "the best series")
        wait_until(lambda: list_delivery_states(service, thin, "prefetch") == ["waiting"], "the prior")
        assert list_failed_conditions(service, thick) == {
            "per_study": (thin[0].SeriesInstanceUID, thick[0].SeriesInstanceUID)
        }
        assert list_failed_conditions(service, mip)["projection"] == (False, True)
        assert list_failed_conditions(service, child)["min_age_years"] == (12, 7)

        send_path, archive = "/v1/routes/hearts/send", {"date_to": "2025-12-31"}
        dry_run = service.http.post(send_path, params=archive | {"dry_run": True}).raise_for_status().json()
        assert sorted(row["date"] for row in dry_run["series"]) == ["2015-01-01", "2025-01-01"]
        assert "2 series for route hearts" in service.http.get("/v1/audit?limit=1000").text
        cancelled = service.http.post(send_path, params={"date": "2015-01-01"}).json()
        wait_until(
            lambda: any(item["error"] for item in explain_route(service, older, "hearts")["deliveries"]),
            "a failed attempt",
        )
        assert (
            service.http.delete(f"/v1/sends/{cancelled['id']}").json().items()
            >= {"state": "cancelled", "given_up": 1}.items()
        )
        run = service.http.post(send_path, params={"date": "2025-01-01"}).json()
        assert get_routes(service)["hearts"].items() >= {"sent": 0, "given_up": 1}.items()

        service.kill()
        with ai.run(), workstation.run():
            service.start()
            assert wait_for_send(service, run).items() >= {"state": "done", "sent": 1}.items()
            for name in ("hearts", "prefetch"):
                wait_until(lambda name=name: list_delivery_states(service, thin, name) == ["sent"], name)
            (delivery,) = explain_route(service, thin, "hearts")["deliveries"]
            assert 0 < ai.count_copies(thin) == delivery["instances"] < len(thin)
            assert [ai.count_copies(datasets) for datasets in (thick, mip, child, older)] == [0, 0, 0, 0]

            send_series(late)
            (skipped,) = wait_until(lambda: get_routes(service)["skipped"], "the late series to be reported")
            assert skipped["series_uid"] == late[0].SeriesInstanceUID and ai.count_copies(late) == 0
            wait_until(
                lambda: list_delivery_states(service, late, "prefetch") == ["sent"], "the last prior search"
            )
            assert (workstation.count_copies(prior), workstation.count_copies(older)) == (len(prior), 0)

            copy_count = ai.count_copies(prior)
            progress = wait_for_send(service, service.http.post(send_path, params=archive).json())
            assert progress["examined"].items() >= {"queued": 1, "already_sent": 1}.items()
            assert ai.count_copies(prior) == copy_count > 0 and ai.count_copies(older) > 0
            wait_for_send(service, service.http.post(send_path, params=archive | {"resend": True}).json())
            assert ai.count_copies(prior) == 2 * copy_count
            page = service.http.get(
                "/v1/routes/hearts/deliveries", params={"state": "sent", "limit": 2}
            ).json()
            assert len(page["deliveries"]) + len(service.http.get(page["next"]).json()["deliveries"]) == 3

            valid_text = path.read_text()
            path.write_text(valid_text.replace('send = "heart"', 'send = "hart"'))
            assert "line 9" in wait_until(lambda: get_routes(service)["error"], "the error")
            assert get_routes(service)["hearts"]["sent"] == 3
            path.write_text(
                valid_text
                + '[[route]]\nname = "children"\nwhen = {max_age_years = 11}\nsend = "all"\nto = "ai"\n'
            )
            wait_until(
                lambda: (routes := get_routes(service)).get("children") and not routes["error"], "the reload"
            )
            send_series(other_child := make_series(every=4, PatientID="P3", PatientAge="007Y"))
            wait_until(lambda: get_routes(service)["children"]["sent"], "the new route to act")
            assert ai.count_copies(other_child) == len(other_child)

        by_accession = service.http.get("/v1/routes/explain", params={"accession": "NEW"}).json()["series"]
        command = [sys.executable, "-m", "bodyrange", "routes", "--accession", "NEW"]
        output = subprocess.run(command, env=service.env, check=True, capture_output=True, text=True).stdout
    assert len(by_accession) == 4
    assert f"{thin[0].SeriesInstanceUID}  2026-06-01  Thorax 2 mm\n  hearts: matches" in output
    assert (
        "FAIL  projection: expected false, actual true" in output and "sent: to workstation, prior" in output
    )


def test_research_recipe_anonymises_routed_copies(
    make_orthanc, make_store_scp, make_series, new_store, tmp_path
):
    blocks = dict(re.findall(r"```(json|lua|toml)\n(.*?)```", GUIDE_PATH.read_text(), re.DOTALL))
    archive, chest = make_store_scp(), make_series(every=10, PatientID="P1", AccessionNumber="A1")
    (script_path := tmp_path / "anonymise.lua").write_text(blocks["lua"])
    config = json.loads(blocks["json"].replace("11120", str(archive.port)))
    config |= {"LuaScripts": [str(script_path)], "StableAge": 1}
    del config["DicomPort"], config["HttpPort"]
    with archive.run(), make_orthanc(**config) as anonymiser:
        (path := tmp_path / "routes.toml").write_text(
            blocks["toml"].replace("4243", str(anonymiser.dicom_port))
        )
        store = new_store(routes=path, forward_to=None)
        receive_instances(store, chest)
        publish_test_label(
            store, chest, parts={"lungs": {"coverage": "complete", "z_mm": {"bottom": 300, "top": 550}}}
        )
        with store.run_gateway():
            wait_until(
                lambda: (
                    len(archive.list_files()) == len(chest) and not anonymiser.rest.get("/studies").json()
                ),
                "the anonymiser to be empty",
            )
    copies = [pydicom.dcmread(file) for file in archive.list_files()]
    assert {copy.PixelData for copy in copies} == {dataset.PixelData for dataset in chest}
    assert len({copy.SeriesInstanceUID for copy in copies}) == 1
    assert {(copy.PatientID == "P1", copy.AccessionNumber, copy.BodyPartExamined) for copy in copies} == {
        (False, "", "CHEST")
    }
    for identifier in (
        chest[0].PatientName,
        chest[0].StudyInstanceUID,
        chest[0].SeriesInstanceUID,
        chest[0].SeriesDescription,
    ):
        assert not any(str(identifier).encode() in file.read_bytes() for file in archive.list_files())


def test_research_recipe_keeps_study_while_archive_is_down(make_orthanc, make_series, tmp_path):
    blocks = dict(re.findall(r"```(json|lua)\n(.*?)```", GUIDE_PATH.read_text(), re.DOTALL))
    (script_path := tmp_path / "anonymise.lua").write_text(blocks["lua"])
    modalities = {"research": ["RESEARCH", "127.0.0.1", find_free_port()]}
    with make_orthanc(LuaScripts=[str(script_path)], StableAge=1, DicomModalities=modalities) as anonymiser:
        anonymiser.store_files(map(builders.to_bytes, chest := make_series(every=30)))

        def is_script_finished():
            states = [job["State"] for job in anonymiser.rest.get("/jobs?expand").json()]
            return "Failure" in states and len(anonymiser.rest.get("/studies").json()) == 1

        wait_until(is_script_finished, "the failed transfer")
        assert len(anonymiser.download_series(chest[0].SeriesInstanceUID)) == len(chest)
