"""Agenta."""

import uuid
from typing import Any

from turnsync.backends import wire
from turnsync.backends.agenta import values
from turnsync.backends.agenta.api import INTERACTIONS, STREAMS, Api
from turnsync.backends.agenta.prompts import Prompts
from turnsync.backends.agenta.watches import NO_SESSION, Watches
from turnsync.backends.base import Backend, Prompt, Reply, Settings, Sink, Snapshots
from turnsync.backends.http import Http, Refused, segment
from turnsync.backends.wire import Json
from turnsync.errors import SessionNotFound
from turnsync.models import Request, RequestKind, Session
from turnsync.store import Fetch
from turnsync.store.facts import Scope, SessionDeleted, SessionInfo, SessionsSnapshot, Traits
from turnsync.store.legs import Listing

_SESSIONS_PER_PAGE = 200
_NEWEST_SESSIONS = 50
_NEWEST_ANSWERS = 50


class Agenta(Backend):
    name = "agenta"
    # The listing says which sessions are worth a check, so none is checked merely for being recent.
    traits = Traits(Scope.SESSION, max_scopes=0, poll_every=2.0, streams_status=False)
    heartbeat = 15.0
    prompt_options = frozenset({"agent"})

    def __init__(self, http: Http, settings: Settings) -> None:
        super().__init__(http, settings)
        if http.credentials.token:
            http.authorization = f"ApiKey {http.credentials.token.removeprefix('ApiKey ')}"
        self._api = Api(http)
        self._watches = Watches(http, self.stream_timeout)
        self._prompts = Prompts(self._api)

    async def recognise(self) -> bool:
        return await self.http.probe(f"{STREAMS}?session_id={NO_SESSION}") == {"stream": None}

    async def open(self) -> None:
        if self.settings.directory:
            raise self.unsupported("mirror one directory, since its sessions have none")

    async def close(self) -> None:
        await self._prompts.close()

    async def stream(self, sink: Sink) -> None:
        self._prompts.sink = sink
        await self._watches.run(sink)

    async def fetch_sessions(self, fetch: Fetch) -> Snapshots:
        self._watches.keep(fetch.in_use)
        limit = _SESSIONS_PER_PAGE if fetch.whole else _NEWEST_SESSIONS
        windowing: Json = {"limit": limit}
        rows: list[Any] = []
        while True:
            answer, now = await self._api.query("/api/sessions", {"windowing": windowing})
            rows += (page := wire.items(answer["sessions"]))
            following = wire.table(answer.get("windowing"))
            if not (fetch.whole and len(page) >= limit and following) or following == windowing:
                break
            windowing = following
        return [
            SessionsSnapshot(wire.rows(rows, values.session_info), whole=fetch.whole or len(page) < limit),
            Listing(wire.rows(rows, values.locks), await self._asking() if fetch.whole else None, now),
        ]

    async def _asking(self) -> frozenset[str]:
        pending = await self._api.interactions(actionable_only=True)
        newest = {"query": {"status": "responded"}, "windowing": {"limit": _NEWEST_ANSWERS}}
        answered = wire.items((await self._api.query(INTERACTIONS, newest))[0]["interactions"])
        return frozenset(wire.rows([*pending, *answered], lambda row: wire.name(row["session_id"])))

    async def fetch_session(self, fetch: Fetch) -> Snapshots:
        return [values.session_info(await self._api.row(fetch.key))]

    async def fetch_status(self, fetch: Fetch) -> Snapshots:
        try:
            row, ledger = await self._api.read_shared(fetch.key)
        except SessionNotFound:
            return [SessionDeleted(fetch.key)]
        self._prompts.label(ledger)
        return [values.session_info(row), ledger]

    async def fetch_transcript(self, fetch: Fetch) -> Snapshots:
        self._watches.add(fetch.key)
        return await self.fetch_status(fetch)

    async def create_session(self, title: str | None, directory: str | None) -> SessionInfo:
        if directory:
            raise self.unsupported("choose a session's directory")
        # Naming a session that does not exist creates it.
        params, body = {"session_id": uuid.uuid4().hex}, {"name": (title or "").strip() or None}
        answer, _ = await self.http.exchange("PUT", f"{STREAMS}header", params=params, body=body)
        return values.session_info(answer["stream"], fresh=True)

    async def send(self, session: Session, prompt: Prompt) -> None:
        self._watches.add(session.id)
        await self._prompts.send(session.id, prompt)

    async def holds(self, session: Session, prompt: Prompt) -> bool:
        return await self._prompts.has_begun(session.id, prompt)

    async def abort(self, session: Session) -> None:
        await self.http.post(STREAMS, {"session_id": session.id})
        # A cancel leaves approvals pending, and an answer to one would resume the turn.
        for row in await self._api.interactions(session_id=session.id, actionable_only=True):
            withdrawal = {"session_id": session.id, "token": row["token"], "status": "cancelled"}
            await self._settle("transition", withdrawal)

    async def reply(self, session: Session, request: Request, reply: Reply) -> bool:
        if request.kind is not RequestKind.PERMISSION:
            raise self.unsupported("answer anything but approvals, so use Agenta's own app or abort()")
        if reply.always:
            raise self.unsupported("approve for always")
        if reply.message:
            raise self.unsupported("pass a message with a rejection, since a warm agent never gets it")
        return await self._settle(f"{segment(request.id)}/respond", {"answer": {"approved": reply.approved}})

    async def _settle(self, path: str, body: Json) -> bool:
        """False if the interaction is no longer pending."""
        try:
            await self.http.post(f"{INTERACTIONS}/{path}", body)
        except Refused as error:
            if error.status not in (404, 409):
                raise
            return False
        return True

    async def delete_session(self, session: Session) -> None:
        # Deleting leaves the sandbox running, so it is killed first.
        for path in (STREAMS, "/api/sessions/"):
            await self.http.delete(path, {"session_id": session.id})

    def forget(self, session_id: str) -> None:
        self._prompts.forget(session_id)
        self._watches.remove(session_id)
