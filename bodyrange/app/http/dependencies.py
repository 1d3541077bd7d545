"""FastAPI dependencies, and helpers that handlers share.

Covers the members of ``AppContext``, authentication and scopes, common parameters, absolute URLs, and
waiting for on-demand labels.
"""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from anyio import to_thread
from fastapi import Depends, Path, Query, Request, Security
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from bodyrange.app.auth import InvalidTokenError, Principal
from bodyrange.archive.ingest import Ingestor
from bodyrange.archive.retention import DeletionService
from bodyrange.archive.retrieval.label_resolution import LabelsPendingError
from bodyrange.archive.retrieval.service import RetrievalService
from bodyrange.archive.routes_file import RoutesFile
from bodyrange.errors import BodyrangeError
from bodyrange.settings import Settings
from bodyrange.store.context import AppContext, WorkerRegistry
from bodyrange.store.database import Database
from bodyrange.store.jobs import JobQueue
from bodyrange.store.spool import Spool

PRINTABLE_PATTERN = r"^[ -~]{1,128}$"
"""Accepts malformed ids, so that they can be looked up, but not NUL, which PostgreSQL rejects."""
PART_DESCRIPTION = (
    "An organ, a region, vertebrae such as `L3` or `T12..L5`, `wrists`, "
    "or body coordinates such as `0.62..0.85`."
)

SeriesUid = Annotated[
    str, Path(pattern=PRINTABLE_PATTERN, description="SeriesInstanceUID.", examples=["1.2.3.4"])
]
Force = Annotated[bool, Query(description="Also delete images that the PACS is not known to have.")]
PageLimit = Annotated[int, Query(ge=1, le=1000)]
"""Maximum number of rows on a page."""
PageOffset = Annotated[int, Query(ge=0, lt=2**30, description="The number of rows to skip.")]

_create_margin_query = partial(Query, ge=0, description="Extends the part at both ends, in mm.")
Margin = Annotated[float, _create_margin_query()]
BoundedMargin = Annotated[float, _create_margin_query(le=3000)]
"""The margin of a retrieval, whose published schema also has a maximum."""


_bearer = HTTPBearer(
    auto_error=False,
    description="An API token, or an access token of the OpenID Connect provider. Not required without either.",
)


def _inject_context_member(name: str) -> Any:
    """Return a dependency that resolves to attribute ``name`` of the ``AppContext``."""

    async def get_member(request: Request) -> Any:
        return getattr(request.app.state.context, name)

    return Depends(get_member)


def _inject_service(service_class: Callable[[AppContext], object]) -> Any:
    """Return a dependency that constructs the stateless ``service_class`` from the ``AppContext``."""

    async def create_service(request: Request) -> Any:
        return service_class(request.app.state.context)

    return Depends(create_service)


async def _authenticate_request(
    request: Request, bearer: Annotated[HTTPAuthorizationCredentials | None, Security(_bearer)]
) -> Principal:
    state, secret = request.app.state, bearer.credentials if bearer else None
    try:
        principal: Principal | None = state.tokens.authenticate(secret)
        if principal is None and secret:
            if state.oidc is None or secret.count(".") != 2:  # A signed JWT has three parts.
                raise InvalidTokenError("the token is unknown")
            principal = await asyncio.to_thread(state.oidc.authenticate, secret)
    except InvalidTokenError as error:
        raise await asyncio.to_thread(reject_credentials, request, error) from None
    if principal is None:
        raise BodyrangeError("unauthorized", "Send a valid token, as 'Authorization: Bearer TOKEN'.")
    request.state.principal = principal
    return principal


def reject_credentials(request: Request, error: InvalidTokenError) -> BodyrangeError:
    """Audit the failed sign-in ``error``, and return the error to respond with."""
    request.app.state.context.failure_auditor.record(error.name, "sign_in_failed", error.reason)
    return BodyrangeError("unauthorized", f"Authentication failed: {error.reason}.")


PrincipalDep = Annotated[Principal, Depends(_authenticate_request)]
"""Requires a valid token, with any scopes."""


async def _get_routes_file(request: Request) -> RoutesFile:
    return request.app.state.routes_file


def _require_scope(scope: str) -> Any:
    """Return a dependency that requires a token with ``scope`` and resolves to the principal's name."""

    async def authorize_request(request: Request, principal: PrincipalDep) -> str:
        if not principal.has_scope(scope):
            auditor = request.app.state.context.failure_auditor
            detail = f"{request.scope['route'].name} needs the {scope} scope"
            await asyncio.to_thread(auditor.record, principal.name, "denied", detail)
            raise BodyrangeError("forbidden", f"This needs a token with the {scope} scope.")
        return principal.name

    return Depends(authorize_request)


