"""The behaviour that the benchmarks' figures rest on."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager

import httpx
import pytest

import turnsync
from tests.stores import SID, Scene, delta, part, prompt, step
from turnsync import TextPart, ToolPart
from turnsync.backends.address import parse_address
from turnsync.backends.http import Http
from turnsync.backends.sse import read_stream
from turnsync.store import facts


@asynccontextmanager
async def reading(chunks, sink):
    """A task that reads these chunks as an event stream. Its facts are the frames' values."""
    transport = httpx.MockTransport(
        lambda _: httpx.Response(200, headers={"content-type": "text/event-stream"}, content=chunks)
    )
    address = parse_address("http://127.0.0.1", None, None, None, None)
    async with httpx.AsyncClient(transport=transport) as client:
        http = Http(client, address.roots[0], address.credentials)
        yield asyncio.create_task(read_stream(http, "/event", lambda value, _: [value], sink, 30))
    assert asyncio.all_tasks() == {asyncio.current_task()}


def frame(number):
    return b"data: %d\n\n" % number


def test_frames_that_are_already_here_go_together_and_none_waits_for_the_next():
    async def main():
        delivered, batches = asyncio.Event(), []

        async def chunks():
            for number in range(3):
                yield frame(number)
            await delivered.wait()
            yield frame(3)

        async with reading(chunks(), lambda news: (batches.append(news), delivered.set())) as task:
            await task
        return batches

    assert asyncio.run(main()) == [[0, 1, 2], [3]]


def test_frames_before_a_break_are_delivered_and_the_break_is_reported():
    async def chunks():
        yield frame(1)
        raise httpx.ReadError("cut")

    async def main():
        async with reading(chunks(), delivered.extend) as task:
            with pytest.raises(turnsync.ConnectError, match="cut"):
                await task

    delivered = []
    asyncio.run(main())
    assert delivered == [1]


def test_a_stream_that_never_pauses_is_delivered_in_order_and_can_be_cancelled():
    async def main():
        enough = asyncio.Event()

        async def chunks():
            for number in range(100_000):
                yield frame(number)

        def sink(news):
            delivered.extend(news)
            if len(delivered) > 1000:
                enough.set()

        async with reading(chunks(), sink) as task:
            await enough.wait()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

    delivered = []
    asyncio.run(main())
    assert delivered == list(range(len(delivered)))
    assert len(delivered) < 5000


def test_the_network_libraries_load_on_first_use():
    program = (
        "import sys, turnsync; turnsync.Store; print({'asyncio', 'httpx'} & set(sys.modules)); "
        "turnsync.connect; print('httpx' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["set()", "True"]


def test_every_public_name_is_listed_and_loads():
    assert all(name in dir(turnsync) and getattr(turnsync, name) for name in turnsync.__all__)
    with pytest.raises(AttributeError, match="conect"):
        turnsync.conect  # noqa: B018


def test_a_transcripts_running_size_equals_that_of_the_same_one_loaded_cold():
    live, cold = Scene(), Scene()
    live.load(prompt())
    live.says("busy")
    live.feed(step(), part(TextPart("p1", done=False)), delta("x" * 900), part(TextPart("p2", "y" * 700)))
    live.feed(*(part(ToolPart("t1", "bash", output="z" * size)) for size in (5000, 10)))
    live.feed(prompt("u2", "w" * 3000), facts.MessageRemoved(SID, "u2"), facts.PartRemoved(SID, "a1", "p2"))
    cold.load(prompt(), step("a1", TextPart("p1", "x" * 900), ToolPart("t1", "bash", output="z" * 10)))
    sizes = [scene.store.mirror.records[SID].log.size for scene in (live, cold)]
    assert 900 < sizes[0] == sizes[1] < 3000


def test_a_transcript_that_is_merely_fetched_again_does_not_push_out_one_that_was_read_later():
    scene = Scene(transcript_budget=25_000)

    def answer_fetches():
        scene.settle()
        scene.serve(lambda fetch: [facts.TranscriptSnapshot(fetch.key, [prompt(text="x" * 10_000)])])

    def load(name):
        scene.feed(facts.SessionInfo(name, fresh=True))
        scene.store.load(name)
        answer_fetches()

    load("first")
    load("second")
    scene.feed(facts.Outdated("first"))
    answer_fetches()
    load("third")
    assert [name for name in ("first", "second", "third") if scene.store.messages(name)] == [
        "second",
        "third",
    ]
