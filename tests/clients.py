"""Lets one test drive either client: the async one runs on a loop of its own behind a blocking face."""

import asyncio
import inspect
import threading

import turnsync

PATIENCE = 30
"""Seconds after which a wait that should have ended counts as a failure."""


class Loop:
    def __init__(self):
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()

    def run(self, awaitable):
        async def awaited():
            return await awaitable

        return asyncio.run_coroutine_threadsafe(awaited(), self.loop).result()

    def close(self):
        self.run(self.loop.shutdown_asyncgens())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()


class Blocking:
    """An async client, turn or iterator, with every await done for the caller."""

    def __init__(self, target, loop):
        self.target, self._loop = target, loop

    def _wrap(self, value):
        if inspect.isawaitable(value):
            value = self._loop.run(value)
        if isinstance(value, turnsync.AsyncTurn) or hasattr(value, "__anext__"):
            return Blocking(value, self._loop)
        return value

    def __getattr__(self, name):
        value = getattr(self.target, name)
        if inspect.ismethod(value):
            return lambda *args, **kwargs: self._wrap(value(*args, **kwargs))
        return self._wrap(value)

    def __iter__(self):
        return self

    def __next__(self):
        end = object()
        if (item := self._loop.run(anext(self.target, end))) is end:
            raise StopIteration
        return item

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def __repr__(self):
        return repr(self.target)


def until(client, predicate):
    client.wait_until(predicate, PATIENCE)


def await_state(client, session_id, state):
    """Wait until the session exists and shows this state, and return it."""
    seen = []

    def shows():
        seen[:] = [client.sessions.get(session_id)]
        return seen[0] is not None and seen[0].state == state

    until(client, shows)
    return seen[0]


def read_until(events, kind, **fields):
    """The events up to and including the next one of this kind with these fields."""
    read = []
    for event in events:
        read.append(event)
        if isinstance(event, kind) and all(getattr(event, name) == value for name, value in fields.items()):
            return read
    raise AssertionError(f"The events ended without {kind.__name__}: {read}")


def read_text(stream, wanted):
    """Read a text stream until it has given exactly this much."""
    text = ""
    while len(text) < len(wanted):
        text += next(stream)
    assert text == wanted
    return text


def only(events, kind):
    return [event for event in events if isinstance(event, kind)]
