"""QIDO-RS and WADO-RS client, within the limits of the cloud archives."""

import codecs
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, dropwhile
from typing import IO, Any, NamedTuple
from urllib.parse import quote

import ijson

from bodyrange.concurrency import map_concurrently
from bodyrange.errors import (
    BodyrangeError,
    PacsNotFoundError,
    PacsRefusedError,
    PacsResponseError,
)
from bodyrange.io.dicom_attributes import CT_SOP_CLASSES, EXPLICIT_VR_LITTLE_ENDIAN
from bodyrange.io.dicom_json import JsonAttributes, get_json_key, get_json_value
from bodyrange.io.transcoding import read_sop_identity
from bodyrange.pacs.caching import LockedTTLCache, TempStorage
from bodyrange.pacs.connection import Destination, RateLimitedError
from bodyrange.pacs.http_client import DICOM_JSON, DicomWebSession, HttpResponse
from bodyrange.pacs.multipart import read_parts
from bodyrange.pacs.query_levels import (
    LIST_VRS,
    UID_KEYWORD_BY_LEVEL,
    PagingError,
    QueryParameters,
    ResultsTruncatedError,
    build_resource_path,
    get_key_vr,
)

MAX_PAGE_SIZE = 200
"""Azure rejects a larger ``limit``."""
_MIN_PAGE_SIZE = 16
_MAX_UIDS_PER_URL = 100
"""Keeps the request line under the 8 KB that servers and proxies accept."""
_INSTANCE_ACCEPT_TEMPLATE = 'multipart/related; type="application/dicom"; transfer-syntax={}'
_SERIES_LIST_CACHE_SIZE = 1024


class _Page(NamedTuple):
    rows: list[JsonAttributes]
    has_more: bool
    """Whether a Warning header reports additional results, as dcm4chee's does for a short page."""


