"""DICOMweb request parsing and response encoding.

A response body is generated in chunks on a thread. If generation fails midway the connection is
aborted, so that a truncated body never looks complete. Attributes are encoded as DICOM JSON, or
as the Native DICOM Model in XML (PS3.19 A.1), which PS3.18 also requires.
"""

import json
import logging
import re
import time
import zipfile
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Annotated, Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, tostring

from anyio import to_thread
from fastapi import Depends, Path, Request, Response
from fastapi.responses import StreamingResponse
from pydicom.datadict import keyword_for_tag
from starlette.types import Send

from bodyrange.app.http.dependencies import (
    PART_DESCRIPTION,
    BoundedMargin,
    ReadPrincipalDep,
    build_url,
    run_with_label_retry,
)
from bodyrange.archive.retrieval.encoding import AcceptHeader
from bodyrange.archive.retrieval.service import RetrievalService
from bodyrange.errors import BodyrangeError
from bodyrange.io.dicom_json import JsonAttributes
from bodyrange.labels.selection import PartSelector
from bodyrange.pacs import build_resource_path
from bodyrange.pacs.http_client import DICOM_JSON
from bodyrange.pacs.multipart import Chunks, MessagePart, write_parts

log = logging.getLogger(__name__)

JSON_MEDIA_TYPE, DICOM_XML = "application/json", "application/dicom+xml"
BLOCK_BYTES = 1 << 20
"""Bytes to buffer before they are passed from the worker thread to the event loop."""
NON_SEARCH_PARAMETERS = ("accept", "charset", "margin_mm")
"""Query parameters that are not QIDO-RS search keys."""
PART_WITH_MARGIN_DESCRIPTION = f"{PART_DESCRIPTION} `heart+20mm` adds a margin."

_PART_WITH_MARGIN_PATTERN = re.compile(r"(.+)[+ ]([0-9]{1,4}(?:\.[0-9]{1,6})?)(?:mm)?")
_NAME_COMPONENTS = ("FamilyName", "GivenName", "MiddleName", "NamePrefix", "NameSuffix")
_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f]")

UidPath = Annotated[str, Path(examples=["1.2.3.4"])]
_parse_accept_cached = lru_cache(64)(AcceptHeader.parse)
to_json = partial(json.dumps, ensure_ascii=False, separators=(",", ":"))


@dataclass(frozen=True)
class DicomWebRequest:
    """An authenticated DICOMweb request: its principal, body part and acceptable media types."""

    http_request: Request
    principal: str
    part_selector: PartSelector | None
    accept: AcceptHeader

    @cached_property
    def root_url(self) -> str:
        """Base URL of the links in the response. It includes the margin, because links have no query."""
        if self.part_selector is None:
            return build_url(self.http_request, "/dicomweb")
        margin = f"+{self.part_selector.margin_mm:g}mm" if self.part_selector.margin_mm else ""
        return build_url(self.http_request, f"/parts/{quote(self.part_selector.name)}{margin}/dicomweb")


def parse_part_selector(text: str | None, margin_mm: float) -> PartSelector | None:
    """Parse a part name, which may end in a margin (``heart+20mm``), as viewers take only a base URL.

    A non-zero ``margin_mm`` overrides the margin in ``text``. Return None if ``text`` is None.
    """
    if text and (match := _PART_WITH_MARGIN_PATTERN.fullmatch(text)):
        text, margin_mm = match[1], margin_mm or float(match[2])
    return None if text is None else PartSelector.parse(text, margin_mm)


def parse_accept(request: Request) -> AcceptHeader:
    """Parse the ``accept`` query parameter (PS3.18 8.3.3.1), or else the ``Accept`` header."""
    query_value = ",".join(request.query_params.getlist("accept"))
    return _parse_accept_cached(
        re.sub(r"(?<=dicom) (?=json|xml)", "+", query_value) or request.headers.get("accept", "")
    )


async def set_request_part_state(
    request: Request,
    part: Annotated[str, Path(description=PART_WITH_MARGIN_DESCRIPTION, examples=["heart"])],
    margin_mm: BoundedMargin = 0,
) -> None:
    """Store the part and margin for ``DicomWebRequestDep``, which parses them after authentication."""
    request.state.part = part, margin_mm


async def _parse_request(request: Request, principal: ReadPrincipalDep) -> DicomWebRequest:
    part_selector = parse_part_selector(*getattr(request.state, "part", (None, 0)))
    # Called only to validate the UIDs.
    build_resource_path(*(request.path_params.get(level) for level in ("study", "series", "instance")))
    return DicomWebRequest(request, principal, part_selector, parse_accept(request))


DicomWebRequestDep = Annotated[DicomWebRequest, Depends(_parse_request)]


def to_xml(attributes: JsonAttributes) -> bytes:
    """Encode DICOM JSON ``attributes`` as a Native DICOM Model document."""
    root = Element("NativeDicomModel", {"xml:space": "preserve"})
    root.set("xmlns", "http://dicom.nema.org/PS3.19/models/NativeDICOM")
    _append_xml_attributes(root, attributes)
    return (
        '<?xml version="1.0" encoding="UTF-8"?>' + _INVALID_XML_CHARACTERS.sub("", tostring(root, "unicode"))
    ).encode()


