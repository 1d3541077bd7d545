"""Identification, normalization and comparison of DICOM instance files.

Every stored instance is an uncompressed DICOM Part 10 file or a Part 10 member of an uploaded zip,
whatever its form on arrival. Comparisons are conservative: files that cannot be parsed count as different.
"""

import hashlib
import math
import re
import sys
import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Literal

lazy from pydicom import DataElement, Dataset, dcmread

from bodyrange.errors import BodyrangeError
from bodyrange.io import InputFile, Instance, archives, read_instance
from bodyrange.io.dicom_attributes import DEFLATED_LITTLE_ENDIAN, PRIVATE_CREATOR
from bodyrange.io.dicom_index import find_data_set_offset
from bodyrange.io.dicom_parser import parse_header
from bodyrange.io.dicom_reader import HEADER_PREFIX_BYTES
from bodyrange.io.files import CHUNK_BYTES, READ_ERRORS, check_inflated_size, iter_chunks
from bodyrange.io.patient_key import compute_patient_key, is_same_patient
from bodyrange.limits import Limits
from bodyrange.store.spool import Spool
lazy from bodyrange.io import transcoding
lazy from bodyrange.labels.enrichment import tags

PART10_PREFIX_BYTES = 140
"""Number of leading bytes that ``has_part10_prefix`` needs."""
_PREAMBLE_BYTES = 128
_PART10_MAGIC = b"DICM\x02\0\0\0UL\x04\0"
"""The bytes after the preamble: "DICM" and the header of FileMetaInformationGroupLength in explicit VR."""

_SUBSET_SUFFIX_PATTERN = re.compile(r"\[\S+ only, \d+ of \d+[^\]]*\]$")
"""Matches the SeriesDescription suffix of a served subset. The format is fixed: it is in files at the PACS."""
_CREATOR_SEARCH_BYTES = 1 << 18
_FIRST_CONTENT_GROUP = 0x0040
"""Reports, documents and waveforms are in this group and above. A PACS may coerce the lower groups."""
_PIXEL_GROUP = 0x7FE0
_GEOMETRY_KEYWORDS = (
    "Rows",
    "Columns",
    "ImagePositionPatient",
    "ImageOrientationPatient",
    "PixelSpacing",
    "RescaleSlope",
    "RescaleIntercept",
)
"""The attributes that make the same pixel data another image."""
_NO_IMAGE_LIMITS = Limits(
    max_instances=sys.maxsize, max_pixels=sys.maxsize, max_side_mm=math.inf, max_length_mm=math.inf
)


class Part10Normalizer:
    """Creates uncompressed Part 10 copies in ``directory``, at most one per input file. Thread-safe."""

    def __init__(self, spool: Spool, directory: Path, max_bytes: int) -> None:
        self._spool, self._directory, self._max_bytes = spool, directory, max_bytes
        self._copies: dict[InputFile, Path] = {}
        self._locks: dict[InputFile, threading.Lock] = {}

    def normalize_file(self, file: InputFile) -> Path:
        """Return the path of ``file`` if it is an uncompressed Part 10 file, otherwise that of a converted copy."""
        if file.path and not file.member and _is_part10_file(file.path):
            return file.path
        if _is_part10_file(extracted_path := self.extract_file(file)):
            return extracted_path
        with (
            extracted_path.open("rb") as source,
            (normalized_path := extracted_path.with_suffix(".dcm")).open("wb") as target,
        ):
            self._spool.check_free_space(extracted_path.stat().st_size)
            _, chunks = transcoding.prepare_for_sending(transcoding.iter_file_chunks(source), lambda _: True)
            target.writelines(chunks)
        return normalized_path

    def extract_file(self, file: InputFile) -> Path:
        """Return the path of a copy of ``file`` without zip or gzip compression.

        Raises:
            BodyrangeError: The file is damaged, or exceeds ``max_bytes`` or the free disk space.
        """
        with self._locks.setdefault(file, threading.Lock()):
            if file not in self._copies:
                self._copies[file] = self._write_extracted_copy(file)
        return self._copies[file]

    def _write_extracted_copy(self, file: InputFile) -> Path:
        copy_path = self._directory / uuid.uuid4().hex
        with copy_path.open("wb") as target:
            for chunk in _iter_decompressed_chunks(file):
                self._spool.check_free_space(len(chunk))
                if target.tell() + len(chunk) > self._max_bytes:
                    raise BodyrangeError(
                        "too_large",
                        f"A decompressed file exceeds the request limit of {self._max_bytes} bytes.",
                    )
                target.write(chunk)
        return copy_path


