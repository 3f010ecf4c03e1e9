"""Questions and answers over one connection. The server acknowledges nothing, so an answer is an event."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from math import inf
from typing import TYPE_CHECKING, Any

from turnsync.backends import wire
from turnsync.backends.base import FrameTooLarge, Sink, unknown, unreadable
from turnsync.backends.hermes.feed import Feed, Sent
from turnsync.backends.http import NoEffect
from turnsync.backends.wire import Json
from turnsync.errors import ConnectError
from turnsync.store.facts import Fact

if TYPE_CHECKING:
    from turnsync.backends.hermes.connection import Connection

Wanted = Callable[[str, Json], object]
log = logging.getLogger("turnsync")
_SNAPSHOT_TIMEOUT = 10.0
_COMMAND_TIMEOUT = 30.0
_STRIKES = 2
# Each takes one of the 16 places in the agent's queue, and turns fail while that is full.
_PARALLEL_RESUMES = 2
_COLD_START = 10.0
_WARM_START = 1.0


class Channel:
    """`sent`, `strikes` and `starts` outlive it.

    A strike is a frame too large that came during a session's resume. `starts` has the times since which
    runs are thought to be starting.
    """

    def __init__(
        self,
        connection: "Connection",
        sink: Sink,
        sent: dict[str, Sent],
        strikes: Counter[str],
        starts: dict[str, float],
    ) -> None:
        self.sink = sink
        self._connection = connection
        self._sent = sent
        self._strikes = strikes
        self._starts = starts
        self._feeds: dict[str, Feed] = {}
        self._waiting: dict[str, dict[asyncio.Future[Json | None], Wanted]] = {}
        self._resuming: set[str] = set()
        self._slots = asyncio.Semaphore(_PARALLEL_RESUMES)
        self._one_suspect = asyncio.Lock()
        self._closed = False

    def feed(self, session_id: str) -> Feed:
        if session_id not in self._feeds:
            self._feeds[session_id] = Feed(session_id, self._sent)
        return self._feeds[session_id]

    def forget(self, session_id: str) -> None:
        self._feeds.pop(session_id, None)

    async def read(self) -> None:
        """Feed the sink until the connection ends, which always raises."""
        try:
            while True:
                try:
                    facts = self._decode(*await self._connection.receive())
                except wire.MALFORMED as error:
                    for feed in self._feeds.values():
                        feed.turn, feed.resumed = None, False
                    facts = [unreadable(error)]
                if facts:
                    self.sink(facts)
        except FrameTooLarge:
            self._strikes.update(self._resuming)
            for session_id in self._resuming:
                if self._strikes[session_id] == _STRIKES:
                    log.warning(
                        "The snapshot of session %r is too large, so its state stays unknown.", session_id
                    )
            raise
        finally:
            self._closed = True
            for session_id in self._waiting:
                self._wake(session_id, None, lambda _: True)

    def _decode(self, event: str, payload: object) -> list[Fact]:
        data = wire.table(payload)
        if "session_id" not in data:
            if event.startswith(("message.", "tool.", "resumed")):
                raise KeyError("session_id")
            return [unknown(event, data)]
        feed = self.feed(wire.name(data["session_id"]))
        # Later releases refuse a resume with `run.failed`.
        is_refusal = event == "run.failed" and not (feed.resumed or feed.working or data.get("run_id"))
        if event == "resumed" or is_refusal:
            self._resuming.discard(feed.session_id)
            self._strikes.pop(feed.session_id, None)
        facts = [] if is_refusal else feed.decode(event, data)
        if feed.starting or feed.sending:
            self._starts.setdefault(feed.session_id, time.monotonic())
        else:
            self._starts.pop(feed.session_id, None)
        self._wake(feed.session_id, data, lambda wanted: wanted("refused" if is_refusal else event, data))
        return facts

    def _wake(self, session_id: str, answer: Json | None, chosen: Callable[[Wanted], object]) -> None:
        for future, wanted in self._waiting.get(session_id, {}).items():
            if not future.done() and chosen(wanted):
                future.set_result(answer)

    async def emit(self, session_id: str, event: str, **fields: object) -> None:
        if self._closed:
            raise NoEffect("The connection to the server is down.")
        await self._connection.emit(event, {"session_id": session_id, **fields})

    async def ask(
        self,
        session_id: str,
        event: str | None,
        wanted: Wanted,
        timeout: float = _COMMAND_TIMEOUT,
        **fields: object,
    ) -> Json:
        """Emit `event`, if any, and return the session's next event that is `wanted`."""
        answer: asyncio.Future[Json | None] = asyncio.get_running_loop().create_future()
        waiting = self._waiting.setdefault(session_id, {})
        waiting[answer] = wanted
        try:
            if event:
                await self.emit(session_id, event, **fields)
            if not self._closed:
                await asyncio.wait([answer], timeout=timeout)
        finally:
            del waiting[answer]
            if not waiting:
                del self._waiting[session_id]
        data = answer.result() if answer.done() else None
        if data is None:
            cause = (
                "The connection closed before the server answered"
                if self._closed
                else "No answer came in time"
            )
            raise ConnectError(f"{cause}. Check that the server is running.")
        return data

    async def run(self, session_id: str, **fields: Any) -> None:
        """Send a prompt, and return at the first sign that the server has it."""
        while session_id in self._resuming:  # See `_let_start`.
            await self.resume(session_id)
        feed = self.feed(session_id)
        feed.sending, self._starts[session_id] = True, time.monotonic()
        try:
            await self.ask(session_id, "run", lambda *_: not feed.sending, **fields)
        finally:
            feed.sending = False

    def suspect_start(self, session_id: str) -> None:
        if not self._hears(session_id):
            self._starts[session_id] = time.monotonic()

    def _hears(self, session_id: str) -> bool:
        return session_id in self._feeds and self._feeds[session_id].resumed

    async def _let_start(self, session_id: str) -> None:
        """A resume that meets a run just as it starts makes the server adopt it again, and lose its text."""
        longest = _COLD_START if self._hears(session_id) else _WARM_START
        if (left := self._starts.get(session_id, -inf) + longest - time.monotonic()) > 0:
            with suppress(ConnectError):
                await self.ask(session_id, None, lambda *_: session_id not in self._starts, left)

    async def resume(self, session_id: str) -> Json | None:
        """Subscribe, and bring the session's feed up to date. None if the server's snapshot cannot be had."""
        await self._let_start(session_id)
        # A frame that is too large does not say whose it is, so suspects go one at a time.
        async with self._one_suspect if self._strikes[session_id] else nullcontext(), self._slots:
            await self._let_start(session_id)  # One may have begun during the wait for a slot.
            if self._strikes[session_id] >= _STRIKES:
                return None
            event = None if session_id in self._resuming else "resume"
            self._resuming.add(session_id)
            try:
                data = await self.ask(
                    session_id, event, lambda name, _: name in ("resumed", "refused"), _SNAPSHOT_TIMEOUT
                )
            except ConnectError as error:
                raise NoEffect(str(error)) from None
            finally:
                if session_id not in self._waiting:
                    self._resuming.discard(session_id)
        return data if "messages" in data else None

    async def subscribed(self, session_id: str) -> Feed:
        if not self.feed(session_id).resumed:
            await self.resume(session_id)
        return self.feed(session_id)
