"""Publishing of labels: storing a job's label, applying corrections and updating what depends on them.

A user's correction is stored separately from the estimate, so it survives relabelling. Labels stored
by earlier releases are upgraded and indexed by ``upgrade_labels``.
"""

import logging
import time
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from bodyrange.archive import frame_members, search
from bodyrange.archive.completeness import schedule_stability_check
from bodyrange.archive.patient_identity import build_identity, save_identity
from bodyrange.errors import BodyrangeError
from bodyrange.io import Series, find_series
from bodyrange.label_warnings import LabelWarning
from bodyrange.labels.correction import Correction, apply_correction
from bodyrange.labels.extent import get_vertebra_levels, upgrade_anatomy
from bodyrange.labels.schema import Label, apply_site_terms
from bodyrange.settings import Settings
from bodyrange.store import instances, labels, outbox
from bodyrange.store.context import AppContext
from bodyrange.store.database import Database
from bodyrange.store.monitoring import SERVICE_PRINCIPAL, delete_incident, record_audit_entry, record_incident
from bodyrange.store.spool import Spool
from bodyrange.store.tables import (
    CorrectionRow,
    JobSource,
    ReceivedSeries,
    RoutingTask,
    SeriesDetail,
    SeriesLabel,
    StoredInstance,
    UnindexedSeries,
)
lazy from bodyrange.labels.pipeline import build_header_fields

log = logging.getLogger(__name__)

UPGRADE_BATCH_SIZE = 200


def get_correction(session: Session, series_id: int) -> Correction:
    """Return the stored correction of a series, or an empty one."""
    row = session.get(CorrectionRow, series_id)
    return Correction.model_validate(row) if row else Correction()


def get_estimate(session: Session, series_id: int) -> Label:
    """Return the label of a series before any correction."""
    return session.get_one(SeriesDetail, series_id).estimate


def save_correction(session: Session, series_id: int, correction: Correction) -> None:
    """Validate ``correction`` and store it in place of the previous one. ``publish_label`` applies it.

    Raises:
        BodyrangeError: The correction is not valid for the series' estimate.
    """
    apply_correction(get_estimate(session, series_id), correction)
    session.merge(CorrectionRow(series_id=series_id, **correction.model_dump()))
    session.flush()


def delete_correction(session: Session, series_id: int) -> None:
    """Delete the correction of a series and, by cascade, its prototype."""
    session.execute(delete(CorrectionRow).filter_by(series_id=series_id))


def apply_stored_correction(session: Session, series_id: int, label: Label) -> Label:
    """Return ``label`` with all currently defined parts and with the series' correction, if any, applied."""
    label, correction = upgrade_anatomy(label), get_correction(session, series_id)
    if correction == Correction():
        return label
    try:
        return apply_correction(label, correction)
    except BodyrangeError as error:  # Different images have arrived under the series' UID.
        return label.with_warning(LabelWarning("unused_correction", f"Its correction is unused. {error}"))


def describe_correction_change(before: Label, after: Label, *corrections: Correction) -> str:
    """Describe for the audit trail how each landmark named in ``corrections`` changed from ``before`` to ``after``."""
    old_levels, new_levels = (label.landmarks | get_vertebra_levels(label) for label in (before, after))
    names = dict.fromkeys(
        name for correction in corrections for name in (*correction.landmarks, *correction.runs_off)
    )
    changes = [
        f"{name} {old_levels.get(name, 'out of view')} -> {new_levels.get(name, 'out of view')}"
        for name in names
    ]
    if before.direction != after.direction:
        changes.append("head and feet swapped")
    return ", ".join(changes)


def publish_label(session: Session, row: SeriesLabel, settings: Settings) -> Label:
    """Make the corrected estimate of the series ``row`` its current label, and return that label.

    Also updates the search index and the series that it locates by their frame of reference, and queues the
    webhook. Call it again whenever the correction changes.
    """
    frame_uid = frame_members.find_frame_uid(session, row.id)
    dependents = frame_members.locate_dependents(session, frame_uid) if frame_uid else {}
    label = dependents.get(row) or apply_stored_correction(session, row.id, get_estimate(session, row.id))
    _set_current_label(session, row, apply_site_terms(label, settings.terms), settings)
    if dependents:
        update_dependent_labels(session, frame_uid, settings)
    return row.label


