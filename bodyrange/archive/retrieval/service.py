"""Resolve a study or series to its instances (PACS or local store) and to the label that selects them."""

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from sqlalchemy import select

from bodyrange.archive.retrieval.label_resolution import (
    LabelsPendingError,
    OnDemandLabeller,
    SeriesViewCache,
    is_label_sufficient,
)
from bodyrange.archive.retrieval.local_query import QidoQuery
from bodyrange.archive.retrieval.series_location import SeriesLocation, SourceResolver
from bodyrange.archive.retrieval.series_view import SeriesView, SlicePrefetcher, is_document_series
from bodyrange.archive.retrieval.sources import (
    LocalSource,
    PacsSource,
    get_series_status,
    has_local_study,
)
from bodyrange.archive.study_owner import StudyOwnerResolver
from bodyrange.concurrency import map_concurrently
from bodyrange.errors import BodyrangeError
from bodyrange.io.dicom_json import JsonAttributes, get_json_key, get_json_value
from bodyrange.labels.selection import PartSelector
from bodyrange.pacs import PacsClient, build_resource_path
from bodyrange.pacs.caching import LockedTTLCache
from bodyrange.pacs.dicomweb_client import MAX_PAGE_SIZE
from bodyrange.pacs.query_levels import SERIES_INSTANCE_COUNT_TAG
from bodyrange.store import labels
from bodyrange.store.context import AppContext
from bodyrange.store.monitoring import record_audit_entry
from bodyrange.store.tables import SeriesLabel, StoredInstance


@dataclass
class _DeferredRequest:
    """The state of one non-blocking request across its retries."""

    deadline: float
    requested_jobs: dict[tuple[str, str], tuple[SeriesLocation, str | None]] = field(default_factory=dict)
    """The location and job ID of each series, by (study UID, series UID), that the request queued for labelling."""
    pending_job_ids: list[str] = field(default_factory=list)


