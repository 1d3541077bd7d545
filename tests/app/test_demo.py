import subprocess

import pytest

from bodyrange.app import demo
from bodyrange.errors import BodyrangeError
from bodyrange.io import find_series
from bodyrange.labels.pipeline import label_series
from bodyrange.models.localization.bank import Bank


def test_demo_landmarks_are_located(demo_directory):
    label = label_series(find_series([demo_directory]).series[0], Bank.load_default()).label
    assert (label.status, label.body_part.found) == ("located", "CHESTABDPELVIS")
    for name in ("femoral_head_top", "iliac_crest_top", "liver_top", "carina", "lung_top"):
        assert label.landmarks[name] == pytest.approx(demo.LANDMARKS_MM[name], abs=20)


def test_write_series_overwrites_only_demo_files(make_series, tmp_path):
    (path,) = demo.write_series(tmp_path, make_series(every=99))
    assert demo.write_series(tmp_path, make_series(every=99)) == [path]
    path.write_bytes(b"a patient's scan")
    with pytest.raises(BodyrangeError, match="another directory"):
        demo.write_series(tmp_path, make_series(every=99))
    assert path.read_bytes() == b"a patient's scan"


def test_demo_is_valid_dicom_marked_synthetic(demo_directory, make_series, program):
    report = subprocess.run(
        [program("dciodvfy", "dicom3tools"), demo_directory / "0001.dcm"], capture_output=True
    )
    assert (report.returncode, report.stderr.split()) == (0, [b"CTImage"])
    assert "Synthetic" in make_series(every=99)[0].SeriesDescription
