from bodyrange.models.numerics.jit import compile_kernel


def test_compile_kernel_without_writable_cache_runs():
    """Numba has no cache location for a function without a source file, as in a read-only installation."""
    assert compile_kernel(eval("lambda x: x + 1"))(1) == 2


def test_compile_kernel_with_writable_cache_enables_caching():
    assert compile_kernel(lambda x: x + 1).stats.cache_path
