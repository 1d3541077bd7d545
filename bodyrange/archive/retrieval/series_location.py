"""Resolution of a series to the instances of its study's owner, their source, and the label that applies."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from sqlalchemy import select

from bodyrange.archive import ownership
from bodyrange.archive.retrieval.sources import InstanceSource, LocalSource, MergedSource, PacsSource
from bodyrange.archive.study_owner import StudyOwner, StudyOwnerResolver
from bodyrange.concurrency import map_concurrently
from bodyrange.errors import BodyrangeError, PacsNotFoundError, PacsRefusedError
from bodyrange.io import read_instance
from bodyrange.io.dicom_json import JsonAttributes, get_json_value
from bodyrange.io.patient_key import compute_json_patient_key, compute_patient_key
from bodyrange.pacs.query_levels import get_reported_count
from bodyrange.store import instances, labels
from bodyrange.store.database import Database
from bodyrange.store.tables import ReceivedSeries, StoredInstance

_OMITTED_WARNING = (
    "Instances were left out, because they are another patient's than the study's, or because the PACS has "
    "two patients' images under the same UIDs and returns neither. See GET /v1/clashes."
)


@dataclass(frozen=True)
class SeriesLocation:
    """The instances of one patient's series, and the source that currently has them."""

    source: InstanceSource
    sop_uids: list[str]
    owner: StudyOwner
    is_uploaded: bool = False
    has_conflict: bool = False
    warning: str | None = None
    """Why ``sop_uids`` lacks some of the instances that a source has under the series' UID."""

    def matches_label(self, current_label: labels.CurrentLabel) -> bool:
        """Return whether ``current_label`` is of this patient and covers these instances.

        Only such a label may be used to enrich or to filter them.
        """
        return (
            not self.owner.excludes(current_label.patient_key)
            and (self.is_uploaded or current_label.source != "upload")
            and current_label.contains_all(self.sop_uids)
        )

    def filter_label(self, current_label: labels.CurrentLabel | None) -> labels.CurrentLabel | None:
        """Return ``current_label`` if there are instances and it applies to them."""
        return (
            current_label if current_label and self.sop_uids and self.matches_label(current_label) else None
        )


