"""C-GET and C-MOVE SCU (PS3.4 C.4.3, C.4.2).

The instances of a C-MOVE arrive at the listener, which may run in another process.
``MoveInboxes`` passes them to the requesting process through the data directory.
"""

import errno
import hashlib
import shutil
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from bodyrange.errors import BodyrangeError
from bodyrange.io.dicom_index import read_element_index
from bodyrange.io.dicom_json import get_json_key
from bodyrange.io.transcoding import iter_file_chunks
from bodyrange.pacs.caching import TempStorage
from bodyrange.pacs.connection import Destination, ProtocolError, ReadTimeoutError
from bodyrange.pacs.dimse.association import (
    C_GET_RQ,
    C_MOVE_RQ,
    C_STORE_RQ,
    PENDING_STATUSES,
    STATUS_MOVE_DESTINATION_UNKNOWN,
    STATUS_SUBOPERATIONS_WARNING,
    STATUS_SUCCESS,
    Association,
    Command,
)
from bodyrange.pacs.dimse.find_scu import encode_identifier
from bodyrange.pacs.dimse.pool import (
    MAX_STORAGE_CONTEXTS,
    STUDY_ROOT_GET,
    STUDY_ROOT_MOVE,
    AssociationPool,
    list_compressed_get_contexts,
    list_get_contexts,
)
from bodyrange.settings import Settings

_INBOX_TTL_S = 600
"""An inbox that is unchanged for this long is removed: its owner has failed or exited."""
_ABANDONED_SUFFIX = ".given-up"
_SERIES_UID_TAG = 0x0020_000E

_MOVE_POLL_INTERVAL_S = 0.01


@dataclass(frozen=True)
class RetrieveRequest:
    """The instances to retrieve from one series, and the callback that receives them."""

    study_uid: str
    series_uid: str
    sop_uids: Collection[str] | None
    """None retrieves the complete series."""
    min_count: int
    """The minimum number of instances expected."""
    on_instance: Callable[[str, IO[bytes]], object]
    """Called with each SOP Instance UID and Part 10 file. It takes ownership of the file."""


class RetrieveScu:
    """The retrieval methods.

    Each returns None if the PACS reports that it sent everything, and otherwise a description of the
    failure.
    """

    def __init__(
        self, pool: AssociationPool, move_inboxes: MoveInboxes, pacs: Destination, temp_storage: TempStorage
    ) -> None:
        self._pool = pool
        self._move_inboxes = move_inboxes
        self._pacs = pacs
        self._temp_storage = temp_storage

    def retrieve_by_get(self, request: RetrieveRequest) -> str | None:
        """Retrieve by C-GET on a pooled association."""
        return self._send_c_get(self._pool.acquire(for_get=True), request)

    def retrieve_by_compressed_get(self, request: RetrieveRequest) -> str | None:
        """Retrieve by C-GET, proposing only compressed transfer syntaxes."""
        return self._send_c_get(self._pool.open_unpooled(list_compressed_get_contexts()), request)

    def retrieve_by_rare_class_get(self, request: RetrieveRequest) -> str | None:
        """Retrieve by C-GET, proposing the SOP classes that do not fit in a pooled association."""
        return self._send_c_get(self._pool.open_unpooled(list_get_contexts()[MAX_STORAGE_CONTEXTS:]), request)

    def _send_c_get(
        self, association_manager: AbstractContextManager[Association], request: RetrieveRequest
    ) -> str | None:
        with association_manager as association:
            if not _send_retrieve_request(association, STUDY_ROOT_GET, C_GET_RQ, request):
                return "C-GET is not allowed"
            while True:
                command = association.receive_command()
                if command.command_field == C_STORE_RQ:
                    request.on_instance(
                        command.get_text("AffectedSOPInstanceUID"),
                        self._receive_instance(association, command),
                    )
                    association.send_response(command, STATUS_SUCCESS)
                elif _consume_response(association, command):
                    return _describe_failure("C-GET", command)

    def retrieve_by_move(self, request: RetrieveRequest) -> str | None:
        """Retrieve by C-MOVE to the listener.

        A PACS may send no pending response, or send the final response before the instances.
        """
        ae_title = self._pacs.calling_ae_title
        with self._pool.acquire() as association, self._move_inboxes.open_inbox(request.series_uid) as inbox:
            if not _send_retrieve_request(
                association, STUDY_ROOT_MOVE, C_MOVE_RQ, request, MoveDestination=ae_title
            ):
                return "C-MOVE is not allowed"
            final_response, received_uids, last_activity_at = None, set(), time.monotonic()
            while True:
                if final_response:
                    time.sleep(_MOVE_POLL_INTERVAL_S)
                elif association.is_readable(_MOVE_POLL_INTERVAL_S):
                    command, last_activity_at = association.receive_command(), time.monotonic()
                    final_response = command if _consume_response(association, command) else None
                for sop_uid, file in inbox.drain():
                    request.on_instance(sop_uid, file)
                    if request.sop_uids is None or sop_uid in request.sop_uids:
                        received_uids.add(sop_uid)
                    last_activity_at = time.monotonic()
                if final_response and _is_move_finished(
                    final_response, len(received_uids) >= request.min_count
                ):
                    break
                if time.monotonic() > last_activity_at + self._pacs.timeout_s:
                    if final_response:
                        raise ProtocolError(
                            f"The C-MOVE ended, but its instances did not arrive at {ae_title}."
                        )
                    raise ReadTimeoutError
        if final_response.status == STATUS_MOVE_DESTINATION_UNKNOWN:
            return f"C-MOVE does not know the destination {ae_title}"
        return _describe_failure("C-MOVE", final_response)

    def _receive_instance(self, association: Association, command: Command) -> IO[bytes]:
        file = self._temp_storage.create_file()
        file.write(command.encode_file_meta())
        for fragment in association.iter_data_set(command):
            file.write(fragment)
        file.seek(0)
        return file


