"""Forwarding to a faulty PACS: no instance is lost, and none blocks another."""

import copy
import errno
import socket
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from pydicom import uid

from bodyrange.archive import ownership
from bodyrange.archive.retention import InstancePurger
from bodyrange.io.patient_key import compute_id_key
from bodyrange.store import labels, outbox
from bodyrange.store.spool import DISK_RESERVE_BYTES
from tests import builders
from tests.fixtures.service import wait_until
from tests.workers.outbox.driver import (
    count_spool_files,
    get_body_parts,
    get_pending_deliveries,
    get_stored_uids,
    load_received_series,
    publish_test_label,
    receive_instances,
    wait_for_copies,
)

PURGE_IMMEDIATELY = {"forward_keep_s": 0}


def receive_and_label(store, datasets):
    receive_instances(store, datasets)
    publish_test_label(store, datasets)
    return datasets


@pytest.mark.parametrize("fault", ["empty 409", "other uids", "busy", "error"])
def test_unsuccessful_response_retains_instances_and_backs_off(new_store, faulty_pacs, make_series, fault):
    store, times = new_store(**PURGE_IMMEDIATELY), []
    faulty_pacs.fault = lambda _: times.append(time.monotonic()) or fault
    chest = receive_and_label(store, make_series(every=20))
    with store.run_gateway():
        wait_until(lambda: len(times) >= 3, "three tries")
        assert len(get_stored_uids(store, chest)) == get_pending_deliveries(store)[0].instances == len(chest)
        assert times[2] - times[0] >= 0.2
        faulty_pacs.fault = lambda _: None
        assert get_body_parts(wait_for_copies(faulty_pacs, chest)) == {"CHEST"}
        wait_until(lambda: not count_spool_files(store), "an empty spool")


@pytest.mark.parametrize("status", [0xB00E, 0x0111])
def test_duplicate_status_is_success_only_for_same_image(
    new_store, faulty_pacs, forward_settings, make_series, status
):
    store, chest = new_store(**PURGE_IMMEDIATELY, **forward_settings), make_series(every=12)
    same, other = copy.deepcopy(chest[:2])
    builders.set_stored_values(other, builders.get_stored_values(other) + 1)
    faulty_pacs.store(builders.set_transfer_syntax(same, uid.RLELossless))
    faulty_pacs.store(other)
    faulty_pacs.duplicate_status = status
    receive_and_label(store, chest)
    with store.run_gateway():
        wait_until(lambda: count_spool_files(store) == 1, "all but one to go")
    assert get_stored_uids(store, chest) == [other.SOPInstanceUID]
    ((refused,),) = (item.refused for item in get_pending_deliveries(store))
    assert refused.sop_uid == other.SOPInstanceUID and "another image" in refused.error


def test_duplicate_status_is_success_for_previously_sent_bytes(new_store, faulty_pacs, make_series):
    """This holds even if the PACS cannot be queried."""
    store, chest = (
        new_store(pacs_url=None, forward_to=faulty_pacs.address, **PURGE_IMMEDIATELY),
        make_series(every=20),
    )
    faulty_pacs.duplicate_status = 0x0111
    with store.run_gateway():
        for _ in range(2):
            receive_and_label(store, chest)
            wait_until(lambda: not count_spool_files(store), "an empty spool")
        builders.set_stored_values(chest[0], builders.get_stored_values(chest[0]) + 1)
        receive_and_label(store, chest)
        wait_until(lambda: count_spool_files(store) == 1, "all but one to go")
    assert [item.sop_uid for item in get_pending_deliveries(store)[0].refused] == [chest[0].SOPInstanceUID]


