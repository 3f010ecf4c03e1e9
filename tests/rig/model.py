"""A scripted OpenAI-compatible streaming model on loopback. `tests.rig.scripts` builds its prompts.

prompt = scripts.gated("middle")
turn = client.send(session_id, prompt)
model.gate("middle").wait_reached()
model.gate("middle").release()
assert turn.wait().text == scripts.answer(prompt)
assert len(model.calls(prompt)) == 1
"""

import contextlib
import json
import secrets
import select
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from tests.rig import scripts
from tests.rig.process import wait_for
from tests.rig.scripts import Script

Message = dict[str, Any]

_OPENCLAW_NOTES = ("BEGIN_OPENCLAW_INTERNAL_CONTEXT", "a user-visible answer", "by a gateway restart")


class Gate:
    """Holds model calls until it is released, and stays open from then on."""

    def __init__(self) -> None:
        self.reached = threading.Event()
        self.released = threading.Event()

    def wait_reached(self, timeout: float = 30) -> None:
        if not self.reached.wait(timeout):
            raise TimeoutError(f"the model did not reach the gate in {timeout} s")

    def release(self) -> None:
        self.released.set()


@dataclass(frozen=True)
class Call:
    """One request to the model. `messages` leaves out the system prompt."""

    model: str
    messages: list[Message]
    tools: tuple[str, ...]


class ScriptedModel:
    """Serves from construction until `close()`."""

    def __init__(self) -> None:
        self.closed = False
        self._lock = threading.Lock()
        self._gates: dict[str, Gate] = defaultdict(Gate)
        self._calls: dict[str | None, list[Call]] = defaultdict(list)
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.model = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), name="model", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.closed = True
        self._server.shutdown()
        self._server.server_close()

    def gate(self, name: str) -> Gate:
        with self._lock:
            return self._gates[name]

    def calls(self, prompt: str | None) -> list[Call]:
        """The calls made for a prompt: one per step and retry. `None` gives title and compaction calls."""
        with self._lock:
            return list(self._calls.get(prompt and scripts.parse(prompt)["id"], ()))

    def wait_called(self, prompt: str, times: int = 1, timeout: float = 30) -> None:
        wait_for(lambda: len(self.calls(prompt)) >= times, timeout, f"model call {times} for {prompt}")

    def reset(self) -> None:
        """Release and forget every gate, so that the next test can use the same names."""
        with self._lock:
            for gate in self._gates.values():
                gate.release()
            self._gates.clear()

    def record(self, script_id: str | None, call: Call) -> int:
        """Returns the number of earlier calls for that script."""
        with self._lock:
            self._calls[script_id].append(call)
            return len(self._calls[script_id]) - 1


