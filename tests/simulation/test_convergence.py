"""Seeded schedules of work and faults. TURNSYNC_SCHEDULES sets how many run on each wire."""

import os

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.simulation.server import MODELS
from tests.simulation.world import ACTIONS, run

SCHEDULES = int(os.environ.get("TURNSYNC_SCHEDULES", "300"))


def decode(data):
    """Two bytes to an action, which is much quicker to generate than a list of tuples."""
    pairs = zip(data[::2], data[1::2], strict=False)
    return [(ACTIONS[which % len(ACTIONS)], detail >> 4, detail & 15) for which, detail in pairs]


@pytest.mark.timeout(120 + SCHEDULES // 10)
@pytest.mark.parametrize("wire", MODELS)
@seed(1)
@settings(
    max_examples=SCHEDULES,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
@given(schedule=st.binary(min_size=120, max_size=200).map(decode))
def test_the_mirror_converges_under_any_faults(wire, schedule):
    run(wire, schedule)
