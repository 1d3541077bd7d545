"""Add the frame of reference of each labelled series."""

import sqlalchemy as sa
from alembic import op

revision = "0021"
down_revision = "0020"


def upgrade() -> None:
    op.create_table(
        "frame_members",
        sa.Column("series_id", sa.Integer(), nullable=False),
        sa.Column("frame_uid", sa.String(), nullable=False),
        sa.Column("bottom_mm", sa.Double()),
        sa.Column("top_mm", sa.Double()),
        sa.PrimaryKeyConstraint("series_id", name="pk_frame_members"),
        sa.ForeignKeyConstraint(
            ["series_id"], ["series.id"], name="fk_frame_members_series_id", ondelete="CASCADE"
        ),
    )
    op.create_index("ix_frame_members_frame_uid", "frame_members", ["frame_uid"])
