"""The protocol-independent PACS client, and complete study listings at a PACS that limits results."""

import string
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple, Self

from bodyrange.errors import (
    PacsRefusedError,
)
from bodyrange.io.dicom_json import JsonAttributes, get_json_key, get_json_value
from bodyrange.io.patient_key import PATIENT_KEYWORDS, compute_json_patient_key, includes_patient
from bodyrange.modalities import MODALITIES
from bodyrange.pacs.caching import TempStorage
from bodyrange.pacs.connection import Destination
from bodyrange.pacs.dicomweb_client import MAX_PAGE_SIZE, DicomWebClient
from bodyrange.pacs.dimse.client import DimseClient
from bodyrange.pacs.dimse.retrieve_scu import MoveInboxes
from bodyrange.pacs.query_levels import (
    SERIES_INSTANCE_COUNT_TAG,
    QueryParameters,
    ResultsTruncatedError,
    build_resource_path,
    get_reported_count,
    may_have_modality,
)
from bodyrange.settings import Settings

_SECONDS_OF_DAY = range(24 * 3600)
_PROBE_MARGIN = timedelta(days=30)
_PATIENT_ID_CHARACTERS = set(string.ascii_letters + string.digits + string.punctuation + " ") - set("*?\\")
_UNUSED_STUDY_UID = "2.25.0"
_MAX_PATIENT_SEARCHES = 20_000
"""Limit per listing. Each character position of a PatientID takes about 90 searches."""


class PacsClient:
    """Searches and retrieves at a PACS, over DICOMweb or DIMSE. Thread-safe.

    Failures of the PACS raise a subclass of ``PacsError``.

    Args:
        settings: Supplies the concurrency, the free space limit and the default destination.
        temp_directory: Receives instances that are too large for memory.
        destination: The system to query. The default is ``BODYRANGE_PACS_URL``.
    """

    def __init__(
        self, settings: Settings, temp_directory: Path | None = None, destination: Destination | None = None
    ) -> None:
        destination = destination or Destination.from_pacs_settings(settings)
        self.temp_storage = TempStorage(temp_directory, settings.min_free_bytes)
        self.protocol_client: DicomWebClient | DimseClient
        """For the operations that only one protocol supports."""
        if destination.is_dimse:
            self.protocol_client = DimseClient(
                destination, MoveInboxes(settings), settings.pacs_prefetch, self.temp_storage
            )
        else:
            self.protocol_client = DicomWebClient(destination, settings.pacs_prefetch, self.temp_storage)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.protocol_client.close()

    def search(
        self,
        level: str,
        parameters: QueryParameters,
        study_uid: str | None = None,
        series_uid: str | None = None,
        *,
        page_size: int = MAX_PAGE_SIZE,
    ) -> Iterator[JsonAttributes]:
        """Lazily yield each match once, as DICOM JSON.

        Args:
            level: ``studies``, ``series`` or ``instances``.
            parameters: QIDO-RS matching keys and ``includefield``.
            study_uid: Restricts the search to one study.
            series_uid: Restricts the search to one series of that study.
            page_size: Matches per QIDO-RS request.

        Raises:
            ResultsTruncatedError: After the last match, if the PACS is known to have omitted some.
        """
        build_resource_path(study_uid, series_uid)
        return self.protocol_client.search(level, parameters, study_uid, series_uid, page_size)

    def find_series(self, study_uid: str, series_uid: str) -> JsonAttributes | None:
        """Return the PACS's attributes of one series, or None if the PACS has no instance of it.

        They include the instance count and the PatientID if the PACS reports these.
        """
        build_resource_path(study_uid, series_uid)
        parameters = {
            "SeriesInstanceUID": series_uid,
            "includefield": f"{SERIES_INSTANCE_COUNT_TAG},{get_json_key('PatientID')}",
        }
        return next(self.search("series", parameters, study_uid, page_size=1), None)

    def list_study_patients(self, study_uid: str) -> list[str]:
        """List the keys of the patients that the PACS has the study under. Orthanc may have several."""
        build_resource_path(study_uid)
        parameters = {
            "StudyInstanceUID": study_uid,
            "includefield": ",".join(map(get_json_key, PATIENT_KEYWORDS)),
        }
        keys: list[str] = []
        for row in self.search("studies", parameters):
            key = get_json_value(row, "StudyInstanceUID") == study_uid and compute_json_patient_key(row)
            if key and not includes_patient(keys, key):
                keys.append(key)
        return keys

    def list_sop_uids(
        self, study_uid: str, series_uid: str, instance_count: int | None, cached_uids: Sequence[str] = ()
    ) -> list[str]:
        """List the SOP Instance UIDs that the series currently has.

        ``instance_count`` is the count that ``find_series`` reports. ``cached_uids`` is an earlier
        result, which can be cheaper to confirm than to list again.
        """
        return self.protocol_client.list_sop_uids(study_uid, series_uid, instance_count, cached_uids)

    def retrieve_instances(
        self,
        study_uid: str,
        series_uid: str,
        sop_uids: Sequence[str],
        is_syntax_supported: Callable[[str], bool] | None = None,
    ) -> Iterator[IO[bytes]]:
        """Yield the instances ``sop_uids`` in order, as Part 10 files that the caller must close.

        Several instances are prefetched. Each is in its stored transfer syntax, unless
        ``is_syntax_supported`` rejects that syntax and the PACS can send it uncompressed.
        """
        for sop_uid in sop_uids:
            build_resource_path(study_uid, series_uid, sop_uid)
        return self.protocol_client.retrieve_instances(study_uid, series_uid, sop_uids, is_syntax_supported)

    def retrieve_instance(
        self,
        study_uid: str,
        series_uid: str,
        sop_uid: str,
        is_syntax_supported: Callable[[str], bool] | None = None,
    ) -> IO[bytes]:
        """Retrieve one instance; see ``retrieve_instances``."""
        (file,) = self.retrieve_instances(study_uid, series_uid, [sop_uid], is_syntax_supported)
        return file


