"""Variants in which a CT series can arrive.

A variant takes the data sets of a clean series. It modifies them in place, or returns new data sets
or ``{file name: bytes}``.
"""

import gzip
import io
import random
import struct
from functools import partial

import imagecodecs
import nibabel
import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.encaps import encapsulate
from pydicom.tag import Tag
from scipy import ndimage

from bodyrange.models.volume import Volume
from tests import builders
from tests.builders import (
    copy_instance,
    get_hu_values,
    get_stored_values,
    make_item,
    set_stored_values,
    set_transfer_syntax,
    to_bytes,
)

EQUIVALENT_VARIANTS = {}
"""Variants that must give the same label as the clean series, by name."""


def register_variant(variant):
    """Add ``variant`` to ``EQUIVALENT_VARIANTS`` under its name without the ``with_`` prefix."""
    EQUIVALENT_VARIANTS[variant.__name__.removeprefix("with_")] = variant
    return variant


def apply_to_each(change):
    """Make a variant that applies ``change`` to every instance."""

    def apply_change(datasets):
        for dataset in datasets:
            change(dataset)

    apply_change.__name__ = getattr(change, "__name__", "")
    return apply_change


def build_variant_files(variant, datasets):
    """Apply ``variant`` to ``datasets`` and return ``{file name: bytes}``."""
    result = variant(datasets) or datasets
    return result if isinstance(result, dict) else {f"{n:04}.dcm": to_bytes(d) for n, d in enumerate(result)}


def reorient_dataset(dataset, transpose=False, flip_rows=False, flip_columns=False):
    """Transpose or flip the pixels, and update the geometry so that patient coordinates are unchanged."""
    values, corner = get_stored_values(dataset), np.array(dataset.ImagePositionPatient, float)
    x_direction, y_direction = np.array(dataset.ImageOrientationPatient, float).reshape(2, 3)
    dy, dx = map(float, dataset.PixelSpacing)
    if flip_rows:
        values, corner, y_direction = (
            values[::-1],
            corner + y_direction * dy * (len(values) - 1),
            -y_direction,
        )
    if flip_columns:
        values, corner, x_direction = (
            values[:, ::-1],
            corner + x_direction * dx * (values.shape[1] - 1),
            -x_direction,
        )
    if transpose:
        values, x_direction, y_direction, dy, dx = values.T, y_direction, x_direction, dx, dy
    set_stored_values(dataset, values, PixelSpacing=[dy, dx])
    set_geometry(dataset, corner, x_direction, y_direction)


def set_geometry(dataset, corner, x_direction, y_direction):
    dataset.ImagePositionPatient = np.round(corner, 4).tolist()
    dataset.ImageOrientationPatient = np.round([*x_direction, *y_direction], 7).tolist()


def resize_dataset(dataset, rows, columns):
    values = get_stored_values(dataset)
    zoom = np.array([rows, columns]) / values.shape
    spacing = np.array(dataset.PixelSpacing, float) / zoom
    resized = values[
        np.ix_(*(((np.arange(n) + 0.5) / z).astype(int) for n, z in zip((rows, columns), zoom, strict=True)))
    ]
    set_stored_values(dataset, resized, PixelSpacing=spacing.round(6).tolist())


def convert_to_signed(dataset):
    set_stored_values(dataset, get_hu_values(dataset).astype(np.int16), BitsStored=16, RescaleIntercept=0)


def set_rescale(dataset, slope, intercept):
    values = ((get_hu_values(dataset) - intercept) / slope).round()
    dtype = np.int16 if values.min() < 0 else np.uint16
    set_stored_values(
        dataset, values.astype(dtype), BitsStored=16, RescaleSlope=slope, RescaleIntercept=intercept
    )


def add_padding(dataset, value, is_declared):
    convert_to_signed(dataset)
    y, x = np.indices((dataset.Rows, dataset.Columns)) - (dataset.Rows - 1) / 2
    set_stored_values(
        dataset, np.where(np.hypot(y, x) > dataset.Rows / 2, np.int16(value), get_stored_values(dataset))
    )
    if is_declared:
        dataset.add_new("PixelPaddingValue", "SS", value)


def set_raw_element(dataset, tag, vr, value):
    dataset[tag] = RawDataElement(Tag(tag), vr, len(value), value, 0, False, True)


def encode_without_file_meta(dataset, syntax):
    """Encode ``dataset`` in ``syntax`` without preamble or file meta group."""
    data = to_bytes(set_transfer_syntax(dataset, syntax))
    return data[144 + int.from_bytes(data[140:144], "little") :]


