"""C-FIND SCU (PS3.4 C.4.1) with QIDO-RS parameters and DICOM JSON results, and its identifiers."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from io import BytesIO
from itertools import islice

from pydicom import DataElement, Dataset, config
from pydicom.datadict import dictionary_VR

from bodyrange.errors import (
    BodyrangeError,
    PacsRefusedError,
)
from bodyrange.io.dicom_attributes import IMPLICIT_VR_LITTLE_ENDIAN
from bodyrange.io.dicom_json import JsonAttributes, build_json_attributes, get_json_key, get_json_value
from bodyrange.io.dicom_parser import ElementParser, InvalidEncodingError
from bodyrange.pacs.connection import ProtocolError
from bodyrange.pacs.dimse.association import (
    C_FIND_RQ,
    PENDING_STATUSES,
    STATUS_CANCEL,
    STATUS_SUCCESS,
    Association,
    Command,
    encode_data_set,
    receive_data_set,
    receive_encoded_data_set,
    set_character_set,
)
from bodyrange.pacs.dimse.pool import STUDY_ROOT_FIND, AssociationPool
from bodyrange.pacs.query_levels import (
    DEFAULT_RETURN_TAGS,
    LIST_VRS,
    SUPPORTED_TAGS,
    UID_KEYWORD_BY_LEVEL,
    QueryParameters,
    ResultLimitError,
    ResultsTruncatedError,
    list_levels_through,
)

_QUERY_RETRIEVE_LEVELS = {"studies": "STUDY", "series": "SERIES", "instances": "IMAGE"}
_INTEGER_VRS = ("US", "SS", "UL", "SL")
_NON_RESULT_TAGS = frozenset(
    map(get_json_key, ("QueryRetrieveLevel", "RetrieveAETitle", "StorageMediaFileSetID"))
)

MAX_SEARCHED_STUDIES = 2000
"""Limit on the studies searched one by one, at a PACS that finds series only within a study."""
_MAX_BUFFERED_MATCHES = 1000
_STUDY_UID_TAG, _SERIES_UID_TAG = get_json_key("StudyInstanceUID"), get_json_key("SeriesInstanceUID")
_OUT_OF_RESOURCES_STATUSES = range(0xA700, 0xA800)


def search_hierarchically(
    pool: AssociationPool,
    level: str,
    parameters: QueryParameters,
    study_uid: str | None,
    series_uid: str | None,
) -> Iterator[JsonAttributes]:
    """Search at ``level`` by one C-FIND per parent; the arguments are those of ``PacsClient.search``.

    A PACS is required to match only one level at a time, given the UIDs of the levels above.
    """
    keys = _group_keys_by_level(level, parameters)
    keys["studies"] |= {_STUDY_UID_TAG: study_uid} if study_uid else {}
    keys["series"] |= {_SERIES_UID_TAG: series_uid} if series_uid else {}
    keys[level] = dict.fromkeys(DEFAULT_RETURN_TAGS[level], "") | keys[level]
    if level == "studies":
        return find_matches(pool, level, keys[level])
    # As in QIDO-RS, also return the attributes of the levels that are not in the path.
    if not study_uid:
        keys["studies"] = dict.fromkeys(DEFAULT_RETURN_TAGS["studies"], "") | keys["studies"]
    series = _find_series(pool, keys["studies"], keys["series"], uids_only=level == "instances")
    return series if level == "series" else _find_children(pool, series, level, keys[level])


def find_matches(pool: AssociationPool, level: str, keys: Mapping[str, str]) -> Iterator[JsonAttributes]:
    """Yield the matches of one C-FIND for ``keys`` at ``level``.

    Matches are buffered, so that a caller that stops early does not abort the pooled association.
    """
    with closing(_send_c_find(pool, level, keys)) as matches:
        buffered: list[JsonAttributes] = []
        try:
            buffered.extend(islice(matches, _MAX_BUFFERED_MATCHES))
        except ResultsTruncatedError:
            yield from buffered
            raise
        yield from buffered
        yield from matches


def _find_series(
    pool: AssociationPool, study_keys: dict[str, str], series_keys: dict[str, str], *, uids_only: bool
) -> Iterator[JsonAttributes]:
    if (
        uids_only
        and _is_single_uid(study_keys, _STUDY_UID_TAG)
        and _is_single_uid(series_keys, _SERIES_UID_TAG)
    ):
        yield build_json_attributes(
            StudyInstanceUID=study_keys[_STUDY_UID_TAG], SeriesInstanceUID=series_keys[_SERIES_UID_TAG]
        )
    elif _is_single_uid(study_keys, _STUDY_UID_TAG):
        yield from _find_children(
            pool, [build_json_attributes(StudyInstanceUID=study_keys[_STUDY_UID_TAG])], "series", series_keys
        )
    else:
        studies = _find_studies(pool, study_keys, series_keys.get(_SERIES_UID_TAG))
        yield from _find_children(pool, studies, "series", series_keys)


def _find_studies(
    pool: AssociationPool, keys: dict[str, str], series_uids: str | None
) -> Iterator[JsonAttributes]:
    """Yield the studies to search. Most PACS can find a series' study directly, which is optional."""
    if series_uids and not keys.get(_STUDY_UID_TAG):
        with suppress(PacsRefusedError):
            rows = list(find_matches(pool, "series", {_STUDY_UID_TAG: "", _SERIES_UID_TAG: series_uids}))
            if not rows:
                return
            study_uids = {get_json_value(row, "StudyInstanceUID") or "" for row in rows} - {""}
            keys = keys | {_STUDY_UID_TAG: ",".join(study_uids)}
    studies = find_matches(pool, "studies", {_STUDY_UID_TAG: ""} | keys)
    yield from islice(studies, MAX_SEARCHED_STUDIES)
    if next(studies, None):
        raise ResultLimitError(
            "pacs_refused",
            f"Over {MAX_SEARCHED_STUDIES} studies to search for series: add a study UID or dates.",
        )


