"""Batch labelling from the command line: submission of low-priority jobs, and relabelling."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

from sqlalchemy import Select, String, and_, cast, func, or_, select
from sqlalchemy.orm import Session

from bodyrange.archive.publishing import upgrade_labels
from bodyrange.archive.site_bank import get_current_bank, list_prototypes
from bodyrange.errors import BodyrangeError, PacsOutageError
from bodyrange.models.anatomy import TABLE_VERSION
from bodyrange.store import instances, labels
from bodyrange.store.context import AppContext
from bodyrange.store.tables import (
    UNFINISHED_STATES,
    FacetGroup,
    Job,
    JobSource,
    Origin,
    Priority,
    SearchEntry,
    SeriesDetail,
    SeriesLabel,
)
from bodyrange.workers.queue.executors import run_worker_threads

_POLL_INTERVAL_S = 0.05
RELABEL_PAGE_SIZE = 500
_UNREAD_MR_REASON = "The series is an MR image, not CT."
"""What releases up to 0.2.0 stored for every MR series."""
MAX_CONSECUTIVE_OUTAGES = 5
"""Without this limit, an unavailable PACS would fail every remaining series."""


class BatchJobSubmitter:
    """Submits at most ``per_minute`` jobs a minute at backfill priority, whether or not the service runs.

    With ``starts_workers`` it starts worker threads if no worker is alive; call ``close`` to stop them.
    ``origin`` is the source under which routes see the results.
    """

    def __init__(
        self,
        context: AppContext,
        per_minute: float | None,
        *,
        origin: Origin | None = None,
        starts_workers: bool = True,
    ) -> None:
        self._context, self._origin, self._starts_workers = context, origin, starts_workers
        self._interval_s, self._next_submit_at = 60 / per_minute if per_minute else 0.0, 0.0
        self._pending_job_ids: deque[str] = deque()
        self._local_workers: ExitStack | None = None

    def submit(self, source: JobSource, study_uid: str | None, series_uid: str) -> None:
        """Wait for the rate limit, then queue a job for the series."""
        time.sleep(max(0.0, self._next_submit_at - time.monotonic()))
        self._next_submit_at = time.monotonic() + self._interval_s
        with self._context.database.write_session() as session:
            job = self._context.queue.submit(
                session, source, study_uid=study_uid, series_uid=series_uid, priority=Priority.BACKFILL
            )
            job.origin = self._origin or job.origin
        self._pending_job_ids.append(job.id)
        self._ensure_workers()

    def iter_finished(self, max_pending: int, on_poll: Callable[[], object] = lambda: None) -> Iterator[Job]:
        """Wait for submitted jobs and yield them in order, until at most ``max_pending`` remain.

        ``on_poll`` is called periodically while waiting.
        """
        while len(self._pending_job_ids) > max_pending:
            job_id = self._pending_job_ids.popleft()
            while (job := self._context.queue.wait(job_id, _POLL_INTERVAL_S)).state in UNFINISHED_STATES:
                self._ensure_workers()
                on_poll()
            yield job

    def discard_pending(self) -> None:
        """Stop tracking the submitted jobs. They stay queued."""
        self._pending_job_ids.clear()

    def close(self) -> None:
        if self._local_workers:
            self._local_workers.close()

    def _ensure_workers(self) -> None:
        """Start worker threads in this process if no other worker is alive."""
        if not self._starts_workers:
            return
        self._context.worker_registry.unregister_dead_workers()
        if self._local_workers or self._context.worker_registry.list_live_workers():
            return
        self._local_workers = ExitStack()
        count = self._context.settings.workers or 1
        self._local_workers.enter_context(run_worker_threads(count, self._context))


def get_outage_error(job: Job) -> PacsOutageError | None:
    """Return the error of a job that failed because of a PACS outage; otherwise None."""
    error = BodyrangeError(job.error_code, job.error_message or "") if job.error_code else None
    return error if isinstance(error, PacsOutageError) else None


def format_job_failure(job: Job) -> str | None:
    """Return a line of command output for a failed or cancelled job; None if it succeeded."""
    return None if job.state == "done" else f"Series {job.series_uid}: {job.error_message or job.state}"


@dataclass
class RelabelProgress:
    """The progress of a relabelling run."""

    total: int = 0
    series: Counter[str] = field(default_factory=Counter)
    """The number of series by outcome: ``relabelled``, ``failed``, ``kept`` (pixel data unavailable)."""


class Relabeller:
    """Relabels the series that another bank or an earlier release labelled, newest first.

    It needs no checkpoint, because a relabelled series is no longer outdated.

    Args:
        submitter: Submits the jobs.
        on_progress: Called with the progress and, after a failure, its message.
        context: The application context.
    """

    def __init__(
        self,
        submitter: BatchJobSubmitter,
        on_progress: Callable[[RelabelProgress, str | None], None],
        context: AppContext,
    ) -> None:
        self._submitter, self._on_progress = submitter, on_progress
        self._context, self._database, self._settings = context, context.database, context.settings
        self._outage_count = 0

    def run(self, parallel: int, *, include_current: bool = False) -> RelabelProgress:
        """Relabel outdated series, or all if ``include_current`` is set, with up to ``parallel`` jobs at once.

        Prototypes are relabelled first, because the site's bank changes with their labels. For the same
        reason a different bank ID does not make a prototype outdated: it would always remain so.
        """
        upgrade_labels(self._context, time_budget_s=float("inf"))
        progress = RelabelProgress()
        with self._database.read_session() as session:
            active_prototypes = [entry for entry in list_prototypes(session) if entry.in_use]
            prototype_uids = [
                prototype.series_uid
                for prototype in active_prototypes
                if include_current or _has_outdated_anatomy(session, prototype.series_id)
            ]
        progress.total = len(prototype_uids)
        self._relabel(prototype_uids, parallel, progress)

        outdated = select(SeriesLabel.id, SeriesLabel.series_uid)
        outdated = outdated.where(
            SeriesLabel.id.not_in([prototype.series_id for prototype in active_prototypes])
        )
        if not include_current:
            bank_id = get_current_bank(self._database, self._settings.bank).id
            outdated = outdated.join(SearchEntry).join(FacetGroup, FacetGroup.id == SearchEntry.kind_id)
            outdated = outdated.where(
                or_(
                    FacetGroup.bank.is_distinct_from(bank_id),
                    SearchEntry.images.is_(None),
                    and_(
                        FacetGroup.status == "unsupported",
                        cast(SeriesLabel.label, String).contains(_UNREAD_MR_REASON),
                    ),
                )
            )
        with self._database.read_session() as session:
            progress.total += session.execute(
                select(func.count()).select_from(outdated.subquery())
            ).scalar_one()
        self._relabel(self._iter_newest_first(outdated), parallel, progress)
        return progress

    def _relabel(self, series_uids: Iterable[str], parallel: int, progress: RelabelProgress) -> None:
        for series_uid in series_uids:
            self._wait_for_jobs(parallel - 1, progress)
            if location := self._find_pixel_source(series_uid):
                self._submitter.submit(*location, series_uid)
            else:
                progress.series["kept"] += 1
                self._on_progress(progress, None)
        self._wait_for_jobs(0, progress)

    def _iter_newest_first(self, query: Select[int, str]) -> Iterator[str]:
        page_query = query = query.order_by(SeriesLabel.id.desc()).limit(RELABEL_PAGE_SIZE)
        while True:
            with self._database.read_session() as session:
                if not (rows := session.execute(page_query).all()):
                    return
            yield from (row.series_uid for row in rows)
            page_query = query.where(SeriesLabel.id < rows[-1].id)

    def _find_pixel_source(self, series_uid: str) -> tuple[JobSource, str | None] | None:
        """Return the source that has all of the label's instances, and the study UID; None if there is none."""
        with self._database.read_session() as session:
            current = labels.get_current_label(session, series_uid)
            stored_uids = {row.sop_uid for row in instances.get_stored_instances(session, series_uid)}
        if current is None:
            return None
        if stored_uids and stored_uids >= current.instances.keys():
            return "stored", current.label.study_uid
        if self._settings.pacs_url and current.source != "upload":
            return "pull", current.label.study_uid
        return None

    def _wait_for_jobs(self, max_pending: int, progress: RelabelProgress) -> None:
        """Wait until at most ``max_pending`` submitted jobs are unfinished."""
        for job in self._submitter.iter_finished(max_pending):
            outage = get_outage_error(job)
            self._outage_count = self._outage_count + 1 if outage else 0
            if outage and self._outage_count >= MAX_CONSECUTIVE_OUTAGES:
                raise BodyrangeError(outage.code, f"{outage.message} Run the command again to resume.")
            error_message = format_job_failure(job)
            progress.series["failed" if error_message else "relabelled"] += 1
            self._on_progress(progress, error_message)


def _has_outdated_anatomy(session: Session, series_id: int) -> bool:
    return session.get_one(SeriesDetail, series_id).estimate.anatomy < TABLE_VERSION
