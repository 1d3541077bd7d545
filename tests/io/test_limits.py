"""Input that exceeds a limit is rejected from its header; other input is read in bounded memory."""

import gzip
import os
import struct
import tracemalloc
import zipfile
import zlib
from contextlib import contextmanager

import numpy as np
import pytest
from pydicom import uid

from bodyrange.errors import BodyrangeError
from bodyrange.io import InputFile, Limits, find_series, read_instance
from tests import builders
from tests.input_variants import build_nifti_image, nibabel

MB = 1 << 20


@contextmanager
def assert_peak_memory_below(megabytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes * MB
    finally:
        tracemalloc.stop()


@contextmanager
def assert_rejected(code, match):
    with assert_peak_memory_below(8), pytest.raises(BodyrangeError, match=match) as raised:
        yield
    assert raised.value.code == code


@pytest.fixture(scope="module", autouse=True)
def _warm_up_imports(demo_zip):
    """Import the decoders first, so that their allocations are not measured."""
    find_series([demo_zip]).series[0].read(step_mm=500)


@pytest.fixture
def dataset(make_series):
    return make_series(every=99)[0]


def test_zip_bomb_is_rejected_from_its_directory(tmp_path):
    (tmp_path / "bomb").write_bytes(builders.make_zip({"zeros": bytes(20 * MB)}, zipfile.ZIP_DEFLATED))
    with assert_rejected("too_large", "limit of 1,048,576 bytes"):
        find_series([tmp_path], Limits(max_bytes=MB))


def test_zip_member_is_read_only_up_to_declared_size(dataset, tmp_path):
    data = bytearray(
        builders.make_zip({"a": builders.to_bytes(dataset) + bytes(20 * MB)}, zipfile.ZIP_DEFLATED)
    )
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, 30_000)
    (tmp_path / "liar").write_bytes(data)
    with assert_rejected("unreadable", "is truncated"):
        find_series([tmp_path]).series[0].read()


def test_gzipped_volume_counts_decompressed_size(make_series):
    file = InputFile("ct", data=gzip.compress(build_nifti_image(make_series(every=6)).to_bytes(), 1))
    assert find_series([file], Limits(max_bytes=MB)).series
    with assert_rejected("too_large", "Unpacked"):
        find_series([file, file], Limits(max_bytes=MB))


@pytest.mark.parametrize(
    "tail", [bytes(20 * MB), b"\x29\0\x10\x10LO\0\0" * 20_000], ids=["zeros", "elements"]
)
def test_unbounded_deflated_header_is_rejected(dataset, tail, monkeypatch):
    monkeypatch.setattr("bodyrange.io.dicom_parser._MAX_ELEMENTS", 10_000)
    data = builders.to_bytes(builders.set_transfer_syntax(dataset, uid.DeflatedExplicitVRLittleEndian))
    data = data[: 144 + data[140]] + zlib.compress(b"\x08\0\x60\0CS\2\0CT" + tail, 1, wbits=-15)
    with assert_rejected("damaged", "zeros|too long"):
        read_instance(data)


def test_deeply_nested_sequences_are_rejected():
    sequence_header = struct.pack("<HH2sHIHHI", 8, 0x1140, b"SQ", 0, 2**32 - 1, 0xFFFE, 0xE000, 2**32 - 1)
    with assert_rejected("damaged", "nested too deeply"):
        read_instance(sequence_header * 5000)


def test_codestream_larger_than_declared_image_is_rejected(dataset):
    data = bytearray(builders.to_bytes(builders.set_transfer_syntax(dataset, uid.JPEG2000Lossless)))
    struct.pack_into(">II", data, data.index(b"\xff\x4f\xff\x51") + 8, 60_000, 60_000)
    series = find_series([bytes(data)]).series[0]
    with pytest.raises(BodyrangeError, match="does not match the header's"):
        series.read()


def test_too_many_instances_are_rejected(demo_directory):
    with assert_rejected("too_many_instances", "more than 100 "):
        find_series([demo_directory], Limits(max_instances=100))


def test_zip_with_too_many_files_is_rejected_before_parsing(tmp_path):
    (tmp_path / "many").write_bytes(builders.make_zip({str(n): b"" for n in range(5000)}))
    with assert_rejected("too_many_instances", "zip contains more than 30 files"):
        find_series([tmp_path], Limits(max_instances=10))


def test_limit_per_archive_skips_only_oversized_archive(demo_directory, demo_zip):
    result = find_series([demo_zip, demo_directory], Limits(max_instances=100), limit_per_archive=True)
    assert [series.source for series in result.series] == [str(demo_directory)]
    assert [(skipped.file, skipped.code) for skipped in result.skipped] == [
        (str(demo_zip), "too_many_instances")
    ]


def test_zip_with_unsupported_compression_is_rejected(dataset, tmp_path):
    (tmp_path / "a.zip").write_bytes(builders.make_zip([dataset], zipfile.ZIP_BZIP2))
    with assert_rejected("bad_zip", "other than Deflate"):
        find_series([tmp_path]).require_series()


def test_symlink_loops_and_fifos_do_not_hang(dataset, tmp_path):
    builders.write_datasets([dataset], tmp_path)
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "self").symlink_to(tmp_path / "self")
    os.mkfifo(tmp_path / "pipe")
    result = find_series([InputFile("", tmp_path)])
    assert [len(series.instances) for series in result.series] == [1]
    assert [skipped.file for skipped in result.skipped] == ["pipe", "self"]


@pytest.mark.parametrize("file_format", ["enhanced", "nii.gz"])
def test_large_file_is_read_frame_by_frame(file_format, make_series, tmp_path):
    datasets = make_series("chest", every=2)
    for dataset in datasets:
        builders.set_stored_values(dataset, np.zeros((768, 768), np.uint16), PixelSpacing=[0.25, 0.25])
    path = tmp_path / f"ct.{file_format}"
    if file_format == "enhanced":
        path.write_bytes(builders.to_bytes(builders.make_enhanced_ct(datasets)))
    else:
        image = nibabel.Nifti1Image(np.full((768, 768, 30), -1000, np.int16), np.diag([0.25, 0.25, 5, 1]))
        image.to_filename(path)
    series = find_series([path]).series[0]
    series.read(step_mm=500)
    with assert_peak_memory_below(10):  # The file contains 35 MB of pixels.
        assert series.read()[0].hu.shape == (30, 96, 96)