class DicomWebClient:
    """The DICOMweb implementation behind ``PacsClient``. Thread-safe.

    One retrieval makes up to ``max_concurrency`` requests at a time.
    """

    def __init__(self, pacs: Destination, max_concurrency: int, temp_storage: TempStorage) -> None:
        self._session = DicomWebSession(pacs)
        self._max_concurrency = max_concurrency
        self._temp_storage = temp_storage
        self._series_uids_by_study: LockedTTLCache[set[tuple[str, str]]] = LockedTTLCache(
            _SERIES_LIST_CACHE_SIZE
        )
        """Recent complete series lists. A first page that equals one needs no second request."""

    def close(self) -> None:
        self._session.close()

    def search(
        self,
        level: str,
        parameters: QueryParameters,
        study_uid: str | None,
        series_uid: str | None,
        page_size: int,
    ) -> Iterator[JsonAttributes]:
        """Yield each match once; see ``PacsClient.search``.

        The search ends only at a page without a new match, because a PACS may shorten pages silently.
        """
        fetch_page = partial(self._fetch_page, level, parameters, study_uid, series_uid)
        is_series_listing = study_uid and level == "series" and parameters.keys() <= {"includefield"}
        cached_uids = self._series_uids_by_study.get(study_uid) if is_series_listing else None
        yielded_uids: set[tuple[str, str]] = set()
        offset, is_page_full = 0, False
        while True:
            previous_count, limit = len(yielded_uids), min(page_size, MAX_PAGE_SIZE)
            rows, has_more = fetch_page(limit, offset)
            if is_page_full and not rows and _has_modalities_key(parameters):
                # For this key, Orthanc 1.10 applies `limit` before `offset`.
                limit, offset = 2 * offset, 0
                with suppress(PacsRefusedError):
                    rows, has_more = fetch_page(limit, offset)
            offset, is_page_full = offset + len(rows), len(rows) == limit
            for row in rows:
                # Orthanc lists a UID once for each PatientID that it has under it.
                identifier = (
                    get_json_value(row, UID_KEYWORD_BY_LEVEL[level]),
                    str(get_json_value(row, "PatientID")),
                )
                if identifier not in yielded_uids:
                    yielded_uids.add(identifier)
                    yield row
            if not previous_count and yielded_uids == cached_uids and not (is_page_full or has_more):
                return
            if len(yielded_uids) == previous_count:
                break
        if is_page_full or (rows and has_more):
            raise PagingError("pacs_error", "The PACS ignores `offset`: narrow the search.")
        if is_series_listing:
            self._series_uids_by_study.put(study_uid, yielded_uids)

    def _fetch_page(
        self,
        level: str,
        parameters: QueryParameters,
        study_uid: str | None,
        series_uid: str | None,
        limit: int,
        offset: int,
    ) -> _Page:
        query = f"{_encode_parameters(parameters)}limit={limit}&offset={offset}"
        path = f"{build_resource_path(study_uid, series_uid)}/{level}?{query}"
        try:
            with self._session.get(path, DICOM_JSON) as response:
                return _Page(
                    list(_iter_json_objects(response)),
                    "additional results" in response.headers.get("warning", ""),
                )
        except PacsNotFoundError:
            # Some PACS answer 404 for an unknown study. Without a study UID, 404 means a wrong URL.
            if study_uid:
                return _Page([], False)
            raise

    def list_sop_uids(
        self, study_uid: str, series_uid: str, instance_count: int | None, cached_uids: Sequence[str]
    ) -> list[str]:
        """List the instances of a series; see ``PacsClient.list_sop_uids``.

        Orthanc takes twice as long to list an instance as to send it, so this confirms ``cached_uids``
        if possible, and otherwise fetches the pages concurrently.
        """
        if instance_count:
            if len(cached_uids) == instance_count >= _MIN_PAGE_SIZE and self._has_instances(
                study_uid, series_uid, cached_uids
            ):
                return list(cached_uids)
            limit = min(max(instance_count // self._max_concurrency + 1, _MIN_PAGE_SIZE), MAX_PAGE_SIZE)
            fetch_page = partial(self._fetch_page, "instances", {}, study_uid, series_uid, limit)
            pages = map_concurrently(fetch_page, range(0, instance_count + 1, limit), self._max_concurrency)
            with suppress(
                ResultsTruncatedError, PacsRefusedError
            ):  # Over its limit dcm4chee refuses a search.
                if (
                    len(uids := _collect_sop_uids(row for page in pages for row in page.rows))
                    == instance_count
                ):
                    return uids
                uids = _collect_sop_uids(self.search("instances", {}, study_uid, series_uid, instance_count))
                if len(uids) == instance_count:
                    return uids
        with _explain_not_found(f"series {series_uid}"):  # Some PACS truncate searches silently.
            return _collect_sop_uids(self.iter_metadata(study_uid, series_uid))

    def _has_instances(self, study_uid: str, series_uid: str, sop_uids: Sequence[str]) -> bool:
        """Return whether the series contains all of ``sop_uids``, without listing them.

        A search for n UIDs has an nth match only if all exist, so only that match is requested. There
        are at least two batches, so that a PACS that ignores the key returns one match too many.
        """

        def has_batch(uids: Sequence[str]) -> bool:
            parameters = {"SOPInstanceUID": ",".join(uids)}
            try:
                last_rows = self._fetch_page(
                    "instances", parameters, study_uid, series_uid, 2, len(uids) - 1
                ).rows
            except RateLimitedError:
                raise
            except PacsRefusedError, PacsResponseError:
                return False
            return len(last_rows) == 1 and get_json_value(last_rows[0], "SOPInstanceUID") in uids

        batch_count = max(2, math.ceil(len(sop_uids) / _MAX_UIDS_PER_URL))
        return all(
            map_concurrently(
                has_batch,
                [sop_uids[index::batch_count] for index in range(batch_count)],
                self._max_concurrency,
            )
        )

    def iter_metadata(self, *uids: str | None) -> Iterator[JsonAttributes]:
        """Stream the attributes of each instance of the study, series or instance that ``uids`` name."""
        with self._session.get(f"{build_resource_path(*uids)}/metadata", DICOM_JSON) as response:
            yield from _iter_json_objects(response)

    def retrieve_instances(
        self,
        study_uid: str,
        series_uid: str,
        sop_uids: Sequence[str],
        is_syntax_supported: Callable[[str], bool] | None,
    ) -> Iterator[IO[bytes]]:
        """Retrieve instances concurrently; see ``PacsClient.retrieve_instances``."""
        return map_concurrently(
            partial(self._retrieve_instance, study_uid, series_uid, is_syntax_supported),
            sop_uids,
            self._max_concurrency,
        )

    def iter_parts(self, path: str, accept: str) -> Iterator[tuple[str, IO[bytes]]]:
        """Yield the media type and the content of each part of the WADO-RS resource at ``path``."""
        with self._session.get(path, accept) as response:
            content_type = response.headers.get("content-type", "")
            yield from read_parts(content_type, response.iter_chunks(), self._temp_storage.create_file)

    def _retrieve_instance(
        self, study_uid: str, series_uid: str, is_syntax_supported: Callable[[str], bool] | None, sop_uid: str
    ) -> IO[bytes]:
        fetch = partial(self._fetch_instance, study_uid, series_uid, sop_uid)
        stored = None
        with suppress(PacsRefusedError):
            stored, syntax = fetch("*")
        if stored is None:
            return fetch(EXPLICIT_VR_LITTLE_ENDIAN)[0]
        if is_syntax_supported and not is_syntax_supported(syntax):
            with suppress(PacsRefusedError):
                uncompressed, _ = fetch(EXPLICIT_VR_LITTLE_ENDIAN)
                stored.close()
                return uncompressed
        return stored

    def _fetch_instance(
        self, study_uid: str, series_uid: str, sop_uid: str, syntax: str
    ) -> tuple[IO[bytes], str]:
        """Return the instance's file and its transfer syntax. Reject a file with another SOP UID."""
        with _explain_not_found(f"instance {sop_uid}"):
            parts = list(
                self.iter_parts(
                    build_resource_path(study_uid, series_uid, sop_uid),
                    _INSTANCE_ACCEPT_TEMPLATE.format(syntax),
                )
            )
        for _, file in parts:
            identity = read_sop_identity(file)
            if identity.sop_uid in (sop_uid, ""):
                return file, identity.syntax
        if parts:
            raise BodyrangeError("pacs_error", f"The PACS sent another instance in place of {sop_uid}.")
        raise BodyrangeError("pacs_not_found", f"The PACS's response for instance {sop_uid} has no part.")


def is_missing_frame_metadata(metadata: JsonAttributes) -> bool:
    """Return whether ``metadata`` is that of an enhanced image without per-frame functional groups.

    Google omits large sequences from metadata.
    """
    shared, per_frame = (
        metadata.get(get_json_key(f"{prefix}FunctionalGroupsSequence"), {}).get("Value")
        for prefix in ("Shared", "PerFrame")
    )
    is_enhanced_ct = get_json_value(metadata, "SOPClassUID") in CT_SOP_CLASSES and get_json_value(
        metadata, "NumberOfFrames"
    )
    return not per_frame and bool(shared or is_enhanced_ct)


def _encode_parameters(parameters: QueryParameters) -> str:
    """Encode ``parameters`` for a URL, each followed by ``&``.

    An unescaped comma separates the values of a list (PS3.18 8.3.4.1), so any other comma is escaped.
    Wildcards are not escaped, because Debian's Orthanc does not decode escapes.
    """
    encoded = ""
    for name, values in parameters.items():
        for text in [values] if isinstance(values, str) else values:
            if name == "includefield":  # Azure refuses a dotted path, so the whole sequence is requested.
                items = list(dict.fromkeys(path.partition(".")[0] for path in text.split(",")))
            elif name != "fuzzymatching" and get_key_vr(name) in LIST_VRS:
                items = text.replace("\\", ",").split(",")
            else:
                items = [text]
            encoded += f"{name}={','.join(quote(item, '*?') for item in items)}&"
    return encoded


def _has_modalities_key(parameters: QueryParameters) -> bool:
    return "ModalitiesInStudy" in parameters or get_json_key("ModalitiesInStudy") in parameters


@contextmanager
def _explain_not_found(description: str) -> Iterator[None]:
    """Add the likely causes to ``pacs_not_found`` for a resource that the PACS listed earlier."""
    try:
        yield
    except PacsNotFoundError as error:
        causes = "it has been deleted there, or the PACS holds two patients' images under the same UIDs"
        raise BodyrangeError(error.code, f"The PACS does not find {description}: {causes}.") from error


def _collect_sop_uids(rows: Iterable[JsonAttributes]) -> list[str]:
    return list(dict.fromkeys(get_json_value(row, "SOPInstanceUID") for row in rows))


def iter_json_items(texts: Iterable[str]) -> Iterator[Any]:
    """Parse a JSON array incrementally from ``texts`` and yield its items.

    Raises ValueError if the array is malformed or truncated.
    """
    texts = dropwhile(lambda text: not text.strip(), texts)
    if (first := next(texts, None)) is None:
        return  # A search without matches returns 204 and no body.
    if not first.lstrip().startswith("["):
        raise ValueError("not a JSON array")
    body = ijson.from_iter(text.encode() for text in chain([first], texts) if text)
    try:
        yield from ijson.items(body, "item", use_float=True)
    except ijson.JSONError as error:
        raise ValueError("the JSON array is malformed or ends early") from error


def _iter_json_objects(response: HttpResponse) -> Iterator[JsonAttributes]:
    for item in iter_json_items(codecs.iterdecode(response.iter_chunks(), "utf-8-sig", "replace")):
        if not isinstance(item, dict):
            raise ValueError("not an array of objects")
        yield item
