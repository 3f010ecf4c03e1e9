"""Agenta's REST calls that more than one job needs."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from turnsync.backends import wire
from turnsync.backends.agenta import values
from turnsync.backends.http import Http, Refused
from turnsync.backends.wire import Json
from turnsync.errors import SessionNotFound
from turnsync.store.legs import Ledger

STREAMS = "/api/sessions/streams/"
INTERACTIONS = "/api/sessions/interactions"
_PARALLEL_READINGS = 8


class Api:
    def __init__(self, http: Http) -> None:
        self.http = http
        self._slots = asyncio.Semaphore(_PARALLEL_READINGS)
        self._about_to_read: dict[str, asyncio.Task[tuple[Json, Ledger]]] = {}

    async def query(self, path: str, body: Json) -> tuple[Any, datetime]:
        """The answer, and the server's time: its rows' ages must not depend on our own clock."""
        answer, headers = await self.http.exchange("POST", f"{path}/query", body=body, changes_state=False)
        with suppress(ValueError, OverflowError):
            return answer, parsedate_to_datetime(headers.get("date", "")).replace(tzinfo=UTC)
        return answer, datetime.now(UTC)

    async def interactions(self, **matching: object) -> list[Json]:
        answer, _ = await self.query(INTERACTIONS, {"query": matching})
        return wire.items(answer["interactions"])

    async def row(self, session_id: str) -> Json:
        row = None
        try:
            row = (await self.http.get(STREAMS, {"session_id": session_id}))["stream"]
        except Refused as error:
            if error.status != 400:  # Not a possible id.
                raise
        if row is None:
            raise SessionNotFound(f"The server has no session {session_id!r}. See client.sessions.")
        return wire.table(row)

    async def read_shared(self, session_id: str) -> tuple[Json, Ledger]:
        """Like `read`, but all who ask before the reading has begun get the same one."""
        if session_id not in self._about_to_read:
            self._about_to_read[session_id] = asyncio.create_task(self._read_in_turn(session_id))
        return await self._about_to_read[session_id]

    async def _read_in_turn(self, session_id: str) -> tuple[Json, Ledger]:
        async with self._slots:
            del self._about_to_read[session_id]
            return await self.read(session_id)

    async def read(self, session_id: str) -> tuple[Json, Ledger]:
        """The session's row and its ledger."""
        # In the order in which they are written, so that a run's end is never seen without its cause.
        row = await self.row(session_id)
        interactions = await self.interactions(session_id=session_id)
        answer, now = await self.query("/api/sessions/records", {"session_id": session_id})
        records = wire.items(answer["records"])
        gates = values.gates(interactions, records, now)
        return row, Ledger(values.locks(row), values.legs(records), gates, now)
