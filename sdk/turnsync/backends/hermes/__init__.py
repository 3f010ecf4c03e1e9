"""Hermes Studio: sessions and history over REST, status and the running turn over Socket.IO."""

import json
import uuid
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from importlib import import_module
from typing import Any

from attrs import evolve

from turnsync.backends import wire
from turnsync.backends.base import Backend, Prompt, Reply, Settings, Sink, Snapshots, split_model
from turnsync.backends.hermes import values
from turnsync.backends.hermes.channel import Channel
from turnsync.backends.hermes.feed import Sent
from turnsync.backends.hermes.turn import second_in, second_of
from turnsync.backends.http import Http, NoEffect, Refused, segment
from turnsync.backends.wire import Json
from turnsync.errors import AuthError, ConnectError, ProtocolError, SessionNotFound, TurnsyncError
from turnsync.extras import needs_extra
from turnsync.models import Request, RequestKind, Session
from turnsync.store import Fetch
from turnsync.store.facts import (
    Greeted,
    RequestsSnapshot,
    Running,
    Scope,
    SessionInfo,
    SessionsSnapshot,
    Snapshot,
    StatusSnapshot,
    Traits,
    TranscriptSnapshot,
)

_SESSIONS = "/api/hermes/sessions"
_NEWEST_SESSIONS = 50
_ALL_SESSIONS = 1_000_000
_FIRST_PAGE = 30
_LATER_PAGES = 500
# The server drops the connection on a frame of a million bytes.
_LARGEST_RUN = 990_000


