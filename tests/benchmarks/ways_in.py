"""Every public way in, at a usual size and at ten times that."""

import os
import pty
import re
import select
import subprocess
import termios
from functools import partial

from tests.benchmarks import environments, load
from tests.benchmarks.bench import Row, duration
from tests.benchmarks.environments import WITH_EXTRAS

_MOST_GROWTH = 12.5
_STYLING = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")


class Command:
    """The `turnsync` command, on a terminal or into a pipe."""

    def __init__(self, *arguments, terminal):
        self._output, theirs = pty.openpty() if terminal else os.pipe()
        if terminal:
            termios.tcsetwinsize(theirs, (40, 120))
        command = [WITH_EXTRAS, "-m", "turnsync", *arguments]
        variables = environments.variables() | {"TERM": "xterm"}
        self._child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=theirs, env=variables)
        os.close(theirs)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._child.kill()
        self._child.wait()
        os.close(self._output)

    def read_until(self, text):
        recent = b""
        while text.encode() not in _STYLING.sub(b"", recent):
            ready = select.select([self._output], [], [], load.PATIENCE)[0]
            data = ready and os.read(self._output, 2**16)
            assert data, f"the command never printed {text!r}"
            recent = recent[-1000:] + data

    def finish(self, *, interrupt=False):
        """Its CPU time, start-up included."""
        if interrupt:
            self._child.terminate()
        before = os.times()
        try:
            while os.read(self._output, 2**16):
                pass
        except OSError:  # This is how a terminal says that its other end has closed.
            pass
        self._child.wait()
        after = os.times()
        return {
            "cpu": after.children_user + after.children_system - before.children_user - before.children_system
        }


def _status(bench, known, *options):
    load.order(bench.url, "stage", known=known)
    with Command("status", bench.url, *options, terminal=False) as command:
        command.read_until(load.session_id(known - 1))
        return command.finish()


def _watch(bench, known, events, terminal):
    load.order(bench.url, "stage", known=known)
    with Command("watch", bench.url, terminal=terminal) as command:
        command.read_until("idle")
        load.order(bench.url, "begin", sessions=51)
        command.read_until("51 working" if terminal else f"working   {load.session_id(50)}")
        load.order(bench.url, "flood", events=events, sessions=50)
        load.order(bench.url, "go")
        command.read_until("50 working" if terminal else "completed")
        return command.finish(interrupt=True)


def _ways(bench):
    """Each is a name, the usual size, and what makes a run of a given size."""
    probe, flood = bench.probe, bench.size(20_000, 100)

    def history(name, count, **arguments):
        return probe(name, {"history": count}, **arguments)

    def crowd(name, count, **arguments):
        return probe(name, {"known": count}, **arguments)

    deltas, messages, sessions = bench.size(10_000, 100), 2 * bench.size(2500), bench.size(1000, 60)
    yield "`text_stream`, {:,} deltas", deltas, lambda n: probe("text_stream", events=n)
    yield "`updates(0.01)`, {:,} deltas", deltas, lambda n: probe("updates", events=n)
    yield "`events()`, 1 subscriber, {:,} deltas", deltas, lambda n: probe("subscribers", events=n, count=1)
    yield (
        "`events()`, 100 subscribers, {:,} deltas",
        deltas // 10,
        lambda n: probe("subscribers", events=n, count=100),
    )
    yield (
        "`messages()`, first call, {:,} messages",
        messages,
        lambda n: history("first_messages", n, history=n, size=1000),
    )
    for name, what, make, usual in (
        ("`messages()` in a flood, {:,} messages", "messages", history, messages),
        ("`sessions.values()` in a flood, {:,} sessions", "sessions", crowd, sessions),
        ("Notebook view of a transcript, {:,} messages", "transcript_html", history, messages),
        ("Notebook view of a client, {:,} sessions", "client_html", crowd, sessions),
    ):
        yield name, usual, partial(make, "reading", what=what, events=flood)
    yield (
        "`monitor()`, {:,} sessions and 10 deltas for each",
        sessions,
        lambda n: crowd("monitor", n, events=10 * n, python=WITH_EXTRAS),
    )
    yield "A tool resends 50 kB {:,} times", bench.size(300), lambda n: probe("tool", updates=n, size=50_000)
    yield "`turnsync status`, {:,} sessions", sessions, lambda n: partial(_status, bench, n)
    yield "`turnsync status --json`, {:,} sessions", sessions, lambda n: partial(_status, bench, n, "--json")
    for where, terminal in (("on a terminal", True), ("into a pipe", False)):
        yield (
            f"`turnsync watch` {where}, {{:,}} sessions and 10 deltas for each",
            sessions,
            lambda n, terminal=terminal: partial(_watch, bench, n, 10 * n, terminal),
        )


def ways(bench):
    """CPU time of each way in, at a usual size and at ten times that"""
    for name, usual, make in _ways(bench):
        small, large = bench.side_by_side(make(usual), make(10 * usual))
        growth = large["cpu"] / small["cpu"]
        figure = f"{duration(small['cpu'])}, then {duration(large['cpu'])}: {growth:.1f}x"
        if dropped := large.get("dropped"):
            figure += f"; {dropped:,} events overflowed"
        yield Row(name.format(usual), figure, f"at most {_MOST_GROWTH}x", growth <= _MOST_GROWTH)
