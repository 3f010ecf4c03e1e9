"""Closes the clients that a notebook cell opened when that cell is run again and connects anew."""

import sys
from collections.abc import Callable
from weakref import WeakKeyDictionary

from attrs import frozen

from turnsync.client.views import BaseClient


@frozen
class _Origin:
    cell: str
    execution: int
    close: Callable[[], object]


# Output history and widgets keep old clients referenced, so garbage collection would never close them.
_origins: WeakKeyDictionary[BaseClient, _Origin] = WeakKeyDictionary()


def close_on_rerun(client: BaseClient, close: Callable[[], object]) -> None:
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    if not shell:
        return
    request = getattr(shell, "parent_header", None) or {}
    cell = request.get("metadata", {}).get("cellId") or shell.history_manager.input_hist_raw[-1]
    for earlier, origin in list(_origins.items()):
        if origin.cell == cell and origin.execution != shell.execution_count:
            del _origins[earlier]
            origin.close()
    _origins[client] = _Origin(cell, shell.execution_count, close)
