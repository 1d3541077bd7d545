"""Statistics, search by study, CSV options and query validation over HTTP."""

import pytest

from bodyrange.labels.schema import BodyPart, Label, PartInView, Range, SeriesFacts
from tests.archive.test_search import save_labels


@pytest.fixture(scope="module")
def http(make_service):
    def make_label(number, station, stated, agrees):
        return Label(
            study_uid=f"2.{number // 2}",
            series_uid=f"1.{number}",
            accession=f"00{number}",
            status="located",
            z_mm=Range(bottom=0, top=300),
            body_part=BodyPart(found="CHEST", stated=stated, agrees=agrees),
            parts={"lungs": PartInView(coverage="complete", z_mm=Range(bottom=0, top=300))},
            landmarks={"lung_bottom": 10 * number, "lung_top": 280},
            series=SeriesFacts(station=station, thickness_mm=5 - number),
        )

    with make_service(queue="threads", workers=0) as service:
        with service.open_store() as store:
            save_labels(
                store,
                make_label(1, "CT1", "CHEST", True),
                make_label(2, "CT1", "HEAD", False),
                make_label(3, "Süd", None, None),
            )
        yield service.http


def test_statistics_in_json_and_csv(http):
    counts = {"series": 2, "studies": 2, "located": 2, "tag_right": 1, "tag_wrong": 1, "tag_empty": 0}
    groups = http.get("/v1/statistics?group_by=station&group_by=protocol").json()["groups"]
    assert len(groups) == 2 and groups[0] == {"station": "CT1", "protocol": None, **counts}
    table = http.get("/v1/statistics?group_by=station&part=lungs&columns=station,median_over_bottom_mm")
    assert table.text == "station,median_over_bottom_mm\r\nCT1,15.0\r\nSüd,30.0\r\n"


def test_search_has_total_on_every_page(http):
    first = http.get("/v1/series?limit=1&station=CT1&station=CT2").json()
    assert (first["total"], http.get(first["next"]).json()["total"]) == (2, 2)
    assert http.get("/v1/series?not_station=CT1").json()["total"] == 1
    assert http.get("/v1/series?total=false").json()["total"] is None


def test_study_search_pages(http):
    first = http.get("/v1/studies?part=lungs&limit=1").json()
    second = http.get(first["next"]).json()
    assert [study["best"]["series_uid"] for study in first["studies"] + second["studies"]] == ["1.3", "1.1"]
    assert second["next"] is None


def test_correction_list_is_csv_by_default(http):
    assert http.get("/v1/tags/corrections").text.splitlines() == [
        "study_uid,series_uid,accession,stated,proposed,code,code_meaning,in_view",
        "2.1,1.3,003,,CHEST,816094009,Chest,",
        "2.1,1.2,002,HEAD,CHEST,816094009,Chest,",
    ]
    assert len(http.get("/v1/tags/corrections?agrees=false&format=json").json()["series"]) == 1


def test_csv_for_excel(http):
    table = http.get(
        "/v1/series?stated=none&excel=true&semicolons=true&columns=accession,station,thickness_mm"
    )
    assert table.content.decode() == '\ufeffaccession;station;thickness_mm\r\n"=""003""";Süd;2,0\r\n'


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/v1/audit?serie=1", "no query parameter 'serie'. Use who, action,"),
        ("/v1/routes?nme=1", "no query parameter 'nme'"),
        ("/v1/series?staton=CT1", "station, image_type"),
        ("/v1/series/1.1/subset?part=lungs&part=liver", "part takes one value, but has 2"),
        ("/v1/statistics?group_by=scanner", "'station', 'manufacturer'"),
        ("/v1/statistics?over_ranging=nose", "Name one of"),
        ("/v1/series?columns=staton", "Valid columns include station"),
    ],
)
def test_invalid_query_is_refused_with_valid_choices(http, path, message):
    response = http.get(path)
    assert response.status_code in (400, 422) and message in response.json()["detail"]