def test_lost_response_does_not_clear_uid_collision(new_store, faulty_pacs, make_series):
    store, chest = (
        new_store(pacs_url=None, forward_to=faulty_pacs.address, **PURGE_IMMEDIATELY),
        make_series(every=40),
    )
    faulty_pacs.store(builders.copy_instance(chest[1], SOPInstanceUID=chest[0].SOPInstanceUID))
    faulty_pacs.duplicate_status = 0x0111
    receive_and_label(store, chest)
    with store.run_gateway():
        wait_until(lambda: count_spool_files(store) == 1, "the others to go")
        faults, request_count = ["lost answer"], len(faulty_pacs.requests)
        faulty_pacs.fault = lambda _: faults and faults.pop()
        with store.write_session() as session:
            outbox.retry_deliveries(session, outbox.PACS_DESTINATION, None)
        wait_until(lambda: len(faulty_pacs.requests) > request_count + 1, "two more tries")
        wait_until(
            lambda: "compared" in get_pending_deliveries(store)[0].refused[0].error, "the second refusal"
        )
    assert get_stored_uids(store, chest) == [chest[0].SOPInstanceUID]


@pytest.mark.parametrize("failure_mode", ["named", "whole request"])
def test_failing_instance_is_isolated_and_listed(
    new_store, faulty_pacs, forward_settings, make_series, failure_mode
):
    store, chest = new_store(retry_s=15, **PURGE_IMMEDIATELY, **forward_settings), make_series(every=3)
    refused_uid = chest[1].SOPInstanceUID
    if failure_mode == "named":
        faulty_pacs.refusals[refused_uid] = 0xC000
    else:
        fault = "error" if forward_settings["forward_to"] == "pacs" else "abort"
        faulty_pacs.fault = lambda datasets: (
            fault if refused_uid in [item.SOPInstanceUID for item in datasets] else None
        )
    receive_and_label(store, chest)
    with store.run_gateway():
        wait_until(lambda: count_spool_files(store) == 1, "the good ones to go")
    assert faulty_pacs.get_copies([item for item in chest if item.SOPInstanceUID != refused_uid])
    last_good = max(
        number
        for number, uids in enumerate(faulty_pacs.requests)
        if refused_uid not in uids or failure_mode == "named"
    )
    assert (
        failure_mode == "named" or sum(refused_uid in uids for uids in faulty_pacs.requests[:last_good]) <= 8
    )
    assert [(item.instances, item.refused[0].sop_uid) for item in get_pending_deliveries(store)] == [
        (1, refused_uid)
    ]


@pytest.mark.parametrize("fault", ["trickled body", "trickled head"])
def test_slow_response_times_out_and_frees_thread(new_store, faulty_pacs, make_series, fault):
    store = new_store(pacs_timeout_s=0.3)
    slow = {receive_and_label(store, make_series(every=40))[0].SeriesInstanceUID for _ in range(5)}
    faulty_pacs.fault = lambda datasets: fault if datasets[0].SeriesInstanceUID in slow else None
    with store.run_gateway():
        wait_for_copies(faulty_pacs, receive_and_label(store, make_series(every=40)))
        wait_until(lambda: all(item.error for item in get_pending_deliveries(store)), "each to have failed")


def test_c_store_over_slow_link_may_exceed_timeout(new_store, faulty_pacs, make_series):
    port = int(faulty_pacs.address.rpartition(":")[2])

    def copy_stream(source, target, delay_s):
        while data := source.recv(1 << 15):
            target.sendall(data)
            time.sleep(delay_s)

    def run_proxy():
        with listener.accept()[0] as client, socket.create_connection(("127.0.0.1", port)) as upstream:
            threading.Thread(target=copy_stream, args=[upstream, client, 0], daemon=True).start()
            copy_stream(client, upstream, 0.025)

    with socket.socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 15)
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        threading.Thread(target=run_proxy, daemon=True).start()
        store = new_store(forward_to=f"FAULTY@127.0.0.1:{listener.getsockname()[1]}", pacs_timeout_s=2)
        volume = builders.make_enhanced_ct(make_series("torso")[:80])  # 5.9 MB, which takes at least 4.5 s.
        volume.Modality = "MR"
        receive_instances(store, [volume])
        with store.run_gateway():
            wait_until(lambda: not get_pending_deliveries(store), "an empty outbox")
    assert faulty_pacs.requests == [[volume.SOPInstanceUID]]


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian])
def test_stow_rs_transcodes_non_dicomweb_syntax(new_store, faulty_pacs, make_series, syntax):
    store, chest = new_store(), make_series(every=20)
    pixels = [item.PixelData for item in chest]
    receive_and_label(store, [builders.set_transfer_syntax(item, syntax) for item in chest])
    with store.run_gateway():
        copies = wait_for_copies(faulty_pacs, chest)
    assert [item.PixelData for item in copies] == pixels and get_body_parts(copies) == {"CHEST"}


