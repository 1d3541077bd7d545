"""Execution of one labelling job: claim it, load and label its series, and commit the results.

``JobRunner`` belongs to a worker and ensures that each claimed job finishes. ``JobAttempt`` does the
work of one attempt.
"""

import gc
import importlib
import logging
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from bodyrange.archive import ownership, publishing
from bodyrange.archive.ingest import register_upload
from bodyrange.archive.instance_files import InstanceUids
from bodyrange.archive.site_bank import get_current_bank
from bodyrange.errors import BodyrangeError, DatabaseUnavailableError, PacsError
from bodyrange.io import DiscoveryResult, InputFile, Series, SkippedFile, find_series
from bodyrange.io.patient_key import compute_patient_key, includes_patient
from bodyrange.label_warnings import LabelWarning
from bodyrange.labels import selection
from bodyrange.labels.frame_of_reference import (
    FrameMember,
    compute_dependent_span,
    get_frame_uid,
    locate_by_frame,
)
from bodyrange.labels.pipeline import label_series
from bodyrange.labels.preview import PreviewViews
from bodyrange.labels.schema import Label
from bodyrange.models import wrists
from bodyrange.models.localization.bank import Bank
from bodyrange.models.wrists import WristDetector
from bodyrange.store import instances, jobs, labels
from bodyrange.store.context import AppContext
from bodyrange.store.monitoring import increment_counters, is_deleted_since, record_audit_entry
from bodyrange.store.spool import Spool
from bodyrange.store.storage_errors import to_expected_error
from bodyrange.store.tables import (
    Job,
    JobLabel,
    JobSource,
    Origin,
    Priority,
    ReceivedSeries,
    RoutingTask,
    StoredInstance,
)
from bodyrange.workers.runtime import run_periodically
from bodyrange.workers.upload_storage import UploadPersister
from bodyrange.workers.warmup import warm_up_kernels

# Slow to import, and many sites have no PACS configured.
lazy from bodyrange.pacs import PacsClient
lazy from bodyrange.pacs.series_loader import load_pacs_series

log = logging.getLogger(__name__)

_UID_CONFLICT_WARNING = LabelWarning(
    "clash", "Different data exists under this series' UIDs, so this label is stored for only this job."
)
_INTERNAL_ERROR = BodyrangeError(
    "internal_error", "The job failed because of a bug in bodyrange. The worker's log has the traceback."
)


@dataclass(frozen=True)
class SeriesResult:
    """A job's result for one series."""

    series_uid: str
    source: JobSource
    """The origin of the pixel data. It remains ``upload`` when an upload is relabelled from the store."""
    new_label: labels.NewLabel
    files: list[tuple[InputFile, InstanceUids]]
    """The uploaded instances to store."""


@dataclass(frozen=True)
class _JobInput:
    """The series that a job found at its source."""

    discovery: DiscoveryResult
    source: JobSource
    sop_uids: Sequence[str] = ()
    """All instances of the requested series. Its label must also list those that were skipped."""
    persister: UploadPersister | None = None
    """Set for an upload whose instances are to be stored."""


class JobRunner:
    """Runs jobs as the worker ``name``.

    The constructor loads the bank and compiles the default kernels, so that no job has to.
    """

    def __init__(self, name: str, context: AppContext) -> None:
        self._name, self._context, settings = name, context, context.settings
        path = settings.wrist_detector
        self._detector = wrists.WristDetector.load(path) if path else None
        warm_up_kernels(get_current_bank(context.database, settings.bank))
        if settings.wrists:
            wrists.warm_up_wrist_kernels()
        if settings.pacs_url:
            importlib.import_module("bodyrange.pacs.series_loader")  # Now, rather than during the first job.
        gc.freeze()

    def send_heartbeats(self) -> AbstractContextManager[None]:
        """Send five heartbeats per ``worker_silence_s`` until the block ends."""
        send_heartbeat = partial(self._context.worker_registry.record_heartbeat, self._name)
        send_heartbeat()
        log.info("Worker %s is ready.", self._name)
        return run_periodically("heartbeat", send_heartbeat, self._context.settings.worker_silence_s / 5)

    def run(self, job_id: str) -> None:
        """Claim and run a job. Does nothing if the job cannot be claimed."""
        if (job := self._context.queue.claim(job_id, self._name)) is None:
            return
        start, attempt = time.monotonic(), None
        try:
            bank = get_current_bank(self._context.database, self._context.settings.bank)
            attempt = JobAttempt(job, bank, self._detector, self._context)
            attempt.run()
            log.info("Job %s took %.2f s.", job.id, time.monotonic() - start)
        except Exception as error:
            self._handle_failure(job, attempt, error)

    def _handle_failure(self, claimed: Job, attempt: JobAttempt | None, cause: Exception) -> None:
        """Fail the job, or requeue it if the database was unavailable."""
        error = to_expected_error(cause) or _INTERNAL_ERROR
        if isinstance(cause, MemoryError):
            error = BodyrangeError("out_of_memory", "The worker has too little memory for this job.")
        while True:
            try:
                with self._context.database.write_session() as session:
                    if (job := jobs.get_job_if_still_claimed(session, claimed)) is None:
                        return
                    if attempt:
                        attempt.record_skipped(job)
                    if isinstance(error, DatabaseUnavailableError):
                        self._context.queue.retry(session, job, error)
                    else:
                        self._context.queue.finish(session, job, "failed", error)
                log.warning(
                    "Job %s failed: %s.",
                    job.id,
                    error.code,
                    exc_info=cause if error is _INTERNAL_ERROR else None,
                )
                return
            # Retry indefinitely: no other process finishes the job of a live worker.
            except SQLAlchemyError:
                time.sleep(1)


