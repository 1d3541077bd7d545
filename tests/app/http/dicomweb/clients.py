"""DICOMweb clients and resource paths for tests."""

from dicomweb_client import DICOMwebClient


def create_client(service, part=None):
    return DICOMwebClient(f"{service.url}{f'/parts/{part}' if part else ''}/dicomweb", timeout=150)


def get_uids(dataset):
    return dataset.StudyInstanceUID, dataset.SeriesInstanceUID, dataset.SOPInstanceUID


def build_path(dataset, part=None, depth=2):
    segments = zip(("studies", "series", "instances")[:depth], get_uids(dataset), strict=False)
    return f"{f'/parts/{part}' if part else ''}/dicomweb" + "".join(
        f"/{name}/{uid}" for name, uid in segments
    )


def get_z_mm(dataset):
    return float(dataset.ImagePositionPatient[2])
