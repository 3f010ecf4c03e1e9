"""Drives a `Store` by hand, on an injected clock."""

from turnsync import Store
from turnsync.store import FetchKind

EPOCH = 1_800_000_000.0


class Bench:
    def __init__(self, traits=None, **options):
        self.store = Store(traits, epoch=EPOCH, **options)
        self.now = 0.0
        self.events = []
        self.fetches = []
        """Handed out by the store, and not answered yet."""

    def settle(self):
        self.fetches += self.store.due(self.now)
        self.events += self.store.drain()

    def feed(self, *facts):
        self.store.apply(facts, self.now)
        self.settle()

    def wait(self, seconds, on_tick=lambda: None):
        """Let time pass, waking the store only when it asks to be woken."""
        end = self.now + seconds
        while (at := self.store.next_due) <= end:
            self.now = max(self.now, at)
            self.settle()
            on_tick()
        self.now = end
        self.settle()

    def asked(self, kind=FetchKind.STATUS):
        return [fetch for fetch in self.fetches if fetch.kind is kind]

    def answer(self, fetch, *snapshots):
        self.fetches.remove(fetch)
        self.store.answer(fetch, snapshots, self.now)
        self.settle()

    def fail(self, fetch):
        self.fetches.remove(fetch)
        self.store.fail(fetch, self.now)
        self.settle()

    def serve(self, respond):
        """Answer fetches, and those that follow, for as long as `respond` has answers. None is no answer."""
        while ready := next(((each, got) for each in self.fetches if (got := respond(each)) is not None), None):
            self.answer(ready[0], *ready[1])

    def seen(self, kind, session_id=None):
        found = (event for event in self.events if isinstance(event, kind))
        return [event for event in found if session_id is None or event.session_id == session_id]
