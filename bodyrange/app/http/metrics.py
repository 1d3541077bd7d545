"""Prometheus metrics. deploy/prometheus-alerts.yml has the alert rules that use them."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from bodyrange.app.status import ServiceStatus
from bodyrange.labels.schema import Status
from bodyrange.store import outbox
from bodyrange.store.database import Database
from bodyrange.store.monitoring import CounterTotal, count_incidents, get_counter_totals
from bodyrange.store.tables import StoredInstance


class MetricsCollector:
    """Prometheus collector for one scrape. It reports ``status``, and reads the rest from ``database``."""

    def __init__(self, database: Database, status: ServiceStatus) -> None:
        self._database, self._status = database, status

    def collect(self) -> list[Metric]:
        with self._database.read_session() as session:
            return [
                *_collect_health_metrics(self._status),
                *_collect_traffic_metrics(self._status),
                *_collect_job_metrics(get_counter_totals(session)),
                *_collect_storage_metrics(session),
                *_collect_outbox_metrics(outbox.list_pending_deliveries(session, None)),
                *_collect_incident_metrics(session),
            ]


def _build_family(
    family_class: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    description: str,
    label_name: str,
    values: Mapping[str, float],
) -> Metric:
    """Build metric ``bodyrange_NAME`` with one sample for each label value in ``values``."""
    family = family_class(f"bodyrange_{name}", description, labels=[label_name])
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family


def _collect_health_metrics(status: ServiceStatus) -> Iterator[Metric]:
    for name, description, value in (
        ("workers", "Workers that are ready or busy.", len(status.workers)),
        ("disk_free_bytes", "Free space for the data directory.", status.disk.free_bytes),
        (
            "disk_min_free_bytes",
            "The free space below which new data is rejected.",
            status.disk.min_free_bytes,
        ),
        ("queue_depth", "Queued jobs.", status.queue.waiting),
        ("queue_age_seconds", "Age of the oldest queued job.", status.queue.longest_wait_s),
        ("jobs_running", "Running jobs.", status.queue.running),
    ):
        yield GaugeMetricFamily(f"bodyrange_{name}", description, value)
    if status.redis:
        yield GaugeMetricFamily("bodyrange_redis_up", "Whether Redis answers.", status.redis.reachable)
    reachability = {pacs.url: pacs.reachable for pacs in status.pacs}
    yield _build_family(GaugeMetricFamily, "pacs_up", "Whether the PACS answers.", "url", reachability)
    yield _build_family(
        GaugeMetricFamily,
        "certificate_expiry_timestamp_seconds",
        "When the certificate expires.",
        "setting",
        {certificate.setting: certificate.expires_at.timestamp() for certificate in status.certificates},
    )


def _collect_traffic_metrics(status: ServiceStatus) -> Iterator[Metric]:
    for event, noun in (("received", "instance"), ("refused", "instance"), ("rejected", "association")):
        summaries = {sender.name: getattr(sender, event) for sender in status.senders}
        counts = {name: summary.count for name, summary in summaries.items()}
        times = {name: summary.last_at.timestamp() for name, summary in summaries.items() if summary.last_at}
        yield _build_family(
            CounterMetricFamily, f"{noun}s_{event}", f"All {event} {noun}s.", "sender", counts
        )
        name, description = f"last_{event}_timestamp_seconds", f"When the latest {noun} was {event}."
        yield _build_family(GaugeMetricFamily, name, description, "sender", times)
    forwarded, errors = status.totals.forwarded, status.totals.http_errors
    yield _build_family(
        CounterMetricFamily, "instances_forwarded", "Instances that were accepted.", "destination", forwarded
    )
    # The statuses with alerts start at 0, because increase() misses the first sample of a new time series.
    errors = dict.fromkeys(("401", "500", "502", "503", "504", "507"), 0) | errors
    yield _build_family(CounterMetricFamily, "http_errors", "HTTP responses from 400 up.", "status", errors)


def _collect_job_metrics(totals: list[CounterTotal]) -> Iterator[Metric]:
    counts = {(row.kind, row.name): row.event_count for row in totals}
    for counter_type, description, label_name, names in (
        ("job", "Finished jobs.", "outcome", ("done", "failed", "cancelled")),
        ("label", "Labels produced by jobs.", "status", get_args(Status)),
    ):
        counter = CounterMetricFamily(f"bodyrange_{counter_type}s", description, labels=[label_name])
        for name in names:
            counter.add_metric([name], counts.get((counter_type, name), 0))
        yield counter

    stages = SummaryMetricFamily("bodyrange_stage_seconds", "Time in each stage of a job.", labels=["stage"])
    for row in totals:
        if row.kind == "stage":
            stages.add_metric([row.name], row.event_count, row.seconds)
    yield stages


def _collect_storage_metrics(session: Session) -> Iterator[Metric]:
    """Yield the count and size of stored files, which only grow without forwarding or retention."""
    counts = GaugeMetricFamily("bodyrange_held_instances", "Stored instances.", labels=["kind"])
    sizes = GaugeMetricFamily("bodyrange_held_bytes", "Size of the stored instances.", labels=["kind"])
    is_uploaded = StoredInstance.upload.is_not(None)
    is_conflicting = StoredInstance.conflict_patient_key.is_not(None)
    totals = select(func.count(), func.coalesce(func.sum(StoredInstance.size), 0))
    for category, condition in (
        ("received", ~is_uploaded & ~is_conflicting),
        ("uploaded", is_uploaded),
        ("clash", is_conflicting),
    ):
        count, size = session.execute(totals.where(condition)).one()
        counts.add_metric([category], count)
        sizes.add_metric([category], int(size))
    yield from (counts, sizes)


def _collect_outbox_metrics(waiting: list[outbox.PendingDelivery]) -> Iterator[Metric]:
    series = GaugeMetricFamily(
        "bodyrange_destination_series", "Series with a pending delivery.", labels=["destination"]
    )
    ages = GaugeMetricFamily(
        "bodyrange_destination_age_seconds", "Age of the oldest pending delivery.", labels=["destination"]
    )
    for name, count in Counter(entry.destination for entry in waiting).items():
        series.add_metric([name], count)
        ages.add_metric(
            [name], time.time() - min(entry.since for entry in waiting if entry.destination == name)
        )
    yield from (series, ages)

    unsent = [entry for entry in waiting if entry.destination == outbox.PACS_DESTINATION]
    instance_count = sum(entry.instances for entry in unsent)
    refused_count = sum(1 for entry in waiting if entry.refused)
    age_s = time.time() - unsent[0].since if unsent else 0
    yield GaugeMetricFamily("bodyrange_outbox_instances", "Instances to forward.", instance_count)
    yield GaugeMetricFamily("bodyrange_outbox_age_seconds", "Age of the oldest instance to forward.", age_s)
    yield GaugeMetricFamily(
        "bodyrange_outbox_refused_series", "Series with a rejected instance.", refused_count
    )


def _collect_incident_metrics(session: Session) -> Iterator[Metric]:
    counts = count_incidents(session)
    for incident_type, description in (
        ("untagged", "without a term"),
        ("contradicted", "with a term that is contradicted"),
    ):
        yield GaugeMetricFamily(
            f"bodyrange_{incident_type}_series",
            f"CT series forwarded {description}.",
            counts.get((incident_type, ""), 0),
        )
    skipped = GaugeMetricFamily(
        "bodyrange_route_skipped_series", "Series skipped because the match was uncertain.", labels=["route"]
    )
    for (incident_type, route), count in counts.items():
        if incident_type == "skipped":
            skipped.add_metric([route], count)
    yield skipped