def _find_children(
    pool: AssociationPool, parents: Iterable[JsonAttributes], level: str, keys: dict[str, str]
) -> Iterator[JsonAttributes]:
    """Yield the matches within each of ``parents``, merged with that parent's attributes."""
    parent_keywords = [UID_KEYWORD_BY_LEVEL[parent_level] for parent_level in list_levels_through(level)[:-1]]
    for parent in parents:
        parent_keys = {get_json_key(keyword): get_json_value(parent, keyword) for keyword in parent_keywords}
        for row in find_matches(
            pool, level, {get_json_key(UID_KEYWORD_BY_LEVEL[level]): ""} | keys | parent_keys
        ):
            yield row | parent


def _send_c_find(pool: AssociationPool, level: str, keys: Mapping[str, str]) -> Generator[JsonAttributes]:
    match_count = 0
    uids_only = level == "instances" and keys.keys() == {
        _STUDY_UID_TAG,
        _SERIES_UID_TAG,
        get_json_key("SOPInstanceUID"),
    }
    receive = _receive_sop_uid if uids_only else _receive_identifier
    with pool.acquire() as association:
        if (context_id := association.find_context_id(STUDY_ROOT_FIND)) is None:
            raise BodyrangeError("pacs_error", "The PACS did not accept the Study Root C-FIND context.")
        identifier = encode_identifier(level, keys, association.contexts[context_id].transfer_syntax)
        association.send_request(context_id, C_FIND_RQ, [identifier])
        while (response := association.receive_command()).status in PENDING_STATUSES:
            row = receive(association, response)
            if get_json_value(row, UID_KEYWORD_BY_LEVEL[level]):
                match_count += 1
                yield row
        _receive_identifier(association, response)
    if (status := response.status) is None:
        raise BodyrangeError("pacs_error", "The PACS sent a C-FIND response without a Status.")
    if status == STATUS_SUCCESS:
        return
    if match_count or status == STATUS_CANCEL or status in _OUT_OF_RESOURCES_STATUSES:
        raise ResultLimitError("pacs_refused", f"The PACS truncated a search ({status:04X}): narrow it.")
    raise BodyrangeError("pacs_refused", f"The PACS refused a search ({status:04X}).")


