"""Evaluation: cross-validation by patient, its report, and the reproduction of the paper's results."""

from bodyrange.models.evaluation.cross_validation import EvaluationResults, cross_validate

__all__ = ["EvaluationResults", "cross_validate"]
