"""QIDO-RS and C-FIND over the PACS and the local store combined.

Results and counts describe only what retrieval would serve, so a query for a part omits the studies,
series and instances that do not show it.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import batched, islice

from sqlalchemy import select

from bodyrange.archive.retrieval.encoding import add_bulk_data_uris
from bodyrange.archive.retrieval.local_query import QidoQuery, project_attributes
from bodyrange.archive.retrieval.series_view import SeriesView, is_document_series
from bodyrange.archive.retrieval.service import RetrievalService
from bodyrange.archive.retrieval.sources import InstanceSource, has_local_study
from bodyrange.archive.study_owner import StudyOwner
from bodyrange.concurrency import map_concurrently
from bodyrange.errors import BodyrangeError, PacsRefusedError
from bodyrange.io.dicom_json import JsonAttributes, build_json_attributes, get_json_key, get_json_value
from bodyrange.io.patient_key import compute_json_patient_key
from bodyrange.labels.selection import PartSelector
from bodyrange.pacs import ResultsTruncatedError, build_resource_path
from bodyrange.pacs.query_levels import (
    SERIES_INSTANCE_COUNT_TAG,
    UID_KEYWORD_BY_LEVEL,
    get_reported_count,
    list_levels_through,
)
from bodyrange.store.tables import SeriesLabel, StoredInstance

_STUDY_BATCH_SIZE = 26
"""A viewer's page of 25 studies, plus one that shows whether more remain."""
_STUDY_SIZE_KEYWORD = "NumberOfStudyRelatedInstances"

MAX_RESULTS = 1000
"""Maximum number of results of one query, except for instances within a study."""
MAX_LABELLED_RESULTS = 100
"""Maximum number of results of a cross-study series query for a part, which may have to label each series."""
SCAN_TIMEOUT_S = 60.0
"""How long a query may continue to skip series after its deadline for labels."""

ViewGetter = Callable[[str, str], SeriesView | None]

_MORE_RESULTS_WARNING = "There are additional results that can be requested"
_EXPLICIT_RETURN_KEYS = {
    "studies": {get_json_key("NumberOfStudyRelatedInstances"), get_json_key("NumberOfStudyRelatedSeries")},
    "series": {SERIES_INSTANCE_COUNT_TAG, get_json_key("SeriesDescription")},
    "instances": set(),
}
"""Attributes that are rewritten for a part. They are requested explicitly, or Azure omits them."""
_MIN_PAGE_SIZE = 100


def adjust_study_counts(
    service: RetrievalService,
    studies: Iterable[tuple[InstanceSource, JsonAttributes]],
    part_selector: PartSelector | None,
) -> Iterator[JsonAttributes]:
    """Yield ``studies`` with their counts as served, omitting those known to lack the part.

    No labelling job is queued. A study without labels or local instances keeps its source's counts.
    """
    for batch in batched(studies, _STUDY_BATCH_SIZE, strict=False):
        uids = [get_json_value(row, "StudyInstanceUID") for _, row in batch]
        with service.database.read_session() as session:
            labelled_uids, stored_uids = (
                set(session.scalars(select(column).where(column.in_(uids)).distinct()))
                for column in (SeriesLabel.study_uid, StoredInstance.study_uid)
            )
        recount_flags = []
        for uid, (source, row) in zip(uids, batch, strict=True):
            has_useful_labels = uid in labelled_uids and bool(
                part_selector or not get_reported_count(row, _STUDY_SIZE_KEYWORD)
            )
            is_in_both = uid in stored_uids and source is service.pacs_source
            recount_flags.append(has_useful_labels or is_in_both)
        rows = [row for (_, row), needs_recount in zip(batch, recount_flags, strict=True) if needs_recount]
        recounted = map_concurrently(
            partial(_adjust_counts, service, part_selector), rows, service.settings.pacs_prefetch
        )
        for (_, row), needs_recount in zip(batch, recount_flags, strict=True):
            result = next(recounted) if needs_recount else row
            if result:
                yield result


