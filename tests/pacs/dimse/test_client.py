"""Search, retrieval and series loading at a DIMSE-only PACS."""

import random
import ssl

import pydicom
import pytest
from pydicom import uid

from bodyrange.errors import BodyrangeError
from bodyrange.io import Limits, find_series
from bodyrange.io.dicom_json import get_json_value
from bodyrange.pacs import PacsClient, ResultsTruncatedError
from bodyrange.pacs.dimse.client import MAX_BATCH_SIZE
from bodyrange.pacs.series_loader import load_pacs_series
from bodyrange.settings import Settings
from tests import builders
from tests.fixtures.dimse_pacs import NonconformingPacs, create_dimse_orthanc
from tests.fixtures.orthanc import Orthanc


@pytest.fixture(scope="module", params=["Orthanc", "dcmqrscp"])
def real_pacs(request, make_orthanc, new_dcmqrscp):
    with (
        create_dimse_orthanc(make_orthanc)
        if request.param == "Orthanc"
        else new_dcmqrscp(1, "--check-find") as pacs
    ):
        yield pacs


@pytest.fixture
def create_client(tmp_path):
    def create_client(server, **settings):
        return PacsClient(Settings(pacs_url=server.dicom_url, data_dir=tmp_path, **settings), tmp_path)

    return create_client


@pytest.fixture
def thin_slices(make_series):
    """Slices 1 mm apart, of which labelling needs one in four."""
    datasets = make_series(every=2)
    for number, dataset in enumerate(datasets):
        dataset.ImagePositionPatient[2] = number
    return datasets


def get_series_uids(datasets):
    return datasets[0].StudyInstanceUID, datasets[0].SeriesInstanceUID


def get_z_by_uid(series):
    return {instance.sop_uid: round(instance.z_mm[0], 6) for instance in series.instances}


def read_local_series(datasets, directory):
    return find_series(builders.write_datasets(datasets, directory)).series[0]


def test_search_descends_from_study_level(real_pacs, create_client, make_series):
    tags = {"PatientID": "P7", "PatientName": "Müller^Jo", "SpecificCharacterSet": "ISO_IR 100"}
    real_pacs.store_files(
        map(builders.to_bytes, [*(datasets := make_series(every=20, **tags)), *make_series(every=50)])
    )
    with create_client(real_pacs) as pacs:
        (study,) = pacs.search("studies", {"PatientID": "P7", "StudyDate": "19990101-"})
        assert get_json_value(study, "PatientName") == {"Alphabetic": "Müller^Jo"}
        for parameters in ({"PatientID": "P7"}, {"SeriesInstanceUID": get_series_uids(datasets)[1]}):
            (series,) = pacs.search("series", parameters)
            assert (
                get_json_value(series, "StudyInstanceUID"),
                get_json_value(series, "SeriesInstanceUID"),
            ) == get_series_uids(datasets)
        sop_uids = {
            get_json_value(row, "SOPInstanceUID")
            for row in pacs.search("instances", {}, get_series_uids(datasets)[0])
        }
        assert sop_uids == {dataset.SOPInstanceUID for dataset in datasets}
        assert get_json_value(pacs.find_series(*get_series_uids(datasets)), "PatientID") == "P7"
        assert pacs.find_series(get_series_uids(datasets)[0], "1.2") is None


def test_retrieve_instances_preserves_requested_order(real_pacs, create_client, make_series):
    real_pacs.store_files(map(builders.to_bytes, datasets := make_series(every=2)))
    requested = datasets[:2:-1]
    with create_client(real_pacs) as pacs:
        files = pacs.retrieve_instances(
            *get_series_uids(datasets), [dataset.SOPInstanceUID for dataset in requested]
        )
        assert [pydicom.dcmread(file).PixelData for file in files] == [
            dataset.PixelData for dataset in requested
        ]
        with pytest.raises(BodyrangeError) as raised:
            pacs.retrieve_instance(*get_series_uids(datasets), "1.2")
        assert raised.value.code == "pacs_not_found"


def test_load_series_samples_slices_only_if_pacs_returns_positions(
    real_pacs, create_client, thin_slices, tmp_path
):
    real_pacs.store_files(map(builders.to_bytes, thin_slices))
    with create_client(real_pacs) as pacs:
        (series,) = load_pacs_series(pacs, None, get_series_uids(thin_slices)[1], Limits()).series
        volume, _ = series.read()
    retrieved_count = sum(bool(instance.layout) for instance in series.instances)
    if isinstance(real_pacs, Orthanc):
        assert retrieved_count <= len(thin_slices) / 4 + 3
    else:  # dcmqrscp returns no ImagePositionPatient.
        assert retrieved_count == len(thin_slices)
    local = read_local_series(thin_slices, tmp_path / "local")
    assert get_z_by_uid(series) == get_z_by_uid(local)
    assert (volume.hu == local.read()[0].hu).all()


