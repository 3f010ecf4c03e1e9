from contextlib import ExitStack

from tests.contract.servers.opencode import Opencode1Harness
from tests.rig.pi_web import PiWebServer
from tests.rig.proxy import FaultProxy


class PiWebHarness(Opencode1Harness):
    name, live, old = "pi-web", False, False
    # pi saves a session with its first answer, so the case would lose its session. test_pi_web has its own.
    lacks = frozenset({"kill9"})

    def __enter__(self):
        with ExitStack() as stack:
            self.server = stack.enter_context(PiWebServer(self.old))
            self.proxy = stack.enter_context(FaultProxy(self.server.url))
            self._stack = stack.pop_all()
        self.url, self.options = self.proxy.url, {"token": self.server.token}
        return self

    def reset(self):
        super().reset()
        self.server.call(self.server.sessions.clear)
        self.server.restart()


class OldPiWebHarness(PiWebHarness):
    old = True
    # These releases show nobody else a session before its first answer.
    lacks = frozenset({"kill9", "late_join"})


HARNESSES = [PiWebHarness, OldPiWebHarness]
