"""Input files on disk, in archives or in memory; directory traversal; streaming decompression."""

import bz2
import gzip
import io
import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, BinaryIO, Literal

from isal import igzip, isal_zlib
lazy import imagecodecs

from bodyrange.errors import BodyrangeError
from bodyrange.io.reasons import Reason

# The type stub wrongly declares an instance.
_InflateError: type[Exception] = isal_zlib.error  # type: ignore[assignment]
READ_ERRORS = (OSError, EOFError, zlib.error, _InflateError, zipfile.BadZipFile, struct.error)
"""Exceptions raised when reading a damaged file, zip member or gzip stream."""

TRUNCATED_REASON = "the file is truncated"

CHUNK_BYTES = 1 << 20
"""Default size of a read when a file is streamed."""

_GZIP_MAGIC = b"\x1f\x8b\x08"
SMALL_MEMBER_BYTES = 16 << 20
"""Maximum size of a zip member that may be loaded into memory at once."""
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")


Compression = Literal["deflate", "zlib", "bzip2"]
"""Compression of a byte stream. ``deflate`` has no header; ``zlib`` also covers gzip."""

_WBITS_ZLIB_OR_GZIP, _WBITS_RAW = zlib.MAX_WBITS | 32, -zlib.MAX_WBITS
_MAX_INFLATED_BYTES, _MAX_INFLATION_RATIO = 64 << 20, 20
"""A Deflated data set may exceed that size only up to that multiple of its deflated size."""
_INFLATE_READ_BYTES, _INFLATE_SKIP_BYTES = 1 << 16, 1 << 20


@dataclass(frozen=True)
class SkippedFile:
    """An input file that contributed to no label, with the reason."""

    file: str
    reason: str
    code: str | None = None
    """Error code if reading failed; None if the file is merely not a CT slice."""

    @property
    def is_failure(self) -> bool:
        return self.code is not None

    @property
    def directory(self) -> str:
        return self.file.rpartition("/")[0]

    @classmethod
    def from_damage(cls, file: str, damage: str) -> SkippedFile:
        return cls(file, Reason.from_damage(damage), "damaged")


@dataclass(frozen=True, slots=True)
class UncompressedMember:
    """A file stored uncompressed inside another, such as a tar. Field names match ``zipfile.ZipInfo``."""

    filename: str
    file_size: int
    offset: int
    archive: os.PathLike[str]
    compress_type: int = zipfile.ZIP_STORED

    def open(self) -> BinaryIO:
        archive = io.FileIO(self.archive)

        def read_at(buffer: memoryview, offset: int) -> int:
            archive.seek(offset)
            return archive.readinto(buffer) or 0

        span = range(self.offset, self.offset + self.file_size)
        return io.BufferedReader(FileSlice(span, read_at, archive.close))


