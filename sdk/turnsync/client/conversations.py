"""Sees each prompt through: holding it, sending it, handing out its requests, stopping it."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from attrs import evolve

from turnsync.backends.base import Prompt
from turnsync.client.delivery import Undelivered, deliver
from turnsync.client.driver import Driver
from turnsync.client.options import RequestHandler, StallRecovery, WhenBusy, new_prompt_id
from turnsync.client.replies import Replies
from turnsync.client.subscriptions import UserCode
from turnsync.client.turn_state import TurnState
from turnsync.errors import ConnectError, SessionBusy, SessionNotFound, TurnsyncError
from turnsync.events import StallRecovered
from turnsync.models import ConnectionState, Outcome, Session
from turnsync.store import FetchKind
from turnsync.store.facts import SessionDeleted
from turnsync.store.runs import Ticket

log = logging.getLogger("turnsync")
_STOPPING_TIME = 5.0
_RETRY_PAUSE = 0.5
_REACHABLE = (ConnectionState.LIVE, ConnectionState.POLLING)


class Conversations:
    def __init__(self, driver: Driver, user_code: UserCode) -> None:
        self._driver = driver
        self._store = driver.store
        self._turns: dict[str, list[TurnState]] = {}
        self._tasks: dict[TurnState, asyncio.Task[None]] = {}
        self._stopping: list[str] = []
        self._consulting: dict[str, asyncio.Task[None]] = {}
        self.replies = Replies(driver, user_code, self._stopping)
        driver.on_requests = self._hand_out_requests

    def is_busy(self, session_id: str) -> bool:
        open_turns = (
            turn for turn in self._turns.get(session_id, ()) if not (turn.ticket and turn.ticket.run)
        )
        record = self._store.mirror.records.get(session_id)
        return bool(record and record.working) or any(open_turns)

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
        released = asyncio.Event()
        self._start(turn, self._converse(turn, prompt, when_busy is WhenBusy.STEER, recover, released.set))
        self._tasks[turn].add_done_callback(lambda _: released.set())
        await released.wait()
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
        self._start(turn, self._await_result(turn, ticket))
        return turn

    def _start(self, turn: TurnState, work: Coroutine[Any, Any, None]) -> None:
        attached = ExitStack()
        attached.enter_context(self._attached(turn))

        def on_done(_: object) -> None:
            del self._tasks[turn]
            if turn.ticket and turn.ticket.result:
                turn.finish(turn.ticket.result)
            elif turn.ticket:
                with self._driver.editing() as store:
                    store.prompts.close(turn.ticket)
            if turn.aborted:
                turn.end_unanswered(Outcome.ABORTED)
            turn.finish(
                self._driver.connection.error
                or TurnsyncError("The client closed before the prompt was sent.")
            )
            attached.close()

        self._tasks[turn] = self._driver.spawn(work)
        self._tasks[turn].add_done_callback(on_done)

    @contextmanager
    def _attached(self, turn: TurnState) -> Iterator[None]:
        session_id = turn.session_id
        with self._driver.listening(session_id, turn.progressed.fire), self._driver.watching(session_id):
            with self._driver.editing() as store:
                self._turns.setdefault(session_id, []).append(turn)
                store.mirror.tree_changed = True
            try:
                yield
            finally:
                with self._driver.editing() as store:
                    self._turns[session_id].remove(turn)
                    if not self._turns[session_id]:
                        del self._turns[session_id]
                    store.mirror.touched.add(session_id)

    async def _converse(
        self,
        turn: TurnState,
        prompt: Prompt,
        steer: bool,
        recover: StallRecovery | None,
        release: Callable[[], None],
    ) -> None:
        told_caller = False

        def release_caller() -> None:
            nonlocal told_caller
            told_caller = True
            release()

        try:
            if not self._may_go(turn, steer):
                release_caller()
                await self._driver.when(turn.session_id, lambda: self._may_go(turn, steer))
            if turn.session_id not in self._store.mirror.records:
                deleted = turn.session_id in self._store.mirror.deleted
                raise SessionNotFound(
                    f"Session {turn.session_id!r} was {'deleted' if deleted else 'evicted'}."
                )
            steer = steer and self._store.prompts.may_steer(turn.session_id)
            await deliver(self._driver, turn, evolve(prompt, steer=steer), release_caller)
            release_caller()
            ticket = turn.ticket
            if (
                ticket
                and ticket.accepted
                and not (recover and await self._recovered(turn, ticket, prompt, recover))
            ):
                await self._await_result(turn, ticket)
        except TurnsyncError as error:
            if isinstance(error, SessionNotFound) and turn.session_id in self._store.mirror.records:
                self._driver.feed([SessionDeleted(turn.session_id)])
            if turn.ticket:
                with self._driver.editing() as store:
                    store.prompts.close(turn.ticket)
            if not told_caller or self._driver.ended:
                turn.finish(
                    turn.ticket.result if turn.ticket and turn.ticket.result and told_caller else error
                )
            elif isinstance(error, SessionNotFound):
                turn.end_unanswered(Outcome.ABORTED, str(error))
            else:
                turn.end_unanswered(
                    Outcome.LOST if isinstance(error, Undelivered) else Outcome.FAILED, str(error)
                )

    def _may_go(self, turn: TurnState, steer: bool) -> bool:
        session_id, prompts = turn.session_id, self._store.prompts
        if session_id not in self._store.mirror.records:
            return True
        if session_id in self._stopping:
            return False
        if steer and prompts.may_steer(session_id):
            return True
        is_next = next(each for each in self._turns[session_id] if each.prompt) is turn
        return is_next and prompts.may_send(session_id, time.monotonic())

    async def _await_result(self, turn: TurnState, ticket: Ticket) -> None:
        await self._driver.when(ticket.session_id, lambda: ticket.result)
        assert ticket.result
        turn.finish(ticket.result)

    async def _recovered(
        self, turn: TurnState, ticket: Ticket, prompt: Prompt, recover: StallRecovery
    ) -> bool:
        """If the turn stalls, see its prompt through in a fresh session."""
        driver, old_id = self._driver, turn.session_id

        def is_stalled() -> bool:
            untouched = self._store.prompts.is_recoverable(ticket, compacted_only=recover.compacted_only)
            return untouched and not turn.aborted

        if await driver.when(old_id, lambda: ticket.result, recover.after):
            return False
        # Output may be on its way to us, so only the server's own transcript can show a stall.
        while True:
            await driver.when(None, lambda: ticket.result or driver.connection.state in _REACHABLE)
            if ticket.result or not self._store.prompts.is_recoverable(ticket, compacted_only=False):
                return False
            with suppress(ConnectError):
                await driver.refresh(FetchKind.TRANSCRIPT, old_id, whole=recover.compacted_only)
                break
        if not (ticket.is_running and is_stalled() and ticket.run and not ticket.run.stopping):
            return False
        try:
            await self._stop(old_id)
            await driver.when(old_id, lambda: ticket.result)
            if not (ticket.result and ticket.result.outcome is Outcome.ABORTED and is_stalled()):
                return False
            old = self._session(old_id)
            fresh = await driver.call(driver.backend.create_session(old.title or None, old.directory))
        except TurnsyncError as error:
            log.warning("Session %r stalled, and could not be recovered. %s", old_id, error)
            return False
        driver.feed([fresh])
        log.warning(
            "Session %r stalled, so its prompt moves to the new session %r.", old_id, fresh.session_id
        )
        turn.session_id, turn.ticket = fresh.session_id, None
        driver.emit(StallRecovered(old_id, fresh.session_id))
        with self._attached(turn):
            await deliver(driver, turn, evolve(prompt, id=new_prompt_id()), lambda: None)
            if turn.ticket and turn.ticket.accepted:
                await self._await_result(turn, turn.ticket)
        return True

    def _session(self, session_id: str) -> Session:
        with self._driver.lock:
            session = self._store.session(session_id)
        if session is None:
            raise SessionNotFound(f"The server has no session {session_id!r}.")
        return session

    async def abort_session(self, session_id: str) -> None:
        turns = list(self._turns.get(session_id, ()))
        await self._withdraw([turn for turn in turns if turn.prompt and turn.session_id == session_id])
        await self._stop(session_id)
        await self._await_ends(turns)

    async def abort_turn(self, turn: TurnState) -> None:
        await self._withdraw([turn])
        if turn.ticket and turn.ticket.is_running:
            await self._stop(turn.session_id)
        await self._await_ends([turn])

    async def _withdraw(self, turns: list[TurnState]) -> None:
        """Cancel the prompts that are held, and wait until it is known whether the others arrived."""
        for turn in turns:
            turn.aborted = True
            if turn.ticket is None and not turn.done:
                turn.end_unanswered(Outcome.ABORTED)
                self._tasks[turn].cancel()

        def is_clear() -> bool:
            return all(turn.ticket is None or turn.ticket.accepted for turn in turns)

        if not await self._driver.when(None, is_clear, 2 * _STOPPING_TIME):
            raise ConnectError(
                "The server cannot be reached, so the turn may be running. Abort it again later."
            )

    async def _await_ends(self, turns: list[TurnState]) -> None:
        ending = [
            self._tasks[turn]
            for turn in turns
            if turn in self._tasks and not (turn.ticket and turn.ticket.is_running)
        ]
        if ending:
            await asyncio.wait(ending, timeout=_STOPPING_TIME)

    async def _stop(self, session_id: str) -> None:
        driver = self._driver
        record = self._store.mirror.records.get(session_id)
        run = record and record.live
        self._stopping.append(session_id)
        try:
            # An abort that overtakes its prompt would stop nothing.
            await driver.when(
                session_id, lambda: not run or run.reason or run.start_by is None, _STOPPING_TIME
            )
            with suppress(SessionNotFound):
                await self._insist_on_abort(session_id)
            if record and run:
                with driver.editing() as store:
                    store.mirror.check(record)
                await driver.when(session_id, lambda: run not in record.runs, _STOPPING_TIME)
        finally:
            with driver.editing() as store:
                self._stopping.remove(session_id)
                store.mirror.touched.add(session_id)

    async def _insist_on_abort(self, session_id: str) -> None:
        driver, deadline = self._driver, time.monotonic() + _STOPPING_TIME
        session = self._session(session_id)
        run = self._store.mirror.records[session_id].live
        while True:
            if run:
                run.stopping = True
            try:
                return await driver.call(driver.backend.abort(session))
            except TurnsyncError as error:
                if run and isinstance(error, ConnectError):
                    if await driver.when(session_id, lambda: run.reason, _RETRY_PAUSE):
                        return None
                    if time.monotonic() < deadline:
                        continue
                if run:
                    run.stopping = False
                raise

    def _hand_out_requests(self) -> None:
        """Give each request to the nearest turn that has a handler, once."""
        mirror = self._store.mirror
        self._consulting = {key: task for key, task in self._consulting.items() if key in mirror.requests}
        for request in mirror.requests.values():
            if request.id in self._consulting or self._driver.ended:
                continue
            line = mirror.lineage(request.session_id)
            blocked = [turn for each in line for turn in self._turns.get(each, ()) if turn.ticket]
            if handler := next((turn.on_request for turn in blocked if turn.on_request), None):
                self._consulting[request.id] = self._driver.spawn(self.replies.consult(handler, request))
                continue
            for turn in blocked:
                turn.unanswered = request.id
                turn.wake()
