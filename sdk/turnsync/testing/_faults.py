"""Faults that lie in wait for a request."""

from typing import Literal, Self

from ._base import Monitor
from ._http import HttpRequest, Response

Action = Response | Literal["hold", "lose_request", "lose_reply"]


def check_route(route: str) -> None:
    """Refuse a route that could never match, so that a typo does not pass as a working fault."""
    method, _, path = route.rpartition(" ")
    if method not in ("", "GET", "POST", "PUT", "PATCH", "DELETE") or path[:1] not in ("/", "*"):
        raise ValueError(f"a route looks like '/session/status' or 'POST /session/*/abort', not {route!r}")


class Gate:
    """A fault set on a route. As a context manager, it is released when the block ends."""

    def __init__(self, monitor: Monitor, route: str, times: int | None, action: Action) -> None:
        check_route(route)
        self.caught: list[HttpRequest] = []
        """The requests that met this fault."""
        self._monitor = monitor
        self._route = route
        self._times = times
        self._action = action
        self._released = False

    def wait_until_reached(self, count: int = 1, timeout: float | None = None) -> HttpRequest:
        """Wait until `count` requests have met the fault, and return the last of them."""
        what = f"{count} request(s) to {self._route}"
        self._monitor.until(lambda: len(self.caught) >= count, what, timeout)
        return self.caught[count - 1]

    def release(self) -> None:
        """Send the responses that are held, and catch no more."""
        with self._monitor:
            self._released = True
            self._monitor.notify_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()

    def _catches(self, request: HttpRequest) -> bool:
        spent = self._released or (self._times is not None and len(self.caught) >= self._times)
        return not spent and request.matches(self._route)
