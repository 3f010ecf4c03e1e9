"""What a backend tells the store about a server that ends a run to ask, and resumes in a new one.

Each of those runs is a leg of the turn. Such a server has no status to trust: whether a session works
follows from its locks, its requests and its log together. All times here are the server's.
"""

from collections.abc import Sequence
from datetime import datetime
from enum import Enum, auto

from attrs import Factory, define, frozen

from turnsync.models import NO_TOKENS, Message, Part, Request, Tokens


def answer_id(first_leg_id: str) -> str:
    """The id of the one message that a turn's legs fold into."""
    return f"{first_leg_id}:answer"


@define
class Leg:
    """One run, as far as it is on record.

    `parts` has a `ToolPart` for each mention of a call: running when it is made, pending when it is
    asked about, and in its last state when it has a result.
    """

    id: str
    started_at: datetime | None = None
    written_at: datetime | None = None
    prompt: Message | None = None
    prompt_id: str | None = None
    """The id that we gave the prompt, if it is ours."""
    parts: list[Part] = Factory(list)
    replied_at: datetime | None = None
    """When the agent first wrote anything."""
    ended_at: datetime | None = None
    parked: bool = False
    """It ended in order to ask."""
    error: str | None = None
    tokens: Tokens = NO_TOKENS
    cost: float = 0.0
    trace_id: str | None = None


class GateState(Enum):
    OPEN = auto()
    ANSWERED = auto()
    TAKEN = auto()
    """A leg has acted on the answer."""
    WITHDRAWN = auto()


@define
class Gate:
    """A request, and what became of it. `resumed_as` is the id of its call in the leg that took it."""

    request: Request
    leg_id: str
    state: GateState
    changed_at: datetime | None = None
    approved: bool | None = None
    resumed_as: str | None = None


@frozen
class Locks:
    """A session's locks. `released` ones were taken from the leg `leg_id`, by a stop or by expiry."""

    session_id: str
    leg_id: str | None
    running: bool
    released: bool
    changed_at: datetime | None


@define
class Ledger:
    """A snapshot of one session. Its three sources were read at slightly different times."""

    locks: Locks
    legs: Sequence[Leg]
    gates: Sequence[Gate]
    read_at: datetime

    @property
    def session_id(self) -> str:
        return self.locks.session_id

    @property
    def written_at(self) -> datetime | None:
        return max((leg.written_at for leg in self.legs if leg.written_at), default=None)


@define
class Listing:
    """A snapshot of the listed sessions' locks. `asking` have open or answered gates; None if not known."""

    locks: Sequence[Locks]
    asking: frozenset[str] | None
    read_at: datetime


@define
class Seen:
    """What the store remembers of a session's last snapshots."""

    listed: Locks | None = None
    written_at: datetime | None = None
    over: str | None = None
    """The first leg of the newest turn that was seen to end."""
    answerable: frozenset[str] = frozenset()
    """The open requests, if nothing was running."""
    resuming: bool = False
