"""What both kinds of `Turn` read: one prompt's progress, its text and its result."""

import asyncio
import logging
import time
from collections.abc import Callable

from turnsync.backends.base import Prompt
from turnsync.client.driver import Driver
from turnsync.client.options import RequestHandler, seconds
from turnsync.client.waiting import Signal, Steps, Wait, until
from turnsync.errors import TurnsyncError
from turnsync.models import Outcome, TurnResult
from turnsync.store.cursor import TextCursor
from turnsync.store.runs import Ticket

log = logging.getLogger("turnsync")


class TurnState:
    def __init__(
        self, driver: Driver, session_id: str, prompt: Prompt | None, on_request: RequestHandler | None
    ) -> None:
        self._driver = driver
        self.session_id = session_id
        self.prompt = prompt
        self.on_request = on_request
        self.ticket: Ticket | None = None
        self.result: TurnResult | None = None
        self.failure: TurnsyncError | None = None
        self.aborted = False
        self.task: asyncio.Task[None] | None = None
        self.returned = asyncio.Event()
        """Set once `send` may return: the prompt is accepted, held or refused."""
        self.progressed = Signal()
        self.finished = Signal()
        self.unanswered: str | None = None
        """A request that blocks this turn and has no handler."""
        self._warned = False

    @property
    def done(self) -> bool:
        return self.result is not None or self.failure is not None

    @property
    def is_running(self) -> bool:
        return self.ticket is not None and self.ticket.is_running

    def withdraw(self) -> None:
        """Send nothing more for this turn. Unless its prompt is with the server, that ends it."""
        self.aborted, ticket = True, self.ticket
        if self.task and not self.done and (ticket is None or ticket.result):
            self.finish((ticket and ticket.result) or TurnResult(self.session_id, Outcome.ABORTED))
            self.task.cancel()

    def drop_ticket(self) -> None:
        ticket, self.ticket = self.ticket, None
        if ticket and not ticket.result:
            with self._driver.editing() as store:
                store.prompts.close(ticket)

    def finish(self, result: TurnResult | TurnsyncError) -> None:
        if not self.done:
            if isinstance(result, TurnResult):
                self.result = result
            else:
                self.failure = result
            self.drop_ticket()
            self.returned.set()
            self.wake()

    def end_unanswered(self, outcome: Outcome, error: str | None = None) -> None:
        self.finish(TurnResult(self.session_id, outcome, error=error))

    def wake(self) -> None:
        self.progressed.fire()
        self.finished.fire()

    def _result(self) -> TurnResult | None:
        """For those who are about to wait."""
        if self.failure:
            raise self.failure
        if self.unanswered and not self._warned and self._driver.store.mirror.requests.get(self.unanswered):
            self._warned = True
            log.warning(
                "Session %r is waiting for request %r, and this turn has no on_request. Pass on_request= "
                "to send(), or answer session.requests with client.approve(), reject() or answer().",
                self.session_id,
                self.unanswered,
            )
        return self.result

    def wait(self, timeout: float | None) -> Steps[TurnResult]:
        what = f"The turn in session {self.session_id!r} goes on. It did not end"
        return until(self.finished, self._result, timeout, what)

    def _reader(self) -> tuple[TextCursor, Callable[[TurnResult | None], str]]:
        cursor, driver = TextCursor(), self._driver

        def read(result: TurnResult | None) -> str:
            if result:
                return cursor.finish(result.text)
            with driver.lock:
                ticket = self.ticket
                record = ticket and driver.store.mirror.records.get(ticket.session_id)
                return cursor.read(ticket, record.log) if ticket and record and record.log else ""

        return cursor, read

    def text_stream(self) -> Steps[str]:
        _, read = self._reader()
        while True:
            version, result = self.progressed.version, self._result()
            if piece := read(result):
                yield piece
            if result:
                return
            yield Wait(self.progressed, version)

    def updates(self, min_interval: float) -> Steps[str]:
        return self._updates(seconds("min_interval", min_interval))

    def _updates(self, min_interval: float) -> Steps[str]:
        cursor, read = self._reader()
        shown = ""
        while True:
            version, result = self.progressed.version, self._result()
            read(result)
            text = cursor.text
            # While text is being read again after a rewrite, it is briefly shorter than it was.
            if text != shown and (result or not shown.startswith(text)):
                shown, due = text, time.monotonic() + min_interval
                yield text
                yield from self._pause(due, shown)
            if result:
                return
            yield Wait(self.progressed, version)

    def _pause(self, due: float, shown: str) -> Steps[str]:
        """Until the next update is due, or it is certain that there will be none."""
        while True:
            version = self.finished.version
            if time.monotonic() >= due or self.failure or (self.result and self.result.text == shown):
                return
            yield Wait(self.finished, version, due)
