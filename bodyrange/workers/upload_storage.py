"""Storage of an upload's instances, concurrently with labelling and with as few writes as possible.

A zip that contains exactly one series is stored as it is. From any other zip, a series' members are
copied, still compressed, into one file. Any other instance that is not a plain Part 10 file is
converted to its own file. Each zip member is inflated once, for both its checksum and the label.
"""

import threading
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from zipfile import ZipFile, ZipInfo

from bodyrange.archive.instance_files import InstanceUids, Part10Normalizer, has_part10_prefix
from bodyrange.errors import BodyrangeError, DiskFullError, TooLargeError
from bodyrange.io import InputFile, Instance, Series, SkippedFile, archives
from bodyrange.io.files import CHUNK_BYTES, READ_ERRORS, SMALL_MEMBER_BYTES
from bodyrange.limits import Limits, LimitTracker
from bodyrange.store.spool import Spool, sync_paths
from bodyrange.store.storage_errors import to_expected_error

_MAX_CACHED_BYTES = 32 << 20

_MemberKey = tuple[Path | None, int, int, int, int, int]


def is_small_member(file: InputFile) -> bool:
    """Return whether ``file`` is a zip member that is small enough to inflate in memory."""
    member = file.member
    return isinstance(member, ZipInfo) and max(member.file_size, member.compress_size) < SMALL_MEMBER_BYTES


class ZipMemberCache:
    """Verifies zip members, and caches their inflated content until the labeller reads it. Thread-safe."""

    def __init__(self) -> None:
        self.is_stopping = False
        self._locks: dict[_MemberKey, threading.Lock] = {}
        self._is_storable: dict[_MemberKey, bool] = {}
        self._cache: dict[_MemberKey, bytes] = {}
        self._cached_bytes = 0

    def prefetch(self, upload: InputFile, limits: Limits) -> None:
        """Inflate the members of ``upload`` if it is a zip. Errors are left for the reader to report."""
        with suppress(BodyrangeError):
            for member in archives.list_members(upload, "zip", LimitTracker(limits), None):
                if (
                    isinstance(member, InputFile)
                    and archives.is_deflated_member(member)
                    and not self.is_stopping
                ):
                    self.can_serve_in_place(member)

    def can_serve_in_place(self, file: InputFile) -> bool:
        """Return whether ``file`` is a zip member in Part 10 format, with a valid CRC, that can be served as is.

        A large deflated member cannot: reading any frame would inflate it from the start.
        """
        if not isinstance(file.member, ZipInfo):
            return False
        with self._locks.setdefault(key := _get_member_key(file), threading.Lock()):
            if key in self._is_storable:
                return self._is_storable[key]
            if not is_small_member(file):
                self._is_storable[key] = not archives.is_deflated_member(file) and _is_valid_member(file)
                return self._is_storable[key]
            content = self._inflate_and_verify(file)
            if content and archives.is_deflated_member(file) and self._cached_bytes < _MAX_CACHED_BYTES:
                self._cache[key] = content
                self._cached_bytes += len(content)
            return self._is_storable[key]

    def read_member(self, file: InputFile) -> bytes | None:
        """Return the content of a small member, or None if it is corrupt."""
        with self._locks.setdefault(key := _get_member_key(file), threading.Lock()):
            if content := self._cache.pop(key, None):
                self._cached_bytes -= len(content)
            return content or self._inflate_and_verify(file)

    def _inflate_and_verify(self, file: InputFile) -> bytes | None:
        assert file.member
        content = None
        with suppress(*READ_ERRORS), file.open(read_all=True, gunzip=False) as stream:
            content = stream.read()
        is_complete = content is not None and len(content) == file.member.file_size
        self._is_storable[_get_member_key(file)] = is_complete and has_part10_prefix(content or b"")
        return content


def _is_valid_member(file: InputFile) -> bool:
    """Return whether a large uncompressed member is a Part 10 file with a valid CRC."""
    assert isinstance(file.member, ZipInfo)
    try:
        with file.open(read_all=True, gunzip=False) as stream:
            if not has_part10_prefix(stream.read(CHUNK_BYTES)):
                return False
            while stream.read(CHUNK_BYTES):  # The CRC is verified at the end of the stream.
                pass
    except READ_ERRORS:
        return False
    return file.member.file_size == file.member.compress_size


def _get_member_key(file: InputFile) -> _MemberKey:
    """Identify a member by value: the reader parses the zip separately, so it has other ``ZipInfo`` objects."""
    info = file.member
    assert isinstance(info, ZipInfo)
    return file.path, info.header_offset, info.compress_type, info.compress_size, info.file_size, info.CRC


@dataclass
class PersistResult:
    """The result of storing one series of an upload."""

    files: list[tuple[InputFile, InstanceUids]] = field(default_factory=list)
    """Part 10 files, synced to disk and ready to be registered in the database."""
    skipped: list[SkippedFile] = field(default_factory=list)
    error: BodyrangeError | None = None
    """Why no instance was stored."""


