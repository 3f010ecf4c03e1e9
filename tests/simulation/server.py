"""A model of an agent server: what it stores, and the frames that it sends in each wire's dialect."""

import json
from dataclasses import dataclass, field
from itertools import count

KINDS = ("text", "empty", "tool", "approval", "retry", "error", "abort", "overflow")
DIRECTORY = "/project"


@dataclass(eq=False)
class TurnRecord:
    session_id: str
    prompt_id: str
    outcome: str | None = None
    text: str = ""
    in_step: bool = False


@dataclass
class Frame:
    body: dict
    turn: TurnRecord | None = None
    cursor: str = ""
    says_working: bool = False
    is_delta: bool = False


@dataclass
class SessionModel:
    id: str
    rows: list = field(default_factory=list)
    status: dict | None = None
    seq: int = 0
    request: dict | None = None
    script: object = None
    turns: list = field(default_factory=list)


class Server:
    """A turn is a generator. Between its yields, the server's state and frames change atomically."""

    def __init__(self, session_ids, clock):
        self.sessions = {each: SessionModel(each) for each in session_ids}
        self.clock = clock
        self.listener = None
        self._ids = count()
        self._last_ms = 0

    def new_id(self, prefix):
        return f"{prefix}_{next(self._ids)}"

    def ms(self):
        self._last_ms = max(self._last_ms + 1, int(self.clock() * 1000))
        return self._last_ms

    def prompt(self, session_id, kind, prompt_id=None):
        session = self.sessions[session_id]
        turn = TurnRecord(session_id, prompt_id or self.new_id("msg"))
        session.turns.append(turn)
        session.script = self._turn(session, turn, kind)
        return turn

    def step(self, session_id):
        session = self.sessions[session_id]
        if session.script and next(session.script, "over") == "over":
            session.script = None

    def restart(self):
        for session in self.sessions.values():
            if session.script:
                session.turns[-1].outcome = session.turns[-1].outcome or "interrupted"
            session.script, session.status, session.request, session.seq = None, None, None, 0

    def _turn(self, session, turn, kind):
        yield from self.open_turn(session, turn)
        turn.in_step = True
        step = self.open_step(session)
        yield
        if kind in ("tool", "approval"):
            call = self.start_tool(session, step)
            yield
            if kind == "approval":
                self.ask(session, step, call)
                yield
                self.answer(session)
            self.finish_tool(session, step, call)
        if kind == "retry":
            self.retry(session, step)
            yield
            self.resume(session, step)
        if kind in ("tool", "approval", "overflow"):
            turn.in_step = False
            yield from self.continue_step(session, step, kind)
            turn.in_step = True
            step = self.open_step(session)
            yield
        if kind not in ("empty", "error"):
            part = self.open_text(session, step)
            for _ in range(3):
                yield
                piece = f"w{next(self._ids)} "
                turn.text += piece
                self.delta(session, step, part, piece)
            yield
            if kind == "abort":
                yield from self.break_off(session, turn, step, "aborted", part)
                return
            self.close_text(session, step, part, turn.text)
            yield
        if kind == "error":
            yield from self.break_off(session, turn, step, "failed", None)
        else:
            yield from self.complete(session, turn, step)

    def send(self, session, body, **traits):
        frame = Frame(
            json.loads(json.dumps(body)), session.turns[-1] if session and session.turns else None, **traits
        )
        if self.listener:
            self.listener(frame)

    def greeting(self, cursor):
        return [Frame({"type": "server.connected"})]


