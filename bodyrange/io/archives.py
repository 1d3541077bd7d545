"""List zip and tar members, and recognize unsupported file formats.

Members are read in place. Only a compressed tar is first decompressed to a temporary file.
"""

import bz2
import copy
import io
import lzma
import os
import re
import tarfile
import tempfile
import weakref
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice, zip_longest
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

from bodyrange.errors import BodyrangeError
from bodyrange.io.files import (
    CHUNK_BYTES,
    READ_ERRORS,
    InputFile,
    SkippedFile,
    UncompressedMember,
    iter_chunks,
    sanitize_file_name,
    seek_member_data,
)
from bodyrange.io.reasons import Reason, ReasonCode, get_reason_code
from bodyrange.limits import LimitTracker

_EXTRACT_HINT = "which is not supported: extract it first"
_CONVERT_HINT = "which is not supported: convert it to NIfTI or NRRD"
_NO_HOUNSFIELD_HINT = "which has no spacing and no Hounsfield units"
_OFFICE_REASON = Reason(ReasonCode.UNSUPPORTED_FORMAT, "an office document")
_NUMPY_REASON = Reason(
    ReasonCode.UNSUPPORTED_FORMAT, "a NumPy array, which has no spacing: pass it to bodyrange.label in Python"
)
_ZARR_REASON = f"a Zarr store, {_CONVERT_HINT}"
"""It has no code, so that each store in a directory keeps its own entry."""
NESTED_ARCHIVE_REASON = Reason(
    ReasonCode.UNSUPPORTED_FORMAT, f"an archive inside an archive, {_EXTRACT_HINT}"
)

_REASON_BY_SIGNATURE = {
    rb"7z\xbc\xaf": f"a 7z archive, {_EXTRACT_HINT}",
    rb"Rar!": f"a RAR archive, {_EXTRACT_HINT}",
    rb"\xfd7zXZ": f"an xz file, {_EXTRACT_HINT}",
    rb"BZh[1-9]": f"a bzip2 file, {_EXTRACT_HINT}",
    rb"\x28\xb5\x2f\xfd": f"a Zstandard file, {_EXTRACT_HINT}",
    rb"\x89HDF": f"an HDF5 or MINC 2 file, {_CONVERT_HINT}",
    rb"CDF[\x01\x02]": f"a NetCDF or MINC file, {_CONVERT_HINT}",
    rb"MATLAB [0-9]": f"a MATLAB file, {_CONVERT_HINT}",
    rb"# vtk DataFile": f"a VTK file, {_CONVERT_HINT}",
    rb"\0\0\0\x01(\0\0..){4}\0\0\0[\0-\x04]": f"an MGH volume, {_CONVERT_HINT}",
    rb".{252}\xef\xff\xe9\xb0": f"a GIPL volume, {_CONVERT_HINT}",
    rb"\x5c\x01\0\0|\0\0\x01\x5c": "an Analyze header, which has no orientation: convert it to NIfTI or NRRD",
    rb"\x93NUMPY": _NUMPY_REASON,
    rb"\x89PNG": f"a PNG image, {_NO_HOUNSFIELD_HINT}",
    rb"\xff\xd8\xff": f"a JPEG image, {_NO_HOUNSFIELD_HINT}",
    rb"II[*+]\0|MM\0[*+]": f"a TIFF image, {_NO_HOUNSFIELD_HINT}",
    rb"%PDF-": "a PDF document",
    rb"\xd0\xcf\x11\xe0|PK\x03\x04.{26}(mimetype|\[Content_Types\]\.xml|_rels/|docProps/|word/|xl/)": _OFFICE_REASON,
}
_REASON_BY_PATTERN = {
    re.compile(pattern, re.DOTALL): Reason(ReasonCode.UNSUPPORTED_FORMAT, reason)
    for pattern, reason in _REASON_BY_SIGNATURE.items()
}
_OFFICE_MARKER_FILES = {"[Content_Types].xml", "mimetype"}
_ZARR_MARKER_FILES = {".zarray", ".zgroup", "zarr.json"}


ArchiveType = Literal["zip", "tar", "compressed tar"]

