"""Wrote data.zip and answers.json beside it. It runs only on release 0.1.0 (commit bd59efe), from its root:

PYTHONPATH=. python THIS_FILE
"""

import json
import shutil
import tempfile
from pathlib import Path

from bodyrange.workers import demo
from tests import builders
from tests.fixtures.service import Service, free_port, wait_for

HERE = Path(__file__).parent
SECRET = "released-admin-secret"


def series(seed, first, last):
    return demo.datasets(demo.volume().take(slice(first, last, 5)), seed=seed)


def store(service, datasets):
    parts = [b"--b\r\nContent-Type: application/dicom\r\n\r\n" + builders.to_bytes(each) for each in datasets]
    kind = 'multipart/related; type="application/dicom"; boundary=b'
    body = b"\r\n".join([*parts, b"--b--"])
    service.http.post("/dicomweb/studies", content=body, headers={"Content-Type": kind}).raise_for_status()


folder = Path(tempfile.mkdtemp())
(folder / "data").mkdir()
(folder / "data" / "tokens").write_text(f"ada:admin:{SECRET}\nrex:read:released-reader-secret\n")
nobody = f"127.0.0.1:{free_port()}"
settings = {"forward_to": f"PACS@{nobody}", "webhook_url": f"http://{nobody}", "webhook_secret": "s"}
with Service(folder, queue="threads", quiet_s=0, upload_expiry_s=3e9, **settings) as service:
    http = service.http
    http.headers["Authorization"] = f"Bearer {SECRET}"
    received, uploaded = series(1, 63, 122), series(2, 35, 85)
    uids = {"received": received[0].SeriesInstanceUID, "uploaded": uploaded[0].SeriesInstanceUID}
    store(service, received)
    wait_for(lambda: http.get(f"/v1/series/{uids['received']}").is_success)
    files = {f"{number}.dcm": builders.to_bytes(each) for number, each in enumerate(uploaded)}
    files["Doe John.dcm"] = files.pop("4.dcm")[:-999]
    job = service.label(builders.zipped(files))
    correction = {"landmarks": {"liver_top": 360.0, "iliac_crest_top": 165.0}}
    http.put(f"/v1/series/{uids['uploaded']}/correction", json=correction).raise_for_status()
    http.put(f"/v1/prototypes/{uids['uploaded']}").raise_for_status()
    http.put("/v1/bank", json={"use": "site"}).raise_for_status()
    wait_for(lambda: http.get("/v1/outbox").json()["series"][0]["error"])
    paths = [f"/v1/series/{uid}" for uid in uids.values()]
    paths += [f"/v1/series/{uids['uploaded']}/correction", f"/v1/jobs/{job['id']}", "/v1/prototypes"]
    answers = {path: http.get(path).json() for path in paths}
(HERE / "answers.json").write_text(json.dumps({"uids": uids, "job": job["id"], "answers": answers}) + "\n")
shutil.make_archive(str(HERE / "data"), "zip", folder / "data")
