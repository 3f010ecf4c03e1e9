"""Seeded schedules of work and faults. TURNSYNC_SCHEDULES sets how many run, spread over the wires."""

import os

import pytest
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st

from tests.simulation.server import MODELS
from tests.simulation.world import ACTIONS, run

PER_BATCH = 250
BATCHES = int(os.environ.get("TURNSYNC_SCHEDULES", "750")) // PER_BATCH
WIRES = list(MODELS)


def decode(data):
    """Two bytes to an action, which is much quicker to generate than a list of tuples."""
    pairs = zip(data[::2], data[1::2], strict=False)
    return [(ACTIONS[which % len(ACTIONS)], detail >> 4, detail & 15) for which, detail in pairs]


@pytest.mark.parametrize(("wire", "batch"), [(WIRES[each % len(WIRES)], each) for each in range(BATCHES)])
def test_the_mirror_converges_under_any_faults(wire, batch):
    @seed(batch)
    @settings(
        max_examples=PER_BATCH,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.binary(min_size=80, max_size=160))
    def converges(data):
        note(f"run({wire!r}, {decode(data)})")
        run(wire, decode(data))

    converges()
