"""Replace the search index by one that knows identity and facts, and note who asked for each job.

The service fills the new index from the labels, which this only lists.
"""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_FOLDED = ("folded_id", "folded_accession", "file_name")
_DIGEST = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    op.add_column("jobs", sa.Column("who", sa.String()))
    op.create_index(op.f("ix_jobs_created_at"), "jobs", ["created_at"])
    op.drop_table("findings")
    op.create_table(
        "kinds",
        sa.Column("id", _DIGEST, nullable=False, autoincrement=False),
        *(
            sa.Column(f"{end}_{name}", sa.Integer(), nullable=False)
            for name in ("id", "images", "field_mm")
            for end in ("least", "most")
        ),
        sa.Column("status", sa.String(), nullable=False),
        sa.Column("agrees", sa.Boolean()),
        sa.Column("corrected", sa.Boolean(), nullable=False),
        *(sa.Column(name, sa.Integer()) for name in ("low_band", "high_band")),
        sa.Column("thickness_mm", sa.Double()),
        *(sa.Column(name, sa.String()) for name in ("plane", "contrast", "found", "bank")),
        *(sa.Column(name, sa.String(), nullable=False) for name in ("kernel", "parts", "descriptions")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_kinds")),
    )
    _create_for_series(
        "entries",
        sa.Column("kind_id", _DIGEST, nullable=False),
        *(sa.Column(name, sa.Integer()) for name in ("date", "images")),
        *(sa.Column(name, sa.Double()) for name in ("field_of_view_mm", "labelled_at", "low", "high")),
        *(
            sa.Column(name, sa.Integer(), nullable=False)
            for name in ("vertebrae", "whole_vertebrae", "centres")
        ),
    )
    for column in ("kind_id", "date", "images", "field_of_view_mm", "labelled_at"):
        op.create_index(op.f(f"ix_entries_{column}_series_id"), "entries", [column, "series_id"])
    _create_for_series(
        "identities",
        *(
            sa.Column(name, sa.String())
            for name in ("patient_id", "issuer", "birth", "sex", "accession", *_FOLDED)
        ),
        sa.Column("study_began", sa.DateTime()),
        sa.Column("expires_at", sa.Double()),
    )
    for column in (*_FOLDED, "expires_at"):
        op.create_index(op.f(f"ix_identities_{column}"), "identities", [column])
    _create_for_series("unindexed")
    op.execute("INSERT INTO unindexed SELECT id FROM series")


def _create_for_series(table: str, *columns: sa.Column) -> None:
    op.create_table(
        table,
        sa.Column("series_id", sa.Integer(), nullable=False),
        *columns,
        sa.ForeignKeyConstraint(
            ["series_id"], ["series.id"], name=op.f(f"fk_{table}_series_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("series_id", name=op.f(f"pk_{table}")),
    )
