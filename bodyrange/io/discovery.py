"""Find series in files, directories, archives, pydicom data sets or PACS metadata, from headers only.

``find_series`` holds all headers in memory; ``SeriesScanner`` handles inputs of any size.
"""

import gzip
import io
import pickle
import tempfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

lazy import pydicom
lazy from pydicom import Dataset, charset
lazy from pydicom.multival import MultiValue

from bodyrange.concurrency import map_in_threads
from bodyrange.errors import BodyrangeError, LimitExceededError, NotDicomError
from bodyrange.io.archives import (
    NESTED_ARCHIVE_REASON,
    ArchiveType,
    deduplicate_unsupported_files,
    detect_archive_type,
    detect_unsupported_format,
    is_unsupported_format,
    list_members,
)
from bodyrange.io.dicom_attributes import (
    EXPLICIT_VR_LITTLE_ENDIAN,
    IMPLICIT_VR_LITTLE_ENDIAN,
    SEQUENCE_TAGS,
    SHORT_TAGS,
    TEXT_TAGS,
    HeaderAttributes,
    ParsedHeader,
    parse_json_header,
)
from bodyrange.io.dicom_reader import HEADER_PREFIX_BYTES, HeaderReader, build_instance, read_instance
from bodyrange.io.files import READ_ERRORS, InputFile, SkippedFile, describe_read_error, walk_files
from bodyrange.io.formats import detect_volume_format
from bodyrange.io.grouping import DiscoveryResult, get_merge_key, group_instances
from bodyrange.io.instance import ByteSpan, Instance
from bodyrange.io.reasons import get_cause
from bodyrange.io.volume_reader import read_volume_instance
from bodyrange.limits import DEFAULT_LIMITS, MAX_SERIES_PER_FRAME, Limits, LimitTracker

FileEntry = Instance | SkippedFile


Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]

_BATCH_FILE_COUNT, _BATCH_BYTES = 128, 64 << 20


_KEYWORD_BY_TAG = TEXT_TAGS | SHORT_TAGS | SEQUENCE_TAGS


class FileInspector:
    """Identify files as DICOM instances, volumes, archives or skipped files, and read their headers.

    Args:
        limits: Limits for all files together.
        limit_per_archive: Apply ``limits`` to each archive instead.
        temp_directory: Where compressed tars are decompressed.
        input_files: Searched for a volume's separate data file before the header's directory.
    """

    def __init__(
        self,
        limits: Limits,
        *,
        limit_per_archive: bool,
        temp_directory: Path | None = None,
        input_files: Iterable[InputFile] = (),
    ) -> None:
        self._limits, self._temp_directory = limits, temp_directory
        self._shared_tracker = None if limit_per_archive else LimitTracker(limits)
        self._header_reader = HeaderReader(limits)
        self._input_files = {file.name: file for file in input_files}

    def read_entries(self, file: InputFile | SkippedFile) -> list[FileEntry]:
        """Return the entry for ``file`` or, if it is an archive, for each member."""
        result = self.inspect(file)
        if not isinstance(result, str):
            return [result]
        assert isinstance(file, InputFile)
        return self.inspect_archive(file, result)

    def inspect(self, file: InputFile | SkippedFile) -> FileEntry | ArchiveType:
        """Return the entry for ``file``, or its archive type without listing the members."""
        return self._inspect_with_limits(file, self._input_files, self._shared_tracker)

    def inspect_archive(self, archive: InputFile, archive_type: ArchiveType) -> list[FileEntry]:
        """Return an entry for each member. A damaged archive gives one skipped file instead of an error."""
        limit_tracker = self._shared_tracker or LimitTracker(self._limits)
        try:
            members = list_members(archive, archive_type, limit_tracker, self._temp_directory)
            # Check the file count before reading any member.
            replace(limit_tracker).add(file_count=len(members))
            sibling_files = {member.name: member for member in members if isinstance(member, InputFile)}
            # Uncompressed tars often contain entire data sets, and are as safe to read as a directory.
            member_tracker = self._shared_tracker if archive_type == "tar" else limit_tracker
            results = [self._inspect_with_limits(member, sibling_files, member_tracker) for member in members]
        except BodyrangeError as error:
            if self._shared_tracker and isinstance(error, LimitExceededError):
                raise
            return [_make_skipped_file(archive, error)]
        return [entry for entry in results if not isinstance(entry, str)]

    def _inspect_with_limits(
        self,
        file: InputFile | SkippedFile,
        sibling_files: Mapping[str, InputFile],
        limit_tracker: LimitTracker | None,
    ) -> FileEntry | ArchiveType:
        if limit_tracker:
            limit_tracker.add(file_count=1)
        result = file if isinstance(file, SkippedFile) else self._inspect_content(file, sibling_files)
        if limit_tracker and isinstance(result, Instance):
            limit_tracker.add(instance_count=1, decompressed_bytes=result.decompressed_bytes)
        return result

    def _inspect_content(
        self, file: InputFile, sibling_files: Mapping[str, InputFile]
    ) -> FileEntry | ArchiveType:
        try:
            with file.open() as stream:
                prefix = stream.read(HEADER_PREFIX_BYTES)
                if prefix[128:132] != b"DICM":
                    if format_name := detect_volume_format(prefix):
                        return read_volume_instance(file, format_name, prefix, sibling_files, self._limits)
                    is_gzipped = isinstance(stream, gzip.GzipFile)
                    archive_type = detect_archive_type(file, prefix, is_gzipped=is_gzipped)
                    if archive_type and file.path and not file.member:
                        return archive_type
                    if reason := detect_unsupported_format(prefix) or (
                        archive_type and NESTED_ARCHIVE_REASON
                    ):
                        return SkippedFile(file.name, reason)
                return self._header_reader.read(file, stream, prefix)
        except BodyrangeError as error:
            return _make_skipped_file(file, error)
        except READ_ERRORS as error:
            return SkippedFile(file.name, f"cannot be read: {describe_read_error(error)}", "unreadable")


