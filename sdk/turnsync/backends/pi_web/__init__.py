"""pi-web (ashwin-pc/pi-web). Experimental: written from its source, and never run against it.

It targets 0.6.1 at 6b5d37500b3b. It also speaks the wire of the releases that say idle during a Retry,
which have no tickets or lifecycle list, and other names for agent events and dialogs.
"""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from typing import Any

from turnsync.backends import wire
from turnsync.backends.base import (
    Backend,
    FrameTooLarge,
    Prompt,
    Reply,
    Settings,
    Sink,
    Snapshots,
    split_model,
)
from turnsync.backends.http import Http, NoEffect, Refused
from turnsync.backends.pi_web import values
from turnsync.backends.pi_web.cursor import Cursor
from turnsync.backends.pi_web.frames import Frames
from turnsync.backends.wire import Json
from turnsync.errors import AuthError, SessionBusy, SessionNotFound
from turnsync.extras import needs_extra
from turnsync.models import Request, RequestKind, Session
from turnsync.store import Fetch
from turnsync.store.facts import (
    RequestsSnapshot,
    SessionInfo,
    SessionsSnapshot,
    StatusSnapshot,
    Traits,
    TranscriptSnapshot,
)

# Without it the server does not echo a prompt's id. On a GET it would open a browser login.
_CLIENT = {"x-pi-web-client-id": "turnsync"}
_DIALOG_LEASE = "extension-interaction:"
_MOST_DIRECTORIES = 50


