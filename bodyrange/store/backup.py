"""Backup of a running installation, and its checked restore.

A backup is a zip with a manifest, the database as a SQLite file whichever database it came from, and
the files of the data directory under ``data/``.
"""

import fcntl
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError
from sqlalchemy import Connection, func, inspect, make_url, select, table
from sqlalchemy.exc import DatabaseError

from bodyrange.errors import BodyrangeError
from bodyrange.limits import check_free_space
from bodyrange.settings import Settings
from bodyrange.store import migrations
from bodyrange.store.database import AUDIT_KEY_FILE_NAME, SPOOL_FORMAT, Database, open_store
from bodyrange.store.database_copy import copy_tables, count_rows
from bodyrange.store.spool import Spool, sync_paths
from bodyrange.store.tables import Installation, StoredInstance

_MANIFEST_NAME, _DATABASE_NAME, _DATA_PREFIX = "bodyrange-backup.json", "database.sqlite", "data"
_SPOOL_NAME = f"spool-v{SPOOL_FORMAT}"
_TRANSIENT_SPOOL_NAMES = ("incoming", "lock")


class Manifest(BaseModel):
    """What a backup contains."""

    format: Literal[1] = 1
    created_at: datetime
    installation_id: str
    row_counts: dict[str, int]
    file_count: int
    missing_file_count: int
    """The number of files that the database referred to, and that the spool did not have."""


def create_backup(settings: Settings, path: Path) -> Manifest:
    """Write the state of the installation at one instant to ``path``. The service may be running."""
    if not (settings.data_dir / _SPOOL_NAME / "id").exists():
        raise BodyrangeError("not_found", f"{settings.data_dir} is not the data directory of a service.")
    if not path.parent.is_dir():
        raise BodyrangeError("not_found", f"There is no directory {path.parent}.")
    if path.exists() and not (zipfile.is_zipfile(path) and zipfile.Path(path, _MANIFEST_NAME).exists()):
        raise BodyrangeError("bad_backup", f"{path} exists and is not a backup, so it is not overwritten.")
    with (
        open_store(settings) as (database, spool),
        spool.create_temp_directory() as link_directory,
        tempfile.TemporaryDirectory(prefix=".bodyrange-backup-", dir=path.parent) as directory,
    ):
        database_file, zip_path = Path(directory, _DATABASE_NAME), Path(directory, "backup.zip")
        with _take_snapshot(database, spool, link_directory) as (snapshot, names):
            created_at = datetime.now(UTC)
            with _open_migrated(f"sqlite:///{database_file}") as copy:
                copy_tables(snapshot, copy)
                manifest = Manifest(
                    created_at=created_at,
                    installation_id=copy.execute(select(Installation.id)).scalar_one(),
                    row_counts=count_rows(copy),
                    file_count=len(names),
                    missing_file_count=len(set(copy.scalars(select(StoredInstance.file).distinct())) - names),
                )
        files = {f"{_SPOOL_NAME}/{name}": link_directory / name for name in sorted(names)}
        files[AUDIT_KEY_FILE_NAME] = settings.data_dir / AUDIT_KEY_FILE_NAME
        if (tokens_file := settings.data_dir / "tokens").exists():
            files["tokens"] = tokens_file
        # On the data directory's own disk, a backup must not use up the space that intake needs.
        is_same_disk = path.parent.stat().st_dev == spool.root.stat().st_dev
        size = sum(file.stat().st_size for file in (database_file, *files.values()))
        check_free_space(path.parent, size, spool.min_free_bytes if is_same_disk else 0)
        zip_path.touch(mode=0o600)
        with zipfile.ZipFile(zip_path, "w", strict_timestamps=False) as archive:
            archive.writestr(_MANIFEST_NAME, manifest.model_dump_json(indent=2))
            archive.write(database_file, _DATABASE_NAME, zipfile.ZIP_DEFLATED, compresslevel=1)
            for name, file in files.items():
                archive.write(file, f"{_DATA_PREFIX}/{name}")
        sync_paths(zip_path)
        zip_path.replace(path)
    sync_paths(path.parent)
    return manifest


