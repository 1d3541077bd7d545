"""The database schema. Times are Unix timestamps in seconds.

Some attributes have another name than their column. Raw SQL and parameter dictionaries for
``Connection.execute`` use the column's name; everything else uses the attribute's.
"""

import datetime
import time
from contextvars import ContextVar
from enum import IntEnum
from typing import Any, Literal

from sqlalchemy import (
    JSON,
    BigInteger,
    ColumnElement,
    Dialect,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    String,
    TypeDecorator,
    UniqueConstraint,
    false,
    or_,
)
from sqlalchemy.ext.hybrid import hybrid_property
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from bodyrange.labels.schema import Label, Method
from bodyrange.modalities import Modality

JobState = Literal["queued", "running", "done", "failed", "cancelled"]
JobSource = Literal["upload", "stored", "pull"]
"""Where a job reads pixel data from: its own upload, the stored instances, or the PACS."""

UNFINISHED_STATES = ("queued", "running")
STABLE_STATES = ("complete", "incomplete")


BIG_ID = BigInteger().with_variant(Integer, "sqlite")
"""A 64-bit ID. SQLite's INTEGER has 64 bits, and is the only type that can be a rowid."""
Origin = Literal["received", "upload", "pull", "backfill", "follow"]
DeliveryItemState = Literal["waiting", "accepted", "committed", "given_up"]
Answer = Literal["accepted", "committed", "refused", "unanswered"]
IncidentKind = Literal["untagged", "contradicted", "skipped", "misrouted"]
UntaggedCode = Literal[
    "interrupted", "incomplete", "resent", "not_stable", "not_located", "late_instances", "enrichment_failed"
]
SendRunState = Literal["running", "done", "cancelled", "failed"]


client_address: ContextVar[str | None] = ContextVar("client_address", default=None)
"""The IP address of the client whose HTTP request or DICOM association is being handled."""


class Priority(IntEnum):
    """A job's scheduling priority. Lower values run first."""

    URGENT = 0
    NORMAL = 1
    BACKFILL = 2


class LabelJson(TypeDecorator[Label]):
    """A text column that stores a ``Label`` as JSON."""

    impl = String
    cache_ok = True

    def process_bind_param(self, value: Label | None, dialect: Dialect) -> str | None:
        return None if value is None else value.to_stored_json()

    def process_result_value(self, value: str | None, dialect: Dialect) -> Label | None:
        return None if value is None else Label.model_validate_json(value)

    def compare_values(self, x: Any, y: Any) -> bool:
        """Compare by identity, so that every assigned label is written, in the current format."""
        return x is y


class Table(DeclarativeBase):
    """The declarative base class."""

    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_N_name)s",
            "pk": "pk_%(table_name)s",
        }
    )
    type_annotation_map = {  # noqa: RUF012
        float: Double,
        dict[str, Any]: JSON(none_as_null=True),
        list[Any]: JSON(none_as_null=True),
        JobState: String,
        JobSource: String,
        Method: String,
        Label: LabelJson,
    }


class Installation(Table):
    """One row, whose ID is also stored in the spool, so that a database is never used with the wrong one."""

    __tablename__ = "installation"

    id: Mapped[str] = mapped_column(primary_key=True)


class Job(Table):
    """A labelling job."""

    __tablename__ = "jobs"
    __table_args__ = (Index(None, "state", "priority", "not_before"), Index(None, "series_uid", "state"))

    id: Mapped[str] = mapped_column(primary_key=True)
    source: Mapped[JobSource]
    study_uid: Mapped[str | None]
    series_uid: Mapped[str | None]
    method: Mapped[Method]
    wrists: Mapped[bool]
    modality: Mapped[Modality | None] = mapped_column(String)
    """The modality that the client declared for an upload's volume files."""
    keep: Mapped[bool] = mapped_column(default=True)
    """False if an upload's labels belong to this job only, and its instances are not stored."""
    priority: Mapped[int]
    origin: Mapped[Origin | None] = mapped_column(String)
    """The source under which routes see the result; null if ``source`` and ``priority`` imply it."""
    not_before: Mapped[float]
    state: Mapped[JobState]
    attempts: Mapped[int] = mapped_column(default=0)
    worker: Mapped[str | None]
    principal: Mapped[str | None] = mapped_column("who")
    """The client that submitted the job; null if the service did."""
    address: Mapped[str | None] = mapped_column(default=lambda: client_address.get())
    """The IP address of the client whose request created the job."""
    created_at: Mapped[float] = mapped_column(default=time.time, index=True)
    started_at: Mapped[float | None]
    finished_at: Mapped[float | None] = mapped_column(index=True)
    error_code: Mapped[str | None]
    error_message: Mapped[str | None]
    skipped: Mapped[list[Any]] = mapped_column(default=list)
    identifiers_stored_at: Mapped[float | None] = mapped_column("names_kept_since", index=True)
    """Set while the job contains data that expires: file names, or patient data in an upload's labels."""


