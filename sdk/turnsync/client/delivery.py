"""Gets one prompt to the server exactly once, whatever the network does."""

import asyncio
import logging
import time
from collections.abc import Callable
from math import inf

from attrs import evolve

from turnsync.backends.base import Prompt
from turnsync.backends.http import NoEffect
from turnsync.client.driver import Driver
from turnsync.client.turn_state import TurnState
from turnsync.errors import ConnectError, ProtocolError, SessionNotFound
from turnsync.models import ConnectionState, Session
from turnsync.store import FetchKind
from turnsync.store.runs import Ticket

log = logging.getLogger("turnsync")
_RETRY_PAUSE = 0.5
# A server may store a prompt a moment after it has taken the request.
_STORING_TIME = 1.0
_MOST_SENDS = 5
_PASSING = (ConnectError, ProtocolError)


class Undelivered(ConnectError):
    """The server stayed out of reach for as long as a turn may be silent."""


def pause_after(error: Exception) -> float:
    return max(_RETRY_PAUSE, error.retry_after if isinstance(error, ConnectError) else 0.0)


def session_of(driver: Driver, session_id: str) -> Session:
    with driver.lock:
        session = driver.store.session(session_id)
    if session is None:
        fate = "deleted" if session_id in driver.store.mirror.deleted else "evicted"
        raise SessionNotFound(f"Session {session_id!r} was {fate}.")
    return session


async def deliver(driver: Driver, turn: TurnState, prompt: Prompt, may_go: Callable[[], bool]) -> None:
    """Return when the prompt is accepted, or when it is certainly not there and the turn was aborted."""
    mirror, session_id = driver.store.mirror, turn.session_id
    was_away, give_up_at = driver.connection.state is ConnectionState.RECONNECTING, inf

    def is_due() -> bool:
        return session_id not in mirror.records or may_go()

    while not turn.aborted:
        try:
            if was_away:
                turn.returned.set()
                # Someone else may have started a turn while the server was out of our sight.
                await check_status(driver, session_id)
            if not is_due():
                turn.returned.set()
                await driver.when(session_id, is_due)
                give_up_at = inf
            if not mirror.traits.echoes_prompt_id and not _knows_tail(driver, session_id):
                # Ours will be known by its text, so an older prompt like it must be known as older.
                await driver.refresh(FetchKind.TRANSCRIPT, session_id)
                continue
            return await _send(driver, turn, prompt)
        except _PASSING as error:
            if turn.ticket:
                raise
            give_up_at = min(give_up_at, time.monotonic() + mirror.turn_timeout)
            if time.monotonic() >= give_up_at:
                raise Undelivered(str(error)) from None
            log.info("The prompt for session %r is held until the server takes it. %s", session_id, error)
            was_away = True
            turn.returned.set()
            await asyncio.sleep(0 if turn.aborted else pause_after(error))
    return None


def _knows_tail(driver: Driver, session_id: str) -> bool:
    record = driver.store.mirror.records.get(session_id)
    return record is None or (record.log is not None and record.log.fetched and not record.log.stale)


async def check_status(driver: Driver, session_id: str) -> None:
    record = driver.store.mirror.records.get(session_id)
    if record and record.scope is not None:
        await driver.refresh(FetchKind.STATUS, record.scope)


async def _send(driver: Driver, turn: TurnState, prompt: Prompt) -> None:
    """The turn has a ticket for as long as the prompt may have arrived."""
    session = session_of(driver, turn.session_id)
    with driver.editing() as store:
        prompt = evolve(prompt, steer=prompt.steer and store.prompts.may_steer(session.id))
        text = None if prompt.continuation else prompt.text
        ticket = turn.ticket = store.prompts.open(session.id, prompt.id, text)
        store.mirror.tree_changed = True  # A request that is already waiting now blocks this turn too.
    try:
        await driver.call(driver.backend.send(session, prompt))
    except NoEffect:
        turn.drop_ticket()
        raise
    except _PASSING as error:
        if not await _make_sure(driver, turn, ticket, prompt, error):
            return
    with driver.editing():
        store.prompts.accepted(ticket, time.monotonic())


async def _make_sure(
    driver: Driver, turn: TurnState, ticket: Ticket, prompt: Prompt, failure: Exception
) -> bool:
    """Look the prompt up, and send it again only if it is missing. False if it was aborted instead."""
    give_up_at, sends = time.monotonic() + driver.store.mirror.turn_timeout, 1
    while True:
        log.info("The prompt for session %r is not confirmed yet. %s", ticket.session_id, failure)
        pause = max(pause_after(failure), _STORING_TIME)
        if pause > _STORING_TIME:
            turn.returned.set()
        if await driver.when(ticket.session_id, lambda: driver.store.prompts.has_arrived(ticket), pause):
            return True
        turn.returned.set()
        session = session_of(driver, ticket.session_id)
        try:
            if await _has_arrived(driver, session, ticket, prompt):
                return True
            if turn.aborted:
                return False
            if sends == _MOST_SENDS:
                break
            sends += 1
            await driver.call(driver.backend.send(session, prompt))
            return True
        except _PASSING as error:
            if time.monotonic() >= give_up_at:
                raise Undelivered(str(error)) from None
            failure = error
    raise failure


async def _has_arrived(driver: Driver, session: Session, ticket: Ticket, prompt: Prompt) -> bool:
    # In this order, since a prompt moves from the server's hold into its transcript.
    if await driver.call(driver.backend.holds(session, prompt)):
        return True
    await driver.refresh(FetchKind.TRANSCRIPT, session.id)
    return driver.store.prompts.has_arrived(ticket)
