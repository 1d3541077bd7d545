"""The status, the metrics and the alert rules show faults while nothing is waiting."""

import re
import socket
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from bodyrange.pacs import reachability
from bodyrange.workers.queue.broker import Broker
from tests import builders
from tests.api_client import open_api, store_by_stow
from tests.fixtures.faulty_pacs import FaultyPacs
from tests.fixtures.service import find_free_port, wait_until

ALERT_RULES = Path(__file__).parents[2] / "deploy/prometheus-alerts.yml"


def get_problems(client):
    return {item["code"]: item for item in client.get("/v1/status").json()["problems"]}


def get_samples(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        (sample.name.removeprefix("bodyrange_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


@pytest.fixture(autouse=True)
def _disable_probe_cache(monkeypatch):
    monkeypatch.setattr(reachability, "RESULT_TTL_S", 0)


def test_idle_service_reports_pacs_that_stops(tmp_path):
    with FaultyPacs() as pacs, open_api(tmp_path, forward_to=(url := pacs.address)) as client:
        client.store.worker_registry.record_heartbeat("worker")
        wait_until(lambda: client.get("/v1/status").json()["verdict"] == "ok", timeout_s=8)
        assert get_samples(client)["pacs_up", url] == 1
        pacs._dimse.shutdown()
        pacs._dimse = None
        status = client.get("/v1/status").json()
        assert status["verdict"] == "error" and status["pacs"][0]["roles"] == ["forward"]
        assert "cannot be reached" in get_problems(client)["pacs_unreachable"]["message"]
        assert get_samples(client)["pacs_up", url] == 0


def test_forwarded_instances_are_counted_by_destination(tmp_path, make_series):
    images = make_series(every=30)
    with FaultyPacs() as pacs, open_api(tmp_path, forward_to=pacs.address, forward_wait_s=0) as client:
        store_by_stow(client, *map(builders.to_bytes, images)).raise_for_status()
        wait_until(
            lambda: get_samples(client).get(("instances_forwarded_total", "pacs")) == len(images),
            timeout_s=60,
        )
        assert client.get("/v1/status").json()["totals"]["forwarded"] == {"pacs": len(pacs.stored)}


def test_dicomweb_pacs_is_probed_and_one_that_hangs_does_not_block(tmp_path, orthanc, monkeypatch):
    with open_api(tmp_path, pacs_url=orthanc.dicomweb_url) as client:
        wait_until(lambda: "pacs_unreachable" not in get_problems(client), timeout_s=30)
    monkeypatch.setattr(reachability, "MAX_WAIT_S", 0.1)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        open_api(tmp_path, pacs_url=f"http://127.0.0.1:{listener.getsockname()[1]}") as client,
    ):
        assert "has not answered" in get_problems(client)["pacs_unreachable"]["message"]


def test_api_is_ready_without_workers_or_redis(tmp_path):
    with open_api(tmp_path, Broker(f"unix://{tmp_path}/absent")) as client:
        assert [client.get(path).status_code for path in ("/readyz", "/readyz/api")] == [503, 200]
        assert get_problems(client).keys() == {"redis_unreachable", "no_workers"}
        assert get_samples(client)["redis_up",] == 0


def test_senders_and_totals_survive_restart(tmp_path, dcmtk, make_series):
    port, images = find_free_port(), make_series(every=30, Modality="OT")
    settings = {"dicom_port": port, "dicom_callers": "CT1,CT2"}
    with open_api(tmp_path, **settings) as client:
        assert dcmtk("storescu", port, *builders.write_datasets(images, tmp_path)).returncode == 0
        assert dcmtk("echoscu", port, calling="CT3").returncode == 1
        assert store_by_stow(client, builders.to_bytes(images[0]), b"not DICOM").status_code == 202
        problems = get_problems(client)
        assert "dicom:CT3 at 127.0.0.1" in problems["association_rejected"]["message"]
        assert problems["instance_refused"]["subject"] == "local"
        client.get("/v1/series/1")
        client.get("/v1/status")
    with open_api(tmp_path, **settings | {"dicom_callers": "CT2,CT3"}) as client:
        assert dcmtk("echoscu", port, calling="CT3").returncode == 0
        store_by_stow(client, builders.to_bytes(images[0]))
        assert get_problems(client).keys() == {"no_workers"}
        status, samples = client.get("/v1/status").json(), get_samples(client)
    counts = {sender["name"]: sender["received"]["count"] for sender in status["senders"]}
    assert counts == {"dicom:CT1": len(images), "dicom:CT2": 0, "dicom:CT3": 0, "local": 2}
    assert status["totals"]["received"] == len(images) + 2
    assert samples["associations_rejected_total", "dicom:CT3"] == 1
    assert samples["instances_refused_total", "local"] == samples["http_errors_total", "404"] == 1
    assert ("last_received_timestamp_seconds", "dicom:CT1") in samples


def test_plain_and_tls_ports_serve_side_by_side(tmp_path, dcmtk, private_ca):
    port, tls_port = find_free_port(), find_free_port()
    settings = {"dicom_tls_cert_file": private_ca.cert_file, "dicom_tls_key_file": private_ca.key_file}
    tls_options = ["+tla", "+cf", private_ca.ca_file]
    with open_api(
        tmp_path, dicom_port=port, dicom_tls_port=tls_port, dicom_callers="CT1", **settings
    ) as client:
        assert dcmtk("echoscu", port).returncode == 0
        assert dcmtk("echoscu", tls_port).returncode == 1
        wait_until(lambda: "association_rejected" in get_problems(client), timeout_s=10)
        assert dcmtk("echoscu", tls_port, options=tls_options).returncode == 0
        problems = get_problems(client)
        assert problems.keys() == {"no_workers", "certificate_expiring"}  # OpenSSL's default is 30 days.
        assert problems["certificate_expiring"]["subject"] == "BODYRANGE_DICOM_TLS_CERT_FILE"


def test_alert_rules_use_existing_metrics_and_fire(tmp_path, program):
    promtool = program("promtool", "prometheus")
    with open_api(tmp_path, Broker(f"unix://{tmp_path}/absent")) as client:
        metrics = client.get("/metrics").text
    used_names = set(re.findall(r"bodyrange_\w+", ALERT_RULES.read_text()))
    assert used_names <= set(re.findall(r"# TYPE (\w+)", metrics))
    subprocess.run([promtool, "check", "metrics"], input=metrics, text=True, check=True)
    subprocess.run([promtool, "check", "rules", ALERT_RULES], check=True)

    inputs = {
        'bodyrange_pacs_up{url="down"}': "0x20",
        'bodyrange_pacs_up{url="up"}': "1x20",
        'bodyrange_last_rejected_timestamp_seconds{sender="recent"}': "1000x20",
        'bodyrange_last_rejected_timestamp_seconds{sender="old"}': "0x20",
        'bodyrange_last_received_timestamp_seconds{sender="idle"}': "-400000x20",
        'bodyrange_last_received_timestamp_seconds{sender="active"}': "0x20",
    }
    expected_alerts = ('{url="down"}', '{sender="recent"}', '{sender="idle"}')
    check = {
        "expr": 'count by (url, sender) (ALERTS{alertstate="firing"})',
        "eval_time": "20m",
        "exp_samples": [{"labels": labels, "value": 1} for labels in expected_alerts],
    }
    series = [{"series": name, "values": values} for name, values in inputs.items()]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(ALERT_RULES)], "tests": [test]}))
    subprocess.run([promtool, "test", "rules", tmp_path / "test.yml"], check=True)