def _make_skipped_file(file: InputFile, error: BodyrangeError) -> SkippedFile:
    return SkippedFile(file.name, error.message, None if isinstance(error, NotDicomError) else error.code)


def split_entries(entries: Sequence[FileEntry]) -> tuple[list[Instance], list[SkippedFile]]:
    """Split ``entries`` into instances and skipped files, omitting the data files of volumes."""
    instances = [entry for entry in entries if isinstance(entry, Instance)]
    skipped = [entry for entry in entries if isinstance(entry, SkippedFile)]
    data_file_names = _get_data_file_names(instances)
    return instances, [entry for entry in skipped if entry.file not in data_file_names]


def _get_data_file_names(instances: Iterable[Instance]) -> set[str]:
    """Return the names of the separate data files that the volume headers refer to."""
    headers = (instance.volume_header for instance in instances)
    return {volume.data_file.name for volume in headers if volume and volume.data_names}


def find_series(
    paths: Iterable[Path | str | InputFile],
    limits: Limits = DEFAULT_LIMITS,
    *,
    limit_per_archive: bool = False,
    temp_directory: Path | None = None,
) -> DiscoveryResult:
    """Find every series under ``paths``. File types are detected by content, never by name.

    A damaged archive is reported as a skipped file.

    Args:
        paths: Files, directories or archives.
        limits: Limits on bytes and instances; by default for all ``paths`` together, as for one job.
        limit_per_archive: Apply ``limits`` to each archive instead, and skip those that exceed them.
        temp_directory: Where a compressed tar stays decompressed while its series are referenced;
            None for the system default.
    """
    roots = [InputFile.from_source(path) for path in paths]
    inspector = FileInspector(
        limits, limit_per_archive=limit_per_archive, temp_directory=temp_directory, input_files=roots
    )
    entries = [entry for root in roots for file in walk_files(root) for entry in inspector.read_entries(file)]
    return group_instances(*split_entries(entries), limits)


