"""A stateful property test of custody: no acknowledged image is lost, and no response has two patients.

``CUSTODY_EXAMPLES=50 CUSTODY_SEED=1 pytest tests/workers/outbox/test_custody_properties.py`` is the long form.
"""

import os
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from bodyrange.errors import BodyrangeError
from bodyrange.store import ledger
from tests.workers.outbox.stepped_gateway import SteppedGateway, Version

EXAMPLE_COUNT = int(os.environ.get("CUSTODY_EXAMPLES", "2"))
SEED = int(os.environ.get("CUSTODY_SEED", "0"))

SERIES_NUMBERS, PATIENT_IDS = st.integers(1, 3), st.sampled_from("AB")
VERSIONS = st.builds(Version, st.integers(1, 4), SERIES_NUMBERS, PATIENT_IDS, st.integers(0, 2))
PACS_POLICIES = {
    "keeps the first": {"overwrites": False, "duplicate_status": 0},
    "overwrites": {"overwrites": True, "duplicate_status": 0},
    "refuses": {"overwrites": False, "duplicate_status": 0x0111},
}


class CustodyMachine(RuleBasedStateMachine):
    def __init__(self, pacs, policy):
        super().__init__()
        pacs.reset()
        vars(pacs).update(PACS_POLICIES[policy], is_searchable=True)
        self._directory = Path(tempfile.mkdtemp())
        self._gateway, self._backup = SteppedGateway(self._directory, pacs), None
        self._sent = []
        self._acknowledged = {}
        """Each version that must exist, with the forms that the PACS's corrections have given it."""
        self._forgotten = set()
        """Versions in the PACS whose ledger entries a deletion or a restore has removed."""

    def teardown(self):
        self._gateway.close()
        shutil.rmtree(self._directory)

    @initialize(version=VERSIONS)
    def send_first_series(self, version):
        self.send([version, version._replace(sop_number=5)], True)

    @rule(versions=st.lists(VERSIONS, min_size=1, max_size=2), drains=st.booleans())
    def send(self, versions, drains):
        self._gateway.receive(*versions)
        self._sent += versions
        for version in versions:
            self._acknowledged.setdefault(version, {version})
        if drains:
            self._gateway.drain()

    @rule(
        data=st.data(),
        changes=st.fixed_dictionaries(
            {},
            optional={
                "pixel_value": st.integers(0, 2),
                "patient_id": PATIENT_IDS,
                "series_number": SERIES_NUMBERS,
            },
        ),
        drains=st.booleans(),
    )
    def resend(self, data, changes, drains):
        self.send([data.draw(st.sampled_from(self._sent))._replace(**changes)], drains)

    @rule(fault=st.sampled_from([None, None, "error", "lost answer"]), elapsed_s=st.sampled_from([20, 400]))
    def run_gateway(self, fault, elapsed_s):
        self._gateway.pacs.fault = lambda _: fault
        self._gateway.step(elapsed_s)
        self._gateway.pacs.fault = lambda _: None

    @rule(series_number=SERIES_NUMBERS, patient_id=PATIENT_IDS)
    def correct_patient_in_pacs(self, series_number, patient_id):
        for dataset in self._gateway.pacs.stored.values():
            if dataset.StudyInstanceUID == Version(series_number=series_number).study_uid:
                version, dataset.PatientID = Version.from_dataset(dataset), patient_id
                for forms in self._acknowledged.values():
                    if version in forms:
                        forms.add(Version.from_dataset(dataset))

    @rule(series_number=SERIES_NUMBERS, is_conflict=st.booleans(), force=st.booleans())
    def delete(self, series_number, is_conflict, force):
        deletion, before = self._gateway.store.deletion, self._gateway.list_disk_versions()
        delete = deletion.delete_conflict if is_conflict else deletion.delete_series
        try:
            delete(Version(series_number=series_number).series_uid, "operator", force=force)
        except BodyrangeError as error:
            assert error.code == "series_not_found" or (error.code == "only_copy" and not force)
            assert self._gateway.list_disk_versions() == before
        if force:
            deleted = before - self._gateway.list_disk_versions()
            self._acknowledged = {
                version: forms for version, forms in self._acknowledged.items() if not forms & deleted
            }
        self._record_forgotten_versions()

    @rule()
    def restart(self):
        self._gateway.restart()

    @rule()
    def back_up(self):
        self._backup = self._gateway.back_up_database()

    @precondition(lambda self: self._backup)
    @rule()
    def restore(self):
        self._gateway.restore_database(self._backup)
        self._record_forgotten_versions()

    @invariant()
    def check_acknowledged_versions_exist(self):
        existing = self._gateway.list_disk_versions() | self._gateway.list_pacs_versions()
        lost = [version for version, forms in self._acknowledged.items() if not forms & existing]
        assert [version for version in lost if not self._is_beyond_limit(version)] == []

    @invariant()
    def check_responses_have_one_patient(self):
        for study_uid in {version.study_uid for version in self._sent}:
            assert len({version.patient_id for version in self._gateway.retrieve_study(study_uid)}) <= 1

    def _record_forgotten_versions(self):
        with self._gateway.store.read_session() as session:
            known = {(entry.sop_uid, entry.series_uid) for entry in ledger.list_entries(session)}
        in_pacs = self._gateway.list_pacs_versions()
        self._forgotten |= {
            version for version in in_pacs if (version.sop_uid, version.series_uid) not in known
        }

    def _is_beyond_limit(self, version):
        """The documented limit: the reuse of a UID in another series is noticed only while the ledger has it."""
        series_numbers = defaultdict(set)
        for sent in self._sent:
            series_numbers[sent.sop_number].add(sent.series_number)
        is_forgotten = any(other.sop_number == version.sop_number for other in self._forgotten)
        return is_forgotten and len(series_numbers[version.sop_number]) > 1


@pytest.mark.parametrize("policy", PACS_POLICIES)
def test_custody_invariants_hold(faulty_pacs, policy):
    options = settings(
        max_examples=EXAMPLE_COUNT,
        stateful_step_count=15,
        derandomize=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(SEED)(lambda: CustodyMachine(faulty_pacs, policy)), settings=options)
