"""QIDO-RS queries (PS3.18 8.3.4) and search of the local store (PS3.18 10.6).

The header of a series is read on its first search and then cached in the database, so that ingest
does no extra work.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import batched, groupby

from pydicom.datadict import dictionary_VR, tag_for_keyword
from sqlalchemy import ColumnElement, func, select

from bodyrange.archive.retrieval.encoding import read_json_metadata
from bodyrange.archive.retrieval.matching import matches_value
from bodyrange.errors import BodyrangeError
from bodyrange.io.dicom_json import JsonAttributes, build_json_attributes, get_json_key, get_json_value
from bodyrange.io.patient_key import compute_json_patient_key
from bodyrange.pacs.query_levels import (
    CONDITIONAL_RETURN_TAGS,
    LIST_VRS,
    REQUIRED_RETURN_TAGS,
    SUPPORTED_TAGS,
    get_key_vr,
    list_levels_through,
)
from bodyrange.store import instances
from bodyrange.store.database import Database
from bodyrange.store.spool import Spool
from bodyrange.store.tables import CatalogueEntry, StoredInstance

_TAG_PATTERN = re.compile(r"[0-9A-Fa-f]{8}")
_SERIES_ROW_TAGS = SUPPORTED_TAGS["studies"] | SUPPORTED_TAGS["series"]

_STUDY_BATCH_SIZE = 200
"""Number of studies whose attributes are loaded at once."""


@dataclass
class QidoQuery:
    """A query for studies, series or instances, from QIDO-RS or C-FIND."""

    level: str
    """``studies``, ``series`` or ``instances``."""
    study_uid: str | None = None
    series_uid: str | None = None
    keys: dict[str, str] = field(default_factory=dict)
    """Matching keys: the required value by tag or dotted tag path. Backslashes separate a list of values."""
    fields: set[str] = field(default_factory=set)
    """Additional return keys as tags or tag paths, or ``all``."""
    is_fuzzy: bool = False
    limit: int | None = None
    offset: int = 0
    ignored_parameters: list[str] = field(default_factory=list)
    """Names of parameters that are not DICOM attributes."""

    def add_parameters(self, parameters: Iterable[tuple[str, str]]) -> QidoQuery:
        """Add URL query ``parameters`` and return ``self``.

        Raises:
            BodyrangeError: ``bad_query`` if a value is invalid.
        """
        for name, text in parameters:
            if "\0" in text:
                raise BodyrangeError("bad_query", "A query value must not contain a NUL character.")
            if name in ("limit", "offset"):
                if not re.fullmatch(r"[0-9]{1,9}", text):
                    raise BodyrangeError("bad_query", f"`{name}` must be a non-negative integer.")
                setattr(self, name, int(text))
            elif name == "fuzzymatching":
                if text.lower() not in ("true", "false"):
                    raise BodyrangeError("bad_query", "`fuzzymatching` must be true or false.")
                self.is_fuzzy = text.lower() == "true"
            elif name == "includefield":
                for item in filter(None, text.split(",")):
                    if (tags := item if item == "all" else _parse_tag_path(item)) is None:
                        raise BodyrangeError("bad_query", f"{item[:70]!r} is not a DICOM keyword or tag.")
                    self.fields.add(tags)
            elif (tags := _parse_tag_path(name)) is None:
                self.ignored_parameters.append(name)
            else:
                self.fields.add(tags)
                if text.strip("*"):
                    value_list = text.replace(",", "\\") if get_key_vr(tags) in LIST_VRS else text
                    self.keys[tags] = f"{self.keys[tags]}\\{value_list}" if tags in self.keys else value_list
        return self

    def to_parameters(self) -> dict[str, str]:
        """Return the URL parameters of this query for the PACS, without ``limit`` and ``offset``."""
        fields = "all" if "all" in self.fields else ",".join(sorted(self.fields - self.keys.keys()))
        options = {"includefield": fields, "fuzzymatching": "true" if self.is_fuzzy else ""}
        return self.keys | {name: text for name, text in options.items() if text}

    def get_uid_list(self, keyword: str) -> list[str] | None:
        """Return the UIDs that the attribute ``keyword`` is restricted to, or None if the query lists none."""
        text = self.keys.get(get_json_key(keyword))
        return None if text is None or re.search(r"[*?]", text) else list(map(str.strip, text.split("\\")))

    def list_unsupported_keys(self) -> list[str]:
        """List the matching keys that a search of the local store ignores, as PS3.4 C.2.2.1.3 requires."""
        if self.level == "instances":
            return [path for path in self.keys if path == get_json_key("InstanceAvailability")]
        return [path for path in self.keys if path[:8] not in _SERIES_ROW_TAGS]

    def matches(self, attributes: JsonAttributes) -> bool:
        """Return whether ``attributes`` satisfy all matching keys."""
        return all(self._matches_key(attributes, tags.split("."), text) for tags, text in self.keys.items())

    def _matches_key(self, attributes: JsonAttributes, tags: list[str], text: str) -> bool:
        element = attributes.get(tags[0], {})
        values = [actual for actual in element.get("Value", []) if actual is not None]
        if len(tags) > 1:
            return element.get("vr") == "SQ" and any(
                self._matches_key(item, tags[1:], text) for item in values
            )
        return any(
            matches_value(element["vr"], actual, text.strip(), is_fuzzy=self.is_fuzzy) for actual in values
        )


def _parse_tag_path(name: str) -> str | None:
    tags = [
        int(segment, 16) if _TAG_PATTERN.fullmatch(segment) else segment and tag_for_keyword(segment)
        for segment in name.split(".")
    ]
    return ".".join(f"{tag:08X}" for tag in tags) if all(tags) else None


def project_attributes(row: JsonAttributes, query: QidoQuery) -> JsonAttributes:
    """Reduce ``row`` to the attributes that ``query`` returns at its level and above (PS3.18 tables 10.6.3-3 to 5)."""
    levels = list_levels_through(query.level)
    if query.level == "studies":
        row = {tag: row[tag] for tag in row.keys() & SUPPORTED_TAGS["studies"]}
    requested_tags = row.keys() if "all" in query.fields else {path[:8] for path in query.fields}
    returned_tags = set(requested_tags).union(
        *(CONDITIONAL_RETURN_TAGS[level] | REQUIRED_RETURN_TAGS[level] for level in levels)
    )
    empty_elements = {
        tag: {"vr": dictionary_VR(int(tag, 16))} for level in levels for tag in REQUIRED_RETURN_TAGS[level]
    }
    return (
        empty_elements
        | {tag: row[tag] for tag in returned_tags & row.keys()}
        | build_json_attributes(InstanceAvailability="ONLINE")
    )


def search_local_store(database: Database, spool: Spool, query: QidoQuery) -> Iterator[JsonAttributes]:
    """Yield all stored matches of ``query``, starting with the most recently received study.

    A study is yielded once for each patient that has a series in it.
    """
    unsupported_keys = query.list_unsupported_keys()
    query = replace(
        query, keys={path: text for path, text in query.keys.items() if path not in unsupported_keys}
    )
    for study in _iter_candidate_studies(database, spool, query):
        candidates = (
            study if query.level != "instances" else _iter_candidate_instances(database, spool, query, study)
        )
        patient_keys = set()
        for row in candidates:
            if query.series_uid in (None, get_json_value(row, "SeriesInstanceUID")) and query.matches(row):
                if query.level == "studies":
                    if (patient_key := compute_json_patient_key(row)) in patient_keys:
                        continue
                    patient_keys.add(patient_key)
                yield project_attributes(row, query)


def _iter_candidate_studies(
    database: Database, spool: Spool, query: QidoQuery
) -> Iterator[list[JsonAttributes]]:
    """Yield the series rows of each study that may match, with the study-level counts added."""
    candidates = (
        select(StoredInstance.study_uid)
        .where(*_build_uid_conditions(query))
        .group_by(StoredInstance.study_uid)
    )
    with database.read_session() as session:
        study_uids = session.scalars(candidates.order_by(func.max(StoredInstance.id).desc())).all()
    for batch in batched(study_uids, _STUDY_BATCH_SIZE, strict=False):
        studies = _load_series_by_study(database, spool, batch)
        for series in filter(None, map(studies.get, batch)):
            instance_counts = [get_json_value(row, "NumberOfSeriesRelatedInstances") for row in series]
            study_attributes = build_json_attributes(
                ModalitiesInStudy=sorted({get_json_value(row, "Modality") for row in series} - {None}),
                NumberOfStudyRelatedSeries=len(series),
                NumberOfStudyRelatedInstances=sum(instance_counts),
            )
            yield [row | study_attributes for row in series]


def _load_series_by_study(
    database: Database, spool: Spool, study_uids: Collection[str]
) -> dict[str, list[JsonAttributes]]:
    first_instances = (
        select(func.min(StoredInstance.id).label("id"), func.count().label("size"))
        .where(StoredInstance.study_uid.in_(study_uids), ~StoredInstance.superseded)
        .group_by(StoredInstance.study_uid, StoredInstance.series_uid)
        .subquery()
    )
    statement = select(StoredInstance, first_instances.c.size, CatalogueEntry.attributes).join(
        first_instances, first_instances.c.id == StoredInstance.id
    )
    with database.read_session() as session:
        rows = session.execute(
            statement.outerjoin(CatalogueEntry).order_by(StoredInstance.study_uid, StoredInstance.id)
        ).all()
    new_entries = {
        first_instance.id: _read_instance_attributes(spool, first_instance, _SERIES_ROW_TAGS)
        for first_instance, _, cached in rows
        if not cached
    }
    if new_entries:
        _cache_series_attributes(database, new_entries)
    return {
        study_uid: [
            (cached or new_entries[first_instance.id])
            | build_json_attributes(NumberOfSeriesRelatedInstances=instance_count)
            for first_instance, instance_count, cached in series
        ]
        for study_uid, series in groupby(rows, lambda row: row[0].study_uid)
    }


def _cache_series_attributes(database: Database, entries: dict[int, JsonAttributes]) -> None:
    uncached_ids = (
        select(StoredInstance.id).outerjoin(CatalogueEntry).where(CatalogueEntry.instance_id.is_(None))
    )
    with database.write_session() as session:
        for instance_id in session.scalars(uncached_ids.where(StoredInstance.id.in_(entries))).all():
            session.add(CatalogueEntry(instance_id=instance_id, attributes=entries[instance_id]))


def _iter_candidate_instances(
    database: Database, spool: Spool, query: QidoQuery, study: list[JsonAttributes]
) -> Iterator[JsonAttributes]:
    """Yield the instances of those series in ``study`` that may match, each with its series' attributes."""
    tags = (
        None if "all" in query.fields else SUPPORTED_TAGS["instances"] | {path[:8] for path in query.fields}
    )
    for series in study:
        series_query = replace(
            query, keys={path: text for path, text in query.keys.items() if path[:8] in series}
        )
        if series_query.matches(series):
            statement = select(StoredInstance).filter_by(
                series_uid=get_json_value(series, "SeriesInstanceUID")
            )
            with database.read_session() as session:
                stored_instances = session.scalars(
                    statement.where(*_build_uid_conditions(query)).order_by(StoredInstance.id)
                ).all()
            for instance in stored_instances:
                instance_uids = build_json_attributes(
                    SOPInstanceUID=instance.sop_uid, SOPClassUID=instance.sop_class_uid
                )
                yield series | _read_instance_attributes(spool, instance, tags) | instance_uids


def _build_uid_conditions(query: QidoQuery) -> list[ColumnElement[bool]]:
    """Translate the UID restrictions of ``query`` to SQL conditions."""
    columns = (
        (StoredInstance.study_uid, query.study_uid, "StudyInstanceUID"),
        (StoredInstance.series_uid, query.series_uid, "SeriesInstanceUID"),
        (StoredInstance.sop_uid, None, "SOPInstanceUID"),
    )
    requested = [(column, [uid] if uid else query.get_uid_list(keyword)) for column, uid, keyword in columns]
    return [~StoredInstance.superseded, *(column.in_(uids) for column, uids in requested if uids is not None)]


def _read_instance_attributes(
    spool: Spool, instance: StoredInstance, tags: Collection[str] | None
) -> JsonAttributes:
    """Read the attributes of ``instance``. A damaged or missing file yields only its study and series UIDs."""
    header: JsonAttributes = {}
    with suppress(FileNotFoundError, BodyrangeError), instances.open_instance_file(spool, instance) as file:
        header = read_json_metadata(file, tags)
    header.pop(get_json_key("PixelData"), None)
    return header | build_json_attributes(
        StudyInstanceUID=instance.study_uid, SeriesInstanceUID=instance.series_uid
    )
