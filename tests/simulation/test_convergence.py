"""Seeded schedules of work and faults. TURNSYNC_SCHEDULES sets how many run, spread over the wires."""

import json
import os
from itertools import cycle, islice
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st

from tests.simulation.server import MODELS
from tests.simulation.world import FAULTS, ROUTINE, run

PER_BATCH = 250
BATCHES = int(os.environ.get("TURNSYNC_SCHEDULES", "750")) // PER_BATCH
WIRES = list(MODELS)
HARD = [
    json.loads(line) for line in Path(__file__).with_name("hard_schedules.jsonl").read_text().splitlines()
]


def decode(data):
    """Two bytes to an action, which is much quicker to generate than a list of tuples.

    The first byte picks the faults. With all of them at once, one that excuses an error would hide the rest.
    """
    faults = [fault for bit, fault in enumerate(FAULTS) if data[0] >> bit & 1]
    actions = (*ROUTINE, *islice(cycle(faults), len(FAULTS)))
    pairs = zip(data[1::2], data[2::2], strict=False)
    return [(actions[which % len(actions)], detail >> 4, detail & 15) for which, detail in pairs]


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
    @given(st.binary(min_size=81, max_size=161))
    def converges(data):
        note(f"run({wire!r}, {decode(data)})")
        run(wire, decode(data))

    converges()


@pytest.mark.parametrize("case", HARD, ids=lambda case: case["name"])
def test_a_schedule_too_rare_for_the_quick_run_converges(case):
    actions = (each.split() for each in case["schedule"].split(","))
    run(case["wire"], [(name, int(index), int(amount)) for name, index, amount in actions], strict=True)
