import turnsync
from tests.contract.servers.opencode import Opencode1Harness
from tests.rig.openclaw import Gateway


class OpenClawHarness(Opencode1Harness):
    name, kind = "openclaw", Gateway
    after_kill9 = frozenset({"completed"})
    empty_outcome = "failed"

    @property
    def options(self):
        return self.server.options

    def during_chaos(self):
        """With no approver connected, the Gateway denies a command unasked. This one only listens."""
        return turnsync.connect(self.server.url, **self.options)


HARNESSES = [OpenClawHarness]
