"""A short run of ``python -m scripts.simulation``, with one series or pair of series per scenario."""

import pytest

from scripts.simulation.__main__ import run_simulation


@pytest.mark.parametrize("protocol", ["stow", "c-store"])
def test_simulation_delivers_every_acknowledged_instance_without_wrong_term(program, protocol):
    program("redis-server", "redis-server")
    assert run_simulation(count=16, seed=0, scanner_count=13, protocol=protocol) == []
