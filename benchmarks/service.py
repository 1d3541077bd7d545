"""The service: latency from first byte to label, queue overhead, throughput and memory."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from http.client import HTTPConnection
from pathlib import Path

from benchmarks.harness import Bench, ResultRow
from tests.fixtures.service import Service, wait_until

CLIENT_COUNT = 4


def iter_rows(bench: Bench) -> Iterator[ResultRow]:
    yield from _benchmark_latency(bench)
    if bench.is_selected("series a second") or bench.is_selected("second worker"):
        yield from _benchmark_throughput(bench)
    if bench.is_selected("5,000 slices"):
        yield from _benchmark_large_upload(bench)
    if bench.is_selected("serve: ready"):
        directory, cache_env = bench.make_directory(), {"NUMBA_CACHE_DIR": str(bench.make_directory())}
        for start_name, goal_s in (("a first start", 8), ("a later start", 2)):
            start_time = time.perf_counter()
            with Service(directory, workers=2, env=cache_env):
                yield ResultRow(
                    f"serve: ready on {start_name}", time.perf_counter() - start_time, max_value=goal_s
                )


@contextlib.contextmanager
def start_service(bench: Bench, workers: int = 2) -> Iterator[Service]:
    """Start a service and wait for all ``workers``, so that their start-up does not affect timings."""
    with Service(bench.make_directory(), workers=workers) as service:
        wait_until(lambda: service.http.get("/readyz").json()["workers"] == workers, "every worker")
        yield service


def time_upload(
    service: Service, body: Path, content_type: str = "application/zip", query: str = ""
) -> float:
    """Return the seconds from first byte to label, using sendfile to minimize the client's overhead."""
    with contextlib.closing(HTTPConnection("127.0.0.1", service.settings["port"])) as connection:
        start = time.perf_counter()
        headers = {"Content-Type": content_type, "Content-Length": str(body.stat().st_size)}
        connection.request("POST", f"/v1/jobs?wait=300{query}", headers=headers)
        with body.open("rb") as file:
            connection.sock.sendfile(file)
        response = connection.getresponse().read()
        seconds = time.perf_counter() - start
    assert b'"state":"done"' in response, response
    return seconds


def measure_upload_baseline(bench: Bench, directory: Path, body: Path) -> tuple[float, str]:
    """Return the time and the name of the slower baseline: decoding the files, or writing ``body``."""
    return max(
        (bench.time_dcmread_loop(directory), "dcmread loop"),
        (bench.time_write_and_sync(body), "write and sync"),
    )


