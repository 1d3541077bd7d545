"""Search and retrieve at a DIMSE-only PACS, in the smallest units and by any method that it supports."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import IO
from weakref import WeakValueDictionary

from bodyrange.concurrency import map_concurrently
from bodyrange.errors import (
    BodyrangeError,
    PacsRefusedError,
    PacsUnavailableError,
)
from bodyrange.io.dicom_json import JsonAttributes, get_json_key, get_json_value
from bodyrange.pacs.caching import DEFAULT_TTL_S, InstanceCache, LockedTTLCache, TempStorage
from bodyrange.pacs.connection import Destination, NotSentError
from bodyrange.pacs.dimse.find_scu import find_matches, search_hierarchically
from bodyrange.pacs.dimse.pool import AssociationPool
from bodyrange.pacs.dimse.retrieve_scu import MoveInboxes, RetrieveRequest, RetrieveScu
from bodyrange.pacs.query_levels import SERIES_INSTANCE_COUNT_TAG, QueryParameters, get_reported_count

MAX_BATCH_SIZE = 16
"""Instances per request. They arrive in the PACS's order, so a batch is buffered until complete."""
_FIRST_BATCH_SIZE = 4
"""Small, to reduce the time to the first instance. The size doubles with each batch."""
_MAX_CONCURRENT_BATCHES = 2
_CAPABILITY_CACHE_TTL_S = 600
"""How long the client remembers which retrieval method and level work at the PACS."""
_MAX_INSTANCE_CACHES = 4
_MIN_CACHED_INSTANCE_BYTES = 4 << 20
"""A larger instance is multi-frame. It is cached, because viewers request frames one by one."""


