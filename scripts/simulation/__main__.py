"""Send series from every kind of scanner, through a local service, to a PACS that injects faults.

    python -m scripts.simulation --series 500 --seed 0

Half are forwarded by STOW-RS and half by C-STORE, and the service is killed once in each half. Exits with 1
unless every acknowledged instance reaches the PACS intact, no term is wrong, and untagged series are reported.
"""

import argparse
import random
import sys
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from scripts.simulation.scanners import (
    COMPLETE_SCENARIOS,
    LONG_PAUSE_S,
    PARTS_MM,
    SCENARIOS,
    STABLE_AGE_S,
    Scanner,
    Series,
    SeriesFactory,
    plan_transfers,
)
from tests import builders
from tests.fixtures.faulty_pacs import DIMSE_FAULTS, WEB_FAULTS, FaultyPacs
from tests.fixtures.service import Service, find_free_port, wait_until

REQUEST_FAULT_RATES = {"stow": 0.25, "c-store": 0.03}
"""Fraction of requests that fail. It is lower for C-STORE, which sends one request per instance."""
REJECTED_INSTANCE_RATE, FATAL_INSTANCE_RATE = 0.01, 0.005
"""Fractions of instances that the PACS rejects individually, and that fail their entire request."""
TIMEOUT_S = 900


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--series", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scanners", type=int, default=13, help="number of concurrent senders")
    parser.add_argument("--by", choices=list(REQUEST_FAULT_RATES), help="forward only by this protocol")
    options = parser.parse_args()
    protocols, violations = [options.by] if options.by else list(REQUEST_FAULT_RATES), []
    for protocol in protocols:
        violations += run_simulation(
            options.series // len(protocols), options.seed, options.scanners, protocol
        )
    print("\n".join(violations) or "No violation.")
    return bool(violations)


def run_simulation(count: int, seed: int, scanner_count: int, protocol: str) -> list[str]:
    """Run one simulation, and return a description of each violated guarantee.

    Args:
        count: Minimum number of series to send.
        seed: Determines the series and the PACS's faults.
        scanner_count: Number of concurrent senders.
        protocol: How the gateway forwards: ``stow`` or ``c-store``.
    """
    rng, factory = random.Random(f"{seed} {protocol}"), SeriesFactory()
    transfers = plan_transfers(count, rng, factory)
    all_series = [series for transfer in transfers for series in transfer]
    with tempfile.TemporaryDirectory() as directory, FaultyPacs() as pacs:
        timings = {
            "quiet_s": STABLE_AGE_S / 4.5,
            "forward_keep_s": STABLE_AGE_S,
            "retry_s": 1,
            "pacs_timeout_s": 2,
        }
        endpoints = {"pacs_url": pacs.url, "forward_to": "pacs" if protocol == "stow" else pacs.address}
        listener = {"dicom_port": find_free_port(), "dicom_callers": "*"}
        with Service(directory, **timings | endpoints | listener) as service:
            terms = {part: _label_reference_term(service, factory.make_series(part)) for part in PARTS_MM}
            injector = FaultInjector(pacs, seed, protocol, all_series, rng)
            killed_at = _send_and_restart(service, transfers, scanner_count)
            injector.clear_permanent_faults()
            wait_until(
                lambda: not service.http.get("/v1/outbox").json()["series"], "an empty outbox", TIMEOUT_S
            )
            reported = _fetch_reported_problems(service)
            violations = [
                violation
                for series in all_series
                for violation in _iter_violations(series, pacs, terms, reported, killed_at)
            ]
            conflict_file_count = sum(
                len(series.images) for series in all_series if series.scenario == "two patients"
            )
            wait_until(
                lambda: len(service.list_spool_files()) == conflict_file_count,
                "all files except conflicting instances to be purged",
                TIMEOUT_S,
            )
            _print_report(protocol, all_series, pacs, injector, reported)
    return violations


class FaultInjector:
    """Makes the PACS fail. The seed alone determines which attempts fail, regardless of thread timing."""

    def __init__(
        self, pacs: FaultyPacs, seed: int, protocol: str, all_series: list[Series], rng: random.Random
    ) -> None:
        self.fault_counts: Counter[str] = Counter()
        self._pacs, self._seed, self._protocol, self._attempt_counts = pacs, seed, protocol, Counter()
        uids = [image.sop_uid for series in all_series for image in series.images]
        pacs.refusals = {uid: 0xC000 for uid in uids if rng.random() < REJECTED_INSTANCE_RATE}
        self._fatal = {uid for uid in uids if rng.random() < FATAL_INSTANCE_RATE}
        pacs.duplicate_status, pacs.fault = 0xB00E if protocol == "stow" else 0x0111, self._choose_fault

    def clear_permanent_faults(self) -> None:
        """Stop rejecting specific instances. Transient faults continue."""
        self._pacs.refusals, self._fatal = {}, set()

    def _choose_fault(self, datasets: list) -> str | None:
        uids = [dataset.SOPInstanceUID for dataset in datasets]
        fault_types = WEB_FAULTS if self._protocol == "stow" else DIMSE_FAULTS
        self._attempt_counts[uids[0]] += 1
        rng = random.Random(zlib.crc32(f"{self._seed} {uids[0]} {self._attempt_counts[uids[0]]}".encode()))
        fault = rng.choice(fault_types) if rng.random() < REQUEST_FAULT_RATES[self._protocol] else None
        if self._fatal.intersection(uids):
            fault = "error" if self._protocol == "stow" else "abort"
        self.fault_counts[fault or "none"] += 1
        return fault


