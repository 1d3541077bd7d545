"""DICOM's BodyPartExamined: choosing the term for a scan, and checking a declared value against it."""

import re
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import TypedDict

from bodyrange.models.anatomy import LANDMARKS, PARTS, REGIONS
from bodyrange.models.array_types import Span

_REGIONS_HEAD_FIRST = tuple(REGIONS)
_MIN_REGION_FRACTIONS = (0.5, 0.85, 0.72, 0.85, 0.75, 0.85)
"""The fraction of each region that must be in view for a compound term to include it."""
_CORE_LANDMARKS = {
    "neck": (("hyoid", -25.0), ("dens_top", 0.0)),
    "chest": (("lung_bottom", 3.0), ("lung_top", -3.0)),
    "abdomen": (("kidney_bottom", 3.0), ("liver_bottom", 3.0), ("liver_top", -3.0)),
    "pelvis": (("symphysis_top", 15.0), ("iliac_crest_top", 0.0)),
}
"""(landmark, offset in mm). A compound term also includes a region if all these levels are in view.

They delimit the neck from about C6, the lungs, the liver and kidneys, and the pelvis from the pubis.
"""
_COMPOUND_TERMS = {
    ("head", "neck"): "HEADNECK",
    ("neck", "chest"): "NECKCHEST",
    ("neck", "abdomen"): "NECKCHESTABDOMEN",
    ("neck", "pelvis"): "NECKCHESTABDPELV",
    ("chest", "abdomen"): "CHESTABDOMEN",
    ("chest", "pelvis"): "CHESTABDPELVIS",
    ("abdomen", "pelvis"): "ABDOMENPELVIS",
    ("head", "pelvis"): "WHOLEBODY",
}
REGION_TERMS = frozenset({*_COMPOUND_TERMS.values(), *(region.term for region in REGIONS.values())})
"""The terms that denote the full width of the body over a range of levels."""
_SPINE_SECTIONS = {"C": (1.073, 1.29), "T": (0.565, 1.073), "L": (0.18, 0.565)}
"""The body coordinates of the cervical, thoracic and lumbar spine."""
_MIN_SECTION_FRACTION = 0.7
_LEG_TERMS = (
    ("FOOT", "ankle", -30.0),
    ("ANKLE", "ankle", 60.0),
    ("LOWERLEG", "knee", -45.0),
    ("KNEE", "knee", 80.0),
)
"""(term, joint, offset in mm), toes first. A term applies if the scan's centre is below the offset."""
_MAX_LEG_SEGMENT_MM = 560.0


def choose_region_term(levels_mm: Mapping[str, float], bottom_mm: float, top_mm: float) -> str:
    """Return the term for the region that fills most of the scan and its mostly visible neighbours.

    Args:
        levels_mm: The z of each landmark. z increases towards the head.
        bottom_mm: The z of the scan's lower end.
        top_mm: The z of the scan's upper end.
    """
    regions_mm = {name: (levels_mm[region.bottom], levels_mm[region.top]) for name, region in REGIONS.items()}
    visible = [
        min(top_mm, regions_mm[name][1]) - max(bottom_mm, regions_mm[name][0]) for name in _REGIONS_HEAD_FIRST
    ]
    is_covered = [
        length >= fraction * (high - low) or _is_core_in_view(name, levels_mm, bottom_mm, top_mm)
        for (name, (low, high)), length, fraction in zip(
            regions_mm.items(), visible, _MIN_REGION_FRACTIONS, strict=True
        )
    ]
    if top_mm - bottom_mm < 1:
        # Where two regions overlap, a single slice belongs to the one whose boundary is farther away.
        visible = [
            min(regions_mm[name][1] - top_mm, bottom_mm - regions_mm[name][0]) for name in _REGIONS_HEAD_FIRST
        ]
    first = last = visible.index(max(visible))
    while first > 0 and is_covered[first - 1]:
        first -= 1
    while last < len(visible) - 1 and is_covered[last + 1]:
        last += 1
    included = list(_REGIONS_HEAD_FIRST[first : last + 1])
    if included[-1] == "legs" and len(included) > 1:
        included.pop()
    if included[0] == "head" and len(included) > 1 and ("head", included[-1]) not in _COMPOUND_TERMS:
        included.pop(0)
    return REGIONS[included[0]].term if len(included) == 1 else _COMPOUND_TERMS[included[0], included[-1]]