class JobLabel(Table):
    """A job's result for one series. It is a separate row so that deleting the series can remove it."""

    __tablename__ = "job_labels"

    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True)
    position: Mapped[int] = mapped_column(primary_key=True)
    series_uid: Mapped[str] = mapped_column(index=True)
    label: Mapped[Label]


class StoredInstance(Table):
    """A DICOM instance that is stored in the spool."""

    __tablename__ = "instances"
    __table_args__ = (Index(None, "series_uid", "sop_uid"), {"sqlite_autoincrement": True})

    id: Mapped[int] = mapped_column(BIG_ID, primary_key=True)
    study_uid: Mapped[str] = mapped_column(index=True)
    series_uid: Mapped[str]
    sop_uid: Mapped[str] = mapped_column(index=True)
    sop_class_uid: Mapped[str]
    transfer_syntax: Mapped[str]
    file: Mapped[str]
    """Relative to the spool. It may be a zip of a whole series, so read it through ``store.instances``."""
    offset: Mapped[int | None] = mapped_column(BigInteger)
    """For a zip member, the offset of its data or, if it is deflated, of its local header."""
    size: Mapped[int] = mapped_column(BigInteger)
    """The size as a Part 10 file, in bytes."""
    deflated_size: Mapped[int | None] = mapped_column(BigInteger)
    """The compressed size, if it is a deflated zip member."""
    crc: Mapped[int | None] = mapped_column(BigInteger)
    """The CRC-32, if it is a deflated zip member."""
    received_at: Mapped[float] = mapped_column(default=time.time)
    upload: Mapped[str | None] = mapped_column(index=True)
    """The ID of the upload job. Null, like ``expires_at``, if it was received by STOW-RS or C-STORE."""
    expires_at: Mapped[float | None] = mapped_column(index=True)
    superseded: Mapped[bool] = mapped_column(default=False)
    """True if another file with this SOP Instance UID is served instead, or if this has a UID conflict."""
    conflict_patient_key: Mapped[str | None] = mapped_column("clash", index=True)
    """Its patient's key (see ``io.patient_key``), if its UIDs belong to another patient."""
    number: Mapped[float] = mapped_column(default=0.0)
    """InstanceNumber; 0 if absent."""
    is_committed: Mapped[bool] = mapped_column("promised", default=False)
    """True if Storage Commitment was confirmed for it, so the sender may have deleted its copy."""


class UploadReference(Table):
    """A later upload that contained an instance which ``StoredInstance.upload`` had already stored."""

    __tablename__ = "upload_references"

    instance_id: Mapped[int] = mapped_column(
        BIG_ID, ForeignKey("instances.id", ondelete="CASCADE"), primary_key=True
    )
    job_id: Mapped[str] = mapped_column(primary_key=True)


class FileDeletion(Table):
    """Files whose instances were deleted. If a crash leaves one behind, it is not taken for a lost instance."""

    __tablename__ = "file_deletions"

    id: Mapped[int] = mapped_column(BIG_ID, primary_key=True)
    files: Mapped[list[str]] = mapped_column(JSON)


class LedgerEntry(Table):
    """One received copy of an instance; see ``store.ledger``. It outlives the file, until its series is deleted."""

    __tablename__ = "ledger"
    __table_args__ = ({"sqlite_autoincrement": True},)

    id: Mapped[int] = mapped_column(BIG_ID, primary_key=True)
    sop_uid: Mapped[str] = mapped_column(index=True)
    series_uid: Mapped[str] = mapped_column(index=True)
    study_uid: Mapped[str]
    sop_class_uid: Mapped[str | None]
    patient_key: Mapped[str | None]
    digest: Mapped[str | None]
    """The result of ``compute_image_digest``. Null if unknown, which differs from every other digest."""
    instance_id: Mapped[int | None] = mapped_column(
        BIG_ID, ForeignKey("instances.id", ondelete="SET NULL"), index=True
    )
    """Null if the file is not stored locally."""


