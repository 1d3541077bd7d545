"""Let a search rule out the kinds of series that never show a vertebra. Those that exist may show any."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    for column in ("vertebrae", "whole_vertebrae", "centres"):
        op.add_column("kinds", sa.Column(column, sa.Integer(), nullable=False, server_default="-1"))
