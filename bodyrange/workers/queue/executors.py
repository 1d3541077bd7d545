"""Job execution alongside an API: supervised worker processes or worker threads, and maintenance tasks."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from sqlalchemy.exc import SQLAlchemyError

from bodyrange.archive.publishing import upgrade_labels
from bodyrange.archive.recovery import reconcile_spool
from bodyrange.archive.retention import DeletionService
from bodyrange.errors import BodyrangeError
from bodyrange.settings import Settings
from bodyrange.store import jobs
from bodyrange.store.context import WORKER_LOST_ERROR, AppContext, WorkerRegistry
from bodyrange.store.traffic import FLUSH_INTERVAL_S
from bodyrange.workers.audit import SYSLOG_INTERVAL_S, delete_expired_audit_entries, export_audit_entries
from bodyrange.workers.queue.processes import WorkerLauncher, generate_worker_name, stop_children
from bodyrange.workers.runtime import run_periodically
lazy from bodyrange.workers.labelling_job import JobRunner
lazy from bodyrange.workers.queue.broker import Broker

log = logging.getLogger(__name__)

SUPERVISOR_INTERVAL_S = 0.25
_KILL_TIMEOUT_FACTOR = 1.5
"""In units of ``worker_silence_s``: an unresponsive worker loses its job first, and is killed later."""
MIN_RESTART_INTERVAL_S = 1.0
"""Prevents a tight restart loop when a worker fails at start-up."""
UPGRADE_STEP_S = 5
"""The time limit of one step of upgrading stored labels."""


@contextmanager
def supervise_workers(
    count: int, launcher: WorkerLauncher, registry: WorkerRegistry, settings: Settings
) -> Iterator[None]:
    """Keep ``count`` worker processes running until the block ends.

    On exit, running jobs have ``stop_timeout_s`` to finish, and are requeued otherwise.
    """
    supervisor = _Supervisor(count, launcher, registry, settings)
    thread = threading.Thread(target=supervisor.run, name="supervisor", daemon=True)
    thread.start()
    try:
        yield
    finally:
        supervisor.stopping.set()
        thread.join()


class _Supervisor:
    """Replaces dead and hung workers. A worker cannot enforce its own timeout inside native code."""

    def __init__(
        self, count: int, launcher: WorkerLauncher, registry: WorkerRegistry, settings: Settings
    ) -> None:
        self.stopping = threading.Event()
        self._count, self._launcher, self._registry, self._settings = count, launcher, registry, settings
        self._children = launcher.workers
        self._last_heartbeats: dict[str, float] = {}
        self._started_at = 0.0

    def run(self) -> None:
        while not self.stopping.is_set():
            delay_s = SUPERVISOR_INTERVAL_S
            try:
                self._start_missing()
                self._replace_dead()
                self._replace_hung()
            except Exception:
                log.exception("Supervision of the workers failed.")
                delay_s = 5
            self.stopping.wait(delay_s)
        stop_children(self._children.values(), self._settings.stop_timeout_s)
        for name in self._children:
            self._registry.unregister(name, None)

    def _start_missing(self) -> None:
        if time.monotonic() < self._started_at + MIN_RESTART_INTERVAL_S:
            return
        while len(self._children) < self._count:
            self._launcher.start_worker()
            self._started_at = time.monotonic()

    def _replace_dead(self) -> None:
        for name, child in list(self._children.items()):
            if child.poll() is not None:
                self._replace(name, f"ended with status {child.returncode}", WORKER_LOST_ERROR)

    def _replace_hung(self) -> None:
        settings = self._settings
        heartbeats = self._registry.read_heartbeats()
        self._last_heartbeats |= {
            name: heartbeats[name].timestamp for name in heartbeats.keys() & self._children.keys()
        }
        limit = f"{settings.job_timeout_s:g} s (BODYRANGE_JOB_TIMEOUT_S)"
        timeout_error = BodyrangeError(
            "timed_out", f"Every attempt exceeded {limit}. An input file may hang a decoder."
        )
        for name, job in self._registry.get_running_jobs().items():
            if name in self._children and time.time() - (job.started_at or 0) > settings.job_timeout_s:
                self._replace(name, "exceeded the job timeout", timeout_error)
        for name, heartbeat_at in list(self._last_heartbeats.items()):
            if time.time() - heartbeat_at > _KILL_TIMEOUT_FACTOR * settings.worker_silence_s:
                self._replace(name, "stopped sending heartbeats", timeout_error)

    def _replace(self, name: str, reason: str, error: BodyrangeError) -> None:
        log.warning("Worker %s %s. Starting another.", name, reason)
        child = self._children.pop(name)
        self._last_heartbeats.pop(name, None)
        child.kill()
        child.wait()
        self._registry.unregister(name, error)


@contextmanager
def run_worker_threads(count: int, context: AppContext) -> Iterator[None]:
    """Run jobs from the database on ``count`` threads, without Redis, until the block ends.

    On exit, running jobs have ``stop_timeout_s`` to finish, and are requeued otherwise.
    """
    stopping, load_lock = threading.Event(), threading.Lock()
    runners: dict[str, JobRunner] = {}

    def drain_queue(name: str) -> None:
        if name not in runners:
            # On this thread so that the API stays responsive; under a lock so that kernels compile once.
            with load_lock:
                runners[name] = JobRunner(name, context)
            if not stopping.is_set():
                heartbeats.enter_context(runners[name].send_heartbeats())
        while not stopping.is_set():
            with context.database.read_session() as session:
                due_jobs = jobs.list_due_jobs(session, 1)
            if not due_jobs:
                return
            runners[name].run(due_jobs[0][0])

    names = [generate_worker_name() for _ in range(count)]
    join_timeout_s = context.settings.stop_timeout_s / max(count, 1)
    with ExitStack() as heartbeats, ExitStack() as threads:
        for name in names:
            task = partial(drain_queue, name)
            threads.enter_context(
                run_periodically(
                    "worker", task, 0.25, wake_event=context.queue.submitted, join_timeout_s=join_timeout_s
                )
            )
        threads.callback(stopping.set)
        yield
    for name in names:
        context.worker_registry.unregister(name, None)


@contextmanager
def run_workers_and_maintenance(
    context: AppContext, launcher: WorkerLauncher | None = None, broker: Broker | None = None
) -> Iterator[None]:
    """Run the workers and the periodic maintenance tasks until the block ends.

    With ``launcher`` and ``broker``, jobs run in worker processes; otherwise on threads.
    """
    database, spool, settings = context.database, context.spool, context.settings
    registry, deletion = context.worker_registry, DeletionService(context)
    with ExitStack() as stack:
        if launcher and broker:
            stack.enter_context(supervise_workers(settings.workers, launcher, registry, settings))
            stack.enter_context(broker.run_dispatcher(database, context.queue))
        else:
            stack.enter_context(run_worker_threads(settings.workers, context))

        crashed = threading.Event()

        def check_workers() -> None:
            if registry.unregister_dead_workers():
                crashed.set()

        stack.enter_context(run_periodically("worker liveness", check_workers, 1))
        stack.enter_context(
            run_periodically("expiry", deletion.delete_expired, min(60, settings.upload_expiry_s / 4))
        )
        stack.enter_context(
            run_periodically("spool recovery", partial(reconcile_spool, context), 3600, wake_event=crashed)
        )
        stack.enter_context(run_periodically("traffic totals", context.traffic.flush, FLUSH_INTERVAL_S))
        if settings.audit_retention_s:
            expire = partial(delete_expired_audit_entries, context)
            stack.enter_context(
                run_periodically("audit retention", expire, min(60, settings.audit_retention_s))
            )
        if settings.audit_syslog_url:
            stack.enter_context(
                run_periodically("syslog", partial(export_audit_entries, context), SYSLOG_INTERVAL_S)
            )
        upgrade = partial(upgrade_labels, context, UPGRADE_STEP_S)
        if not upgrade():  # A small archive is upgraded before the first request.
            stack.enter_context(run_periodically("label upgrade", upgrade, 1))
        yield
    with suppress(SQLAlchemyError):
        context.traffic.flush()
    if spool.remove_abandoned():
        reconcile_spool(context)
