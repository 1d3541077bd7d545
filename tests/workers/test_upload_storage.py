"""Storage of uploaded instances, tested through a running service."""

import gzip
import random
import zipfile
from io import BytesIO

import pydicom
import pytest

from tests import builders
from tests.fixtures.service import wait_until


@pytest.fixture(scope="module")
def service(make_service):
    with make_service(queue="threads") as running:
        yield running


@pytest.fixture
def chest(service, make_series):
    """A series that is deleted after the test, which must leave the spool empty."""
    datasets = make_series(every=6)
    yield datasets
    service.http.delete(f"/v1/series/{datasets[0].SeriesInstanceUID}")
    wait_until(lambda: not service.list_spool_files(), "an empty spool")


@pytest.fixture(params=[zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED], ids=["stored", "deflated"])
def make_zip(request):
    def build_zip(datasets, **others):
        files = {f"scan/{number}.dcm": builders.to_bytes(item) for number, item in enumerate(datasets)}
        return builders.make_zip(files | others, request.param)

    return build_zip


def read_stored_files(service):
    return [path.read_bytes() for path in (service.data_dir / "spool-v1" / "instances").iterdir()]


def retrieve_pixels(service, datasets):
    response = service.http.get(f"/v1/series/{datasets[0].SeriesInstanceUID}/dicom").raise_for_status()
    with zipfile.ZipFile(BytesIO(response.content)) as archive:
        return [pydicom.dcmread(archive.open(name)).PixelData for name in archive.namelist()]


def test_single_series_zip_is_stored_unchanged_and_served(service, chest, make_zip):
    service.label(body := make_zip(chest))
    assert read_stored_files(service) == [body]
    assert retrieve_pixels(service, chest) == [item.PixelData for item in chest]
    last = chest[-1]
    url = f"/dicomweb/studies/{last.StudyInstanceUID}/series/{last.SeriesInstanceUID}/instances"
    assert len(service.http.get(url).json()) == len(chest)
    assert last.PixelData in service.http.get(f"{url}/{last.SOPInstanceUID}/frames/1").content
    [metadata] = service.http.get(f"{url}/{last.SOPInstanceUID}/metadata").json()
    assert metadata["00200013"]["Value"] == [len(chest)]


def test_zip_is_retained_while_any_instance_refers_to_it(service, chest, make_zip):
    service.label(make_zip(chest))
    chest[0].PixelData = chest[1].PixelData
    service.label(make_zip(chest))
    assert retrieve_pixels(service, chest) == [item.PixelData for item in chest]


def test_unrelated_zip_members_are_not_stored(service, chest, make_zip):
    # Random bytes are incompressible, so deflate stores them verbatim.
    unrelated_content = random.Random(0).randbytes(999)
    service.label(body := make_zip(chest, letter=unrelated_content))
    [stored] = read_stored_files(service)
    assert unrelated_content in body and unrelated_content not in stored and b"scan/" not in stored
    assert retrieve_pixels(service, chest) == [item.PixelData for item in chest]


@pytest.mark.parametrize("step_mm", [None, 0.5], ids=["needed for the label", "not needed"])
def test_member_with_wrong_crc_is_not_served(service, chest, make_zip, step_mm):
    for number, dataset in enumerate(chest if step_mm else ()):
        dataset.ImagePositionPatient[2] = number * step_mm
    body = bytearray(make_zip(chest))
    crc = zipfile.ZipFile(BytesIO(body)).getinfo("scan/3.dcm").CRC
    body[body.rindex(crc.to_bytes(4, "little"))] ^= 1
    job = service.label(bytes(body))
    assert [item["file"] for item in job["skipped"]] == ["upload/scan/3.dcm"]
    assert retrieve_pixels(service, chest) == [item.PixelData for item in chest[:3] + chest[4:]]


def test_members_not_servable_in_place_are_extracted(service, chest, make_zip):
    chest[0].add_new("DataSetTrailingPadding", "OB", bytes(17 << 20))
    others = {
        "gzipped": gzip.compress(builders.to_bytes(chest[1])),
        "bare": builders.to_bytes(chest[2])[132:],
    }
    job = service.label(make_zip(chest[:1] + chest[3:], **others))
    assert (job["skipped"], job["series"][0]["warnings"]) == ([], [])
    assert retrieve_pixels(service, chest) == [item.PixelData for item in chest]


def test_same_series_in_different_zip_is_stored_once(service, chest, make_zip):
    service.label(body := make_zip(chest))
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        service.label(builders.make_zip(chest, method))
    assert read_stored_files(service) == [body]


def test_upload_with_keep_false_stores_nothing(service, chest, make_zip):
    [label] = service.label(make_zip(chest), keep="false")["series"]
    assert label["body_part"]["found"] == "CHEST"
    assert service.http.get(f"/v1/series/{label['series_uid']}").status_code == 404
    assert read_stored_files(service) == []


def test_undecodable_second_upload_replaces_neither_label_nor_instances(service, chest):
    for dataset in chest:
        dataset.compress(pydicom.uid.RLELossless, generate_instance_uid=False)
    service.label(builders.make_zip(chest))
    [frame] = pydicom.encaps.generate_frames(chest[4].PixelData, number_of_frames=1)
    chest[4].PixelData = pydicom.encaps.encapsulate([frame[:64].ljust(len(frame), b"\x80")])
    assert "damaged_file" in service.label(builders.make_zip(chest))["series"][0]["warning_codes"]
    path = f"/v1/series/{chest[0].SeriesInstanceUID}"
    with zipfile.ZipFile(BytesIO(service.http.get(f"{path}/dicom").content)) as archive:
        arrays = [pydicom.dcmread(archive.open(name)).pixel_array for name in archive.namelist()]
    assert len(arrays) == len(chest) and service.http.get(path).json()["warnings"] == []
