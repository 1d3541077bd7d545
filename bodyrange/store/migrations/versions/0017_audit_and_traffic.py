"""Add addresses and patient digests to the audit trail, its syslog cursor, and the traffic totals."""

import sqlalchemy as sa
from alembic import op

revision = "0017"
down_revision = "0016"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("address", sa.String()))
    op.add_column("audit", sa.Column("address", sa.String()))
    op.add_column("audit", sa.Column("patient_digests", sa.String()))
    op.create_index("ix_audit_at", "audit", ["at"])
    op.create_index("ix_audit_who_id", "audit", ["who", "id"])
    op.create_table(
        "syslog_cursors",
        sa.Column("url", sa.String(), nullable=False),
        sa.Column("audit_id", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("url", name="pk_syslog_cursors"),
    )
    op.create_table(
        "traffic",
        sa.Column("event", sa.String(), nullable=False),
        sa.Column("subject", sa.String(), nullable=False),
        sa.Column("count", sa.BigInteger(), nullable=False),
        sa.Column("last_at", sa.Double(), nullable=False),
        sa.Column("last_address", sa.String()),
        sa.Column("last_reason", sa.String()),
        sa.PrimaryKeyConstraint("event", "subject", name="pk_traffic"),
    )
