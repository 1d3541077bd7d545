"""Load a study or series from the PACS for a labelling job, retrieving as few instances as possible.

DICOMweb provides every header as metadata. DIMSE has no metadata service: if C-FIND returns
ImagePositionPatient, the headers of similar slices are derived from the first one, and each slice
that labelling needs is retrieved and compared with its derived header. If one differs, or if
C-FIND returns no positions, all instances are retrieved.
"""

import json
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bodyrange.errors import BodyrangeError
from bodyrange.io import (
    DiscoveryResult,
    InputFile,
    Instance,
    Limits,
    SkippedFile,
    find_series_in_metadata,
    read_instance,
)
from bodyrange.io.dicom_attributes import can_decode_syntax
from bodyrange.io.dicom_json import JsonAttributes, get_json_key, get_json_value
from bodyrange.io.patient_key import compute_json_patient_key, compute_patient_key, is_same_patient
from bodyrange.io.stacks import build_main_stack
from bodyrange.limits import LimitTracker
from bodyrange.modalities import MODALITIES
from bodyrange.models.volume import STEP_MM
from bodyrange.pacs.client import PacsClient
from bodyrange.pacs.dicomweb_client import DicomWebClient, is_missing_frame_metadata
from bodyrange.pacs.dimse.client import DimseClient
from bodyrange.pacs.query_levels import SERIES_INSTANCE_COUNT_TAG, get_reported_count
lazy from bodyrange.io.assembly import select_required_slices

_FetchInstances = Callable[[Iterable[str]], list[Instance | SkippedFile]]
"""Returns the entries for the given SOP Instance UIDs, retrieving each instance at most once."""

_POSITION_KEYWORDS = ("InstanceNumber", "AcquisitionNumber", "ImagePositionPatient")
_GROUPING_KEYWORDS = (
    "SOPClassUID",
    "ImageType",
    "ImageOrientationPatient",
    "Rows",
    "Columns",
    "PixelSpacing",
)
_RETURN_KEYWORDS = (*_POSITION_KEYWORDS, *_GROUPING_KEYWORDS, "NumberOfFrames")
"""C-FIND return keys. A PACS is required to support only InstanceNumber."""
_MIN_SAMPLED_SLICES = 8
"""Smaller groups are retrieved completely."""
_POSITION_TOLERANCE_MM = 0.11
"""Scanners round positions to as much as 0.1 mm."""


def load_pacs_series(
    pacs: PacsClient,
    study_uid: str | None,
    series_uid: str | None,
    limits: Limits,
    local_files: Sequence[InputFile] = (),
) -> DiscoveryResult:
    """Discover the series of a study, or one series, at the PACS.

    Args:
        pacs: Must stay open, with its temporary directory, until the series have been read.
        study_uid: If None, it is looked up from ``series_uid``.
        series_uid: If None, all series of the study are loaded.
        limits: Limits on the number and size of the instances.
        local_files: Locally stored files of the series, named by SOP Instance UID. Those that the
            PACS lacks are added to the series.
    """
    if study_uid is None and series_uid:
        rows = pacs.search("series", {"SeriesInstanceUID": series_uid, "includefield": "StudyInstanceUID"})
        study_uid = get_json_value(next(rows, {}), "StudyInstanceUID")
    if study_uid is None:
        raise _build_not_found_error()
    loader = _SeriesLoader(pacs, study_uid, limits)
    if isinstance(pacs.protocol_client, DicomWebClient):
        metadata = loader.filter_complete_metadata(pacs.protocol_client.iter_metadata(study_uid, series_uid))
    else:
        metadata = iter(())
        loader.load_dimse_headers(pacs.protocol_client, series_uid)
    return find_series_in_metadata(
        metadata, loader.load_pixel_source, limits, loader.iter_entries(local_files)
    )


