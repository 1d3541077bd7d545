"""Add the patient key of a labelled series, and the study owner that the PACS reported for a received one."""

import sqlalchemy as sa
from alembic import op

revision = "0019"
down_revision = "0018"


def upgrade() -> None:
    op.add_column("identities", sa.Column("patient_key", sa.String()))
    op.add_column("arrivals", sa.Column("pacs_owner_key", sa.String()))