def build_volume(datasets):
    z_mm = [dataset.ImagePositionPatient[2] for dataset in datasets]
    return Volume.from_axial_slices(
        np.array([get_hu_values(dataset) for dataset in datasets]).astype(np.int16), z_mm
    )


# Files and directories


@register_variant
def with_shuffled_order_and_names(datasets):
    random.Random(0).shuffle(datasets)
    for number, dataset in enumerate(datasets):
        dataset.InstanceNumber = [None, 1, 99 - number][number % 3]
    return {f"{n}{['', '.IMA', '.txt', '.nii', '.zip'][n % 5]}": to_bytes(d) for n, d in enumerate(datasets)}


def build_dicomdir():
    index = make_item(
        SOPClassUID=uid.MediaStorageDirectoryStorage, SOPInstanceUID="1.2", DirectoryRecordSequence=[]
    )
    index.file_meta = pydicom.FileMetaDataset(make_item(TransferSyntaxUID=uid.ExplicitVRLittleEndian))
    return to_bytes(index)


NON_IMAGE_FILES = {
    "DICOMDIR": build_dicomdir(),
    "viewer/viewer.exe": b"MZ\x90\0" + bytes(range(256)) * 9,
    "__MACOSX/._0001": b"\0\x05\x16\x07\0\x02\0\0Mac OS X" + bytes(200),
    ".DS_Store": b"\0\0\0\x01Bud1" + bytes(600),
    "README.txt": b"Insert the disc.\n",
    "empty": b"",
}


def build_disc_files(datasets):
    return NON_IMAGE_FILES | {
        f"PAT/STUDY/{n % 3}/IM{n}": to_bytes(dataset) for n, dataset in enumerate(datasets)
    }


@register_variant
def with_no_preamble(datasets):
    return {str(n): to_bytes(dataset)[[128, 132][n % 2] :] for n, dataset in enumerate(datasets)}


@register_variant
def with_no_file_meta(datasets):
    syntaxes = uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian
    return {str(n): encode_without_file_meta(dataset, syntaxes[n % 3]) for n, dataset in enumerate(datasets)}


@register_variant
def with_gzipped_instances(datasets):
    return {f"{n}.dcm.gz": gzip.compress(to_bytes(dataset), 1) for n, dataset in enumerate(datasets)}


# Encodings

for _syntax in (uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian, uid.DeflatedExplicitVRLittleEndian):
    EQUIVALENT_VARIANTS[_syntax.keyword] = apply_to_each(partial(set_transfer_syntax, syntax=_syntax))
for _syntax in builders.ENCODERS.keys() - {uid.JPEGLossless}:
    EQUIVALENT_VARIANTS[_syntax.keyword] = apply_to_each(partial(set_transfer_syntax, syntax=_syntax))


@register_variant
def with_implicit_vr_declared_explicit(datasets):
    meta = [
        to_bytes(dataset)[: -len(encode_without_file_meta(dataset, uid.ExplicitVRLittleEndian))]
        for dataset in datasets
    ]
    return {
        str(n): meta[n] + encode_without_file_meta(d, uid.ImplicitVRLittleEndian)
        for n, d in enumerate(datasets)
    }


@register_variant
@apply_to_each
def with_odd_fragment_saved_by_pydicom(dataset):
    """pydicom pads the complete value, which leaves a zero byte before the delimiter."""
    frame = bytes(builders.ENCODERS[uid.JPEG2000Lossless](get_stored_values(dataset), 12))
    frame += bytes(1 - len(frame) % 2)
    items = (struct.pack("<HHI", 0xFFFE, 0xE000, len(value)) + value for value in (b"", frame))
    set_transfer_syntax(dataset, uid.JPEG2000Lossless).PixelData = b"".join(items)


@register_variant
def with_jpeg_xl(datasets):
    frames = (
        imagecodecs.jpegxl_encode(get_stored_values(value), lossless=True, effort=1) for value in datasets
    )
    return {
        str(n): builders.encode_with_syntax(
            datasets[n], "1.2.840.10008.1.2.4.110", encapsulate([bytes(frame)])
        )
        for n, frame in enumerate(frames)
    }


