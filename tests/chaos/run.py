"""Runs many turns on several sessions at once while things fail at random, and counts what went wrong.

    python -m tests.chaos.run opencode1 --turns 1000 --sessions 20 --seed 1
    python -m tests.chaos.run opencode1 --turns 0 --peer-turns 100 --sessions 20 --seed 1

It works on any contract harness that has a `proxy`. The opencode servers get every fault, the others
those that strike sockets. The seed fixes turns and faults, not their timing.
"""

import argparse
import random
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from itertools import chain, cycle, takewhile

import turnsync
from tests.chaos import judge, peers, truth
from tests.chaos.faults import ALL_FAULTS, LONGEST_FAULT, SOCKET_FAULTS, failing
from tests.clients import PATIENCE
from tests.contract.conftest import HARNESSES

KINDS = ("text", "gated", "tool", "approval", "failed", "empty", "aborted")
TURN_LIMIT = 4 * PATIENCE
_NO_SNAPSHOTS = {"opencode1": {"snapshot": False}, "opencode2": {"snapshots": False}}


def run(harness, turns=200, **options):
    return run_together(harness, {"turnsync": turns}, **options)["turnsync"]


def run_together(harness, turns, sessions=4, seed=0, faults=None, every_fault=False):
    """Each client named in `turns` takes that many, on sessions of its own. Returns a tally for each.

    With `every_fault`, they take more until each fault has struck.
    A harness may define `during_chaos()`, a context manager for whatever its server needs meanwhile.
    """
    if faults is None:
        faults = ALL_FAULTS if harness.name in truth.READERS else SOCKET_FAULTS
    struck, kills, chance = [], [], random.Random(seed)
    tallies = {name: judge.Tally(faults=struck, kills=kills) for name in turns}
    plans = {name: _plan(harness, count, chance) for name, count in turns.items()}
    with ExitStack() as stack:
        stack.enter_context(getattr(harness, "during_chaos", nullcontext)())
        pool = stack.enter_context(ThreadPoolExecutor(sessions * len(turns)))
        clients = {name: stack.enter_context(_connect(harness, name)) for name in turns}
        ids = {
            name: [clients[name].create_session(title=f"Chaos {n}").id for n in range(sessions)]
            for name in turns
        }
        talks, attempts = [], defaultdict(dict)
        with failing(harness, faults, chance, tallies[max(turns, key=turns.get)]) as all_struck:
            for name, plan in plans.items():
                more = takewhile(lambda _: every_fault and not all_struck(), cycle(plan))
                for n, session_id in enumerate(ids[name]):
                    share = chain(plan[n::sessions], more)
                    talk = pool.submit(_converse, harness, clients[name], session_id, share, tallies[name])
                    talks.append((name, talk))
            for name, talk in talks:
                attempts[name] |= talk.result()
        for name, client in clients.items():
            _judge_sessions(harness, client, attempts[name], tallies[name])
    return tallies


def _connect(harness, name="turnsync"):
    return (
        turnsync.connect(harness.url, **harness.options) if name == "turnsync" else peers.Peer(name, harness)
    )


def _plan(harness, turns, chance):
    kinds = [kind for kind in KINDS if kind not in harness.lacks]
    plan = [(kinds[n % len(kinds)], chance.uniform(0, LONGEST_FAULT)) for n in range(turns)]
    chance.shuffle(plan)
    return plan


def _judge_sessions(harness, client, attempts, tally):
    if harness.name in truth.READERS:
        for session_id, made in attempts.items():
            judge.count_repeats(harness.server, session_id, made, tally)
    if not isinstance(client, peers.Peer):
        with _connect(harness) as cold:
            for session_id, made in attempts.items():
                judge.judge_mirror(client, cold, session_id, made, tally)


def _converse(harness, client, session_id, plan, tally):
    """Returns its attempts by session. A turn with no result leaves its session, so that it counts once."""
    attempts = defaultdict(list)
    for kind, pause in plan:
        session_id = session_id or _insist(client.create_session).id
        case = harness.case("gated" if kind == "aborted" else kind)
        attempt = judge.Attempt(session_id, kind, case, time.time())
        attempts[session_id].append(attempt)
        tally.turns.append(kind)
        try:
            result = _take_turn(client, attempt, pause)
        except (TimeoutError, turnsync.TurnsyncError, peers.GaveUp) as error:
            session_id = None
            if isinstance(error, peers.GaveUp) and tally.killed_since(attempt.sent_at):
                tally.cut_off.append(str(attempt))  # An error is a fair answer to a server's death.
            else:
                judge.judge_failure(attempt, error, tally)
        else:
            judge.judge_turn(harness, attempt, result, tally)
        if isinstance(client, peers.Peer):
            session_id = None  # So that no late frame of one turn can mislead the next one's loop.
    return attempts


def _take_turn(client, attempt, pause):
    case, reached_or_over = attempt.case, threading.Event()
    turn = client.send(attempt.session_id, case.prompt, on_request=lambda r: attempt.asked.append(r) or True)
    reader = _start(lambda: attempt.pieces.extend(turn.text_stream), reached_or_over)
    if case.wait_reached:
        _start(lambda: _insist(case.wait_reached), reached_or_over)
        reached_or_over.wait()
        time.sleep(pause)  # So that faults also strike in the middle of a text.
        attempt.abort_asked = attempt.kind == "aborted" and reader.is_alive()
        _insist(turn.abort if attempt.kind == "aborted" else case.release)
    result = turn.wait(TURN_LIMIT)
    reader.join(PATIENCE)
    return result


def _start(work, ended):
    def attempt():
        with suppress(TimeoutError, turnsync.TurnsyncError):  # `wait` then fails too, and is counted.
            work()
        ended.set()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    return thread


def _insist(attempt):
    """Try again, as a user would, until the server can be reached."""
    deadline = time.monotonic() + TURN_LIMIT
    while time.monotonic() < deadline:
        with suppress(turnsync.ConnectError, TimeoutError):
            return attempt()
    raise TimeoutError(f"{attempt.__name__} did not succeed in {TURN_LIMIT} s")


def main():
    harnesses = {harness.name: harness for harness in HARNESSES}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("server", choices=harnesses)
    parser.add_argument("--turns", type=int, default=200)
    parser.add_argument("--sessions", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--peer-turns", type=int, default=0, help="for each peer that works with the server")
    parser.add_argument("--no-snapshots", action="store_true", help="spare opencode its git snapshots")
    given = parser.parse_args()
    wanted = {"turnsync": given.turns} | dict.fromkeys(peers.of(given.server), given.peer_turns)
    turns = {name: count for name, count in wanted.items() if count > 0}
    if not turns:
        parser.error("there is no turn to take")
    harness = harnesses[given.server]()
    if given.no_snapshots and given.server in _NO_SNAPSHOTS:
        harness.kind = partial(harness.kind, _NO_SNAPSHOTS[given.server])
    with harness:
        tallies = run_together(harness, turns, given.sessions, given.seed)
    for name, tally in tallies.items():
        print(f"== {name}\n{tally}")
    return "turnsync" in tallies and bool(tallies["turnsync"].mistakes)


if __name__ == "__main__":
    sys.exit(main())
