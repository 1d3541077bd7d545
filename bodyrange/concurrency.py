"""Thread pools and BLAS thread limits. The codecs and the compiled kernels release the GIL."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import Any

lazy from threadpoolctl import ThreadpoolController

MAX_THREADS = 4
"""With more threads the GIL is the bottleneck, and only memory use grows."""


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], thread_count: int | None = None
) -> Iterator[Result]:
    """Apply a CPU-bound ``function`` to ``items`` in a thread pool, and yield the results in order.

    ``thread_count`` defaults to one per core, up to ``MAX_THREADS``. At most about twice that many
    results are buffered, so memory use does not grow with ``items``.
    """
    thread_count = min(thread_count or min(count_cores(), MAX_THREADS), len(items))
    if thread_count < 2:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(function, items, buffersize=2 * thread_count)


def map_concurrently[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], concurrency: int
) -> Iterator[Result]:
    """Apply an I/O-bound ``function`` to up to ``concurrency`` items at once; yield the results in order.

    Closing the iterator early does not wait for the calls that are still running.
    """
    if concurrency == 1 or (isinstance(items, Sequence) and len(items) == 1):
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(concurrency, "prefetch")
    try:
        # The item that is being awaited does not count towards buffersize.
        yield from pool.map(function, items, buffersize=concurrency - 1)
    finally:
        pool.shutdown(wait=False)


def count_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return os.process_cpu_count() or 1


class _BlasThreadLimiter:
    """Limits NumPy's BLAS threads. The matrices are small, and waiting for a busy core triples a label's time."""

    def __init__(self) -> None:
        self._lock, self._caller_count = threading.Lock(), 0
        self._limit: Any = None

    @cached_property
    def _libraries(self) -> Any:
        return ThreadpoolController().select(user_api="blas")

    @contextmanager
    def limit_to_one_thread(self) -> Iterator[None]:
        """Limit BLAS to one thread. The limit is process-wide, so the last caller to exit lifts it."""
        with self._lock:
            if not self._caller_count:
                self._limit = self._libraries.limit(limits=1)
            self._caller_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._caller_count -= 1
                if not self._caller_count:
                    self._limit.restore_original_limits()


blas = _BlasThreadLimiter()
