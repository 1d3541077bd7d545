"""Routing, from the routes file to each destination. The tests publish the labels, to control timing."""

import copy
import datetime
import threading

import pytest
from sqlalchemy import update
from typer.testing import CliRunner

from bodyrange.app.cli import app
from bodyrange.archive.routes_file import RoutesFile
from bodyrange.errors import BodyrangeError
from bodyrange.settings import Settings
from bodyrange.store import labels, outbox
from bodyrange.store.tables import RoutingTask, SeriesIdentity
from tests import builders
from tests.fixtures.faulty_pacs import FaultyPacs
from tests.fixtures.service import find_free_port, wait_until
from tests.workers.outbox.driver import (
    count_spool_files,
    get_body_parts,
    get_incident_reasons,
    get_pending_deliveries,
    load_received_series,
    publish_test_label,
    receive_instances,
    wait_for_copies,
)

LUNGS = {"parts": {"lungs": {"coverage": "complete", "z_mm": {"bottom": 350, "top": 500}}}}
THIN = {"series": {"plane": "axial", "thickness_mm": 1.0}}
L3 = {
    "vertebrae": {"L2": (0, 0, 250), "L3": (0, 0, 214), "L4": (0, 0, 178)},
    "numbering": "sure",
    "anatomy": 2,
}
ROUTES_TEMPLATE = """\
[destinations]
nodules = "{nodules}"
muscle = {{url = "{muscle}", token_file = "muscle.token"}}

[[route]]
name = "thin lungs"
when = {{part = "lungs", coverage = "complete", plane = "axial", max_thickness_mm = 1.5}}
send = "lungs"
to = "nodules"
{more}
[[route]]
name = "L3"
when = {{vertebra = "L3", sender = "CT1"}}
send = "L3.centre"
to = ["muscle"]
"""


@pytest.fixture
def destination():
    with FaultyPacs() as running:
        yield running


@pytest.fixture
def write_routes(destination, tmp_path):
    def write_file(extra_lines="", **urls):
        (tmp_path / "muscle.token").write_text("secret\n")
        urls = {"nodules": urls.get("nodules") or destination.url, "muscle": destination.url}
        (path := tmp_path / "routes.toml").write_text(ROUTES_TEMPLATE.format(more=extra_lines, **urls))
        return path

    return write_file


def select_lung_slices(chest):
    return [dataset for dataset in chest if 350 <= dataset.ImagePositionPatient[2] <= 500]


def wait_until_routed(store, datasets):
    def is_routed():
        with store.read_session() as session:
            return load_received_series(store, datasets).is_stable and not session.get(
                RoutingTask, datasets[0].SeriesInstanceUID
            )

    wait_until(is_routed, "the routes to have looked")
    wait_until(lambda: not get_pending_deliveries(store, None), "an empty outbox")


def release_held_deliveries(store):
    with store.write_session() as session:
        RoutesFile(store.settings).config.release_held_deliveries(session, "nodules", None)


@pytest.mark.parametrize("dimse", [False, True])
def test_route_sends_only_selected_part_once(
    new_store, faulty_pacs, destination, write_routes, make_series, dimse
):
    store = new_store(routes=write_routes(nodules=dimse and destination.address), forward_keep_s=0)
    thin, thick, pelvis = make_series(every=6), make_series(every=6), make_series("pelvis", every=6)
    with store.run_gateway():
        for datasets, fields in ((thin, LUNGS | THIN), (thick, LUNGS), (pelvis, THIN), (thin, LUNGS | THIN)):
            receive_instances(store, datasets)
            publish_test_label(store, datasets, **fields)
            wait_until_routed(store, datasets)
            wait_until(lambda: not count_spool_files(store), "an empty spool")
    lungs = select_lung_slices(thin)
    assert sorted(uid for request in destination.requests for uid in request) == sorted(
        dataset.SOPInstanceUID for dataset in lungs
    )
    assert get_body_parts(copies := destination.get_copies(lungs)) == {"CHEST"}
    assert copies[0].SeriesDescription.endswith(f"[lungs only, {len(lungs)} of {len(thin)}]")
    assert "only" not in faulty_pacs.get_copies(lungs)[0].SeriesDescription


