"""bodyrange's DIMSE layer against pynetdicom, in each role that transfers pixel data.

Both run in this process, so the CPU time excludes the peer (Orthanc or a DCMTK tool). pynetdicom is
configured for speed: chunked sending and receiving, bodyrange's maximum PDU length, and TCP_NODELAY.
"""

import socket
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import batched
from pathlib import Path
from unittest.mock import patch

import pydicom
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian
from pynetdicom import AE, _config, build_role, evt
from pynetdicom.sop_class import StudyRootQueryRetrieveInformationModelGet

from benchmarks.harness import Bench, ResultRow, find_orthanc, run_dcmtk
from bodyrange.app.dimse.access import accept_association, authorize_calling_ae, read_associate_request
from bodyrange.pacs import PacsClient
from bodyrange.pacs.connection import Destination
from bodyrange.pacs.dimse.association import MAX_PDU_BYTES, STATUS_SUCCESS, Association
from bodyrange.pacs.sender import MAX_INSTANCES_PER_SEND, OutgoingInstance, Sender
from bodyrange.settings import Settings
from tests.fixtures.orthanc import Orthanc

SLICE_COUNT = 100
_ROUNDS = 5
_MIN_SPEEDUP = 1.5
"""Below this, the layer would not be worth maintaining in place of pynetdicom."""
_AE_TITLE = "BODYRANGE"
_HOST = "127.0.0.1"
_DISABLE_NAGLE = (
    evt.EVT_CONN_OPEN,
    lambda event: event.assoc.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
)


def iter_rows(bench: Bench) -> Iterator[ResultRow]:
    directory = bench.get_series(SLICE_COUNT)
    files = sorted(directory.iterdir())
    header = pydicom.dcmread(files[0])
    series = header.StudyInstanceUID, header.SeriesInstanceUID
    modalities = {_AE_TITLE: [_AE_TITLE, _HOST, 104]}  # Orthanc allows C-GET only to registered AE titles.
    with (
        Orthanc(find_orthanc(), bench.make_directory(), DicomModalities=modalities) as orthanc,
        patch.multiple(
            _config,
            STORE_RECV_CHUNKED_DATASET=True,
            STORE_SEND_CHUNKED_DATASET=True,
            LOG_HANDLER_LEVEL="none",
        ),
    ):
        orthanc.store_files(files)
        settings = Settings(
            pacs_url=f"dicom://{orthanc.ae_title}@{_HOST}:{orthanc.dicom_port}",
            data_dir=bench.make_directory(),
            dicom_callers="*",
        )
        cases = {
            "C-STORE SCP, from storescu": (
                partial(_receive_with_bodyrange, settings, directory),
                partial(_receive_with_pynetdicom, directory),
            ),
            "C-STORE SCU, to Orthanc": (
                partial(_send_with_bodyrange, settings, files),
                partial(_send_with_pynetdicom, orthanc, files),
            ),
            "C-GET SCU, from Orthanc": (
                partial(_retrieve_with_bodyrange, settings, *series),
                partial(_retrieve_with_pynetdicom, orthanc, *series),
            ),
        }
        for name, actions in cases.items():
            if bench.is_selected(name):
                yield from _compare_actions(f"{name}, {SLICE_COUNT} slices", *actions)


def _compare_actions(
    name: str, action: Callable[[], int], baseline: Callable[[], int]
) -> Iterator[ResultRow]:
    """Alternate the two transfers, and yield their median wall and CPU times without the first round."""
    rounds = [(_time_transfer(action), _time_transfer(baseline)) for _ in range(_ROUNDS + 1)][1:]
    for index, clock in enumerate(("wall time", "CPU time")):
        medians = (statistics.median(times[index] for times in side) for side in zip(*rounds, strict=True))
        yield ResultRow(f"{name}, {clock}", *medians, "pynetdicom", max_value=1 / _MIN_SPEEDUP)


