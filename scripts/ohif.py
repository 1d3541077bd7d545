"""Drive the real OHIF viewer in Chromium, against the service in front of Orthanc. It is not part of CI.

    npm pack @ohif/app@3.12 && tar xzf ohif-app-*.tgz     # somewhere outside the checkout
    python -m scripts.ohif package/dist screenshots [CHEST.zip HEAD.zip]

The PACS gets a chest with a scout and two dose reports, and a study that lacks the heart. Without zips of real
series they are made from the demo. Each check prints a line, and each view is saved as a screenshot.
"""

import json
import shutil
import sys
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from pathlib import Path

import numpy as np
import pydicom
from PIL import Image
from playwright.sync_api import Page, sync_playwright
from pydicom import Dataset, uid

from bodyrange.app import demo
from tests import builders
from tests.fixtures.orthanc import Orthanc
from tests.fixtures.service import Service, find_free_port

ROOTS = {"whole": "/dicomweb", "heart": "/parts/heart/dicomweb"}
TIMEOUT_MS = 180_000
_CHROMIUM_ARGUMENTS = [
    "--use-angle=swiftshader",
    "--enable-unsafe-swiftshader",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
"""WebGL without a GPU, and no network access except to 127.0.0.1."""


def main(dist: str, screenshots: str, *zips: str) -> None:
    (output_directory := Path(screenshots)).mkdir(parents=True, exist_ok=True)
    chest, other = map(_read_zip, zips) if zips else _make_demo_series()
    datasets = [*chest, *_iter_auxiliary_instances(chest[0]), *other]
    port = find_free_port()
    origin = f"http://127.0.0.1:{port}"
    with (
        tempfile.TemporaryDirectory() as directory,
        Orthanc(shutil.which("Orthanc") or "/usr/sbin/Orthanc", Path(directory, "pacs")) as orthanc,
        Service(directory, pacs_url=orthanc.dicomweb_url, allowed_origins=origin) as service,
        _serve_ohif(Path(dist), port, service.url),
        sync_playwright() as playwright,
    ):
        orthanc.store_files(map(builders.to_bytes, datasets))
        for study_uid in (chest[0].StudyInstanceUID, other[0].StudyInstanceUID):
            service.http.post("/v1/jobs?wait=120", json={"study_uid": study_uid}).raise_for_status()
        subset = f"/v1/series/{chest[0].SeriesInstanceUID}/dicom?part=heart"
        heart_count = len(zipfile.ZipFile(BytesIO(service.http.get(subset).content)).namelist())
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=_CHROMIUM_ARGUMENTS
        )
        page = browser.new_page(
            base_url=origin, viewport={"width": 1400, "height": 800}, service_workers="block"
        )
        page.set_default_timeout(TIMEOUT_MS)
        checks = {
            "whole: both studies, with their counts": (
                _read_instance_counts(page, "whole", output_directory),
                sorted([len(other), len(datasets) - len(other)]),
            ),
            "heart: one study, with its count": (
                _read_instance_counts(page, "heart", output_directory),
                [heart_count],
            ),
            "heart: one series, opened and drawn": (
                _open_viewer(page, "heart", chest[0], output_directory),
                (1, heart_count, True),
            ),
            "whole: all four series": (_open_viewer(page, "whole", chest[0], output_directory)[0], 4),
        }
    for name, (actual, expected) in checks.items():
        print(f"ok: {name}" if actual == expected else f"FAILED: {name}: {actual}, not {expected}")
    sys.exit(any(actual != expected for actual, expected in checks.values()))


def _read_instance_counts(page: Page, source: str, output_directory: Path) -> list[int]:
    """Return the instance count of each study in OHIF's study list."""
    page.goto(f"/?datasources={source}")
    rows = page.locator("tr[data-cy^='studyRow-']")
    rows.first.wait_for()
    page.screenshot(path=output_directory / f"{source}-studies.png")
    return sorted(int(row.locator("td").last.inner_text()) for row in rows.all())


