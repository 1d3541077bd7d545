"""Write the fixtures in this directory. Runs only on release 0.2.0 (commit 03b8531), from its root:

PYTHONPATH=. python THIS_FILE

The PACS and the route's destination are unreachable, so the outbox, the route's backlog and the scanner's
Storage Commitment request are all pending when the service stops.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from tests.app.dimse.test_commitment import Scanner, send_and_ask

from bodyrange.app import demo
from tests import builders
from tests.fixtures.service import Service, free_port, postgresql, wait_for

OUTPUT_DIRECTORY = Path(__file__).parent
POSTGRESQL_BIN = next(Path("/usr/lib/postgresql").glob("*/bin"))
ROUTES = """\
[destinations]
nodules = "dicom://NODULES@127.0.0.1:9"

[[route]]
name = "hearts"
when = {part = "heart", coverage = "complete", plane = "axial", sender = ["CT1", "CT2"]}
send = "heart"
to = "nodules"
"""


def make_series(seed, first_index, last_index):
    return demo.datasets(demo.volume().take(slice(first_index, last_index, 5)), seed=seed)


def write_installation(name, database_url):
    directory = Path(tempfile.mkdtemp())
    (directory / "data").mkdir()
    (directory / "data" / "tokens").write_text("ada:admin:released-admin-secret\n")
    settings = {
        "database_url": database_url,
        "forward_to": f"dicom://PACS@127.0.0.1:{free_port()}",
        "routes": OUTPUT_DIRECTORY / "routes.toml",
        "dicom_port": free_port(),
        "dicom_callers": "CT1",
        "dicom_peers": f"CT1@127.0.0.1:{free_port()}",
        "dicom_commitment_wait_s": 3e9,
        "upload_expiry_s": 3e9,
    }
    received, corrected, deflated = make_series(1, 63, 122), make_series(2, 35, 85), make_series(3, 0, 40)
    series = {"received": received, "corrected": corrected, "deflated": deflated}
    uids = {key: datasets[0].SeriesInstanceUID for key, datasets in series.items()}
    with Service(directory, queue="threads", quiet_s=1, **settings) as service:
        http = service.http
        http.headers["Authorization"] = "Bearer released-admin-secret"
        with service.store() as store, Scanner().calling(store) as association:
            send_and_ask(association, received)
        jobs = [
            service.label(builders.zipped(corrected)),
            service.label(builders.zipped(deflated, zipfile.ZIP_DEFLATED)),
        ]
        correction = {"landmarks": {"liver_top": 360.0, "iliac_crest_top": 165.0}}
        http.put(f"/v1/series/{uids['corrected']}/correction", json=correction).raise_for_status()
        http.put(f"/v1/prototypes/{uids['corrected']}").raise_for_status()
        http.put("/v1/bank", json={"use": "site"}).raise_for_status()

        def count_failed_deliveries():
            return sum(bool(row["error"]) for row in http.get("/v1/outbox?destination=all").json()["series"])

        wait_for(lambda: count_failed_deliveries() == 2)
        paths = [f"/v1/series/{uid}" for uid in uids.values()] + [f"/v1/jobs/{job['id']}" for job in jobs]
        paths += [f"/v1/series/{uids['corrected']}/correction", "/v1/prototypes"]
        responses = {path: http.get(path).json() for path in paths}
    (directory / "expected.json").write_text(json.dumps({"uids": uids, "responses": responses}))
    (directory / "serve.log").unlink()
    (directory / "data" / "reserve").unlink(missing_ok=True)
    if database_url:
        dump = [POSTGRESQL_BIN / "pg_dump", "--no-owner", "--file", directory / "database.sql", database_url]
        subprocess.run(dump, check=True)
    shutil.make_archive(str(OUTPUT_DIRECTORY / name), "zip", directory)


def write_result_tables():
    directory = Path(tempfile.mkdtemp())
    demo.write(directory / "scans" / "first", make_series(1, 63, 122))
    for name, option in (("labels.csv", "--csv"), ("labels.jsonl", "--json")):
        command = [sys.executable, "-m", "bodyrange", "label", "scans", option, "--out", name]
        subprocess.run(command, cwd=directory, check=True)
        shutil.copy(directory / name, OUTPUT_DIRECTORY)


(OUTPUT_DIRECTORY / "routes.toml").write_text(ROUTES)
write_result_tables()
write_installation("sqlite", None)
with postgresql(POSTGRESQL_BIN / "initdb", POSTGRESQL_BIN / "postgres") as create_database:
    write_installation("postgresql", create_database())
