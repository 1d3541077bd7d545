"""Let an instance lie deflated within an uploaded zip."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("instances", sa.Column("deflated_size", sa.BigInteger(), nullable=True))
    op.add_column("instances", sa.Column("crc", sa.BigInteger(), nullable=True))
