"""Stall recovery: moves a prompt that has produced nothing to a fresh session."""

import logging

from attrs import evolve

from turnsync.backends.base import Prompt
from turnsync.client.delivery import check_status, pause_after, session_of
from turnsync.client.driver import Driver
from turnsync.client.options import StallRecovery, new_prompt_id
from turnsync.client.roster import Roster
from turnsync.client.stopping import Stopper
from turnsync.client.turn_state import TurnState
from turnsync.errors import ConnectError, TurnsyncError
from turnsync.events import StallRecovered
from turnsync.models import Outcome, Transcript
from turnsync.store import FetchKind
from turnsync.store.runs import Ticket

log = logging.getLogger("turnsync")


class Recovery:
    def __init__(self, driver: Driver, roster: Roster, stopper: Stopper) -> None:
        self._driver = driver
        self._roster = roster
        self._stopper = stopper

    async def move_if_stalled(self, turn: TurnState, prompt: Prompt, recover: StallRecovery) -> Prompt | None:
        """If the turn stalls, stop it, move it to a fresh session and return the prompt to send there."""
        driver, ticket, old_id = self._driver, turn.ticket, turn.session_id

        def is_untouched(compacted_only: bool = recover.compacted_only) -> bool:
            assert ticket
            return not turn.aborted and driver.store.prompts.is_recoverable(
                ticket, compacted_only=compacted_only
            )

        if not (ticket and ticket.accepted):
            return None
        await driver.when(old_id, lambda: ticket.result, recover.after)
        # The compaction may lie in history that is not loaded yet.
        if not (ticket.is_running and is_untouched(compacted_only=False)):
            return None
        try:
            await self._catch_up(ticket, whole=recover.compacted_only)
            if not (ticket.is_running and is_untouched()) or (ticket.run and ticket.run.stopping):
                return None
            await self._stopper.stop(old_id)
            await driver.when(old_id, lambda: ticket.result)
            if not (ticket.result and ticket.result.outcome is Outcome.ABORTED and is_untouched()):
                return None
            old = session_of(driver, old_id)
            fresh = await driver.call(driver.backend.create_successor(old))
        except TurnsyncError as error:
            log.warning("Session %r may have stalled, and could not be recovered. %s", old_id, error)
            return None
        driver.feed([fresh])
        self._roster.move(turn, fresh.session_id)
        log.warning("Session %r stalled, so its prompt moves to the new session %r.", old_id, turn.session_id)
        driver.emit(StallRecovered(old_id, turn.session_id))
        return self._as_before(prompt, ticket.result.messages)

    async def _catch_up(self, ticket: Ticket, *, whole: bool) -> None:
        """Output may be on its way to us, so only the server's own word can show a stall."""
        while ticket.is_running:
            try:
                await self._driver.refresh(FetchKind.TRANSCRIPT, ticket.session_id, whole=whole)
                return await check_status(self._driver, ticket.session_id)
            except ConnectError as error:
                await self._driver.when(ticket.session_id, lambda: ticket.result, pause_after(error))
        return None

    def _as_before(self, prompt: Prompt, stalled: Transcript) -> Prompt:
        """A fresh session would use the default model and agent, and that agent may be allowed more."""
        takes = self._driver.backend.prompt_options
        model = next((each.model for each in stalled if each.model and "model" in takes), None)
        agent = next((each.agent for each in stalled if each.agent and "agent" in takes), None)
        return evolve(prompt, id=new_prompt_id(), model=prompt.model or model, agent=prompt.agent or agent)
