"""Clients for remote DICOM systems, over DICOMweb or DIMSE.

``client`` searches and retrieves at the PACS, through ``dicomweb_client`` or ``dimse.client``.
``sender`` stores instances at any ``Destination``. ``series_loader`` loads a PACS series for a
labelling job.
"""

from bodyrange.pacs.client import PacsClient
from bodyrange.pacs.query_levels import ResultsTruncatedError, build_resource_path

__all__ = ["PacsClient", "ResultsTruncatedError", "build_resource_path"]
