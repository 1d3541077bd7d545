"""DICOMweb endpoints (PS3.18), for complete series and for one body part, and the zip download."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from anyio import CapacityLimiter
from fastapi import APIRouter, Depends, FastAPI

from bodyrange.app.http.dicomweb import qido, stow, wado
from bodyrange.app.http.dicomweb.messages import set_request_part_state
from bodyrange.archive.retrieval.service import RetrievalService

DICOMWEB_THREAD_COUNT = 64
"""Size of a separate thread pool, so that requests waiting for the PACS block no other endpoint."""


@asynccontextmanager
async def _open_retrieval_service(app: FastAPI) -> AsyncIterator[None]:
    state, context = app.state, app.state.context
    retrieval = RetrievalService(context)
    with closing(retrieval) as state.retrieval_service:
        state.dicomweb_thread_limiter = CapacityLimiter(DICOMWEB_THREAD_COUNT)
        yield


router = APIRouter(lifespan=_open_retrieval_service)
router.include_router(wado.download_router, tags=["Series"])
router.include_router(stow.router, prefix="/dicomweb", tags=["DICOMweb"])
for routes in (qido.router, wado.router):
    router.include_router(routes, prefix="/dicomweb", tags=["DICOMweb"])
    router.include_router(
        routes,
        prefix="/parts/{part}/dicomweb",
        tags=["DICOMweb for one part"],
        dependencies=[Depends(set_request_part_state)],
    )