def test_full_disk_deletes_reserve_and_drains_without_new_files(
    new_store, faulty_pacs, forward_settings, make_series, monkeypatch
):
    # With free space, its files would be retained for five minutes.
    store = new_store(**forward_settings)
    chest = receive_and_label(store, make_series(every=20))
    assert (store.settings.data_dir / "reserve").stat().st_size == DISK_RESERVE_BYTES

    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0))
    monkeypatch.setattr(Path, "mkdir", raise_disk_full)
    with store.run_gateway():
        wait_for_copies(faulty_pacs, chest)
        wait_until(lambda: not count_spool_files(store), "an empty spool")
    assert not (store.settings.data_dir / "reserve").exists()


def test_retention_without_destination_deletes_files_and_keeps_label(new_store, make_series):
    retained = receive_and_label(store := new_store(forward_to=None, retention_s=999), make_series(every=20))
    with store.run_gateway():
        wait_until(lambda: load_received_series(store, retained).is_stable, "the series to settle")
        InstancePurger(store).purge_expired()
    assert len(get_stored_uids(store, retained)) == len(retained)
    with new_store(forward_to=None, retention_s=0.1).run_gateway():
        wait_until(lambda: not count_spool_files(store), "an empty spool")
    with store.read_session() as session:
        assert labels.find_label_row(session, retained[0].SeriesInstanceUID)


@pytest.mark.parametrize("is_corrected_in_pacs", [True, False])
def test_corrected_patient_id_becomes_owner_only_if_pacs_confirms(
    new_store, faulty_pacs, make_series, is_corrected_in_pacs
):
    store, chest = new_store(), make_series(every=20)
    with store.run_gateway():
        copies = wait_for_copies(faulty_pacs, receive_and_label(store, chest))
        wait_until(lambda: not get_pending_deliveries(store), "an empty outbox")
        for item in chest + (copies if is_corrected_in_pacs else []):
            item.PatientID = "CORRECTED"
        receive_instances(store, chest)
        if is_corrected_in_pacs:
            wait_until(
                lambda: not load_received_series(store, chest).is_stable, "the series to be labelled again"
            )
            publish_test_label(store, chest)
            publish_test_label(store, chest, source="pull")
        wait_until(lambda: not get_pending_deliveries(store), "an empty outbox")
    with store.read_session() as session:
        owner = ownership.find_owner(session, chest[0].SeriesInstanceUID)
        assert (owner.patient_key == compute_id_key("CORRECTED")) == is_corrected_in_pacs
        assert len(ownership.list_conflicts(session)) == (not is_corrected_in_pacs)
    assert len(get_stored_uids(store, chest)) == len(chest)


def test_returned_subset_does_not_overwrite_original_in_pacs(new_store, faulty_pacs, make_series):
    store, chest = new_store(**PURGE_IMMEDIATELY), make_series(every=12)
    with store.run_gateway():
        subset = copy.deepcopy(wait_for_copies(faulty_pacs, receive_and_label(store, chest))[1:4])
        wait_until(lambda: not count_spool_files(store), "an empty spool")
        for item in subset:
            item.SeriesDescription = "Thorax [heart only, 3 of 5, partial]"
        receive_and_label(store, subset)
        wait_until(lambda: not count_spool_files(store), "an empty spool")
    assert len(faulty_pacs.requests) == 1