def _is_core_in_view(region: str, levels_mm: Mapping[str, float], bottom_mm: float, top_mm: float) -> bool:
    return region in _CORE_LANDMARKS and all(
        bottom_mm <= levels_mm[name] + offset_mm <= top_mm for name, offset_mm in _CORE_LANDMARKS[region]
    )


def choose_spine_term(bottom: float, top: float) -> str:
    """Return the spine term for the body coordinates from ``bottom`` to ``top``.

    It names the section that fills most of the range, and each other section that is mostly in view.
    """
    visible = {name: min(top, high) - max(bottom, low) for name, (low, high) in _SPINE_SECTIONS.items()}
    main = max(visible, key=visible.__getitem__)
    included = [
        name
        for name, (low, high) in _SPINE_SECTIONS.items()
        if name == main or visible[name] > _MIN_SECTION_FRACTION * (high - low)
    ]
    return f"{''.join(included)}SPINE" if len(included) < len(_SPINE_SECTIONS) else "SPINE"


def choose_leg_term(levels_mm: Mapping[str, float], bottom_mm: float, top_mm: float) -> str:
    """Return the term for the joint or shaft at the scan's centre, or LOWERLIMB for a long scan.

    ``levels_mm`` has the z of each landmark, and the scan extends from ``bottom_mm`` to ``top_mm``.
    """
    if top_mm - bottom_mm > _MAX_LEG_SEGMENT_MM:
        return "LOWERLIMB"
    middle_mm = (bottom_mm + top_mm) / 2
    candidates = (term for term, joint, offset_mm in _LEG_TERMS if middle_mm < levels_mm[joint] + offset_mm)
    return next(candidates, "THIGH")


_MIN_SCAN_FRACTION = 0.5
_MIN_VISIBLE_FRACTION = 0.75
"""A routine chest scan covers up to 70 % of the abdomen's length, since the lungs extend behind it."""
_MIN_TERM_OVERLAP = 0.6
_MIN_SCAN_LENGTH = 1e-4
"""In body coordinates. Gives a single slice a non-zero length."""


class BodyPartAgreement(TypedDict):
    """The result of ``check_declared_body_part``. A value is None if it cannot be determined."""

    agrees: bool | None
    """Whether the declared part makes up most of the scan, or is mostly in view."""
    in_view: bool | None
    """Whether any of the declared part is in view."""


def _get_landmark_span(bottom: str, top: str) -> Span:
    return LANDMARKS[bottom].coordinate, LANDMARKS[top].coordinate


def _get_part_span(name: str) -> Span:
    return _get_landmark_span(PARTS[name].bottom, PARTS[name].top)


