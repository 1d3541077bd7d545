"""Read and write attributes in the DICOM JSON model (PS3.18 annex F)."""

from functools import cache
from typing import Any

from pydicom.datadict import dictionary_VR
from pydicom.tag import Tag

JsonAttributes = dict[str, dict[str, Any]]


@cache
def get_json_key(keyword: str) -> str:
    """Return the eight hexadecimal digits that identify ``keyword`` in DICOM JSON."""
    return Tag(keyword).json_key


def get_json_value(attributes: JsonAttributes, keyword: str) -> Any:
    """Return the first value of ``keyword`` in ``attributes``, or None."""
    return (attributes.get(get_json_key(keyword), {}).get("Value") or [None])[0]


def build_json_attributes(**values: Any) -> JsonAttributes:
    """Build DICOM JSON from keyword arguments, each a single value or a list of values."""
    value_lists = {
        keyword: value if isinstance(value, list) else [value] for keyword, value in values.items()
    }
    return {
        get_json_key(keyword): {"vr": dictionary_VR(keyword)} | ({"Value": value} if value else {})
        for keyword, value in value_lists.items()
    }
