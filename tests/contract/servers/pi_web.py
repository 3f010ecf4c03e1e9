from tests.contract.servers.opencode import Opencode1Harness
from tests.rig.pi_web import PiWebServer


class PiWebHarness(Opencode1Harness):
    name, live, old = "pi-web", False, False
    # pi saves a session with its first answer, so the case would lose its session. test_pi_web has its own.
    lacks = frozenset({"kill9"})

    def kind(self):
        return PiWebServer(self.old)

    @property
    def options(self):
        return {"token": self.server.token}

    def reset(self):
        super().reset()
        self.server.call(self.server.sessions.clear)
        self.server.restart()


class OldPiWebHarness(PiWebHarness):
    old = True
    # These releases show nobody else a session before its first answer.
    lacks = frozenset({"kill9", "late_join"})


HARNESSES = [PiWebHarness, OldPiWebHarness]
