"""opencode 2.x."""

import asyncio
from collections.abc import Sequence
from itertools import dropwhile, takewhile
from typing import Any

from turnsync.backends import opencode, wire
from turnsync.backends.base import Prompt, Reply, Settings, Sink, Snapshots, split_model
from turnsync.backends.http import Http, segment
from turnsync.backends.opencode import Opencode, Page
from turnsync.backends.opencode2 import values
from turnsync.backends.opencode2.frames import Frames
from turnsync.backends.sse import read_stream
from turnsync.backends.wire import Json
from turnsync.models import FileDiff, Request, RequestKind, Session, Transcript
from turnsync.store import Fetch
from turnsync.store.facts import RequestsSnapshot, Running, SessionInfo, SessionsSnapshot, StatusSnapshot

_SESSIONS_PER_PAGE = 2000
_NEWEST_SESSIONS = 50
_MOST_MESSAGES = 200


def _page(answer: Json, limit: int) -> Page:
    """The server offers a next page even after the last, so a short page is what ends a list."""
    rows = wire.items(answer["data"])
    cursor = wire.text(wire.table(answer.get("cursor")).get("next"))
    return rows, cursor if cursor and len(rows) >= limit else None


class Opencode2(Opencode):
    name = "opencode2"
    heartbeat = 15.0
    sessions_path = "/api/session"
    lists_settle_after = 1.0

    def __init__(self, http: Http, settings: Settings) -> None:
        super().__init__(http, settings)
        self.frames = Frames()

    async def recognise(self) -> bool:
        info = await self.http.probe("/api/info")
        self.version = wire.text(info.get("version")) or None
        return "pid" in info and self.version is not None

    async def stream(self, sink: Sink) -> None:
        await read_stream(self.http, "/api/event", self.frames.decode, sink, self.stream_timeout)

    async def fetch_sessions(self, fetch: Fetch) -> Snapshots:
        limit = _SESSIONS_PER_PAGE if fetch.whole else _NEWEST_SESSIONS
        params: dict[str, Any] = {"limit": limit, "directory": self.settings.directory}
        found: list[SessionInfo] = []
        while True:
            rows, cursor = _page(await self.http.get(self.sessions_path, params), limit)
            found += wire.rows(rows, opencode.session_info)
            if not (cursor and fetch.whole) or cursor == params.get("cursor"):
                return [SessionsSnapshot(found, whole=cursor is None)]
            params = {"limit": limit, "cursor": cursor}

    async def fetch_session(self, fetch: Fetch) -> Snapshots:
        return [opencode.session_info((await self.stored_session(fetch.key))["data"])]

    async def fetch_status(self, fetch: Fetch) -> Snapshots:
        active = (await self.http.get("/api/session/active"))["data"]
        return [StatusSnapshot("", dict.fromkeys(active.keys(), Running(status=None)))]

    async def fetch_requests(self, fetch: Fetch) -> Snapshots:
        lists = {"/api/permission/request": values.permission, "/api/form": values.form}

        async def listed(path: str, directory: str) -> list[Request]:
            return wire.rows(await self._listed(path, directory), lists[path])

        directories = {session.directory for session in fetch.working if session.directory}
        answers = await asyncio.gather(*(listed(path, each) for each in directories for path in lists))
        unplaced = [each for session in fetch.working if not session.directory for each in session.requests]
        return [RequestsSnapshot("", [request for answer in (*answers, unplaced) for request in answer])]

    async def fetch_transcript(self, fetch: Fetch) -> Snapshots:
        async def page(limit: int, cursor: str | None) -> Page:
            answer = await self.call("GET", fetch.key, "/message", params={"limit": limit, "cursor": cursor})
            newest_first, older = _page(answer, limit)
            return newest_first[::-1], older

        def reaches(row: Json) -> bool:
            return bool(row["id"] == fetch.since if fetch.since else row["type"] == "user")

        return await self.read_back(
            fetch, page, lambda rows: values.stored_messages(fetch.key, rows), reaches
        )

    async def create_session(self, title: str | None, directory: str | None) -> SessionInfo:
        body: dict[str, Any] = {"title": title} if title else {}
        if directory:
            body["location"] = {"directory": directory}
        return opencode.session_info((await self.http.post(self.sessions_path, body))["data"], fresh=True)

    async def _listed(self, path: str, directory: str | None) -> list[Any]:
        return wire.items((await self.http.get(path, {"location[directory]": directory}))["data"])

    async def models(self, directory: str | None) -> list[str]:
        return [f"{each['providerID']}/{each['id']}" for each in await self._listed("/api/model", directory)]

    async def agents(self, directory: str | None) -> list[str]:
        return [wire.name(each["id"]) for each in await self._listed("/api/agent", directory)]

    async def send(self, session: Session, prompt: Prompt) -> None:
        await self.refuse_unknown_names(session, prompt)
        if not prompt.steer:
            await self._withdraw(session, keep=prompt.id)
        if prompt.model:
            model = dict(zip(("providerID", "id"), split_model(prompt.model), strict=True))
            await self.call("POST", session.id, "/model", body={"model": model})
        if prompt.agent:
            await self.call("POST", session.id, "/agent", body={"agent": prompt.agent})
        body: dict[str, Any] = {"id": prompt.id, "text": prompt.text}
        if prompt.attachments:
            body["files"] = [{"uri": each.url, "name": each.name} for each in prompt.attachments]
        self.frames.undelivered[prompt.id] = session.id
        await self.call("POST", session.id, "/synthetic" if prompt.continuation else "/prompt", body=body)

    async def _withdraw(self, session: Session, keep: str | None = None) -> None:
        """A prompt whose turn ended before reading it stays in the inbox, and would run with the next."""
        undelivered = self.frames.undelivered
        for prompt_id in [key for key, owner in undelivered.items() if owner == session.id and key != keep]:
            await opencode.took_effect(self.call("DELETE", session.id, f"/inbox/{segment(prompt_id)}"))
            undelivered.pop(prompt_id, None)

    def forget(self, session_id: str) -> None:
        undelivered = self.frames.undelivered
        for prompt_id in [key for key, owner in undelivered.items() if owner == session_id]:
            del undelivered[prompt_id]

    async def holds(self, session: Session, prompt: Prompt) -> bool:
        inbox = (await self.call("GET", session.id, "/inbox"))["data"]
        return any(item["id"] == prompt.id for item in inbox)

    async def abort(self, session: Session) -> None:
        await self.call("POST", session.id, "/interrupt")
        await self._withdraw(session)

    async def reply(self, session: Session, request: Request, reply: Reply) -> bool:
        body: dict[str, Any] = {"message": reply.message} if reply.message else {}
        if request.kind is RequestKind.PERMISSION:
            body["decision"] = "reject" if not reply.approved else "always" if reply.always else "once"
            sent = self.call("POST", session.id, f"/permission/{segment(request.id)}/reply", body=body)
        elif reply.approved:
            given = zip(request.details["fields"], reply.answers, strict=True)
            answer = {field["key"]: values.form_answer(field, chosen) for field, chosen in given if chosen}
            sent = self.call(
                "POST", session.id, f"/form/{segment(request.id)}/reply", body={"answer": answer}
            )
        else:
            sent = self.call("DELETE", session.id, f"/form/{segment(request.id)}", params=body)
        return await opencode.took_effect(sent)

    async def diff(self, session: Session, messages: Transcript) -> Sequence[FileDiff]:
        diffs = opencode.file_diffs((await self.call("GET", session.id, "/diff"))["data"])
        # The server has no patches for what follows a synthetic prompt, such as a retry, but names the files.
        newest_first = (await self.call("GET", session.id, "/message", params={"limit": _MOST_MESSAGES}))[
            "data"
        ]
        since_prompt = list(takewhile(lambda row: row["type"] != "user", newest_first))
        later = dropwhile(lambda row: row["type"] != "idle", reversed(since_prompt))
        paths = {path for row in later for path in wire.texts(wire.table(row.get("snapshot")).get("files"))}
        return [*diffs, *map(FileDiff, sorted(paths - {each.path for each in diffs}))]
