"""Add the declared modality of an upload's volume files, and the modalities of a followed study."""

import sqlalchemy as sa
from alembic import op

revision = "0023"
down_revision = "0022"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("modality", sa.String()))
    op.add_column("followed_studies", sa.Column("modalities", sa.String()))
