"""The asyncio client. Its names mean what they do on `Client`, where they are documented."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Generator
from typing import Any, Self, Unpack

from turnsync.client import notebook, replies
from turnsync.client.commands import Commands
from turnsync.client.options import (
    Answers,
    Config,
    ConnectOptions,
    RequestHandler,
    SendOptions,
    compose,
    configure,
    tidy_directory,
)
from turnsync.client.views import BaseClient, BaseTurn, Subscription
from turnsync.client.waiting import Wait, check_timeout, first, suspending
from turnsync.errors import TurnsyncError
from turnsync.events import Event
from turnsync.models import FileDiff, Request, Session, Transcript, TurnResult


class AsyncEvents(Subscription):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while isinstance(step := self._queue.take(), Wait):
            await step.suspend()
        if step is None:
            raise StopAsyncIteration
        return step


class AsyncTurn(BaseTurn):
    _client: AsyncClient

    @property
    def text_stream(self) -> AsyncIterator[str]:
        return suspending(self._state.text_stream(), keep_alive=self)

    def updates(self, min_interval: float = 1.0) -> AsyncIterator[str]:
        return suspending(self._state.updates(min_interval), keep_alive=self)

    async def wait(self, timeout: float | None = None) -> TurnResult:
        return await first(self._state.wait(timeout))

    async def abort(self) -> None:
        await self._client._on_loop.conversations.stopper.abort_turn(self._state)


class AsyncClient(BaseClient):
    """A live mirror of one server, on the running event loop. Make one with `aconnect`."""

    def __init__(self, commands: Commands) -> None:
        self._commands = commands

    @property
    def _on_loop(self) -> Commands:
        if asyncio.get_running_loop() is not self._commands.driver.loop:
            raise TurnsyncError(
                "This client belongs to the event loop that connected it. Connect on this loop, "
                "or use turnsync.connect(), which works from anywhere."
            )
        return self._commands

    async def close(self) -> None:
        if not self._commands.driver.loop.is_closed():
            await asyncio.shield(self._on_loop.close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def events(self, session_id: str | None = None) -> AsyncEvents:
        return AsyncEvents(self, session_id)

    async def wait_until(self, predicate: Callable[[], object], timeout: float | None = None) -> None:
        await first(self._until(predicate, timeout))

    async def messages(self, session_id: str) -> Transcript:
        settled = self._commands.settled_messages(session_id)
        return await self._on_loop.messages(session_id) if settled is None else settled

    async def turns(self, session_id: str) -> tuple[TurnResult, ...]:
        return await self._on_loop.turns(session_id)

    async def send(self, session_id: str, text: str, **options: Unpack[SendOptions]) -> AsyncTurn:
        return AsyncTurn(self, await self._on_loop.send(session_id, *compose(text, options), options))

    async def ask(
        self, text: str, *, timeout: float | None = None, **options: Unpack[SendOptions]
    ) -> TurnResult:
        check_timeout(timeout)
        turn = AsyncTurn(self, await self._on_loop.start(*compose(text, options), options))
        return await turn.wait(timeout)

    async def follow(self, session_id: str, *, on_request: RequestHandler | None = None) -> AsyncTurn | None:
        state = await self._on_loop.follow(session_id, on_request)
        return AsyncTurn(self, state) if state else None

    async def retry(self, session_id: str, *, on_request: RequestHandler | None = None) -> AsyncTurn:
        return AsyncTurn(self, await self._on_loop.retry(session_id, on_request))

    async def abort(self, session_id: str) -> None:
        await self._on_loop.abort(session_id)

    async def approve(self, request: Request, always: bool = False) -> bool:
        return await self._on_loop.conversations.replies.send(request, replies.approval(request, always))

    async def reject(self, request: Request, message: str | None = None) -> bool:
        return await self._on_loop.conversations.replies.send(request, replies.rejection(request, message))

    async def answer(self, request: Request, answers: Answers) -> bool:
        return await self._on_loop.conversations.replies.send(request, replies.answer(request, answers))

    async def create_session(
        self, title: str | None = None, directory: str | os.PathLike[str] | None = None
    ) -> Session:
        return await self._on_loop.create_session(title, tidy_directory(directory))

    async def delete_session(self, session_id: str) -> None:
        await self._on_loop.delete_session(session_id)

    async def evict(self, session_id: str) -> None:
        await self._on_loop.evict(session_id)

    async def diff(self, session_id: str) -> tuple[FileDiff, ...]:
        return await self._on_loop.diff(session_id)

    async def resync(self) -> None:
        await self._on_loop.resync()


class Connecting:
    """Await it, or use it in `async with`."""

    def __init__(self, config: Config) -> None:
        self._config = config

    async def __aenter__(self) -> AsyncClient:
        loop = asyncio.get_running_loop()
        commands = await Commands.connect(self._config, loop)
        self._client = AsyncClient(commands)
        notebook.close_on_rerun(
            self._client, lambda: loop.is_closed() or asyncio.run_coroutine_threadsafe(commands.close(), loop)
        )
        return self._client

    async def __aexit__(self, *exception: object) -> None:
        await self._client.close()

    def __await__(self) -> Generator[Any, None, AsyncClient]:
        return self.__aenter__().__await__()


def aconnect(url: str, **options: Unpack[ConnectOptions]) -> Connecting:
    """Like `connect`, for asyncio: `async with aconnect(url) as client`, or `await aconnect(url)`."""
    return Connecting(configure(url, **options))
