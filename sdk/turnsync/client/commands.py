"""Every command, written once. Both clients run these on the driver's loop."""

import asyncio
import logging
import time
from contextlib import AsyncExitStack, suppress
from typing import Self

from turnsync.backends import detect
from turnsync.backends.base import Prompt
from turnsync.backends.http import own_client
from turnsync.client.conversations import Conversations
from turnsync.client.delivery import check_status
from turnsync.client.driver import Driver
from turnsync.client.link import Link
from turnsync.client.options import (
    Config,
    RequestHandler,
    SendOptions,
    WhenBusy,
    check_handler,
    check_http_client,
    check_session_id,
    check_text,
    new_prompt_id,
)
from turnsync.client.subscriptions import UserCode
from turnsync.client.turn_state import TurnState
from turnsync.errors import ConnectError, SessionBusy, SessionNotFound, TurnsyncError
from turnsync.models import ConnectionState, FileDiff, Outcome, Role, Session, Transcript, TurnResult
from turnsync.store import FetchKind
from turnsync.store.facts import Outdated, SessionDeleted, SessionInfo
from turnsync.store.mirror import Record

log = logging.getLogger("turnsync")
_CONTINUE = "The previous attempt stopped early. Continue with the last request from where it left off."
_REPAIR_WAIT = 2.0


