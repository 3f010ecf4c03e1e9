"""The entry point of the live monitor. The widget library is imported only when it is called."""

from __future__ import annotations

from typing import TYPE_CHECKING

from turnsync.extras import needs_extra

if TYPE_CHECKING:
    from turnsync import AsyncClient, Client
    from turnsync.display.widget import Monitor


def monitor(client: Client | AsyncClient, *, rows: int = 15, window: float = 600) -> Monitor:
    """A live view of a client's sessions for a notebook, with buttons for their requests.

    It shows `rows` sessions, busy ones first, each with a timeline of `window` seconds at most. It runs
    in the background until it or its client is closed, or its cell makes a new one. Needs the extra
    `notebook`.
    """
    with needs_extra("notebook", "turnsync.monitor"):
        from turnsync.display.widget import Monitor
    return Monitor(client, rows, window)
