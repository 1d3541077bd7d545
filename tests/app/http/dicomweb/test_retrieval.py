"""QIDO-RS and WADO-RS through an unmodified dicomweb-client, from the local store and from Orthanc."""

import io
import zipfile
from dataclasses import dataclass
from xml.etree import ElementTree

import pydicom
import pytest
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames

from bodyrange.app import demo
from bodyrange.io.dicom_json import get_json_key, get_json_value
from bodyrange.io.transcoding import strip_file_meta
from bodyrange.pacs.multipart import read_parts
from tests import builders
from tests.app.http.dicomweb.clients import build_path, create_client, get_uids, get_z_mm

AS_STORED = (("application/dicom", "*"),)


def encode_data_set(dataset):
    return b"".join(strip_file_meta(iter([builders.to_bytes(dataset)])))


@pytest.fixture(scope="module", params=["store", "PACS"])
def add_instances(request, proxy, orthanc):
    def add_to_source(datasets):
        if request.param == "PACS":
            orthanc.store_files(map(builders.to_bytes, datasets))
        else:
            create_client(proxy).store_instances(datasets)
        return datasets

    return add_to_source


@dataclass
class Study:
    chest: list[Dataset]
    pelvis: list[Dataset]
    other: list[Dataset]
    """PET, which cannot be located."""
    heart: list[Dataset]
    """The instances of ``chest`` within the heart's labelled range."""


@pytest.fixture(scope="module")
def study(proxy, add_instances, make_series):
    tags = {
        "StudyInstanceUID": uid.generate_uid(),
        "PatientID": uid.generate_uid()[-12:],
        "BodyPartExamined": "",
    }
    chest = add_instances(make_series("chest", 2, SeriesDescription="Thorax", **tags))
    pelvis = add_instances(make_series("pelvis", 2, **tags))
    other = add_instances(make_series("chest", 20, Modality="PT", **tags))
    (row,) = create_client(proxy, "heart").search_for_studies(search_filters={"PatientID": tags["PatientID"]})
    assert get_json_value(row, "NumberOfStudyRelatedInstances") == len(chest + pelvis + other)
    label = f"/v1/series/{chest[0].SeriesInstanceUID}"
    assert proxy.http.get(label).status_code == 404, "a search for studies labels nothing"
    create_client(proxy, "heart").search_for_series(tags["StudyInstanceUID"])
    z_mm = proxy.http.get(label).json()["parts"]["heart"]["z_mm"]
    return Study(
        chest,
        pelvis,
        other,
        [dataset for dataset in chest if z_mm["bottom"] <= get_z_mm(dataset) <= z_mm["top"]],
    )


def test_retrieve_part_returns_enriched_slices_with_unchanged_pixels(proxy, study):
    served = create_client(proxy, "heart").retrieve_series(*get_uids(study.chest[0])[:2])
    assert [(get_uids(dataset), dataset.PixelData) for dataset in served] == [
        (get_uids(dataset), dataset.PixelData) for dataset in study.heart
    ]
    assert (
        get_z_mm(served[0])
        < demo.LANDMARKS_MM["heart_bottom"] + 20
        < demo.LANDMARKS_MM["heart_top"] - 20
        < get_z_mm(served[-1])
    )
    assert len(served) < len(study.chest)
    description = f"Thorax [heart only, {len(served)} of {len(study.chest)}]"
    assert {dataset.SeriesDescription for dataset in served} == {description}
    assert all(dataset.BodyPartExamined and dataset.AnatomicRegionSequence for dataset in served)


def test_retrieve_complete_series_is_enriched_without_description_suffix(proxy, study):
    served = list(create_client(proxy).iter_series(*get_uids(study.chest[0])[:2]))
    assert list(map(get_uids, served)) == list(map(get_uids, study.chest))
    assert all(dataset.BodyPartExamined and dataset.SeriesDescription == "Thorax" for dataset in served)


