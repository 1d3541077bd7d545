"""Leases and retry backoff for the tables that several processes poll: deliveries and commitment requests."""

import time
from collections.abc import Sequence

from sqlalchemy import ColumnElement, update
from sqlalchemy.orm import InstrumentedAttribute, Session

INITIAL_BACKOFF_S = 0.25
_MAX_BACKOFF_EXPONENT = 30


def acquire_leases[Key](
    session: Session,
    key: InstrumentedAttribute[Key],
    expiry: InstrumentedAttribute[float],
    duration_s: float,
    *conditions: ColumnElement[bool],
) -> Sequence[Key]:
    """Atomically lease the matching rows whose previous lease has expired, and return their keys.

    Args:
        session: A write session.
        key: The column to return for each leased row.
        expiry: The column of the same table that contains the time at which a row's lease expires.
        duration_s: The time after which another process may lease the row, if this one has died.
        conditions: The rows to lease.
    """
    now = time.time()
    statement = update(expiry.class_).where(expiry <= now, *conditions).values({expiry: now + duration_s})
    return session.scalars(statement.returning(key)).all()


def compute_backoff_s(failure_count: int, max_delay_s: float, factor: float = 2.0) -> float:
    """Return a retry delay that grows by ``factor`` with each consecutive failure, up to ``max_delay_s``."""
    return min(INITIAL_BACKOFF_S * factor ** min(failure_count, _MAX_BACKOFF_EXPONENT), max_delay_s)
