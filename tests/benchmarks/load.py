"""What the load server and the programs that it feeds agree on. It needs only the standard library."""

import faulthandler
import json
import sys
import time
from contextlib import contextmanager
from urllib.request import Request, urlopen

PATIENCE = 120


def identifier(prefix, number):
    """As long as opencode's own."""
    return f"{prefix}_{number:026}"


def session_id(number):
    return identifier("ses", number)


def piece(number, size):
    return f"{number:0{size}} "[-size:]


def owner(number, sessions, run):
    """Which session a delta goes to, when each in turn gets `run` of them."""
    return number // run % sessions


def answers(events, sessions, size=8, run=1):
    """The text that a flood leaves in each session."""
    pieces = [[] for _ in range(sessions)]
    for number in range(events):
        pieces[owner(number, sessions, run)].append(piece(number, size))
    return ["".join(each) for each in pieces]


def order(url, action, **arguments):
    """Have the load server do something. See `Stage` for the actions."""
    with urlopen(Request(f"{url}/order/{action}", json.dumps(arguments).encode()), timeout=PATIENCE) as reply:
        return json.load(reply)


@contextmanager
def cpu_time():
    """Yields a dict whose `cpu` is afterwards the CPU seconds of all of this process's threads."""
    figures, began = {}, time.process_time()
    yield figures
    figures["cpu"] = time.process_time() - began


def serve_probe(probes):
    """Run the function that the command line names, and print its figures."""
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    print(json.dumps(probes[sys.argv[1]](**json.loads(sys.argv[2]))))
