"""Endpoints under ``/v1/jobs``, and their request and response models."""

import asyncio
import json
import time
from datetime import UTC, datetime
from typing import Annotated, Any, Self

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from bodyrange.app.http import uploads
from bodyrange.app.http.dependencies import (
    PRINTABLE_PATTERN,
    AdminPrincipalDep,
    DatabaseDep,
    DeletionDep,
    LabelsPrincipalDep,
    PageLimit,
    QueueDep,
    SettingsDep,
    SpoolDep,
    WritePrincipalDep,
    build_page_url,
    build_url,
    has_scope,
)
from bodyrange.app.http.middleware import Problem, limit_body_size
from bodyrange.app.http.pages import JOB_EXAMPLE
from bodyrange.errors import BodyrangeError
from bodyrange.labels.schema import Label, Method
from bodyrange.modalities import Modality
from bodyrange.pacs import multipart
from bodyrange.settings import Settings
from bodyrange.store import jobs, tables
from bodyrange.store.database import Database
from bodyrange.store.jobs import JobQueue
from bodyrange.store.monitoring import record_audit_entry
from bodyrange.store.spool import Spool

router = APIRouter(prefix="/v1/jobs", tags=["Jobs"])

MAX_WAIT_S = 600
_CURSOR_PATTERN = r"^[0-9]{1,12}\.[0-9]{1,20}_[0-9a-f]{32}$"

Uid = Annotated[str, Field(pattern=r"^[0-9]+(\.[0-9]+)*$", max_length=64)]
JobId = Annotated[str, Path(pattern=PRINTABLE_PATTERN, description="The `id` from POST /v1/jobs.")]
WaitSeconds = Annotated[
    float,
    Query(
        ge=0,
        allow_inf_nan=False,
        description=f"Seconds to wait for the job to finish, capped at {MAX_WAIT_S}.",
    ),
]


class Options(BaseModel):
    """Job options. A JSON body or a form can set them instead of the query string."""

    model_config = ConfigDict(extra="forbid")

    method: Method | None = None
    wrists: bool | None = None


class UploadOptions(Options):
    keep: bool | None = None
    modality: Modality | None = None


class Pull(Options):
    """A study or a series in the configured PACS. At least one of the UIDs is required."""

    study_uid: Uid | None = None
    series_uid: Uid | None = None

    @model_validator(mode="after")
    def _require_uid(self) -> Self:
        if not (self.study_uid or self.series_uid):
            raise ValueError("study_uid or series_uid is required")
        return self


class Skipped(BaseModel):
    file: str
    reason: str
    code: str | None = Field(
        None, description="The error code if it could not be read; null if it is no scan."
    )


class Job(BaseModel):
    model_config = ConfigDict(json_schema_extra={"examples": [JOB_EXAMPLE]})

    id: str
    state: tables.JobState
    source: tables.JobSource = Field(
        description="An `upload`, instances that are `stored` here, or a `pull`."
    )
    study_uid: str | None = Field(None, description="The study to label. Null for an upload.")
    series_uid: str | None = None
    series: list[Label] = Field(description="One label for each series, once the job is done.")
    skipped: list[Skipped] = Field(description="Files that were not used, and why.")
    error: Problem | None = Field(description="Why the job failed.")
    attempts: int = Field(description="The number of times that a worker has started the job.")
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None

    @classmethod
    def from_row(cls, database: Database, job: tables.Job) -> Self:
        """Build the response for row ``job``, loading its labels from ``database`` if it is done."""
        with database.read_session() as session:
            series = jobs.get_job_labels(session, job.id) if job.state == "done" else []
        error = None
        if job.error_code:
            error = Problem.from_code(job.error_code, job.error_message or "The details have expired.")
        return cls(
            id=job.id,
            state=job.state,
            source=job.source,
            study_uid=job.study_uid,
            series_uid=job.series_uid,
            series=series,
            skipped=job.skipped,
            error=error,
            attempts=job.attempts,
            created_at=datetime.fromtimestamp(job.created_at, UTC),
            started_at=datetime.fromtimestamp(job.started_at, UTC) if job.started_at else None,
            finished_at=datetime.fromtimestamp(job.finished_at, UTC) if job.finished_at else None,
        )

    def redact_results(self) -> Self:
        """Return a copy without labels or error details, for a principal that lacks the labels scope."""
        error = self.error and Problem.from_code(
            self.error.code, "The details need a token with the labels scope."
        )
        return self.model_copy(update={"series": [], "skipped": [], "error": error})


