"""Query/Retrieve SCP, with DCMTK, Orthanc and pynetdicom as workstations."""

from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import pydicom
import pytest
from pydicom import uid
from pydicom.datadict import keyword_for_tag
from pynetdicom import AE, build_role, evt, sop_class

from bodyrange.pacs.query_levels import SUPPORTED_TAGS
from tests import builders
from tests.fixtures.service import find_free_port, wait_until

FIND, GET, MOVE = (
    getattr(sop_class, f"StudyRootQueryRetrieveInformationModel{name}") for name in ("Find", "Get", "Move")
)
PATIENT = {"PatientID": "QR1", "PatientName": "Müller^Jörg", "SpecificCharacterSet": "ISO_IR 100"}


@pytest.fixture(scope="module")
def ports():
    return {title: find_free_port() for title in ("WS", "OFF")}


@pytest.fixture(scope="module")
def study(make_series):
    """A chest series and a pelvis series of one study."""
    chest = make_series("chest", every=2, **PATIENT)
    pelvis = make_series("pelvis", every=3, StudyInstanceUID=chest[0].StudyInstanceUID, **PATIENT)
    return chest, pelvis


@pytest.fixture(scope="module")
def viewer(make_orthanc):
    """Orthanc as a workstation."""
    with make_orthanc(DicomAet="VIEWER") as running:
        yield running


@pytest.fixture(scope="module")
def service(make_service, dcmtk, ports, viewer, study, make_series, tmp_path_factory):
    peers = [f"{title}@127.0.0.1:{port}" for title, port in (ports | {"VIEWER": viewer.dicom_port}).items()]
    settings = {"dicom_callers": "CT1", "dicom_readers": "WS,VIEWER", "dicom_peers": peers, "quiet_s": 0.2}
    with make_service(queue="threads", dicom_port=find_free_port(), **settings) as running_service:
        running_service.port, (chest, pelvis) = running_service.settings["dicom_port"], study
        stored = [
            builders.set_transfer_syntax(
                builders.copy_instance(item, SOPInstanceUID=item.SOPInstanceUID), uid.JPEGLosslessSV1
            )
            for item in chest[::2]
        ]
        other = make_series("pelvis", every=30, PatientID="QR2", PatientName="Other")
        paths = builders.write_datasets(
            [*stored, *chest[1::2], *pelvis, *other], tmp_path_factory.mktemp("sent")
        )
        assert dcmtk("storescu", running_service.port, *paths, options=["-xs"]).returncode == 0
        yield running_service


def build_key_options(level, **values):
    return [
        argument
        for name, text in {"QueryRetrieveLevel": level, **values}.items()
        for argument in ("-k", f"{name}={text}")
    ]


def get_series_keys(datasets):
    return {
        "StudyInstanceUID": datasets[0].StudyInstanceUID,
        "SeriesInstanceUID": datasets[0].SeriesInstanceUID,
    }


def get_dicomweb_uids(site, datasets, part=None):
    """Return the SOP Instance UIDs that QIDO-RS lists for the series, under ``part`` if given."""
    root = f"/parts/{part}/dicomweb" if part else "/dicomweb"
    response = site.http.get(
        f"{root}/studies/{datasets[0].StudyInstanceUID}/series/{datasets[0].SeriesInstanceUID}/instances"
    )
    return {row["00080018"]["Value"][0] for row in response.json()}


def get_sop_uids(datasets):
    return {item.SOPInstanceUID for item in datasets}


@pytest.fixture
def run_scu(dcmtk, service, ports, tmp_path_factory):
    """Run findscu, getscu or movescu, and read the files that it writes."""

    def run_scu(name, *options, called="BODYRANGE", root="-S"):
        directory = tmp_path_factory.mktemp(name)
        tool_options = {"findscu": ["-X"], "movescu": ["+P", str(ports["WS"]), "-aem", "WS"]}.get(name, [])
        result = dcmtk(
            name,
            service.port,
            options=[root, "-od", directory, *tool_options, *options],
            calling="WS",
            called=called,
        )
        assert result.returncode == 0, result.stderr
        return [pydicom.dcmread(path) for path in sorted(directory.iterdir())]

    return run_scu