_HEAD, _FACE = (1.276, 1.7), (1.23, 1.43)
_SPANS_BY_SYNONYMS: dict[str, Span | None] = {
    "HEAD KOPF SCHAEDEL SKULL CRANIUM CRANIAL CRANE": _HEAD,
    "BRAIN CEREBRUM CEREBELLUM CEREBRAL CIRCLEOFWILLIS": _HEAD,
    "FACE FACIAL ORBIT EYE SINUS NOSE EAR IAC TEMPORAL MASTOID SELLA PITUITARY MAXILLA ZYGOMA TMJ": _FACE,
    "JAW MANDIBLE MOUTH TONGUE DENTAL PAROTID PHARYNX": (1.15, 1.33),
    "NECK HALS CSPINE CERVICAL CAROTID": _get_part_span("neck"),
    "LARYNX THYROID": (1.02, 1.17),
    "SHOULDER CLAVICLE SCAPULA AXILLA": (0.84, 1.13),
    "CHEST THORAX THORACIC LUNG PULMONARY PLEURA MEDIASTINUM RIB TSPINE ESOPHAGUS OESOPHAGUS": _get_part_span(
        "chest"
    ),
    "BREAST STERNUM BRONCHUS": (0.66, 1.0),
    "TRACHEA": (0.88, 1.12),
    "HEART CARDIAC CORONARY CORONARYARTERY": _get_part_span("heart"),
    "ABDOMEN ABDOMINAL ABDO ABD": _get_part_span("abdomen"),
    "LIVER HEPATIC GALLBLADDER": _get_part_span("liver"),
    "KIDNEY RENAL": _get_part_span("kidneys"),
    "PANCREAS SPLEEN STOMACH ADRENAL DUODENUM": (0.42, 0.7),
    "COLON BOWEL ILEUM JEJUNUM URETER KUB": (0.0, 0.62),
    "LSPINE LUMBAR": _get_landmark_span("l5_s1", "t12_l1"),
    "LSSPINE LUMBOSACRAL": _get_landmark_span("femoral_head_top", "t12_l1"),
    "TLSPINE THORACOLUMBAR": _get_landmark_span("l5_s1", "lung_top"),
    "CTSPINE": _get_landmark_span("t12_l1", "dens_top"),
    "SSPINE SACRUM COCCYX SIJOINT": _get_landmark_span("symphysis_top", "l5_s1"),
    "SPINE": _get_landmark_span("symphysis_top", "dens_top"),
    "AORTA": _get_landmark_span("iliac_crest_top", "aortic_arch_top"),
    "PELVIS PELVIC PELV PEL BECKEN ILIUM": _get_part_span("pelvis"),
    "HIP BLADDER PROSTATE RECTUM UTERUS CERVIX OVARY": (-0.12, 0.18),
    "LOWERLIMB LOWEREXTREMITY EXTREMITY EXTREMITIES LEG": (-1.8, -0.097),
    "THIGH FEMUR": (-0.77, 0.064),
    "KNEE PATELLA": (-0.95, -0.6),
    "CALF LOWERLEG TIBIA FIBULA": _get_landmark_span("ankle", "knee"),
    "ANKLE FOOT FEET CALCANEUS TOE": (-1.8, -1.3),
    "WHOLEBODY TOTALBODY": (-9.0, 9.0),
    "AND SOFT TISSUE BONE UPPER LOWER LEFT RIGHT CT WITH WITHOUT WO CONTRAST ROUTINE": None,
}
_SPANS_BY_WORD = {word: span for words, span in _SPANS_BY_SYNONYMS.items() for word in words.split()}
_COMPOUND_PATTERN = re.compile(r"\b((C|T|L|S|LS|TL) SPINE|LOWER (LIMB|EXTREMITY)|(WHOLE|TOTAL) BODY)")
_WORD_PATTERN = re.compile("(" + "|".join(sorted(_SPANS_BY_WORD, key=len, reverse=True)) + ")")
_BODY_SPAN = _get_landmark_span("ankle", "vertex")
_DIAPHRAGM_SPAN = _get_landmark_span("lung_bottom", "liver_top")
_ARM_PATTERN = re.compile("ARM|WRIST|HAND|ELBOW|HUMERUS|FINGER|UPPER.?LIMB|^(?!.*LOW).*EXTREMIT")
_UPPER_EXTREMITY_PATTERN = re.compile(r"\bUP(PER)?.?EXTREMIT")
_EXTREMITY_PATTERNS = {
    "SHOULDER": re.compile("^(?!.*LOW).*EXTREMIT"),
    "HIP": re.compile("^(?!.*UP).*EXTREMIT"),
}
"""The joints that lie at the levels of the trunk but belong to an extremity, with the values that name it."""


def check_declared_body_part(
    declared: str | None, detected_term: str | None, coordinates: Iterable[float] | None
) -> BodyPartAgreement:
    """Compare a declared BodyPartExamined with the anatomy in view.

    A value that contains an unrecognised word is never reported as a disagreement.

    Args:
        declared: The value in the header, in free form.
        detected_term: The term that the label assigns to the scan.
        coordinates: The body coordinates of the scan's ends; None for an arm, which has no level.
    """
    declared = (declared or "").strip().upper()
    pattern = _ARM_PATTERN if coordinates is None else _EXTREMITY_PATTERNS.get(detected_term or "")
    if declared == detected_term or (pattern and pattern.search(declared)):
        return BodyPartAgreement(agrees=True, in_view=True)
    if coordinates is None:  # The body next to the arm may be in view too.
        return BodyPartAgreement(agrees=None, in_view=None)
    words, all_recognized = _parse_words(declared)
    spans = [span for word in words if (span := _SPANS_BY_WORD[word])]
    mismatch_result = False if spans and all_recognized else None
    bottom, top = sorted(coordinates)
    if not any(low <= top and bottom <= high for low, high in spans):
        return BodyPartAgreement(agrees=mismatch_result, in_view=mismatch_result)
    scan = bottom, max(top, bottom + _MIN_SCAN_LENGTH)
    is_match = _compute_covered_fraction(spans, scan) >= _MIN_SCAN_FRACTION or any(
        _is_mostly_in_view(scan, s) for s in spans
    )
    return BodyPartAgreement(agrees=is_match or mismatch_result, in_view=True)