@contextmanager
def _take_snapshot(
    database: Database, spool: Spool, directory: Path
) -> Iterator[tuple[Connection, set[str]]]:
    """Yield a read transaction, and the names of the spool's files at its start, linked into ``directory``.

    A file is created before its row is committed, and deleted after that row is. So while writers are
    excluded, every referenced file exists. Most links are made beforehand, to exclude writers only briefly.
    """
    linked_names = _link_spool_files(spool, directory, set())
    with database.engine.connect() as connection:
        with database.write_session(durable=False):
            is_sqlite = connection.dialect.name == "sqlite"
            connection.exec_driver_sql(
                "BEGIN" if is_sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
            )
            connection.scalar(select(Installation.id))  # The first query fixes the snapshot.
            names = _link_spool_files(spool, directory, linked_names)
        yield connection, names


def _link_spool_files(spool: Spool, directory: Path, linked_names: set[str]) -> set[str]:
    """Return the names of the spool's files, and link those not in ``linked_names`` into ``directory``."""
    names = set()
    for parent, subdirectories, file_names in spool.root.walk():
        relative_parent = parent.relative_to(spool.root)
        if parent == spool.root:
            subdirectories[:] = set(subdirectories).difference(_TRANSIENT_SPOOL_NAMES)
            file_names[:] = set(file_names).difference(_TRANSIENT_SPOOL_NAMES)
        (directory / relative_parent).mkdir(exist_ok=True)
        prefix = "" if parent == spool.root else f"{relative_parent}/"
        for file_name in file_names:
            name = prefix + file_name
            with suppress(FileNotFoundError):
                if name not in linked_names:
                    (directory / name).hardlink_to(parent / file_name)
                names.add(name)
    return names


@contextmanager
def _open_migrated(url: str) -> Iterator[Connection]:
    """Yield a write transaction on the database at ``url``, migrated to the latest revision."""
    with closing(Database(url)) as database, database.write_session() as session:
        migrations.upgrade_database(session.connection())
        yield session.connection()


def check_backup(path: Path) -> Manifest:
    """Check the backup at ``path`` as a restore does, without writing to any installation."""
    with tempfile.TemporaryDirectory() as directory:
        return _extract_backup(path, Path(directory), only_database=True)


def restore_backup(settings: Settings, path: Path, *, should_replace: bool = False) -> Manifest:
    """Check the backup at ``path``, then restore it into the data directory and database of ``settings``.

    No existing file of the data directory is removed or overwritten, so that neither an image received
    since the backup, nor the revocation of a token, is lost. A restore that was interrupted can be repeated.

    Args:
        settings: The target, whose database may be of either type.
        path: The backup.
        should_replace: Whether to replace a database that already has this installation's data.
    """
    data_dir, url = settings.data_dir, settings.effective_database_url
    manifest = _read_manifest(path)
    data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (
        _exclude_service(data_dir),
        tempfile.TemporaryDirectory(prefix=".restore-", dir=data_dir) as directory,
    ):
        _check_target(settings, manifest, should_replace)
        _extract_backup(path, Path(directory))
        database_file = Path(directory, _DATABASE_NAME)
        with _open_migrated(f"sqlite:///{database_file}") as source:
            _move_missing_files(Path(directory, _DATA_PREFIX), data_dir)
            if (sqlite_path := _get_sqlite_path(url)) is None:
                with _open_migrated(url) as target:
                    copy_tables(source, target)
        if sqlite_path:
            # The file is replaced, not opened, because it may be damaged.
            for suffix in ("-wal", "-shm"):
                Path(f"{sqlite_path}{suffix}").unlink(missing_ok=True)
            shutil.move(database_file, sqlite_path)
            sync_paths(sqlite_path, sqlite_path.parent)
    return manifest


def _get_sqlite_path(url: str) -> Path | None:
    parsed_url = make_url(url)
    return Path(parsed_url.database or "") if parsed_url.get_backend_name() == "sqlite" else None


