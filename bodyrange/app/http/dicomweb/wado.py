"""WADO-RS: the retrieve transaction (PS3.18 10.4), and the download of a series as a zip."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, repeat
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Path, Query, Response

from bodyrange.app.http.dependencies import BoundedMargin, SeriesUid
from bodyrange.app.http.dicomweb.messages import (
    DICOM_JSON,
    PART_WITH_MARGIN_DESCRIPTION,
    DicomWebRequest,
    DicomWebRequestDep,
    ResponseContent,
    UidPath,
    build_response,
    choose_attribute_encoder,
    describe_responses,
    parse_part_selector,
    stream_zip,
)
from bodyrange.archive.retrieval.encoding import DICOM_MEDIA_TYPE, ZIP_MEDIA_TYPE, AcceptHeader
from bodyrange.archive.retrieval.series_view import SeriesView
from bodyrange.archive.retrieval.service import RetrievalService
from bodyrange.errors import BodyrangeError
from bodyrange.pacs.multipart import Chunks, MessagePart, write_parts

router, download_router = APIRouter(), APIRouter()

STUDY_PATH = "/studies/{study}"
SERIES_PATH = STUDY_PATH + "/series/{series}"
INSTANCE_PATH = SERIES_PATH + "/instances/{instance}"
_INSTANCE_ROUTE_OPTIONS = describe_responses("multipart/related", ZIP_MEDIA_TYPE)
_METADATA_ROUTE_OPTIONS = describe_responses(DICOM_JSON)

BodyEncoder = Callable[[list[SeriesView]], tuple[str, Chunks]]
"""Encodes series views as the media type and body of a response."""


@router.get(STUDY_PATH, **_INSTANCE_ROUTE_OPTIONS)
async def retrieve_study(request: DicomWebRequestDep, study: UidPath) -> Response:
    return await _retrieve_series_or_study(request, _create_instance_encoder(request), study)


@router.get(SERIES_PATH, **_INSTANCE_ROUTE_OPTIONS)
async def retrieve_series(request: DicomWebRequestDep, study: UidPath, series: UidPath) -> Response:
    return await _retrieve_series_or_study(request, _create_instance_encoder(request), study, series)


@router.get(INSTANCE_PATH, **describe_responses("multipart/related", DICOM_MEDIA_TYPE))
async def retrieve_instance(
    request: DicomWebRequestDep, study: UidPath, series: UidPath, instance: UidPath
) -> Response:
    return await _retrieve_instance_resource(
        request, _create_instance_encoder(request, (DICOM_MEDIA_TYPE, False)), study, series, instance
    )


@router.get(STUDY_PATH + "/metadata", **_METADATA_ROUTE_OPTIONS)
async def retrieve_study_metadata(request: DicomWebRequestDep, study: UidPath) -> Response:
    return await _retrieve_series_or_study(request, _create_metadata_encoder(request), study)


@router.get(SERIES_PATH + "/metadata", **_METADATA_ROUTE_OPTIONS)
async def retrieve_series_metadata(request: DicomWebRequestDep, study: UidPath, series: UidPath) -> Response:
    return await _retrieve_series_or_study(request, _create_metadata_encoder(request), study, series)


@router.get(INSTANCE_PATH + "/metadata", **_METADATA_ROUTE_OPTIONS)
async def retrieve_instance_metadata(
    request: DicomWebRequestDep, study: UidPath, series: UidPath, instance: UidPath
) -> Response:
    return await _retrieve_instance_resource(
        request, _create_metadata_encoder(request), study, series, instance
    )


@router.get(INSTANCE_PATH + "/frames/{frames}", **describe_responses("multipart/related"))
async def retrieve_frames(
    request: DicomWebRequestDep,
    study: UidPath,
    series: UidPath,
    instance: UidPath,
    frames: Annotated[str, Path(examples=["1,2"])],
) -> Response:
    if not re.fullmatch(r"[1-9][0-9]{0,8}(,[1-9][0-9]{0,8})*", frames):
        raise BodyrangeError(
            "bad_request", "The frame list must be comma-separated integers, counted from 1."
        )
    numbers = list(dict.fromkeys(map(int, frames.split(","))))
    names = [f"frames/{number}" for number in numbers]
    encode = _create_bulk_data_encoder(request, lambda view: view.iter_frames(numbers, request.accept), names)
    return await _retrieve_instance_resource(request, encode, study, series, instance)


@router.get(INSTANCE_PATH + "/bulk/{attribute:path}", **describe_responses("multipart/related"))
async def retrieve_bulk_data(
    request: DicomWebRequestDep, study: UidPath, series: UidPath, instance: UidPath, attribute: str
) -> Response:
    """Retrieve the value that a BulkDataURI in the metadata refers to."""
    encode = _create_bulk_data_encoder(
        request,
        lambda view: view.iter_bulk_data(attribute, request.accept),
        repeat(f"bulk/{quote(attribute)}"),
    )
    return await _retrieve_instance_resource(request, encode, study, series, instance)


@download_router.get("/v1/series/{uid}/dicom", **describe_responses(ZIP_MEDIA_TYPE))
async def download_series(
    request: DicomWebRequestDep,
    uid: SeriesUid,
    part: Annotated[str | None, Query(description=PART_WITH_MARGIN_DESCRIPTION, examples=["heart"])] = None,
    margin_mm: BoundedMargin = 0,
) -> Response:
    """Download a zip of the series' enriched instances, or those of one part, encoded as stored."""
    request = replace(request, part_selector=parse_part_selector(part, margin_mm))
    response = await _retrieve_series_or_study(request, lambda views: _encode_zip(views, None), None, uid)
    name = f"{uid}-{request.part_selector.name}" if request.part_selector else uid
    response.headers["Content-Disposition"] = f'attachment; filename="{name}.zip"'
    return response


