"""Streaming parser and writer for multipart bodies (RFC 2046, RFC 2387)."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from io import BytesIO
from typing import IO, NamedTuple

from python_multipart.multipart import MultipartParser, parse_options_header

Chunks = Iterable[bytes | memoryview]
PartHeaders = dict[str, bytes]
"""The headers of one part, by lower-case name."""


class MessagePart(NamedTuple):
    """One part to write. ``url`` becomes its Content-Location."""

    media_type: str
    chunks: Chunks
    url: str | None = None


def parse_media_type(header: str | bytes | None) -> tuple[str, dict[str, str]]:
    """Split a Content-Type or Content-Disposition header into its lower-case value and parameters."""
    main_value, options = parse_options_header(header)
    decoded = {
        key.decode("latin-1").lower(): value.decode(errors="replace") for key, value in options.items()
    }
    return main_value.decode("latin-1").lower(), decoded


class MultipartSplitter:
    """Push parser that writes each part of a multipart body to a file of its own.

    Args:
        boundary: The ``boundary`` parameter of the Content-Type.
        open_part: Takes the headers of a part and returns the file to write it to.
        on_part_end: Takes that file when the part is complete.
    """

    def __init__(
        self,
        boundary: str,
        open_part: Callable[[PartHeaders], IO[bytes]],
        on_part_end: Callable[[IO[bytes]], object],
    ) -> None:
        self.is_complete = False
        """Whether the closing boundary was read. ``MultipartParser`` accepts a truncated body silently."""
        self._open_part, self._on_part_end = open_part, on_part_end
        self._headers: PartHeaders = {}
        self._header_name, self._header_value = bytearray(), bytearray()
        self._file: IO[bytes] | None = None
        self._parser = MultipartParser(
            boundary.encode(),
            {
                "on_header_field": lambda data, start, end: self._header_name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._header_value.extend(data[start:end]),
                "on_header_end": self._finish_header,
                "on_headers_finished": self._start_part,
                "on_part_data": self._write_content,
                "on_part_end": self._finish_part,
                "on_end": self._finish_body,
            },
        )

    def write(self, chunk: bytes) -> None:
        """Parse the next chunk of the body. Raises ValueError if the body is malformed."""
        self._parser.write(chunk)

    def close(self) -> None:
        """Close the file of an incomplete part."""
        if self._file:
            self._file.close()

    def _finish_header(self) -> None:
        self._headers[self._header_name.decode("latin-1").lower()] = bytes(self._header_value)
        self._header_name.clear()
        self._header_value.clear()

    def _start_part(self) -> None:
        self._file = self._open_part(self._headers)
        self._headers = {}

    def _write_content(self, data: bytes, start: int, end: int) -> None:
        assert self._file
        self._file.write(memoryview(data)[start:end])

    def _finish_part(self) -> None:
        file, self._file = self._file, None
        if file:
            self._on_part_end(file)

    def _finish_body(self) -> None:
        self.is_complete = True


def read_parts(
    content_type: str, chunks: Iterable[bytes], create_file: Callable[[], IO[bytes]] = BytesIO
) -> Iterator[tuple[str, IO[bytes]]]:
    """Yield the media type and the content of each complete part of a body.

    Args:
        content_type: The Content-Type header of the message.
        chunks: The body.
        create_file: Creates the file that receives one part.

    Raises:
        ValueError: The body is not multipart/related, or is truncated.
    """
    media_type, options = parse_media_type(content_type)
    if media_type != "multipart/related" or "boundary" not in options:
        raise ValueError("not multipart/related")
    part_types: list[str] = []
    complete_parts: list[IO[bytes]] = []

    def open_part(headers: PartHeaders) -> IO[bytes]:
        part_types.append(headers.get("content-type", b"").decode("latin-1") or options.get("type", ""))
        return create_file()

    with closing(MultipartSplitter(options["boundary"], open_part, complete_parts.append)) as splitter:
        for chunk in chunks:
            splitter.write(chunk)
            while complete_parts:
                complete_parts[0].seek(0)
                yield part_types.pop(0), complete_parts.pop(0)
    if not splitter.is_complete:
        raise ValueError("the multipart body ends early")


def write_parts(root_type: str, parts: Iterable[MessagePart]) -> tuple[str, Iterator[bytes | memoryview]]:
    """Return the Content-Type and the streamed body of a multipart/related message of ``parts``.

    ``root_type`` is the Content-Type's ``type`` parameter.
    """
    boundary = secrets.token_hex(16)

    def iter_body() -> Iterator[bytes | memoryview]:
        for part in parts:
            location = f"Content-Location: {part.url}\r\n" if part.url else ""
            yield f"--{boundary}\r\nContent-Type: {part.media_type}\r\n{location}\r\n".encode()
            yield from part.chunks
            yield b"\r\n"
        yield f"--{boundary}--".encode()

    return f'multipart/related; type="{root_type}"; boundary={boundary}', iter_body()