DatabaseDep = Annotated[Database, _inject_context_member("database")]
DeletionDep = Annotated[DeletionService, _inject_service(DeletionService)]
IngestorDep = Annotated[Ingestor, _inject_service(Ingestor)]
QueueDep = Annotated[JobQueue, _inject_context_member("queue")]
WorkerRegistryDep = Annotated[WorkerRegistry, _inject_context_member("worker_registry")]
RoutesFileDep = Annotated[RoutesFile, Depends(_get_routes_file)]
SettingsDep = Annotated[Settings, _inject_context_member("settings")]
SpoolDep = Annotated[Spool, _inject_context_member("spool")]

# Each requires one scope and resolves to the principal's name, for the audit trail.
MetricsPrincipalDep = Annotated[str, _require_scope("metrics")]
LabelsPrincipalDep = Annotated[str, _require_scope("labels")]
"""For a route that returns no image and never queries the PACS. Any other needs ``read``."""
CorrectPrincipalDep = Annotated[str, _require_scope("correct")]
ReadPrincipalDep = Annotated[str, _require_scope("read")]
WritePrincipalDep = Annotated[str, _require_scope("write")]
AdminPrincipalDep = Annotated[str, _require_scope("admin")]


def has_scope(request: Request, scope: str) -> bool:
    """Return whether the request's principal, authorized for another scope, also has ``scope``."""
    return request.state.principal.has_scope(scope)


def build_url(request: Request, path: str) -> str:
    """Return the absolute URL under which the client of ``request`` reaches ``path``."""
    if public_url := request.app.state.context.settings.public_url:
        return public_url.rstrip("/") + path
    base_url = request.base_url
    if base_url.port is None and _is_port_omitted(request):
        base_url = base_url.replace(port=request.scope["server"][1])
    return str(base_url).rstrip("/") + path


def build_page_url(
    request: Request, path: str, cursor_parameter: str, cursor: int | str | None
) -> str | None:
    """Return the URL of another page of a listing, or None if there is no such page.

    Args:
        request: The request for the current page. Its query is retained, except for its cursors.
        path: Path of the listing.
        cursor_parameter: ``before`` for the next (older) page, ``after`` for the previous one.
        cursor: Value of that parameter, or None if there is no such page.
    """
    if cursor is None:
        return None
    url = request.url.remove_query_params(["before", "after"])
    return build_url(request, f"{path}?{url.include_query_params(**{cursor_parameter: cursor}).query}")


def _is_port_omitted(request: Request) -> bool:
    """Return whether a ``Host`` without a port comes from dicomweb-client, which always omits it.

    From any other client it means port 80 or 443, which may be a proxy's or mapped to this server's.
    """
    is_proxied = any("forwarded" in name for name in request.headers)
    return not is_proxied and request.headers.get("user-agent", "").startswith("python-requests/")


async def run_with_label_retry[Result](
    request: Request, operation: Callable[[RetrievalService], Result]
) -> Result:
    """Run ``operation`` on a thread, and rerun it once the labels it needs are ready or timed out.

    The wait occupies no thread, so any number of requests can wait at once. It ends early if the
    client of ``request`` disconnects.
    """
    state = request.app.state
    retrieval = state.retrieval_service.copy_nonblocking()
    while True:
        try:
            return await to_thread.run_sync(operation, retrieval, limiter=state.dicomweb_thread_limiter)
        except LabelsPendingError as pending:
            jobs_finished = asyncio.ensure_future(
                _wait_for_jobs(state.context.queue, pending.job_ids, retrieval.get_deadline())
            )
        disconnected = asyncio.ensure_future(_wait_for_disconnect(request))
        try:
            done, _ = await asyncio.wait([jobs_finished, disconnected], return_when=asyncio.FIRST_COMPLETED)
        finally:
            jobs_finished.cancel()
            disconnected.cancel()
        if disconnected in done:
            raise BodyrangeError("body_incomplete", "The client disconnected.")
        jobs_finished.result()


async def _wait_for_jobs(queue: JobQueue, job_ids: list[str], deadline: float) -> None:
    for job_id in job_ids:
        await queue.wait_async(job_id, deadline - time.monotonic())


async def _wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
