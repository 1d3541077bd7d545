"""User actions and locators for the web page."""

import zipfile

import pydicom
import pytest
from playwright.sync_api import expect

ADMIN_TOKEN, READER_TOKEN = "admin-secret-0123456789", "reader-secret-0123456789"
MARKUP = "<img src=x>"
PHONE_VIEWPORT = {"width": 360, "height": 700}


def open_page(page, fragment="", token=ADMIN_TOKEN):
    page.goto(f"/#{fragment}")
    submit_token(page, token)


def submit_token(page, token):
    page.get_by_role("textbox", name="Token").fill(token)
    page.keyboard.press("Enter")


def get_button(parent, name):
    return parent.get_by_role("button", name=name)


def choose_dialog_button(page, name):
    """Click button ``name`` in the open dialog."""
    page.get_by_role("dialog").get_by_role("button", name=name, exact=True).click()


def upload_file(page, name, data):
    file = {"name": name, "mimeType": "application/octet-stream", "buffer": data}
    page.locator("input[multiple]").set_input_files(file)


def wait_for_download(page, action):
    with page.expect_download() as download:
        action()
    return download.value.path()


def read_slice_positions(path):
    with zipfile.ZipFile(path) as archive:
        datasets = [pydicom.dcmread(archive.open(name)) for name in archive.namelist()]
    return sorted(float(dataset.ImagePositionPatient[2]) for dataset in datasets)


def move_focus_to(page, control):
    expect(control).to_be_visible()
    for _ in range(60):
        if control.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail("the Tab key never reaches it")


def get_preview_box(parent):
    image = parent.locator(".frame img")
    expect(image).to_be_visible()
    return image.bounding_box()


def has_horizontal_overflow(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")
