"""Builders that convert a series to other forms: transfer syntaxes, Enhanced CT, reformats, NIfTI, zip."""

import copy
import io
import zipfile

import imagecodecs
import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.encaps import encapsulate
from pydicom.pixels import get_encoder
lazy import nibabel

from bodyrange.io.dicom_writer import encode_file_meta
from bodyrange.models.volume import PIXEL_MM


def get_stored_values(dataset):
    """Return the stored pixel values of an uncompressed instance."""
    dtype = "<i2" if dataset.PixelRepresentation else "<u2"
    return np.frombuffer(dataset.PixelData, dtype).reshape(-1, dataset.Rows, dataset.Columns).squeeze().copy()


def get_hu_values(dataset):
    return get_stored_values(dataset) * float(dataset.RescaleSlope) + float(dataset.RescaleIntercept)


def set_stored_values(dataset, values, **tags):
    """Replace the pixel data of ``dataset`` with 16-bit ``values``, and set ``tags``."""
    dataset.Rows, dataset.Columns = values.shape[-2:]
    dataset.PixelRepresentation = int(values.dtype.kind == "i")
    dataset.PixelData = values.tobytes()
    dataset.update(tags)
    dataset.HighBit = dataset.BitsStored - 1


def copy_instance(template, **tags):
    """Copy ``template`` with a new SOP Instance UID, and set ``tags``."""
    dataset = copy.deepcopy(template)
    dataset.SOPInstanceUID = uid.generate_uid()
    dataset.update(tags)
    return dataset


def to_bytes(dataset):
    buffer = io.BytesIO()
    pydicom.dcmwrite(buffer, dataset, enforce_file_format=True)
    return buffer.getvalue()


def write_datasets(datasets, directory):
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{number:04}.dcm" for number in range(1, len(datasets) + 1)]
    for dataset, path in zip(datasets, paths, strict=True):
        path.write_bytes(to_bytes(dataset))
    return paths


def make_zip(files, method=zipfile.ZIP_STORED):
    """Return a zip of a list of datasets, or of ``{name: bytes}``."""
    if not isinstance(files, dict):
        files = {f"{number:04}.dcm": to_bytes(dataset) for number, dataset in enumerate(files, 1)}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method, compresslevel=1) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def _encode_rle(frame, bits):
    options = {"samples_per_pixel": 1, "photometric_interpretation": "MONOCHROME2", "number_of_frames": 1}
    options |= {
        "bits_allocated": 16,
        "bits_stored": bits,
        "pixel_representation": int(frame.dtype.kind == "i"),
    }
    return get_encoder(uid.RLELossless).encode(frame, rows=len(frame), columns=frame.shape[1], **options)


def _to_unsigned(frame, bits):
    return frame.view(np.uint16) & (1 << bits) - 1


def _encode_lossless_jpeg(frame, bits):
    return imagecodecs.jpeg8_encode(_to_unsigned(frame, bits), lossless=True, predictor=1, bitspersample=bits)


def _encode_jpeg2000(frame, bits, **options):
    return imagecodecs.jpeg2k_encode(frame, codecformat="J2K", bitspersample=bits, **options)


ENCODERS = {
    uid.RLELossless: _encode_rle,
    uid.JPEGLossless: _encode_lossless_jpeg,
    uid.JPEGLosslessSV1: _encode_lossless_jpeg,
    uid.JPEGExtended12Bit: lambda frame, bits: imagecodecs.jpeg8_encode(frame, level=98, bitspersample=12),
    uid.JPEGLSLossless: lambda frame, bits: imagecodecs.jpegls_encode(_to_unsigned(frame, bits)),
    uid.JPEG2000Lossless: lambda frame, bits: _encode_jpeg2000(frame, bits, reversible=True),
    uid.JPEG2000: lambda frame, bits: _encode_jpeg2000(frame, bits, reversible=False, level=70),
    uid.HTJ2KLossless: lambda frame, bits: imagecodecs.htj2k_encode(frame, reversible=True),
}


