"""The frozen values that users read."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from enum import StrEnum
from importlib import import_module
from typing import Any

from attrs import field, frozen

from turnsync.errors import TurnsyncError


class Status(StrEnum):
    """The server's own word for a session."""

    IDLE = "idle"
    BUSY = "busy"
    RETRY = "retry"


class State(StrEnum):
    """What to show for a session."""

    WAITING = "waiting"
    RETRYING = "retrying"
    WORKING = "working"
    IDLE = "idle"
    UNKNOWN = "unknown"


class Outcome(StrEnum):
    """How a turn ended."""

    COMPLETED = "completed"
    FAILED = "failed"
    ABORTED = "aborted"
    INTERRUPTED = "interrupted"
    LOST = "lost"


class EndReason(StrEnum):
    """How the mirror learnt that a turn ended."""

    EVENT = "event"
    ERROR = "error"
    IDLE = "idle"
    SNAPSHOT = "snapshot"
    LAST_STEP = "last_step"
    NEXT_TURN = "next_turn"
    DELETED = "deleted"
    EVICTED = "evicted"
    TIMEOUT = "timeout"
    DISCONNECTED = "disconnected"


class ConnectionState(StrEnum):
    """The health of the link to the server."""

    CONNECTING = "connecting"
    LIVE = "live"
    POLLING = "polling"
    RECONNECTING = "reconnecting"
    FAILED = "failed"
    CLOSED = "closed"


class Role(StrEnum):
    """Who wrote a message."""

    USER = "user"
    ASSISTANT = "assistant"
    SYSTEM = "system"


class ToolState(StrEnum):
    """Where a tool call stands. Only `failed` is an error."""

    PENDING = "pending"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    REJECTED = "rejected"
    INTERRUPTED = "interrupted"
    DEFERRED = "deferred"
    OUTCOME_UNKNOWN = "outcome_unknown"


class RequestKind(StrEnum):
    """What a request asks for."""

    PERMISSION = "permission"
    QUESTION = "question"


class Displayable:
    """Gives a value its notebook display."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        # Loaded by name, since displays depend on the models and not the other way round.
        html: str = import_module("turnsync.display.html").render(self)
        return html


def _brief(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:59] + "…")


@frozen
class Tokens:
    """Tokens used by a message or a session."""

    input: int = 0
    output: int = 0
    reasoning: int = 0
    cache_read: int = 0
    cache_write: int = 0

    @property
    def total(self) -> int:
        return self.input + self.output + self.reasoning + self.cache_read + self.cache_write


NO_TOKENS = Tokens()


@frozen
class Retry:
    """The server is waiting to call its model provider again."""

    attempt: int
    reason: str = ""
    next_at: datetime | None = None


@frozen
class Todo:
    """One item of the agent's plan."""

    text: str
    status: str = "pending"
    priority: str = ""


@frozen
class FileDiff:
    """What a turn changed in one file."""

    path: str
    patch: str = ""
    additions: int = 0
    deletions: int = 0


@frozen
class Question:
    """One question of a request. `options` are labels; `descriptions` has one entry for each."""

    text: str
    header: str = ""
    options: tuple[str, ...] = ()
    descriptions: tuple[str, ...] = ()
    multiple: bool = False


@frozen
class Request:
    """A permission or a set of questions that a session is waiting on.

    `action` is what the agent wants to use (`bash`), `targets` what on (the commands or paths), and
    `always` the patterns that `approve(always=True)` would allow from now on.
    """

    id: str
    session_id: str
    kind: RequestKind
    action: str = ""
    targets: tuple[str, ...] = ()
    always: tuple[str, ...] = field(default=(), repr=False)
    questions: tuple[Question, ...] = ()
    details: Mapping[str, Any] = field(factory=dict, hash=False, repr=False)
    message_id: str | None = field(default=None, repr=False)
    call_id: str | None = field(default=None, repr=False)

    @property
    def title(self) -> str:
        """All that is being asked, as one text for a person to decide on."""
        if self.questions:
            return " ".join(question.text for question in self.questions)
        return ": ".join(filter(None, (self.action, ", ".join(self.targets))))


