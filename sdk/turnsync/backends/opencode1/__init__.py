"""opencode 1.x, and forks of its wire such as amicode."""

import asyncio
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from turnsync.backends import opencode, wire
from turnsync.backends.base import FrameTooLarge, Prompt, Reply, Settings, Sink, Snapshots, split_model
from turnsync.backends.http import Http, Refused, segment
from turnsync.backends.opencode import Opencode, Page
from turnsync.backends.opencode1 import values
from turnsync.backends.opencode1.frames import Frames
from turnsync.backends.sse import read_stream
from turnsync.backends.wire import Json
from turnsync.errors import ProtocolError
from turnsync.models import FileDiff, Request, RequestKind, Role, Session, ToolPart, Transcript
from turnsync.store import Fetch
from turnsync.store.facts import (
    RequestsSnapshot,
    Scope,
    SessionInfo,
    SessionsSnapshot,
    StatusSnapshot,
    TodosUpdated,
    Traits,
)

_SESSIONS_PER_PAGE = 2000
_NEWEST_SESSIONS = 50
_NEWEST_MESSAGES = 20
_DIFF_PAUSES = (0, 0.05, 0.15, 0.3, 0.5, 1)


class Opencode1(Opencode):
    name = "opencode1"
    traits = Traits(scope=Scope.DIRECTORY, has_todos=True, closes_within=10.0)
    heartbeat = 10.0
    sessions_path = "/session"

    def __init__(self, http: Http, settings: Settings) -> None:
        super().__init__(http, settings)
        self.frames = Frames()
        self._home: tuple[str, ...] | None = None
        self._greetings_outwaited = 0

    async def recognise(self) -> bool:
        health = await self.http.probe("/global/health")
        self.version = wire.text(health.get("version")) or None
        return "healthy" in health and self.version is not None

    async def stream(self, sink: Sink) -> None:
        cursor = self.frames.cursor.value
        resume = {"Last-Event-ID": cursor} if cursor else {}
        try:
            await read_stream(
                self.http, "/global/event", self.frames.decode, sink, self.stream_timeout, None, resume
            )
        except FrameTooLarge:
            self.frames.cursor.reset()
            raise

    async def fetch(self, fetch: Fetch) -> Snapshots:
        # The stream greets before it subscribes. It has by the time that one more request is answered.
        if (greetings := self.frames.greetings) != self._greetings_outwaited:
            await self.http.probe("/global/health")
            self._greetings_outwaited = greetings
        return await super().fetch(fetch)

    async def fetch_sessions(self, fetch: Fetch) -> Snapshots:
        if self._home is None:
            self._home = wire.texts((await self.http.probe("/path")).get("directory"))
        params: dict[str, Any] = {"directory": self.settings.directory}
        params["limit"] = _SESSIONS_PER_PAGE if fetch.whole else _NEWEST_SESSIONS
        found: dict[str, SessionInfo] = {}
        while True:
            rows, headers = await self.http.exchange("GET", "/experimental/session", params=params)
            known = len(found)
            found |= {info.session_id: info for info in wire.rows(wire.items(rows), opencode.session_info)}
            cursor = headers.get("x-next-cursor")
            if not (cursor and fetch.whole) or params.get("cursor") == cursor:
                return [SessionsSnapshot(list(found.values()), not cursor, self._home)]
            # The cursor is a time, and excludes it. Overlap, or sessions of that millisecond are skipped.
            overlap = len(found) > known and cursor.isdigit() and len(rows) == params["limit"]
            params["cursor"] = int(cursor) + 1 if overlap else cursor

    async def fetch_session(self, fetch: Fetch) -> Snapshots:
        return [opencode.session_info(await self.stored_session(fetch.key))]

    async def fetch_status(self, fetch: Fetch) -> Snapshots:
        statuses = await self.http.get("/session/status", {"directory": fetch.key})
        return [StatusSnapshot(fetch.key, values.running(statuses))]

    async def fetch_requests(self, fetch: Fetch) -> Snapshots:
        kinds = await asyncio.gather(*(self._listed(kind, fetch.key) for kind in RequestKind))
        listed = [request for kind in kinds for request in kind]
        live: list[Request] = []
        for session in fetch.working:
            own = [request for request in listed if request.session_id == session.id]
            # One that the mirror holds was live, and the mirror sees it die.
            unknown = [request for request in own if request not in session.requests]
            live += [request for request in own if request in session.requests]
            live += await self._still_waited_on(session.id, unknown)
        return [RequestsSnapshot(fetch.key, live)]

    async def _listed(self, kind: RequestKind, directory: str | None) -> list[Request]:
        try:
            rows = await self.http.get(f"/{kind}", {"directory": directory})
        except (ProtocolError, Refused):
            if kind is RequestKind.QUESTION and await self.recognise():
                return []  # Early releases have no questions.
            raise
        return wire.rows(wire.items(rows), values.request)

    async def _still_waited_on(self, session_id: str, requests: list[Request]) -> list[Request]:
        """An aborted turn's requests stay listed. A live one's tool is open in the newest step."""
        if not any(request.message_id for request in requests):
            return requests
        rows = await self.call("GET", session_id, "/message", params={"limit": _NEWEST_MESSAGES})
        messages = [news.message for news in wire.rows(wire.items(rows), values.stored_message)]
        step = next((each for each in reversed(messages) if each.role is Role.ASSISTANT), None)
        if step is None:
            return requests
        over = {part.call_id for part in step.parts if isinstance(part, ToolPart) and part.done}
        return [
            each
            for each in requests
            if not each.message_id
            or (each.message_id == step.id and not step.done and each.call_id not in over)
        ]

    async def _permissions(self, session: Session) -> tuple[list[Request], list[Request]]:
        """The session's live and dead permissions, as of now."""
        listed = await self._listed(RequestKind.PERMISSION, session.directory)
        own = [request for request in listed if request.session_id == session.id]
        live = await self._live(session, own)
        return live, [request for request in own if request not in live]

    async def _live(self, session: Session, requests: list[Request]) -> list[Request]:
        requests = await self._still_waited_on(session.id, requests)
        if requests:
            statuses = await self.http.get("/session/status", {"directory": session.directory})
            # A run that the server does not report shows as working with an idle status.
            if session.id in values.running(statuses) or (session.working and session.status == "idle"):
                return requests
        return []

    async def fetch_transcript(self, fetch: Fetch) -> Snapshots:
        async def page(limit: int, cursor: str | None) -> Page:
            rows, headers = await self.exchange(
                "GET", fetch.key, "/message", params={"limit": limit, "before": cursor}
            )
            return wire.items(rows), headers.get("x-next-cursor")

        def reaches(row: Json) -> bool:
            if fetch.since:
                return bool(row["info"]["id"] == fetch.since)
            typed = (part["type"] == "text" and not part.get("synthetic") for part in row["parts"])
            return row["info"]["role"] == "user" and any(typed)

        return await self.read_back(fetch, page, lambda rows: wire.rows(rows, values.stored_message), reaches)

    async def fetch_todos(self, fetch: Fetch) -> Snapshots:
        return [TodosUpdated(fetch.key, values.todos(await self.call("GET", fetch.key, "/todo")))]

    async def create_session(self, title: str | None, directory: str | None) -> SessionInfo:
        row = await self.http.post("/session", {"title": title} if title else {}, {"directory": directory})
        return opencode.session_info(row, fresh=True)

    async def models(self, directory: str | None) -> list[str]:
        providers = (await self.http.get("/config/providers", {"directory": directory}))["providers"]
        return [f"{provider['id']}/{model}" for provider in providers for model in provider["models"]]

    async def agents(self, directory: str | None) -> list[str]:
        return [wire.name(each["name"]) for each in await self.http.get("/agent", {"directory": directory})]

    async def send(self, session: Session, prompt: Prompt) -> None:
        await self.refuse_unknown_names(session, prompt)
        # With its parts named too, a prompt that arrives twice is stored once.
        stem = "prt_" + prompt.id.removeprefix("msg_")
        parts: list[dict[str, Any]] = [{"type": "text", "text": prompt.text}] if prompt.text else []
        parts += [
            {"type": "file", "mime": each.mime, "filename": each.name, "url": each.url}
            for each in prompt.attachments
        ]
        body: dict[str, Any] = {"messageID": prompt.id, "parts": parts}
        for index, part in enumerate(parts):
            part["id"] = f"{stem}{index:03}"
        if prompt.continuation:
            parts[0]["synthetic"] = True
        if prompt.model:
            body["model"] = dict(zip(("providerID", "modelID"), split_model(prompt.model), strict=True))
        if prompt.agent:
            body["agent"] = prompt.agent
        if not prompt.steer:
            await self._reject_dead(session)
        await self.call("POST", session.id, "/prompt_async", body=body)

    async def _reject_dead(self, session: Session) -> None:
        """A later `always` would approve them, and so run an aborted command."""
        live, dead = await self._permissions(session)
        # Rejecting one rejects all of the session's, live ones too.
        if dead and not live:
            await self._post_reply(session, dead[0], "reply", {"reply": "reject"})

    async def abort(self, session: Session) -> None:
        await self.call("POST", session.id, "/abort")

    async def reply(self, session: Session, request: Request, reply: Reply) -> bool:
        if request.kind is RequestKind.QUESTION:
            if not await self._live(session, [request]):
                return False
            if reply.approved:
                return await self._post_reply(session, request, "reply", {"answers": reply.answers})
            return await self._post_reply(session, request, "reject", None)
        live, dead = await self._permissions(session)
        if all(each.id != request.id for each in live):
            return False
        body = {
            "reply": "reject" if not reply.approved else "always" if reply.always and not dead else "once"
        }
        if reply.message:
            body["message"] = reply.message
        return await self._post_reply(session, request, "reply", body)

    async def _post_reply(self, session: Session, request: Request, verb: str, body: Any) -> bool:
        path = f"/{request.kind}/{segment(request.id)}/{verb}"
        return await opencode.took_effect(self.http.post(path, body, {"directory": session.directory}))

    async def diff(self, session: Session, messages: Transcript) -> Sequence[FileDiff]:
        # What follows a retry or a compaction is filed under the synthetic message that began it.
        users = [each for each in messages if each.role is Role.USER]
        typed = max((at for at, each in enumerate(users) if not each.synthetic), default=0)
        prompt_ids = [each.id for each in users[typed:]]
        rows = await self.call("GET", session.id, "/message", params={"limit": _NEWEST_MESSAGES})
        parts = (part for row in rows if row["info"].get("parentID") in prompt_ids for part in row["parts"])
        patched = {PurePath(path).name for part in parts if part["type"] == "patch" for path in part["files"]}
        # Steps name their files at once, but the diffs are worked out a moment after the idle.
        for pause in _DIFF_PAUSES:
            await asyncio.sleep(pause)
            diffs = await self._diffs_under(session, prompt_ids)
            if patched <= {PurePath(each.path).name for each in diffs}:
                break
        return diffs

    async def _diffs_under(self, session: Session, prompt_ids: list[str]) -> list[FileDiff]:
        by_path: dict[str, FileDiff] = {}
        for prompt_id in prompt_ids:
            rows = await self.call("GET", session.id, "/diff", params={"messageID": prompt_id})
            for new in opencode.file_diffs(rows):
                old = by_path.get(new.path, FileDiff(new.path))
                counts = old.additions + new.additions, old.deletions + new.deletions
                by_path[new.path] = FileDiff(new.path, old.patch + new.patch, *counts)
        return list(by_path.values())
