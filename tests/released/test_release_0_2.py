"""Data stored by release 0.2.0 opens without loss. ``0.2.0/make.py`` wrote the fixtures."""

import json
import shutil
import subprocess
from io import BytesIO
from pathlib import Path

import pydicom
import pytest
from typer.testing import CliRunner

from bodyrange.app import demo
from bodyrange.app.cli import app
from bodyrange.io import find_series
from bodyrange.labels.pipeline import label_series
from bodyrange.models.localization.bank import Bank
from tests.app.dimse.test_storage_commitment import Scanner
from tests.fixtures.faulty_pacs import FaultyPacs
from tests.fixtures.service import Service, find_free_port, wait_until
from tests.released.test_release_0_1 import NO_EXPIRY, drop_added_fields, retrieve_instances

FIXTURE_DIRECTORY = Path(__file__).parent / "0.2.0"
SEEDS_AND_SLICES = {"received": (1, 63, 122), "corrected": (2, 35, 85), "deflated": (3, 0, 40)}


def make_original_series(name):
    seed, first_index, last_index = SEEDS_AND_SLICES[name]
    return demo.build_datasets(demo.volume().select_slices(slice(first_index, last_index, 5)), seed=seed)


def get_pixels_by_uid(datasets):
    return {dataset.SOPInstanceUID: dataset.PixelData for dataset in datasets}


@pytest.fixture(params=["sqlite", "postgresql"])
def restore_service(request, program, tmp_path):
    """A function that returns a service, not yet started, on the released data directory and database."""
    shutil.unpack_archive(FIXTURE_DIRECTORY / f"{request.param}.zip", tmp_path)
    database_url = None
    if request.param == "postgresql":
        database_url = request.getfixturevalue("make_postgresql_url")()
        options = ["--set", "ON_ERROR_STOP=1", "--file", tmp_path / "database.sql"]
        subprocess.run([program("psql", "postgresql"), *options, database_url], check=True)

    def create_service(**settings):
        service = Service(tmp_path, queue="threads", database_url=database_url, **NO_EXPIRY | settings)
        service.http.headers["Authorization"] = "Bearer released-admin-secret"
        return service

    return create_service


def test_labels_get_new_header_fields_from_stored_instances(restore_service, tmp_path):
    series_uid = json.loads((tmp_path / "expected.json").read_text())["uids"]["received"]
    with restore_service(workers=0) as service:
        query = {"series_uid": series_uid, "modality": "CT"}
        [label] = wait_until(lambda: service.http.get("/v1/series", params=query).json().get("series"))
    assert label["series"]["pixel_spacing_mm"] == list(make_original_series("received")[0].PixelSpacing)


def test_labels_correction_zips_and_site_bank_are_preserved(restore_service, tmp_path, demo_zip):
    expected = json.loads((tmp_path / "expected.json").read_text())
    with restore_service() as service:
        for path, response in expected["responses"].items():
            assert drop_added_fields(response, service.http.get(path).json()) == response, path
        for name, series_uid in expected["uids"].items():
            retrieved = retrieve_instances(service, series_uid)
            assert get_pixels_by_uid(retrieved) == get_pixels_by_uid(make_original_series(name))
        bank = service.http.get("/v1/bank").json()
        [label] = service.label(demo_zip)["series"]
    assert bank["site_prototypes"] == 1
    assert (label["status"], label["bank"]) == ("located", bank["id"])


def test_outbox_route_backlog_and_commitment_are_delivered(restore_service, make_orthanc, tmp_path):
    received, scanner = make_original_series("received"), Scanner()
    with make_orthanc() as pacs, FaultyPacs() as destination, scanner.listen():
        routes = (FIXTURE_DIRECTORY / "routes.toml").read_text()
        routes_path = tmp_path / "routes.toml"
        routes_path.write_text(routes.replace("dicom://NODULES@127.0.0.1:9", destination.address))
        with restore_service(
            pacs_url=pacs.dicomweb_url,
            forward_to=f"dicom://ORTHANC@127.0.0.1:{pacs.dicom_port}",
            routes=routes_path,
            dicom_port=find_free_port(),
            dicom_callers="CT1",
            dicom_peers=f"CT1@127.0.0.1:{scanner.port}",
            dicom_commitment_wait_s=3e9,
            retry_s=0.2,
        ) as service:
            _, _, committed_uids, failures = scanner.wait_for_report()
            wait_until(lambda: not service.http.get("/v1/outbox?destination=all").json()["series"])
        forwarded = [
            pydicom.dcmread(BytesIO(data)) for data in pacs.download_series(received[0].SeriesInstanceUID)
        ]
    assert get_pixels_by_uid(forwarded) == get_pixels_by_uid(received)
    assert {dataset.BodyPartExamined for dataset in forwarded} == {"CHEST"}
    assert (committed_uids, failures) == (set(get_pixels_by_uid(received)), {})
    routed_z_mm = sorted(dataset.ImagePositionPatient[2] for dataset in destination.stored.values())
    assert routed_z_mm == [355, 380, 405, 430]


@pytest.mark.parametrize(("file_name", "option"), [("labels.csv", "--csv"), ("labels.jsonl", "--json")])
def test_result_table_resumes(file_name, option, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    released_content = (FIXTURE_DIRECTORY / file_name).read_bytes()
    Path(file_name).write_bytes(released_content)
    demo.write_series(Path("scans/first"), make_original_series("received"))
    demo.write_series(Path("scans/second"), make_original_series("corrected"))
    result = CliRunner().invoke(app, ["label", "scans", option, "--out", file_name], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    content = Path(file_name).read_bytes()
    assert content.startswith(released_content)
    [added_row] = content.removeprefix(released_content).splitlines()
    assert b"scans/second" in added_row


def test_bank_format_2_labels(demo_directory):
    [series] = find_series([demo_directory]).series
    label = label_series(series, Bank.load(FIXTURE_DIRECTORY / "bank.npz")).label
    released_label = json.loads((FIXTURE_DIRECTORY / "labels.jsonl").read_text())
    assert (label.bank, label.body_part.found) == (released_label["bank"], "CHESTABDPELVIS")
    assert label.vertebrae["L3"] == pytest.approx((-3, 12, 208), abs=3)
