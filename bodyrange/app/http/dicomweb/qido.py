"""QIDO-RS: the search transaction (PS3.18 10.6)."""

from fastapi import APIRouter, Response

from bodyrange.app.http.dicomweb.messages import (
    DICOM_JSON,
    NON_SEARCH_PARAMETERS,
    DicomWebRequest,
    DicomWebRequestDep,
    ResponseContent,
    UidPath,
    build_response,
    choose_attribute_encoder,
    describe_responses,
)
from bodyrange.archive.retrieval.federated_query import FederatedQuery
from bodyrange.archive.retrieval.local_query import QidoQuery
from bodyrange.archive.retrieval.query_audit import audit_matches
from bodyrange.archive.retrieval.service import RetrievalService

router = APIRouter()

_SEARCH_ROUTE_OPTIONS = describe_responses(DICOM_JSON)
_SEARCH_ROUTE_OPTIONS["responses"][204] = {"description": "Nothing matches."}


@router.get("/studies", **_SEARCH_ROUTE_OPTIONS)
async def search_for_studies(request: DicomWebRequestDep) -> Response:
    """Search without labelling. Under a part, omit the studies whose labels show that they lack it."""
    return await _run_search(request, QidoQuery("studies"))


@router.get("/series", **_SEARCH_ROUTE_OPTIONS)
async def search_for_all_series(request: DicomWebRequestDep) -> Response:
    return await _run_search(request, QidoQuery("series"))


@router.get("/instances", **_SEARCH_ROUTE_OPTIONS)
async def search_for_all_instances(request: DicomWebRequestDep) -> Response:
    return await _run_search(request, QidoQuery("instances"))


@router.get("/studies/{study}/series", **_SEARCH_ROUTE_OPTIONS)
async def search_for_series_of_study(request: DicomWebRequestDep, study: UidPath) -> Response:
    return await _run_search(request, QidoQuery("series", study))


@router.get("/studies/{study}/instances", **_SEARCH_ROUTE_OPTIONS)
async def search_for_instances_of_study(request: DicomWebRequestDep, study: UidPath) -> Response:
    return await _run_search(request, QidoQuery("instances", study))


@router.get("/studies/{study}/series/{series}/instances", **_SEARCH_ROUTE_OPTIONS)
async def search_for_instances_of_series(
    request: DicomWebRequestDep, study: UidPath, series: UidPath
) -> Response:
    return await _run_search(request, QidoQuery("instances", study, series))


async def _run_search(request: DicomWebRequest, query: QidoQuery) -> Response:
    query.add_parameters(
        item
        for item in request.http_request.query_params.multi_items()
        if item[0] not in NON_SEARCH_PARAMETERS
    )
    encode, root_url = choose_attribute_encoder(request.accept), request.root_url

    def build_content(retrieval: RetrievalService) -> ResponseContent:
        search = FederatedQuery(retrieval, query, request.part_selector, root_url)
        results = list(
            audit_matches(retrieval.database, request.principal, "qido", query, search.fetch_page())
        )
        if not results:
            return ResponseContent(None, [], search.warnings)
        return ResponseContent(*encode(results), search.warnings)

    return await build_response(request, build_content)
