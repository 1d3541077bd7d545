"""Buttons on the Status tab that need a PACS to pull from, or a routing rule."""

import re

import pytest
from playwright.sync_api import expect

from tests import builders
from tests.app.http.dicomweb.test_stow import post_instances
from tests.app.page.actions import get_button
from tests.fixtures.service import wait_until

ROUTES = """
[destinations]
tool = "{url}"

[[route]]
name = "lungs / thin"
send = "lungs"
to = "tool"
"""


@pytest.fixture(scope="module")
def service(make_service, orthanc, pacs, tmp_path_factory):
    routes = tmp_path_factory.mktemp("routes") / "routes.toml"
    routes.write_text(ROUTES.format(url=pacs.url))
    with make_service(queue="threads", pacs_url=orthanc.dicomweb_url, routes=routes, quiet_s=0.1) as running:
        yield running


def test_retry_button_requeues_failed_pull_with_its_options(page, service, orthanc, make_series):
    datasets = make_series("chest", every=8)
    body = {"study_uid": datasets[0].StudyInstanceUID, "method": "dtw"}
    for _ in range(2):  # Retrying the second resolves the first too.
        job_id = service.http.post("/v1/jobs", json=body).json()["id"]
        assert service.wait_for_job(job_id)["state"] == "failed"
    orthanc.store_files(map(builders.to_bytes, datasets))
    page.goto("/#status")
    expect(page.get_by_role("region", name="Verdict")).to_contain_text(
        re.compile("Forwarding is off.*2 jobs have failed")
    )
    failed = page.get_by_role("region", name="Failed jobs")
    get_button(failed, "Retry").first.click()
    expect(failed).to_contain_text("No job has failed.")
    expect(page.get_by_role("region", name="Verdict")).to_contain_text("Everything is working.")
    job = service.wait_for_job(job_id)
    assert (job["state"], job["error"], job["series"][0]["method"]) == ("done", None, "dtw")
    assert service.http.post(f"/v1/jobs/{job_id}/retry").json()["code"] == "conflict"


def test_send_button_delivers_complete_skipped_series(page, service, pacs, make_series):
    datasets = make_series("chest", every=4, PatientID="P-GAP")
    del datasets[5:8]
    post_instances(service, datasets).raise_for_status()
    wait_until(lambda: service.http.get("/v1/routes").json()["skipped"], "the series to be skipped")
    page.goto("/#status")
    routes = page.get_by_role("region", name="Routes")
    expect(routes).to_contain_text("gap")
    get_button(routes, "Send anyway").click()
    expect(routes).to_contain_text("The series is being sent.")
    wait_until(lambda: pacs.get_copies(datasets), "all of it to arrive")
    expect(get_button(routes, "Send anyway")).to_have_count(0)
    get_button(routes, "What it sent").click()
    expect(routes).to_contain_text(re.compile(r"Sources: received.*Sent by “lungs / thin”.*P-GAP"))


def test_explanation_names_the_failed_condition(page, upload_series, make_series):
    upload_series(make_series("chest", every=8, PatientID="P-WHY"))
    page.goto("/#status")
    section = page.get_by_role("region", name="Why was a series sent")
    section.get_by_role("searchbox").fill("P-WHY")
    get_button(section, "Explain").click()
    expect(section).to_contain_text("Sources: the route asks for received; the series has upload.")
