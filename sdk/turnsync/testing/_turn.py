"""One turn, in the frame order of the real server."""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ._base import Json, new_id, now_ms
from ._sessions import MODEL, Message, Prompt, Session, tokens
from ._tools import ScriptedRequest, ScriptedTool

if TYPE_CHECKING:
    from ._engine import Engine

_DOLLARS_PER_TOKEN_READ = 3e-6
_DOLLARS_PER_TOKEN_WRITTEN = 15e-6


class TurnOver(Exception):
    """The turn has ended, so it can do no more. In an agent, this just stops the script."""


class ScriptedTurn:
    """A running turn. Each call has changed the server and sent its frames when it returns."""

    def __init__(self, engine: Engine, session: Session, prompt: Prompt, reports_status: bool) -> None:
        self.session_id = session.id
        self.prompt = prompt.text
        self.synthetic = prompt.synthetic
        """Whether the prompt was marked as not written by the user, as a continuation is."""
        self.outcome: str | None = None
        """`None`, then `"completed"`, `"failed"`, `"aborted"`, `"rejected"` or `"killed"`."""
        self._engine = engine
        self._session = session
        self._user = session.messages[prompt.message_id]
        self._reports_status = reports_status
        self._script: threading.Thread | None = None
        self._parent_tool: ScriptedTool | None = None
        self._queued: Prompt | None = None
        self._tools: list[ScriptedTool] = []
        self._open_part: Json | None = None
        self._chunks: list[str] = []
        self._last_text = ""
        self._rejected = False
        self._status("busy")
        self._open_step()

    def say(self, text: str, *, pace: float | None = None) -> None:
        """Stream answer text: as one delta, or word by word with `pace` seconds after each."""
        self._stream("text", text, pace)

    def think(self, text: str, *, pace: float | None = None) -> None:
        """Stream reasoning, as `say` streams the answer."""
        self._stream("reasoning", text, pace)

    def pause(self, seconds: float) -> None:
        """Do nothing for a while; raises `TurnOver` as soon as the turn is stopped."""
        with self._acting():
            self._engine.monitor.wait_for(lambda: self.outcome, min(seconds, threading.TIMEOUT_MAX))
            self._check_live()

    def tool(self, name: str, /, **arguments: Any) -> ScriptedTool:
        """Start a tool call. It runs until it is finished, or the turn speaks or finishes."""
        with self._acting():
            tool = self._call(name, arguments)
            tool._run()
            return tool

    def ask_permission(self, pattern: str, *, tool: str = "bash") -> ScriptedRequest:
        """Start a call that needs approval. `pattern` is the command, or another tool's path."""
        arguments = {"command" if tool == "bash" else "filePath": pattern}
        always = [pattern.partition(" ")[0] + " *" if tool == "bash" else "*"]
        details = {"permission": tool, "patterns": [pattern], "metadata": arguments, "always": always}
        with self._acting():
            request = ScriptedRequest(self._call(tool, arguments), "permission", details)
            request.tool._run()
            return request

    def ask_question(
        self, question: str, options: Sequence[str] = (), *, header: str = "Question", multiple: bool = False
    ) -> ScriptedRequest:
        """Ask the user to choose among `options`, or to type an answer."""
        choices = [{"label": label, "description": ""} for label in options]
        asked = {"question": question, "header": header, "options": choices}
        details = {"questions": [{**asked, "multiple": True} if multiple else asked]}
        with self._acting():
            request = ScriptedRequest(self._call("question", details), "question", details)
            request.tool._run()
            return request

    def subagent(self, prompt: str = "Look into it", *, title: str = "Subtask") -> ScriptedTurn:
        """Start a child session and return its turn. This turn goes on when that one ends."""
        with self._acting():
            tool = self._call("task", {"description": title, "prompt": prompt, "subagent_type": "general"})
            store, directory = self._engine.store, self._session.directory
            child = store.create(f"{title} (@general subagent)", directory, self.session_id)
            tool._run(parentSessionId=self.session_id, sessionId=child.id)
            body = {"agent": "general", "parts": [{"type": "text", "text": prompt}]}
            tool._child = self._engine.begin(child, child.add_prompt(body))
            tool._child._parent_tool = tool
            tool._child._script = self._script
            return tool._child

    def todos(self, items: Mapping[str, str]) -> None:
        """Replace the todo list: each text with `pending`, `in_progress`, `completed` or `cancelled`."""
        todos = [{"content": text, "status": status, "priority": "medium"} for text, status in items.items()]
        with self._acting():
            tool = self._call("todowrite", {"todos": todos})
            self._session.todos = todos
            self._session.publish("todo.updated", todos=todos)
            tool._run(todos=todos)
            tool.finish()

    def write_file(self, path: str, content: str) -> None:
        """Pretend to create a file, which then shows in the prompt's diff."""
        lines = content.splitlines()
        patch = f"--- {path}\n+++ {path}\n@@ -0,0 +1,{len(lines)} @@\n" + "".join(f"+{x}\n" for x in lines)
        diff = {"file": path, "patch": patch, "additions": len(lines), "deletions": 0, "status": "added"}
        with self._acting():
            self._user.info.setdefault("summary", {"diffs": []})["diffs"].append(diff)
            self.tool("write", filePath=path, content=content).finish("File written.")

    def retrying(self, reason: str = "Rate limited", *, attempt: int = 1, delay: float = 2) -> None:
        """Report a provider retry, until the next output. Text that was streaming is abandoned."""
        with self._acting():
            self._finish_tools()
            self._open_part, self._step_started = None, False
            self._status("retry", attempt=attempt, message=reason, next=now_ms() + round(delay * 1000))

    def compact(self, summary: str = "A summary of the conversation so far.") -> None:
        """Overflow the context: an error that does not end the turn, a summary, then a new step."""
        with self._acting():
            self._finish_tools()
            self._session.publish("session.error", error=_error("ContextOverflowError", "Context overflow"))
            self._close_message()
            self._continue_from({"type": "compaction", "auto": True, "overflow": True})
            self._open_step(mode="compaction", agent="compaction", summary=True)
            self.say(summary)
            self._close_step("stop")
            self._continue_from({"type": "text", "text": "Continue.", "synthetic": True})
            self._session.publish("session.compacted")
            self._open_step()

    def finish(self) -> None:
        """End the turn well. A prompt that came meanwhile is answered next, with no idle between."""
        with self._acting():
            self._finish_tools()
            self._close_step("stop")
            self._end("completed")
            if self._queued:
                self._engine.answer(self._session, self._queued, continuing=True)
            else:
                self._status("busy")
                self._go_idle("succeeded")
            self._report_to_parent()

    def fail(self, message: str = "The provider failed") -> None:
        """End the turn with a provider error."""
        with self._engine.monitor, self.failing(message):
            pass

    @contextmanager
    def failing(self, message: str = "The provider failed") -> Iterator[None]:
        """Fail, and run the block between the first idle and the closing of the last message.

        As on the real server, a prompt that arrives in that window is never answered.
        """
        error = _error("APIError", message, statusCode=400, isRetryable=False)
        with self._acting():
            self._break_off("failed", error)
        try:
            yield
        finally:
            with self._engine.monitor:
                if self._engine.turns.get(self.session_id) is self:
                    self._close_broken("failed", error)

    def abort(self) -> None:
        """Stop the turn and its subagents, as another client would."""
        with self._acting():
            for child in [tool._child for tool in self._tools if tool._child]:
                child._parent_tool = None
                if child.outcome is None:
                    child.abort()
            if self._is_retrying:
                # Stopped between attempts, the real server records neither an error nor a finish.
                self._close_message()
                self._end("aborted")
                self._go_idle("interrupted")
                self._report_to_parent()
            else:
                error = _error("MessageAbortedError", "Aborted")
                self._break_off("aborted", error)
                self._close_broken("interrupted", error)

    def wait(self, timeout: float | None = None) -> str:
        """Wait until the turn ends, for instance by a client's abort, and return its outcome."""
        self._until(lambda: self.outcome, f"the turn in {self.session_id} to end", timeout)
        return str(self.outcome)

    def _until(self, predicate: Callable[[], object], what: str, timeout: float | None) -> None:
        patient = timeout is None and self._script is threading.current_thread()
        self._engine.monitor.until(predicate, what, math.inf if patient else timeout)

    def _check_live(self) -> None:
        if self.outcome:
            raise TurnOver(f"the turn in {self.session_id} is over ({self.outcome})")

    @contextmanager
    def _acting(self) -> Iterator[None]:
        with self._engine.monitor:
            self._check_live()
            yield

    @property
    def _is_retrying(self) -> bool:
        return self._engine.store.statuses.get(self._session, {}).get("type") == "retry"

    def _status(self, kind: str, **details: Any) -> None:
        if self._reports_status:
            self._session.set_status(kind, **details)

    def _open_step(self, **overrides: Any) -> None:
        agent, directory = self._user.info["agent"], self._session.directory
        info = {"id": new_id("msg"), "sessionID": self.session_id, "parentID": self._user.id}
        info |= {"role": "assistant", "mode": agent, "agent": agent, **MODEL, **self._user.info["model"]}
        usage = {"cost": 0, "tokens": tokens(), "path": {"cwd": directory, "root": directory}}
        self._message = Message({**info, **usage, "time": {"created": now_ms()}, **overrides})
        self._step_started = False
        self._session.save_message(self._message)
        self._summarize()
        self._status("busy")

    def _summarize(self) -> None:
        self._session.update()
        self._session.publish("session.diff", diff=[])
        self._user.info.setdefault("summary", {"diffs": []})
        if self._user.id in self._session.messages:
            self._session.save_message(self._user)

    def _continue_from(self, part: Json) -> None:
        self._user = self._session.messages[self._session.add_prompt({"parts": [part]}).message_id]
        self._status("busy")

    def _start_output(self) -> None:
        if self._is_retrying:
            self._status("busy")
        if not self._step_started:
            self._step_started = True
            self._session.save_part(self._message, {"type": "step-start"})

    def _stream(self, kind: str, text: str, pace: float | None) -> None:
        for delta in [text] if pace is None else re.findall(r"\S+\s*|\s+", text):
            with self._acting():
                self._finish_tools()
                self._start_output()
                if self._open_part is None or self._open_part["type"] != kind:
                    self._close_part()
                    empty = {"type": kind, "text": "", "time": {"start": now_ms()}}
                    self._open_part, self._chunks = self._session.save_part(self._message, empty), []
                self._chunks.append(delta)
                where = {"messageID": self._message.id, "partID": self._open_part["id"]}
                self._session.publish("message.part.delta", **where, field="text", delta=delta)
            if pace:
                self.pause(pace)

    def _close_part(self) -> None:
        part, self._open_part = self._open_part, None
        if part:
            text, time = "".join(self._chunks), {**part["time"], "end": now_ms()}
            self._session.save_part(self._message, {**part, "text": text, "time": time})
            if part["type"] == "text":
                self._last_text = text

    def _call(self, name: str, arguments: Json) -> ScriptedTool:
        self._start_output()
        self._close_part()
        self._tools.append(ScriptedTool(self, name, arguments))
        return self._tools[-1]

    def _finish_tools(self) -> None:
        for tool in self._tools:
            tool._check_running()
        for tool in list(self._tools):
            tool.finish()
        self._check_live()

    def _tool_ended(self) -> None:
        if self._tools:
            return
        self._close_step("tool-calls")
        if self._rejected:
            self._end("rejected")
            self._go_idle("interrupted")
            self._report_to_parent()
        else:
            self._status("busy")
            self._open_step()

    def _close_step(self, reason: str) -> None:
        self._start_output()
        self._close_part()
        # Usage is made up, but repeatable: four characters to a token, on top of a system prompt.
        read = 1000 + len(self.prompt) // 4
        written = 10 + sum(len(part.get("text", "")) for part in self._message.parts.values()) // 4
        cost = read * _DOLLARS_PER_TOKEN_READ + written * _DOLLARS_PER_TOKEN_WRITTEN
        usage = {"tokens": {"total": read + written, **tokens(read, written)}, "cost": cost}
        total = self._session.info
        total["cost"] += cost
        total["tokens"] = tokens(total["tokens"]["input"] + read, total["tokens"]["output"] + written)
        self._session.save_part(self._message, {"type": "step-finish", "reason": reason, **usage})
        self._message.info.update(usage, finish=reason)
        self._session.save_message(self._message)
        self._close_message()

    def _close_message(self) -> None:
        self._close_part()
        self._message.info["time"]["completed"] = now_ms()
        self._session.save_message(self._message)

    def _end(self, outcome: str) -> None:
        self.outcome = self.outcome or outcome
        del self._engine.turns[self.session_id]
        self._engine.monitor.notify_all()

    def _go_idle(self, stage: str, *, summarize: bool = True) -> None:
        if self._reports_status:
            self._session.publish_execution(stage)
        self._status("idle")
        if summarize:
            self._summarize()

    def _break_off(self, outcome: str, error: Json) -> None:
        self.outcome = outcome
        self._session.publish("session.error", error=error)
        self._status("idle")

    def _close_broken(self, stage: str, error: Json) -> None:
        for tool in list(self._tools):
            tool._interrupt()
        self._message.info["error"] = error
        self._close_message()
        self._end(stage)
        self._go_idle(stage, summarize=False)
        self._report_to_parent()

    def _report_to_parent(self) -> None:
        tool = self._parent_tool
        if tool is None or tool._turn.outcome:
            return
        if self.outcome == "completed":
            tool.finish(self._last_text)
        else:
            tool.fail(f"The subagent's turn ended: {self.outcome}")


def _error(name: str, message: str, **data: Any) -> Json:
    return {"name": name, "data": {"message": message, **data}}
