"""Add the instance ledger, with an entry for each received instance that is stored or was forwarded.

The digests of these entries are unknown, so any later instance under their UIDs counts as another version.
"""

import sqlalchemy as sa
from alembic import op

revision = "0018"
down_revision = "0017"

_BIG_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "ledger",
        sa.Column("id", _BIG_ID, nullable=False),
        *(sa.Column(name, sa.String(), nullable=False) for name in ("sop_uid", "series_uid", "study_uid")),
        *(sa.Column(name, sa.String()) for name in ("sop_class_uid", "patient_key", "digest")),
        sa.Column("instance_id", _BIG_ID),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_ledger")),
        _build_foreign_key("ledger", "instance_id", "instances", "SET NULL"),
        sqlite_autoincrement=True,
    )
    for column in ("sop_uid", "series_uid", "instance_id"):
        op.create_index(op.f(f"ix_ledger_{column}"), "ledger", [column])
    op.create_table(
        "receipts",
        sa.Column("entry_id", _BIG_ID, nullable=False),
        sa.Column("destination", sa.String(), nullable=False),
        sa.Column("answer", sa.String()),
        *(sa.Column(name, sa.Double()) for name in ("answered_at", "accepted_at", "verified_at")),
        sa.PrimaryKeyConstraint("entry_id", "destination", name=op.f("pk_receipts")),
        _build_foreign_key("receipts", "entry_id", "ledger", "CASCADE"),
    )
    op.create_table(
        "upload_references",
        sa.Column("instance_id", _BIG_ID, nullable=False),
        sa.Column("job_id", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("instance_id", "job_id", name=op.f("pk_upload_references")),
        _build_foreign_key("upload_references", "instance_id", "instances", "CASCADE"),
    )
    op.create_table(
        "file_deletions",
        sa.Column("id", _BIG_ID, nullable=False),
        sa.Column("files", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_file_deletions")),
    )
    _fill_ledger()


def _build_foreign_key(table: str, column: str, target: str, on_delete: str) -> sa.ForeignKeyConstraint:
    name = op.f(f"fk_{table}_{column}")
    return sa.ForeignKeyConstraint([column], [f"{target}.id"], name=name, ondelete=on_delete)


def _fill_ledger() -> None:
    op.execute("""
        INSERT INTO ledger (sop_uid, series_uid, study_uid, sop_class_uid, patient_key)
        SELECT p.sop_uid, a.series_uid, a.study_uid, max(p.sop_class_uid), a.patient
        FROM parcels p JOIN deliveries d ON d.id = p.delivery_id JOIN arrivals a ON a.series_uid = d.series_uid
        WHERE d.destination = 'pacs' AND p.instance_id IS NULL AND p.state IN ('accepted', 'committed')
        GROUP BY p.sop_uid, a.series_uid, a.study_uid, a.patient
    """)
    op.execute("""
        INSERT INTO ledger (sop_uid, series_uid, study_uid, sop_class_uid, patient_key, instance_id)
        SELECT i.sop_uid, i.series_uid, i.study_uid, i.sop_class_uid, coalesce(i.clash, a.patient), i.id
        FROM instances i LEFT JOIN arrivals a ON a.series_uid = i.series_uid
        WHERE i.upload IS NULL ORDER BY i.id
    """)
    op.execute("""
        INSERT INTO receipts (entry_id, destination, answer, answered_at, accepted_at)
        SELECT e.id, d.destination, max(p.state), max(p.accepted_at), max(p.accepted_at)
        FROM ledger e JOIN parcels p ON p.sop_uid = e.sop_uid JOIN deliveries d ON d.id = p.delivery_id
        WHERE d.series_uid = e.series_uid AND coalesce(p.instance_id, 0) = coalesce(e.instance_id, 0)
            AND p.state IN ('accepted', 'committed')
        GROUP BY e.id, d.destination
    """)
