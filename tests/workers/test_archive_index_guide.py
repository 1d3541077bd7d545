"""Runs docs/guides/archive-index.md, with its own settings, against a real Orthanc."""

import io
import json
import re
import subprocess
import sys
from datetime import date

import pydicom

from tests import builders
from tests.fixtures.service import wait_until
from tests.test_docs import ARCHIVE_INDEX_PAGE, parse_code_blocks


def test_guide_reaches_table_of_wrong_tags_and_corrects_them(
    make_service, make_orthanc, make_series, program, tmp_path
):
    program("curl", "curl")
    (_, setup), (_, table), (_, download), (_, config), (_, recipe) = parse_code_blocks(
        ARCHIVE_INDEX_PAGE.read_text()
    )
    _, export, _, progress, statistics = setup.splitlines()
    settings = {name.lower(): value for name, value in re.findall(r"BODYRANGE_(\w+)=(\S+)", export)}
    chest = {"every": 5, "StationName": "CT1", "ProtocolName": "Thorax"}
    wrong = make_series(BodyPartExamined="HEAD", StudyDate="20200102", **chest)
    with make_orthanc(**json.loads(config)) as orthanc:
        for datasets in (wrong, make_series(BodyPartExamined="CHEST", StudyDate="", **chest)):
            orthanc.store_files(map(builders.to_bytes, datasets))
        orthanc.store_files(map(builders.to_bytes, make_series(every=100, Modality="US")))
        settings |= {
            "pacs_url": settings["pacs_url"].replace("localhost:8042", orthanc.url[7:]),
            "pacs_poll_s": 1,
        }
        with make_service(queue="threads", **settings) as service:

            def run_code(interpreter, code):
                code = code.replace("http://localhost:8000", service.url).replace(
                    "http://localhost:8042", orthanc.url
                )
                options = {"cwd": tmp_path, "capture_output": True, "text": True}
                result = subprocess.run([interpreter, "-c", code], **options)
                assert result.returncode == 0, result.stderr
                return result.stdout

            def is_swept():
                runs = service.http.get("/v1/backfill").json()["runs"]
                return any((run["kind"], run["state"]) == ("sweep", "done") for run in runs)

            wait_until(is_swept, "the first sweep")
            assert '"kind":"poll"' in run_code("bash", progress)
            assert run_code("bash", statistics).splitlines() == table.splitlines()[:2]
            today = f"{date.today():%Y%m%d}"
            later = make_series(
                StudyDate=today, every=5, StationName="CT2", ProtocolName="Abdomen", BodyPartExamined=""
            )
            orthanc.store_files(map(builders.to_bytes, later))
            wait_until(lambda: service.http.get("/v1/series").json()["total"] == 3, "the new study")
            assert run_code("bash", statistics) == table

            run_code("bash", download)
            assert len((tmp_path / "corrections.csv").read_text().splitlines()) == 3
            assert run_code(sys.executable, recipe) == ""
            assert service.http.get("/v1/tags/corrections?format=json").json() == {"series": []}
            assert service.http.get("/v1/statistics").json()["groups"][0]["tag_right"] == 3
        corrected = [
            pydicom.dcmread(io.BytesIO(file)) for file in orthanc.download_series(wrong[0].SeriesInstanceUID)
        ]
    assert {item.SOPInstanceUID: item.PixelData for item in corrected} == {
        item.SOPInstanceUID: item.PixelData for item in wrong
    }
    assert {(item.BodyPartExamined, item.AnatomicRegionSequence[0].CodeValue) for item in corrected} == {
        ("CHEST", "816094009")
    }
