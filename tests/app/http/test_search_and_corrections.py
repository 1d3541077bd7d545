"""Search, previews, corrections and the site's bank, on one real service with an RQ worker."""

import csv
import io
import zipfile

import pydicom
import pytest
from PIL import Image

from bodyrange.app import demo
from tests import builders


@pytest.fixture
def http(service):
    """The service's HTTP client. All series are deleted after each test."""
    yield service.http
    for label in service.http.get("/v1/series").json()["series"]:
        service.http.delete(f"/v1/series/{label['series_uid']}").raise_for_status()


@pytest.fixture
def upload_series(service, http):
    return lambda datasets: service.label(builders.make_zip(datasets))["series"][0]


def search_series_uids(http, **query):
    page = http.get("/v1/series", params=query).raise_for_status().json()
    return [label["series_uid"] for label in page["series"]]


def put_correction(http, uid, **landmarks):
    return http.put(f"/v1/series/{uid}/correction", json={"landmarks": landmarks})


def add_prototype(http, uid, **landmarks):
    put_correction(http, uid, **landmarks).raise_for_status()
    http.put(f"/v1/prototypes/{uid}").raise_for_status()


@pytest.mark.filterwarnings("ignore:Invalid value for VR CS")
def test_search_filters_paginates_and_exports_csv(http, upload_series, make_series):
    chest = upload_series(make_series("chest", BodyPartExamined="CHEST"))["series_uid"]
    pelvis = upload_series(make_series("pelvis", BodyPartExamined="HEAD"))["series_uid"]
    other = upload_series(make_series("pelvis", every=9, Modality="PT", BodyPartExamined="=1+1"))
    assert (
        search_series_uids(http, part="heart", coverage="complete")
        == search_series_uids(http, part="0.7..0.8")
        == [chest]
    )
    assert search_series_uids(http, agrees=False) == [pelvis]
    assert (
        search_series_uids(http, status="unsupported")
        == search_series_uids(http, study_uid=other["study_uid"])
        == [other["series_uid"]]
    )

    first = http.get("/v1/series?limit=2")
    last = http.get(first.links["next"]["url"]).json()
    assert first.json()["next"] == first.links["next"]["url"]
    assert ([label["series_uid"] for label in last["series"]], last["next"]) == ([chest], None)

    rows = list(csv.DictReader(io.StringIO(http.get("/v1/series?format=csv").text)))
    assert [row["stated"] for row in rows] == ["'=1+1", "HEAD", "CHEST"]
    assert len(http.get("/v1/series?limit=1", headers={"Accept": "text/csv"}).text.splitlines()) == 2


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("part=stomach", "not a part"),
        ("coverage=complete", "requires the filter part"),
        ("prat=heart", "prat"),
        ("limit=0", "limit"),
    ],
)
def test_search_invalid_query_is_rejected(http, query, cause):
    response = http.get(f"/v1/series?{query}")
    assert response.is_client_error
    assert cause in response.json()["detail"]


def test_preview_survives_upload_deletion_but_not_series_deletion(service, http, make_series):
    job = service.label(builders.make_zip(make_series("chest")))
    path = f"/v1/series/{job['series'][0]['series_uid']}"
    http.delete(f"/v1/jobs/{job['id']}").raise_for_status()
    assert http.get(f"{path}/dicom").status_code == 410
    drawn, plain = (Image.open(io.BytesIO(http.get(f"{path}/preview.png?plain={p}").content)) for p in (0, 1))
    assert drawn.width > plain.width > 300
    http.delete(path)
    assert http.get(f"{path}/preview.png").status_code == 404


def test_correction_applies_everywhere_survives_relabelling_and_is_reversible(
    http, upload_series, make_series
):
    datasets = make_series("chest")
    estimate = upload_series(datasets)
    uid = estimate["series_uid"]
    label = put_correction(http, uid, symphysis_top=400).json()
    assert (label["corrected"], label["landmarks"]["symphysis_top"]) == (True, 400)
    assert (search_series_uids(http, part="heart"), search_series_uids(http, part="pelvis")) == ([], [uid])

    with zipfile.ZipFile(io.BytesIO(http.get(f"/v1/series/{uid}/dicom?part=pelvis").content)) as archive:
        served = [pydicom.dcmread(archive.open(name)) for name in archive.namelist()]
    assert 0 < len(served) < len(datasets)
    assert {dataset.BodyPartExamined for dataset in served} == {label["body_part"]["found"]} != {"CHEST"}

    relabelled = upload_series(datasets)
    timestamp = {"labelled_at": relabelled["labelled_at"]}
    assert relabelled == http.get(f"/v1/series/{uid}").json() == label | timestamp
    assert http.get(f"/v1/series/{uid}/correction").json() == {"landmarks": {"symphysis_top": 400}}
    assert http.delete(f"/v1/series/{uid}/correction").json() == estimate | timestamp
    assert search_series_uids(http, part="heart") == [uid]
    actions = [entry["action"] for entry in http.get(f"/v1/audit?series_uid={uid}").json()["entries"]]
    assert actions.count("correct") == 2


