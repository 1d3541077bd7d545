"""Support for long-running processes: logging without patient data, GC tuning and periodic tasks.

This module is imported first at start-up, so it must not import anything slow.
"""

import gc
import logging
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

lazy from pythonjsonlogger.json import JsonFormatter

from bodyrange.store.storage_errors import to_expected_error, translate_storage_error

log = logging.getLogger(__name__)

_SUPPRESSED_LOGGERS = ("pydicom", "nibabel", "python_multipart", "urllib3")
"""Libraries whose messages quote the values that they read or send, which may be patient data."""


@contextmanager
def disable_gc_then_freeze() -> Iterator[None]:
    """Disable garbage collection during the block, then exclude all existing objects from it.

    Use it for imports and set-up, whose objects are permanent. Collection would take a fifth of their time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class _RedactingFormatter(logging.Formatter):
    def formatException(self, exc_info: Any) -> str:
        """Format the traceback, type and any storage error code. The message could contain patient data."""
        error_type, error, trace = exc_info
        storage_error = translate_storage_error(error)
        cause = f" ({storage_error.code})" if storage_error else ""
        return "".join(traceback.format_tb(trace)) + error_type.__qualname__ + cause


def create_log_formatter(log_format: str) -> logging.Formatter:
    """Return the formatter for ``text``, or for ``json``, which writes each record as one object on one line."""
    if log_format == "text":
        return _RedactingFormatter("%(asctime)s %(levelname)s %(message)s")

    # Defined here, so that the library is imported only if it is used.
    class RedactingJsonFormatter(JsonFormatter):
        def formatException(self, exc_info: Any) -> str:
            return _RedactingFormatter().formatException(exc_info)

    names = {"levelname": "level", "name": "logger", "exc_info": "traceback"}
    return RedactingJsonFormatter(["levelname", "name", "message"], timestamp=True, rename_fields=names)


def configure_logging(level: str, log_format: str) -> None:
    """Log to stderr at ``level``, without library messages or warnings that could contain patient data."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(create_log_formatter(log_format))
    handler.addFilter(lambda record: record.name.partition(".")[0] not in _SUPPRESSED_LOGGERS)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("bodyrange").setLevel(level.upper())
    warnings.simplefilter("ignore")


@contextmanager
def run_periodically(
    name: str,
    task: Callable[[], object],
    interval_s: float,
    *,
    wake_event: threading.Event | None = None,
    join_timeout_s: float = 10,
) -> Iterator[None]:
    """Call ``task`` repeatedly on a background thread, from now until the block ends.

    A task that raises is called again. Only the first of consecutive failures is logged.

    Args:
        name: The name of the thread, also used in log messages.
        task: The function to call.
        interval_s: The delay between calls.
        wake_event: If set, ends the current delay.
        join_timeout_s: How long to wait for a running call when the block ends.
    """
    stop, wakeup = threading.Event(), wake_event or threading.Event()

    def run_loop() -> None:
        is_failing = False
        while not stop.is_set():
            wakeup.clear()
            try:
                task()
                is_failing = False
            except Exception as error:
                if not is_failing:
                    expected_error = to_expected_error(error)
                    log.error("Task %r failed. %s", name, expected_error or "", exc_info=not expected_error)
                is_failing = True
            if not stop.is_set():
                wakeup.wait(interval_s)

    thread = threading.Thread(target=run_loop, name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        wakeup.set()
        thread.join(join_timeout_s)
