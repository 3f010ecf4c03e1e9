"""The two output streams: results go to stdout, and everything else to stderr."""

import errno
import logging
import sys
from contextlib import suppress
from typing import TextIO

from rich.console import Console

from turnsync import AuthError
from turnsync.display.text import one_line


class Screen(Console):
    """A console that gives no meaning to the text it prints."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(file=stream, markup=False, emoji=False, highlight=False, soft_wrap=True)

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError(errno.EPIPE, "The pipe was closed")


def write(text: str) -> None:
    """Write to stdout at once, also when it is a pipe."""
    sys.stdout.write(text)
    sys.stdout.flush()


def note(text: str, style: str = "dim") -> None:
    """One line on stderr. That nobody reads it is no reason to stop."""
    with suppress(OSError):
        Screen(sys.stderr).print(one_line(text), style=style)


class Warnings(logging.Handler):
    """Shows what the library warns of, without tracebacks."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)

    def emit(self, record: logging.LogRecord) -> None:
        # A refusal ends the command, which reports it.
        if not any(isinstance(each, AuthError) for each in record.args or ()):
            note(f"Warning: {record.getMessage()}", "yellow")
