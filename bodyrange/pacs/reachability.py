"""On-demand checks of whether the PACS answers, which need no pending delivery or query."""

import threading
import time
from dataclasses import dataclass

from bodyrange.errors import BodyrangeError
from bodyrange.pacs.client import PacsClient
from bodyrange.pacs.connection import Destination
from bodyrange.pacs.dimse.association import LITTLE_ENDIAN_SYNTAXES
from bodyrange.pacs.dimse.negotiation import open_association
from bodyrange.settings import Settings

VERIFICATION_CLASS = "1.2.840.10008.1.1"
RESULT_TTL_S = 5.0
MAX_WAIT_S = 2.0
"""A slower check continues in the background, so that a PACS that hangs cannot fail a metrics scrape."""
_UNUSED_STUDY_UID = "2.25.1"


@dataclass(frozen=True)
class Reachability:
    """The result of one check. ``error`` is None if the PACS answered."""

    error: str | None
    checked_at: float


class PacsProbe:
    """Checks ``destination`` by an association for Verification, or by a QIDO-RS search. Thread-safe."""

    def __init__(self, destination: Destination, settings: Settings) -> None:
        self.destination, self._settings = destination, settings
        self._client: PacsClient | None = None
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._result: Reachability | None = None

    def get_reachability(self) -> Reachability:
        """Return the latest result. If it is older than ``RESULT_TTL_S``, check again first."""
        with self._lock:
            is_stale = self._result is None or time.time() - self._result.checked_at >= RESULT_TTL_S
            if is_stale and not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run_check, name="PACS probe", daemon=True)
                self._thread.start()
                self._thread.join(MAX_WAIT_S)
            message = f"{self.destination.name} has not answered within {MAX_WAIT_S:g} s."
            return self._result or Reachability(message, time.time())

    def _run_check(self) -> None:
        message = None
        try:
            if self.destination.is_dimse:
                with open_association(self.destination, [(VERIFICATION_CLASS, LITTLE_ENDIAN_SYNTAXES)]):
                    pass
            else:
                # The client is reused, so that an OAuth token is not fetched for each check.
                self._client = self._client or PacsClient(self._settings, destination=self.destination)
                next(
                    self._client.search("studies", {"StudyInstanceUID": _UNUSED_STUDY_UID}, page_size=1), None
                )
        except BodyrangeError as error:
            message = error.message
        self._result = Reachability(message, time.time())
