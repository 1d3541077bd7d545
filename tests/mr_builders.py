"""DICOM MR instances that are built from an ``OrientedVolume``."""

from dataclasses import replace

import numpy as np
from pydicom import FileMetaDataset, uid
from pydicom.valuerep import DSfloat

from bodyrange.models.volume import OrientedVolume
from tests.builders import make_enhanced_ct, make_item, set_stored_values


def make_mr_abdomen(demo_volume):
    """Return the synthetic torso's abdomen with a contrast like T1."""
    volume = demo_volume.select_slices(np.flatnonzero((demo_volume.z_mm > 170) & (demo_volume.z_mm < 380)))
    oriented = volume.to_oriented()
    magnitudes = np.interp(oriented.values, [-800, -100, 40, 200, 600], [0, 900, 350, 500, 50])
    return replace(oriented, values=magnitudes.round())


def select_slices(volume, start, stop=None, step=1):
    affine = volume.affine @ (np.diag([step, 1, 1, 1]) + start * np.eye(4, k=3))
    return OrientedVolume(volume.values[start:stop:step], affine)


def _to_decimals(values):
    return [DSfloat(round(float(value), 5), auto_format=True) for value in values]


def make_mr_series(volumes, **tags):
    """Return one series with an instance for each slice of ``volumes``, numbered consecutively."""
    keywords = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
    series_tags = {keyword: uid.generate_uid() for keyword in keywords} | {"PatientID": "MR-1"} | tags
    datasets = []
    for volume in volumes:
        steps_mm = np.linalg.norm(volume.affine[:3, :3], axis=0)
        directions = (volume.affine[:3, :3] / steps_mm).T
        for index, values in enumerate(volume.values):
            dataset = make_item(
                SOPClassUID=uid.MRImageStorage,
                SOPInstanceUID=uid.generate_uid(),
                Modality="MR",
                ImageType=["ORIGINAL", "PRIMARY", "M", "ND"],
                InstanceNumber=len(datasets) + 1,
                ImagePositionPatient=_to_decimals((volume.affine @ (index, 0, 0, 1))[:3]),
                ImageOrientationPatient=_to_decimals([*directions[2], *directions[1]]),
                PixelSpacing=_to_decimals(steps_mm[1:]),
                SliceThickness=_to_decimals(steps_mm)[0],
                SamplesPerPixel=1,
                PhotometricInterpretation="MONOCHROME2",
                BitsAllocated=16,
                BitsStored=16,
                RescaleSlope=1,
                RescaleIntercept=0,
            )
            dataset.file_meta = FileMetaDataset()
            dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
            set_stored_values(dataset, values.astype(np.uint16), **series_tags)
            datasets.append(dataset)
    return datasets


def make_enhanced_mr(datasets, components):
    """Combine parallel slices into one Enhanced MR instance; ``components`` has each ComplexImageComponent."""
    dataset = make_enhanced_ct(datasets)
    dataset.SOPClassUID = uid.EnhancedMRImageStorage
    for groups, component in zip(dataset.PerFrameFunctionalGroupsSequence, components, strict=True):
        groups.PixelValueTransformationSequence[0].RescaleType = "US"
        groups.MRImageFrameTypeSequence = [
            make_item(FrameType=["ORIGINAL", "PRIMARY", "T1", "NONE"], ComplexImageComponent=component)
        ]
    return dataset