@register_variant
def with_one_implicit_element(datasets):
    """Alternately re-encode an existing element and add one out of tag order."""
    modality, pixels = b"\x08\0\x60\0", b"\xe0\x7f\x10\0OW"
    replacements = [
        (modality + b"CS\2\0", modality + b"\2\0\0\0"),
        (pixels, b"\x09\0\x10\0\4\0\0\0ACME" + pixels),
    ]
    return {str(n): to_bytes(dataset).replace(*replacements[n % 2], 1) for n, dataset in enumerate(datasets)}


@register_variant
def with_implicit_file_meta(datasets):
    syntax = struct.pack("<HHI", 2, 0x10, 18) + b"1.2.840.10008.1.2\0"
    preambles = b"", bytes(128) + b"DICM"
    return {
        str(n): preambles[n % 2] + syntax + encode_without_file_meta(d, uid.ImplicitVRLittleEndian)
        for n, d in enumerate(datasets)
    }


@register_variant
def with_stale_file_meta(datasets):
    """Use a file meta group with the wrong instance UID, transfer syntax and group length."""
    meta = to_bytes(set_transfer_syntax(copy_instance(datasets[0]), uid.ImplicitVRLittleEndian))
    meta = meta[:140] + bytes(4) + meta[144 : 144 + int.from_bytes(meta[140:144], "little")]
    return {
        str(n): meta + encode_without_file_meta(d, uid.ExplicitVRLittleEndian) for n, d in enumerate(datasets)
    }


@register_variant
@apply_to_each
def with_signed_jpeg_in_several_fragments(dataset):
    convert_to_signed(dataset)
    set_transfer_syntax(dataset, uid.JPEGLosslessSV1, fragments_per_frame=3)


@register_variant
@apply_to_each
def with_jpeg_padded_with_zeros(dataset):
    frame = builders.ENCODERS[uid.JPEGLosslessSV1](get_stored_values(dataset), 12)
    set_transfer_syntax(dataset, uid.JPEGLosslessSV1).PixelData = encapsulate([bytes(frame) + bytes(3000)])


@register_variant
@apply_to_each
def with_jpeg2000_signedness_mismatch(dataset):
    if dataset.InstanceNumber % 2:
        set_stored_values(
            dataset,
            get_hu_values(dataset).astype(np.int16).view(np.uint16) & 0x1FFF,
            BitsStored=13,
            RescaleIntercept=0,
        )
    else:
        set_stored_values(dataset, get_stored_values(dataset).astype(np.int16), BitsStored=16)
    set_transfer_syntax(dataset, uid.JPEG2000Lossless)
    dataset.PixelRepresentation = 1 - dataset.PixelRepresentation


@register_variant
@apply_to_each
def with_jpeg2000_in_jp2_container(dataset):
    frame = imagecodecs.jpeg2k_encode(get_stored_values(dataset), codecformat="JP2", reversible=True)
    set_transfer_syntax(dataset, uid.JPEGLSLossless).PixelData = encapsulate([bytes(frame)])
    dataset.file_meta.TransferSyntaxUID = uid.JPEG2000Lossless


@register_variant
@apply_to_each
def with_garbage_above_bits_stored(dataset):
    values = get_stored_values(dataset)
    if dataset.InstanceNumber % 2:
        values, dataset.RescaleIntercept = (
            np.minimum(get_hu_values(dataset), 2047).astype(np.int16) & 0xFFF,
            0,
        )
    set_stored_values(
        dataset, values | np.random.default_rng(0).integers(0, 8, values.shape, values.dtype) << 12
    )


@register_variant
@apply_to_each
def with_signed_values_declared_unsigned(dataset):
    convert_to_signed(dataset)
    dataset.PixelRepresentation = 0


@register_variant
@apply_to_each
def with_32_bit_pixels(dataset):
    set_stored_values(dataset, get_stored_values(dataset).astype(np.int32), BitsAllocated=32, BitsStored=32)


@register_variant
@apply_to_each
def with_icon_and_excess_padding(dataset):
    icon = make_item(Rows=2, Columns=2, BitsAllocated=8)
    icon.add_new("PixelData", "OB", encapsulate([b"\xfe\xff\xdd\xe0\0\0\0\0"]))
    icon["PixelData"].is_undefined_length = True
    dataset.IconImageSequence = [icon]
    dataset["IconImageSequence"].is_undefined_length = True
    icon.is_undefined_length_sequence_item = bool(dataset.InstanceNumber % 2)
    dataset.PixelData += bytes(100)
    dataset.DataSetTrailingPadding = bytes(64)