def test_search_and_metadata_match_retrieved_instances(proxy, study):
    heart, (study_uid, series_uid, _) = create_client(proxy, "heart"), get_uids(study.chest[0])
    served = heart.retrieve_series(study_uid, series_uid)
    rows = {get_json_value(row, "SeriesInstanceUID"): row for row in heart.search_for_series(study_uid)}
    assert {name: get_json_value(row, "NumberOfSeriesRelatedInstances") for name, row in rows.items()} == {
        series_uid: len(served),
        study.other[0].SeriesInstanceUID: len(study.other),
    }
    assert get_json_value(rows[series_uid], "RetrieveURL").endswith(build_path(served[0], "heart"))
    for keyword in ("SeriesDescription", "BodyPartExamined"):
        assert get_json_value(rows[series_uid], keyword) == served[0].get(keyword)
    cross_study_rows = heart.search_for_series(
        search_filters={"PatientID": served[0].PatientID, "Modality": "CT"}
    )
    assert [get_json_value(row, "NumberOfSeriesRelatedInstances") for row in cross_study_rows] == [
        len(served)
    ]
    truncated = proxy.http.get(
        build_path(served[0], "heart") + "/instances", params={"limit": len(served) - 1}
    )
    assert "additional results" in truncated.headers["Warning"]
    paged = heart.search_for_instances(study_uid, series_uid, limit=5, get_remaining=True)
    assert sorted(get_json_value(row, "SOPInstanceUID") for row in paged) == sorted(
        dataset.SOPInstanceUID for dataset in served
    )
    for metadata, instance in zip(heart.retrieve_series_metadata(study_uid, series_uid), served, strict=True):
        described = Dataset.from_json(metadata, lambda _: b"")
        for tag in instance.keys() - {0x00080005, 0x7FE00010}:
            assert described[tag] == instance[tag]
    for list_all in (heart.search_for_instances, heart.retrieve_study_metadata, heart.retrieve_study):
        assert len(list_all(study_uid)) == len(served) + len(study.other)


def test_search_under_part_lists_and_counts_only_retrievable_series(proxy, add_instances, make_series):
    def add_to_study(datasets):
        for dataset in datasets:
            dataset.StudyInstanceUID, dataset.PatientID = study_uid, study_uid[-12:]
        return add_instances(datasets)

    def get_study_counts(part):
        rows = create_client(proxy, part).search_for_studies(search_filters={"StudyInstanceUID": study_uid})
        return [
            (
                get_json_value(row, "NumberOfStudyRelatedSeries"),
                get_json_value(row, "NumberOfStudyRelatedInstances"),
            )
            for row in rows
        ]

    study_uid = uid.generate_uid()
    scout = add_to_study(make_series(every=100, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]))
    add_to_study(make_series(every=100, ImageType=["DERIVED", "SECONDARY", "SCREEN SAVE"]))
    add_to_study(make_series(every=100, Modality="SR", SOPClassUID=uid.XRayRadiationDoseSRStorage))
    chest = add_to_study(make_series(every=3))
    assert get_study_counts(None) == get_study_counts("bladder") == [(4, len(chest) + 3)]
    (listed,) = create_client(proxy, "heart").search_for_series(study_uid)
    assert get_json_value(listed, "SeriesInstanceUID") == chest[0].SeriesInstanceUID
    heart = create_client(proxy, "heart").retrieve_study(study_uid)
    assert len(create_client(proxy, "heart").search_for_instances(study_uid)) == len(heart) < len(chest)
    assert (get_study_counts(None), get_study_counts("heart"), get_study_counts("bladder")) == (
        [(4, len(chest) + 3)],
        [(1, len(heart))],
        [],
    )
    assert len(create_client(proxy, "heart").retrieve_series(*get_uids(scout[0])[:2])) == 1
    add_to_study(make_series("pelvis", 3))
    assert len(get_study_counts("bladder")) == 1, "a series without a label may show the part"


def test_instances_outside_part_are_not_found(proxy, study):
    outside = build_path(study.chest[-1], "heart", 3)
    for absent in (build_path(study.pelvis[0], "heart"), outside):
        assert [proxy.http.get(absent + suffix).status_code for suffix in ("", "/metadata")] == [404, 404]
    assert [proxy.http.get(outside + suffix).status_code for suffix in ("/frames/1", "/bulk/7FE00010")] == [
        404,
        404,
    ]
    instance_query = f"/parts/heart/dicomweb/instances?SOPInstanceUID={study.chest[-1].SOPInstanceUID}"
    for search in (build_path(study.pelvis[0], "heart") + "/instances", instance_query):
        response = proxy.http.get(search)
        assert (response.status_code, response.content) == (204, b"")
    assert len(proxy.http.get(instance_query.removeprefix("/parts/heart")).json()) == 1