class Commands:
    def __init__(self, driver: Driver, user_code: UserCode, resources: AsyncExitStack) -> None:
        self.driver = driver
        self.user_code = user_code
        self.conversations = Conversations(driver, user_code)
        self._resources = resources
        self._retrying: set[str] = set()

    @classmethod
    async def connect(cls, config: Config, user_loop: asyncio.AbstractEventLoop | None) -> Self:
        async with AsyncExitStack() as resources:
            http = config.http_client
            if http is None or callable(http):
                # Its sockets belong to this loop, which the blocking client's user cannot reach to close it.
                made = http() if http else own_client(config.address.roots[0])
                check_http_client(type(made))
                http = await resources.enter_async_context(made)
            backend = await detect(http, config.address, config.backends, config.settings)
            resources.push_async_callback(backend.close)
            await backend.open()
            driver = Driver(backend, config)
            resources.push_async_callback(driver.close)
            await Link(driver).start()
            if config.settings.directory and not driver.store.mirror.records:
                log.warning(
                    "No session is in the directory %r. Give the server's own absolute path.",
                    config.settings.directory,
                )
            return cls(driver, UserCode(user_loop), resources.pop_all())

    async def close(self) -> None:
        await self._resources.aclose()

    async def _use(self, session_id: str) -> Record:
        """The session's record, with its status confirmed if the server can be asked."""
        driver, mirror = self.driver, self.driver.store.mirror
        driver.ensure_open()
        check_session_id(session_id)
        if session_id not in mirror.records and session_id not in mirror.deleted:
            await driver.refresh(FetchKind.SESSION, session_id)
        record = mirror.records.get(session_id)
        # Where the stream carries no status, ours may be as old as the last poll.
        if record and not (record.confirmed and mirror.traits.streams_status):
            with suppress(ConnectError):
                await check_status(driver, session_id)
        if record is None or session_id not in mirror.records:
            where = f" in {mirror.directory!r}" if mirror.directory else ""
            raise SessionNotFound(f"The server has no session {session_id!r}{where}. See client.sessions.")
        return record

    def _view(self, record: Record) -> Session:
        with self.driver.lock:
            return self.driver.store.mirror.view(record)

    async def create_session(self, title: str | None, directory: str | None) -> Session:
        driver, only = self.driver, self.driver.store.mirror.directory
        driver.ensure_open()
        check_text(title=title)
        if only and directory not in (None, only):
            raise ValueError(
                f"This client mirrors only {only!r}, so it cannot use a session in {directory!r}."
            )
        info = await driver.call(driver.backend.create_session(title, directory or only))
        # Its frames may have come first, and then they are newer than this reply.
        if info.session_id not in driver.store.mirror.records:
            driver.feed([info])
        elif info.title and not driver.store.mirror.records[info.session_id].info.title:
            driver.feed([SessionInfo(info.session_id, title=info.title)])
        return self._view(await self._use(info.session_id))

    async def delete_session(self, session_id: str) -> None:
        driver, mirror = self.driver, self.driver.store.mirror
        session = self._view(await self._use(session_id))
        # Deleting alone does not stop a turn on every server.
        for each in [session_id, *(key for key in mirror.active if session_id in mirror.lineage(key)[1:])]:
            if self.conversations.is_busy(each):
                await self.conversations.stopper.abort_session(each)
        family = [key for key in mirror.records if session_id in mirror.lineage(key)]
        with suppress(SessionNotFound):
            await driver.call(driver.backend.delete_session(session))
        driver.feed([SessionDeleted(each) for each in family])

    async def evict(self, session_id: str) -> None:
        check_session_id(session_id)
        with self.driver.editing() as store:
            store.evict(session_id, time.monotonic())

    async def abort(self, session_id: str) -> None:
        await self._use(session_id)
        await self.conversations.stopper.abort_session(session_id)

    def _check_prompt(self, prompt: Prompt) -> None:
        backend = self.driver.backend
        for option in ("model", "agent", "attachments", "steer"):
            if getattr(prompt, option) and option not in backend.prompt_options:
                raise backend.unsupported(f"send a prompt with {option!r}")
        backend.check(prompt)

    async def send(
        self, session_id: str, prompt: Prompt, when_busy: WhenBusy, options: SendOptions
    ) -> TurnState:
        self._check_prompt(prompt)
        await self._use(session_id)
        handler, recover = options.get("on_request"), options.get("recover")
        return await self.conversations.send(session_id, prompt, when_busy, handler, recover)

    async def start(self, prompt: Prompt, when_busy: WhenBusy, options: SendOptions) -> TurnState:
        """Send a prompt in a new session."""
        self._check_prompt(prompt)
        # A title saves the server a model call.
        session = await self.create_session(" ".join(prompt.text[:200].split())[:60] or None, None)
        try:
            return await self.send(session.id, prompt, when_busy, options)
        except TurnsyncError:
            # The prompt was refused, and the caller never learns of this session.
            with suppress(TurnsyncError):
                await self.delete_session(session.id)
            raise

    async def retry(self, session_id: str, on_request: RequestHandler | None) -> TurnState:
        check_handler(on_request)
        record = await self._use(session_id)
        if self.conversations.is_busy(session_id) or session_id in self._retrying:
            raise SessionBusy(f"Session {session_id!r} is working, so there is nothing to retry yet.")
        self._retrying.add(session_id)
        try:
            await self.driver.when(session_id, lambda: not record.runs or record.live, _REPAIR_WAIT)
            past = await self.turns(session_id)
            if not past or past[-1].outcome is Outcome.COMPLETED:
                raise TurnsyncError(
                    f"The last turn of session {session_id!r} did not fail. Use send() to go on."
                )
            # Some servers would otherwise go on with their default agent, which may be allowed to do more.
            agent = next((each.agent for each in past[-1].messages if each.role is Role.USER), None)
            prompt = Prompt(new_prompt_id(), _CONTINUE, agent=agent, continuation=True)
            return await self.conversations.send(session_id, prompt, WhenBusy.REJECT, on_request, None)
        except TurnsyncError:
            # The server may have refused because it knows something that the mirror does not.
            if session_id in self.driver.store.mirror.records:
                self.driver.feed([Outdated(session_id)])
            raise
        finally:
            self._retrying.discard(session_id)

    async def follow(self, session_id: str, on_request: RequestHandler | None) -> TurnState | None:
        check_handler(on_request)
        await self._use(session_id)
        return self.conversations.follow(session_id, on_request)

    def settled_messages(self, session_id: str) -> Transcript | None:
        """The transcript if it is loaded, and not about to be mended. Safe from any thread."""
        check_session_id(session_id)
        with self.driver.lock:
            return None if self._is_mending(session_id) else self.driver.store.messages(session_id)

    def _is_mending(self, session_id: str) -> bool:
        driver = self.driver
        record = driver.store.mirror.records.get(session_id)
        if record is None or driver.connection.state is not ConnectionState.LIVE:
            return False
        failing = driver.store.mirror.fetches.failures(FetchKind.TRANSCRIPT, session_id)
        return not failing and any(run.reason and not run.looks_whole for run in record.runs)

    async def messages(self, session_id: str) -> Transcript:
        driver, store = self.driver, self.driver.store
        record = store.mirror.records.get(session_id)
        if not (record and record.loaded):
            await self._use(session_id)
        with driver.watching(session_id):
            if not (record and record.loaded):
                with driver.editing():
                    tick = store.mirror.tick
                    store.load(session_id)
                await driver.answered(FetchKind.TRANSCRIPT, session_id, tick)
                with suppress(TurnsyncError):
                    await driver.answered(FetchKind.TODOS, session_id, tick)
            await driver.when(session_id, lambda: not self._is_mending(session_id), _REPAIR_WAIT)
            with driver.lock:
                transcript = store.messages(session_id)
        if transcript is None:
            raise SessionNotFound(f"The server has no session {session_id!r}. See client.sessions.")
        return transcript

    async def turns(self, session_id: str) -> tuple[TurnResult, ...]:
        await self.messages(session_id)
        with self.driver.lock:
            return tuple(self.driver.store.turns(session_id))

    async def diff(self, session_id: str) -> tuple[FileDiff, ...]:
        session = self._view(await self._use(session_id))
        return tuple(
            await self.driver.call(self.driver.backend.diff(session, await self.messages(session_id)))
        )

    async def resync(self) -> None:
        self.driver.ensure_open()
        with self.driver.editing() as store:
            resyncs = store.resyncs
            store.resync()
        for _, error in await self.driver.reconciled(resyncs):
            raise error