@pytest.mark.parametrize(
    ("syntax", "dcmqrscp_option"),
    [
        (uid.JPEGLSLossless, None),
        (uid.JPEGLSLossless, "--prefer-jls-lossless"),
        (uid.JPEG2000, "--prefer-j2k-lossy"),
    ],
)
def test_retrieve_instances_keeps_stored_compression(
    syntax, dcmqrscp_option, make_orthanc, new_dcmqrscp, create_client, make_series
):
    datasets = make_series(every=30)
    builders.set_transfer_syntax(datasets[0], syntax)
    server_manager = (
        new_dcmqrscp(1, dcmqrscp_option) if dcmqrscp_option else create_dimse_orthanc(make_orthanc)
    )
    with server_manager as server, create_client(server) as pacs:
        server.store_files(map(builders.to_bytes, datasets))
        files = pacs.retrieve_instances(
            *get_series_uids(datasets), [dataset.SOPInstanceUID for dataset in datasets]
        )
        assert [pydicom.dcmread(file).PixelData for file in files] == [
            dataset.PixelData for dataset in datasets
        ]


def shuffle_instance_numbers(datasets):
    for dataset, number in zip(
        datasets, random.Random(0).sample(range(len(datasets)), len(datasets)), strict=True
    ):
        dataset.InstanceNumber = number


def insert_gap(datasets):
    for dataset in datasets[20:]:
        dataset.ImagePositionPatient[2] += 7


def make_interleaved_phases(datasets):
    for number, dataset in enumerate(datasets):
        dataset.ImagePositionPatient[2] = number // 2


def swap_two_positions(datasets):
    first, second = datasets[5], datasets[-6]
    first_position = list(first.ImagePositionPatient)
    first.ImagePositionPatient = list(second.ImagePositionPatient)
    second.ImagePositionPatient = first_position


def shift_rescale_intercept(datasets):
    for dataset in datasets[10:20]:
        dataset.RescaleIntercept -= 10


@pytest.mark.parametrize(
    "change", [shuffle_instance_numbers, insert_gap, make_interleaved_phases, swap_two_positions]
)
def test_load_series_without_positions_retrieves_all_slices(
    nonconforming_pacs, create_client, thin_slices, change, tmp_path
):
    change(thin_slices)
    nonconforming_pacs.datasets = thin_slices
    with create_client(nonconforming_pacs) as pacs:
        (series,) = load_pacs_series(pacs, *get_series_uids(thin_slices), Limits()).series
    assert sorted(nonconforming_pacs.sent_uids) == sorted(dataset.SOPInstanceUID for dataset in thin_slices)
    assert get_z_by_uid(series) == get_z_by_uid(read_local_series(thin_slices, tmp_path / "local"))


def test_load_series_with_differing_sample_retrieves_all_slices(
    nonconforming_pacs, create_client, thin_slices
):
    nonconforming_pacs.datasets = thin_slices
    nonconforming_pacs.supported_keys.add("ImagePositionPatient")
    with create_client(nonconforming_pacs) as pacs:
        load_pacs_series(pacs, *get_series_uids(thin_slices), Limits())
        assert len(nonconforming_pacs.sent_uids) < len(thin_slices)
        nonconforming_pacs.sent_uids.clear()
        shift_rescale_intercept(thin_slices)
        load_pacs_series(pacs, *get_series_uids(thin_slices), Limits())
    assert len(nonconforming_pacs.sent_uids) == len(thin_slices)


@pytest.mark.parametrize(
    "limits",
    [
        {"lowest_levels": {"find": "SERIES", "get": "SERIES"}},
        {"lowest_levels": {"find": "IMAGE", "get": "SERIES"}},
        {"max_matches": 4, "truncation_status": 0xFE00},
        {"supports_uid_lists": False},
    ],
    ids=["series-level find", "series-level get", "result limit", "no UID lists"],
)
def test_limited_pacs_sends_each_instance_once(nonconforming_pacs, create_client, make_series, limits):
    nonconforming_pacs.datasets = datasets = make_series(every=6)
    vars(nonconforming_pacs).update(limits)
    with create_client(nonconforming_pacs) as pacs:
        (series,) = load_pacs_series(pacs, *get_series_uids(datasets), Limits()).series
        assert len(series.read()[0].hu) == len(datasets) == len(nonconforming_pacs.sent_uids)
        assert len(pacs.list_sop_uids(*get_series_uids(datasets), len(datasets))) == len(datasets)


