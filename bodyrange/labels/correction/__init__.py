"""Validation of a user's landmark correction, and computation of the corrected label."""

from bodyrange.labels.correction.corrected_label import apply_correction
from bodyrange.labels.correction.validation import Correction, list_plausibility_warnings

__all__ = ["Correction", "apply_correction", "list_plausibility_warnings"]
