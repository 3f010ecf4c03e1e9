"""One chat of a bot, tied to one session."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Self

from attrs import Factory, define, frozen

from turnsync import (
    AsyncClient,
    AsyncTurn,
    MessageChanged,
    Question,
    Request,
    Session,
    State,
    TextDelta,
    TurnsyncError,
)
from turnsync.chat.outbox import Outbox
from turnsync.chat.wording import describe
from turnsync.display.text import one_line

log = logging.getLogger("turnsync")
_TYPING_LASTS = 4.0
_PARTING_TIME = 10.0
_GONE = "No longer waiting."


@frozen
class _Choice:
    label: str
    verdict: str
    take: Callable[[], Awaitable[bool]]


@define
class _Card:
    """A message with buttons. `None` among the `chosen` says that its request is gone."""

    request: Request
    buttons: dict[str, _Choice]
    typed: Callable[[str], _Choice] | None
    chosen: asyncio.Queue[_Choice | None] = Factory(asyncio.Queue)


class Conversation:
    """Relays a session to a chat while its `async with` block lasts: answers, typing and requests.

    The session is the newest one called `title`, so a restarted bot finds it and picks up its turn.
    Whoever reaches these methods drives the agent: check the sender first.
    """

    def __init__(self, client: AsyncClient, outbox: Outbox, title: str) -> None:
        self._client, self._outbox, self._title = client, outbox, title
        known = [each for each in client.sessions.values() if each.title == title and not each.parent_id]
        known.sort(key=lambda each: each.created_at.timestamp() if each.created_at else 0)
        self._session_id = known[-1].id if known else ""
        self._commanding, self._answering = asyncio.Lock(), asyncio.Lock()
        self._turns: dict[AsyncTurn, asyncio.Task[None]] = {}
        self._asked: set[str] = set()
        self._cards: list[_Card] = []
        self._tasks: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        self._spawn(self._watch())
        self._spawn(self._keep_typing())
        return self

    async def __aexit__(self, *exception: object) -> None:
        """Answers that have ended get a moment to arrive. A running turn goes on, on the server."""
        is_over = not (self.session and self.session.working)
        try:
            if due := [task for turn, task in self._turns.items() if turn.result or is_over]:
                await asyncio.wait(due, timeout=_PARTING_TIME)
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    @property
    def session(self) -> Session | None:
        """None before the first prompt, and after the session is deleted."""
        return self._client.sessions.get(self._session_id)

    async def hear(self, text: str) -> None:
        """Take a person's message: as the answer to an open question, or else as a prompt."""
        for card in self._cards:
            if card.typed and card.chosen.empty():
                return card.chosen.put_nowait(card.typed(text))
        async with self._command("Not sent"):
            if self.session is None:
                self._session_id = (await self._client.create_session(self._title)).id
            self._relay(await self._client.send(self._session_id, text, on_request=_leave_to_buttons))
        return None

    def press(self, key: str) -> bool:
        """Take a button press. False if the button is out of date, or belongs to another chat."""
        card = next((card for card in self._cards if key in card.buttons), None)
        if card:
            card.chosen.put_nowait(card.buttons[key])
        return card is not None

    async def stop(self) -> None:
        """Stop the turn, and withdraw the prompts that wait behind it."""
        async with self._command("Not stopped"):
            if not self._is_busy():
                raise TurnsyncError("Nothing is running.")
            await self._client.abort(self._session_id)

    async def retry(self) -> None:
        """Continue a turn that failed or was stopped."""
        async with self._command("Not retried"):
            if self.session is None:
                raise TurnsyncError("This chat has no session yet.")
            self._relay(await self._client.retry(self._session_id, on_request=_leave_to_buttons))

    async def start_over(self) -> None:
        """Go on in a fresh session. The old one is stopped, and stays on the server."""
        async with self._command("No new session"):
            if self._is_busy():
                await self._client.abort(self._session_id)
            self._session_id = (await self._client.create_session(self._title)).id
            self._spawn(self._outbox.say("Started a new session."))

    def _is_busy(self) -> bool:
        session = self.session
        return session is not None and (session.tree_working or any(not t.result for t in self._turns))

    @asynccontextmanager
    async def _command(self, failure: str) -> AsyncIterator[None]:
        async with self._commanding:
            try:
                yield
            except (TurnsyncError, ValueError) as error:
                self._spawn(self._outbox.say(f"{failure}: {error}"))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            cause = error if isinstance(error, TurnsyncError) else type(error).__name__
            log.error("Something could not be relayed to %r: %s", self._title, cause)

    def _relay(self, turn: AsyncTurn) -> None:
        async def answer() -> None:
            try:
                async with self._answering:
                    await self._outbox.answer(turn)
            finally:
                del self._turns[turn]

        async def look_for_the_next() -> None:
            # A turn's result can come after the next turn's start, and then no event follows it.
            with suppress(TurnsyncError):
                await turn.wait()
            self._catch_up()

        self._spawn(look_for_the_next())
        self._turns[turn] = self._spawn(answer())

    async def _watch(self) -> None:
        with self._client.events() as events:
            self._catch_up()
            async for event in events:
                if not isinstance(event, TextDelta | MessageChanged):
                    self._catch_up()

    def _catch_up(self) -> None:
        session = self.session
        waiting = {request.id: request for request in session.requests} if session else {}
        for card in self._cards:
            if card.request.id not in waiting:
                card.chosen.put_nowait(None)
        for request in waiting.values():
            if request.id not in self._asked:
                self._spawn(self._ask(request))
        self._asked = set(waiting)
        if self._has_unrelayed_turn():
            self._spawn(self._follow())

    def _has_unrelayed_turn(self) -> bool:
        session = self.session
        return session is not None and session.working and all(turn.result for turn in self._turns)

    async def _follow(self) -> None:
        # Under the lock, a turn that our own prompt has just started is not taken for somebody else's.
        async with self._commanding:
            if self._has_unrelayed_turn() and (
                turn := await self._client.follow(self._session_id, on_request=_leave_to_buttons)
            ):
                self._relay(turn)

    async def _keep_typing(self) -> None:
        def is_working() -> bool:
            session = self.session
            return session is not None and session.state in (State.WORKING, State.RETRYING)

        while True:
            await self._client.wait_until(is_working)
            await self._outbox.show_typing(is_working)
            await asyncio.sleep(_TYPING_LASTS)

    async def _ask(self, request: Request) -> None:
        client, reject = self._client, partial(self._client.reject, request)
        if not request.questions:
            choices = [_Choice("Approve", "Approved.", partial(client.approve, request))]
            if request.always:
                choices.append(_Choice("Always", "Always approved.", partial(client.approve, request, True)))
            await self._offer(request, describe(request), [*choices, _Choice("Reject", "Rejected.", reject)])
            return
        answers: list[list[str]] = []

        async def record(labels: list[str]) -> bool:
            is_last = len(answers) + 1 == len(request.questions)
            took_effect = not is_last or await client.answer(request, [*answers, labels])
            answers.append(labels)
            return took_effect

        def choice(question: Question, text: str) -> _Choice:
            several = question.multiple and text not in question.options
            return _Choice(text, f"Answered: {text}", partial(record, text.split(",") if several else [text]))

        for question in request.questions:
            hint = "Pick one, or type " + ("several with commas." if question.multiple else "an answer.")
            choose = partial(choice, question)
            choices = [*map(choose, question.options), _Choice("Dismiss", "Dismissed.", reject)]
            await self._offer(request, f"{describe(question)}\n\n{hint}", choices, choose)

    async def _offer(
        self,
        request: Request,
        text: str,
        choices: list[_Choice],
        typed: Callable[[str], _Choice] | None = None,
    ) -> None:
        if not (session := self.session) or all(each.id != request.id for each in session.requests):
            return
        # Random keys fit any platform's limit, and a button from before a restart matches none.
        card = _Card(request, {secrets.token_hex(8): each for each in choices}, typed)
        labels = {key: one_line(each.label) or "(blank)" for key, each in card.buttons.items()}
        self._cards.append(card)
        try:
            await self._outbox.ask(text, labels, partial(self._verdict, card))
        finally:
            self._withdraw(card)

    async def _verdict(self, card: _Card) -> str:
        try:
            while choice := await card.chosen.get():
                try:
                    return choice.verdict if await choice.take() else _GONE
                except TurnsyncError as error:
                    self._spawn(self._outbox.say(f"That did not reach the agent: {error}"))
            return _GONE
        finally:
            self._withdraw(card)

    def _withdraw(self, card: _Card) -> None:
        self._cards = [each for each in self._cards if each is not card]


def _leave_to_buttons(request: Request) -> None:
    """Tells the client that somebody attends to requests, so that it logs no warning."""
