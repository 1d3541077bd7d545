"""Determines which part of the body a CT series shows, from its pixel data.

>>> import bodyrange
>>> label = bodyrange.label("scan.nii.gz")
>>> liver = bodyrange.crop(image, "liver", margin_mm=10)

The imports are lazy, so importing the package is fast and has no side effects.
"""

lazy from importlib.metadata import version as _get_version

lazy from bodyrange.errors import BodyrangeError
lazy from bodyrange.labels.alignment import Alignment
lazy from bodyrange.labels.schema import Label
lazy from bodyrange.library.api import BodyrangeWarning, align, crop, label, label_all, table, uncrop

__all__ = [
    "Alignment",
    "BodyrangeError",
    "BodyrangeWarning",
    "Label",
    "align",
    "crop",
    "label",
    "label_all",
    "table",
    "uncrop",
]


def __getattr__(name: str) -> str:
    """Look up ``__version__`` on demand, because importing ``importlib.metadata`` is slow."""
    if name == "__version__":
        return _get_version(__name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
