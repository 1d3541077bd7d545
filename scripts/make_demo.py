"""Build the synthetic torso of ``bodyrange demo``: python -m scripts.make_demo ../shared/ct/labels.json

Each training scan is stretched so that its landmarks lie at their mean levels, and then warped towards the
group's average (demons registration), for a few iterations. The median of the warped scans is sharp enough to look
like CT, and shows no individual.
"""

import json
import sys
from pathlib import Path

import numpy as np
from scipy import ndimage

from bodyrange.app import demo
from bodyrange.io import find_series
from bodyrange.models.anatomy import LANDMARKS_V1, TRUNK_MM
from bodyrange.models.volume import AIR_HU, PIXEL_MM

SHAPE = (len(demo.Z_MM), 144, 192)
ANCHOR_LANDMARKS = [
    "symphysis_top",
    "ischium_bottom",
    "femoral_head_top",
    "iliac_crest_top",
    "t12_l1",
    "liver_top",
]
ANCHOR_LANDMARKS += ["heart_top", "carina", "aortic_arch_top", "lung_top", "hyoid"]
"""The landmarks whose levels vary least. The scans are stretched to align them."""
HALF_AXES_MM = np.array([113.0, 166.0])
"""Half the depth and width that every trunk is scaled to."""
TARGET_SCAN_COUNT, MIN_SCAN_COUNT = 9, 3
"""The target and the minimum number of scans at each level."""
ITERATION_COUNT = 4


def segment_patient(hu):
    """Return the mask of the patient, without the table."""
    labels, _ = ndimage.label(ndimage.binary_opening(hu > -400, np.ones((1, 7, 7))))
    body = labels == np.bincount(labels.ravel())[1:].argmax() + 1
    return np.array([ndimage.binary_fill_holes(ndimage.binary_dilation(s, iterations=2)) for s in body])


def load_aligned_scan(scan, directory):
    """Return the scan without its table, on the demo's grid, and a mask of the slices that it covers."""
    volume, _ = find_series([directory / scan["file"]]).series[0].read()
    body = segment_patient(volume.hu)
    unit_mm = scan["clavicle_z"] - scan["pelvis_z"]
    shifts = sorted(
        (
            LANDMARKS_V1[name].coordinate * TRUNK_MM,
            z - scan["pelvis_z"] - LANDMARKS_V1[name].coordinate * unit_mm,
        )
        for name, z in scan["landmarks"].items()
        if name in ANCHOR_LANDMARKS
    )
    shift_mm = ndimage.gaussian_filter1d(np.interp(demo.Z_MM, *zip(*shifts, strict=True)), 4)
    z_mm = scan["pelvis_z"] + demo.Z_MM / TRUNK_MM * unit_mm + shift_mm
    covered = (z_mm >= volume.z_mm[0] - 3) & (z_mm <= volume.z_mm[-1] + 3)
    trunk = body[(volume.z_mm - scan["pelvis_z"]) / unit_mm < 0.9]
    points = np.argwhere(trunk)[:, 1:]
    scale = 2 * points.std(0) * PIXEL_MM / HALF_AXES_MM
    y, x = (c + (np.arange(n) - n / 2) * s for c, n, s in zip(points.mean(0), SHAPE[1:], scale, strict=True))
    grid = np.meshgrid(np.interp(z_mm, volume.z_mm, range(len(body))), y, x, indexing="ij")
    hu = np.where(body, volume.hu, AIR_HU).astype(np.float32)
    return ndimage.map_coordinates(hu, grid, order=1, cval=AIR_HU), covered


