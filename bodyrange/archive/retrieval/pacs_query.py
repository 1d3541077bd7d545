"""Search at the PACS, with local matching of the keys that the PACS cannot match."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from bodyrange.archive.retrieval.local_query import QidoQuery
from bodyrange.errors import PacsRefusedError
from bodyrange.io.dicom_json import JsonAttributes, get_json_key
from bodyrange.pacs import PacsClient, ResultsTruncatedError
from bodyrange.pacs.dicomweb_client import DicomWebClient
from bodyrange.pacs.query_levels import (
    PORTABLE_MATCHING_TAGS,
    SUPPORTED_TAGS,
    ResultLimitError,
    get_key_vr,
    list_levels_through,
)

MAX_SCANNED_ROWS = 10_000
"""Limit on the results of a widened search that are matched locally."""
_TEXT_VRS = ("LO", "LT", "PN", "SH", "ST", "UC", "UT")
_URL_ESCAPED_PATTERN = re.compile(r"[^A-Za-z0-9._~*?-]+")


def search_pacs(pacs: PacsClient, query: QidoQuery, page_size: int) -> Iterator[JsonAttributes]:
    """Yield the PACS's matches of ``query``.

    A DICOMweb PACS gets a second, wider search, whose results are matched here, in two cases:

    - It refuses the first. Azure refuses keys that it does not index, and keys of a level above the path.
    - It finds nothing for a value with URL escapes. Orthanc 1.10 does not decode them.

    Raises:
        ResultsTruncatedError: After the last match, if there may be more.
    """
    rows = pacs.search(
        query.level, query.to_parameters(), query.study_uid, query.series_uid, page_size=page_size
    )
    if not isinstance(pacs.protocol_client, DicomWebClient):
        yield from rows
        return
    try:
        first_row = next(rows, None)
    except PacsRefusedError as error:
        if isinstance(error, ResultsTruncatedError) or (keys := _select_portable_keys(query)) == query.keys:
            raise
        yield from _search_and_match(pacs, query, keys, page_size)
        return
    if first_row is not None:
        yield first_row
        yield from rows
    elif (keys := _replace_escapes_with_wildcards(query)) != query.keys and all(
        text.strip("*") for text in keys.values()
    ):
        with suppress(PacsRefusedError):  # The cloud archives refuse wildcards, and decode escapes.
            yield from _search_and_match(pacs, query, keys, page_size)


def _select_portable_keys(query: QidoQuery) -> dict[str, str]:
    path_depth = bool(query.study_uid) + bool(query.series_uid)
    levels = list_levels_through(query.level)[path_depth:]
    tags = frozenset[str]().union(*(PORTABLE_MATCHING_TAGS[level] for level in levels))
    return {
        path: text for path, text in query.keys.items() if path in tags and not re.search(r"[*?\\]", text)
    }


def _replace_escapes_with_wildcards(query: QidoQuery) -> dict[str, str]:
    return {
        path: _URL_ESCAPED_PATTERN.sub("*", text) if get_key_vr(path) in _TEXT_VRS else text
        for path, text in query.keys.items()
    }


def _search_and_match(
    pacs: PacsClient, query: QidoQuery, pacs_keys: dict[str, str], page_size: int
) -> Iterator[JsonAttributes]:
    """Search with ``pacs_keys`` instead of the keys of ``query``, and yield the results that match ``query``."""
    parent_attributes = _fetch_parent_attributes(pacs, query)
    parameters = replace(query, keys=pacs_keys, fields=query.fields | query.keys.keys()).to_parameters()
    unmatched_keys = {path: text for path, text in query.keys.items() if pacs_keys.get(path) != text}
    local_query = replace(query, keys=unmatched_keys)
    rows = pacs.search(query.level, parameters, query.study_uid, query.series_uid, page_size=page_size)
    merged_rows = (parent_attributes | row for row in islice(rows, MAX_SCANNED_ROWS))
    yield from filter(local_query.matches, merged_rows)
    if next(rows, None):
        message = (
            f"The PACS cannot match a key, and has over {MAX_SCANNED_ROWS} results without it: add dates."
        )
        raise ResultLimitError("pacs_refused", message)


def _fetch_parent_attributes(pacs: PacsClient, query: QidoQuery) -> JsonAttributes:
    """Fetch the attributes that ``query`` matches at the levels in its path, which the results may omit."""
    attributes: JsonAttributes = {}
    for level, keyword, uid, study_uid in (
        ("studies", "StudyInstanceUID", query.study_uid, None),
        ("series", "SeriesInstanceUID", query.series_uid, query.study_uid),
    ):
        if uid and (tags := {path[:8] for path in query.keys} & SUPPORTED_TAGS[level]):
            parameters = {get_json_key(keyword): uid, "includefield": ",".join(sorted(tags))}
            row = next(pacs.search(level, parameters, study_uid, page_size=1), {})
            attributes |= {tag: row[tag] for tag in tags & row.keys()}
    return attributes
