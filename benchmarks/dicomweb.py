"""DICOMweb against Orthanc: retrieving a part through the proxy, STOW-RS ingest, and memory."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import httpx
import pydicom
import requests
from dicomweb_client import DICOMwebClient

from benchmarks.harness import Bench, ResultRow, find_orthanc
from benchmarks.service import get_peak_memory_mb
from bodyrange.pacs.multipart import MessagePart, write_parts
from tests.fixtures.orthanc import Orthanc
from tests.fixtures.service import Service

AS_STORED = (("application/dicom", "*"),)
ACCEPT = {"Accept": 'multipart/related; type="application/dicom"; transfer-syntax=*'}


def iter_rows(bench: Bench) -> Iterator[ResultRow]:
    with Orthanc(find_orthanc(), bench.make_directory()) as orthanc:
        if bench.is_selected("STOW-RS intake"):
            with Service(bench.make_directory()) as service:
                yield from _benchmark_ingest(bench, service, orthanc)
        if bench.is_selected("proxy"):
            with Service(bench.make_directory(), pacs_url=orthanc.dicomweb_url) as service:
                yield from _benchmark_proxy(bench, service, orthanc)


def _benchmark_ingest(bench: Bench, service: Service, orthanc: Orthanc) -> Iterator[ResultRow]:
    """Store a new series in each round. Both servers write it to disk before they respond."""
    for round_index, (per_request, description) in enumerate(
        [(100, "100 instances a request"), (1, "one instance a request")]
    ):
        rates = []
        for seed in range(4):
            files = sorted(bench.get_series(100, seed=100 + 4 * round_index + seed).iterdir())
            bodies = [
                _build_multipart_body(files[start : start + per_request])
                for start in range(0, len(files), per_request)
            ]
            bodyrange_result = _time_posts(service.settings["port"], "/dicomweb/studies", bodies)
            orthanc_result = _time_posts(orthanc.http_port, "/dicom-web/studies", bodies)
            rates.append((len(files) / bodyrange_result, len(files) / orthanc_result))
        bodyrange_result, orthanc_result = map(statistics.median, zip(*rates[1:], strict=True))
        yield ResultRow(
            f"STOW-RS intake, {description}", bodyrange_result, orthanc_result, "Orthanc", "/s", min_value=1.0
        )


def _build_multipart_body(files: list[Path]) -> tuple[str, bytes]:
    content_type, chunks = write_parts(
        "application/dicom", (MessagePart("application/dicom", [file.read_bytes()]) for file in files)
    )
    return content_type, b"".join(chunks)


def _time_posts(port: int, path: str, bodies: list[tuple[str, bytes]]) -> float:
    with contextlib.closing(HTTPConnection("127.0.0.1", port)) as connection:
        start = time.perf_counter()
        for content_type, body in bodies:
            connection.request("POST", path, body, {"Content-Type": content_type})
            response = connection.getresponse()
            assert (response.read() and response.status) == 200
        return time.perf_counter() - start


def _benchmark_proxy(bench: Bench, service: Service, orthanc: Orthanc) -> Iterator[ResultRow]:
    """The direct client gets the SOP UIDs for free; the proxy must also check for a changed series."""
    root, direct_client = (
        f"{service.url}/parts/heart/dicomweb",
        _create_client(orthanc.dicomweb_url, "identity"),
    )
    peaks_mb = []
    for slice_count, spacing_mm in ((100, 5.0), (600, 1.0)):
        orthanc.store_files(files := sorted(bench.get_series(slice_count, spacing_mm=spacing_mm).iterdir()))
        first = pydicom.dcmread(files[0])
        series = first.StudyInstanceUID, first.SeriesInstanceUID
        name, path = f"proxy: the heart of {slice_count} slices", "/studies/{}/series/{}".format(*series)
        pull = partial(
            service.http.post, "/v1/jobs?wait=120", json={"study_uid": series[0], "series_uid": series[1]}
        )
        yield ResultRow(f"proxy: a pull job labels {slice_count} slices", _time_once(pull))
        through_proxy = partial(_retrieve_series, _create_client(root), series)
        first_request_s, proxy_s = _time_once(through_proxy), bench.time(through_proxy)
        heart = [row["00080018"]["Value"][0] for row in _create_client(root).search_for_instances(*series)]
        per_instance_s = bench.time(partial(_retrieve_instances, _create_client(root), series, heart))
        search_times_s = [
            bench.time(partial(client.search_for_series, series[0]), 30)
            for client in (_create_client(root), direct_client)
        ]
        yield ResultRow(f"{name}, the study's series", *search_times_s, "Orthanc alone", max_value=2.0)

        part_mb, series_mb = (_measure_download_mb(url + path) for url in (root, orthanc.dicomweb_url))
        yield ResultRow(f"{name}, bytes", part_mb, series_mb, "the whole series", "MB")
        yield ResultRow(
            name,
            proxy_s,
            bench.time(partial(_retrieve_series, direct_client, series), 3),
            "the whole series, no gzip",
        )
        gzipped = _time_once(
            partial(_retrieve_instances, _create_client(orthanc.dicomweb_url), series, heart)
        )
        yield ResultRow(name, proxy_s, gzipped, "the same slices from Orthanc", max_value=1.15)
        direct = (
            bench.time(partial(_retrieve_instances, direct_client, series, heart)),
            "the same slices, no gzip",
        )
        yield ResultRow(name, proxy_s, *direct, max_value=1.15)
        yield ResultRow(f"{name}, the first time", first_request_s, *direct, max_value=1.25)
        yield ResultRow(f"{name}, slice by slice", per_instance_s, *direct, max_value=1.25)
        _measure_download_mb(f"{service.url}/dicomweb{path}")
        peaks_mb.append(get_peak_memory_mb(service.process.pid))
    yield ResultRow("proxy: the API's peak memory, 600 slices", peaks_mb[1], peaks_mb[0], "100 slices", "MB")


def _time_once(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _create_client(url: str, encoding: str | None = None) -> DICOMwebClient:
    """Create a client. By default it accepts gzip, which then dominates Orthanc's response time."""
    return DICOMwebClient(
        url, requests.Session(), headers={"Accept-Encoding": encoding} if encoding else None
    )


def _retrieve_series(client: DICOMwebClient, series: tuple[str, str]) -> None:
    for _ in client.iter_series(*series, AS_STORED):
        pass


def _retrieve_instances(client: DICOMwebClient, series: tuple[str, str], sop_uids: list[str]) -> None:
    for sop_uid in sop_uids:
        client.retrieve_instance(*series, sop_uid, AS_STORED)


def _measure_download_mb(url: str) -> float:
    with httpx.stream("GET", url, headers=ACCEPT | {"Accept-Encoding": "identity"}, timeout=120) as response:
        return sum(map(len, response.raise_for_status().iter_raw())) / 1e6