@dataclass(frozen=True, slots=True)
class InputFile:
    """A file on disk (``path``), an archive member (``path`` and ``member``) or bytes (``data``).

    ``name`` identifies the file in messages.
    """

    name: str
    path: Path | None = None
    member: zipfile.ZipInfo | UncompressedMember | None = None
    data: bytes | None = None

    @property
    def directory(self) -> str:
        """The part of ``name`` before the last slash."""
        return self.name.rpartition("/")[0]

    @classmethod
    def from_source(cls, source: InputFile | Path | str | bytes) -> InputFile:
        """Wrap a path or bytes. An ``InputFile`` is returned unchanged."""
        if isinstance(source, bytes):
            return cls("the instance", data=source)
        return source if isinstance(source, InputFile) else cls(sanitize_file_name(str(source)), Path(source))

    @contextmanager
    def open(self, read_all: bool = False, gunzip: bool = True) -> Iterator[BinaryIO]:
        """Open the content as a stream that is decompressed on read. Forward seeks use constant memory.

        Args:
            read_all: The caller will read everything, so a small zip member is extracted in one call,
                which is twice as fast.
            gunzip: Decompress content that starts with the gzip signature.
        """
        with self._open_container() as container:
            stream: Any = container
            member = self.member
            if isinstance(member, zipfile.ZipInfo):
                # ZipFile.open would require keeping the archive open or re-parsing its directory per member.
                seek_member_data(stream, member)
                extract_in_memory = (
                    read_all and max(member.file_size, member.compress_size) < SMALL_MEMBER_BYTES
                )
                stream = (
                    _extract_zip_member(stream, member)
                    if extract_in_memory
                    else zipfile.ZipExtFile(stream, "r", member)
                )
            magic = stream.read(len(_GZIP_MAGIC))
            stream.seek(0)
            if gunzip and magic == _GZIP_MAGIC:
                stream = igzip.IGzipFile(fileobj=stream, mode="rb")
            yield stream

    def _open_container(self) -> BinaryIO:
        if isinstance(self.member, UncompressedMember):
            return self.member.open()
        return io.FileIO(self.path) if self.path else io.BytesIO(self.data or b"")

    def read_bytes(self) -> bytes:
        with self.open(read_all=True) as stream:
            return stream.read()

    def get_size(self, stream: BinaryIO) -> int | None:
        """Return the length of ``stream`` (from ``open``), or None if it is gzipped and thus unknown."""
        if isinstance(stream, gzip.GzipFile):
            return None
        if self.member:
            return self.member.file_size
        return os.fstat(stream.fileno()).st_size if self.path else len(self.data or b"")


