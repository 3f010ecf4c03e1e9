"""The live monitor. Events only mark it as out of date; a thread of its own redraws it at a steady pace."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from typing import Any, Self

import ipywidgets  # type: ignore[import-untyped]

from turnsync import AsyncClient, Client
from turnsync.client.notebook import close_on_rerun
from turnsync.display import html_sessions, markup
from turnsync.display.request_form import FORM_STYLE, RequestForm
from turnsync.display.timeline import LEGEND, Timeline
from turnsync.events import ConnectionChanged, Event, Overflowed, SessionChanged, SessionRemoved
from turnsync.models import ConnectionState, Session

_PAUSE = 0.2
_TICK = 1.0
_LONGEST_WINDOW = 365 * 86_400
_CHANGES = frozenset((SessionChanged, SessionRemoved, ConnectionChanged, Overflowed))
_ENDED = (ConnectionState.CLOSED, ConnectionState.FAILED)


class Monitor:
    """Make one with `turnsync.monitor`. `widget` is the ipywidget, for use in a layout of your own."""

    def __init__(self, client: Client | AsyncClient, rows: int, window: float) -> None:
        if not isinstance(client, Client | AsyncClient):
            raise TypeError(
                f"Pass a client from connect() or `await aconnect()`, not a {type(client).__name__}."
            )
        if not isinstance(rows, int) or rows < 1:
            raise ValueError(f"rows must be a whole number above zero, not {rows!r}.")
        if not 0 < window <= _LONGEST_WINDOW:
            raise ValueError(
                f"window must be a number of seconds above zero and up to a year, not {window!r}."
            )
        self._client, self._rows = client, rows
        self._loop = _running_loop() if isinstance(client, AsyncClient) else None
        self._timeline, self._timeline_lock = Timeline(window), threading.Lock()
        self._outdated, self._stopping = threading.Event(), threading.Event()
        self._forms: dict[str, RequestForm] = {}
        self._status, self._requests, self._table = ipywidgets.HTML(), ipywidgets.VBox(), ipywidgets.HTML()
        style = ipywidgets.HTML(markup.STYLE + FORM_STYLE, layout={"display": "none"})
        self.widget = ipywidgets.VBox([style, self._status, self._requests, self._table])
        self.widget.add_class("turnsync-monitor")
        self.widget.observe(lambda change: self._stop(), "comm")

        # Held so that no event is noted before the older states that it follows.
        with self._timeline_lock:
            self._subscription = client.subscribe(self._on_event)
            self._timeline.catch_up(client.sessions.values(), datetime.now(UTC))
        self._draw()
        self._thread = threading.Thread(target=self._keep_drawing, name="turnsync-monitor", daemon=True)
        self._thread.start()
        close_on_rerun(self, self._stop, kind="monitor")

    @property
    def closed(self) -> bool:
        return not self._thread.is_alive()

    def close(self) -> None:
        """Stop updating and take the buttons away. The last picture stays, and so does the client."""
        self._stop()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Monitor of {self._client.url}{', closed' if self.closed else ''}>"

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        view = self.widget._repr_mimebundle_(**options) if self.widget.comm else {}
        return {**view, "text/plain": repr(self)}

    def _stop(self) -> None:
        self._stopping.set()
        self._outdated.set()

    def _on_event(self, event: Event) -> None:
        if type(event) not in _CHANGES:
            return
        with self._timeline_lock:
            now = datetime.now(UTC)
            if isinstance(event, SessionChanged):
                self._timeline.note(event.session, now)
            elif isinstance(event, SessionRemoved):
                self._timeline.forget(event.session_id)
            elif isinstance(event, Overflowed):
                self._timeline.catch_up(self._client.sessions.values(), now)
        self._outdated.set()

    def _keep_drawing(self) -> None:
        try:
            while not self._stopping.is_set():
                with self._timeline_lock:
                    moving = self._timeline.moving
                self._outdated.wait(_TICK if moving else None)
                self._outdated.clear()
                self._draw()
                self._stopping.wait(_PAUSE)
        finally:
            # After an error too, since a frozen picture must not go on saying that it is live.
            self._stop()
            self._subscription.close()
            self._draw()

    def _draw(self) -> None:
        client = self._client
        link, sessions = client.connection, client.sessions.values()
        if link.state in _ENDED:
            self._stop()
        stopped = self._stopping.is_set()
        if stopped and link.state not in _ENDED:
            status = markup.head(markup.badge("stopped"), markup.muted("This monitor no longer updates."))
        else:
            status = html_sessions.connection(client.backend, client.url, link, sessions)
        self._status.value = markup.root(status)
        unlisted = self._show_requests(() if stopped else sessions)
        with self._timeline_lock:
            table = html_sessions.table(sessions, self._rows, self._timeline.column(datetime.now(UTC)))
            table += LEGEND if self._timeline.spans else ""
        if stopped or link.state is ConnectionState.RECONNECTING:
            table = f'<div class="ts-stale">{table}</div>'
        self._table.value = markup.root(markup.left_out(unlisted, "more request") + table)

    def _show_requests(self, sessions: Collection[Session]) -> int:
        """A form lasts as long as its request, so typed answers stay. Returns how many did not fit."""
        asked = {
            request.id: (request, each)
            for each in sessions
            for request in each.requests
            if request.session_id == each.id
        }
        gone = [self._forms.pop(key) for key in list(self._forms) if key not in asked]
        for key, (request, session) in asked.items():
            if key not in self._forms and len(self._forms) < html_sessions.REQUESTS:
                self._forms[key] = RequestForm(self._client, request, session, self._complete)
        self._requests.children = [form.widget for form in self._forms.values()]
        for form in gone:
            form.close()
        return len(asked) - len(self._forms)

    def _complete(self, command: Callable[[], Any]) -> Any:
        """Run a command of either client to its end. Blocks, so it is never called on the kernel's thread."""
        outcome = command()
        if self._loop and inspect.iscoroutine(outcome):
            return asyncio.run_coroutine_threadsafe(outcome, self._loop).result()
        return outcome


def _running_loop() -> asyncio.AbstractEventLoop:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        raise RuntimeError("Call monitor() on the event loop that runs this async client.") from None
