"""The compose files give each container valid settings, and the image's lock file is complete."""

import re
import tomllib
from pathlib import Path

import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from bodyrange.settings import Settings

ROOT = Path(__file__).parents[1]


def load_services(file_name):
    return yaml.safe_load((ROOT / file_name).read_text().replace("!override", ""))["services"]


def test_bodyrange_env_overrides_every_default():
    for file_name in ("docker-compose.yml", "docker-compose.gateway.yml"):
        for service in map(load_services(file_name).get, ("api", "worker")):
            assert "environment" not in service and service["env_file"][-1]["path"] == "bodyrange.env"


def test_gateway_compose_file_listens_on_published_port(monkeypatch):
    variables = dict(re.findall(r"(?m)^(SCANNERS|PACS)=(\S+)", (ROOT / "docs/guides/gateway.md").read_text()))
    services = load_services("docker-compose.gateway.yml")
    assert services["worker"]["env_file"] == services["api"]["env_file"]
    for path in services["api"]["env_file"][:-1]:
        text = re.sub(r"\$\{(\w+):-\}", lambda match: variables[match[1]], (ROOT / path).read_text())
        for name, value in re.findall(r"(?m)^(\w+)=(.*)", text):
            monkeypatch.setenv(name, value)
    settings = Settings()
    assert services["api"]["ports"] == [f"{settings.dicom_port}:{settings.dicom_port}"]
    assert settings.database_url and settings.forward_to
    assert settings.dicom_callers[0].matches("CT1", "10.1.2.3")


def test_lock_file_pins_every_dependency():
    pins = dict(re.findall(r"(?m)^([\w.-]+)==(\S+)", (ROOT / "deploy/requirements.lock").read_text()))
    for text in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        requirement = Requirement(text)
        assert pins.get(canonicalize_name(requirement.name), "0") in requirement.specifier, text
