"""The blocking client."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterator
from typing import Self, Unpack

from turnsync.client import notebook, replies
from turnsync.client.commands import Commands
from turnsync.client.options import (
    Answers,
    ConnectOptions,
    RequestHandler,
    SendOptions,
    compose,
    configure,
    tidy_directory,
)
from turnsync.client.thread import LoopThread
from turnsync.client.views import BaseClient, BaseTurn, Subscription
from turnsync.client.waiting import Wait, blocking, check_timeout
from turnsync.events import Event
from turnsync.models import FileDiff, Request, Session, Transcript, TurnResult


class Events(Subscription):
    """An iterator of changes. It ends when it or its client is closed."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        while isinstance(step := self._queue.take(), Wait):
            step.block()
        if step is None:
            raise StopIteration
        return step


class Turn(BaseTurn):
    """One prompt and its answer. It ends exactly once."""

    _client: Client

    @property
    def text_stream(self) -> Iterator[str]:
        """The answer from its beginning, in pieces that join to `TurnResult.text`."""
        return blocking(self._state.text_stream(), keep_alive=self)

    def updates(self, min_interval: float = 1.0) -> Iterator[str]:
        """The whole text so far: once per interval at most, never twice the same, the final text last."""
        return blocking(self._state.updates(min_interval), keep_alive=self)

    def wait(self, timeout: float | None = None) -> TurnResult:
        """Raises `TimeoutError` after `timeout` seconds, and leaves the turn running."""
        return next(blocking(self._state.wait(timeout)))

    def abort(self) -> None:
        """Stop this turn, or withdraw its prompt if that is still held. Other held prompts go on."""
        if not self._state.done:
            self._client._run(self._client._commands.conversations.stopper.abort_turn(self._state))


class Client(BaseClient):
    """A live mirror of one server, usable from any thread. Make one with `connect`."""

    def __init__(self, commands: Commands, thread: LoopThread) -> None:
        self._commands = commands
        self._thread = thread
        self._run = thread.run
        self._stop = weakref.finalize(self, lambda: thread.stop(commands.close()))
        self._stop.atexit = False

    def close(self) -> None:
        """Held prompts raise, and running turns end as `lost`. They go on running on the server."""
        self._stop()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def events(self, session_id: str | None = None) -> Events:
        """Changes from now on: all, or one session's together with its subagents' requests."""
        return Events(self, session_id)

    def wait_until(self, predicate: Callable[[], object], timeout: float | None = None) -> None:
        """Return when `predicate()` is true. It is tried after each change, in the calling thread."""
        next(blocking(self._until(predicate, timeout)))

    def messages(self, session_id: str) -> Transcript:
        """The whole history. It is fetched on first use and kept live from then on."""
        settled = self._commands.settled_messages(session_id)
        return self._run(self._commands.messages(session_id)) if settled is None else settled

    def turns(self, session_id: str) -> tuple[TurnResult, ...]:
        """The session's finished turns, whoever started them, oldest first."""
        return self._run(self._commands.turns(session_id))

    def send(self, session_id: str, text: str, **options: Unpack[SendOptions]) -> Turn:
        """Send a prompt. While the session is working or the server is away, the prompt is held."""
        return Turn(self, self._run(self._commands.send(session_id, *compose(text, options), options)))

    def ask(self, text: str, *, timeout: float | None = None, **options: Unpack[SendOptions]) -> TurnResult:
        """Create a session, send the prompt and wait for the result."""
        check_timeout(timeout)
        return Turn(self, self._run(self._commands.start(*compose(text, options), options))).wait(timeout)

    def follow(self, session_id: str, *, on_request: RequestHandler | None = None) -> Turn | None:
        """The turn that is running now, whoever started it."""
        state = self._run(self._commands.follow(session_id, on_request))
        return Turn(self, state) if state else None

    def retry(self, session_id: str, *, on_request: RequestHandler | None = None) -> Turn:
        """Continue a turn that did not complete, without repeating its prompt."""
        return Turn(self, self._run(self._commands.retry(session_id, on_request)))

    def abort(self, session_id: str) -> None:
        """Stop the session's turn and withdraw all its held prompts."""
        self._run(self._commands.abort(session_id))

    def approve(self, request: Request, always: bool = False) -> bool:
        """Grant a permission. Like `reject` and `answer`, returns False if the request was already gone."""
        return self._run(
            self._commands.conversations.replies.send(request, replies.approval(request, always))
        )

    def reject(self, request: Request, message: str | None = None) -> bool:
        """Refuse a permission or dismiss a question. With a message, the agent may go on another way."""
        return self._run(
            self._commands.conversations.replies.send(request, replies.rejection(request, message))
        )

    def answer(self, request: Request, answers: Answers) -> bool:
        """Answer a request's questions: for each, a text, or a list of texts where several may be chosen."""
        return self._run(self._commands.conversations.replies.send(request, replies.answer(request, answers)))

    def create_session(
        self, title: str | None = None, directory: str | os.PathLike[str] | None = None
    ) -> Session:
        return self._run(self._commands.create_session(title, tidy_directory(directory)))

    def delete_session(self, session_id: str) -> None:
        """Stop the session and delete it, with its subagents."""
        self._run(self._commands.delete_session(session_id))

    def evict(self, session_id: str) -> None:
        """Forget a session locally, until the server next speaks of it."""
        self._run(self._commands.evict(session_id))

    def diff(self, session_id: str) -> tuple[FileDiff, ...]:
        """The files changed since the latest prompt, fetched now."""
        return self._run(self._commands.diff(session_id))

    def resync(self) -> None:
        """Reconcile with the server now. The mirror does so by itself whenever it has reason to."""
        self._run(self._commands.resync())


def connect(url: str, **options: Unpack[ConnectOptions]) -> Client:
    """Connect to an agent server, and return once the mirror shows its sessions."""
    config = configure(url, **options)
    thread = LoopThread()
    try:
        client = Client(thread.run(Commands.connect(config, None)), thread)
    except BaseException:
        thread.stop()
        thread.join()
        raise
    notebook.close_on_rerun(client, client._stop)
    return client
