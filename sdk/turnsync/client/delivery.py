"""Gets one prompt to the server exactly once, whatever the network does."""

import logging
import time
from collections.abc import Callable

from turnsync.backends.base import Prompt
from turnsync.backends.http import NoEffect
from turnsync.client.driver import Driver
from turnsync.client.turn_state import TurnState
from turnsync.errors import ConnectError, ProtocolError, SessionNotFound
from turnsync.models import Session
from turnsync.store import FetchKind
from turnsync.store.runs import Ticket

log = logging.getLogger("turnsync")
# A server may store a prompt a moment after it has taken the request.
_STORING_TIME = 1.0
_RETRY_PAUSE = 0.5
_MOST_SENDS = 5


class Undelivered(ConnectError):
    """The server stayed out of reach for as long as a turn may be silent."""


async def deliver(driver: Driver, turn: TurnState, prompt: Prompt, on_delay: Callable[[], None]) -> None:
    """Return when the prompt is accepted, or when it is certainly not there and the turn was aborted."""
    with driver.editing() as store:
        text = None if prompt.continuation else prompt.text
        ticket = turn.ticket = store.prompts.open(turn.session_id, prompt.id, text)
    deadline = time.monotonic() + store.mirror.turn_timeout
    sends, unsure = 0, False
    while not ticket.result:
        with driver.lock:
            session = store.session(turn.session_id)
        assert session
        try:
            if unsure and await _has_arrived(driver, session, ticket, prompt):
                break
            if unsure and sends == _MOST_SENDS:
                deadline = 0
            unsure = False
            if turn.aborted:
                return
            await driver.call(driver.backend.send(session, prompt))
            break
        except SessionNotFound:
            raise
        except (ConnectError, ProtocolError) as error:
            if not unsure and not isinstance(error, NoEffect):
                sends, unsure = sends + 1, True
            if time.monotonic() >= deadline:
                raise (Undelivered(str(error)) if sends <= _MOST_SENDS else error) from None
            log.info("The prompt for session %r is not confirmed yet. %s", turn.session_id, error)
            if not unsure:
                on_delay()
            pause = max(_STORING_TIME if unsure else _RETRY_PAUSE, getattr(error, "retry_after", 0.0))
            if await driver.when(turn.session_id, lambda: ticket.prompt or ticket.result, pause):
                break
            on_delay()
    with driver.editing():
        store.prompts.accepted(ticket, time.monotonic())


async def _has_arrived(driver: Driver, session: Session, ticket: Ticket, prompt: Prompt) -> bool:
    # In this order, since a prompt moves from the server's hold into its transcript.
    if await driver.call(driver.backend.holds(session, prompt)):
        return True
    await driver.refresh(FetchKind.TRANSCRIPT, session.id)
    return bool(ticket.prompt or ticket.result)
