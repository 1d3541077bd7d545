"""Type aliases for the arrays that the models exchange."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Indices = NDArray[np.intp]
FixedArray = NDArray[np.int16]
"""Fixed-point numbers: see ``numerics.fixed_point``."""
Span = tuple[float, float]
"""An interval as (lower bound, upper bound)."""
