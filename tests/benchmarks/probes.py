"""Programs that use turnsync under load, each run in a new process. Each checks what the mirror holds."""

import asyncio
import gc
import threading
import time
import tracemalloc
from contextlib import contextmanager
from importlib import import_module
from statistics import median

import httpx
import httpx_sse

import turnsync
from tests.benchmarks import load
from tests.benchmarks.load import PATIENCE, cpu_time, order, session_id

FIRST = session_id(0)


def _all_open(client, ids):
    """Whether each session has its answer's part open, so that only deltas are still to come."""
    transcripts = (client.loaded_messages(each) for each in ids)
    return all(each and each[-1].role == "assistant" and each[-1].parts for each in transcripts)


def _all_working(client, ids):
    return all(client.sessions[each].working for each in ids) and _all_open(client, ids)


def _verify(client, texts):
    held = [client.loaded_messages(session_id(number))[-1].text for number in range(len(texts))]
    assert held == texts, "the mirror does not hold the text that was sent"
    assert (client.connection.state, client.connection.resyncs) == ("live", 1), client.connection


def _transport(fast):
    return import_module("httpx_aiohttp").HttpxAiohttpClient if fast else None


@contextmanager
def watching(url, sessions, fast=False):
    """A client that has loaded and follows so many running sessions, and their turns, the marker's last."""
    ids = [session_id(number) for number in range(sessions + 1)]
    with turnsync.connect(url, transcript_budget=2**30, http_client=_transport(fast)) as client:
        for each in ids:
            client.messages(each)
        order(url, "begin", sessions=len(ids))
        client.wait_until(lambda: _all_working(client, ids), PATIENCE)
        yield client, [client.follow(each) for each in ids]


async def _awatch(client, sessions):
    ids = [session_id(number) for number in range(sessions + 1)]
    for each in ids:
        await client.messages(each)
    order(client.url, "begin", sessions=len(ids))
    await client.wait_until(lambda: _all_working(client, ids), PATIENCE)
    return [await client.follow(each) for each in ids]


@contextmanager
def flooded(client, turns, **shape):
    """Times the body and the whole flood, which starts with it."""
    order(client.url, "flood", sessions=len(turns) - 1, **shape)
    with cpu_time() as figures:
        order(client.url, "go")
        yield figures
        turns[-1].wait(PATIENCE)
    _verify(client, load.answers(sessions=len(turns) - 1, **shape))


def flood(url, sessions, fast=False, **shape):
    with watching(url, sessions, fast) as (client, turns), flooded(client, turns, **shape) as figures:
        pass
    return figures


def async_flood(url, sessions, fast=False, **shape):
    async def measure():
        async with turnsync.aconnect(url, http_client=_transport(fast)) as client:
            turns = await _awatch(client, sessions)
            order(url, "flood", sessions=sessions, **shape)
            with cpu_time() as figures:
                order(url, "go")
                await turns[-1].wait(PATIENCE)
            _verify(client, load.answers(sessions=sessions, **shape))
            return figures

    return asyncio.run(measure())