def _append_xml_attributes(parent: Element, attributes: JsonAttributes) -> None:
    for tag, element in sorted(attributes.items()):
        node = SubElement(parent, "DicomAttribute", {"tag": tag, "vr": element["vr"]})
        if keyword := keyword_for_tag(int(tag, 16)):
            node.set("keyword", keyword)
        elif creator := attributes.get(f"{tag[:4]}00{tag[4:6]}", {}).get("Value"):
            node.attrib.update(tag=f"{tag[:4]}00{tag[6:]}", privateCreator=str(creator[0]))
        if "BulkDataURI" in element:
            SubElement(node, "BulkData", uri=element["BulkDataURI"])
        if "InlineBinary" in element:
            SubElement(node, "InlineBinary").text = element["InlineBinary"]
        for number, value in enumerate(element.get("Value", []), 1):
            child_tag = {"SQ": "Item", "PN": "PersonName"}.get(element["vr"], "Value")
            child = SubElement(node, child_tag, number=str(number))
            if child_tag == "Item":
                _append_xml_attributes(child, value or {})
            elif child_tag == "PersonName":
                for group, name in (value or {}).items():
                    components = SubElement(child, group)
                    for component, text in zip(_NAME_COMPONENTS, name.split("^"), strict=False):
                        SubElement(components, component).text = text
            elif value is not None:
                child.text = str(value)


@dataclass
class ResponseContent:
    """Media type, lazily generated body and warnings of a DICOMweb response."""

    media_type: str | None
    """None for 204, No Content."""
    body: Chunks
    warnings: Iterable[str | None] = ()


def describe_responses(*media_types: str) -> dict[str, Any]:
    """Return route options that list ``media_types`` in the OpenAPI document."""
    return {"response_class": Response, "responses": {200: {"content": {name: {} for name in media_types}}}}


def choose_attribute_encoder(
    accept: AcceptHeader,
) -> Callable[[Iterable[JsonAttributes]], tuple[str, Chunks]]:
    """Return a function that encodes datasets as ``(media_type, body)``, as ``accept`` prefers."""
    media_type, is_multipart = accept.choose_format(
        (DICOM_JSON, False), (JSON_MEDIA_TYPE, False), (DICOM_XML, True)
    )
    if is_multipart:
        return lambda datasets: write_parts(
            DICOM_XML, (MessagePart(DICOM_XML, [to_xml(dataset)]) for dataset in datasets)
        )
    return lambda datasets: (media_type, _encode_json_array(datasets))


def stream_zip(files: Iterable[tuple[str, Chunks]]) -> Iterator[bytes | memoryview]:
    """Yield a zip of ``(name, chunks)`` files, uncompressed: deflate costs ten times all the rest."""
    sink = _ZipSink()
    with zipfile.ZipFile(sink, "w") as archive:  # type: ignore[call-overload]
        for name, chunks in files:
            entry = zipfile.ZipInfo(name, time.localtime()[:6])
            with archive.open(entry, "w", force_zip64=True) as member:
                for chunk in chunks:
                    member.write(chunk)
                    yield from sink.drain()
    yield from sink.drain()


async def build_response(
    request: DicomWebRequest, build_content: Callable[[RetrievalService], ResponseContent]
) -> Response:
    """Run ``build_content`` on a thread and return a response that streams its body.

    An error in the first block becomes a problem document. A later error aborts the connection.
    """
    run_on_thread = partial(
        to_thread.run_sync, limiter=request.http_request.app.state.dicomweb_thread_limiter
    )

    def start_body(
        retrieval: RetrievalService,
    ) -> tuple[ResponseContent, Iterator[bytes | memoryview], bytes]:
        content = build_content(retrieval)
        return content, (chunks := iter(content.body)), _read_block(chunks)

    async def iter_blocks(block: bytes) -> AsyncIterator[bytes]:
        while block:
            yield block
            block = await run_on_thread(_read_block, chunks)

    content, chunks, first_block = await run_with_label_retry(request.http_request, start_body)
    if len(first_block) < BLOCK_BYTES:
        response = Response(first_block, 200 if content.media_type else 204, media_type=content.media_type)
    else:
        response = _AbortableStreamingResponse(iter_blocks(first_block), media_type=content.media_type)
    response.headers["Vary"] = "Accept"
    for warning in sorted(set(filter(None, content.warnings))):
        response.headers.append("Warning", f'299 {request.root_url}: "{warning}"')
    return response


class _AbortableStreamingResponse(StreamingResponse):
    """Leaves the body unfinished on error. Uvicorn then closes the connection, which clients detect."""

    async def stream_response(self, send: Send) -> None:
        try:
            await super().stream_response(send)
        except BodyrangeError as error:
            log.warning("A retrieval was aborted: %s", error)


def _read_block(chunks: Iterator[bytes | memoryview]) -> bytes:
    """Join the next ``chunks`` into a block of at least ``BLOCK_BYTES``, except for the last block."""
    buffered, size = [], 0
    for chunk in chunks:
        buffered.append(chunk)
        if (size := size + len(chunk)) >= BLOCK_BYTES:
            break
    return b"".join(buffered)


def _encode_json_array(datasets: Iterable[JsonAttributes]) -> Iterator[bytes]:
    yield b"["
    for index, dataset in enumerate(datasets):
        yield b"," * bool(index) + to_json(dataset).encode(errors="replace")
    yield b"]"


class _ZipSink(list[bytes | memoryview]):
    """A non-seekable file that buffers writes until ``drain`` is called."""

    def write(self, data: bytes | memoryview) -> int:
        self.append(data)
        return len(data)

    def flush(self) -> None:
        pass

    def drain(self) -> list[bytes | memoryview]:
        chunks, self[:] = list(self), []
        return chunks
