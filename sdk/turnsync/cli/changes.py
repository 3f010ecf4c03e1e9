"""`turnsync watch` into a pipe: one line for each change."""

from datetime import UTC, datetime
from typing import Any

from attrs import asdict

from turnsync import (
    Client,
    Connection,
    ConnectionChanged,
    ConnectionState,
    Overflowed,
    Session,
    SessionChanged,
    SessionRemoved,
    TurnEnded,
)
from turnsync.cli.output import write
from turnsync.cli.records import to_json
from turnsync.cli.table import title_of
from turnsync.display.text import one_line, tree, waiting_for


class ChangeLog:
    def __init__(self, client: Client, *, as_json: bool) -> None:
        self._client = client
        self._as_json = as_json
        self._reported: dict[str, Session] = {}
        self._connection: object = None

    def run(self) -> None:
        with self._client.events() as events:
            self._catch_up()
            for event in events:
                if isinstance(event, SessionChanged):
                    self._on_session(event.session)
                elif isinstance(event, TurnEnded):
                    self._on_turn_end(event)
                elif isinstance(event, SessionRemoved):
                    self._on_removal(event.session_id)
                elif isinstance(event, ConnectionChanged):
                    self._on_connection(event.connection)
                elif isinstance(event, Overflowed):
                    self._report(
                        "overflow", f"overflow  missed {event.dropped} events", dropped=event.dropped
                    )
                    self._catch_up()
        self._on_connection(self._client.connection)

    def _catch_up(self) -> None:
        self._on_connection(self._client.connection)
        sessions = dict(self._client.sessions.items())
        for session_id in self._reported.keys() - sessions.keys():
            self._on_removal(session_id)
        for _, session in tree(sessions.values()):
            self._on_session(session)

    def _on_connection(self, connection: Connection) -> None:
        if connection.state is ConnectionState.FAILED and connection.error:
            raise connection.error
        # Each failed attempt to reconnect may word its error differently.
        if connection.state != self._connection:
            self._connection = connection.state
            text = f"{connection.state:9} {one_line(str(connection.error or self._client.url))}"
            self._report("connection", text, state=connection.state, error=connection.error)

    def _on_session(self, session: Session) -> None:
        before, self._reported[session.id] = self._reported.get(session.id), session
        if before is None or _gist(before) != _gist(session):
            text = self._line(session.state, session.id, waiting_for(session))
            self._report("session", text, **asdict(session, recurse=False))

    def _on_turn_end(self, end: TurnEnded) -> None:
        text = self._line(end.outcome, end.session_id, end.error)
        self._report(
            "turn_ended", text, id=end.session_id, outcome=end.outcome, reason=end.reason, error=end.error
        )

    def _on_removal(self, session_id: str) -> None:
        if session_id in self._reported:
            self._report("removed", self._line("removed", session_id), id=session_id)
            del self._reported[session_id]

    def _line(self, word: str, session_id: str, detail: str | None = None) -> str:
        session = self._reported.get(session_id)
        cells = (
            one_line(session_id),
            title_of(session) if session else "",
            detail and f"({one_line(detail)})",
        )
        return f"{word:9} {'  '.join(filter(None, cells))}"

    def _report(self, kind: str, text: str, /, **fields: Any) -> None:
        now = datetime.now(UTC)
        if self._as_json:
            write(to_json({"type": kind, "time": now, **fields}) + "\n")
        else:
            write(f"{now.astimezone():%H:%M:%S} {text}\n")


def _gist(session: Session) -> object:
    return session.state, session.title, session.parent_id, session.requests, session.retry
