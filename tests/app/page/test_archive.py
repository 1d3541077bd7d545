"""Finding, comparing and deleting series."""

import csv
import re

import pytest
from playwright.sync_api import expect

from bodyrange.models.terms import TERMS
from tests import builders
from tests.app.page.actions import (
    MARKUP,
    PHONE_VIEWPORT,
    READER_TOKEN,
    choose_dialog_button,
    get_button,
    get_preview_box,
    has_horizontal_overflow,
    open_page,
    wait_for_download,
)


def test_archive_search_pagination_export_and_back_navigation(page, service, make_series):
    tags = {"Modality": "MR", "SeriesDescription": MARKUP, "PatientID": "P-MANY"}
    series_list = [
        make_series("pelvis", every=99, StudyInstanceUID=f"2.25.{n // 7}", **tags) for n in range(13)
    ]
    service.label(builders.make_zip([dataset for datasets in series_list for dataset in datasets]))
    open_page(page, "archive", READER_TOKEN)
    results = page.locator(".results li")

    page.get_by_role("searchbox").fill("p-many")
    page.get_by_role("searchbox").press("Enter")
    expect(page).to_have_url(re.compile("q=p-many"))
    expect(results).to_have_text([re.compile(MARKUP)] * 12)
    expect(page.locator(".study header")).to_have_text([re.compile("P-MANY")] * 2)
    expect(page.get_by_role("searchbox")).to_be_focused()
    page.get_by_role("searchbox").fill("not submitted")
    with wait_for_download(page, get_button(page, "Export CSV").click).open(newline="") as file:
        assert [row["description"] for row in csv.DictReader(file)] == [MARKUP] * 13
    expect(page.get_by_text("13 series")).to_be_visible()
    page.get_by_role("link", name="Older").click()
    expect(results).to_have_count(1)
    page.get_by_role("link", name="Newer").click()
    expect(results).to_have_count(12)
    page.get_by_role("link", name="Older").click()
    expect(results).to_have_count(1)

    results.get_by_role("link").click()
    page.evaluate(
        "token => sessionStorage.setItem('bodyrange-token', token)", service.http.headers["Authorization"][7:]
    )
    get_button(page, "Delete series").click()
    expect(page.get_by_role("dialog")).to_contain_text(
        re.compile("Delete this series.*P-MANY.*No copy in a PACS is known")
    )
    choose_dialog_button(page, "Cancel")
    assert len(service.http.get("/v1/series?q=P-MANY").json()["series"]) == 13
    get_button(page, "Delete series").click()
    choose_dialog_button(page, "Delete")
    expect(page.get_by_text("The series was deleted.")).to_be_visible()
    page.get_by_role("link", name="Back to the results").click()
    expect(page.get_by_role("searchbox")).to_have_value("p-many")
    expect(page.locator(".empty")).to_contain_text("No series is left on this page.")


def test_deep_link_shows_filters_and_readable_errors(page, upload_series, make_series):
    label = upload_series(make_series("pelvis", every=2, BodyPartExamined="HEAD", PatientID="P-LINK"))
    open_page(page, "archive?part=0.05..0.1&agrees=false&patient_id=P-LINK", READER_TOKEN)
    expect(page.get_by_role("combobox", name="Part").locator("option:checked")).to_have_text("0.05 to 0.1")
    expect(page.get_by_label("Exact patient ID")).to_have_value("P-LINK")
    expect(page.locator(".results li")).to_have_text([re.compile(r"HEAD \(not in view\)")])
    page.locator(".results li").get_by_role("link").click()
    expect(get_button(page, "Download 0.05 to 0.1 only")).to_be_visible()

    page.goto("/#series?uid=1.2.3")
    expect(page.get_by_role("alert")).to_have_text(
        re.compile(r"no such series\. It may have been deleted\.$")
    )
    page.goto("/#series?uid=ü")
    expect(page.get_by_role("alert")).to_have_text(re.compile(r"is not valid\.$"))
    names = page.evaluate(
        """async terms => { const { title } = await import("/page/words.js");
        return terms.map(found => title({ status: "located", body_part: { found } })); }""",
        list(TERMS),
    )
    words = {word.strip(",") for term in TERMS.values() for word in term.meaning.lower().split()}
    assert {word.strip(",") for name in names for word in name.lower().split()} <= words | {"to", "whole"}
    assert label["body_part"]["found"] in TERMS


