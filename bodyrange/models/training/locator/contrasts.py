"""Random lookup tables ``[tissue, bin]`` that render a source as CT or as MR."""

import numpy as np

from bodyrange.models.array_types import Doubles
from bodyrange.models.training.locator.sources import BIN_COUNT, BIN_HU, Tissue
from bodyrange.models.volume import AIR_HU

_ORGANS = [Tissue.LIVER, Tissue.SPLEEN, Tissue.KIDNEYS, Tissue.PANCREAS, Tissue.HEART, Tissue.BLADDER]
_BONES = [Tissue.BONE, Tissue.ARM_BONE]
_UNIFORM_TISSUES = [
    Tissue.JOINT,
    Tissue.DISC,
    Tissue.FLUID,
    Tissue.GREY_MATTER,
    Tissue.WHITE_MATTER,
    Tissue.GLAND,
    *_ORGANS,
]
# fmt: off
_TYPICAL_MAGNITUDES = np.array([
    # Fat, muscle, vessel and marrow, followed by _UNIFORM_TISSUES.
    [1.0, .35, .25, .70,  .35, .30, .15, .40, .55, .40,  .50, .35, .35, .50, .30, .15],  # T1
    [.85, .18, .12, .45,  .55, .35, 1.0, .45, .30, .30,  .20, .40, .55, .30, .15, 1.0],  # T2
    [1.0, .40, .25, .80,  .55, .50, .65, .60, .50, .45,  .35, .50, .60, .45, .25, .70],  # Proton density
    [.15, .42, .55, .14,  .85, .55, 1.0, .60, .50, .60,  .35, .55, .70, .40, .30, 1.0],  # The same, without fat
    [.10, .20, .25, .12,  .60, .45, 1.0, .50, .35, .45,  .18, .50, .60, .28, .15, 1.0],  # STIR
    [.15, .40, 1.0, .25,  .45, .35, .15, .45, .50, .60,  .65, .80, .90, .75, .85, .25],  # T1 with gadolinium
    [.14, .55, .50, .22,  .70, .55, .25, .55, .65, .65,  .75, .55, .55, .80, .50, .25],  # Dixon water
    [.95, .22, .80, .40,  .50, .40, 1.0, .40, .30, .30,  .30, .42, .55, .35, .75, 1.0],  # Balanced SSFP
    [.60, .22, .12, .40,  .30, .25, .06, .55, .42, .30,  .25, .40, .40, .30, .15, .10],  # FLAIR
    [.06, .15, .08, .12,  .20, .35, .30, .80, .65, .45,  .30, .85, .70, .40, .10, .40],  # Diffusion-weighted
])
# fmt: on
_CONTRAST_WEIGHTS = np.array([4, 5, 1, 2.5, 2, 2, 1.5, 1.5, 0.7, 0.7])


def sample_ct_table(rng: np.random.Generator) -> Doubles:
    """Return HU with another amount of contrast agent and another bone density."""
    table = np.tile(BIN_HU.astype(float), (len(Tissue), 1))
    gains = np.full(len(Tissue), rng.choice([1, rng.uniform(0.3, 2.2)]))
    gains[_ORGANS] *= np.exp(rng.normal(0, 0.3, len(_ORGANS)))
    gains[_BONES] = rng.uniform(0.65, 1.35)
    table += (gains[:, None] - 1) * np.clip(table - 50, 0, 250)
    table[_ORGANS] += rng.normal(0, 10, (len(_ORGANS), 1))
    if rng.random() < 0.3:
        table[Tissue.BACKGROUND] = AIR_HU
    return table


def sample_synthetic_mr_table(rng: np.random.Generator) -> Doubles:
    """Return MR magnitudes for a CT source: a variation of a clinical sequence, or random ones."""
    if rng.random() < 0.75:
        typical = rng.choice(_TYPICAL_MAGNITUDES, p=_CONTRAST_WEIGHTS / _CONTRAST_WEIGHTS.sum())
        magnitudes = typical * np.exp(rng.normal(0, 0.25, len(typical)))
    else:
        magnitudes = rng.uniform(0.08, 1, _TYPICAL_MAGNITUDES.shape[1])
    fat, muscle, vessel, marrow, *uniform = magnitudes
    air, cortex = rng.uniform(0, 0.03), rng.uniform(0, 0.12)
    # Voxels of both fat and water are dark in opposed phase. Fluid has about the same HU.
    mixed = rng.choice([0.3 * fat + 0.7 * muscle, 0.3 * min(fat, muscle), rng.random()], p=[0.7, 0.15, 0.15])
    dense = muscle * np.exp(rng.normal(0, 0.25))
    knots = [-1000, -700, -130, -80, rng.uniform(-25, 10), 35, 70, rng.uniform(110, 190), 300, 600]
    values = [0, air, fat, fat * rng.uniform(0.85, 1.1), mixed, muscle, dense, vessel, vessel, cortex]
    table = np.tile(np.interp(BIN_HU, knots, values), (len(Tissue), 1))
    cortex_hu = rng.uniform(380, 800)
    yellow_marrow = rng.choice([marrow, fat])
    table[_BONES] = np.interp(
        BIN_HU,
        [0, 150, rng.uniform(0.55, 0.8) * cortex_hu, cortex_hu],
        [yellow_marrow, marrow, marrow, cortex],
    )
    for tissue, magnitude in zip(_UNIFORM_TISSUES, uniform, strict=True):
        # The drawn tissues are sometimes left out, so that the network cannot rely on them.
        if rng.random() < (0.5 if tissue == Tissue.JOINT else 0.88):
            slope = rng.normal(0, 0.3) + (tissue == Tissue.HEART) * np.log(vessel / muscle) / 2
            table[tissue] = magnitude * np.exp(slope * np.clip((BIN_HU - 90) / 80, -1, 1))
    table[Tissue.BACKGROUND] = 0
    return table


def sample_real_mr_table(rng: np.random.Generator) -> Doubles:
    """Return magnitudes for an MR source: its own, or a random function of them that keeps air dark."""
    roots = np.linspace(0, 1, BIN_COUNT)
    magnitudes = roots ** (2 * np.exp(rng.normal(0, 0.25)))
    if rng.random() < 0.55:
        knots = np.array([0, 0.2, 0.4, 0.6, 0.8, 1]) + rng.uniform(-0.08, 0.08, 6)
        values = np.concatenate([[0, rng.uniform(0.02, 0.06)], rng.uniform(0.08, 1, 4)])
        magnitudes += rng.uniform(0.4, 1) * (np.interp(roots, knots, values) - magnitudes)
    return np.tile(magnitudes, (len(Tissue), 1))