def _send_retrieve_request(
    association: Association, sop_class: str, command_field: int, request: RetrieveRequest, **values: str
) -> bool:
    """Send a C-GET or C-MOVE request. Return False if ``sop_class`` was not accepted."""
    if (context_id := association.find_context_id(sop_class)) is None:
        return False
    keys = {
        get_json_key("StudyInstanceUID"): request.study_uid,
        get_json_key("SeriesInstanceUID"): request.series_uid,
    }
    if request.sop_uids:
        keys[get_json_key("SOPInstanceUID")] = ",".join(request.sop_uids)
    syntax = association.contexts[context_id].transfer_syntax
    identifier = encode_identifier("instances" if request.sop_uids else "series", keys, syntax)
    association.send_request(context_id, command_field, [identifier], **values)
    return True


def _consume_response(association: Association, response: Command) -> bool:
    """Discard the data set of ``response``, and return whether the response is final."""
    if response.status is None:
        raise ProtocolError("Expected a response, got a command without a Status.")
    for _ in association.iter_data_set(response) if response.has_data_set else ():
        pass
    return response.status not in PENDING_STATUSES


def _is_move_finished(final_response: Command, has_all_instances: bool) -> bool:
    completed_count = final_response.get_int("NumberOfCompletedSuboperations")
    sends_nothing = completed_count == 0 and not final_response.get_int("NumberOfRemainingSuboperations")
    return has_all_instances or final_response.status != STATUS_SUCCESS or sends_nothing


def _describe_failure(service_name: str, final_response: Command) -> str | None:
    failed_count = final_response.get_int("NumberOfFailedSuboperations")
    if final_response.status in (STATUS_SUCCESS, STATUS_SUBOPERATIONS_WARNING) and not failed_count:
        return None
    return f"{service_name} ended with {final_response.status or 0:04X}"


