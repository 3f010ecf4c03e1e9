"""Exit statuses. Click itself exits with 2 on wrong usage."""

import signal
from enum import IntEnum


class Exit(IntEnum):
    OK = 0
    ERROR = 1
    NOT_COMPLETED = 3
    TIMED_OUT = 124
    PIPE_CLOSED = 141


def killed_by(number: int) -> int:
    """The status by which shells report a signal."""
    return 128 + number


STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
