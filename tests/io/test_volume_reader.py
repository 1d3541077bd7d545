"""Volume files written by ITK, in directories and archives, and reporting of unsupported formats."""

import gc
import gzip
import random
import zipfile

import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from bodyrange.errors import ERRORS, BodyrangeError
from bodyrange.io import InputFile, Limits, Series, find_series
from bodyrange.io.volume_header import VoxelGrid
from bodyrange.io.volume_reader import build_array_instance
from tests import builders
from tests.research_formats import build_itk_image, build_tar


@pytest.fixture(scope="module")
def chest(demo_volume):
    return demo_volume.select_slices(slice(70, 90, 2))


def assert_volume_equal(result, volume):
    (series,) = result.require_series()
    actual, warnings = series.read(step_mm=2)
    assert (result.skipped, warnings) == ([], [])
    assert np.array_equal(actual.hu, volume.hu)
    assert np.allclose(actual.centres_mm, volume.centres_mm, atol=0.01)


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd", ".hdr", ".img.gz"])
def test_itk_volume_is_read_from_directory_archive_and_memory(chest, suffix, is_compressed, tmp_path):
    (directory := tmp_path / "in").mkdir()
    sitk.WriteImage(sitk.DICOMOrient(build_itk_image(chest), "ARI"), directory / f"ct{suffix}", is_compressed)
    assert_volume_equal(find_series([directory]), chest)
    files = {f"scans/{path.name}": path.read_bytes() for path in directory.iterdir()}
    for name, data in {"a.zip": builders.make_zip(files), "a.tar": build_tar(files)}.items():
        (tmp_path / name).write_bytes(data)
        assert_volume_equal(result := find_series([tmp_path / name]), chest)
        assert result.series[0].source.startswith(f"{tmp_path / name}/scans/ct.")
    assert_volume_equal(find_series([InputFile(name, data=data) for name, data in files.items()]), chest)


@pytest.mark.parametrize("encoding", ["raw", "bzip2"])
def test_big_endian_ras_nrrd_is_read(chest, encoding, tmp_path):
    affine = builders.make_nifti_image(chest).affine
    header = {"space": "RAS", "space directions": affine[:3, :3].T, "space origin": affine[:3, 3]}
    nrrd.write(str(tmp_path / "ct.nrrd"), chest.hu.T.astype(">f4"), header | {"encoding": encoding})
    assert_volume_equal(find_series([tmp_path]), chest)


@pytest.mark.parametrize("declared_path", ["../secret.raw", "{}/secret.raw"])
def test_data_file_outside_header_directory_is_not_read(chest, declared_path, tmp_path):
    sitk.WriteImage(build_itk_image(chest), tmp_path / "secret.mhd")
    (tmp_path / "in").mkdir()
    text = (tmp_path / "secret.mhd").read_text().replace("secret.raw", declared_path.format(tmp_path))
    (tmp_path / "in" / "ct.mhd").write_text(text)
    with pytest.raises(BodyrangeError, match=r"secret\.raw is not in the header's directory"):
        find_series([tmp_path / "in"]).series[0].read()


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_truncated_volume_is_reported(chest, suffix, is_compressed, tmp_path):
    sitk.WriteImage(build_itk_image(chest), path := tmp_path / f"ct{suffix}", is_compressed)
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(BodyrangeError, match="is truncated"):
        find_series([path]).series[0].read()


@pytest.fixture(scope="module")
def slices(make_series):
    return {f"./ct/{n}": builders.to_bytes(dataset) for n, dataset in enumerate(make_series(every=12))}


@pytest.mark.parametrize("compression", ["", "gz", "bz2", "xz"])
def test_tar_is_read_and_temporary_file_is_deleted(slices, compression, tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "a").write_bytes(build_tar(slices, compression))
    expected, _ = find_series([InputFile(name, data=data) for name, data in slices.items()]).series[0].read()
    assert_volume_equal(
        result := find_series([tmp_path / "a"], temp_directory=tmp_path / "scratch"), expected
    )
    assert result.series[0].source == str(tmp_path / "a")
    del result
    gc.collect()
    assert list((tmp_path / "scratch").iterdir()) == []


def _truncate_at_member_header(slices):
    data = build_tar(slices)
    return data[: data.rindex(b"./ct/")]


INVALID_ARCHIVES = {
    "half a zip": lambda slices: builders.make_zip(slices)[:-5000],
    "half a tar": lambda slices: build_tar(slices)[:100_000],
    "a tar cut between files": _truncate_at_member_header,
    "half a tar.gz": lambda slices: build_tar(slices, "gz")[:50_000],
    "half a tar.bz2": lambda slices: build_tar(slices, "bz2")[:5000],
    "a tar that leads outside": lambda slices: build_tar({"../up": b"x"}),
    "a zip that leads outside": lambda slices: builders.make_zip({"../up": b"x"}),
    "a zip by another method": lambda slices: builders.make_zip(slices, zipfile.ZIP_BZIP2),
}


