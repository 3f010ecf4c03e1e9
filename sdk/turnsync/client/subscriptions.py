"""Hands changes to subscribers through bounded queues, so that a slow one harms nobody else."""

import asyncio
import inspect
import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from turnsync.client.waiting import Signal, Steps, Wait, blocking, suspending
from turnsync.events import Event, Overflowed, RequestAsked, RequestSettled, SessionEvent

T = TypeVar("T")
QUEUE_SIZE = 10_000
log = logging.getLogger("turnsync")


class Queue:
    def __init__(self, session_id: str | None) -> None:
        self.session_id = session_id
        self.signal = Signal()
        self.closed = False
        self._events: deque[Event] = deque(maxlen=QUEUE_SIZE)
        self._dropped = 0
        self._reported = 0

    def put(self, events: Sequence[Event]) -> None:
        if (excess := len(self._events) + len(events) - QUEUE_SIZE) > 0:
            self._dropped += excess
        self._events.extend(events)
        self.signal.fire()

    def close(self, *, discard: bool = False) -> None:
        self.closed = True
        if discard:
            self._events.clear()
            self._reported = self._dropped
        self.signal.fire()

    def take(self) -> Event | Wait | None:
        """The next event, or what to wait for, or None at the end."""
        version, closed = self.signal.version, self.closed
        if (dropped := self._dropped) > self._reported:
            missed, self._reported = dropped - self._reported, dropped
            return Overflowed(missed)
        if self._events:
            with suppress(IndexError):
                return self._events.popleft()
        return None if closed else Wait(self.signal, version)

    def steps(self) -> Steps[Event]:
        return iter(self.take, None)


class Hub:
    def __init__(self) -> None:
        self._queues: dict[str | None, list[Queue]] = {}

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, queue: Queue) -> None:
        self._queues.setdefault(queue.session_id, []).append(queue)

    def remove(self, queue: Queue) -> bool:
        peers = self._queues.get(queue.session_id, [])
        if queue not in peers:
            return False
        peers.remove(queue)
        if not peers:
            del self._queues[queue.session_id]
        return True

    def publish(self, events: Sequence[Event], lineage: Callable[[str], list[str]]) -> None:
        for queue in self._queues.get(None, ()):
            queue.put(events)
        if len(self._queues) == (None in self._queues):
            return
        for event in events:
            if isinstance(event, SessionEvent):
                # A subagent's request blocks its ancestors, so their subscribers hear of it too.
                shared = isinstance(event, RequestAsked | RequestSettled)
                for session_id in lineage(event.session_id) if shared else (event.session_id,):
                    for queue in self._queues.get(session_id, ()):
                        queue.put((event,))

    def close(self) -> None:
        for peers in self._queues.values():
            for queue in peers:
                queue.close()
        self._queues.clear()


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def _awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


class UserCode:
    """Runs callbacks away from the reader: plain ones in a thread, async ones on the user's loop if any."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self._loop = loop

    async def call(self, function: Callable[[T], Any], argument: T) -> Any:
        if self._loop and is_async(function):
            return await function(argument)
        outcome: Future[Any] = Future()

        def run() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    with asyncio.Runner() as runner:
                        outcome.set_result(self._finish(function(argument), runner))
                except Exception as error:
                    outcome.set_exception(error)

        _start_thread(run)
        return await asyncio.wrap_future(outcome)

    def _finish(self, value: Any, runner: asyncio.Runner) -> Any:
        if not inspect.isawaitable(value):
            return value
        if self._loop:
            return asyncio.run_coroutine_threadsafe(_awaited(value), self._loop).result()
        return runner.run(_awaited(value))

    def feed(self, queue: Queue, callback: Callable[[Event], Any], keep_alive: object) -> None:
        """Call back with each event, in order, until the queue ends."""

        async def on_loop() -> None:
            async for event in suspending(queue.steps(), keep_alive):
                try:
                    await callback(event)
                except Exception:
                    log.exception("A subscriber raised on %s. It stays subscribed.", type(event).__name__)

        def in_thread() -> None:
            with asyncio.Runner() as runner:
                for event in blocking(queue.steps(), keep_alive):
                    try:
                        self._finish(callback(event), runner)
                    except Exception:
                        log.exception("A subscriber raised on %s. It stays subscribed.", type(event).__name__)

        if self._loop and is_async(callback):
            asyncio.run_coroutine_threadsafe(on_loop(), self._loop)
        else:
            _start_thread(in_thread)


def _start_thread(target: Callable[[], None]) -> None:
    # A daemon, and not the executor, so that a callback stuck in input() cannot hold up the exit.
    threading.Thread(target=target, name="turnsync-callback", daemon=True).start()