def _group_keys_by_level(level: str, parameters: QueryParameters) -> dict[str, dict[str, str]]:
    """Assign each key to its own level, or to ``level`` if its own is lower or unknown."""
    texts = {name: text if isinstance(text, str) else ",".join(text) for name, text in parameters.items()}
    texts.pop("fuzzymatching", None)
    fields = list(filter(None, texts.pop("includefield", "").split(",")))
    if "all" in fields:
        fields = [field for field in fields if field != "all"] + sorted(SUPPORTED_TAGS[level])
    keys: dict[str, dict[str, str]] = {name: {} for name in UID_KEYWORD_BY_LEVEL}
    for name, text in (dict.fromkeys(fields, "") | texts).items():
        path = ".".join(map(get_json_key, name.split(".")))
        key_level = next(
            (candidate for candidate in list_levels_through(level) if path[:8] in SUPPORTED_TAGS[candidate]),
            level,
        )
        keys[key_level][path] = text or keys[key_level].get(path, "")
    return keys


def _is_single_uid(keys: dict[str, str], tag: str) -> bool:
    """Return whether ``keys`` has only ``tag``, with one UID and no wildcard."""
    return keys.keys() == {tag} and bool(keys[tag]) and not set(keys[tag]) & set(",\\*?")


def encode_identifier(level: str, keys: Mapping[str, str], transfer_syntax: str) -> bytes:
    """Encode a Query/Retrieve identifier for ``level`` in ``transfer_syntax``.

    ``keys`` maps a tag, or a dotted path of tags into a sequence, to the value to match. An empty
    value makes it a return key.
    """
    identifier = Dataset()
    try:
        for path, text in sorted(keys.items()):
            _add_key(identifier, path.split("."), text)
        identifier.QueryRetrieveLevel = _QUERY_RETRIEVE_LEVELS[level]
        set_character_set(identifier)
        return encode_data_set(identifier, transfer_syntax)
    except ValueError, TypeError, OSError, OverflowError:
        raise BodyrangeError("bad_query", "A search value is not valid for its attribute's VR.") from None


def _receive_identifier(association: Association, response: Command) -> JsonAttributes:
    """Receive the identifier that follows ``response``, if any, as DICOM JSON."""
    identifier = receive_data_set(association, response)
    try:
        row = identifier.to_json_dict(suppress_invalid_tags=True)
    except Exception as error:  # pydicom raises many exception types.
        raise ProtocolError("The C-FIND response identifier is malformed.") from error
    if get_json_key("SpecificCharacterSet") in row:
        row |= build_json_attributes(SpecificCharacterSet="ISO_IR 192")  # DICOM JSON is always UTF-8.
    return {tag: element for tag, element in row.items() if tag not in _NON_RESULT_TAGS and tag[4:] != "0000"}


def _receive_sop_uid(association: Association, response: Command) -> JsonAttributes:
    """Receive an identifier and decode only its SOP Instance UID. Full decoding dominates a listing."""
    encoded = receive_encoded_data_set(association, response)
    values: dict[str, object] = {}
    try:
        ElementParser(BytesIO(), encoded, len(encoded)).parse_data_set(
            values, "<", response.transfer_syntax != IMPLICIT_VR_LITTLE_ENDIAN
        )
    except (InvalidEncodingError, EOFError) as error:
        raise ProtocolError("The C-FIND response identifier is malformed.") from error
    return build_json_attributes(SOPInstanceUID=values.get("SOPInstanceUID", []))


def _add_key(dataset: Dataset, path: list[str], text: str) -> None:
    tag = int(path[0], 16)
    try:
        vr = dictionary_VR(tag)[:2]
    except KeyError:
        return  # A private attribute is meaningless without its private creator.
    if vr == "SQ":
        items = dataset.setdefault(tag, []).value
        if path[1:]:
            items[:] = items[:] or [Dataset()]
            _add_key(items[0], path[1:], text)
        return
    key_value: object = text.replace(",", "\\") if vr in LIST_VRS else text
    if text and vr in _INTEGER_VRS:
        key_value = int(text)
    dataset.add(DataElement(tag, vr, key_value if text else None, validation_mode=config.IGNORE))
