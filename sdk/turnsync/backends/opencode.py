"""What opencode 1.x and 2.x have in common."""

import asyncio
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, ClassVar

from turnsync.backends import wire
from turnsync.backends.base import Backend, Prompt, Settings, Snapshots, split_model
from turnsync.backends.http import Http, Refused, segment
from turnsync.backends.wire import Json
from turnsync.errors import ConnectError, ProtocolError, SessionNotFound, TurnsyncError
from turnsync.models import NO_TOKENS, FileDiff, Outcome, Question, Session, Tokens
from turnsync.store import Fetch
from turnsync.store.facts import Ending, MessageUpdated, RunEnded, RunStarted, SessionInfo, TranscriptSnapshot

_FIRST_PAGE = 10
_LATER_PAGES = 200
_NAMES_SHOWN = 8
OUTCOMES = {"succeeded": Outcome.COMPLETED, "failed": Outcome.FAILED, "interrupted": Outcome.ABORTED}

Page = tuple[list[Any], str | None]
"""Rows, oldest first, and the cursor to the page before them."""


def tokens(value: object) -> Tokens:
    used = wire.table(value)
    cache = wire.table(used.get("cache"))
    counts = [
        used.get("input"),
        used.get("output"),
        used.get("reasoning"),
        cache.get("read"),
        cache.get("write"),
    ]
    return Tokens(*map(wire.count, counts)) if any(counts) else NO_TOKENS


def error_text(value: object) -> str:
    error = wire.table(value)
    said = error.get("message") or wire.table(error.get("data")).get("message")
    return (
        wire.text(said or error.get("name") or error.get("type") or value) or "The server reported an error."
    )


def ending(word: str, error: object) -> Ending:
    outcome = OUTCOMES[word]
    return Ending(outcome, error_text(error) if outcome is Outcome.FAILED else None)


def execution(phase: str, body: Json, created: object) -> RunStarted | RunEnded:
    session_id = wire.name(body["sessionID"])
    if phase == "started":
        return RunStarted(session_id, wire.moment(created))
    return RunEnded(session_id, ending(phase, body.get("error")))


def session_info(row: Json, *, fresh: bool = False) -> SessionInfo:
    times = wire.table(row.get("time"))
    return SessionInfo(
        wire.name(row["id"]),
        title=wire.text(row.get("title")),
        directory=wire.text(row.get("directory") or wire.table(row.get("location")).get("directory")) or None,
        parent_id=wire.text(row.get("parentID")) or None,
        created_at=wire.moment(times.get("created")),
        updated_at=wire.moment(times.get("updated")),
        tokens=tokens(row.get("tokens")),
        cost=wire.number(row.get("cost")),
        fresh=fresh,
    )


def question(text: object, header: object, options: object, *, multiple: bool) -> Question:
    offered = [wire.table(each) for each in (options if isinstance(options, list) else [])]
    labels = tuple(wire.text(each.get("label") or each.get("value")) for each in offered)
    descriptions = tuple(wire.text(each.get("description")) for each in offered)
    return Question(wire.text(text or header), wire.text(header), labels, descriptions, multiple)


def file_diffs(rows: object) -> list[FileDiff]:
    def decode(row: Json) -> FileDiff:
        counts = wire.count(row.get("additions")), wire.count(row.get("deletions"))
        return FileDiff(wire.name(row["file"]), wire.text(row.get("patch")), *counts)

    return wire.rows(wire.items(rows), decode)


class Opencode(Backend):
    prompt_options = frozenset({"model", "agent", "attachments", "steer"})
    sessions_path: ClassVar[str]
    lists_settle_after: ClassVar[float] = 0.0
    """Seconds for which a directory that has just been loaded may list too few models and agents."""

    def __init__(self, http: Http, settings: Settings) -> None:
        super().__init__(http, settings)
        if http.credentials.password:
            http.authorization = f"Basic {http.credentials.basic('opencode')}"
        elif http.credentials.token:
            http.authorization = f"Bearer {http.credentials.token}"

    async def exchange(self, method: str, session_id: str, path: str = "", **options: Any) -> tuple[Any, Any]:
        """A request about one session."""
        try:
            return await self.http.exchange(
                method, f"{self.sessions_path}/{segment(session_id)}{path}", **options
            )
        except Refused as error:
            if error.status == 404 and not path:
                raise SessionNotFound(f"The server has no session {session_id!r}.") from None
            if error.status == 404:
                # Something else may be what is missing, so ask before taking the session for deleted.
                await self.exchange("GET", session_id)
            raise

    async def call(self, method: str, session_id: str, path: str = "", **options: Any) -> Any:
        return (await self.exchange(method, session_id, path, **options))[0]

    async def stored_session(self, session_id: str) -> Any:
        try:
            return await self.call("GET", session_id)
        except (ConnectError, Refused) as error:
            # An id of the wrong form gets a 400 or a 500, not a 404.
            if session_id.startswith("ses") or error.__cause__:
                raise
            raise SessionNotFound(f"{session_id!r} is not an opencode session id.") from None

    def check(self, prompt: Prompt) -> None:
        if prompt.model:
            split_model(prompt.model)

    @abstractmethod
    async def models(self, directory: str | None) -> list[str]: ...

    @abstractmethod
    async def agents(self, directory: str | None) -> list[str]: ...

    async def refuse_unknown_names(self, session: Session, prompt: Prompt) -> None:
        """The server would keep a mistyped name as the session's own, and fail every later prompt too."""
        for kind, name, listed in (
            ("model", prompt.model, self.models),
            ("agent", prompt.agent, self.agents),
        ):
            # Where there is no list to be had, the server has the last word.
            with suppress(ConnectError, ProtocolError, Refused, *wire.MALFORMED):
                if not name or name.strip() in await listed(session.directory):
                    continue
                await asyncio.sleep(self.lists_settle_after)
                if (names := await listed(session.directory)) and name.strip() not in names:
                    nearest = ", ".join(get_close_matches(name, names, _NAMES_SHOWN, 0))
                    raise TurnsyncError(
                        f"The server has no {kind} {name!r}. Try: {self.http.quote(nearest)}."
                    )

    async def delete_session(self, session: Session) -> None:
        await self.call("DELETE", session.id)

    async def read_back(
        self,
        fetch: Fetch,
        page: Callable[[int, str | None], Awaitable[Page]],
        decode: Callable[[list[Any]], Sequence[MessageUpdated]],
        reaches: Callable[[Json], bool],
    ) -> Snapshots:
        """Page backwards to the first message, or to a row that `reaches` far enough for a tail."""
        rows, cursor = await page(_LATER_PAGES if fetch.whole else _FIRST_PAGE, None)
        pages, visited = [rows], set()
        while cursor and cursor not in visited and (fetch.whole or not any(wire.rows(rows, reaches))):
            visited.add(cursor)
            rows, cursor = await page(_LATER_PAGES, cursor)
            pages.append(rows)
        messages = decode([row for rows in reversed(pages) for row in rows])
        return [TranscriptSnapshot(fetch.key, messages, whole=cursor is None or cursor in visited)]


async def took_effect(request: Awaitable[Any]) -> bool:
    try:
        await request
    except Refused as error:
        if error.status in (404, 409):
            return False
        raise
    return True
