"""The job table as a queue.

A job is ``queued``, then ``running``, then ``done``, ``failed`` or ``cancelled``. Each transition is
one transaction.
"""

import asyncio
import json
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from sqlalchemy import bindparam, exists, func, select, tuple_, update
from sqlalchemy.orm import Session, aliased

from bodyrange.errors import BodyrangeError
from bodyrange.io import InputFile
from bodyrange.labels.schema import Label, Method
from bodyrange.modalities import Modality
from bodyrange.settings import Settings
from bodyrange.store.database import Database, run_after_commit
from bodyrange.store.monitoring import increment_counters
from bodyrange.store.spool import Spool, remove_directory, sync_paths
from bodyrange.store.tables import UNFINISHED_STATES, Job, JobLabel, JobSource, JobState, Priority

UPLOAD_NAMES_FILE = "names.json"
JOB_POLL_INTERVAL_S = 1.0
"""How often a waiting client polls the database, in case the job's end notification is lost."""
_POSTPONE_JOB = (
    update(Job)
    .where(Job.series_uid == bindparam("series"), Job.not_before > bindparam("now"), Job.state == "queued")
    .values(not_before=bindparam("until"))
)


class JobWatchers:
    """Callbacks that wake the requests waiting for a job. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callbacks: dict[str, list[Callable[[], object]]] = {}
        self.is_closing = False
        """Set when the process is stopping, to end all waits."""

    @contextmanager
    def watch(self, job_id: str, callback: Callable[[], object]) -> Iterator[None]:
        """Register ``callback`` for the job's end, for the duration of the block."""
        with self._lock:
            self._callbacks.setdefault(job_id, []).append(callback)
        try:
            yield
        finally:
            with self._lock:
                self._callbacks[job_id].remove(callback)
                if not self._callbacks[job_id]:
                    del self._callbacks[job_id]

    def notify(self, job_id: str) -> None:
        """Call the callbacks that are registered for the job."""
        with self._lock:
            for callback in self._callbacks.get(job_id, ()):
                callback()


