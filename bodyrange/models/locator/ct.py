"""The localization of CT: the rigid match, reviewed by the locator unless the scan is an ordinary one."""

from dataclasses import replace

import numpy as np

from bodyrange.models.anatomy import TRUNK_RANGE
from bodyrange.models.atlas.upright_volume import UprightVolume
from bodyrange.models.localization.bank import Bank
from bodyrange.models.localization.estimate import Estimate, localize_volume, refine_placed_estimate
from bodyrange.models.locator.location import Location
from bodyrange.models.locator.model import Locator
from bodyrange.models.volume import Volume

_MIN_ORDINARY_SUPPORT = 0.7
_MAX_ORDINARY_ARM_FRACTION = 0.1
_MIN_ARM_SHARE = 0.15
"""The share of the locator's votes that an arm needs in a field that cuts through tissue."""
_MIN_NARROW_SUPPORT_SUM = 1.0
"""In a narrow field: the shares of the slices' and of the locator's votes that the match needs together."""
_MAX_DISSENT_MARGIN = 0.3
"""By how much the locator's support for its own answer may exceed that for the rigid match."""
_MIN_OVERRULING_MARGIN = 0.4
"""The support that turning a narrow field upside down must gain, for its header to be overruled."""
_DISAGREEMENT_REASON = "The slices and the volume as a whole give different positions in the body."


def localize_ct(
    volume: Volume, bank: Bank, method: str = "default", locator: Locator | None = None
) -> Estimate:
    """Estimate which part of the body ``volume`` shows.

    Args:
        volume: The scan.
        bank: The model of the rigid match. If it has no atlas, the shipped one is used.
        method: ``default``, ``paper`` or ``dtw``. Only ``default`` uses the locator.
        locator: A locator to use instead of the shipped one.
    """
    atlas = bank.atlas or Bank.load_default().atlas
    match = localize_volume(volume, bank, method, fallback_atlas=atlas)
    if not match.extent or method != "default":
        return match
    is_narrow = UprightVolume(volume, 1, match.quarter_turns).is_narrow
    if not is_narrow and not _needs_review(match):
        return match
    locator = locator or Locator.load_default()
    location = _locate(volume, locator, 1, 0 if match.uncertainty_reason else match.quarter_turns)
    if is_narrow and location.votes.arm_share < _MIN_ARM_SHARE:
        match = replace(match, arm_fraction=0.0)
    if not match.uncertainty_reason:
        return _review_match(volume, match, location, locator, bank, is_narrow=is_narrow)
    if location.uncertainty_reason or match.arm_fraction > _MAX_ORDINARY_ARM_FRACTION:
        return match
    # The rigid match recognises a whole cross-section or a head, so without its support this is an object.
    if (not is_narrow or location.is_head) and not match.has_minimal_support:
        return match
    placed = Estimate(match.stack, None, location.build_extent(), location.error_mm, has_minimal_support=True)
    return refine_placed_estimate(volume, placed, atlas)


def _needs_review(match: Estimate) -> bool:
    """Return whether the match of a whole cross-section is unsure, upside down or in the legs."""
    assert match.extent
    return not match.has_suspect_positions and bool(
        match.uncertainty_reason
        or match.support < _MIN_ORDINARY_SUPPORT
        or match.extent.direction < 0
        or match.extent.mapping.coordinates[-1] < TRUNK_RANGE[0]
    )


def _locate(volume: Volume, locator: Locator, direction: int, quarter_turns: int) -> Location:
    """Locate ``volume`` with its z multiplied by ``direction`` and its in-plane rotation undone."""
    oriented = replace(volume, hu=np.rot90(volume.hu, -quarter_turns, (1, 2))).to_oriented()
    oriented = replace(oriented, affine=np.diag([1, 1, direction, 1]) @ oriented.affine)
    votes = locator.collect_votes([oriented], is_ct=True)
    return Location.from_votes(votes, *np.sort(direction * volume.z_mm[[0, -1]]), is_ct=True)


def _review_match(
    volume: Volume, match: Estimate, as_declared: Location, locator: Locator, bank: Bank, *, is_narrow: bool
) -> Estimate:
    """Return the confident ``match``, made uncertain if the locator disagrees with it."""
    assert match.extent
    is_reversed = match.extent.direction < 0
    location = _locate(volume, locator, -1, match.quarter_turns) if is_reversed else as_declared
    support = location.votes.compute_support(match.extent.mapping)
    rival_support = max(location.support, as_declared.support, location.votes.object_share)
    is_disputed = rival_support > support + _MAX_DISSENT_MARGIN
    if bank.has_own_coordinates:  # A site may have taught its bank what the locator has never seen.
        is_disputed &= not location.uncertainty_reason
    elif is_narrow and is_reversed:
        is_disputed |= support < as_declared.support + _MIN_OVERRULING_MARGIN
    elif is_narrow:
        is_disputed |= match.support + support < _MIN_NARROW_SUPPORT_SUM
    return replace(match, uncertainty_reason=_DISAGREEMENT_REASON) if is_disputed else match
