import uuid

from tests.contract.harness import Case, Harness
from tests.rig.agenta import KEY
from tests.rig.agenta_stand_in import Gate, StandIn


class AgentaHarness(Harness):
    """A stand-in, since the server cannot be installed from a package."""

    name, kind, options = "agenta", StandIn, {"token": KEY}

    def reset(self):
        self.proxy.restore()
        with self.server.lock:
            self.server.crash()
            # Later clients then find these sessions at rest, and need not check each.
            self.server.skip(120)

    def case(self, kind):
        unique, gate, ran = uuid.uuid4().hex, Gate(self.server), []
        head, rest = "The answer ", f"is {unique}."

        def script(agent):
            if kind in ("failed", "fails_once"):
                self.server.next_script = lambda agent: agent.say(head + rest)
                agent.fail("The model is down.")
            elif kind != "empty":
                if kind == "tool":
                    agent.result(agent.call("ls"), "a.txt")
                if kind == "approval" and agent.ask("touch a"):
                    ran.append(True)
                agent.say(head)
                if kind == "gated":
                    agent.wait(gate)
                agent.say(rest)

        self.server.scripts[prompt := f"{kind} {unique}"] = script
        return Case(prompt, head + rest, head, gate.wait_reached, gate.release, lambda: bool(ran))

    def wait_idle(self, session_id):
        self.server.wait(lambda: not self.server.is_running(session_id))

    def kill9_and_restart(self):
        self.reset()
        self.proxy.cut()


HARNESSES = [AgentaHarness]