@pytest.mark.parametrize("form", ["slices", "two phases", "enhanced"])
def test_single_slice_route_matches_only_configured_sender(
    new_store, destination, write_routes, make_series, form
):
    store, matching, others = (
        new_store(routes=write_routes()),
        *(make_series("abdomen", every=3) for _ in range(2)),
    )
    if form == "two phases":
        matching += [builders.copy_instance(dataset) for dataset in matching]
    with store.run_gateway():
        for datasets, principal in ((matching, "dicom:CT1"), (others, "dicom:CT2")):
            sent = [builders.make_enhanced_ct(datasets)] if form == "enhanced" else datasets
            receive_instances(store, sent, principal)
            publish_test_label(
                store, datasets, "ABDOMEN", multiframe=sent[0] if form == "enhanced" else None, **L3
            )
            wait_until_routed(store, datasets)
    (routed,) = destination.stored.values()
    (expected, *_) = (dataset for dataset in matching if dataset.ImagePositionPatient[2] == 215)
    assert (routed.SeriesInstanceUID, routed.PixelData) == (expected.SeriesInstanceUID, expected.PixelData)


def test_unavailable_destination_blocks_only_its_own_files(
    new_store, faulty_pacs, destination, write_routes, make_series
):
    routes_path = write_routes(nodules=f"dicom://AI@127.0.0.1:{find_free_port()}")
    store, torso = new_store(routes=routes_path, forward_keep_s=0), make_series("torso", every=6)
    with store.run_gateway():
        receive_instances(store, torso, "dicom:CT1")
        publish_test_label(store, torso, **LUNGS | THIN | L3)
        wait_for_copies(faulty_pacs, torso)
        wait_until(lambda: len(destination.stored) == 1, "the other destination to have its slice")
        wait_until(
            lambda: count_spool_files(store) == len(select_lung_slices(torso)), "the other files to go"
        )
        wait_until(lambda: get_pending_deliveries(store, "nodules")[0].error, "the failure")
    assert "The destination nodules cannot be reached" in get_pending_deliveries(store, "nodules")[0].error
    restarted = new_store(routes=write_routes(), forward_keep_s=0)
    release_held_deliveries(restarted)
    with restarted.run_gateway():
        wait_for_copies(destination, select_lung_slices(torso))
        wait_until(lambda: not count_spool_files(store), "an empty spool")


@pytest.mark.parametrize("policy", ["", 'uncertain = "send"'])
def test_uncertain_series_is_skipped_or_sent_complete(
    new_store, destination, write_routes, make_series, policy
):
    store, thin, thick = new_store(routes=write_routes(policy)), make_series(every=6), make_series(every=6)
    with store.run_gateway():
        for datasets, fields in ((thin, THIN), (thick, {})):
            receive_instances(store, datasets)
            publish_test_label(store, datasets, status="uncertain", reason="It is odd.", **fields)
            wait_until_routed(store, datasets)
    assert len(destination.stored) == (len(thin) if policy else 0)
    assert get_incident_reasons(store, "skipped") == (
        [] if policy else ["The label is uncertain. It is odd."]
    )


def test_interrupted_series_is_routed_only_when_complete(new_store, destination, write_routes, make_series):
    store, chest = new_store(routes=write_routes()), make_series(every=6)
    with store.run_gateway():
        receive_instances(store, chest[:5])
        store.ingestor.record_rejection("test")
        publish_test_label(store, chest[:5], **LUNGS | THIN)
        wait_until_routed(store, chest)
        assert not destination.stored and "incomplete" in get_incident_reasons(store, "skipped")[0]
        receive_instances(store, chest)
        publish_test_label(store, chest, **LUNGS | THIN)
        wait_until_routed(store, chest)
    assert len(destination.stored) == len(select_lung_slices(chest)) and not get_incident_reasons(
        store, "skipped"
    )


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ('to = "nodules"', 'to = "nodule"', "line 9: There is no destination 'nodule'"),
        ('send = "lungs"', 'send = "lung"', "line 8: 'lung' is not a part"),
        ('send = "L3.centre"', 'sent = "L3.centre"', "line 14: There is no key sent"),
        ('send = "L3.centre"', "", "line 11: The key send is missing"),
        ("max_thickness_mm", "thickness", "line 7: There is no key thickness"),
        ('"complete"', '"whole"', "line 7: The key coverage is not valid"),
        ('vertebra = "L3"', 'vertebra = "L9"', "line 13: 'L9' is not a vertebra"),
        ('name = "L3"', 'name = "thin lungs"', "line 12: There is a route named"),
        ('nodules = "http', 'nodules = "ftp', "line 2: The URL is not valid"),
        ("token_file", "tokenfile", "line 3: There is no key tokenfile"),
        ("muscle = {", "pacs = {", "line 3: A destination name"),
        ('to = "nodules"', "to = nodules", "line 9"),
        ('send = "lungs"', 'send = "lungs"\nmax_priors = 1', "line 8: The key max_priors requires"),
        ('send = "lungs"', 'send = "lungs"\nprefer = "best"', "line 9: The key prefer is not valid"),
        ("[destinations]", "[destination]", "line 1: There is no section destination"),
    ],
)
def test_routes_file_error_reports_line_number(write_routes, old, new, expected_message):
    (path := write_routes()).write_text(path.read_text().replace(old, new))
    with pytest.raises(BodyrangeError, match=expected_message):
        RoutesFile(Settings(routes=path))


