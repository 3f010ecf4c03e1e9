"""A server process in a scratch home, which ends with its test or with the interpreter."""

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition: Callable[[], T], timeout: float = 30, what: str = "the condition") -> T:
    """Poll something that cannot notify, and return its first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.02)
    return value


def scratch_environment(root: Path) -> dict[str, str]:
    """An environment built from nothing but PATH, so no proxy setting or credential gets in."""
    names = ["HOME", "TMPDIR", *(f"XDG_{kind}_HOME" for kind in ("CONFIG", "DATA", "CACHE", "STATE"))]
    for name in names:
        (root / name.lower()).mkdir(exist_ok=True)
    return {
        "PATH": os.environ.get("PATH", os.defpath),
        "LANG": "C.UTF-8",
        "SHELL": "/bin/sh",
        "npm_config_offline": "true",
        **{name: str(root / name.lower()) for name in names},
    }


class Process:
    """One run of a program, in a process group of its own."""

    def __init__(self, command: Sequence[str | Path], cwd: Path, env: Mapping[str, str], log: Path) -> None:
        self._log = log
        with log.open("ab") as output:
            self._child = subprocess.Popen(
                command,
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.pid = self._child.pid
        atexit.register(self.kill9)

    def wait_ready(self, ready: Callable[[], object], timeout: float = 90) -> None:
        """Wait for `ready()`; if the program exits or never gets there, raise with its output."""
        with contextlib.suppress(TimeoutError):
            wait_for(lambda: self._child.poll() is not None or ready(), timeout)
            if self._child.returncode is None:
                return
        self.kill9()
        raise RuntimeError(f"{self._child.args} did not start:\n{self._log.read_text()[-3000:]}")

    def terminate(self, grace: float = 5) -> None:
        self._signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(grace)
        self.kill9()

    def kill9(self) -> None:
        self._signal(signal.SIGKILL)
        self._child.wait()
        atexit.unregister(self.kill9)

    def _signal(self, number: int) -> None:
        # Once the child is reaped, its id may belong to somebody else.
        if self._child.poll() is None:
            os.killpg(self.pid, number)