class Opencode1Model(Server):
    """Status frames without numbers. An error's idle comes before the last message closes."""

    def emit(self, session, kind, body, **traits):
        self.send(session, {"type": kind, "properties": {"sessionID": session.id, **body}}, **traits)

    def set_status(self, session, kind, **details):
        status = {"type": kind, **details}
        session.status = None if kind == "idle" else status
        self.emit(session, "session.status", self.status_body(session, status), says_working=kind != "idle")

    def status_body(self, session, status):
        return {"status": status}

    def _message(self, session, message_id, role):
        info = {"id": message_id, "sessionID": session.id, "role": role, "time": {"created": self.ms()}}
        session.rows.append({"info": info, "parts": []})
        self.emit(session, "message.updated", {"info": info})
        return session.rows[-1]

    def _part(self, session, row, part=None, **fields):
        if part is None:
            part = {"id": self.new_id("prt"), "sessionID": session.id, "messageID": row["info"]["id"]}
            row["parts"].append(part)
        part.update(fields)
        self.emit(session, "message.part.updated", {"part": part})
        return part

    def _close(self, session, row, **fields):
        row["info"].update(fields)
        row["info"]["time"]["completed"] = self.ms()
        self.emit(session, "message.updated", {"info": row["info"]})

    def open_turn(self, session, turn):
        self._part(session, self._message(session, turn.prompt_id, "user"), type="text", text="Go")
        self.set_status(session, "busy")
        yield

    def open_step(self, session):
        row = self._message(session, self.new_id("msg"), "assistant")
        self.set_status(session, "busy")
        return row

    def start_tool(self, session, row):
        return self._part(session, row, type="tool", tool="bash", callID="call", state={"status": "running"})

    def finish_tool(self, session, row, call):
        self._part(session, row, call, state={"status": "completed", "output": "ok"})

    def ask(self, session, row, call):
        tool = {"messageID": row["info"]["id"], "callID": "call"}
        session.request = {
            "id": self.new_id("per"),
            "sessionID": session.id,
            "permission": "bash",
            "tool": tool,
        }
        self.emit(session, "permission.asked", session.request)

    def answer(self, session):
        request, session.request = session.request, None
        self.emit(session, "permission.replied", {"requestID": request["id"], "reply": "once"})

    def retry(self, session, row):
        self.set_status(session, "retry", attempt=1, message="Overloaded")

    def resume(self, session, row):
        self.set_status(session, "busy")

    def continue_step(self, session, row, kind):
        if kind == "overflow":
            self.emit(session, "session.error", {"error": {"name": "ContextOverflowError"}})
            yield
        self._close(session, row, **({} if kind == "overflow" else {"finish": "tool-calls"}))

    def open_text(self, session, row):
        return self._part(session, row, type="text", text="", time={"start": self.ms()})

    def delta(self, session, row, part, piece):
        self.emit(session, "message.part.delta", {"partID": part["id"], "delta": piece}, is_delta=True)

    def close_text(self, session, row, part, text):
        self._part(session, row, part, text=text, time={**part["time"], "end": self.ms()})

    def break_off(self, session, turn, row, outcome, part):
        error = {"name": "MessageAbortedError" if outcome == "aborted" else "APIError"}
        turn.outcome = outcome
        self.emit(session, "session.error", {"error": error})
        self.set_status(session, "idle")
        # The real server closes the message within a second, so no long pause may fall here.
        yield "brief"
        if part:
            self.close_text(session, row, part, turn.text)
        self._close(session, row, error=error)
        self.set_status(session, "idle")

    def complete(self, session, turn, row):
        turn.outcome = "completed"
        self._close(session, row, finish="stop")
        yield "brief"
        self.set_status(session, "busy")
        self.set_status(session, "idle")


class AmicodeModel(Opencode1Model):
    """Adds status numbers, and a stream cursor with replay."""

    def __init__(self, session_ids, clock):
        super().__init__(session_ids, clock)
        self._epoch, self._log = 0, []

    def status_body(self, session, status):
        session.seq += 1
        return {"status": status, "seq": session.seq}

    def send(self, session, body, **traits):
        cursor = f"e{self._epoch}:{len(self._log) + 1}"
        self._log.append(Frame(json.loads(json.dumps(body)), session.turns[-1], cursor, **traits))
        if self.listener:
            self.listener(self._log[-1])

    def restart(self):
        super().restart()
        self._epoch, self._log = self._epoch + 1, []

    def greeting(self, cursor):
        epoch, _, number = (cursor or "").partition(":")
        if epoch == f"e{self._epoch}":
            return [Frame({"type": "server.connected"}, cursor=cursor), *self._log[int(number) :]]
        return [Frame({"type": "server.connected"}, cursor=f"e{self._epoch}:{len(self._log)}")]


