"""Query/Retrieve SCP (PS3.4 C.4): C-FIND, C-GET and C-MOVE.

They use the same search and retrieval services as QIDO-RS and WADO-RS.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations, starmap

from pydicom import DataElement, Dataset
from pydicom.multival import MultiValue
from pydicom.tag import Tag

from bodyrange.app.dimse.access import CallingAE
from bodyrange.archive.retrieval.federated_query import FederatedQuery
from bodyrange.archive.retrieval.local_query import QidoQuery
from bodyrange.archive.retrieval.query_audit import audit_matches
from bodyrange.archive.retrieval.series_view import SeriesView
from bodyrange.archive.retrieval.service import RetrievalService
from bodyrange.archive.study_owner import StudyOwner
from bodyrange.errors import (
    BodyrangeError,
    DiskFullError,
    NoInstancesError,
    PacsOutageError,
    PacsTimeoutError,
)
from bodyrange.io.dicom_json import JsonAttributes, build_json_attributes, get_json_key, get_json_value
from bodyrange.io.patient_key import (
    PATIENT_KEYWORDS,
    compute_id_key,
    compute_json_patient_key,
    is_placeholder_id,
    is_same_patient,
)
from bodyrange.labels.selection import PartSelector
from bodyrange.pacs import build_resource_path
from bodyrange.pacs.connection import Destination, NotSentError, ProtocolError
from bodyrange.pacs.dimse.association import (
    C_CANCEL_RQ,
    STATUS_CANCEL,
    STATUS_MOVE_DESTINATION_UNKNOWN,
    STATUS_PENDING,
    STATUS_SUBOPERATIONS_WARNING,
    STATUS_SUCCESS,
    WARNING_STATUSES,
    Association,
    Command,
    encode_data_set,
    receive_data_set,
    set_character_set,
)
from bodyrange.pacs.dimse.negotiation import MAX_PRESENTATION_CONTEXTS, abort_on_error, request_association
from bodyrange.pacs.multipart import Chunks
from bodyrange.pacs.sender import OutgoingInstance, list_storage_contexts, prepare_c_store, send_c_store

log = logging.getLogger(__name__)

UNIQUE_KEYS = {
    "PATIENT": "PatientID",
    "STUDY": "StudyInstanceUID",
    "SERIES": "SeriesInstanceUID",
    "IMAGE": "SOPInstanceUID",
}
STATUS_IDENTIFIER_MISMATCH = 0xA900

_QUERY_LEVELS = {"PATIENT": "studies", "STUDY": "studies", "SERIES": "series", "IMAGE": "instances"}
_NON_KEY_TAGS = {
    Tag(keyword)
    for keyword in ("SpecificCharacterSet", "QueryRetrieveLevel", "RetrieveAETitle", "TimezoneOffsetFromUTC")
}

_STATUS_UNABLE_TO_PERFORM_SUBOPERATIONS = 0xA702
_MAX_FAILED_UIDS = 1000
"""The number of UIDs that fit in one FailedSOPInstanceUIDList element."""

_SendInstance = Callable[[OutgoingInstance], int | None]
"""Performs one C-STORE sub-operation and returns its status."""


class InvalidIdentifierError(Exception):
    """The identifier is invalid. The message is sent as the ErrorComment."""


@dataclass(frozen=True)
class Identifier:
    """The identifier of a C-FIND, C-GET or C-MOVE request."""

    level: str
    dataset: Dataset
    keys: dict[str, str]
    """The value of each key, by tag or dotted path of tags. An empty value is a return key."""

    @classmethod
    def receive(cls, association: Association, command: Command) -> Identifier:
        """Receive and validate the identifier that follows ``command``."""
        dataset = receive_data_set(association, command)
        try:
            level, keys = str(dataset.get("QueryRetrieveLevel", "")).strip(), dict(_iter_keys(dataset))
        except Exception:  # pydicom raises many exception types.
            raise InvalidIdentifierError("A key's value is not valid for its VR.") from None
        if level not in UNIQUE_KEYS:
            raise InvalidIdentifierError("QueryRetrieveLevel must be PATIENT, STUDY, SERIES or IMAGE.")
        return cls(level, dataset, keys)

    def get_values(self, keyword: str) -> list[str]:
        """Return the distinct values of the key ``keyword``; none if it is empty or has a wildcard."""
        text = self.keys.get(get_json_key(keyword), "")
        if "*" in text or "?" in text:
            return []
        return list(dict.fromkeys(item for item in map(str.strip, text.split("\\")) if item))

    def get_single_value(self, keyword: str) -> str | None:
        """Return the value of the key ``keyword`` if it has exactly one."""
        values = self.get_values(keyword)
        return values[0] if len(values) == 1 else None

    def to_query(self) -> QidoQuery:
        """Convert the identifier to the equivalent QIDO-RS query."""
        study_uid = self.get_single_value("StudyInstanceUID") if self.level in ("SERIES", "IMAGE") else None
        series_uid = (
            self.get_single_value("SeriesInstanceUID") if self.level == "IMAGE" and study_uid else None
        )
        build_resource_path(study_uid, series_uid)
        scope = {get_json_key("StudyInstanceUID"): study_uid, get_json_key("SeriesInstanceUID"): series_uid}
        keys = [(tags, text) for tags, text in self.keys.items() if not scope.get(tags)]
        return QidoQuery(_QUERY_LEVELS[self.level], study_uid, series_uid).add_parameters(keys)

    def build_response(self, match: JsonAttributes, retrieve_ae_title: str) -> Dataset:
        """Build the response identifier for ``match``: the requested keys and those that PS3.4 requires."""
        requested = Dataset(self.dataset.copy())
        requested.setdefault(UNIQUE_KEYS[self.level])
        response = _fill_return_keys(requested, build_json_attributes(InstanceAvailability="ONLINE") | match)
        response.QueryRetrieveLevel, response.RetrieveAETitle = self.level, retrieve_ae_title
        set_character_set(response)
        return response


@dataclass
class _SuboperationProgress:
    remaining_count: int
    completed_count: int = 0
    warning_count: int = 0
    failed_uids: list[str] = field(default_factory=list)
    first_error: str = ""
    warning: str = ""
    """The reason why more than the requested part is sent."""
    is_cancelled: bool = False

    def record(self, sop_uid: str, status: int | None, error_message: str = "") -> None:
        self.remaining_count -= 1
        if status == STATUS_SUCCESS:
            self.completed_count += 1
        elif status in WARNING_STATUSES:
            self.warning_count += 1
        else:
            self.failed_uids.append(sop_uid)
            self.first_error = (
                self.first_error or error_message or f"The receiver refused an instance ({status or 0:04X})."
            )

    def get_counts(self) -> dict[str, int | None]:
        return {
            "NumberOfRemainingSuboperations": self.remaining_count or None,
            "NumberOfCompletedSuboperations": self.completed_count,
            "NumberOfFailedSuboperations": len(self.failed_uids),
            "NumberOfWarningSuboperations": self.warning_count,
        }

    @property
    def status(self) -> int:
        if self.remaining_count:
            return STATUS_CANCEL
        if self.failed_uids and not (self.completed_count or self.warning_count):
            return _STATUS_UNABLE_TO_PERFORM_SUBOPERATIONS
        return STATUS_SUBOPERATIONS_WARNING if self.failed_uids or self.warning_count else STATUS_SUCCESS


def handle_c_find(
    association: Association, request: Command, calling_ae: CallingAE, retrieval_service: RetrievalService
) -> None:
    """Handle the C-FIND ``request``, sending each match as soon as it is found."""
    identifier = Identifier.receive(association, request)
    matches = _find_matches(identifier, calling_ae, retrieval_service)
    database, query = retrieval_service.database, identifier.to_query()
    with closing(audit_matches(database, calling_ae.principal, "c_find", query, matches)) as audited_matches:
        for match in audited_matches:
            if is_cancelled(association, request):
                association.send_response(request, STATUS_CANCEL)
                return
            encoded = encode_data_set(
                identifier.build_response(match, calling_ae.called_ae_title), request.transfer_syntax
            )
            association.send_response(request, STATUS_PENDING, data_set=[encoded])
    association.send_response(request, STATUS_SUCCESS)


def handle_c_get(
    association: Association, request: Command, calling_ae: CallingAE, retrieval_service: RetrievalService
) -> None:
    """Handle the C-GET ``request``, sending the instances on the same association."""
    views = _resolve_views(
        Identifier.receive(association, request), retrieval_service, calling_ae.part_selector
    )
    progress = _start_retrieval(views, calling_ae, retrieval_service)

    def on_cancel(command: Command) -> None:
        progress.is_cancelled |= is_cancel_for(command, request)

    def send_instance(instance: OutgoingInstance) -> int | None:
        context_id, data_set = prepare_c_store(association, instance)
        data_set = _translate_read_errors(data_set)
        return send_c_store(association, context_id, instance.sop_uid, data_set, on_cancel).status

    _run_suboperations(association, request, views, send_instance, progress)
    _send_final_response(association, request, calling_ae, progress)


def handle_c_move(
    association: Association,
    request: Command,
    calling_ae: CallingAE,
    retrieval_service: RetrievalService,
    peers: Mapping[str, Destination],
) -> None:
    """Handle the C-MOVE ``request``, whose MoveDestination must be an AE title in ``peers``."""
    identifier = Identifier.receive(association, request)
    if (destination := peers.get(destination_ae_title := request.get_text("MoveDestination"))) is None:
        log.warning(
            "%r requested a C-MOVE to %r, which is not in BODYRANGE_DICOM_PEERS.",
            calling_ae.ae_title,
            destination_ae_title[:16],
        )
        association.send_response(
            request, STATUS_MOVE_DESTINATION_UNKNOWN, "The destination is not in BODYRANGE_DICOM_PEERS."
        )
        return
    views = _resolve_views(identifier, retrieval_service, calling_ae.part_selector)
    progress = _start_retrieval(
        views, calling_ae, retrieval_service, destination_ae_title=destination_ae_title
    )
    with closing(MoveSender(destination, calling_ae.ae_title, request.get_int("MessageID"))) as sender:
        _run_suboperations(association, request, views, sender.send, progress)
    _send_final_response(association, request, calling_ae, progress)


def is_cancelled(association: Association, request: Command) -> bool:
    """Return whether a C-CANCEL for ``request`` has arrived. Any other command is a protocol error."""
    return association.is_readable() and is_cancel_for(association.receive_command(), request)


def is_cancel_for(command: Command, request: Command) -> bool:
    """Return whether the C-CANCEL ``command`` refers to ``request``. Raise for any other command."""
    if command.command_field != C_CANCEL_RQ:
        raise ProtocolError("A request arrived while another was outstanding.")
    return command.get_int("MessageIDBeingRespondedTo") == request.get_int("MessageID")


def _is_key(element: DataElement) -> bool:
    return bool(element.tag.element) and not element.is_private and element.tag not in _NON_KEY_TAGS


def _iter_keys(dataset: Dataset) -> Iterator[tuple[str, str]]:
    for element in filter(_is_key, dataset):
        name = element.tag.json_key
        if element.VR == "SQ":
            yield name, ""
            for item in element.value[:1]:
                yield from ((f"{name}.{tags}", text) for tags, text in _iter_keys(item))
        elif element.is_empty or isinstance(element.value, bytes):
            yield name, ""
        else:
            values = element.value if isinstance(element.value, MultiValue | list) else [element.value]
            yield name, "\\".join(map(str, values))


def _fill_return_keys(requested: Dataset, match: JsonAttributes) -> Dataset:
    response = Dataset()
    for element in filter(_is_key, requested):
        name = element.tag.json_key
        attribute = match.get(name, {})
        if element.VR == "SQ" and any(element.value):
            items = [_fill_return_keys(element.value[0], item or {}) for item in attribute.get("Value", [])]
            response.add_new(element.tag, "SQ", items)
            continue
        response.add_new(element.tag, element.VR[:2], None)
        if "Value" in attribute:
            with suppress(Exception):  # An invalid value stays empty. pydicom raises many types.
                response.add(Dataset.from_json({name: attribute}, lambda _: b"")[element.tag])
    return response


def _find_matches(
    identifier: Identifier, calling_ae: CallingAE, retrieval_service: RetrievalService
) -> Iterator[JsonAttributes]:
    query = identifier.to_query()
    if identifier.level == "PATIENT":
        query.fields.update(map(get_json_key, PATIENT_KEYWORDS))
    rows = FederatedQuery(retrieval_service, query, calling_ae.part_selector, "").iter_matches()
    return _deduplicate_patients(rows) if identifier.level == "PATIENT" else rows


def _deduplicate_patients(studies: Iterator[JsonAttributes]) -> Iterator[JsonAttributes]:
    yielded_keys = set()
    for row in studies:
        if (patient_key := compute_json_patient_key(row)) not in yielded_keys:
            yielded_keys.add(patient_key)
            yield row


class MoveSender:
    """Sends the C-STORE sub-operations of one C-MOVE.

    An instance's SOP class and transfer syntax are known only after it has been retrieved, so a new
    combination requires a new association.
    """

    def __init__(self, destination: Destination, originator_ae_title: str, message_id: int | None) -> None:
        self._destination = destination
        self._originator_values: dict[str, int | str | None] = {
            "MoveOriginatorApplicationEntityTitle": originator_ae_title,
            "MoveOriginatorMessageID": message_id,
        }
        self._association: Association | None = None
        self._proposed_contexts: list[tuple[str, str]] = []
        self._fatal_error: BodyrangeError | None = None

    def send(self, instance: OutgoingInstance) -> int | None:
        """Send ``instance`` and return the status. After a connection failure or timeout, fail at once."""
        if self._fatal_error:
            raise self._fatal_error
        try:
            return self._send_c_store(self._ensure_association(instance), instance)
        except (NotSentError, PacsTimeoutError) as error:
            self._fatal_error = error
            raise

    def close(self) -> None:
        if self._association:
            self._association.release()
            self._association = None

    def _ensure_association(self, instance: OutgoingInstance) -> Association:
        if new_contexts := [
            context for context in list_storage_contexts([instance]) if context not in self._proposed_contexts
        ]:
            self.close()
            self._proposed_contexts = [*new_contexts, *self._proposed_contexts][:MAX_PRESENTATION_CONTEXTS]
        self._association = self._association or request_association(
            self._destination, self._proposed_contexts
        )
        return self._association

    def _send_c_store(self, association: Association, instance: OutgoingInstance) -> int | None:
        context_id, data_set = prepare_c_store(association, instance)
        self._association = None  # Restored on success; an error aborts the association.
        with abort_on_error(association, self._destination):
            response = send_c_store(
                association, context_id, instance.sop_uid, data_set, move_originator=self._originator_values
            )
        self._association = association
        return response.status


def _translate_read_errors(data_set: Chunks) -> Chunks:
    """Convert read errors to ``ProtocolError``, because no response can follow an incomplete message."""
    try:
        yield from data_set
    except (OSError, BodyrangeError) as error:
        raise ProtocolError("Reading an instance failed during its C-STORE.") from error


def _start_retrieval(
    views: list[SeriesView],
    calling_ae: CallingAE,
    retrieval_service: RetrievalService,
    destination_ae_title: str | None = None,
) -> _SuboperationProgress:
    """Audit the retrieval, and log if it exceeds the requested part: no DIMSE status expresses that."""
    progress = _SuboperationProgress(sum(len(view.frame_counts) for view in views))
    for view in views:
        if view.warning and (calling_ae.principal, destination_ae_title) not in view.audited_retrievals:
            log.warning(
                "%r asked %s for series %s. %s",
                calling_ae.ae_title,
                calling_ae.called_ae_title,
                view.series_uid,
                view.warning,
            )
        progress.warning = progress.warning or view.warning or ""
    retrieval_service.record_retrieval(
        calling_ae.principal, views, calling_ae.part_selector, destination_ae_title
    )
    return progress


def _resolve_views(
    identifier: Identifier, retrieval_service: RetrievalService, part_selector: PartSelector | None
) -> list[SeriesView]:
    """Resolve the unique keys to series views. Unknown UIDs are not an error, and match nothing."""
    level, study_uid = identifier.level, identifier.get_single_value("StudyInstanceUID")
    if not (unique_values := identifier.get_values(UNIQUE_KEYS[level])):
        raise InvalidIdentifierError(f"The {level} level needs a {UNIQUE_KEYS[level]}.")
    if level == "PATIENT":
        return _resolve_patient(identifier, unique_values[0], retrieval_service, part_selector)
    if level == "STUDY":
        return [
            view
            for uid in unique_values
            for view in _resolve_or_empty(partial(retrieval_service.resolve_study, uid, part_selector))
        ]

    def resolve_series(uid: str) -> list[SeriesView]:
        return _resolve_or_empty(lambda: [retrieval_service.resolve_series(study_uid, uid, part_selector)])

    if level == "SERIES":
        return [view for uid in unique_values for view in resolve_series(uid)]
    if (series_uid := identifier.get_single_value("SeriesInstanceUID")) is None:
        raise InvalidIdentifierError("The IMAGE level needs one SeriesInstanceUID.")
    cached_view = retrieval_service.find_recent_view(study_uid, series_uid, unique_values, part_selector)
    views = [cached_view] if cached_view else resolve_series(series_uid)
    views = [
        view.select_instances(*(uid for uid in unique_values if uid in view.frame_counts)) for view in views
    ]
    return [view for view in views if view.frame_counts]


def _resolve_patient(
    identifier: Identifier,
    patient_id: str,
    retrieval_service: RetrievalService,
    part_selector: PartSelector | None,
) -> list[SeriesView]:
    """Resolve the studies of one patient. The issuer and, for a placeholder ID, the demographics select which."""
    requested_key = compute_id_key(patient_id, identifier.get_single_value("IssuerOfPatientID"))
    keywords = ("PatientName", "PatientBirthDate", "PatientSex") if is_placeholder_id(patient_id) else ()
    parameters = [(keyword, identifier.get_single_value(keyword) or "") for keyword in keywords]
    parameters += [("PatientID", patient_id), ("includefield", ",".join(PATIENT_KEYWORDS))]
    query = FederatedQuery(retrieval_service, QidoQuery("studies").add_parameters(parameters), None, "")
    keys_by_study = {
        get_json_value(row, "StudyInstanceUID"): key
        for row in query.iter_matches()
        if (key := compute_json_patient_key(row)) and is_same_patient(key, requested_key)
    }
    if not all(starmap(is_same_patient, combinations(set(keys_by_study.values()), 2))):
        raise InvalidIdentifierError("Several patients have this ID: add the issuer or the name.")
    # The longest key states the issuer if any does, so that each instance is checked for it.
    patient = StudyOwner(max((*keys_by_study.values(), requested_key), key=len))
    return [
        replace(view, owner=patient)
        for uid in keys_by_study
        for view in _resolve_or_empty(partial(retrieval_service.resolve_study, uid, part_selector))
        if not patient.excludes(view.owner.patient_key)
    ]


def _resolve_or_empty(resolve: Callable[[], list[SeriesView]]) -> list[SeriesView]:
    try:
        return resolve()
    except NoInstancesError:
        return []


def _run_suboperations(
    association: Association,
    request: Command,
    views: list[SeriesView],
    send_instance: _SendInstance,
    progress: _SuboperationProgress,
) -> None:
    for view in views:
        for sop_uid, instance in _iter_instances(view):
            if progress.is_cancelled or is_cancelled(association, request):
                return
            try:
                if isinstance(instance, BodyrangeError):
                    raise instance
                progress.record(sop_uid, send_instance(instance))
            except BodyrangeError as error:
                progress.record(sop_uid, None, error.message)
            if progress.remaining_count:
                association.send_response(request, STATUS_PENDING, "", None, **progress.get_counts())


def _iter_instances(view: SeriesView) -> Iterator[tuple[str, OutgoingInstance | BodyrangeError]]:
    """Yield each SOP Instance UID with its instance, or with the error that prevented its retrieval.

    After an error, the remaining instances are retrieved one by one, so that it affects no other.
    """
    remaining_uids = dict.fromkeys(view.frame_counts)
    with suppress(BodyrangeError):
        for sop_uid, instance in view.iter_outgoing():
            del remaining_uids[sop_uid]
            yield sop_uid, instance
    fetched: OutgoingInstance | BodyrangeError
    outage_error = None
    for sop_uid in remaining_uids:
        try:
            if outage_error:
                raise outage_error
            ((_, fetched),) = view.select_instances(sop_uid).iter_outgoing()
        except BodyrangeError as error:
            fetched = error
            outage_error = error if isinstance(error, PacsOutageError | DiskFullError) else None
        yield sop_uid, fetched


def _send_final_response(
    association: Association, request: Command, calling_ae: CallingAE, progress: _SuboperationProgress
) -> None:
    data_set = None
    if progress.failed_uids:
        log.warning(
            "%d instances were not sent for %r: %s",
            len(progress.failed_uids),
            calling_ae.ae_title,
            progress.first_error,
        )
        identifier = Dataset()
        identifier.FailedSOPInstanceUIDList = progress.failed_uids[:_MAX_FAILED_UIDS]
        data_set = [encode_data_set(identifier, request.transfer_syntax)]
    association.send_response(
        request, progress.status, progress.first_error or progress.warning, data_set, **progress.get_counts()
    )
