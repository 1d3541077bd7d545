"""Fuzz the DICOM parser with mutated files, and the DIMSE server with mutated PDU streams.

Run it as ``python -m scripts.fuzz [SECONDS] [SEED]``. It starts its own listener on loopback, in a temporary
directory. The exit status is 1 if an input raised anything other than a ``BodyrangeError``.
"""

import logging
import random
import socket
import struct
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from io import BytesIO
from pathlib import Path

from pydicom import Dataset, uid
from pynetdicom import sop_class

from bodyrange.app import demo
from bodyrange.archive.retrieval import encoding
from bodyrange.archive.retrieval.encoding import read_json_metadata
from bodyrange.errors import BodyrangeError
from bodyrange.io import read_instance, transcoding
from bodyrange.labels.enrichment import Enricher
from bodyrange.labels.schema import Label
from bodyrange.pacs.dimse.association import (
    C_ECHO_RQ,
    C_FIND_RQ,
    C_GET_RQ,
    C_STORE_RQ,
    N_ACTION_RQ,
    PDU_ASSOCIATE_RQ,
    AcceptedContext,
    Association,
    encode_data_set,
)
from bodyrange.pacs.dimse.negotiation import AssociateParameters, PresentationContext, encode_associate_pdu
from tests import builders
from tests.fixtures.service import find_free_port, open_store
from tests.input_variants import EQUIVALENT_VARIANTS, build_variant_files, encode_without_file_meta
from tests.mutations import apply_mutations

LABEL = Label(status="located", mapping=[(0, 0.5), (100, 0.9)], body_part={"found": "CHEST"})
EXPLICIT = uid.ExplicitVRLittleEndian
FIND_SOP_CLASS, GET_SOP_CLASS = (
    sop_class.StudyRootQueryRetrieveInformationModelFind,
    sop_class.StudyRootQueryRetrieveInformationModelGet,
)


def make_small_slice() -> Dataset:
    """Return a 32 × 32 CT slice with a nested sequence of undefined length."""
    dataset = demo.build_datasets(demo.volume().select_slices(slice(80, 81)))[0]
    builders.set_stored_values(dataset, builders.get_stored_values(dataset)[96:128, 96:128].copy())
    dataset.ProcedureCodeSequence = [
        builders.make_item(PurposeOfReferenceCodeSequence=[builders.make_item(CodeValue="1")])
    ]
    dataset["ProcedureCodeSequence"].is_undefined_length = True
    return dataset


def make_valid_files() -> list[bytes]:
    """Return the slice in every supported transfer syntax and in several unusual encodings."""
    dataset = make_small_slice()
    syntaxes = [*transcoding.NATIVE_SYNTAXES, *builders.ENCODERS]
    files = [
        builders.to_bytes(builders.set_transfer_syntax(builders.copy_instance(dataset), uid.UID(syntax)))
        for syntax in syntaxes
    ]
    for name in ("one_implicit_element", "implicit_file_meta", "private_sequence_of_unknown_vr", "enhanced"):
        files += build_variant_files(
            EQUIVALENT_VARIANTS[name], [builders.copy_instance(dataset), builders.copy_instance(dataset)]
        ).values()
    return files


def check_file(data: bytes) -> None:
    """Assert that a readable file stays readable, with the same pixels, after enrichment and transcoding."""
    enriched = b"".join(Enricher(LABEL, {}, description_suffix="[heart only, 1 of 2]").enrich_stream([data]))
    for read in (read_json_metadata, lambda file: list(encoding.iter_encoded_frames(file, None, EXPLICIT))):
        with suppress(BodyrangeError):
            read(BytesIO(data))
    try:
        instance = read_instance(data)
    except BodyrangeError:
        return
    assert read_instance(enriched).sop_uid == instance.sop_uid
    try:
        transcoded = transcoding.transcode_instance(data)
    except BodyrangeError:
        return
    if instance.frames:
        assert read_instance(transcoded).sop_uid == instance.sop_uid
        assert transcoding.transcode_instance(enriched)[-1024:] == transcoded[-1024:]


class RecordingAssociation(Association):
    """An association that appends its PDUs to ``written`` instead of sending them."""

    def __init__(self, contexts: dict[int, AcceptedContext]) -> None:
        self.contexts, self.peer_max_pdu_bytes, self._message_id, self.written = contexts, 0, 0, bytearray()

    def _write(self, data: bytes | bytearray) -> None:
        self.written += data


