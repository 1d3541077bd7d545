"""Scaling: concurrent writers on slow storage, and the CPU and storage cost of a series."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import psutil
from redis import Redis
from sqlalchemy import text

from benchmarks.harness import Bench, ResultRow
from benchmarks.search import start_postgresql
from benchmarks.service import time_upload
from tests.fixtures.service import Components, Service, open_store

WRITER_COUNT, SYNC_S = 8, 0.02
SERIES_COUNT = 40


def iter_rows(bench: Bench) -> Iterator[ResultRow]:
    if bench.is_selected(
        name := f"Instances a second, {WRITER_COUNT} writers, {SYNC_S * 1000:.0f} ms a sync"
    ):
        rates = []
        for writers in (WRITER_COUNT, 1):
            with start_postgresql() as url:
                rates.append(_measure_ingest_rate(bench, url, writers))
        yield ResultRow(name, *rates, "one writer", unit="/s", min_value=WRITER_COUNT / 2)
    if bench.is_selected("A series"):
        with start_postgresql() as url:
            [postmaster] = (child for child in psutil.Process().children() if child.name() == "postgres")
            yield from _benchmark_series_cost(bench, url, postmaster)


def _measure_ingest_rate(bench: Bench, url: str, writers: int) -> float:
    """Each writer has its own series and connection, and waits for fsync inside its transaction."""
    fsync, directory = os.fsync, bench.make_directory()

    def sync_slowly(descriptor: int) -> None:
        time.sleep(SYNC_S)
        fsync(descriptor)

    def ingest_files(store: Components, files: list[Path]) -> None:
        for file in files:
            (result,) = store.ingestor.ingest_files([file], "benchmark")
            assert result.outcome == "stored"

    series = [sorted(bench.get_series(30, "jpeg2000", seed=seed).iterdir()) for seed in range(writers)]
    with ExitStack() as stack:
        stores = [stack.enter_context(open_store(directory, database_url=url)) for _ in series]
        stack.enter_context(patch("os.fsync", sync_slowly))
        start = time.perf_counter()
        list(stack.enter_context(ThreadPoolExecutor(writers)).map(ingest_files, stores, series))
        return sum(map(len, series)) / (time.perf_counter() - start)


def _benchmark_series_cost(bench: Bench, url: str, postmaster: psutil.Process) -> Iterator[ResultRow]:
    zips = [bench.get_zip(100, seed=seed) for seed in range(SERIES_COUNT + 1)]
    with Service(bench.make_directory(), database_url=url) as service, service.open_store() as store:
        redis = Redis(unix_socket_path=str(service.data_dir / "redis.sock"))

        def get_cpu_times_s() -> tuple[float, float, float]:
            cpu = redis.info("cpu")
            database = sum(map(_get_cpu_time_s, [postmaster, *postmaster.children()]))
            return (
                _get_cpu_time_s(service.list_workers()[0]),
                database,
                cpu["used_cpu_user"] + cpu["used_cpu_sys"],
            )

        time_upload(service, zips[0])
        before = get_cpu_times_s()
        for body in zips[1:]:
            time_upload(service, body)
        worker_s, *others = (
            (after - start) / SERIES_COUNT for start, after in zip(before, get_cpu_times_s(), strict=True)
        )
        for name, seconds in zip(("PostgreSQL", "Redis"), others, strict=True):
            yield ResultRow(
                f"A series of 100 slices: a worker's CPU time, against {name}'s", worker_s, seconds, name
            )
        with store.read_session() as session:
            table_names = ("series", "series_details", "entries", "identities")
            size = sum(
                session.scalar(text(f"SELECT pg_total_relation_size('{name}')")) for name in table_names
            )
        yield ResultRow(
            "A series' label, histograms, preview and index rows", size / len(zips) / 1000, unit="kB"
        )


def _get_cpu_time_s(process: psutil.Process) -> float:
    """Return the CPU time of ``process`` and of its terminated children."""
    return sum(process.cpu_times()[:4])
