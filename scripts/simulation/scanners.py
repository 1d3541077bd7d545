"""Small test series, and simulated scanners that resend each instance until it is acknowledged."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise, zip_longest

import httpx
import numpy as np
from pydicom import uid

from bodyrange.app import demo
from bodyrange.errors import BodyrangeError
from bodyrange.io import transcoding
from bodyrange.pacs.connection import Destination
from bodyrange.pacs.dimse.association import C_STORE_RQ, STATUS_SUCCESS
from bodyrange.pacs.dimse.negotiation import open_association
from bodyrange.pacs.multipart import MessagePart, write_parts
from tests import builders

STABLE_AGE_S = 3.0
"""Idle time after which the gateway treats a series as complete (13.5 s by default). Pauses scale with it."""
SHORT_PAUSE_S, LONG_PAUSE_S = 0.8 * STABLE_AGE_S, 3 * STABLE_AGE_S
PARTS_MM = {"torso": (-35, 570), "chest": (280, 570), "abdomen": (140, 390), "pelvis": (-35, 170)}
_SLICE_STEP, _PIXEL_STEP = 4, 3
_STUDY_UID, _SERIES_UID, _SOP_UID = (f"2.25.{prefix}{'0' * 11}" for prefix in (1, 2, 3))
"""Placeholders of the same length as the real UIDs, so that byte substitution makes a new series."""
_PATIENT_ID = "PATIENT0000000"


@dataclass(frozen=True)
class Image:
    sop_uid: str
    sop_class_uid: str
    syntax: str
    file: bytes
    pixels: bytes


@dataclass
class Series:
    part: str
    series_uid: str
    images: list[Image]
    scenario: str = ""
    is_taggable: bool = True
    """False if the series must be forwarded without a BodyPartExamined."""
    acknowledged: dict[str, float] = field(default_factory=dict)
    """Time of the first acknowledgement, by SOP Instance UID."""

    @property
    def max_pause_s(self) -> float:
        return max(
            (later - earlier for earlier, later in pairwise(sorted(self.acknowledged.values()))), default=0.0
        )


class SeriesFactory:
    """Makes series from the demo torso, at 6 × 6 × 20 mm."""

    def __init__(self) -> None:
        self._volume, self._templates, self._count = demo.volume(), {}, 0

    def make_series(self, part: str, variant: str = "plain", conflicts_with: Series | None = None) -> Series:
        """Make a series of a new patient.

        Args:
            part: A key of ``PARTS_MM``.
            variant: ``plain``, ``implicit`` (VR), ``counted`` (has ImagesInAcquisition) or ``mr``.
            conflicts_with: A series whose study and series UIDs to reuse. By default they are new.
        """
        self._count += 1
        study_uid = (conflicts_with.series_uid if conflicts_with else f"2.25.2{self._count:011}").replace(
            _SERIES_UID[:6], _STUDY_UID[:6]
        )
        series_uid = study_uid.replace(_STUDY_UID[:6], _SERIES_UID[:6])
        if (part, variant) not in self._templates:
            self._templates[part, variant] = self._build_template(part, variant)
        images = []
        for number, image in enumerate(self._templates[part, variant]):
            sop_uid, file = f"2.25.3{self._count:07}{number:04}", image.file
            changes = {
                _STUDY_UID: study_uid,
                _SERIES_UID: series_uid,
                _SOP_UID: sop_uid,
                _PATIENT_ID: f"PATIENT{self._count:07}",
            }
            for old, new in changes.items():
                file = file.replace(old.encode(), new.encode())
            images.append(replace(image, sop_uid=sop_uid, file=file))
        return Series(part, series_uid, images, is_taggable=variant != "mr" and conflicts_with is None)

    def _build_template(self, part: str, variant: str) -> list[Image]:
        bottom, top = self._volume.z_mm.searchsorted(PARTS_MM[part])
        datasets = demo.build_datasets(self._volume.select_slices(slice(bottom, top + 1, _SLICE_STEP)))
        syntax = uid.ImplicitVRLittleEndian if variant == "implicit" else uid.ExplicitVRLittleEndian
        tags = {
            "StudyInstanceUID": _STUDY_UID,
            "SeriesInstanceUID": _SERIES_UID,
            "SOPInstanceUID": _SOP_UID,
            "PatientID": _PATIENT_ID,
        }
        tags["PixelSpacing"] = [_PIXEL_STEP * mm for mm in datasets[0].PixelSpacing]
        if variant == "counted":
            tags["ImagesInAcquisition"] = len(datasets)
        if variant == "mr":
            tags |= {"Modality": "MR", "SOPClassUID": uid.MRImageStorage}
        for dataset in datasets:
            blocks = builders.get_stored_values(dataset).reshape(
                -1, _PIXEL_STEP, dataset.Columns // _PIXEL_STEP, _PIXEL_STEP
            )
            builders.set_stored_values(dataset, blocks.mean((1, 3)).astype(np.uint16), **tags)
            dataset.file_meta.TransferSyntaxUID = syntax
        return [
            Image(_SOP_UID, dataset.SOPClassUID, syntax, builders.to_bytes(dataset), dataset.PixelData)
            for dataset in datasets
        ]


class _AbortError(Exception):
    """Raised inside an association to make it end with A-ABORT."""

    pass


class Scanner:
    """A simulated modality. Each public method is one sending behaviour."""

    def __init__(self, name: str, dicom_port: int, url: str) -> None:
        self._gateway = Destination(
            url=f"dicom://BODYRANGE@127.0.0.1:{dicom_port}", calling_ae_title=name, timeout_s=60
        )
        self._url = url

    def send_steadily(self, series: Series) -> None:
        self._send_by_c_store(series, series.images, pause_s=3 * STABLE_AGE_S / len(series.images))

    def send_bursts(self, series: Series) -> None:
        self._send_in_bursts(series, self._send_by_c_store)

    def send_stow_bursts(self, series: Series) -> None:
        self._send_in_bursts(series, self._send_by_stow)

    def send_one_per_association(self, series: Series) -> None:
        for image in series.images:
            self._send_by_c_store(series, [image])

    def send_interleaved(self, first: Series, second: Series) -> None:
        mixed = zip_longest(
            [(first, image) for image in first.images], [(second, image) for image in second.images]
        )
        self._send_with_retries(list(filter(None, chain.from_iterable(mixed))), 0.05, abort=False)

    def abort_and_resend(self, series: Series) -> None:
        self._send_by_c_store(series, series.images[:4], abort=True)
        time.sleep(random.Random(series.series_uid).choice([SHORT_PAUSE_S, LONG_PAUSE_S]))
        self._send_by_c_store(series, series.images)

    def abort_permanently(self, series: Series) -> None:
        self._send_by_c_store(series, series.images[: len(series.images) // 2], abort=True)

    def fill_gap_late(self, series: Series) -> None:
        self._send_by_c_store(series, series.images[:3] + series.images[5:7])
        time.sleep(LONG_PAUSE_S)
        self._send_by_c_store(series, series.images[3:5] + series.images[7:])

    def send_half_late(self, series: Series) -> None:
        self._send_by_c_store(series, series.images[:5])
        time.sleep(LONG_PAUSE_S)
        self._send_by_c_store(series, series.images[5:])

    def pause_inside_lungs(self, series: Series) -> None:
        """Send from the head downwards, with a pause after the first 140 mm."""
        self._send_by_c_store(series, series.images[:-9:-1])
        time.sleep(LONG_PAUSE_S)
        self._send_by_c_store(series, series.images[-9::-1])

    def send_twice(self, series: Series) -> None:
        self._send_by_c_store(series, series.images)
        time.sleep(LONG_PAUSE_S)
        self._send_by_c_store(series, series.images)

    def send_without_pause(self, *all_series: Series) -> None:
        for series in all_series:
            self._send_by_c_store(series, series.images)

    def _send_in_bursts(self, series: Series, send: Callable[[Series, Sequence[Image]], None]) -> None:
        size = len(series.images) // 3 + 1
        for start in range(0, len(series.images), size):
            time.sleep(SHORT_PAUSE_S if start else 0)
            send(series, series.images[start : start + size])

    def _send_by_c_store(
        self, series: Series, images: Sequence[Image], pause_s: float = 0.0, abort: bool = False
    ) -> None:
        self._send_with_retries([(series, image) for image in images], pause_s, abort)

    def _send_with_retries(self, unsent: list[tuple[Series, Image]], pause_s: float, abort: bool) -> None:
        proposed_contexts = sorted({(image.sop_class_uid, image.syntax) for _, image in unsent})
        while unsent:
            try:
                with open_association(self._gateway, proposed_contexts) as association:
                    while unsent:
                        series, image = unsent[0]
                        context_id = association.find_context_id(image.sop_class_uid, image.syntax)
                        data_set = transcoding.strip_file_meta(iter([image.file]))
                        association.send_request(
                            context_id, C_STORE_RQ, data_set, AffectedSOPInstanceUID=image.sop_uid
                        )
                        assert association.receive_command().status == STATUS_SUCCESS
                        series.acknowledged.setdefault(unsent.pop(0)[1].sop_uid, time.monotonic())
                        time.sleep(pause_s if unsent else 0)
                    if abort:
                        raise _AbortError
            except _AbortError:
                return
            except BodyrangeError:  # The gateway has been killed.
                time.sleep(0.5)

    def _send_by_stow(self, series: Series, images: Sequence[Image]) -> None:
        content_type, body = write_parts(
            "application/dicom", [MessagePart("application/dicom", [image.file]) for image in images]
        )
        request = {"content": b"".join(body), "headers": {"Content-Type": content_type}, "timeout": 60}
        while True:
            try:
                httpx.post(
                    f"{self._url}/dicomweb/studies", verify=False, trust_env=False, **request
                ).raise_for_status()
                break
            except httpx.TransportError:
                time.sleep(0.5)
        series.acknowledged |= {image.sop_uid: time.monotonic() for image in images}


SCENARIOS = {
    "steady": (Scanner.send_steadily, "plain"),
    "bursts": (Scanner.send_bursts, "plain"),
    "STOW-RS bursts": (Scanner.send_stow_bursts, "plain"),
    "one association an image": (Scanner.send_one_per_association, "plain"),
    "interleaved": (Scanner.send_interleaved, "plain"),
    "aborted and repeated": (Scanner.abort_and_resend, "plain"),
    "aborted for good": (Scanner.abort_permanently, "plain"),
    "gap filled late": (Scanner.fill_gap_late, "plain"),
    "late half, with a count": (Scanner.send_half_late, "counted"),
    "pause inside the lungs": (Scanner.pause_inside_lungs, "plain"),
    "sent twice": (Scanner.send_twice, "plain"),
    "implicit VR": (Scanner.send_without_pause, "implicit"),
    "not CT": (Scanner.send_without_pause, "mr"),
    "two patients": (Scanner.send_without_pause, "plain"),
}
"""The sending method and the series variant of each scenario."""
COMPLETE_SCENARIOS = SCENARIOS.keys() - {
    "aborted and repeated",
    "aborted for good",
    "gap filled late",
    "late half, with a count",
    "pause inside the lungs",
}
"""Scenarios in which the series is complete before its sender first pauses for the stable age."""


def plan_transfers(count: int, rng: random.Random, factory: SeriesFactory) -> list[list[Series]]:
    """Return the series that each scanner sends: at least ``count`` in total, cycling through the scenarios."""
    transfers: list[list[Series]] = []
    while sum(map(len, transfers)) < count:
        scenario = list(SCENARIOS)[len(transfers) % len(SCENARIOS)]
        part = "torso" if scenario == "pause inside the lungs" else rng.choice(list(PARTS_MM))
        transfer = [factory.make_series(part, SCENARIOS[scenario][1])]
        if scenario in ("interleaved", "two patients"):
            transfer.append(
                factory.make_series(
                    rng.choice(list(PARTS_MM)),
                    conflicts_with=transfer[0] if scenario == "two patients" else None,
                )
            )
        for series in transfer:
            series.scenario = scenario
        transfers.append(transfer)
    rng.shuffle(transfers)
    return transfers