class JobQueue:
    """The job table, with notifications for this process's dispatcher and waiting clients."""

    def __init__(self, database: Database, spool: Spool, settings: Settings) -> None:
        self._database = database
        self._spool = spool
        self._settings = settings
        self.submitted = threading.Event()
        """Set when this process queues a job, to wake the dispatcher."""
        self.watchers = JobWatchers()

    def submit(
        self,
        session: Session,
        source: JobSource,
        *,
        study_uid: str | None = None,
        series_uid: str | None = None,
        method: Method = "default",
        wrists: bool = False,
        priority: Priority = Priority.NORMAL,
        delay_s: float = 0.0,
        principal: str | None = None,
    ) -> Job:
        """Queue a job, or return an identical queued job with the higher priority and earlier start of the two.

        Args:
            session: A write session.
            source: Where the pixel data is read from. Upload jobs are never merged.
            study_uid: The study to label, or the series' study.
            series_uid: The series to label.
            method: The localization method.
            wrists: Whether to detect wrists, even if the settings do not enable that.
            priority: The scheduling priority.
            delay_s: The minimum time before the job starts.
            principal: The client that submits the job; None for the service itself.

        Raises:
            BodyrangeError: The queue is full.
        """
        now = time.time()
        job_key = {"source": source, "study_uid": study_uid, "series_uid": series_uid, "method": method}
        wrists = wrists or self._settings.wrists
        job = None
        if source != "upload":
            job = session.scalar(select(Job).filter_by(state="queued", wrists=wrists, **job_key).limit(1))
        if job is None:
            # Instances that were accepted are labelled even if the queue is full.
            if source != "stored":
                self.check_queue_capacity(session)
            job = Job(id=uuid.uuid4().hex, state="queued", wrists=wrists, priority=priority, **job_key)
            job.not_before = now + delay_s
            session.add(job)
        job.not_before = min(job.not_before, now + delay_s)
        job.priority, job.principal = min(job.priority, priority), job.principal or principal
        session.flush()
        if not delay_s:
            run_after_commit(session, self.submitted.set)
        return job

    def submit_debounced(self, session: Session, study_uid: str, series_uid: str) -> None:
        """Schedule labelling of a series ``quiet_s`` from now, postponing its job if that is not yet due.

        Call this whenever an instance of the series is received.
        """
        now, quiet_s = time.time(), self._settings.quiet_s
        postponed = session.connection().execute(
            _POSTPONE_JOB, {"series": series_uid, "now": now, "until": now + quiet_s}
        )
        if not postponed.rowcount:
            self.submit(
                session,
                "stored",
                study_uid=study_uid,
                series_uid=series_uid,
                priority=Priority.URGENT,
                delay_s=quiet_s,
            )

    def submit_upload(
        self,
        directory: Path,
        names: dict[str, str | None],
        *,
        method: Method,
        wrists: bool,
        keep: bool = True,
        modality: Modality | None = None,
        principal: str | None = None,
    ) -> Job:
        """Create a job for uploaded files, and move them into the spool's ``uploads`` directory.

        Nothing is synced to disk, because the job may finish before the client gets its response. If it
        does not, call ``sync_upload`` before responding.

        Args:
            directory: A directory from ``Spool.create_receive_directory`` that contains the files.
            names: The client's name for each file (None if it gave none), by its name in ``directory``.
            method: The localization method.
            wrists: Whether to detect wrists.
            keep: Whether to store the labels and instances beyond the job.
            modality: The modality of volume files, which state none.
            principal: The client that submits the job.
        """
        (directory / UPLOAD_NAMES_FILE).write_text(json.dumps(names))
        # No other writer knows the job.
        with self._database.write_session(directory.name, durable=False) as session:
            job = self.submit(session, "upload", method=method, wrists=wrists, principal=principal)
            job.keep, job.modality = keep, modality
            directory.rename(self._spool.uploads / job.id)
        return job

    def sync_upload(self, job: Job) -> None:
        """Sync an unfinished job and its upload to disk. A finished job has already synced what it stores."""
        directory = self._spool.uploads / job.id
        with suppress(FileNotFoundError):  # The job has finished meanwhile.
            sync_paths(*directory.iterdir(), directory, self._spool.uploads)
        with self._database.write_session(job.id) as session:
            # A durable commit also syncs earlier commits, but only if it changes a row.
            increment_counters(session, "upload", {"synced": 0})

    def list_uploaded_files(self, job: Job) -> list[InputFile]:
        """Return the files of an upload job, under the client's names."""
        directory = self._spool.uploads / job.id
        try:
            names = json.loads((directory / UPLOAD_NAMES_FILE).read_text())
        except FileNotFoundError, ValueError:
            message = "The host stopped before the upload was synced to disk and acknowledged. Send it again."
            raise BodyrangeError("body_incomplete", message) from None
        default_name = "upload" if len(names) == 1 else "part {}"
        return [
            InputFile(name or default_name.format(number), directory / file)
            for number, (file, name) in enumerate(names.items(), 1)
        ]

    def check_queue_capacity(self, session: Session) -> None:
        """Raise ``queue_full`` if ``max_queued_jobs`` jobs are queued."""
        if count_queued_jobs(session) >= (limit := self._settings.max_queued_jobs):
            raise BodyrangeError(
                "queue_full", f"{limit:,} jobs are waiting (BODYRANGE_MAX_QUEUED_JOBS). Try again later."
            )

    def claim(self, job_id: str, worker: str) -> Job | None:
        """Mark a job as running on ``worker`` and return it.

        Returns None unless the job is queued and due: the broker may deliver an ID more than once.
        """
        with self._database.read_session() as session:
            series_uid = session.scalar(select(Job.series_uid).filter_by(id=job_id))
        with self._database.write_session(series_uid or job_id, durable=False) as session:
            job, now = session.get(Job, job_id), time.time()
            if job is None or job.state != "queued" or job.not_before > now:
                return None
            job.state, job.worker, job.started_at = "running", worker, now
            job.attempts += 1
        return job

    def finish(
        self, session: Session, job: Job, state: JobState, error: BodyrangeError | None = None
    ) -> None:
        """Put ``job`` in a final ``state``. After the commit, notify its watchers and delete its upload."""
        job.state, job.worker, job.finished_at = state, None, time.time()
        if error:
            job.error_code, job.error_message = error.code, error.message
            job.identifiers_stored_at = job.finished_at
        increment_counters(session, "job", {state: job.finished_at - job.created_at})
        run_after_commit(session, partial(self.watchers.notify, job.id))
        if job.source == "upload":
            run_after_commit(session, partial(remove_directory, self._spool.uploads / job.id))

    def retry(self, session: Session, job: Job, error: BodyrangeError) -> None:
        """Requeue an interrupted job, or fail it with ``error`` if it has reached ``job_attempts``."""
        if job.attempts >= self._settings.job_attempts:
            self.finish(session, job, "failed", error)
        else:
            job.state, job.worker = "queued", None
            run_after_commit(session, self.submitted.set)

    def load_job(self, job_id: str) -> Job:
        """Read a job in a new session. Raises ``job_not_found`` if it does not exist."""
        with self._database.read_session() as session:
            return get_job(session, job_id)

    def wait(self, job_id: str, timeout_s: float) -> Job:
        """Return the job when it finishes, or in its current state after ``timeout_s``."""
        deadline, finished = time.monotonic() + timeout_s, threading.Event()
        with self.watchers.watch(job_id, finished.set):
            while interval_s := self._get_poll_interval_s(job := self.load_job(job_id), deadline):
                finished.wait(interval_s)
                finished.clear()
        return job

    async def wait_async(self, job_id: str, timeout_s: float) -> Job:
        """Like ``wait``, but without blocking a thread."""
        deadline, finished = time.monotonic() + timeout_s, asyncio.Event()
        on_finished = partial(asyncio.get_running_loop().call_soon_threadsafe, finished.set)
        with self.watchers.watch(job_id, on_finished):
            while True:
                job = await asyncio.to_thread(self.load_job, job_id)
                if not (interval_s := self._get_poll_interval_s(job, deadline)):
                    return job
                with suppress(TimeoutError):
                    await asyncio.wait_for(finished.wait(), interval_s)
                finished.clear()

    def _get_poll_interval_s(self, job: Job, deadline: float) -> float:
        """Return the time until the next poll, or 0 if the wait is over."""
        if job.state not in UNFINISHED_STATES or self.watchers.is_closing:
            return 0.0
        return max(0.0, min(JOB_POLL_INTERVAL_S, deadline - time.monotonic()))


