"""All that a chat page shows, read from the mirror at one moment."""

from attrs import frozen

from turnsync import (
    AsyncClient,
    Client,
    Connection,
    ConnectionState,
    Outcome,
    Request,
    Session,
    State,
    TurnResult,
    TurnsyncError,
)
from turnsync.chat.blocks import Bubble, bubbles
from turnsync.display.text import elapsed, one_line, tree, waiting_for

_NOTICES = {
    ConnectionState.CONNECTING: "Connecting to the server…",
    ConnectionState.RECONNECTING: "Reconnecting to the server. What you see may be out of date.",
    ConnectionState.POLLING: "The live stream is not getting through, so updates come slowly.",
    ConnectionState.FAILED: "The connection failed.",
    ConnectionState.CLOSED: "The connection is closed.",
}
_REACHABLE = (ConnectionState.LIVE, ConnectionState.POLLING)


@frozen
class View:
    """A page's content. It is all plain text, to be escaped wherever HTML or Markdown is understood."""

    sessions: tuple[tuple[str, str, State], ...]
    """The id, one-line title and state of each listed session, busy ones first."""
    notice: str = ""
    """What is wrong with the connection, if anything."""
    session: Session | None = None
    bubbles: tuple[Bubble, ...] = ()
    requests: tuple[Request, ...] = ()
    status: str = ""
    """What the session is doing and for how long. Empty when it is idle."""
    can_stop: bool = False
    can_retry: bool = False


def view(client: Client, session_id: str | None, *, listed: int = 30) -> View:
    """Only a session's first view fetches anything. With no such session, `View.session` is None."""
    try:
        turns = client.turns(session_id) if session_id and _is_readable(client, session_id) else ()
    except TurnsyncError as error:
        return _view(client, session_id, listed, (), error)
    return _view(client, session_id, listed, turns)


async def aview(client: AsyncClient, session_id: str | None, *, listed: int = 30) -> View:
    """Like `view`, for the async client."""
    try:
        turns = await client.turns(session_id) if session_id and _is_readable(client, session_id) else ()
    except TurnsyncError as error:
        return _view(client, session_id, listed, (), error)
    return _view(client, session_id, listed, turns)


def _is_readable(client: Client | AsyncClient, session_id: str) -> bool:
    """A page must not hang on a fetch while the server is away."""
    at_hand = client.connection.state in _REACHABLE or client.loaded_messages(session_id) is not None
    return at_hand and session_id in client.sessions


def _view(
    client: Client | AsyncClient,
    session_id: str | None,
    listed: int,
    turns: tuple[TurnResult, ...],
    error: TurnsyncError | None = None,
) -> View:
    sessions = dict(client.sessions.items())
    roots = [each for depth, each in tree(sessions.values()) if depth == 0][:listed]
    session = sessions.get(session_id or "")
    if session and session not in roots:
        roots.append(session)
    rows = tuple((each.id, one_line(each.title) or "Untitled", each.state) for each in roots)
    notice = _notice(client.connection) or one_line(
        f"This session could not be loaded. {error}" * bool(error)
    )
    if session is None:
        return View(rows, notice)
    can_stop = session.tree_working or bool(session.requests)
    can_retry = not can_stop and bool(turns) and turns[-1].outcome is not Outcome.COMPLETED
    shown = bubbles(client.loaded_messages(session.id) or (), turns, session.requests)
    return View(rows, notice, session, shown, session.requests, _status(session), can_stop, can_retry)


def _notice(connection: Connection) -> str:
    cause = connection.error if connection.state is ConnectionState.FAILED else None
    return one_line(f"{_NOTICES.get(connection.state, '')} {cause or ''}")


def _status(session: Session) -> str:
    words = {
        State.WORKING: "Working",
        State.WAITING: "Waiting for you",
        State.RETRYING: f"Retrying, {waiting_for(session)}",
        State.UNKNOWN: "State unknown",
    }.get(session.state, "")
    return " · ".join(filter(None, (one_line(words), elapsed(session))))
