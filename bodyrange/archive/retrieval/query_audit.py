"""Audit entries for QIDO-RS and C-FIND."""

from collections.abc import Generator, Iterable

from pydicom.datadict import keyword_for_tag
from sqlalchemy import select

from bodyrange.archive.retrieval.local_query import QidoQuery
from bodyrange.io.dicom_json import JsonAttributes, get_json_key, get_json_value
from bodyrange.store.database import Database
from bodyrange.store.monitoring import describe_search, write_audit_entry
from bodyrange.store.tables import SeriesIdentity, SeriesLabel


def audit_matches(
    database: Database, principal: str, action: str, query: QidoQuery, matches: Iterable[JsonAttributes]
) -> Generator[JsonAttributes]:
    """Yield ``matches``. When the iteration ends, fails or is closed, audit ``query`` and its patients."""
    patient_ids, match_count = set(query.keys.get(get_json_key("PatientID"), "").split("\\")), 0
    try:
        for match in matches:
            patient_ids.add(str(get_json_value(match, "PatientID") or ""))
            match_count += 1
            yield match
    finally:
        if query.study_uid:  # Below the study level, results need not state their patient.
            owners = select(SeriesIdentity.patient_id).join(SeriesLabel).filter_by(study_uid=query.study_uid)
            with database.read_session() as session:
                patient_ids.update(filter(None, session.scalars(owners.distinct())))
        keywords = [
            keyword_for_tag(int(path[:8], 16)) or path[:8] for path, value in query.keys.items() if value
        ]
        noun = f"{query.level} of study {query.study_uid}" if query.study_uid else query.level
        write_audit_entry(
            database, principal, action, describe_search(match_count, noun, keywords), patient_ids
        )