def count_queued_jobs(session: Session) -> int:
    return session.execute(select(func.count()).where(Job.state == "queued")).scalar_one()


def get_max_queue_wait_s(session: Session) -> float:
    """Return how long the oldest queued job has been due."""
    oldest = session.scalar(select(func.min(Job.not_before)).filter_by(state="queued"))
    return max(0.0, time.time() - oldest) if oldest else 0.0


def is_being_labelled(session: Session, series_uid: str) -> bool:
    """Return whether the series has an unfinished job above backfill priority."""
    query = select(Job.id).filter_by(series_uid=series_uid).where(Job.state.in_(UNFINISHED_STATES))
    return session.scalar(query.where(Job.priority < Priority.BACKFILL).limit(1)) is not None


def get_job(session: Session, job_id: str) -> Job:
    """Return a job. Raises ``job_not_found`` if it does not exist."""
    if job := session.get(Job, job_id):
        return job
    raise BodyrangeError("job_not_found", "There is no such job. Use the id that POST /v1/jobs gave.")


def list_jobs(
    session: Session,
    states: Sequence[JobState],
    sources: Sequence[JobSource],
    limit: int,
    before: tuple[float, str] | None,
    *,
    unresolved: bool = False,
) -> Sequence[Job]:
    """Return a page of jobs, newest first.

    Args:
        session: A database session.
        states: The states to include; empty for all.
        sources: The sources to include; empty for all.
        limit: The page size.
        before: The ``(created_at, id)`` of the previous page's last job.
        unresolved: Whether to omit a job if a later one has labelled its series or its whole study.
    """
    query = select(Job).order_by(Job.created_at.desc(), Job.id.desc()).limit(limit)
    if states:
        query = query.where(Job.state.in_(states))
    if sources:
        query = query.where(Job.source.in_(sources))
    if unresolved:
        later = aliased(Job)
        has_same_target = (later.series_uid == Job.series_uid) | (
            later.series_uid.is_(None) & (later.study_uid == Job.study_uid)
        )
        is_done_later = later.state == "done", later.finished_at > Job.finished_at
        query = query.where(~exists().where(has_same_target, *is_done_later))
    if before:
        query = query.where(tuple_(Job.created_at, Job.id) < before)
    return session.scalars(query).all()


def get_job_labels(session: Session, job_id: str) -> list[Label]:
    """Return the labels in a job's result, in order."""
    query = select(JobLabel.label).filter_by(job_id=job_id).order_by(JobLabel.position)
    return list(session.scalars(query))


def list_due_jobs(session: Session, limit: int) -> list[tuple[str, Priority]]:
    """Return the ID and priority of up to ``limit`` due jobs, in the order in which they should run."""
    query = select(Job.id, Job.priority).where(Job.state == "queued", Job.not_before <= time.time())
    rows = session.execute(query.order_by(Job.priority, Job.not_before).limit(limit))
    return [(job_id, Priority(priority)) for job_id, priority in rows]


def get_job_if_still_claimed(session: Session, claimed: Job) -> Job | None:
    """Reload a claimed job. Returns None if it was cancelled or reassigned to another worker."""
    job = session.get(Job, claimed.id)
    return job if job and (job.state, job.worker) == ("running", claimed.worker) else None
