"""A gateway without background threads, whose clock and work the test advances. It can be restarted and restored."""

import sqlite3
import time
from contextlib import ExitStack, closing
from io import BytesIO
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pydicom
from pydicom import uid
from sqlalchemy import make_url, select, update

from bodyrange.archive.completeness import StabilityMonitor
from bodyrange.archive.recovery import reconcile_spool, restore_contested_versions
from bodyrange.archive.retention import InstancePurger
from bodyrange.archive.retrieval.service import RetrievalService
from bodyrange.archive.storage_commitment import CommitmentVerifier
from bodyrange.errors import BodyrangeError
from bodyrange.models.localization.bank import Bank
from bodyrange.pacs import PacsClient
from bodyrange.pacs.connection import Destination
from bodyrange.pacs.sender import Sender
from bodyrange.store import jobs, outbox
from bodyrange.store.tables import Delivery
from bodyrange.workers.labelling_job import JobAttempt
from bodyrange.workers.outbox.dispatcher import DeliveryClaim
from bodyrange.workers.outbox.duplicates import DuplicateResolver
from bodyrange.workers.outbox.forwarder import Forwarder
from bodyrange.workers.outbox.service import process_due_series, resume_forwarding
from tests.fixtures.service import open_store
from tests.workers.outbox.driver import receive_instances


class Version(NamedTuple):
    """What distinguishes one image from another. Series 1 and 2 are in study 0, and series 3 is in study 1."""

    sop_number: int = 1
    series_number: int = 1
    patient_id: str = "A"
    pixel_value: int = 0

    @classmethod
    def from_dataset(cls, dataset):
        numbers = (
            int(value.rpartition(".")[2]) for value in (dataset.SOPInstanceUID, dataset.SeriesInstanceUID)
        )
        return cls(*numbers, dataset.PatientID, dataset.PixelData[0])

    @property
    def study_uid(self):
        return f"1.2.1.{self.series_number // 3}"

    @property
    def series_uid(self):
        return f"1.2.2.{self.series_number}"

    @property
    def sop_uid(self):
        return f"1.2.3.{self.sop_number}"

    def to_dataset(self):
        """Build a small image that is labelled ``unsupported`` without any numerical work."""
        dataset = pydicom.Dataset()
        dataset.file_meta = pydicom.FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        dataset.SOPClassUID, dataset.Modality, dataset.PatientID = uid.CTImageStorage, "OT", self.patient_id
        dataset.StudyInstanceUID, dataset.SeriesInstanceUID = self.study_uid, self.series_uid
        dataset.SOPInstanceUID = self.sop_uid
        dataset.Rows, dataset.Columns, dataset.BitsAllocated, dataset.BitsStored = 2, 2, 16, 16
        dataset.PixelData = bytes([self.pixel_value]) * 8
        return dataset


class SteppedGateway:
    """Forwards to ``pacs``, a ``FaultyPacs``, with its data in ``directory``. The caller closes it."""

    def __init__(self, directory, pacs, **settings):
        self.pacs, self._directory, self._stack = pacs, directory, ExitStack()
        self._settings = {
            "pacs_url": pacs.url,
            "forward_to": "pacs",
            "quiet_s": 0,
            "label_wait_s": 0,
        } | settings
        self._clock_offset_s, read_clock = 0.0, time.time
        self._clock_patch = mock.patch("time.time", lambda: read_clock() + self._clock_offset_s)
        self._clock_patch.start()
        self.restart()

    def close(self):
        self._stack.close()
        self._clock_patch.stop()

    def restart(self):
        self._stack.close()
        self.store = store = self._stack.enter_context(open_store(self._directory, **self._settings))
        destination = Destination.from_forward_settings(store.settings)
        client = self._stack.enter_context(
            PacsClient(store.settings, destination=None if store.settings.pacs_url else destination)
        )
        sender = self._stack.enter_context(closing(Sender(destination)))
        pacs = client if store.settings.pacs_url else None
        self._forwarder = Forwarder(
            sender, DuplicateResolver(store.database, store.spool, client), pacs, store
        )
        self._monitor = StabilityMonitor(store.spool, store.settings)
        restore_contested_versions(store)
        resume_forwarding(store.database)
        reconcile_spool(store)

    def back_up_database(self):
        with closing(sqlite3.connect(self._get_database_path())) as source:
            source.backup(backup := sqlite3.connect(":memory:"))
        with closing(backup):
            return backup.serialize()

    def restore_database(self, backup):
        self._stack.close()
        self._get_database_path().write_bytes(backup)
        self.restart()

    def receive(self, *versions):
        receive_instances(self.store, [version.to_dataset() for version in versions])

    def step(self, elapsed_s=20.0):
        """Advance the clock, and then run each due job, series check and delivery once."""
        store = self.store
        self._clock_offset_s += elapsed_s
        with store.read_session() as session:
            due_jobs = jobs.list_due_jobs(session, 100)
        for job_id, _ in due_jobs:
            self._run_job(job_id)
        process_due_series(store, self._monitor, InstancePurger(store))
        is_due = Delivery.destination == outbox.PACS_DESTINATION, Delivery.due_at <= time.time()
        with store.write_session(durable=False) as session:
            session.execute(update(Delivery).values(lease_owner="test"))
            due_deliveries = session.execute(select(Delivery.id, Delivery.series_uid).where(*is_due)).all()
        for delivery_id, series_uid in due_deliveries:
            self._forwarder.process_delivery(DeliveryClaim(delivery_id, series_uid, False, "test"))

    def drain(self):
        """Run enough steps to forward what was received, and to pass the time for which files are kept."""
        for elapsed_s in (20, 20, 20, 400, 20):
            self.step(elapsed_s)

    def list_disk_versions(self):
        paths = [*self.store.spool.instances.iterdir(), *self.store.spool.quarantine.iterdir()]
        return {Version.from_dataset(pydicom.dcmread(path)) for path in paths}

    def list_pacs_versions(self):
        return set(map(Version.from_dataset, self.pacs.stored.values()))

    def is_committed(self, version):
        return bool(CommitmentVerifier(self.store).confirm_instances([(uid.CTImageStorage, version.sop_uid)]))

    def retrieve_study(self, study_uid):
        """Return the versions that a retrieval of the study sends, before any error."""
        versions = []
        with closing(RetrievalService(self.store)) as retrieval:
            try:
                for view in retrieval.resolve_study(study_uid, None):
                    for _, instance in view.iter_outgoing():
                        file = BytesIO(b"".join(instance.read_chunks()))
                        versions.append(Version.from_dataset(pydicom.dcmread(file)))
            except BodyrangeError as error:
                assert error.code in ("study_not_found", "pacs_error"), error
        return versions

    def _get_database_path(self):
        return Path(make_url(self.store.settings.effective_database_url).database)

    def _run_job(self, job_id):
        job = self.store.queue.claim(job_id, "test")
        try:
            JobAttempt(job, Bank.load_default(), None, self.store).run()
        except BodyrangeError as error:
            with self.store.write_session() as session:
                self.store.queue.finish(session, jobs.get_job(session, job_id), "failed", error)