class ListedStudy(NamedTuple):
    """The attributes of a study that ``StudyLister`` needs."""

    uid: str
    date: str
    second_of_day: int | None
    """StudyTime in seconds since midnight, or None if it is absent."""
    patient_id: str
    modalities: frozenset[str]
    """Those of ``MODALITIES`` that the study may have."""
    instance_count: int | None

    @classmethod
    def from_row(cls, row: JsonAttributes) -> ListedStudy:
        uid, day, time, patient_id = (
            str(get_json_value(row, keyword) or "")
            for keyword in ("StudyInstanceUID", "StudyDate", "StudyTime", "PatientID")
        )
        digits, second = time.replace(":", "")[:6].ljust(6, "0"), None
        if time and digits.isdecimal():
            second = int(digits[:2]) * 3600 + int(digits[2:4]) * 60 + int(digits[4:])
        instance_count = get_reported_count(row, "NumberOfStudyRelatedInstances")
        modalities = frozenset(modality for modality in MODALITIES if may_have_modality(row, modality))
        return cls(uid, day, second, patient_id, modalities, instance_count)


@dataclass
class StudyListing:
    """The result of one or more study searches."""

    studies: dict[str, ListedStudy] = field(default_factory=dict)
    """By Study Instance UID."""
    is_truncated: bool = False
    """Whether the PACS reported more matches, or returned as many as its known result limit."""


