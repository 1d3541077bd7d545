"""Builders of the formats used in research data sets: ITK images, DICOM SEG and tar archives."""

import io
import tarfile

import numpy as np
import SimpleITK
from pydicom.uid import generate_uid
lazy import highdicom
lazy from pydicom.sr.codedict import codes

from bodyrange.models.volume import PIXEL_MM


def build_itk_image(volume, values=None):
    """Convert an evenly spaced axial volume to a SimpleITK image; ``values`` replaces its voxels."""
    image = SimpleITK.GetImageFromArray(volume.hu if values is None else values)
    image.SetSpacing((PIXEL_MM, PIXEL_MM, volume.z_mm[1] - volume.z_mm[0]))
    image.SetOrigin(volume.get_position_mm(volume.z_mm[0], 0, 0).tolist())
    return image


def build_tar(files, compression=""):
    buffer = io.BytesIO()
    options = {"gz": {"compresslevel": 1}, "bz2": {"compresslevel": 1}, "xz": {"preset": 0}}.get(
        compression, {}
    )
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}", **options) as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def write_seg(datasets, masks, path, segmentation_type="BINARY"):
    """Write a DICOM SEG of ``datasets``. ``masks`` maps segment labels to boolean ``[slice, row, column]``."""
    for dataset in datasets:
        for keyword in (
            "PatientBirthDate",
            "PatientSex",
            "AccessionNumber",
            "StudyID",
            "StudyDate",
            "StudyTime",
        ):
            dataset.setdefault(keyword, "")
    descriptions = [
        highdicom.seg.SegmentDescription(
            number, name, codes.SCT.Organ, codes.SCT.Liver if number == 1 else codes.SCT.Mass, "MANUAL"
        )
        for number, name in enumerate(masks, 1)
    ]
    seg = highdicom.seg.Segmentation(
        datasets,
        np.stack(list(masks.values()), axis=-1).astype(np.uint8),
        segmentation_type,
        descriptions,
        series_instance_uid=generate_uid(),
        series_number=99,
        sop_instance_uid=generate_uid(),
        instance_number=1,
        manufacturer="Test",
        manufacturer_model_name="Test",
        software_versions="1",
        device_serial_number="1",
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    seg.save_as(path)
    return path
