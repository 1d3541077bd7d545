"""The Redis broker, and the RQ worker loop that consumes from it.

Redis contains only the IDs of the next jobs, so it can be lost and refilled from the database.
"""

import logging
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import rq
from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry
from rq import Queue
from rq.serializers import JSONSerializer

from bodyrange.errors import BodyrangeError
from bodyrange.store import jobs
from bodyrange.store.database import Database
from bodyrange.store.jobs import JobQueue, JobWatchers
from bodyrange.store.tables import Priority
from bodyrange.workers.runtime import run_periodically
lazy from bodyrange.workers.labelling_job import JobRunner

log = logging.getLogger(__name__)

MAX_DISPATCHED_JOBS = 200
"""The maximum number of due jobs that are copied to Redis at a time."""
BROKER_POLL_INTERVAL_S = 0.25
"""The interval for dispatching jobs that other processes queued, and for reconnecting to Redis."""
JOB_FINISHED_CHANNEL = "bodyrange:ended"
"""The channel on which workers publish the IDs of finished jobs."""
_WORKER_TTL_S = 20
_SOCKET_TIMEOUT_S = 15
"""RQ blocks for the worker's TTL minus 15 s. With a shorter socket timeout, a popped job would be lost."""


class Broker:
    """A Redis connection with one RQ queue per job priority."""

    def __init__(self, url: str, timeout_s: float = 3) -> None:
        try:
            self.redis = Redis.from_url(
                url, socket_timeout=timeout_s, socket_connect_timeout=3, retry=Retry(NoBackoff(), 1)
            )
        except ValueError as error:
            raise BodyrangeError("bad_setting", f"BODYRANGE_REDIS_URL: {error}") from None
        self.queues = [
            Queue(f"bodyrange-{priority.name.lower()}", self.redis, serializer=JSONSerializer)
            for priority in Priority
        ]

    def is_reachable(self) -> bool:
        with suppress(RedisError):
            return bool(self.redis.ping())
        return False

    def publish_job_finished(self, job_id: str) -> None:
        """Notify the API processes that a job has finished. They poll if this message is lost."""
        with suppress(RedisError):
            self.redis.publish(JOB_FINISHED_CHANNEL, job_id)

    @contextmanager
    def run_dispatcher(self, database: Database, queue: JobQueue) -> Iterator[None]:
        """Copy due jobs to Redis and notify this process's job watchers, until the block ends."""
        with ExitStack() as stack:
            subscription = stack.enter_context(self.redis.pubsub(ignore_subscribe_messages=True))

            def receive_notification() -> None:
                try:
                    if not subscription.subscribed:
                        subscription.subscribe(JOB_FINISHED_CHANNEL)
                    if message := subscription.get_message(timeout=BROKER_POLL_INTERVAL_S):
                        queue.watchers.notify(message["data"].decode())
                except RedisError:
                    time.sleep(BROKER_POLL_INTERVAL_S)

            stack.enter_context(run_periodically("job notifications", receive_notification, 0))
            stack.enter_context(
                run_periodically(
                    "dispatch",
                    lambda: self._enqueue_due_jobs(database),
                    BROKER_POLL_INTERVAL_S,
                    wake_event=queue.submitted,
                )
            )
            yield

    def _enqueue_due_jobs(self, database: Database) -> None:
        with database.read_session() as session:
            due_jobs = jobs.list_due_jobs(session, MAX_DISPATCHED_JOBS)
        try:
            enqueued_ids = {
                priority: set(self.queues[priority].job_ids)
                for priority in {job_priority for _, job_priority in due_jobs}
            }
            for job_id, priority in due_jobs:
                if job_id not in enqueued_ids[priority]:
                    # The function name is a placeholder: JobIdMessage.perform uses only job_id.
                    self.queues[priority].enqueue_call(
                        "label", job_id=job_id, timeout=-1, result_ttl=0, failure_ttl=60
                    )
        except RedisError as error:
            raise BodyrangeError(
                "redis_unavailable", f"Redis is unreachable, so jobs stay queued: {error}"
            ) from None


class _RqWorker(rq.SimpleWorker):
    max_connection_wait_time = 1.0
    is_stopping = False

    def handle_warm_shutdown_request(self) -> None:
        self.is_stopping = True

    def subscribe(self) -> None:
        """Ignore RQ's command channel: the supervisor controls workers, and the thread would delay shutdown."""


def consume_jobs(runner: JobRunner, watchers: JobWatchers, redis_url: str) -> None:
    """Run jobs from the Redis at ``redis_url`` until SIGTERM, reconnecting without reloading the bank.

    A job's end is published as soon as ``watchers`` is notified, before ``runner`` has cleaned up.
    """
    broker = Broker(redis_url, _SOCKET_TIMEOUT_S)

    class JobIdMessage(rq.job.Job):
        def perform(self) -> None:
            """Use only the ID, so that write access to Redis does not allow running arbitrary code."""
            with watchers.watch(self.id, partial(broker.publish_job_finished, self.id)):
                runner.run(self.id)

    queues = [queue.name for queue in broker.queues]
    while True:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if not broker.is_reachable():
            log.info("A worker is waiting for Redis.")
            while not broker.is_reachable():
                time.sleep(BROKER_POLL_INTERVAL_S)
        with suppress(RedisError):
            worker = _RqWorker(
                queues,
                connection=broker.redis,
                serializer=JSONSerializer,
                job_class=JobIdMessage,
                worker_ttl=_WORKER_TTL_S,
            )
            try:
                worker.work(logging_level="CRITICAL")  # RQ would log every reconnection attempt.
            finally:
                if worker.is_stopping:
                    sys.exit()
        time.sleep(BROKER_POLL_INTERVAL_S)
