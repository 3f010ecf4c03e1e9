"""Runs the store: gives it the stream and the time, makes its fetches, and wakes whoever waits on it."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from math import inf
from typing import Any, TypeVar

from attrs import evolve

from turnsync.backends import wire
from turnsync.backends.base import Backend
from turnsync.client.options import Config
from turnsync.client.subscriptions import Hub, Queue
from turnsync.client.waiting import Signal
from turnsync.errors import AuthError, ConnectError, ProtocolError, SessionNotFound, TurnsyncError
from turnsync.events import ConnectionChanged, Event, Resynced, SessionRemoved, Skipped
from turnsync.models import Connection, ConnectionState
from turnsync.store import Fetch, FetchKind, Store
from turnsync.store.facts import Fact, SessionDeleted

T = TypeVar("T")
log = logging.getLogger("turnsync")
_PARALLEL_FETCHES = 8
_ATTEMPTS_FOR_A_CALLER = 3


class Driver:
    """Everything here runs on one event loop. Other threads may read the store while holding `lock`."""

    def __init__(self, backend: Backend, config: Config) -> None:
        self.backend = backend
        self.loop = asyncio.get_running_loop()
        self.lock = threading.RLock()
        self.store = Store(
            backend.traits,
            directory=config.settings.directory,
            recheck_after=config.recheck_after,
            turn_timeout=config.turn_timeout,
            transcript_budget=config.transcript_budget,
            epoch=time.time() - time.monotonic(),
        )
        self.store.mirror.with_details = False
        self.connection = Connection(server_version=backend.version)
        self.changed = Signal()
        self.hub = Hub()
        self.on_late_stream: Callable[[], object] = lambda: None
        self.on_fetched: Callable[[TurnsyncError | None], object] = lambda error: None
        self.on_requests: Callable[[], object] = lambda: None
        self._listeners: dict[str | None, list[Callable[[], None]]] = {}
        self._fetch_errors: dict[tuple[FetchKind, str], TurnsyncError] = {}
        self._slots = asyncio.Semaphore(_PARALLEL_FETCHES)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = inf
        self.ended = False

    def feed(self, facts: Sequence[Fact]) -> None:
        with self.lock:
            self.store.apply(facts, time.monotonic())
            self._publish()

    @contextmanager
    def editing(self) -> Iterator[Store]:
        with self.lock:
            self.store.mirror.now = time.monotonic()
            try:
                yield self.store
            finally:
                self._publish()

    def emit(self, event: Event) -> None:
        with self.editing() as store:
            store.mirror.changes.append(event)

    def set_connection(self, state: ConnectionState, error: TurnsyncError | None) -> None:
        old = self.connection
        if (old.state, str(old.error)) != (state, str(error)) and old.state is not ConnectionState.CLOSED:
            self.connection = evolve(old, state=state, error=error, server_version=self.backend.version)
            self.emit(ConnectionChanged(self.connection))

    def _publish(self) -> None:
        mirror = self.store.mirror
        if mirror.fetches.changed and not self.ended:
            self._run_due()
        if listeners := self._listeners:
            for key in (None, *mirror.touched):
                for listener in listeners.get(key, ()):
                    listener()
        if changes := self.store.drain():
            self._note(changes)
            self.hub.publish(changes, mirror.lineage)
        if mirror.requests and mirror.tree_changed:
            mirror.tree_changed = False
            self.on_requests()
        self.changed.fire()

    def _note(self, changes: Sequence[Event]) -> None:
        for change in changes:
            if type(change) is Resynced:
                self.connection = evolve(self.connection, resyncs=change.resyncs)
            elif type(change) is Skipped:
                log.warning("Resyncing after %s.", change.reason)
            elif type(change) is SessionRemoved and change.session_id in self.store.mirror.deleted:
                self.backend.forget(change.session_id)

    def _run_due(self) -> None:
        store = self.store
        for fetch in store.due(time.monotonic()):
            self.spawn(self._fetch(fetch))
        if store.stream_is_late:
            self.on_late_stream()
        if (at := store.next_due) < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_at = self.loop.call_later(at - time.monotonic(), self._on_timer), at

    def _on_timer(self) -> None:
        self._timer_at = inf
        with self.editing() as store:
            store.mirror.fetches.changed = True

    async def _fetch(self, fetch: Fetch) -> None:
        name = (fetch.kind, fetch.key)
        try:
            # A status check is small and urgent, so it does not queue behind transcripts.
            async with nullcontext() if fetch.kind is FetchKind.STATUS else self._slots:
                snapshots = await self.call(self.backend.fetch(fetch))
        except SessionNotFound as error:
            if fetch.kind in (FetchKind.SESSIONS, FetchKind.STATUS, FetchKind.REQUESTS):
                self._fetch_failed(fetch, error)
                return
            snapshots = [SessionDeleted(fetch.key)]
        except TurnsyncError as error:
            self._fetch_failed(fetch, error)
            return
        self._fetch_errors.pop(name, None)
        with self.editing() as store:
            store.answer(fetch, snapshots, time.monotonic())
        if fetch.key in store.mirror.deleted:
            self.backend.forget(fetch.key)  # The fetch may have outlived its session.
        self.on_fetched(None)

    def _fetch_failed(self, fetch: Fetch, error: TurnsyncError) -> None:
        name = (fetch.kind, fetch.key)
        if name not in self._fetch_errors:
            level = logging.INFO if isinstance(error, ConnectError | AuthError) else logging.WARNING
            log.log(level, "A fetch of %s failed and will be retried. %s", fetch.kind.name.lower(), error)
        wanted = self.store.mirror.fetches.has
        self._fetch_errors = {key: old for key, old in self._fetch_errors.items() if wanted(*key)} | {
            name: error
        }
        with self.editing() as store:
            store.fail(fetch, time.monotonic(), getattr(error, "retry_after", 0.0))
        self.on_fetched(error)

    async def call(self, request: Coroutine[Any, Any, T]) -> T:
        """Await the backend. A refused credential fails the whole client."""
        try:
            return await request
        except AuthError as error:
            self.end(ConnectionState.FAILED, error)
            raise
        except (ConnectError, RuntimeError):
            self.ensure_open()  # Closing the client breaks the requests that are under way.
            raise
        except wire.MALFORMED as error:
            raise ProtocolError(
                f"The server's answer is malformed ({self.backend.http.quote(wire.complaint(error))}). "
                "Check that turnsync supports its version."
            ) from error

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run a task that ends with the client."""
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            # Stopping loudly is better than a mirror that silently no longer follows the server.
            log.error("turnsync failed unexpectedly.", exc_info=error)
            self.end(ConnectionState.FAILED, TurnsyncError(f"turnsync failed ({wire.complaint(error)})."))

    def end(self, state: ConnectionState, error: TurnsyncError | None = None) -> None:
        if self.ended and state is ConnectionState.FAILED:
            return
        self.ended = True
        if isinstance(error, AuthError) and self.connection.resyncs:
            log.error("%s", error)
        if self._timer:
            self._timer.cancel()
        with self.editing() as store:
            self.set_connection(state, error)
            store.disconnect(str(error or "The client was closed."), time.monotonic())
            store.mirror.touched.update(key for key in self._listeners if key)
        with self.lock:
            self.hub.close()
        for task in self._tasks - {asyncio.current_task()}:
            task.cancel()

    async def close(self) -> None:
        self.end(ConnectionState.CLOSED)
        while tasks := self._tasks - {asyncio.current_task()}:
            await asyncio.wait(tasks)

    def ensure_open(self) -> None:
        if self.ended:
            error = self.connection.error
            raise type(error)(str(error)) if error else TurnsyncError("The client is closed. Connect again.")

    @contextmanager
    def listening(self, session_id: str | None, listener: Callable[[], None]) -> Iterator[None]:
        """Call one of our own functions, under the lock, whenever the session (or anything) changes."""
        peers = self._listeners.setdefault(session_id, [])
        peers.append(listener)
        try:
            yield
        finally:
            peers.remove(listener)
            if not peers:
                del self._listeners[session_id]

    @contextmanager
    def watching(self, session_id: str) -> Iterator[None]:
        with self.editing() as store:
            store.watch(session_id)
        try:
            yield
        finally:
            with self.editing():
                store.watch(session_id, False)

    async def when(
        self, session_id: str | None, ready: Callable[[], object], timeout: float | None = None
    ) -> bool:
        """Wait until `ready()`, or return False at the timeout. It runs on each change, so keep it cheap."""
        woken = asyncio.Event()

        def look() -> None:
            if self.ended or ready():
                woken.set()

        with self.listening(session_id, look), suppress(TimeoutError):
            async with asyncio.timeout(None if timeout == inf else timeout):
                while True:
                    with self.editing():
                        if ready():
                            return True
                    self.ensure_open()
                    woken.clear()
                    await woken.wait()
        return False

    async def refresh(self, kind: FetchKind, key: str, *, whole: bool = False) -> None:
        """Wait for an answer newer than now, and raise if a few attempts bring none."""
        with self.editing() as store:
            tick = store.mirror.tick
            store.mirror.fetches.want(kind, key, whole=whole)
        await self.answered(kind, key, tick)

    async def answered(self, kind: FetchKind, key: str, tick: int) -> None:
        fetches = self.store.mirror.fetches
        failed = fetches.failures(kind, key)
        if failed and not getattr(self._fetch_errors.get((kind, key)), "retry_after", 0):
            fetches.hurry(kind, key)
        hopeless = max(failed + 1, _ATTEMPTS_FOR_A_CALLER)
        await self.when(
            None, lambda: fetches.answered_after(kind, key, tick) or fetches.failures(kind, key) >= hopeless
        )
        if not fetches.answered_after(kind, key, tick):
            raise self._fetch_errors[kind, key]

    async def reconciled(self, resyncs: int) -> list[tuple[FetchKind, TurnsyncError]]:
        """Wait until the count passes `resyncs`, or only failing fetches are left, and return those."""
        fetches = self.store.mirror.fetches

        def is_stuck() -> bool:
            tries = [fetches.failures(*name) for name in fetches.reconciling()]
            return bool(tries) and min(tries) >= _ATTEMPTS_FOR_A_CALLER

        await self.when(None, lambda: self.store.resyncs > resyncs or is_stuck())
        stuck = () if self.store.resyncs > resyncs else fetches.reconciling()
        return [(name[0], self._fetch_errors[name]) for name in stuck]

    def subscribe(self, session_id: str | None) -> Queue:
        """Safe from any thread, as is `unsubscribe`."""
        queue = Queue(session_id)
        with self.lock:
            if self.ended:
                queue.close()
                return queue
            self.hub.add(queue)
            self.store.mirror.with_details = True
            if session_id:
                self.store.watch(session_id)
        self._soon(lambda: self.feed(()))
        return queue

    def unsubscribe(self, queue: Queue) -> None:
        def detach() -> None:
            with self.editing() as store:
                if self.hub.remove(queue) and queue.session_id:
                    store.watch(queue.session_id, False)
                store.mirror.with_details = bool(self.hub)

        queue.close(discard=True)
        self._soon(detach)

    def _soon(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # The loop has closed, and with it all there was to do.
            self.loop.call_soon_threadsafe(callback)
