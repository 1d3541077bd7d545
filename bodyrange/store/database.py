"""Database sessions with the same semantics on SQLite and PostgreSQL, and opening of the store.

Readers never block. Each series has one writer at a time.
"""

import secrets
import sqlite3
import threading
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

from sqlalchemy import Connection, Engine, create_engine, event, make_url, select, text
from sqlalchemy.exc import ArgumentError, OperationalError
from sqlalchemy.orm import Session

from bodyrange.errors import BodyrangeError
from bodyrange.settings import Settings
from bodyrange.store import migrations
from bodyrange.store.spool import Spool, sync_paths, update_disk_reserve
from bodyrange.store.tables import Installation

_SET_IDLE_TIMEOUT = "SELECT set_config('idle_in_transaction_session_timeout', '120s', true)"
"""Releases the locks of a client that disappears during a transaction."""
_LOCK_ALL = text(f"{_SET_IDLE_TIMEOUT}, pg_advisory_xact_lock(hashtext('bodyrange'))")
_LOCK_KEYS = text(
    f"WITH everything AS MATERIALIZED ({_SET_IDLE_TIMEOUT}, pg_advisory_xact_lock_shared(hashtext('bodyrange'))) "
    "SELECT pg_advisory_xact_lock(hashtext('bodyrange'), key) FROM everything, unnest(CAST(:keys AS int[])) AS key"
)
_MAX_LOCK_KEYS = 32
"""PostgreSQL allows 64 locks per connection by default. With more keys, a writer takes the global lock."""
SQLITE_BUSY_TIMEOUT_S = 30
SPOOL_FORMAT = 1
AUDIT_KEY_FILE_NAME = "audit.key"


class Database:
    """A connection pool for the SQLite or PostgreSQL database at ``url``. Thread-safe."""

    def __init__(self, url: str) -> None:
        self.engine = _create_engine(url)
        self.session_info: dict[str, object] = {}
        """The initial ``info`` of each session."""
        self._is_sqlite = self.engine.dialect.name == "sqlite"
        # SQLite's busy handler polls, so threads of this process queue on a lock instead.
        self._write_lock = threading.Lock() if self._is_sqlite else nullcontext()

    @contextmanager
    def read_session(self) -> Iterator[Session]:
        """Open a session in which each statement sees all committed data."""
        with Session(self.engine, info=self.session_info) as session:
            yield session

    @contextmanager
    def write_session(self, *lock_keys: str, durable: bool = True) -> Iterator[Session]:
        """Open a transaction that commits when the block ends. Keep it short, and never nest it.

        Args:
            lock_keys: The UIDs of the only series that it writes, or the ID of a job without a series.
                PostgreSQL runs transactions with disjoint keys concurrently. Without keys, and always on
                SQLite, the transaction excludes every other writer.
            durable: Whether the commit waits for the disk. If false, a power failure can undo the
                transaction until the next durable commit.
        """
        with (
            self._write_lock,
            Session(self.engine, info=self.session_info, expire_on_commit=False) as session,
        ):
            self._begin_transaction(session.connection(), lock_keys, durable)
            yield session
            for action in session.info.get("before_commit", ()):
                action()
            session.commit()
        for action in session.info.get("after_commit", ()):
            action()

    def _begin_transaction(self, connection: Connection, lock_keys: tuple[str, ...], durable: bool) -> None:
        if self._is_sqlite:
            connection.exec_driver_sql(f"PRAGMA synchronous={'FULL' if durable else 'NORMAL'}")
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            return
        if not durable:
            connection.exec_driver_sql("SET LOCAL synchronous_commit = off")
        if 0 < len(lock_keys) <= _MAX_LOCK_KEYS:
            keys = {zlib.crc32(lock_key.encode()) >> 1 for lock_key in lock_keys}
            connection.execute(_LOCK_KEYS, {"keys": sorted(keys)})  # Sorted, to prevent deadlocks.
        else:
            connection.execute(_LOCK_ALL)

    def close(self) -> None:
        self.engine.dispose()

    def truncate_wal(self) -> None:
        """Truncate SQLite's write-ahead log, which still contains copies of deleted rows."""
        if self._is_sqlite:
            with self._write_lock, self.engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA busy_timeout=1000")
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
                connection.exec_driver_sql(f"PRAGMA busy_timeout={SQLITE_BUSY_TIMEOUT_S * 1000}")


