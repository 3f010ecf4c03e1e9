"""A backend turns one server's wire into facts, snapshots and commands. It has no rules or retries."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar

from attrs import field, frozen

from turnsync.backends import wire
from turnsync.backends.http import Http
from turnsync.errors import ProtocolError, Unsupported
from turnsync.models import FileDiff, FilePart, Request, Session, Transcript
from turnsync.store import Fetch, FetchKind
from turnsync.store.facts import Fact, Gap, SessionInfo, Snapshot, Traits, UnknownFrame

Sink = Callable[[Sequence[Fact]], None]
Snapshots = Sequence[Snapshot]


class FrameTooLarge(ProtocolError):
    def __init__(self) -> None:
        super().__init__(
            f"The server sent an event of more than {wire.MAX_EVENT_BYTES // 2**20} MiB. "
            "It was refused, and the mirror resynced without it."
        )


def unreadable(error: Exception) -> Gap:
    """What a malformed frame counts as."""
    return Gap(f"a malformed frame ({wire.complaint(error)})")


def unknown(kind: str, data: object) -> UnknownFrame:
    """What a frame that we have no use for counts as."""
    return UnknownFrame(wire.name(kind), wire.details(data))


@frozen
class Settings:
    """The options of `connect` that concern a backend."""

    directory: str | None = None
    stream_timeout: float | None = None
    key_file: Path | None = None


@frozen
class Prompt:
    """`id` stays the same if the prompt has to be sent again."""

    id: str
    text: str = field(repr=False)
    model: str | None = None
    agent: str | None = None
    attachments: tuple[FilePart, ...] = ()
    steer: bool = False
    """It goes into a turn that is running."""
    continuation: bool = False
    """It asks to go on with a failed turn. `text` is for servers that have no such call."""


def split_model(model: str) -> tuple[str, str]:
    provider, _, name = model.strip().partition("/")
    if not (provider and name):
        raise ValueError(f"This server names a model as 'provider/model', not {model!r}.")
    return provider, name


@frozen
class Reply:
    """The answer to a request. A question that is not rejected has one tuple of `answers` per question."""

    approved: bool
    always: bool = False
    message: str | None = None
    answers: tuple[tuple[str, ...], ...] = ()


class Backend(ABC):
    """Commands raise `NoEffect` when a failure certainly changed nothing, and `ConnectError` when unsure."""

    name: ClassVar[str]
    traits: ClassVar[Traits] = Traits()
    heartbeat: ClassVar[float]
    greeting_timeout: ClassVar[float] = 3.0
    can_poll: ClassVar[bool] = True
    """False where fetches travel on the stream's own connection."""
    prompt_options: ClassVar[frozenset[str]] = frozenset()
    """Which of model, agent, attachments and steer the server takes."""

    def __init__(self, http: Http, settings: Settings) -> None:
        self.http = http
        self.settings = settings
        self.stream_timeout = settings.stream_timeout or 2.5 * self.heartbeat
        self.version: str | None = None

    @abstractmethod
    async def recognise(self) -> bool:
        """Whether this is our kind of server. Sends only GETs, imports no extra, and may set `version`."""

    async def open(self) -> None:  # noqa: B027
        """Called once, before anything else is asked of a recognised server: import extras, log in."""

    async def close(self) -> None:  # noqa: B027
        """Release whatever outlives a stream."""

    @abstractmethod
    async def stream(self, sink: Sink) -> None:
        """One connection: pass `Greeted` and then every fact to `sink`, and return or raise when it ends."""

    async def fetch(self, fetch: Fetch) -> Snapshots:
        """An answer may hold more snapshots than were asked for."""
        by_kind = {
            FetchKind.SESSIONS: self.fetch_sessions,
            FetchKind.STATUS: self.fetch_status,
            FetchKind.REQUESTS: self.fetch_requests,
            FetchKind.SESSION: self.fetch_session,
            FetchKind.TRANSCRIPT: self.fetch_transcript,
            FetchKind.TODOS: self.fetch_todos,
        }
        return await by_kind[fetch.kind](fetch)

    @abstractmethod
    async def fetch_sessions(self, fetch: Fetch) -> Snapshots: ...

    @abstractmethod
    async def fetch_status(self, fetch: Fetch) -> Snapshots: ...

    @abstractmethod
    async def fetch_session(self, fetch: Fetch) -> Snapshots:
        """Raises `SessionNotFound` if it is gone, as may any fetch or command about one session."""

    @abstractmethod
    async def fetch_transcript(self, fetch: Fetch) -> Snapshots: ...

    async def fetch_requests(self, fetch: Fetch) -> Snapshots:
        """Follows each status answer that shows work. Not needed where that answer lists the requests."""
        return ()

    async def fetch_todos(self, fetch: Fetch) -> Snapshots:
        return ()

    @abstractmethod
    async def create_session(self, title: str | None, directory: str | None) -> SessionInfo: ...

    async def create_successor(self, stalled: Session) -> SessionInfo:
        """A fresh session that can take a stalled one's prompt."""
        return await self.create_session(stalled.title or None, stalled.directory)

    def check(self, prompt: Prompt) -> None:  # noqa: B027
        """Raise ValueError if the prompt cannot be sent as it is, before it is held."""

    @abstractmethod
    async def send(self, session: Session, prompt: Prompt) -> None:
        """Return once the server has accepted the prompt."""

    async def holds(self, session: Session, prompt: Prompt) -> bool:
        """Whether the server has the prompt somewhere other than in its transcript."""
        return False

    @abstractmethod
    async def abort(self, session: Session) -> None: ...

    @abstractmethod
    async def reply(self, session: Session, request: Request, reply: Reply) -> bool:
        """False if the request is gone."""

    async def delete_session(self, session: Session) -> None:
        raise self.unsupported("delete sessions")

    def forget(self, session_id: str) -> None:  # noqa: B027
        """The session was deleted, by anyone: drop whatever is kept about it."""

    async def diff(self, session: Session, messages: Transcript) -> Sequence[FileDiff]:
        raise self.unsupported("report diffs")

    def unsupported(self, what: str) -> Unsupported:
        return Unsupported(f"The {self.name} backend cannot {what}. See the table of servers in the docs.")
