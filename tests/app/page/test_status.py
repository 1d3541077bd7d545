"""The Status tab."""

import re
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from bodyrange.workers.backfill import Run, save_backfill_status
from tests.app.http.dicomweb.test_stow import post_instances
from tests.app.page.actions import READER_TOKEN, choose_dialog_button, get_button, open_page
from tests.fixtures.service import wait_until


def get_section(page, name):
    return page.get_by_role("region", name=name)


def test_rejected_instance_is_listed_and_can_be_retried_or_cancelled(page, service, pacs, make_series):
    series = [make_series("chest", every=8, PatientID=name) for name in ("P-RETRY", "P-LOST")]
    for datasets in series:
        pacs.refusals[datasets[1].SOPInstanceUID] = 0xC000
        post_instances(service, datasets).raise_for_status()

    def list_rejected_series():
        return [entry for entry in service.http.get("/v1/outbox").json()["series"] if entry["refused"]]

    wait_until(lambda: len(list_rejected_series()) == 2, "the refusals")
    open_page(page, "status")
    expect(get_section(page, "Service")).to_contain_text(
        re.compile(r"Workers1 running.*Queue0 waiting.*GB free")
    )
    outbox = get_section(page, "Outboxes")
    expect(outbox).to_contain_text("PACS: 2 series and 2 images waiting")
    retried, cancelled = (outbox.get_by_role("row").filter(has_text=name) for name in ("P-RETRY", "P-LOST"))
    expect(cancelled).to_contain_text(re.compile(f"{series[1][1].SOPInstanceUID}.*C000"))

    expect(get_section(page, "Verdict")).to_contain_text("PACS: 2 series and 2 images waiting")

    get_button(cancelled, "Give up").click()
    expect(page.get_by_role("dialog")).to_contain_text("Its files stay on this service's disk.")
    choose_dialog_button(page, "Give up")
    expect(outbox).to_contain_text("The series was given up.")
    del pacs.refusals[series[0][1].SOPInstanceUID]
    get_button(retried, "Retry").click()
    wait_until(lambda: pacs.get_copies(series[0]) and not list_rejected_series(), "the retry")
    get_button(page, "Refresh").click()
    expect(outbox).to_contain_text("Nothing is waiting to be sent.")
    expect(get_section(page, "Audit trail")).to_contain_text(
        re.compile("adaretry.*P-RETRY.*adagive up.*P-LOST")
    )

    expect(get_section(page, "Verdict")).to_contain_text("The PACS lacks images of 1 series")
    get_button(cancelled, "Delete series").click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text(re.compile("P-LOST.*not known to have 1 of them"))
    choose_dialog_button(page, "Delete")
    choose_dialog_button(page, "Delete anyway")  # Has no effect until the word is typed.
    expect(dialog).to_contain_text("Delete the only copy?")
    choose_dialog_button(page, "Cancel")
    pacs.refusals.clear()
    get_button(cancelled, "Retry").click()
    wait_until(lambda: pacs.get_copies(series[1]), "the retry of the abandoned series")
    expect(outbox).not_to_contain_text("Given up")


def test_only_copy_is_deleted_after_typed_confirmation(page, service, pacs, make_series):
    datasets = make_series("chest", every=16)
    pacs.refusals[datasets[0].SOPInstanceUID] = 0xC000
    post_instances(service, datasets).raise_for_status()
    path = f"/v1/series/{datasets[0].SeriesInstanceUID}"
    wait_until(lambda: service.http.get(path).is_success, "the label")
    open_page(page, f"series?uid={datasets[0].SeriesInstanceUID}")
    get_button(page, "Delete series").click()
    expect(page.get_by_role("dialog")).to_contain_text("This may be the only copy.")
    choose_dialog_button(page, "Delete")
    page.get_by_label("Type DELETE").fill("DELETE")
    choose_dialog_button(page, "Delete anyway")
    expect(page.get_by_text("The series was deleted.")).to_be_visible()
    assert service.http.get(f"{path}/custody").status_code == 404


def test_verdict_follows_service_while_button_has_focus(page, service):
    job_ids = [service.label(b"no scan")["id"] for _ in range(12)]
    page.clock.install()
    open_page(page, "status")
    failed, verdict = get_section(page, "Failed jobs"), get_section(page, "Verdict")
    get_button(failed, "Next page").click()
    expect(failed).to_contain_text("Page 2")
    first_row = failed.get_by_role("row").filter(has=page.locator(f'[data-key$="{job_ids[1]}"]'))
    expect(first_row).to_be_visible()
    get_button(failed, "Previous page").focus()
    service.http.delete(f"/v1/jobs/{job_ids[1]}").raise_for_status()
    page.clock.fast_forward(5000)
    expect(first_row).to_have_count(0)
    expect(get_button(failed, "Previous page")).to_be_focused()

    page.route("**/v1/**", lambda route: route.abort())
    get_button(page, "Refresh").click()
    expect(verdict).to_contain_text("The service's state is unknown.")


