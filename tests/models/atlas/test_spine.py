import numpy as np
import pytest

from bodyrange.models.anatomy import TRUNK_MM, VERTEBRAE
from bodyrange.models.atlas import networks
from bodyrange.models.atlas.spine import decode_vertebra_counts

VERTEBRA_COORDINATES = np.array([vertebra.coordinate for vertebra in VERTEBRAE.values()])


def make_ideal_spine(highest, lowest, sharpness=4.0):
    """Return an error-free network's outputs for an average spine, its body coordinates and true counts."""
    coordinates = np.arange(VERTEBRAE[highest].coordinate, VERTEBRAE[lowest].coordinate, -4 / TRUNK_MM)
    counts = np.interp(coordinates, VERTEBRA_COORDINATES[::-1], np.arange(len(VERTEBRA_COORDINATES))[::-1])
    outputs = np.zeros((len(counts), networks.CENTRE_OUTPUTS.stop), np.float32)
    outputs[:, networks.CLASS_OUTPUTS] = (
        -sharpness * (counts[:, None] - np.arange(-1, len(VERTEBRA_COORDINATES) + 1)) ** 2
    )
    outputs[:, networks.PHASE_OUTPUTS] = np.column_stack(
        [np.cos(2 * np.pi * counts), np.sin(2 * np.pi * counts)]
    )
    return outputs, coordinates, counts


@pytest.mark.parametrize("offset_mm", [-25, 0, 25])
def test_class_outputs_override_coordinate_offset_of_one_vertebra(offset_mm):
    outputs, coordinates, truth = make_ideal_spine("C3", "L5")
    counts, probability = decode_vertebra_counts(outputs, coordinates + offset_mm / TRUNK_MM)
    np.testing.assert_allclose(counts, truth, atol=0.1)
    assert probability > 0.95


def test_count_continues_through_uninformative_slices():
    outputs, coordinates, truth = make_ideal_spine("T2", "L4")
    outputs[35:47] = 0
    np.testing.assert_allclose(decode_vertebra_counts(outputs, coordinates)[0], truth, atol=0.25)


def test_uniform_class_outputs_give_low_numbering_probability():
    outputs, coordinates, _ = make_ideal_spine("T5", "T8", sharpness=0)
    assert decode_vertebra_counts(outputs, coordinates)[1] < 0.7
