"""A short chaos run on each real opencode server, and the controls for the comparison with the peers."""

import pytest

from tests.chaos import peers
from tests.chaos import run as chaos
from tests.chaos.faults import ALL_FAULTS
from tests.contract.servers.opencode import HARNESSES

pytestmark = [pytest.mark.live, pytest.mark.timeout(600)]


@pytest.fixture(scope="module", params=HARNESSES, ids=lambda kind: kind.name)
def harness(request):
    with request.param() as harness:
        yield harness


def test_no_turn_goes_wrong_on_twenty_sessions_under_every_fault(harness):
    tally = chaos.run(harness, turns=60, sessions=20, seed=1, every_fault=True)
    assert not tally.mistakes, str(tally)
    assert len(tally.turns) >= 60
    assert set(tally.faults) == set(ALL_FAULTS)


def test_the_peers_loops_make_no_mistake_without_faults(harness):
    turns = dict.fromkeys(peers.of(harness.name), len(chaos.KINDS))
    tallies = chaos.run_together(harness, turns, faults={})
    assert tallies
    for peer, tally in tallies.items():
        assert (sorted(tally.turns), tally.mistakes) == (sorted(chaos.KINDS), []), peer