class DimseClient:
    """The DIMSE implementation behind ``PacsClient``. Thread-safe.

    All threads together run at most ``max_concurrency`` retrievals at a time.
    """

    def __init__(
        self, pacs: Destination, move_inboxes: MoveInboxes, max_concurrency: int, temp_storage: TempStorage
    ) -> None:
        self._pool, self._temp_storage = AssociationPool(pacs), temp_storage
        self._retrieve_scu = RetrieveScu(self._pool, move_inboxes, pacs, temp_storage)
        self._retrieval_semaphore = threading.Semaphore(max_concurrency)
        self._preferred_method = self._retrieve_scu.retrieve_by_get
        self._preferred_method_until = self._series_level_only_until = 0.0
        self._caches: LockedTTLCache[InstanceCache] = LockedTTLCache(_MAX_INSTANCE_CACHES)
        """Keyed by study and series UID, followed by the SOP Instance UIDs if the series is incomplete."""
        self._series_locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        """By series UID. Each makes a viewer's concurrent requests share one retrieval of the series."""
        self._series_locks_lock = threading.Lock()

    def close(self) -> None:
        self._pool.close()
        self._caches.clear()

    def search(
        self,
        level: str,
        parameters: QueryParameters,
        study_uid: str | None,
        series_uid: str | None,
        page_size: int,
    ) -> Iterator[JsonAttributes]:
        """Search by C-FIND; see ``PacsClient.search``. C-FIND has no paging, so ``page_size`` is unused."""
        return search_hierarchically(self._pool, level, parameters, study_uid, series_uid)

    def list_sop_uids(
        self, study_uid: str, series_uid: str, instance_count: int | None, cached_uids: Sequence[str]
    ) -> list[str]:
        """List a series' instances by C-FIND or, if the PACS cannot, by retrieving the series."""
        if rows := self.find_instances(study_uid, series_uid, instance_count):
            return [get_json_value(row, "SOPInstanceUID") for row in rows]
        if instance_count is None:  # Without a count, a stale cache cannot be detected.
            self._caches.evict((study_uid, series_uid))
        return list(self.retrieve_series(study_uid, series_uid, instance_count).byte_ranges)

    def find_instances(
        self,
        study_uid: str,
        series_uid: str,
        instance_count: int | None,
        keywords: Sequence[str] = (),
    ) -> list[JsonAttributes] | None:
        """Return a C-FIND row for each instance of a series, with the return keys ``keywords``.

        Returns None if the PACS refuses the search, or returns no rows or fewer than ``instance_count``.
        """
        keys = dict.fromkeys(map(get_json_key, (*keywords, "SOPInstanceUID")), "")
        keys |= {get_json_key("StudyInstanceUID"): study_uid, get_json_key("SeriesInstanceUID"): series_uid}
        try:
            rows = {
                get_json_value(row, "SOPInstanceUID"): row
                for row in find_matches(self._pool, "instances", keys)
            }
        except PacsRefusedError:
            return None
        return list(rows.values()) if rows and len(rows) >= (instance_count or 0) else None

    def retrieve_instances(
        self,
        study_uid: str,
        series_uid: str,
        sop_uids: Sequence[str],
        is_syntax_supported: Callable[[str], bool] | None,
    ) -> Iterator[IO[bytes]]:
        """Retrieve instances in batches; see ``PacsClient.retrieve_instances``.

        ``is_syntax_supported`` is unused: C-GET proposes only decodable transfer syntaxes, and C-MOVE
        cannot request one.
        """
        batches = list(_split_into_batches(sop_uids))
        for files in map_concurrently(
            partial(self._retrieve_batch, study_uid, series_uid), batches, _MAX_CONCURRENT_BATCHES
        ):
            yield from files

    def retrieve_series(
        self, study_uid: str, series_uid: str, instance_count: int | None, *required_uids: str
    ) -> InstanceCache:
        """Retrieve a complete series, or return it from the cache.

        The series is cached for ``DEFAULT_TTL_S``; otherwise a viewer would cause one retrieval per slice.
        It is retrieved again if it has fewer than ``instance_count`` or lacks one of ``required_uids``.
        """
        with self._series_locks_lock:
            series_lock = self._series_locks.setdefault(series_uid, threading.Lock())
        with series_lock:
            cache = self._caches.get((study_uid, series_uid))
            if (
                cache is None
                or len(cache.byte_ranges) < (instance_count or 0)
                or not cache.contains_all(required_uids)
            ):
                cache = InstanceCache(self._temp_storage)
                request = RetrieveRequest(
                    study_uid, series_uid, None, instance_count or 1, partial(_add_and_close, cache)
                )
                if failures := self._try_retrieval_methods(request, lambda: len(cache.byte_ranges)):
                    raise _build_retrieval_error(failures)
                self._store_cache((study_uid, series_uid), cache)
            return cache

    def _store_cache(self, uids: tuple[str, ...], cache: InstanceCache) -> None:
        """Store ``cache``, and schedule its expiry so that the disk space is freed without a request."""
        self._caches.put(uids, cache)
        timer = threading.Timer(DEFAULT_TTL_S + 1, self._caches.expire)
        timer.daemon = True
        timer.start()

    def _find_cache(self, study_uid: str, series_uid: str, sop_uids: Sequence[str]) -> InstanceCache | None:
        caches = (cache for uids, cache in self._caches.list_items() if uids[:2] == (study_uid, series_uid))
        return next((cache for cache in caches if cache.contains_all(sop_uids)), None)

    def _retrieve_batch(self, study_uid: str, series_uid: str, sop_uids: Sequence[str]) -> list[IO[bytes]]:
        if cache := self._find_cache(study_uid, series_uid, sop_uids):
            return [cache.open(sop_uid) for sop_uid in sop_uids]
        try_image_level = time.monotonic() > self._series_level_only_until
        files = self._retrieve_at_image_level(study_uid, series_uid, sop_uids) if try_image_level else {}
        if missing_uids := [sop_uid for sop_uid in sop_uids if sop_uid not in files]:
            cache = self.retrieve_series(
                study_uid,
                series_uid,
                self._count_series_instances(study_uid, series_uid, missing_uids),
                *missing_uids,
            )
            if not cache.contains_all(missing_uids):
                raise _build_not_found_error()
            files |= {sop_uid: cache.open(sop_uid) for sop_uid in missing_uids}
            if try_image_level:
                self._series_level_only_until = time.monotonic() + _CAPABILITY_CACHE_TTL_S
        elif len(sop_uids) == 1 and _get_file_size(files[sop_uids[0]]) > _MIN_CACHED_INSTANCE_BYTES:
            cache = InstanceCache(self._temp_storage)
            cache.try_add(sop_uids[0], files[sop_uids[0]])
            self._store_cache((study_uid, series_uid, *sop_uids), cache)
        return [files[sop_uid] for sop_uid in sop_uids]

    def _retrieve_at_image_level(
        self, study_uid: str, series_uid: str, sop_uids: Sequence[str]
    ) -> dict[str, IO[bytes]]:
        """Request ``sop_uids`` as a list and then, if that fails, one by one. Return those received."""
        files: dict[str, IO[bytes]] = {}

        def collect_instance(sop_uid: str, file: IO[bytes]) -> None:
            if sop_uid in sop_uids:
                files[sop_uid] = file
            else:
                file.close()

        def request_instances(requested_uids: Sequence[str]) -> bool:
            request = RetrieveRequest(
                study_uid, series_uid, requested_uids, len(requested_uids), collect_instance
            )
            return not self._try_retrieval_methods(
                request, lambda: sum(sop_uid in files for sop_uid in requested_uids)
            )

        if not request_instances(sop_uids) and len(sop_uids) > 1:
            for sop_uid in sop_uids:
                if sop_uid not in files and not request_instances([sop_uid]):
                    break
        return files

    def _try_retrieval_methods(
        self, request: RetrieveRequest, count_received: Callable[[], int]
    ) -> list[str]:
        """Try each retrieval method until one succeeds. If none does, return their failures."""
        methods = [
            self._retrieve_scu.retrieve_by_get,
            self._retrieve_scu.retrieve_by_move,
            self._retrieve_scu.retrieve_by_compressed_get,
            self._retrieve_scu.retrieve_by_rare_class_get,
        ]
        if time.monotonic() < self._preferred_method_until:
            methods.sort(key=lambda method: method != self._preferred_method)
        failures: list[str] = []
        for method in methods:
            try:
                with self._retrieval_semaphore:
                    failure = method(request)
            except NotSentError:
                raise
            except PacsUnavailableError as error:
                failure = error.message.removesuffix(".")  # Orthanc refuses a request by aborting.
            if count_received() >= request.min_count and (request.sop_uids or not failure):
                if failures:
                    self._preferred_method = method
                    self._preferred_method_until = time.monotonic() + _CAPABILITY_CACHE_TTL_S
                return []
            failures.append(failure or "fewer instances arrived than were requested")
        return failures

    def _count_series_instances(
        self, study_uid: str, series_uid: str, required_uids: Sequence[str]
    ) -> int | None:
        """Return the expected instance count.

        Raises ``pacs_not_found`` if one of ``required_uids`` is absent, to avoid retrieving the series.
        """
        parameters = {"SeriesInstanceUID": series_uid, "includefield": SERIES_INSTANCE_COUNT_TAG}
        if not (series := list(self.search("series", parameters, study_uid, None, 1))):
            raise _build_not_found_error()
        if (rows := self.find_instances(study_uid, series_uid, get_reported_count(series[0]))) is None:
            return get_reported_count(series[0])
        if not {get_json_value(row, "SOPInstanceUID") for row in rows} >= set(required_uids):
            raise _build_not_found_error()
        return len(rows)


def _split_into_batches(sop_uids: Sequence[str]) -> Iterator[Sequence[str]]:
    start, batch_size = 0, _FIRST_BATCH_SIZE
    while start < len(sop_uids):
        yield sop_uids[start : start + batch_size]
        start, batch_size = start + batch_size, min(2 * batch_size, MAX_BATCH_SIZE)


def _add_and_close(cache: InstanceCache, sop_uid: str, file: IO[bytes]) -> None:
    with file:
        cache.add(sop_uid, file)


def _get_file_size(file: IO[bytes]) -> int:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return size


def _build_not_found_error() -> BodyrangeError:
    return BodyrangeError("pacs_not_found", "The PACS does not have a requested instance.")


def _build_retrieval_error(failures: list[str]) -> BodyrangeError:
    return BodyrangeError(
        "pacs_error",
        f"The PACS does not send the series: {'; '.join(dict.fromkeys(failures))}. At the PACS, allow C-GET "
        "for BODYRANGE_DICOM_AE_TITLE, or register that AE title as a C-MOVE destination with the port of a "
        "running listener (BODYRANGE_DICOM_PORT).",
    )