_ZIP_SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06")
_EMPTY_LOCAL_HEADER = _ZIP_SIGNATURES[0] + bytes(26)
_BZIP2_MAGIC, _XZ_MAGIC = b"BZh", b"\xfd7zXZ"
_MAX_DIRECTORY_ENTRY_BYTES = 256
_TAR_ERRORS = (*READ_ERRORS, tarfile.TarError, lzma.LZMAError, ValueError)


def detect_archive_type(file: InputFile, prefix: bytes, *, is_gzipped: bool) -> ArchiveType | None:
    """Return the archive type of ``file``, or None if it is not an archive.

    Args:
        file: Opened again only to look inside a bzip2 or xz stream.
        prefix: The first bytes of the content, after gzip decompression.
        is_gzipped: Whether the file is gzipped.
    """
    if prefix.startswith(_ZIP_SIGNATURES):
        return "zip"
    if _has_tar_signature(prefix):
        return "compressed tar" if is_gzipped else "tar"
    if prefix.startswith((_BZIP2_MAGIC, _XZ_MAGIC)):
        try:
            with _open_tar_stream(file) as stream:
                return "compressed tar" if _has_tar_signature(stream.read(tarfile.BLOCKSIZE)) else None
        except _TAR_ERRORS as error:
            raise _make_tar_error(file, error) from error
    return None


def list_members(
    archive: InputFile, archive_type: ArchiveType, limit_tracker: LimitTracker, temp_directory: Path | None
) -> list[InputFile | SkippedFile]:
    """List the members of ``archive`` in name order. None yields more bytes than its ``file_size``.

    Args:
        archive: A file on disk.
        archive_type: The result of ``detect_archive_type``.
        limit_tracker: Charged with the decompressed size.
        temp_directory: Where a compressed tar is decompressed; None for the system default.

    Raises:
        BodyrangeError: The archive is damaged, has an unsafe member path, or exceeds a limit.
    """
    assert archive.path
    if archive_type == "zip":
        return _list_zip_members(archive, limit_tracker)
    try:
        tar = (
            archive.path
            if archive_type == "tar"
            else _DecompressedTar(archive, limit_tracker, temp_directory)
        )
        return _list_tar_members(archive, tar, limit_tracker.limits.max_files)
    except _TAR_ERRORS as error:
        raise _make_tar_error(archive, error) from error


def is_deflated_member(file: InputFile) -> bool:
    return isinstance(file.member, zipfile.ZipInfo) and file.member.compress_type == zipfile.ZIP_DEFLATED


def is_same_deflated_data(first: InputFile, second: InputFile) -> bool:
    """Return whether both files are deflated zip members with identical compressed bytes."""
    if not (is_deflated_member(first) and is_deflated_member(second)):
        return False
    pairs = zip_longest(_iter_compressed_chunks(first), _iter_compressed_chunks(second))
    return all(first_chunk == second_chunk for first_chunk, second_chunk in pairs)


def to_uncompressed_member(file: InputFile) -> InputFile:
    """Convert a stored zip member to a byte range of the zip. A deflated member is returned unchanged."""
    member = file.member
    assert file.path and isinstance(member, zipfile.ZipInfo)
    if is_deflated_member(file):
        return file
    with file.path.open("rb", 0) as archive:
        offset = seek_member_data(archive, member)
    return replace(file, member=UncompressedMember(member.filename, member.file_size, offset, file.path))


def copy_members(files: Iterable[InputFile], target: Path) -> list[InputFile]:
    """Copy the compressed bytes of zip members to ``target``, omitting names and the zip directory.

    Returns:
        The files as members of ``target``, in the same order.
    """
    copies = []
    with target.open("wb") as output:
        for file in files:
            assert isinstance(file.member, zipfile.ZipInfo)
            member = copy.copy(file.member)
            member.header_offset = output.tell()
            output.write(_EMPTY_LOCAL_HEADER)
            output.writelines(_iter_compressed_chunks(file))
            copies.append(InputFile(file.name, target, member))
    return copies