class RetrievalService:
    """Provides views of the series at the PACS and in the local store, labelling them on demand. Thread-safe.

    Deadlines are ``time.monotonic`` values.
    """

    def __init__(self, context: AppContext) -> None:
        database, spool, settings = context.database, context.spool, context.settings
        self.database, self.settings = database, settings
        self.pacs = PacsClient(settings, spool.root) if settings.pacs_url else None
        self.pacs_source = PacsSource(self.pacs, settings.pacs_prefetch) if self.pacs else None
        local_source = LocalSource(database, spool, self.pacs)
        self._sources: list[PacsSource | LocalSource] = (
            [self.pacs_source, local_source] if self.pacs_source else [local_source]
        )
        """In order of precedence, for an instance that both have."""
        self.owners = StudyOwnerResolver(database, self.pacs)
        self._resolver = SourceResolver(database, self.owners, self.pacs_source, local_source)
        self._labeller = OnDemandLabeller(database, context.queue, settings.retry_s)
        self._recent_views: LockedTTLCache[SeriesView] = LockedTTLCache()
        self._deferred: _DeferredRequest | None = None
        self.view_cache = SeriesViewCache(database, self.pacs_source, settings)
        self.prefetcher = SlicePrefetcher()

    def close(self) -> None:
        self.prefetcher.close()
        if self.pacs:
            self.pacs.close()

    def copy_nonblocking(self) -> RetrievalService:
        """Return a copy for one request that raises ``LabelsPendingError`` instead of blocking a thread."""
        service = copy.copy(self)
        service._deferred = _DeferredRequest(self.get_deadline())
        return service

    def get_deadline(self) -> float:
        """Return the time at which the current request stops waiting for labels."""
        return self._deferred.deadline if self._deferred else time.monotonic() + self.settings.label_wait_s

    def raise_if_labels_pending(self) -> None:
        """Raise ``LabelsPendingError`` if this non-blocking request has queued jobs that it has not waited for.

        Call it before responding with a result of ``build_view``, which is unfiltered while its label is pending.
        """
        if self._deferred and (job_ids := self._deferred.pending_job_ids):
            self._deferred.pending_job_ids = []
            raise LabelsPendingError(job_ids)

    def build_view(
        self,
        study_uid: str,
        series_uid: str,
        part_selector: PartSelector | None,
        deadline: float | None,
        *,
        accepts_any_patient: bool = False,
    ) -> SeriesView | None:
        """Build the current view of a series, or return None if no source has it.

        Args:
            study_uid: The StudyInstanceUID.
            series_uid: The SeriesInstanceUID.
            part_selector: The requested part, or None for the complete series.
            deadline: If given, a series without a sufficient label is labelled first, waiting until then.
            accepts_any_patient: See ``SourceResolver.locate_series``.
        """
        uids, needs_wrists = (study_uid, series_uid), bool(part_selector and part_selector.needs_wrists)
        if self._deferred and uids in self._deferred.requested_jobs:
            location, job_id = self._deferred.requested_jobs[uids]
            # The caller has already waited for this job, so the timeout is zero.
            current_label = self._wait_for_label(job_id, location, series_uid, 0.0)
        else:
            location, current_label = self._resolver.locate_series(
                *uids, accepts_any_patient=accepts_any_patient
            )
            if not (location.sop_uids or location.warning):
                return None
            if deadline and location.sop_uids and not is_label_sufficient(current_label, part_selector):
                job_id = self._labeller.ensure_job(*uids, location, needs_wrists)
                if self._deferred:
                    self._deferred.requested_jobs[uids] = location, job_id
                    self._deferred.pending_job_ids += [job_id] if job_id else []
                else:
                    current_label = self._wait_for_label(
                        job_id, location, series_uid, deadline - time.monotonic()
                    )
        if is_label_sufficient(current_label, part_selector):
            self._labeller.clear_attempt(series_uid)
        view = SeriesView.from_location(location, uids, current_label, part_selector, self.settings)
        if deadline and not accepts_any_patient and not (self._deferred and self._deferred.pending_job_ids):
            self._recent_views.put((*uids, part_selector), view)
        return view

    def request_labelling(self, study_uid: str, series_uid: str) -> str | None:
        """Return the ID of a job that labels the series, even if it has a label.

        Returns None if no source has the series or the queue is full.
        """
        location, _ = self._resolver.locate_series(study_uid, series_uid, accepts_any_patient=True)
        return (
            self._labeller.ensure_job(study_uid, series_uid, location, needs_wrists=False)
            if location.sop_uids
            else None
        )

    def list_sources(self, study_uid: str | None) -> list[PacsSource | LocalSource]:
        """List the sources that may have instances of ``study_uid``, or of any study if it is None."""
        if self.pacs_source and study_uid and not has_local_study(self.database, study_uid):
            return [self.pacs_source]
        return self._sources

    def list_series_rows(self, study_uid: str) -> list[JsonAttributes]:
        """Return one search result per series of the study, from the first source that has it."""
        rows: dict[str, JsonAttributes] = {}
        for source in self.list_sources(study_uid):
            for row in source.search(
                QidoQuery("series", study_uid, fields={SERIES_INSTANCE_COUNT_TAG}), MAX_PAGE_SIZE
            ):
                rows.setdefault(get_json_value(row, "SeriesInstanceUID"), row)
        return list(rows.values())

    def resolve_study(self, study_uid: str, part_selector: PartSelector | None) -> list[SeriesView]:
        """Return the views of the study's series that show the part, or of all its series without ``part_selector``.

        Raises:
            BodyrangeError: ``study_not_found``, ``part_not_found`` or ``expired``.
        """
        self.owners.expire_answer(study_uid)
        rows = self.list_series_rows(study_uid)
        if rows:
            self.owners.get_owner(study_uid)  # Once, instead of in each thread.
        series_uids = [
            get_json_value(row, "SeriesInstanceUID")
            for row in rows
            if not (part_selector and is_document_series(row))
        ]
        build_series_view = partial(
            self.build_view, study_uid, part_selector=part_selector, deadline=self.get_deadline()
        )
        views = list(map_concurrently(build_series_view, series_uids, self.settings.pacs_prefetch))
        self.raise_if_labels_pending()
        if (
            part_selector
        ):  # A series that was labelled later may have located another by their frame of reference.
            views = [
                build_series_view(view.series_uid)
                if view and view.labelled_at not in (None, self.get_labelled_at(view.series_uid))
                else view
                for view in views
            ]
        if matching_views := [view for view in views if view and view.frame_counts and not view.is_auxiliary]:
            # The views differ in their owner only if no source states the study's, or if it has just changed.
            owner = next(
                (view.owner for view in matching_views if view.owner.patient_key), matching_views[0].owner
            )
            matching_views = [view for view in matching_views if not owner.excludes(view.owner.patient_key)]
            return [replace(view, may_be_empty=len(matching_views) > 1) for view in matching_views]
        raise self._build_not_found_error("study", part_selector if rows else None, study_uid=study_uid)

    def resolve_series(
        self, study_uid: str | None, series_uid: str, part_selector: PartSelector | None
    ) -> SeriesView:
        """Return the non-empty view of a series.

        If ``study_uid`` is None, it is looked up, and a stored series is served even if its study is another
        patient's.

        Raises:
            BodyrangeError: ``series_not_found``, ``part_not_found`` or ``expired``.
            LabelsPendingError: The series is being labelled. ``run_with_label_retry`` waits for the job,
                and then calls this again.
        """
        build_resource_path(study_uid, series_uid)  # Raises if a UID is malformed.
        accepts_any_patient, view = study_uid is None, None
        if study_uid := study_uid or self._find_study_uid(series_uid):
            self.owners.expire_answer(study_uid)
            view = self.build_view(
                study_uid,
                series_uid,
                part_selector,
                self.get_deadline(),
                accepts_any_patient=accepts_any_patient,
            )
        self.raise_if_labels_pending()
        if view and view.frame_counts:
            return view
        if view and view.warning and view.labelled_at is None:
            raise BodyrangeError("series_not_found", view.warning)
        raise self._build_not_found_error(
            "series", part_selector if view else None, study_uid=study_uid, series_uid=series_uid
        )

    def find_recent_view(
        self,
        study_uid: str | None,
        series_uid: str,
        sop_uids: Sequence[str],
        part_selector: PartSelector | None,
    ) -> SeriesView | None:
        """Return a cached view that contains all ``sop_uids`` and whose label is still current.

        Viewers request one instance at a time. None does not mean that the instances are excluded.
        """
        view = self._recent_views.get((study_uid, series_uid, part_selector))
        if view is None or not all(uid in view.frame_counts for uid in sop_uids):
            return None
        labelled_at, _, has_conflict = get_series_status(self.database, series_uid)
        # After a new UID conflict, the PACS may have another patient's instances under these UIDs.
        return view if (view.labelled_at, view.has_conflict) == (labelled_at, has_conflict) else None

    def resolve_instance(
        self, study_uid: str, series_uid: str, sop_uid: str, part_selector: PartSelector | None
    ) -> SeriesView:
        """Return the view of the series that serves ``sop_uid``.

        Raises:
            BodyrangeError: ``instance_not_found``, or an error of ``resolve_series``.
        """
        view = self.find_recent_view(study_uid, series_uid, [sop_uid], part_selector)
        view = view or self.resolve_series(study_uid, series_uid, part_selector)
        if sop_uid in view.frame_counts:
            return view
        part_clause = f" that shows the part {part_selector.name}" if part_selector else ""
        raise BodyrangeError("instance_not_found", f"The series has no instance with this UID{part_clause}.")

    def find_label(self, series_uid: str) -> labels.CurrentLabel | None:
        with self.database.read_session() as session:
            return labels.get_current_label(session, series_uid)

    def get_labelled_at(self, series_uid: str) -> float | None:
        return get_series_status(self.database, series_uid).labelled_at

    def has_local_data(self, series_uid: str) -> bool:
        """Return whether the series has a label or locally stored instances."""
        return any(get_series_status(self.database, series_uid))

    def record_retrieval(
        self,
        principal: str,
        views: Sequence[SeriesView],
        part_selector: PartSelector | None,
        destination: str | None = None,
    ) -> None:
        """Write a retrieval to the audit trail, once per view, ``principal`` and C-MOVE ``destination``."""
        if unaudited_views := [
            view for view in views if (principal, destination) not in view.audited_retrievals
        ]:
            with self.database.write_session(*(view.series_uid for view in unaudited_views)) as session:
                for view in unaudited_views:
                    record_audit_entry(
                        session,
                        principal,
                        "retrieve",
                        view.series_uid,
                        _format_audit_detail(part_selector, destination, view.warning),
                        patient_keys=[view.owner.patient_key],
                    )
            for view in unaudited_views:
                view.audited_retrievals.add((principal, destination))

    def _wait_for_label(
        self, job_id: str | None, location: SeriesLocation, series_uid: str, timeout_s: float
    ) -> labels.CurrentLabel | None:
        if job_id:
            self._labeller.wait_for_job(job_id, timeout_s)
        return self._resolver.find_label(location, series_uid)

    def _find_study_uid(self, series_uid: str) -> str | None:
        with self.database.read_session() as session:
            row = labels.find_label_row(session, series_uid)
            if row and row.source != "upload":
                return row.study_uid
            statement = select(StoredInstance.study_uid).filter_by(series_uid=series_uid, superseded=False)
            if study_uid := session.scalar(statement.limit(1)) or (row and row.study_uid):
                return study_uid
        query = QidoQuery(
            "series",
            keys={get_json_key("SeriesInstanceUID"): series_uid},
            fields={get_json_key("StudyInstanceUID")},
        )
        return (
            get_json_value(next(self.pacs_source.search(query, 2), {}), "StudyInstanceUID")
            if self.pacs_source
            else None
        )

    def _build_not_found_error(
        self, level: str, missing_part: PartSelector | None, **uids: str | None
    ) -> BodyrangeError:
        if missing_part:
            return BodyrangeError(
                "part_not_found", f"The {level} does not show the part {missing_part.name}."
            )
        with self.database.read_session() as session:
            upload_id = session.scalar(select(SeriesLabel.id).filter_by(source="upload", **uids).limit(1))
        if upload_id and uids["study_uid"]:
            return BodyrangeError("expired", f"This uploaded {level} has expired. Upload it again.")
        return BodyrangeError(f"{level}_not_found", f"No DICOM {level} with this UID exists.")


def _format_audit_detail(
    part_selector: PartSelector | None, destination: str | None, warning: str | None
) -> str | None:
    """Format the part, the destination and any selection warning of a retrieval for the audit trail."""
    remarks = [
        part_selector.name if part_selector else None,
        destination and f"to {destination}",
        warning and f"({warning})",
    ]
    return " ".join(filter(None, remarks)) or None
