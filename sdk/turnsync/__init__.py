"""A live, self-correcting mirror of an agent server's sessions."""

from importlib import import_module
from typing import TYPE_CHECKING

from turnsync.display.frames import to_pandas
from turnsync.display.monitor import monitor
from turnsync.errors import (
    AuthError,
    ConnectError,
    ProtocolError,
    SessionBusy,
    SessionNotFound,
    TurnsyncError,
    Unsupported,
)
from turnsync.events import (
    ConnectionChanged,
    Event,
    MessageChanged,
    Overflowed,
    RequestAsked,
    RequestSettled,
    Resynced,
    SessionChanged,
    SessionEvent,
    SessionRemoved,
    Skipped,
    StallRecovered,
    StatusChanged,
    TextDelta,
    TodosChanged,
    TurnEnded,
    TurnStarted,
    Unrecognised,
)
from turnsync.export import to_chat_messages
from turnsync.models import (
    CompactionPart,
    Connection,
    ConnectionState,
    EndReason,
    FileDiff,
    FilePart,
    Message,
    Outcome,
    Part,
    Question,
    ReasoningPart,
    Request,
    RequestKind,
    Retry,
    Role,
    Session,
    State,
    Status,
    TextPart,
    Todo,
    Tokens,
    ToolPart,
    ToolState,
    Transcript,
    TurnResult,
)

if TYPE_CHECKING:
    from turnsync.client.aio import AsyncClient, AsyncTurn, aconnect
    from turnsync.client.blocking import Client, Turn, connect
    from turnsync.client.options import StallRecovery
    from turnsync.client.views import Sessions, Subscription
    from turnsync.store import Store
else:
    # These bring in asyncio and httpx, so they load on first use.
    _LAZY = {
        "client.aio": ("AsyncClient", "AsyncTurn", "aconnect"),
        "client.blocking": ("Client", "Turn", "connect"),
        "client.options": ("StallRecovery",),
        "client.views": ("Sessions", "Subscription"),
        "store": ("Store",),
    }

    def __getattr__(name):
        for module, names in _LAZY.items():
            if name in names:
                return globals().setdefault(name, getattr(import_module(f"{__name__}.{module}"), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "AsyncClient",
    "AsyncTurn",
    "AuthError",
    "Client",
    "CompactionPart",
    "ConnectError",
    "Connection",
    "ConnectionChanged",
    "ConnectionState",
    "EndReason",
    "Event",
    "FileDiff",
    "FilePart",
    "Message",
    "MessageChanged",
    "Outcome",
    "Overflowed",
    "Part",
    "ProtocolError",
    "Question",
    "ReasoningPart",
    "Request",
    "RequestAsked",
    "RequestKind",
    "RequestSettled",
    "Resynced",
    "Retry",
    "Role",
    "Session",
    "SessionBusy",
    "SessionChanged",
    "SessionEvent",
    "SessionNotFound",
    "SessionRemoved",
    "Sessions",
    "Skipped",
    "StallRecovered",
    "StallRecovery",
    "State",
    "Status",
    "StatusChanged",
    "Store",
    "Subscription",
    "TextDelta",
    "TextPart",
    "Todo",
    "TodosChanged",
    "Tokens",
    "ToolPart",
    "ToolState",
    "Transcript",
    "Turn",
    "TurnEnded",
    "TurnResult",
    "TurnStarted",
    "TurnsyncError",
    "Unrecognised",
    "Unsupported",
    "aconnect",
    "connect",
    "monitor",
    "to_chat_messages",
    "to_pandas",
]
