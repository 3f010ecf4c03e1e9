"""Sees each prompt through, from the queue to its one result."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any

from turnsync.backends.base import Prompt
from turnsync.client.delivery import Undelivered, deliver
from turnsync.client.driver import Driver
from turnsync.client.options import RequestHandler, StallRecovery, WhenBusy
from turnsync.client.recovery import Recovery
from turnsync.client.replies import Replies
from turnsync.client.roster import Roster
from turnsync.client.stopping import Stopper
from turnsync.client.subscriptions import UserCode
from turnsync.client.turn_state import TurnState
from turnsync.errors import SessionBusy, SessionNotFound, TurnsyncError
from turnsync.models import Outcome
from turnsync.store.facts import SessionDeleted


class Conversations:
    def __init__(self, driver: Driver, user_code: UserCode) -> None:
        self._driver = driver
        self._store = driver.store
        self._roster = Roster(driver)
        self.stopper = Stopper(driver, self._roster)
        self.replies = Replies(driver, self._roster, self.stopper, user_code)
        self._recovery = Recovery(driver, self._roster, self.stopper)

    def is_busy(self, session_id: str) -> bool:
        record = self._store.mirror.records.get(session_id)
        about_to_run = (not (turn.ticket and turn.ticket.run) for turn in self._roster.of(session_id))
        return bool(record and record.working) or any(about_to_run)

    async def send(
        self,
        session_id: str,
        prompt: Prompt,
        when_busy: WhenBusy,
        on_request: RequestHandler | None,
        recover: StallRecovery | None,
    ) -> TurnState:
        if when_busy is WhenBusy.REJECT and self.is_busy(session_id):
            raise SessionBusy(
                f"Session {session_id!r} is working. Wait for it, abort it, or queue the prompt."
            )
        turn = TurnState(self._driver, session_id, prompt, on_request)
        self._start(turn, self._converse(turn, prompt, recover))
        try:
            await turn.returned.wait()
        except asyncio.CancelledError:
            turn.withdraw()  # The caller gets no turn, so nothing more may go out in its name.
            raise
        if turn.failure:
            raise turn.failure
        return turn

    def follow(self, session_id: str, on_request: RequestHandler | None) -> TurnState | None:
        with self._driver.editing() as store:
            ticket = store.prompts.follow(session_id)
        if ticket is None:
            return None
        turn = TurnState(self._driver, session_id, None, on_request)
        turn.ticket = ticket
        self._start(turn, self._await_result(turn))
        return turn

    def _start(self, turn: TurnState, work: Coroutine[Any, Any, None]) -> None:
        self._roster.add(turn)
        turn.task = self._driver.spawn(work)
        turn.task.add_done_callback(lambda _: self._wind_up(turn))

    def _wind_up(self, turn: TurnState) -> None:
        """However its task ended, the turn gets an end too."""
        if turn.ticket and turn.ticket.result:
            turn.finish(turn.ticket.result)
        elif turn.aborted:
            turn.end_unanswered(Outcome.ABORTED)
        else:
            error = self._driver.connection.error
            turn.finish(error or TurnsyncError("The client closed before the prompt was sent."))
        self._roster.remove(turn)

    async def _converse(self, turn: TurnState, prompt: Prompt, recover: StallRecovery | None) -> None:
        try:
            await deliver(self._driver, turn, prompt, lambda: self._may_go(turn, prompt))
            turn.returned.set()
            if recover and (again := await self._recovery.move_if_stalled(turn, prompt, recover)):
                await deliver(self._driver, turn, again, lambda: self._may_go(turn, again))
            await self._await_result(turn)
        except TurnsyncError as error:
            self._fail(turn, error)

    def _may_go(self, turn: TurnState, prompt: Prompt) -> bool:
        session_id, prompts = turn.session_id, self._store.prompts
        if self.stopper.is_stopping(session_id):
            return False
        if prompt.steer and prompts.may_steer(session_id):
            return True
        return self._roster.is_next(turn) and prompts.may_send(session_id, time.monotonic())

    async def _await_result(self, turn: TurnState) -> None:
        if (ticket := turn.ticket) and ticket.accepted:
            await self._driver.when(ticket.session_id, lambda: ticket.result)
            assert ticket.result
            turn.finish(ticket.result)

    def _fail(self, turn: TurnState, error: TurnsyncError) -> None:
        """`send` raises the error if it has not returned yet. Later it is the turn's outcome."""
        is_gone = isinstance(error, SessionNotFound)
        if is_gone and turn.session_id in self._store.mirror.records:
            self._driver.feed([SessionDeleted(turn.session_id)])
        if not turn.returned.is_set():
            turn.finish(error)
        elif not self._driver.ended:
            outcome = Outcome.LOST if isinstance(error, Undelivered) else Outcome.FAILED
            turn.end_unanswered(Outcome.ABORTED if is_gone else outcome, str(error))
