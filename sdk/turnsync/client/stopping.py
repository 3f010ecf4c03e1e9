"""Aborting: withdraws prompts that are held, and stops turns that are running."""

import asyncio
import time
from contextlib import suppress

from turnsync.client.delivery import pause_after, session_of
from turnsync.client.driver import Driver
from turnsync.client.roster import Roster
from turnsync.client.turn_state import TurnState
from turnsync.errors import ConnectError, SessionNotFound, TurnsyncError
from turnsync.store import pauses
from turnsync.store.runs import Run

_STOPPING_TIME = 5.0


class Stopper:
    def __init__(self, driver: Driver, roster: Roster) -> None:
        self._driver = driver
        self._roster = roster
        self._under_way: list[str] = []
        self.replies_under_way: set[str] = set()

    def is_stopping(self, session_id: str) -> bool:
        """Meanwhile no prompt or reply may go out, since the abort could overtake it."""
        return session_id in self._under_way

    async def abort_session(self, session_id: str) -> None:
        turns = self._roster.of(session_id)
        await self._withdraw([turn for turn in turns if turn.prompt])
        await self.stop(session_id)
        await _await_ends(turns)

    async def abort_turn(self, turn: TurnState) -> None:
        await self._withdraw([turn])
        if turn.is_running:
            await self.stop(turn.session_id)
        await _await_ends([turn])

    async def _withdraw(self, turns: list[TurnState]) -> None:
        """Cancel the prompts that are held, and wait until it is known whether the others arrived."""
        for turn in turns:
            turn.withdraw()

        def is_clear() -> bool:
            return all(turn.ticket is None or turn.ticket.accepted for turn in turns)

        if not await self._driver.when(None, is_clear, 2 * _STOPPING_TIME):
            raise ConnectError(
                "The server cannot be reached, so the turn may be running. Abort it again later."
            )

    async def stop(self, session_id: str) -> None:
        """Stop the session's turn on the server, and wait a while for the mirror to show its end."""
        driver = self._driver
        record = driver.store.mirror.records.get(session_id)
        if record is None:
            return
        run = record.live

        def can_be_reached() -> bool:
            if run is None or run.reason:
                return True
            if any(held.request.id in self.replies_under_way for held in record.requests):
                return False
            return run.start_by is None and not pauses.is_between_legs(driver.store.mirror, record)

        self._under_way.append(session_id)
        try:
            # An abort that overtakes its prompt, or the resume after an answer, would stop nothing.
            await driver.when(session_id, can_be_reached, _STOPPING_TIME)
            with suppress(SessionNotFound):
                await self._insist(session_id, run)
            if run:
                with driver.editing() as store:
                    store.mirror.check(record)
                await driver.when(session_id, lambda: run not in record.runs, _STOPPING_TIME)
        finally:
            with driver.editing() as store:
                self._under_way.remove(session_id)
                store.mirror.touched.add(session_id)

    async def _insist(self, session_id: str, run: Run | None) -> None:
        driver, give_up_at = self._driver, time.monotonic() + _STOPPING_TIME
        session = session_of(driver, session_id)
        if run is None or run.reason:
            return await driver.call(driver.backend.abort(session))
        run.stopping = True
        while True:
            try:
                return await driver.call(driver.backend.abort(session))
            except TurnsyncError as error:
                if isinstance(error, ConnectError):
                    pause = min(pause_after(error), _STOPPING_TIME)
                    if await driver.when(session_id, lambda: run.reason, pause):
                        return None
                    if time.monotonic() < give_up_at:
                        continue
                run.stopping = False
                raise


async def _await_ends(turns: list[TurnState]) -> None:
    if ending := [turn.task for turn in turns if turn.task and not turn.is_running]:
        await asyncio.wait(ending, timeout=_STOPPING_TIME)