class _SeriesLoader:
    def __init__(self, pacs: PacsClient, study_uid: str, limits: Limits) -> None:
        self._pacs, self._study_uid, self._limits = pacs, study_uid, limits
        self._limit_tracker = LimitTracker(limits)
        self._entries: list[Instance | SkippedFile] = []
        """The instances that DICOMweb metadata does not describe."""
        self._fetched: dict[tuple[str, str], Instance | SkippedFile] = {}
        self._sop_uids: set[str | None] = set()
        self._patient_keys: set[str | None] = set()

    def filter_complete_metadata(self, metadata: Iterable[JsonAttributes]) -> Iterator[JsonAttributes]:
        """Yield the complete items of ``metadata``, and retrieve the instances of the incomplete ones."""
        incomplete = []
        for dataset in metadata:
            self._sop_uids.add(get_json_value(dataset, "SOPInstanceUID"))
            self._patient_keys.add(compute_json_patient_key(dataset))
            if get_json_value(dataset, "Modality") in MODALITIES and is_missing_frame_metadata(dataset):
                incomplete.append(
                    (get_json_value(dataset, "SeriesInstanceUID"), get_json_value(dataset, "SOPInstanceUID"))
                )
            else:
                yield dataset
        for series_uid, sop_uid in incomplete:
            self._entries += self._fetch_instances(series_uid, [sop_uid])

    def load_dimse_headers(self, client: DimseClient, series_uid: str | None) -> None:
        parameters = {"SeriesInstanceUID": series_uid or "", "includefield": SERIES_INSTANCE_COUNT_TAG}
        series_rows = self._pacs.search("series", parameters, self._study_uid)
        instance_counts = {
            get_json_value(row, "SeriesInstanceUID"): get_reported_count(row) for row in series_rows
        }
        if not instance_counts:
            raise _build_not_found_error()
        for uid, instance_count in instance_counts.items():
            if rows := client.find_instances(self._study_uid, uid, instance_count, _RETURN_KEYWORDS):
                self._limit_tracker.add(instance_count=len(rows))
                self._entries += sample_headers(rows, partial(self._fetch_instances, uid))
            else:
                self._limit_tracker.add(instance_count=instance_count or 0)
                self._entries += self._fetch_instances(
                    uid, client.retrieve_series(self._study_uid, uid, instance_count).byte_ranges
                )
        self._sop_uids |= {
            entry.file if isinstance(entry, SkippedFile) else entry.sop_uid for entry in self._entries
        }
        self._patient_keys |= {
            compute_patient_key(entry.patient) for entry in self._entries if isinstance(entry, Instance)
        }

    def iter_entries(self, local_files: Sequence[InputFile]) -> Iterator[Instance | SkippedFile]:
        """Yield the retrieved entries, then the same patient's ``local_files`` that the PACS lacks.

        Must be consumed after the metadata.
        """
        yield from self._entries
        for file in local_files:
            if file.name not in self._sop_uids:
                entry = self._read_entry(file)
                if isinstance(entry, SkippedFile) or self._matches_pacs_patient(entry):
                    yield entry

    def load_pixel_source(self, instance: Instance) -> Path | bytes:
        if instance.layout and instance.file.path:
            return instance.file.path
        if not (instance.series_uid and instance.sop_uid):
            raise BodyrangeError("pacs_error", "The PACS's metadata has an instance without UIDs.")
        with self._pacs.retrieve_instance(
            self._study_uid, instance.series_uid, instance.sop_uid, can_decode_syntax
        ) as file:
            return file.read()

    def _fetch_instances(self, series_uid: str, sop_uids: Iterable[str]) -> list[Instance | SkippedFile]:
        temp_storage = self._pacs.temp_storage
        assert temp_storage.directory is not None
        requested_uids = list(sop_uids)
        new_uids = [uid for uid in dict.fromkeys(requested_uids) if (series_uid, uid) not in self._fetched]
        files = self._pacs.retrieve_instances(self._study_uid, series_uid, new_uids, can_decode_syntax)
        for uid, file in zip(new_uids, files, strict=True):
            path = temp_storage.directory / uuid.uuid4().hex
            with file, path.open("wb") as target:
                temp_storage.copy_stream(file, target)
                self._limit_tracker.add(decompressed_bytes=target.tell())
            self._fetched[series_uid, uid] = self._read_entry(InputFile(uid, path))
        return [self._fetched[series_uid, uid] for uid in requested_uids]

    def _matches_pacs_patient(self, instance: Instance) -> bool:
        patient_key = compute_patient_key(instance.patient)
        return instance.study_uid == self._study_uid and all(
            is_same_patient(key, patient_key) for key in self._patient_keys if key
        )

    def _read_entry(self, file: InputFile) -> Instance | SkippedFile:
        try:
            return read_instance(file, self._limits)
        except BodyrangeError as error:
            return SkippedFile(file.name, error.message, error.code)


def sample_headers(rows: list[JsonAttributes], fetch: _FetchInstances) -> list[Instance | SkippedFile]:
    """Return an entry for each C-FIND row. Entries that were not retrieved have no pixel layout."""
    groups: dict[str, list[JsonAttributes]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: _get_number(row, "InstanceNumber") or 0):
        grouping_values = [
            row.get(get_json_key(keyword)) for keyword in (*_GROUPING_KEYWORDS, "NumberOfFrames")
        ]
        groups[json.dumps([*grouping_values, _get_position_mm(row) is None])].append(row)
    entries = []
    for group in groups.values():
        sampled = _sample_group(group, fetch)
        entries += sampled or fetch(map(_get_sop_uid, group))
    return entries