class Jobs(BaseModel):
    jobs: list[Job] = Field(description="Newest first.")
    next: str | None = Field(description="The URL of the next page.")


def _describe_request_body() -> dict[str, Any]:
    """Return the OpenAPI request body of ``submit_job``, which reads its body manually."""
    binary = {"type": "string", "format": "binary"}
    form = {"type": "object", "properties": {"file": {"type": "array", "items": binary}}}
    media_types = ("application/zip", "application/dicom", "application/octet-stream", "multipart/related")
    content = {media_type: {"schema": binary} for media_type in media_types} | {
        "multipart/form-data": {"schema": form},
        "application/json": {"schema": Pull.model_json_schema(), "example": {"study_uid": "1.2.3"}},
    }
    return {"requestBody": {"required": True, "content": content}}


@router.post(
    "",
    status_code=202,
    response_description="The job is durably queued. `Location` is its URL.",
    responses={200: {"model": Job, "description": "The job finished within `wait`."}},
    openapi_extra=_describe_request_body(),
)
async def submit_job(
    request: Request,
    response: Response,
    database: DatabaseDep,
    spool: SpoolDep,
    queue: QueueDep,
    settings: SettingsDep,
    principal: WritePrincipalDep,
    wait: WaitSeconds = 0,
    method: Annotated[Method, Query(description="Only `default` updates the current label.")] = "default",
    wrists: Annotated[bool, Query(description="Also detect wrists.")] = False,
    keep: Annotated[
        bool, Query(description="If false, nothing of an upload is stored except this job's result.")
    ] = True,
    modality: Annotated[
        Modality | None,
        Query(description="The modality of volume files; CT by default. DICOM states its own."),
    ] = None,
) -> Job:
    """Label every series in a DICOM file, volume, zip, tar or multipart body, or a study or series in the PACS."""
    if multipart.parse_media_type(request.headers.get("content-type"))[0] == "application/json":
        job = await _submit_pull(request, database, queue, settings, method, wrists, principal)
    else:
        options = UploadOptions(method=method, wrists=wrists, keep=keep, modality=modality)
        job = await _submit_upload(request, database, spool, queue, settings, options, principal)
    if wait:
        job = await queue.wait_async(job.id, min(wait, MAX_WAIT_S))
    if job.state not in tables.UNFINISHED_STATES:
        response.status_code = 200
    elif job.source == "upload":
        await asyncio.to_thread(queue.sync_upload, job)
    response.headers["Location"] = build_url(request, f"/v1/jobs/{job.id}")
    result = await asyncio.to_thread(Job.from_row, database, job)
    if job.source == "pull" and not has_scope(request, "labels"):
        return result.redact_results()
    return result


@router.get("")
def list_jobs(
    request: Request,
    database: DatabaseDep,
    principal: LabelsPrincipalDep,
    state: Annotated[list[tables.JobState] | None, Query(description="May be repeated.")] = None,
    source: Annotated[list[tables.JobSource] | None, Query()] = None,
    unresolved: Annotated[
        bool, Query(description="Omit jobs whose series a later job has labelled.")
    ] = False,
    limit: PageLimit = 50,
    before: Annotated[
        str | None, Query(pattern=_CURSOR_PATTERN, description="The cursor from `next`.")
    ] = None,
) -> Jobs:
    """List the jobs that have not expired, filtered by state and source."""
    created_at, _, job_id = (before or "").partition("_")
    cursor = (float(created_at), job_id) if before else None
    with database.read_session() as session:
        rows = jobs.list_jobs(session, state or [], source or [], limit + 1, cursor, unresolved=unresolved)
    next_cursor = f"{rows[limit - 1].created_at}_{rows[limit - 1].id}" if len(rows) > limit else None
    next_url = build_page_url(request, "/v1/jobs", "before", next_cursor)
    return Jobs(jobs=[Job.from_row(database, row) for row in rows[:limit]], next=next_url)


