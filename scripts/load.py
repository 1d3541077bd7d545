"""Send many series from many clients to a local service, while killing its workers.

    python -m scripts.load --series 1000 --clients 16

Exits with 1 unless every job completes exactly once, /healthz stays fast, and no file remains after deletion.
"""

import argparse
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from bodyrange.app import demo
from tests import builders
from tests.fixtures.service import Service

MAX_HEALTHZ_LATENCY_S = 1.0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--series", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--kill-every", type=float, default=5, metavar="SECONDS")
    options = parser.parse_args()

    datasets = demo.build_datasets(demo.volume().select_slices(slice(60, None, 2)))
    template_uid = f"2.25.{10**30}"
    for dataset in datasets:
        dataset.SeriesInstanceUID = template_uid
    files = [builders.to_bytes(dataset) for dataset in datasets]
    uids = [f"2.25.{10**30 + number}" for number in range(options.series)]
    finished, latencies_s, killed_pids = threading.Event(), [], []

    with tempfile.TemporaryDirectory() as directory, Service(directory, workers=options.workers) as service:

        def upload_series(uid: str) -> dict:
            series_files = {
                str(n): file.replace(template_uid.encode(), uid.encode()) for n, file in enumerate(files)
            }
            return service.label(builders.make_zip(series_files))

        def poll_health() -> None:
            while not finished.wait(0.05):
                start = time.perf_counter()
                service.http.get("/healthz").raise_for_status()
                latencies_s.append(time.perf_counter() - start)

        def kill_workers() -> None:
            while not finished.wait(options.kill_every):
                with suppress(psutil.Error, IndexError):
                    (worker := random.choice(service.list_workers())).kill()
                    killed_pids.append(worker.pid)

        start = time.perf_counter()
        with ThreadPoolExecutor(2) as background, ThreadPoolExecutor(options.clients) as clients:
            background_tasks = [background.submit(poll_health), background.submit(kill_workers)]
            try:
                jobs = list(clients.map(upload_series, uids))
            finally:
                finished.set()
        elapsed_s = time.perf_counter() - start
        for task in background_tasks:
            task.result()
        instance_counts = [
            service.http.get(f"/v1/series/{uid}/subset").json().get("instances") for uid in uids
        ]
        lost_count = sum(count != len(files) for count in instance_counts)
        is_done_count_exact = (
            f'jobs_total{{outcome="done"}} {float(len(uids))}' in service.http.get("/metrics").text
        )
        for uid in uids:
            service.http.delete(f"/v1/series/{uid}")
        time.sleep(3)  # The API removes the files of killed workers once per second.
        leftover_count = len(service.list_spool_files())

    print(
        f"{len(uids)} series of {len(files)} slices in {elapsed_s:.0f} s: {dict(Counter(job['state'] for job in jobs))}"
    )
    print(f"{len(killed_pids)} workers killed, {sum(job['attempts'] > 1 for job in jobs)} jobs run again")
    print(f"{lost_count} series lost, {leftover_count} files left over")
    print(
        f"/healthz: median {statistics.median(latencies_s) * 1000:.0f} ms, slowest {max(latencies_s) * 1000:.0f} ms"
    )
    return int(
        bool(lost_count or leftover_count)
        or not is_done_count_exact
        or max(latencies_s) > MAX_HEALTHZ_LATENCY_S
    )


if __name__ == "__main__":
    sys.exit(main())
