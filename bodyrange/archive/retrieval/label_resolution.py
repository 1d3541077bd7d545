"""Labels for retrieval: labelling on demand, and cached views built from a stored label alone."""

import time
from dataclasses import dataclass

from bodyrange.archive.retrieval.series_location import SeriesLocation
from bodyrange.archive.retrieval.series_view import SeriesView
from bodyrange.archive.retrieval.sources import PacsSource, get_series_status
from bodyrange.archive.study_owner import StudyOwner
from bodyrange.errors import BodyrangeError, PacsOutageError, QueueFullError
from bodyrange.io.dicom_json import JsonAttributes, get_json_value
from bodyrange.io.patient_key import compute_json_patient_key
from bodyrange.labels.selection import PartSelector
from bodyrange.pacs.caching import LockedTTLCache
from bodyrange.pacs.query_levels import get_reported_count
from bodyrange.settings import Settings
from bodyrange.store import labels
from bodyrange.store.database import Database
from bodyrange.store.jobs import JobQueue
from bodyrange.store.tables import UNFINISHED_STATES, Job

ATTEMPT_TTL_S = 15 * 60
_MAX_CACHED_ATTEMPTS = 10_000
_MAX_CONSECUTIVE_OUTAGES = 3
"""After this many PACS failures the series is assumed to be the cause, and each retry waits ``retry_s``."""

_MAX_CACHED_VIEWS = 256


class LabelsPendingError(Exception):
    """Tells a non-blocking request to wait for ``job_ids`` and then retry."""

    def __init__(self, job_ids: list[str]) -> None:
        self.job_ids = job_ids


@dataclass(frozen=True)
class _LabellingAttempt:
    input_hash: int
    """A hash of the job's input. A series that has changed gets a new attempt."""
    job_id: str
    outage_count: int = 0


def is_label_sufficient(
    current_label: labels.CurrentLabel | None, part_selector: PartSelector | None
) -> bool:
    """Return whether ``current_label`` exists and can locate the part. Wrists are detected only on request."""
    if current_label is None:
        return False
    lacks_wrists = current_label.label.wrists is None and current_label.label.status == "located"
    return not (lacks_wrists and part_selector and part_selector.needs_wrists)


def _get_outage_error(job: Job) -> PacsOutageError | None:
    """Return the error that ``job`` failed with, if it was a PACS outage."""
    error = BodyrangeError(job.error_code, job.error_message or "") if job.error_code else None
    return error if isinstance(error, PacsOutageError) else None


class OnDemandLabeller:
    """Submits one labelling job per series for any number of requests, and does not repeat failed jobs.

    Thread-safe.
    """

    def __init__(self, database: Database, queue: JobQueue, retry_s: float) -> None:
        self._database, self._queue, self._retry_s = database, queue, retry_s
        self._attempts: LockedTTLCache[_LabellingAttempt] = LockedTTLCache(
            _MAX_CACHED_ATTEMPTS, ATTEMPT_TTL_S
        )

    def ensure_job(
        self, study_uid: str, series_uid: str, location: SeriesLocation, needs_wrists: bool
    ) -> str | None:
        """Return the ID of the job that labels the instances in ``location``, submitting one if necessary.

        Returns None if the queue is full.
        """
        input_hash, outage_count = (
            hash((frozenset(location.sop_uids), location.owner.patient_key, needs_wrists)),
            0,
        )
        if (last_attempt := self._attempts.get(series_uid)) and last_attempt.input_hash == input_hash:
            with self._database.read_session() as session:
                job = session.get(Job, last_attempt.job_id)
                has_label = labels.find_label_row(session, series_uid) is not None
            outage_count = last_attempt.outage_count + 1 if job and _get_outage_error(job) else 0
            if job and self._can_reuse_job(job, has_label, outage_count):
                return job.id
        try:
            with self._database.write_session(series_uid) as session:
                job = self._queue.submit(
                    session,
                    location.source.job_source,
                    study_uid=study_uid,
                    series_uid=series_uid,
                    wrists=needs_wrists,
                )
        except QueueFullError:
            return None
        return self._attempts.put(series_uid, _LabellingAttempt(input_hash, job.id, outage_count)).job_id

    def wait_for_job(self, job_id: str, timeout_s: float) -> None:
        """Wait up to ``timeout_s`` for a job, and raise its error if the PACS was unavailable.

        After any other failure or a timeout, the caller serves the complete series.
        """
        if error := _get_outage_error(self._queue.wait(job_id, timeout_s)):
            raise error

    def clear_attempt(self, series_uid: str) -> None:
        self._attempts.evict(series_uid)

    def _can_reuse_job(self, job: Job, has_label: bool, outage_count: int) -> bool:
        """Return whether the outcome of ``job`` is still valid, so that no new job is needed."""
        if outage_count:
            return (
                outage_count >= _MAX_CONSECUTIVE_OUTAGES
                and time.time() < (job.finished_at or 0) + self._retry_s
            )
        was_label_deleted = job.state == "done" and not (has_label or job.skipped)
        return job.state in (*UNFINISHED_STATES, "failed", "done") and not was_label_deleted


class SeriesViewCache:
    """Builds views of PACS series for search results from their labels alone. Thread-safe.

    Listing the instances of each series would cost the PACS far more.
    """

    def __init__(self, database: Database, source: PacsSource | None, settings: Settings) -> None:
        self._database, self._source, self._settings = database, source, settings
        self._views: LockedTTLCache[SeriesView] = LockedTTLCache(_MAX_CACHED_VIEWS)

    def get_view(
        self,
        study_uid: str,
        row: JsonAttributes,
        part_selector: PartSelector | None,
        *,
        verify_with_pacs: bool,
    ) -> SeriesView | None:
        """Return the view of a PACS series, or None if the label alone cannot provide it.

        The label must cover as many instances as ``row`` reports, and none may be stored locally.

        Args:
            study_uid: The study of the series.
            row: The PACS's search result for the series.
            part_selector: The requested part, if any.
            verify_with_pacs: Check the instance list at the PACS before returning an empty view, which hides
                the series. That check is always made if ``row`` has no instance count.
        """
        series_uid, instance_count = get_json_value(row, "SeriesInstanceUID"), get_reported_count(row)
        labelled_at, has_local_instances, _ = get_series_status(self._database, series_uid)
        if (
            self._source is None
            or labelled_at is None
            or has_local_instances
            or (verify_with_pacs and instance_count is None)
        ):
            return None
        uids, listed_owner = (study_uid, series_uid), StudyOwner(compute_json_patient_key(row))
        cache_key = (*uids, part_selector, instance_count, listed_owner, labelled_at)
        if cached_view := self._views.get(cache_key):
            return cached_view
        with self._database.read_session() as session:
            current_label = labels.get_current_label(session, series_uid)
        if current_label is None or instance_count not in (None, len(current_label.instances)):
            return None
        location = SeriesLocation(self._source, list(current_label.instances), listed_owner)
        if not (location.matches_label(current_label) and is_label_sufficient(current_label, part_selector)):
            return None
        view = SeriesView.from_location(location, uids, current_label, part_selector, self._settings)
        if not view.frame_counts:
            if instance_count and not verify_with_pacs:
                return view
            if not current_label.contains_all(
                self._source.pacs.list_sop_uids(*uids, instance_count, location.sop_uids)
            ):
                return None
        return self._views.put(cache_key, view)
