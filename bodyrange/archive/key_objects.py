"""Key Object Selection documents, which mark the images of a part in a PACS that already stores them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from io import BytesIO

from pydicom import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, KeyObjectSelectionDocumentStorage, generate_uid

from bodyrange.archive.retrieval.local_query import QidoQuery
from bodyrange.archive.retrieval.series_view import SeriesView
from bodyrange.archive.retrieval.service import RetrievalService
from bodyrange.errors import BodyrangeError, PacsRefusedError
from bodyrange.io.dicom_json import JsonAttributes, get_json_key, get_json_value
from bodyrange.labels.enrichment.tags import MODIFYING_SYSTEM, make_code_item, make_dataset
from bodyrange.labels.selection import PartSelector, select_frames

SERIES_NUMBER = 9900
PAGE_SIZE = 1000
_COPIED_KEYWORDS = (
    "StudyInstanceUID",
    "PatientID",
    "IssuerOfPatientID",
    "PatientName",
    "PatientBirthDate",
    "PatientSex",
    "AccessionNumber",
    "StudyID",
    "StudyDate",
    "StudyTime",
    "StudyDescription",
    "ReferringPhysicianName",
)


class KeyObjectBuilder:
    """Builds Key Object Selection documents for one series, labelling it first if necessary."""

    def __init__(self, retrieval_service: RetrievalService, series_uid: str, *, needs_wrists: bool) -> None:
        view = retrieval_service.resolve_series(
            None, series_uid, PartSelector.parse("wrists") if needs_wrists else None
        )
        self.study_uid = view.study_uid
        current_label = retrieval_service.find_label(series_uid)
        if current_label is None or view.labelled_at is None:
            raise BodyrangeError("not_located", "The series has no label yet. Try again shortly.")
        if current_label.label.status != "located":
            raise BodyrangeError(
                "not_located", f"The series has status {current_label.label.status}, so it has no parts."
            )
        if current_label.label.series.modality == "MR":  # A document would name every image for any part.
            raise BodyrangeError("not_located", "The ranges of parts are not validated in MR.")
        self._current_label = current_label
        self._classes_by_uid = _query_sop_classes(view)
        ((_, self._header),) = view.select_instances(next(iter(view.frame_counts))).read_metadata()

    @property
    def parts(self) -> list[str]:
        return list(self._current_label.label.unsided_parts)

    def build_document(self, part_selector: PartSelector) -> Dataset:
        """Build the document for ``part_selector``.

        Its UIDs are derived from the label, so repeating a request adds no instance to the PACS.
        """
        z_mm = self._current_label.instances
        label = self._current_label.label
        selection = select_frames(label, part_selector, z_mm)
        if part_selector.needs_wrists and label.wrists is None:
            raise BodyrangeError("not_located", "The series has not been searched for wrists yet. Try again.")
        if not selection.frames:
            raise BodyrangeError("part_not_found", f"The series does not show the part {part_selector.name}.")
        images = {
            uid: selection.frames[uid] if len(selection.frames[uid]) < len(z_mm[uid]) else ()
            for uid in sorted(selection.frames, key=z_mm.__getitem__)
        }
        default_class = get_json_value(self._header, "SOPClassUID")
        classes_by_uid = {uid: self._classes_by_uid.get(uid) or default_class for uid in images}
        title = ", ".join(
            [part_selector.name, *part_selector.list_qualifiers(label), f"estimated by {MODIFYING_SYSTEM}"]
        )
        return _build_dataset(
            self._header, part_selector, title, images, classes_by_uid, self._current_label.labelled_at
        )


def _query_sop_classes(view: SeriesView) -> dict[str, str | None]:
    """Return the SOP Class UID of each instance that the source lists, by SOP Instance UID."""
    classes_by_uid = {}
    query = QidoQuery("instances", view.study_uid, view.series_uid).add_parameters(
        [("includefield", "SOPClassUID")]
    )
    with suppress(PacsRefusedError):
        for row in view.source.search(query, PAGE_SIZE):
            classes_by_uid[get_json_value(row, "SOPInstanceUID")] = get_json_value(row, "SOPClassUID")
    return classes_by_uid


def encode_key_object(document: Dataset) -> bytes:
    """Encode ``document`` as a Part 10 file in Explicit VR Little Endian."""
    document.file_meta = FileMetaDataset()
    document.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    document.save_as(file := BytesIO(), enforce_file_format=True)
    return file.getvalue()


def _build_dataset(
    header: JsonAttributes,
    part_selector: PartSelector,
    description: str,
    images: Mapping[str, Sequence[int]],
    classes_by_uid: Mapping[str, str],
    labelled_at: float,
) -> Dataset:
    """Build a document according to PS3.16 TID 2010.

    ``images`` maps each SOP Instance UID to its frame numbers; an empty sequence means all frames.
    """
    study_uid = get_json_value(header, "StudyInstanceUID")
    series_uid = get_json_value(header, "SeriesInstanceUID")
    seed = [series_uid, part_selector.name, str(part_selector.margin_mm), str(labelled_at)]
    content_time = datetime.fromtimestamp(labelled_at, UTC).astimezone()

    def build_reference(uid: str, frames: Sequence[int] = ()) -> Dataset:
        frame_attributes = {"ReferencedFrameNumber": list(frames)} if frames else {}
        return make_dataset(
            ReferencedSOPClassUID=classes_by_uid[uid], ReferencedSOPInstanceUID=uid, **frame_attributes
        )

    def build_content_item(value_type: str, **values: object) -> Dataset:
        return make_dataset(RelationshipType="CONTAINS", ValueType=value_type, **values)

    evidence = make_dataset(
        SeriesInstanceUID=series_uid, ReferencedSOPSequence=[build_reference(uid) for uid in images]
    )
    description_concept = make_code_item("113012", "DCM", "Key Object Description")
    document = make_dataset(
        **dict.fromkeys(_COPIED_KEYWORDS),
        SpecificCharacterSet="ISO_IR 192",
        SOPClassUID=KeyObjectSelectionDocumentStorage,
        SOPInstanceUID=generate_uid(entropy_srcs=[*seed, "instance"]),
        SeriesInstanceUID=generate_uid(entropy_srcs=[*seed, "series"]),
        Modality="KO",
        Manufacturer=MODIFYING_SYSTEM,
        SeriesDescription=description,
        SeriesNumber=SERIES_NUMBER,
        InstanceNumber=1,
        ContentDate=f"{content_time:%Y%m%d}",
        ContentTime=f"{content_time:%H%M%S}",
        ReferencedPerformedProcedureStepSequence=[],
        CurrentRequestedProcedureEvidenceSequence=[
            make_dataset(StudyInstanceUID=study_uid, ReferencedSeriesSequence=[evidence])
        ],
        ValueType="CONTAINER",
        ContinuityOfContent="SEPARATE",
        ConceptNameCodeSequence=[make_code_item("113000", "DCM", "Of Interest")],
        ContentTemplateSequence=[make_dataset(MappingResource="DCMR", TemplateIdentifier="2010")],
        ContentSequence=[
            build_content_item("TEXT", ConceptNameCodeSequence=[description_concept], TextValue=description),
            *(
                build_content_item("IMAGE", ReferencedSOPSequence=[build_reference(*image)])
                for image in images.items()
            ),
        ],
    )
    document.update(
        Dataset.from_json(
            {name: header[name] for name in map(get_json_key, _COPIED_KEYWORDS) if name in header}
        )
    )
    return document
