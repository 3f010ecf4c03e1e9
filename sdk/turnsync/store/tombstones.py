"""A bounded memory of things that are gone, so that late news cannot revive them."""

from collections import OrderedDict


class Tombstones:
    __slots__ = ("_limit", "_ticks")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._ticks: OrderedDict[str, int] = OrderedDict()

    def add(self, key: str, tick: int = 0) -> None:
        self._ticks[key] = tick
        if len(self._ticks) > self._limit:
            self._ticks.popitem(last=False)

    def discard(self, key: str) -> None:
        self._ticks.pop(key, None)

    def after(self, key: str, tick: int) -> bool:
        return self._ticks.get(key, -1) > tick

    def __contains__(self, key: str) -> bool:
        return key in self._ticks
