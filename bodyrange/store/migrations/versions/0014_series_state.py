"""Store the state of a received series as one value."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    op.add_column("arrivals", sa.Column("state", sa.String(), nullable=False, server_default="idle"))
    op.execute("""
        UPDATE arrivals SET state = CASE
            WHEN settled AND doubt IS NULL THEN 'complete'
            WHEN settled THEN 'incomplete'
            WHEN open_in IS NOT NULL THEN 'receiving'
            ELSE 'idle'
        END
    """)
    op.drop_column("arrivals", "settled")
