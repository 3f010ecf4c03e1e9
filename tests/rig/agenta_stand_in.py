"""A stand-in for Agenta that runs scripted agents, with the real server's recorded habits.

    server.scripts["Hello"] = lambda agent: agent.say("Hi.")

Records trail the run. A prompt or an answer that comes while a run holds the session is accepted and
lost. A cancel frees the session at once, and stops the agent only when it notices.
"""

import contextlib
import json
import threading
import uuid
from datetime import timedelta

from tests.rig.agenta import APPLICATION, AgentaServer, Refusal, flags

_RECORDS_TRAIL_BY = 0.02


class _Stop(Exception):
    pass


def _new_id():
    return str(uuid.uuid4())


class Gate:
    def __init__(self, server):
        self._server = server
        self.reached = self.open = False

    def wait_reached(self):
        self._server.wait(lambda: self.reached)

    def release(self):
        with self._server.lock:
            self.open = True
            self._server.lock.notify_all()


class Agent:
    """What a script drives. It runs with the server's lock, except while it waits."""

    def __init__(self, server, stored, reply):
        self._server, self._stored, self.reply = server, stored, reply
        self._session_id = stored.row["session_id"]
        self._text = None
        self.turn_id = None
        self.cancelled = self.dead = False
        self.verdicts = {}

    def begin(self):
        self.turn_id = self._stored.row["turn_id"] = _new_id()
        self._server.set_flags(self._session_id, alive=True, running=True)

    def record(self, source="agent", **attributes):
        self._server.write(self._session_id, self.turn_id, source, attributes)

    def frame(self, **event):
        if self.reply:
            self.reply.put(json.dumps({"type": event["type"], "data": event}, ensure_ascii=False) + "\n")

    def emit(self, **event):
        self._close_text()
        self.frame(**event)
        self.record(**event)

    def say(self, text):
        if self._text is None:
            self._text = ""
            self.frame(type="message_start", id="msg-0")
        self._text += text
        self.frame(type="message_delta", id="msg-0", delta=text)

    def _close_text(self):
        if self._text is not None:
            self.frame(type="message_end", id="msg-0")
            self.record(type="message", text=self._text)
            self._text = None

    def call(self, command):
        call_id = f"call_{_new_id()[:6]}"
        self.emit(type="tool_call", id=call_id, name="Bash", input={"command": command})
        return call_id

    def result(self, call_id, output="ok", **more):
        self.emit(**{"type": "tool_result", "id": call_id, "output": output, "isError": False, **more})

    def fail(self, message):
        self.emit(type="error", message=message)

    def wait(self, gate):
        gate.reached = True
        self._wait(lambda: gate.open or (self.cancelled and self._server.notices_cancels))
        if self.cancelled:
            raise _Stop

    def _wait(self, condition):
        self._server.lock.notify_all()
        self._server.lock.wait_for(lambda: self.dead or condition())
        if self.dead:
            raise _Stop

    def request(self, command, kind="user_approval"):
        """Make a call and ask about it, without ending the run."""
        call_id, token = self.call(command), _new_id()
        asked = {"tool": "Bash", "args": {"command": command}, "tool_call_id": call_id}
        row = {"id": _new_id(), "session_id": self._session_id, "turn_id": self.turn_id, "token": token}
        row |= {"kind": kind, "status": "pending", "created_at": self._server.stamp()}
        self._stored.interactions.append(row := row | {"data": {"request": asked}})
        self.emit(type="interaction_request", id=token, kind=kind, payload={"toolCallId": call_id})
        self._server.hint(self._session_id, "interaction", status="pending")
        return row

    def pause(self, gate=None):
        """End the run until an answer comes, and resume cold, after `gate` if any. True if approved."""
        self.end(stopReason="paused")
        self._wait(lambda: self.verdicts)
        if gate:
            gate.reached = True
            self._wait(lambda: gate.open)
        token, approved = self.verdicts.popitem()
        row = next(each for each in self._stored.interactions if each["token"] == token)
        self.cancelled = False
        self.begin()
        call_id = self.call(row["data"]["request"]["args"]["command"])
        row["data"]["resolution"] = {"verdict": "approved" if approved else "denied", "tool_call_id": call_id}
        self._server.move(row, "resolved")
        self.emit(
            type="interaction_response", id=token, payload={"approved": approved, "toolCallId": call_id}
        )
        self.result(call_id, **({} if approved else {"isError": True, "denied": True}))
        return approved

    def ask(self, command, gate=None):
        self.request(command)
        return self.pause(gate)

    def end(self, **done):
        self.emit(type="done", traceId=uuid.uuid4().hex, **done)
        if not self.cancelled:
            self._stored.row["turn_id"] = self.turn_id
            self._server.set_flags(self._session_id, alive=True)
        if self.reply:
            self.reply.put(None)
        self.reply = None

    def run(self, script):
        with self._server.lock:
            with contextlib.suppress(_Stop):
                script(self)
            if not self.dead and self._stored.row:
                self.end()


