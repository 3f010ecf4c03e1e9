"""Notices a socket that has gone silent."""

import asyncio
from collections.abc import Callable


class Watchdog:
    """Call `heard` for bytes and not for frames, so that a large frame on a slow link is no silence."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self.heard_at = self._loop.time()

    def heard(self) -> None:
        self.heard_at = self._loop.time()

    def start(self, timeout: float, on_silence: Callable[[], object]) -> None:
        def check() -> None:
            if (due := self.heard_at + timeout) > self._loop.time():
                self._timer = self._loop.call_at(due, check)
            else:
                on_silence()

        self.heard()
        check()

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