class JobAttempt:
    """One attempt at a claimed job."""

    def __init__(self, job: Job, bank: Bank, detector: WristDetector | None, context: AppContext) -> None:
        self._job, self._bank, self._detector, self._context = job, bank, detector, context
        self._limits = context.settings.limits
        self._should_persist = job.keep and job.method == "default"
        """If false, the labels are stored only as the job's result."""
        self._skipped: list[SkippedFile] = []
        self._stage_seconds = defaultdict(float, queued=max(0.0, time.time() - job.not_before))

    def run(self) -> None:
        """Label the job's series, and commit all results in one transaction.

        Raises:
            BodyrangeError: No series could be labelled, or the PACS failed.
        """
        finders = {"upload": self._find_uploaded, "stored": self._find_stored, "pull": self._find_in_pacs}
        with ExitStack() as exit_stack:
            with self._time_stage("find"):
                job_input = finders[self._job.source](exit_stack)
            self._skipped += job_input.discovery.skipped
            results = self._process_all_series(job_input)
            lock_keys = {self._job.series_uid or self._job.id, *(result.series_uid for result in results)}
            # Series of one frame of reference locate each other, so their jobs must not commit concurrently.
            lock_keys.update(filter(None, (result.new_label.frame_uid for result in results)))
            with self._context.database.write_session(*lock_keys) as session:
                if job := jobs.get_job_if_still_claimed(session, self._job):
                    self._save_results(session, job, results)
        if job_input.persister:
            with self._context.database.read_session() as session:
                self._context.spool.evict_from_page_cache(
                    instances.get_upload_file_names(session, self._job.id)
                )

    def record_skipped(self, job: Job) -> None:
        """Copy the list of skipped files to ``job``."""
        job.skipped = [
            {"file": skipped.file, "reason": skipped.reason, "code": skipped.code}
            for skipped in self._skipped
        ]
        job.identifiers_stored_at = time.time() if job.skipped else None

    def _find_uploaded(self, exit_stack: ExitStack) -> _JobInput:
        spool, uploads = self._context.spool, self._context.queue.list_uploaded_files(self._job)
        temp_directory, persister = exit_stack.enter_context(spool.create_temp_directory()), None
        if self._should_persist:
            persister = exit_stack.enter_context(
                closing(UploadPersister(spool, temp_directory, self._limits))
            )
            persister.prefetch(uploads)
        return _JobInput(
            find_series(uploads, self._limits, temp_directory=temp_directory), "upload", persister=persister
        )

    def _find_stored(self, _: ExitStack) -> _JobInput:
        stored_instances = self._get_stored_instances()
        discovery = find_series(
            [instances.get_instance_file(self._context.spool, row) for row in stored_instances], self._limits
        )
        is_upload = stored_instances and all(row.upload for row in stored_instances)
        return _JobInput(
            discovery, "upload" if is_upload else "stored", [row.sop_uid for row in stored_instances]
        )

    def _find_in_pacs(self, exit_stack: ExitStack) -> _JobInput:
        job, spool = self._job, self._context.spool
        received = [
            instances.get_instance_file(spool, row) for row in self._get_stored_instances() if not row.upload
        ]
        pacs = exit_stack.enter_context(
            PacsClient(self._context.settings, exit_stack.enter_context(spool.create_temp_directory()))
        )
        discovery = load_pacs_series(pacs, job.study_uid, job.series_uid, self._limits, received)
        return _JobInput(
            discovery, "pull", [skipped.file for skipped in discovery.skipped] if job.series_uid else []
        )

    def _get_stored_instances(self) -> Sequence[StoredInstance]:
        with self._context.database.read_session() as session:
            return (
                instances.get_stored_instances(session, self._job.series_uid) if self._job.series_uid else []
            )

    def _process_all_series(self, job_input: _JobInput) -> list[SeriesResult]:
        results, errors = [], []
        for series in job_input.discovery.require_series():
            try:
                results.append(self._process_series(series, job_input))
            except PacsError:
                raise  # A result that lacks a series would appear complete.
            except BodyrangeError as error:
                errors.append(error)
                self._skipped.append(
                    SkippedFile(series.series_uid or series.source, error.message, error.code)
                )
        if not results:
            raise errors[0]
        return results

    def _process_series(self, series: Series, job_input: _JobInput) -> SeriesResult:
        series_uid = series.series_uid or f"2.25.{uuid.uuid4().int}"
        if not (job_input.persister and any(instance.sop_uid for instance in series.instances)):
            return SeriesResult(
                series_uid, job_input.source, self._label_series(series, series_uid, job_input), []
            )
        persist_future = job_input.persister.persist(series, series_uid)
        new_label = self._label_series(
            job_input.persister.with_shared_inflation(series), series_uid, job_input
        )
        with self._time_stage("keep"):
            persisted = persist_future.result()
        self._skipped += persisted.skipped
        if persisted.error:
            warning = LabelWarning(
                "not_kept", f"The series' instances are not kept for retrieval. {persisted.error}"
            )
            new_label = replace(new_label, label=new_label.label.with_warning(warning))
        return SeriesResult(series_uid, job_input.source, new_label, persisted.files)

    def _label_series(self, series: Series, series_uid: str, job_input: _JobInput) -> labels.NewLabel:
        job = self._job
        with self._time_stage("label"):
            labelled = label_series(
                series.with_modality(job.modality),
                self._bank,
                method=job.method,
                wrists=job.wrists,
                wrist_detector=self._detector,
            )
        with self._time_stage("preview"):
            views = PreviewViews.from_result(labelled) if self._should_persist else None
        histograms = labelled.stack.to_bytes() if labelled.stack and self._should_persist else None
        label = labelled.label.model_copy(update={"series_uid": series_uid, "source": None})
        if label.series.file_name:  # A label has no source here, so the directory tells equal names apart.
            path = series.instances[0].file.name.removeprefix("upload/")
            label = label.model_copy(update={"series": label.series.model_copy(update={"file_name": path})})
        unread_sop_uids = list(job_input.sop_uids) if len(job_input.discovery.series) == 1 else []
        if job.source == "pull":
            unread_sop_uids += series.damage
        positions = _get_frame_positions(series, label, unread_sop_uids)
        return labels.NewLabel(
            label,
            positions,
            histograms,
            views.to_bytes() if views else None,
            series.patient,
            series.metadata.study_datetime,
            get_frame_uid(series),
            compute_dependent_span(series, label),
        )

    def _save_results(self, session: Session, job: Job, results: list[SeriesResult]) -> None:
        with self._time_stage("save"):
            uid_counts = Counter(result.series_uid for result in results)
            # Dependent series come last, so that the job's result includes their location.
            for position, result in sorted(
                enumerate(results), key=lambda item: bool(item[1].new_label.dependent_span_mm)
            ):
                series_uid = result.series_uid
                if is_deleted_since(session, series_uid, job.created_at):
                    self._skipped.append(SkippedFile(series_uid, "The series was deleted during the job."))
                    continue
                if job.principal:
                    record_audit_entry(
                        session, job.principal, job.source, series_uid, job.id, address=job.address
                    )
                if self._should_persist:
                    label = publish_result(
                        session, job, result, self._context, is_unique=uid_counts[series_uid] == 1
                    )
                else:
                    label = _locate_within_job(result.new_label, results)
                session.add(JobLabel(job_id=job.id, position=position, series_uid=series_uid, label=label))
                increment_counters(session, "label", {label.status: 0})
        self.record_skipped(job)
        has_file_name = any(warning.file for result in results for warning in result.new_label.label.warnings)
        if job.source == "upload" or has_file_name:
            job.identifiers_stored_at = time.time()
        increment_counters(session, "stage", self._stage_seconds)
        self._context.queue.finish(session, job, "done")

    @contextmanager
    def _time_stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._stage_seconds[name] += time.perf_counter() - start


