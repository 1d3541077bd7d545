"""A series as served to a client, enriched and optionally restricted to one part, and prefetching of its slices."""

import logging
import re
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from io import IOBase
from itertools import repeat
from typing import IO, Any

from bodyrange.archive.retrieval import encoding
from bodyrange.archive.retrieval.encoding import (
    DEFAULT_SYNTAX,
    PIXEL_DATA_KEY,
    AcceptHeader,
    add_bulk_data_uris,
    format_frame_content_type,
    read_bulk_data,
)
from bodyrange.archive.retrieval.series_location import SeriesLocation
from bodyrange.archive.retrieval.sources import InstanceSource, LocalSource, PacsSource, SyntaxPredicate
from bodyrange.archive.study_owner import StudyOwner
from bodyrange.concurrency import map_concurrently
from bodyrange.errors import BodyrangeError
from bodyrange.io import transcoding
from bodyrange.io.dicom_attributes import can_decode_syntax
from bodyrange.io.dicom_json import JsonAttributes, get_json_value
from bodyrange.io.files import iter_chunks
from bodyrange.io.patient_key import compute_json_patient_key, read_patient_key
from bodyrange.io.reasons import ReasonCode
from bodyrange.labels.enrichment import Enricher
from bodyrange.labels.frame_of_reference import is_localizer_label
from bodyrange.labels.schema import Label
from bodyrange.labels.selection import PartSelector, select_frames
from bodyrange.pacs import build_resource_path
from bodyrange.pacs.caching import LockedTTLCache
from bodyrange.pacs.multipart import Chunks
from bodyrange.pacs.sender import OutgoingInstance
from bodyrange.settings import Settings
from bodyrange.store.labels import CurrentLabel

log = logging.getLogger(__name__)

_DOCUMENT_MODALITIES = ("SR", "KO", "PR", "DOC")
_AUXILIARY_REASON_CODES = (ReasonCode.LOCALIZER, ReasonCode.SCREEN_CAPTURE, ReasonCode.DOCUMENT)
_AUXILIARY_DESCRIPTION_PATTERN = re.compile(
    r"scout|topogram|surview|scanogram|dose ?(report|info|record)|patient protocol", re.I
)

PREFETCH_MIN_STEPS = 3
"""Number of consecutive steps in one direction after which prefetching starts."""
_PREFETCH_DEPTH = 2
_MAX_CURSORS, _CURSOR_TTL_S = 32, 5.0
_PREFETCH_THREAD_COUNT = 8


def is_document_series(series: JsonAttributes) -> bool:
    """Return whether the search result ``series`` is a report or other document, which needs no label."""
    return get_json_value(series, "Modality") in _DOCUMENT_MODALITIES


def is_auxiliary_series(label: Label | None) -> bool:
    """Return whether ``label`` is of a localizer, a dose report or another document.

    A study restricted to a part omits such series, or a viewer would open on them; they are still served
    when requested by UID. MR and PET series may show the part, so they are not auxiliary.
    """
    if label is None or not (label.status == "unsupported" or label.located_by == "frame_of_reference"):
        return False
    return bool(
        label.reason_code in _AUXILIARY_REASON_CODES
        or is_localizer_label(label)
        or _AUXILIARY_DESCRIPTION_PATTERN.search(label.series.description or "")
    )


