"""Enrichment of instances as Part 10 files, byte streams and DICOM JSON.

In files, top-level elements are spliced into the encoded header, and all other bytes stay unchanged.
Indexing the elements without decoding them takes a tenth of the time that pydicom needs to read them.
"""

import copy
import logging
import time
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, count
from pathlib import Path
from typing import Any, NamedTuple

from pydicom import DataElement, Dataset
from pydicom.dataelem import RawDataElement
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_data_element
from pydicom.tag import BaseTag
from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR

from bodyrange.io import InputFile
from bodyrange.io.dicom_attributes import DEFLATED_LITTLE_ENDIAN, EXPLICIT_VR_LITTLE_ENDIAN, can_decode_syntax
from bodyrange.io.dicom_index import Chunk, DataSetIndex, ElementIndex, build_element_index
from bodyrange.io.dicom_json import JsonAttributes, build_json_attributes, get_json_key, get_json_value
from bodyrange.io.dicom_writer import SOP_INSTANCE_UID_TAG, encode_element, repair_file_meta
from bodyrange.io.files import iter_chunks
from bodyrange.io.transcoding import IndexedStream
from bodyrange.labels.enrichment import tags
from bodyrange.labels.schema import Label
from bodyrange.models.terms import TERMS

_GROUP_MASK = 0xFFFF_0000
_ESCAPE = b"\x1b"

log = logging.getLogger(__name__)


class _SeriesChanges(NamedTuple):
    """Cached changes to the series-level elements, which are usually identical in all instances."""

    cache_key: object = None
    elements: dict[Any, Any] = {}  # noqa: RUF012
    """The new elements by tag, encoded like the instance (bytes or DICOM JSON)."""
    block_start: int = 0
    """The first tag of the private block; 0 if the instance must not be modified."""


