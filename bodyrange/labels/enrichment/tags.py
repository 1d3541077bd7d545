"""The attributes that enrichment writes, independent of an instance's encoding.

These are BodyPartExamined, AnatomicRegionSequence, Laterality, a SeriesDescription suffix, the private
block, and the audit trail in OriginalAttributesSequence and ContributingEquipmentSequence.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from typing import Any

from pydicom import Dataset
from pydicom.charset import convert_encodings, decode_bytes
from pydicom.datadict import tag_for_keyword
from pydicom.multival import MultiValue
from pydicom.uid import CTImageStorage, MRImageStorage
from pydicom.valuerep import TEXT_VR_DELIMS

from bodyrange.io.dicom_attributes import (
    BANK_ELEMENT,
    BODY_PART_CONTRADICTED_ELEMENT,
    BODY_PART_FOUND_ELEMENT,
    COORDINATES_ELEMENT,
    ERROR_MM_ELEMENT,
    PARTS_ELEMENT,
    PRIVATE_CREATOR,
    PRIVATE_ELEMENTS,
    PRIVATE_GROUP,
)
from bodyrange.labels.schema import Label
from bodyrange.labels.selection import get_body_coordinates, list_parts_at
from bodyrange.models.localization.body_part import contains_declared_part, is_different_body_part
from bodyrange.models.terms import TERMS

MAX_DESCRIPTION_LENGTH = 64
_MAX_BYTES_PER_CHARACTER = 8
"""Includes an escape sequence before and after the character."""
_MULTI_BYTE_ESCAPES, _SINGLE_BYTE_ESCAPES = (b"\x1b$B", b"\x1b$(D"), (b"\x1b(B", b"\x1b(J")
"""ISO 2022 escape sequences that change the meaning of ASCII bytes (PS3.3 C.12.1.1.2)."""

MODIFYING_SYSTEM = "bodyrange"
_TERMS_BY_CODE = {term.code: name for name, term in TERMS.items()}
MAX_COORDINATES = 8000
"""The number of DS values that fit in one element of 64 kB."""

SERIES_TAGS = frozenset(
    int(tag_for_keyword(keyword) or 0)
    for keyword in (
        "SpecificCharacterSet",
        "SOPClassUID",
        "Modality",
        "SeriesDescription",
        "AnatomicRegionSequence",
        "BodyPartExamined",
        "ContributingEquipmentSequence",
        "Laterality",
        "ImageLaterality",
        "OriginalAttributesSequence",
    )
)
"""The tags that ``enrich_series_attributes`` reads or writes outside the private group."""


@dataclass(frozen=True)
class EnrichmentOptions:
    """Options that apply to every instance of a series."""

    replace: bool
    """Whether to overwrite a body part that the label contradicts."""
    description_suffix: str | None
    """Appended to SeriesDescription."""
    modified_at: float
    """Unix time that is recorded as the time of the modification."""
    site_terms: Mapping[str, str]
    """The site's values by standard term, used to recognise a value written from an earlier label."""


def is_series_tag(tag: int) -> bool:
    """Return whether ``enrich_series_attributes`` needs the top-level element ``tag``."""
    return tag in SERIES_TAGS or (tag >> 16 == PRIVATE_GROUP and tag & 0xFF != 0)


def make_dataset(**values: Any) -> Dataset:
    """Build a dataset from attribute values by DICOM keyword."""
    dataset = Dataset()
    for keyword, value in values.items():
        setattr(dataset, keyword, value)
    return dataset


def make_code_item(value: str, scheme: str, meaning: str) -> Dataset:
    """Build a code sequence item from its CodeValue, CodingSchemeDesignator and CodeMeaning."""
    return make_dataset(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)


def compute_attribute_updates(dataset: Dataset, label: Label, options: EnrichmentOptions) -> dict[str, Any]:
    """Return the standard attributes of ``dataset`` to change, by keyword. None means removal."""
    values = _compute_anatomy_updates(dataset, label, options) if label.body_part.found in TERMS else {}
    if options.description_suffix and (
        description := append_description_suffix(dataset, options.description_suffix)
    ):
        values["SeriesDescription"] = description
    return values


