"""What every part of the server shares: one lock, its threads, ids, time and JSON."""

import itertools
import json
import threading
import time
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]

VERSION = "1.19.5"
PROJECT_ID = "scripted"

_serial = itertools.count()


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def new_id(prefix: str) -> str:
    return f"{prefix}_{now_ms() * 4096 % 2**48:012x}{next(_serial):014d}"


def encode(value: object) -> bytes:
    # backslashreplace turns a lone surrogate into the JSON escape that JavaScript would send.
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "backslashreplace")


class Monitor(threading.Condition):
    """The re-entrant lock over all server state, and the owner of the server's threads."""

    def __init__(self, timeout: float) -> None:
        super().__init__()
        self.timeout = timeout
        self.closed = False
        self._threads: list[threading.Thread] = []

    def until(self, predicate: Callable[[], object], what: str, timeout: float | None) -> None:
        """Wait for `predicate`, for the server's own timeout unless another is given."""
        seconds = self.timeout if timeout is None else timeout
        with self:
            if not self.wait_for(lambda: predicate() or self.closed, min(seconds, threading.TIMEOUT_MAX)):
                raise TimeoutError(f"waited {seconds:g} s for {what}")
            if self.closed and not predicate():
                raise RuntimeError(f"the server closed while waiting for {what}")

    def spawn(self, name: str, target: Callable[[], object]) -> None:
        thread = threading.Thread(target=target, name=f"scripted-server-{name}", daemon=True)
        with self:
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
            thread.start()

    def join_threads(self) -> None:
        deadline = time.monotonic() + self.timeout
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))
