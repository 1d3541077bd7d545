import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from bodyrange.models.features.patient import compute_patient_mask, list_sample_points


def compute_reference_mask(image):
    """A literal implementation of section 4.2."""
    mask = np.ones(image.shape, bool)
    scans = [
        (image, mask, 5),
        (image[:, ::-1], mask[:, ::-1], 5),
        (image.T, mask.T, 2),
        (image[::-1].T, mask[::-1].T, 5),
    ]
    for lines, flags, successors in scans:
        for line, flag in zip(lines, flags, strict=True):
            for i in range(len(line)):
                if i + successors < len(line) and (line[i : i + successors + 1] > -600).all():
                    break
                flag[i] = False
    return mask


@given(st.integers(0, 999), st.integers(1, 60), st.integers(1, 60))
def test_patient_mask_matches_reference(seed, height, width):
    blobs = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(height, width)), 2)
    image = (blobs * 3000 - 600).astype(np.int16)
    assert np.array_equal(compute_patient_mask(image[None])[0], compute_reference_mask(image)[::5, ::5])


def test_patient_mask_includes_lungs_and_excludes_table():
    image = np.full((1, 100, 100), -1000, np.int16)
    image[0, 20:70, 20:80] = 40
    image[0, 23:60, 30:70] = -850
    image[0, 79:82, :] = 300
    points = list_sample_points(compute_patient_mask(image))
    assert points.tolist() == [[0, y, x] for y in range(20, 70, 5) for x in range(20, 80, 5)]
