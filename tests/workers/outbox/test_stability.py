"""When a received series becomes stable, and which body part term it is forwarded with."""

import time

import pytest
from pydicom import uid
from sqlalchemy import select

from bodyrange.archive import completeness, series_state
from bodyrange.archive.completeness import StabilityMonitor, get_default_stable_age_s
from bodyrange.archive.ingest import AssociationTracker
from bodyrange.labels.schema import Label
from bodyrange.labels.truncation import find_truncated_part
from bodyrange.models.anatomy import LANDMARKS, TRUNK_MM
from bodyrange.settings import Settings
from bodyrange.store import labels
from bodyrange.store.monitoring import record_incident
from bodyrange.store.tables import Incident, Job, ReceivedSeries
from tests import builders
from tests.fixtures.service import wait_until
from tests.workers.outbox.driver import (
    count_spool_files,
    get_body_parts,
    get_incident_reasons,
    load_received_series,
    publish_test_label,
    receive_instances,
    wait_for_copies,
)


@pytest.fixture
def advance_clock(monkeypatch):
    """A function that advances ``time.time`` by some seconds, for tests without background threads."""
    now = [time.time()]
    monkeypatch.setattr(time, "time", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


@pytest.fixture
def gateway(new_store, advance_clock):
    """Components with the default delays, and ``advance(seconds, datasets)``.

    That advances the clock, runs the due stability checks and returns the series' row.
    """
    store = new_store(quiet_s=3, forward_wait_s=300)
    stability_checker = StabilityMonitor(store.spool, store.settings)

    def advance_and_check(seconds, datasets):
        advance_clock(seconds)
        with store.write_session() as session:
            for row in session.scalars(
                select(ReceivedSeries).where(~ReceivedSeries.is_stable, ReceivedSeries.due_at <= time.time())
            ):
                stability_checker.check_series(session, row)
        return load_received_series(store, datasets)

    return store, advance_and_check


def receive_on_association(association, store, datasets):
    with store.spool.create_receive_directory() as directory:
        for file in builders.write_datasets(datasets, directory):
            association.ingest_file(file)


def test_default_delay_tolerates_12_s_pauses_and_ends_within_14_s(gateway, make_series):
    (store, advance), torso = gateway, make_series("torso", every=10)
    for end in range(3, len(torso) + 3, 3):
        receive_instances(store, torso[end - 3 : end])
        publish_test_label(store, torso[:end])
        assert not advance(12, torso).is_stable
    assert (row := advance(2, torso)).is_stable and row.incomplete_reason is None


def test_delay_adapts_to_longest_pause_of_sender(gateway, make_series):
    (store, advance), first, second, others = gateway, *(make_series(every=10) for _ in range(3))
    receive_instances(store, first[:3], "slow")
    advance(30, first)
    receive_instances(store, first[3:], "slow")
    for datasets, principal in ((second, "slow"), (others, "quick")):
        receive_instances(store, datasets, principal)
        publish_test_label(store, datasets)
    assert (
        advance(14, others).is_stable and not advance(17, second).is_stable and advance(4, second).is_stable
    )


def build_extent_fields(bottom, top):
    """Return the label fields of an average patient's scan between two body coordinates."""
    landmarks = {
        name: TRUNK_MM * level.coordinate
        for name, level in LANDMARKS.items()
        if bottom <= level.coordinate <= top
    }
    return {"body_coordinates": {"bottom": bottom, "top": top}, "landmarks": landmarks}


def receive_upper_chest(store, torso, principal="test"):
    """Receive the first 150 mm of ``torso``, from the neck downwards."""
    receive_instances(store, first_slices := torso[:-7:-1], principal)
    publish_test_label(store, first_slices, **build_extent_fields(0.8, 1.09))
    return first_slices


@pytest.mark.parametrize(
    ("start", "end", "expected_part"),
    [
        (1.09, 0.8, "lungs"),
        (1.09, 0.66, "lungs"),
        (1.09, 0.5, None),  # A chest scan ends inside the liver.
        (1.09, 0.1, "pelvis"),
        (1.09, -0.1, None),
        (0.78, 0.55, "liver"),
        (0.78, 0.28, None),
        (0.92, 0.63, None),  # A heart.
        (1.4, 0.9, None),  # A neck.
        (1.57, 1.4, "brain"),
        (1.57, 1.25, None),
        (-0.07, 0.21, "pelvis"),
        (-0.07, 0.35, None),
        (-0.07, 0.55, "liver"),
        (-0.07, 0.78, None),
        (-0.07, 0.93, "lungs"),
        (0.8, 1.09, None),  # It is cut where it began, not where it stopped.
        (-0.9, -0.5, None),
    ],
)
def test_truncated_part_depends_on_extent_and_arrival_order(start, end, expected_part):
    label = Label(status="located", **build_extent_fields(min(start, end), max(start, end)))
    z_mm = [TRUNK_MM * (start + (end - start) * index / 39) for index in range(40)]
    assert find_truncated_part(label, z_mm) == expected_part
    assert find_truncated_part(label, z_mm[:10] + z_mm[30:] + z_mm[10:30]) is None


def test_series_that_stops_inside_lungs_waits_through_120_s_pause(gateway, make_series):
    (store, advance), torso = gateway, make_series("torso", every=6)
    receive_upper_chest(store, torso)
    assert not advance(14, torso).is_stable and not advance(106, torso).is_stable
    receive_instances(store, torso[-7::-1])
    publish_test_label(store, torso, "CHESTABDPELVIS", **build_extent_fields(-0.07, 1.09))
    assert not advance(120, torso).is_stable
    assert (row := advance(16, torso)).is_stable and row.incomplete_reason is None


def test_series_that_stops_inside_lungs_is_incomplete_after_forward_wait(gateway, make_series):
    (store, advance), torso = gateway, make_series("torso", every=6)
    receive_upper_chest(store, torso)
    assert not advance(299, torso).is_stable
    assert "inside the lungs" in advance(2, torso).incomplete_reason


@pytest.mark.parametrize("evidence", ["count", "next series", "interleaved series"])
def test_count_or_next_series_shows_that_short_scan_is_complete(gateway, make_series, evidence):
    store, advance = gateway
    torso = make_series("torso", every=6, **{"ImagesInAcquisition": 6} if evidence == "count" else {})
    other = make_series(every=30, StudyInstanceUID=torso[0].StudyInstanceUID)
    if evidence == "interleaved series":
        receive_instances(store, other[:1])
    advance(1, other)
    receive_upper_chest(store, torso)
    advance(1, torso)
    if evidence != "count":
        receive_instances(store, other[1:])
    row = advance(13, torso)
    assert (row.is_stable, row.incomplete_reason) == (evidence != "interleaved series", None)


def test_sender_whose_pause_exceeds_forward_wait_gets_no_term(gateway, make_series):
    (store, advance), first, second = gateway, make_series(every=10), make_series(every=10)
    receive_instances(store, first[:3], "slow")
    advance(900, first)
    for datasets in (first[3:], second):
        receive_instances(store, datasets, "slow")
    publish_test_label(store, second)
    assert not advance(299, second).is_stable
    assert "paused for 900 s" in advance(2, second).incomplete_reason


def test_series_whose_check_raises_does_not_block_others(new_store, faulty_pacs, make_series, monkeypatch):
    store, broken, healthy = new_store(), make_series(every=20), make_series(every=20)
    check_series = StabilityMonitor.check_series

    def check_or_raise(monitor, session, row):
        assert row.series_uid != broken[0].SeriesInstanceUID
        check_series(monitor, session, row)

    monkeypatch.setattr(StabilityMonitor, "check_series", check_or_raise)
    for datasets in (broken, healthy):
        receive_instances(store, datasets)
        publish_test_label(store, datasets)
    with store.run_gateway():
        assert get_body_parts(wait_for_copies(faulty_pacs, healthy)) == {"CHEST"}
        monkeypatch.undo()
        assert get_body_parts(wait_for_copies(faulty_pacs, broken)) == {"CHEST"}


def test_failed_enrichment_is_listed_as_untagged(new_store, faulty_pacs, make_series):
    store, chest = new_store(), make_series(every=20)
    chest[1].add_new("OriginalAttributesSequence", "LO", "not a sequence")
    receive_instances(store, chest)
    publish_test_label(store, chest)
    with store.run_gateway():
        assert get_body_parts(wait_for_copies(faulty_pacs, chest)) == {"CHEST", None}
        assert (
            "header is malformed"
            in wait_until(lambda: get_incident_reasons(store, "untagged"), "the incident")[0]
        )


def test_open_association_defers_only_its_latest_series(gateway, make_series):
    (store, advance), first, second = gateway, make_series(every=10), make_series(every=10)
    association = AssociationTracker(store.ingestor, "CT1")
    for datasets in (first, second):
        receive_on_association(association, store, datasets)
        publish_test_label(store, datasets)
    assert advance(50, first).is_stable and not load_received_series(store, second).is_stable
    association.finish(is_aborted=False)
    assert (row := advance(5, second)).is_stable and row.incomplete_reason is None


def test_abort_marks_active_series_incomplete_until_resent(gateway, make_series):
    (store, advance), done, one, other = gateway, *(make_series(every=10) for _ in range(3))
    association = AssociationTracker(store.ingestor, "CT1")
    receive_on_association(association, store, [*done, one[0], other[0], one[1], other[1]])
    association.finish(is_aborted=True)
    for datasets in (done, one[:2], other[:2]):
        publish_test_label(store, datasets)
    assert advance(14, done).incomplete_reason is None and load_received_series(store, done).is_stable
    assert not advance(10, one).is_stable
    with store.write_session() as session:
        for datasets in (one, other):
            record_incident(
                session, datasets[0].SeriesInstanceUID, "untagged", "Aborted.", code="interrupted"
            )
    receive_instances(store, one)
    publish_test_label(store, one)
    assert advance(14, one).incomplete_reason is None and load_received_series(store, one).is_stable
    with store.read_session() as session:
        assert dict(session.execute(select(Incident.series_uid, Incident.code)).all()) == {
            one[0].SeriesInstanceUID: "resent",
            other[0].SeriesInstanceUID: "interrupted",
        }
    assert "aborted" in load_received_series(store, other).incomplete_reason


@pytest.mark.parametrize("cause", ["refused instance", "refused association", "dead process"])
def test_refusal_or_dead_process_marks_series_incomplete(gateway, make_series, cause):
    (store, advance), chest = gateway, make_series(every=10)
    receive_on_association(association := AssociationTracker(store.ingestor, "CT1"), store, chest)
    publish_test_label(store, chest)
    if cause == "refused instance":
        association.record_lost_instance()
    association.finish(is_aborted=False)
    if cause == "refused association":
        store.ingestor.record_rejection("CT1")
    if cause == "dead process":
        with store.write_session() as session:
            series_state.extend_transfer(session, chest[0].SeriesInstanceUID, "gone")
    assert not advance(14, chest).is_stable and advance(14, chest).incomplete_reason


@pytest.mark.parametrize(
    ("z_mm", "numbers", "declared_count", "expected_reason"),
    [
        (range(0, 300, 5), range(45, 105), 60, None),
        (range(0, 300, 5), range(1, 61), 61, "declare 61 images"),
        ([0, 5, 10, 20, 25, 30, 35], [1, 2, 3, 5, 6, 7, 8], 0, "gap of 10 mm"),
        ([0, 5, 10, 20, 25, 30, 35], [0] * 7, 0, "gap of 10 mm"),
        ([0, 5, 10, 200, 205, 210], range(1, 7), 0, "gap of 190 mm"),
        # A head with thinner slices at the skull base.
        ([*range(0, 40, 1), *range(40, 75, 7)], range(1, 46), 0, None),
        ([*range(0, 100, 5)] * 2, [*range(1, 21), *range(1001, 1021)], 0, None),  # Two phases.
        (range(0, 300, 10), range(1, 61, 2), 0, None),
        ([0, 5, 10, 15], range(1, 5), 0, "only 15 mm"),
        ([50] * 9, range(1, 10), 0, None),  # Bolus tracking.
    ],
)
def test_completeness_check_detects_gaps_and_missing_images(z_mm, numbers, declared_count, expected_reason):
    incompleteness = completeness.detect_incompleteness(
        {str(n): [z] for n, z in enumerate(z_mm)}, list(numbers), declared_count
    )
    assert expected_reason in incompleteness.message if expected_reason else incompleteness is None


def test_short_forward_wait_reduces_default_delay():
    settings = Settings(forward_to="PACS@localhost:104", forward_wait_s=10)
    assert get_default_stable_age_s(settings) == 5


@pytest.mark.parametrize("symptom", ["gap", "count"])
def test_incomplete_series_is_forwarded_unmodified_and_listed(new_store, faulty_pacs, make_series, symptom):
    store, chest = (
        new_store(),
        make_series(every=6, **{"ImagesInAcquisition": 61} if symptom == "count" else {}),
    )
    sent = chest[:3] + chest[5:] if symptom == "gap" else chest
    receive_instances(store, sent)
    publish_test_label(store, sent)
    with store.run_gateway():
        assert [builders.to_bytes(dataset) for dataset in wait_for_copies(faulty_pacs, sent)] == list(
            map(builders.to_bytes, sent)
        )
    assert ("gap" if symptom == "gap" else "61 images") in get_incident_reasons(store, "untagged")[0]


def test_non_ct_instances_are_forwarded_without_waiting(new_store, faulty_pacs, make_series):
    store, chest = new_store(quiet_s=100), make_series(every=20)
    others = [
        builders.make_localizer(chest[0]),
        *make_series(every=30, Modality="MR", SOPClassUID=uid.MRImageStorage),
    ]
    with store.run_gateway():
        receive_instances(store, chest + others)
        wait_for_copies(faulty_pacs, others)
    assert len(faulty_pacs.stored) == len(others) and not get_incident_reasons(store, "untagged")


def test_late_slices_that_change_label_are_untagged_and_listed(new_store, faulty_pacs, make_series):
    store, torso = new_store(), make_series("torso", every=12)
    with store.run_gateway():
        receive_instances(store, torso[:4])
        publish_test_label(store, torso[:4], "PELVIS")
        assert get_body_parts(wait_for_copies(faulty_pacs, torso[:4])) == {"PELVIS"}
        receive_instances(store, torso[4:])
        publish_test_label(store, torso, "CHESTABDPELVIS")
        assert get_body_parts(wait_for_copies(faulty_pacs, torso[4:])) == {None}
    assert get_incident_reasons(store, "contradicted") == [
        "The label has changed since the series was forwarded as PELVIS."
    ]


def test_term_contradicted_during_pacs_outage_is_not_written(new_store, faulty_pacs, make_series):
    store, torso = new_store(), make_series("torso", every=12)
    faulty_pacs.fault = lambda _: "error"
    receive_instances(store, torso[:4])
    publish_test_label(store, torso[:4], "PELVIS")
    with store.run_gateway():
        wait_until(lambda: faulty_pacs.requests, "a try")
    receive_instances(store, torso[4:])
    publish_test_label(store, torso, "CHESTABDPELVIS")
    faulty_pacs.fault = lambda _: None
    with store.run_gateway():
        assert get_body_parts(wait_for_copies(faulty_pacs, torso)) == {None}


def test_late_slice_with_unchanged_label_is_tagged(new_store, faulty_pacs, make_series):
    store, chest = new_store(), make_series(every=8)
    with store.run_gateway():
        for sent, labelled in ((chest[:-1], chest[:-1]), (chest[-1:], chest)):
            receive_instances(store, sent)
            publish_test_label(store, labelled)
            assert get_body_parts(wait_for_copies(faulty_pacs, sent)) == {"CHEST"}
    assert not get_incident_reasons(store, "contradicted") and not get_incident_reasons(store, "untagged")


def test_slices_after_purge_keep_label_and_trigger_pull(new_store, faulty_pacs, make_series):
    store, chest = new_store(forward_keep_s=0), make_series(every=8)
    early, between, beyond = chest[:3:2], chest[1:2], chest[3:]
    with store.run_gateway():
        receive_instances(store, early)
        publish_test_label(store, early, "ABDOMEN")
        wait_until(lambda: not count_spool_files(store), "the first part to be released")

    def get_pulled_uid():
        with store.read_session() as session:
            return session.scalar(select(Job.series_uid).filter_by(source="pull"))

    with new_store(forward_keep_s=0).run_gateway():
        receive_instances(store, between + beyond)
        publish_test_label(store, between + beyond, "NECKCHEST")
        assert get_body_parts(wait_for_copies(faulty_pacs, between)) == {"ABDOMEN"} and get_body_parts(
            wait_for_copies(faulty_pacs, beyond)
        ) == {None}
        assert wait_until(get_pulled_uid, "a pull") == chest[0].SeriesInstanceUID
        with store.read_session() as session:
            assert (
                labels.get_current_label(session, chest[0].SeriesInstanceUID).label.body_part.found
                == "ABDOMEN"
            )
        publish_test_label(store, chest, source="pull")
        wait_until(lambda: not count_spool_files(store), "the rest to be released")
    assert get_incident_reasons(store, "contradicted") and get_incident_reasons(store, "untagged")