def to_registration_image(hu):
    """Halve the in-plane resolution, and map air, fat, muscle and bone to evenly spaced intensities."""
    image = np.interp(hu, [-900, -200, -100, 50, 150, 400], [0, 0.8, 1, 2, 2.3, 3.6]).astype(np.float32)
    return image.reshape(len(hu), SHAPE[1] // 2, 2, SHAPE[2] // 2, 2).mean((2, 4))


def refine_displacements(moving, fixed, field):
    """Refine ``field``, the displacements from ``fixed`` to ``moving``, by symmetric demons."""
    grid = np.indices(moving.shape, np.float32)
    for blur_sigma, smoothing_sigma in [(2.0, 5.0)] * 3 + [(1.0, 2.5)] * 3 + [(0.4, 1.3)] * 3:
        moved = ndimage.map_coordinates(moving, grid + field, order=1, mode="nearest")
        difference = ndimage.gaussian_filter(fixed - moved, blur_sigma)
        slope = np.array(np.gradient(ndimage.gaussian_filter((fixed + moved) / 2, blur_sigma)))
        force = ndimage.gaussian_filter(slope * difference, smoothing_sigma, axes=(1, 2, 3))
        stiffness = ndimage.gaussian_filter((slope**2).sum(0) + difference**2 / 16, smoothing_sigma)
        field = field + 1.5 * force / (stiffness + 0.002)
        field[0] *= 0.8  # Damp z displacements, so that the landmarks stay at their levels.
    return ndimage.gaussian_filter(field, 0.7, axes=(1, 2, 3))


def warp_scan(hu, field):
    """Warp ``hu`` by ``field``, which has half its in-plane resolution."""
    fine = field.repeat(2, 2).repeat(2, 3) * np.float32([1, 2, 2])[:, None, None, None]
    fine = ndimage.uniform_filter(fine, 3, axes=(2, 3))
    return ndimage.map_coordinates(hu, np.indices(hu.shape, np.float32) + fine, order=1, mode="nearest")


def compute_median_volume(scans, coverages):
    """Return, for each slice, the median of the scans that cover it."""
    medians = []
    for z in range(SHAPE[0]):
        slices = [hu[covered[:z].sum()] for hu, covered in zip(scans, coverages, strict=True) if covered[z]]
        medians.append(np.median(slices, axis=0))
    return np.array(medians)


def main(labels):
    trunks = [
        scan
        for scan in json.loads(labels.read_text())["scans"]
        if scan["arms"] != "down"
        and len(set(scan["landmarks"]) & set(ANCHOR_LANDMARKS)) > 1
        and "limb" not in scan
    ]
    scans, coverages, credits, counts = [], [], set(), np.zeros(SHAPE[0])
    for scan in sorted(trunks, key=lambda scan: scan["z_mm"][0] - scan["z_mm"][1]):
        if scan["z_mm"][0] > scan["pelvis_z"] + 0.8 * TRUNK_MM:
            continue
        hu, covered = load_aligned_scan(scan, labels.parent)
        if (counts[covered] < TARGET_SCAN_COUNT).sum() > 5:
            scans.append(hu[covered])
            coverages.append(covered)
            credits.add(f"{scan['credit']} ({scan['licence']})")
            counts += covered
    print(f"{len(scans)} scans; at each level:", counts.astype(int))
    assert counts.min() >= MIN_SCAN_COUNT, "a level is covered by fewer than MIN_SCAN_COUNT scans"
    images = [to_registration_image(hu) for hu in scans]
    fields = [np.zeros((3, *image.shape), np.float32) for image in images]
    torso = compute_median_volume(scans, coverages)
    for _ in range(ITERATION_COUNT):
        fixed = to_registration_image(torso)
        fields = [
            refine_displacements(image, fixed[c], field)
            for image, c, field in zip(images, coverages, fields, strict=True)
        ]
        torso = compute_median_volume(
            [warp_scan(hu, field) for hu, field in zip(scans, fields, strict=True)], coverages
        )
    coarse = (np.round(torso / 8) * 8).astype(np.int16)  # Steps of 8 HU compress well, and noise hides them.
    np.savez_compressed(demo.TORSO_PATH, version=1, hu=coarse, credits=sorted(credits))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