def _open_viewer(page: Page, source: str, image: Dataset, output_directory: Path) -> tuple[int, int, bool]:
    """Open a study. Return its series count, the open series' image count, and whether it is rendered."""
    page.goto(f"/viewer/{source}?StudyInstanceUIDs={image.StudyInstanceUID}")
    corner = page.locator("[data-cy='viewport-overlay-bottom-right']").filter(has_text="/").first
    corner.wait_for()
    page.locator("[data-cy='viewport-overlay-bottom-left']").filter(has_text="W:").first.wait_for()
    page.wait_for_load_state("networkidle")
    page.screenshot(path=output_directory / f"{source}-viewer.png")
    pixels = np.array(
        Image.open(BytesIO(page.locator("canvas.cornerstone-canvas").first.screenshot())).convert("L")
    )
    image_count = int(corner.inner_text().rpartition("/")[2].strip(") \n"))
    return (
        page.locator("[data-cy^='study-browser-thumbnail']").count(),
        image_count,
        bool((pixels > 40).mean() > 0.05),
    )


def _read_zip(path: str) -> list[Dataset]:
    with zipfile.ZipFile(path) as archive:
        return [pydicom.dcmread(BytesIO(archive.read(name))) for name in archive.namelist()]


def _make_demo_series() -> tuple[list[Dataset], list[Dataset]]:
    volume = demo.volume()
    middle = len(volume.z_mm) // 3
    return demo.build_datasets(volume.select_slices(slice(middle, None))), demo.build_datasets(
        volume.select_slices(slice(middle))
    )


def _iter_auxiliary_instances(template: Dataset) -> Iterator[Dataset]:
    """Yield a scout and two dose reports. The scout has the lowest number, so a viewer opens it first."""
    scout, screen, report = (
        builders.make_localizer(template),
        builders.copy_instance(template),
        builders.copy_instance(template),
    )
    screen.ImageType = ["DERIVED", "SECONDARY", "SCREEN SAVE"]
    del report.PixelData, report.Rows, report.Columns
    report.Modality, report.SOPClassUID = "SR", uid.XRayRadiationDoseSRStorage
    for number, name, dataset in (
        (0, "Scout", scout),
        (998, "Dose screen", screen),
        (999, "Dose SR", report),
    ):
        dataset.SeriesInstanceUID, dataset.SeriesNumber, dataset.SeriesDescription = (
            uid.generate_uid(),
            number,
            name,
        )
        yield dataset


@contextmanager
def _serve_ohif(dist: Path, port: int, service_url: str) -> Iterator[None]:
    """Serve OHIF's files, configured with the data sources from docs/guides/viewers.md."""
    sources = [
        {
            "namespace": "@ohif/extension-default.dataSourcesModule.dicomweb",
            "sourceName": name,
            "configuration": {
                "name": name,
                "qidoRoot": service_url + root,
                "wadoRoot": service_url + root,
                "imageRendering": "wadors",
                "thumbnailRendering": "wadors",
                "enableStudyLazyLoad": True,
                "qidoSupportsIncludeField": True,
                "supportsWildcard": True,
            },
        }
        for name, root in ROOTS.items()
    ]
    overrides = {
        "dataSources": sources,
        "defaultDataSourceName": "whole",
        "investigationalUseDialog": {"option": "never"},
    }
    config = f"{(dist / 'app-config.js').read_text()}\nObject.assign(window.config, {json.dumps(overrides)});"

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self) -> None:
            if self.path == "/app-config.js":
                self.send_response(200)
                self.send_header("Content-Type", "text/javascript")
                self.end_headers()
                self.wfile.write(config.encode())
                return
            if self.path.startswith("/viewer"):
                self.path = "/"
            super().do_GET()

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", port), partial(Handler, directory=dist)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield
        server.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
