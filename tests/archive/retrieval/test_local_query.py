"""Query parsing, attribute matching and search of the local store."""

import pytest

from bodyrange.archive.retrieval.local_query import QidoQuery, search_local_store
from bodyrange.errors import BodyrangeError
from bodyrange.io.dicom_json import build_json_attributes, get_json_key, get_json_value
from tests import builders

ROW = build_json_attributes(
    PatientName={"Alphabetic": "Müller^Anna Lena"},
    PatientID="A[1]_%",
    StudyDate="20200315",
    StudyTime="0930",
    ModalitiesInStudy=["CT", "SR"],
    StudyInstanceUID="1.2.3",
    SeriesNumber=3,
    ReferringPhysicianName={"Alphabetic": "Weiß^Taro", "Ideographic": "山田^太郎"},
    StudyDescription="Chest, abdomen",
    AcquisitionDateTime="20200315093000-0500",
    AccessionNumber=[],
    RequestAttributesSequence=[
        build_json_attributes(RequestedProcedureID="x"),
        build_json_attributes(RequestedProcedureID="y"),
    ],
)


def test_search_local_store_at_each_level_returns_matches(any_store, make_series):
    old = make_series(every=30, PatientName="Old^A", StudyDate="20190101", ProtocolName="P", KVP=120)
    report = make_series(
        every=99, Modality="SR", StudyInstanceUID=old[0].StudyInstanceUID, PatientName="Old^A"
    )
    new = make_series(every=30, PatientName="New^B", StudyDate="20240101", KVP=80)
    with any_store.spool.create_receive_directory() as directory:
        any_store.ingestor.ingest_files(builders.write_datasets(old + report + new, directory), "test")

    def run_query(level, *scope, **parameters):
        return list(
            search_local_store(
                any_store.database,
                any_store.spool,
                QidoQuery(level, *scope).add_parameters(parameters.items()),
            )
        )

    def query_values(keyword, *arguments, **parameters):
        return [get_json_value(row, keyword) for row in run_query(*arguments, **parameters)]

    assert query_values("StudyDate", "studies") == ["20240101", "20190101"]
    assert query_values("StudyDate", "studies", StudyDate="-20200101", ModalitiesInStudy="SR") == ["20190101"]
    assert query_values("StudyDate", "studies", PatientName="New*", EthnicGroup="unsupported") == ["20240101"]
    (study,) = run_query("studies", PatientName="old*", includefield="all")
    assert (
        study[get_json_key("ModalitiesInStudy")]["Value"],
        get_json_value(study, "NumberOfStudyRelatedSeries"),
    ) == (
        ["CT", "SR"],
        2,
    )
    assert get_json_key("SeriesInstanceUID") not in study

    assert query_values("NumberOfSeriesRelatedInstances", "series", old[0].StudyInstanceUID) == [
        len(old),
        len(report),
    ]
    assert query_values("ProtocolName", "series", Modality="CT") == [None, None]
    assert query_values("ProtocolName", "series", Modality="CT", includefield="ProtocolName") == [None, "P"]

    assert query_values("SOPInstanceUID", "instances", KVP="80") == [
        dataset.SOPInstanceUID for dataset in new
    ]
    assert query_values("Rows", "instances", SOPInstanceUID=f"1.2,{old[1].SOPInstanceUID}") == [old[1].Rows]
    assert run_query("instances", new[0].StudyInstanceUID, old[0].SeriesInstanceUID) == []


def parse_query(text):
    return QidoQuery("series").add_parameters(item.split("=", 1) for item in text.split("&"))


@pytest.mark.parametrize(
    ("matching", "non_matching"),
    [
        ("PatientID=A[1]_%", "PatientID=a[1]_%"),
        ("00100020=A[?]*", "00100020=A1*"),
        ("PatientName=MÜLLER*", "PatientName=Müller"),
        ("PatientName=len mül&fuzzymatching=true", "PatientName=len mül"),
        ("StudyDate=20200315", "StudyDate=20200314"),
        ("StudyDate=20200301-20200315", "StudyDate=20200316-20200401"),
        ("StudyDate=-20200315", "StudyDate=20200316-"),
        ("StudyTime=093000-10", "StudyTime=093001-"),
        ("ModalitiesInStudy=MR\\SR", "ModalitiesInStudy=MR,PT"),
        ("StudyInstanceUID=1.2,1.2.3", "StudyInstanceUID=1.2"),
        ("0020000d=1.2.3&0020000D=1.2", "0020000d=1.2.3&PatientID=B"),
        ("ReferringPhysicianName=Weiß^Taro=山田^太郎", "ReferringPhysicianName=Weiß^Taro=山本^太郎"),
        ("ReferringPhysicianName==山田*", "ReferringPhysicianName==Weiß*"),
        ("ReferringPhysicianName=WEI?^TARO", "ReferringPhysicianName=WE?^TARO"),
        ("ReferringPhysicianName=WEISS*", "ReferringPhysicianName=WEISSS*"),
        ("StudyDescription=Chest, abdomen", "StudyDescription=Chest"),
        ("AcquisitionDateTime=20200315093000-0500", "AcquisitionDateTime=20200315093000-0400"),
        ("AcquisitionDateTime=2020031514+0000-2020031510-0500", "AcquisitionDateTime=-2020031508-0500"),
        ("AcquisitionDateTime=2019-2020", "AcquisitionDateTime=2021-"),
        ("SeriesNumber=03", "SeriesNumber=30"),
        ("AccessionNumber=&StudyID=*", "AccessionNumber=?*"),
        ("RequestAttributesSequence.RequestedProcedureID=y", "00400275.00401001=z"),
    ],
)
def test_query_matches_only_equal_values(matching, non_matching):
    assert parse_query(matching).matches(ROW)
    assert not parse_query(non_matching).matches(ROW)


@pytest.mark.parametrize(
    "text",
    ["limit=-1", "offset=x", "fuzzymatching=2", "includefield=Nothing", "SeriesNumber=x", "PatientID=\0"],
)
def test_query_invalid_value_raises_bad_query(text):
    with pytest.raises(BodyrangeError) as raised:
        parse_query(text).matches(ROW)
    assert raised.value.code == "bad_query"


def test_to_parameters_omits_paging_and_unknown_parameters():
    query = parse_query("PatientID=7&StudyID=&includefield=00081030,Modality&limit=5&offset=9&colour=red")
    assert query.to_parameters() == {"00100020": "7", "includefield": "00080060,00081030,00200010"}
    assert (query.limit, query.offset, query.ignored_parameters) == (5, 9, ["colour"])