def read_received_instance(source: InputFile | Path | bytes) -> Instance:
    """Read the header of an instance to store and forward. The labeller's limits on images do not apply.

    Raises:
        BodyrangeError: The file is damaged, is not DICOM, has an invalid UID or is too large to inflate.
    """
    instance = read_instance(source, _NO_IMAGE_LIMITS)
    if instance.transfer_syntax == DEFLATED_LITTLE_ENDIAN:
        with instance.file.open() as stream:
            size = instance.file.get_size(stream) or 0
            stream.seek(find_data_set_offset(stream))
            check_inflated_size(stream, size)
    return instance


def has_part10_prefix(data: bytes) -> bool:
    """Return whether ``data`` begins like a DICOM Part 10 file."""
    return data.startswith(_PART10_MAGIC, _PREAMBLE_BYTES)


def is_same_dataset(first_file: InputFile, second_file: InputFile) -> bool:
    """Return whether two files are identical after their file meta groups, which only identify the writer."""
    if archives.is_same_deflated_data(first_file, second_file):
        return True
    with first_file.open(read_all=True) as first_stream, second_file.open(read_all=True) as second_stream:
        for stream in (first_stream, second_stream):
            stream.seek(find_data_set_offset(stream))
        while (chunk := first_stream.read(CHUNK_BYTES)) == second_stream.read(CHUNK_BYTES):
            if not chunk:
                return True
    return False


def _is_part10_file(path: Path) -> bool:
    with path.open("rb", 0) as file:
        return has_part10_prefix(file.read(PART10_PREFIX_BYTES))


def _iter_decompressed_chunks(file: InputFile) -> Iterator[bytes]:
    try:
        with file.open(read_all=True) as stream:
            yield from iter_chunks(stream)
    except READ_ERRORS as error:
        raise BodyrangeError("damaged", "A file is damaged and cannot be decompressed.") from error


@dataclass(frozen=True)
class InstanceUids:
    """The UIDs of an instance. The field names are also columns of the ``instances`` table."""

    study_uid: str
    series_uid: str
    sop_uid: str
    sop_class_uid: str
    transfer_syntax: str

    @classmethod
    def from_instance(cls, instance: Instance, series_uid: str | None) -> InstanceUids:
        """Collect the UIDs of ``instance``, with ``series_uid`` as its SeriesInstanceUID.

        Raises:
            BodyrangeError: ``bad_uid`` if a UID is missing.
        """
        uids = (instance.study_uid, series_uid, instance.sop_uid, instance.sop_class_uid)
        if not (all(uids) and instance.transfer_syntax):
            raise BodyrangeError(
                "bad_uid",
                "The instance lacks its study, series, SOP Instance, SOP Class or transfer syntax UID.",
            )
        return cls(*map(str, (*uids, instance.transfer_syntax)))


@dataclass(frozen=True)
class IngestResult:
    """The outcome of ingesting one file."""

    outcome: Literal["stored", "duplicate", "replaced", "refused"]
    """``replaced``: different content arrived under an existing UID. The new version is served; both are stored.

    An instance of another patient under an existing series' UIDs is ``stored``, as a UID conflict.
    """
    uids: InstanceUids | None
    """None if the file could not be parsed."""
    error: BodyrangeError | None = None