@frozen
class TextPart:
    """Text. It is `incomplete` while it stops at a hole that only its full text can fill."""

    id: str
    text: str = ""
    done: bool = True
    incomplete: bool = False
    truncated: bool = False
    synthetic: bool = False
    """The server added it to a prompt; no person typed it."""


@frozen
class ReasoningPart:
    """The model's reasoning. Its fields mean the same as those of `TextPart`."""

    id: str
    text: str = ""
    done: bool = True
    incomplete: bool = False
    truncated: bool = False


@frozen
class ToolPart:
    """A tool call. `call_id` is the model's id for it; `child_session_id` is the subagent it started."""

    id: str
    name: str = ""
    state: ToolState = ToolState.PENDING
    input: Mapping[str, Any] = field(factory=dict, hash=False)
    output: str = ""
    error: str | None = None
    title: str = ""
    started_at: datetime | None = None
    ended_at: datetime | None = None
    child_session_id: str | None = None
    truncated: bool = False
    call_id: str = ""

    @property
    def done(self) -> bool:
        return self.state not in (ToolState.PENDING, ToolState.RUNNING)


@frozen
class FilePart:
    """An attached file. `url` may be a `data:` URL."""

    id: str
    name: str = ""
    mime: str = ""
    url: str = field(default="", repr=_brief)


@frozen
class CompactionPart:
    """Marks the place where the server condensed the conversation."""

    id: str
    automatic: bool = True


Part = TextPart | ReasoningPart | ToolPart | FilePart | CompactionPart


@frozen(repr=False)
class Message(Displayable):
    """One message. No person typed a `synthetic` one; a `summary` is the text of a compaction."""

    id: str
    role: Role
    parts: tuple[Part, ...] = ()
    done: bool = True
    error: str | None = None
    paused: bool = False
    interrupted: bool = False
    synthetic: bool = False
    summary: bool = False
    created_at: datetime | None = None
    completed_at: datetime | None = None
    model: str | None = None
    agent: str | None = None
    tokens: Tokens = NO_TOKENS
    cost: float = 0.0
    trace_id: str | None = None

    @property
    def text(self) -> str:
        """The text parts with a blank line between them, less what the server added to a prompt."""
        texts = (part for part in self.parts if isinstance(part, TextPart) and part.text)
        return "\n\n".join(part.text for part in texts if self.synthetic or not part.synthetic)

    def __repr__(self) -> str:
        return f"<Message {self.id!r} {self.role} {_brief(self.text)}>"


class Transcript(Displayable, tuple[Message, ...]):
    """A tuple of messages, in the server's order."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"<Transcript of {len(self)} messages{f', ending {self[-1]!r}' if self else ''}>"


@frozen(repr=False)
class Session(Displayable):
    """One session as it stood when it was read. Read `client.sessions` again for a newer one."""

    id: str
    title: str = ""
    directory: str | None = None
    parent_id: str | None = None
    state: State = State.UNKNOWN
    status: Status = Status.IDLE
    turn_active: bool = False
    working: bool = False
    tree_working: bool = False
    retry: Retry | None = None
    started_at: datetime | None = None
    last_activity_at: datetime | None = None
    created_at: datetime | None = None
    requests: tuple[Request, ...] = ()
    background_pending: int = 0
    todos: tuple[Todo, ...] = ()
    tokens: Tokens = NO_TOKENS
    cost: float = 0.0

    def __repr__(self) -> str:
        return f"<Session {self.id!r} {_brief(self.title)} {self.state}>"


@frozen
class Connection:
    """The link to the server. `resyncs` counts completed reconciles, the first one included."""

    state: ConnectionState = ConnectionState.CONNECTING
    resyncs: int = 0
    error: TurnsyncError | None = None
    server_version: str | None = None


@frozen(repr=False)
class TurnResult(Displayable):
    """How a turn ended. `messages` runs from its prompt to its end."""

    session_id: str
    outcome: Outcome
    text: str = ""
    error: str | None = None
    messages: Transcript = field(factory=Transcript)
    started_at: datetime | None = None
    ended_at: datetime | None = None

    @property
    def cost(self) -> float:
        return sum(message.cost for message in self.messages)

    def __repr__(self) -> str:
        return f"<TurnResult {self.outcome} {_brief(self.error or self.text)}>"