def test_invalid_correction_changes_nothing(http, upload_series, make_series):
    label = upload_series(make_series("chest"))
    uid = label["series_uid"]
    for landmarks in (
        {},
        {"nose": 400},
        {"carina": "high"},
        {"carina": 1e300},
        {"heart_top": 400, "heart_bottom": 400},
    ):
        assert put_correction(http, uid, **landmarks).status_code == 422, landmarks
    assert http.put(f"/v1/prototypes/{uid}").json()["code"] == "not_corrected"
    assert http.put("/v1/bank", json={"use": "site"}).json()["code"] == "no_prototypes"
    assert http.get(f"/v1/series/{uid}").json() == label


def test_worker_uses_active_bank_after_switch_revert_and_deletion(http, upload_series, make_series):
    shipped = http.get("/v1/bank").json()
    uids = [upload_series(make_series("chest", every=every))["series_uid"] for every in (1, 2)]
    # The site places the carina 60 mm higher than the shipped bank does.
    truth = {"carina": demo.LANDMARKS_MM["carina"] + 60}
    for uid in uids:
        add_prototype(http, uid, **truth)
    before = upload_series(make_series("chest"))
    assert before["bank"] == shipped["id"]

    trial = http.post("/v1/bank/trial").json()
    assert trial["after_mm"] < trial["before_mm"] / 2
    assert http.put("/v1/bank", json={"use": "site", "id": "stale"}).status_code == 409
    bank = http.put("/v1/bank", json={"use": "site", "id": trial["id"]}).json()
    assert bank == {"id": trial["id"], "prototypes": shipped["prototypes"] + 2, "site_prototypes": 2}
    names = [prototype["name"] for prototype in http.get("/v1/prototypes").json()["prototypes"]]
    after = upload_series(make_series("chest"))
    assert (after["bank"], after["corrected"]) == (trial["id"], False)
    assert after["body_coordinates"]["top"] < before["body_coordinates"]["top"] - 0.05

    assert http.put("/v1/bank", json={"use": "shipped"}).json() == shipped
    assert upload_series(make_series("chest"))["bank"] == shipped["id"]
    assert http.put("/v1/bank", json={"use": "site"}).json() == bank

    http.delete(f"/v1/series/{uids[0]}").raise_for_status()
    assert [prototype["name"] for prototype in http.get("/v1/prototypes").json()["prototypes"]] == names[1:]
    assert (
        upload_series(make_series("chest"))["bank"]
        == http.get("/v1/bank").json()["id"]
        not in (trial["id"], shipped["id"])
    )
    http.delete(f"/v1/prototypes/{uids[1]}").raise_for_status()
    assert upload_series(make_series("chest"))["bank"] == shipped["id"]
    assert http.get(f"/v1/series/{uids[1]}").json()["corrected"]


def test_undo_correction_removes_prototype(http, upload_series, make_series):
    uid = upload_series(make_series("chest", every=2))["series_uid"]
    add_prototype(http, uid, carina=450)
    http.delete(f"/v1/series/{uid}/correction").raise_for_status()
    assert http.get("/v1/prototypes").json() == {"prototypes": []}
    details = [entry["detail"] for entry in http.get(f"/v1/audit?series_uid={uid}").json()["entries"]]
    assert details[0].startswith("undone: carina 450.0 -> ") and details[1] == "prototype removed"


def test_correction_with_stale_etag_is_rejected(http, upload_series, make_series):
    path = f"/v1/series/{upload_series(make_series('chest', every=2))['series_uid']}/correction"
    if_match = {"If-Match": http.get(path).headers["ETag"]}
    first = {"landmarks": {"carina": 450}, "runs_off": ["lung_bottom"]}
    saved = http.put(path, json=first, headers=if_match).raise_for_status()
    assert http.put(path, json={"landmarks": {"hyoid": 600}}, headers=if_match).json()["code"] == "conflict"
    assert http.delete(path, headers=if_match).status_code == 409
    assert (http.get(path).json(), http.get(path).headers["ETag"]) == (first, saved.headers["ETag"])
    assert http.put(path, json={"landmarks": {"carina": 455}}).status_code == 200


def test_correction_trial_reports_implausibility_and_saves_nothing(http, upload_series, make_series):
    uid = upload_series(make_series("chest", every=2))["series_uid"]
    correction = {"landmarks": {"carina": 500, "clavicle": 490}}
    outcome = http.post(f"/v1/series/{uid}/correction/trial", json=correction).json()
    assert outcome["label"]["landmarks"]["carina"] == 500
    assert "clavicle would lie 10 mm below carina" in outcome["questions"][0]
    assert not http.get(f"/v1/series/{uid}").json()["corrected"]
