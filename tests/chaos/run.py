"""Runs many turns on several sessions at once while the network fails at random, and counts what went wrong.

    python -m tests.chaos.run openclaw --turns 200 --seed 1

It works on any contract harness that has a `proxy`. The seed fixes turns and faults, not their timing.
"""

import argparse
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field

import turnsync
from tests.clients import PATIENCE
from tests.contract.conftest import HARNESSES

MISTAKES = (
    "wrong outcomes",
    "wrong texts",
    "repeated prompts",
    "missed approvals",
    "stuck sessions",
    "wrong transcripts",
)
KINDS = ("text", "gated", "tool", "approval", "failed", "empty", "aborted")
FAULTS = {
    "cut": lambda proxy: proxy.cut(),
    "refused": lambda proxy: proxy.refuse(),
    "bad gateway": lambda proxy: proxy.bad_gateway(),
    "black hole": lambda proxy: proxy.black_hole(),
}
LONGEST_FAULT = 2.0
LONGEST_CALM = 3.0
TURN_LIMIT = 4 * PATIENCE


@dataclass
class Tally:
    turns: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    mistakes: list[tuple[str, str]] = field(default_factory=list)

    def expect(self, mistake, got, wanted, where):
        if got != wanted:
            self.mistakes.append((mistake, f"{where}: got {got!r}, wanted {wanted!r}"))

    def __str__(self):
        counts = Counter(mistake for mistake, _ in self.mistakes)
        return "\n".join(
            [
                *(f"{mistake}: {details}" for mistake, details in self.mistakes),
                f"{len(self.turns)} turns: {dict(Counter(self.turns))}",
                f"{len(self.faults)} faults: {dict(Counter(self.faults))}",
                ", ".join(f"{counts[mistake]} {mistake}" for mistake in MISTAKES),
            ]
        )


def run(harness, turns=200, sessions=4, seed=0, faults=FAULTS):
    """A harness may define `during_chaos()`, a context manager for whatever its server needs meanwhile."""
    tally, chance = Tally(), random.Random(seed)
    kinds = [kind for kind in KINDS if kind not in harness.lacks]
    plan = [(kinds[n % len(kinds)], chance.uniform(0, LONGEST_FAULT)) for n in range(turns)]
    chance.shuffle(plan)
    with (
        getattr(harness, "during_chaos", nullcontext)(),
        ThreadPoolExecutor(sessions) as pool,
        turnsync.connect(harness.url, **harness.options) as client,
    ):
        ids = [client.create_session(title=f"Chaos {n}").id for n in range(sessions)]
        with _failing(harness.proxy, faults, chance, tally):
            talks = [
                pool.submit(_converse, harness, client, session_id, plan[n::sessions], tally)
                for n, session_id in enumerate(ids)
            ]
            prompts = [talk.result() for talk in talks]
        with turnsync.connect(harness.url, **harness.options) as cold:
            for session_id, sent in zip(ids, prompts, strict=True):
                _compare(client, cold, session_id, sent, tally)
    return tally


@contextmanager
def _failing(proxy, faults, chance, tally):
    over = threading.Event()

    def strike():
        while not over.wait(chance.uniform(0, LONGEST_CALM)):
            tally.faults.append(chance.choice(list(faults)))
            faults[tally.faults[-1]](proxy)
            over.wait(chance.uniform(0, LONGEST_FAULT))
            proxy.restore()

    with ThreadPoolExecutor(1) as pool:
        striking = pool.submit(strike)
        try:
            yield
        finally:
            over.set()
            striking.result()


def _converse(harness, client, session_id, plan, tally):
    """Returns the prompts that it sent."""
    sent = []
    for kind, pause in plan:
        case = harness.case("gated" if kind == "aborted" else kind)
        sent.append(case.prompt)
        tally.turns.append(kind)
        where = f"{kind} turn {len(sent)} of {session_id}"
        try:
            _take_turn(harness, client, session_id, kind, case, pause, tally, where)
        except TimeoutError as error:
            tally.mistakes.append(("stuck sessions", f"{where}: {error}"))
            break
    return sent


def _take_turn(harness, client, session_id, kind, case, pause, tally, where):
    asked, pieces = [], []
    turn = client.send(session_id, case.prompt, on_request=lambda request: asked.append(request) or True)
    reader = threading.Thread(target=lambda: pieces.extend(turn.text_stream), daemon=True)
    reader.start()
    if case.wait_reached:
        _insist(case.wait_reached)
        time.sleep(pause)  # So that faults also strike in the middle of a text.
        _insist(turn.abort if kind == "aborted" else case.release)
    result = turn.wait(TURN_LIMIT)
    reader.join(PATIENCE)

    outcome = {"failed": "failed", "empty": harness.empty_outcome, "aborted": "aborted"}.get(
        kind, "completed"
    )
    tally.expect("wrong outcomes", str(result.outcome), outcome, f"{where} ({result.error})")
    # An aborted turn has as much of its text as had arrived.
    text = case.head[: len(result.text)] if kind == "aborted" else case.answer
    tally.expect("wrong texts", (result.text, "".join(pieces)), (text, text), where)
    if kind == "approval":
        tally.expect("missed approvals", (len(asked), case.has_run()), (1, True), where)


def _insist(attempt):
    """Try again, as a user would, until the server can be reached."""
    deadline = time.monotonic() + TURN_LIMIT
    while time.monotonic() < deadline:
        with suppress(turnsync.ConnectError, TimeoutError):
            return attempt()
    raise TimeoutError(f"{attempt.__name__} did not succeed in {TURN_LIMIT} s")


def _compare(client, cold, session_id, sent, tally):
    with suppress(TimeoutError):
        client.wait_until(
            lambda: client.connection.state == "live" and client.sessions[session_id].state == "idle",
            PATIENCE,
        )
    tally.expect("stuck sessions", str(client.sessions[session_id].state), "idle", session_id)
    stored = cold.messages(session_id)
    prompts = [message.text for message in stored if message.role == "user" and not message.synthetic]
    tally.expect("repeated prompts", prompts, sent, session_id)
    ids = [message.id for message in client.messages(session_id)]
    tally.expect("wrong transcripts", ids, [message.id for message in stored], session_id)


def main():
    harnesses = {harness.name: harness for harness in HARNESSES}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("server", choices=harnesses)
    parser.add_argument("--turns", type=int, default=200)
    parser.add_argument("--sessions", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with harnesses[given.server]() as harness:
        tally = run(harness, given.turns, given.sessions, given.seed)
    print(tally)
    return bool(tally.mistakes)


if __name__ == "__main__":
    sys.exit(main())
