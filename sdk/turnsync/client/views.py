"""What both clients offer without waiting: sessions, the connection, subscriptions and a turn's state."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from turnsync.client.commands import Commands
from turnsync.client.options import check_callable, check_session_id, tidy_directory
from turnsync.client.subscriptions import Queue, is_async
from turnsync.client.turn_state import TurnState
from turnsync.client.waiting import Steps, until
from turnsync.events import Event
from turnsync.models import Connection, Displayable, Session, Transcript, TurnResult


class Sessions(Displayable, Mapping[str, Session]):
    """A live, read-only mapping of ids to sessions. Each iteration sees one consistent moment."""

    def __init__(self, client: BaseClient, directory: str | None = None) -> None:
        self._client = client
        self._driver = client._commands.driver
        self._directory = directory

    def in_directory(self, path: str | os.PathLike[str]) -> Sessions:
        """The same sessions, narrowed to one directory as the server spells it."""
        return Sessions(self._client, tidy_directory(path))

    def __getitem__(self, session_id: str) -> Session:
        with self._driver.lock:
            session = self._driver.store.session(session_id)
        if session is None or self._directory not in (None, session.directory):
            raise KeyError(session_id)
        return session

    def _now(self) -> dict[str, Session]:
        with self._driver.lock:
            return {each.id: each for each in self._driver.store.sessions(self._directory)}

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self._now() if self._directory else self._driver.store.mirror.records)

    def keys(self) -> KeysView[str]:
        return self._now().keys()

    def values(self) -> ValuesView[Session]:
        return self._now().values()

    def items(self) -> ItemsView[str, Session]:
        return self._now().items()

    def __repr__(self) -> str:
        sessions = self.values()
        return f"<Sessions: {len(sessions)}, {sum(each.working for each in sessions)} working>"


class Subscription:
    """Close it, or leave its `with` block, to stop receiving events."""

    def __init__(self, client: BaseClient, session_id: str | None) -> None:
        if session_id is not None:
            check_session_id(session_id)
        self._client = client
        driver = client._commands.driver
        self._queue: Queue = driver.subscribe(session_id)
        self._unsubscribe = weakref.finalize(self, driver.unsubscribe, self._queue)

    def close(self) -> None:
        self._unsubscribe()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class BaseTurn(Displayable):
    def __init__(self, client: BaseClient, state: TurnState) -> None:
        self._client = client
        self._state = state

    @property
    def session_id(self) -> str:
        """Where the turn runs. Stall recovery changes it."""
        return self._state.session_id

    @property
    def result(self) -> TurnResult | None:
        """None until the turn has ended."""
        return self._state.result

    def __repr__(self) -> str:
        state = self._state
        progress = state.result.outcome if state.result else "running" if state.ticket else "not sent"
        return f"<Turn in {self.session_id!r} {progress}>"


class BaseClient(Displayable):
    _commands: Commands

    @property
    def url(self) -> str:
        """The server's URL, without credentials."""
        return self._commands.driver.backend.http.root

    @property
    def backend(self) -> str:
        """The name of the backend in use."""
        return self._commands.driver.backend.name

    @property
    def sessions(self) -> Sessions:
        return Sessions(self)

    @property
    def connection(self) -> Connection:
        return self._commands.driver.connection

    def loaded_messages(self, session_id: str) -> Transcript | None:
        """The transcript without any I/O, or None if `messages` has not loaded it."""
        check_session_id(session_id)
        driver = self._commands.driver
        with driver.lock:
            return driver.store.messages(session_id)

    def subscribe(self, callback: Callable[[Event], Any], session_id: str | None = None) -> Subscription:
        """Call back with each event, in order. A plain callback runs in a thread of its own."""
        check_callable("The callback", callback)
        subscription = Subscription(self, session_id)
        self._commands.user_code.feed(subscription._queue, callback, keep_alive=subscription)
        return subscription

    def _until(self, predicate: Callable[[], object], timeout: float | None) -> Steps[object]:
        driver = self._commands.driver
        check_callable("The predicate", predicate)
        if is_async(predicate):
            raise TypeError("The predicate must be a plain function. Reading the mirror needs no await.")

        def check() -> object:
            ended = driver.ended
            if not (met := predicate()) and ended:
                driver.ensure_open()
            return bool(met)

        return until(driver.changed, check, timeout, "The condition did not become true")

    def __repr__(self) -> str:
        summary = f"{self.backend} {self.url} {self.connection.state}, {len(self.sessions)} sessions"
        return f"<{type(self).__name__} {summary}>"
