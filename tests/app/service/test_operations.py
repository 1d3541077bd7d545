"""JSON logs, syslog and the worker's health check, with a real service."""

import json
import logging
import socket

from typer.testing import CliRunner

from bodyrange.app.cli import app
from bodyrange.workers import runtime


def test_service_logs_json_exports_audit_trail_and_passes_worker_check(make_service):
    def check_workers(*options):
        return (
            CliRunner().invoke(app, ["worker", "--check", "--data-dir", service.data_dir, *options]).exit_code
        )

    with socket.socket(type=socket.SOCK_DGRAM) as syslog:
        syslog.bind(("127.0.0.1", 0))
        syslog.settimeout(60)
        syslog_url = f"udp://127.0.0.1:{syslog.getsockname()[1]}"
        with make_service(queue="threads", log_format="json", audit_syslog_url=syslog_url) as service:
            service.http.get("/v1/series", headers={"X-Forwarded-For": "192.0.2.9"})
            entry = json.loads(syslog.recv(4096).split(b" ", 7)[7])
            assert (entry["action"], entry["address"]) == ("search", "192.0.2.9")
            assert (check_workers(), check_workers("--count", "2")) == (0, 1)
    assert check_workers() == 1
    records = [json.loads(line) for line in service.read_log().splitlines()]
    assert records[-1].keys() == {"timestamp", "level", "logger", "message"}
    assert records[-1]["message"] == "Stopped."


def test_json_traceback_omits_exception_message():
    error = KeyError("Doe" + "^Jo")
    record = logging.makeLogRecord({"msg": "Failed.", "exc_info": (KeyError, error, None)})
    assert json.loads(runtime.create_log_formatter("json").format(record))["traceback"] == "KeyError"
