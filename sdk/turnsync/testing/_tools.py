"""Tool calls, and the permissions and questions that hold them up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from ._base import Json, new_id, now_ms

if TYPE_CHECKING:
    from ._turn import ScriptedTurn


class ScriptedTool:
    """A running tool call. When the last one of a step ends, the turn moves to its next step."""

    def __init__(self, turn: ScriptedTurn, name: str, arguments: Json) -> None:
        self.call_id = new_id("call")
        self._turn = turn
        self._message = turn._message
        self._part: Json = {"id": new_id("prt"), "type": "tool", "tool": name, "callID": self.call_id}
        self._state: Json = {"input": arguments, "time": {"start": now_ms()}}
        self._metadata: Json = {}
        self._request: ScriptedRequest | None = None
        self._child: ScriptedTurn | None = None
        self._save({"status": "pending", "input": {}, "raw": ""})

    def output(self, text: str) -> None:
        """Add to the output that is shown while the tool runs."""
        with self._turn._acting():
            self._check_running()
            self._run(output=self._metadata.get("output", "") + text)

    def finish(self, output: str | None = None) -> None:
        """Complete the call with `output`, or else with what it has printed."""
        with self._turn._acting():
            self._check_running()
            self._complete(output)
            self._turn._tool_ended()

    def fail(self, error: str) -> None:
        """End the call with an error. The turn goes on."""
        with self._turn._acting():
            self._check_running()
            self._end("error", error=error)
            self._turn._tool_ended()

    def _check_running(self) -> None:
        if self not in self._turn._tools:
            raise RuntimeError("this tool call has already ended")
        if self._request and self._request.reply is None:
            raise RuntimeError("the turn is waiting for a reply; call wait() on its request first")
        if self._child and self._child.outcome is None:
            raise RuntimeError("the turn is waiting for a subagent; finish that turn first")

    def _save(self, state: Json) -> None:
        self._turn._session.save_part(self._message, {**self._part, "state": state})

    def _run(self, **metadata: Any) -> None:
        self._metadata.update(metadata)
        shown = {"metadata": self._metadata} if self._metadata else {}
        self._save({**self._state, "status": "running", **shown})

    def _end(self, status: str, **fields: Any) -> None:
        self._turn._tools.remove(self)
        self._state["time"]["end"] = now_ms()
        self._save({**self._state, "status": status, "metadata": self._metadata, **fields})

    def _complete(self, output: str | None = None) -> None:
        arguments = self._state["input"]
        title = arguments.get("command") or arguments.get("description") or self._part["tool"]
        printed = self._metadata.get("output", "")
        self._end("completed", output=printed if output is None else output, title=str(title))

    def _interrupt(self) -> None:
        if self._part["tool"] == "bash" and not (self._request and self._request.reply is None):
            # The real server reports a killed command as completed, with no exit code.
            self._metadata["exit"] = None
            self._complete()
        else:
            self._metadata["interrupted"] = True
            self._end("error", error="Tool execution aborted")


class ScriptedRequest:
    """A permission or a question, open until someone replies.

    As on the real server, a rejection without a message ends the turn, and a request whose
    turn was aborted stays listed and still accepts a reply.
    """

    def __init__(self, tool: ScriptedTool, kind: Literal["permission", "question"], details: Json) -> None:
        self.id = new_id(kind[:3])
        self.kind = kind
        self.tool = tool
        """The call that waits for the reply; once permitted, it runs until it is finished."""
        self.reply: str | None = None
        """`None` while open, then `"once"`, `"always"`, `"answered"` or `"reject"`."""
        self.message: str | None = None
        """The feedback that came with a rejection."""
        self.answers: list[list[str]] = []
        """The labels chosen for each question."""
        self._turn = tool._turn
        self._session = self._turn._session
        self._engine = self._turn._engine
        link = {"messageID": tool._message.id, "callID": tool.call_id}
        self._wire = {"id": self.id, "sessionID": self._session.id, **details, "tool": link}
        self._engine.open_requests[self.id] = tool._request = self
        self._session.publish(f"{kind}.asked", **self._wire)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the reply: `True` if approved or answered, `False` if rejected.

        Raises `TurnOver` if the turn ends first. In an agent it waits for as long as it takes.
        """
        with self._engine.monitor:
            self._turn._until(lambda: self.reply or self._turn.outcome, f"a reply to {self.id}", timeout)
            if self.reply is None:
                self._turn._check_live()
            return self.reply != "reject"

    def approve(self, *, always: bool = False) -> None:
        """Approve the permission, as another client would."""
        self._reply("permission", "always" if always else "once")

    def answer(self, *labels: str) -> None:
        """Answer the question, as another client would."""
        self._reply("question", "answered", answers=[list(labels)])

    def reject(self, message: str | None = None) -> None:
        """Reject the request, as another client would."""
        self._reply(self.kind, "reject", message)

    def _reply(
        self, kind: str, reply: str, message: str | None = None, answers: Sequence[list[str]] = ()
    ) -> None:
        with self._engine.monitor:
            if kind != self.kind or self.id not in self._engine.open_requests:
                raise RuntimeError(f"{self.id} is not an open {kind}")
            self.message, self.answers = message, list(answers)
            settled = [
                self,
                *(each for each in self._engine.open_requests.values() if self._takes(each, reply)),
            ]
            for request in settled:
                request._announce(reply)
            for request in settled:
                request._resume_turn()

    def _takes(self, other: ScriptedRequest, reply: str) -> bool:
        """Whether this reply also settles another of the session's permissions, dead or alive."""
        if other is self or other._session is not self._session or "question" in (self.kind, other.kind):
            return False
        same_rule = all(other._wire[key] == self._wire[key] for key in ("permission", "always"))
        return reply == "reject" or (reply == "always" and same_rule)

    def _announce(self, reply: str) -> None:
        self.reply = reply
        del self._engine.open_requests[self.id]
        if self.kind == "permission":
            self._session.publish("permission.replied", requestID=self.id, reply=reply)
        elif reply == "reject":
            self._session.publish("question.rejected", requestID=self.id)
        else:
            self._session.publish("question.replied", requestID=self.id, answers=self.answers)

    def _resume_turn(self) -> None:
        if self._turn.outcome:
            return
        if self.reply == "reject":
            self._turn._rejected |= not self.message
            self.tool.fail(f"The user rejected this call. {self.message or ''}".strip())
        elif self.kind == "question":
            self.tool._metadata["answers"] = self.answers
            self.tool.finish("; ".join(", ".join(labels) for labels in self.answers))
        else:
            self.tool._run()
