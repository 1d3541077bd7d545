"""Keep the scanners' requests for Storage Commitment until they are answered."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.create_table(
        "commitment_requests",
        sa.Column("scanner", sa.String(), nullable=False),
        sa.Column("transaction_uid", sa.String(), nullable=False),
        sa.Column("instances", sa.JSON(), nullable=False),
        sa.Column("asked_at", sa.Double(), nullable=False),
        sa.Column("due_at", sa.Double(), nullable=False),
        sa.Column("tries", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("scanner", "transaction_uid", name="pk_commitment_requests"),
    )
    op.create_index("ix_commitment_requests_due_at", "commitment_requests", ["due_at"])