@dataclass(frozen=True)
class SeriesView:
    """The instances of a series that a request may retrieve, with the means to stream them."""

    source: InstanceSource
    study_uid: str
    series_uid: str
    frame_counts: dict[str, int]
    """The frame count (0 if unknown) of each served instance, by SOP Instance UID, in ascending z order."""
    enricher: Enricher
    warning: str | None
    """Why the view contains more than the requested part, or lacks instances."""
    prefetch_count: int
    labelled_at: float | None
    """The timestamp of the label that the view is based on."""
    is_auxiliary: bool
    """Whether a part was requested and the series is a localizer or a document, which its study then omits."""
    owner: StudyOwner
    """An instance that the PACS returns is served only if it is this patient's."""
    has_conflict: bool
    may_be_empty: bool = False
    """Whether it is no error that every instance is another patient's, because the response has other series."""
    audited_retrievals: set[tuple[str, str | None]] = field(default_factory=set)
    """The (principal, destination) pairs whose retrieval through this view is already in the audit trail."""
    checked_uids: set[str] = field(default_factory=set)
    """The multi-frame instances whose patient has been checked."""

    @classmethod
    def from_location(
        cls,
        location: SeriesLocation,
        uids: tuple[str, str],
        current_label: CurrentLabel | None,
        part_selector: PartSelector | None,
        settings: Settings,
    ) -> SeriesView:
        """Build the view of a series.

        Args:
            location: The instances of the series, and their source.
            uids: The study UID and the series UID.
            current_label: The label, if it covers all of those instances.
            part_selector: The requested part, or None for the complete series.
            settings: Enrichment and prefetch settings.
        """
        sop_uids = location.sop_uids
        label, z_mm = (
            (current_label.label, current_label.instances)
            if current_label
            else (None, {uid: [] for uid in sop_uids})
        )
        served_uids, description_suffix, warning = sop_uids, None, None
        if part_selector:
            selection = select_frames(label, part_selector, z_mm)
            served_uids = [uid for uid in sop_uids if uid in selection.frames]
            description_suffix = part_selector.format_description_suffix(
                len(served_uids), len(sop_uids), label
            )
            warning = selection.warning
            if any(len(selection.frames[uid]) < len(z_mm[uid]) for uid in served_uids):
                warning = (
                    f"{warning or ''} A multi-frame instance is returned with all of its frames.".lstrip()
                )
        labelled_at = current_label.labelled_at if current_label else None
        enricher = Enricher(
            label,
            z_mm,
            replace=settings.replace_body_part,
            description_suffix=description_suffix,
            modified_at=labelled_at,
            site_terms=settings.terms,
            fill_mr_tags=settings.fill_mr_tags,
        )
        return cls(
            location.source,
            *uids,
            frame_counts={uid: len(z_mm[uid]) for uid in sorted(served_uids, key=z_mm.__getitem__)},
            enricher=enricher,
            warning=" ".join(filter(None, (location.warning, warning))) or None,
            prefetch_count=settings.pacs_prefetch,
            labelled_at=labelled_at,
            is_auxiliary=part_selector is not None and is_auxiliary_series(label),
            owner=location.owner,
            has_conflict=location.has_conflict,
        )

    def select_instances(self, *sop_uids: str) -> SeriesView:
        """Return a copy of the view restricted to ``sop_uids``."""
        return replace(
            self, frame_counts={uid: self.frame_counts[uid] for uid in sop_uids}, may_be_empty=False
        )

    def open_instances(
        self, is_usable_syntax: SyntaxPredicate | None = None
    ) -> Iterator[tuple[str, IO[bytes]]]:
        """Yield the UID and the unenriched file of each instance.

        The PACS is asked to transcode an instance whose transfer syntax ``is_usable_syntax`` rejects.
        """
        uids = list(self.frame_counts)
        files = self.source.open_instances(self.study_uid, self.series_uid, uids, is_usable_syntax)
        return self._filter_by_patient(files, read_patient_key)

    def read_metadata(self) -> Iterator[tuple[str, JsonAttributes]]:
        """Yield the UID and the unenriched DICOM JSON of each instance."""
        results = self.source.iter_metadata(self.study_uid, self.series_uid, list(self.frame_counts))
        return self._filter_by_patient(results, compute_json_patient_key)

    def _filter_by_patient[Item](
        self, items: Iterable[Item], get_patient_key: Callable[[Item], str | None]
    ) -> Iterator[tuple[str, Item]]:
        """Pair ``items`` with the view's UIDs, and drop those that the PACS returns for another patient.

        Raises:
            BodyrangeError: ``instance_not_found`` if all are dropped, unless the view ``may_be_empty``.
        """
        owner, dropped_count = self.owner, 0
        for uid, item in zip(self.frame_counts, items, strict=True):
            is_local = isinstance(self.source.get_source(uid), LocalSource)
            patient_key = None if is_local else get_patient_key(item)
            if owner.excludes(patient_key):
                dropped_count += 1
                if isinstance(item, IOBase):
                    item.close()
                continue
            owner = owner._replace(patient_key=owner.patient_key or patient_key)
            yield uid, item
        if dropped_count:
            log.warning(
                "%d instances of series %s at the PACS are another patient's.", dropped_count, self.series_uid
            )
            if dropped_count == len(self.frame_counts) and not self.may_be_empty:
                message = "The PACS returns only another patient's images than the study's under these UIDs."
                raise BodyrangeError("instance_not_found", message)

    def iter_files(self, accept: AcceptHeader | None) -> Iterator[tuple[str, str, Chunks]]:
        """Yield the UID, transfer syntax and enriched bytes of each instance; as stored if ``accept`` is None."""
        if accept is None or (accept.media_ranges and accept.media_ranges[0].syntax == "*"):
            encoded: Iterator[tuple[str, str, Chunks]] = map(
                partial(_encode_instance, accept), self.open_instances()
            )
        else:
            opened = self.open_instances(_build_syntax_predicate(accept.choose_instance_syntax))
            # A list of one item is processed without threads.
            inputs = list(opened) if len(self.frame_counts) == 1 else opened
            encoded = map_concurrently(partial(_encode_instance, accept), inputs, self.prefetch_count)
        for uid, syntax, chunks in encoded:
            yield uid, syntax, self.enricher.enrich_stream(chunks)

    def iter_outgoing(self) -> Iterator[tuple[str, OutgoingInstance]]:
        """Yield the UID of each instance and the instance prepared for a single C-STORE."""
        for uid, file in self.open_instances():
            indexed_stream = transcoding.IndexedStream(_iter_chunks_and_close(file))
            yield (
                uid,
                OutgoingInstance(
                    *indexed_stream.identity, partial(iter, indexed_stream), self.enricher.enrich_stream
                ),
            )

    def iter_metadata(self, root_url: str) -> Iterator[JsonAttributes]:
        """Yield the enriched DICOM JSON of each instance, with bulk data URIs under ``root_url``."""
        for uid, instance_metadata in self.read_metadata():
            yield add_bulk_data_uris(
                self.enricher.enrich_metadata(instance_metadata),
                f"{root_url}{self.get_resource_path(uid)}/bulk",
            )

    def iter_frames(self, frame_numbers: Sequence[int], accept: AcceptHeader) -> Iterator[tuple[str, bytes]]:
        """Yield the media type and bytes of the one-based ``frame_numbers``. The view must have one instance."""
        ((uid, frame_count),) = self.frame_counts.items()
        if frame_count:
            encoding.check_frame_numbers(frame_numbers, frame_count)
        source = self.source.get_source(uid)
        if (
            isinstance(source, PacsSource)
            and source.supports_frame_retrieval
            and (frame_count or max(frame_numbers)) > 1
            and not self.has_conflict
        ):
            if uid not in self.checked_uids:  # Frames do not state their patient.
                self.checked_uids.update(checked_uid for checked_uid, _ in self.read_metadata())
            yield from source.retrieve_frames(self.get_resource_path(uid), frame_numbers, accept)
            return
        with self._open_single_instance(accept) as file:
            syntax = accept.choose_frame_syntax(transcoding.read_transfer_syntax(file))
            yield from zip(
                repeat(format_frame_content_type(syntax)),
                encoding.iter_encoded_frames(file, frame_numbers, syntax),
            )

    def iter_bulk_data(self, path: str, accept: AcceptHeader) -> Iterator[tuple[str, bytes]]:
        """Yield the media type and bytes of the value at the bulk data ``path``. The view must have one instance.

        Compressed pixel data yields one item per frame.
        """
        with self._open_single_instance(accept) as file:
            stored_syntax = (
                transcoding.read_transfer_syntax(file) if path.upper() == PIXEL_DATA_KEY else DEFAULT_SYNTAX
            )
            if (syntax := accept.choose_frame_syntax(stored_syntax)) == DEFAULT_SYNTAX:
                yield format_frame_content_type(syntax), read_bulk_data(file, path)
            else:
                yield from zip(
                    repeat(format_frame_content_type(syntax)),
                    encoding.iter_encoded_frames(file, None, syntax),
                )

    def _open_single_instance(self, accept: AcceptHeader) -> IO[bytes]:
        ((_, file),) = self.open_instances(_build_syntax_predicate(accept.choose_frame_syntax))
        return file

    def get_resource_path(self, uid: str) -> str:
        return build_resource_path(self.study_uid, self.series_uid, uid)


