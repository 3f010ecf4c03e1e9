"""One session of the pi-web stand-in: pi's agent loop, and the runtime that pi-web reports for it.

It acts on the prompts of `tests.rig.scripts`. The command `wait NAME` runs until that gate is released,
and `touch PATH` asks first. `/noop` is an extension's command, and `/say PROMPT` a prompt template.
"""

import asyncio
import shlex
import uuid
from collections import Counter
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from tests.rig import scripts

USAGE = {"input": 100, "output": 10, "cacheRead": 5, "cacheWrite": 0, "cost": {"total": 0.25}}


def now():
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def text_blocks(text):
    return [{"type": "text", "text": text}]


class AgentSession:
    def __init__(self, host, cwd):
        self.host, self.cwd = host, cwd
        self.id, self.name, self.model = str(uuid.uuid4()), None, "local/scripted"
        self.created = self.modified = now()
        self.messages = []
        self.saved = False
        """Its file is written with the first answer."""
        self._script, self._calls = None, Counter()
        self.unload()

    def unload(self):
        self.loaded = self.streaming = self.retrying = self.aborted = False
        self.leases, self.steering, self.prompt_ids = [], [], []
        self.started_at = None

    def runtime(self, event=None):
        kind = event and event["type"]
        running = self.streaming or self.retrying or bool(self.leases and not self.host.old)
        if event and event.get("willRetry"):
            running = True
        elif kind in (("agent_end", "compaction_end") if self.host.old else ("agent_settled",)):
            running = not self.host.old and {"label": "retry"} in self.leases
        flags = {"isRunning": running, "isStreaming": running and self.streaming, "isRetrying": self.retrying}
        return {"loaded": self.loaded, **flags} | ({"startedAt": self.started_at} if running else {})

    def state(self):
        return {
            "sessionId": self.id,
            "cwd": self.cwd,
            "sessionName": self.name,
            "sessionTitle": self.name or self.first_message() or "New session",
            "queue": {"steering": [each["content"][0]["text"] for each in self.steering], "followUp": []},
            "stats": self.stats(),
            "runtime": self.runtime(),
            "runtimeStartedAt": self.started_at if self.host.shows_start else None,
        }

    def first_message(self):
        return next((each["content"][0]["text"] for each in self.messages if each["role"] == "user"), None)

    def stats(self):
        steps = sum(each["role"] == "assistant" for each in self.messages)
        tokens = {key: steps * count for key, count in USAGE.items() if key != "cost"}
        return {"tokens": tokens, "cost": steps * USAGE["cost"]["total"]}

    def tell(self, kind, /, **fields):
        self.host.broadcast({"type": kind, "sessionId": self.id, **fields})

    def tell_runtime(self, event=None):
        self.tell("session_runtime_changed", runtime=self.runtime(event))

    def emit(self, kind, envelope=None, **fields):
        event = {"type": kind, **fields}
        self.tell("pi_event" if self.host.old else "agent_event", event=event, **(envelope or {}))
        self.tell_runtime(event)

    @contextmanager
    def lease(self, label):
        lease = {"label": label}
        self.leases.append(lease)
        if not self.host.old:
            self.tell_runtime()
        try:
            yield
        finally:
            if lease in self.leases:
                self.leases.remove(lease)
                if not self.host.old:
                    self.tell_runtime()

    async def prompt(self, text, prompt_id):
        self.prompt_ids += [prompt_id] if prompt_id else []
        self.started_at = self.started_at or now()
        message = self._message("user", content=text_blocks(text.removeprefix("/say ")))
        with self.lease("prompt"):
            if self.streaming:
                self.steering.append(message)
            elif text != "/noop" and not self.host.prompt_error:
                self.streaming = True
                await self._run([message])
                self.streaming = False
                self.emit("agent_settled")
        if self.host.prompt_error:
            self.tell("server_error", error=self.host.prompt_error)
        self._finish()

    def can_retry(self):
        last = self.messages[-1] if self.messages else {}
        return last.get("role") == "toolResult" or last.get("stopReason") in ("error", "aborted")

    async def retry(self):
        """pi-web drives the agent itself here, so the session never counts as streaming."""
        self.started_at = now()
        with self.lease("retry"):
            if self.messages[-1]["role"] == "assistant":
                self.messages.pop()
            await self._run([])
        if not self.host.old:
            self.emit("agent_settled")
        self._finish()

    def _finish(self):
        if not self.streaming:
            self.started_at = None
        self.tell_runtime()

    def abort(self):
        self.aborted = True
        if self.leases and not (self.streaming or self.host.old):
            self.leases.clear()
            self.tell_runtime()

    async def _run(self, prompts):
        self.aborted, attempt = False, 0
        while True:
            self.emit("agent_start", startedAt=self.started_at)
            error = await self._loop(prompts)
            prompts = []
            self.emit("agent_end", willRetry=error == "flaky")
            if error == "flaky" and await self._back_off(attempt := attempt + 1):
                continue
            if error != "overflow":
                return
            self.emit("compaction_start", reason="overflow")
            self.messages = [self._message("compactionSummary", summary=scripts.SUMMARY)]
            self.emit("compaction_end", reason="overflow", willRetry=True, aborted=False)

    async def _back_off(self, attempt):
        delay = self._script["retry_after"]
        self.emit("auto_retry_start", attempt=attempt, delayMs=delay * 1000, errorMessage="503: overloaded")
        self.messages.pop()
        self.retrying = True
        await self._until(lambda: False, delay)
        self.retrying = False
        return not self.aborted

    async def _loop(self, prompts):
        while True:
            self.emit("turn_start")
            for message in prompts:
                self._script = scripts.parse(message["content"][0]["text"])
                self._add(message)
            step, error = await self._step()
            for call in [block for block in step["content"] if block["type"] == "toolCall"]:
                await self._execute(call)
            self.emit("turn_end")
            if step["stopReason"] in ("error", "aborted"):
                return error
            prompts, self.steering = self.steering, []
            if step["stopReason"] == "stop" and not prompts:
                return None

    def _message(self, role, **fields):
        return {"role": role, "timestamp": self.host.timestamp(), **fields}

    def _begin(self, message):
        brief = {"role": message["role"], "timestamp": str(message["timestamp"])}
        self.emit("message_start", message=message if self.host.old else brief)

    def _add(self, message, *, begun=False):
        if not begun:
            self._begin(message)
        self.messages.append(message)
        self.saved, self.modified = self.saved or message["role"] == "assistant", now()
        echoes = message["role"] == "user" and self.prompt_ids and not self.host.old
        self.emit(
            "message_end", {"clientMessageId": self.prompt_ids.pop(0)} if echoes else {}, message=message
        )
        self.tell("session_stats_changed", stats=self.stats())
        if not self.host.old:
            self.tell("committed_message", message={"entryId": uuid.uuid4().hex[:8], "raw": message})

    async def _step(self):
        """One model call. Returns its message, and the kind of script that made it fail."""
        provider, model = self.model.split("/")
        step = self._message("assistant", content=[], provider=provider, model=model, usage=USAGE)
        self._begin(step)
        script, error = self._script, None
        while not error and (script["kind"] == "error" or "then" in script):
            self._calls[script["id"]] += 1
            if script["kind"] == "error" or self._calls[script["id"]] <= script.get("times", 1):
                error = script["kind"]
            else:
                script = self._script = script["then"]
        if self.aborted or error:
            said = "This operation was aborted" if self.aborted else scripts.ERROR_MESSAGE
            step |= {"stopReason": "error", "errorMessage": said}
        elif script["kind"] in ("shell", "question") and self.messages[-1]["role"] != "toolResult":
            for command in script.get("commands", ["ask"]):
                # As some providers do, it numbers its calls afresh in each answer.
                call = {
                    "id": f"call_{len(step['content'])}",
                    "name": "bash",
                    "arguments": {"command": command},
                }
                step["content"].append({"type": "toolCall", **call})
            step["stopReason"] = "toolUse"
        else:
            if script.get("think"):
                await self._stream(step, "thinking", [scripts.thought(scripts.render(script))], {})
            await self._stream(step, "text", scripts.pieces(script), script)
            cut = {"stopReason": "aborted", "errorMessage": "Request was aborted"}
            step |= cut if self.aborted else {"stopReason": "stop"}
        self._add(step, begun=True)
        return step, error

    async def _stream(self, step, kind, pieces, script):
        def update(phase, **fields):
            inner = {"type": f"{kind}_{phase}", "contentIndex": len(step["content"]), **fields}
            self.emit("message_update", assistantMessageEvent=inner)

        if not pieces:
            return
        said = ""
        update("start")
        for index, piece in enumerate(pieces):
            if index == script.get("before") and not await self._pass(script["gate"]):
                break
            update("delta", delta=piece)
            said += piece
        update("end", content=said)
        step["content"].append({"type": kind, kind: said})

    async def _execute(self, call):
        ids = {"toolCallId": call["id"], "toolName": call["name"]}
        self.emit("tool_execution_start", **ids, args=call["arguments"], startedAt=now())
        program, *words = shlex.split(call["arguments"]["command"])
        output = " ".join(words)
        if program == "wait":
            partial = {"content": text_blocks("so far")}
            self.emit("tool_execution_update", **ids, args=call["arguments"], partialResult=partial)
            output = await self._pass(output) and output
        elif program == "touch":
            answer = await self._ask("confirm", title="Run this?", message=call["arguments"]["command"])
            if output := answer.get("confirmed") and "created":
                Path(self.cwd, *words).touch()
        elif program == "ask":
            answer = await self._ask("select", title=scripts.QUESTION, options=scripts.OPTIONS)
            output = not answer.get("cancelled") and answer.get("value")
        result = {"content": text_blocks(output or "It did not run.")}
        self.emit("tool_execution_end", **ids, result=result, isError=not output)
        self._add(self._message("toolResult", **ids, **result, isError=not output))

    async def _ask(self, kind, **payload):
        host, dialog_id = self.host, str(uuid.uuid4())
        if not host.sockets:
            return {}
        with self.lease(f"extension-interaction:{kind}"):
            answer = host.dialogs[dialog_id] = {}
            common = {"id": dialog_id, "timeout": host.dialog_timeout * 1000}
            if host.old:
                self.tell("extension_ui_request", **common, method=kind, **payload)
            else:
                self.tell("interaction_request", **common, source="extension", kind=kind, payload=payload)
            await self._until(lambda: answer, host.dialog_timeout)
            host.dialogs.pop(dialog_id, None)
        return answer

    async def _pass(self, name):
        gate = self.host.model.gate(name)
        gate.reached.set()
        await self._until(gate.released.is_set)
        return not self.aborted

    async def _until(self, condition, timeout=3600):
        clock = asyncio.get_running_loop().time
        deadline = clock() + timeout
        while not (condition() or self.aborted or clock() > deadline):
            await asyncio.sleep(0.005)