def _compute_covered_fraction(spans: list[Span], scan: Span) -> float:
    """Return the fraction of ``scan`` that ``spans`` cover.

    The levels that chest and abdomen have in common count half for each.
    """
    edges = sorted({*scan, *_DIAPHRAGM_SPAN, *(edge for span in spans for edge in span)})
    covered = 0.0
    for interval in pairwise(edges):
        containing_spans = {span for span in spans if span[0] <= interval[0] and interval[1] <= span[1]}
        is_chest_or_abdomen = len(containing_spans) == 1 and containing_spans < {
            _get_part_span("chest"),
            _get_part_span("abdomen"),
        }
        weight = (
            0.5
            if is_chest_or_abdomen and _compute_overlap(interval, _DIAPHRAGM_SPAN)
            else bool(containing_spans)
        )
        covered += weight * _compute_overlap(interval, scan)
    return round(covered / (scan[1] - scan[0]), 6)


def _is_mostly_in_view(scan: Span, span: Span) -> bool:
    """Return whether ``scan`` covers most of ``span``.

    ``span`` is first clipped to the body: spans extend past it to include any scan of feet or scalp.
    """
    clipped = max(span[0], _BODY_SPAN[0]), min(span[1], _BODY_SPAN[1])
    return _compute_overlap(clipped, scan) >= _MIN_VISIBLE_FRACTION * (clipped[1] - clipped[0])


def _compute_overlap(first: Span, second: Span) -> float:
    return max(0.0, min(first[1], second[1]) - max(first[0], second[0]))


def contains_declared_part(term: str, declared: str) -> bool:
    """Return whether every part in ``declared`` lies mostly within ``term``, as LUNG does in CHEST."""
    if re.sub("[^A-Z]", "", declared.upper()) == term:
        return True
    spans, term_spans = _parse_spans(declared), _parse_spans(term)
    if not spans or term not in REGION_TERMS:
        return False
    bottom, top = min(term_spans)[0], max(high for _, high in term_spans)
    return all(min(top, high) - max(bottom, low) >= _MIN_TERM_OVERLAP * (high - low) for low, high in spans)


def is_different_body_part(term: str, declared: str) -> bool:
    """Return whether ``declared`` is fully recognised and names a different location than ``term``."""
    spans, term_spans = _parse_spans(declared), _parse_spans(term)
    overlaps = (
        (min(top, high) - max(bottom, low)) / min(top - bottom, high - low)
        for low, high in spans
        for bottom, top in term_spans
    )
    return bool(spans) and max(overlaps, default=0.0) < _MIN_TERM_OVERLAP


def _parse_spans(declared: str) -> list[Span]:
    """Return the spans that ``declared`` names, or an empty list if any word is unrecognised."""
    words, all_recognized = _parse_words(declared)
    return [span for word in words if all_recognized and (span := _SPANS_BY_WORD[word])]


def _parse_words(declared: str) -> tuple[list[str], bool]:
    """Return the recognised words of a free-form value, and whether it contains no others."""
    text = _COMPOUND_PATTERN.sub(
        lambda match: match[0].replace(" ", ""), re.sub("[^A-Z]+", " ", declared.upper())
    )
    text = _UPPER_EXTREMITY_PATTERN.sub("ARM", text)  # An arm has no span, so the word is unrecognised.
    tokens = [_WORD_PATTERN.split(token) for token in text.split()]
    # Words may be concatenated or plural.
    recognized = [substrings for substrings in tokens if "".join(substrings[::2]) in ("", "S", "ES")]
    words = [word for substrings in recognized for word in substrings[1::2]]
    if any(word in words for word in ("CERVICAL", "THORACIC", "LUMBAR")):
        words = [word for word in words if word != "SPINE"]
    return words, len(recognized) == len(tokens)