def run_before_commit(session: Session, action: Callable[[], object]) -> None:
    """Run ``action`` last in the session's transaction, so that its row locks are held briefly."""
    session.info.setdefault("before_commit", []).append(action)


def run_after_commit(session: Session, action: Callable[[], object]) -> None:
    """Run ``action`` after the session's transaction commits. A rollback discards it."""
    session.info.setdefault("after_commit", []).append(action)


def _create_engine(url: str) -> Engine:
    try:
        dialect = make_url(url).get_backend_name()
    except ArgumentError:
        dialect = None
    options = {"pool_size": 8, "max_overflow": 16, "hide_parameters": True}
    if dialect == "postgresql":
        return create_engine(url, pool_pre_ping=True, connect_args={"connect_timeout": 10}, **options)
    if dialect != "sqlite":
        raise BodyrangeError(
            "bad_setting", "BODYRANGE_DATABASE_URL must begin with postgresql:// or sqlite:///."
        )
    engine = create_engine(
        url, connect_args={"timeout": SQLITE_BUSY_TIMEOUT_S, "isolation_level": None}, **options
    )

    @event.listens_for(engine, "connect")
    def configure_connection(connection: sqlite3.Connection, _: object) -> None:
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=ON"):
            connection.execute(f"PRAGMA {pragma}")

    return engine


@contextmanager
def open_store(settings: Settings) -> Iterator[tuple[Database, Spool]]:
    """Open the database and the spool, creating or migrating them. All threads of a process share them.

    Raises:
        BodyrangeError: The database is unavailable, is too new, or belongs to another spool.
    """
    settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    update_disk_reserve(settings.data_dir)
    spool_root = settings.data_dir / f"spool-v{SPOOL_FORMAT}"
    with (
        closing(Database(settings.effective_database_url)) as database,
        closing(Spool(spool_root, settings.min_free_bytes)) as spool,
    ):
        try:
            with database.write_session() as session:
                migrations.upgrade_database(session.connection())
                _check_installation_id(session, spool)
                database.session_info["audit_key"] = _load_audit_key(settings.data_dir / AUDIT_KEY_FILE_NAME)
        except OperationalError as error:
            raise BodyrangeError("database_unavailable", f"Cannot open the database: {error.orig}") from None
        yield database, spool


def _load_audit_key(file: Path) -> bytes:
    """Return the key of the audit trail's patient digests, and create ``file`` if it is missing or empty."""
    if not (file.exists() and file.stat().st_size):
        file.touch(mode=0o600)
        file.write_text(secrets.token_hex(32))
        sync_paths(file, file.parent)
    return file.read_bytes().strip()


def _check_installation_id(session: Session, spool: Spool) -> None:
    """Check that the database and the spool belong together; give a new pair a shared ID.

    With the wrong database every file would appear orphaned, and with the wrong spool, missing.
    """
    id_file, stored_id = spool.root / "id", session.scalar(select(Installation.id))
    if stored_id is None and spool.is_empty():
        new_id = uuid.uuid4().hex
        session.add(Installation(id=new_id))
        id_file.write_text(new_id)
        sync_paths(id_file, id_file.parent)
    elif not id_file.exists() or id_file.read_text().strip() != stored_id:
        message = (
            f"The data directory {spool.root.parent} and the database belong to different installations. "
            "Every API and worker needs the same BODYRANGE_DATA_DIR and BODYRANGE_DATABASE_URL."
        )
        if stored_id:
            message += f" If the database's own data directory is lost, write {stored_id} into {id_file}."
        raise BodyrangeError("wrong_data_dir", message)