def _sample_group(rows: list[JsonAttributes], fetch: _FetchInstances) -> list[Instance | SkippedFile] | None:
    """Derive the headers of ``rows`` from a sample. Return None if the sample contradicts them."""
    if len(rows) < _MIN_SAMPLED_SLICES:
        return None
    # The second slice reveals interleaved phases, which the first and last would not.
    probe_uids = [_get_sop_uid(rows[index]) for index in (0, 1, -1)]
    first, _, last = fetch(probe_uids)
    if not (isinstance(first, Instance) and isinstance(last, Instance)):
        return None
    if first.mr_frames or last.mr_frames:  # C-FIND does not reveal echoes, phase images or maps.
        return None
    if first.modality != "CT" and not first.frames:
        return _derive_non_ct_instances(rows, first, last)
    if (centres_mm := _compute_centres_mm(rows, first, last)) is None:
        return None
    derived = {
        _get_sop_uid(row): _derive_instance(first, row, centre)
        for row, centre in zip(rows, centres_mm, strict=True)
    }
    sample_uids = [*probe_uids, *_list_required_uids(list(derived.values()))]
    fetched = dict(zip(sample_uids, fetch(sample_uids), strict=True))
    if not all(_matches_derived(entry, derived[uid]) for uid, entry in fetched.items()):
        return None
    return [fetched.get(uid, instance) for uid, instance in derived.items()]


def _derive_non_ct_instances(
    rows: list[JsonAttributes], first: Instance, last: Instance
) -> list[Instance | SkippedFile] | None:
    """Derive the headers of ``rows`` from ``first``. Return None if their z ranges cannot be derived."""
    spans_mm: list[tuple[float, float] | None] = [None] * len(rows)
    if first.z_span_mm and first.frame_of_reference:
        z_mm = [position[2] for position in map(_get_position_mm, rows) if position]
        if len(z_mm) < len(rows) or not last.z_span_mm:
            return None
        bottom, top = first.z_span_mm
        if abs(bottom + z_mm[-1] - z_mm[0] - last.z_span_mm[0]) > _POSITION_TOLERANCE_MM:
            return None
        spans_mm = [(bottom + z - z_mm[0], top + z - z_mm[0]) for z in z_mm]
    return [
        replace(first, file=InputFile(_get_sop_uid(row)), sop_uid=_get_sop_uid(row), z_span_mm=span_mm)
        for row, span_mm in zip(rows, spans_mm, strict=True)
    ]


def _compute_centres_mm(
    rows: list[JsonAttributes], first: Instance, last: Instance
) -> NDArray[np.float64] | None:
    """Return the slice centres from the C-FIND positions, or None if those are missing or do not apply."""
    if not _get_position_mm(rows[0]) or len(first.frames) != 1 or len(last.frames) != 1:
        return None
    return np.array([_get_position_mm(row) for row in rows]) + first.frames[0].plane.half_diagonal_mm


def _derive_instance(template: Instance, row: JsonAttributes, centre_mm: NDArray[np.float64]) -> Instance:
    acquisition = _get_number(row, "AcquisitionNumber")
    return replace(
        template,
        file=InputFile(_get_sop_uid(row)),
        sop_uid=_get_sop_uid(row),
        number=_get_number(row, "InstanceNumber") or 0,
        acquisition_number=template.acquisition_number if acquisition is None else acquisition,
        frames=(template.frames[0]._replace(centre_mm=tuple(centre_mm.tolist())),),
        layout=None,
        warnings=(),
    )


def _list_required_uids(instances: list[Instance]) -> list[str]:
    stack = build_main_stack(instances)
    assert stack is not None
    return [str(stack.slices[index].instance.sop_uid) for index in select_required_slices(stack, STEP_MM)]


def _matches_derived(entry: Instance | SkippedFile, derived: Instance) -> bool:
    if isinstance(entry, SkippedFile) or len(entry.frames) != 1:
        return False
    (frame,), (expected,) = entry.frames, derived.frames
    return (
        bool(np.abs(np.subtract(frame.centre_mm, expected.centre_mm)).max() <= _POSITION_TOLERANCE_MM)
        and frame._replace(centre_mm=expected.centre_mm) == expected
        and (entry.series_key, entry.acquisition_number) == (derived.series_key, derived.acquisition_number)
        and entry.frame_of_reference == derived.frame_of_reference
    )


def _get_sop_uid(row: JsonAttributes) -> str:
    return get_json_value(row, "SOPInstanceUID")


def _get_number(row: JsonAttributes, keyword: str) -> float | None:
    number = get_json_value(row, keyword)
    return number if isinstance(number, int | float) else None


def _get_position_mm(row: JsonAttributes) -> list[float] | None:
    position = row.get(get_json_key("ImagePositionPatient"), {}).get("Value") or []
    is_valid = len(position) == 3 and all(
        isinstance(coordinate, int | float) and abs(coordinate) < 1e7 for coordinate in position
    )
    return position if is_valid else None


def _build_not_found_error() -> BodyrangeError:
    return BodyrangeError("pacs_not_found", "The PACS holds no study or series with this UID.")