class StandIn(AgentaServer):
    def __init__(self):
        super().__init__()
        self.scripts = {}
        """What the agent does, by prompt. Any other prompt gets the script that `next_script` holds."""
        self.next_script = None
        self.notices_cancels = True
        self.holds_records = False
        self.unwritten = []
        self.lost = []
        """The prompts and answers that came while a run held the session."""
        self._agents = {}

    def close(self):
        self.crash()
        super().close()

    def crash(self):
        """Every agent dies without a word, and the sweep frees their sessions."""
        with self.lock:
            for session_id, agent in self._agents.items():
                agent.dead = True
                if self.is_running(session_id):
                    self.sessions[session_id].row |= {"flags": flags(alive=False), "updated_at": self.stamp()}
            self.lock.notify_all()

    def skip(self, seconds):
        self.clock_offset += timedelta(seconds=seconds)

    def is_running(self, session_id):
        row = self.sessions[session_id].row
        return bool(row and row["flags"]["is_running"])

    def set_flags(self, session_id, **state):
        self.sessions[session_id].row |= {"flags": flags(**state), "updated_at": self.stamp()}
        self.hint(session_id, "lifecycle", state="running" if state.get("running") else "ended")

    def write(self, session_id, turn_id, source, attributes):
        record = {"record_id": _new_id(), "session_id": session_id, "turn_id": turn_id}
        record |= {"timestamp": self.stamp(), "record_source": source, "attributes": attributes}
        if not self.unwritten:
            threading.Timer(_RECORDS_TRAIL_BY, lambda: self.holds_records or self.flush()).start()
        self.unwritten.append(record)

    def flush(self):
        with self.lock:
            batch, self.unwritten, self.holds_records = self.unwritten, [], False
            for record in batch:
                self.sessions[record["session_id"]].records.append(record)
            for session_id in {record["session_id"] for record in batch}:
                self.hint(session_id, "records-changed")

    def prompt(self, session_id, text, reply=None):
        """Take a prompt, as from any client."""
        with self.lock:
            stored = self.name(session_id)
            stored.row["references"] = [{"id": APPLICATION["id"], "key": "workflow"}]
            agent, busy = Agent(self, stored, reply), self.is_running(session_id)
            agent.begin()
            agent.record("user", type="message", text=text, attachments=[])
            agent.frame(type="data", name="agent-status", transient=True)
            if busy:
                self.lost.append(text)
                if reply:
                    reply.put(None)
                return
            for row in stored.interactions:
                if row["status"] == "pending":
                    self.move(row, "cancelled")
            if parked := self._agents.get(session_id):
                parked.dead = True
            self._agents[session_id] = agent
            script = self.scripts.get(text) or self.next_script
            threading.Thread(target=agent.run, args=(script,), daemon=True).start()

    def invoke(self, body):
        [message] = body["data"]["inputs"]["messages"]
        assert message.keys() == {"role", "content"} and message["role"] == "user"
        [reference] = body["references"].values()
        if not any(reference.items() <= each.items() for each in self.applications):
            raise Refusal(400, {"status": {"code": 400, "message": "No such application."}})
        reply = self.stream("application/x-ndjson")
        self.prompt(body["session_id"], message["content"], reply)
        return reply

    def answered(self, interaction, answer):
        agent = self._agents[interaction["session_id"]]
        if self.is_running(interaction["session_id"]) or agent.verdicts:
            self.lost.append(answer)
        else:
            agent.verdicts[interaction["token"]] = answer["approved"]

    def cancel(self, session_id):
        if agent := self._agents.get(session_id):
            agent.cancelled = True
        self.set_flags(session_id, alive=False)