async def _retrieve_series_or_study(
    request: DicomWebRequest, encode: BodyEncoder, study: str | None, series: str | None = None
) -> Response:
    """Respond with ``series``, or with all of ``study`` if ``series`` is None."""

    def build_content(retrieval: RetrievalService) -> ResponseContent:
        views = (
            [retrieval.resolve_series(study, series, request.part_selector)]
            if series
            else retrieval.resolve_study(str(study), request.part_selector)
        )
        retrieval.record_retrieval(request.principal, views, request.part_selector)
        return ResponseContent(*encode(views), [view.warning for view in views])

    return await build_response(request, build_content)


async def _retrieve_instance_resource(
    request: DicomWebRequest, encode: BodyEncoder, study: str, series: str, instance: str
) -> Response:
    """Respond with an instance or its metadata, frames or bulk data.

    For a client that requests consecutive slices, the following responses are prefetched.
    """
    subresource_path = request.http_request.scope["path"].partition(f"/instances/{instance}")[2]
    cache_key = (request.principal, request.accept, request.root_url, subresource_path)

    def encode_in_memory(view: SeriesView) -> tuple[str, Chunks]:
        media_type, body = encode([view])
        return media_type, [b"".join(body)]

    def build_content(retrieval: RetrievalService) -> ResponseContent:
        view = retrieval.resolve_instance(study, series, instance, request.part_selector)
        retrieval.record_retrieval(request.principal, [view], request.part_selector)
        if view.frame_counts[instance] != 1:  # A multi-frame instance may be too large to prefetch.
            return ResponseContent(*encode([view.select_instances(instance)]), [view.warning])
        return ResponseContent(
            *retrieval.prefetcher.fetch_instance(view, instance, cache_key, encode_in_memory), [view.warning]
        )

    return await build_response(request, build_content)


def _create_instance_encoder(request: DicomWebRequest, *extra_media_types: tuple[str, bool]) -> BodyEncoder:
    media_type, is_multipart = request.accept.choose_format(
        (DICOM_MEDIA_TYPE, True), *extra_media_types, (ZIP_MEDIA_TYPE, False)
    )
    root_url = request.root_url

    def encode_instances(views: list[SeriesView]) -> tuple[str, Chunks]:
        if media_type == ZIP_MEDIA_TYPE:
            return _encode_zip(views, request.accept)
        mime_parts = (
            MessagePart(
                f"{DICOM_MEDIA_TYPE}; transfer-syntax={syntax}",
                chunks,
                root_url + view.get_resource_path(uid),
            )
            for view in views
            for uid, syntax, chunks in view.iter_files(request.accept)
        )
        return write_parts(DICOM_MEDIA_TYPE, mime_parts) if is_multipart else next(mime_parts)[:2]

    return encode_instances


def _encode_zip(views: list[SeriesView], accept: AcceptHeader | None) -> tuple[str, Chunks]:
    files = ((view, *file) for view in views for file in view.iter_files(accept))
    return ZIP_MEDIA_TYPE, stream_zip(
        (f"{view.series_uid}/{uid}.dcm", chunks) for view, uid, _, chunks in files
    )


def _create_metadata_encoder(request: DicomWebRequest) -> BodyEncoder:
    encode, root_url = choose_attribute_encoder(request.accept), request.root_url
    return lambda views: encode(dataset for view in views for dataset in view.iter_metadata(root_url))


def _create_bulk_data_encoder(
    request: DicomWebRequest,
    get_values: Callable[[SeriesView], Iterator[tuple[str, bytes]]],
    names: Iterable[str],
) -> BodyEncoder:
    """Return an encoder for the frames or bulk data of one instance.

    Args:
        request: The request to respond to.
        get_values: Yields ``(media_type, data)`` for each value in a view.
        names: Path of each value, relative to the instance's URL.
    """

    def encode_values(views: list[SeriesView]) -> tuple[str, Chunks]:
        url = request.root_url + views[0].get_resource_path(*views[0].frame_counts)
        named_values = zip(get_values(views[0]), names, strict=False)
        parts = (
            MessagePart(media_type, [data], f"{url}/{name}") for (media_type, data), name in named_values
        )
        first_part = next(parts)
        if request.accept.accepts_multipart:
            return write_parts(first_part.media_type.partition(";")[0], chain([first_part], parts))
        if next(parts, None):
            raise BodyrangeError(
                "not_acceptable", "Several frames require an Accept header that allows multipart/related."
            )
        return first_part.media_type, first_part.chunks

    return encode_values
