"""Let PostgreSQL count past two thousand million instances, which seven million series reach. SQLite does."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"

_COLUMNS = (
    ("instances", "id"),
    ("catalogue", "instance_id"),
    ("parcels", "id"),
    ("parcels", "instance_id"),
    ("deliveries", "frozen_through"),
)


def upgrade() -> None:
    if op.get_bind().dialect.name != "postgresql":
        return
    for table, column in _COLUMNS:
        op.alter_column(table, column, type_=sa.BigInteger())
    for table in ("instances", "parcels"):
        op.execute(f"ALTER SEQUENCE {table}_id_seq AS bigint")
