"""Connecting to the real servers, and how soon the mirror is right again after a fault. By the wall clock."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import httpx

import turnsync
from tests.benchmarks.bench import Row, at_most, duration
from tests.clients import PATIENCE, await_state, read_text
from tests.rig import scripts
from tests.rig.opencode import SERVERS
from tests.rig.proxy import FaultProxy

_NAMES = {"opencode1": "1.x", "opencode2": "2.x"}


@contextmanager
def _through_proxy(server):
    with FaultProxy(server.url) as proxy, turnsync.connect(proxy.url, password=server.password) as client:
        yield proxy, client


def _requests_to_connect(server):
    with _through_proxy(server) as (proxy, _):
        return list(proxy.requests)


def _time_connect(server, sessions):
    began = time.perf_counter()
    with turnsync.connect(server.url, password=server.password) as client:
        took = time.perf_counter() - began
        assert [each.state for each in client.sessions.values()] == ["idle"] * sessions
    return {"wall": took}


def _time_bare(server, requests):
    """The same requests one after another, their JSON parsed, and the stream read up to its greeting."""
    began = time.perf_counter()
    with ExitStack() as stack:
        options = {"auth": (server.username, server.password), "verify": False, "trust_env": False}
        http = stack.enter_context(httpx.Client(base_url=server.url, **options))
        for request in requests:
            response = stack.enter_context(http.stream("GET", request.path, params=request.query))
            if request.path.endswith("/event"):
                stack.callback((lines := response.iter_lines()).close)
                assert "server.connected" in next(lines)
            elif response.read() and "json" in response.headers.get("content-type", ""):
                response.json()
        return {"wall": time.perf_counter() - began}


def connect(bench):
    """`connect()` to a real server"""
    sessions = bench.size(1000, 2)
    for backend, name in _NAMES.items():
        with SERVERS[backend]() as server:
            server.create_session()
            with_one = len(_requests_to_connect(server))
            for _ in range(sessions - 1):
                server.create_session()
            requests = _requests_to_connect(server)
            runs = [partial(_time_connect, server, sessions), partial(_time_bare, server, requests)]
            ours, bare = (figures["wall"] for figures in bench.side_by_side(*runs, times=3))
        measure = f"{name}, {sessions:,} sessions"
        yield at_most(measure, ours, bare, 1.5, "the bare requests")
        yield Row(
            measure,
            f"{len(requests)} requests",
            f"as with one session: {with_one}",
            len(requests) <= with_one,
        )


@contextmanager
def _mid_answer(server):
    """A client that has streamed the head of an answer, and a function that lets the server finish it."""
    with _through_proxy(server) as (proxy, client):
        session_id = client.create_session("Fault").id
        prompt = scripts.gated(session_id)
        turn = client.send(session_id, prompt)
        read_text(turn.text_stream, scripts.head(prompt))

        def corrected():
            result = turn.wait(PATIENCE)
            await_state(client, session_id, "idle")
            at = time.monotonic()
            assert (result.outcome, result.text) == ("completed", scripts.answer(prompt))
            return at

        yield proxy, server.model.gate(session_id).release, corrected


def _is_end(frame):
    return any(word in frame for word in ('"idle"', "session.idle", "execution.succeeded"))


def _swallowed_end(server):
    outputs = []

    def swallows(frame):
        if ".delta" in frame:
            outputs.append(time.monotonic())
        return _is_end(frame)

    with _mid_answer(server) as (proxy, finish, corrected):
        lost = proxy.swallow(swallows)
        finish()
        at = corrected()
        assert lost.hits
    return at - outputs[-1]


def _cut_connection(server):
    """The rest of the turn is lost with the connection."""
    with _mid_answer(server) as (proxy, finish, corrected):
        ended = proxy.swallow(_is_end)
        proxy.swallow(lambda frame: "server.connected" not in frame)
        finish()
        ended.wait_hit()
        began = time.monotonic()
        proxy.cut()
        return corrected() - began


def _outage(server, seconds):
    with _mid_answer(server) as (proxy, finish, corrected):
        proxy.refuse()
        finish()
        time.sleep(seconds)
        began = time.monotonic()
        proxy.restore()
        return corrected() - began


def _silent_tool(server, seconds):
    """The states that a session shows, after every change, while its tool says nothing."""
    with _through_proxy(server) as (_, client):
        session_id, tool, states = client.create_session("Silent").id, server.gated_command(), set()
        turn = client.send(session_id, scripts.shell(tool.command))
        tool.wait_reached()
        try:
            client.wait_until(lambda: states.add(client.sessions[session_id].state), seconds)
        except TimeoutError:
            tool.release()
        assert turn.wait(PATIENCE).outcome == "completed"
    return states


def corrections(bench):
    """Time until the mirror is right again, the worst of the runs"""
    outage, silence, runs = bench.size(30), bench.size(20), range(bench.repeats)
    for backend, name in _NAMES.items():
        with SERVERS[backend]() as server, ThreadPoolExecutor(len(runs) + 1) as pool:
            _cut_connection(server)  # The server's first turn loads the project.
            states = pool.submit(_silent_tool, server, silence)
            # Outages of different lengths end at different points of the backoff.
            outages = [pool.submit(_outage, server, outage * (1 + run / 30)) for run in runs]
            for measure, limit, took in (
                ("a swallowed end, from the last output", 3, [_swallowed_end(server) for _ in runs]),
                ("a cut connection that lost the end", 1, [_cut_connection(server) for _ in runs]),
                (f"an outage of {outage} s or more, from its end", 6, [each.result() for each in outages]),
            ):
                yield Row(f"{name}, {measure}", duration(max(took)), f"within {limit} s", max(took) <= limit)
            shown = states.result()
            measure = f"{name}, a tool that is silent for {silence} s"
            yield Row(measure, f"reads {', '.join(sorted(shown))}", "never idle", shown == {"working"})