def set_transfer_syntax(dataset, syntax, fragments_per_frame=1):
    """Transcode an uncompressed ``dataset`` to ``syntax`` in place, and return it."""
    if syntax in ENCODERS:
        frames = get_stored_values(dataset).reshape(-1, dataset.Rows, dataset.Columns)
        encoded = [bytes(ENCODERS[syntax](frame, dataset.BitsStored)) for frame in frames]
        dataset.add_new("PixelData", "OB", encapsulate(encoded, fragments_per_frame, has_bot=False))
        dataset["PixelData"].is_undefined_length = True
    elif syntax == uid.ExplicitVRBigEndian:
        dataset.PixelData = get_stored_values(dataset).byteswap().tobytes()
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def make_item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def make_enhanced_ct(datasets):
    """Combine slices into one Enhanced CT instance, with geometry and rescale only in functional groups."""
    first = datasets[0]
    dataset = copy_instance(first, SOPClassUID=uid.EnhancedCTImageStorage, NumberOfFrames=len(datasets))
    dataset.SharedFunctionalGroupsSequence = [
        make_item(
            PixelMeasuresSequence=[
                make_item(PixelSpacing=first.PixelSpacing, SliceThickness=first.SliceThickness)
            ],
            PlaneOrientationSequence=[make_item(ImageOrientationPatient=first.ImageOrientationPatient)],
        )
    ]
    dataset.PerFrameFunctionalGroupsSequence = [
        make_item(
            PlanePositionSequence=[make_item(ImagePositionPatient=frame.ImagePositionPatient)],
            PixelValueTransformationSequence=[
                make_item(
                    RescaleSlope=frame.RescaleSlope, RescaleIntercept=frame.RescaleIntercept, RescaleType="HU"
                )
            ],
        )
        for frame in datasets
    ]
    del dataset.ImagePositionPatient, dataset.ImageOrientationPatient, dataset.PixelSpacing
    del dataset.SliceThickness, dataset.RescaleSlope, dataset.RescaleIntercept
    dataset.PixelData = b"".join(frame.PixelData for frame in datasets)
    return dataset


def make_localizer(template):
    """Return a localizer image in the series of ``template``."""
    return copy_instance(
        template, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], ImageOrientationPatient=[1, 0, 0, 0, 0, -1]
    )


def make_reformats(datasets, stride=2, sagittal=False):
    """Return coronal (or ``sagittal``) reformats of evenly spaced axial slices, one per ``stride`` pixels."""
    values = np.array([get_stored_values(dataset) for dataset in datasets[::-1]])
    x, y, top = map(float, datasets[-1].ImagePositionPatient)
    dy, dx = map(float, datasets[0].PixelSpacing)
    dz = top - float(datasets[-2].ImagePositionPatient[2])
    reformats = []
    for i in range(0, values.shape[2 if sagittal else 1], stride):
        reformats.append(copy_instance(datasets[0], ImageType=["DERIVED", "SECONDARY", "REFORMATTED"]))
        set_stored_values(
            reformats[-1],
            values[:, :, i] if sagittal else values[:, i],
            ImagePositionPatient=[x + i * dx, y, top] if sagittal else [x, y + i * dy, top],
            ImageOrientationPatient=[0, 1, 0, 0, 0, -1] if sagittal else [1, 0, 0, 0, 0, -1],
            PixelSpacing=[dz, dy if sagittal else dx],
        )
    return reformats


def make_nifti_image(volume):
    """Convert an evenly spaced axial ``volume`` to a nibabel image."""
    step_mm = volume.z_mm[1] - volume.z_mm[0] if len(volume.hu) > 1 else 1.0
    affine = np.diag([-PIXEL_MM, -PIXEL_MM, step_mm, 1.0])
    affine[:3, 3] = volume.get_position_mm(volume.z_mm[0], 0, 0) * [-1, -1, 1]
    return nibabel.Nifti1Image(volume.hu.T, affine)


def write_nifti(volume, path):
    make_nifti_image(volume).to_filename(path)
    return path


def encode_with_syntax(dataset, syntax, encapsulated=None):
    """Encode ``dataset`` as a file that declares a transfer ``syntax`` that pydicom cannot write."""
    dataset = copy.deepcopy(dataset)
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    if encapsulated:
        dataset.add_new("PixelData", "OB", encapsulated)
        dataset.file_meta.TransferSyntaxUID = uid.RLELossless
    data = to_bytes(dataset)
    file_meta = encode_file_meta(dataset.SOPClassUID, dataset.SOPInstanceUID, syntax)
    return file_meta + data[144 + int.from_bytes(data[140:144], "little") :]
