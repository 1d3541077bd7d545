"""Translation of disk and database exceptions into errors that an operator can act on.

This is separate from ``database`` because logging and Redis start before SQLAlchemy is imported.
"""

import errno

lazy from sqlalchemy import exc

from bodyrange.errors import BodyrangeError
from bodyrange.limits import make_disk_full_error


def translate_storage_error(error: BaseException) -> BodyrangeError | None:
    """Return the ``BodyrangeError`` for a full disk or an unavailable database; otherwise None."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return make_disk_full_error()
    if isinstance(error, exc.OperationalError) and "disk is full" in str(error.orig):
        return make_disk_full_error()
    if isinstance(error, exc.OperationalError | exc.TimeoutError):
        return BodyrangeError(
            "database_unavailable", "The database is unreachable or busy. Try again shortly."
        )
    return None


def to_expected_error(error: BaseException) -> BodyrangeError | None:
    """Return ``error`` if it is a ``BodyrangeError``, or its translation. None indicates a bug."""
    return error if isinstance(error, BodyrangeError) else translate_storage_error(error)