def test_comparison_synchronizes_position_with_prior(page, upload_series, make_series):
    earlier = make_series("torso", every=2, PatientID="P-TWICE", StudyDate="20200101", SeriesDate="20200101")
    for dataset in earlier:
        dataset.ImagePositionPatient[2] -= 1000
    upload_series(earlier)
    later = upload_series(
        make_series("chest", every=2, PatientID="P-TWICE", StudyDate="20240101", SeriesDate="20240101")
    )
    open_page(page, f"series?uid={later['series_uid']}", READER_TOKEN)
    page.get_by_role("link", name="Compare with a prior").click()
    current_panel, prior_panel = (
        page.get_by_role("article", name=name) for name in ("This series", "The prior")
    )
    expect(prior_panel).to_contain_text("2020-01-01")

    def get_positions_mm():
        return [
            float(side.get_by_role("slider").get_attribute("aria-valuenow"))
            for side in (current_panel, prior_panel)
        ]

    get_preview_box(prior_panel)  # A panel has its final width only after its preview has loaded.
    box, before = get_preview_box(current_panel), get_positions_mm()
    page.mouse.click(box["x"] + 50, box["y"] + box["height"] / 4)
    assert get_positions_mm()[0] == pytest.approx(later["z_mm"]["top"] - 290 / 4, abs=4) != before[0]
    assert get_positions_mm()[1] == pytest.approx(get_positions_mm()[0] - 1000, abs=10)
    for _ in range(14):
        prior_panel.get_by_role("slider").press("PageDown")
    expect(current_panel).to_contain_text("This series does not reach that level.")

    for fraction in (0.4, 0.6):  # A text selection left by the first drag would freeze the second.
        page.mouse.move(box["x"] + 50, box["y"] + box["height"] * 0.1)
        page.mouse.down()
        page.mouse.move(box["x"] + 90, box["y"] + box["height"] * fraction, steps=5)
        page.mouse.up()
        assert get_positions_mm()[0] == pytest.approx(later["z_mm"]["top"] - 290 * fraction, abs=4)
    page.set_viewport_size(PHONE_VIEWPORT)
    assert not has_horizontal_overflow(page)

    other = upload_series(make_series("chest", every=8, PatientID="P-ELSE", StudyDate="20200101"))
    page.goto(f"/#compare?uid={later['series_uid']}&to={other['series_uid']}")
    expect(page.get_by_role("alert")).to_contain_text("That series is no prior of this one.")
    page.route(
        "**/priors", lambda route: route.fulfill(json={"series": [], "warnings": [], "has_pacs_error": True})
    )
    page.goto(f"/#compare?uid={later['series_uid']}")
    expect(page.get_by_role("alert")).to_contain_text("The PACS did not answer.")


def test_statistics_bars_open_exactly_their_series(page, service, make_series):
    datasets = []
    for protocol, tag in (("Thorax", "HEAD"), ("THORAX", ""), ("Thorax low dose", ""), ("", "")):
        tags = {"StationName": "CT-STAT", "ProtocolName": protocol, "BodyPartExamined": tag}
        datasets += make_series("chest", every=4, SeriesDate="20240229", **tags)
    service.label(builders.make_zip(datasets))
    open_page(page, "statistics", READER_TOKEN)
    page.get_by_role("link", name="CT-STAT", exact=True).click()
    expect(page.get_by_role("region", name="Totals")).to_contain_text(
        re.compile("Series4.*Wrong tag1.*Empty tag3")
    )
    for caption, series_count in (
        ("CT-STAT: 1 of 4 series with the tag wrong", 1),
        ("Thorax: 1 of 2 series with the tag empty", 1),
        ("Not stated: 1 of 1 series with the tag empty", 1),
        ("2024-02: 3 of 4 series with the tag empty", 3),
    ):
        page.get_by_role("link", name=caption).click()
        expect(page.locator(".results li")).to_have_count(series_count)
        page.go_back()
