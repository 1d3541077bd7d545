"""A synthetic CT series for demonstrations and tests: the average of many torsos, with added noise.

``scripts/make_demo.py`` builds the average. Its output file lists the public source scans.
"""

from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid

from bodyrange.errors import BodyrangeError
from bodyrange.models.anatomy import LANDMARKS_V1, TRUNK_MM
from bodyrange.models.volume import AIR_HU, MAX_HU, PIXEL_MM, Volume

TORSO_PATH = Path(__file__).with_name("demo-torso.npz")
Z_MM = np.arange(-35.0, 571.0, 5.0)
"""Slice positions. The body coordinate is ``z / TRUNK_MM``."""
_LEVELS_MM = {name: landmark.coordinate * TRUNK_MM for name, landmark in LANDMARKS_V1.items()}
LANDMARKS_MM = {name: z for name, z in _LEVELS_MM.items() if Z_MM[0] < z < Z_MM[-1]}

_PATIENT_NAME = "Synthetic^Torso"
_SIDE, _NOISE_HU, _INTERCEPT = 192, 9.0, -1024
_EMPTY_ATTRIBUTES = [
    "PatientBirthDate",
    "PatientSex",
    "ReferringPhysicianName",
    "AccessionNumber",
    "PositionReferenceIndicator",
    "KVP",
]


def volume() -> Volume:
    """Return the synthetic torso. The noise is the same on every call."""
    with np.load(TORSO_PATH) as stored:
        torso = stored["hu"]
    margin = (_SIDE - torso.shape[1]) // 2
    hu = np.pad(torso, [(0, 0), (margin, margin), (0, 0)], constant_values=AIR_HU)
    noise = np.random.default_rng(0).standard_normal(hu.shape, np.float32) * _NOISE_HU
    return Volume.from_axial_slices(np.clip(hu + np.round(noise), AIR_HU, MAX_HU).astype(np.int16), Z_MM)


def build_datasets(source_volume: Volume | None = None, *, seed: int | None = None) -> list[Dataset]:
    """Build CT Image instances, by increasing z.

    Args:
        source_volume: Defaults to the synthetic torso.
        seed: Makes the UIDs reproducible. By default they are random.
    """
    source_volume = source_volume or volume()

    def make_uid(purpose: object) -> str:
        return generate_uid(entropy_srcs=None if seed is None else [f"bodyrange demo {seed} {purpose}"])

    series_uids = {
        keyword: make_uid(keyword)
        for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
    }
    thickness_mm = np.diff(source_volume.z_mm).min() if len(source_volume.hu) > 1 else 5.0
    instances = []
    for number, (hu, z_mm) in enumerate(zip(source_volume.hu, source_volume.z_mm, strict=True), 1):
        dataset = _build_image_dataset(hu)
        _set_attributes(dataset, series_uids | {"SOPInstanceUID": make_uid(number), "InstanceNumber": number})
        dataset.ImagePositionPatient = [
            round(float(mm), 3) for mm in source_volume.get_position_mm(z_mm, 0, 0)
        ]
        dataset.ImageOrientationPatient = source_volume.axes[::-1].round(6).ravel().tolist()
        dataset.SliceThickness = round(float(thickness_mm), 3)
        dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
        instances.append(dataset)
    return instances


def write_series(output_directory: Path, instances: list[Dataset] | None = None) -> list[Path]:
    """Write ``instances`` (default: the synthetic torso) to ``output_directory``; return the paths.

    Raises:
        BodyrangeError: ``folder_in_use`` if it would overwrite a file that the demo did not write.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for number, dataset in enumerate(build_datasets(seed=0) if instances is None else instances, 1):
        paths.append(output_directory / f"{number:04}.dcm")
        if paths[-1].exists() and _PATIENT_NAME.encode() not in paths[-1].read_bytes():
            raise BodyrangeError(
                "folder_in_use", f"{paths[-1]} exists and is not a demo file. Choose another directory."
            )
        dataset.save_as(paths[-1], enforce_file_format=True)
    return paths


def _set_attributes(dataset: Dataset, values: dict[str, object]) -> None:
    for keyword, value in values.items():
        setattr(dataset, keyword, value)


def _build_image_dataset(hu: np.ndarray) -> Dataset:
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset.file_meta.MediaStorageSOPClassUID = CTImageStorage
    _set_attributes(
        dataset,
        dict.fromkeys(_EMPTY_ATTRIBUTES)
        | {
            "SOPClassUID": CTImageStorage,
            "Modality": "CT",
            "ImageType": ["DERIVED", "SECONDARY", "AXIAL"],
            "PatientName": _PATIENT_NAME,
            "PatientID": "SYNTHETIC",
            "StudyID": "1",
            "StudyDate": "20000101",
            "StudyTime": "120000",
            "StudyDescription": "bodyrange demo",
            "SeriesDescription": "Synthetic torso, not a patient",
            "SeriesNumber": 1,
            "AcquisitionNumber": 1,
            "Manufacturer": "bodyrange",
            "PatientPosition": "HFS",
            "ImageLaterality": "U",
            "SamplesPerPixel": 1,
            "PhotometricInterpretation": "MONOCHROME2",
            "Rows": hu.shape[0],
            "Columns": hu.shape[1],
            "PixelSpacing": [PIXEL_MM, PIXEL_MM],
            "BitsAllocated": 16,
            "BitsStored": 12,
            "HighBit": 11,
            "PixelRepresentation": 0,
            "RescaleIntercept": _INTERCEPT,
            "RescaleSlope": 1,
            "WindowCenter": 40,
            "WindowWidth": 400,
        },
    )
    dataset.add_new("PixelData", "OW", (hu - _INTERCEPT).astype("<u2").tobytes())
    return dataset
