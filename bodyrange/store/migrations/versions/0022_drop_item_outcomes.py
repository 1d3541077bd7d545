"""Drop the columns of delivery items that the ledger replaces."""

from alembic import op

revision = "0022"
down_revision = "0021"


def upgrade() -> None:
    op.drop_column("parcels", "earlier")
    op.drop_column("parcels", "digest")