def test_instance_cache_respects_min_free_bytes(nonconforming_pacs, create_client, make_series):
    nonconforming_pacs.datasets = datasets = make_series(every=30)
    sop_uids = [dataset.SOPInstanceUID for dataset in datasets]
    with create_client(nonconforming_pacs, min_free_bytes=1 << 60) as pacs:
        assert (
            pydicom.dcmread(pacs.retrieve_instance(*get_series_uids(datasets), sop_uids[1])).PixelData
            == datasets[1].PixelData
        )
        with pytest.raises(BodyrangeError, match="nearly full"):
            load_pacs_series(pacs, *get_series_uids(datasets), Limits())
        nonconforming_pacs.lowest_levels = {"find": "IMAGE", "get": "SERIES"}
        with pytest.raises(BodyrangeError, match="nearly full"):
            pacs.retrieve_instance(*get_series_uids(datasets), sop_uids[1])


@pytest.mark.parametrize(
    "sop_class", [uid.RadiopharmaceuticalRadiationDoseSRStorage, uid.UltrasoundImageStorage]
)
def test_retrieve_non_ct_sop_class_succeeds(real_pacs, create_client, make_series, sop_class):
    (image,) = make_series(every=100, SOPClassUID=sop_class)
    image.file_meta.MediaStorageSOPClassUID = sop_class
    real_pacs.store_files([builders.to_bytes(image)])
    with create_client(real_pacs) as pacs:
        assert (
            pydicom.dcmread(
                pacs.retrieve_instance(*get_series_uids([image]), image.SOPInstanceUID)
            ).SOPClassUID
            == sop_class
        )


def test_retrieve_retries_at_association_limit(nonconforming_pacs, create_client, make_series):
    nonconforming_pacs.datasets, nonconforming_pacs.entity.maximum_associations = (
        (datasets := make_series(every=3)),
        1,
    )
    with create_client(nonconforming_pacs, pacs_timeout_s=120) as pacs:
        files = pacs.retrieve_instances(
            *get_series_uids(datasets), [dataset.SOPInstanceUID for dataset in datasets]
        )
        assert len(list(files)) == len(datasets) > MAX_BATCH_SIZE


def test_truncated_search_raises_after_its_matches(nonconforming_pacs, create_client, make_series):
    nonconforming_pacs.datasets, nonconforming_pacs.max_matches, nonconforming_pacs.truncation_status = (
        [make_series(every=100)[0] for _ in range(3)],
        2,
        0xA700,
    )
    matches = []
    with create_client(nonconforming_pacs) as pacs, pytest.raises(ResultsTruncatedError):
        matches.extend(pacs.search("studies", {}))
    assert len(matches) == 2


def test_refused_retrieval_error_names_settings(new_dcmqrscp, create_client, make_series):
    with new_dcmqrscp(1, "--disable-get") as server, create_client(server, dicom_ae_title="STRANGER") as pacs:
        server.store_files(map(builders.to_bytes, datasets := make_series(every=50)))
        with pytest.raises(BodyrangeError, match=r"C-GET is not allowed.*STRANGER.*BODYRANGE_DICOM_PORT"):
            pacs.retrieve_instance(*get_series_uids(datasets), datasets[0].SOPInstanceUID)


def test_mutual_tls_verifies_both_certificates(create_client, certificate, make_series):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    tls.load_cert_chain(certificate)
    tls.verify_mode = ssl.CERT_REQUIRED
    with NonconformingPacs(tls) as server:
        (image,) = server.datasets = make_series(every=100)
        with create_client(server, pacs_ca_file=certificate, pacs_cert_file=certificate) as pacs:
            assert (
                pydicom.dcmread(
                    pacs.retrieve_instance(*get_series_uids([image]), image.SOPInstanceUID)
                ).PixelData
                == image.PixelData
            )
        for settings, expected_message in (
            ({"pacs_cert_file": certificate}, "not trusted.*BODYRANGE_PACS_CA_FILE"),
            ({"pacs_ca_file": certificate}, "The PACS"),
        ):
            with (
                create_client(server, **settings) as pacs,
                pytest.raises(BodyrangeError, match=expected_message),
            ):
                list(pacs.search("studies", {}))
