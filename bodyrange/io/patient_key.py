"""The comparison of patients. Every other module compares the keys that this one computes.

Two patients are the same if their IDs and issuers are. Where the ID is empty or a placeholder, their names,
birth dates and sexes must also be the same. Senders and search results omit the issuer, the birth date or the
sex, so each of those counts only if both patients have one.

A key is the digests of these attributes, joined as ``id/issuer/name/birth date/sex`` without trailing slashes.
Keys are stored, so a field's digest must not change. Compare keys with ``is_same_patient``, not ``==``.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import IO, BinaryIO, cast

from bodyrange.io.dicom_attributes import parse_json_header
from bodyrange.io.dicom_parser import parse_header
from bodyrange.io.instance import PatientInfo, parse_patient_info
lazy from bodyrange.io.dicom_json import JsonAttributes, get_json_key

PATIENT_KEYWORDS = ("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate", "PatientSex")
"""The attributes that a key is computed from."""

_PLACEHOLDER_ID_PATTERN = re.compile(
    r"[\W_0]*|UNK(NOWN)?|UNIDENTIFIED|ANON(YM(OUS|I[SZ]ED)?)?|NONE|NULL|N/?A|NO[ _-]?ID", re.IGNORECASE
)
_EMPTY_ID_PREFIX = "?"
_HEADER_PREFIX_BYTES = 16384


def is_placeholder_id(patient_id: str | None) -> bool:
    """Return whether ``patient_id`` is empty or a value that many patients share, such as ``UNKNOWN`` or ``0``."""
    return bool(_PLACEHOLDER_ID_PATTERN.fullmatch(patient_id or ""))


@lru_cache(maxsize=256)
def compute_patient_key(patient: PatientInfo) -> str:
    """Return the key of ``patient``. A name of None is an empty name."""
    if patient.id and not is_placeholder_id(patient.id):
        return compute_id_key(patient.id, patient.issuer)
    id_field = _hash_field(patient.id) or _EMPTY_ID_PREFIX + _hash_text(
        f"{patient.name} {patient.birth_date}"
    )
    fields = (
        id_field,
        _hash_field(patient.issuer),
        _hash_field(patient.name or "^", _normalize_name),
        _hash_field(str(patient.birth_date or "")),
        _hash_field(patient.sex),
    )
    return "/".join(fields).rstrip("/")


def compute_id_key(patient_id: str, issuer: str | None = None) -> str:
    """Return the key of a patient whose name, birth date and sex are not known."""
    return f"{_hash_field(patient_id)}/{_hash_field(issuer)}".rstrip("/")


def compute_json_patient_key(attributes: JsonAttributes) -> str | None:
    """Return the key of the patient in a search result or in metadata, or None if it does not state one.

    A PACS omits the attributes that it does not return at a query level, so an absent name is unknown.
    """
    patient = parse_patient_info(parse_json_header(attributes), is_encoded=False)
    if patient.name or attributes.keys() >= {get_json_key("PatientID"), get_json_key("PatientName")}:
        return compute_patient_key(patient)
    return patient.id and compute_id_key(patient.id, patient.issuer)


def read_patient_key(file: IO[bytes]) -> str:
    """Return the key of the patient of the seekable Part 10 ``file``, and rewind it."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    header = parse_header(cast(BinaryIO, file), file.read(_HEADER_PREFIX_BYTES), size)
    file.seek(0)
    return compute_patient_key(parse_patient_info(header.attributes, is_encoded=True))


def is_same_patient(first_key: str, second_key: str) -> bool:
    """Return whether two keys identify the same patient: no field that both have differs."""
    field_pairs = list(zip(first_key.split("/"), second_key.split("/"), strict=False))
    if len(field_pairs) > 1 and not (has_patient_id(first_key) or has_patient_id(second_key)):
        del field_pairs[
            0
        ]  # For an empty ID it is a digest of the name and birth date, as release 0.2.0 stored it.
    return all(_is_same_field(first, second) for first, second in field_pairs if first and second)


def includes_patient(keys: Iterable[str | None], patient_key: str) -> bool:
    """Return whether any of ``keys`` identifies the same patient as ``patient_key``."""
    return any(key and is_same_patient(key, patient_key) for key in keys)


def has_patient_id(patient_key: str) -> bool:
    """Return whether ``patient_key`` was computed from a PatientID that is not empty."""
    return not patient_key.startswith(_EMPTY_ID_PREFIX)


def _is_same_field(first: str, second: str) -> bool:
    first_digests, second_digests = first.split("+"), second.split("+")
    return first_digests[0] in second_digests or second_digests[0] in first_digests


def _hash_field(text: str | None, normalize: Callable[[str], str] = str.strip) -> str:
    """Return the digest of ``text`` and, after a ``+``, that of its Latin-1 characters if it has others.

    By default Orthanc drops the other characters from search results, which must still match the instances.
    """
    if not text:
        return ""
    variants = text, text.encode("latin-1", "ignore").decode("latin-1")
    return "+".join(dict.fromkeys(_hash_text(normalize(variant)) for variant in variants))


def _normalize_name(name: str) -> str:
    return "=".join(group.rstrip("^ ") for group in name.casefold().split("=")).rstrip("=")


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]