def _compute_anatomy_updates(dataset: Dataset, label: Label, options: EnrichmentOptions) -> dict[str, Any]:
    term_name = str(label.body_part.found)
    term = TERMS[term_name]
    outdated_keywords = _find_outdated_attributes(dataset, term_name, options.site_terms)
    if dataset.get("Laterality") and not term.is_paired:
        # Laterality is invalid with an unpaired part, and it matters more than the region.
        return {}
    values: dict[str, Any] = {}
    should_replace = options.replace and _is_contradicted(dataset, label)
    declared_part = (
        ""
        if should_replace or "BodyPartExamined" in outdated_keywords
        else _decode_text(dataset.get("BodyPartExamined") or "")
    )
    region_codes = (
        []
        if should_replace or "AnatomicRegionSequence" in outdated_keywords
        else dataset.get("AnatomicRegionSequence", [])
    )
    # Write neither attribute if the other one names a different region.
    if not declared_part and not any(
        is_different_body_part(term_name, _get_region_name(region)) for region in region_codes
    ):
        values["BodyPartExamined"] = label.body_part.site_term or term_name
    elif "BodyPartExamined" in outdated_keywords:
        values["BodyPartExamined"] = None
    if not region_codes and (not declared_part or contains_declared_part(term_name, declared_part)):
        values["AnatomicRegionSequence"] = [make_code_item(term.code, "SCT", term.meaning)]
    elif "AnatomicRegionSequence" in outdated_keywords:
        values["AnatomicRegionSequence"] = None
    return values | (_compute_laterality_update(dataset, term_name, values) if any(values.values()) else {})


def _get_region_name(region: Dataset) -> str:
    return _TERMS_BY_CODE.get(str(region.get("CodeValue"))) or _decode_text(region.get("CodeMeaning") or "")


def _compute_laterality_update(dataset: Dataset, term_name: str, values: dict[str, Any]) -> dict[str, Any]:
    """Add an empty Laterality for a paired part, and remove it for an unpaired one.

    It stays if only the CHEST code is added, because the declared part may be the paired LUNG.
    """
    if TERMS[term_name].is_paired:
        has_laterality = "Laterality" in dataset or "ImageLaterality" in dataset
        return (
            {"Laterality": ""}
            if not has_laterality and dataset.get("SOPClassUID") in (CTImageStorage, MRImageStorage)
            else {}
        )
    is_unpaired = values.get("BodyPartExamined") or term_name != "CHEST"
    return {"Laterality": None} if is_unpaired and "Laterality" in dataset else {}


def _find_outdated_attributes(dataset: Dataset, term_name: str, site_terms: Mapping[str, str]) -> set[str]:
    """Return the keywords that bodyrange modified last and that still hold a previous label's term."""
    last_modifiers = {
        element.keyword: record.get("ModifyingSystem")
        for record in dataset.get("OriginalAttributesSequence", [])
        for previous_values in record.get("ModifiedAttributesSequence", [])
        for element in previous_values
    }
    creators = dataset.private_creators(PRIVATE_GROUP)
    if MODIFYING_SYSTEM not in last_modifiers.values() or PRIVATE_CREATOR not in creators:
        return set()
    block = dataset.private_block(PRIVATE_GROUP, PRIVATE_CREATOR)
    if (
        BODY_PART_FOUND_ELEMENT not in block
        or (previous_term := _decode_text(block[BODY_PART_FOUND_ELEMENT].value)) == term_name
        or previous_term not in TERMS
    ):
        return set()
    codes = [region.get("CodeValue") for region in dataset.get("AnatomicRegionSequence", [])]
    has_previous_term = {
        "BodyPartExamined": dataset.get("BodyPartExamined")
        in (previous_term, site_terms.get(previous_term, previous_term)),
        "AnatomicRegionSequence": codes == [TERMS[previous_term].code],
    }
    return {
        keyword
        for keyword in has_previous_term
        if has_previous_term[keyword] and last_modifiers.get(keyword) == MODIFYING_SYSTEM
    }


def _decode_text(value: object) -> str:
    """Convert ``value`` to text. Private values in implicit VR, and non-ASCII text, arrive as bytes."""
    return (value.decode("latin-1") if isinstance(value, bytes) else str(value)).strip()


def _is_contradicted(dataset: Dataset, label: Label) -> bool:
    declared_part = str(dataset.get("BodyPartExamined") or "").strip().upper()
    return label.body_part.is_contradicted and declared_part == (label.body_part.stated or "").strip().upper()