@contextmanager
def _exclude_service(data_dir: Path) -> Iterator[None]:
    """Raise if a process uses ``data_dir``. Otherwise make any that starts wait until the block ends."""
    (spool_root := data_dir / _SPOOL_NAME).mkdir(mode=0o700, exist_ok=True)
    with (spool_root / "lock").open("a") as spool_lock:
        fcntl.flock(spool_lock, fcntl.LOCK_EX)
        for path in spool_root.glob("incoming/*/lock"):
            try:
                with path.open("a") as process_lock:
                    fcntl.flock(process_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                message = f"A service or worker is using {data_dir}. Stop it, or restore into another data directory."
                raise BodyrangeError("restore_refused", message) from None
        yield


def _check_target(settings: Settings, manifest: Manifest, should_replace: bool) -> None:
    """Raise unless the data directory and the database are each new, or of the backup's installation."""
    id_file, url = settings.data_dir / _SPOOL_NAME / "id", settings.effective_database_url
    spool_id = id_file.read_text().strip() if id_file.exists() else None
    if spool_id not in (None, manifest.installation_id):
        message = (
            f"{settings.data_dir} belongs to another installation. Restore into an empty data directory."
        )
        raise BodyrangeError("restore_refused", message)
    with closing(Database(url)) as database:
        sqlite_path, database_id = _get_sqlite_path(url), None
        try:
            if sqlite_path is None or sqlite_path.exists():
                with database.engine.connect() as connection:
                    if inspect(connection).has_table(Installation.__tablename__):
                        database_id = connection.scalar(select(Installation.id))
        except DatabaseError as error:
            if sqlite_path is None:
                raise BodyrangeError(
                    "database_unavailable", f"Cannot open the database: {error.orig}"
                ) from None
            database_id = manifest.installation_id  # It is damaged, so only --replace discards it.
    if database_id not in (None, manifest.installation_id):
        raise BodyrangeError(
            "restore_refused", "The database belongs to another installation. Use an empty one."
        )
    if database_id and not should_replace:
        raise BodyrangeError(
            "restore_refused",
            "The database already has data. With --replace, its changes since the backup are discarded.",
        )


@contextmanager
def _open_backup(path: Path) -> Iterator[zipfile.ZipFile]:
    """Open the zip at ``path``, and translate the errors that damage causes within the block."""
    if not path.is_file():
        raise BodyrangeError("not_found", f"There is no file {path}.")
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except DatabaseError as error:
        raise BodyrangeError("bad_backup", f"The database in {path} is damaged: {error.orig}.") from None
    except KeyError, ValidationError:
        raise BodyrangeError("bad_backup", f"{path} is not a backup that this release can read.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise BodyrangeError("bad_backup", f"{path} is damaged, or is not a backup: {error}.") from None


def _read_manifest(path: Path) -> Manifest:
    with _open_backup(path) as archive:
        return Manifest.model_validate_json(archive.read(_MANIFEST_NAME))


def _extract_backup(path: Path, directory: Path, *, only_database: bool = False) -> Manifest:
    """Extract the backup into ``directory``, and check each member's CRC, the counts and the database."""
    manifest = _read_manifest(path)
    with _open_backup(path) as archive:
        members = [archive.getinfo(_DATABASE_NAME)] if only_database else archive.infolist()
        check_free_space(directory, sum(member.file_size for member in members), 0)
        archive.extractall(directory, members)
        if only_database and (damaged_name := archive.testzip()):
            raise zipfile.BadZipFile(f"bad CRC-32 for {damaged_name}")
        file_count = sum(name.startswith(f"{_DATA_PREFIX}/{_SPOOL_NAME}/") for name in archive.namelist())
        with (
            closing(Database(f"sqlite:///{directory / _DATABASE_NAME}")) as database,
            database.engine.connect() as connection,
        ):
            is_intact = connection.exec_driver_sql("PRAGMA integrity_check").scalar() == "ok"
            row_counts = {
                name: connection.scalar(select(func.count()).select_from(table(name)))
                for name in manifest.row_counts
            }
        if not is_intact or (row_counts, file_count) != (manifest.row_counts, manifest.file_count):
            raise zipfile.BadZipFile("its contents do not match its manifest")
    return manifest


def _move_missing_files(source: Path, target: Path) -> None:
    """Durably move each file under ``source`` to the same path under ``target``, unless that exists."""
    for parent, _, file_names in source.walk():
        (target_parent := target / parent.relative_to(source)).mkdir(mode=0o700, exist_ok=True)
        missing_names = [name for name in file_names if not (target_parent / name).exists()]
        sync_paths(*(parent / name for name in missing_names))
        for name in missing_names:
            shutil.move(parent / name, target_parent / name)
        sync_paths(target_parent, target_parent.parent)
