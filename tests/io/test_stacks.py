"""Splitting a slice stack into acquisitions by its headers."""

import random
from itertools import product

import pytest

from bodyrange.io.files import InputFile
from bodyrange.io.instance import Frame, Instance, Plane
from bodyrange.io.stacks import Slice, build_stack, split_acquisitions

AXIAL = Plane((8, 8), (1.0, 1.0), (0.0, 1.0, 0.0), (1.0, 0.0, 0.0))


def make_slices(positions_mm, acquisition=1, first_number=1, numbers=None, **fields):
    numbers = numbers or range(first_number, first_number + len(positions_mm))
    return [
        Slice(
            Instance(InputFile("a"), acquisition_number=acquisition, number=number, **fields),
            Frame(0, (0.0, 0.0, float(z)), AXIAL),
        )
        for number, z in zip(numbers, positions_mm, strict=True)
    ]


def summarize_acquisitions(slices):
    """Return the first position, last position and slice count of each acquisition."""
    acquisitions = split_acquisitions(build_stack(slices))
    return acquisitions and [
        (stack.positions_mm[0], stack.positions_mm[-1], len(stack.slices)) for stack in acquisitions
    ]


POSITIONS_MM = range(0, 200, 5)


def test_acquisition_number_per_rotation_gives_one_acquisition():
    slabs = [make_slices(POSITIONS_MM[n : n + 4], acquisition=n, first_number=n + 1) for n in range(0, 40, 4)]
    assert summarize_acquisitions([image for slab in slabs for image in slab]) == [(0, 195, 40)]


def test_gap_or_spacing_change_gives_one_acquisition():
    complete = make_slices(POSITIONS_MM)
    assert summarize_acquisitions(complete[:10] + complete[25:]) == [(0, 195, 25)]
    assert summarize_acquisitions(make_slices([*range(0, 40), *range(40, 100, 7)])) == [(0, 96, 49)]


@pytest.mark.parametrize(
    "second",
    [{"acquisition": 2}, {"first_number": 41}, {}, {"frame_of_reference": "1.2"}],
    ids=["acquisition", "numbers", "counted again", "frame of reference"],
)
@pytest.mark.parametrize("shift", [0, 2.5, 50, 400])
def test_two_phases_are_split_by_any_numbering(second, shift):
    acquisitions = summarize_acquisitions(
        make_slices(POSITIONS_MM) + make_slices([z + shift for z in POSITIONS_MM], **second)
    )
    assert acquisitions == [(0, 195, 40), (shift, 195 + shift, 40)]


def test_phases_numbered_by_position_are_split():
    assert (
        summarize_acquisitions(make_slices([z for z in POSITIONS_MM for _ in range(3)])) == [(0, 195, 40)] * 3
    )


def test_table_position_reset_starts_new_acquisition():
    assert summarize_acquisitions(make_slices([*POSITIONS_MM[:20], *POSITIONS_MM[:20]])) == [(0, 95, 20)] * 2


@pytest.mark.parametrize("outlier_mm", [-9000, 20, 150, 3000])
def test_outlier_position_forms_separate_acquisition(outlier_mm):
    positions_mm = list(POSITIONS_MM)
    positions_mm[17] = outlier_mm
    assert summarize_acquisitions(make_slices(positions_mm)) == [(0, 195, 39), (outlier_mm, outlier_mm, 1)]


def test_images_at_one_position_cannot_be_split():
    assert summarize_acquisitions(make_slices([0] * 30)) is None
    assert summarize_acquisitions(make_slices([*POSITIONS_MM, *POSITIONS_MM], numbers=[0] * 80)) is None
    assert summarize_acquisitions(make_slices([0])) == [(0, 0, 1)]


@pytest.mark.parametrize("missing_count", [0, 1])
def test_shuffled_instance_numbers_never_split_a_scan(missing_count):
    for seed, count in product(range(20), [*range(12, 22), 40, 60]):
        numbers = random.Random(seed).sample(range(1, count + 1), count)
        slices = make_slices(range(0, 5 * count, 5), numbers=numbers)
        del slices[5 : 5 + missing_count]
        assert summarize_acquisitions(slices) == [(0, 5 * count - 5, len(slices))], (seed, count)
