"""The per-process application context, and the registry of live workers."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from sqlalchemy import select

from bodyrange.errors import BodyrangeError
from bodyrange.settings import Settings
from bodyrange.store.database import Database, open_store
from bodyrange.store.jobs import JobQueue
from bodyrange.store.monitoring import FailureAuditor
from bodyrange.store.spool import Spool
from bodyrange.store.tables import Job
from bodyrange.store.traffic import TrafficRecorder

log = logging.getLogger(__name__)

WORKER_LOST_ERROR = BodyrangeError(
    "worker_lost", "The worker crashed or hung on every attempt. An input file may crash or hang a decoder."
)


class AppContext:
    """The database, spool, job queue, worker registry and settings. All threads of a process share one."""

    def __init__(self, database: Database, spool: Spool, settings: Settings) -> None:
        self.database, self.spool, self.settings = database, spool, settings
        self.queue = JobQueue(database, spool, settings)
        self.traffic, self.failure_auditor = TrafficRecorder(database), FailureAuditor(database)
        self.worker_registry = WorkerRegistry(database, spool, self.queue, settings.worker_silence_s)


@contextmanager
def open_context(settings: Settings) -> Iterator[AppContext]:
    """Open the store and yield its ``AppContext``."""
    with open_store(settings) as (database, spool):
        yield AppContext(database, spool, settings)


@dataclass(frozen=True)
class Heartbeat:
    """A worker's latest heartbeat."""

    process_name: str
    """The ``Spool.process_name`` of the worker's process."""
    timestamp: float


class WorkerRegistry:
    """The workers that are ready for jobs. A worker owns its job while it sends heartbeats.

    A heartbeat is the modification time of the empty file ``heartbeats/NAME@PROCESS`` in the data
    directory, so it needs neither a database lock nor free disk space.
    """

    def __init__(self, database: Database, spool: Spool, queue: JobQueue, heartbeat_timeout_s: float) -> None:
        self._database = database
        self._spool = spool
        self._queue = queue
        self._heartbeat_timeout_s = heartbeat_timeout_s
        self._directory = spool.root.parent / "heartbeats"
        self._directory.mkdir(mode=0o700, exist_ok=True)

    def record_heartbeat(self, name: str) -> None:
        (self._directory / f"{name}@{self._spool.process_name}").touch()

    def read_heartbeats(self) -> dict[str, Heartbeat]:
        """Return the latest heartbeat of each worker, by name."""
        heartbeats = {}
        for path in self._directory.glob("*@*"):
            name, _, process_name = path.name.rpartition("@")
            # Opening the file makes NFS query the server; a plain stat can be a minute out of date.
            with suppress(FileNotFoundError), path.open("rb") as file:
                heartbeats[name] = Heartbeat(process_name, os.fstat(file.fileno()).st_mtime)
        return heartbeats

    def list_live_workers(self) -> list[str]:
        """Return the names of the workers with a recent heartbeat, sorted."""
        return sorted(
            name for name, heartbeat in self.read_heartbeats().items() if self._is_recent(heartbeat)
        )

    def get_running_jobs(self) -> dict[str, Job]:
        """Return the running jobs by worker name."""
        with self._database.read_session() as session:
            return {str(job.worker): job for job in session.scalars(select(Job).filter_by(state="running"))}

    def unregister(self, name: str, error: BodyrangeError | None) -> None:
        """Remove a worker that has exited, and requeue its job.

        Args:
            name: The worker's name.
            error: The job's error if it has no attempts left. None after a clean shutdown, which does not
                count as an attempt.
        """
        if heartbeat := self.read_heartbeats().get(name):
            (self._directory / f"{name}@{heartbeat.process_name}").unlink(missing_ok=True)
        with self._database.write_session() as session:
            for job in session.scalars(select(Job).filter_by(state="running", worker=name)).all():
                if error is None:
                    job.attempts -= 1
                self._queue.retry(session, job, error or WORKER_LOST_ERROR)

    def unregister_dead_workers(self) -> bool:
        """Unregister the workers that have died or timed out, in case no supervisor does.

        Returns whether any process has died, and so may have left orphaned files.
        """
        dead_processes = self._spool.remove_abandoned()
        # Read the jobs first: a worker sends a heartbeat before it claims a job.
        running_jobs = self.get_running_jobs()
        heartbeats = self.read_heartbeats()
        live_workers = {
            name
            for name, heartbeat in heartbeats.items()
            if self._is_recent(heartbeat) and heartbeat.process_name not in dead_processes
        }
        for name in (running_jobs.keys() | heartbeats.keys()) - live_workers:
            log.warning("Worker %s has exited or stopped sending heartbeats.", name)
            self.unregister(name, WORKER_LOST_ERROR)
        return bool(dead_processes)

    def _is_recent(self, heartbeat: Heartbeat) -> bool:
        return heartbeat.timestamp > time.time() - self._heartbeat_timeout_s