def _iter_compressed_chunks(file: InputFile) -> Iterator[bytes]:
    assert file.path and isinstance(file.member, zipfile.ZipInfo)
    with file.path.open("rb", 0) as archive:
        seek_member_data(archive, file.member)
        remaining_bytes = file.member.compress_size
        while chunk := archive.read(min(remaining_bytes, CHUNK_BYTES)):
            remaining_bytes -= len(chunk)
            yield chunk


class _BoundedDirectoryReader(io.FileIO):
    """Reject an oversized zip directory: ``ZipFile`` reads it in one call and needs 10 times its size."""

    def __init__(self, path: Path, max_files: int) -> None:
        super().__init__(path)
        self._max_files = max_files

    def read(self, size: int | None = -1) -> bytes:
        if (size or 0) > (1 << 17) + self._max_files * _MAX_DIRECTORY_ENTRY_BYTES:
            raise _make_file_limit_error("zip", self._max_files)
        return super().read(size)


def _list_zip_members(archive: InputFile, limit_tracker: LimitTracker) -> list[InputFile | SkippedFile]:
    assert archive.path
    try:
        with (
            _BoundedDirectoryReader(archive.path, limit_tracker.limits.max_files) as stream,
            zipfile.ZipFile(stream) as zip_file,
        ):
            infos = [info for info in zip_file.infolist() if not info.filename.endswith("/")]
    except (*READ_ERRORS, ValueError, NotImplementedError) as error:
        raise BodyrangeError(
            "bad_zip", f"{archive.name} is a damaged or incomplete zip ({error}). Recreate the archive."
        ) from error
    if reason := _detect_zip_based_format([info.filename for info in infos]):
        return [SkippedFile(archive.name, reason)]
    members = [_make_zip_member(archive, info) for info in sorted(infos, key=lambda info: info.filename)]
    readable: list[InputFile | SkippedFile] = [file for file in members if isinstance(file, InputFile)]
    limit_tracker.add(
        decompressed_bytes=sum(
            file.member.file_size for file in members if isinstance(file, InputFile) and file.member
        )
    )
    reasons = sorted({reason for reason in members if isinstance(reason, str)})
    return readable + [SkippedFile(archive.name, reason, "bad_zip") for reason in reasons]


def _make_zip_member(archive: InputFile, info: zipfile.ZipInfo) -> InputFile | str:
    """Return the member as a file, or the reason why it cannot be read."""
    name = _build_member_name(archive, info.filename, "unsafe_zip")
    if info.flag_bits & 1:
        return "it contains encrypted files: extract it with its password first"
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        # zipfile decompresses bzip2 and LZMA without a memory limit.
        return "it uses a compression method other than Deflate: extract it first"
    return InputFile(name, archive.path, info)


class _DecompressedTar(os.PathLike[str]):
    """A temporary uncompressed copy of a compressed tar, for random access to its members.

    The file is deleted when this object is garbage-collected. It is pickled as a plain path.
    """

    def __init__(self, archive: InputFile, limit_tracker: LimitTracker, temp_directory: Path | None) -> None:
        with tempfile.NamedTemporaryFile(dir=temp_directory, prefix="bodyrange-", delete=False) as target:
            self._path = Path(target.name)
            weakref.finalize(self, self._path.unlink, missing_ok=True)
            with _open_tar_stream(archive) as stream:
                for chunk in iter_chunks(stream):
                    limit_tracker.add(decompressed_bytes=len(chunk))
                    target.write(chunk)

    def __fspath__(self) -> str:
        return str(self._path)

    def __reduce__(self) -> tuple[Any, ...]:
        return Path, (str(self._path),)


@contextmanager
def _open_tar_stream(file: InputFile) -> Iterator[Any]:
    with file.open() as stream:
        prefix = stream.read(len(_XZ_MAGIC))
        stream.seek(0)
        if not prefix.startswith((_BZIP2_MAGIC, _XZ_MAGIC)):
            yield stream
            return
        with lzma.LZMAFile(stream) if prefix == _XZ_MAGIC else bz2.BZ2File(stream) as decompressed:
            yield decompressed


