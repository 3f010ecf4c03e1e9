"""Answering permissions and questions: once, and never after their turn has died."""

import logging
import time
from collections.abc import Sequence
from math import inf
from typing import Any

from turnsync.backends.base import Reply
from turnsync.backends.http import NoEffect
from turnsync.client.delivery import pause_after
from turnsync.client.driver import Driver
from turnsync.client.options import Answers, Decision, RequestHandler, check_text
from turnsync.client.roster import Roster
from turnsync.client.stopping import Stopper
from turnsync.client.subscriptions import UserCode
from turnsync.errors import ConnectError, SessionNotFound, TurnsyncError
from turnsync.models import Question, Request, RequestKind
from turnsync.store import pauses
from turnsync.store.facts import RequestClosed

log = logging.getLogger("turnsync")
_PATIENCE = 10.0


def _kind(request: Request) -> RequestKind:
    if not isinstance(request, Request):
        raise TypeError(f"Pass a Request from session.requests, not a {type(request).__name__}.")
    return request.kind


def rejection(request: Request, message: str | None) -> Reply:
    _kind(request)
    check_text(message=message)
    return Reply(False, message=message)


def approval(request: Request, always: bool) -> Reply:
    if _kind(request) is not RequestKind.PERMISSION:
        raise ValueError("This request is a question. Use answer() or reject().")
    return Reply(True, always)


def answer(request: Request, answers: Answers) -> Reply:
    """Takes one answer per question. For a single question, the answer or its choices alone will do."""
    if _kind(request) is not RequestKind.QUESTION:
        raise ValueError("This request is a permission. Use approve() or reject().")
    questions = request.questions
    given: Sequence[Any] = _listed(answers)
    if len(questions) == 1 and questions[0].multiple and all(isinstance(each, str) for each in given):
        given = [given]
    if len(given) != len(questions):
        raise ValueError(
            f"The request has {len(questions)} question(s), but {len(given)} answer(s) were given."
        )
    return Reply(True, answers=tuple(map(_choices, questions, given)))


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]


def _choices(question: Question, given: object) -> tuple[str, ...]:
    chosen = _listed(given)
    if not all(isinstance(each, str) for each in chosen):
        raise TypeError("An answer is a str, or a list of them where several may be chosen.")
    labels = {option.strip().casefold(): option for option in question.options}
    return tuple(
        each if each in question.options else labels.get(each.strip().casefold(), each.strip())
        for each in chosen
    )


class Replies:
    def __init__(self, driver: Driver, roster: Roster, stopper: Stopper, user_code: UserCode) -> None:
        self._driver = driver
        self._roster = roster
        self._stopper = stopper
        self._user_code = user_code
        self._under_way = stopper.replies_under_way
        self._handed_out: set[str] = set()
        driver.on_requests = self._hand_out

    async def send(self, request: Request, reply: Reply, patience: float = _PATIENCE) -> bool:
        driver, store = self._driver, self._driver.store
        driver.ensure_open()

        def is_free() -> bool:
            if pauses.holds_answer(store.mirror, request, self._under_way):
                return False
            line = store.mirror.lineage(request.session_id)
            return request.id not in self._under_way and not any(map(self._stopper.is_stopping, line))

        await driver.when(None, is_free)
        self._under_way.add(request.id)
        try:
            took_effect = await self._insist(request, reply, time.monotonic() + patience)
            rejected = took_effect and not reply.approved and not reply.message
            if request.id in store.mirror.requests:
                driver.feed([RequestClosed(request.session_id, request.id, rejected)])
            return took_effect
        finally:
            with driver.editing():
                self._under_way.discard(request.id)
                store.mirror.touched.add(request.session_id)

    async def _insist(self, request: Request, reply: Reply, deadline: float) -> bool:
        """A repeated reply is harmless, since the server finds the request gone."""
        driver, store = self._driver, self._driver.store
        may_have_arrived = False
        while True:
            with driver.lock:
                session = store.request(request.id) and store.session(request.session_id)
            if not session:
                return may_have_arrived
            try:
                return await driver.call(driver.backend.reply(session, request, reply)) or may_have_arrived
            except SessionNotFound:
                return False
            except ConnectError as error:
                may_have_arrived |= not isinstance(error, NoEffect)
                pause = pause_after(error)
                if time.monotonic() + pause > deadline:
                    raise
                await driver.when(request.session_id, lambda: not store.request(request.id), pause)

    def _hand_out(self) -> None:
        """Give each request to the nearest turn that has a handler, once."""
        driver, mirror = self._driver, self._driver.store.mirror
        self._handed_out &= mirror.requests.keys()
        for request in mirror.requests.values():
            if request.id in self._handed_out or driver.ended:
                continue
            line = mirror.lineage(request.session_id)
            blocked = [turn for each in line for turn in self._roster.of(each) if turn.ticket]
            if handler := next((turn.on_request for turn in blocked if turn.on_request), None):
                self._handed_out.add(request.id)
                driver.spawn(self._consult(handler, request))
                continue
            for turn in blocked:
                turn.unanswered = request.id
                turn.wake()

    async def _consult(self, handler: RequestHandler, request: Request) -> None:
        """Ask the user's handler, and see its decision through any outage."""
        try:
            decision: Decision = await self._user_code.call(handler, request)
            if decision is None:
                return
            if isinstance(decision, bool):
                reply = approval(request, False) if decision else Reply(False)
            else:
                reply = answer(request, decision)
            await self.send(request, reply, patience=inf)
        except TurnsyncError as error:
            log.error("The reply to request %r failed. %s", request.id, error)
        except Exception:
            log.exception("on_request failed, so request %r is still waiting.", request.id)
