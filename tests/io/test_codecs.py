"""Reduced-resolution decoding of JPEG 2000."""

import io

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from bodyrange.io.codecs import decode_jpeg2000

CODINGS = {
    "plain": {},
    "lossy": {"irreversible": True},
    "tiles": {"tile_size": (64, 128)},
    "precincts": {"progression": "RPCL", "precinct_size": (64, 64), "codeblock_size": (16, 16)},
    "layers by resolution": {"progression": "RLCP", "quality_layers": [20, 5, 0]},
    "layers first": {"quality_layers": [20, 5, 0]},
    "position first": {"progression": "PCRL", "precinct_size": (64, 64), "codeblock_size": (16, 16)},
}


@pytest.mark.parametrize("reduction_levels", [1, 2])
@pytest.mark.parametrize("coding", CODINGS)
def test_reduced_resolution_matches_openjpeg(coding, reduction_levels, demo_volume):
    buffer = io.BytesIO()
    image = Image.fromarray((demo_volume.hu[80] + 1024).astype(np.uint16))
    image.save(buffer, "JPEG2000", no_jp2=True, num_resolutions=4, **CODINGS[coding])
    expected = Image.open(buffer)
    expected.reduce = reduction_levels
    expected.load()
    actual = decode_jpeg2000(buffer.getvalue(), np.dtype("u2"), reduction_levels, 16)
    assert actual.shape == (192 >> reduction_levels,) * 2
    assert np.abs(actual - np.asarray(expected).astype(int)).max() <= 1


def test_odd_size_or_invalid_high_bits_decode_at_full_resolution():
    noise = np.random.default_rng(0).integers(0, 1 << 16, (64, 64), np.uint16)
    for values, bits_stored in ((noise, 12), (noise[:63], 16)):
        data = imagecodecs.jpeg2k_encode(values, codecformat="J2K", reversible=True)
        assert np.array_equal(decode_jpeg2000(data, values.dtype, 1, bits_stored), values)