def _adjust_counts(
    service: RetrievalService, part_selector: PartSelector | None, study: JsonAttributes
) -> JsonAttributes | None:
    study_uid = get_json_value(study, "StudyInstanceUID")
    try:
        series = [
            row
            for row in service.list_series_rows(study_uid)
            if not (part_selector and is_document_series(row))
        ]
    except ResultsTruncatedError:
        return study
    instance_counts = [_count_served_instances(service, study_uid, row, part_selector) for row in series]
    if part_selector and all(instance_count == 0 for instance_count in instance_counts):
        return None
    served_series = [
        row for row, instance_count in zip(series, instance_counts, strict=True) if instance_count != 0
    ]
    counts = build_json_attributes(NumberOfStudyRelatedSeries=len(served_series))
    if None not in instance_counts:
        counts |= build_json_attributes(**{_STUDY_SIZE_KEYWORD: sum(filter(None, instance_counts))})
    if part_selector:
        # If a client such as OHIF requests Modality, Orthanc returns that of an arbitrary series.
        study.pop(get_json_key("Modality"), None)
        counts |= build_json_attributes(
            ModalitiesInStudy=sorted({get_json_value(row, "Modality") for row in served_series} - {None})
        )
    return study | counts


def _count_served_instances(
    service: RetrievalService, study_uid: str, series: JsonAttributes, part_selector: PartSelector | None
) -> int | None:
    """Return the number of served instances of ``series``, or None if the PACS does not report it."""
    series_uid = get_json_value(series, "SeriesInstanceUID")
    view = service.view_cache.get_view(study_uid, series, part_selector, verify_with_pacs=False)
    if view is None and service.has_local_data(series_uid):
        view = service.build_view(study_uid, series_uid, part_selector, None)
    if view is None:
        return get_reported_count(series)
    return 0 if view.is_auxiliary else len(view.frame_counts)