def test_destination_does_not_inherit_pacs_credentials(write_routes):
    (path := write_routes()).write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    settings = Settings(routes=path, pacs_token="the PACS's", pacs_user="admin")
    nodules, muscle = RoutesFile(settings).config.destinations.values()
    assert (nodules.token, nodules.user, muscle.token) == (None, None, None)
    assert muscle.token_file.read_text() == "secret\n"


def test_routes_command_lists_matches_without_sending(new_store, destination, write_routes, make_series):
    store, thin, thick = new_store(), make_series(every=6), make_series(every=6)
    for datasets, fields in ((thin, LUNGS | THIN), (thick, LUNGS)):
        receive_instances(store, datasets)
        publish_test_label(store, datasets, **fields)
    result = CliRunner().invoke(
        app, ["routes", str(write_routes()), "--data-dir", str(store.settings.data_dir)]
    )
    assert (
        f"would take 1 series\n  {thin[0].SeriesInstanceUID}  no date  no description  "
        f"{len(select_lung_slices(thin))} instances\n" in result.stdout
    )
    assert thick[0].SeriesInstanceUID not in result.stdout and not get_pending_deliveries(store, "nodules")


def test_subset_waits_until_pacs_has_originals(new_store, faulty_pacs, write_routes, make_series):
    store, chest = new_store(routes=write_routes(nodules=faulty_pacs.url)), make_series(every=6)
    faulty_pacs.fault = lambda datasets: None if "only" in datasets[0].SeriesDescription else "busy"
    receive_instances(store, chest)
    publish_test_label(store, chest, **LUNGS | THIN)
    with store.run_gateway():
        wait_until(lambda: any(row.error for row in get_pending_deliveries(store, "nodules")), "the wait")
        faulty_pacs.fault = lambda _: None
        wait_until_routed(store, chest)
    assert {dataset.SeriesDescription for dataset in faulty_pacs.get_copies(chest)} == {
        chest[0].SeriesDescription
    }


def test_returned_subset_is_forwarded_after_originals(new_store, faulty_pacs, make_series):
    store, chest = new_store(), make_series(every=10)
    subset = copy.deepcopy(chest[2:4])
    for dataset in subset:
        dataset.SeriesDescription += " [heart only, 2 of 6]"
    receive_instances(store, subset + chest)
    publish_test_label(store, chest)
    with store.run_gateway():
        copies = wait_for_copies(faulty_pacs, chest)
    assert {dataset.SeriesDescription for dataset in copies} == {chest[0].SeriesDescription}


def test_late_slices_of_subset_keep_description_suffix(new_store, destination, write_routes, make_series):
    store, chest = new_store(routes=write_routes()), make_series(every=6)
    with store.run_gateway():
        for end, term in ((6, "CHEST"), (len(chest), "NECKCHEST")):
            receive_instances(store, chest[:end])
            publish_test_label(store, chest[:end], term, **LUNGS | THIN)
            wait_until_routed(store, chest)
    copies = destination.get_copies(select_lung_slices(chest))
    assert get_body_parts(copies) == {"CHEST", None}
    assert {dataset.SeriesDescription.partition("[")[2] for dataset in copies} == {"lungs only, 3 of 6]"}


