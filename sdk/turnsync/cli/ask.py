"""`turnsync ask`."""

import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from math import inf
from queue import Empty, SimpleQueue

from attrs import asdict, frozen

from turnsync import (
    Client,
    ConnectionChanged,
    ConnectionState,
    Event,
    MessageChanged,
    Outcome,
    Request,
    SessionChanged,
    TextDelta,
    Turn,
    TurnResult,
    TurnsyncError,
)
from turnsync.cli.exits import STOP_SIGNALS, Exit, killed_by
from turnsync.cli.keyboard import Keyboard, Typed
from turnsync.cli.narration import Narration
from turnsync.cli.output import note, write
from turnsync.cli.records import to_json
from turnsync.cli.requests import Policy, Requests
from turnsync.display.text import waiting_for


@frozen
class Asking:
    prompt: str
    session_id: str | None
    model: str | None
    agent: str | None
    attachments: Sequence[str]
    policy: Policy
    timeout: float | None
    as_json: bool
    quiet: bool


@frozen
class _Stop:
    status: int


def latest_session(client: Client) -> str:
    own = [session for session in client.sessions.values() if session.parent_id is None]
    if not own:
        raise TurnsyncError("There is no session to continue. Leave out --continue to start one.")
    return max(own, key=lambda each: each.last_activity_at.timestamp() if each.last_activity_at else 0).id


class Conversation:
    """One prompt. Text, events, typed lines and signals all meet in one queue, read by the main thread."""

    def __init__(self, client: Client, asking: Asking) -> None:
        self._client = client
        self._asking = asking
        self._inbox: SimpleQueue[object] = SimpleQueue()
        self._narration = Narration(quiet=asking.quiet)
        self._requests = Requests(client, asking.policy, self._narration, Keyboard(self._inbox.put))
        self._held: list[object] = []
        self._connection = ConnectionState.LIVE
        self._retry = ""

    def run(self) -> int:
        """Returns the exit status."""
        asking, client = self._asking, self._client
        # A title saves the server a model call.
        title = " ".join(asking.prompt[:200].split())[:60] or None
        self._session_id = asking.session_id or client.create_session(title=title).id
        if not asking.quiet:
            client.messages(self._session_id)  # From now on the transcript is live, and shows tool calls.
        with client.subscribe(self._on_event), self._catching_signals():
            turn = self._send()
            threading.Thread(target=self._read, args=(turn,), name="turnsync-answer", daemon=True).start()
            try:
                end = self._follow()
            except Exception:
                # Nobody would be left to read the answer, or to answer a request.
                self._requests.withdraw()
                with suppress(TurnsyncError):
                    turn.abort()
                raise
        self._requests.withdraw()
        if isinstance(end, TurnResult):
            self._report(end)
            return Exit.OK if end.outcome is Outcome.COMPLETED else Exit.NOT_COMPLETED
        self._abort(turn, end)
        return end.status

    def _send(self) -> Turn:
        asking, client = self._asking, self._client
        if asking.session_id and (session := client.sessions.get(self._session_id)) and session.working:
            self._narration.progress("The session is working. The prompt is held until it is done.")
        try:
            return client.send(
                self._session_id,
                asking.prompt,
                on_request=self._inbox.put,
                model=asking.model,
                agent=asking.agent,
                attachments=asking.attachments,
            )
        except (TurnsyncError, ValueError, OSError):
            with suppress(TurnsyncError):
                if not asking.session_id and not client.messages(self._session_id):
                    client.delete_session(self._session_id)
            raise

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """The first signal aborts the turn. A second one ends the command at once."""
        usual = {each: handler for each in STOP_SIGNALS if callable(handler := signal.getsignal(each))}

        def restore() -> None:
            for each, handler in usual.items():
                signal.signal(each, handler)

        def on_signal(number: int, _: object) -> None:
            restore()
            self._inbox.put(_Stop(killed_by(number)))

        for each in usual:
            signal.signal(each, on_signal)
        try:
            yield
        finally:
            restore()

    def _on_event(self, event: Event) -> None:
        if not isinstance(event, TextDelta):
            self._inbox.put(event)

    def _read(self, turn: Turn) -> None:
        try:
            for piece in () if self._asking.as_json else turn.text_stream:
                self._inbox.put(piece)
            self._inbox.put(turn.wait())
        except Exception as error:
            self._inbox.put(error)

    def _follow(self) -> TurnResult | _Stop:
        timeout = self._asking.timeout
        deadline = time.monotonic() + (timeout or inf)
        while (left := deadline - time.monotonic()) > 0:
            try:
                # Not for long, since a signal that another thread received does not end this wait.
                item = self._inbox.get(timeout=min(left, 1.0))
            except Empty:
                continue
            if isinstance(item, TurnResult):
                self._requests.forget_dead()
            if isinstance(item, TurnResult | _Stop):
                return item
            if isinstance(item, Exception):
                raise item
            if isinstance(item, Request):
                self._requests.add(item)
            elif isinstance(item, Typed):
                self._requests.on_typed(item)
            else:
                self._held.append(item)
            self._requests.forget_dead()
            self._show_held()
            self._requests.take_next()
        return _Stop(Exit.TIMED_OUT)

    def _show_held(self) -> None:
        """Nothing is printed over an open prompt."""
        if self._requests.is_prompting:
            return
        held, self._held = self._held, []
        for item in held:
            if isinstance(item, str):
                self._narration.answer(item)
            elif isinstance(item, MessageChanged) and item.session_id == self._session_id:
                self._show_tools(item.message_id)
            elif isinstance(item, SessionChanged) and item.session_id == self._session_id:
                retry = waiting_for(item.session) if item.session.retry and not item.session.requests else ""
                if retry not in ("", self._retry):
                    self._narration.progress(f"Retrying, {retry}")
                self._retry = retry
            elif isinstance(item, ConnectionChanged):
                self._show_connection(item)

    def _show_tools(self, message_id: str) -> None:
        for message in reversed(self._client.loaded_messages(self._session_id) or ()):
            if message.id == message_id:
                self._narration.tools(message)
                return

    def _show_connection(self, change: ConnectionChanged) -> None:
        state = change.connection.state
        if state not in (self._connection, ConnectionState.FAILED):
            self._connection = state
            self._narration.progress(f"The connection is {state}. {change.connection.error or ''}")

    def _abort(self, turn: Turn, stop: _Stop) -> None:
        with suppress(OSError):
            self._narration.make_room()
        why = "Timed out" if stop.status == Exit.TIMED_OUT else "Interrupted"
        note(f"{why}. Aborting the turn; Ctrl-C leaves without waiting.", "yellow")
        try:
            turn.abort()
        except TurnsyncError as error:
            note(f"The turn may still be running in {turn.session_id}. {error}", "red")
        if turn.result:
            self._report(turn.result)
        else:
            self._narration.end_answer()

    def _report(self, result: TurnResult) -> None:
        self._show_held()
        if self._asking.as_json:
            fields = asdict(result, recurse=False, filter=lambda field, _: field.name != "messages")
            write(to_json({**fields, "cost": result.cost}) + "\n")
        for message in result.messages:
            self._narration.tools(message)
        self._narration.end_answer()
        if result.outcome is not Outcome.COMPLETED:
            note(f"Turn {result.outcome}" + (f": {result.error}" if result.error else "."), "red")
        self._narration.progress(f"To go on: --session {result.session_id}")