@router.get("/{id}")
async def get_job(
    id: JobId, database: DatabaseDep, queue: QueueDep, principal: LabelsPrincipalDep, wait: WaitSeconds = 0
) -> Job:
    """Get a job's state, and its labels once it is done."""
    job = await queue.wait_async(id, min(wait, MAX_WAIT_S))
    return await asyncio.to_thread(Job.from_row, database, job)


@router.post("/{id}/retry", status_code=202)
def retry_job(id: JobId, database: DatabaseDep, queue: QueueDep, principal: WritePrincipalDep) -> Job:
    """Queue a failed job again, with its `id` and its options. An upload must be sent again instead."""
    with database.write_session() as session:
        job = jobs.get_job(session, id)
        if job.state != "failed" or job.source == "upload":
            raise BodyrangeError("conflict", "Only a failed job can be retried, and only if it is no upload.")
        queue.check_queue_capacity(session)
        job.attempts, job.skipped, job.not_before = 0, [], time.time()
        job.started_at = job.finished_at = job.error_code = job.error_message = None
        queue.retry(session, job, BodyrangeError("conflict", "BODYRANGE_JOB_ATTEMPTS allows no attempt."))
        record_audit_entry(session, principal, "retry", job.series_uid, job.id)
    return Job.from_row(database, job)


@router.delete(
    "/{id}",
    response_model=Job,
    response_description="The job is cancelled.",
    responses={204: {"description": "The job had finished, and is now deleted."}},
)
def delete_job(
    id: JobId, database: DatabaseDep, deletion: DeletionDep, principal: AdminPrincipalDep
) -> Job | Response:
    """Cancel a job, or delete a finished one. Its upload is deleted; its series keep their labels."""
    job = deletion.delete_job(id, principal)
    return Job.from_row(database, job) if job else Response(status_code=204)


async def _submit_upload(
    request: Request,
    database: Database,
    spool: Spool,
    queue: JobQueue,
    settings: Settings,
    options: UploadOptions,
    principal: str,
) -> tables.Job:
    def check_queue_capacity() -> None:
        with database.read_session() as session:
            queue.check_queue_capacity(session)

    await asyncio.to_thread(check_queue_capacity)
    async with uploads.create_upload_directory(spool) as directory:
        file_names, fields = {}, {}
        for part in await uploads.receive_upload(request, spool, settings, directory):
            if part.name is None and part.field in UploadOptions.model_fields:
                with part.file.open(errors="replace") as value:
                    fields[part.field] = value.read(100)
            else:
                file_names[part.file.name] = part.name
        form_options = _parse_body(UploadOptions, json.dumps(fields))
        merged_options = options.model_dump() | form_options.model_dump(exclude_none=True)
        return await asyncio.to_thread(
            queue.submit_upload, directory, file_names, principal=principal, **merged_options
        )


def _parse_body[Body: BaseModel](model: type[Body], text: str | bytes) -> Body:
    try:
        return model.model_validate_json(text)
    except ValidationError as error:
        raise RequestValidationError(
            [item | {"loc": ("body", *item["loc"])} for item in error.errors()]
        ) from None


async def _submit_pull(
    request: Request,
    database: Database,
    queue: JobQueue,
    settings: Settings,
    method: Method,
    wrists: bool,
    principal: str,
) -> tables.Job:
    limited_request = Request(request.scope, limit_body_size(request.receive))
    pull = _parse_body(
        Pull, b"".join([chunk async for chunk in uploads.iter_body_chunks(limited_request, settings)])
    )
    if settings.pacs_url is None:
        raise BodyrangeError("no_pacs", "No PACS is configured. Set BODYRANGE_PACS_URL, or upload the files.")

    def submit_job_row() -> tables.Job:
        with database.write_session(*filter(None, [pull.series_uid])) as session:
            return queue.submit(
                session,
                "pull",
                study_uid=pull.study_uid,
                series_uid=pull.series_uid,
                method=pull.method or method,
                wrists=wrists if pull.wrists is None else pull.wrists,
                principal=principal,
            )

    return await asyncio.to_thread(submit_job_row)