@register_variant
def with_defined_length_fragments(datasets):
    result = {}
    for n, dataset in enumerate(datasets):
        length = struct.pack("<I", len(set_transfer_syntax(dataset, uid.JPEGLosslessSV1).PixelData))
        result[str(n)] = to_bytes(dataset)[:-8].replace(b"OB\0\0\xff\xff\xff\xff", b"OB\0\0" + length, 1)
    return result


@register_variant
def with_rescale_per_slice(datasets):
    for n, dataset in enumerate(datasets):
        set_rescale(dataset, *[(1, 0), (0.1, -1100), (2, -2048), (1, -32768), (-1, 500)][n % 5])


@register_variant
def with_enhanced(datasets):
    with_rescale_per_slice(datasets)
    for dataset in datasets:
        if not dataset.PixelRepresentation:
            set_rescale(dataset, 0.5, 100)
    return [builders.make_enhanced_ct(datasets[::-1])]


@register_variant
def with_enhanced_in_compressed_parts(datasets):
    parts = builders.make_enhanced_ct(datasets[::2]), builders.make_enhanced_ct(datasets[1::2])
    return [
        set_transfer_syntax(parts[0], uid.JPEGLSLossless, fragments_per_frame=2),
        set_transfer_syntax(parts[1], uid.RLELossless),
    ]


EQUIVALENT_VARIANTS["padding_2000"] = apply_to_each(partial(add_padding, value=-2000, is_declared=False))
EQUIVALENT_VARIANTS["padding_3024"] = apply_to_each(partial(add_padding, value=-3024, is_declared=False))
EQUIVALENT_VARIANTS["bright_padding_value"] = apply_to_each(
    partial(add_padding, value=30000, is_declared=True)
)
EQUIVALENT_VARIANTS["padding_value_that_tissue_has_too"] = apply_to_each(
    partial(add_padding, value=0, is_declared=True)
)

# Geometry

EQUIVALENT_VARIANTS["non_square_pixels"] = apply_to_each(partial(resize_dataset, rows=384, columns=192))
EQUIVALENT_VARIANTS["mixed_sizes"] = apply_to_each(
    lambda d: resize_dataset(d, *[[256, 384, 192, 512, 768, 1024][d.InstanceNumber % 16 % 6]] * 2)
)
EQUIVALENT_VARIANTS["prone"] = apply_to_each(partial(reorient_dataset, flip_rows=True, flip_columns=True))
EQUIVALENT_VARIANTS["on_the_side"] = apply_to_each(partial(reorient_dataset, transpose=True, flip_rows=True))
EQUIVALENT_VARIANTS["feet_first"] = apply_to_each(partial(reorient_dataset, flip_columns=True))
EQUIVALENT_VARIANTS["rows_and_columns_swapped"] = apply_to_each(partial(reorient_dataset, transpose=True))


@register_variant
@apply_to_each
def with_30_degree_rotation(dataset):
    values = ndimage.rotate(get_stored_values(dataset), 30, order=1, cval=24)
    x_direction, y_direction = np.array([[0.8660254, 0.5, 0], [-0.5, 0.8660254, 0]])
    set_stored_values(dataset, values)
    set_geometry(
        dataset,
        [0, 0, dataset.ImagePositionPatient[2]] - (x_direction + y_direction) * (len(values) - 1),
        x_direction,
        y_direction,
    )


@register_variant
@apply_to_each
def with_wrong_spacing_and_nonstandard_decimals(dataset):
    dataset.SpacingBetweenSlices = -1.5
    del dataset.SliceThickness
    x, y, z = dataset.ImagePositionPatient
    set_raw_element(
        dataset, 0x0020_0032, "DS", f" {x:.0f}\\{y:+.1E}\\{z + 0.3:.1f}".replace(".", ",").ljust(40).encode()
    )
    dataset.ImageOrientationPatient = [0.9999, 1e-5 * dataset.InstanceNumber, 0, 0.002, 1.0001, 0]


@register_variant
@apply_to_each
def with_no_orientation(dataset):
    del dataset.ImageOrientationPatient


@register_variant
@apply_to_each
def with_gantry_tilt(dataset):
    y_direction = np.array([0, np.cos(0.3), -np.sin(0.3)])
    set_geometry(
        dataset, [-191, 0, dataset.ImagePositionPatient[2]] - 191 * y_direction, [1, 0, 0], y_direction
    )


@register_variant
def with_copies_and_phases(datasets):
    later = [copy_instance(dataset, AcquisitionNumber=2, RescaleIntercept=-1014) for dataset in datasets]
    return [*later, *datasets, datasets[3], copy_instance(datasets[5])]


