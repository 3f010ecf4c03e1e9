"""The faults of a chaos run, and the thread that deals them out."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

LONGEST_FAULT = 2.0
LONGEST_CALM = 3.0
TURNS_PER_KILL = 100
"""A kill ends every running turn, so with more of them few turns would meet the other faults."""


def _kill9(harness, tally):
    tally.kills.append(time.time())
    harness.server.kill9()
    tally.kills.append(time.time())  # It died between the two.
    harness.server.start()


def _is_command(request):
    return request.method == "POST"


SOCKET_FAULTS = {
    "cut": lambda harness, _: harness.proxy.cut(),
    "refused": lambda harness, _: harness.proxy.refuse(),
    "bad gateway": lambda harness, _: harness.proxy.bad_gateway(),
    "black hole": lambda harness, _: harness.proxy.black_hole(),
}
ALL_FAULTS = SOCKET_FAULTS | {
    "dead sockets": SOCKET_FAULTS["black hole"],
    "buffering": lambda harness, _: harness.proxy.buffer(),
    "slow responses": lambda harness, _: harness.proxy.delay(LONGEST_FAULT),
    "lost replies": lambda harness, _: harness.proxy.lose_reply(_is_command, times=None),
    "kill -9": _kill9,
}


@contextmanager
def failing(harness, faults, chance, tally):
    """Strike with one fault after another, in shuffled rounds, until the block ends."""
    over = threading.Event()

    def strike():
        deck = []
        while faults and not over.wait(chance.uniform(0, LONGEST_CALM)):
            if not deck:
                may_kill = len(tally.turns) >= tally.faults.count("kill -9") * TURNS_PER_KILL
                deck = [
                    name for name in chance.sample(list(faults), len(faults)) if may_kill or name != "kill -9"
                ]
            name = deck.pop()
            faults[name](harness, tally)
            over.wait(chance.uniform(0, LONGEST_FAULT))
            # Dead sockets stay open, until a later fault cuts them or the client gives them up.
            harness.proxy.restore(cut_silent=name == "black hole")
            tally.faults.append(name)

    with ThreadPoolExecutor(1) as pool:
        striking = pool.submit(strike)
        try:
            yield lambda: striking.done() or faults.keys() <= set(tally.faults)
        finally:
            over.set()
            striking.result()
