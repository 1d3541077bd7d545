"""Property tests: lossless changes preserve the volume, and damage never causes a crash."""

import gzip
import pickle
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid

from bodyrange.app import demo
from bodyrange.errors import BodyrangeError
from bodyrange.io import InputFile, Limits, find_series, read_instance
from bodyrange.io.dicom_reader import HEADER_PREFIX_BYTES, HeaderReader
from bodyrange.labels.pipeline import label_series
from bodyrange.models.localization.bank import Bank
from tests import builders
from tests.input_variants import build_nifti_image, reorient_dataset, set_rescale

LOSSLESS = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian]
LOSSLESS += [uid.DeflatedExplicitVRLittleEndian, uid.RLELossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless]
LOSSLESS += [uid.JPEG2000Lossless, uid.HTJ2KLossless]


def label_files(files):
    (series,) = find_series([InputFile(str(n), data=data) for n, data in enumerate(files)]).series
    return label_series(series, Bank.load_default())


@pytest.fixture(scope="module")
def template(make_series):
    return pickle.dumps(make_series("chest", every=10))


@pytest.fixture(scope="module")
def baseline(template):
    return label_files(map(builders.to_bytes, pickle.loads(template)))


LOSSLESS_CHANGES = st.tuples(
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    st.tuples(st.sampled_from([1, 0.5, 0.25, -1]), st.integers(-2000, 2000)),
    st.sampled_from(LOSSLESS),
)


@given(st.lists(LOSSLESS_CHANGES, min_size=6, max_size=6), st.permutations(range(6)))
def test_lossless_changes_preserve_volume_and_label(template, baseline, slice_changes, order):
    datasets = pickle.loads(template)
    for dataset, (orientation, rescale, syntax) in zip(datasets, slice_changes, strict=True):
        reorient_dataset(dataset, *orientation)
        set_rescale(dataset, *rescale)
        builders.set_transfer_syntax(dataset, syntax)
    changed = label_files(builders.to_bytes(datasets[n]) for n in order)
    assert np.array_equal(changed.volume.hu, baseline.volume.hu)
    assert changed.volume.centres_mm == pytest.approx(baseline.volume.centres_mm)
    assert changed.label.model_dump(exclude={"labelled_at"}) == baseline.label.model_dump(
        exclude={"labelled_at"}
    )


@given(st.permutations(range(3)), st.tuples(*[st.sampled_from([1, -1])] * 3))
def test_nifti_axis_order_does_not_change_volume(template, baseline, axes, flips):
    volume = label_files([build_nifti_image(pickle.loads(template), axes, flips).to_bytes()]).volume
    assert np.array_equal(volume.hu, baseline.volume.hu)
    assert volume.centres_mm == pytest.approx(baseline.volume.centres_mm)
    assert volume.axes == pytest.approx(baseline.volume.axes)


@pytest.fixture(scope="module")
def small_files(demo_volume):
    """Files that consist mostly of header, so that random damage mostly affects headers."""
    volume = demo_volume.from_axial_slices(demo_volume.hu[80:83, ::12, ::12], [0, 5, 10])
    files = [
        builders.to_bytes(builders.set_transfer_syntax(demo.build_datasets(volume, seed=0)[0], syntax))
        for syntax in LOSSLESS
    ]
    enhanced = builders.make_enhanced_ct(demo.build_datasets(volume, seed=0))
    enhanced.SOPInstanceUID = "1.2"
    files += [
        builders.to_bytes(enhanced),
        builders.to_bytes(builders.set_transfer_syntax(enhanced, uid.JPEGLosslessSV1)),
    ]
    nifti = builders.make_nifti_image(volume).to_bytes()
    return [
        *files,
        nifti,
        nifti,
        gzip.compress(nifti, mtime=0),
        builders.make_zip({"a": files[0], "b": nifti}, 8),
    ]


@settings(max_examples=300)
@given(seed=st.integers(0, 2**32))
def test_random_damage_gives_volume_or_bodyrange_error(small_files, tmp_path_factory, seed):
    path, random = tmp_path_factory.getbasetemp() / "damaged", np.random.default_rng(seed)
    data = np.frombuffer(small_files[seed % len(small_files)], np.uint8).copy()
    max_offset = min(len(data), random.choice([350, 1200, 1 << 20]))
    for offset in random.integers(0, max_offset, random.integers(1, 6)):
        data[offset : offset + random.choice([1, 1, 4])] = random.choice([0, 255, 127, random.integers(256)])
    path.write_bytes(data[: random.choice([len(data)] * 3 + [random.integers(len(data))])])
    with suppress(BodyrangeError):
        assert read_instance(path).damage is None
    with suppress(BodyrangeError):
        for series in find_series([path]).require_series():
            volume, _ = series.read()
            assert np.isfinite(volume.centres_mm).all() and (np.diff(volume.z_mm) > 0).all()
            assert -1000 <= volume.hu.min() <= volume.hu.max() <= 3000


def _make_varied_slice(source, number, random):
    """Copy ``source`` with the changes that scanners and anonymisers make between slices."""
    dataset = builders.copy_instance(source, InstanceNumber=number, ImagePositionPatient=[0, 0, 2.5**number])
    dataset.SourceImageSequence = [builders.make_item(InstanceNumber=random.integers(200), Rows=source.Rows)]
    dataset["SourceImageSequence"].is_undefined_length = True
    changes = {
        "BodyPartExamined": "CHEST",
        "RescaleIntercept": -1000,
        "SeriesInstanceUID": "1.2.3",
        "ImagePositionPatient": None,
        "AcquisitionNumber": 7,
        "ImageComments": "x" * 10_000,
        "TextValue": "x" * 9000,
    }
    dataset.update({keyword: value for keyword, value in changes.items() if random.random() < 0.1})
    return dataset


@settings(max_examples=40)
@given(seed=st.integers(0, 2**32), syntax=st.sampled_from(LOSSLESS[:5]))
def test_cached_header_reader_matches_fresh_reader(demo_volume, seed, syntax):
    def read_header(reader, data):
        file = InputFile("a", data=data)
        try:
            with file.open() as stream:
                return reader.read(file, stream, stream.read(HEADER_PREFIX_BYTES))
        except BodyrangeError as error:
            return error.message

    random, reader = np.random.default_rng(seed), HeaderReader(Limits())
    (source,) = demo.build_datasets(
        demo_volume.from_axial_slices(demo_volume.hu[80:81, ::24, ::24], [0]), seed=0
    )
    for number in range(8):
        data = bytearray(
            builders.to_bytes(
                builders.set_transfer_syntax(_make_varied_slice(source, number, random), syntax)
            )
        )
        if random.random() < 0.3:
            data[random.integers(132, min(len(data), 1200))] = random.integers(256)
        if random.random() < 0.1:
            del data[random.integers(len(data)) :]
        assert read_header(reader, bytes(data)) == read_header(HeaderReader(Limits()), bytes(data))
