"""MR through the library, the command line and the HTTP API."""

import csv
import io
import json
from dataclasses import replace

import nibabel
import numpy as np
import pydicom
import pytest
from PIL import Image
from typer.testing import CliRunner

import bodyrange
from bodyrange.app.cli import app
from bodyrange.labels.enrichment import Enricher
from bodyrange.library.api import BodyrangeWarning
from bodyrange.models.anatomy import REGIONS
from bodyrange.models.volume import OrientedVolume
from tests import builders
from tests.mr_builders import make_mr_abdomen, make_mr_series, select_slices


@pytest.fixture(scope="module")
def abdomen(demo_volume):
    return make_mr_abdomen(demo_volume)


@pytest.fixture(scope="module")
def nifti_path(abdomen, tmp_path_factory):
    """An 8-bit file, which cannot be CT."""
    path = tmp_path_factory.mktemp("mr") / "abdomen.nii"
    affine = np.diag([-1, -1, 1, 1]) @ abdomen.affine
    nibabel.Nifti1Image((abdomen.values / 4).astype(np.uint8), affine).to_filename(path)
    return path


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_thick_coronal_series_is_located(abdomen):
    coronal = OrientedVolume(abdomen.values.transpose(1, 0, 2), abdomen.affine[:, [1, 0, 2, 3]])
    label = bodyrange.label(datasets := make_mr_series([select_slices(coronal, 0, step=4)]))
    assert (label.status, label.located_by, label.body_part.found) == ("located", "pixels", "ABDOMEN")
    assert (label.series.modality, label.series.plane, label.series.images) == (
        "MR",
        "coronal",
        len(datasets),
    )


def test_parameter_map_is_located_only_by_another_series(abdomen, tmp_path):
    anatomical = make_mr_series([abdomen])
    tags = {key: anatomical[0][key].value for key in ("StudyInstanceUID", "FrameOfReferenceUID")}
    adc = make_mr_series([abdomen], ImageType=["DERIVED", "PRIMARY", "DIFFUSION", "ADC"], **tags)
    label = bodyrange.label(adc)
    assert (label.status, label.mapping) == ("uncertain", None) and "parameter map" in label.reason
    builders.write_datasets([*adc, *anatomical], tmp_path)
    located_by = {label.series_uid: label.located_by for label in bodyrange.label_all(tmp_path, jobs=1)}
    assert located_by == {
        adc[0].SeriesInstanceUID: "frame_of_reference",
        anatomical[0].SeriesInstanceUID: "pixels",
    }


def test_volume_is_mr_only_if_declared(abdomen, nifti_path):
    assert bodyrange.label(nifti_path).status == "unsupported"
    label = bodyrange.label(nifti_path, modality="MR")
    assert (label.status, label.series.modality, label.body_part.found) == ("located", "MR", "ABDOMEN")
    assert label._repr_png_().startswith(b"\x89PNG")
    standardized = (abdomen.values - abdomen.values.mean()) / abdomen.values.std()
    spacing_mm = np.linalg.norm(abdomen.affine[:3, :3], axis=0)
    assert bodyrange.label(standardized, spacing_mm=spacing_mm, modality="MR").body_part.found == "ABDOMEN"
    with pytest.raises(ValueError, match="modality must be"):
        bodyrange.label(nifti_path, modality="PT")


def test_dicom_modality_overrides_declared_one(make_series):
    assert bodyrange.label(make_series(every=3), modality="MR").series.modality == "CT"


def test_crop_withholds_no_slices(abdomen):
    datasets = make_mr_series([abdomen])
    with pytest.warns(BodyrangeWarning, match="not validated in MR"):
        assert len(bodyrange.crop(datasets, "0.5..0.55")) == len(datasets)


def test_commands_take_modality_and_extract_resumes_only_with_same_one(nifti_path, tmp_path):
    assert (
        json.loads(run_command("label", nifti_path, "--json", "--modality", "mr").stdout)["status"]
        == "located"
    )
    command = ("extract", nifti_path, "--part", "abdomen", "--out", tmp_path)
    run_command(*command)
    assert "earlier run" not in run_command(*command, "--modality", "MR").stderr
    assert "earlier run" in run_command(*command, "--modality", "MR").stderr
    row = list(csv.DictReader((tmp_path / "manifest.csv").read_text().splitlines()))[-1]
    assert (row["status"], row["outcome"]) == ("located", "uncropped")


@pytest.mark.parametrize(
    ("fill_mr_tags", "stated", "expected"), [(False, "", None), (True, "KNEE", None), (True, "", "ABDOMEN")]
)
def test_only_empty_tags_are_filled_and_only_on_request(abdomen, fill_mr_tags, stated, expected):
    datasets = make_mr_series([abdomen], BodyPartExamined=stated)
    enricher = Enricher(bodyrange.label(datasets), {}, replace=True, fill_mr_tags=fill_mr_tags)
    enriched = b"".join(enricher.enrich_stream([original := builders.to_bytes(datasets[0])]))
    if expected:
        assert pydicom.dcmread(io.BytesIO(enriched)).BodyPartExamined == expected
    else:
        assert enriched == original


def test_service_searches_previews_corrects_and_serves_mr(service, abdomen, nifti_path):
    http = service.http
    job = http.post("/v1/jobs?modality=MR&wait=100&keep=false", content=nifti_path.read_bytes()).json()
    assert [(label["status"], label["series"]["modality"]) for label in job["series"]] == [("located", "MR")]

    echoes = [abdomen, replace(abdomen, values=abdomen.values / 2)]
    (label,) = service.label(builders.make_zip(datasets := make_mr_series(echoes)))["series"]
    study_uid, series_uid = label["study_uid"], label["series_uid"]
    matches = http.get("/v1/series?modality=MR&part=abdomen").json()["series"]
    assert [match["series_uid"] for match in matches] == [series_uid]
    (group,) = http.get("/v1/statistics?group_by=modality").json()["groups"]
    assert (group["modality"], group["located"], group["tag_empty"]) == ("MR", 1, 1)
    assert http.get(f"/v1/studies/{study_uid}").json()["body_part"]["found"] == "ABDOMEN"
    preview = Image.open(io.BytesIO(http.get(f"/v1/series/{series_uid}/preview.png?plain=true").content))
    assert np.std(preview) > 30

    correction = {"landmarks": {"liver_top": label["z_mm"]["top"] - 30}}
    corrected = http.put(f"/v1/series/{series_uid}/correction", json=correction).json()
    assert corrected["corrected"] and corrected["parts"].keys() - REGIONS.keys() == {"liver"}
    response = http.get(f"/parts/brain/dicomweb/studies/{study_uid}/series/{series_uid}/metadata")
    assert len(response.json()) == len(datasets) and "not validated in MR" in response.headers["Warning"]
    assert not http.delete(f"/v1/series/{series_uid}/correction").json()["corrected"]