@contextmanager
def open_workstation_association(
    site, on_store=lambda event: 0, called="BODYRANGE", calling="WS", syntax=uid.ExplicitVRLittleEndian
):
    entity = AE(calling)
    for model in (FIND, GET, MOVE):
        entity.add_requested_context(model)
    entity.add_requested_context(uid.CTImageStorage, syntax)
    role, handlers = (
        build_role(uid.CTImageStorage, scu_role=True, scp_role=True),
        [(evt.EVT_C_STORE, on_store)],
    )
    association = entity.associate(
        "127.0.0.1", site.port, ae_title=called, ext_neg=[role], evt_handlers=handlers
    )
    yield association
    assert association.is_established
    association.release()


def get_suboperation_counts(status):
    counter_names = ("Remaining", "Completed", "Failed", "Warning")
    return status.Status, *(status.get(f"NumberOf{name}Suboperations") for name in counter_names)


def test_c_find_returns_only_requested_keys(run_scu, study):
    (match,) = run_scu(
        "findscu",
        *build_key_options(
            "STUDY", PatientName="M?ller*", PatientWeight="", NumberOfStudyRelatedInstances=""
        ),
    )
    assert {item.keyword: item.value for item in match} == {
        "SpecificCharacterSet": "ISO_IR 100",
        "QueryRetrieveLevel": "STUDY",
        "RetrieveAETitle": "BODYRANGE",
        "PatientName": "Müller^Jörg",
        "PatientWeight": None,
        "NumberOfStudyRelatedInstances": sum(map(len, study)),
        "StudyInstanceUID": study[0][0].StudyInstanceUID,
    }
    assert run_scu("findscu", *build_key_options("STUDY", StudyDate="18000101-18001231")) == []
    assert sorted(
        item.PatientID for item in run_scu("findscu", *build_key_options("PATIENT"), root="-P")
    ) == ["QR1", "QR2"]


def test_c_find_with_part_ae_title_returns_only_that_part(run_scu, service, study):
    chest, _ = study
    identifier = build_key_options(
        "SERIES",
        StudyInstanceUID=chest[0].StudyInstanceUID,
        SeriesDescription="",
        NumberOfSeriesRelatedInstances="",
    )
    assert len(run_scu("findscu", *identifier)) == 2
    (series,) = run_scu("findscu", *identifier, called="BR_HEART")
    heart = get_dicomweb_uids(service, chest, "heart")
    assert 0 < len(heart) < len(chest) and series.NumberOfSeriesRelatedInstances == len(heart)
    assert series.RetrieveAETitle == "BR_HEART" and "[heart only" in series.SeriesDescription
    assert (
        get_sop_uids(
            run_scu("findscu", *build_key_options("IMAGE", **get_series_keys(chest)), called="BR_HEART")
        )
        == heart
    )


@pytest.mark.parametrize("name", ["getscu", "movescu"])
def test_retrieve_at_each_level_returns_enriched_instances(run_scu, service, study, name):
    chest, pelvis = study
    pixels = {item.SOPInstanceUID: item.PixelData for item in chest + pelvis}
    retrieved = run_scu(name, *build_key_options("STUDY", StudyInstanceUID=chest[0].StudyInstanceUID))
    assert {item.SOPInstanceUID: item.PixelData for item in retrieved} == pixels
    assert {item.BodyPartExamined for item in retrieved} == {"CHEST", "PELVIS"}
    assert get_sop_uids(
        run_scu(name, *build_key_options("PATIENT", PatientID="QR1"), root="-P", called="BR_HEART")
    ) == get_dicomweb_uids(service, chest, "heart")
    assert get_sop_uids(
        run_scu(name, *build_key_options("SERIES", **get_series_keys(chest)), called="br_t7")
    ) == get_dicomweb_uids(service, chest, "T7")
    image_keys = build_key_options(
        "IMAGE", **get_series_keys(chest), SOPInstanceUID="\\".join([*get_sop_uids(chest[:2]), "1.2.3"])
    )
    assert get_sop_uids(run_scu(name, *image_keys)) == get_sop_uids(chest[:2])
    assert (
        run_scu(name, *image_keys, called="BR_HEART")
        == run_scu(name, *build_key_options("SERIES", **get_series_keys(pelvis)), called="BR_HEART")
        == []
    )
    entries = service.http.get("/v1/audit", params={"series_uid": chest[0].SeriesInstanceUID}).json()[
        "entries"
    ]
    audit_entries = {(item["who"], item["action"], item["detail"]) for item in entries}
    part = "T7 to WS" if name == "movescu" else "T7"
    warning = "The numbering of the vertebrae is unsure, so T7 comes with its neighbours."
    assert ("dicom:WS", "retrieve", f"{part} ({warning})") in audit_entries