class StudyLister:
    """Lists all studies of a date range at a PACS that limits the results of a search.

    Not every PACS reports truncation. But its limit is at least the largest result so far, so only
    a result of that size can be truncated silently. Such a search is split by StudyTime, and then
    by PatientID prefix. The lister learns the limit from these searches.
    """

    def __init__(self, pacs: PacsClient, page_size: int) -> None:
        self._pacs, self._page_size = pacs, page_size
        self._max_result_count, self._is_limit_known = 2, False
        self._remaining_searches = 0

    def list_date_range(self, first_date: date, last_date: date, max_count: int) -> StudyListing | None:
        """List the studies from ``first_date`` to ``last_date``, inclusive.

        Returns:
            None if the range has several days and either may be truncated or has more than
            ``max_count`` studies. The caller must then split the range.
        """
        keys, self._remaining_searches = _build_date_keys(first_date, last_date), _MAX_PATIENT_SEARCHES
        listing = self._search(keys, None if first_date == last_date else max_count + 1)
        if self._is_possibly_truncated(listing) and not listing.is_truncated:
            # A wider search usually reveals the result limit.
            wider_listing = self._search(
                _build_date_keys(first_date - _PROBE_MARGIN, last_date + _PROBE_MARGIN),
                4 * self._max_result_count,
            )
            self._merge(listing, [wider_listing])
        if first_date == last_date:
            return self._split_by_time(keys, _SECONDS_OF_DAY, listing)
        return None if self._is_possibly_truncated(listing) or len(listing.studies) > max_count else listing

    def list_all(self) -> StudyListing:
        """List studies without a date key, which is the only way to find those without a StudyDate."""
        self._remaining_searches = _MAX_PATIENT_SEARCHES
        listing = self._search({})
        return self._split_by_patient({}, "", listing) if listing.is_truncated else listing

    def _split_by_time(
        self, date_keys: dict[str, str], seconds: range, listing: StudyListing
    ) -> StudyListing:
        """Complete ``listing``, the result for ``seconds`` of one day, by searching shorter intervals."""
        times = [study.second_of_day for study in listing.studies.values()]
        times_in_range = sorted(time for time in times if time is not None and time in seconds)
        # StudyTime is absent, or the PACS ignores the key.
        if len(seconds) == 1 or len(times_in_range) < len(times):
            return self._split_by_patient(_add_time_key(date_keys, seconds), "", listing)
        if not self._is_possibly_truncated(listing):
            return listing
        middle = times_in_range[len(times_in_range) // 2] if times_in_range else seconds[len(seconds) // 2]
        spans = range(seconds.start, middle), range(middle, middle + 1), range(middle + 1, seconds.stop)
        listings = (
            self._split_by_time(date_keys, span, self._search(_add_time_key(date_keys, span)))
            for span in spans
            if span
        )
        return self._merge(listing, listings) or self._split_by_patient(
            _add_time_key(date_keys, seconds), "", listing
        )

    def _split_by_patient(self, keys: dict[str, str], id_prefix: str, listing: StudyListing) -> StudyListing:
        """Complete ``listing``, the result for PatientID ``id_prefix*``, by searching longer prefixes."""
        patient_ids = {study.patient_id for study in listing.studies.values()}
        is_key_ignored = not all(
            patient_id.upper().startswith(id_prefix.upper()) for patient_id in patient_ids
        )
        if (
            not self._is_possibly_truncated(listing)
            or is_key_ignored
            or self._remaining_searches <= 0
            or len(id_prefix) == 64
        ):
            return listing

        def iter_listings() -> Iterator[StudyListing]:
            if id_prefix and id_prefix in patient_ids:
                yield self._search(keys | {"PatientID": id_prefix})
            likely_characters = {
                patient_id[len(id_prefix) : len(id_prefix) + 1] for patient_id in patient_ids
            }.union(string.digits) - {""}
            yield from map(search_prefix, sorted(likely_characters))
            # Try the other characters only if truncation is certain.
            if listing.is_truncated or self._is_limit_known:
                yield from map(search_prefix, sorted(_PATIENT_ID_CHARACTERS - likely_characters))

        def search_prefix(character: str) -> StudyListing:
            self._remaining_searches -= 1
            prefix_listing = self._search(keys | {"PatientID": f"{id_prefix}{character}*"})
            self._merge(listing, [prefix_listing])
            return self._split_by_patient(keys, id_prefix + character, prefix_listing)

        merged = self._merge(listing, iter_listings()) or listing
        # No key matches only an empty PatientID.
        merged.is_truncated |= listing.is_truncated and "" in patient_ids
        return merged

    def _search(self, keys: dict[str, str], max_count: int | None = None) -> StudyListing:
        listing = StudyListing()
        try:
            for row in islice(self._pacs.search("studies", keys, page_size=self._page_size), max_count):
                study = ListedStudy.from_row(row)
                listing.studies[study.uid] = study
        except ResultsTruncatedError:
            listing.is_truncated = True
        except PacsRefusedError:
            # Over its limit dcm4chee refuses a search. If the keys are the cause, this raises the refusal again.
            list(self._pacs.search("studies", keys | {"StudyInstanceUID": _UNUSED_STUDY_UID}, page_size=1))
            listing.is_truncated = True
        if len(listing.studies) > self._max_result_count:
            self._max_result_count, self._is_limit_known = len(listing.studies), False
        listing.is_truncated |= self._is_limit_known and self._is_possibly_truncated(listing)
        return listing

    def _merge(self, listing: StudyListing, others: Iterable[StudyListing]) -> StudyListing | None:
        """Merge ``listing`` with ``others``. Return None if the PACS refuses one of those searches.

        The cloud archives refuse some keys. If ``listing`` has the largest size so far and the merged
        result is larger, that size is the PACS's limit.
        """
        merged = StudyListing(dict(listing.studies))
        try:
            for other in others:
                merged.studies |= other.studies
                merged.is_truncated |= other.is_truncated
        except PacsRefusedError:
            return None
        self._is_limit_known |= len(listing.studies) == self._max_result_count < len(merged.studies)
        return merged

    def _is_possibly_truncated(self, listing: StudyListing) -> bool:
        return listing.is_truncated or len(listing.studies) >= self._max_result_count


def _build_date_keys(first_date: date, last_date: date) -> dict[str, str]:
    return {"StudyDate": f"{first_date:%Y%m%d}-{last_date:%Y%m%d}"}


def _add_time_key(date_keys: dict[str, str], seconds: range) -> dict[str, str]:
    if seconds == _SECONDS_OF_DAY:
        return date_keys
    first, last = (
        f"{second // 3600:02}{second // 60 % 60:02}{second % 60:02}" for second in (seconds[0], seconds[-1])
    )
    return date_keys | {"StudyTime": f"{first}-{last}.999999"}