class MoveInbox:
    """The directory that receives the instances of one C-MOVE."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def drain(self) -> Iterator[tuple[str, IO[bytes]]]:
        """Yield and remove the instances received since the last call, as (SOP Instance UID, file)."""
        for path in list(self._directory.iterdir()):
            file = path.open("rb")
            path.unlink()
            yield bytes.fromhex(path.name).decode(), file


class MoveInboxes:
    """Passes C-MOVE sub-operations from the listener to the process that requested them.

    That process calls ``open_inbox``, which creates a directory named after the series. The listener
    calls ``deliver``, which links each instance into every inbox of its series. These instances are
    neither stored nor forwarded.
    """

    def __init__(self, settings: Settings) -> None:
        self._directory, self._local_ae_title = settings.data_dir / "moves", settings.dicom_ae_title.strip()
        pacs = Destination.from_pacs_settings(settings) if settings.pacs_url else None
        self._pacs_address = pacs.address if pacs and pacs.is_dimse else None
        self._pacs_calling_ae_title = (
            self._pacs_address and (settings.pacs_sending_ae_title or self._pacs_address.ae_title).strip()
        )
        self._remove_expired()

    @contextmanager
    def open_inbox(self, series_uid: str) -> Iterator[MoveInbox]:
        """Provide an inbox for ``series_uid``.

        If the block raises, the PACS may still be sending, so a marker file remains that makes the
        listener discard the remaining instances.
        """
        self._remove_expired()
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory = self._directory / f"{_hash_series_uid(series_uid)}-{uuid.uuid4().hex}"
        directory.mkdir(mode=0o700)
        try:
            yield MoveInbox(directory)
        except BaseException:
            directory.with_suffix(_ABANDONED_SUFFIX).touch()
            raise
        finally:
            _remove_inbox(directory)

    def is_pacs(self, calling_ae_title: str, ip_address: str) -> bool:
        """Return whether the peer is the PACS, which may deliver a C-MOVE without being an allowed sender."""
        return (
            self._pacs_address is not None
            and calling_ae_title == self._pacs_calling_ae_title
            and self._pacs_address.matches_ip(ip_address)
        )

    def deliver(self, command: Command, calling_ae_title: str, path: Path) -> bool:
        """Link the instance at ``path`` into the inboxes of its series, and return whether any exists.

        If so, the caller must not ingest it. Only instances from the PACS are delivered, because a
        modality may be sending the same series at the same time.

        Args:
            command: The C-STORE request.
            calling_ae_title: The AE title of the association's requestor.
            path: The received Part 10 file.
        """
        is_own_move = command.get_text("MoveOriginatorApplicationEntityTitle") == self._local_ae_title
        if self._pacs_address is None or not (is_own_move or calling_ae_title == self._pacs_calling_ae_title):
            return False
        file_name = command.get_text("AffectedSOPInstanceUID")[:64].encode().hex()
        inboxes = list(self._directory.glob(f"{_hash_series_uid(_read_series_uid(path))}-*"))
        for inbox in inboxes:
            # The inbox was just closed, or already has it.
            with suppress(FileNotFoundError, FileExistsError):
                if inbox.suffix == _ABANDONED_SUFFIX:
                    inbox.touch()
                else:
                    (inbox / file_name).hardlink_to(path)
        if is_own_move and not inboxes:
            raise BodyrangeError("conflict", "No C-MOVE is in progress for this series.")
        return bool(inboxes)

    def _remove_expired(self) -> None:
        for inbox in self._directory.glob("*"):
            with suppress(FileNotFoundError):
                if inbox.stat().st_mtime < time.time() - _INBOX_TTL_S:
                    shutil.rmtree(inbox, ignore_errors=True)
                    inbox.unlink()


def _remove_inbox(directory: Path) -> None:
    """Remove ``directory``, even if the listener is still linking a concurrent C-MOVE's instances into it."""
    while True:
        try:
            return shutil.rmtree(directory)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:
                return None  # ``_remove_expired`` tries again.


def _hash_series_uid(series_uid: str) -> str:
    return hashlib.sha256(series_uid.encode()).hexdigest()[:32]


def _read_series_uid(path: Path) -> str:
    with path.open("rb") as file:
        index, _ = read_element_index(iter_file_chunks(file), last_group=_SERIES_UID_TAG >> 16)
    return index.header.get_text(_SERIES_UID_TAG) if index else ""
