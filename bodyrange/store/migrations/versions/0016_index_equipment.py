"""Add equipment, patient and over-ranging data to the search index.

This only empties the index and lists the labels. The service indexes them again, and reads their new fields
from stored instances or from the PACS.
"""

import sqlalchemy as sa
from alembic import op

revision = "0016"
down_revision = "0015"

_GROUP_COLUMNS = (
    *("modality", "manufacturer", "model", "station", "protocol", "stated"),
    *("folded_manufacturer", "folded_model", "folded_protocol", "keywords"),
)


def upgrade() -> None:
    for table in ("entries", "kinds", "unindexed"):
        op.execute(f"DELETE FROM {table}")
    for name in _GROUP_COLUMNS:
        op.add_column("kinds", sa.Column(name, sa.String()))
    op.add_column("entries", sa.Column("age_years", sa.Integer()))
    op.add_column("entries", sa.Column("sex", sa.String()))
    op.add_column("entries", sa.Column("study_key", sa.BigInteger()))
    _create_series_table("over_ranging", sa.Column("lengths", sa.String(), nullable=False))
    _create_series_table("pending_header_updates")
    op.execute("INSERT INTO unindexed SELECT id FROM series")
    op.execute("INSERT INTO pending_header_updates SELECT id FROM series")


def _create_series_table(table: str, *columns: sa.Column) -> None:
    op.create_table(
        table,
        sa.Column("series_id", sa.Integer(), nullable=False),
        *columns,
        sa.ForeignKeyConstraint(
            ["series_id"], ["series.id"], name=op.f(f"fk_{table}_series_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("series_id", name=op.f(f"pk_{table}")),
    )