def _time_transfer(transfer: Callable[[], int]) -> tuple[float, float]:
    """Return the wall and CPU seconds of ``transfer``, which returns the number of instances transferred."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    instance_count = transfer()
    times = time.perf_counter() - wall_start, time.process_time() - cpu_start
    assert instance_count == SLICE_COUNT, instance_count
    return times


def _run_storescu(port: int, directory: Path) -> None:
    run_dcmtk("storescu", "-xe", "-R", "-aec", _AE_TITLE, "+sd", _HOST, port, directory)


def _receive_with_bodyrange(settings: Settings, directory: Path) -> int:
    """Write each instance to a temporary file, as pynetdicom does. Nothing is ingested."""
    with socket.create_server((_HOST, 0)) as server, ThreadPoolExecutor(1) as executor:
        server.settimeout(30)
        storescu = executor.submit(_run_storescu, server.getsockname()[1], directory)
        with server.accept()[0] as connection:
            connection.settimeout(30)
            association = Association(connection)
            request = read_associate_request(association)
            calling_ae = authorize_calling_ae(
                request.calling_ae_title, request.called_ae_title, _HOST, settings, is_pacs=False
            )
            accept_association(association, request, calling_ae)
            instance_count = 0
            for command in association.iter_commands():
                with tempfile.NamedTemporaryFile() as file:
                    file.write(command.encode_file_meta())
                    file.writelines(association.iter_data_set(command))
                association.send_response(command, STATUS_SUCCESS)
                instance_count += 1
        storescu.result()
    return instance_count


def _receive_with_pynetdicom(directory: Path) -> int:
    ae, paths = _create_ae(), []
    ae.add_supported_context(CTImageStorage, ExplicitVRLittleEndian)
    handlers = [_DISABLE_NAGLE, (evt.EVT_C_STORE, _record_instance, [paths])]
    server = ae.make_server((_HOST, 0), evt_handlers=handlers)
    with server, ThreadPoolExecutor(1) as executor:
        # serve_forever would add its polling interval to the time.
        server.timeout = 30
        executor.submit(server.handle_request)
        _run_storescu(server.server_address[1], directory)
    return len(paths)


def _send_with_bodyrange(settings: Settings, files: list[Path]) -> int:
    with closing(Sender(Destination.from_pacs_settings(settings))) as sender:
        instances = (OutgoingInstance.from_bytes(file.read_bytes()) for file in files)
        return sum(
            len(sender.send(batch).accepted)
            for batch in batched(instances, MAX_INSTANCES_PER_SEND, strict=False)
        )


def _send_with_pynetdicom(orthanc: Orthanc, files: list[Path]) -> int:
    ae = _create_ae()
    ae.add_requested_context(CTImageStorage, ExplicitVRLittleEndian)
    association = ae.associate(
        _HOST, orthanc.dicom_port, ae_title=orthanc.ae_title, evt_handlers=[_DISABLE_NAGLE]
    )
    statuses = [association.send_c_store(file).Status for file in files]
    association.release()
    return statuses.count(STATUS_SUCCESS)


def _retrieve_with_bodyrange(settings: Settings, study_uid: str, series_uid: str) -> int:
    with PacsClient(settings) as pacs:
        return len(pacs.protocol_client.retrieve_series(study_uid, series_uid, SLICE_COUNT).byte_ranges)


def _retrieve_with_pynetdicom(orthanc: Orthanc, study_uid: str, series_uid: str) -> int:
    ae, paths = _create_ae(), []
    ae.add_requested_context(StudyRootQueryRetrieveInformationModelGet)
    ae.add_requested_context(CTImageStorage, ExplicitVRLittleEndian)
    association = ae.associate(
        _HOST,
        orthanc.dicom_port,
        ae_title=orthanc.ae_title,
        max_pdu=MAX_PDU_BYTES,
        ext_neg=[build_role(CTImageStorage, scp_role=True)],
        evt_handlers=[_DISABLE_NAGLE, (evt.EVT_C_STORE, _record_instance, [paths])],
    )
    identifier = pydicom.Dataset()
    identifier.QueryRetrieveLevel = "SERIES"
    identifier.StudyInstanceUID, identifier.SeriesInstanceUID = study_uid, series_uid
    list(association.send_c_get(identifier, StudyRootQueryRetrieveInformationModelGet))
    association.release()
    for path in paths:
        path.unlink(missing_ok=True)
    return len(paths)


def _create_ae() -> AE:
    ae = AE(_AE_TITLE)
    ae.maximum_pdu_size = MAX_PDU_BYTES
    return ae


def _record_instance(event: evt.Event, paths: list[Path]) -> int:
    paths.append(event.dataset_path)
    return STATUS_SUCCESS
