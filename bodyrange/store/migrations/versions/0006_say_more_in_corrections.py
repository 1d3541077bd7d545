"""Let a correction say that an organ runs off the scan, and whether head and feet are swapped.

A stored correction that swapped them by the order of its landmarks now says so, since fewer orders do today.
Landmarks that lie next to each other were never meant to.
"""

import json

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_APART_MM = 25.0


def upgrade() -> None:
    op.add_column("corrections", sa.Column("runs_off", sa.JSON(), nullable=False, server_default="[]"))
    op.add_column("corrections", sa.Column("swapped", sa.Boolean()))
    corrections = sa.table(
        "corrections",
        sa.column("series_id"),
        sa.column("landmarks", sa.JSON),
        sa.column("swapped", sa.Boolean),
    )
    series = sa.table("series", sa.column("id"), sa.column("label"))
    details = sa.table("series_details", sa.column("id"), sa.column("estimate"))
    stored = sa.select(series.c.id, corrections.c.landmarks, series.c.label, details.c.estimate)
    stored = stored.where(series.c.id == corrections.c.series_id, series.c.id == details.c.id)
    connection = op.get_bind()
    for series_id, landmarks, label, estimate in connection.execute(stored).all():
        apart = max(landmarks.values()) - min(landmarks.values()) >= _APART_MM
        if apart and _is_swapped(label) != _is_swapped(estimate):
            row = corrections.update().where(corrections.c.series_id == series_id)
            connection.execute(row.values(swapped=_is_swapped(label)))


def _is_swapped(label: str) -> bool:
    ends = json.loads(label).get("body_coordinates")
    return bool(ends and ends["bottom"] > ends["top"])