class PiWeb(Backend):
    name = "pi-web"
    heartbeat = 30.0
    traits = Traits(echoes_prompt_id=False, retries_in_place=True)
    prompt_options = frozenset({"model", "steer"})

    def __init__(self, http: Http, settings: Settings) -> None:
        super().__init__(http, settings)
        if http.credentials.token:
            http.authorization = f"Bearer {http.credentials.token}"
        self._frames = Frames()
        self._cursor = Cursor(self._frames)
        self._directories = dict.fromkeys(filter(None, [settings.directory]))
        self._unlisted: set[str] = set()
        """A session is listed only once its first answer is stored."""
        self._working: set[str] = set()

    async def recognise(self) -> bool:
        if not {"tokenRequired", "sessionId", "runtime"} <= (await self.http.probe("/api/state")).keys():
            return False
        system = wire.table((await self.http.probe("/api/system-info")).get("system"))
        self.version = wire.text(wire.table(system.get("piWeb")).get("version")) or None
        return True

    async def open(self) -> None:
        with needs_extra("pi-web", "The pi-web backend"):
            import_module("turnsync.backends.websocket")

    async def stream(self, sink: Sink) -> None:
        from turnsync.backends.websocket import open_socket

        ticket = await self._if_offered("POST", "/api/ws-ticket", changes_state=False)
        params = {"lastSeq": self._cursor.connecting()} | ({"ticket": ticket["ticket"]} if ticket else {})
        try:
            async with open_socket(self.http, "/ws", self.stream_timeout, params, ping=True) as socket:
                await socket.read(self._cursor.decode, sink)
        except FrameTooLarge:
            self._cursor.forget()
            raise
        except AuthError:
            if not ticket:
                raise
            # Tickets die with a restart. If the token is bad too, asking for the next one will show it.
            raise NoEffect(f"{self.http.root} refused the socket's ticket.") from None

    async def _if_offered(self, method: str, path: str, **options: Any) -> Any:
        """None on a 404."""
        try:
            return (await self.http.exchange(method, path, **options))[0]
        except Refused as error:
            if error.status != 404:
                raise
        return None

    async def _call(self, method: str, path: str, session_id: str, **fields: Any) -> Any:
        """A request about one session."""
        try:
            # Without an id, the server would act on whichever session it calls current.
            if session_id:
                fields["sessionId"] = session_id
                if method == "GET":
                    return await self.http.get(path, fields)
                async with self.http.open(method, path, body=fields, headers=_CLIENT) as response:
                    return await response.aread()
        except Refused as error:
            if error.status == 409 and "Wait for" in str(error):
                raise SessionBusy(f"Session {session_id!r} is working. Wait for it, or abort it.") from None
            if error.status != 404 or "Session not found" not in str(error):
                raise
        self._unlisted.discard(session_id)
        raise SessionNotFound(f"The server has no session {session_id!r}.")

    async def _states(self, session_ids: Iterable[str]) -> list[Json]:
        async def state(session_id: str) -> Any:
            with suppress(SessionNotFound):
                return await self._call("GET", "/api/state", session_id)
            return None

        return list(filter(None, await asyncio.gather(*map(state, session_ids))))

    async def _listed(self) -> dict[str, Json]:
        # The list covers the directories that the server has used since it started, and those we name.
        answer = await self.http.get("/api/sessions", {"cwd": list(self._directories)[:_MOST_DIRECTORIES]})
        rows = dict(wire.rows(wire.items(answer["sessions"]), lambda row: (wire.name(row["id"]), row)))
        self._directories |= dict.fromkeys(filter(None, (wire.text(row.get("cwd")) for row in rows.values())))
        self._unlisted -= rows.keys()
        return rows

    async def _loaded(self) -> dict[str, Json] | None:
        """The sessions in the server's memory. Asking for the state of any other would load it."""
        answer = await self._if_offered("GET", "/api/session/lifecycle")
        return answer and {wire.name(row["sessionId"]): row for row in answer["liveSessions"]}

    async def fetch_sessions(self, fetch: Fetch) -> Snapshots:
        rows = await self._listed()
        found = wire.rows(rows.values(), values.listed_session)
        if fetch.whole:
            unlisted = (await self._loaded() or {}).keys() - rows.keys()
            found += wire.rows(await self._states(unlisted), values.session_state)
        return [SessionsSnapshot(found, whole=fetch.whole)]

    async def fetch_session(self, fetch: Fetch) -> Snapshots:
        self._unlisted.add(fetch.key)
        return [values.session_state(await self._call("GET", "/api/state", fetch.key))]

    async def fetch_status(self, fetch: Fetch) -> Snapshots:
        if (loaded := await self._loaded()) is None:
            rows = await self._listed()
            # The list hides a Retry, but the session's own state does not.
            to_ask = self._unlisted | self._working | self._frames.unreported()
            to_ask |= {key for key, row in rows.items() if fetch.reconcile and row["runtime"]["loaded"]}
        else:
            signs = ("isStreaming", "isCompacting", "workLeases")
            rows, to_ask = {}, {key for key, row in loaded.items() if any(map(row.get, signs))}
        rows |= {state["sessionId"]: state for state in await self._states(to_ask)}
        running = {key: work for key, row in rows.items() if (work := values.running(row))}
        self._working = (self._working - to_ask) | running.keys()
        return [StatusSnapshot("", running)]

    async def fetch_requests(self, fetch: Fetch) -> Snapshots:
        """No call lists dialogs, but each open one holds a lease, so those we know can be counted off."""
        waiting = [session for session in fetch.working if session.requests]
        loaded = await self._loaded() if waiting else None
        live: list[Request] = []
        for session in waiting:
            dialogs = [request for request in session.requests if not values.has_expired(request)]
            if loaded is not None:
                leases = loaded.get(session.id, {}).get("leases", ())
                held = sum(lease["label"].startswith(_DIALOG_LEASE) for lease in leases)
                dialogs = dialogs[::-1][:held]
            live += dialogs
        return [RequestsSnapshot("", live)]

    async def fetch_transcript(self, fetch: Fetch) -> Snapshots:
        rows = wire.items((await self._call("GET", "/api/messages", fetch.key))["messages"])
        messages = values.stored_messages(fetch.key, rows)
        # The answer leaves out what was compacted, which may include the prompt of the running turn.
        compacted = bool(messages) and messages[0].message.summary
        return [TranscriptSnapshot(fetch.key, messages, whole=fetch.whole or not compacted)]

    async def create_session(self, title: str | None, directory: str | None) -> SessionInfo:
        state = await self.http.post("/api/sessions/new", {"cwd": directory} if directory else {})
        info = values.session_state(state, fresh=True)
        self._unlisted.add(info.session_id)
        if title:
            await self._call("POST", "/api/session/name", info.session_id, name=title)
            info.title = title.strip()
        return info

    async def delete_session(self, session: Session) -> None:
        await self._call("POST", "/api/sessions/delete", session.id)

    def forget(self, session_id: str) -> None:
        self._unlisted.discard(session_id)
        self._working.discard(session_id)
        self._frames.forget_session(session_id)

    def check(self, prompt: Prompt) -> None:
        if prompt.model:
            split_model(prompt.model)

    async def send(self, session: Session, prompt: Prompt) -> None:
        if prompt.continuation:
            await self._call("POST", "/api/session/retry", session.id)
            self._working.add(session.id)
            return
        if prompt.steer and not self._frames.can_steer(session.id):
            raise SessionBusy(f"pi-web cannot steer the Retry in session {session.id!r}. Queue the prompt.")
        if prompt.model:
            provider, name = split_model(prompt.model)
            await self._call("POST", "/api/model", session.id, provider=provider, id=name)
        self._frames.sent[session.id] = prompt.id
        mode = "steer" if prompt.steer else "followUp"
        await self._call(
            "POST", "/api/prompt", session.id, message=prompt.text, mode=mode, clientMessageId=prompt.id
        )

    async def holds(self, session: Session, prompt: Prompt) -> bool:
        state = await self._call("GET", "/api/state", session.id)
        queue = wire.table(state.get("queue"))
        # It runs without streaming during a Retry, and while it gets a prompt ready.
        if values.running(state) and not (prompt.steer or state["runtime"]["isStreaming"]):
            return True
        return any(prompt.text.strip() in wire.texts(queued) for queued in queue.values())

    async def abort(self, session: Session) -> None:
        await self._call("POST", "/api/abort", session.id)

    async def reply(self, session: Session, request: Request, reply: Reply) -> bool:
        if reply.always or reply.message:
            raise self.unsupported("remember an approval, or give a reason for a rejection")
        body: dict[str, Any] = {"id": request.id}
        if request.kind is RequestKind.PERMISSION:
            body["confirmed"] = reply.approved
        else:
            body |= {"value": "\n".join(reply.answers[0])} if reply.approved else {"cancelled": True}
        return await self._if_offered("POST", self._frames.reply_path, body=body) is not None
