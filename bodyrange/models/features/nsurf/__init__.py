"""N-SURF: SURF in any number of dimensions, upright or rotation invariant (sections 2 and 3)."""

from bodyrange.models.features.nsurf.descriptor import describe
from bodyrange.models.features.nsurf.orientation import ORIENTATIONS

__all__ = ["ORIENTATIONS", "describe"]
