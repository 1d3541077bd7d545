"""The Label tab, and tokens."""

import re
import zipfile

import numpy as np
import pytest
from playwright.sync_api import expect

from bodyrange.app import demo
from tests import builders
from tests.app.page.actions import (
    ADMIN_TOKEN,
    MARKUP,
    READER_TOKEN,
    get_button,
    get_preview_box,
    open_page,
    read_slice_positions,
    submit_token,
    upload_file,
    wait_for_download,
)


def test_dropped_directory_is_labelled_and_heart_is_downloadable(page, service, make_series, tmp_path):
    datasets = make_series(
        "chest", every=2, PatientID="P-17", AccessionNumber="A-4", SeriesDescription=MARKUP
    )
    builders.write_datasets(datasets, tmp_path / "scan" / "inner")
    (tmp_path / "scan" / "half.zip").write_bytes(builders.make_zip(datasets[:2])[:9000])
    for number in range(104):  # A browser lists a directory in batches of 100.
        (tmp_path / "scan" / f"{number}.txt").write_text("no DICOM")
    open_page(page)
    expect(get_button(page, "Choose a folder")).to_be_visible()
    devtools = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(tmp_path / "scan")], "dragOperationsMask": 1}
    for event_type in ("dragEnter", "dragOver", "drop"):
        devtools.send("Input.dispatchDragEvent", {"type": event_type, "x": 600, "y": 200, "data": data})
    expect(page.get_by_role("status")).to_have_text(f"scan ({len(datasets) + 105} files): 1 series")
    expect(page.locator(".identity")).to_have_text(re.compile(f"P-17.*A-4.*{MARKUP}Images{len(datasets)}"))
    expect(page.get_by_text("half.zip")).to_be_visible()
    page.get_by_text("104 files skipped").click()
    expect(page.locator(".job > details")).to_contain_text("These are the first 100.")
    get_button(page, "Show all 104").click()
    expect(page.locator(".job > details li")).to_have_count(104)

    page.reload()
    get_button(page, "Heart complete").click()
    label = service.http.get(f"/v1/series/{datasets[0].SeriesInstanceUID}").json()
    preview_box, band = get_preview_box(page), page.locator(".band").bounding_box()
    rows, bounds_mm = (
        [preview_box["y"], preview_box["y"] + preview_box["height"]],
        [label["z_mm"]["top"], label["z_mm"]["bottom"]],
    )
    marked = np.interp([band["y"] + band["height"], band["y"]], rows, bounds_mm)
    assert marked == pytest.approx(list(label["parts"]["heart"]["z_mm"].values()), abs=2)

    z_mm = read_slice_positions(wait_for_download(page, get_button(page, "Download the heart only").click))
    assert z_mm[0] - 10 <= demo.LANDMARKS_MM["heart_bottom"] < demo.LANDMARKS_MM["heart_top"] <= z_mm[-1] + 10
    expect(page.locator(".chosen-part")).to_contain_text(f"{len(z_mm)} of {len(datasets)} files.")


def test_invalid_token_keeps_valid_token_and_missing_scope_prompts(page, make_series):
    open_page(page, token="a-wrong-token")
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("That token was not accepted.")
    submit_token(page, READER_TOKEN)
    page.get_by_role("button", name="Token", exact=True).click()
    submit_token(page, "another-wrong-token")
    expect(dialog).to_contain_text("That token was not accepted. The earlier one stays in use.")
    get_button(dialog, "Cancel").click()

    methods = set()
    page.on("request", lambda request: methods.add(request.method))
    upload_file(page, "notes.txt", b"no scan")
    expect(dialog).to_contain_text("This needs a token with the write scope.")
    assert methods == {"GET"}
    get_button(dialog, "Cancel").click()
    expect(page.get_by_role("alert")).to_have_text(re.compile("Nothing was uploaded.*write scope"))

    page.evaluate("sessionStorage.setItem('bodyrange-token', 'revoked-since')")
    upload_file(page, "notes.txt", b"no scan")
    expect(dialog).to_contain_text("Your token is no longer accepted.")
    submit_token(page, ADMIN_TOKEN)
    expect(page.get_by_role("alert").first).to_contain_text("The job failed.")


def test_uncertainty_and_errors_are_shown_despite_failed_poll(page, make_series):
    noise = make_series("pelvis", every=4)
    for seed, dataset in enumerate(noise):
        dataset.PixelData = np.random.default_rng(seed).permutation(dataset.pixel_array.ravel()).tobytes()
    open_page(page)
    page.route("**/v1/jobs/*", lambda route: route.abort(), times=1)
    upload_file(page, f"{MARKUP}.txt", b"no scan")
    expect(page.get_by_role("alert")).to_have_text(re.compile("The job failed. No .*series.* could be found"))
    expect(page.get_by_role("status")).to_contain_text(MARKUP)
    upload_file(page, "pet.zip", builders.make_zip(make_series("pelvis", every=30, Modality="PT")))
    expect(page.locator(".card")).to_contain_text(re.compile(r"cannot be labelled\..*PET"))
    upload_file(page, "noise.zip", builders.make_zip(noise))
    expect(page.locator(".card").first).to_contain_text("This is only a best guess.")
    expect(get_button(page, "Download all slices")).to_be_visible()
    expect(page.locator(".outline")).to_have_count(0)