def _build_syntax_predicate(choose_syntax: Callable[[str], str]) -> SyntaxPredicate:
    """Build a predicate for transfer syntaxes that can be decoded or that the client accepts unchanged."""
    return lambda stored_syntax: (
        can_decode_syntax(stored_syntax) or choose_syntax(stored_syntax) == stored_syntax
    )


def _encode_instance(accept: AcceptHeader | None, opened: tuple[str, IO[bytes]]) -> tuple[str, str, Chunks]:
    uid, file = opened
    return uid, *transcoding.prepare_for_sending(
        _iter_chunks_and_close(file), lambda syntax: _is_syntax_accepted(accept, syntax)
    )


def _is_syntax_accepted(accept: AcceptHeader | None, syntax: str) -> bool:
    return accept is None or accept.choose_instance_syntax(syntax) == syntax


def _iter_chunks_and_close(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        yield from iter_chunks(file)


@dataclass
class _ReadCursor:
    """The position of one client in one series."""

    view: SeriesView
    sop_uids: list[str]
    index: int | None = None
    direction: int = 0
    step_count: int = 0
    """Number of consecutive single-slice steps in ``direction``."""
    futures: dict[int, Future[Any]] = field(default_factory=dict)

    def move_to(self, index: int) -> None:
        step = 0 if self.index is None else index - self.index
        if abs(step) != 1:
            self.step_count = 0
        else:
            self.step_count = self.step_count + 1 if step == self.direction else 1
        self.index, self.direction = index, step

    def predict_indices(self) -> list[int]:
        """Return the indices likely to be requested next, excluding multi-frame instances, which are too large."""
        if self.index is None or self.step_count < PREFETCH_MIN_STEPS:
            return []
        next_indices = (self.index + self.direction * distance for distance in range(1, _PREFETCH_DEPTH + 1))
        valid_indices = (index for index in next_indices if 0 <= index < len(self.sop_uids))
        return [index for index in valid_indices if self.view.frame_counts[self.sop_uids[index]] == 1]


class SlicePrefetcher:
    """Prefetches slices for clients that read a series sequentially, as viewers do. Thread-safe.

    Only instances in the view are fetched.
    """

    def __init__(self) -> None:
        self._cursors: LockedTTLCache[_ReadCursor] = LockedTTLCache(_MAX_CURSORS, _CURSOR_TTL_S)
        self._pool, self._lock = ThreadPoolExecutor(_PREFETCH_THREAD_COUNT, "prefetch"), threading.Lock()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def fetch_instance[Result](
        self, view: SeriesView, sop_uid: str, cache_key: Hashable, load: Callable[[SeriesView], Result]
    ) -> Result:
        """Return ``load`` applied to ``view`` restricted to ``sop_uid``, and prefetch the following slices.

        Calls with the same ``cache_key`` must pass equivalent ``load`` functions, because they share results.
        """
        if isinstance(view.source, LocalSource):
            return load(view.select_instances(sop_uid))
        cursor, future = self._move_cursor(view, sop_uid, cache_key)
        if future is None or future.cancel():
            result = load(view.select_instances(sop_uid))
            self._prefetch_next(cursor, load)  # Afterwards, so that it does not delay this slice.
            return result
        self._prefetch_next(cursor, load)
        return load(view.select_instances(sop_uid)) if future.exception() else future.result()

    def _move_cursor(
        self, view: SeriesView, sop_uid: str, cache_key: Hashable
    ) -> tuple[_ReadCursor, Future[Any] | None]:
        """Move the client's cursor to ``sop_uid``, and return it with the future prefetching that slice, if any."""
        cursor_key = view.series_uid, cache_key
        with self._lock:
            cursor = self._cursors.get(cursor_key)
            if cursor is None or cursor.view is not view:
                cursor = _ReadCursor(view, list(view.frame_counts))
            self._cursors.put(cursor_key, cursor)
            cursor.move_to(index := cursor.sop_uids.index(sop_uid))
            return cursor, cursor.futures.pop(index, None)

    def _prefetch_next(self, cursor: _ReadCursor, load: Callable[[SeriesView], Any]) -> None:
        with self._lock:
            previous_futures, cursor.futures = cursor.futures, {}
            for index in cursor.predict_indices():
                instance_view = cursor.view.select_instances(cursor.sop_uids[index])
                cursor.futures[index] = previous_futures.get(index) or self._pool.submit(load, instance_view)
