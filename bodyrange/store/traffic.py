"""Totals of what senders, destinations and HTTP clients have done, for the status and the metrics.

Events are counted in memory and flushed periodically, so that counting adds no transaction to receiving
an instance, and works while the database is down. A killed process loses its unflushed counts.
"""

import threading
import time
from collections.abc import Sequence
from typing import Any, Literal

from sqlalchemy import delete, select, text

from bodyrange.store.database import Database
from bodyrange.store.tables import TrafficTotal, client_address

TrafficEvent = Literal["received", "refused", "accepted", "rejected", "forwarded", "http_error"]
"""``received`` and ``refused`` count instances; ``accepted`` and ``rejected`` count associations."""

FLUSH_INTERVAL_S = 1.0
MAX_REJECTED_SUBJECTS = 100
"""Any peer can choose its AE title, so only the most recently rejected ones are retained."""
_UPSERT_TOTAL = text("""
    INSERT INTO traffic (event, subject, count, last_at, last_address, last_reason)
    VALUES (:event, :subject, :count, :at, :address, :reason)
    ON CONFLICT (event, subject) DO UPDATE
    SET count = traffic.count + :count, last_at = :at, last_address = :address, last_reason = :reason
""")


class TrafficRecorder:
    """Counts this process's events. Thread-safe."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock, self._flush_lock = threading.Lock(), threading.Lock()
        self._pending: dict[tuple[str, str], dict[str, Any]] = {}

    def record(self, event: TrafficEvent, subject: str, count: int = 1, reason: str | None = None) -> None:
        """Add ``count`` events for ``subject``. ``reason`` must not contain patient data."""
        row = {"event": event, "subject": subject, "at": time.time(), "address": client_address.get()}
        with self._lock:
            previous_count = self._pending.get((event, subject), {}).get("count", 0)
            self._pending[event, subject] = row | {"count": previous_count + count, "reason": reason}

    def flush(self) -> None:
        """Add the pending counts to the database. They stay pending if that fails."""
        with self._flush_lock:
            with self._lock:
                rows = dict(self._pending)
            if not rows:
                return
            with self._database.write_session("traffic", durable=False) as session:
                session.execute(_UPSERT_TOTAL, list(rows.values()))
                is_rejection = TrafficTotal.event == "rejected"
                newest = (
                    select(TrafficTotal.subject).where(is_rejection).order_by(TrafficTotal.last_at.desc())
                )
                is_retained = TrafficTotal.subject.in_(newest.limit(MAX_REJECTED_SUBJECTS))
                session.execute(delete(TrafficTotal).where(is_rejection, ~is_retained))
            with self._lock:
                for key, row in rows.items():
                    if remaining_count := self._pending[key]["count"] - row["count"]:
                        self._pending[key]["count"] = remaining_count
                    else:
                        del self._pending[key]

    def list_totals(self) -> Sequence[TrafficTotal]:
        """Return the totals of the whole installation, sorted by subject."""
        with self._database.read_session() as session:
            return session.scalars(select(TrafficTotal).order_by(TrafficTotal.subject)).all()
