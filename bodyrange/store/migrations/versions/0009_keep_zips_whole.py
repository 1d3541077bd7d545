"""Let an instance lie within an uploaded zip, and let a job keep nothing."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.add_column("instances", sa.Column("offset", sa.BigInteger(), nullable=True))
    op.add_column("jobs", sa.Column("keep", sa.Boolean(), nullable=False, server_default=sa.true()))
