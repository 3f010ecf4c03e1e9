"""The Hermes Studio stand-in with an agent that acts out the prompts of `scripts`."""

import asyncio
import json
import threading
import uuid
from collections import defaultdict

from tests.rig import scripts
from tests.rig.hermes import Studio, on_loop


class Gate:
    def __init__(self):
        self.reached, self.released = threading.Event(), threading.Event()
        self.release = self.released.set

    def wait_reached(self):
        assert self.reached.wait(30)

    async def pass_through(self):
        self.reached.set()
        while not self.released.is_set():
            await asyncio.sleep(0.005)


class _ProviderError(Exception):
    pass


class ScriptedStudio(Studio):
    def __init__(self, prefix=""):
        self.gates = defaultdict(Gate)
        self.cold_start = None
        """A gate at which runs wait between storing their prompt and starting."""
        self.commands_run = []
        self._runs = {}
        self._run_ids = {}
        self._answers = {}
        self._unfinished = {}
        super().__init__(prefix)

    def release_gates(self):
        for gate in list(self.gates.values()):
            gate.release()

    @on_loop
    def kill9(self):
        """The agent dies with the server."""
        for run in self._runs.values():
            run.cancel()
        self._run_ids.clear()
        self.restart()

    @on_loop
    def on_run(self, socket, session_id, **run):
        conversation, run = self.conversation(session_id), {"queue_id": None, **run, "socket": socket}
        if isinstance(run["input"], str) and run["input"].strip() == "/clear":
            self.publish(session_id, "session.command", command="clear")
        elif conversation.working:
            conversation.queue.append(run)
            self.publish(session_id, "run.queued", queue_length=len(conversation.queue))
        else:
            self._begin(session_id, run)

    def on_cancel_queued_run(self, socket, session_id, queue_id):
        conversation = self.conversation(session_id)
        conversation.queue = [each for each in conversation.queue if each["queue_id"] != queue_id]

    def on_abort(self, socket, session_id):
        run_id = self._run_ids.get(session_id)
        if run_id is None:
            self.conversation(session_id).working = False
            self.publish(session_id, "abort.completed", synced=False, ignored=True)
            return
        self.publish(session_id, "abort.started", run_id=run_id)
        self._runs[session_id].cancel()
        self._end(session_id, "abort.completed", "queue_length")

    def on_approval_respond(self, socket, session_id, approval_id, choice):
        resolved = self._resolve(approval_id, choice)
        self.publish(
            session_id, "approval.resolved", approval_id=approval_id, choice=choice, resolved=resolved
        )

    def on_clarify_respond(self, socket, session_id, clarify_id, response):
        resolved = self._resolve(clarify_id, response)
        self.publish(session_id, "clarify.resolved", clarify_id=clarify_id, resolved=resolved)

    def _resolve(self, request_id, answer):
        waiting = self._answers.pop(request_id, None)
        if waiting is None or waiting.done():
            return False
        waiting.set_result(answer)
        return True

    def _begin(self, session_id, run):
        self.conversation(session_id).working = True
        self._runs[session_id] = asyncio.create_task(self._run(session_id, run))

    def _end(self, session_id, event, queue_field, **data):
        queue = self.conversation(session_id).queue
        self.publish(
            session_id, event, run_id=self._run_ids.pop(session_id), **{queue_field: len(queue)}, **data
        )
        if queue:
            self._begin(session_id, queue.pop(0))
            self.publish(session_id, "run.queued", queue_length=len(queue))

    def _emit(self, session_id, event, **data):
        self.publish(session_id, event, run_id=self._run_ids[session_id], **data)

    async def _run(self, session_id, run):
        if run["socket"]:
            self._rooms[session_id].add(run["socket"])
        self.prompt(session_id, run["input"], run["socket"], run["queue_id"], run.get("workspace"))
        self.publish(session_id, "usage.updated", inputTokens=3, outputTokens=0)
        if self.cold_start:
            await self.cold_start.pass_through()
        self._run_ids[session_id] = uuid.uuid4().hex
        self._emit(session_id, "run.started")
        script = scripts.parse(run["input"] if isinstance(run["input"], str) else run["input"][0]["text"])
        unfinished = self._unfinished.pop(session_id, None)
        try:
            await self._act(session_id, unfinished if unfinished and script["kind"] == "plain" else script)
        except _ProviderError:
            self._end(session_id, "run.failed", "queue_remaining", error=scripts.ERROR_MESSAGE)
        else:
            self._end(session_id, "run.completed", "queue_remaining")

    async def _act(self, session_id, script):
        if script["kind"] in ("error", "fail_then"):
            self._unfinished[session_id] = script.get("then")
            raise _ProviderError
        for command in script.get("commands", ()):
            await self._call(session_id, "terminal", {"command": command}, self._shell)
        if script["kind"] == "question":
            asked = {"question": scripts.QUESTION, "choices": scripts.OPTIONS}
            await self._call(session_id, "clarify", asked, self._clarify)
        if script.get("think"):
            self._emit(session_id, "reasoning.delta", text=scripts.thought(scripts.render(script)))
        if script["kind"] in ("shell", "question"):
            self._emit(session_id, "message.delta", delta="\n\n")
        for place, piece in enumerate(scripts.pieces(script)):
            if place == script.get("before"):
                await self.gates[script["gate"]].pass_through()
            self._emit(session_id, "message.delta", delta=piece)
            await asyncio.sleep(script.get("pause", 0))

    async def _call(self, session_id, name, arguments, tool):
        call = {"tool_call_id": f"call_{uuid.uuid4().hex[:6]}", "name": name}
        self._emit(session_id, "tool.started", **call, arguments=json.dumps(arguments))
        self._emit(
            session_id, "tool.completed", **call, output=json.dumps(await tool(session_id, **arguments))
        )

    async def _shell(self, session_id, command):
        if command.startswith("touch "):
            choices = ["once", "session", "always", "deny"]
            asked = {"command": command, "description": "creates a file", "choices": choices}
            if await self._ask(session_id, "approval", asked) == "deny":
                return {"output": "", "exit_code": -1, "error": "BLOCKED", "status": "blocked"}
        self.commands_run.append(command)
        return {"output": command.removeprefix("echo "), "exit_code": 0, "error": None}

    async def _clarify(self, session_id, **asked):
        return {"user_response": await self._ask(session_id, "clarify", asked)}

    async def _ask(self, session_id, kind, asked):
        request_id = uuid.uuid4().hex
        waiting = self._answers[request_id] = self._loop.create_future()
        self._emit(session_id, f"{kind}.requested", **{f"{kind}_id": request_id}, **asked)
        answer = await waiting
        if kind == "approval":
            self._emit(session_id, "approval.resolved", approval_id=request_id, choice=answer)
        return answer
