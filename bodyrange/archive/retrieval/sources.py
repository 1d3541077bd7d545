"""Sources of instances: the PACS, the local store, or both. The three classes have the same interface."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import IO, ClassVar, NamedTuple

from sqlalchemy import bindparam, exists, select

from bodyrange.archive.retrieval.encoding import AcceptHeader, read_json_metadata
from bodyrange.archive.retrieval.local_query import QidoQuery, search_local_store
from bodyrange.archive.retrieval.pacs_query import search_pacs
from bodyrange.concurrency import map_concurrently
from bodyrange.errors import BodyrangeError, PacsNotFoundError, PacsRefusedError
from bodyrange.io.dicom_json import JsonAttributes, get_json_value
from bodyrange.pacs import PacsClient
from bodyrange.pacs.dicomweb_client import DicomWebClient, is_missing_frame_metadata
from bodyrange.store import instances
from bodyrange.store.database import Database
from bodyrange.store.spool import Spool
from bodyrange.store.tables import JobSource, SeriesLabel, StoredInstance

SyntaxPredicate = Callable[[str], bool]
"""Returns whether an instance in the given transfer syntax can be served."""

_IS_IN_SERIES = StoredInstance.series_uid == bindparam("uid")
_SELECT_SERIES_STATUS = select(
    select(SeriesLabel.labelled_at).where(SeriesLabel.series_uid == bindparam("uid")).scalar_subquery(),
    exists().where(_IS_IN_SERIES),
    exists().where(_IS_IN_SERIES, StoredInstance.conflict_patient_key.is_not(None)),
)
_SELECT_STUDY_EXISTS = select(exists().where(StoredInstance.study_uid == bindparam("uid")))


@dataclass(frozen=True)
class PacsSource:
    """Reads instances from the PACS."""

    job_source: ClassVar[JobSource] = "pull"
    pacs: PacsClient
    concurrency: int
    """Maximum number of concurrent requests."""

    @property
    def supports_frame_retrieval(self) -> bool:
        return isinstance(self.pacs.protocol_client, DicomWebClient)

    def get_source(self, sop_uid: str) -> PacsSource:
        return self

    def search(self, query: QidoQuery, page_size: int) -> Iterator[JsonAttributes]:
        return search_pacs(self.pacs, query, page_size)

    def open_instances(
        self,
        study_uid: str,
        series_uid: str,
        sop_uids: Sequence[str],
        is_usable_syntax: SyntaxPredicate | None = None,
    ) -> Iterator[IO[bytes]]:
        """Yield an open Part 10 file for each of ``sop_uids``, in order.

        The PACS is asked to transcode an instance whose transfer syntax ``is_usable_syntax`` rejects.
        """
        return self.pacs.retrieve_instances(study_uid, series_uid, sop_uids, is_usable_syntax)

    def retrieve_frames(
        self, path: str, frame_numbers: Sequence[int], accept: AcceptHeader
    ) -> Iterator[tuple[str, bytes]]:
        """Yield the media type and bytes of frames of the instance at ``path``, without retrieving all of it."""
        assert isinstance(self.pacs.protocol_client, DicomWebClient)
        received_count = 0
        frame_list = ",".join(map(str, frame_numbers))
        accept_header = accept.format_for_frames()
        try:
            for media_type, part in self.pacs.protocol_client.iter_parts(
                f"{path}/frames/{frame_list}", accept_header
            ):
                with part:
                    yield media_type, part.read()
                received_count += 1
        except PacsNotFoundError as error:
            raise BodyrangeError("frame_not_found", "The PACS does not have a requested frame.") from error
        except PacsRefusedError as error:
            message = "The PACS refused the frame numbers or the media types in the Accept header."
            raise BodyrangeError("not_acceptable", message) from error
        if received_count < len(frame_numbers):
            raise BodyrangeError(
                "pacs_error", f"The PACS sent {received_count} of {len(frame_numbers)} frames."
            )

    def iter_metadata(
        self, study_uid: str, series_uid: str, sop_uids: Sequence[str]
    ) -> Iterator[JsonAttributes]:
        """Yield the DICOM JSON attributes of each of ``sop_uids``, in order."""
        if isinstance(client := self.pacs.protocol_client, DicomWebClient):
            return map_concurrently(
                partial(self._fetch_metadata, client, study_uid, series_uid), sop_uids, self.concurrency
            )
        return map(_read_metadata_and_close, self.open_instances(study_uid, series_uid, sop_uids))

    def _fetch_metadata(
        self, client: DicomWebClient, study_uid: str, series_uid: str, sop_uid: str
    ) -> JsonAttributes:
        if not (results := list(client.iter_metadata(study_uid, series_uid, sop_uid))):
            raise BodyrangeError("pacs_not_found", f"The PACS sent no metadata for instance {sop_uid}.")
        if is_missing_frame_metadata(results[0]) or _is_changed_by_decoding(results[0]):
            return _read_metadata_and_close(self.pacs.retrieve_instance(study_uid, series_uid, sop_uid))
        return results[0]


@dataclass(frozen=True)
class LocalSource:
    """Reads instances from the local store, falling back to the PACS for those purged in the meantime."""

    job_source: ClassVar[JobSource] = "stored"
    database: Database
    spool: Spool
    pacs: PacsClient | None

    def get_source(self, sop_uid: str) -> LocalSource:
        return self

    def search(self, query: QidoQuery, page_size: int) -> Iterator[JsonAttributes]:
        return search_local_store(self.database, self.spool, query)

    def open_instances(
        self,
        study_uid: str,
        series_uid: str,
        sop_uids: Sequence[str],
        is_usable_syntax: SyntaxPredicate | None = None,
    ) -> Iterator[IO[bytes]]:
        return map(partial(self._open_instance, study_uid, series_uid), sop_uids)

    def iter_metadata(
        self, study_uid: str, series_uid: str, sop_uids: Sequence[str]
    ) -> Iterator[JsonAttributes]:
        return map(_read_metadata_and_close, self.open_instances(study_uid, series_uid, sop_uids))

    def _open_instance(self, study_uid: str, series_uid: str, sop_uid: str) -> IO[bytes]:
        statement = select(StoredInstance).filter_by(series_uid=series_uid, sop_uid=sop_uid, superseded=False)
        with self.database.read_session() as session:
            row = session.scalar(statement.order_by(StoredInstance.id).limit(1))
        if row:
            with suppress(FileNotFoundError):
                return instances.open_instance_file(self.spool, row)
        if self.pacs:  # It has just been forwarded and purged.
            return self.pacs.retrieve_instance(study_uid, series_uid, sop_uid)
        raise BodyrangeError("instance_not_found", "The instance has been deleted.")


@dataclass(frozen=True)
class MergedSource:
    """Reads a series whose instances are split between the PACS and the local store."""

    pacs: PacsSource
    local: LocalSource
    local_sop_uids: frozenset[str]
    """The instances that are read from the local store."""
    job_source: JobSource

    def get_source(self, sop_uid: str) -> PacsSource | LocalSource:
        return self.local if sop_uid in self.local_sop_uids else self.pacs

    def search(self, query: QidoQuery, page_size: int) -> Iterator[JsonAttributes]:
        return chain(self.pacs.search(query, page_size), self.local.search(query, page_size))

    def open_instances(
        self,
        study_uid: str,
        series_uid: str,
        sop_uids: Sequence[str],
        is_usable_syntax: SyntaxPredicate | None = None,
    ) -> Iterator[IO[bytes]]:
        return self._merge_results(
            sop_uids,
            lambda source, uids: source.open_instances(study_uid, series_uid, uids, is_usable_syntax),
        )

    def iter_metadata(
        self, study_uid: str, series_uid: str, sop_uids: Sequence[str]
    ) -> Iterator[JsonAttributes]:
        return self._merge_results(
            sop_uids, lambda source, uids: source.iter_metadata(study_uid, series_uid, uids)
        )

    def _merge_results[Result](
        self,
        sop_uids: Sequence[str],
        fetch: Callable[[PacsSource | LocalSource, list[str]], Iterator[Result]],
    ) -> Iterator[Result]:
        """Call ``fetch`` on each source with its subset of ``sop_uids``, and yield the results in that order."""
        pacs_results = fetch(self.pacs, [uid for uid in sop_uids if uid not in self.local_sop_uids])
        local_results = fetch(self.local, [uid for uid in sop_uids if uid in self.local_sop_uids])
        for uid in sop_uids:
            yield next(local_results if uid in self.local_sop_uids else pacs_results)


InstanceSource = PacsSource | LocalSource | MergedSource


def _is_changed_by_decoding(instance_metadata: JsonAttributes) -> bool:
    """Return whether decoding changes the attributes. Metadata must describe the default frames: interleaved RGB."""
    photometric_interpretation = str(get_json_value(instance_metadata, "PhotometricInterpretation"))
    return (
        photometric_interpretation.startswith("YBR")
        or get_json_value(instance_metadata, "PlanarConfiguration") == 1
    )


def _read_metadata_and_close(file: IO[bytes]) -> JsonAttributes:
    with file:
        return read_json_metadata(file)


class SeriesStatus(NamedTuple):
    """What the local database has of a series."""

    labelled_at: float | None
    has_local_instances: bool
    has_conflict: bool


def get_series_status(database: Database, series_uid: str) -> SeriesStatus:
    """Query the status of a series. It runs per slice or row, so it avoids a session, which would double its cost."""
    with database.engine.connect() as connection:
        return SeriesStatus(*connection.execute(_SELECT_SERIES_STATUS, {"uid": series_uid}).one())


def has_local_study(database: Database, study_uid: str) -> bool:
    """Return whether any instance of the study is stored locally."""
    with database.engine.connect() as connection:
        return bool(connection.scalar(_SELECT_STUDY_EXISTS, {"uid": study_uid}))
