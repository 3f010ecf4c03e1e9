"""What a notebook shows for turnsync's values. It needs no extra, runs no script and loads nothing."""

from turnsync import AsyncClient, AsyncTurn, Client, Message, Session, Sessions, Transcript, Turn, TurnResult
from turnsync.display import html_messages, html_sessions, markup


def render(value: object) -> str:
    """A self-contained fragment of bounded size, in which everything that a server said is text."""
    return markup.root(markup.STYLE + _body(value))


def _body(value: object) -> str:
    match value:
        case Client() | AsyncClient():
            sessions = value.sessions.values()
            status = html_sessions.connection(value.backend, value.url, value.connection, sessions)
            return status + html_sessions.table(sessions)
        case Sessions():
            sessions = value.values()
            return markup.head(markup.muted(html_sessions.census(sessions))) + html_sessions.table(sessions)
        case Session():
            return html_sessions.session(value)
        case Message():
            return html_messages.message(value)
        case Transcript():
            return html_messages.transcript(value)
        case TurnResult():
            return html_messages.result(value)
        case Turn() | AsyncTurn():
            return _body(value.result) if value.result else _open_turn(value)
    raise TypeError(f"turnsync has no display for a {type(value).__name__}.")


def _open_turn(turn: Turn | AsyncTurn) -> str:
    hint = "<code>wait()</code> gives its result, and <code>text_stream</code> its text as it comes."
    return markup.head(f"<b>{markup.line(repr(turn)[1:-1])}</b>", markup.muted(hint))