def test_retrieve_unlocated_series_is_complete_and_unchanged_with_warning(proxy, study):
    assert "unsupported" in proxy.http.get(build_path(study.other[0], "heart")).headers["Warning"]
    served = create_client(proxy, "heart").retrieve_series(*get_uids(study.other[0])[:2])
    assert sorted(map(encode_data_set, served)) == sorted(map(encode_data_set, study.other))
    assert "Warning" not in proxy.http.get(build_path(study.chest[0], "heart")).headers


def test_retrieve_supports_margin_and_coordinate_range(proxy, study):
    def get_positions_mm(part, **parameters):
        rows = proxy.http.get(build_path(study.chest[0], part) + "/metadata", params=parameters).json()
        return [row[get_json_key("ImagePositionPatient")]["Value"][2] for row in rows], rows

    wider, rows = get_positions_mm("heart", margin_mm=30)
    assert wider == get_positions_mm("heart+30mm")[0]
    assert wider[-1] == get_z_mm(study.heart[-1]) + 30
    assert proxy.http.get(rows[-1][get_json_key("PixelData")]["BulkDataURI"]).status_code == 200
    assert 2 < len(get_positions_mm("0.8..0.9")[0]) < 9


def test_retrieve_frames_and_bulk_data_returns_pixel_data(proxy, study):
    heart, instance = create_client(proxy, "heart"), study.heart[1]
    assert heart.retrieve_instance_frames(*get_uids(instance), [1]) == [instance.PixelData]
    link = heart.retrieve_instance_metadata(*get_uids(instance))[get_json_key("PixelData")]["BulkDataURI"]
    assert link == proxy.url + build_path(instance, "heart", 3) + "/bulk/7FE00010"
    assert heart.retrieve_bulkdata(link) == [instance.PixelData]


def test_ohif_requests_succeed(proxy, study):
    first, root = study.heart[0], "/parts/heart/dicomweb"
    listing = "limit=101&offset=0&fuzzymatching=false&includefield=00081030%2C00080060"
    listing += f"&00100020=*{first.PatientID}*"
    (row,) = proxy.http.get(f"{root}/studies?{listing}", headers={"Accept": "application/dicom+json"}).json()
    assert set(row[get_json_key("ModalitiesInStudy")]["Value"]) == {"CT", "PT"}
    series = proxy.http.get(
        f"{root}/studies/{first.StudyInstanceUID}/series?includefield=0008103E%2C00080021"
    )
    assert (series.headers["Content-Type"], len(series.json())) == ("application/dicom+json", 2)
    accept = {"Accept": "multipart/related; type=application/octet-stream; transfer-syntax=*"}
    response = proxy.http.get(build_path(first, "heart", 3) + "/frames/1", headers=accept)
    ((media_type, frame),) = read_parts(response.headers["Content-Type"], [response.content])
    assert (media_type, frame.read()) == (
        "application/octet-stream; transfer-syntax=1.2.840.10008.1.2.1",
        first.PixelData,
    )


def test_retrieve_supports_single_part_and_xml_media_types(proxy, study):
    instance = build_path(first := study.heart[0], "heart", 3)
    single = proxy.http.get(instance, headers={"Accept": "application/dicom"})
    assert pydicom.dcmread(io.BytesIO(single.content)).PixelData == first.PixelData
    frame = proxy.http.get(f"{instance}/frames/1", headers={"Accept": "application/octet-stream"})
    assert frame.content == first.PixelData
    assert f"Content-Location: {proxy.url}{instance}\r\n".encode() in proxy.http.get(instance).content
    response = proxy.http.get(
        f"{instance}/metadata", params={"accept": 'multipart/related; type="application/dicom+xml"'}
    )
    ((_, xml),) = read_parts(response.headers["Content-Type"], [response.content])
    assert ElementTree.parse(xml).find("*[@tag='00080018']/*").text == first.SOPInstanceUID


@pytest.mark.parametrize("part", [None, "heart"])
def test_zip_download_matches_wado_retrieval(proxy, study, part):
    response = proxy.http.get(
        f"/v1/series/{study.chest[0].SeriesInstanceUID}/dicom", params={"part": part} if part else {}
    )
    with zipfile.ZipFile(io.BytesIO(response.content)) as archive:
        files = [pydicom.dcmread(archive.open(name)) for name in archive.namelist()]
    assert files == create_client(proxy, part).retrieve_series(*get_uids(study.chest[0])[:2])
    assert len(files) == len(study.heart if part else study.chest)


