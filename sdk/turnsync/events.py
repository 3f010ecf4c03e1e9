"""The changes that `client.events()` yields. The mirror already shows a change when it is delivered."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from attrs import field, frozen

from turnsync.models import Connection, EndReason, Outcome, Request, Session, Status, Todo


@frozen
class Event:
    """Base class of all changes."""


@frozen
class SessionEvent(Event):
    """A change that concerns one session."""

    session_id: str


@frozen
class SessionChanged(SessionEvent):
    """A session appeared, or something other than its `last_activity_at` changed."""

    session: Session


@frozen
class SessionRemoved(SessionEvent):
    """A session was deleted or evicted."""


@frozen
class TurnStarted(SessionEvent):
    """A turn began. Sent once per turn."""

    started_at: datetime


@frozen
class TurnEnded(SessionEvent):
    """A turn ended. Sent once per turn."""

    outcome: Outcome
    reason: EndReason
    error: str | None = None


@frozen
class StatusChanged(SessionEvent):
    """The server's own status changed. A doubtful idle does not send this."""

    status: Status
    previous: Status


@frozen
class TextDelta(SessionEvent):
    """Text was appended to a part. After an outage only `Turn.text_stream` and the transcript are whole."""

    message_id: str
    part_id: str
    text: str


@frozen
class MessageChanged(SessionEvent):
    """A message was added, removed, or changed by something other than a delta."""

    message_id: str


@frozen
class TodosChanged(SessionEvent):
    """The agent's plan changed."""

    todos: tuple[Todo, ...]


@frozen
class RequestAsked(SessionEvent):
    """A session began to wait for a permission or an answer."""

    request: Request


@frozen
class RequestSettled(SessionEvent):
    """A request was answered, or died with its turn."""

    request: Request


@frozen
class StallRecovered(SessionEvent):
    """A stalled prompt was sent again in a fresh session."""

    new_session_id: str


@frozen
class ConnectionChanged(Event):
    """`client.connection` changed its state or its error."""

    connection: Connection


@frozen
class Resynced(Event):
    """A reconcile completed."""

    resyncs: int


@frozen
class Skipped(Event):
    """Frames were lost or could not be read. A reconcile follows."""

    reason: str


@frozen
class Unrecognised(Event):
    """The server sent an event that turnsync does not know."""

    type: str
    data: Mapping[str, Any] = field(hash=False)


@frozen
class Overflowed(Event):
    """This subscriber fell behind and missed its oldest events. Read the mirror to catch up."""

    dropped: int