def _send_and_restart(service: Service, transfers: list[list[Series]], scanner_count: int) -> float:
    """Send all ``transfers``. Kill and restart the service once two thirds of them have finished.

    Returns the ``time.monotonic`` time of the kill.
    """

    def run_scanner(number: int) -> None:
        send, _ = SCENARIOS[transfers[number][0].scenario]
        send(Scanner(f"CT{number}", service.settings["dicom_port"], service.url), *transfers[number])

    with ThreadPoolExecutor(scanner_count) as pool:
        futures = [pool.submit(run_scanner, number) for number in range(len(transfers))]
        while sum(future.done() for future in futures) < 2 * len(futures) // 3:
            time.sleep(0.1)
        service.kill()
        killed_at = time.monotonic()
        service.start()
        for future in futures:
            future.result()
    return killed_at


def _label_reference_term(service: Service, series: Series) -> str:
    """Upload the complete ``series``, and return its body part term."""
    (label,) = service.label(builders.make_zip({image.sop_uid: image.file for image in series.images}))[
        "series"
    ]
    assert label["status"] == "located", label
    service.http.delete(f"/v1/series/{series.series_uid}").raise_for_status()
    return label["body_part"]["found"]


def _fetch_reported_problems(service: Service) -> dict[str, dict[str, str]]:
    """Return the service's code for each series UID, by problem category."""
    reported = {"untagged": {}, "contradicted": {}}
    for row in service.http.get("/v1/tags/problems", params={"limit": 1000}).json()["series"]:
        reported[row["kind"]][row["series_uid"]] = row["code"]
    clashes = service.http.get("/v1/clashes", params={"limit": 1000}).json()["series"]
    return reported | {"clash": {row["series_uid"]: "" for row in clashes}}


def _get_written_terms(series: Series, pacs: FaultyPacs) -> set[str | None]:
    return {pacs.stored[uid].get("BodyPartExamined") for uid in series.acknowledged if uid in pacs.stored}


def _iter_violations(
    series: Series,
    pacs: FaultyPacs,
    terms: dict[str, str],
    reported: dict[str, dict[str, str]],
    killed_at: float,
) -> Iterator[str]:
    name = f"{series.series_uid} ({series.scenario}, {series.part}, longest pause {series.max_pause_s:.1f} s)"
    for image in (image for image in series.images if image.sop_uid in series.acknowledged):
        if image.sop_uid not in pacs.stored:
            yield f"{name}: {image.sop_uid} is not at the PACS."
        elif pacs.stored[image.sop_uid].PixelData != image.pixels:
            yield f"{name}: the pixels of {image.sop_uid} differ."
    written, expected_term = (
        _get_written_terms(series, pacs),
        terms[series.part] if series.is_taggable else None,
    )
    if wrong := written - {expected_term, None}:
        # A busy machine can stretch a pause past STABLE_AGE_S, and the series then looks complete.
        is_pause_overlong = (
            series.scenario in COMPLETE_SCENARIOS and series.is_taggable and series.max_pause_s > STABLE_AGE_S
        )
        if not (is_pause_overlong and series.series_uid in reported["contradicted"] | reported["untagged"]):
            yield f"{name}: tagged {wrong.pop()}, not {expected_term}."
    if expected_term and None in written:
        if series.series_uid not in reported["untagged"]:
            yield f"{name}: untagged, and not listed."
        elif (
            series.scenario in COMPLETE_SCENARIOS
            and series.max_pause_s < STABLE_AGE_S
            and not _is_interrupted_by_kill(reported, series, killed_at)
        ):
            yield f"{name}: untagged, though it arrived complete: {reported['untagged'][series.series_uid]}."
    if series.scenario == "two patients" and series.series_uid not in reported["clash"]:
        yield f"{name}: the UID conflict is not listed."


def _is_interrupted_by_kill(reported: dict[str, dict[str, str]], series: Series, killed_at: float) -> bool:
    """Return whether the service was killed between the series' last instance and the A-RELEASE."""
    was_active = abs(max(series.acknowledged.values()) - killed_at) < LONG_PAUSE_S
    return was_active and reported["untagged"][series.series_uid] in ("interrupted", "resent")


def _print_report(
    protocol: str,
    all_series: list[Series],
    pacs: FaultyPacs,
    injector: FaultInjector,
    reported: dict[str, dict[str, str]],
) -> None:
    instance_count = sum(len(series.acknowledged) for series in all_series)
    print(
        f"By {protocol}: {len(all_series)} series, {instance_count} instances acknowledged, "
        f"{len(pacs.stored)} at the PACS."
    )
    print(
        "  The PACS's faults:",
        ", ".join(f"{name} {count}" for name, count in sorted(injector.fault_counts.items())),
    )
    print("  Listed:", ", ".join(f"{category} {len(rows)}" for category, rows in reported.items()))
    for scenario in SCENARIOS:
        tagged = [
            None not in _get_written_terms(series, pacs)
            for series in all_series
            if series.scenario == scenario
        ]
        print(f"  {scenario}: {sum(tagged)} of {len(tagged)} tagged")


if __name__ == "__main__":
    sys.exit(main())
