"""Correcting a label, and adding it to the site's bank."""

import re

import pytest
from playwright.sync_api import expect

from tests import builders
from tests.app.page.actions import (
    PHONE_VIEWPORT,
    choose_dialog_button,
    get_button,
    get_preview_box,
    has_horizontal_overflow,
    move_focus_to,
    open_page,
    read_slice_positions,
    upload_file,
    wait_for_download,
)


@pytest.fixture
def label(page, upload_series, make_series):
    """The label of a chest series that is open in the editor."""
    chest_label = upload_series(make_series("chest", every=2, PatientID="P-EDIT"))
    open_page(page, f"series?uid={chest_label['series_uid']}")
    get_button(page, "Correct landmarks").click()
    get_preview_box(page.locator(".correcting"))
    return chest_label


def get_correction_path(label):
    return f"/v1/series/{label['series_uid']}/correction"


def test_editor_works_by_keyboard_in_phone_viewport(page, make_series):
    page.set_viewport_size(PHONE_VIEWPORT)
    open_page(page)

    def submit_button(name):
        move_focus_to(page, get_button(page, name))
        page.keyboard.press("Enter")

    expect(get_button(page, "Choose files")).to_be_visible()
    upload_file(page, "chest.zip", builders.make_zip(make_series("chest", every=2)))
    submit_button("Heart complete")
    assert read_slice_positions(wait_for_download(page, lambda: submit_button("Download the heart only")))
    assert get_preview_box(page)["width"] > 200 and not has_horizontal_overflow(page)
    get_button(page, "Delete series").focus()
    expect(page.locator(".frame img")).to_be_in_viewport(ratio=0.5)

    submit_button("Correct landmarks")
    carina = page.get_by_role("slider", name="Carina")
    move_focus_to(page, carina)
    z_mm = float(carina.get_attribute("aria-valuenow"))
    for key in ("PageUp", "ArrowDown"):
        page.keyboard.press(key)
    assert float(carina.get_attribute("aria-valuenow")) == pytest.approx(z_mm + 9)
    assert carina.bounding_box()["height"] >= 44 and not has_horizontal_overflow(page)
    submit_button("Clear Carina")
    expect(page.get_by_role("combobox", name="Landmark")).to_be_focused()
    submit_button("It is right")
    submit_button("Save correction")
    expect(page.get_by_text("Corrected", exact=True)).to_be_visible()

    for name in ("Archive", "Statistics", "Bank", "Status"):
        page.get_by_role("link", name=name, exact=True).press("Enter")
        expect(page.get_by_role("heading", name=name, exact=True)).to_be_visible()
        expect(page).to_have_title(f"{name} · bodyrange")
        assert not has_horizontal_overflow(page)


def test_dragged_landmark_can_be_saved_added_to_bank_and_undone(page, service, label):
    pixels_per_mm = get_preview_box(page)["height"] / (label["z_mm"]["top"] - label["z_mm"]["bottom"])
    handle = page.get_by_role("slider", name="Heart top").bounding_box()
    page.mouse.move(handle["x"] + 12, handle["y"] + 4)
    page.mouse.down()
    page.mouse.move(handle["x"] + 40, handle["y"] + 4 + 20 * pixels_per_mm, steps=4)
    page.mouse.up()
    get_button(page, "Save correction").click()
    get_button(page, "Add to the bank").click()
    saved = service.http.get(get_correction_path(label)).json()["landmarks"]
    assert saved == {"heart_top": pytest.approx(label["landmarks"]["heart_top"] - 20, abs=1)}
    expect(page.locator(".actions")).to_contain_text("Prototype The bank in use has not learned it yet.")

    page.get_by_role("link", name="Measure its effect").click()
    expect(page.locator(".prototypes")).to_contain_text("P-EDIT")
    get_button(page, "Measure the error").click()
    expect(page.locator(".figures")).to_have_text(re.compile(r"Located1 of 1.*place[\d.]+ mm.*ends[\d.]+ mm"))
    get_button(page, "Switch to this bank").click()
    expect(page.get_by_text("This site's bank is in use")).to_be_visible()

    page.get_by_role("link", name="P-EDIT").click()
    get_button(page, "Undo correction").click()
    expect(page.get_by_role("dialog")).to_contain_text("It leaves the bank in use at once")
    choose_dialog_button(page, "Undo and remove the prototype")
    expect(page.get_by_text("Corrected", exact=True)).to_have_count(0)
    assert service.http.get("/v1/bank").json()["site_prototypes"] == 0


def test_implausible_correction_prompts_and_impossible_correction_is_rejected(page, service, label):
    def move_landmark_up(name, steps_of_10_mm):
        for _ in range(steps_of_10_mm):
            page.get_by_role("slider", name=name).press("PageUp")

    page.get_by_role("slider", name="Heart top").press("Enter")
    move_landmark_up("Heart bottom", 10)
    get_button(page, "Save correction").click()
    expect(page.get_by_role("alert")).to_have_text(
        re.compile(r"not saved. Heart top would lie .* heart bottom, but")
    )
    get_button(page, "Clear Heart bottom").click()
    move_landmark_up("Carina", 6)
    get_button(page, "Save correction").click()
    expect(page.get_by_role("dialog")).to_contain_text(re.compile(r"Carina would lie \d+ mm above heart top"))
    choose_dialog_button(page, "Save it as it is")
    expect(page.get_by_text("Corrected", exact=True)).to_be_visible()


