"""Fixtures for every test. Those of one area are in tests/fixtures, one module each."""

import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from bodyrange.io.training_set import load_training_set

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

pytest_plugins = [
    f"tests.fixtures.{path.stem}" for path in sorted(Path(__file__).parent.glob("fixtures/*.py"))
]


@pytest.fixture(scope="session")
def shared():
    """The directory of real scans next to the checkout."""
    directory = Path(__file__).resolve().parents[2] / "shared"
    if not (directory / "ct" / "labels.json").exists():
        pytest.skip("needs the real scans in ../shared")
    return directory


@pytest.fixture(scope="session")
def load_shared_scans(shared, tmp_path_factory):
    """A function that loads the labelled CT scans of a set of patients."""

    def load_scans(patients):
        labels = json.loads((shared / "ct" / "labels.json").read_text())
        labels["scans"] = [
            scan | {name: str(shared / "ct" / scan[name]) for name in ("file", "organs")}
            for scan in labels["scans"]
            if scan["patient"] in patients
        ]
        path = tmp_path_factory.mktemp("labels") / "labels.json"
        path.write_text(json.dumps(labels))
        return load_training_set(path)

    return load_scans


@pytest.fixture(scope="session")
def program():
    """A function that returns a program's path. If it is missing, the test skips, or fails in CI."""

    def find_program(name, package):
        search_directories = [
            os.environ["PATH"],
            "/usr/sbin",
            *map(str, Path("/usr/lib/postgresql").glob("*/bin")),
        ]
        if path := shutil.which(name, path=os.pathsep.join(search_directories)):
            return path
        fail_or_skip = pytest.fail if os.environ.get("CI") else pytest.skip
        return fail_or_skip(f"needs {name}: apt-get install {package}")

    return find_program