def _locate_within_job(new_label: labels.NewLabel, results: Sequence[SeriesResult]) -> Label:
    """Locate a label that is not stored by the job's other series in its frame of reference."""

    def build_member(item: labels.NewLabel) -> FrameMember:
        return FrameMember(item.label, compute_patient_key(item.patient), item.dependent_span_mm)

    if not (new_label.frame_uid and new_label.dependent_span_mm):
        return new_label.label
    peers = [result.new_label for result in results if result.new_label.frame_uid == new_label.frame_uid]
    return locate_by_frame(build_member(new_label), list(map(build_member, peers)))


def _get_frame_positions(
    series: Series, label: Label, unread_sop_uids: Iterable[str]
) -> dict[str, list[float]]:
    """Return z of each frame by SOP Instance UID. The lists of ``unread_sop_uids`` are empty."""
    positions: dict[str, list[float]] = {sop_uid: [] for sop_uid in unread_sop_uids}
    for instance, z_mm in zip(
        series.instances, selection.compute_frame_positions(series, label), strict=True
    ):
        if instance.sop_uid:
            positions.setdefault(instance.sop_uid, []).extend(z_mm)
    return positions


def publish_result(
    session: Session, job: Job, result: SeriesResult, context: AppContext, *, is_unique: bool
) -> Label:
    """Publish ``result`` as its series' label, unless the series UID belongs to other data.

    Args:
        session: A write session.
        job: The job that computed the result.
        result: The result for one series.
        context: The application context.
        is_unique: False if the job found several patients under the series UID.

    Returns:
        The label for the job's response, with a warning if there is a UID conflict.
    """
    label, series_uid, settings = result.new_label.label, result.series_uid, context.settings
    needs_routing = settings.routes and job.source != "stored" and _is_new_series(session, job, series_uid)
    if result.source == "upload":
        if not (is_unique and _accept_upload(session, job, result, context)):
            is_copy = _matches_existing_series(session, result)
            return label if is_copy else label.with_warning(_UID_CONFLICT_WARNING)
    elif not _try_claim_series_uid(session, context.spool, result, is_unique=is_unique):
        return label.with_warning(_UID_CONFLICT_WARNING)
    label = publishing.save_label(session, result.new_label, result.source, settings)
    if needs_routing:
        session.merge(RoutingTask(series_uid=series_uid, origin=_get_origin(job)))
    return label


