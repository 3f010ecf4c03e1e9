import uuid

from tests.contract.harness import Case, Harness
from tests.rig import scripts
from tests.rig.hermes import PASSWORD
from tests.rig.hermes_agent import ScriptedStudio
from tests.rig.process import wait_for


class HermesHarness(Harness):
    name, kind, options = "hermes", ScriptedStudio, {"password": PASSWORD}

    def case(self, kind):
        unique = uuid.uuid4().hex
        if kind == "gated":
            prompt, gate = scripts.gated(unique), self.server.gates[unique]
            return Case(prompt, scripts.answer(prompt), scripts.head(prompt), gate.wait_reached, gate.release)
        prompt = {
            "text": scripts.text(),
            "tool": scripts.shell("echo from-the-tool"),
            "empty": scripts.empty(),
            "failed": scripts.error(),
            "fails_once": scripts.fail_then(scripts.text()),
            "approval": scripts.approval(unique),
        }[kind]
        return Case(
            prompt, scripts.answer(prompt), has_run=lambda: f"touch {unique}" in self.server.commands_run
        )

    def wait_idle(self, session_id):
        wait_for(lambda: not self.server.conversation(session_id).working, what="the turn to end")

    def kill9_and_restart(self):
        self.server.kill9()


HARNESSES = [HermesHarness]
