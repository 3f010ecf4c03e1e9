"""A real backend without a network. It is handed frames as text, and its fetches read `answers`."""

import asyncio
import re
from collections import deque
from contextlib import suppress

import httpx

from turnsync.backends import agenta, hermes, openclaw, opencode1, opencode2, pi_web, wire
from turnsync.backends.address import Credentials
from turnsync.backends.agenta import frames as agenta_frames
from turnsync.backends.base import Settings, unreadable
from turnsync.backends.hermes.channel import Channel
from turnsync.backends.hermes.connection import _Packet
from turnsync.backends.http import Http, Refused
from turnsync.backends.sse import FrameReader

_ID_IN_PATH = re.compile(r"(?<=/session/)(?!(status|active|lifecycle)$)[^/]+")
_DATE = {"date": "Sat, 02 Jan 2027 07:00:00 GMT"}


class Deck:
    kind: type

    def __init__(self, session_id):
        self.session_id = session_id
        self.answers = {}
        """JSON text by route, which is the last word of a path."""
        self.asked = deque(maxlen=10)
        self.sink = None
        self._client = httpx.AsyncClient(transport=httpx.MockTransport(self._respond), trust_env=False)
        self.backend = self.kind(Http(self._client, "http://127.0.0.1", Credentials()), Settings())

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exception):
        await self._client.aclose()

    def _respond(self, request):
        self.asked.append(request.url)
        path = _ID_IN_PATH.sub("*", request.url.raw_path.decode().partition("?")[0])
        answer = self.answers.get(path.removesuffix("/query").rstrip("/").rpartition("/")[2])
        return httpx.Response(200, text=answer, headers=_DATE) if answer else httpx.Response(404)

    async def play(self, text):
        try:
            facts = self.decode(wire.parse(text))
        except wire.MALFORMED as error:
            facts = [unreadable(error)]
        self.sink(facts)


class Opencode1(Deck):
    kind = opencode1.Opencode1

    async def __aenter__(self):
        self._reader = FrameReader(self.backend.frames.decode)
        return self

    async def play(self, text):
        self.sink(self._reader.feed(f"data: {text}\n\n".encode()))


class Opencode2(Opencode1):
    kind = opencode2.Opencode2


class OpenClaw(Deck):
    kind = openclaw.OpenClaw

    async def __aenter__(self):
        self.decode, self.backend.calls.ask = self.backend._decode, self._ask
        return self

    async def _ask(self, method, **params):
        if method not in self.answers:
            raise Refused("not on the tape", 400)
        return wire.parse(self.answers[method])


class PiWeb(Deck):
    kind = pi_web.PiWeb

    def decode(self, frame):
        return self.backend._cursor.decode(frame)


class Hermes(Deck):
    """It stands in for the channel's connection."""

    kind = hermes.Hermes

    async def __aenter__(self):
        backend, self._inbox = self.backend, asyncio.Queue()
        backend._channel = Channel(self, lambda facts: self.sink(facts), backend._sent, backend._strikes, {})
        self._reading = asyncio.create_task(backend._channel.read())
        return self

    async def __aexit__(self, *exception):
        self._reading.cancel()
        with suppress(asyncio.CancelledError):
            await self._reading
        await super().__aexit__()

    async def play(self, text):
        self._inbox.put_nowait(_Packet(encoded_packet=f"2/chat-run,{text}").data)
        await asyncio.sleep(0)

    async def receive(self):
        event, data, *_ = *await self._inbox.get(), None
        if isinstance(data, Exception):
            raise data
        return event, data

    async def emit(self, event, data):
        if event in self.answers:
            await self.play(self.answers[event])


class Agenta(Deck):
    """Its frames are those of the reply to our own prompt."""

    kind = agenta.Agenta
    _reply = None

    async def play(self, text):
        async def chunks():
            yield text.encode() + b"\n"

        if self._reply is None or self._reply._session_id != self.session_id:
            self._reply = agenta_frames.Frames(self.session_id, "turn")
            self.sink(self._reply.opening("prompt", "Go"))
        facts = []
        with suppress(*wire.MALFORMED):  # The rest of such a reply comes from the records.
            facts = [
                fact async for each in agenta_frames.events(chunks()) for fact in self._reply.decode(each)
            ]
        self.sink(facts)


DECKS = {deck.kind.name: deck for deck in (Opencode1, Opencode2, OpenClaw, Hermes, Agenta, PiWeb)}
