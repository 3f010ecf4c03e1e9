"""What the contract suite needs from a server. Each module in `servers/` exports its own as `HARNESSES`."""

from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tests.rig.proxy import FaultProxy


@dataclass
class Case:
    """A prompt, and what the agent will do with it."""

    prompt: str
    answer: str = ""
    head: str = ""
    """For `gated`: the text that is streamed before the gate."""
    wait_reached: Callable[[], None] | None = None
    release: Callable[[], None] | None = None
    has_run: Callable[[], bool] | None = None
    """For `approval`: whether the command ran."""


class Harness:
    """One is entered for the whole test session. A case that a server cannot stage is listed in `lacks`."""

    name: str
    live = False
    lacks: frozenset[str] = frozenset()
    """Any of: tool, empty, failed, aborted, approval, late_join, kill9, retry, delete."""
    after_kill9 = frozenset({"interrupted"})
    """The outcomes that a turn may have when the server dies under it."""
    empty_outcome = "completed"

    kind: Callable
    """Makes the server: a context manager with a `url` and `release_gates()`."""
    options: dict
    """The arguments of `connect` besides `url`. Without `backend`, so that detection is tested too."""

    def __enter__(self):
        with ExitStack() as stack:
            self.server = stack.enter_context(self.kind())
            self.proxy = stack.enter_context(FaultProxy(self.server.url))
            self._stack = stack.pop_all()
        self.url = self.proxy.url
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def reset(self):
        """After each test: end all faults and open all gates."""
        self.proxy.restore()
        self.server.release_gates()

    def case(self, kind) -> Case:
        """A new prompt of this kind: text, tool, empty, failed, fails_once, gated or approval."""
        raise NotImplementedError

    @contextmanager
    def outage(self):
        """Clients cannot reach the server, which goes on working."""
        self.proxy.refuse()
        yield
        self.proxy.restore()

    def wait_idle(self, session_id):
        """Block until the server has finished the session's turn, without asking through a client."""
        raise NotImplementedError

    def kill9_and_restart(self):
        raise NotImplementedError
