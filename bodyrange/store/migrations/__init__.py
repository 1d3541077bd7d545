"""Alembic revisions. Every process migrates the database when it opens it."""

from pathlib import Path

from sqlalchemy import Connection, inspect, text

from bodyrange.errors import BodyrangeError

MIGRATIONS_DIRECTORY = Path(__file__).parent


def upgrade_database(connection: Connection) -> None:
    """Apply the pending revisions, whose files are named ``REVISION_description.py``."""
    revisions = sorted(path.name.split("_")[0] for path in MIGRATIONS_DIRECTORY.glob("versions/[0-9]*.py"))
    if inspect(connection).has_table("alembic_version"):
        current_revision = connection.scalar(text("SELECT version_num FROM alembic_version"))
        if current_revision == revisions[-1]:
            return
        if current_revision not in revisions:
            raise BodyrangeError(
                "newer_database",
                f"The database is at revision {current_revision}, which needs a newer bodyrange.",
            )

    from alembic import command, config  # Slow to import, and rarely needed.

    alembic_config = config.Config(attributes={"connection": connection})
    alembic_config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY).replace("%", "%%"))
    command.upgrade(alembic_config, "head")