class Opencode2Model(Server):
    """Execution events, and an idle marker in the transcript."""

    def emit(self, session, kind, row=None, traits=None, **body):
        body = {"sessionID": session.id, **({"assistantMessageID": row["id"]} if row else {}), **body}
        kind = kind if kind.startswith("permission") else f"session.{kind}"
        self.send(session, {"type": kind, "created": self._last_ms, "data": body}, **(traits or {}))

    def open_turn(self, session, turn):
        self.ms()
        item = {"type": "user", "payload": {"text": "Go"}}
        self.emit(session, "inbox.enqueued", inboxID=turn.prompt_id, item=item)
        session.status = {"type": "running"}
        self.emit(session, "execution.started", traits={"says_working": True})
        session.rows.append(
            {"id": turn.prompt_id, "type": "user", "text": "Go", "time": {"created": self.ms()}}
        )
        self.emit(session, "inbox.delivered", inboxID=turn.prompt_id)
        yield

    def open_step(self, session):
        row = {"id": self.new_id("msg"), "type": "assistant", "content": [], "time": {"created": self.ms()}}
        session.rows.append(row)
        self.resume(session, row)
        return row

    def start_tool(self, session, row):
        row["content"].append({"type": "tool", "id": "call", "name": "shell", "state": {"status": "running"}})
        self.emit(session, "tool.input.started", row, id="call", name="shell")
        self.emit(session, "tool.called", row, id="call")
        return row["content"][-1]

    def finish_tool(self, session, row, call):
        call["state"] = {"status": "completed", "content": [{"type": "text", "text": "ok"}]}
        self.emit(session, "tool.success", row, id="call", content=call["state"]["content"])

    def ask(self, session, row, call):
        source = {"messageID": row["id"], "id": "call"}
        session.request = {
            "id": self.new_id("per"),
            "sessionID": session.id,
            "action": "shell",
            "source": source,
        }
        self.emit(session, "permission.asked", **session.request)

    def answer(self, session):
        request, session.request = session.request, None
        self.emit(session, "permission.replied", requestID=request["id"], reply="once")

    def retry(self, session, row):
        row["retry"] = {"attempt": 2, "error": {"message": "Overloaded"}}
        self.emit(session, "retry.scheduled", row, **row["retry"])

    def resume(self, session, row):
        row.pop("retry", None)
        self.emit(session, "step.started", row, started=row["time"]["created"])

    def _close(self, session, row, **fields):
        row.update(fields)
        row["time"]["completed"] = self.ms()
        self.emit(session, "step.failed" if "error" in fields else "step.ended", row, **fields)

    def continue_step(self, session, row, kind):
        self._close(session, row, finish="tool-calls")
        yield

    def open_text(self, session, row):
        row["content"].append({"type": "text", "text": ""})
        self.emit(session, "text.started", row, ordinal=0)
        return row["content"][-1]

    def delta(self, session, row, part, piece):
        self.emit(session, "text.delta", row, {"is_delta": True}, ordinal=0, delta=piece)

    def close_text(self, session, row, part, text):
        part["text"] = text
        self.emit(session, "text.ended", row, ordinal=0, text=text)

    def _end(self, session, turn, outcome, word):
        turn.outcome, session.status = outcome, None
        session.rows.append({"id": self.new_id("msg"), "type": "idle", "outcome": word, "time": {}})
        self.ms()
        self.emit(session, f"execution.{word}")

    def break_off(self, session, turn, row, outcome, part):
        if part:
            self.close_text(session, row, part, turn.text)
        self._close(session, row, finish="error", error={"type": outcome, "message": outcome})
        self._end(session, turn, outcome, "interrupted" if outcome == "aborted" else "failed")
        yield "brief"

    def complete(self, session, turn, row):
        turn.outcome = "completed"
        self._close(session, row, finish="stop")
        yield "brief"
        self._end(session, turn, "completed", "succeeded")


MODELS = {"opencode1": Opencode1Model, "amicode": AmicodeModel, "opencode2": Opencode2Model}
