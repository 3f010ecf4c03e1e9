"""Closes the clients that a notebook cell opened when that cell is run again and connects anew."""

import sys
import threading
from collections.abc import Callable
from weakref import WeakKeyDictionary

from attrs import frozen


@frozen
class _Origin:
    kind: str
    cell: str
    run: str | int


# Output history and widgets keep old clients referenced, so garbage collection would never close them.
_opened: WeakKeyDictionary[object, tuple[_Origin, Callable[[], object]]] = WeakKeyDictionary()


def close_on_rerun(owner: object, close: Callable[[], object], kind: str = "client") -> None:
    """Call `close` when a later run of the current cell opens something of the same kind."""
    if (new := _origin(kind)) is None:
        return
    for earlier, (old, close_earlier) in list(_opened.items()):
        if (old.kind, old.cell) == (new.kind, new.cell) and old.run != new.run:
            del _opened[earlier]
            close_earlier()
    _opened[owner] = new, close


def _origin(kind: str) -> _Origin | None:
    # What another thread opens has nothing to do with the cell that happens to be running.
    if "IPython" not in sys.modules or threading.current_thread() is not threading.main_thread():
        return None
    if (shell := sys.modules["IPython"].get_ipython()) is None:
        return None
    if not hasattr(shell, "kernel"):
        return _Origin(kind, shell.history_manager.input_hist_raw[-1], shell.execution_count)
    # A task keeps the request that started it, while the execution count moves on with other cells.
    request = shell.get_parent()
    if request.get("header", {}).get("msg_type") != "execute_request":
        return None
    cell = request.get("metadata", {}).get("cellId") or request["content"]["code"]
    return _Origin(kind, cell, request["header"]["msg_id"])
