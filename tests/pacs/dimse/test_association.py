"""Associations and their negotiation, against Orthanc and pynetdicom."""

import socket
import struct
import threading
import time
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom.uid import JPEG2000, CTImageStorage, ExplicitVRLittleEndian
from pynetdicom import AllStoragePresentationContexts, QueryRetrievePresentationContexts
from pynetdicom.pdu import A_ASSOCIATE_RQ

from bodyrange.errors import BodyrangeError
from bodyrange.pacs.connection import Destination, NotSentError, ProtocolError
from bodyrange.pacs.dimse.association import C_STORE_RQ, PDU_ASSOCIATE_RQ, STATUS_SUCCESS
from bodyrange.pacs.dimse.negotiation import (
    AssociateParameters,
    PresentationContext,
    RoleSelection,
    decode_associate_pdu,
    encode_associate_pdu,
    open_association,
)
from bodyrange.pacs.dimse.pool import MAX_STORAGE_CONTEXTS, is_storage_class, list_get_contexts
from bodyrange.settings import load_settings
from tests import builders

CONTEXTS = [(CTImageStorage, ExplicitVRLittleEndian), ("1.2.3.4", ExplicitVRLittleEndian)]
ASSOCIATE_REQUEST = AssociateParameters(
    "BR_L3",
    "A B",
    [
        PresentationContext(1, CTImageStorage, [JPEG2000, ExplicitVRLittleEndian]),
        PresentationContext(255, "1.2", ["1.3"]),
    ],
    {CTImageStorage: RoleSelection(scu=False, scp=True)},
)
ENCODED_REQUEST = encode_associate_pdu(PDU_ASSOCIATE_RQ, ASSOCIATE_REQUEST)


def test_c_store_chunked_data_set_arrives_complete(orthanc, make_series):
    image = make_series(every=100)[0]
    file = builders.to_bytes(image)
    data_set = file[144 + int.from_bytes(file[140:144], "little") :]
    with open_association(
        Destination(url=f"dicom://ORTHANC@127.0.0.1:{orthanc.dicom_port}"), CONTEXTS
    ) as association:
        assert association.find_context_id("1.2.3.4") is None
        chunks = (data_set[start : start + 777] for start in range(0, len(data_set), 777))
        context_id = association.find_context_id(CTImageStorage)
        association.send_request(context_id, C_STORE_RQ, chunks, AffectedSOPInstanceUID=image.SOPInstanceUID)
        assert association.receive_command().status == STATUS_SUCCESS
    assert orthanc.download_series(image.SeriesInstanceUID)[0].endswith(data_set)


def test_associate_request_round_trips_through_pynetdicom():
    pdu = A_ASSOCIATE_RQ()
    pdu.decode(struct.pack(">BxL", PDU_ASSOCIATE_RQ, len(ENCODED_REQUEST)) + ENCODED_REQUEST)
    primitive = pdu.to_primitive()
    contexts = [
        (item.context_id, item.abstract_syntax, item.transfer_syntax)
        for item in primitive.presentation_context_definition_list
    ]
    assert (primitive.called_ae_title, primitive.calling_ae_title) == ("BR_L3", "A B")
    assert contexts == [context[:3] for context in ASSOCIATE_REQUEST.contexts]
    assert decode_associate_pdu(PDU_ASSOCIATE_RQ, A_ASSOCIATE_RQ(primitive).encode()[6:]) == ASSOCIATE_REQUEST


@given(st.integers(0, len(ENCODED_REQUEST)), st.integers(0, 4), st.binary(max_size=4))
def test_decode_corrupt_associate_request_raises_or_has_printable_names(offset, deleted_count, inserted):
    with suppress(ProtocolError):
        decoded = decode_associate_pdu(
            PDU_ASSOCIATE_RQ, ENCODED_REQUEST[:offset] + inserted + ENCODED_REQUEST[offset + deleted_count :]
        )
        names = [
            name
            for context in decoded.contexts
            for name in (context.abstract_syntax, *context.transfer_syntaxes)
        ]
        assert (
            decoded.called_ae_title
            and decoded.calling_ae_title
            and "".join([decoded.called_ae_title, decoded.calling_ae_title, *names]).isprintable()
        )


def test_every_storage_class_is_recognized_and_proposed_for_c_get():
    classes = {context.abstract_syntax for context in AllStoragePresentationContexts}
    others = {context.abstract_syntax for context in QueryRetrievePresentationContexts}
    assert all(map(is_storage_class, [*classes, "1.2.3.4"])) and not any(map(is_storage_class, others))
    proposed = {sop_class for sop_class, _ in list_get_contexts()[: 2 * MAX_STORAGE_CONTEXTS]}
    assert {
        uid for uid in classes - proposed if uid.startswith("1.2.840.10008.5.1.4.1.1.") and uid.keyword
    } == set()


def test_associate_with_very_slow_peer_times_out():
    def send_slowly():
        with server.accept()[0] as connection, pytest.raises(OSError):
            connection.sendall(b"\x02\0\0\0\xff\xff")
            while True:
                connection.sendall(b"\0")
                time.sleep(0.02)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=send_slowly, daemon=True).start()
        destination = Destination(url=f"dicom://SLOW@127.0.0.1:{server.getsockname()[1]}", timeout_s=0.3)
        with (
            pytest.raises(NotSentError, match=r"timed out after 0\.3 s"),
            open_association(destination, CONTEXTS),
        ):
            pass


@pytest.mark.parametrize(
    "url", ["dicom://host:104", "dicom://A@host", "https://me:pw@host/", "ftp://A@host:1"]
)
def test_invalid_pacs_url_error_names_setting(url):
    with pytest.raises(BodyrangeError, match=r"BODYRANGE_PACS_URL.*AE_TITLE@HOST:PORT"):
        load_settings(pacs_url=url)


@pytest.mark.parametrize("forward_to", ["PACS@[::1]:104", "dicom://PACS@[::1]:104", "pacs"])
def test_forward_to_setting_determines_address(forward_to):
    settings = load_settings(forward_to=forward_to, pacs_url="dicoms://PACS@[::1]:104")
    assert Destination.from_forward_settings(settings).address == ("PACS", "::1", 104)
