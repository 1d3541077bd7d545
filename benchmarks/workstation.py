"""C-GET of a part through bodyrange, against C-GET of the same slices directly from Orthanc.

Nagle's algorithm is disabled in Orthanc and getscu. DCMTK's default adds 40 ms per instance.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pydicom

from benchmarks.harness import Bench, ResultRow, find_orthanc, run_dcmtk
from benchmarks.service import get_peak_memory_mb
from tests.fixtures.orthanc import Orthanc
from tests.fixtures.service import Service, find_free_port

_ORTHANC_MODALITIES = {"DicomModalities": {title: [title, "127.0.0.1", 104] for title in ("WS", "BODYRANGE")}}
"""Orthanc accepts queries only from registered AE titles. It never connects to these addresses."""


def iter_rows(bench: Bench) -> Iterator[ResultRow]:
    with Orthanc(find_orthanc(), bench.make_directory(), **_ORTHANC_MODALITIES) as orthanc:
        urls = {"DIMSE": f"dicom://ORTHANC@127.0.0.1:{orthanc.dicom_port}", "DICOMweb": orthanc.dicomweb_url}
        for protocol, url in urls.items():
            if bench.is_selected(name := f"C-GET, from a {protocol} PACS"):
                with Service(
                    bench.make_directory(), pacs_url=url, dicom_port=find_free_port(), dicom_readers="WS"
                ) as service:
                    yield from _benchmark_c_get(bench, name, service, orthanc)


def _benchmark_c_get(bench: Bench, name: str, service: Service, orthanc: Orthanc) -> Iterator[ResultRow]:
    """The direct client gets the SOP UIDs for free; bodyrange must also check for a changed series."""
    port, peaks_mb = service.settings["dicom_port"], []
    for slice_count, spacing_mm in ((100, 5.0), (600, 1.0)):
        orthanc.store_files(files := sorted(bench.get_series(slice_count, spacing_mm=spacing_mm).iterdir()))
        first = pydicom.dcmread(files[0])
        series = {"StudyInstanceUID": first.StudyInstanceUID, "SeriesInstanceUID": first.SeriesInstanceUID}
        # The first request labels the series.
        _run_getscu(port, "BR_HEART", "SERIES", series, output_directory := bench.make_directory())
        heart = [pydicom.dcmread(path).SOPInstanceUID for path in output_directory.iterdir()]
        assert 0 < len(heart) < slice_count
        instance_keys = series | {"SOPInstanceUID": "\\".join(heart)}
        proxy_s = bench.time(partial(_run_getscu, port, "BR_HEART", "SERIES", series))
        direct_s = bench.time(
            partial(_run_getscu, orthanc.dicom_port, orthanc.ae_title, "IMAGE", instance_keys)
        )
        yield ResultRow(
            f"{name}: the heart of {slice_count} slices",
            proxy_s,
            direct_s,
            "the same slices from Orthanc",
            max_value=1.25,
        )
        _run_getscu(port, "BODYRANGE", "SERIES", series)
        peaks_mb.append(get_peak_memory_mb(service.process.pid))
    yield ResultRow(
        f"{name}: peak memory, all 600 slices", peaks_mb[1], peaks_mb[0], "100 slices", "MB", max_value=1.2
    )


def _run_getscu(
    port: int, called_ae_title: str, level: str, keys: dict[str, str], output_directory: Path | None = None
) -> None:
    key_arguments = [
        argument
        for name, text in {"QueryRetrieveLevel": level, **keys}.items()
        for argument in ("-k", f"{name}={text}")
    ]
    output_arguments = ["-od", output_directory] if output_directory else ["--ignore"]
    run_dcmtk(
        "getscu",
        "-S",
        "-aet",
        "WS",
        "-aec",
        called_ae_title,
        *output_arguments,
        *key_arguments,
        "127.0.0.1",
        port,
    )