@pytest.mark.parametrize("case", INVALID_ARCHIVES)
def test_invalid_archive_is_skipped_once_without_affecting_others(slices, case, tmp_path):
    (tmp_path / "bad").write_bytes(INVALID_ARCHIVES[case](slices))
    (tmp_path / "good").write_bytes(builders.make_zip(slices))
    result = find_series([tmp_path])
    assert [(len(series.instances), series.damage) for series in result.series] == [(len(slices), {})]
    assert [(entry.file, entry.is_failure) for entry in result.skipped] == [(str(tmp_path / "bad"), True)]


def test_tar_bomb_is_rejected_at_size_limit(tmp_path):
    (tmp_path / "bomb").write_bytes(gzip.compress(build_tar({"zeros": bytes(8 << 20)}), 1))
    with pytest.raises(BodyrangeError, match="larger than the limit"):
        find_series([tmp_path], Limits(max_bytes=1 << 20))


def test_unsupported_formats_are_reported_once_per_directory(tmp_path):
    for number in range(5):
        Image.new("L", (8, 8)).save(tmp_path / f"{number}.png")
    np.savez(tmp_path / "arrays.npz", np.ones(3), np.ones(3))
    (tmp_path / "letter.docx").write_bytes(builders.make_zip({"a.xml": b"", "[Content_Types].xml": b""}))
    (tmp_path / "store" / "0").mkdir(parents=True)
    for name in ("zarr.json", "0/zarr.json", "0/1", "0/2"):
        (tmp_path / "store" / name).write_text("{}")
    (tmp_path / "x.7z").write_bytes(b"7z\xbc\xaf\x27\x1c")
    reasons = {
        entry.file.removeprefix(f"{tmp_path}/"): entry.reason for entry in find_series([tmp_path]).skipped
    }
    expected = {
        "0.png": "4 more",
        "arrays.npz": "NumPy",
        "letter.docx": "office",
        "store": "Zarr",
        "x.7z": "7z",
    }
    assert reasons.keys() == expected.keys()
    assert all(word in reasons[name] for name, word in expected.items())


@pytest.fixture(scope="module")
def small_files(chest, tmp_path_factory):
    directory = tmp_path_factory.mktemp("small")
    for name in ("a.nrrd", "a.mha", "a.nii"):
        for is_compressed in (False, True):
            sitk.WriteImage(
                build_itk_image(chest)[::8, ::8, :], directory / f"{is_compressed}{name}", is_compressed
            )
    files = [path.read_bytes() for path in sorted(directory.iterdir())]
    return [*files, build_tar({"a": files[0]}), build_tar({"a": files[1]}, "gz")]


@settings(max_examples=150)
@given(st.integers(0, 2**32))
def test_mutated_header_gives_volume_or_bodyrange_error(small_files, tmp_path_factory, seed):
    rng = random.Random(seed)
    data = bytearray(rng.choice(small_files))
    for _ in range(rng.randint(1, 3)):
        offset = rng.randrange(350)
        data[offset : offset + rng.choice([0, 1, 1, 3])] = rng.choice(
            [b"", b"0", b"-", b"9999", b" ", b"\xff", b"nan"]
        )
    (path := tmp_path_factory.getbasetemp() / "changed").write_bytes(data)
    try:
        volume, _ = find_series([path]).require_series()[0].read()
    except BodyrangeError as error:
        assert error.code in ERRORS
    else:
        assert np.isfinite(volume.centres_mm).all() and (np.diff(volume.z_mm) > 0).all()


@pytest.mark.parametrize("name", ["LISTER.mhd", "dose 50%.mhd", "dose 50%.nhdr"])
def test_plain_data_file_name_is_not_parsed_as_list_or_pattern(chest, name, tmp_path):
    header = tmp_path / f"ct{name[name.index('.') :]}"
    sitk.WriteImage(build_itk_image(chest), header)
    raw = (tmp_path / "ct.raw").rename((tmp_path / name).with_suffix(".raw"))
    text = header.read_text()
    header.write_text(text.replace("ct.raw", raw.name))
    assert_volume_equal(find_series([tmp_path]), chest)
    for multi_file_name in ("LIST", "LIST 2D", "slice%03d.raw 1 10 1"):
        header.write_text(text.replace("ct.raw", multi_file_name))
        assert "several files" in find_series([header]).series[0].damage[str(header)]


def test_metaimage_header_with_bom_and_crlf_is_read(chest, tmp_path):
    sitk.WriteImage(build_itk_image(chest), header := tmp_path / "ct.mhd")
    header.write_text(header.read_text(), "utf-8-sig", newline="\r\n")
    assert_volume_equal(find_series([tmp_path]), chest)


def test_2d_metaimage_is_reported(tmp_path):
    sitk.WriteImage(sitk.Image(8, 8, sitk.sitkInt16), tmp_path / "ct.mha")
    assert "three spatial axes" in find_series([tmp_path]).skipped[0].reason


def test_array_memory_order_does_not_change_volume(demo_volume):
    hu = demo_volume.hu[40:110, 60:103, 60:120]
    grid = VoxelGrid(hu.shape[::-1], np.diag([2.0, 2.0, 5.0, 1.0])[:3])
    series = Series.from_instances([build_array_instance(np.ascontiguousarray(hu.T), grid)], Limits())
    assert np.array_equal(series.read()[0].hu, hu)
