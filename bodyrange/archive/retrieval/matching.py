"""Matching of one attribute value against a query key (PS3.4 C.2.2.2)."""

import re
from datetime import datetime
from fnmatch import fnmatchcase, translate
from typing import Any

from bodyrange.errors import BodyrangeError
from bodyrange.io.dicom_attributes import format_json_value
from bodyrange.pacs.query_levels import LIST_VRS

_NUMERIC_VRS = {"DS", "FD", "FL", "IS", "SL", "SS", "SV", "UL", "US", "UV"}
_DATE_TIME = r"([0-9]{4,14}(?:\.[0-9]+)?)(\+[0-9]{4}|-(?:0[0-9]|1[0-2])[0-5][0-9])?"
"""A DT value and its UTC offset. No offset is below -1200, which distinguishes it from the end of a range."""
_DATE_TIME_PATTERN = re.compile(_DATE_TIME)
_DATE_TIME_RANGE_PATTERN = re.compile(f"(?:{_DATE_TIME})?-(?:{_DATE_TIME})?")


def matches_value(vr: str, actual: Any, key: str, *, is_fuzzy: bool) -> bool:
    """Return whether the DICOM JSON value ``actual`` matches ``key``. ``is_fuzzy`` applies to person names.

    Raises:
        BodyrangeError: ``bad_query`` if ``key`` is not valid for a numeric ``vr``.
    """
    if vr in _NUMERIC_VRS:
        try:
            return float(key) == float(actual)
        except ValueError:
            raise BodyrangeError("bad_query", f"{key[:70]!r} is not a number.") from None
    text = format_json_value(actual).strip(" \0")
    if vr == "DT":
        return _matches_date_time(text, key)
    if vr in ("DA", "TM"):
        first, dash, last = key.partition("-")
        return _is_in_range(text, first, last if dash else first)
    if vr == "PN":
        return _matches_person_name(text, key, is_fuzzy)
    patterns = key.split("\\") if vr in LIST_VRS else [key]
    return any(fnmatchcase(text, _escape_brackets(pattern.strip())) for pattern in patterns)


def _is_in_range(text: str, first: str, last: str) -> bool:
    return first <= text.ljust(len(first), "0") and text[: len(last)] <= last


def _matches_date_time(text: str, key: str) -> bool:
    if single := _DATE_TIME_PATTERN.fullmatch(key):
        first, first_offset, last, last_offset = single.groups("") * 2
    elif bounds := _DATE_TIME_RANGE_PATTERN.fullmatch(key):
        first, first_offset, last, last_offset = bounds.groups("")
    else:
        return False
    is_after_first = _is_in_range(_convert_to_offset(text, first_offset), first, "")
    return is_after_first and _is_in_range(_convert_to_offset(text, last_offset), "", last)


def _convert_to_offset(text: str, offset: str) -> str:
    """Return the DT value ``text`` without its UTC offset, converted to ``offset`` if both offsets are stated."""
    if not (match := _DATE_TIME_PATTERN.fullmatch(text)):
        return text
    try:
        moment = datetime.strptime(match[1][:14].ljust(14, "0") + (match[2] or ""), "%Y%m%d%H%M%S%z")
        return f"{moment.astimezone(datetime.strptime(offset, '%z').tzinfo):%Y%m%d%H%M%S}{match[1][14:]}"
    except ValueError, OverflowError:
        return match[1]


def _matches_person_name(name: str, key: str, is_fuzzy: bool) -> bool:
    """Match a key with one component group against any group of ``name``, and several groups by position."""
    name_groups, key_groups = name.split("="), key.split("=")
    if len(key_groups) == 1:
        return any(_matches_name_group(group, key, is_fuzzy) for group in name_groups)
    return all(
        _matches_name_group(group, key_group, is_fuzzy)
        for group, key_group in zip([*name_groups, "", ""], key_groups, strict=False)
        if key_group
    )


def _matches_name_group(group: str, key: str, is_fuzzy: bool) -> bool:
    """In a fuzzy match, each word of ``key`` must be a prefix of a word of ``group``."""
    if _matches_ignoring_case(group.rstrip("^"), key.rstrip("^")):
        return True
    words, prefixes = (text.replace("^", " ").split() for text in (group, key))
    return is_fuzzy and all(
        any(_matches_ignoring_case(word, f"{prefix}*") for word in words) for prefix in prefixes
    )


def _matches_ignoring_case(text: str, pattern: str) -> bool:
    """Case folding lets SS match ß, but lengthens the text, so ``?`` is also tried against the unfolded text."""
    pattern = _escape_brackets(pattern)
    return fnmatchcase(text.casefold(), pattern.casefold()) or bool(
        re.match(translate(pattern), text, re.IGNORECASE)
    )


def _escape_brackets(pattern: str) -> str:
    return pattern.replace("[", "[[]")
