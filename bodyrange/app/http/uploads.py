"""Stream a request body into files in constant memory, enforcing the size and count limits."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

from fastapi import Request

from bodyrange.errors import BodyrangeError
from bodyrange.limits import make_disk_full_error
from bodyrange.pacs.multipart import MultipartSplitter, PartHeaders, parse_media_type
from bodyrange.settings import Settings
from bodyrange.store.spool import Spool, remove_directory

BATCH_BYTES = 4 << 20
"""Bytes to buffer before they are passed to a writer thread."""
_MAX_WRITEV_BUFFERS = 1024
"""Maximum number of buffers in one ``writev`` call (IOV_MAX)."""

_Batch = dict[Path, list[bytes | memoryview]]
"""Received chunks that are not yet written, by destination file."""


@dataclass(frozen=True)
class UploadedFile:
    """A request body, or one part of a multipart body, saved to disk."""

    file: Path
    name: str | None
    """File name that the client sent. Only displayed, never used as a path."""
    field: str | None = None
    """Form field name, for multipart/form-data."""


@asynccontextmanager
async def create_upload_directory(spool: Spool) -> AsyncIterator[Path]:
    """Yield a temporary directory in ``spool``. Remove it on a thread, since it may hold gigabytes."""
    with spool.create_receive_directory() as directory:
        try:
            yield directory
        finally:
            if directory.exists():
                await asyncio.to_thread(remove_directory, directory)


async def receive_upload(
    request: Request, spool: Spool, settings: Settings, directory: Path
) -> list[UploadedFile]:
    """Write the body of ``request`` to disk: one file per part if it is multipart, otherwise one file.

    Args:
        request: The request whose body is consumed.
        spool: Checked for free space before each write.
        settings: Source of the size, file count and timeout limits.
        directory: Existing directory that receives the files.

    Raises:
        BodyrangeError: If the body is empty, malformed, incomplete, stalled or over a limit.
    """
    content_type, options = parse_media_type(request.headers.get("content-type"))
    buffer = _UploadBuffer(directory, settings.max_instances)
    if not content_type.startswith("multipart/"):
        buffer.start_file({})
        buffer.files[0].file.touch()
        await _stream_body(request, spool, settings, buffer.write, buffer)
        return buffer.files
    if not (boundary := options.get("boundary")):
        raise BodyrangeError("bad_multipart", "The multipart Content-Type has no boundary parameter.")
    try:
        splitter = MultipartSplitter(boundary, buffer.start_file, lambda _: None)
        await _stream_body(request, spool, settings, splitter.write, buffer)
    except ValueError as error:
        raise BodyrangeError("bad_multipart", f"The multipart body is malformed: {error}") from None
    if not splitter.is_complete:
        raise BodyrangeError(
            "body_incomplete", "The body ends before its closing boundary. Nothing was stored."
        )
    if not buffer.files:
        raise BodyrangeError("empty_body", "The multipart body has no parts.")
    return buffer.files


async def iter_body_chunks(request: Request, settings: Settings) -> AsyncIterator[bytes]:
    """Yield the body's chunks. Raise ``upload_timeout`` after ``settings.upload_timeout_s`` idle."""
    stream, timeout_s = request.stream(), settings.upload_timeout_s
    while True:
        try:
            async with asyncio.timeout(timeout_s):
                chunk = await anext(stream, None)
        except TimeoutError:
            raise BodyrangeError(
                "upload_timeout",
                f"No request body data arrived for {timeout_s:g} s (BODYRANGE_UPLOAD_TIMEOUT_S).",
            ) from None
        if chunk is None:
            return
        yield chunk


class _UploadBuffer:
    """Buffers the chunks of a body's consecutive files in memory. Does no I/O."""

    def __init__(self, directory: Path, max_file_count: int) -> None:
        self._directory, self._max_file_count = directory, max_file_count
        self.files: list[UploadedFile] = []
        self._batch: _Batch = {}

    def start_file(self, headers: PartHeaders) -> Any:
        """Start the next file and return the object whose ``write`` method takes its content."""
        if len(self.files) >= self._max_file_count:
            raise BodyrangeError(
                "too_many_instances",
                f"The request exceeds the limit of {self._max_file_count:,} files (BODYRANGE_MAX_INSTANCES).",
            )
        _, disposition = parse_media_type(headers.get("content-disposition"))
        path = self._directory / str(len(self.files))
        self.files.append(UploadedFile(path, disposition.get("filename"), disposition.get("name")))
        self._batch[path] = []
        return self

    def write(self, chunk: bytes | memoryview) -> None:
        self._batch.setdefault(self.files[-1].file, []).append(chunk)

    def drain_batch(self) -> _Batch:
        batch, self._batch = self._batch, {}
        return batch


async def _stream_body(
    request: Request,
    spool: Spool,
    settings: Settings,
    consume_chunk: Callable[[bytes], object],
    buffer: _UploadBuffer,
) -> None:
    """Pass the body to ``consume_chunk``, which fills ``buffer``. Write one batch as the next arrives."""
    _check_request_size(settings, content_length := int(request.headers.get("content-length", 0)))
    spool.check_free_space(content_length)
    loop, pending_write = asyncio.get_running_loop(), None
    size = size_written = 0
    try:
        async for chunk in iter_body_chunks(request, settings):
            _check_request_size(settings, size := size + len(chunk))
            consume_chunk(chunk)
            if size - size_written >= BATCH_BYTES:
                if pending_write:
                    await pending_write
                pending_write = loop.run_in_executor(None, _write_batch, spool, buffer.drain_batch())
                size_written = size
    finally:
        if pending_write:
            await pending_write
    if not size:
        raise BodyrangeError("empty_body", "The request has no body. Send DICOM, a volume or a zip.")
    await asyncio.to_thread(_write_batch, spool, buffer.drain_batch())


def _write_batch(spool: Spool, batch: _Batch) -> None:
    """Append ``batch`` to its files in few system calls, since each one must reacquire the GIL."""
    spool.check_free_space(sum(len(chunk) for chunks in batch.values() for chunk in chunks))
    for path, chunks in batch.items():
        with path.open("ab", 0) as file:
            for buffers in batched(chunks, _MAX_WRITEV_BUFFERS, strict=False):
                if os.writev(file.fileno(), buffers) < sum(map(len, buffers)):
                    raise make_disk_full_error()


def _check_request_size(settings: Settings, size: int) -> None:
    if size > (limit := settings.max_request_bytes):
        raise BodyrangeError(
            "too_large",
            f"The request exceeds the limit of {limit:,} bytes (BODYRANGE_MAX_REQUEST_BYTES).",
        )
