"""What a backend tells the store, in no server's vocabulary.

Facts come from the stream, in order. Snapshots answer a `Fetch`. In both, a field that is left at its
default means "not said", and the store keeps what it knew.
"""

from collections.abc import Mapping, Sequence
from collections.abc import Set as AbstractSet
from datetime import datetime
from enum import Enum, auto
from typing import Any

from attrs import define, frozen

from turnsync.models import Message, Outcome, Part, Request, Retry, Status, Todo, Tokens
from turnsync.store.legs import Ledger, Listing


class Scope(Enum):
    """What one status request covers. Its key is "", the directory, or the session id."""

    SERVER = auto()
    DIRECTORY = auto()
    SESSION = auto()


@frozen
class Traits:
    """The ways in which servers differ that the rules must know about."""

    scope: Scope = Scope.SERVER
    max_scopes: int | None = None
    """How many scopes to ask about merely because they have recent sessions."""
    poll_every: float | None = None
    """Seconds between polls, where the stream does not announce every session."""
    streams_status: bool = True
    """False where the stream only hints (`Outdated`), and status always comes from snapshots."""
    answers_in_order: bool = False
    """Status answers travel on the stream, in its order, so no snapshot is ever ahead of it."""
    echoes_prompt_id: bool = True
    """False where our prompt can only be recognised by its text."""
    stores_outcomes: bool = True
    """False where a stopped turn reads in history like one that completed."""
    has_todos: bool = False
    retries_stalls: bool = False
    """The server retries a stalled run itself, and tells only the stream. Lost frames may hide that."""
    closes_within: float = 0.0
    """Seconds by which the closing of a stopped turn's last message may trail the idle, on a busy server."""
    retries_in_place: bool = False
    """A retry adds no message of its own: its steps join the turn that failed."""

    @property
    def stream_can_lag(self) -> bool:
        return self.streams_status and not self.answers_in_order


@frozen
class Ending:
    """How a turn ended."""

    outcome: Outcome
    error: str | None = None


@define
class Greeted:
    """The stream is subscribed. It is `resumed` if the server replays all that we missed."""

    resumed: bool = False


@define
class Gap:
    """Frames were lost or unreadable."""

    reason: str


@define
class Outdated:
    """Something changed that must be fetched: in one session, or else in the list of sessions."""

    session_id: str | None = None


@define
class UnknownFrame:
    type: str
    data: Mapping[str, Any]


@define
class ScopeDisposed:
    """The server dropped all running work in one scope, or else in all."""

    scope: str | None = None


@define
class SessionInfo:
    """What is known of a session. A `fresh` one was created just now, so it is idle and empty."""

    session_id: str
    title: str | None = None
    directory: str | None = None
    parent_id: str | None = None
    created_at: datetime | None = None
    updated_at: datetime | None = None
    tokens: Tokens | None = None
    cost: float | None = None
    background_pending: int | None = None
    shared: bool | None = None
    """It is a group chat, and not one person's."""
    fresh: bool = False


@define
class SessionDeleted:
    session_id: str


@define
class RunStarted:
    """An execution opened; a `RunEnded` will close it. Status checks do not show an `unreported` one."""

    session_id: str
    at: datetime | None = None
    unreported: bool = False


@define
class RunEnded:
    session_id: str
    ending: Ending


@define
class StatusReported:
    session_id: str
    status: Status
    seq: int | None = None
    retry: Retry | None = None


@define
class ErrorReported:
    """An error that may or may not end the turn."""

    session_id: str
    ending: Ending


@define
class MessageUpdated:
    """A message, with any parts that came with it. It also says what the message means for its turn."""

    session_id: str
    message: Message
    outcome: Outcome | None = None
    """The turn's outcome if this message proves to be its last."""
    continues: bool = False
    """Another step normally follows this one."""
    ends: Ending | None = None
    """The server has on record that the turn ended after this message."""
    retry: Retry | None = None
    prompt_id: str | None = None
    """The id that the sender gave this prompt, where it is not the message's id."""
    provisional: bool = False
    """The server will store this message under another id."""
    starts_turn: bool = False
    """The server has on record that this prompt began a turn, however the one before it ended."""


@define
class MessageRemoved:
    """In an answer, it names a provisional message that the transcript after it replaces."""

    session_id: str
    message_id: str
    and_later: bool = False


@define
class PartUpdated:
    """A whole part. The id of a part that takes deltas must be unique within its session."""

    session_id: str
    message_id: str
    part: Part
    live: bool = False
    """The backend knows that this is being produced now, and is not a copy."""


@define
class PartRemoved:
    session_id: str
    message_id: str
    part_id: str


@define
class Delta:
    session_id: str
    part_id: str
    text: str


@define
class RequestOpened:
    session_id: str
    request: Request


@define
class RequestClosed:
    session_id: str
    request_id: str
    rejected: bool = False


@define
class TodosUpdated:
    """The whole list. It is a fact and a snapshot alike."""

    session_id: str
    todos: tuple[Todo, ...]


SessionFact = (
    RunStarted
    | RunEnded
    | StatusReported
    | ErrorReported
    | MessageUpdated
    | MessageRemoved
    | PartUpdated
    | PartRemoved
    | Delta
    | RequestOpened
    | RequestClosed
    | TodosUpdated
)
Fact = SessionFact | Greeted | Gap | Outdated | UnknownFrame | ScopeDisposed | SessionInfo | SessionDeleted


@define
class SessionsSnapshot:
    """Sessions: all of them if `whole`. Asking about the `free_scopes` costs the server nothing."""

    sessions: Sequence[SessionInfo]
    whole: bool = True
    free_scopes: Sequence[str] = ()


@define
class Running:
    """A working session. `status` is None where the snapshot cannot tell busy from retrying."""

    status: Status | None = Status.BUSY
    retry: Retry | None = None
    started_at: datetime | None = None


@define
class StatusSnapshot:
    """The working sessions of one scope. All its others are idle, except the `unconfirmed`."""

    scope: str
    running: Mapping[str, Running]
    unconfirmed: AbstractSet[str] = frozenset()


@define
class RequestsSnapshot:
    """The live requests of one scope."""

    scope: str
    requests: Sequence[Request]


@define
class TranscriptSnapshot:
    """The newest messages, oldest first: all of them if `whole`. One that `may_lag` can lack the newest."""

    session_id: str
    messages: Sequence[MessageUpdated]
    whole: bool = True
    may_lag: bool = False


Snapshot = (
    SessionsSnapshot
    | StatusSnapshot
    | RequestsSnapshot
    | TranscriptSnapshot
    | Ledger
    | Listing
    | MessageRemoved
    | TodosUpdated
    | SessionInfo
    | SessionDeleted
)
