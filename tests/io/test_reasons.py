"""Reasons keep their codes from the header to the series."""

import pickle

import pytest

from bodyrange.io import find_series
from bodyrange.io.reasons import Reason, ReasonCode, get_cause, get_reason_code
from tests import builders


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, ReasonCode.LOCALIZER),
        ({"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]}, ReasonCode.SCREEN_CAPTURE),
        ({"Modality": "SR"}, ReasonCode.DOCUMENT),
        ({"Modality": "MR"}, ReasonCode.NOT_CT),
        ({"RescaleType": "MGML"}, ReasonCode.NOT_HOUNSFIELD),
        ({"PixelSpacing": None}, ReasonCode.NO_GEOMETRY),
    ],
)
def test_unsupported_series_has_reason_code(make_series, attributes, expected):
    (dataset,) = make_series(every=99, **attributes)
    (series,) = find_series([builders.to_bytes(dataset)]).series
    assert get_reason_code(series.unsupported_reason) == expected
    assert series.instances[0].lacks_geometry == (expected == ReasonCode.NO_GEOMETRY)


def test_damage_reason_survives_pickling():
    reason = pickle.loads(pickle.dumps(Reason.from_damage("truncated")))
    assert (reason, reason.code, get_cause(reason)) == ("damaged: truncated", ReasonCode.DAMAGED, "truncated")
