"""Query levels (studies, series, instances), their unique keys and return keys (PS3.18 10.6.3)."""

import re
from collections.abc import Mapping, Sequence

from pydicom.datadict import dictionary_has_tag, dictionary_VR

from bodyrange.errors import BodyrangeError, PacsError, PacsRefusedError, PacsResponseError
from bodyrange.io.dicom_json import JsonAttributes, get_json_key, get_json_value

QueryParameters = Mapping[str, str | Sequence[str]]
"""QIDO-RS query parameters, without ``limit`` and ``offset``. Commas or backslashes separate a key's list."""
LIST_VRS = ("UI", "CS")
"""The VRs whose matching keys may list several values."""

UID_KEYWORD_BY_LEVEL = {
    "studies": "StudyInstanceUID",
    "series": "SeriesInstanceUID",
    "instances": "SOPInstanceUID",
}
SERIES_INSTANCE_COUNT_TAG = get_json_key("NumberOfSeriesRelatedInstances")
_PATH_SEGMENT_PATTERN = re.compile(r"[0-9A-Za-z][0-9A-Za-z._-]{0,127}")


class ResultsTruncatedError(PacsError):
    """A search has more matches than the PACS returns. Raised after the last returned match."""


class ResultLimitError(ResultsTruncatedError, PacsRefusedError):
    """A C-FIND reached the PACS's result limit, or the limit on the studies to search."""


class PagingError(ResultsTruncatedError, PacsResponseError):
    """A DICOMweb PACS ignores ``offset``, so only the first page is available."""


def _parse_keywords(keywords: str) -> frozenset[str]:
    return frozenset(map(get_json_key, keywords.split()))


REQUIRED_RETURN_TAGS = {
    "studies": _parse_keywords(
        "StudyDate StudyTime AccessionNumber ModalitiesInStudy ReferringPhysicianName PatientName PatientID "
        "PatientBirthDate PatientSex StudyInstanceUID StudyID NumberOfStudyRelatedSeries "
        "NumberOfStudyRelatedInstances"
    ),
    "series": _parse_keywords("Modality SeriesInstanceUID SeriesNumber NumberOfSeriesRelatedInstances"),
    "instances": _parse_keywords("SOPClassUID SOPInstanceUID InstanceNumber"),
}
"""Attributes that a search always returns at each level, empty if they have no value."""
CONDITIONAL_RETURN_TAGS = {
    "studies": _parse_keywords("SpecificCharacterSet TimezoneOffsetFromUTC StudyDescription"),
    "series": _parse_keywords(
        "SeriesDescription SeriesDate SeriesTime BodyPartExamined PerformedProcedureStepStartDate "
        "PerformedProcedureStepStartTime RequestAttributesSequence"
    ),
    "instances": _parse_keywords("Rows Columns BitsAllocated NumberOfFrames"),
}
"""Attributes that a search returns at each level if they have a value."""
_OPTIONAL_RETURN_TAGS = {
    "studies": _parse_keywords(
        "IssuerOfPatientID OtherPatientIDsSequence OtherPatientNames PatientBirthTime PatientAge PatientSize "
        "PatientWeight PatientComments AdditionalPatientHistory AdmittingDiagnosesDescription "
        "IssuerOfAccessionNumberSequence NameOfPhysiciansReadingStudy ProcedureCodeSequence"
    ),
    "series": _parse_keywords(
        "Laterality ProtocolName PatientPosition OperatorsName PerformingPhysicianName FrameOfReferenceUID "
        "Manufacturer ManufacturerModelName InstitutionName InstitutionalDepartmentName StationName "
        "PerformedProcedureStepDescription"
    ),
}

SUPPORTED_TAGS = {
    level: REQUIRED_RETURN_TAGS[level]
    | CONDITIONAL_RETURN_TAGS[level]
    | _OPTIONAL_RETURN_TAGS.get(level, frozenset())
    for level in UID_KEYWORD_BY_LEVEL
}
"""All attributes of each level."""
DEFAULT_RETURN_TAGS = {
    level: (REQUIRED_RETURN_TAGS[level] | CONDITIONAL_RETURN_TAGS[level])
    - _parse_keywords("SpecificCharacterSet TimezoneOffsetFromUTC")
    for level in UID_KEYWORD_BY_LEVEL
}
"""Return keys that C-FIND must request to obtain the default attributes of QIDO-RS."""
PORTABLE_MATCHING_TAGS = {
    "studies": _parse_keywords(
        "StudyInstanceUID PatientName PatientID AccessionNumber ReferringPhysicianName StudyDate"
    ),
    "series": _parse_keywords("SeriesInstanceUID Modality"),
    "instances": _parse_keywords("SOPInstanceUID"),
}
"""The keys that the cloud archives also match."""


def get_key_vr(path: str) -> str | None:
    """Return the VR of the last keyword or tag of the dotted ``path``, or None for a private or unknown tag."""
    name = path.rpartition(".")[2]
    return dictionary_VR(name) if dictionary_has_tag(name) else None


def build_resource_path(*uids: str | None) -> str:
    """Build the DICOMweb path for a study, series and instance UID, given in that order.

    None is skipped. Raises ``bad_uid`` if a UID is not a safe path segment.
    """
    if not all(uid is None or _PATH_SEGMENT_PATTERN.fullmatch(uid) for uid in uids):
        raise BodyrangeError("bad_uid", "The UID is malformed: expected digits and dots.")
    return "".join(f"/{level}/{uid}" for level, uid in zip(UID_KEYWORD_BY_LEVEL, uids, strict=False) if uid)


def list_levels_through(level: str) -> list[str]:
    """List the levels from ``studies`` down to and including ``level``."""
    names = list(UID_KEYWORD_BY_LEVEL)
    return names[: names.index(level) + 1]


def get_reported_count(row: JsonAttributes, keyword: str = "NumberOfSeriesRelatedInstances") -> int | None:
    """Return the count in attribute ``keyword`` of ``row``, or None if it is absent or 0.

    Some PACS report 0 for an unknown count.
    """
    text = str(get_json_value(row, keyword)).strip()
    return int(text) or None if text.isdecimal() else None


def may_have_modality(study_row: JsonAttributes, modality: str) -> bool:
    """Return whether the ModalitiesInStudy of ``study_row`` is empty or lists ``modality``.

    Some PACS return the list as one value.
    """
    values = study_row.get(get_json_key("ModalitiesInStudy"), {}).get("Value") or []
    modalities = re.findall(r"\w+", " ".join(str(value).upper() for value in values if value))
    return not modalities or modality in modalities
