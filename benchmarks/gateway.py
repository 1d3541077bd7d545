"""Enrichment against pydicom, and C-STORE ingest against Orthanc."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import pydicom

from benchmarks.harness import Bench, ResultRow, find_orthanc, run_dcmtk
from bodyrange.io import find_series
from bodyrange.labels.enrichment import Enricher
from bodyrange.labels.pipeline import label_series
from bodyrange.models.localization.bank import Bank
from tests.fixtures.orthanc import Orthanc
from tests.fixtures.service import Service, find_free_port

SLICE_COUNT, REPEATS = 100, 3
STORESCU_SYNTAX_FLAGS = {"uncompressed": "-xe", "jpeg2000": "-xv"}


def iter_rows(bench: Bench) -> Iterator[ResultRow]:
    for syntax in STORESCU_SYNTAX_FLAGS:
        if bench.is_selected(name := f"Enrichment, {SLICE_COUNT} slices, {syntax}"):
            yield ResultRow(
                name,
                *_time_enrichment(bench, bench.get_series(SLICE_COUNT, syntax)),
                "pydicom read and write",
                max_value=1.5,
            )
    for syntax in STORESCU_SYNTAX_FLAGS:
        if bench.is_selected(name := f"C-STORE intake, {SLICE_COUNT} slices, {syntax}"):
            yield ResultRow(name, *_measure_ingest_rates(bench, syntax), "Orthanc", unit="/s", min_value=1.0)


def _time_enrichment(bench: Bench, directory: Path) -> tuple[float, float]:
    (series,), files, output_directory = (
        find_series([directory]).series,
        sorted(directory.iterdir()),
        bench.make_directory(),
    )
    label = label_series(series, Bank.load_default()).label.model_copy(update={"status": "located"})
    z_mm = {instance.sop_uid: instance.z_mm for instance in series.instances}

    def enrich_files() -> None:
        enricher = Enricher(label, z_mm)
        for file in files:
            with (output_directory / file.name).open("wb") as copy:
                copy.writelines(enricher.enrich_file(file))

    def copy_with_pydicom() -> None:
        for file in files:
            pydicom.dcmread(file).save_as(output_directory / file.name)

    bodyrange_result = bench.time(enrich_files)
    assert "AnatomicRegionSequence" in pydicom.dcmread(output_directory / files[-1].name)
    return bodyrange_result, bench.time(copy_with_pydicom)


def _measure_ingest_rates(bench: Bench, syntax: str) -> tuple[float, float]:
    """Return instances per second from one storescu, alternating between bodyrange and Orthanc.

    Both servers fsync each instance, and Nagle's algorithm is disabled at both ends.
    """
    port = find_free_port()

    def measure_rate(port: int, directory: Path) -> float:
        start = time.perf_counter()
        run_dcmtk(
            "storescu",
            STORESCU_SYNTAX_FLAGS[syntax],
            "-R",
            "-aec",
            "BODYRANGE",
            "+sd",
            "127.0.0.1",
            port,
            directory,
        )
        return SLICE_COUNT / (time.perf_counter() - start)

    settings = {"dicom_port": port, "dicom_callers": "*", "workers": 0}
    with (
        Service(bench.make_directory(), **settings),
        Orthanc(find_orthanc(), bench.make_directory()) as orthanc,
    ):
        directories = [bench.get_series(SLICE_COUNT, syntax, seed=seed) for seed in range(REPEATS)]
        pairs = [
            (measure_rate(port, directory), measure_rate(orthanc.dicom_port, directory))
            for directory in directories
        ]
    bodyrange_result, orthanc_result = map(statistics.median, zip(*pairs, strict=True))
    return bodyrange_result, orthanc_result
