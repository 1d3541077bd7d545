import threading

import numpy  # noqa: F401 (It loads the BLAS.)
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from bodyrange.concurrency import blas, map_in_threads


def test_map_in_threads_runs_concurrently_and_preserves_order():
    barrier = threading.Barrier(3)

    def negate_after_barrier(number):
        barrier.wait(60)
        return -number

    assert list(map_in_threads(negate_after_barrier, range(30), thread_count=3)) == [
        -number for number in range(30)
    ]


def test_map_in_threads_propagates_exception_and_cancels_remaining_items():
    started = []
    with pytest.raises(ZeroDivisionError):
        list(map_in_threads(lambda number: started.append(number) or 1 / number, range(1000), thread_count=2))
    assert len(started) < 10


def test_blas_limit_holds_until_last_caller_exits():
    def get_thread_counts():
        return {library["num_threads"] for library in threadpool_info() if "numpy" in library["filepath"]}

    with threadpool_limits(2):
        first, second = blas.limit_to_one_thread(), blas.limit_to_one_thread()
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
            assert get_thread_counts() == {1}
        assert get_thread_counts() == {2}
