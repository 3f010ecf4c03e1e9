"""Lines typed in answer to a prompt that may be withdrawn at any moment."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from attrs import frozen


@frozen
class Typed:
    """`text` is None at the end of input. `prompt` counts the prompts shown before it was entered."""

    text: str | None
    prompt: int


class Keyboard:
    """Reads only when asked to, so that what is typed ahead for the shell is left alone."""

    def __init__(self, deliver: Callable[[Typed], None]) -> None:
        self.prompt = 0
        self._deliver = deliver
        self._reading = threading.Lock()

    def expect_line(self) -> None:
        self.discard()
        self.prompt += 1
        self.listen()

    def listen(self) -> None:
        if self._reading.acquire(blocking=False):
            threading.Thread(target=self._read, name="turnsync-keyboard", daemon=True).start()

    def discard(self) -> None:
        """What was typed before a prompt appeared is no answer to it."""
        if sys.platform == "win32":
            import msvcrt

            while msvcrt.kbhit():
                msvcrt.getwch()
        else:
            import termios

            with suppress(termios.error):
                termios.tcflush(sys.stdin, termios.TCIFLUSH)

    def _read(self) -> None:
        # Not sys.stdin.readline: a thread that is blocked in it crashes the interpreter's exit.
        line = b""
        with suppress(OSError):
            while not line.endswith(b"\n") and (more := os.read(sys.stdin.fileno(), 4096)):
                line += more
        text = line.decode(sys.stdin.encoding, "replace").strip() if line.endswith(b"\n") else None
        typed = Typed(text, self.prompt)
        self._reading.release()
        self._deliver(typed)
