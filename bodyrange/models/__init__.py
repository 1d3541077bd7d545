"""Numerical models. They operate on arrays and do not depend on DICOM, HTTP, Redis or SQL."""
