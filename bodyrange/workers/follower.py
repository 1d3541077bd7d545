"""Following a PACS: repeated backfills that label the series which are new there, or which have grown.

The poll covers the latest study dates. The slower sweep covers all older ones, and so finds imports and
additions to old studies. Of several processes, only the one that holds the lease does either.
"""

import logging
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import date, timedelta
from functools import partial
from itertools import batched
from typing import NamedTuple

from sqlalchemy import or_, select, update
from sqlalchemy.exc import SQLAlchemyError

from bodyrange.pacs import PacsClient
from bodyrange.pacs.caching import LockedTTLCache
from bodyrange.pacs.client import ListedStudy, StudyLister, StudyListing
from bodyrange.store import labels
from bodyrange.store.context import AppContext
from bodyrange.store.tables import FollowedStudy, FollowerState, Job, Origin, ReceivedSeries, RoutingTask
from bodyrange.workers.backfill import Backfill, BackfillOptions, BackfillProgress, ListedSeries, RunKind
from bodyrange.workers.batch_jobs import BatchJobSubmitter
from bodyrange.workers.runtime import run_periodically

log = logging.getLogger(__name__)

LEASE_S = 15.0
"""The time after which another process takes over from one that has died."""
_LEASE_RENEWALS = 5
"""The number of renewals within ``LEASE_S``."""
ATTEMPT_TTL_S = 3600
"""The time after which a series that could not be labelled is fetched again."""
_PARALLEL_JOBS = 2
_SWEEP_PAUSE_FACTOR = 10
_MAX_SWEEP_PAUSE_S = 24 * 3600
_MAX_REMEMBERED_SERIES = 100_000
_UIDS_PER_QUERY = 500
_STATE_ID = 1
_LOCK_KEY = "follower"


class _LeaseLostError(Exception):
    """Ends a run when the process is stopping, or when another process has taken over."""


class _Observation(NamedTuple):
    """An unlabelled series, since its instance count last changed."""

    study_uid: str
    instance_count: int
    unchanged_since: float
    checked_at: float


@contextmanager
def run_follower(context: AppContext) -> Iterator[None]:
    """Follow the PACS at intervals of ``pacs_poll_s``, for the duration of the block."""
    interval_s = context.settings.pacs_poll_s
    assert interval_s
    with ExitStack() as stack:
        follower = Follower(stack.enter_context(PacsClient(context.settings)), context)
        stack.callback(follower.release_lease)
        follower.renew_lease()
        stack.enter_context(run_periodically("PACS lease", follower.renew_lease, LEASE_S / _LEASE_RENEWALS))
        for name, task in (("PACS poll", follower.poll), ("PACS sweep", follower.sweep_if_due)):
            stack.enter_context(run_periodically(name, task, interval_s, join_timeout_s=2))
        stack.callback(follower.stop_event.set)
        yield


class Follower:
    """The state that successive polls and sweeps share. ``poll`` and ``sweep_if_due`` may run concurrently."""

    def __init__(self, pacs: PacsClient, context: AppContext) -> None:
        self.pacs, self.context, self._settings = pacs, context, context.settings
        self.stop_event = threading.Event()
        self.attempts = LockedTTLCache[int](_MAX_REMEMBERED_SERIES, ATTEMPT_TTL_S)
        """The instance count at a series' recent job, so that one without a result is not fetched in every poll."""
        self._observations: dict[str, _Observation] = {}
        self._holder, self._lease_deadline = uuid.uuid4().hex, 0.0
        # A lister learns the PACS's result limit, which takes extra searches.
        self.listers = {kind: StudyLister(pacs, BackfillOptions.page_size) for kind in ("poll", "sweep")}

    def renew_lease(self) -> None:
        """Extend this process's lease, or acquire it if it has expired."""
        deadline, now = time.monotonic() + LEASE_S, time.time()
        statement = (
            update(FollowerState)
            .where(or_(FollowerState.holder == self._holder, FollowerState.leased_until <= now))
            .values(holder=self._holder, leased_until=now + LEASE_S)
        )
        with self.context.database.write_session(_LOCK_KEY, durable=False) as session:
            is_holder = session.scalar(statement.returning(FollowerState.id)) is not None
        self._lease_deadline = deadline if is_holder else 0.0

    def release_lease(self) -> None:
        with suppress(SQLAlchemyError):  # The lease then expires.
            self._update_state(leased_until=0.0)

    def require_lease(self) -> None:
        if self.stop_event.is_set() or time.monotonic() > self._lease_deadline:
            raise _LeaseLostError

    def poll(self) -> None:
        """Check the recent studies, back to the last complete poll, and the series that were not yet stable."""
        started_at, today = time.monotonic(), date.today()
        with suppress(_LeaseLostError):
            self.require_lease()
            polled_day = date.fromordinal(self._load_state().polled_day or today.toordinal())
            first = min(polled_day, today) - timedelta(days=self._settings.pacs_poll_days)
            # A scanner in another time zone may already have tomorrow's date.
            run = _FollowerRun(self, "poll", "follow", first, today + timedelta(days=1))
            run.run(restart=True)
            self._update_state(polled_day=today.toordinal())
            unchecked = self._list_unchecked_series(started_at)
            run.check_studies({observation.study_uid for observation in unchecked.values()})
            for series_uid in self._list_unchecked_series(started_at):
                self._observations.pop(series_uid, None)

    def sweep_if_due(self) -> None:
        """Check the studies that are older than the poll's, resuming an unfinished sweep."""
        with suppress(_LeaseLostError):
            self.require_lease()
            state, started_at = self._load_state(), time.time()
            if state.swept_at and started_at < state.swept_at + self._get_sweep_pause_s(state):
                return
            last = date.today() - timedelta(days=self._settings.pacs_poll_days + 1)
            # The first sweep finds the existing archive, which routes must not take for new series.
            origin: Origin = "follow" if state.swept_at else "backfill"
            _FollowerRun(self, "sweep", origin, self._settings.pacs_sweep_from, last).run()
            self._update_state(swept_at=time.time(), sweep_duration_s=time.time() - started_at)

    def observe_series(self, series: ListedSeries, instance_count: int) -> bool:
        """Record the ``instance_count`` of an unlabelled series, and return whether the series is stable."""
        now, previous = time.monotonic(), self._observations.get(series.series_uid)
        since = previous.unchanged_since if previous and previous.instance_count == instance_count else now
        self._observations[series.series_uid] = _Observation(series.study_uid, instance_count, since, now)
        stable_s = self._settings.pacs_stable_s
        return now - since >= ((self._settings.pacs_poll_s or 0) if stable_s is None else stable_s)

    def _list_unchecked_series(self, since: float) -> dict[str, _Observation]:
        return {uid: item for uid, item in self._observations.copy().items() if item.checked_at < since}

    def _get_sweep_pause_s(self, state: FollowerState) -> float:
        longer_s = max(state.sweep_duration_s or 0, self._settings.pacs_poll_s or 0)
        return self._settings.pacs_sweep_s or min(_SWEEP_PAUSE_FACTOR * longer_s, _MAX_SWEEP_PAUSE_S)

    def _load_state(self) -> FollowerState:
        with self.context.database.read_session() as session:
            return session.get_one(FollowerState, _STATE_ID)

    def _update_state(self, **values: float) -> None:
        with self.context.database.write_session(_LOCK_KEY, durable=False) as session:
            session.execute(update(FollowerState).filter_by(holder=self._holder).values(**values))