class SourceResolver:
    """Resolves a series to its instances and to the label that applies to them. Thread-safe."""

    def __init__(
        self, database: Database, owners: StudyOwnerResolver, pacs: PacsSource | None, local: LocalSource
    ) -> None:
        self._database, self._owners, self._pacs, self._local = database, owners, pacs, local

    def locate_series(
        self, study_uid: str, series_uid: str, *, accepts_any_patient: bool = False
    ) -> tuple[SeriesLocation, labels.CurrentLabel | None]:
        """Return the location of the study owner's instances of a series, and the label if it applies to them.

        Uploaded instances are used only if the series was neither received nor found at the PACS.

        Args:
            study_uid: The StudyInstanceUID.
            series_uid: The SeriesInstanceUID.
            accepts_any_patient: If the owner has no instance, return the stored ones of the series' own patient.
        """
        # Query the local store first; otherwise an instance forwarded in between would be found in neither.
        with self._database.read_session() as session:
            has_conflict = ownership.has_conflict(session, series_uid)
            current_label = labels.get_current_label(session, series_uid)
        local_keys, is_uploaded = self._list_local_instances(study_uid, series_uid, current_label)
        series_row = self._pacs.pacs.find_series(study_uid, series_uid) if self._pacs else None
        listed_key = compute_json_patient_key(series_row) if series_row else None
        owner = self._owners.get_owner(study_uid, listed_key)
        local_key = next(filter(None, local_keys.values()), None)
        if owner.patient_key is None:
            owner = owner._replace(patient_key=listed_key or local_key)

        def locate_locally(owner: StudyOwner) -> SeriesLocation:
            sop_uids = [uid for uid, key in local_keys.items() if not owner.excludes(key)]
            warning = _OMITTED_WARNING if len(sop_uids) < len(local_keys) else None
            return SeriesLocation(self._local, sop_uids, owner, is_uploaded, has_conflict, warning)

        location = locate_locally(owner)
        if series_row:
            needs_check = has_conflict or owner.is_mixed_at_pacs or owner.excludes(listed_key)
            location = self._add_pacs_instances(
                location, (study_uid, series_uid), series_row, current_label, needs_check
            )
        if accepts_any_patient and local_keys and not location.sop_uids:
            location = locate_locally(StudyOwner(local_key))
        return location, location.filter_label(current_label)

    def find_label(self, location: SeriesLocation, series_uid: str) -> labels.CurrentLabel | None:
        """Return the current label of ``series_uid`` if it applies to the instances in ``location``."""
        with self._database.read_session() as session:
            current_label = labels.get_current_label(session, series_uid)
        return location.filter_label(current_label)

    def _list_local_instances(
        self, study_uid: str, series_uid: str, current_label: labels.CurrentLabel | None
    ) -> tuple[dict[str, str | None], bool]:
        """Return the patient key of each stored instance by SOP Instance UID, and whether they were uploaded."""
        conditions = {"study_uid": study_uid, "series_uid": series_uid, "superseded": False}
        statement = select(StoredInstance.sop_uid, StoredInstance.upload).filter_by(**conditions)
        with self._database.read_session() as session:
            rows = session.execute(statement.order_by(StoredInstance.id)).all()
            received_uids = [sop_uid for sop_uid, upload in rows if upload is None]
            sop_uids = received_uids or [sop_uid for sop_uid, _ in rows]
            if received_uids:
                patient_key = session.scalar(select(ReceivedSeries.patient).filter_by(series_uid=series_uid))
            else:
                patient_key = current_label.patient_key if current_label else None
            keys: dict[str, str | None] = dict.fromkeys(sop_uids, patient_key)
            if keys and patient_key is None:  # Release 0.1.0 neither recorded nor compared patients.
                for row in session.scalars(select(StoredInstance).filter_by(**conditions)):
                    if row.sop_uid in keys:
                        keys[row.sop_uid] = self._read_patient_key(row)
        return keys, not received_uids

    def _read_patient_key(self, row: StoredInstance) -> str | None:
        with suppress(BodyrangeError):
            return compute_patient_key(
                read_instance(instances.get_instance_file(self._local.spool, row)).patient
            )
        return None

    def _add_pacs_instances(
        self,
        local: SeriesLocation,
        uids: tuple[str, str],
        series_row: JsonAttributes,
        current_label: labels.CurrentLabel | None,
        needs_check: bool,
    ) -> SeriesLocation:
        """Merge the PACS's instances with ``local``. The PACS's copy is preferred unless it ``needs_check``."""
        assert self._pacs
        received_uids, warning = [] if local.is_uploaded else local.sop_uids, None
        if needs_check:
            pacs_uids, warning = self._list_checked_instances(uids, series_row, local.owner, received_uids)
        else:
            cached_uids = list(current_label.instances) if current_label else ()
            pacs_uids = self._pacs.pacs.list_sop_uids(*uids, get_reported_count(series_row), cached_uids)
        if not pacs_uids:
            return replace(local, warning=warning or local.warning)
        sop_uids = list(dict.fromkeys([*pacs_uids, *received_uids]))
        local_uids = frozenset(received_uids).difference(() if needs_check else pacs_uids)
        source: InstanceSource = self._pacs
        if local_uids:
            is_all_local = len(received_uids) == len(sop_uids)
            source = MergedSource(self._pacs, self._local, local_uids, "stored" if is_all_local else "pull")
        return replace(local, source=source, sop_uids=sop_uids, is_uploaded=False, warning=warning)

    def _list_checked_instances(
        self,
        uids: tuple[str, str],
        series_row: JsonAttributes,
        owner: StudyOwner,
        received_uids: Sequence[str],
    ) -> tuple[list[str], str | None]:
        """List the PACS's instances that it returns as those of ``owner``, and a warning if it has others.

        The instances ``received_uids`` are served from the local store, so they are not checked.
        """
        pacs, local_uids = self._pacs, set(received_uids)
        assert pacs
        rows = []
        with suppress(PacsRefusedError):
            rows = list(pacs.pacs.search("instances", {"includefield": "PatientID"}, *uids))
        listed_keys = [(get_json_value(row, "SOPInstanceUID"), compute_json_patient_key(row)) for row in rows]
        if len(rows) < (get_reported_count(series_row) or 1):
            listed_keys = [
                (uid, None) for uid in pacs.pacs.list_sop_uids(*uids, get_reported_count(series_row))
            ]
        candidate_uids = list(dict.fromkeys(uid for uid, key in listed_keys if not owner.excludes(key)))

        def is_returned_for_owner(sop_uid: str) -> bool:
            if sop_uid in local_uids:
                return True
            try:
                (metadata,) = pacs.iter_metadata(*uids, [sop_uid])
            except PacsNotFoundError:  # Orthanc returns neither of two patients' instances with one UID.
                return False
            return not owner.excludes(compute_json_patient_key(metadata))

        results = map_concurrently(is_returned_for_owner, candidate_uids, pacs.concurrency)
        sop_uids = [uid for uid, is_owned in zip(candidate_uids, results, strict=True) if is_owned]
        has_omitted = not local_uids.union(sop_uids).issuperset(uid for uid, _ in listed_keys)
        return sop_uids, _OMITTED_WARNING if has_omitted else None