def _list_tar_members(
    archive: InputFile, tar: os.PathLike[str], max_files: int
) -> list[InputFile | SkippedFile]:
    with Path(tar).open("rb") as stream, tarfile.open(fileobj=stream, mode="r:") as tar_file:
        infos = list(islice(tar_file, max_files + 1))
        if len(infos) > max_files:
            raise _make_file_limit_error("tar", max_files)
        stream.seek(tar_file.offset)
        # tarfile also stops at a bad header.
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("the end-of-archive block is missing")
    members: list[InputFile | SkippedFile] = []
    for info in sorted(infos, key=lambda info: info.name):
        member_name = sanitize_file_name(info.name.removeprefix("./"))
        name = _build_member_name(archive, member_name, "bad_tar")
        if info.isreg() and not info.issparse():
            members.append(
                InputFile(
                    name, archive.path, UncompressedMember(member_name, info.size, info.offset_data, tar)
                )
            )
        elif not info.isdir():
            members.append(SkippedFile(name, "not a regular file"))
    return members


def _has_tar_signature(prefix: bytes) -> bool:
    return prefix[257:262] == b"ustar"


def _build_member_name(archive: InputFile, member_name: str, code: str) -> str:
    if ".." in PureWindowsPath(member_name).parts:
        raise BodyrangeError(
            code, f"{archive.name} has a member path with '..': {member_name!r}. Recreate the archive."
        )
    return f"{archive.name}/{member_name}" if archive.name else member_name


def _make_tar_error(archive: InputFile, error: Exception) -> BodyrangeError:
    if isinstance(error, OSError) and error.strerror:
        return BodyrangeError("unreadable", f"{archive.name} cannot be extracted: {error.strerror}.")
    return BodyrangeError(
        "bad_tar", f"{archive.name} is a damaged or incomplete tar ({error}). Recreate the archive."
    )


def _make_file_limit_error(archive_type: str, max_files: int) -> BodyrangeError:
    return BodyrangeError(
        "too_many_instances",
        f"The {archive_type} contains more than {max_files:,} files. Send fewer at a time.",
    )


def detect_unsupported_format(prefix: bytes) -> str | None:
    """Return the skip reason if ``prefix`` has the signature of a known but unsupported format."""
    return next((reason for pattern, reason in _REASON_BY_PATTERN.items() if pattern.match(prefix)), None)


def _detect_zip_based_format(names: Sequence[str]) -> str | None:
    """Return the skip reason if the member ``names`` identify a zip-based format, such as .docx or .npz."""
    if _OFFICE_MARKER_FILES.intersection(names):
        return _OFFICE_REASON
    if _ZARR_MARKER_FILES.intersection(names):
        return _ZARR_REASON
    return _NUMPY_REASON if names and all(name.endswith(".npy") for name in names) else None


def is_unsupported_format(entry: SkippedFile) -> bool:
    return get_reason_code(entry.reason) == ReasonCode.UNSUPPORTED_FORMAT


def deduplicate_unsupported_files(skipped: Sequence[SkippedFile]) -> list[SkippedFile]:
    """Keep one entry per directory and unsupported format, and one entry per Zarr store."""
    skipped = list(_merge_zarr_stores(skipped))
    counts = Counter((entry.directory, entry.reason) for entry in skipped if is_unsupported_format(entry))
    collapsed = []
    for entry in skipped:
        if not is_unsupported_format(entry):
            collapsed.append(entry)
        elif count := counts.pop((entry.directory, entry.reason), 0):
            suffix = f" (and {count - 1} more in the same directory)" if count > 1 else ""
            collapsed.append(SkippedFile(entry.file, entry.reason + suffix))
    return collapsed


def _merge_zarr_stores(skipped: Sequence[SkippedFile]) -> Iterable[SkippedFile]:
    marked_directories = {
        entry.directory + "/" for entry in skipped if entry.file.rpartition("/")[2] in _ZARR_MARKER_FILES
    }
    stores: tuple[str, ...] = ()
    for directory in sorted(marked_directories):
        if not directory.startswith(stores):
            stores += (directory,)
    yield from (SkippedFile(store.rstrip("/"), _ZARR_REASON) for store in stores)
    yield from (entry for entry in skipped if entry.is_failure or not entry.file.startswith(stores))