class Hermes(Backend):
    name = "hermes"
    traits = Traits(
        scope=Scope.SESSION, max_scopes=20, poll_every=2.0, answers_in_order=True, stores_outcomes=False
    )
    heartbeat = 25.0
    greeting_timeout = 10.0
    can_poll = False
    prompt_options = frozenset({"model"})

    def __init__(self, http: Http, settings: Settings) -> None:
        super().__init__(http, settings)
        self._channel: Channel | None = None
        self._sent: dict[str, Sent] = {}
        self._strikes: Counter[str] = Counter()
        self._starts: dict[str, float] = {}
        self._newest_listed: datetime | None = None
        self._drafts: dict[str, SessionInfo] = {}
        """Our sessions that the server does not have yet: it creates one on its first prompt."""

    async def recognise(self) -> bool:
        health = await self.http.probe("/health")
        self.version = wire.text(health.get("webui_version")) or None
        return health.get("platform") == "hermes-agent" and self.version is not None

    async def open(self) -> None:
        with needs_extra("hermes", "Hermes Studio"):
            import_module(f"{__name__}.connection")
        given = self.http.credentials
        token = given.token
        if given.password and not token:
            login = {"username": given.username or "admin", "password": given.password}
            try:
                token = wire.text(wire.table(await self.http.post("/api/auth/login", login)).get("token"))
            except AuthError:
                raise AuthError(
                    f"{self.http.root} refused the login. Check the username and password."
                ) from None
        self.http.authorization = f"Bearer {token}" if token else None
        if "Authorization" not in self.http.headers:
            raise AuthError(f"{self.http.root} needs a login. Pass username= and password=, or token=.")

    async def stream(self, sink: Sink) -> None:
        from turnsync.backends.hermes.connection import open_connection

        token = (self.http.authorization or self.http.headers["Authorization"]).removeprefix("Bearer ")
        async with open_connection(self.http, token, self.stream_timeout) as connection:
            self._channel = Channel(connection, sink, self._sent, self._strikes, self._starts)
            try:
                sink([Greeted()])
                await self._channel.read()
            finally:
                self._channel = None

    def _connected(self) -> Channel:
        if self._channel is None:
            raise NoEffect(f"The connection to {self.http.root} is down. Check that the server is running.")
        return self._channel

    async def fetch_sessions(self, fetch: Fetch) -> Snapshots:
        answer = await self.http.get(_SESSIONS, {"limit": _ALL_SESSIONS if fetch.whole else _NEWEST_SESSIONS})
        stored = [
            await self._named(each) for each in wire.rows(wire.items(answer["sessions"]), values.session_info)
        ]
        self._note_new_prompts(stored, fetch)
        return [SessionsSnapshot([*stored, *self._drafts.values()], whole=fetch.whole)]

    def _note_new_prompts(self, listed: list[SessionInfo], fetch: Fetch) -> None:
        """A session moves up the list when its prompt is stored, just before its run starts."""
        times = {each.session_id: each.updated_at for each in listed if each.updated_at}
        # After an outage most are old news, and waiting could miss how their turns end.
        if self._channel and self._newest_listed and not fetch.reconcile:
            for session_id in (key for key, at in times.items() if at > self._newest_listed):
                self._channel.suspect_start(session_id)
        self._newest_listed = max(times.values(), default=datetime.min.replace(tzinfo=UTC))

    async def _named(self, stored: SessionInfo) -> SessionInfo:
        """A draft that the server now has gets its title."""
        draft = self._drafts.get(stored.session_id)
        if draft and draft.title:
            with suppress(Refused):
                await self.http.post(
                    f"{_SESSIONS}/{segment(draft.session_id)}/rename", {"title": draft.title}
                )
            stored = evolve(stored, title=draft.title)
        self._drafts.pop(stored.session_id, None)
        return stored

    async def fetch_session(self, fetch: Fetch) -> Snapshots:
        draft, page = self._drafts.get(fetch.key), await self._page(fetch.key, 0, 1)
        if draft and "session" not in page:
            return [draft]
        return [await self._named(values.session_info(page["session"]))]

    async def _page(self, session_id: str, offset: int, limit: int) -> Json:
        is_draft = session_id in self._drafts
        try:
            return await self._stored_page(segment(session_id), offset, limit)
        except Refused as error:
            if error.status != 404:
                raise
            if not is_draft:
                raise SessionNotFound(f"The server has no session {session_id!r}.") from None
            return {"messages": []}

    async def _stored_page(self, name: str, offset: int, limit: int) -> Json:
        path = f"{_SESSIONS}/conversations/{name}/messages/paginated"
        try:
            return wire.table(await self.http.get(path, {"offset": offset, "limit": limit}))
        except ConnectError as error:
            # Until its agent has first run, the server answers 500 here for a session that it lacks.
            if not (error.__cause__ or error.retry_after):
                await self.http.get(f"{_SESSIONS}/{name}")
            raise

    async def fetch_status(self, fetch: Fetch) -> Snapshots:
        channel, session_id = self._connected(), fetch.key
        feed = channel.feed(session_id)
        if not (await channel.resume(session_id) and feed.confirmed):
            return [StatusSnapshot(session_id, {}, unconfirmed={session_id})]
        running = {session_id: Running(started_at=feed.started_at)} if feed.working else {}
        snapshots: list[Snapshot] = [StatusSnapshot(session_id, running)]
        if feed.turn and feed.has_events:
            snapshots.append(RequestsSnapshot(session_id, list(feed.requests.values())))
        return snapshots

    async def fetch_transcript(self, fetch: Fetch) -> Snapshots:
        channel = self._connected()
        feed = await channel.subscribed(fetch.key)
        was_over = feed.last_over
        rows, whole = await self._read_back(fetch)
        if rows:
            # It is stored, so from now on its absence means that someone deleted it.
            await self._named(SessionInfo(fetch.key))
        turns = feed.read(rows)
        if turns and turns[-1].id not in (feed.last_over, feed.turn and feed.turn.id):
            # Rows do not say whether their turn goes on, and they may be ahead of the events.
            await channel.resume(fetch.key)
        if channel is not self._channel:
            raise NoEffect(f"The connection to {self.http.root} closed.")
        # Sent as news, the running turn's text takes deltas again if the store had let go of it.
        channel.sink(feed.running_turn())
        return [TranscriptSnapshot(fetch.key, feed.history(turns, was_over), whole)]

    async def _read_back(self, fetch: Fetch) -> tuple[list[Json], bool]:
        """Stored rows from the start of a turn, and whether they are all."""
        since, sent = second_in(fetch.since or ""), self._sent.get(fetch.key)
        if sent and fetch.since == sent.id:
            since = sent.not_before
        # Offsets count from the newest row, so a row that arrives meanwhile makes pages overlap.
        found: dict[Any, Json] = {}
        offset = 0
        while True:
            page = await self._page(fetch.key, offset, _LATER_PAGES if offset or fetch.whole else _FIRST_PAGE)
            older = {row["id"]: row for row in wire.items(page["messages"])}
            known, offset = len(found), offset + len(older)
            found = older | found
            rows = list(found.values())
            if not page.get("hasMore"):
                return rows, True
            if len(found) == known:
                raise ProtocolError(f"{self.http.root} promises older messages, but does not send them.")
            # A prompt's id counts its twins of the same second, so that second must be there in full.
            prompts = (at for at, row in enumerate(rows) if row.get("role") == "user")
            start = next((at for at in prompts if second_of(rows[at]) > second_of(rows[0])), None)
            if start and not fetch.whole and (since is None or second_of(rows[0]) < since):
                return rows[start:], False

    async def create_session(self, title: str | None, directory: str | None) -> SessionInfo:
        draft = SessionInfo(str(uuid.uuid4()), title or "", directory, created_at=datetime.now(UTC))
        self._drafts[draft.session_id] = draft
        return evolve(draft, fresh=True)

    def check(self, prompt: Prompt) -> None:
        if len(json.dumps(_run(prompt))) > _LARGEST_RUN:
            raise ValueError(
                "Hermes Studio takes prompts of under 1 MB. Put the text in a file that it can read."
            )

    async def send(self, session: Session, prompt: Prompt) -> None:
        channel = self._connected()
        # A prompt for a deleted session would create it again.
        await self._page(session.id, 0, 1)
        snapshot = await channel.resume(session.id)
        if snapshot is None:
            raise TurnsyncError(f"The server would not resume session {session.id!r}. Use another session.")
        feed, rows = channel.feed(session.id), [wire.table(row) for row in snapshot["messages"]]
        older = frozenset(turn.id for turn in feed.read(rows, newest_only=True))
        newest = second_of(rows[-1]) if rows else 0
        self._sent[session.id] = Sent(prompt.id, values.prompt_text(prompt), older, newest)
        workspace: dict[str, Any] = {"workspace": session.directory} if session.directory else {}
        await channel.run(session.id, **_run(prompt), **workspace)
        if session.id in self._drafts and feed.working:
            with suppress(ConnectError):  # The next list of sessions tries again.
                await self._named(SessionInfo(session.id))

    async def holds(self, session: Session, prompt: Prompt) -> bool:
        channel = self._connected()
        snapshot = await channel.resume(session.id) or {}
        if any(each["id"] == prompt.id for each in snapshot.get("queueMessages") or ()):
            return True
        feed = channel.feed(session.id)
        if feed.starting and not feed.turn:
            raise NoEffect("A turn is starting, and the server does not show its prompt yet.")
        return False

    async def abort(self, session: Session) -> None:
        channel = self._connected()
        feed = await channel.subscribed(session.id)
        if (sent := self._sent.get(session.id)) and not sent.found:
            await channel.emit(session.id, "cancel_queued_run", queue_id=sent.id)
        if feed.starting:
            # The server would call the session idle, and let the agent begin all the same.
            await channel.ask(session.id, None, lambda *_: not feed.starting)
        await channel.ask(session.id, "abort", lambda event, _: event.startswith("abort."))

    async def reply(self, session: Session, request: Request, reply: Reply) -> bool:
        channel = self._connected()
        await channel.subscribed(session.id)
        if request.kind is RequestKind.PERMISSION:
            kind, said = "approval", {"choice": values.approval_choice(request, reply.approved, reply.always)}
        else:
            kind, said = (
                "clarify",
                {"response": ", ".join(reply.answers[0]) if reply.approved else reply.message or ""},
            )
        fields: dict[str, Any] = {f"{kind}_id": request.id, **said}

        def is_answer(event: str, data: Json) -> bool:
            # Everyone's answers are announced to everyone.
            is_ours = data.get(f"{kind}_id") == request.id and data.get("choice") == said.get("choice")
            return event == f"{kind}.resolved" and "resolved" in data and is_ours

        answer = await channel.ask(session.id, f"{kind}.respond", is_answer, **fields)
        if error := wire.text(answer.get("error")):
            raise ConnectError(f"The server could not reach its agent ({self.http.quote(error)}). Try again.")
        return bool(answer["resolved"])

    async def delete_session(self, session: Session) -> None:
        await self.http.delete(f"{_SESSIONS}/{segment(session.id)}")
        self._drafts.pop(session.id, None)

    def forget(self, session_id: str) -> None:
        self._sent.pop(session_id, None)
        self._strikes.pop(session_id, None)
        self._starts.pop(session_id, None)
        if self._channel:
            self._channel.forget(session_id)


def _run(prompt: Prompt) -> dict[str, Any]:
    run: dict[str, Any] = {"input": values.run_input(prompt), "queue_id": prompt.id}
    if prompt.model:
        provider, model = split_model(prompt.model)
        run |= {"provider": provider, "model": model, "one_shot_model": True}
    return run
