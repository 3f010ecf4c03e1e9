"""Answering permissions and questions: once, and never after their turn has died."""

import logging
import time
from collections.abc import Collection, Sequence
from math import inf

from turnsync.backends.base import Reply
from turnsync.backends.http import NoEffect
from turnsync.client.driver import Driver
from turnsync.client.options import Answers, Decision, RequestHandler
from turnsync.client.subscriptions import UserCode
from turnsync.errors import ConnectError, SessionNotFound, TurnsyncError
from turnsync.models import Question, Request, RequestKind
from turnsync.store.facts import RequestClosed

log = logging.getLogger("turnsync")
_PATIENCE = 10.0
_RETRY_PAUSE = 0.5


def approval(request: Request, always: bool) -> Reply:
    if request.kind is not RequestKind.PERMISSION:
        raise ValueError("This request is a question. Use answer() or reject().")
    return Reply(True, always)


def answer(request: Request, answers: Answers) -> Reply:
    """Takes one answer per question. For a single question, the answer or its choices alone will do."""
    questions = request.questions
    if request.kind is not RequestKind.QUESTION:
        raise ValueError("This request is a permission. Use approve() or reject().")
    given: Sequence[str | Sequence[str]] = [answers] if isinstance(answers, str) else list(answers)
    if len(questions) == 1 and questions[0].multiple and all(isinstance(each, str) for each in given):
        given = [[str(each) for each in given]]
    if len(given) != len(questions):
        raise ValueError(
            f"The request has {len(questions)} question(s), but {len(given)} answer(s) were given."
        )
    return Reply(True, answers=tuple(map(_choices, questions, given)))


def _choices(question: Question, given: str | Sequence[str]) -> tuple[str, ...]:
    labels = {option.strip().casefold(): option for option in question.options}
    return tuple(
        each if each in question.options else labels.get(each.strip().casefold(), each.strip())
        for each in ([given] if isinstance(given, str) else given)
    )


class Replies:
    def __init__(self, driver: Driver, user_code: UserCode, stopping: Collection[str]) -> None:
        self._driver = driver
        self._user_code = user_code
        self._stopping = stopping
        self._under_way: set[str] = set()

    async def send(self, request: Request, reply: Reply, patience: float = _PATIENCE) -> bool:
        driver, store = self._driver, self._driver.store
        driver.ensure_open()

        def is_free() -> bool:
            line = store.mirror.lineage(request.session_id)
            return request.id not in self._under_way and not any(each in self._stopping for each in line)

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
                if time.monotonic() >= deadline:
                    raise
                pause = max(_RETRY_PAUSE, error.retry_after)
                await driver.when(request.session_id, lambda: not store.request(request.id), pause)

    async def consult(self, handler: RequestHandler, request: Request) -> None:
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