class Receipt(Table):
    """What a destination answered for a ledger entry."""

    __tablename__ = "receipts"

    entry_id: Mapped[int] = mapped_column(
        BIG_ID, ForeignKey("ledger.id", ondelete="CASCADE"), primary_key=True
    )
    destination: Mapped[str] = mapped_column(primary_key=True)
    answer: Mapped[Answer | None] = mapped_column(String)
    """The latest answer. Null if the instance was compared but never sent."""
    answered_at: Mapped[float | None]
    accepted_at: Mapped[float | None]
    """When the destination last accepted the instance, whatever it answered later."""
    verified_at: Mapped[float | None]
    """When a retrieval began that showed the destination's copy to be the same image."""


class SeriesLabel(Table):
    """The current label of a series."""

    __tablename__ = "series"

    id: Mapped[int] = mapped_column(primary_key=True)
    series_uid: Mapped[str] = mapped_column(unique=True)
    study_uid: Mapped[str | None] = mapped_column(index=True)
    source: Mapped[JobSource]
    labelled_at: Mapped[float]
    label: Mapped[Label]
    """The label with any correction applied."""


class SeriesDetail(Table):
    """The large columns of a ``SeriesLabel``."""

    __tablename__ = "series_details"

    id: Mapped[int] = mapped_column(ForeignKey("series.id", ondelete="CASCADE"), primary_key=True)
    estimate: Mapped[Label] = mapped_column(deferred=True)
    """The label before any correction."""
    instances: Mapped[dict[str, Any]]
    """The instances that the label was computed from: z of each frame, by SOP Instance UID."""
    stack: Mapped[bytes | None] = mapped_column(deferred=True)
    views: Mapped[bytes | None] = mapped_column(deferred=True)


class FrameMemberRow(Table):
    """The FrameOfReferenceUID of a labelled series; see ``labels.frame_of_reference``."""

    __tablename__ = "frame_members"

    series_id: Mapped[int] = mapped_column(ForeignKey("series.id", ondelete="CASCADE"), primary_key=True)
    frame_uid: Mapped[str] = mapped_column(index=True)
    bottom_mm: Mapped[float | None]
    """The series' z range, with ``top_mm``. Null unless it may take its location from another series."""
    top_mm: Mapped[float | None]