def test_c_move_keeps_compression_if_destination_accepts_it(run_scu, study):
    moved = run_scu("movescu", "+xa", *build_key_options("SERIES", **get_series_keys(study[0])))
    compressed = [item for item in moved if item.file_meta.TransferSyntaxUID == uid.JPEGLosslessSV1]
    assert (get_sop_uids(moved), get_sop_uids(compressed)) == (
        get_sop_uids(study[0]),
        get_sop_uids(study[0][::2]),
    )


def test_c_get_counts_suboperations_and_lists_failures(service, study):
    pelvis, received = study[1], []

    def on_store(event):
        received.append(event.dataset)
        return {1: 0xA700, 2: 0xB000}.get(len(received), 0)

    with open_workstation_association(service, on_store, syntax=uid.ImplicitVRLittleEndian) as association:
        responses = list(
            association.send_c_get(
                builders.make_item(QueryRetrieveLevel="SERIES", **get_series_keys(pelvis)), GET
            )
        )
    total = len(pelvis)
    assert [get_suboperation_counts(status) for status, _ in responses[:2]] == [
        (0xFF00, total - 1, 0, 1, 0),
        (0xFF00, total - 2, 0, 1, 1),
    ]
    assert get_suboperation_counts(responses[-1][0]) == (0xB000, None, total - 2, 1, 1)
    assert responses[-1][1].FailedSOPInstanceUIDList == received[0].SOPInstanceUID
    assert [item.PixelData for item in received] == [item.PixelData for item in pelvis]


def test_c_get_cancel_keeps_association_usable(service, study):
    chest, received = study[0], []

    def on_store(event):
        received.append(event.request.AffectedSOPInstanceUID)
        if len(received) == 3:
            event.assoc.send_c_cancel(7, query_model=GET)
        return 0

    identifier = builders.make_item(QueryRetrieveLevel="SERIES", **get_series_keys(chest))
    with open_workstation_association(service, on_store) as association:
        *_, (final_status, _) = association.send_c_get(identifier, GET, msg_id=7)
        assert (
            get_suboperation_counts(final_status) == (0xFE00, len(chest) - 3, 3, 0, 0) and len(received) == 3
        )
        association.send_c_cancel(7, query_model=GET)  # Ignored after the final response.
        assert [status.Status for status, _ in association.send_c_find(identifier, FIND)] == [0xFF00, 0]


def test_c_move_cancel_stops_suboperations(service, study, ports):
    chest, received = study[0], []
    with open_workstation_association(service) as association:

        def on_store(event):
            received.append(event.request.MoveOriginatorApplicationEntityTitle)
            if len(received) == 2:
                association.send_c_cancel(7, query_model=MOVE)
                wait_until(association.dul.to_provider_queue.empty, "the C-CANCEL to leave")
            return 0

        entity = AE("WS")
        entity.add_supported_context(uid.CTImageStorage)
        server = entity.start_server(
            ("127.0.0.1", ports["WS"]), False, evt_handlers=[(evt.EVT_C_STORE, on_store)]
        )
        *_, (final_status, _) = association.send_c_move(
            builders.make_item(QueryRetrieveLevel="SERIES", **get_series_keys(chest)), "WS", MOVE, msg_id=7
        )
        server.shutdown()
    assert get_suboperation_counts(final_status) == (
        0xFE00,
        len(chest) - len(received),
        len(received),
        0,
        0,
    ) and set(received) == {"WS"}


@pytest.mark.parametrize(
    ("identifier", "destination", "status"),
    [
        ({"QueryRetrieveLevel": "SERIES"}, "STRANGER", 0xA801),
        ({"QueryRetrieveLevel": "SERIES"}, "OFF", 0xA702),
        ({"QueryRetrieveLevel": "IMAGE"}, "WS", 0xA900),
        ({"QueryRetrieveLevel": "WARD"}, "WS", 0xA900),
        ({"QueryRetrieveLevel": "STUDY", "StudyInstanceUID": ""}, "WS", 0xA900),
    ],
)
def test_c_move_failure_has_status_and_error_comment(service, study, identifier, destination, status):
    with open_workstation_association(service) as association:
        *_, (final_status, _) = association.send_c_move(
            builders.make_item(**get_series_keys(study[1]) | identifier), destination, MOVE
        )
    assert final_status.Status == status and final_status.ErrorComment
    assert final_status.get("NumberOfFailedSuboperations") == (
        len(study[1]) if destination == "OFF" else None
    )


