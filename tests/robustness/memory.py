"""What a client holds on to."""

import asyncio
import gc
import logging
import sys
import threading
import types

_NOT_OURS = (type, types.ModuleType, asyncio.AbstractEventLoop, threading.Thread, logging.Logger)


def reachable(root, stop_at=()):
    """Every object that `root` keeps alive, short of modules, classes and the event loop."""
    seen, pending = {}, [root]
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, (*_NOT_OURS, *stop_at)):
            continue
        seen[id(value)] = value
        if isinstance(value, types.FunctionType):
            pending += value.__closure__ or ()
        else:
            # The collector does not list keys that are strings.
            pending += [*gc.get_referents(value), *(value if isinstance(value, dict) else ())]
    return list(seen.values())


def size_of(root):
    return sum(map(sys.getsizeof, reachable(root)))
