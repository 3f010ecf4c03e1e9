"""Keeps the stream connected for as long as the client is open, and says how that is going."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_random_exponential

from turnsync.backends.base import FrameTooLarge
from turnsync.client.driver import Driver
from turnsync.errors import AuthError, ConnectError, TurnsyncError
from turnsync.models import ConnectionState
from turnsync.store import FetchKind
from turnsync.store.facts import Fact, Greeted

log = logging.getLogger("turnsync")
_HEALTHY_AFTER = 1.0
_STARTING_TIME = 60.0
_CLOCK_CHECK = 2.0
_ASLEEP_FOR = 5.0
_backoff = wait_random_exponential(multiplier=0.1, max=5.0)


class _NoGreeting(ConnectError):
    pass


def _pause(attempts: RetryCallState) -> float:
    error = attempts.outcome and attempts.outcome.exception()
    return max(_backoff(attempts), getattr(error, "retry_after", 0.0))


class Link:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._limit: asyncio.Timeout | None = None
        self._greeted_at: float | None = None
        self._was_healthy = True
        self._failure: TurnsyncError | None = None
        self._fetches_work = False
        self._refused_frame: FrameTooLarge | None = None
        driver.on_late_stream = lambda: self._drop("it is behind the server")
        driver.on_fetched = self._on_fetched

    async def start(self) -> None:
        """Return once the first snapshot is in."""
        driver = self._driver
        driver.spawn(self._keep_streaming())
        driver.spawn(self._watch_clock())
        await driver.when(None, lambda: self._greeted_at or self._failure)
        if not driver.backend.can_poll:
            # A server that is still starting says when to come back.
            await driver.when(None, lambda: not getattr(self._failure, "retry_after", 0), _STARTING_TIME)
        if self._failure and not driver.store.mirror.streaming and self._greeted_at is None:
            if not driver.backend.can_poll:
                raise self._failure
            with driver.editing() as store:
                store.resync()
        stuck = await driver.reconciled(0)
        learnt_nothing = not any(record.confirmed for record in driver.store.mirror.records.values())
        for kind, error in stuck:
            if kind is FetchKind.SESSIONS or (kind is FetchKind.STATUS and learnt_nothing):
                raise error
            log.warning("Part of the first snapshot is missing and will be retried. %s", error)
        self._on_fetched(None)

    async def _keep_streaming(self) -> None:
        retrying = AsyncRetrying(retry=retry_if_exception_type(TurnsyncError), wait=_pause)
        while not self._driver.ended:
            await retrying(self._stream_once)

    async def _stream_once(self) -> None:
        """Returns if the next attempt should follow at once, and raises if it should back off."""
        driver, self._greeted_at = self._driver, None
        failure: TurnsyncError = ConnectError("The server closed the stream.")
        try:
            async with asyncio.timeout(driver.backend.greeting_timeout) as self._limit:
                await driver.call(driver.backend.stream(self._feed))
        except TimeoutError:
            failure = _NoGreeting("The stream did not greet in time. A proxy may be buffering it.")
            if self._greeted_at is not None:
                failure = ConnectError("The stream was dropped to start afresh.")
        except AuthError:
            return
        except TurnsyncError as error:
            failure = error
        finally:
            self._limit = None
        greeted_at = self._greeted_at
        at_once = greeted_at is not None and (
            self._was_healthy or time.monotonic() - greeted_at > _HEALTHY_AFTER
        )
        self._was_healthy = not at_once and greeted_at is None
        self._on_lost(failure)
        if not at_once:
            raise failure

    def _feed(self, facts: Sequence[Fact]) -> None:
        driver = self._driver
        if self._greeted_at is None and self._limit and any(isinstance(fact, Greeted) for fact in facts):
            with suppress(RuntimeError):  # The time ran out in this same instant.
                self._limit.reschedule(None)
            self._greeted_at, self._failure = time.monotonic(), None
            with driver.lock:
                driver.feed(facts)
                driver.set_connection(ConnectionState.LIVE, self._refused_frame)
        else:
            driver.feed(facts)

    def _on_lost(self, failure: TurnsyncError) -> None:
        if self._greeted_at is not None:
            self._fetches_work = False
            log.info("Reconnecting. %s", failure)
        if isinstance(failure, FrameTooLarge):
            log.warning("%s", failure)
        self._refused_frame = failure if isinstance(failure, FrameTooLarge) else None
        self._failure = failure
        with self._driver.editing() as store:
            store.stream_lost(time.monotonic())
        self._show(ConnectionState.POLLING if self._fetches_work else ConnectionState.RECONNECTING)

    def _on_fetched(self, error: TurnsyncError | None) -> None:
        connection = self._driver.connection
        if error is None or isinstance(error, ConnectError):
            self._fetches_work = error is None
        if self._failure is None or self._driver.ended:
            return
        if not self._fetches_work:
            self._show(ConnectionState.RECONNECTING)
        elif isinstance(self._failure, _NoGreeting) or (connection.resyncs <= 1 and self._greeted_at is None):
            self._show(ConnectionState.POLLING)

    def _show(self, state: ConnectionState) -> None:
        if not self._driver.ended:
            self._driver.set_connection(state, self._failure)

    def _drop(self, why: str) -> None:
        if self._limit and self._greeted_at is not None and self._limit.when() is None:
            log.info("Dropping the stream, since %s.", why)
            self._limit.reschedule(self._driver.loop.time())

    async def _watch_clock(self) -> None:
        """The monotonic clock stops while the machine sleeps, and after sleep the socket is usually dead."""
        mirror = self._driver.store.mirror
        while True:
            await asyncio.sleep(_CLOCK_CHECK)
            epoch = time.time() - time.monotonic()
            if epoch - mirror.epoch > _ASLEEP_FOR:
                self._drop("the machine slept")
            if abs(epoch - mirror.epoch) > 1:
                mirror.epoch = epoch