class Arrivals:
    """The delays of paced deltas, from the times that they hold."""

    def __init__(self, url, events, rate):
        self._events, self._delays, self.text = events, [], []
        order(url, "paced", events=events, rate=rate)
        self._began = time.process_time()
        order(url, "go")

    def take(self, text):
        """True once the last one is in."""
        now = time.monotonic()
        self._delays += [now - float(sent) for sent in text.split()]
        self.text.append(text)
        return len(self._delays) == self._events

    def figures(self, client=None):
        cpu, delays = time.process_time() - self._began, sorted(self._delays)
        assert len(delays) == self._events
        if client:
            _verify(client, ["".join(self.text)])
        return {"cpu": cpu, "p50": median(delays), "p99": delays[len(delays) * 99 // 100]}


def bare_latency(url, **pace):
    with httpx.Client() as http, httpx_sse.connect_sse(http, "GET", f"{url}/global/event") as source:
        frames = (event.json()["payload"] for event in source.iter_sse())
        next(frames)
        arrivals = Arrivals(url, **pace)
        for frame in frames:
            if arrivals.take(frame["properties"].get("delta", "")):
                break
    return arrivals.figures()


def _text(item):
    return item if isinstance(item, str) else getattr(item, "text", "")


def blocking_latency(url, through, fast=False, **pace):
    with watching(url, 1, fast) as (client, turns):
        source = turns[0].text_stream if through == "text_stream" else client.events()
        arrivals = Arrivals(url, **pace)
        for item in source:
            if arrivals.take(_text(item)):
                break
        return arrivals.figures(client)


def async_latency(url, through, **pace):
    async def measure():
        async with turnsync.aconnect(url) as client:
            turns = await _awatch(client, 1)
            source = turns[0].text_stream if through == "text_stream" else client.events()
            arrivals = Arrivals(url, **pace)
            async for item in source:
                if arrivals.take(_text(item)):
                    break
            return arrivals.figures(client)

    return asyncio.run(measure())


def silent(url, sessions, seconds):
    """Turns that begin one after another over two seconds, and then say nothing."""
    with turnsync.connect(url) as client:
        before = order(url, "requests")["/session/status"]
        order(url, "begin", sessions=sessions, pause=min(2, seconds) / sessions)
        time.sleep(seconds)
        assert sum(each.working for each in client.sessions.values()) == sessions
        return {"checks": order(url, "requests")["/session/status"] - before}


def idle(url, seconds):
    with turnsync.connect(url) as client, cpu_time() as figures:
        time.sleep(seconds)
        assert (client.connection.state, client.connection.resyncs) == ("live", 1)
    return figures


@contextmanager
def _kept_memory():
    figures = {}
    tracemalloc.start()
    yield figures
    gc.collect()
    figures["bytes"] = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()


def session_memory(url, known):
    turnsync.connect(url).close()  # What the first connect imports is not part of any session.
    with _kept_memory() as figures:
        client = turnsync.connect(url)
        assert [each.state for each in client.sessions.values()] == ["idle"] * known
    client.close()
    return figures


def _verify_history(messages, history, size):
    assert [each.text for each in messages[:history]] == [load.piece(at, size) for at in range(history)]


def history_memory(url, history, size):
    with turnsync.connect(url) as client, _kept_memory() as figures:
        _verify_history(client.messages(FIRST), history, size)
    return figures


def answer_memory(url, **shape):
    with watching(url, 1) as (client, turns), _kept_memory() as figures, flooded(client, turns, **shape):
        pass
    return figures


def text_stream(url, events):
    [wanted], pieces, length = load.answers(events, 1), [], 0
    with watching(url, 1) as (client, turns), flooded(client, turns, events=events) as figures:
        for piece in turns[0].text_stream:
            pieces.append(piece)
            if (length := length + len(piece)) >= len(wanted):
                break
    assert "".join(pieces) == wanted
    return figures


def updates(url, events):
    [wanted] = load.answers(events, 1)
    with watching(url, 1) as (client, turns), flooded(client, turns, events=events) as figures:
        assert wanted in turns[0].updates(0.01)
    return figures


def subscribers(url, events, count):
    """Each reads `events()` in a thread of its own. Whatever one misses, it must be told of."""
    tallies = []

    def read(source):
        deltas = dropped = 0
        for event in source:
            if type(event) is turnsync.TextDelta:
                deltas += 1
            elif type(event) is turnsync.Overflowed:
                dropped += event.dropped
            elif type(event) is turnsync.TurnEnded:
                break
        tallies.append((deltas, dropped))

    with watching(url, 50) as (client, turns):
        threads = [threading.Thread(target=read, args=[client.events()]) for _ in range(count)]
        for thread in threads:
            thread.start()
        with flooded(client, turns, events=events) as figures:
            for thread in threads:
                thread.join()
    assert len(tallies) == count
    assert all(deltas + dropped >= events for deltas, dropped in tallies)
    return figures | {"dropped": sum(dropped for _, dropped in tallies)}


def first_messages(url, history, size):
    with turnsync.connect(url) as client, cpu_time() as figures:
        messages = client.messages(FIRST)
    _verify_history(messages, history, size)
    return figures


_READS = {
    "messages": lambda client: client.messages(FIRST),
    "sessions": lambda client: list(client.sessions.values()),
    "client_html": lambda client: client._repr_html_(),
    "transcript_html": lambda client: client.messages(FIRST)._repr_html_(),
}


def reading(url, what, events):
    """The median CPU time of one read, made every 10 ms during a flood."""
    costs = []
    with watching(url, 50) as (client, turns), flooded(client, turns, events=events):
        while not (costs and turns[-1].result):
            time.sleep(0.01)
            began = time.thread_time()
            assert _READS[what](client)
            costs.append(time.thread_time() - began)
    return {"cpu": median(costs)}


def tool(url, updates, size):
    with watching(url, 1) as (client, turns):
        order(url, "tool", updates=updates, size=size)
        with cpu_time() as figures:
            order(url, "go")
            turns[-1].wait(PATIENCE)
        output = client.messages(FIRST)[-1].parts[-1].output
        assert output == (load.piece(updates - 1, 79) + "\n") * (size // 80)
    return figures


def monitor(url, events):
    with watching(url, 50) as (client, turns):
        turnsync.monitor(client).close()  # The first one imports the widgets.
        with flooded(client, turns, events=events) as figures, turnsync.monitor(client):
            turns[-1].wait(PATIENCE)
    return figures


if __name__ == "__main__":
    load.serve_probe(globals())