class AuditEntry(Table):
    """One action, on a series if it has ``series_uid``."""

    __tablename__ = "audit"
    __table_args__ = (Index(None, "who", "id"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    at: Mapped[float] = mapped_column(default=time.time, index=True)
    principal: Mapped[str] = mapped_column("who")
    address: Mapped[str | None]
    """The client's IP address."""
    action: Mapped[str]
    series_uid: Mapped[str | None] = mapped_column(index=True)
    detail: Mapped[str | None]
    patient_digests: Mapped[str | None] = mapped_column(deferred=True)
    """Keyed digests of the IDs of the patients concerned, separated by spaces."""


class SyslogCursor(Table):
    """The ID of the last audit entry that a syslog server has been sent."""

    __tablename__ = "syslog_cursors"

    url: Mapped[str] = mapped_column(primary_key=True)
    audit_id: Mapped[int]


class TrafficTotal(Table):
    """The cumulative count of one type of event for one subject, and its latest occurrence."""

    __tablename__ = "traffic"

    event: Mapped[str] = mapped_column(primary_key=True)
    subject: Mapped[str] = mapped_column(primary_key=True)
    """A sender, a destination or an HTTP status."""
    count: Mapped[int] = mapped_column(BigInteger)
    last_at: Mapped[float]
    last_address: Mapped[str | None]
    last_reason: Mapped[str | None]


class CounterRow(Table):
    """One shard of a cumulative count and duration for ``/metrics``, shared by all processes."""

    __tablename__ = "counters"

    kind: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    shard: Mapped[int] = mapped_column(primary_key=True, default=0)
    count: Mapped[int] = mapped_column(BigInteger)
    seconds: Mapped[float]


class CatalogueEntry(Table):
    """A stored series' attributes for QIDO-RS. They are read from one instance and deleted with it."""

    __tablename__ = "catalogue"

    instance_id: Mapped[int] = mapped_column(
        BIG_ID, ForeignKey("instances.id", ondelete="CASCADE"), primary_key=True
    )
    attributes: Mapped[dict[str, Any]]
    """In the DICOM JSON model."""


class CommitmentRequest(Table):
    """A modality's Storage Commitment request that has not been reported on."""

    __tablename__ = "commitment_requests"

    scanner: Mapped[str] = mapped_column(primary_key=True)
    """The requesting AE title."""
    transaction_uid: Mapped[str] = mapped_column(primary_key=True)
    instances: Mapped[list[Any]] = mapped_column(nullable=False)
    """The SOP Class UID and SOP Instance UID of each instance."""
    requested_at: Mapped[float] = mapped_column("asked_at", default=time.time)
    due_at: Mapped[float] = mapped_column(index=True)
    """When to process it next. A process leases the request by postponing this."""
    attempt_count: Mapped[int] = mapped_column("tries", default=0)


class ReceivedSeries(Table):
    """A series received by STOW-RS or C-STORE. The row outlives the instances, to record the UID's owner."""

    __tablename__ = "arrivals"
    __table_args__ = (Index(None, "sender", "last_at"),)

    series_uid: Mapped[str] = mapped_column(primary_key=True)
    study_uid: Mapped[str] = mapped_column(index=True)
    patient: Mapped[str | None]
    """The patient's key (see ``io.patient_key``). Null if release 0.1.0 received the series."""
    pacs_owner_key: Mapped[str | None]
    """The key of another patient, if the PACS had the study under that patient before this series was sent."""
    sender: Mapped[str]
    first_received_at: Mapped[float] = mapped_column(default=time.time, server_default="0")
    last_received_at: Mapped[float] = mapped_column("last_at")
    """When the latest instance was received."""
    receiving_process: Mapped[str | None] = mapped_column("open_in")
    """The process that has an open association on which the series is being received."""
    interruption: Mapped[str | None]
    """Why the transfer was interrupted; cleared when the sender resumes."""
    declared_image_count: Mapped[int] = mapped_column("stated_images", default=0)
    max_pause_s: Mapped[float] = mapped_column("longest_pause_s", default=0.0)
    state: Mapped[str] = mapped_column(server_default="idle")
    """A ``SeriesState``. Only ``archive.series_state`` writes it, and the attributes that qualify it."""
    incomplete_reason: Mapped[str | None] = mapped_column("doubt")
    """Why a stable series may be incomplete."""
    is_purged: Mapped[bool] = mapped_column("released", default=False)
    """True if some instances were deleted locally and exist only in the PACS."""
    has_late_instances: Mapped[bool] = mapped_column("late", default=False)
    """True if instances were received after a purge, so only the PACS can have the complete series."""
    due_at: Mapped[float | None] = mapped_column(index=True)
    """When to check next whether the series is stable, or whether its files can be purged."""

    @hybrid_property
    def is_stable(self) -> bool:
        """Whether no more instances are expected and labelling has finished."""
        return self.state in STABLE_STATES

    @is_stable.inplace.expression
    @classmethod
    def _build_stable_condition(cls) -> ColumnElement[bool]:
        return or_(*(cls.state == state for state in STABLE_STATES))


class Delivery(Table):
    """The transfer of one series to one destination. A process leases it for each attempt."""

    __tablename__ = "deliveries"
    __table_args__ = (
        UniqueConstraint("series_uid", "destination", "route"),
        Index(None, "destination", "due_at"),
        {"sqlite_autoincrement": True},
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    series_uid: Mapped[str]
    destination: Mapped[str]
    route: Mapped[str] = mapped_column(default="", index=True)
    """The name of the route that selected the series; otherwise empty."""
    route_digest: Mapped[str | None]
    """Identifies the route's definition and the destination's URL at the time of queueing.

    The delivery is held while the routes file does not match it. Null if release 0.2.0 queued it.
    """
    run_id: Mapped[str | None] = mapped_column(index=True)
    """The ``SendRun`` that queued it, if any."""
    trigger_study_uid: Mapped[str | None] = mapped_column(index=True)
    """The study that a route acted on: the series' own or, for a prior, the later one."""
    study_uid: Mapped[str | None]
    origin: Mapped[Origin] = mapped_column(String, default="received")
    created_at: Mapped[float] = mapped_column(default=time.time)
    due_at: Mapped[float | None]
    """When to process it next; null if nothing is pending."""
    leased_until: Mapped[float] = mapped_column(default=0.0)
    lease_owner: Mapped[str | None]
    """The dispatcher that leased it last. No other may renew or release the lease, or record an outcome."""
    accepted_count: Mapped[int | None]
    """The number of instances that the destination has accepted; null if that is unknown."""
    accepted_at: Mapped[float | None]
    """When the destination last accepted an instance."""
    is_abandoned: Mapped[bool] = mapped_column(default=False, server_default=false())
    """True if it was given up before the destination had accepted every instance."""
    failures: Mapped[int] = mapped_column(default=0)
    """The number of consecutive attempts that delivered nothing."""
    error: Mapped[str | None]
    batch_size: Mapped[int | None]
    """A reduced batch size, set while isolating an instance that makes entire requests fail."""
    message_id: Mapped[str | None]
    """The webhook event's ID, or the root of the Storage Commitment transaction UIDs."""
    snapshot_at: Mapped[float | None] = mapped_column("frozen_at")
    """When the tag snapshot was taken. The snapshot fixes the tags of all copies in this delivery."""
    snapshot_label: Mapped[Label | None] = mapped_column("frozen_label")
    """The label without patient data; null if the copies are sent unmodified."""
    snapshot_replace_body_part: Mapped[bool] = mapped_column("frozen_replace", default=False)
    snapshot_last_item_id: Mapped[int] = mapped_column("frozen_through", BIG_ID, default=0)
    """The highest item ID at the time of the snapshot. IDs only increase, so higher ones are late items."""
    description_suffix: Mapped[str | None] = mapped_column("note")
    """The text that marks a subset in SeriesDescription."""


class DeliveryItem(Table):
    """One instance of a delivery. The row outlives the file for a time, as a record of what was sent."""

    __tablename__ = "parcels"
    __table_args__ = (Index(None, "delivery_id", "state"), {"sqlite_autoincrement": True})

    id: Mapped[int] = mapped_column(BIG_ID, primary_key=True)
    delivery_id: Mapped[int] = mapped_column(ForeignKey("deliveries.id", ondelete="CASCADE"))
    instance_id: Mapped[int | None] = mapped_column(
        BIG_ID, ForeignKey("instances.id", ondelete="SET NULL"), index=True
    )
    """Null if the instance is not stored locally."""
    sop_uid: Mapped[str] = mapped_column(index=True)
    sop_class_uid: Mapped[str | None]
    frames: Mapped[list[Any] | None]
    """The 1-based numbers of the frames to extract from a multi-frame instance; null for all."""
    needs_label: Mapped[bool] = mapped_column(default=False)
    """True if it is deferred until its series is stable, as CT slices are."""
    is_returned_subset: Mapped[bool] = mapped_column("returned", default=False)
    """True if it is from a subset that this service served, so the PACS probably has the original."""
    state: Mapped[DeliveryItemState] = mapped_column(String, default="waiting")
    queued_at: Mapped[float] = mapped_column(default=time.time)
    due_at: Mapped[float] = mapped_column(default=0.0)
    failures: Mapped[int] = mapped_column(default=0)
    error: Mapped[str | None]
    """Why this particular instance was not accepted."""
    accepted_at: Mapped[float | None]
    commitment_requested_at: Mapped[float | None] = mapped_column("asked_at")
    """When Storage Commitment was first requested for it."""


class RoutingTask(Table):
    """A series with a final label, to which the routes have not yet been applied."""

    __tablename__ = "route_offers"

    series_uid: Mapped[str] = mapped_column(primary_key=True)
    origin: Mapped[Origin | None] = mapped_column(String)
    """Null if nothing is to be sent: the label has changed, and the series' deliveries are checked against it."""
    due_at: Mapped[float] = mapped_column(default=0.0, server_default="0")


class SendRun(Table):
    """An operator's request to apply a route to series that are already labelled."""

    __tablename__ = "send_runs"

    id: Mapped[str] = mapped_column(primary_key=True)
    route: Mapped[str]
    route_digest: Mapped[str]
    """Identifies the route's definition at the time of the request."""
    filters: Mapped[dict[str, Any] | None]
    """The filters of the search. They may identify a patient, and are null once the search has ended."""
    resend: Mapped[bool]
    """Whether series that the route has sent before are sent again."""
    cursor: Mapped[int | None]
    """The search continues with the series IDs below this one."""
    state: Mapped[SendRunState] = mapped_column(String, default="running", index=True)
    error: Mapped[str | None]
    counts: Mapped[dict[str, Any]] = mapped_column(default=dict)
    """The number of examined series, by outcome."""
    created_at: Mapped[float] = mapped_column(default=time.time)


class Incident(Table):
    """A problem for operators: a series has missing or contradicted tags, or a route skipped it.

    ``misrouted`` means that a route acted on a label that has since been contradicted.
    """

    __tablename__ = "incidents"
    __table_args__ = (Index(None, "kind", "at"),)

    series_uid: Mapped[str] = mapped_column(primary_key=True)
    kind: Mapped[IncidentKind] = mapped_column(String, primary_key=True)
    route: Mapped[str] = mapped_column(primary_key=True, default="")
    reason: Mapped[str]
    code: Mapped[UntaggedCode | None] = mapped_column(String)
    """The cause of an ``untagged`` incident."""
    written_term: Mapped[str | None] = mapped_column("written")
    """The BodyPartExamined term that was sent to the PACS."""
    at: Mapped[float] = mapped_column(default=time.time)


class BackfillCheckpoint(Table):
    """The position of an unfinished backfill, which proceeds from the latest study date backwards."""

    __tablename__ = "backfills"

    name: Mapped[str] = mapped_column(primary_key=True)
    next_day: Mapped[int]
    """The latest unfinished day, as a date ordinal."""


class FollowerState(Table):
    """One row: the process that follows the PACS, and how far it has come."""

    __tablename__ = "follower"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    holder: Mapped[str | None]
    leased_until: Mapped[float]
    polled_day: Mapped[int | None]
    """The day on which the latest complete poll began, as a date ordinal."""
    swept_at: Mapped[float | None]
    """When the latest complete sweep ended."""
    sweep_duration_s: Mapped[float | None]


class FollowedStudy(Table):
    """A PACS study whose series the follower has all labelled. It is skipped while its size is unchanged."""

    __tablename__ = "followed_studies"

    study_uid: Mapped[str] = mapped_column(primary_key=True)
    instance_count: Mapped[int]
    modalities: Mapped[str | None]
    """The modalities that were labelled, sorted and separated by commas."""


class FacetGroup(Table):
    """A combination of searchable values that many series share. It is deleted after its last series.

    An archive has far fewer groups than series, so a search scans all groups.
    """

    __tablename__ = "kinds"

    id: Mapped[int] = mapped_column(BIG_ID, primary_key=True, autoincrement=False)
    """A digest of the group's values."""
    min_series_id: Mapped[int] = mapped_column("least_id")
    """The ``min_`` and ``max_`` attributes bound the group's series. The bounds only widen."""
    max_series_id: Mapped[int] = mapped_column("most_id")
    min_images: Mapped[int] = mapped_column("least_images")
    max_images: Mapped[int] = mapped_column("most_images")
    min_field_mm: Mapped[int] = mapped_column("least_field_mm")
    max_field_mm: Mapped[int] = mapped_column("most_field_mm")
    vertebrae: Mapped[int]
    """This and the next two are the bitwise OR over all entries that the group has ever had."""
    whole_vertebrae: Mapped[int]
    centres: Mapped[int]
    status: Mapped[str]
    agrees: Mapped[bool | None]
    corrected: Mapped[bool]
    low_band: Mapped[int | None]
    """The band of body coordinates that contains the scan's lower bound."""
    high_band: Mapped[int | None]
    thickness_mm: Mapped[float | None]
    plane: Mapped[str | None]
    contrast: Mapped[str | None]
    found: Mapped[str | None]
    bank: Mapped[str | None]
    kernel: Mapped[str]
    """Case-folded, like the descriptions."""
    parts: Mapped[str]
    """The parts in view, each formatted like ``" heart:complete"``."""
    descriptions: Mapped[str]
    """SeriesDescription and StudyDescription, on separate lines."""
    modality: Mapped[str | None]
    """This and the next five are as in the label, for statistics."""
    manufacturer: Mapped[str | None]
    model: Mapped[str | None]
    station: Mapped[str | None]
    protocol: Mapped[str | None]
    stated: Mapped[str | None]
    folded_manufacturer: Mapped[str | None]
    """Case-folded for substring search, like the next two."""
    folded_model: Mapped[str | None]
    folded_protocol: Mapped[str | None]
    keywords: Mapped[str | None]
    """One case-folded line, such as ``station=ct1``, for each value that a filter matches exactly."""


class SearchEntry(Table):
    """The searchable values that differ between the series of a ``FacetGroup``."""

    __tablename__ = "entries"
    __table_args__ = tuple(
        Index(None, column, "series_id")
        for column in ("kind_id", "date", "images", "field_of_view_mm", "labelled_at")
    )

    series_id: Mapped[int] = mapped_column(ForeignKey("series.id", ondelete="CASCADE"), primary_key=True)
    kind_id: Mapped[int] = mapped_column(BIG_ID)
    date: Mapped[int | None]
    """A date ordinal."""
    images: Mapped[int | None]
    field_of_view_mm: Mapped[float | None]
    labelled_at: Mapped[float | None]
    low: Mapped[float | None]
    """The scan's lowest body coordinate."""
    high: Mapped[float | None]
    vertebrae: Mapped[int]
    """A bit mask of the vertebrae in view."""
    whole_vertebrae: Mapped[int]
    centres: Mapped[int]
    """A bit mask of the vertebrae whose centres are in view."""
    age_years: Mapped[int | None]
    sex: Mapped[str | None]
    study_key: Mapped[int | None] = mapped_column(BigInteger)
    """A digest of the study UID, for counting studies."""


class OverRanging(Table):
    """The ``over_ranging_mm`` of a series that has any. It is separate to keep ``SearchEntry`` narrow."""

    __tablename__ = "over_ranging"

    series_id: Mapped[int] = mapped_column(ForeignKey("series.id", ondelete="CASCADE"), primary_key=True)
    lengths: Mapped[str]
    """Formatted by ``search.index.format_over_ranging``. SQL finds a substring faster than it parses JSON."""


class SeriesIdentity(Table):
    """The patient identifiers of a series. An upload's row expires with its pixel data."""

    __tablename__ = "identities"

    series_id: Mapped[int] = mapped_column(ForeignKey("series.id", ondelete="CASCADE"), primary_key=True)
    patient_id: Mapped[str | None]
    folded_id: Mapped[str | None] = mapped_column(index=True)
    """Case-folded, like the next two."""
    folded_accession: Mapped[str | None] = mapped_column(index=True)
    file_name: Mapped[str | None] = mapped_column(index=True)
    patient_key: Mapped[str | None]
    """See ``io.patient_key``. Null if release 0.2.0 or earlier labelled the series."""
    issuer: Mapped[str | None]
    birth: Mapped[str | None]
    """A digest of the birth date, which is only compared for equality."""
    sex: Mapped[str | None]
    accession: Mapped[str | None]
    study_datetime: Mapped[datetime.datetime | None] = mapped_column("study_began")
    expires_at: Mapped[float | None] = mapped_column(index=True)
    """Null unless the series was uploaded."""


class UnindexedSeries(Table):
    """A series that an earlier release labelled, and that has no ``SearchEntry`` yet."""

    __tablename__ = "unindexed"

    series_id: Mapped[int] = mapped_column(ForeignKey("series.id", ondelete="CASCADE"), primary_key=True)


class PendingHeaderUpdate(Table):
    """A series that an earlier release labelled, whose equipment and patient fields are still missing."""

    __tablename__ = "pending_header_updates"

    series_id: Mapped[int] = mapped_column(ForeignKey("series.id", ondelete="CASCADE"), primary_key=True)


class CorrectionRow(Table):
    """A user's correction of a series' label. It is deleted with the series."""

    __tablename__ = "corrections"

    series_id: Mapped[int] = mapped_column(ForeignKey("series.id", ondelete="CASCADE"), primary_key=True)
    landmarks: Mapped[dict[str, Any]]
    """z of each landmark that a user has set."""
    runs_off: Mapped[list[str]] = mapped_column(JSON, server_default="[]")
    swapped: Mapped[bool | None]


class SitePrototype(Table):
    """A corrected series that is a prototype of the site's bank."""

    __tablename__ = "prototypes"

    series_id: Mapped[int] = mapped_column(
        ForeignKey("corrections.series_id", ondelete="CASCADE"), primary_key=True
    )
    name: Mapped[str] = mapped_column(unique=True)
    """Random, because other series' labels refer to it and outlive it."""
    in_use: Mapped[bool] = mapped_column(default=False)