def _is_new_series(session: Session, job: Job, series_uid: str) -> bool:
    """Return whether the series has been neither received nor pulled before, or has grown in a followed PACS."""
    existing = labels.find_label_row(session, series_uid)
    return session.get(ReceivedSeries, series_uid) is None and (
        existing is None or existing.source == "upload" or job.origin == "follow"
    )


def _accept_upload(session: Session, job: Job, result: SeriesResult, context: AppContext) -> bool:
    """Store an upload's instances if it may use its series UID, and return whether it may."""
    if not ownership.can_accept_upload(
        session, result.new_label.label, compute_patient_key(result.new_label.patient)
    ):
        return False
    is_damaged = publishing.is_more_damaged(
        result.new_label.label, labels.find_label_row(session, result.series_uid)
    )
    return not result.files or register_upload(
        session, context.spool, job.id, result.files, context.settings, replaces=not is_damaged
    )


def _try_claim_series_uid(session: Session, spool: Spool, result: SeriesResult, *, is_unique: bool) -> bool:
    """Return whether a received or pulled series belongs to the owner of its UID.

    If the PACS has exactly one patient under the UID, ownership is transferred to that patient.
    """
    claimant = ownership.SeriesOwner(
        compute_patient_key(result.new_label.patient), result.new_label.label.study_uid
    )
    owner = ownership.find_owner(session, result.series_uid)
    if result.source == "stored":
        return owner is None or owner.matches(claimant)
    if owner and owner.matches(claimant):
        return True
    if not is_unique or (owner and ownership.has_unforwarded_instances(session, owner.study_uid)):
        return False
    if (
        owner is None
        and ownership.has_conflict(session, result.series_uid)
        and ownership.is_foreign_study(session, claimant)
    ):
        return False  # The PACS has the series only because this gateway forwarded it.
    ownership.discard_upload(session, spool, result.series_uid)
    ownership.assign_owner(session, spool, result.series_uid, claimant)
    return True


def _get_origin(job: Job) -> Origin:
    if job.source == "upload":
        return "upload"
    return job.origin or ("backfill" if job.priority == Priority.BACKFILL else "pull")


def _matches_existing_series(session: Session, result: SeriesResult) -> bool:
    """Return whether an upload is a copy of a received or pulled series, or of a subset of one."""
    existing = labels.get_current_label(session, result.series_uid)
    if (
        existing is None
        or not includes_patient([existing.patient_key], compute_patient_key(result.new_label.patient))
        or existing.source == "upload"
    ):
        return False
    return all(existing.instances.get(uid) == z_mm for uid, z_mm in result.new_label.instances.items())