def test_upload_with_conflicting_uids_reveals_no_other_patient_data(page, upload_series, make_series):
    datasets = make_series("chest", every=4, PatientID="FIRST")
    upload_series(datasets)
    uids = {keyword: datasets[0].get(keyword) for keyword in ("StudyInstanceUID", "SeriesInstanceUID")}
    open_page(page)
    upload_file(
        page, "second.zip", builders.make_zip(make_series("pelvis", every=4, PatientID="SECOND", **uids))
    )
    card = page.locator(".card")
    expect(card).to_contain_text(re.compile("Pelvis.*SECOND.*This scan is not in the archive."))
    expect(card).not_to_contain_text("FIRST")
    expect(card.locator("img, button")).to_have_count(0)


def test_second_upload_shows_combined_label_and_updates_first_card(page, make_series):
    datasets = make_series("chest", every=2)
    open_page(page)
    upload_file(page, "lower.zip", builders.make_zip(datasets[:15]))
    expect(get_button(page, "Download all slices")).to_be_visible()
    upload_file(page, "upper.zip", builders.make_zip(datasets[15:]))
    expected_text = (
        f"This upload had {len(datasets) - 15} images. The label below is of {len(datasets)} images."
    )
    expect(page.locator(".job").first).to_contain_text(expected_text)
    first = page.locator(".job").last
    get_button(first, "Download all slices").click()
    expect(first).to_contain_text(re.compile(f"Images{len(datasets)}.*This label has changed."))


def test_download_buttons_match_available_instances(page, upload_series, service, make_series):
    coronal = upload_series(builders.make_reformats(make_series("chest"), stride=4))
    open_page(page, f"series?uid={coronal['series_uid']}&part=heart")
    expect(page.locator(".chosen-part")).to_contain_text("Every coronal image shows it.")
    page.route("**/dicom?*", lambda route: route.abort())
    get_button(page, "Download all slices").click()
    expect(page.get_by_role("alert")).to_contain_text("The download failed. The service did not answer.")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    page.route("**/subset?*", lambda route: route.abort(), times=1)
    get_button(page, "Liver").click()
    expect(page.locator(".chosen-part")).to_have_text(re.compile("^No download can be offered."))

    job = service.label(builders.make_zip(make_series("chest", every=4)))
    service.http.delete(f"/v1/jobs/{job['id']}").raise_for_status()
    page.goto(f"/#series?uid={job['series'][0]['series_uid']}")
    expect(page.locator(".chosen-part")).to_contain_text("No images of this series are kept")
    expect(get_button(page, "Download")).to_have_count(0)
    expect(page.locator(".card")).to_contain_text("have expired or were deleted")


def test_cancelled_upload_warns_that_it_may_have_arrived(page):
    open_page(page)
    intercepted = []
    page.route("**/v1/jobs", lambda route: intercepted.append(route))
    upload_file(page, "notes.txt", b"no scan")
    get_button(page, "Cancel").click()
    expect(page.locator(".job")).to_contain_text(re.compile("You stopped the upload.*may have arrived"))

    with page.expect_request("**/v1/jobs"):
        upload_file(page, "other.txt", b"no scan")
    dialog_types = []
    page.on("dialog", lambda dialog: (dialog_types.append(dialog.type), dialog.accept()))
    page.reload()
    expect(page.locator(".job")).to_contain_text(re.compile("other.txt.*A reload interrupted this upload."))
    assert dialog_types == ["beforeunload"]
    page.unroute_all(behavior="ignoreErrors")


def test_volumes_show_their_directories_and_deletion_is_no_failure(page, service, demo_nifti, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "scans.zip", "w") as archive:
        for directory in ("patient_A", "patient_B"):
            archive.write(demo_nifti, f"{directory}/{demo_nifti.name}")
    open_page(page)
    upload_file(page, path.name, path.read_bytes())
    expect(page.locator(".identity")).to_have_text([re.compile("patient_A/"), re.compile("patient_B/")])
    for uid in page.locator(".card > header .uid").all_text_contents():
        service.http.delete(f"/v1/series/{uid}").raise_for_status()
    page.reload()
    expect(page.locator(".job")).to_contain_text("The series of this upload have been deleted.")


def test_docs_page_lists_every_path_without_external_requests(page, service):
    page.goto("/docs")
    expect(page.get_by_text("Submit Job")).to_be_visible()
    listed_paths = {
        element.get_attribute("data-path") for element in page.locator(".opblock-summary-path").all()
    }
    assert listed_paths == service.http.get("/openapi.json").json()["paths"].keys()