@register_variant
def with_phases_at_offset_positions(datasets):
    later = [copy_instance(dataset, AcquisitionNumber=2) for dataset in datasets[:-1]]
    for dataset in later:
        dataset.ImagePositionPatient[2] += 0.7
    return later + datasets


@register_variant
def with_one_uid_for_all_slices(datasets):
    for dataset in datasets:
        dataset.SOPInstanceUID = datasets[0].SOPInstanceUID


EQUIVALENT_VARIANTS["coronal"] = partial(builders.make_reformats, stride=1)
EQUIVALENT_VARIANTS["sagittal"] = partial(builders.make_reformats, stride=2, sagittal=True)


# Other tags


@register_variant
@apply_to_each
def with_invalid_unused_values(dataset):
    set_raw_element(dataset, 0x0008_0005, "CS", b"KLINGON 9 ")
    set_raw_element(dataset, 0x0008_0020, "DA", b"yesterday!")
    set_raw_element(dataset, 0x0010_0010, "PN", b"\xff\xfe\x1b$)\x80")
    set_raw_element(dataset, 0x0010_1010, "AS", b"old ")
    set_raw_element(dataset, 0x0018_0060, "DS", b"n/a ")
    set_raw_element(dataset, 0x0020_0012, "IS", b"1.5x")
    set_raw_element(dataset, 0x0029_1010, "UN", b"\xe0\x7f\x10\x00OW" * 4000)
    set_raw_element(dataset, 0x0029_1011, "FD", b"abcdefgh")


@register_variant
def with_private_sequence_of_unknown_vr(datasets):
    """Add a UN sequence whose implicit VR items contain tags that must not be read as top-level ones."""
    inner = struct.pack("<HHI", 0x20, 0x32, 6) + b"0\\0\\0 "
    element = struct.pack("<HH2sHI", 0x29, 0x1010, b"UN", 0, 2**32 - 1) + struct.pack(
        "<HHI", 0xFFFE, 0xE000, 2**32 - 1
    )
    element += inner + struct.pack("<HHIHHI", 0xFFFE, 0xE00D, 0, 0xFFFE, 0xE0DD, 0)
    # An unknown VR, then a missing VR.
    element += b"\x29\0\x11\x10ZX\2\0ab" + b"\x29\0\x12\x10\2\0\0\0cd"
    pixels = b"\xe0\x7f\x10\x00OW"
    return {str(n): to_bytes(d).replace(pixels, element + pixels, 1) for n, d in enumerate(datasets)}


# NIfTI


def build_nifti_image(datasets, axes=(0, 1, 2), flips=(1, 1, 1)):
    image = builders.make_nifti_image(build_volume(datasets))
    return image.as_reoriented(np.transpose([axes, flips]))


EQUIVALENT_VARIANTS["nifti"] = lambda datasets: {"ct.nii": build_nifti_image(datasets).to_bytes()}
EQUIVALENT_VARIANTS["nifti_coronal_order"] = lambda d: {
    "ct": build_nifti_image(d, (0, 2, 1), (-1, 1, -1)).to_bytes()
}
EQUIVALENT_VARIANTS["nifti_z_first_gzipped"] = lambda d: {
    "ct.nii.gz": gzip.compress(build_nifti_image(d, (2, 1, 0)).to_bytes(), 1)
}


@register_variant
def with_nifti_scaled_to_16_bits(datasets):
    image = build_nifti_image(datasets, flips=(-1, -1, -1))
    scaled = nibabel.Nifti1Image(image.get_fdata() + 0.25, image.affine, dtype=np.uint16)
    return {"ct.nii": scaled.to_bytes()}


@register_variant
def with_nifti2_big_endian_floats_in_metres(datasets):
    image = build_nifti_image(datasets)
    values = image.get_fdata()[..., None]
    values[:3] = np.nan
    header = nibabel.Nifti2Header(endianness=">")
    header.set_data_dtype(">f8")
    header.set_xyzt_units("meter")
    return {
        "ct.nii": nibabel.Nifti2Image(values, np.diag([1e-3] * 3 + [1]) @ image.affine, header).to_bytes()
    }


@register_variant
def with_nifti_qform_only(datasets):
    image = build_nifti_image(datasets, (1, 0, 2))
    image.set_qform(image.affine, 1)
    image.set_sform(None, 0)
    buffer = io.BytesIO()
    image.to_stream(buffer)
    return {"ct.nii": buffer.getvalue()}
