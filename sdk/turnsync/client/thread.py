"""The private thread on which the blocking client runs the driver."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import CancelledError
from typing import Any, TypeVar

from turnsync.errors import TurnsyncError

T = TypeVar("T")
_CLOSED = "The client is closed. Connect again."


class LoopThread:
    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._stop = asyncio.Event()
        self._stopping = False
        self._gate = threading.RLock()
        self._thread = threading.Thread(target=self._run, name="turnsync", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with self._runner:
            self._runner.run(self._stop.wait())

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        with self._gate:
            if self._stopping:
                work.close()
                raise TurnsyncError(_CLOSED)
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        except CancelledError:
            raise TurnsyncError(_CLOSED) from None
        finally:
            future.cancel()  # After Ctrl-C, the command must not go on behind the caller's back.

    def stop(self, last_work: Coroutine[Any, Any, None] | None = None) -> None:
        """Run `last_work`, then end the thread. Does not wait, so it is safe in a finalizer."""

        async def wind_up() -> None:
            try:
                if last_work:
                    await last_work
            finally:
                self._stop.set()

        with self._gate:
            self._stopping = True
            asyncio.run_coroutine_threadsafe(wind_up(), self._loop)

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join()
