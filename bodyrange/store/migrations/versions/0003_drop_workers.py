"""Drop the workers table: heartbeats are files."""

from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.drop_table("workers")
