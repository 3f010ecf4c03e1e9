"""The rules of the mirror: no I/O, no clock and no server's vocabulary."""

from turnsync.store.core import Store
from turnsync.store.fetches import Fetch, FetchKind

__all__ = ["Fetch", "FetchKind", "Store"]
