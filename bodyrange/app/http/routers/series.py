"""Endpoints for labelled series: labels, previews, subsets and deletion."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field
from sqlalchemy import select

from bodyrange.app.http.dependencies import (
    AdminPrincipalDep,
    DatabaseDep,
    DeletionDep,
    Force,
    LabelsPrincipalDep,
    ReadPrincipalDep,
    SeriesUid,
    SettingsDep,
    SpoolDep,
    run_with_label_retry,
)
from bodyrange.app.http.pages import LABEL_EXAMPLE
from bodyrange.archive import custody
from bodyrange.archive.retrieval.service import RetrievalService
from bodyrange.errors import BodyrangeError, NoInstancesError
from bodyrange.labels import preview
from bodyrange.labels.schema import Label, Range
from bodyrange.labels.selection import PartSelector
from bodyrange.models.anatomy import (
    LANDMARKS,
    ORGAN_SIDES,
    ORGANS,
    REGIONS,
    VERTEBRAE,
    Landmark,
    OrganSide,
    Part,
)
from bodyrange.store import labels
from bodyrange.store.database import Database
from bodyrange.store.monitoring import record_audit_entry
from bodyrange.store.tables import SeriesDetail

router = APIRouter(prefix="/v1", tags=["Series"])


class Anatomy(BaseModel):
    landmarks: dict[str, Landmark] = Field(description="In order from inferior to superior.")
    vertebrae: dict[str, Landmark] = Field(description="In order from superior to inferior.")
    organs: dict[str, Part]
    sides: dict[str, OrganSide] = Field(description="The left and the right of each paired organ.")
    regions: dict[str, Part]


class Subset(BaseModel):
    instances: int = Field(description="The number of instances in the download. 0 if none is available.")
    z_mm: Range | None = Field(description="The part's range, if it is in view.")
    warning: str | None = Field(description="Why the download would contain more than the part.")
    label: Label = Field(
        description="The label that selects the instances. The series is relabelled if it is out of date."
    )


@router.get(
    "/series/{uid}/preview.png", response_class=Response, responses={200: {"content": {"image/png": {}}}}
)
def draw_preview(
    database: DatabaseDep,
    principal: ReadPrincipalDep,
    uid: SeriesUid,
    plain: Annotated[
        bool, Query(description="Omit the annotations. The views then span exactly the label's `z_mm`.")
    ] = False,
) -> Response:
    """Get a coronal and a sagittal view with the label drawn on them, even after the pixels expire.

    The header `View-Edges-Mm` gives x of the coronal view's two edges, then y of the sagittal view's.
    """
    with database.write_session(uid) as session:
        row = labels.get_label_row(session, uid)
        if (encoded_views := session.scalar(select(SeriesDetail.views).filter_by(id=row.id))) is None:
            raise BodyrangeError(
                "preview_not_found", "The series is not a CT or MR volume, so it has no preview."
            )
        record_audit_entry(session, principal, "preview", uid)
    draw = preview.render_plain_preview if plain else preview.render_preview
    decoded_views = preview.PreviewViews.from_bytes(encoded_views)
    edges_mm = (*decoded_views.coronal.edges_mm, *decoded_views.sagittal.edges_mm)
    headers = {"View-Edges-Mm": ",".join(f"{mm:.1f}" for mm in edges_mm)}
    return Response(draw(decoded_views, row.label), headers=headers, media_type="image/png")


@router.get("/anatomy")
def describe_anatomy(_: LabelsPrincipalDep) -> Anatomy:
    """List the landmarks, and the two landmarks that bound each part."""
    return Anatomy(
        landmarks=LANDMARKS, vertebrae=VERTEBRAE, organs=ORGANS, sides=ORGAN_SIDES, regions=REGIONS
    )


@router.get("/series/{uid}/subset")
async def describe_subset(
    request: Request,
    database: DatabaseDep,
    _: ReadPrincipalDep,
    uid: SeriesUid,
    part: Annotated[str | None, Query(description="The part, as in a download.", examples=["heart"])] = None,
) -> Subset:
    """Describe what a download of the series, or of one part, would contain."""
    part_selector = PartSelector.parse(part) if part else None
    return await run_with_label_retry(request, partial(_build_subset, database, uid, part_selector))


def _build_subset(
    database: Database, uid: str, part_selector: PartSelector | None, retrieval: RetrievalService
) -> Subset:
    try:
        view = retrieval.resolve_series(None, uid, part_selector)
        instance_count, warning = len(view.frame_counts), view.warning
    except NoInstancesError:
        instance_count, warning = 0, None
    with database.read_session() as session:
        label = labels.get_label_row(session, uid).label
    bounds_mm = part_selector.get_z_range_mm(label) if part_selector else None
    z_mm = Range(bottom=round(bounds_mm[0], 2), top=round(bounds_mm[1], 2)) if bounds_mm else None
    return Subset(instances=instance_count, z_mm=z_mm, warning=warning, label=label)


@router.get(
    "/series/{uid}",
    responses={200: {"content": {"application/json": {"example": LABEL_EXAMPLE}}}},
)
def get_series(uid: SeriesUid, database: DatabaseDep, principal: LabelsPrincipalDep) -> Label:
    """Get the series' current label."""
    with database.read_session() as session:
        return labels.get_label_row(session, uid).label


@router.get("/series/{uid}/custody")
def get_custody(
    uid: SeriesUid, database: DatabaseDep, spool: SpoolDep, settings: SettingsDep, _: LabelsPrincipalDep
) -> custody.Custody:
    """Get whose series this is, even before it has a label, and which copies of its instances are known."""
    with database.read_session() as session:
        return custody.get_custody(session, spool, uid, is_forwarding=bool(settings.forward_to))


@router.delete("/series/{uid}", status_code=204)
def delete_series(
    uid: SeriesUid, deletion: DeletionDep, principal: AdminPrincipalDep, force: Force = False
) -> None:
    """Delete the series' pixels, label, preview and prototype. Nothing is deleted from the PACS."""
    deletion.delete_series(uid, principal, force=force)