def find_series_in_metadata(
    metadata: Iterable[dict[str, Any]],
    fetch: Callable[[Instance], Path | bytes],
    limits: Limits = DEFAULT_LIMITS,
    extra_entries: Iterable[Instance | SkippedFile] = (),
) -> DiscoveryResult:
    """Find the series that DICOM JSON describes.

    Args:
        metadata: One DICOM JSON data set per instance.
        fetch: Returns an instance's file. ``Series.read`` calls it on threads, for required instances.
        limits: Limits on the instance count and image size.
        extra_entries: Instances known from another source; iterated after ``metadata``.
    """
    instances, skipped, limit_tracker = [], [], LimitTracker(limits)
    for number, dataset in enumerate(metadata, 1):
        attributes = parse_json_header(dataset)
        file = InputFile(attributes.get("SOPInstanceUID", f"instance {number}")[:64])
        limit_tracker.add(instance_count=1)
        try:
            instances.append(build_instance(file, attributes, limits))
        except BodyrangeError as error:
            skipped.append(_make_skipped_file(file, error))
    extra_instances, extra_skipped = split_entries(list(extra_entries))

    def load_instance(instance: Instance) -> Instance:
        fetched = fetch(instance)
        try:
            return read_instance(fetched, limits)
        except BodyrangeError as error:
            return replace(instance, damage=get_cause(error.message))

    return group_instances(instances + extra_instances, skipped + extra_skipped, limits, load_instance)


type FrameUse = tuple[str | None, bool]
"""A series' FrameOfReferenceUID, and whether the series has a position but is not a CT volume."""


def _get_frame_use(instances: Sequence[Instance]) -> FrameUse:
    slices = [instance for instance in instances if instance.frames]
    first = next(iter(slices or instances), None)
    return (first.frame_of_reference, bool(first.z_span_mm)) if first else (None, False)


class _PickledInstances(NamedTuple):
    """The instances of one series that occur in one batch of files."""

    key: Hashable
    merge_key: Hashable | None
    """The result of ``get_merge_key`` if there is only one instance."""
    frame_use: FrameUse
    pickled: bytes


@dataclass
class _BatchResult:
    instance_groups: list[_PickledInstances] = field(default_factory=list)
    skipped: list[SkippedFile] = field(default_factory=list)
    data_file_names: set[str] = field(default_factory=set)
    compressed_tars: list[InputFile] = field(default_factory=list)