def _text(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


def _is_instruction(message: Message) -> bool:
    """A system prompt, or one of OpenClaw's own user messages, after which the same script goes on."""
    return message["role"] in ("system", "developer") or (
        message["role"] == "user" and any(note in _text(message)[:200] for note in _OPENCLAW_NOTES)
    )


def _current_script(messages: list[Message]) -> tuple[Script, list[Message]]:
    """The script to run, and the messages that came after it."""
    newest = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    script = scripts.parse(_text(messages[newest]))
    if script["kind"] == "plain":
        for index in reversed(range(newest)):
            role, text = messages[index]["role"], _text(messages[index])
            earlier = scripts.parse(text)
            if earlier["kind"] in ("fail_then", "overflow"):
                return earlier, messages[newest + 1 :]
            if earlier["kind"] != "plain" or (role == "assistant" and text):
                break
    return script, messages[newest + 1 :]


def _asks_for_summary(messages: list[Message]) -> bool:
    """Both opencode versions send a template. Tools prove nothing: 2.x offers them here too."""
    text = _text(messages[-1])
    return messages[-1]["role"] == "user" and "<template>" in text and "## Objective" in text


def _tool_calls(script: Script, tools: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    def call(names: str, **arguments: Any) -> tuple[str, dict[str, Any]]:
        """The first of `names` that the server offers, with those `arguments` that it takes."""
        name = next((name for name in names.split() if name in tools), None)
        if name is None:
            raise LookupError(f"The server offers no tool named {names}, only {' '.join(tools)}")
        return name, {key: value for key, value in arguments.items() if key in tools[name]["properties"]}

    match script["kind"]:
        case "shell":
            return [
                call("bash shell exec", command=command, description="Run a command")
                for command in script["commands"]
            ]
        case "question":
            options = [{"label": label, "description": f"Choose {label}"} for label in scripts.OPTIONS]
            asked = {"question": scripts.QUESTION, "header": "Colour", "options": options}
            named = {"id": "colour"} if "ask_user" in tools else {}
            return [call("question ask_user", questions=[asked | named])]
        case "subagent":
            agent = {"agent": "general", "subagent_type": "general"}
            return [
                call("task subagent", description="Child", prompt=scripts.render(script["child"]), **agent)
            ]
        case "todos":
            items = [{"content": item, "status": "pending", "priority": "high"} for item in script["items"]]
            return [call("todowrite", todos=items)]
        case "write":
            return [call("write", path=script["path"], filePath=script["path"], content=script["content"])]
    return []


class _Server(ThreadingHTTPServer):
    request_queue_size = 256
    model: ScriptedModel


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments: Any) -> None:
        pass

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # an abort, or a killed server
            super().handle()

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self._tools = {
            each["function"]["name"]: each["function"]["parameters"] for each in body.get("tools", ())
        }
        messages = [each for each in body["messages"] if not _is_instruction(each)]
        self._call = Call(body["model"], messages, tuple(self._tools))
        summarising = _asks_for_summary(messages)
        if self._tools and not summarising:
            return self._run(*_current_script(messages))
        self.server.model.record(None, self._call)
        return self._say([self._summary() if summarising else scripts.TITLE], {})

    def _summary(self) -> str:
        """Carries over an `overflow` script that has yet to answer, as compaction may drop its prompt."""
        script = scripts.parse("\n".join(map(_text, self._call.messages)))
        prompt = scripts.render(script)
        if script["kind"] == "overflow" and len(self.server.model.calls(prompt)) == 1:
            return f"{scripts.SUMMARY}\n- {prompt}"
        return scripts.SUMMARY

    def _run(self, script: Script, since: list[Message]) -> None:
        earlier = self.server.model.record(script["id"], self._call)
        match script["kind"]:
            case "error":
                return self._fail(script["status"])
            case "flaky" if earlier < script["times"]:
                return self._fail(script["status"], retry_after=script["retry_after"])
            case "fail_then" if not earlier:
                return self._fail(400)
            case "overflow" if not earlier:
                message = "This model's maximum context length is 200000 tokens"
                return self._fail(400, message, "context_length_exceeded")
            case "stall" if not (earlier and script["once"]):
                self._wait_at(script["gate"])
        if "then" in script:
            return self._run(script["then"], since)
        if since and since[-1]["role"] == "tool":
            return self._say(scripts.pieces(script), script)
        try:
            calls = _tool_calls(script, self._tools)
        except LookupError as error:
            return self._fail(400, str(error))
        return self._call_tools(calls, script) if calls else self._say(scripts.pieces(script), script)

    def _wait_at(self, name: str | None) -> None:
        gate = self.server.model.gate(name) if name else Gate()
        gate.reached.set()
        hung_up = select.poll()
        hung_up.register(self.connection, select.POLLIN)
        while not gate.released.wait(0.1):
            if self.server.model.closed or hung_up.poll(0):
                raise ConnectionAbortedError

    def _say(self, pieces: list[str], script: Script) -> None:
        self._begin()
        if script.get("think"):
            self._chunk({"reasoning_content": scripts.thought(scripts.render(script))})
        before = script.get("before", 0)
        for piece in pieces[:before]:
            self._chunk({"content": piece})
        if "gate" in script:
            self._wait_at(script["gate"])
        for piece in pieces[before:]:
            self._chunk({"content": piece})
            if script.get("pause"):
                time.sleep(script["pause"])
        self._finish("stop")

    def _call_tools(self, calls: list[tuple[str, dict[str, Any]]], script: Script) -> None:
        self._begin()
        if "preface" in script:
            self._chunk({"content": script["preface"]})
            self._wait_at(script["preface_gate"])
        for index, (name, arguments) in enumerate(calls):
            function = {"name": name, "arguments": json.dumps(arguments)}
            call = {"index": index, "id": f"call_{secrets.token_hex(6)}", "type": "function"}
            self._chunk({"tool_calls": [call | {"function": function}]})
        self._finish("tool_calls")

    def _fail(
        self,
        status: int,
        message: str = scripts.ERROR_MESSAGE,
        code: str = "scripted",
        retry_after: float = 0.05,
    ) -> None:
        body = json.dumps({"error": {"message": message, "type": code, "code": code}}).encode()
        headers = {"Content-Length": str(len(body)), "Retry-After-Ms": str(round(retry_after * 1000))}
        self._headers(status, {"Content-Type": "application/json", **headers})
        self.wfile.write(body)

    def _headers(self, status: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in (headers | {"Connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()

    def _begin(self) -> None:
        self._id = f"chatcmpl-{secrets.token_hex(6)}"
        self._headers(200, {"Content-Type": "text/event-stream"})
        self._chunk({"role": "assistant"})

    def _chunk(self, delta: Message, finish: str | None = None, **extra: Any) -> None:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        chunk = {
            "id": self._id,
            "object": "chat.completion.chunk",
            "model": self._call.model,
            "choices": [choice],
        }
        self.wfile.write(f"data: {json.dumps(chunk | extra)}\n\n".encode())

    def _finish(self, reason: str) -> None:
        self._chunk({}, reason, usage={"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110})
        self.wfile.write(b"data: [DONE]\n\n")