class Enricher:
    """Enriches the instances of one series.

    Only a label that is located by its pixels is written, and only into instances of its modality. An instance with a
    malformed header is passed through unchanged.

    Args:
        label: The label of the series, or None to pass every instance through.
        z_mm: The z of each frame by SOP Instance UID.
        replace: Whether to overwrite a body part that the label contradicts.
        description_suffix: Appended to SeriesDescription.
        modified_at: Unix time to record for the modification; by default, now.
        site_terms: The site's BodyPartExamined values by standard term.
        fill_mr_tags: Whether to enrich an MR series that has no BodyPartExamined. Other MR is passed through.
    """

    def __init__(
        self,
        label: Label | None,
        z_mm: Mapping[str, Sequence[float]],
        *,
        replace: bool = False,
        description_suffix: str | None = None,
        modified_at: float | None = None,
        site_terms: Mapping[str, str] = {},
        fill_mr_tags: bool = False,
    ) -> None:
        self._modality = "MR" if label and label.series.modality == "MR" else "CT"
        is_allowed = self._modality == "CT" or (fill_mr_tags and not (label and label.body_part.stated))
        self._label = label if label and label.located_by == "pixels" and is_allowed else None
        self._z_mm = z_mm
        self._options = tags.EnrichmentOptions(
            replace, description_suffix, time.time() if modified_at is None else modified_at, site_terms
        )
        self._splicer = _HeaderSplicer()
        self.has_failed = False
        """True once an instance has been passed through because it could not be enriched."""
        self._file_changes = self._json_changes = _SeriesChanges()

    def enrich_file(self, source: InputFile | Path) -> Iterator[Chunk]:
        """Yield the enriched content of ``source`` in chunks."""
        with InputFile.from_source(source).open(gunzip=False) as file:
            yield from self.enrich_stream(iter_chunks(file))

    def enrich_stream(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Yield the enriched form of a Part 10 byte stream, buffering little more than its header.

        The stream is unchanged if its transfer syntax is unknown or the spliced header fails verification.
        """
        if self._label is None:
            yield from chunks
            return
        stream = IndexedStream.from_chunks(chunks)
        if stream.element_index and stream.element_index.syntax == DEFLATED_LITTLE_ENDIAN:
            stream = IndexedStream([b"".join(stream)])
        spliced_chunks = None
        with self._skip_if_malformed():
            spliced_chunks = self._enrich_header(stream.element_index)
        yield from spliced_chunks or [stream.prefix]
        yield from stream.remaining_chunks

    def enrich_metadata(self, instance: JsonAttributes) -> JsonAttributes:
        """Return an enriched copy of an instance's DICOM JSON metadata."""
        if self._label:
            with self._skip_if_malformed():
                return self._enrich_metadata(instance)
        return instance

    def enrich_search_result(self, row: JsonAttributes) -> JsonAttributes:
        """Return a copy of a QIDO-RS ``row`` with the enriched BodyPartExamined and SeriesDescription."""
        if self._label and get_json_value(row, "Modality") in (None, self._modality):
            with self._skip_if_malformed():
                return self._enrich_search_result(row, self._label)
        return row

    @contextmanager
    def _skip_if_malformed(self) -> Iterator[None]:
        """Suppress any exception from a malformed header, and log one warning per series."""
        try:
            yield
        except Exception:  # pydicom raises many exception types.
            if self._label and not self.has_failed:
                log.warning(
                    "Series %s has a malformed header or an unknown transfer syntax; the instance is not enriched.",
                    self._label.series_uid,
                )
            self.has_failed = True

    def _enrich_header(self, element_index: ElementIndex | None) -> list[Chunk] | None:
        """Return the buffered bytes with the enriched header, or None to leave the instance unchanged."""
        if element_index is None or not can_decode_syntax(element_index.syntax):
            raise SpliceError
        header = element_index.header
        indices = [
            index for index, location in enumerate(header.locations) if tags.is_series_tag(location[0])
        ]
        raw_elements = [
            header.data[header.get_start_offset(index) : header.get_start_offset(index + 1)]
            for index in indices
        ]
        changes, cache_key = self._file_changes, (raw_elements, header.is_explicit, header.byte_order)
        if changes.cache_key != cache_key:
            elements, block_start = self._compute_series_changes(_decode_elements(header, indices))
            encoded = {
                tag: b"" if element is None else _encode_element(header, element)
                for tag, element in elements.items()
            }
            changes = self._file_changes = _SeriesChanges(cache_key, encoded, block_start)
        if not changes.block_start:
            return None
        instance_elements = {}
        for tag, (vr, values) in self._compute_instance_values(
            header.get_text(SOP_INSTANCE_UID_TAG), changes.block_start
        ).items():
            text = "\\".join(values).encode()
            instance_elements[tag] = encode_element(
                tag, vr, text, is_explicit=header.is_explicit, byte_order=header.byte_order
            )
        return self._splicer.apply(element_index, changes.elements, instance_elements)

    def _enrich_metadata(self, instance: JsonAttributes) -> JsonAttributes:
        changes = self._json_changes
        series_attributes = {
            name: element for name, element in instance.items() if tags.is_series_tag(int(name, 16))
        }
        if changes.cache_key != series_attributes:
            elements, block_start = self._compute_series_changes(
                Dataset.from_json(series_attributes, lambda _: b"")
            )
            json_elements = {
                f"{tag:08X}": None if element is None else element.to_json_dict(None, 0)
                for tag, element in elements.items()
            }
            changes = self._json_changes = _SeriesChanges(series_attributes, json_elements, block_start)
        if not changes.block_start:
            return instance
        enriched = instance | changes.elements
        for tag, (vr, values) in self._compute_instance_values(
            get_json_value(instance, "SOPInstanceUID"), changes.block_start
        ).items():
            json_values = [float(text) for text in values] if vr == "DS" else values
            enriched[f"{tag:08X}"] = {"vr": vr, "Value": json_values} if values else {"vr": vr}
        return {name: element for name, element in sorted(enriched.items()) if element is not None}

    def _enrich_search_result(self, row: JsonAttributes, label: Label) -> JsonAttributes:
        keywords = ("BodyPartExamined", "SeriesDescription")
        dataset = Dataset.from_json(
            {name: row[name] for name in map(get_json_key, (*keywords, "Laterality")) if name in row}
        )
        values, declared_part = {}, label.body_part.stated
        known_terms = {*TERMS, *self._options.site_terms.values(), label.body_part.site_term} - {None}
        # The PACS may return the value that enrichment filled in when the series was forwarded.
        was_enriched = not declared_part and get_json_value(row, "BodyPartExamined") in known_terms
        if was_enriched or "BodyPartExamined" not in dataset:  # A PACS may omit it from its results.
            dataset.BodyPartExamined = values["BodyPartExamined"] = declared_part
        values |= tags.compute_attribute_updates(dataset, label, self._options)
        changed = build_json_attributes(**{name: values[name] for name in keywords if values.get(name)})
        return dict(sorted((row | changed).items()))

    def _compute_series_changes(self, dataset: Dataset) -> tuple[dict[int, DataElement | None], int]:
        """Return the changed series-level elements (None means removal) and the private block's first tag."""
        assert self._label is not None
        if dataset.get("Modality", "CT") != self._modality:
            return {}, 0
        original = copy.deepcopy(dataset)
        block_start = tags.enrich_series_attributes(dataset, self._label, self._options)
        changes: dict[int, DataElement | None] = {int(tag): None for tag in original.keys() - dataset.keys()}
        # Iterating a Dataset yields elements, not tags.
        for tag in dataset.keys():  # noqa: SIM118
            if tag not in original or original[tag] != dataset[tag]:
                changes[int(tag)] = dataset[tag]
        return changes, block_start

    def _compute_instance_values(
        self, sop_uid: str | None, block_start: int
    ) -> dict[int, tuple[str, list[str]]]:
        assert self._label is not None
        return tags.compute_instance_values(self._label, self._z_mm.get(sop_uid or "", ()), block_start)


class SpliceError(Exception):
    """The modified header could not be verified to parse like the original."""


class _HeaderSplicer:
    """Splices encoded elements into the instances of one series. Thread-safe."""

    def __init__(self) -> None:
        self._verified_structure: object = None
        """The structure of the last verified header. Headers of equal structure differ only in values."""

    def apply(
        self,
        element_index: ElementIndex,
        series_elements: Mapping[int, bytes],
        instance_elements: Mapping[int, bytes],
    ) -> list[Chunk]:
        """Return the buffered bytes of ``element_index`` with elements inserted, replaced or removed.

        Args:
            element_index: The index of the original instance.
            series_elements: Encoded series-level elements by tag. Empty bytes remove an element.
            instance_elements: Encoded per-instance elements by tag.

        Raises:
            SpliceError: If the original or the result is not structurally valid.
        """
        header, header_tags = element_index.header, _list_tags(element_index.header)
        # A parser that lost sync inside a value would not reach PixelData with every tag seen once.
        if (
            not element_index.pixel_location
            or len(set(header_tags)) < len(header_tags)
            or max(header_tags) > element_index.pixel_location[0]
        ):
            raise SpliceError
        # Remove the retired group length elements, which become invalid.
        group_lengths = {tag & _GROUP_MASK: b"" for tag in (*series_elements, *instance_elements)}
        changes = {**group_lengths, **series_elements, **instance_elements}
        pixel_data_offset = element_index.pixel_location[2]
        new_header = _apply_changes(header, header_tags, changes, pixel_data_offset)
        remaining_bytes = memoryview(header.data)[pixel_data_offset:]

        vrs = [location[1] for location in header.locations] if header.is_explicit else None
        structure = (
            element_index.syntax,
            header.byte_order,
            header_tags,
            vrs,
            series_elements,
            list(instance_elements),
        )
        if structure != self._verified_structure:
            _verify_header(new_header, element_index, changes)
            self._verified_structure = structure
        file_meta = repair_file_meta(element_index, element_index.syntax)
        if element_index.syntax != DEFLATED_LITTLE_ENDIAN:
            return [file_meta + new_header, remaining_bytes]
        body = zlib.compress(new_header + remaining_bytes, 1, -zlib.MAX_WBITS)
        return [file_meta, body + b"\0" * (len(body) % 2)]


def _apply_changes(
    header: DataSetIndex, header_tags: list[int], changes: Mapping[int, bytes], end: int
) -> bytes:
    chunks, offset = [], header.start
    for span_start, span_end, tag in sorted(_iter_replaced_spans(header, header_tags, changes)):
        chunks += [header.data[offset:span_start], changes[tag]]
        offset = span_end
    return b"".join([*chunks, header.data[offset:end]])


def _iter_replaced_spans(
    header: DataSetIndex, header_tags: list[int], changed_tags: Iterable[int]
) -> Iterator[tuple[int, int, int]]:
    """Yield ``(start, end, tag)`` of the bytes that each changed tag replaces.

    A new element is inserted before the first higher tag, even if the header is not sorted.
    """
    running_maximum = (
        header_tags if header_tags == sorted(header_tags) else list(accumulate(header_tags, max))
    )
    indices = dict(zip(header_tags, count()))
    for tag in changed_tags:
        if tag in indices:
            yield header.get_start_offset(indices[tag]), header.get_start_offset(indices[tag] + 1), tag
        else:
            offset = header.get_start_offset(bisect_left(running_maximum, tag))
            yield offset, offset, tag


def _verify_header(new_header: bytes, original: ElementIndex, changes: Mapping[int, bytes]) -> None:
    """Parse ``new_header``: it must have the expected tags and encoding, and end at PixelData."""
    file_bytes = (
        repair_file_meta(
            original,
            EXPLICIT_VR_LITTLE_ENDIAN if original.syntax == DEFLATED_LITTLE_ENDIAN else original.syntax,
        )
        + new_header
    )
    new_index, original_header = build_element_index(file_bytes), original.header
    expected = sorted(tag for tag in {*_list_tags(original_header), *changes} if changes.get(tag) != b"")
    assert original.pixel_location
    tag, vr, _, length = original.pixel_location
    has_same_encoding = (new_index.header.byte_order, new_index.header.is_explicit) == (
        original_header.byte_order,
        original_header.is_explicit,
    )
    has_same_pixel_data = new_index.pixel_location == (tag, vr, len(file_bytes), length)
    if not (has_same_encoding and has_same_pixel_data and sorted(_list_tags(new_index.header)) == expected):
        raise SpliceError


def _list_tags(elements: DataSetIndex) -> list[int]:
    return [location[0] for location in elements.locations]


def _decode_elements(header: DataSetIndex, indices: Iterable[int]) -> Dataset:
    """Decode the elements at ``indices``. Non-ASCII text stays bytes, since decoding can be lossy."""
    elements = {}
    for index in indices:
        tag, vr, value = BaseTag(header.locations[index][0]), header.get_vr(index), header.get_value(index)
        is_implicit_vr = vr in (None, "UN")
        is_little_endian = vr == "UN" or header.byte_order == "<"
        elements[tag] = RawDataElement(tag, vr, len(value), value, 0, is_implicit_vr, is_little_endian)
    _restore_encoded_text(dataset := Dataset(elements))  # type: ignore[arg-type]
    return dataset


def _encode_element(header: DataSetIndex, element: DataElement) -> bytes:
    """Encode ``element`` with the VR encoding and byte order of ``header``."""
    buffer = DicomBytesIO()
    buffer.is_implicit_VR, buffer.is_little_endian = not header.is_explicit, header.byte_order == "<"
    write_data_element(buffer, element)
    return buffer.getvalue()


def _restore_encoded_text(dataset: Dataset) -> None:
    for raw in list(dataset.values()):
        element = dataset[raw.tag]
        if element.VR == "SQ":
            for item in element.value:
                _restore_encoded_text(item)
        elif element.VR in CUSTOMIZABLE_CHARSET_VR and _is_non_ascii(raw.value):
            element.value = raw.value


def _is_non_ascii(value: object) -> bool:
    return isinstance(value, bytes) and (not value.isascii() or _ESCAPE in value)
