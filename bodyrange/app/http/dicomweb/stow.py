"""STOW-RS: the store transaction (PS3.18 10.5)."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response

from bodyrange.app.http import uploads
from bodyrange.app.http.dependencies import IngestorDep, SettingsDep, SpoolDep, WritePrincipalDep, build_url
from bodyrange.app.http.dicomweb.messages import (
    DICOM_JSON,
    DICOM_XML,
    JSON_MEDIA_TYPE,
    UidPath,
    describe_responses,
    parse_accept,
    to_json,
    to_xml,
)
from bodyrange.archive.ingest import Ingestor
from bodyrange.archive.instance_files import IngestResult
from bodyrange.archive.retrieval.encoding import DICOM_MEDIA_TYPE, read_json_metadata
from bodyrange.errors import ERRORS, BodyrangeError
from bodyrange.io.dicom_json import JsonAttributes, build_json_attributes, get_json_key, get_json_value
from bodyrange.pacs import build_resource_path, multipart
from bodyrange.pacs.dimse.association import STATUS_CANNOT_UNDERSTAND
from bodyrange.settings import Settings
from bodyrange.store.spool import Spool
from bodyrange.store.traffic import TrafficRecorder

router = APIRouter()

FAILURE_REASONS = {"bad_uid": 0xA900, "invalid_uid": 0xA900, "wrong_study": 0x0110}
"""By error code: "data set does not match SOP class" and "processing failure" (PS3.18 I.2.2)."""
ELEMENTS_DISCARDED = 0xB006
"""Warning reason for an instance that replaced a stored one with the same UID."""

_LONG_REQUEST_S = 0.3
"""Requests shorter than this do not defer labelling, which costs two more transactions."""

_STORE_ROUTE_OPTIONS: dict[str, Any] = describe_responses(DICOM_JSON) | {
    "openapi_extra": {"requestBody": {"required": True, "content": {"multipart/related": {}}}}
}
_STORE_ROUTE_OPTIONS["responses"] |= {
    202: {"description": "Some instances failed or replaced stored ones."},
    409: {"description": "No instance was stored."},
}


@router.post("/studies", **_STORE_ROUTE_OPTIONS)
async def store_instances(
    request: Request,
    ingestor: IngestorDep,
    spool: SpoolDep,
    settings: SettingsDep,
    principal: WritePrincipalDep,
) -> Response:
    """Store Part 10 files. Each series is labelled once its instances stop arriving."""
    return await _handle_store_request(request, ingestor, spool, settings, principal, None)


@router.post("/studies/{study}", **_STORE_ROUTE_OPTIONS)
async def store_instances_of_study(
    request: Request,
    ingestor: IngestorDep,
    spool: SpoolDep,
    settings: SettingsDep,
    principal: WritePrincipalDep,
    study: UidPath,
) -> Response:
    """Store Part 10 files of one study, and reject instances of any other."""
    build_resource_path(study)  # Called only to validate the UID.
    return await _handle_store_request(request, ingestor, spool, settings, principal, study)


async def _handle_store_request(
    request: Request,
    ingestor: Ingestor,
    spool: Spool,
    settings: Settings,
    principal: str,
    study_uid: str | None,
) -> Response:
    content_type, options = multipart.parse_media_type(request.headers.get("content-type"))
    part_type, _ = multipart.parse_media_type(options.get("type", DICOM_MEDIA_TYPE))
    if content_type != "multipart/related" or part_type != DICOM_MEDIA_TYPE:
        raise BodyrangeError(
            "unsupported_media_type", f'Content-Type must be multipart/related; type="{DICOM_MEDIA_TYPE}".'
        )
    media_type, _ = parse_accept(request).choose_format(
        (DICOM_JSON, False), (JSON_MEDIA_TYPE, False), (DICOM_XML, False)
    )
    traffic = request.app.state.context.traffic
    async with _track_transfer(ingestor, principal), uploads.create_upload_directory(spool) as directory:
        files = [part.file for part in await uploads.receive_upload(request, spool, settings, directory)]
        status, report = await asyncio.to_thread(
            _ingest_files, ingestor, traffic, files, principal, study_uid, build_url(request, "/dicomweb")
        )
    return Response(to_xml(report) if media_type == DICOM_XML else to_json(report), status, None, media_type)


@asynccontextmanager
async def _track_transfer(ingestor: Ingestor, principal: str) -> AsyncIterator[None]:
    """Defer labelling of the series that ``principal`` is sending while a request body arrives.

    The body may contain the rest of those series. If it fails, they are marked as maybe incomplete.
    """
    finished = asyncio.Event()

    async def defer_labelling() -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(finished.wait(), _LONG_REQUEST_S)
            return
        series_uids = await asyncio.to_thread(ingestor.extend_transfer, principal)
        await finished.wait()
        await asyncio.to_thread(ingestor.finish_transfer, series_uids)

    deferral_task = asyncio.create_task(defer_labelling())
    try:
        yield
    except Exception:
        await asyncio.to_thread(ingestor.record_rejection, principal)
        raise
    finally:
        finished.set()
        await deferral_task


def _ingest_files(
    ingestor: Ingestor,
    traffic: TrafficRecorder,
    files: list[Path],
    principal: str,
    study_uid: str | None,
    root_url: str,
) -> tuple[int, JsonAttributes]:
    """Store ``files`` and return the HTTP status and the response dataset."""
    results = ingestor.ingest_files(files, principal, study_uid)
    for result in sorted(results, key=lambda result: bool(result.error)):
        reason = ERRORS[result.error.code].meaning if result.error else None
        traffic.record("refused" if result.error else "received", principal, reason=reason)
    outcomes = {result.outcome for result in results}
    status = 409 if outcomes == {"refused"} else 202 if outcomes & {"refused", "replaced"} else 200
    return status, _build_store_response(files, results, root_url)


def _build_store_response(files: list[Path], results: list[IngestResult], root_url: str) -> JsonAttributes:
    """Build the Store Instances Response Module (PS3.18 I.1)."""
    sequences: dict[str, list[JsonAttributes]] = defaultdict(list)
    study_uids = set()
    for file, result in zip(files, results, strict=True):
        if error := result.error:
            referenced_uids = _read_referenced_uids(file)
            reason = FAILURE_REASONS.get(error.code, STATUS_CANNOT_UNDERSTAND)
            item = (
                build_json_attributes(ErrorComment=error.message[:64])
                | referenced_uids
                | build_json_attributes(FailureReason=reason)
            )
            sequences["FailedSOPSequence" if referenced_uids else "OtherFailuresSequence"].append(item)
        elif identity := result.uids:
            study_uids.add(identity.study_uid)
            item = build_json_attributes(
                ReferencedSOPClassUID=identity.sop_class_uid,
                ReferencedSOPInstanceUID=identity.sop_uid,
                RetrieveURL=root_url
                + build_resource_path(identity.study_uid, identity.series_uid, identity.sop_uid),
            )
            warning = (
                build_json_attributes(WarningReason=ELEMENTS_DISCARDED)
                if result.outcome == "replaced"
                else {}
            )
            sequences["ReferencedSOPSequence"].append(item | warning)
    study_url = [root_url + build_resource_path(*study_uids)] if len(study_uids) == 1 else []
    return dict(sorted(build_json_attributes(RetrieveURL=study_url, **sequences).items()))


def _read_referenced_uids(file: Path) -> JsonAttributes:
    """Return the SOP class and instance UIDs of a rejected ``file``, as far as they can be read."""
    dataset: JsonAttributes = {}
    with suppress(BodyrangeError), file.open("rb") as stream:
        dataset = read_json_metadata(stream, [get_json_key("SOPClassUID"), get_json_key("SOPInstanceUID")])
    uids = {f"Referenced{name}": get_json_value(dataset, name) for name in ("SOPClassUID", "SOPInstanceUID")}
    return build_json_attributes(**{name: str(uid)[:64] for name, uid in uids.items() if uid})
