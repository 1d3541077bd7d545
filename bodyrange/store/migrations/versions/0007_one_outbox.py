"""Replace the tables of forwards and announcements by one outbox, with a row for each instance to deliver."""

import json
import time
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

_CT_CLASSES = [f"1.2.840.10008.5.1.4.1.1.{end}" for end in ("2", "2.1", "2.2")]


def upgrade() -> None:
    op.add_column("instances", sa.Column("clash", sa.String()))
    op.add_column("instances", sa.Column("number", sa.Double(), nullable=False, server_default="0"))
    op.add_column("instances", sa.Column("promised", sa.Boolean(), nullable=False, server_default=sa.false()))
    _index("instances", "clash")
    _index("instances", "sop_uid")
    arrivals, deliveries, parcels = _create_arrivals(), _create_deliveries(), _create_parcels()
    _create_lists()
    _carry_over(arrivals, deliveries, parcels)
    op.drop_table("forwards")
    op.drop_table("announcements")


def _carry_over(arrivals: sa.Table, deliveries: sa.Table, parcels: sa.Table) -> None:
    connection, now = op.get_bind(), time.time()
    forwards = {row.series_uid: row for row in connection.execute(sa.text("SELECT * FROM forwards"))}
    received = sa.text(
        "SELECT series_uid, min(study_uid), max(received_at) FROM instances WHERE upload IS NULL GROUP BY series_uid"
    )
    held = {
        series_uid: (study_uid, last_at) for series_uid, study_uid, last_at in connection.execute(received)
    }
    labelled = sa.text(
        "SELECT series_uid, study_uid, labelled_at FROM series JOIN forwards USING (series_uid)"
    )
    known = {series_uid: (study_uid, at) for series_uid, study_uid, at in connection.execute(labelled)} | held
    for series_uid, (study_uid, last_at) in known.items():
        old = forwards.get(series_uid)
        # One that was still waiting to leave settles afresh. The routes are not for those of the past.
        waits = bool(old and series_uid in held and old.frozen_at is None)
        arrival = {
            "series_uid": series_uid,
            "study_uid": study_uid or "",
            "sender": "",
            "last_at": last_at,
            "stated_images": 0,
            "longest_pause_s": 0.0,
            "settled": not waits,
            "released": bool(old and old.released),
            "late": bool(old and old.released and series_uid in held),
            "due_at": now if old and series_uid in held else None,
        }
        connection.execute(arrivals.insert(), arrival)
        if old:
            _carry_forward(old, study_uid, deliveries, parcels)
    for old in connection.execute(sa.text("SELECT * FROM announcements")).all():
        connection.execute(deliveries.insert(), _delivery(old, "webhook") | {"message_id": old.event_id})


def _carry_forward(old: Any, study_uid: str | None, deliveries: sa.Table, parcels: sa.Table) -> None:
    """The PACS had accepted the instances up to ``tried_through``, but for those to send ``again``."""
    connection = op.get_bind()
    frozen = {
        "frozen_at": old.frozen_at,
        "frozen_label": old.frozen_label,
        "frozen_replace": bool(old.frozen_replace),
    }
    row = _delivery(old, "pacs") | frozen | {"study_uid": study_uid}
    delivery_id = connection.scalar(deliveries.insert().returning(deliveries.c.id), row)
    again = json.loads(old.again) if isinstance(old.again, str) else old.again
    held = sa.text("SELECT * FROM instances WHERE series_uid = :uid AND upload IS NULL ORDER BY id")
    rows = []
    for instance in connection.execute(held, {"uid": old.series_uid}):
        accepted = instance.id <= old.tried_through and instance.id not in again
        rows.append(
            {
                "delivery_id": delivery_id,
                "instance_id": instance.id,
                "sop_uid": instance.sop_uid,
                "sop_class_uid": instance.sop_class_uid,
                "needs_label": instance.sop_class_uid in _CT_CLASSES,
                "returned": False,
                "state": "accepted" if accepted else "waiting",
                "queued_at": instance.received_at,
                "due_at": 0.0,
                "failures": 0,
                "accepted_at": old.sent_at if accepted else None,
            }
        )
    if rows:
        connection.execute(parcels.insert(), rows)


