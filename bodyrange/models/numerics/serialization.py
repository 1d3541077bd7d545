"""Versioned, compressed files of NumPy arrays. Pickle is never used."""

import io
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bodyrange.errors import BodyrangeError
from bodyrange.models.array_types import Floats


def pack_arrays(file_type: str, version: int, arrays: Mapping[str, Any], compression_level: int = 1) -> bytes:
    """Serialize ``arrays`` as a NumPy ``.npz`` file. The output is deterministic.

    Args:
        file_type: The name of the format, such as ``bank``.
        version: The version of the format.
        arrays: The arrays by name.
        compression_level: The zlib level.
    """
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in {"format": f"bodyrange {file_type} {version}", **arrays}.items():
            member = io.BytesIO()
            np.save(member, array, allow_pickle=False)
            archive.writestr(
                zipfile.ZipInfo(f"{name}.npy"), member.getvalue(), zipfile.ZIP_DEFLATED, compression_level
            )
    return buffer.getvalue()


def unpack_arrays(file_type: str, version: int, data: bytes, source: str = "This") -> dict[str, NDArray[Any]]:
    """Deserialize the output of ``pack_arrays``.

    Args:
        file_type: The expected name of the format.
        version: The highest supported version. All earlier versions are accepted.
        data: The file's content.
        source: The file's name in error messages.

    Raises:
        BodyrangeError: ``bad_<file_type>``, if ``data`` is corrupt or has another format or version.
    """
    code, expected = f"bad_{file_type.replace(' ', '_')}", f"bodyrange {file_type} {version}"
    try:
        arrays = dict(np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False))
        actual = str(arrays.pop("format"))
    except (zipfile.BadZipFile, zlib.error, ValueError, KeyError, EOFError) as error:
        raise BodyrangeError(
            code, f"{source} is not a bodyrange {file_type}, or it is damaged: {error}"
        ) from error
    if actual not in (
        f"bodyrange {file_type} {supported_version}" for supported_version in range(1, version + 1)
    ):
        raise BodyrangeError(
            code, f"{source} has the format '{actual}', but this release reads '{expected}'."
        )
    return arrays


def quantize_fractions(fractions: Floats) -> NDArray[np.uint8]:
    """Quantize values in [0, 1] to one byte each. Storing the square root resolves small values."""
    return np.rint(255 * np.sqrt(np.minimum(fractions, 1))).astype(np.uint8)


def restore_fractions(roots: NDArray[np.uint8]) -> Floats:
    """Invert ``quantize_fractions``."""
    return np.square(roots / np.float32(255))
