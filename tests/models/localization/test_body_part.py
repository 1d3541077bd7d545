import pytest

from bodyrange.models.localization.body_part import check_declared_body_part

CHEST, LIVER_PHASE, TRUNK = (0.43, 1.1), (0.44, 0.76), (-0.15, 1.1)


@pytest.mark.parametrize(
    ("declared", "in_chest", "in_pelvis"),
    [
        ("LUNG", True, False),
        ("Thorax", True, False),
        ("lungs", True, False),
        ("HIP", False, True),
        ("Abd/Pelvis", False, True),
        ("ABDOMENPELVIS", False, True),
        ("CHEST_ABD_PELVIS", True, True),
        ("NECKCHESTABDPELV", True, True),
        ("LSPINE", False, True),
        ("L-Spine", False, True),
        ("lumbar spine", False, True),
        ("SPINE", True, True),
        ("HEAD", False, False),
        ("lower limb", False, False),
        ("WHOLEBODY", True, True),
        ("EXTREMITY", False, False),
        ("UPPER EXTREMITY", None, None),
        ("WRIST", None, None),
        ("FEMORAL HEAD", None, None),
        ("RESEARCH", None, None),
        ("", None, None),
        (None, None, None),
    ],
)
def test_free_form_declared_value_is_parsed(declared, in_chest, in_pelvis):
    in_view = [
        check_declared_body_part(declared, None, coordinates)["in_view"]
        for coordinates in ((0.75, 0.98), (-0.05, 0.28))
    ]
    assert in_view == [in_chest, in_pelvis]


@pytest.mark.parametrize(
    ("declared", "coordinates", "agrees"),
    [
        ("ABDOMEN", CHEST, False),
        ("NECK", CHEST, False),
        ("KIDNEY", CHEST, False),
        ("ABDOMENPELVIS", CHEST, False),
        ("CHEST", LIVER_PHASE, False),
        ("PELVIS", (0.24, 0.73), False),
        ("HEAD", (0.9, 1.36), False),
        ("ABDOMEN RESEARCH", CHEST, None),
        ("CHEST", CHEST[::-1], True),
        ("HEART", CHEST, True),
        ("CHESTABDOMEN", CHEST, True),
        ("ABDOMEN", LIVER_PHASE, True),
        ("ABDOMEN", TRUNK, True),
        ("CHEST", TRUNK, True),
        ("HEAD", (-1.6, 1.56), True),
        ("CHEST", (0.6, 0.68), True),
        ("ABDOMEN", (0.6, 0.68), True),
        ("CHEST", (0.85, 0.85), True),
    ],
)
def test_visible_part_agrees_if_it_fills_the_scan_or_is_mostly_covered(declared, coordinates, agrees):
    assert check_declared_body_part(declared, None, coordinates) == {"agrees": agrees, "in_view": True}


@pytest.mark.parametrize(
    ("term", "coordinates", "expected"),
    [
        ("KNEE", (-0.9, -0.6), [True, True, None]),
        ("HIP", (-0.1, 0.2), [True, True, None]),
        ("SHOULDER", (0.9, 1.15), [True, False, True]),
        ("WRIST", None, [True, None, True]),
        ("CHEST", CHEST, [False, False, None]),
    ],
)
def test_extremity_agrees_with_limbs_and_their_joints(term, coordinates, expected):
    declared = ["EXTREMITY", "Lower extremity", "UPPER_EXTREMITY"]
    assert [check_declared_body_part(value, term, coordinates)["agrees"] for value in declared] == expected


def test_arm_scan_agrees_with_arm_terms_and_never_disagrees():
    declared = ["WRIST", "Upper extremity", "forearm", "CHEST", None]
    assert [check_declared_body_part(value, "UPPERLIMB", None)["agrees"] for value in declared] == [
        True,
        True,
        True,
        None,
        None,
    ]
