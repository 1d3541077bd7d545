"""The OpenAPI document, and requests generated from it."""

import re
import subprocess
import sys

import pytest

from bodyrange.app.http.pages import JOB_EXAMPLE
from bodyrange.app.http.routers.jobs import Job


@pytest.fixture(scope="module")
def service(make_service, make_postgresql_url, demo_zip):
    """Runs on PostgreSQL, which is stricter than SQLite."""
    with make_service(queue="threads", database_url=make_postgresql_url()) as running:
        [running.demo_label] = running.label(demo_zip)["series"]
        yield running


def test_schemathesis_finds_no_server_error_or_schema_violation(service, tmp_path):
    series, study = service.demo_label["series_uid"], service.demo_label["study_uid"]
    path_parameters = {"uid": series, "series": series, "study": study, "part": "heart"}
    (tmp_path / "schemathesis.toml").write_text(
        "[parameters]\n" + "".join(f'"path.{name}" = "{value}"\n' for name, value in path_parameters.items())
    )
    # DELETE would remove the fixture's series, and schemathesis cannot encode multipart/related.
    excluded_pattern = r"^DELETE /v1/series/.uid.$|^POST /dicomweb/"
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    options = f"--checks {checks} --phases examples,fuzzing --max-examples 5 --seed 1 --workers 1"
    command = [
        sys.executable,
        "-m",
        "schemathesis.cli",
        "run",
        f"{service.url}/openapi.json",
        *options.split(),
    ]
    result = subprocess.run(
        [*command, "--exclude-name-regex", excluded_pattern], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + service.read_log()
    assert int(re.search(r"(\d+) generated", result.stdout)[1]) > 100


@pytest.mark.parametrize("path", ["/v1/series/1%00", "/v1/jobs/%00", "/v1/audit?series_uid=%00"])
def test_nul_character_is_rejected_before_database(service, path):
    assert service.http.get(path).status_code == 422


def test_job_example_is_valid(service):
    assert Job.model_validate(JOB_EXAMPLE).series[0].status == "located"
    [example] = service.http.get("/openapi.json").json()["components"]["schemas"]["Job"]["examples"]
    assert example["series"] == JOB_EXAMPLE["series"]
