"""Paced, paged messages to one chat of a platform that limits their rate and their length."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from turnsync import AsyncTurn, TurnsyncError
from turnsync.chat.paging import pages
from turnsync.chat.wording import ending
from turnsync.display.text import inert

log = logging.getLogger("turnsync")
_T = TypeVar("_T")
_LONGEST_BACKOFF = 30.0
_VERDICT_LENGTH = 40


class Outbox(ABC):
    """Subclass it with a platform's calls, and use one instance for all that goes to one chat.

    Calls go out one at a time, `interval` seconds apart, with texts of `limit` UTF-16 units at most.
    """

    def __init__(self, *, limit: int = 4096, interval: float = 1.0) -> None:
        if limit < 200 or not interval >= 0:
            raise ValueError(f"limit must be 200 or more and interval 0 or more, not {limit} and {interval}.")
        self.limit, self.interval = limit, interval
        self._line = asyncio.Lock()
        self._free_at = 0.0
        self._backoff = 0.0

    @abstractmethod
    async def send(self, text: str, buttons: Mapping[str, str]) -> Any:
        """Post plain text and return the message's id. `buttons` maps short keys to labels."""

    @abstractmethod
    async def edit(self, message_id: Any, text: str) -> None:
        """Replace a message's text and remove its buttons. Finding that text there is no failure."""

    @abstractmethod
    async def delete(self, message_id: Any) -> None:
        """Remove a message."""

    @abstractmethod
    def retry_after(self, error: Exception) -> float | None:
        """Seconds to wait after a call raised this: a 429's own, 0 for a passing fault, None to give up."""

    async def typing(self) -> None:  # noqa: B027
        """Show the typing indicator, if the platform has one."""

    async def say(self, text: str) -> None:
        """Deliver a text of any length."""
        for page in pages(inert(text), self.limit):
            await self._insist(partial(self.send, page, {}))

    async def ask(self, text: str, buttons: Mapping[str, str], verdict: Callable[[], Awaitable[str]]) -> None:
        """Deliver all of a text with buttons under its end, then replace them with a short verdict."""
        *earlier, last = pages(inert(text), self.limit - 2 * _VERDICT_LENGTH - 2) or ["?"]
        for page in earlier:
            await self._insist(partial(self.send, page, {}))
        message_id = await self._insist(partial(self.send, last, buttons))
        settled = f"{last}\n\n{inert(await verdict())[:_VERDICT_LENGTH]}"
        with suppress(Exception):
            await self._insist(partial(self.edit, message_id, settled))

    async def answer(self, turn: AsyncTurn) -> None:
        """Stream a turn's text, and add how it ended unless it completed."""

        async def texts() -> AsyncIterator[str]:
            try:
                async for text in turn.updates(self.interval / 4):
                    yield text
                result = await turn.wait()
            except TurnsyncError as error:
                yield f"Not sent: {error}"
            else:
                yield f"{result.text}\n\n{ending(result)}"

        await self.stream(texts())

    async def stream(self, texts: AsyncIterable[str]) -> None:
        """Keep messages equal to the newest of these whole texts, and return once the last has arrived.

        Raises the platform's error only if it refuses to take the last text as a new message.
        """
        draft = _Draft(self)
        reading = asyncio.create_task(draft.read(texts))
        try:
            while not draft.final:
                await draft.changed.wait()
                draft.changed.clear()
                try:
                    while draft.previews and not draft.final and draft.is_behind():
                        await self._insist(draft.advance)
                except Exception:
                    draft.previews = False
            while draft.is_behind():
                await self._insist(draft.advance)
            for message_id in draft.leftovers():
                with suppress(Exception):
                    await self._insist(partial(self.delete, message_id))
            await reading
        finally:
            reading.cancel()

    async def show_typing(self, is_working: Callable[[], bool]) -> None:
        """Show the indicator once, if it is still true when the platform will take a call."""
        with suppress(Exception):
            async with self._line:
                await self._until_free()
                if is_working():
                    await self._attempt(self.typing, gap=0)

    async def _insist(self, call: Callable[[], Awaitable[_T]]) -> _T:
        while True:
            async with self._line:
                await self._until_free()
                try:
                    return await self._attempt(call, gap=self.interval)
                except Exception as error:
                    if self.retry_after(error) is None:
                        raise

    async def _until_free(self) -> None:
        await asyncio.sleep(self._free_at - asyncio.get_running_loop().time())

    async def _attempt(self, call: Callable[[], Awaitable[_T]], gap: float) -> _T:
        try:
            result = await call()
        except Exception as error:
            wait = self.retry_after(error)
            # Only the type is logged: some platforms' errors quote a URL that holds the bot's token.
            level = logging.WARNING if wait is None else logging.INFO
            log.log(level, "A call to the chat platform failed with %s.", type(error).__name__)
            if wait is not None:
                self._backoff = min(_LONGEST_BACKOFF, 2 * self._backoff or 0.5)
                gap = max(gap, wait or self._backoff)
            raise
        else:
            self._backoff = 0.0
            return result
        finally:
            self._free_at = asyncio.get_running_loop().time() + gap


class _Draft:
    """One growing text, and the messages that show it."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._text = ""
        self._ids: list[Any] = []
        self._shown: list[str | None] = []
        self._abandoned: list[Any] = []
        self.changed = asyncio.Event()
        self.final = False
        self.previews = True

    async def read(self, texts: AsyncIterable[str]) -> None:
        try:
            async for self._text in texts:
                self.changed.set()
        finally:
            self.final = True
            self.changed.set()

    def _wanted(self) -> list[str]:
        return pages(inert(self._text), self._outbox.limit)

    def is_behind(self) -> bool:
        wanted = self._wanted()
        return wanted != self._shown[: len(wanted)]

    def leftovers(self) -> list[Any]:
        return self._abandoned + self._ids[len(self._wanted()) :]

    async def advance(self) -> None:
        """Make one call, for the first page that differs from the text as it stands now."""
        for index, page in enumerate(self._wanted()):
            if index == len(self._ids):
                self._ids.append(await self._outbox.send(page, {}))
                return self._shown.append(page)
            if page != self._shown[index]:
                return await self._edit(index, page)
        return None

    async def _edit(self, index: int, page: str) -> None:
        # An edit that times out may or may not have been made.
        self._shown[index] = None
        try:
            await self._outbox.edit(self._ids[index], page)
        except Exception as error:
            if self._outbox.retry_after(error) is not None:
                raise
            log.warning("An edit was refused with %s, so the text will be sent anew.", type(error).__name__)
            # The later pages go too, or they would stand above the one that replaces this.
            self._abandoned += self._ids[index:]
            del self._ids[index:], self._shown[index:]
            self.previews = False
        else:
            self._shown[index] = page