def test_store_and_query_permissions_are_separate(dcmtk, service, make_series):
    identifier = ["-S", *build_key_options("STUDY")]
    assert "No Acceptable Presentation Contexts" in dcmtk("findscu", service.port, options=identifier).stderr
    assert (
        "Calling AE Title Not Recognized"
        in dcmtk("findscu", service.port, options=identifier, called="BR_HEART").stderr
    )
    assert (
        "Called AE Title Not Recognized"
        in dcmtk("findscu", service.port, options=identifier, calling="WS", called="BR_TAIL").stderr
    )
    (image,) = make_series(every=100)
    with open_workstation_association(service) as association:
        assert association.send_c_store(image).Status == 0x0124
    assert service.http.get(f"/dicomweb/studies/{image.StudyInstanceUID}/series").status_code == 204


def test_orthanc_finds_and_moves_part(service, study, viewer):
    chest = study[0]
    viewer.rest.put(
        "/modalities/heart", json={"AET": "BR_HEART", "Host": "127.0.0.1", "Port": service.port}
    ).raise_for_status()
    query = viewer.rest.post(
        "/modalities/heart/query", json={"Level": "Study", "Query": {"PatientID": "QR1"}}
    ).json()
    viewer.rest.post(
        f"{query['Path']}/retrieve", json={"TargetAet": "VIEWER", "Synchronous": True}
    ).raise_for_status()
    assert get_sop_uids(
        pydicom.dcmread(BytesIO(item)) for item in viewer.download_series(chest[0].SeriesInstanceUID)
    ) == get_dicomweb_uids(service, chest, "heart")
    assert len(viewer.rest.get("/series").json()) == 1


def test_c_get_with_missing_file_fails_only_that_instance(dcmtk, service, make_series, tmp_path):
    images = make_series("abdomen", every=9, PatientID="QR1", Modality="MR")
    assert dcmtk("storescu", service.port, *builders.write_datasets(images, tmp_path)).returncode == 0
    missing_uid = images[2].SOPInstanceUID
    next(path for path in service.list_spool_files() if missing_uid.encode() in path.read_bytes()).unlink()
    with open_workstation_association(service) as association:
        *_, (final_status, failed) = association.send_c_get(
            builders.make_item(QueryRetrieveLevel="SERIES", **get_series_keys(images)), GET
        )
    assert (get_suboperation_counts(final_status), failed.FailedSOPInstanceUIDList) == (
        (0xB000, None, len(images) - 1, 1, 0),
        missing_uid,
    )
    assert service.http.delete(f"/v1/series/{images[0].SeriesInstanceUID}").is_success


def test_c_get_part_of_unsupported_series_sends_all_with_warning(dcmtk, service, make_series, tmp_path):
    images = make_series("abdomen", every=30, PatientID="QR1", Modality="PT")
    assert dcmtk("storescu", service.port, *builders.write_datasets(images, tmp_path)).returncode == 0
    with open_workstation_association(service, called="BR_HEART") as association:
        *_, (final_status, _) = association.send_c_get(
            builders.make_item(QueryRetrieveLevel="SERIES", **get_series_keys(images)), GET
        )
    warning, series_uid = "The series is unsupported, so all of it is returned.", images[0].SeriesInstanceUID
    assert (get_suboperation_counts(final_status), final_status.ErrorComment) == (
        (0, None, len(images), 0, 0),
        warning,
    )
    assert f"'WS' asked BR_HEART for series {series_uid}. {warning}" in service.read_log()
    entries = service.http.get("/v1/audit", params={"series_uid": series_uid}).json()["entries"]
    assert f"heart ({warning})" in [item["detail"] for item in entries]
    assert service.http.delete(f"/v1/series/{series_uid}").is_success


def test_conformance_statement_lists_supported_keys():
    page = (Path(__file__).parents[3] / "docs/reference/conformance.md").read_text()
    keywords = {keyword_for_tag(int(tag, 16)) for tag in SUPPORTED_TAGS["studies"] | SUPPORTED_TAGS["series"]}
    assert {keyword for keyword in keywords if keyword not in page} == {
        "SpecificCharacterSet",
        "TimezoneOffsetFromUTC",
    }
