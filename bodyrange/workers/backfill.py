"""Backfill: label the unlabelled CT or MR series in the PACS, from the latest study date backwards.

Each run writes its status to a file in the data directory, from which the service reports it.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field
from sqlalchemy import delete

from bodyrange.errors import BodyrangeError, PacsError, PacsOutageError, QueueFullError
from bodyrange.io.dicom_json import JsonAttributes, get_json_value
from bodyrange.modalities import Modality
from bodyrange.pacs import PacsClient, ResultsTruncatedError
from bodyrange.pacs.client import ListedStudy, StudyLister, StudyListing
from bodyrange.pacs.connection import RateLimitedError
from bodyrange.pacs.query_levels import SERIES_INSTANCE_COUNT_TAG, get_reported_count
from bodyrange.store import labels
from bodyrange.store.context import AppContext
from bodyrange.store.tables import BackfillCheckpoint, Job
from bodyrange.workers.batch_jobs import BatchJobSubmitter, format_job_failure, get_outage_error

BackfillState = Literal["running", "stopped", "failed", "done"]
RunKind = Literal["backfill", "poll", "sweep"]

_STATUS_DIRECTORY = "backfills"
_STATUS_TIMEOUT = timedelta(minutes=5)
"""A run whose status is older than this is assumed to have been killed."""
EARLIEST_STUDY_DATE = date(1900, 1, 1)
MIN_STUDIES_PER_RANGE = 50
"""After a date range with fewer studies the range doubles, so that empty years take few queries."""
MAX_STUDIES_PER_RANGE = 200
MAX_RANGE_DAYS = 2048
_RANGE_SHRINK_FACTOR = 8
"""A date range with too many studies is divided by this factor and queried again."""
OUTAGE_TIMEOUT_S = 600
"""How long to retry while the PACS is unavailable."""
STATUS_SAVE_INTERVAL_S = 2
_TRUNCATED_MESSAGE = "The PACS does not list all {}. Raise its limit on matches, and run the backfill again."


class Run(BaseModel):
    """The status of a backfill."""

    kind: RunKind = Field("backfill", description="`poll` and `sweep` are the runs that follow the PACS.")
    first: date | None = Field(description="The earliest study date (`--from`).")
    last: date | None = Field(description="The latest study date (`--to`).")
    state: BackfillState = Field(
        description="A `stopped` or `failed` backfill resumes when the command is run again."
    )
    day: date | None = Field(
        description="The latest unfinished day; null while processing the studies without a date."
    )
    labelled: int
    known: int = Field(description="The number of series that were already labelled.")
    failed: int
    error: str | None = Field(description="The latest error message.")
    started_at: datetime
    updated_at: datetime


def save_backfill_status(data_dir: Path, run: Run) -> None:
    """Write the status file of ``run`` atomically."""
    name = f"{run.first}_{run.last}" if run.kind == "backfill" else run.kind
    path = data_dir / _STATUS_DIRECTORY / f"{name}.json"
    with suppress(OSError):  # A full disk must not stop labelling.
        path.parent.mkdir(mode=0o700, exist_ok=True)
        (temp_path := path.with_suffix(".draft")).write_text(run.model_dump_json())
        temp_path.replace(path)


def list_backfill_runs(data_dir: Path) -> list[Run]:
    """Return the status of the latest run for each date range, newest first."""
    runs = []
    for path in (data_dir / _STATUS_DIRECTORY).glob("*.json"):
        with suppress(OSError, ValueError):
            runs.append(run := Run.model_validate_json(path.read_text()))
            if run.state == "running" and datetime.now(UTC) - run.updated_at > _STATUS_TIMEOUT:
                run.state = "stopped"
    return sorted(runs, key=lambda run: run.started_at, reverse=True)


@dataclass
class BackfillProgress:
    """The progress of a backfill run."""

    day: date | None
    """The latest unfinished day; None while processing studies without a plausible date."""
    series: Counter[str] = field(default_factory=Counter)
    """The number of series in this run by outcome: ``labelled``, ``known`` (already labelled), ``failed``."""


@dataclass(frozen=True)
class BackfillOptions:
    """The inclusive study date range, job rate limit, job concurrency and query page size of a backfill."""

    first: date | None = None
    last: date | None = None
    per_minute: float | None = None
    parallel: int = 4
    page_size: int = 500
    kind: RunKind = "backfill"
    modalities: frozenset[Modality] = frozenset({"CT"})

    @property
    def modalities_text(self) -> str:
        return ",".join(sorted(self.modalities))

    @property
    def checkpoint_name(self) -> str:
        name = f"{self.first or ''}..{self.last or ''}" if self.kind == "backfill" else self.kind
        return name if self.modalities == {"CT"} else f"{name} {self.modalities_text}"

    @property
    def includes_undated_studies(self) -> bool:
        return self.first is None and (self.last is None or self.kind == "sweep")


class ListedSeries(NamedTuple):
    """A series in the PACS. ``instance_count`` is None if the PACS does not report it."""

    study_uid: str
    series_uid: str
    instance_count: int | None


class Backfill:
    """One backfill run. It stores a checkpoint in the database after each date range.

    ``workers.follower`` overrides ``_select_studies``, ``_is_ready``, ``_record_job``, ``_finish_studies``
    and ``_sleep``.

    Args:
        pacs: The PACS to query.
        options: The date range and limits.
        on_progress: Called with the progress and, after a failure, its message.
        context: The application context.
    """

    def __init__(
        self,
        pacs: PacsClient,
        options: BackfillOptions,
        on_progress: Callable[[BackfillProgress, str | None], None],
        context: AppContext,
    ) -> None:
        self._pacs, self._options, self._on_progress = pacs, options, on_progress
        self._database, self._settings = context.database, context.settings
        self._submitter = BatchJobSubmitter(context, options.per_minute)
        self._checkpoint_name = options.checkpoint_name
        self._started_at, self._next_save_at = datetime.now(UTC), 0.0
        self._last_error: str | None = None
        self._lister = StudyLister(pacs, options.page_size)
        self._interrupted_uids: set[str | None] = set()
        """The series and studies whose request has failed once like an outage."""
        self._unfinished_study_uids: set[str | None] = set()
        self._has_pacs_responded = False
        self._outage_started_at: float | None = None
        self.progress = BackfillProgress(options.last or date.today())

    def run(self, *, restart: bool = False) -> BackfillProgress:
        """Run to completion, resuming from the checkpoint unless ``restart`` is set."""
        day, range_days = (self._options.last or date.today()).toordinal(), 1
        first = (self._options.first or EARLIEST_STUDY_DATE).toordinal()
        with self._database.read_session() as session:
            if not restart and (checkpoint := session.get(BackfillCheckpoint, self._checkpoint_name)):
                day = checkpoint.next_day
        state: BackfillState = "stopped"
        try:
            while day >= first:
                self.progress.day, start = date.fromordinal(day), max(first, day - range_days + 1)
                study_count = self._process_with_retries(
                    partial(
                        self._lister.list_date_range,
                        date.fromordinal(start),
                        self.progress.day,
                        MAX_STUDIES_PER_RANGE,
                    )
                )
                if study_count is None:  # Too many studies for the PACS to list, or for one checkpoint.
                    range_days = max(1, min(range_days, day - start + 1) // _RANGE_SHRINK_FACTOR)
                    continue
                day = start - 1
                if study_count < MIN_STUDIES_PER_RANGE:
                    range_days = min(range_days * 2, MAX_RANGE_DAYS)
                with self._database.write_session() as session:
                    session.merge(BackfillCheckpoint(name=self._checkpoint_name, next_day=day))
            if self._options.includes_undated_studies:
                self.progress.day = None
                self._process_with_retries(self._list_undated_studies)
            state = "done"
        except BodyrangeError as error:
            state, self._last_error = "failed", error.message
            raise
        finally:
            self._submitter.close()
            self._save_status(state)
        with self._database.write_session() as session:
            session.execute(delete(BackfillCheckpoint).filter_by(name=self._checkpoint_name))
        return self.progress

    def _list_undated_studies(self) -> StudyListing:
        listing = self._lister.list_all()
        listing.studies = {
            uid: study for uid, study in listing.studies.items() if not _is_in_date_range(study.date)
        }
        return listing

    def _process_with_retries(self, list_studies: Callable[[], StudyListing | None]) -> int | None:
        """Label the studies from ``list_studies``, listing them again after an outage.

        Returns the number of studies, or None if ``list_studies`` does.
        """
        visited_uids: set[str] = set()
        while True:
            self._report_progress(None)
            try:
                listing = list_studies()
                self._has_pacs_responded = True
                return self._label_studies(listing, visited_uids) if listing else None
            except (PacsOutageError, QueueFullError) as error:
                self._submitter.discard_pending()
                self._outage_started_at = self._outage_started_at or time.monotonic()
                is_within_timeout = time.monotonic() < self._outage_started_at + OUTAGE_TIMEOUT_S
                # A failure of the first query suggests a wrong setting.
                if not (is_within_timeout and self._has_pacs_responded):
                    raise
                self._report_progress(f"{error} Retrying.")
                retry_after_s = error.retry_after_s if isinstance(error, RateLimitedError) else 0
                self._sleep(max(self._settings.retry_s, retry_after_s))

    def _sleep(self, duration_s: float) -> None:
        time.sleep(duration_s)

    def _label_studies(self, listing: StudyListing, visited_uids: set[str]) -> int:
        studies = self._select_studies(listing)
        for study in studies:
            for series in self._list_series(study, visited_uids):
                if series.series_uid in visited_uids:
                    continue
                if self._is_labelled(series):
                    self._record_outcome(series.series_uid, "known", visited_uids)
                elif self._is_ready(series):
                    self._wait_for_jobs(self._options.parallel - 1, visited_uids)
                    self._submitter.submit("pull", study.uid, series.series_uid)
                else:
                    self._unfinished_study_uids.add(study.uid)
        self._wait_for_jobs(0, visited_uids)
        self._finish_studies([study for study in studies if study.uid not in self._unfinished_study_uids])
        self._outage_started_at = None
        if listing.is_truncated:
            message = _TRUNCATED_MESSAGE.format(f"studies of {self.progress.day or 'no date'}")
            self._record_outcome("", "failed", visited_uids, message)
        return len(listing.studies)

    def _select_studies(self, listing: StudyListing) -> list[ListedStudy]:
        """Return the studies whose series must be listed."""
        # Filter here: with a ModalitiesInStudy matching key, Orthanc 1.10 returns only the first page.
        return [study for study in listing.studies.values() if study.modalities & self._options.modalities]

    def _is_ready(self, series: ListedSeries) -> bool:
        """Return whether to label the unlabelled ``series`` now."""
        return True

    def _finish_studies(self, studies: Sequence[ListedStudy]) -> None:
        """Called with the ``studies`` of which no series has failed or was not ready."""

    def _list_series(self, study: ListedStudy, visited_uids: set[str]) -> list[ListedSeries]:
        self._report_progress(None)
        study_uid = study.uid
        rows: list[JsonAttributes] = []
        try:
            for modality in sorted(study.modalities & self._options.modalities):
                query = {"Modality": modality, "includefield": SERIES_INSTANCE_COUNT_TAG}
                rows.extend(self._pacs.search("series", query, study_uid, page_size=self._options.page_size))
        except PacsError as error:
            if isinstance(error, ResultsTruncatedError):
                message = _TRUNCATED_MESSAGE.format(f"series of study {study_uid}")
            else:
                self._raise_first_outage(error, study_uid)
                message = f"Study {study_uid}: {error.message}"
            self._unfinished_study_uids.add(study_uid)
            if study_uid not in visited_uids:
                self._record_outcome(study_uid, "failed", visited_uids, message)
        return [
            ListedSeries(study_uid, get_json_value(row, "SeriesInstanceUID"), get_reported_count(row))
            for row in rows
        ]

    def _is_labelled(self, series: ListedSeries) -> bool:
        """Return whether the series has a label for all its instances. An upload's label does not count."""
        with self._database.read_session() as session:
            current = labels.get_current_label(session, series.series_uid)
        if current is None or current.source == "upload":
            return False
        if series.instance_count is None:
            return current.contains_all(self._pacs.list_sop_uids(series.study_uid, series.series_uid, None))
        return len(current.instances) >= series.instance_count

    def _wait_for_jobs(self, max_pending: int, visited_uids: set[str]) -> None:
        """Wait until at most ``max_pending`` submitted jobs are unfinished."""
        for job in self._submitter.iter_finished(max_pending, on_poll=partial(self._report_progress, None)):
            self._raise_first_outage(get_outage_error(job), job.series_uid)
            self._outage_started_at = None
            self._record_job(job, visited_uids)

    def _raise_first_outage(self, error: PacsError | None, uid: str | None) -> None:
        """Raise ``error`` if it is the first outage of the series or study ``uid``.

        On a second failure the PACS has just responded to a query, so that series or study is the cause.
        """
        if isinstance(error, PacsOutageError) and uid not in self._interrupted_uids:
            self._interrupted_uids.add(uid)
            raise error

    def _record_job(self, job: Job, visited_uids: set[str]) -> None:
        if error_message := format_job_failure(job):
            self._unfinished_study_uids.add(job.study_uid)
        self._record_outcome(
            job.series_uid or "", "failed" if error_message else "labelled", visited_uids, error_message
        )

    def _record_outcome(
        self, series_uid: str, outcome: str, visited_uids: set[str], error_message: str | None = None
    ) -> None:
        visited_uids.add(series_uid)
        self.progress.series[outcome] += 1
        self._report_progress(error_message)

    def _report_progress(self, error_message: str | None) -> None:
        self._on_progress(self.progress, error_message)
        self._last_error = error_message or self._last_error
        if error_message or time.monotonic() > self._next_save_at:
            self._save_status("running")

    def _save_status(self, state: BackfillState) -> None:
        self._next_save_at, series = time.monotonic() + STATUS_SAVE_INTERVAL_S, self.progress.series
        run = Run(
            kind=self._options.kind,
            first=self._options.first,
            last=self._options.last,
            state=state,
            day=self.progress.day,
            labelled=series["labelled"],
            known=series["known"],
            failed=series["failed"],
            error=self._last_error,
            started_at=self._started_at,
            updated_at=datetime.now(UTC),
        )
        save_backfill_status(self._settings.data_dir, run)


def _is_in_date_range(study_date: str) -> bool:
    """Return whether the queries by date cover this date. Anonymizers clear dates or shift them by centuries."""
    return f"{EARLIEST_STUDY_DATE:%Y%m%d}" <= study_date <= f"{date.today():%Y%m%d}"
