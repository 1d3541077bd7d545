"""Enrichment: writing a label into the DICOM attributes of outgoing instances."""

from bodyrange.labels.enrichment.enricher import Enricher

__all__ = ["Enricher"]