def record_valid_session() -> bytes:
    """Return the bytes of an association with C-ECHO, C-STORE, N-ACTION, C-GET, C-FIND and a release."""
    image, commitment = make_small_slice(), sop_class.StorageCommitmentPushModel
    classes = (uid.CTImageStorage, FIND_SOP_CLASS, GET_SOP_CLASS, commitment, sop_class.Verification)
    contexts = {2 * index + 1: AcceptedContext(name, EXPLICIT) for index, name in enumerate(classes)}
    recorder = RecordingAssociation(contexts)
    proposed = [PresentationContext(number, name, [EXPLICIT]) for number, (name, _) in contexts.items()]
    recorder.send_pdu(
        PDU_ASSOCIATE_RQ,
        encode_associate_pdu(PDU_ASSOCIATE_RQ, AssociateParameters("BODYRANGE", "BODYRANGE", proposed)),
    )
    recorder.send_request(9, C_ECHO_RQ)
    recorder.send_request(
        1,
        C_STORE_RQ,
        [encode_without_file_meta(image, EXPLICIT)],
        AffectedSOPInstanceUID=image.SOPInstanceUID,
    )
    reference = builders.make_item(
        ReferencedSOPClassUID=image.SOPClassUID, ReferencedSOPInstanceUID=image.SOPInstanceUID
    )
    commitment_request = encode_data_set(
        builders.make_item(TransactionUID="1.2", ReferencedSOPSequence=[reference]), EXPLICIT
    )
    recorder.send_request(
        7, N_ACTION_RQ, [commitment_request], RequestedSOPClassUID=commitment, ActionTypeID=1
    )
    for context_id, field, study_uid in ((5, C_GET_RQ, "1.2.3"), (3, C_FIND_RQ, "")):
        keys = builders.make_item(
            QueryRetrieveLevel="STUDY", StudyInstanceUID=study_uid, StudyDate="19000101-", Rows=None
        )
        recorder.send_request(context_id, field, [encode_data_set(keys, EXPLICIT)])
    return bytes(recorder.written) + struct.pack(">BxLL", 5, 4, 0)


def replay_session(port: int, session_bytes: bytes) -> None:
    """Send ``session_bytes`` to the listener, which must respond or close. A timeout is a finding."""
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection, suppress(ConnectionError):
        connection.sendall(session_bytes)
        with suppress(OSError):
            connection.shutdown(socket.SHUT_WR)
        while connection.recv(1 << 16):
            pass


class ErrorCollector(logging.Handler):
    """Collects logged errors, and prints the first from each source location."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.locations: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        trace = (
            traceback.format_exception(record.exc_info[1]) if record.exc_info else [record.getMessage()] * 2
        )
        if trace[-2] not in self.locations:
            self.locations.add(trace[-2])
            print(record.getMessage(), *trace[-4:])


def run_fuzzer(
    input_type: str,
    check_input: Callable[[bytes], None],
    valid_inputs: list[bytes],
    duration_s: float,
    seed: int,
) -> None:
    """Pass mutated inputs to ``check_input``, and log every exception.

    Args:
        input_type: Plural noun for the inputs, used in the output.
        check_input: Raises if an input exposes a bug.
        valid_inputs: The seed corpus.
        duration_s: How long to run.
        seed: Together with an input's index, determines its mutations.
    """
    deadline, count = time.monotonic() + duration_s, 0
    while time.monotonic() < deadline:
        rng = random.Random(f"{seed} {count}")
        try:
            check_input(apply_mutations(rng.choice(valid_inputs), rng))
        except Exception:
            logging.getLogger("bodyrange").exception("Input %d of the %s:", count, input_type)
        count += 1
    print(f"{count:,} mutated {input_type}")


def main(duration_s: float = 60, seed: int = 0) -> int:
    warnings.simplefilter("ignore")
    logging.getLogger("bodyrange").addHandler(collector := ErrorCollector())
    run_fuzzer("files", check_file, make_valid_files(), duration_s, seed)
    settings = {
        "dicom_port": (port := find_free_port()),
        "dicom_callers": "*",
        "dicom_readers": "*",
        "label_wait_s": 0,
    }
    with (
        tempfile.TemporaryDirectory() as directory,
        open_store(Path(directory), **settings) as store,
        store.run_gateway(),
    ):
        run_fuzzer(
            "PDU streams", lambda data: replay_session(port, data), [record_valid_session()], duration_s, seed
        )
    print(f"{len(collector.locations)} findings")
    return int(bool(collector.locations))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
