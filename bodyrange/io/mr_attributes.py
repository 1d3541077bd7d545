"""What an MR header says about a frame: whether it is a slice, and whether its values show anatomy."""

import re

from bodyrange.io.dicom_attributes import HeaderAttributes, get_image_shape

_NON_SLICE_PATTERN = re.compile("SCREEN SAVE|MOSAIC|CSA REPORT", re.IGNORECASE)
"""A mosaic tiles a whole volume into one image, whose position applies to none of the tiles."""
_PHASE_VALUES = {"P", "PHASE", "PHASE MAP", "PHASE_MAP", "I", "IMAGINARY", "VELOCITY", "VELOCITY MAP"}
"""Values of ImageType, FrameType and ComplexImageComponent (PS3.3 C.8.13.3.1.5), with vendors' own."""
_MAP_NAMES = (
    "E?ADC|FA|COLFA|TENSOR|R?CB[FV]|MTT|TTP|KTRANS|PDFF|FAT[ _]?FRAC(TION)?|R2[ _]?STAR|"
    r"(T[12]|R[12]|B[01]|T2\*|T2[ _]?STAR|FIELD)[ _]?MAPS?"
)
_MAP_TYPE_PATTERN = re.compile(rf"(?<![A-Z])({_MAP_NAMES}|MAP|DIFFUSION_ANISO|STIFFNESS)(?![A-Z])")
_MAP_DESCRIPTION_PATTERN = re.compile(
    rf"(?<![A-Z])D?({_MAP_NAMES}|APPARENT DIFF\w*)(?![A-Z])(?![ _=]*\d+°?$)"
)
"""Not followed by a final number, as in ``FA 15``, which is a flip angle."""
_PHYSICAL_UNITS_PATTERN = re.compile(r"[/%]|^(M?S|M?SEC|M?RAD|MILLIRADIALS|DEG\w*|HZ|KPA)$")
_PROJECTION_VALUES = {"PROJECTION IMAGE", "PROJECTION IMAG", "MIP", "MIP_COR", "MIP_SAG", "MIP_TRA"}


def is_mr_slice(attributes: HeaderAttributes) -> bool:
    """Return whether the instance is a greyscale MR image of a human, other than a screen capture."""
    return (
        attributes.get("Modality", "").upper() == "MR"
        and all(get_image_shape(attributes))
        and attributes.get("SamplesPerPixel", 1) == 1
        and attributes.get("PhotometricInterpretation", "MONOCHROME2") == "MONOCHROME2"
        and attributes.get("AnatomicalOrientationType") != "QUADRUPED"
        and not _NON_SLICE_PATTERN.search(attributes.get("ImageType", ""))
    )


def describe_non_anatomical_frame(frame: HeaderAttributes) -> str | None:
    """Describe ``frame`` if it is a phase image, a parameter map or a projection; otherwise return None."""
    image_type = (frame.get("FrameType") or frame.get("ImageType", "")).upper()
    values = {value.strip() for value in image_type.split("\\")}
    if not _PHASE_VALUES.isdisjoint([*values, frame.get("ComplexImageComponent")]):
        return "a phase or velocity image"
    # The acquired images of a mapping protocol often have the map's name in their description.
    is_named_map = "DERIVED" in values and _MAP_DESCRIPTION_PATTERN.search(
        frame.get("SeriesDescription", "").upper()
    )
    has_units = _PHYSICAL_UNITS_PATTERN.search(frame.get("RescaleType", "").upper().replace("N/A", ""))
    if is_named_map or has_units or _MAP_TYPE_PATTERN.search(image_type):
        return "a parameter map"
    return None if _PROJECTION_VALUES.isdisjoint(values) else "a projection"
