"""The correction list: the located series whose BodyPartExamined is wrong or empty, with the proposed tag."""

from collections.abc import Iterator

from pydantic import BaseModel, Field

from bodyrange.archive.search.query import iter_matching_labels
from bodyrange.labels.filters import Filters
from bodyrange.models.terms import TERMS
from bodyrange.store.database import Database
from bodyrange.store.tables import FacetGroup

_NEEDS_CORRECTION = (
    FacetGroup.status == "located",
    FacetGroup.found.in_(TERMS),
    FacetGroup.agrees.is_(False) | FacetGroup.stated.is_(None),
)


class TagCorrection(BaseModel):
    """A proposed change to one series in the PACS."""

    study_uid: str | None
    series_uid: str | None
    accession: str | None
    stated: str | None = Field(description="The series' BodyPartExamined; null if it is empty.")
    proposed: str = Field(description="The detected term, or the site's term for it.")
    code: str = Field(description="The SNOMED CT code of the detected term, for AnatomicRegionSequence.")
    code_meaning: str
    in_view: bool | None = Field(description="Whether any of the `stated` part is in view.")


def iter_tag_corrections(database: Database, filters: Filters) -> Iterator[TagCorrection]:
    """Yield a correction for each series that matches ``filters`` and needs one, newest first."""
    for label in iter_matching_labels(database, filters, group_clauses=_NEEDS_CORRECTION):
        body_part, term_name = label.body_part, str(label.body_part.found)
        yield TagCorrection(
            study_uid=label.study_uid,
            series_uid=label.series_uid,
            stated=body_part.stated,
            proposed=body_part.site_term or term_name,
            code=TERMS[term_name].code,
            code_meaning=TERMS[term_name].meaning,
            in_view=body_part.in_view,
            accession=label.accession,
        )