def test_changes_are_previewed_and_not_discarded_unasked(page, label):
    disc = page.get_by_role("slider", name="T12/L1")
    page.get_by_role("slider", name="Heart top").press("PageDown")
    changes = page.get_by_role("region", name="What saving will change").get_by_role("listitem")
    expect(changes).to_have_text([re.compile("^Heart: z .* → z")])
    get_button(page, "One lower").click()
    expect(changes.first).to_contain_text("Vertebrae:")
    assert float(disc.get_attribute("aria-valuenow")) > label["landmarks"]["t12_l1"] + 15

    for control in (get_button(page, "Cancel"), page.get_by_role("link", name="Archive", exact=True)):
        control.click()
        expect(page.get_by_role("dialog")).to_contain_text("Discard your changes?")
        choose_dialog_button(page, "Cancel")
        expect(page).to_have_url(re.compile("#series"))
        expect(changes.first).to_be_visible()
    get_button(page, "Cancel").click()
    choose_dialog_button(page, "Discard them")
    expect(get_button(page, "Correct landmarks")).to_be_visible()


def test_double_click_removes_one_prototype(page, service, upload_series, make_series):
    for _ in range(2):
        label = upload_series(make_series("chest", every=4))
        correction = {"landmarks": {"carina": label["landmarks"]["carina"]}}
        service.http.put(get_correction_path(label), json=correction).raise_for_status()
        service.http.put(f"/v1/prototypes/{label['series_uid']}").raise_for_status()
    open_page(page, "bank")
    buttons = get_button(page, "Remove")
    buttons.first.click()
    expect(buttons).to_have_count(1)
    buttons.dispatch_event("click", {"detail": 2})
    expect(page.locator(".prototypes a")).to_have_count(1)
    assert len(service.http.get("/v1/prototypes").json()["prototypes"]) == 1
    buttons.click()
    expect(buttons).to_have_count(0)


def test_concurrent_save_conflicts_and_out_of_view_landmark_is_saved(page, service, label):
    page.get_by_role("combobox", name="Landmark").select_option("Heart bottom")
    get_button(page, "It runs off the scan").click()
    concurrent_correction = {"landmarks": {"carina": label["landmarks"]["carina"]}}
    service.http.put(get_correction_path(label), json=concurrent_correction).raise_for_status()
    get_button(page, "Save correction").click()
    expect(page.get_by_role("alert")).to_contain_text(
        "Someone else has corrected this series since you began."
    )
    assert service.http.get(get_correction_path(label)).json() == concurrent_correction

    get_button(page, "Show their correction").click()
    get_button(page, "Correct landmarks").click()
    page.get_by_role("combobox", name="Landmark").select_option("Heart bottom")
    get_button(page, "It runs off the scan").click()
    get_button(page, "Save correction").click()
    expect(get_button(page, "Heart partial")).to_be_visible()
    assert service.http.get(get_correction_path(label)).json() == concurrent_correction | {
        "runs_off": ["heart_bottom"]
    }


def test_boxes_align_with_preview_and_renumbered_vertebra_is_downloadable(page, service, label):
    vertebrae = list(label["vertebrae"])
    old_name, new_name = vertebrae[len(vertebrae) // 2 : len(vertebrae) // 2 + 2]
    get_button(page, "One lower").click()
    expect(page.locator(".editor")).to_contain_text(f"What was {old_name} is now {new_name}")
    expect(page.locator(f'.vertebra[data-part="{old_name}"] span')).to_have_text(new_name)
    get_button(page, "Save correction").click()
    page.get_by_role("combobox", name="Vertebra").select_option(new_name)
    page.get_by_role("combobox", name="Slices").select_option("Its centre")
    [z_mm] = read_slice_positions(
        wait_for_download(page, get_button(page, f"Download the centre of {new_name} only").click)
    )
    assert z_mm == pytest.approx(label["vertebrae"][old_name][2], abs=5)

    response = service.http.get(f"/v1/series/{label['series_uid']}/preview.png?plain=true")
    left, right, front, back = map(float, response.headers["View-Edges-Mm"].split(","))
    preview_box, box = get_preview_box(page), page.locator('.box[data-part="heart"]').first.bounding_box()
    pixels_per_mm, heart = (
        preview_box["width"] / (right - left + back - front),
        label["parts"]["heart"]["box_mm"],
    )
    assert left + (box["x"] - preview_box["x"]) / pixels_per_mm == pytest.approx(heart["x"][0], abs=2)
    assert label["z_mm"]["top"] - (box["y"] - preview_box["y"]) / pixels_per_mm == pytest.approx(
        heart["z"][1], abs=2
    )