class FileSlice(io.RawIOBase):
    """A read-only stream over a byte range of a file, with its own position.

    Args:
        span: The offsets in the underlying file.
        read_at: Fills a buffer from an offset in the underlying file and returns the byte count.
        on_close: Called when the stream is closed.
    """

    def __init__(
        self,
        span: range,
        read_at: Callable[[memoryview, int], int],
        on_close: Callable[[], None] | None = None,
    ) -> None:
        self._span, self._position = span, 0
        self._read_at, self._on_close = read_at, on_close

    def close(self) -> None:
        if self._on_close:
            self._on_close()
        super().close()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._span))[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        read_range = self._span[self._position : self._position + len(buffer)]
        byte_count = self._read_at(memoryview(buffer)[: len(read_range)], read_range.start)
        self._position += byte_count
        return byte_count

    def readall(self) -> bytes:
        """Read to the end of the range with as few system calls as possible."""
        return b"".join(iter(lambda: self.read(len(self._span[self._position :])), b""))


def iter_chunks(stream: IO[bytes], chunk_bytes: int = CHUNK_BYTES) -> Iterator[bytes]:
    """Yield the remainder of ``stream`` in chunks of at most ``chunk_bytes``."""
    while chunk := stream.read(chunk_bytes):
        yield chunk


def seek_member_data(archive: BinaryIO, member: zipfile.ZipInfo) -> int:
    """Seek past the local header of ``member`` and return the offset of its data in ``archive``."""
    archive.seek(member.header_offset)
    return archive.seek(sum(_ZIP_LOCAL_HEADER.unpack(archive.read(_ZIP_LOCAL_HEADER.size))), os.SEEK_CUR)


def walk_files(root: InputFile) -> Iterator[InputFile | SkippedFile]:
    """Yield ``root`` if it is a file, otherwise every file below it in name order.

    Symbolic links are followed, but each directory is visited only once.
    """
    if root.path is None or root.member or root.path.is_file():
        yield root
    elif root.path.is_dir():
        yield from _walk_directory(root.name.rstrip("/"), root.path, set())
    else:
        yield SkippedFile(root.name, "not a file or a directory", "not_found")


def _walk_directory(
    name: str, directory: Path, visited: set[tuple[int, int]]
) -> Iterator[InputFile | SkippedFile]:
    try:
        stat_result = directory.stat()
        if (stat_result.st_dev, stat_result.st_ino) in visited:
            return
        visited.add((stat_result.st_dev, stat_result.st_ino))
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError as error:
        yield SkippedFile(name, f"the directory cannot be read: {error.strerror}", "unreadable")
        return
    for entry in entries:
        entry_name = f"{name}/{sanitize_file_name(entry.name)}" if name else sanitize_file_name(entry.name)
        try:
            is_file, is_directory = entry.is_file(), entry.is_dir()
        except OSError:  # A symbolic link that points to itself.
            is_file = is_directory = False
        if is_directory:
            yield from _walk_directory(entry_name, directory / entry.name, visited)
        else:
            yield (
                InputFile(entry_name, directory / entry.name)
                if is_file
                else SkippedFile(entry_name, "not a regular file")
            )


def _extract_zip_member(stream: BinaryIO, member: zipfile.ZipInfo) -> BinaryIO:
    data = stream.read(member.compress_size)
    try:
        if member.compress_type == zipfile.ZIP_DEFLATED:
            data = bytes(imagecodecs.deflate_decode(data, raw=True, out=member.file_size))
    except imagecodecs.DeflateError as error:
        raise zipfile.BadZipFile("the zip member cannot be inflated") from error
    if imagecodecs.deflate_crc32(data) != member.CRC:
        raise zipfile.BadZipFile("the zip member's CRC-32 does not match")
    return io.BytesIO(data)


def describe_read_error(error: Exception) -> str:
    """Return the error's message without the path in an ``OSError``, which may expose the spool."""
    return getattr(error, "strerror", None) or str(error)


def sanitize_file_name(name: str) -> str:
    """Replace bytes that are not valid UTF-8, which JSON cannot encode."""
    return os.fsencode(name).decode(errors="replace")


def open_decompressed(stream: BinaryIO, offset: int, compression: Compression) -> Any:
    """Return a forward-only stream that decompresses ``stream`` from ``offset`` with ``compression``."""
    stream.seek(offset)
    if compression == "bzip2":
        return bz2.BZ2File(stream)
    return InflatingReader(stream, has_header=compression == "zlib")


def check_inflated_size(stream: BinaryIO, deflated_bytes: int) -> None:
    """Measure the Deflated data set in ``stream``, of size ``deflated_bytes``, in constant memory.

    Raises:
        BodyrangeError: ``too_large`` if it is too large to inflate in memory, which sending it requires.
    """
    limit = max(_MAX_INFLATED_BYTES, _MAX_INFLATION_RATIO * deflated_bytes)
    with suppress(*READ_ERRORS):  # The parser reports damage.
        if InflatingReader(stream).seek(limit + 1) > limit:
            raise BodyrangeError(
                "too_large",
                f"The Deflated instance inflates to over {limit:,} bytes. Use another transfer syntax.",
            )


class InflatingReader(io.RawIOBase):
    """Inflate the remainder of a stream on read. Only forward seeks are supported.

    The Deflated transfer syntax uses raw deflate; voxel data has a zlib or gzip header (``has_header``).
    """

    def __init__(self, stream: BinaryIO, *, has_header: bool = False) -> None:
        self._inflater = isal_zlib.decompressobj(_WBITS_ZLIB_OR_GZIP if has_header else _WBITS_RAW)
        self._stream, self._position = stream, 0

    def read(self, size: int = -1) -> bytes:
        chunks = []
        while size > 0 and not self._inflater.eof:
            deflated = self._inflater.unconsumed_tail or self._stream.read(_INFLATE_READ_BYTES)
            chunks.append(self._inflater.decompress(deflated, size))
            if not deflated and not chunks[-1]:
                break
            size -= len(chunks[-1])
            self._position += len(chunks[-1])
        return b"".join(chunks)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        while self._position < offset and self.read(min(offset - self._position, _INFLATE_SKIP_BYTES)):
            pass
        return self._position