class SeriesScanner:
    """Iterate over the series under ``paths`` without holding all headers in memory.

    Apart from their order, the series equal those of ``find_series`` with ``limit_per_archive``. A series
    may span directories, so the constructor reads every header and spills it to a temporary file. Compressed
    tars are decompressed last, during iteration, and their series are not merged with others.

    Args:
        paths: Files, directories or archives.
        mapper: A ``map`` function that distributes header reading over processes.
        limits: Limits for each archive.
    """

    def __init__(
        self, paths: Iterable[Path | str], mapper: Mapper = map, limits: Limits = DEFAULT_LIMITS
    ) -> None:
        self._limits = limits
        self._spill_file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by __exit__)
        self._tars: list[InputFile] = []
        spans: dict[Hashable, list[ByteSpan]] = defaultdict(list)
        merge_keys: dict[Hashable, Hashable | None] = {}
        frame_uses: dict[Hashable, FrameUse] = {}
        skipped, data_file_names = [], set()
        for result in mapper(partial(_inspect_batch, limits), _iter_file_batches(paths)):
            for group in result.instance_groups:
                merge_keys[group.key] = None if group.key in spans else group.merge_key
                frame_uses[group.key] = group.frame_use
                spans[group.key].append((self._spill_file.tell(), self._spill_file.write(group.pickled)))
            skipped += result.skipped
            data_file_names |= result.data_file_names
            self._tars += result.compressed_tars
        # Load single slices that may belong to one scan together, so that grouping can merge them.
        merged_spans: dict[Hashable, list[ByteSpan]] = defaultdict(list)
        for key in spans:
            merged_spans[merge_keys[key] or key] += spans[key]
        merged_uses = {merge_keys[key] or key: frame_use for key, frame_use in frame_uses.items()}
        self.shared_frame_uids: set[str] = set()
        """The frames of reference in which a series may be located by another. Their series are consecutive."""
        self._spans = self._sort_by_frame([(merged_spans[key], merged_uses[key]) for key in merged_spans])
        self._skipped_by_directory: dict[str, list[SkippedFile]] = defaultdict(list)
        skipped = [entry for entry in skipped if entry.file not in data_file_names]
        for entry in skipped:
            self._skipped_by_directory[entry.directory].append(entry)
        self.skipped = deduplicate_unsupported_files(skipped)
        """Files that belong to no series. Each ``DiscoveryResult`` lists those excluded from its own."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._spill_file.close()

    def __len__(self) -> int:
        """Return the number of results; most contain one series."""
        return len(self._spans) + len(self._tars)

    def __iter__(self) -> Iterator[DiscoveryResult]:
        yield from map(self._load_group, self._spans)
        for result in map_in_threads(self._read_compressed_tar, self._tars):
            series_list = self._sort_by_frame(
                [(item, _get_frame_use(item.instances)) for item in result.series]
            )
            yield DiscoveryResult(series_list, result.skipped)

    def _sort_by_frame[Item](self, items: Sequence[tuple[Item, FrameUse]]) -> list[Item]:
        """Add to ``shared_frame_uids``, and move each item of such a frame up to the first one of that frame."""
        counts = Counter(uid for _, (uid, _) in items)
        shared_uids = {
            uid
            for _, (uid, is_dependent) in items
            if uid and is_dependent and 1 < counts[uid] <= MAX_SERIES_PER_FRAME
        }
        self.shared_frame_uids |= shared_uids
        groups: dict[Hashable, list[Item]] = defaultdict(list)
        for index, (item, (uid, _)) in enumerate(items):
            groups[uid if uid in shared_uids else index].append(item)
        return [item for group in groups.values() for item in group]

    def _load_group(self, spans: Sequence[ByteSpan]) -> DiscoveryResult:
        """Load and group spilled instances, attributing damaged files in their directories to them."""
        instances: list[Instance] = []
        for offset, size in spans:
            self._spill_file.seek(offset)
            instances += pickle.loads(zlib.decompress(self._spill_file.read(size)))
        directories = {instance.file.directory for instance in instances if instance.sop_uid}
        sibling_files = [
            entry for directory in directories for entry in self._skipped_by_directory.get(directory, ())
        ]
        possibly_damaged = [entry for entry in sibling_files if not is_unsupported_format(entry)]
        result = group_instances(instances, possibly_damaged, self._limits)
        reported_files = {entry.file for entry in possibly_damaged}
        return DiscoveryResult(
            result.series, [entry for entry in result.skipped if entry.file not in reported_files]
        )

    def _read_compressed_tar(self, tar: InputFile) -> DiscoveryResult:
        return find_series([tar], self._limits, limit_per_archive=True)


def _iter_file_batches(paths: Iterable[Path | str]) -> Iterator[list[InputFile | SkippedFile]]:
    """Yield the files in batches that are large enough to be worth sending to another process."""
    batch: list[InputFile | SkippedFile] = []
    size = 0
    for file in (file for path in paths for file in walk_files(InputFile.from_source(path))):
        batch.append(file)
        if isinstance(file, InputFile) and file.path:
            with suppress(OSError):  # FileInspector reports the error later.
                size += file.path.stat().st_size
        if len(batch) == _BATCH_FILE_COUNT or size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _inspect_batch(limits: Limits, batch: Sequence[InputFile | SkippedFile]) -> _BatchResult:
    inspector, result = FileInspector(limits, limit_per_archive=True), _BatchResult()
    by_series: dict[Hashable, list[Instance]] = defaultdict(list)
    for file in batch:
        entries: list[FileEntry] = []
        inspected = inspector.inspect(file)
        if not isinstance(inspected, str):
            entries.append(inspected)
        elif isinstance(file, InputFile) and inspected == "compressed tar":
            result.compressed_tars.append(file)
        elif isinstance(file, InputFile):
            entries += inspector.inspect_archive(file, inspected)
        for entry in entries:
            if isinstance(entry, SkippedFile):
                result.skipped.append(entry)
            elif entry.damage and not entry.series_key:
                result.skipped.append(SkippedFile.from_damage(entry.file.name, entry.damage))
            else:
                by_series[entry.series_key].append(entry)
    for key, instances in by_series.items():
        merge_key = get_merge_key(instances[0]) if len(instances) == 1 else None
        result.instance_groups.append(
            _PickledInstances(
                key, merge_key, _get_frame_use(instances), zlib.compress(pickle.dumps(instances), 1)
            )
        )
        result.data_file_names |= _get_data_file_names(instances)
    return result


def find_series_in_datasets(datasets: Sequence[Dataset]) -> DiscoveryResult:
    """Find the series in pydicom ``datasets`` without modifying them. Each file is named by its index."""
    entries = [_inspect_dataset(str(index), dataset) for index, dataset in enumerate(datasets)]
    return group_instances(*split_entries(entries), DEFAULT_LIMITS)


def encode_dataset(dataset: Dataset) -> bytes:
    """Encode ``dataset`` as a file; in Explicit VR Little Endian if it declares no transfer syntax."""
    syntax = _get_dataset_syntax(dataset)
    encoding_options = {} if syntax else {"implicit_vr": False, "little_endian": True}
    pydicom.dcmwrite(buffer := io.BytesIO(), dataset, **encoding_options)
    return buffer.getvalue()


def _inspect_dataset(name: str, dataset: Dataset) -> FileEntry:
    """Read native little-endian pixels in place; encode any other data set as a file first."""
    syntax = _get_dataset_syntax(dataset) or EXPLICIT_VR_LITTLE_ENDIAN
    is_native = (
        syntax in (IMPLICIT_VR_LITTLE_ENDIAN, EXPLICIT_VR_LITTLE_ENDIAN)
        and "ModalityLUTSequence" not in dataset
    )
    if not is_native or not (pixels := dataset.get("PixelData")):
        (entry,) = FileInspector(DEFAULT_LIMITS, limit_per_archive=True).read_entries(
            InputFile(name, data=encode_dataset(dataset))
        )
        return entry
    file, attributes = InputFile(name, data=pixels), _extract_attributes(dataset)
    parsed = ParsedHeader(attributes, syntax, size=len(pixels), pixel_span=(0, len(pixels)))
    try:
        return build_instance(file, attributes, DEFAULT_LIMITS, parsed)
    except BodyrangeError as error:
        return _make_skipped_file(file, error)


def _get_dataset_syntax(dataset: Dataset) -> str | None:
    return getattr(getattr(dataset, "file_meta", None), "TransferSyntaxUID", None)


def _extract_attributes(dataset: Dataset) -> HeaderAttributes:
    """Extract attributes in the parser's form from raw values; pydicom's conversion would be too slow."""
    attributes: HeaderAttributes = {}
    for tag in _KEYWORD_BY_TAG.keys() & set(map(int, dataset.keys())):
        if tag in SEQUENCE_TAGS:
            attributes[_KEYWORD_BY_TAG[tag]] = [_extract_attributes(item) for item in dataset[tag].value]
        elif (value := dataset.get_item(tag).value) is None:
            continue
        elif tag in SHORT_TAGS:
            number = int.from_bytes(value[:2], "little") if isinstance(value, bytes) else value
            attributes[_KEYWORD_BY_TAG[tag]] = number & 0xFFFF
        elif text := _encode_value(value, dataset).decode("latin-1").strip(" \0"):
            attributes[_KEYWORD_BY_TAG[tag]] = text
    return attributes


def _encode_value(value: object, dataset: Dataset) -> bytes:
    if isinstance(value, bytes):
        return value
    text = "\\".join(map(str, value)) if isinstance(value, MultiValue) else str(value)
    if text.isascii():
        return text.encode()
    return charset.encode_string(text, charset.convert_encodings(dataset.get("SpecificCharacterSet")))
