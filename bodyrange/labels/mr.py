"""The labelling of MR from its pixels."""

from collections.abc import Sequence

import numpy as np

from bodyrange.labels.extent import build_mapping_fields, build_parts
from bodyrange.labels.schema import BodyPart, Label, Range
from bodyrange.models.anatomy import REGIONS
from bodyrange.models.localization.body_part import check_declared_body_part
from bodyrange.models.locator.location import Location
from bodyrange.models.locator.model import Locator
from bodyrange.models.volume import OrientedVolume


def label_mr_volumes(label: Label, volumes: Sequence[OrientedVolume]) -> Label:
    """Return ``label`` with the position in the body of ``volumes``, the stacks of one MR series."""
    z_mm = np.concatenate([volume.corners_mm[:, 2] for volume in volumes])
    bottom_mm, top_mm = float(z_mm.min()), float(z_mm.max())
    votes = Locator.load_default().collect_votes(volumes, is_ct=False)
    location = Location.from_votes(votes, bottom_mm, top_mm, is_ct=False)
    fields = {
        "status": "uncertain" if location.uncertainty_reason else "located",
        "reason": location.uncertainty_reason,
        "z_mm": Range(bottom=round(bottom_mm, 2), top=round(top_mm, 2)),
    }
    if not location.has_minimal_support:
        return label.model_copy(update=fields)
    extent, term, declared_part = location.build_extent(), location.choose_term(), label.body_part.stated
    agreement = check_declared_body_part(
        None if location.uncertainty_reason else declared_part, term, location.mapping.coordinates
    )
    return label.model_copy(
        update={
            **fields,
            **build_mapping_fields(extent),
            "error_mm": round(location.error_mm, 1),
            "body_part": BodyPart(found=term, stated=declared_part, **agreement),
            "parts": {name: part for name, part in build_parts(extent).items() if name in REGIONS},
        }
    )
