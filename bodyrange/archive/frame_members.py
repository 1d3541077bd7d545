"""The stored series of each frame of reference, from which ``publishing`` locates the dependent ones.

Uploads and the hospital's series are separate, because an uploader can write any UID into a file.
"""

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from bodyrange.labels.frame_of_reference import FrameMember, locate_by_frame
from bodyrange.labels.schema import Label
from bodyrange.limits import MAX_SERIES_PER_FRAME
from bodyrange.store import labels
from bodyrange.store.tables import CorrectionRow, FrameMemberRow, SeriesDetail, SeriesLabel


def save_member(session: Session, row: SeriesLabel, new_label: labels.NewLabel) -> None:
    """Record the frame of reference of the series ``row``, replacing any earlier one."""
    if new_label.frame_uid is None:
        session.execute(delete(FrameMemberRow).filter_by(series_id=row.id))
        return
    bottom_mm, top_mm = new_label.dependent_span_mm or (None, None)
    session.merge(
        FrameMemberRow(series_id=row.id, frame_uid=new_label.frame_uid, bottom_mm=bottom_mm, top_mm=top_mm)
    )


def find_frame_uid(session: Session, series_id: int) -> str | None:
    return session.scalar(select(FrameMemberRow.frame_uid).filter_by(series_id=series_id))


def locate_dependents(session: Session, frame_uid: str) -> dict[SeriesLabel, Label]:
    """Return the current result of ``locate_by_frame`` for each dependent series of a frame of reference.

    An upload whose identifiers have expired is omitted, and so keeps its label.
    """
    statement = select(SeriesLabel, FrameMemberRow).join(FrameMemberRow).filter_by(frame_uid=frame_uid)
    if not session.scalar(statement.where(FrameMemberRow.bottom_mm.is_not(None)).limit(1)):
        return {}
    rows = session.execute(statement.order_by(SeriesLabel.id).limit(MAX_SERIES_PER_FRAME + 1)).all()
    members = {row: _build_member(session, row, member_row) for row, member_row in rows}
    results = {}
    for row, member in members.items():
        if member.z_span_mm and member.patient_key:
            peers = [
                peer
                for peer_row, peer in members.items()
                if (peer_row.source == "upload") == (row.source == "upload")
                and len(rows) <= MAX_SERIES_PER_FRAME
            ]
            results[row] = locate_by_frame(member, peers)
    return results


def _build_member(session: Session, row: SeriesLabel, member_row: FrameMemberRow) -> FrameMember:
    bottom_mm, top_mm = member_row.bottom_mm, member_row.top_mm
    patient_key = labels.get_patient_key(session, row)
    # Other series do not change the label of an MR series that a user has corrected.
    if bottom_mm is None or top_mm is None or session.get(CorrectionRow, row.id) is not None:
        return FrameMember(row.label, patient_key, None)
    # A dependent series counts with the label from its own pixels, so that the order of arrival has no effect.
    return FrameMember(session.get_one(SeriesDetail, row.id).estimate, patient_key, (bottom_mm, top_mm))
