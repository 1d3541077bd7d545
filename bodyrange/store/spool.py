"""The file store that all API and worker processes share. No file name in it comes from a client.

Layout::

    incoming/PROCESS/   temporary files of one process; removed when it exits
    uploads/JOB/        a job's upload, until the job finishes
    instances/          the files that rows of the ``instances`` table refer to, each named ORIGIN-RANDOM
    quarantine/         files that no row refers to, and that cannot be ingested again
    contested/          an empty file for each SOP Instance UID of which the PACS was sent a second version
"""

import fcntl
import logging
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Literal

from bodyrange.concurrency import map_in_threads
from bodyrange.errors import DiskFullError
from bodyrange.limits import check_free_space

log = logging.getLogger(__name__)

FileOrigin = Literal["received", "upload", "retrieved"]
"""How a stored file arrived. It is part of the file's name, for recovery without the database."""

DISK_RESERVE_BYTES = 8 << 20
"""Twice the size that SQLite's write-ahead log reaches between checkpoints."""
_DISK_FULL_THRESHOLD_BYTES = 1 << 20


def update_disk_reserve(data_dir: Path) -> None:
    """Delete the reserve file if the disk is full, and recreate it when there is enough free space.

    The outbox frees a full disk, but it must commit each delivery before it may delete any file. The
    reserve provides the space for those commits.
    """
    file, free_bytes = data_dir / "reserve", shutil.disk_usage(data_dir).free
    if free_bytes < _DISK_FULL_THRESHOLD_BYTES:
        file.unlink(missing_ok=True)
    elif free_bytes > 4 * DISK_RESERVE_BYTES and not file.exists():
        with suppress(OSError):  # Under a quota, a partial reserve is better than none.
            # A compressing file system would not allocate zeros.
            file.write_bytes(os.urandom(DISK_RESERVE_BYTES))


class Spool:
    """The spool at ``root``. Creating one registers this process in ``incoming``. Thread-safe."""

    def __init__(self, root: Path, min_free_bytes: int) -> None:
        self.root = root
        self.min_free_bytes = min_free_bytes
        self.uploads, self.instances = root / "uploads", root / "instances"
        self.quarantine, self._contested = root / "quarantine", root / "contested"
        self.reclaim_space: Callable[[], object] = lambda: None
        """Called before data is refused for lack of space. It may open a write session."""
        for directory in (
            root,
            root / "incoming",
            self.uploads,
            self.instances,
            self.quarantine,
            self._contested,
        ):
            directory.mkdir(mode=0o700, exist_ok=True)
        with _lock_file(root / "lock"):
            self._incoming = Path(tempfile.mkdtemp(dir=root / "incoming"))
            self._process_lock = (self._incoming / "lock").open("w")
            fcntl.flock(self._process_lock, fcntl.LOCK_EX)
        self.process_name = self._incoming.name

    def close(self) -> None:
        self._process_lock.close()
        remove_directory(self._incoming)

    def check_free_space(self, size: int = 0) -> None:
        """Raise ``disk_full`` if ``size`` more bytes would leave less than ``min_free_bytes`` free."""
        try:
            check_free_space(self.root, size, self.min_free_bytes)
        except DiskFullError:
            self.reclaim_space()
            check_free_space(self.root, size, self.min_free_bytes)

    def create_receive_directory(self) -> AbstractContextManager[Path]:
        """Check the free space, then create a temporary directory for a client's data."""
        self.check_free_space()
        return self.create_temp_directory()

    @contextmanager
    def create_temp_directory(self) -> Iterator[Path]:
        """Create an empty directory that is removed, with its contents, when the block ends."""
        directory = self._incoming / uuid.uuid4().hex
        directory.mkdir(mode=0o700)
        try:
            yield directory
        finally:
            remove_directory(directory)

    def store_file(self, file: Path, origin: FileOrigin, suffix: str = ".dcm") -> str:
        """Hard-link ``file`` into ``instances`` and return its spool-relative name.

        Call ``sync_paths`` on the file and on ``instances`` before committing a row that refers to it.
        """
        name = f"instances/{origin}-{uuid.uuid4().hex}{suffix}"
        (self.root / name).hardlink_to(file)
        return name

    def delete_files(self, names: Iterable[str]) -> None:
        """Delete files by their spool-relative names, ignoring missing ones."""
        for name in names:
            (self.root / name).unlink(missing_ok=True)

    def quarantine_path(self, path: Path, name: str | None = None) -> None:
        """Move the file or directory ``path`` to ``quarantine``, under its own name or ``name``."""
        target = path.rename(self.quarantine / (name or path.name))
        log.warning("The database does not know %s, so it was moved to %s.", path.name, target)

    def mark_contested(self, sop_uid: str) -> None:
        """Record outside the database, which may be restored, that a second version of ``sop_uid`` is sent now."""
        (path := self._contested / sop_uid).touch()
        os.utime(path, (now := time.time(), now))
        sync_paths(path, self._contested)

    def unmark_contested(self, sop_uid: str) -> None:
        (self._contested / sop_uid).unlink(missing_ok=True)

    def list_contested_uids(self) -> Iterator[tuple[str, float]]:
        """Yield each marked SOP Instance UID, with the time at which it was last marked."""
        for path in self._contested.iterdir():
            with suppress(FileNotFoundError):
                yield path.name, path.stat().st_mtime

    def evict_from_page_cache(self, names: Iterable[str]) -> None:
        """Evict synced files, which may never be read again, from the page cache.

        The next upload reuses that memory. In a virtual machine, writing to untouched memory takes five
        times as long.
        """
        for name in names if hasattr(os, "posix_fadvise") else ():
            with suppress(OSError), (self.root / name).open("rb", 0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def is_process_running(self, process_name: str) -> bool:
        """Return False once the process has exited cleanly or ``remove_abandoned`` has found it dead."""
        return (self.root / "incoming" / process_name).exists()

    def is_empty(self) -> bool:
        return not any(self.instances.iterdir()) and not any(self.uploads.iterdir())

    def remove_abandoned(self) -> list[str]:
        """Remove the temporary files of dead processes, and return the ``process_name`` of each."""
        dead_processes = []
        with _lock_file(self.root / "lock"):
            for directory in (self.root / "incoming").iterdir():
                if directory != self._incoming:
                    with (
                        suppress(BlockingIOError, FileNotFoundError, NotADirectoryError),
                        _lock_file(directory / "lock", blocking=False),
                    ):
                        dead_processes.append(directory.name)
        for name in dead_processes:
            remove_directory(self.root / "incoming" / name)
        return dead_processes


def get_file_origin(path: Path) -> str:
    """Return the ``FileOrigin`` in the name of a stored file. Files of releases up to 0.2.0 have none."""
    return path.name.partition("-")[0]


def sync_paths(*paths: Path) -> None:
    """Call fsync on each file or directory."""
    # Concurrent calls share the file system's journal commits.
    thread_count = min(1 + len(paths) // 8, 8)
    list(map_in_threads(_sync_path, paths, thread_count))


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_directory(directory: Path) -> None:
    """Remove a directory tree, ignoring errors."""
    shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def _lock_file(path: Path, *, blocking: bool = True) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
        yield
