"""The status of an installation, as ``GET /v1/status`` and the metrics report it."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field
from sqlalchemy.exc import SQLAlchemyError
lazy from cryptography import x509

from bodyrange.pacs.connection import Destination
from bodyrange.pacs.reachability import PacsProbe
from bodyrange.settings import Settings
from bodyrange.store import jobs
from bodyrange.store.context import AppContext
from bodyrange.store.tables import TrafficTotal
from bodyrange.store.traffic import TrafficEvent
from bodyrange.workers.queue.broker import Broker

CERTIFICATE_WARNING_DAYS = 30
SENDER_PROBLEM_TTL = timedelta(days=1)
"""A rejection or refusal is a problem for this long, unless the sender has succeeded since."""

Severity = Literal["warning", "error"]


class StatusProblem(BaseModel):
    code: Literal[
        "pacs_unreachable",
        "redis_unreachable",
        "no_workers",
        "disk_full",
        "association_rejected",
        "instance_refused",
        "certificate_expiring",
        "certificate_expired",
    ]
    severity: Severity
    subject: str | None = Field(description="The URL, sender or setting concerned.")
    message: str


class PacsStatus(BaseModel):
    url: str
    roles: list[Literal["query", "forward"]]
    reachable: bool
    error: str | None
    checked_at: datetime


class RedisStatus(BaseModel):
    reachable: bool


class ListenerStatus(BaseModel):
    ae_title: str
    port: int | None = Field(description="The port without TLS.")
    tls_port: int | None


class EventSummary(BaseModel):
    count: int = 0
    last_at: datetime | None = None
    last_address: str | None = None
    last_reason: str | None = None


class SenderStatus(BaseModel):
    name: str = Field(description="`dicom:` and an AE title, `tls:` and an address, or a STOW-RS client.")
    received: EventSummary = Field(description="Instances that were stored.")
    refused: EventSummary = Field(description="Instances that were not stored.")
    accepted: EventSummary = Field(description="Associations that were accepted.")
    rejected: EventSummary = Field(description="Associations that were rejected.")


class CertificateStatus(BaseModel):
    setting: str = Field(examples=["BODYRANGE_TLS_CERT_FILE"])
    subject: str
    expires_at: datetime


class Totals(BaseModel):
    received: int = Field(description="Instances stored by C-STORE or STOW-RS.")
    refused: int
    rejected_associations: int
    forwarded: dict[str, int] = Field(description="Instances that each destination has accepted.")
    http_errors: dict[str, int] = Field(description="Responses by status, from 400 up.")


class WorkerStatus(BaseModel):
    name: str
    job: str | None = Field(description="The id of the job that it is running.")
    busy_since: datetime | None


class QueueStatus(BaseModel):
    waiting: int
    running: int
    longest_wait_s: float


class DiskStatus(BaseModel):
    free_bytes: int
    total_bytes: int
    min_free_bytes: int = Field(description="With less free space, new data is rejected.")


class ServiceStatus(BaseModel):
    verdict: Literal["ok", "warning", "error"] = Field("ok", description="The worst severity in `problems`.")
    problems: list[StatusProblem] = Field([], description="Errors first.")
    pacs: list[PacsStatus] = Field(description="Two if forwarding has its own address; none without a PACS.")
    forwarding: bool
    listener: ListenerStatus | None = Field(description="Null if the DICOM listener is off.")
    senders: list[SenderStatus] = Field(description="Includes configured callers that have sent nothing.")
    redis: RedisStatus | None = Field(description="Null if jobs run on threads.")
    workers: list[WorkerStatus]
    queue: QueueStatus
    disk: DiskStatus
    certificates: list[CertificateStatus]
    totals: Totals


class StatusMonitor:
    """Collects the status on demand. ``broker`` is None if jobs run on threads. Thread-safe."""

    def __init__(self, context: AppContext, broker: Broker | None) -> None:
        self._context, self._broker = context, broker
        settings = context.settings
        self._probes: dict[str, PacsProbe] = {}
        self._roles: dict[str, list[Any]] = {}
        for role, is_configured, build_destination in (
            ("query", settings.pacs_url, Destination.from_pacs_settings),
            ("forward", settings.forward_to, Destination.from_forward_settings),
        ):
            if is_configured:
                destination = build_destination(settings)
                self._probes[destination.url] = PacsProbe(destination, settings)
                self._roles.setdefault(destination.url, []).append(role)
        # Read once, as the servers do: a renewed file is not in use until the next start.
        self._certificates = list(_iter_certificates(settings))

    def get_status(self) -> ServiceStatus:
        context, settings = self._context, self._context.settings
        with suppress(SQLAlchemyError):  # The status must be available when the disk is full.
            context.traffic.flush()
        traffic = context.traffic.list_totals()
        running = context.worker_registry.get_running_jobs()
        workers = []
        for name in context.worker_registry.list_live_workers():
            job = running.get(name)
            workers.append(WorkerStatus(name=name, job=job and job.id, busy_since=job and job.started_at))
        with context.database.read_session() as session:
            queue = QueueStatus(
                waiting=jobs.count_queued_jobs(session),
                running=len(running),
                longest_wait_s=jobs.get_max_queue_wait_s(session),
            )
        usage = shutil.disk_usage(context.spool.root)
        status = ServiceStatus(
            pacs=[self._get_pacs_status(url) for url in self._probes],
            forwarding=bool(settings.forward_to),
            listener=_describe_listener(settings),
            senders=_list_senders(traffic, settings),
            redis=RedisStatus(reachable=self._broker.is_reachable()) if self._broker else None,
            workers=workers,
            queue=queue,
            disk=DiskStatus(
                free_bytes=usage.free, total_bytes=usage.total, min_free_bytes=context.spool.min_free_bytes
            ),
            certificates=self._certificates,
            totals=_sum_traffic(traffic),
        )
        status.problems = sorted(_iter_problems(status), key=lambda problem: problem.severity != "error")
        status.verdict = status.problems[0].severity if status.problems else "ok"
        return status

    def _get_pacs_status(self, url: str) -> PacsStatus:
        result = self._probes[url].get_reachability()
        return PacsStatus(
            url=url,
            roles=self._roles[url],
            reachable=result.error is None,
            error=result.error,
            checked_at=datetime.fromtimestamp(result.checked_at, UTC),
        )


def _describe_listener(settings: Settings) -> ListenerStatus | None:
    if not settings.dicom_port:
        return None
    port, tls_port = settings.dicom_ports
    return ListenerStatus(ae_title=settings.dicom_ae_title, port=port, tls_port=tls_port)


def _iter_certificates(settings: Settings) -> Iterator[CertificateStatus]:
    """Yield the earliest expiry in each certificate chain, and the latest in each file of CAs.

    A file of CAs may keep an expired certificate beside its successor.
    """
    for name, path in settings:
        if isinstance(path, Path) and name.endswith(("_cert_file", "_ca_file")):
            with suppress(ValueError):  # The component that uses the file reports that it is not PEM.
                select_certificate = max if name.endswith("_ca_file") else min
                certificate = select_certificate(
                    x509.load_pem_x509_certificates(path.read_bytes()),
                    key=lambda candidate: candidate.not_valid_after_utc,
                )
                yield CertificateStatus(
                    setting=f"BODYRANGE_{name.upper()}",
                    subject=certificate.subject.rfc4514_string(),
                    expires_at=certificate.not_valid_after_utc,
                )


def _list_senders(traffic: Sequence[TrafficTotal], settings: Settings) -> list[SenderStatus]:
    events = ("received", "refused", "accepted", "rejected")
    summaries = {
        (row.subject, row.event): EventSummary.model_validate(row, from_attributes=True)
        for row in traffic
        if row.event in events
    }
    names = {name for name, event in summaries if event != "accepted"}
    names |= {f"dicom:{rule.ae_title}" for rule in settings.dicom_callers if rule.ae_title != "*"}
    return [
        SenderStatus(name=name, **{event: summaries.get((name, event), EventSummary()) for event in events})
        for name in sorted(names)
    ]


def _sum_traffic(traffic: Sequence[TrafficTotal]) -> Totals:
    def get_counts(event: TrafficEvent) -> dict[str, int]:
        return {row.subject: row.count for row in traffic if row.event == event}

    return Totals(
        received=sum(get_counts("received").values()),
        refused=sum(get_counts("refused").values()),
        rejected_associations=sum(get_counts("rejected").values()),
        forwarded=get_counts("forwarded"),
        http_errors=get_counts("http_error"),
    )


def _iter_problems(status: ServiceStatus) -> Iterator[StatusProblem]:
    def build_problem(
        code: Any, severity: Severity, message: str, subject: str | None = None
    ) -> StatusProblem:
        return StatusProblem(code=code, severity=severity, subject=subject, message=message)

    for pacs in status.pacs:
        if pacs.error:
            yield build_problem("pacs_unreachable", "error", pacs.error, pacs.url)
    if status.redis and not status.redis.reachable:
        yield build_problem(
            "redis_unreachable", "error", "Redis is unreachable. Jobs stay queued until it returns."
        )
    if not status.workers:
        yield build_problem("no_workers", "error", "No worker is ready. Jobs stay queued until one is.")
    if status.disk.free_bytes < status.disk.min_free_bytes:
        yield build_problem("disk_full", "error", "The free disk space is below BODYRANGE_MIN_FREE_BYTES.")
    for sender in status.senders:
        for code, failure, success, template in (
            (
                "association_rejected",
                sender.rejected,
                sender.accepted,
                "An association from {} at {} was rejected: {}.",
            ),
            (
                "instance_refused",
                sender.refused,
                sender.received,
                "An instance from {} at {} was refused: {}",
            ),
        ):
            is_resolved = failure.last_at and success.last_at and success.last_at > failure.last_at
            if (
                failure.last_at
                and not is_resolved
                and datetime.now(UTC) - failure.last_at < SENDER_PROBLEM_TTL
            ):
                message = template.format(sender.name, failure.last_address, failure.last_reason)
                yield build_problem(code, "warning", message, sender.name)
    for certificate in status.certificates:
        remaining_days = (certificate.expires_at - datetime.now(UTC)).days
        prefix, date = f"The certificate in {certificate.setting}", certificate.expires_at.date()
        if remaining_days < 0:
            yield build_problem(
                "certificate_expired", "error", f"{prefix} expired on {date}.", certificate.setting
            )
        elif remaining_days < CERTIFICATE_WARNING_DAYS:
            yield build_problem(
                "certificate_expiring", "warning", f"{prefix} expires on {date}.", certificate.setting
            )