def get_peak_memory_mb(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def _benchmark_latency(bench: Bench) -> Iterator[ResultRow]:
    with start_service(bench) as service:
        for syntax in ("uncompressed", "jpeg-lossless", "jpeg2000"):
            directory = bench.get_series(100, syntax)
            bodies = {"zip": (bench.get_zip(100, syntax), "application/zip")}
            if syntax == "uncompressed":
                bodies["multipart"] = (
                    _write_multipart_body(bench, directory),
                    "multipart/related; boundary=part-boundary",
                )
                bodies["zip, keep=false"] = (*bodies["zip"], "&keep=false")
            for body_type, body in bodies.items():
                if bench.is_selected(name := f"POST /v1/jobs?wait, 100 slices, {syntax}, {body_type}"):
                    times = [time_first_upload(service, *body) for _ in range(6)][1:]
                    yield ResultRow(
                        name,
                        statistics.median(times),
                        *measure_upload_baseline(bench, directory, body[0]),
                        max_value=1.25,
                    )
        if bench.is_selected(name := "Added by the queue: a job's wait for a worker, and the word back"):
            yield ResultRow(
                name,
                statistics.median(_measure_queue_overhead_s(service, bench.get_zip(1)) for _ in range(30)),
                max_value=0.02,
            )


def time_first_upload(service: Service, body: Path, *options: str) -> float:
    """Time an upload and then delete the series, so that the next upload is not a duplicate."""
    seconds = time_upload(service, body, *options)
    _delete_all_series(service)
    return seconds


def _delete_all_series(service: Service) -> None:
    for label in service.http.get("/v1/series").json()["series"]:
        service.http.delete(f"/v1/series/{label['series_uid']}").raise_for_status()


def _measure_queue_overhead_s(service: Service, body: Path) -> float:
    job = service.http.post("/v1/jobs?wait=60", content=body.read_bytes()).json()
    responded = time.time()
    created, started, finished = (
        datetime.fromisoformat(job[f"{step}_at"]).timestamp() for step in ("created", "started", "finished")
    )
    time.sleep(0.02)
    return started - created + responded - finished


def _write_multipart_body(bench: Bench, directory: Path) -> Path:
    head = b"--part-boundary\r\nContent-Type: application/dicom\r\n\r\n"
    parts = [head + file.read_bytes() + b"\r\n" for file in sorted(directory.iterdir())]
    (path := bench.make_directory() / "body").write_bytes(b"".join(parts) + b"--part-boundary--\r\n")
    return path


def _benchmark_throughput(bench: Bench) -> Iterator[ResultRow]:
    cores = sorted(os.sched_getaffinity(0))
    for syntax, count in (("uncompressed", 12), ("jpeg2000", 8)):
        zips = [bench.get_zip(100, syntax, seed=seed) for seed in range(count)]
        with start_service(bench, len(cores)) as service:
            service_rate = _measure_rate(service, zips)
        name = f"Series a second through the service, 100 slices, {syntax}"
        baselines = (
            (_measure_cli_rate(zips), "bodyrange label"),
            (1 / bench.time_write_and_sync(zips[0]), "write and sync"),
        )
        yield ResultRow(name, service_rate, *min(baselines), unit="/s", min_value=0.7)
    if len(cores) > 1:
        one_worker_rate, two_worker_rate = (
            _measure_pinned_rate(bench, zips, cores[:workers]) for workers in (1, 2)
        )
        yield ResultRow(
            "A second worker, a core each, jpeg2000",
            two_worker_rate,
            one_worker_rate,
            "one worker",
            unit="/s",
            min_value=1.7,
        )


def _measure_pinned_rate(bench: Bench, zips: list[Path], cores: list[int]) -> float:
    """Pin each worker to one core, because a worker otherwise decodes on all available cores."""
    with start_service(bench, len(cores)) as service:
        for worker, core in zip(service.list_workers(), cores, strict=True):
            for thread in worker.threads():
                os.sched_setaffinity(thread.id, {core})
        return _measure_rate(service, zips)


def _measure_rate(service: Service, zips: list[Path]) -> float:
    """Return the series per second, as the median of three rounds."""
    rates = []
    for _ in range(3):
        start = time.perf_counter()
        with ThreadPoolExecutor(CLIENT_COUNT) as clients:
            list(clients.map(lambda body: time_upload(service, body), zips))
        rates.append(len(zips) / (time.perf_counter() - start))
        _delete_all_series(service)
    return statistics.median(rates)


def _measure_cli_rate(zips: list[Path]) -> float:
    """Return the series per second of ``bodyrange label``, excluding start-up time."""

    def time_cli(paths: list[Path]) -> float:
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "bodyrange", "label", "--json", *paths], check=True, capture_output=True
        )
        return time.perf_counter() - start

    return (len(zips) - 1) / (
        min(time_cli(zips), time_cli(zips)) - min(time_cli(zips[:1]), time_cli(zips[:1]))
    )


def _benchmark_large_upload(bench: Bench) -> Iterator[ResultRow]:
    """Upload ten times the slices over the same length: 2.6 GB."""
    with Service(bench.make_directory()) as service:
        small, large = bench.get_zip(500, spacing_mm=3.0), bench.get_zip(5000, spacing_mm=0.3)
        write_times_s = bench.time_write_and_sync(large), bench.time_write_and_sync(small)
        yield ResultRow("Plainly writing and syncing 5,000 slices", *write_times_s, "500 slices")
        small_s = statistics.median(time_first_upload(service, small) for _ in range(3))
        goal = 1.2 * write_times_s[0] / write_times_s[1]
        yield ResultRow(
            "POST /v1/jobs?wait, 5,000 slices",
            time_first_upload(service, large),
            small_s,
            "500 slices",
            max_value=goal,
        )
        yield ResultRow(
            "API's peak memory, 5,000 slices",
            get_peak_memory_mb(service.process.pid),
            unit="MB",
            max_value=300,
        )
        yield ResultRow(
            "Worker's peak memory, 5,000 slices",
            get_peak_memory_mb(service.list_workers()[0].pid),
            unit="MB",
            max_value=1000,
        )
