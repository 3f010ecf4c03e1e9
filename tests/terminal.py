"""Runs the `turnsync` command as a user would: in pipes, or on a pseudo-terminal."""

import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios
import threading
from contextlib import suppress

from tests.clients import PATIENCE

TURNSYNC = (sys.executable, "-m", "turnsync")
HOSTILE = "\x1b]0;owned\x07\x1b[41m[red]:smile:[/nope]\u202e\r"
HOSTILE_AS_TEXT = r"\x1b]0;owned\x07\x1b[41m[red]:smile:[/nope]\u202e\r"
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_INHERITED = ("PATH", "PYTHONPATH", "HOME", "TMPDIR", "LD_LIBRARY_PATH")


def environment(**variables):
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    return {**inherited, "LANG": "C.UTF-8", "TERM": "xterm", **variables}


def run(*arguments, stdin="", patience=PATIENCE, program=TURNSYNC, cwd=None, **variables):
    return subprocess.run(
        [*program, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        errors="surrogateescape",
        env=environment(**variables),
        cwd=cwd,
        timeout=patience,
    )


class Running:
    """A command that is still running. With a `size` of (columns, rows) it has a terminal, or else pipes."""

    def __init__(self, *arguments, size=None, program=TURNSYNC, cwd=None, **variables):
        if size:
            self._ours, theirs = pty.openpty()
            self.resize(*size)
            streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
        else:
            self._ours, theirs = os.pipe()
            streams = {"stdin": subprocess.DEVNULL, "stdout": theirs, "stderr": subprocess.STDOUT}
        # A test run that was started in the background would pass on its deafness to Ctrl-C.
        command = ["env", "--default-signal=INT", *program, *map(str, arguments)]
        self.process = subprocess.Popen(command, env=environment(**variables), cwd=cwd, **streams)
        os.close(theirs)
        self._output = b""
        self._passed = 0
        self._ended = False
        self._changed = threading.Condition()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.wait()
        os.close(self._ours)

    def _read(self):
        with suppress(OSError):
            while more := os.read(self._ours, 2**16):
                with self._changed:
                    self._output += more
                    self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    @property
    def raw(self):
        return self._output.decode(errors="replace")

    @property
    def text(self):
        """The output without styles. Each redrawing of the screen begins a new line."""
        return _ESCAPES.sub("", self.raw.replace("\x1b[H", "\n")).replace("\r\n", "\n")

    def expect(self, pattern):
        """Wait for a match that comes after the previous one, and return it."""
        search = re.compile(pattern, re.MULTILINE).search
        with self._changed:
            self._changed.wait_for(lambda: search(self.text, self._passed) or self._ended, PATIENCE)
            found = search(self.text, self._passed)
        assert found, f"{pattern!r} did not follow in:\n{self.text[-3000:]}"
        self._passed = found.end()
        return found

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def resize(self, columns, rows):
        fcntl.ioctl(self._ours, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def wait(self, signal=None):
        if signal:
            self.process.send_signal(signal)
        status = self.process.wait(PATIENCE)
        self._reader.join(PATIENCE)
        return status
