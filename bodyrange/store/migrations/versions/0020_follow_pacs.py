"""Add the state of the PACS follower, and the origin of a job."""

import sqlalchemy as sa
from alembic import op

revision = "0020"
down_revision = "0019"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("origin", sa.String()))
    op.create_table(
        "follower",
        sa.Column("id", sa.Integer(), nullable=False, autoincrement=False),
        sa.Column("holder", sa.String()),
        sa.Column("leased_until", sa.Double(), nullable=False),
        sa.Column("polled_day", sa.Integer()),
        sa.Column("swept_at", sa.Double()),
        sa.Column("sweep_duration_s", sa.Double()),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_follower")),
    )
    op.execute("INSERT INTO follower (id, leased_until) VALUES (1, 0)")
    op.create_table(
        "followed_studies",
        sa.Column("study_uid", sa.String(), nullable=False),
        sa.Column("instance_count", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("study_uid", name=op.f("pk_followed_studies")),
    )
