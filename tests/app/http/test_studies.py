"""Studies, priors, alignment and the audit trail, on a service that is connected to a real PACS."""

import numpy as np
import pytest
from pydicom.uid import generate_uid
from sqlalchemy import delete, select

from bodyrange.store.tables import Job, SeriesIdentity, SeriesLabel
from tests import builders


@pytest.fixture(scope="module")
def service(make_service, orthanc):
    with make_service(
        queue="threads", pacs_url=orthanc.dicomweb_url, terms="CHESTABDPELVIS=TRUNK,CHEST=THORAX"
    ) as running:
        yield running


@pytest.fixture
def make_scan(make_series, request):
    """A series factory that uses a patient ID unique to the test."""

    def make_patient_series(part="chest", day="20260101", every=3, **tags):
        patient = {
            "PatientID": f"P{abs(hash(request.node.name))}",
            "PatientBirthDate": "19500607",
            "PatientSex": "F",
        }
        return make_series(part, every, StudyDate=day, SeriesDate=day, **patient | tags)

    return make_patient_series


@pytest.fixture
def add_to_pacs(orthanc):
    def add_series(datasets):
        orthanc.store_files(map(builders.to_bytes, datasets))
        return datasets[0].SeriesInstanceUID

    return add_series


def upload_series(service, datasets):
    [label] = service.label(builders.make_zip(datasets))["series"]
    return label["series_uid"]


def get_priors(service, uid):
    return service.http.get(f"/v1/series/{uid}/priors").raise_for_status().json()


def get_series_uids(result):
    return [label["series_uid"] for label in result["series"]]


def test_priors_are_found_in_pacs_and_ranked(service, make_scan, add_to_pacs):
    current = make_scan(day="20260601")
    abdomen = add_to_pacs(make_scan("abdomen", "20260501"))
    thick = add_to_pacs(make_scan(day="20260401", every=6, SliceThickness=30))
    old, recent = add_to_pacs(make_scan(day="20200101")), add_to_pacs(make_scan(day="20260301"))
    add_to_pacs(make_scan("pelvis", "20260101"))
    add_to_pacs([builders.make_localizer(make_scan(day="20260101")[0])])
    add_to_pacs(make_scan(day="20260701"))
    add_to_pacs(make_scan(day="20260601", StudyInstanceUID=current[0].StudyInstanceUID))

    result = get_priors(service, add_to_pacs(current))
    assert (get_series_uids(result), result["warnings"]) == ([recent, old, thick, abdomen], [])
    assert result["series"][0]["overlap"] > 0.95 and 0.2 < result["series"][-1]["overlap"] < 0.5
    assert result["series"][0]["series"]["date"] == "2026-03-01"
    job_count = len(service.http.get("/v1/jobs?limit=1000").json()["jobs"])
    assert get_priors(service, current[0].SeriesInstanceUID) == result
    assert len(service.http.get("/v1/jobs?limit=1000").json()["jobs"]) == job_count


def test_priors_exclude_other_patients(service, make_scan):
    def upload_earlier_series(**tags):
        return upload_series(service, make_scan(day="20250101", every=6, **tags))

    same = [
        upload_earlier_series(PatientName="Married^Since"),
        upload_earlier_series(PatientBirthDate="", PatientSex=""),
    ]
    for other in ({"PatientID": "X"}, {"IssuerOfPatientID": "South"}, {"PatientBirthDate": "19500608"}):
        upload_earlier_series(**other)
    upload_earlier_series(PatientSex="M")
    upload_earlier_series(PatientID=make_scan(every=60)[0].PatientID.lower())
    assert sorted(get_series_uids(get_priors(service, upload_series(service, make_scan(every=6))))) == sorted(
        same
    )

    upload_earlier_series(PatientID="")
    anonymous_result = get_priors(service, upload_series(service, make_scan(every=6, PatientID="")))
    assert anonymous_result["series"] == [] and "no patient ID" in anonymous_result["warnings"][0]


def test_priors_match_patient_id_that_needs_url_escaping(service, make_scan, add_to_pacs):
    def add_series(day, patient_id):
        return add_to_pacs(
            make_scan(day=day, every=6, SpecificCharacterSet="ISO_IR 192", PatientID=patient_id)
        )

    earlier, _ = add_series("20250101", "Mü 7/1"), add_series("20250101", "Ma 7/1")
    assert get_series_uids(get_priors(service, add_series("20260101", "Mü 7/1"))) == [earlier]


def test_priors_of_pacs_series_exclude_uploads(service, make_scan, add_to_pacs):
    uploaded = upload_series(service, make_scan(day="20250101", every=6))
    hospital = add_to_pacs(make_scan(day="20250601", every=6))
    assert get_series_uids(get_priors(service, hospital)) == []
    assert get_series_uids(get_priors(service, upload_series(service, make_scan(every=6)))) == [
        hospital,
        uploaded,
    ]


def test_priors_relabel_series_without_stored_identity(service, make_scan, add_to_pacs):
    earlier, later = add_to_pacs(make_scan(day="20250101", every=6)), add_to_pacs(make_scan(every=6))
    assert get_series_uids(get_priors(service, later)) == [earlier]
    with service.open_store() as store, store.write_session() as session:
        series_ids = select(SeriesLabel.id).where(SeriesLabel.series_uid.in_([earlier, later]))
        session.execute(delete(SeriesIdentity).where(SeriesIdentity.series_id.in_(series_ids)))
        session.execute(delete(Job))
    assert get_series_uids(get_priors(service, later)) == [earlier]


def test_priors_during_pacs_outage_return_local_series_with_warning(service, make_scan, orthanc):
    earlier, later = (
        upload_series(service, make_scan(day="20250101", every=6)),
        upload_series(service, make_scan(every=6)),
    )
    orthanc.stop()
    try:
        result = get_priors(service, later)
    finally:
        orthanc.start()
    assert get_series_uids(result) == [earlier] and "may be missing" in result["warnings"][0]


