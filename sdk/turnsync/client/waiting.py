"""Waiting, written once: a generator yields `Wait`s among its items, and either client runs it."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from math import inf
from typing import TypeVar

from attrs import define

T = TypeVar("T")


class Signal:
    """Wakes threads and tasks. Read `version` before looking at the state, so no change is missed."""

    __slots__ = ("version", "wakers")

    def __init__(self) -> None:
        self.version = 0
        self.wakers: deque[Callable[[], None]] = deque()

    def fire(self) -> None:
        self.version += 1
        if self.wakers:
            # A waiter that timed out may take its own waker back at any moment.
            with suppress(IndexError):
                for _ in range(len(self.wakers)):
                    self.wakers.popleft()()


@define
class Wait:
    """Until the signal is past this version, or until the deadline on the monotonic clock."""

    signal: Signal
    version: int
    deadline: float = inf

    def block(self) -> None:
        gate = threading.Lock()
        gate.acquire()
        waker = gate.release
        try:
            if self._arm(waker):
                gate.acquire(timeout=min(max(0.0, self.deadline - time.monotonic()), threading.TIMEOUT_MAX))
        finally:
            self._disarm(waker)

    async def suspend(self) -> None:
        loop, thread = asyncio.get_running_loop(), threading.get_ident()
        future = loop.create_future()

        def resolve() -> None:
            if not future.done():
                future.set_result(None)

        def waker() -> None:
            if threading.get_ident() == thread:
                resolve()
            elif not loop.is_closed():
                loop.call_soon_threadsafe(resolve)

        timer = loop.call_later(self.deadline - time.monotonic(), resolve) if self.deadline < inf else None
        try:
            if self._arm(waker):
                await future
        finally:
            self._disarm(waker)
            if timer:
                timer.cancel()

    def _arm(self, waker: Callable[[], None]) -> bool:
        self.signal.wakers.append(waker)
        return self.signal.version == self.version

    def _disarm(self, waker: Callable[[], None]) -> None:
        if self.signal.wakers:
            with suppress(ValueError, IndexError):
                self.signal.wakers.remove(waker)


Steps = Iterator[T | Wait]


def blocking(steps: Steps[T], keep_alive: object = None) -> Iterator[T]:
    """`keep_alive` stays referenced while the iterator runs, so that its client is not collected."""
    for step in steps:
        if isinstance(step, Wait):
            step.block()
        else:
            yield step


async def suspending(steps: Steps[T], keep_alive: object = None) -> AsyncIterator[T]:
    for step in steps:
        if isinstance(step, Wait):
            await step.suspend()
        else:
            yield step


async def first(steps: Steps[T]) -> T:
    while isinstance(step := next(steps), Wait):
        await step.suspend()
    return step


def check_timeout(timeout: float | None) -> None:
    if not isinstance(timeout, int | float | None) or timeout != timeout:
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}.")


def until(signal: Signal, check: Callable[[], T | None], timeout: float | None, what: str) -> Steps[T]:
    """Yields the first true value of `check`, which runs in the waiter's own thread or task."""
    check_timeout(timeout)
    deadline = inf if timeout is None else time.monotonic() + timeout
    while True:
        version = signal.version
        if value := check():
            yield value
            return
        if time.monotonic() >= deadline:
            raise TimeoutError(f"{what} within {timeout:g} s.")
        yield Wait(signal, version, deadline)