def update_dependent_labels(session: Session, frame_uid: str | None, settings: Settings) -> None:
    """Publish the labels that have changed among the series that the frame of reference ``frame_uid`` locates."""
    for row, label in (frame_members.locate_dependents(session, frame_uid) if frame_uid else {}).items():
        if (label := apply_site_terms(label, settings.terms)) == row.label:
            continue
        is_newly_located = label.status == "located" and row.label.status != "located"
        _set_current_label(session, row, label, settings)
        received_series = session.get(ReceivedSeries, row.series_uid)
        if is_newly_located and settings.routes and received_series and received_series.is_stable:
            session.merge(RoutingTask(series_uid=row.series_uid, origin="received"))


def _set_current_label(session: Session, row: SeriesLabel, label: Label, settings: Settings) -> None:
    row.label, row.labelled_at = label, time.time()
    search.index_label(session, row.id, label)
    if row.source != "upload":
        schedule_stability_check(session, row.series_uid)
        _check_forwarded_term(session, label)
    if settings.routes:
        outbox.schedule_route_check(session, row.series_uid)
    if settings.webhook_url:
        outbox.enqueue_webhook_event(session, row.series_uid)


def save_label(session: Session, new_label: labels.NewLabel, source: JobSource, settings: Settings) -> Label:
    """Store and publish a job's label, unless the series' current label takes precedence.

    Args:
        session: An open write transaction.
        new_label: The label and the data it was computed from. Only the default method's is stored.
        source: Where the job read the instances.
        settings: Site terms, webhook and upload expiry.

    Returns:
        The published label with any correction applied, or the input label if it was not stored.
    """
    label = new_label.label
    assert label.series_uid is not None
    if label.method != "default":
        return label
    row = labels.find_label_row(session, label.series_uid)
    if row is None:
        row = SeriesLabel(series_uid=label.series_uid, source=source, labelled_at=0.0, label=label)
        session.add(row)
        session.flush()
        detail = SeriesDetail(id=row.id)
        session.add(detail)
    else:
        detail = session.get_one(SeriesDetail, row.id)
        if not _should_replace_label(session, new_label, source, row, detail):
            return label
        old_label = detail.estimate
        if new_label.instances == detail.instances:
            label = _copy_previous_wrists(label, old_label)
        elif old_label.patient_id and old_label.patient_id != label.patient_id:
            delete_correction(session, row.id)  # It was made on another patient's images.
    row.study_uid, row.source = label.study_uid, source
    detail.estimate, detail.instances = label, new_label.instances
    detail.stack, detail.views = new_label.stack, new_label.views
    save_identity(session, row, build_identity(label, new_label.patient, new_label.study_datetime), settings)
    frame_members.save_member(session, row, new_label)
    record_audit_entry(
        session, SERVICE_PRINCIPAL, "label", row.series_uid, f"{label.status}, with bank {label.bank}"
    )
    session.flush()
    return publish_label(session, row, settings)


def is_more_damaged(label: Label, row: SeriesLabel | None) -> bool:
    """Return whether ``label`` reports more damaged files than the current label ``row``, if there is one."""
    code = "damaged_file"
    return row is not None and label.warning_codes.count(code) > row.label.warning_codes.count(code)


def _should_replace_label(
    session: Session, new_label: labels.NewLabel, source: JobSource, row: SeriesLabel, detail: SeriesDetail
) -> bool:
    """Return whether ``new_label`` replaces the current label.

    The label of a subset never replaces that of the full series, and an upload replaces only an upload.
    """
    missing_uids = detail.instances.keys() - new_label.instances.keys()
    if source == "upload":
        min_count = len(detail.instances) + is_more_damaged(new_label.label, row)
        return row.source == "upload" and len(new_label.instances) >= min_count
    if row.source == "upload" or not missing_uids:
        return True
    # Instances that the PACS lacks were deleted there, unless they still await forwarding.
    return source == "pull" and not any(
        instance.sop_uid in missing_uids
        for instance in instances.get_stored_instances(session, row.series_uid)
    )