def test_read_scope_shows_failed_jobs_and_tag_problems_but_not_audit(page, service, pacs, make_series):
    service.label(b"no scan")
    datasets = make_series("chest", every=2, PatientID="P-WRONG")
    post_instances(service, datasets).raise_for_status()
    wait_until(lambda: pacs.get_copies(datasets), "the forwarding")
    correction = {"landmarks": {"symphysis_top": 450}}
    service.http.put(
        f"/v1/series/{datasets[0].SeriesInstanceUID}/correction", json=correction
    ).raise_for_status()
    open_page(page, "status", READER_TOKEN)
    expect(get_section(page, "Failed jobs")).to_contain_text(re.compile("An upload.*could be found"))
    expect(get_section(page, "Untagged")).to_contain_text(re.compile("P-WRONG.*CHEST.*has been corrected"))
    get_button(get_section(page, "Untagged").get_by_role("row").filter(has_text="P-WRONG"), "Dismiss").click()
    expect(page.get_by_role("dialog")).to_contain_text("admin scope")
    choose_dialog_button(page, "Cancel")
    expect(get_section(page, "Routes")).to_contain_text("No routes are set up.")
    expect(get_section(page, "Backfill")).to_contain_text("No backfill has been started.")
    expect(get_section(page, "Audit trail")).to_contain_text("This needs a token with the admin scope.")
    problem_path = f"/v1/series/{datasets[0].SeriesInstanceUID}/problems/contradicted"
    assert [service.http.delete(problem_path).status_code for _ in range(2)] == [204, 404]

    now, counts = datetime.now(UTC), {"labelled": 12, "known": 3, "failed": 1}
    run = {"first": "2020-01-01", "last": None, "state": "running", "day": "2024-05-06", "error": None}
    save_backfill_status(service.data_dir, Run(**run, **counts, started_at=now, updated_at=now))
    get_button(page, "Refresh").click()
    expect(get_section(page, "Backfill")).to_contain_text(
        "2020-01-01 to todayRunning at 2024-05-0612 labelled, 3 known already, 1 failed"
    )


@pytest.mark.parametrize("keywords", [("StudyInstanceUID", "SeriesInstanceUID"), ("StudyInstanceUID",)])
def test_uid_conflict_names_both_patients_and_can_be_deleted(keywords, page, service, pacs, make_series):
    first = make_series("chest", every=8, PatientID="P-OWNER")
    uids = {keyword: first[0].get(keyword) for keyword in keywords}
    second = make_series("pelvis", every=16, PatientID="P-OTHER", **uids)
    for datasets in (first, second):
        post_instances(service, datasets).raise_for_status()
    wait_until(lambda: any(entry["forwarded"] for entry in service.http.get("/v1/clashes").json()["series"]))
    open_page(page, "status")
    conflicts = get_section(page, "Clashing UIDs")
    expect(conflicts).to_contain_text(
        re.compile(f"P-OWNER.*P-OTHER.*{len(second)} images from ada, forwarded")
    )
    get_button(conflicts, "Delete them").click()
    expect(page.get_by_role("dialog")).to_contain_text(re.compile("P-OTHER.*The PACS accepted them"))
    choose_dialog_button(page, "Delete them")
    expect(conflicts).to_contain_text("No images have come under another patient's UIDs.")


def test_rejected_scanner_is_a_problem_until_it_is_accepted(page, service):
    def record_event(event, reason=None):
        with service.open_store() as store:
            store.traffic.record(event, "dicom:CT9", reason=reason)
            store.traffic.flush()

    record_event("rejected", "unknown calling AE title")
    open_page(page, "status")
    verdict = get_section(page, "Verdict")
    expect(verdict).to_contain_text(re.compile("A scanner was rejected.*BODYRANGE_DICOM_CALLERS.*CT9"))
    expect(get_section(page, "Service")).to_contain_text(
        re.compile("CT9.*Rejected.*Unknown calling AE title")
    )
    record_event("accepted")
    get_button(page, "Refresh").click()
    expect(verdict).not_to_contain_text("CT9")
