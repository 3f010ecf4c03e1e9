"""The OpenClaw Gateway. A session's id is its session key."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any

from turnsync.backends import wire
from turnsync.backends.base import Backend, Prompt, Reply, Settings, Sink, Snapshots
from turnsync.backends.http import Http
from turnsync.backends.openclaw import records, values
from turnsync.backends.openclaw.calls import Calls, Denied
from turnsync.backends.openclaw.frames import Frames
from turnsync.backends.wire import Json
from turnsync.errors import SessionNotFound, TurnsyncError
from turnsync.extras import needs_extra
from turnsync.models import FilePart, Request, RequestKind, Session
from turnsync.store import Fetch
from turnsync.store.facts import Fact, RequestsSnapshot, SessionInfo, SessionsSnapshot, StatusSnapshot, Traits

_SESSIONS_PER_PAGE = 200
_FIRST_PAGE = 20
_LATER_PAGES = 200
_LONGEST_TEXT = 500_000
_LONGEST_TITLE = 250
_GONE = ("APPROVAL_NOT_FOUND", "APPROVAL_ALREADY_RESOLVED", "QUESTION_NOT_FOUND", "QUESTION_ALREADY_TERMINAL")


class OpenClaw(Backend):
    name = "openclaw"
    traits = Traits(retries_stalls=True)
    heartbeat = 30.0
    greeting_timeout = 15.0
    can_poll = False
    prompt_options = frozenset({"model", "attachments", "steer"})

    def __init__(self, http: Http, settings: Settings) -> None:
        super().__init__(http, settings)
        self.frames = Frames()
        self.calls = Calls(http)

    async def recognise(self) -> bool:
        return await self.http.probe("/healthz") == {"ok": True, "status": "live"}

    async def open(self) -> None:
        with needs_extra("openclaw", "The openclaw backend"):
            from turnsync.backends import websocket
            from turnsync.backends.openclaw import device, handshake
        self._open_socket, self._greet = websocket.open_socket, handshake.greet
        self._device = await asyncio.to_thread(device.load_device, self.settings.key_file)

    async def stream(self, sink: Sink) -> None:
        # Our pings let a `stream_timeout` be shorter than the Gateway's heartbeat.
        async with self._open_socket(self.http, "/", self.stream_timeout, ping=True) as socket:
            hello, early = await self._greet(self.http, socket, self._device)
            self.version = wire.text(hello["server"].get("version")) or None
            with self.calls.over(socket):
                sink(self.frames.greeted() + [fact for frame in early for fact in self._decode(frame)])
                await socket.read(self._decode, sink)

    def _decode(self, frame: Json) -> Sequence[Fact]:
        if frame["type"] == "res":
            self.calls.settle(frame["id"], frame)
        return self.frames.decode(frame) if frame["type"] == "event" else ()

    async def _list(self, whole: bool, **filters: Any) -> tuple[list[Any], bool]:
        rows: list[Any] = []
        offset = 0
        while True:
            page = await self.calls.ask(
                "sessions.list", limit=_SESSIONS_PER_PAGE, offset=offset, includeGlobal=True, **filters
            )
            rows += wire.items(page["sessions"])
            following = _next_offset(page, offset)
            if following is None or not whole:
                return rows, following is None
            offset = following

    async def fetch_sessions(self, fetch: Fetch) -> Snapshots:
        rows, whole = await self._list(fetch.whole, includeDerivedTitles=True)
        return [SessionsSnapshot(wire.rows(rows, values.session_info), whole)]

    async def fetch_status(self, fetch: Fetch) -> Snapshots:
        rows, _ = await self._list(True, activeOnly=True)
        return [StatusSnapshot("", dict(filter(None, map(values.running, rows))))]

    async def fetch_session(self, fetch: Fetch) -> Snapshots:
        return [values.session_info(await self._describe(fetch.key))]

    async def _describe(self, key: str) -> Json:
        row = wire.table(key.strip() and (await self.calls.ask("sessions.describe", key=key))["session"])
        # The Gateway also knows sessions by short names, which its events never use.
        if row.get("key") != key:
            raise SessionNotFound(f"The Gateway has no session {key!r}. See client.sessions.")
        return row

    async def fetch_requests(self, fetch: Fetch) -> Snapshots:
        async def listed(method: str, decode: Callable[[Json], Request | None]) -> list[Request]:
            answer = await self.calls.ask(method)
            return wire.rows(wire.items(answer["questions"] if isinstance(answer, dict) else answer), decode)

        requests = [
            *await listed("exec.approval.list", values.exec_approval),
            *await listed("plugin.approval.list", values.plugin_approval),
            *await listed("question.list", values.question),
        ]
        return [RequestsSnapshot("", [self.frames.asked(each) for each in requests])]

    async def _history(self, key: str, limit: int, offset: int | None = None) -> Json:
        return wire.table(
            await self.calls.ask(
                "chat.history", sessionKey=key, limit=limit, offset=offset, maxChars=_LONGEST_TEXT
            )
        )

    async def _newest_page(self, key: str, limit: int) -> Json:
        """The Gateway reads the messages before the row, so a run that ends meanwhile can lack its last."""
        asked_at = time.monotonic()
        page = await self._history(key, limit)
        row = page["sessionInfo"]
        ended_ago = (wire.count(row.get("snapshotAt")) - wire.count(row.get("endedAt"))) / 1000
        if row.get("endedAt") and ended_ago <= time.monotonic() - asked_at:
            return await self._history(key, limit)
        return page

    async def fetch_transcript(self, fetch: Fetch) -> Snapshots:
        def reaches(row: Json) -> bool:
            if fetch.since is None:
                return bool(row["role"] == "user")
            return fetch.since in (records.meta(row).get("id"), records.prompt_id(row))

        page = newest = await self._newest_page(fetch.key, _LATER_PAGES if fetch.whole else _FIRST_PAGE)
        rows = wire.items(newest["messages"])
        if not (rows or newest.get("sessionId") or newest["sessionInfo"].get("hasActiveRun")):
            await self._describe(fetch.key)  # A session that does not exist has an empty history too.
        offset = _next_offset(page, 0)
        while offset and (fetch.whole or not any(wire.rows(page["messages"], reaches))):
            page = await self._history(fetch.key, _LATER_PAGES, offset)
            # Offsets count from the end, so pages overlap when messages are added between them.
            rows = [row for row in wire.items(page["messages"]) if row not in rows[:_LATER_PAGES]] + rows
            offset = _next_offset(page, offset)
        return self.frames.transcript(fetch.key, newest, rows, whole=offset is None)

    async def create_session(self, title: str | None, directory: str | None) -> SessionInfo:
        return await self._create(title, cwd=directory)

    async def create_successor(self, stalled: Session) -> SessionInfo:
        row = await self._describe(stalled.id)
        chosen = (
            f"{row['modelProvider']}/{row['model']}" if row.get("modelOverrideSource") == "user" else None
        )
        kept = {"agentId": row["agentId"], "cwd": row.get("spawnedCwd"), "model": chosen}
        return await self._create(stalled.title, permissionMode=row.get("permissionMode"), **kept)

    async def _create(self, title: str | None, **options: Any) -> SessionInfo:
        name = (title or "").strip()[:_LONGEST_TITLE] or None
        created = await self.calls.order("sessions.create", displayName=name, **options)
        return values.session_info({**created["entry"], "key": created["key"]}, fresh=True)

    async def delete_session(self, session: Session) -> None:
        # Without the administrator's scope, only an archived session can be deleted.
        stored = (await self._describe(session.id))["sessionId"]
        await self.calls.order("sessions.patch", key=session.id, archived=True, expectedSessionId=stored)
        await self.calls.order("sessions.delete", key=session.id, archivedOnly=True)

    def check(self, prompt: Prompt) -> None:
        for file in prompt.attachments:
            _attachment(file)

    async def send(self, session: Session, prompt: Prompt) -> None:
        if prompt.model:
            await self.calls.order("sessions.patch", key=session.id, model=prompt.model)
        answer = await self.calls.order(
            "chat.send",
            sessionKey=session.id,
            message=prompt.text,
            idempotencyKey=records.run_id(prompt),
            queueMode="steer" if prompt.steer else "followup",
            attachments=[_attachment(each) for each in prompt.attachments] or None,
        )
        if "runId" not in answer:
            raise TurnsyncError(
                "The Gateway took this prompt for its stop command, and started no turn. "
                "Use abort() to stop a turn, or say it in other words."
            )

    async def holds(self, session: Session, prompt: Prompt) -> bool:
        history = await self._history(session.id, 1)
        queued = [each for each in history["pendingInputs"]["items"] if each.get("state") == "queued"]
        runs = (wire.table(each).get("runId") for each in (*queued, history.get("inFlightRun")))
        return records.run_id(prompt) in runs

    async def abort(self, session: Session) -> None:
        try:
            await self.calls.order("sessions.abort", key=session.id, clearQueued=True)
        except Denied as error:
            if not str(error).endswith("unauthorized"):
                raise
            raise TurnsyncError(
                "The Gateway lets only the device that sent a prompt abort its turn. "
                "Abort it there, or connect with that device's key_file."
            ) from error

    async def reply(self, session: Session, request: Request, reply: Reply) -> bool:
        answer: Json
        if request.kind is RequestKind.PERMISSION:
            method = f"{request.details['approvalKind']}.approval.resolve"
            allow = values.ALLOW_ALWAYS if reply.always and request.always else "allow-once"
            answer = {"decision": allow if reply.approved else "deny"}
        elif reply.approved:
            given = dict(zip(request.details["questionIds"], reply.answers, strict=True))
            method, answer = "question.resolve", {"answers": {"answers": given}}
        else:
            method, answer = "question.resolve", {"cancel": True}
        try:
            await self.calls.order(method, id=request.id, **answer)
        except Denied as error:
            if error.reason in _GONE:
                return False
            raise
        return True


def _next_offset(page: Json, offset: int) -> int | None:
    following = wire.count(page.get("nextOffset"))
    return following if page.get("hasMore") and following > offset else None


def _attachment(file: FilePart) -> Json:
    head, _, content = file.url.partition(";base64,")
    if not (head.startswith("data:") and content):
        raise ValueError(f"The Gateway needs the content of {file.name!r}: give a file that is not empty.")
    return {"mimeType": file.mime, "fileName": file.name, "content": content}