def test_study_summary_combines_series_and_ranks_them_per_part(service, make_scan):
    study = {"StudyInstanceUID": generate_uid(), "AccessionNumber": "A42"}
    thick = upload_series(service, make_scan(SeriesNumber=2, SliceThickness=5, **study))
    thin = upload_series(service, make_scan(SeriesNumber=3, SliceThickness=1, **study))
    abdomen = upload_series(service, make_scan("abdomen", SeriesNumber=4, SliceThickness=3, **study))
    pelvis = upload_series(service, make_scan("pelvis", SeriesNumber=5, **study))
    scout = upload_series(service, [builders.make_localizer(make_scan(SeriesNumber=1, **study)[0])])
    other_patient = upload_series(service, make_scan(SliceThickness=0.5, PatientID="X", **study))

    result = service.http.get(f"/v1/studies/{study['StudyInstanceUID']}").json()
    assert result["body_part"] == {
        "found": "CHESTABDPELVIS",
        "site_term": "TRUNK",
        "terms": ["CHESTABDPELVIS"],
    }
    assert (get_series_uids(result), result["left_out"]) == (
        [scout, thick, thin, abdomen, pelvis],
        [other_patient],
    )
    assert result["parts"]["heart"]["coverage"] == "complete"
    assert result["parts"]["heart"]["series"][:2] == [thin, thick]
    assert result["parts"]["liver"]["best"] == abdomen and "head" not in result["parts"]
    assert (result["accession"], result["date"]) == ("A42", "2026-01-01")
    assert service.http.get("/v1/studies/1.2.3").json()["code"] == "study_not_found"


def test_site_terms_appear_in_labels_and_tags(service, make_scan):
    datasets = make_scan(every=6, BodyPartExamined="")
    uid = upload_series(service, datasets)
    part = service.http.get(f"/v1/series/{uid}").json()["body_part"]
    assert (part["found"], part["site_term"]) == ("CHEST", "THORAX")
    metadata = service.http.get(
        f"/dicomweb/studies/{datasets[0].StudyInstanceUID}/series/{uid}/metadata"
    ).json()
    assert metadata[0]["00180015"]["Value"] == ["THORAX"]
    tagged = upload_series(service, make_scan("torso", every=6, BodyPartExamined="TRUNK"))
    assert service.http.get(f"/v1/series/{tagged}").json()["body_part"]["agrees"] is True


def test_alignment_works_after_pixels_are_deleted(service, make_scan):
    moved = make_scan("torso", every=1)[31::2]
    for dataset in moved:
        dataset.ImagePositionPatient[2] -= 1000
    jobs = [
        service.label(builders.make_zip(datasets))
        for datasets in (make_scan(every=1), moved, make_scan("pelvis"))
    ]
    chest, torso, pelvis = (job["series"][0]["series_uid"] for job in jobs)
    for job in jobs:
        service.http.delete(f"/v1/jobs/{job['id']}").raise_for_status()

    alignment = service.http.get(f"/v1/series/{chest}/alignment", params={"to": torso}).json()
    source_mm, target_mm = np.array(alignment["mapping"]).T
    assert alignment["direct"] and np.ptp(source_mm) > 250 and (np.diff(source_mm) > 0).all()
    assert target_mm == pytest.approx(source_mm - 1000, abs=2)
    disjoint_response = service.http.get(f"/v1/series/{chest}/alignment", params={"to": pelvis})
    assert (disjoint_response.status_code, disjoint_response.json()["code"]) == (409, "no_overlap")
    assert "first is CHEST, and the second PELVIS" in disjoint_response.json()["detail"]
    assert service.http.get(f"/v1/series/{chest}/alignment?to=1.2.3").json()["code"] == "series_not_found"


def test_audit_trail_records_series_history_without_patient_data(service, make_scan):
    datasets = make_scan(every=6, AccessionNumber="A-SECRET")
    uid, content_type = (
        datasets[0].SeriesInstanceUID,
        'multipart/related; type="application/dicom"; boundary=B',
    )
    for dataset in datasets:
        body = b"--B\r\nContent-Type: application/dicom\r\n\r\n%s\r\n--B--\r\n" % builders.to_bytes(dataset)
        service.http.post(
            "/dicomweb/studies", content=body, headers={"Content-Type": content_type}
        ).raise_for_status()
    get_priors(service, uid)
    bank = service.http.get(f"/v1/series/{uid}").json()["bank"]
    entries = service.http.get("/v1/audit", params={"series_uid": uid}).json()["entries"][::-1]
    assert [(entry["who"], entry["action"]) for entry in entries[:2]] == [
        ("local", "receive"),
        ("bodyrange", "label"),
    ]
    assert bank in entries[1]["detail"]
    for text in (
        service.http.get("/v1/audit?limit=1000").text,
        service.http.get("/metrics").text,
        service.read_log(),
    ):
        assert "A-SECRET" not in text and datasets[0].PatientID not in text


def test_list_jobs_filters_by_state_and_source_and_paginates(service):
    failed = [service.label(b"no scan %d" % number)["id"] for number in range(3)]
    first = service.http.get("/v1/jobs?state=failed&state=cancelled&source=upload&limit=2").json()
    second = service.http.get(first["next"]).json()
    assert [job["id"] for job in first["jobs"] + second["jobs"]] == failed[::-1] and second["next"] is None
    assert first["jobs"][0]["error"]["code"] == "no_series"
    assert not {job["id"] for job in service.http.get("/v1/jobs?source=pull").json()["jobs"]} & set(failed)
    assert service.http.get("/v1/jobs?state=lost").status_code == 422
