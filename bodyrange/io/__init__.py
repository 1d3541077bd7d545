"""Read DICOM and volume files from directories, archives, memory or a PACS.

Every entry point (HTTP API, command line, library) uses this pipeline:

1. ``discovery`` walks the input (``files``, ``archives``) and reads each header into an ``Instance``
   (``dicom_reader``, ``volume_reader``).
2. ``grouping`` groups the instances into ``Series``; ``stacks`` sorts the slices of each.
3. ``assembly`` decodes only the required slices (``pixels``, ``codecs``) into a ``Volume``, and
   ``intensity`` corrects HU offsets, clipping and fill values.

MR takes ``mr_attributes``, ``mr_stacks`` and ``mr_assembly`` in steps 1 to 3, and gives ``OrientedVolume``s.

``transcoding`` converts complete instances between transfer syntaxes for sending.
"""

from bodyrange.io.dicom_reader import is_uid, read_instance
from bodyrange.io.discovery import find_series, find_series_in_metadata
from bodyrange.io.files import InputFile, SkippedFile
from bodyrange.io.grouping import DiscoveryResult
from bodyrange.io.instance import Instance, PatientInfo
from bodyrange.io.series import Series
from bodyrange.limits import Limits

__all__ = [
    "DiscoveryResult",
    "InputFile",
    "Instance",
    "Limits",
    "PatientInfo",
    "Series",
    "SkippedFile",
    "find_series",
    "find_series_in_metadata",
    "is_uid",
    "read_instance",
]