class _FollowerRun(Backfill):
    """A backfill that skips unchanged studies, and leaves a series that may still be arriving for later."""

    def __init__(
        self, follower: Follower, kind: RunKind, origin: Origin, first: date | None, last: date
    ) -> None:
        context = follower.context
        modalities = frozenset(context.settings.pacs_follow_modalities)
        options = BackfillOptions(first, last, parallel=_PARALLEL_JOBS, kind=kind, modalities=modalities)
        super().__init__(follower.pacs, options, self._handle_progress, context)
        self._follower, self._waits_until_stable = follower, origin == "follow"
        self._submitted_counts: dict[str, int] = {}
        self._lister = follower.listers[kind]
        self._submitter = BatchJobSubmitter(
            context, context.settings.pacs_follow_per_minute, origin=origin, starts_workers=False
        )

    def check_studies(self, study_uids: set[str]) -> None:
        """Label the stable series of these studies, whatever their dates."""
        studies = {uid: ListedStudy(uid, "", None, "", self._options.modalities, None) for uid in study_uids}
        self._process_with_retries(partial(StudyListing, studies))

    def _handle_progress(self, _: BackfillProgress, error_message: str | None) -> None:
        self._follower.require_lease()
        if error_message:
            log.warning("PACS %s: %s", self._options.kind, error_message)

    def _sleep(self, duration_s: float) -> None:
        self._follower.stop_event.wait(duration_s)

    def _select_studies(self, listing: StudyListing) -> list[ListedStudy]:
        studies = super()._select_studies(listing)
        known_counts: dict[str, int] = {}
        with self._database.read_session() as session:
            for batch in batched((study.uid for study in studies), _UIDS_PER_QUERY, strict=False):
                statement = select(FollowedStudy.study_uid, FollowedStudy.instance_count)
                statement = statement.filter_by(modalities=self._options.modalities_text)
                known_counts |= dict(
                    session.execute(statement.where(FollowedStudy.study_uid.in_(batch))).all()
                )
        return [study for study in studies if study.instance_count != known_counts.get(study.uid, -1)]

    def _is_labelled(self, series: ListedSeries) -> bool:
        is_labelled = super()._is_labelled(series)
        is_unseen = self._follower.attempts.get(series.series_uid) is None
        if is_labelled and is_unseen and self._settings.routes and self._options.kind == "poll":
            self._route_if_just_pulled(series.series_uid)
            self._follower.attempts.put(series.series_uid, 0)
        return is_labelled

    def _route_if_just_pulled(self, series_uid: str) -> None:
        """Offer a new series to the routes if a client's request had it labelled before the poll found it."""
        with self._database.write_session(series_uid) as session:
            is_recent = time.time() < labels.get_label_row(session, series_uid).labelled_at + ATTEMPT_TTL_S
            if is_recent and session.get(ReceivedSeries, series_uid) is None:
                session.merge(RoutingTask(series_uid=series_uid, origin="follow"))

    def _is_ready(self, series: ListedSeries) -> bool:
        instance_count = series.instance_count or len(
            self._pacs.list_sop_uids(series.study_uid, series.series_uid, None)
        )
        if self._follower.attempts.get(series.series_uid) == instance_count:
            return False
        self._submitted_counts[series.series_uid] = instance_count
        return not self._waits_until_stable or self._follower.observe_series(series, instance_count)

    def _record_job(self, job: Job, visited_uids: set[str]) -> None:
        super()._record_job(job, visited_uids)
        self._follower.attempts.put(job.series_uid, self._submitted_counts.pop(job.series_uid or "", 0))

    def _finish_studies(self, studies: Sequence[ListedStudy]) -> None:
        if finished := [study for study in studies if study.instance_count]:
            with self._database.write_session(_LOCK_KEY, durable=False) as session:
                for study in finished:
                    session.merge(
                        FollowedStudy(
                            study_uid=study.uid,
                            instance_count=study.instance_count,
                            modalities=self._options.modalities_text,
                        )
                    )
