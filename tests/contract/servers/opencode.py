import uuid
from pathlib import Path

from tests.contract.harness import Case, Harness
from tests.rig import scripts
from tests.rig.opencode import Opencode1, Opencode2
from tests.rig.process import wait_for


def scripted_case(server, kind):
    """A case for any server that runs on the scripted model."""
    unique = uuid.uuid4().hex
    if kind == "gated":
        prompt, gate = scripts.gated(unique), server.model.gate(unique)
        return Case(prompt, scripts.answer(prompt), scripts.head(prompt), gate.wait_reached, gate.release)
    marker = Path(server.directory, unique)
    prompt = {
        "text": scripts.text(),
        "tool": scripts.shell("echo from-the-tool"),
        "empty": scripts.empty(),
        "failed": scripts.error(),
        "fails_once": scripts.fail_then(scripts.text()),
        "approval": scripts.approval(marker),
    }[kind]
    return Case(prompt, scripts.answer(prompt), has_run=marker.exists)


class Opencode1Harness(Harness):
    name, live, kind = "opencode1", True, Opencode1

    @property
    def options(self):
        return {"password": self.server.password}

    def case(self, kind):
        return scripted_case(self.server, kind)

    def wait_idle(self, session_id):
        wait_for(lambda: not self.server.busy(session_id), what="the turn to end")

    def kill9_and_restart(self):
        self.server.kill9()
        self.server.start()


class Opencode2Harness(Opencode1Harness):
    name, kind = "opencode2", Opencode2


HARNESSES = [Opencode1Harness, Opencode2Harness]
