"""Numerical building blocks: compiled kernels, fixed-point products, resampling and array files."""