def enrich_series_attributes(dataset: Dataset, label: Label, options: EnrichmentOptions) -> int:
    """Write the attributes that are the same for all instances of a series into ``dataset``, in place.

    Returns:
        The first tag of the private block, for ``compute_instance_values``.
    """
    values = compute_attribute_updates(dataset, label, options)
    block = dataset.private_block(PRIVATE_GROUP, PRIVATE_CREATOR, create=True)
    declared_part = dataset.get("BodyPartExamined")
    private_values = {
        BODY_PART_FOUND_ELEMENT: label.body_part.found or "",
        ERROR_MM_ELEMENT: "" if label.error_mm is None else f"{label.error_mm:.1f}",
        BANK_ELEMENT: label.bank or "",
    }
    if _is_contradicted(dataset, label):
        private_values[BODY_PART_CONTRADICTED_ELEMENT] = str(declared_part)
    elif (
        BODY_PART_CONTRADICTED_ELEMENT in block
        and _decode_text(block[BODY_PART_CONTRADICTED_ELEMENT].value) == declared_part
    ):
        del block[BODY_PART_CONTRADICTED_ELEMENT]
    for element_offset, text in private_values.items():
        block.add_new(element_offset, PRIVATE_ELEMENTS[element_offset].vr, text)

    timestamp = datetime.fromtimestamp(options.modified_at, UTC).strftime("%Y%m%d%H%M%S%z")
    if values:
        record = make_dataset(
            SourceOfPreviousValues="",
            AttributeModificationDateTime=timestamp,
            ModifyingSystem=MODIFYING_SYSTEM,
            ReasonForTheAttributeModification="COERCE",
            ModifiedAttributesSequence=[_swap_values(dataset, values)],
        )
        dataset.OriginalAttributesSequence = [*dataset.get("OriginalAttributesSequence", []), record]
    equipment = list(dataset.get("ContributingEquipmentSequence", []))
    if not any(item.get("Manufacturer") == MODIFYING_SYSTEM for item in equipment):
        equipment_item = make_dataset(
            Manufacturer=MODIFYING_SYSTEM,
            SoftwareVersions=_get_software_version(),
            ContributionDateTime=timestamp,
            ContributionDescription="Body region estimated from the pixels",
            PurposeOfReferenceCodeSequence=[make_code_item("109103", "DCM", "Modifying Equipment")],
        )
        dataset.ContributingEquipmentSequence = [*equipment, equipment_item]
    return int(block.block_start) | PRIVATE_GROUP << 16


@cache
def _get_software_version() -> str:
    return version(MODIFYING_SYSTEM)


def _swap_values(dataset: Dataset, values: dict[str, Any]) -> Dataset:
    """Set ``values`` and return the previous ones, empty for absent attributes (PS3.3 C.12.1.1.9)."""
    previous_values = Dataset()
    for keyword, value in values.items():
        if keyword in dataset:
            previous_values.add(dataset[keyword])
            del dataset[keyword]
        else:
            setattr(previous_values, keyword, None)
        if value is not None:
            setattr(dataset, keyword, value)
    return previous_values


def compute_instance_values(
    label: Label, z_mm: Sequence[float], block_start: int
) -> dict[int, tuple[str, list[str]]]:
    """Return the VR and values of the per-instance private elements, by tag.

    Args:
        label: The label of the series.
        z_mm: The z at the centre of each frame of the instance.
        block_start: The first tag of the private block.
    """
    coordinates = get_body_coordinates(label, z_mm) if len(z_mm) <= MAX_COORDINATES else []
    values = {
        COORDINATES_ELEMENT: [f"{coordinate:.4f}" for coordinate in coordinates],
        PARTS_ELEMENT: [name.upper() for name in list_parts_at(label, z_mm)],
    }
    return {
        block_start + element_offset: (PRIVATE_ELEMENTS[element_offset].vr, texts)
        for element_offset, texts in values.items()
    }


def append_description_suffix(dataset: Dataset, suffix: str) -> str | bytes | None:
    """Return the SeriesDescription of ``dataset``, truncated as needed, followed by ``suffix``.

    A description that is still encoded is returned as bytes. ``suffix`` must be ASCII, which every
    character set includes. Returns None if the description already ends with ``suffix``.
    """
    description = dataset.get("SeriesDescription") or ""
    values: list = list(description) if isinstance(description, MultiValue) else [description]
    max_length = max(0, MAX_DESCRIPTION_LENGTH - len(suffix) - 1)
    if isinstance(values[0], bytes):
        encoded = b"\\".join(values).rstrip(b" \0")  # 0x5C may be half of a multi-byte character.
        if encoded.endswith(suffix.encode()):
            return None
        encodings = convert_encodings(dataset.get("SpecificCharacterSet"))
        return _truncate_encoded_text(encoded, max_length, encodings) + f" {suffix}".encode()
    text = "/".join(map(str, values))
    return None if text.endswith(suffix) else f"{text[:max_length]} {suffix}".strip()


def _truncate_encoded_text(encoded: bytes, max_length: int, encodings: list[str]) -> bytes:
    """Truncate ``encoded`` to ``max_length`` characters, ending in a state in which ASCII may follow."""
    encoded = encoded[: MAX_DESCRIPTION_LENGTH * _MAX_BYTES_PER_CHARACTER]
    truncated_text = decode_bytes(encoded, encodings, TEXT_VR_DELIMS)[:max_length]
    while not truncated_text.startswith(decode_bytes(encoded, encodings, TEXT_VR_DELIMS)):
        encoded = encoded[:-1]
    if max(map(encoded.rfind, _MULTI_BYTE_ESCAPES)) > max(map(encoded.rfind, _SINGLE_BYTE_ESCAPES)):
        return encoded + _SINGLE_BYTE_ESCAPES[encodings[0] == "shift_jis"]
    return encoded