@dataclass
class FederatedQuery:
    """One execution of ``query`` over all sources. ``root_url`` is the base of the returned RetrieveURLs."""

    service: RetrievalService
    query: QidoQuery
    part_selector: PartSelector | None
    root_url: str
    warnings: set[str] = field(default_factory=set)
    _truncation_error: ResultsTruncatedError | None = None
    _owners: dict[str, StudyOwner] = field(default_factory=dict)

    def fetch_page(self) -> list[JsonAttributes]:
        """Return one page of results, and collect the warnings for the client in ``warnings``."""
        query, max_results = self.query, self._get_max_results()
        limit = max_results if query.limit is None else min(query.limit, max_results)
        end = query.offset + limit + 1  # One extra row shows whether more remain.
        rows = list(islice(self._iter_served_rows(end), query.offset, end))
        self.service.raise_if_labels_pending()
        if len(rows) > limit:
            self.warnings.add(_MORE_RESULTS_WARNING)
        if self._truncation_error:
            self.warnings.add("The PACS truncated the results. Narrow the search.")
        if query.list_unsupported_keys() and self.service.list_sources(query.study_uid) != [
            self.service.pacs_source
        ]:
            self.warnings.add("Keys that the local store does not support were ignored for its studies.")
        if query.ignored_parameters:
            self.warnings.add("Parameters that name no DICOM attribute were ignored.")
        return [self._add_retrieve_urls(row) for row in rows[:limit]]

    def iter_matches(self) -> Iterator[JsonAttributes]:
        """Yield all matches lazily, without URLs.

        Raises:
            ResultsTruncatedError: After the last match, if the PACS truncated its results.
        """
        yield from self._iter_served_rows(MAX_RESULTS)
        if self._truncation_error:
            raise self._truncation_error

    def _get_max_results(self) -> int:
        if self.query.level == "instances" and self.query.study_uid:
            return self.service.settings.max_instances
        is_cross_study = self.query.level == "series" and not self.query.study_uid
        return MAX_LABELLED_RESULTS if self.part_selector and is_cross_study else MAX_RESULTS

    def _iter_served_rows(self, required_count: int) -> Iterator[JsonAttributes]:
        query, matches = self.query, self._iter_source_matches(required_count)
        if query.level == "studies":
            yield from adjust_study_counts(self.service, matches, self.part_selector)
            return
        if self.part_selector and not query.series_uid:
            matches = (match for match in matches if not is_document_series(match[1]))
        get_view = lru_cache(128)(partial(self._build_view, self.service.get_deadline()))
        if query.level == "series":
            yield from self._iter_series_rows(matches, get_view)
        else:
            yield from self._iter_instance_rows(matches, get_view)

    def _iter_instance_rows(
        self, matches: Iterator[tuple[InstanceSource, JsonAttributes]], get_view: ViewGetter
    ) -> Iterator[JsonAttributes]:
        query, listed_uids = self.query, set()
        for source, row in matches:
            view = get_view(get_json_value(row, "StudyInstanceUID"), get_json_value(row, "SeriesInstanceUID"))
            if view is None and not self.part_selector:
                yield row
            elif view and self._is_instance_served(
                view, source, uid := get_json_value(row, "SOPInstanceUID")
            ):
                listed_uids.add(uid)
                yield self._enrich_row(view, row)
        if not (query.study_uid and query.series_uid) or query.keys:
            return
        if view := get_view(query.study_uid, query.series_uid):
            # Instances missing from a truncated PACS response are described from their metadata.
            unlisted_uids = [uid for uid in view.frame_counts if uid not in listed_uids]
            unlisted_view = replace(view.select_instances(*unlisted_uids), may_be_empty=True)
            for _, instance_metadata in unlisted_view.read_metadata():
                yield self._enrich_row(view, project_attributes(instance_metadata, query))
            self._truncation_error = None

    def _iter_series_rows(
        self, matches: Iterator[tuple[InstanceSource, JsonAttributes]], get_view: ViewGetter
    ) -> Iterator[JsonAttributes]:
        """Yield the served series. Those of one study are resolved concurrently, those of many studies one by one."""
        service = self.service
        for batch in batched(matches, MAX_LABELLED_RESULTS if self.query.study_uid else 1, strict=False):
            uids = [
                (get_json_value(row, "StudyInstanceUID"), get_json_value(row, "SeriesInstanceUID"))
                for _, row in batch
            ]
            views = {
                series: service.view_cache.get_view(series[0], row, self.part_selector, verify_with_pacs=True)
                for series, (_, row) in zip(uids, batch, strict=True)
            }
            if uncached := [series for series, view in views.items() if view is None]:
                built_views = map_concurrently(
                    lambda series: get_view(*series), uncached, service.settings.pacs_prefetch
                )
                views.update(zip(uncached, built_views, strict=True))
            for series, (source, row) in zip(uids, batch, strict=True):
                if (view := views[series]) is None and not self.part_selector:
                    yield row
                elif (
                    view
                    and view.frame_counts
                    and not view.is_auxiliary
                    and self._is_match_valid(view.source, source)
                ):
                    yield self._enrich_row(view, row)

    def _iter_source_matches(self, required_count: int) -> Iterator[tuple[InstanceSource, JsonAttributes]]:
        """Yield the matches of each source in turn, omitting those that an earlier source returned."""
        query = self.query
        scope = {"StudyInstanceUID": query.study_uid, "SeriesInstanceUID": query.series_uid}
        path_attributes = build_json_attributes(**{keyword: uid for keyword, uid in scope.items() if uid})
        parent_keyword = "StudyInstanceUID" if query.level == "studies" else "SeriesInstanceUID"
        uid_tags = {get_json_key("StudyInstanceUID"), get_json_key(parent_keyword)}
        fields = (uid_tags - path_attributes.keys()) | _EXPLICIT_RETURN_KEYS[query.level]
        source_query = replace(query, fields=query.fields | fields)
        dropped_tags = (
            _EXPLICIT_RETURN_KEYS["studies"] if self.part_selector and query.level != "studies" else set()
        )
        yielded_uids: set[str] = set()
        page_size = min(max(required_count, _MIN_PAGE_SIZE), 2 * MAX_RESULTS)
        for source in self.service.list_sources(query.study_uid):
            try:
                for match in source.search(source_query, page_size):
                    row = {tag: element for tag, element in match.items() if tag not in dropped_tags}
                    row |= path_attributes
                    uid = get_json_value(row, UID_KEYWORD_BY_LEVEL[query.level])
                    if uid not in yielded_uids and not self._is_foreign_row(source, row):
                        yielded_uids.add(uid)
                        yield source, row
            except ResultsTruncatedError as truncation_error:
                if not (yielded_uids or query.series_uid):  # An empty response would mean "no matches".
                    raise
                self._truncation_error = truncation_error
            except PacsRefusedError:
                # A PACS that refuses image-level queries can still send the images of a series.
                if not query.series_uid or query.keys:
                    raise

    def _is_foreign_row(self, source: InstanceSource, row: JsonAttributes) -> bool:
        """Return whether ``row`` is of another patient than the owner of its study.

        A search across studies passes on the PACS's rows unchecked unless the study is also stored locally,
        because each check costs a query.
        """
        service, study_uid = self.service, get_json_value(row, "StudyInstanceUID")
        if not study_uid or (patient_key := compute_json_patient_key(row)) is None:
            return False
        is_pacs_row = source is service.pacs_source
        if study_uid not in self._owners:
            if is_pacs_row and not (self.query.study_uid or has_local_study(service.database, study_uid)):
                return False
            self._owners[study_uid] = service.owners.get_owner(
                study_uid, patient_key if is_pacs_row else None
            )
        return self._owners[study_uid].excludes(patient_key)

    def _build_view(self, deadline: float, study_uid: str, series_uid: str) -> SeriesView | None:
        """Build the view of a series. A cross-study query without a part uses existing labels and queues no job."""
        if time.monotonic() > deadline + SCAN_TIMEOUT_S:
            raise BodyrangeError(
                "too_large",
                f"The search skipped series for over {SCAN_TIMEOUT_S:.0f} s. Restrict it by study or date.",
            )
        if self.part_selector or self.query.study_uid or self.query.series_uid:
            return self.service.build_view(study_uid, series_uid, self.part_selector, deadline)
        if self.service.has_local_data(series_uid):
            return self.service.build_view(study_uid, series_uid, None, None)
        return None

    def _is_instance_served(self, view: SeriesView, source: InstanceSource, sop_uid: str) -> bool:
        if sop_uid not in view.frame_counts or (view.is_auxiliary and not self.query.series_uid):
            return False
        return self._is_match_valid(view.source.get_source(sop_uid), source)

    def _is_match_valid(self, served_from: InstanceSource, found_in: InstanceSource) -> bool:
        """Return False if only the local copy matched the keys while the PACS's copy is the one served."""
        return (
            not self.query.keys
            or found_in is self.service.pacs_source
            or served_from is not self.service.pacs_source
        )

    def _enrich_row(self, view: SeriesView, row: JsonAttributes) -> JsonAttributes:
        if view.warning:
            self.warnings.add(view.warning)
        if self.query.level == "series" or SERIES_INSTANCE_COUNT_TAG in row:
            row |= build_json_attributes(NumberOfSeriesRelatedInstances=len(view.frame_counts))
        return view.enricher.enrich_search_result(row)

    def _add_retrieve_urls(self, row: JsonAttributes) -> JsonAttributes:
        """Return ``row`` with its RetrieveURL and bulk data URIs pointing to this service instead of the PACS."""
        try:
            url = self.root_url + build_resource_path(
                *(
                    get_json_value(row, UID_KEYWORD_BY_LEVEL[level])
                    for level in list_levels_through(self.query.level)
                )
            )
        except BodyrangeError:  # A UID that is invalid in a URL must not fail the whole query.
            url, link = self.root_url, build_json_attributes(RetrieveURL=[])
        else:
            link = build_json_attributes(RetrieveURL=url)
        return dict(sorted((add_bulk_data_uris(row, f"{url}/bulk") | link).items()))
