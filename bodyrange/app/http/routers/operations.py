"""Endpoints for operators: liveness, readiness, service status and Prometheus metrics."""

from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel, Field
from sqlalchemy import select

from bodyrange.app.http.dependencies import (
    DatabaseDep,
    LabelsPrincipalDep,
    MetricsPrincipalDep,
    SettingsDep,
    WorkerRegistryDep,
)
from bodyrange.app.http.metrics import MetricsCollector
from bodyrange.app.http.middleware import PROBLEM_MEDIA_TYPE, Problem
from bodyrange.app.status import ServiceStatus
from bodyrange.workers.backfill import Run, list_backfill_runs

router = APIRouter(tags=["Operations"])


class Alive(BaseModel):
    status: Literal["ok"] = "ok"


class Ready(BaseModel):
    queue: Literal["redis", "threads"]
    workers: int = Field(
        description="The number of workers that have loaded their bank and compiled their kernels."
    )


@router.get("/healthz", name="liveness")
@router.head("/healthz", include_in_schema=False)
async def check_liveness() -> Alive:
    """Return 200 if the API process is running."""
    return Alive()


@router.get("/readyz", name="readiness", response_model=Ready)
@router.head("/readyz", response_model=Ready, include_in_schema=False)
def check_readiness(
    request: Request, database: DatabaseDep, worker_registry: WorkerRegistryDep
) -> Ready | Response:
    """Return 200 if a worker can run a job, otherwise 503."""
    broker = request.app.state.broker
    check_api_readiness(database)
    ready = Ready(queue="redis" if broker else "threads", workers=len(worker_registry.list_live_workers()))
    if broker and not broker.is_reachable():
        detail = "Redis is unreachable. Jobs stay queued until it returns."
    elif not ready.workers:
        detail = "No worker is ready yet. Jobs stay queued until one is."
    else:
        return ready
    problem = Problem.from_code("not_ready", detail)
    return JSONResponse(
        problem.model_dump() | ready.model_dump(), problem.status, media_type=PROBLEM_MEDIA_TYPE
    )


@router.get("/readyz/api", name="api_readiness")
@router.head("/readyz/api", include_in_schema=False)
def check_api_readiness(database: DatabaseDep) -> Alive:
    """Return 200 if this API can receive and serve, which needs the database but no worker or Redis."""
    with database.read_session() as session:
        session.execute(select(1))  # Raises if the database is down.
    return Alive()


class BackfillRuns(BaseModel):
    runs: list[Run]


@router.get("/v1/status")
def get_status(request: Request, _: LabelsPrincipalDep) -> ServiceStatus:
    """Get a verdict and its problems, and the state of the PACS, senders, Redis, workers and disk."""
    return request.app.state.monitor.get_status()


@router.get("/v1/backfill")
def get_backfill(settings: SettingsDep, _: LabelsPrincipalDep) -> BackfillRuns:
    """Get the progress of `bodyrange backfill`: the latest run for each date range, newest first."""
    return BackfillRuns(runs=list_backfill_runs(settings.data_dir))


@router.get("/metrics", name="metrics", response_class=PlainTextResponse)
def get_metrics(request: Request, database: DatabaseDep, _: MetricsPrincipalDep) -> Response:
    """Get Prometheus metrics for the whole installation. Any API process can be scraped."""
    collector = MetricsCollector(database, request.app.state.monitor.get_status())
    return Response(generate_latest(collector), media_type=CONTENT_TYPE_PLAIN_0_0_4)