def test_invalid_requests_return_expected_status(proxy, study):
    series, instance = build_path(study.heart[0]), build_path(study.heart[0], depth=3)
    jpeg = f'multipart/related; type="application/dicom"; transfer-syntax={uid.JPEGBaseline8Bit}'
    for url, accept, status in [
        (series, jpeg, 406),
        (series, "image/png", 406),
        (f"{series}/metadata", "text/html", 406),
        (f"{instance}/frames/0", "*/*", 400),
        (f"{instance}/frames/2", "*/*", 404),
        (f"{series}/instances/1.2.3", "*/*", 404),
        (f"{series}/instances?limit=many", "*/*", 400),
        ("/dicomweb/studies/1.2.3", "*/*", 404),
        ("/dicomweb/studies/1.2.3/series", "*/*", 204),
        ("/dicomweb/studies/%2E%2E/series", "*/*", 400),
        (build_path(study.heart[0], "stomach"), "*/*", 422),
        (f"/v1/series/{study.pelvis[0].SeriesInstanceUID}/dicom?part=heart", "*/*", 404),
        ("/v1/series/1.2.3/dicom", "*/*", 404),
    ]:
        assert proxy.http.get(url, headers={"Accept": accept}).status_code == status, url


@pytest.mark.parametrize(
    "syntax", [uid.ImplicitVRLittleEndian, uid.JPEG2000Lossless], ids=["implicit", "jpeg2000"]
)
def test_retrieve_transcodes_unless_stored_syntax_is_requested(proxy, add_instances, make_series, syntax):
    datasets = make_series(every=12)
    plain = [dataset.PixelData for dataset in datasets]
    first = add_instances([builders.set_transfer_syntax(dataset, syntax) for dataset in datasets])[0]
    served = sorted(create_client(proxy).retrieve_series(*get_uids(first)[:2]), key=get_z_mm)
    assert [dataset.PixelData for dataset in served] == plain
    assert {dataset.file_meta.TransferSyntaxUID for dataset in served} == {uid.ExplicitVRLittleEndian}
    as_stored = create_client(proxy).retrieve_instance(*get_uids(first), AS_STORED)
    assert (as_stored.PixelData, as_stored.BodyPartExamined) == (first.PixelData, served[0].BodyPartExamined)
    assert as_stored.file_meta.TransferSyntaxUID == (
        syntax if syntax.is_compressed else uid.ExplicitVRLittleEndian
    )
    assert create_client(proxy).retrieve_instance_frames(*get_uids(first), [1]) == plain[:1]
    if syntax.is_compressed:
        frames = create_client(proxy).retrieve_instance_frames(*get_uids(first), [1], ("image/jp2",))
        assert frames == list(generate_frames(first.PixelData, number_of_frames=1))


def test_retrieve_multi_frame_instance_is_complete_and_frames_are_addressable(
    proxy, relay, add_instances, make_series
):
    slices = make_series(every=2)
    (instance,) = add_instances([builders.make_enhanced_ct(slices)])
    assert "multi-frame" in proxy.http.get(build_path(instance, "heart")).headers["Warning"]
    relay.reset()
    frames = create_client(proxy, "heart").retrieve_instance_frames(*get_uids(instance), [9, 2])
    assert (frames, relay.list_retrieved_uids()) == ([slices[8].PixelData, slices[1].PixelData], [])
    assert proxy.http.get(build_path(instance, "heart", 3) + "/frames/99").status_code == 404


def test_stale_label_omits_no_new_instances(proxy, add_instances, make_series):
    torso = make_series("torso", 3)
    add_instances(torso[:12])
    assert proxy.http.get(build_path(torso[0], "lungs")).status_code == 404
    assert proxy.http.get(build_path(torso[1], "pelvis", 3)).status_code == 200
    add_instances(torso[12:])
    assert proxy.http.get(build_path(torso[-9], "lungs", 3)).status_code == 200
    served = create_client(proxy, "lungs").retrieve_series(*get_uids(torso[0])[:2])
    assert served[0].SeriesDescription.endswith(f"{len(served)} of {len(torso)}]")
