"""Agenta's watch streams, one for each session in use. Their frames only say that something changed."""

import asyncio
from collections.abc import Sequence
from typing import Any

from httpx_sse import ServerSentEvent

from turnsync.backends.base import Sink, unknown
from turnsync.backends.http import Http
from turnsync.backends.sse import read_stream
from turnsync.store.facts import Fact, Greeted, Outdated

MOST_WATCHES = 16
NO_SESSION = "turnsync-link"
"""Watching it shows the link's health, and needs no more rights than watching a session does."""
_HINTS = ("ready", "records-changed", "lifecycle", "interaction")


class Watches:
    """They make one connection between them: when one ends, all do."""

    def __init__(self, http: Http, timeout: float) -> None:
        self._http = http
        self._timeout = timeout
        self._wanted: list[str] = []
        self._changed = asyncio.Event()

    def keep(self, session_ids: Sequence[str]) -> None:
        """Watch the first of these, and no others."""
        self._wanted = list(session_ids[:MOST_WATCHES])
        self._changed.set()

    def add(self, session_id: str) -> None:
        """Watch one more, if there is room."""
        if session_id not in self._wanted:
            self.keep([*self._wanted, session_id])

    def remove(self, session_id: str) -> None:
        if session_id in self._wanted:
            self.keep([each for each in self._wanted if each != session_id])

    async def run(self, sink: Sink) -> None:
        tasks: dict[str, asyncio.Task[None]] = {}
        dropped: set[asyncio.Task[None]] = set()

        def drop(task: asyncio.Task[None]) -> None:
            dropped.add(task)
            task.add_done_callback(dropped.discard)
            task.cancel()

        try:
            while not (ended := [task for task in tasks.values() if task.done()]):
                self._changed.clear()
                wanted = {NO_SESSION, *self._wanted}
                for session_id in tasks.keys() - wanted:
                    drop(tasks.pop(session_id))
                for session_id in wanted - tasks.keys():
                    tasks[session_id] = asyncio.create_task(self._watch(session_id, sink))
                    tasks[session_id].add_done_callback(lambda _: self._changed.set())
                await self._changed.wait()
            ended[0].result()
        finally:
            for task in tasks.values():
                task.cancel()
            await asyncio.gather(*tasks.values(), *dropped, return_exceptions=True)

    async def _watch(self, session_id: str, sink: Sink) -> None:
        def decode(data: Any, event: ServerSentEvent) -> Sequence[Fact]:
            if event.event not in _HINTS:
                return [unknown(event.event, data)]
            if session_id != NO_SESSION:
                return [Outdated(session_id)]
            return [Greeted()] if event.event == "ready" else []

        path, params = "/api/sessions/streams/watch", {"session_id": session_id}
        await read_stream(self._http, path, decode, sink, self._timeout, params)