class UploadPersister:
    """Prepares one job's instances for storage on background threads, in ``temp_directory``.

    Call ``close`` when the job ends.
    """

    def __init__(self, spool: Spool, temp_directory: Path, limits: Limits) -> None:
        self._spool, self._temp_directory, self._limits = spool, temp_directory, limits
        self._member_cache = ZipMemberCache()
        self._normalizer = Part10Normalizer(spool, temp_directory, limits.max_bytes)
        self._executor = ThreadPoolExecutor(2, "upload-storage")

    def close(self) -> None:
        self._member_cache.is_stopping = True
        self._executor.shutdown(cancel_futures=True)

    def prefetch(self, uploads: list[InputFile]) -> None:
        """Start inflating a single uploaded zip while its headers are being read."""
        if len(uploads) == 1:
            self._executor.submit(self._member_cache.prefetch, uploads[0], self._limits)

    def persist(self, series: Series, series_uid: str) -> Future[PersistResult]:
        """Start preparing the instances of ``series`` for storage under ``series_uid``."""
        return self._executor.submit(self._persist_series, series, series_uid)

    def with_shared_inflation(self, series: Series) -> Series:
        """Return ``series`` with a loader that shares inflated and verified members with ``persist``.

        Series with compressed pixel data are returned unchanged: sharing gains little, and the reader
        checks them for corruption only in their original file.
        """
        if all(
            isinstance(instance.file.member, ZipInfo) and not instance.is_encapsulated
            for instance in series.instances
        ):
            return replace(series, loader=self._inflate_instance)
        return series

    def _inflate_instance(self, instance: Instance) -> Instance:
        """Return the instance inflated. A corrupt one is returned unchanged, for the reader to report."""
        file = instance.file
        if is_small_member(file):
            content = self._member_cache.read_member(file)
            return replace(instance, file=InputFile(file.name, data=content)) if content else instance
        if not archives.is_deflated_member(file):
            return instance
        try:
            return replace(instance, file=InputFile(file.name, self._normalizer.extract_file(file)))
        except BodyrangeError, OSError:
            return instance

    def _persist_series(self, series: Series, series_uid: str) -> PersistResult:
        result = PersistResult()
        try:
            if zip_path := _get_single_series_zip(series):
                sync_paths(zip_path)  # First, so that the disk writes while the members are verified.
            files = self._collect_storable_files(series, series_uid, result.skipped)
            if not (zip_path and len(files) == len(series.instances) and all(file.member for file in files)):
                files = self._copy_zip_members(files)
                sync_paths(*{file.path for file in files if file.path})
            result.files = [
                (archives.to_uncompressed_member(file) if file.member else file, files[file])
                for file in files
            ]
        except (BodyrangeError, OSError) as error:
            result.error = to_expected_error(error)
            if result.error is None:
                raise
        return result

    def _collect_storable_files(
        self, series: Series, series_uid: str, skipped: list[SkippedFile]
    ) -> dict[InputFile, InstanceUids]:
        """Return each valid instance as a zip member or a separate file. Append the others to ``skipped``."""
        files = {}
        for instance in series.instances:
            file = instance.file
            try:
                uids = InstanceUids.from_instance(instance, series_uid)
                if not self._member_cache.can_serve_in_place(file):
                    file = InputFile.from_source(self._normalizer.normalize_file(file))
                files[file] = uids
            except DiskFullError, TooLargeError:
                raise
            except BodyrangeError as error:
                skipped.append(SkippedFile(instance.file.name, error.message))
        if not files or len({uids.sop_uid for uids in files.values()}) < len(files):
            raise BodyrangeError("bad_uid", "Their UIDs are missing, invalid or duplicated.")
        return files

    def _copy_zip_members(self, files: dict[InputFile, InstanceUids]) -> dict[InputFile, InstanceUids]:
        zipped = {file: file.member for file in files if isinstance(file.member, ZipInfo)}
        if not zipped:
            return files
        size = sum(member.compress_size for member in zipped.values())
        # Members may overlap, so the zip's size is not an upper bound.
        self._limits.check_bytes(size)
        self._spool.check_free_space(size)
        target = self._temp_directory / f"{uuid.uuid4().hex}.members"
        copies = dict(zip(zipped, archives.copy_members(zipped, target), strict=True))
        return {copies.get(file, file): uids for file, uids in files.items()}


def _get_single_series_zip(series: Series) -> Path | None:
    """Return the path of the series' zip if it contains nothing else.

    Other content must not be stored, because it would survive the deletion of its own series.
    """
    files = [instance.file for instance in series.instances]
    path = files[0].path
    if not (path and all(isinstance(file.member, ZipInfo) and file.path == path for file in files)):
        return None
    with ZipFile(path) as archive:
        return path if sum(not member.is_dir() for member in archive.infolist()) == len(files) else None
