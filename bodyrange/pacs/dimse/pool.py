"""A pool of Query/Retrieve associations, and the storage contexts (PS3.4 B.5) proposed for C-GET."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache

from pydicom import uid
from pydicom.uid import UID_dictionary

from bodyrange.pacs.connection import Destination
from bodyrange.pacs.dimse.association import LITTLE_ENDIAN_SYNTAXES, Association
from bodyrange.pacs.dimse.negotiation import (
    MAX_PRESENTATION_CONTEXTS,
    AssociationLimitError,
    ProposedContext,
    abort_on_error,
    open_association,
    request_association,
)

_DECODABLE_COMPRESSED_SYNTAXES = (
    uid.JPEGLosslessSV1,
    uid.JPEGLossless,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.RLELossless,
    uid.JPEG2000,
    uid.HTJ2K,
    uid.JPEGLSNearLossless,
    uid.JPEGBaseline8Bit,
    uid.JPEGExtended12Bit,
)
"""Lossless syntaxes first. The PACS must transcode from any syntax that is not listed."""
_OFTEN_COMPRESSED_CLASSES = (
    uid.CTImageStorage,
    uid.EnhancedCTImageStorage,
    uid.SecondaryCaptureImageStorage,
    uid.MRImageStorage,
)
_STORAGE_CLASS_PREFIX = "1.2.840.10008.5.1.4.1.1."
_CLASS_FAMILIES_BY_FREQUENCY = ("2", "88", "7", "104", "66", "128", "130", "11", "4", "1", "20")
"""UID components after the prefix, by frequency in CT studies: CT, reports, screen captures, etc."""

# Every PACS supports the Study Root information model.
STUDY_ROOT_FIND = "1.2.840.10008.5.1.4.1.2.2.1"
STUDY_ROOT_MOVE = "1.2.840.10008.5.1.4.1.2.2.2"
STUDY_ROOT_GET = "1.2.840.10008.5.1.4.1.2.2.3"

_IDLE_TIMEOUT_S, _REJECTION_RETRY_DELAY_S = 1.0, 0.2
_MAX_IDLE_ASSOCIATIONS = 2
"""A PACS allows few associations; each open one occupies one of Orthanc's four threads."""

_QUERY_RETRIEVE_CONTEXTS: tuple[ProposedContext, ...] = tuple(
    (model, LITTLE_ENDIAN_SYNTAXES) for model in (STUDY_ROOT_FIND, STUDY_ROOT_MOVE, STUDY_ROOT_GET)
)
MAX_STORAGE_CONTEXTS = MAX_PRESENTATION_CONTEXTS - len(_QUERY_RETRIEVE_CONTEXTS)
"""The presentation contexts of one association that remain for C-GET's sub-operations."""


class AssociationPool:
    """Query/Retrieve associations to one destination, reused for ``_IDLE_TIMEOUT_S``. Thread-safe."""

    def __init__(self, destination: Destination) -> None:
        self._destination, self._lock = destination, threading.Lock()
        self._idle: dict[Association, threading.Timer] = {}

    @contextmanager
    def acquire(self, *, for_get: bool = False) -> Iterator[Association]:
        """Provide an association for the block, which must read every response completely.

        With ``for_get``, the association also has storage contexts for C-GET.
        """
        association = self._open(for_get)
        with abort_on_error(association, self._destination):
            yield association
        timer = threading.Timer(_IDLE_TIMEOUT_S, self._release, [association])
        timer.daemon = True
        with self._lock:
            self._idle[association] = timer
            timer.start()
            surplus = list(self._idle)[:-_MAX_IDLE_ASSOCIATIONS]
        for idle_association in surplus:
            self._release(idle_association)

    def open_unpooled(
        self, storage_contexts: Sequence[ProposedContext]
    ) -> AbstractContextManager[Association]:
        """Open a separate association for a C-GET that needs other ``storage_contexts`` than the default."""
        return open_association(self._destination, _QUERY_RETRIEVE_CONTEXTS, storage_contexts)

    def close(self) -> None:
        for association in list(self._idle):
            self._release(association)

    def _open(self, for_get: bool) -> Association:
        """Reuse or request an association, retrying transient rejections until the timeout."""
        deadline = time.monotonic() + self._destination.timeout_s
        while True:
            try:
                storage_contexts = list_get_contexts() if for_get else ()
                return self._acquire_idle(for_get) or request_association(
                    self._destination, _QUERY_RETRIEVE_CONTEXTS, storage_contexts
                )
            except AssociationLimitError:
                if time.monotonic() > deadline:
                    raise
                self.close()
                time.sleep(_REJECTION_RETRY_DELAY_S)

    def _acquire_idle(self, for_get: bool) -> Association | None:
        for association in reversed(list(self._idle)):
            lacks_storage_contexts = association.find_context_id(STUDY_ROOT_GET) and len(
                association.contexts
            ) <= len(_QUERY_RETRIEVE_CONTEXTS)
            if not (for_get and lacks_storage_contexts) and self._remove_idle(association):
                if not association.is_readable():
                    return association
                association.abort()  # Data on an idle association means that the PACS closed it.
        return None

    def _release(self, association: Association) -> None:
        if self._remove_idle(association):
            association.release()

    def _remove_idle(self, association: Association) -> bool:
        with self._lock:
            timer = self._idle.pop(association, None)
        if timer:
            timer.cancel()
        return timer is not None


def is_storage_class(sop_class: str) -> bool:
    """Return whether ``sop_class`` is a storage SOP class. Unknown and private classes count as one."""
    keyword = UID_dictionary[sop_class][-1] if sop_class in UID_dictionary else ""
    return not keyword or ("Storage" in keyword and "Commitment" not in keyword)


@cache
def list_get_contexts() -> tuple[ProposedContext, ...]:
    """List the storage contexts for C-GET, the most common first: they exceed one association's limit.

    Only one transfer syntax is accepted per context, so a class that is often stored compressed has
    one context for each syntax.
    """
    contexts: list[ProposedContext] = [
        (sop_class, syntax)
        for sop_class in _OFTEN_COMPRESSED_CLASSES
        for syntax in (*LITTLE_ENDIAN_SYNTAXES, *_DECODABLE_COMPRESSED_SYNTAXES)
    ]
    other_classes = [
        sop_class
        for sop_class in UID_dictionary
        if sop_class.startswith(_STORAGE_CLASS_PREFIX) and is_storage_class(sop_class)
    ]
    contexts += [
        (sop_class, LITTLE_ENDIAN_SYNTAXES)
        for sop_class in sorted(other_classes, key=_rank_by_frequency)
        if sop_class not in _OFTEN_COMPRESSED_CLASSES
    ]
    return tuple(contexts)


def list_compressed_get_contexts() -> list[ProposedContext]:
    """List contexts for a PACS that uses only a class's first context and cannot decompress (dcmqrscp)."""
    return [(sop_class, _DECODABLE_COMPRESSED_SYNTAXES) for sop_class in _OFTEN_COMPRESSED_CLASSES]


def _rank_by_frequency(sop_class: str) -> tuple[bool, int]:
    family = sop_class.removeprefix(_STORAGE_CLASS_PREFIX).partition(".")[0]
    rank = (
        _CLASS_FAMILIES_BY_FREQUENCY.index(family)
        if family in _CLASS_FAMILIES_BY_FREQUENCY
        else len(_CLASS_FAMILIES_BY_FREQUENCY)
    )
    return uid.UID(sop_class).is_retired, rank