def compute_image_digest(file: InputFile) -> str:
    """Return a digest of the encoded pixel data and its geometry. Enrichment does not change it.

    For a Deflated instance, or one without pixel data, it covers the whole data set. Digests are stored.
    """
    with file.open(read_all=True) as stream:
        header = parse_header(stream, stream.read(HEADER_PREFIX_BYTES), file.get_size(stream))
        digest = hashlib.sha256(repr([header.attributes.get(name) for name in _GEOMETRY_KEYWORDS]).encode())
        spans = [header.pixel_span] if header.pixel_span else [span for span, _, _ in header.fragments[1:]]
        if header.deflated_offset is not None or not spans:
            stream.seek(0)
            spans = [(find_data_set_offset(stream), sys.maxsize)]
        for offset, size in spans:
            stream.seek(offset)
            while size > 0 and (chunk := stream.read(min(size, CHUNK_BYTES))):
                digest.update(chunk)
                size -= len(chunk)
    return digest.hexdigest()[:32]


def is_from_subset(instance: Instance) -> bool:
    """Return whether the SeriesDescription of ``instance`` marks it as part of a subset served by bodyrange."""
    return bool(_SUBSET_SUFFIX_PATTERN.search(instance.metadata.description or ""))


def is_same_instance(file: InputFile, original: InputFile) -> bool:
    """Return whether ``file`` equals ``original`` or is an enriched copy of it.

    A client may send a served copy back, and that copy must not replace the original.
    """
    return is_same_dataset(file, original) or _is_enriched_copy(file, original)


def _is_enriched_copy(file: InputFile, original: InputFile) -> bool:
    """Return whether ``file`` is ``original`` with enrichment tags, possibly in another transfer syntax."""
    with file.open() as stream:
        if PRIVATE_CREATOR.encode() not in stream.read(_CREATOR_SEARCH_BYTES):
            return False
    try:
        first, second = _parse_for_comparison(file.read_bytes(), original.read_bytes())
        if not _has_same_pixels(first, second):
            return False
        return _list_unenriched_elements(first) == _list_unenriched_elements(second)
    except Exception:  # pydicom raises many exception types for a malformed element.
        return False


def is_same_image(local_bytes: bytes, remote_bytes: bytes) -> bool:
    """Return whether two Part 10 files have the same patient, study, series, geometry and pixel data.

    Instances without pixel data are compared by their content elements instead.
    """
    try:
        local, remote = _parse_for_comparison(local_bytes, remote_bytes)
        keys = (
            compute_patient_key(read_received_instance(file).patient) for file in (local_bytes, remote_bytes)
        )
        keywords = "StudyInstanceUID", "SeriesInstanceUID", *_GEOMETRY_KEYWORDS
        if not is_same_patient(*keys) or any(
            local.get(keyword) != remote.get(keyword) for keyword in keywords
        ):
            return False
        return (
            _has_same_pixels(local, remote)
            if "PixelData" in local
            else _list_content_elements(local) == _list_content_elements(remote)
        )
    except Exception:  # pydicom raises many exception types for a malformed element.
        return False


def _parse_for_comparison(*files: bytes) -> list[Dataset]:
    """Parse ``files``, decompressing them only if their transfer syntaxes differ: a codec may be unavailable."""
    if len({transcoding.read_transfer_syntax(BytesIO(file)) for file in files}) == 1:
        return [dcmread(BytesIO(file), force=True) for file in files]
    return [dcmread(BytesIO(transcoding.transcode_instance(file))) for file in files]


def _has_same_pixels(first: Dataset, second: Dataset) -> bool:
    return all(first.get(keyword) == second.get(keyword) for keyword in ("Rows", "Columns", "PixelData"))


def _list_unenriched_elements(dataset: Dataset) -> list[DataElement]:
    """List the standard elements, excluding pixel data, group lengths and the tags that enrichment writes."""
    elements = (
        element for element in dataset if not (element.tag.is_private or tags.is_series_tag(element.tag))
    )
    return [element for element in elements if element.tag.element and element.tag.group < _PIXEL_GROUP]


def _list_content_elements(dataset: Dataset) -> list[DataElement]:
    return [
        element
        for element in dataset
        if element.tag.group >= _FIRST_CONTENT_GROUP and not tags.is_series_tag(element.tag)
    ]
