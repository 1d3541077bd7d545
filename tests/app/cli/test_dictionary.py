"""The ``dictionary`` command. In implicit VR, private elements cannot be parsed without it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from pydicom import uid
from typer.testing import CliRunner

from bodyrange.app.cli import app
from bodyrange.io.dicom_attributes import PRIVATE_ELEMENTS
from bodyrange.labels.enrichment import Enricher
from bodyrange.labels.schema import Label
from tests import builders


def get_dictionary(program):
    return CliRunner().invoke(app, ["dictionary", program], catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def enriched_path(make_series, tmp_path_factory):
    (image,) = make_series(every=100)
    label = Label(status="located", mapping=[(0, 0.5), (100, 0.9)], error_mm=11, body_part={"found": "CHEST"})
    data = builders.to_bytes(builders.set_transfer_syntax(image, uid.ImplicitVRLittleEndian))
    path = tmp_path_factory.mktemp("dictionary") / "enriched.dcm"
    path.write_bytes(b"".join(Enricher(label, {image.SOPInstanceUID: [25]}).enrich_stream([data])))
    return path


def test_dcmtk_dictionary_resolves_private_tags(program, enriched_path, tmp_path):
    (tmp_path / "ours.dic").write_text(get_dictionary("dcmtk"))
    standard = next(Path("/usr/share").glob("*dcmtk*/dicom.dic"))
    env = os.environ | {"DCMDICTPATH": f"{standard}:{tmp_path / 'ours.dic'}"}
    lines = subprocess.check_output(
        [program("dcmdump", "dcmtk"), enriched_path], env=env, text=True
    ).splitlines()
    values = {line.split()[-1]: line.split()[1:3] for line in lines if line.startswith("(0071")}
    assert (values["BodyPartFound"], values["BodyCoordinate"]) == (["CS", "[CHEST]"], ["DS", "[0.6000]"])


def test_orthanc_dictionary_resolves_and_searches_private_tags(make_orthanc, enriched_path):
    with make_orthanc(**json.loads(get_dictionary("orthanc"))) as orthanc:
        orthanc.store_files([enriched_path])
        (instance,) = orthanc.rest.get("/instances").json()
        values = orthanc.rest.get(f"/instances/{instance}/simplified-tags").json()
        matches = [
            orthanc.rest.post(
                "/tools/find", json={"Level": "Instance", "Query": {"BodyPartFound": term}}
            ).json()
            for term in ("CHEST", "HEAD")
        ]
    assert (values["BodyPartFound"], values["BodyCoordinate"]) == ("CHEST", "0.6000")
    assert matches == [[instance], []]


def test_pydicom_dictionary_resolves_private_tags(enriched_path):
    script = "import pydicom, sys; found = pydicom.dcmread(sys.argv[1])[0x00711010]; print(found.name, found.value + 1)"
    values = subprocess.check_output(
        [sys.executable, "-c", get_dictionary("pydicom") + script, enriched_path], text=True
    )
    assert values.split() == ["[BodyCoordinate]", "1.6"]


def test_docs_list_every_private_tag():
    page = (Path(__file__).parents[3] / "docs/reference/tags.md").read_text()
    for number, element in PRIVATE_ELEMENTS.items():
        assert (
            f"| (0071,xx{number:02X}) | {element.keyword} | {element.vr} | {element.multiplicity} |" in page
        )