def _delivery(old: Any, destination: str) -> dict[str, Any]:
    return {
        "series_uid": old.series_uid,
        "destination": destination,
        "route": "",
        "origin": "received",
        "created_at": time.time(),
        "due_at": old.due_at,
        "leased_until": 0.0,
        "failures": old.failures,
        "error": old.error,
        "frozen_replace": False,
        "frozen_through": 0,
    }


def _create_arrivals() -> sa.Table:
    table = op.create_table(
        "arrivals",
        *_required(sa.String, "series_uid", "study_uid", "sender"),
        *_optional(sa.String, "patient", "open_in", "interruption", "doubt"),
        *_required(sa.Double, "last_at", "longest_pause_s"),
        *_optional(sa.Double, "due_at"),
        *_required(sa.Integer, "stated_images"),
        *_required(sa.Boolean, "settled", "released", "late"),
        sa.PrimaryKeyConstraint("series_uid", name=op.f("pk_arrivals")),
    )
    _index("arrivals", "study_uid")
    _index("arrivals", "due_at")
    _index("arrivals", "sender", "last_at")
    return table


def _create_deliveries() -> sa.Table:
    table = op.create_table(
        "deliveries",
        *_required(sa.Integer, "id", "failures", "frozen_through"),
        *_required(sa.String, "series_uid", "destination", "route", "origin"),
        *_optional(sa.String, "study_uid", "error", "message_id", "frozen_label", "note"),
        *_required(sa.Double, "created_at", "leased_until"),
        *_optional(sa.Double, "due_at", "frozen_at"),
        *_optional(sa.Integer, "batch_size"),
        *_required(sa.Boolean, "frozen_replace"),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_deliveries")),
        sa.UniqueConstraint(
            "series_uid", "destination", "route", name=op.f("uq_deliveries_series_uid_destination_route")
        ),
        sqlite_autoincrement=True,
    )
    _index("deliveries", "route")
    _index("deliveries", "destination", "due_at")
    return table


def _create_parcels() -> sa.Table:
    table = op.create_table(
        "parcels",
        *_required(sa.Integer, "id", "delivery_id", "failures"),
        *_optional(sa.Integer, "instance_id"),
        *_required(sa.String, "sop_uid", "state"),
        *_optional(sa.String, "sop_class_uid", "error", "earlier", "digest"),
        sa.Column("frames", sa.JSON(none_as_null=True)),
        *_required(sa.Boolean, "needs_label", "returned"),
        *_required(sa.Double, "queued_at", "due_at"),
        *_optional(sa.Double, "accepted_at", "asked_at"),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_parcels")),
        sa.ForeignKeyConstraint(
            ["delivery_id"], ["deliveries.id"], name=op.f("fk_parcels_delivery_id"), ondelete="CASCADE"
        ),
        sa.ForeignKeyConstraint(
            ["instance_id"], ["instances.id"], name=op.f("fk_parcels_instance_id"), ondelete="SET NULL"
        ),
        sqlite_autoincrement=True,
    )
    _index("parcels", "instance_id")
    _index("parcels", "sop_uid")
    _index("parcels", "delivery_id", "state")
    return table


def _create_lists() -> None:
    op.create_table(
        "route_offers",
        *_required(sa.String, "series_uid", "origin"),
        sa.PrimaryKeyConstraint("series_uid", name=op.f("pk_route_offers")),
    )
    op.create_table(
        "incidents",
        *_required(sa.String, "series_uid", "kind", "route", "reason"),
        *_optional(sa.String, "written"),
        *_required(sa.Double, "at"),
        sa.PrimaryKeyConstraint("series_uid", "kind", "route", name=op.f("pk_incidents")),
    )
    _index("incidents", "kind", "at")


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _optional(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names]


def _index(table: str, *columns: str) -> None:
    op.create_index(op.f(f"ix_{table}_{'_'.join(columns)}"), table, list(columns))
