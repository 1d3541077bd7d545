"""Slice descriptors as histograms of visual words (sections 2 to 4 of the body-region paper)."""
