"""Reads a server-sent event stream of JSON frames."""

import asyncio
import codecs
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any

from httpx_sse import ServerSentEvent
from httpx_sse._decoders import SSEDecoder, SSELineDecoder

from turnsync.backends import wire
from turnsync.backends.base import FrameTooLarge, Sink, unreadable
from turnsync.backends.http import Http
from turnsync.store.facts import Fact

Decode = Callable[[Any, ServerSentEvent], Sequence[Fact]]
_LONGEST_BURST = 256


class FrameReader:
    """Bytes in, facts out. It drives httpx-sse's decoders itself, to cap the bytes in front of them."""

    def __init__(self, decode: Decode) -> None:
        self._decode = decode
        self._text = codecs.getincrementaldecoder("utf-8-sig")("replace").decode
        self._lines = SSELineDecoder().decode
        self._event = SSEDecoder().decode
        self._unframed = 0

    def feed(self, chunk: bytes) -> list[Fact]:
        if self._unframed > wire.MAX_EVENT_BYTES:
            raise FrameTooLarge
        self._unframed += len(chunk)
        facts: list[Fact] = []
        for line in self._lines(self._text(chunk)):
            event = self._event(line)
            if line:
                continue
            self._unframed = 0
            if event and (data := event.data):
                if len(data) > wire.MAX_EVENT_BYTES:
                    raise FrameTooLarge
                try:
                    facts += self._decode(wire.parse(data), event)
                except wire.MALFORMED as error:
                    facts.append(unreadable(error))
        return facts


async def read_stream(
    http: Http,
    path: str,
    decode: Decode,
    sink: Sink,
    timeout: float,
    params: Mapping[str, Any] | None = None,
    headers: Mapping[str, str] | None = None,
) -> None:
    """Feed `sink` until the stream ends. `timeout` is the watchdog, and it sees comment heartbeats too."""
    headers = {"Accept": "text/event-stream", "Accept-Encoding": "identity", **(headers or {})}
    async with http.open("GET", path, params=params, headers=headers, read_timeout=timeout) as response:
        if "text/event-stream" not in response.headers.get("content-type", ""):
            raise http.wrong_kind("GET", path, response, "an event stream")
        feed = FrameReader(decode).feed

        def take(data: bytes) -> None:
            if facts := feed(data):
                sink(facts)

        await _read_in_bursts(response.aiter_bytes(), take)


async def _read_in_bursts(chunks: AsyncIterator[bytes], take: Callable[[bytes], None]) -> None:
    """Join the chunks that are already here, and never wait for more.

    Servers send a chunk for each event. A reader that is behind would otherwise pay for the lock and for
    waking everyone once per event, and fall further behind.
    """
    burst: list[bytes] = []
    arrived = asyncio.Event()

    async def collect() -> None:
        async for chunk in chunks:
            if not burst:
                arrived.set()
            burst.append(chunk)
            if len(burst) >= _LONGEST_BURST:
                await asyncio.sleep(0)

    collector = asyncio.create_task(collect())
    collector.add_done_callback(lambda _: arrived.set())
    try:
        while burst or not collector.done():
            await arrived.wait()
            arrived.clear()
            data = b"".join(burst)
            burst.clear()
            take(data)
        collector.result()
    finally:
        collector.cancel()
        await asyncio.gather(collector, return_exceptions=True)