def _check_forwarded_term(session: Session, label: Label) -> None:
    """Record an incident if the copies forwarded to the PACS have a body part term that ``label`` contradicts."""
    assert label.series_uid is not None
    delivery = outbox.find_delivery(session, label.series_uid)
    if delivery is None or delivery.snapshot_label is None or label.status != "located":
        return
    forwarded_term = delivery.snapshot_label.body_part.found
    if forwarded_term == label.body_part.found:
        delete_incident(session, label.series_uid, "contradicted")
    else:
        cause = "has been corrected" if label.corrected else "has changed"
        reason = f"The label {cause} since the series was forwarded as {forwarded_term}."
        record_incident(session, label.series_uid, "contradicted", reason, written_term=forwarded_term)


def _copy_previous_wrists(label: Label, old_label: Label) -> Label:
    if label.wrists is not None or old_label.wrists is None:
        return label
    return label.model_copy(update={"wrists": old_label.wrists, "parts": label.parts | old_label.wrist_parts})


def upgrade_labels(context: AppContext, time_budget_s: float) -> bool:
    """Add the missing metadata to labels of an earlier release, and index them for search.

    Runs for about ``time_budget_s`` seconds. Several processes may call it concurrently.

    Returns:
        Whether all labels are upgraded.
    """
    database, spool, settings = context.database, context.spool, context.settings
    deadline = time.monotonic() + time_budget_s
    unindexed_series = (
        select(SeriesLabel.id, SeriesLabel.series_uid)
        .join(UnindexedSeries)
        .order_by(UnindexedSeries.series_id)
    )
    while time.monotonic() < deadline:
        with database.read_session() as session:
            if not (uids_by_id := dict(session.execute(unindexed_series.limit(UPGRADE_BATCH_SIZE)).all())):
                return True
            series_with_files = select(StoredInstance.series_uid).where(
                StoredInstance.series_uid.in_(uids_by_id.values())
            )
            stored_series_uids = set(session.scalars(series_with_files.distinct()))
        batch: dict[int, Series | None] = {}
        for series_id, series_uid in uids_by_id.items():
            batch[series_id] = (
                read_stored_series(database, spool, settings, series_uid)
                if series_uid in stored_series_uids
                else None
            )
            if time.monotonic() > deadline:
                break
        with database.write_session() as session:
            _upgrade_batch(session, batch, settings)
    return False


def read_stored_series(
    database: Database, spool: Spool, settings: Settings, series_uid: str
) -> Series | None:
    """Read the headers of a series. Return None if they are unreadable or belong to more than one patient."""
    with database.read_session() as session:
        files = [
            instances.get_instance_file(spool, row)
            for row in instances.get_stored_instances(session, series_uid)
        ]
    try:
        series_list = find_series(files, settings.limits).series
    except BodyrangeError, OSError:
        log.warning("The instances of series %s cannot be read, so its label gets no metadata.", series_uid)
        return None
    return series_list[0] if len(series_list) == 1 else None


def _upgrade_batch(session: Session, batch: dict[int, Series | None], settings: Settings) -> None:
    claim_statement = (
        delete(UnindexedSeries)
        .where(UnindexedSeries.series_id.in_(batch))
        .returning(UnindexedSeries.series_id)
    )
    statement = select(SeriesLabel, SeriesDetail).outerjoin(SeriesDetail)
    for row, detail in session.execute(
        statement.where(SeriesLabel.id.in_(session.scalars(claim_statement).all()))
    ).all():
        label = row.label
        if label.labelled_at is None:  # Otherwise it has been relabelled since.
            series = batch[row.id]
            fields = _compute_missing_fields(row, detail, series)
            label = upgrade_anatomy(label).model_copy(update=fields)
            row.label = label
            if detail:
                detail.estimate = detail.estimate.model_copy(update=fields)
            if series:
                identity = build_identity(label, series.patient, series.metadata.study_datetime)
                save_identity(session, row, identity, settings)
        search.index_label(session, row.id, label)


def _compute_missing_fields(row: SeriesLabel, detail: SeriesDetail, series: Series | None) -> dict[str, Any]:
    fields = build_header_fields(series) if series else {}
    if series and len(series.instances) < len(detail.instances):  # The others have been forwarded.
        image_count = sum(max(1, len(frames)) for frames in detail.instances.values())
        fields["series"] = fields["series"].model_copy(update={"images": image_count})
    return fields | {"labelled_at": datetime.fromtimestamp(int(row.labelled_at), UTC)}