def test_series_whose_routing_raises_does_not_block_others(
    new_store, destination, write_routes, make_series, monkeypatch
):
    store, broken, healthy = new_store(routes=write_routes()), make_series(every=6), make_series(every=6)
    get_current_label = labels.get_current_label

    def get_label_or_raise(session, series_uid):
        assert threading.current_thread().name != "routing" or series_uid != broken[0].SeriesInstanceUID
        return get_current_label(session, series_uid)

    monkeypatch.setattr(labels, "get_current_label", get_label_or_raise)
    for datasets in (broken, healthy):
        receive_instances(store, datasets)
        publish_test_label(store, datasets, **LUNGS | THIN)
    with store.run_gateway():
        wait_for_copies(destination, select_lung_slices(healthy))
        assert not destination.get_copies(select_lung_slices(broken))
        monkeypatch.undo()
        wait_for_copies(destination, select_lung_slices(broken))


@pytest.mark.parametrize(
    ("old", "new", "is_held"),
    [
        ('send = "lungs"', 'send = "heart"', True),
        ('name = "thin lungs"', 'name = "other"', True),
        ('to = "nodules"', 'to = "muscle"', True),
        ('nodules = "http://127.0.0.1', 'nodules = "http://localhost', True),
        ('to = "nodules"', 'to = ["nodules", "muscle"]', False),
    ],
)
def test_backlog_is_held_after_its_route_or_url_changes(
    new_store, destination, write_routes, make_series, old, new, is_held
):
    store, chest = new_store(routes=(path := write_routes())), make_series(every=12)
    destination.fault = lambda _: "busy"
    receive_instances(store, chest)
    publish_test_label(store, chest, **LUNGS | THIN)
    with store.run_gateway():
        wait_until(lambda: destination.requests, "an attempt")
    destination.reset()
    path.write_text(path.read_text().replace(old, new))
    with store.write_session() as session:
        (pending,) = outbox.list_pending_deliveries(
            session, "nodules", RoutesFile(store.settings).config.build_held_condition()
        )
        outbox.retry_deliveries(session, "nodules", None)
    assert pending.held == is_held
    with store.run_gateway():
        if is_held:
            receive_instances(store, other := make_series("pelvis", every=12))
            publish_test_label(store, other)
            wait_until(lambda: load_received_series(store, other).is_stable, "the outbox to have run")
            assert not destination.requests
            release_held_deliveries(store)
        wait_for_copies(destination, select_lung_slices(chest))


@pytest.mark.parametrize(
    ("term", "fields", "expected_reason"),
    [
        ("CHEST", LUNGS | THIN | L3, None),
        ("CHESTABDOMEN", LUNGS | THIN | L3, "sent as CHEST, but its label is now CHESTABDOMEN"),
        ("CHEST", THIN | L3, "no longer meets the route's condition on part"),
        ("CHEST", LUNGS | THIN | L3 | {"vertebrae": {"L3": (0, 0, 250)}}, "36 mm from the slice"),
    ],
)
def test_route_reports_contradicted_label_and_sends_nothing_more(
    new_store, destination, write_routes, make_series, term, fields, expected_reason
):
    store, torso = new_store(routes=write_routes()), make_series("torso", every=12)
    receive_instances(store, torso, "dicom:CT1")
    publish_test_label(store, torso, **LUNGS | THIN | L3)
    with store.run_gateway():
        wait_until_routed(store, torso)
        request_count = len(destination.requests)
        publish_test_label(store, torso, term, **fields)
        wait_until_routed(store, torso)
    reasons = get_incident_reasons(store, "misrouted")
    assert bool(reasons) == bool(expected_reason) and all(expected_reason in reason for reason in reasons)
    assert len(destination.requests) == request_count


def test_prior_search_waits_in_outbox_while_pacs_is_unavailable(new_store, write_routes, make_series):
    (path := write_routes()).write_text(path.read_text().replace('send = "lungs"', 'send = "priors"'))
    store = new_store(routes=path, forward_to=None, pacs_url=f"http://127.0.0.1:{find_free_port()}/dicom-web")
    receive_instances(store, chest := make_series(every=12, PatientID="P1"))
    publish_test_label(store, chest, **LUNGS | THIN)
    with store.write_session() as session:
        session.execute(update(SeriesIdentity).values(study_datetime=datetime.datetime(2026, 6, 1)))
    with store.run_gateway():
        (error,) = wait_until(
            lambda: [
                row.error
                for row in get_pending_deliveries(store, outbox.PRIOR_SEARCH_DESTINATION)
                if row.error
            ],
            "a failed search",
        )
    assert "cannot be reached" in error
