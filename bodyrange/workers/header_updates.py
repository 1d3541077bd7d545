"""Adding the equipment and patient fields to the labels of earlier releases, without reading any pixels.

The headers come from stored instances, or else from one search of the PACS at each level.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from sqlalchemy import delete, exists, select

from bodyrange.archive import search
from bodyrange.archive.publishing import read_stored_series
from bodyrange.errors import BodyrangeError, PacsOutageError
from bodyrange.io import Series, find_series_in_metadata
from bodyrange.io.dicom_json import JsonAttributes, get_json_key
from bodyrange.labels.schema import Label
from bodyrange.store import labels
from bodyrange.store.context import AppContext
from bodyrange.store.tables import PendingHeaderUpdate, SeriesLabel, UnindexedSeries
from bodyrange.workers.runtime import run_periodically
lazy from bodyrange.labels.pipeline import build_header_fields
lazy from bodyrange.pacs import PacsClient

log = logging.getLogger(__name__)

BATCH_SIZE = 10
"""The number of series per second, at most."""
_ADDED_SERIES_FIELDS = (
    *("modality", "manufacturer", "model", "station", "institution", "protocol"),
    *("image_type", "kvp", "pixel_spacing_mm"),
)
_KEYWORDS_BY_LEVEL = {
    "studies": "PatientID PatientAge PatientBirthDate PatientSex",
    "series": "Manufacturer ManufacturerModelName StationName InstitutionName ProtocolName",
    "instances": "ImageType KVP PixelSpacing ImagePositionPatient ImageOrientationPatient",
}


@contextmanager
def run_header_updates(context: AppContext) -> Iterator[None]:
    """Update pending labels in the background for the duration of the block, if there are any."""
    with context.database.read_session() as session:
        has_pending_labels = session.scalar(select(exists(PendingHeaderUpdate)))
    with ExitStack() as stack:
        if has_pending_labels:
            pacs = stack.enter_context(PacsClient(context.settings)) if context.settings.pacs_url else None
            stack.enter_context(
                run_periodically("header update", HeaderUpdater(pacs, context).update_batch, 1)
            )
        yield


class HeaderUpdater:
    """Updates the labels that ``PendingHeaderUpdate`` lists. Several processes may run one each."""

    def __init__(self, pacs: PacsClient | None, context: AppContext) -> None:
        self._pacs, self._context = pacs, context
        self._deferred_id: int | None = None

    def update_batch(self) -> int:
        """Update up to ``BATCH_SIZE`` indexed labels, newest first, and return their number.

        Raises:
            PacsOutageError: The PACS is unavailable. The label stays pending, and the next call continues
                after it, in case that series is the cause.
        """
        statement = (
            select(SeriesLabel.id, SeriesLabel.series_uid)
            .join(PendingHeaderUpdate)
            .where(~exists().where(UnindexedSeries.series_id == SeriesLabel.id))
            .order_by(PendingHeaderUpdate.series_id.desc())
        )
        if self._deferred_id:
            statement = statement.where(PendingHeaderUpdate.series_id < self._deferred_id)
        with self._context.database.read_session() as session:
            rows = session.execute(statement.limit(BATCH_SIZE)).all()
        if not rows:
            self._deferred_id = None
        for series_id, series_uid in rows:
            try:
                self._save_fields(series_id, series_uid, self._read_headers(series_uid))
            except PacsOutageError:
                self._deferred_id = series_id
                raise
        return len(rows)

    def _read_headers(self, series_uid: str) -> Series | None:
        context = self._context
        with context.database.read_session() as session:
            current = labels.get_current_label(session, series_uid)
        if current is None or current.label.series.modality:  # It has been relabelled since.
            return None
        if series := read_stored_series(context.database, context.spool, context.settings, series_uid):
            return series
        if self._pacs and current.source != "upload" and current.label.study_uid:
            return _fetch_headers(self._pacs, current.label.study_uid, series_uid, current.instances)
        return None

    def _save_fields(self, series_id: int, series_uid: str, series: Series | None) -> None:
        claim = delete(PendingHeaderUpdate).filter_by(series_id=series_id)
        with self._context.database.write_session(series_uid) as session:
            if not session.scalar(claim.returning(PendingHeaderUpdate.series_id)):
                return
            row = session.get_one(SeriesLabel, series_id)
            if not row.label.series.modality:
                labels.update_series_labels(
                    session, row, lambda label: _add_fields(label, series, row.source)
                )
                search.index_label(session, series_id, row.label)


def _fetch_headers(
    pacs: PacsClient, study_uid: str, series_uid: str, positions_mm: dict[str, list[float]]
) -> Series | None:
    """Return a series of one instance with the attributes that the PACS reports; None if it reports none."""
    slice_uids = [uid for uid, z_mm in positions_mm.items() if z_mm] or list(positions_mm)
    attributes: JsonAttributes = {}
    sop_uid_key = {"SOPInstanceUID": slice_uids[len(slice_uids) // 2]} if slice_uids else {}
    searches = (
        ("studies", {"StudyInstanceUID": study_uid}, ()),
        ("series", {"SeriesInstanceUID": series_uid}, (study_uid,)),
        ("instances", sop_uid_key, (study_uid, series_uid)),
    )
    for level, keys, parent_uids in searches:
        fields = ",".join(map(get_json_key, _KEYWORDS_BY_LEVEL[level].split()))
        try:
            row = next(pacs.search(level, keys | {"includefield": fields}, *parent_uids, page_size=1), None)
        except PacsOutageError:
            raise
        except BodyrangeError as error:
            log.warning("The PACS refuses a search for the headers of series %s: %s.", series_uid, error.code)
            row = None
        if row is None and level != "instances":
            return None
        attributes |= {tag: element for tag, element in (row or {}).items() if element.get("Value")}
    with suppress(BodyrangeError):
        return find_series_in_metadata([attributes], lambda _: b"").require_series()[0]
    return None


def _add_fields(label: Label, series: Series | None, source: str) -> Label:
    """Return ``label`` with the new fields from ``series``, unless that is absent or another patient's."""
    is_stripped = source == "upload" and label.patient_id is None
    if series is None or (series.patient.id != label.patient_id and (label.patient_id or is_stripped)):
        # Earlier releases located only CT.
        changes = {} if label.status == "unsupported" or label.series.file_name else {"modality": "CT"}
        return label.model_copy(update={"series": label.series.model_copy(update=changes)})
    fields = build_header_fields(series)
    changes = {name: getattr(fields["series"], name) for name in _ADDED_SERIES_FIELDS}
    return label.model_copy(
        update={"patient": fields["patient"], "series": label.series.model_copy(update=changes)}
    )
