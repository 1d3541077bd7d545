"""Short-lived caches: anonymous temporary files for retrieved instances, and a TTL cache.

The files have no name in the file system, so they do not outlive the process.
"""

import io
import os
import threading
import weakref
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import SpooledTemporaryFile, TemporaryFile
from typing import IO, Any

from cachetools import TTLCache

from bodyrange.errors import (
    DiskFullError,
)
from bodyrange.io.files import FileSlice, iter_chunks
from bodyrange.limits import check_free_space

_MAX_IN_MEMORY_BYTES = 3 << 20
"""Large enough for a 1024 × 1024 slice."""


DEFAULT_TTL_S = 60.0


@dataclass(frozen=True)
class TempStorage:
    """A directory for temporary files, on a disk that must keep ``min_free_bytes`` free."""

    directory: Path | None
    min_free_bytes: int

    def create_file(self) -> IO[bytes]:
        """Create a temporary file for one instance in transit, without checking the free space.

        The file stays in memory unless it exceeds ``_MAX_IN_MEMORY_BYTES``.
        """
        return SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES, dir=str(self.directory) if self.directory else None)

    def copy_stream(self, source: IO[bytes], target: IO[bytes]) -> None:
        """Copy the rest of ``source`` to ``target``, a file in ``directory``.

        Raises ``disk_full`` before the free space falls below ``min_free_bytes``.
        """
        for chunk in iter_chunks(source):
            if self.directory:
                check_free_space(self.directory, len(chunk), self.min_free_bytes)
            target.write(chunk)


class InstanceCache:
    """Retrieved instances, concatenated in one temporary file.

    The file is deleted when the cache and its last reader are garbage-collected. One thread fills
    the cache; after that, any thread may read it.
    """

    def __init__(self, temp_storage: TempStorage) -> None:
        self.file = TemporaryFile(dir=temp_storage.directory)  # noqa: SIM115
        self.byte_ranges: dict[str, range] = {}
        """The location of each instance in ``file``, by SOP Instance UID."""
        self._temp_storage = temp_storage
        weakref.finalize(self, self.file.close)

    def add(self, sop_uid: str, instance: IO[bytes]) -> None:
        """Append the Part 10 file ``instance`` under ``sop_uid``. Raises ``disk_full``."""
        start = self.file.tell()
        self._temp_storage.copy_stream(instance, self.file)
        self.file.flush()
        self.byte_ranges[sop_uid] = range(start, self.file.tell())

    def try_add(self, sop_uid: str, instance: IO[bytes]) -> None:
        """Append ``instance`` unless the disk is nearly full, and rewind it."""
        with suppress(DiskFullError):
            self.add(sop_uid, instance)
        instance.seek(0)

    def contains_all(self, sop_uids: Iterable[str]) -> bool:
        return all(sop_uid in self.byte_ranges for sop_uid in sop_uids)

    def open(self, sop_uid: str) -> IO[bytes]:
        """Open an instance for reading. The stream keeps the cache alive."""
        return io.BufferedReader(FileSlice(self.byte_ranges[sop_uid], self._read_at))

    def _read_at(self, buffer: memoryview, offset: int) -> int:
        """Read with ``preadv``, so that threads can share the file."""
        return os.preadv(self.file.fileno(), [buffer], offset)


class LockedTTLCache[Value]:
    """A thread-safe ``cachetools.TTLCache``."""

    def __init__(self, max_size: int = 64, ttl_s: float = DEFAULT_TTL_S) -> None:
        self._entries: TTLCache[Hashable, Value] = TTLCache(max_size, ttl_s)
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            self._entries.expire()  # Otherwise expired entries hold memory until the next ``put``.
            return self._entries.get(key)

    def put(self, key: Hashable, value: Value) -> Value:
        with self._lock:
            self._entries[key] = value
        return value

    def list_items(self) -> list[tuple[Any, Value]]:
        with self._lock:
            return list(self._entries.items())

    def evict(self, key: Hashable) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def expire(self) -> None:
        with self._lock:
            self._entries.expire()

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
