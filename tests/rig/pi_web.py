"""A stand-in for pi-web on loopback, with a real WebSocket. It is written from pi-web's source.

    with PiWebServer() as server:
        client = turnsync.connect(server.url, token=server.token)

It follows 0.6.1 at 6b5d37500b3b. With `old=True` it follows the releases that say idle during a Retry.
Its methods can be called from any thread. `pi_web_agent` says what its sessions do with a prompt.
"""

import asyncio
import json
import secrets
import tempfile
import threading
import time
from collections import defaultdict

from aiohttp import web

from tests.rig.model import Gate
from tests.rig.pi_web_agent import AgentSession

_BUSY = "Wait for the current response to finish."


class _Refusal(Exception):
    """A status and an error text."""


class _Gates:
    def __init__(self):
        self.all = defaultdict(Gate)
        self._lock = threading.Lock()

    def gate(self, name):
        with self._lock:
            return self.all[name]


class PiWebServer:
    def __init__(self, old=False):
        self.old, self.token, self.model = old, secrets.token_hex(8), _Gates()
        self._scratch = tempfile.TemporaryDirectory()
        self.directory = self._scratch.name
        self.log_size, self.dialog_timeout = 1000, 120
        self.prompt_error = None
        """Makes prompts fail before the agent starts, as they do with no model."""
        self.withhold = lambda frame: False
        """The frames that it accepts are numbered and kept, but not sent."""
        self.shows_start = True
        """Whether a session's state has its start time, which is the only trace of an old release's Retry."""
        self.forget_tickets = 0
        """How many of the next tickets are no good."""
        self.connections = []
        """The query of each socket that was accepted."""
        self.sessions, self.sockets, self._tasks, self._clock = {}, {}, set(), 0
        self._boot()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="pi-web", daemon=True)
        self._thread.start()
        self.url = self._await(self._listen())

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.call(self._die)
        self._await(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._scratch.cleanup()

    def call(self, action, *arguments):
        """Run a function on the server's own thread."""

        async def run():
            return action(*arguments)

        return self._await(run())

    def post(self, path, **body):
        """Act as someone at another client."""
        return self.call(self._route, "POST", path, body, [])

    def busy(self, session_id):
        """The truth, whatever the runtime says."""
        return self.call(lambda: bool(self.sessions[session_id].started_at))

    def release_gates(self):
        for gate in list(self.model.all.values()):
            gate.release()

    def send_raw(self, text):
        self.call(lambda: [outbox.put_nowait(text) for outbox in self.sockets])

    def close_sockets(self, code):
        self.send_raw(code)

    def restart(self):
        """Die, and come back at the same address with nothing but the sessions that were saved."""
        self.call(lambda: (self._die(), self._boot()))

    def timestamp(self):
        """A real model takes longer than a millisecond."""
        self._clock = max(self._clock + 1, int(time.time() * 1000))
        return self._clock

    def broadcast(self, frame):
        if asyncio.current_task().cancelling():
            return  # A process that is killed has no last words.
        self.seq += 1
        text = json.dumps({**frame, "seq": self.seq})
        self._log = [*self._log, text][-self.log_size :]
        if not self.withhold(frame):
            for outbox in self.sockets:
                outbox.put_nowait(text)

    def _await(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _boot(self):
        self.seq, self._log, self._tickets, self.dialogs = 0, [], set(), {}
        self._directories = {self.directory}
        self.sessions = {key: session for key, session in self.sessions.items() if session.saved}
        for session in self.sessions.values():
            session.unload()
        self._current = self._create(self.directory)

    def _die(self):
        for task in self._tasks:
            task.cancel()
        for transport in self.sockets.values():
            transport.abort()

    def _create(self, cwd):
        session = AgentSession(self, cwd)
        self.sessions[session.id], session.loaded = session, True
        self._directories.add(cwd)
        return session

    def _spawn(self, work):
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _listen(self):
        app = web.Application()
        app.add_routes([web.get("/ws", self._socket), web.route("*", "/{path:.*}", self._request)])
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    def _has_token(self, request):
        return request.headers.get("Authorization") == f"Bearer {self.token}"

    async def _socket(self, request):
        ticket = request.query.get("ticket")
        if not (self._has_token(request) if self.old else ticket in self._tickets):
            return web.Response(status=401)
        self._tickets.discard(ticket)
        socket, outbox = web.WebSocketResponse(compress=False, timeout=0.1), asyncio.Queue()
        await socket.prepare(request)
        self.connections.append(dict(request.query))
        self.sockets[outbox] = request.transport
        self._greet(outbox, int(request.query.get("lastSeq", 0)))
        writer = self._spawn(_write(socket, outbox))
        try:
            async for _ in socket:
                pass
        finally:
            writer.cancel()
            del self.sockets[outbox]
            if not (self.sockets or self.old):
                for answer in self.dialogs.values():
                    answer["cancelled"] = True
        return socket

    def _greet(self, outbox, last_seq):
        missed, frames = self.seq - last_seq, []
        if last_seq and not 0 <= missed <= len(self._log):
            frames = [{"type": "sync_required", "latestSeq": self.seq}]
        elif last_seq and missed:
            frames = [json.loads(text) | {"replay": True} for text in self._log[-missed:]]
        for frame in [*frames, {"type": "hello", "seq": self.seq, **self._current.state()}]:
            outbox.put_nowait(json.dumps(frame))

    async def _request(self, request):
        fields = await request.json() if request.can_read_body else dict(request.query)
        if "x-pi-web-client-id" not in request.headers:
            fields.pop("clientMessageId", None)
        try:
            if not request.path.startswith("/api/"):
                raise _Refusal(404, "Not found")
            if not self._has_token(request):
                raise _Refusal(401, "Unauthorized")
            answer = self._route(request.method, request.path, fields, request.query.getall("cwd", []))
        except _Refusal as refusal:
            return web.json_response({"ok": False, "error": refusal.args[1]}, status=refusal.args[0])
        return web.json_response({"ok": True, **answer})

    def _route(self, method, path, fields, directories):
        match method, path.removeprefix("/api/"):
            case "POST", "ws-ticket" if not self.old:
                ticket = secrets.token_hex(8)
                if self.forget_tickets:
                    self.forget_tickets -= 1
                else:
                    self._tickets.add(ticket)
                return {"ticket": ticket, "expiresIn": 30}
            case "GET", "system-info" if not self.old:
                return {"system": {"piWeb": {"version": "0.6.1"}}}
            case "GET", "session/lifecycle" if not self.old:
                return {"liveSessions": [_lifecycle(each) for each in self.sessions.values() if each.loaded]}
            case "GET", "sessions":
                known = self._directories.union(directories)
                saved = [each for each in self.sessions.values() if each.saved and each.cwd in known]
                return {"sessions": [_row(each) for each in saved]}
            case "POST", "sessions/new":
                session = self._create(fields.get("cwd", self.directory))
                session.tell("state_changed", **session.state())
                return session.state()
            case "POST", route if route == ("extension-ui" if self.old else "interactions") + "/respond":
                if fields["id"] not in self.dialogs:
                    raise _Refusal(404, "Interaction request not found")
                self.dialogs.pop(fields["id"]).update(fields)
                return {}
            case _, route:
                session = self.sessions.get(fields.get("sessionId") or self._current.id)
                if session is None:
                    raise _Refusal(404, "Session not found")
                session.loaded = True
                return self._about_session(method, route, session, fields) or {}

    def _about_session(self, method, route, session, fields):
        match method, route:
            case "GET", "state":
                return {**session.state(), "tokenRequired": True}
            case "GET", "messages":
                return {"messages": [{"role": each["role"], "raw": each} for each in session.messages]}
            case "POST", "session/name":
                session.name = fields["name"].strip()
                session.tell("state_changed", **session.state())
            case "POST", "model":
                if fields["provider"] != "local":
                    raise _Refusal(404, "Model not found")
                session.model = f"{fields['provider']}/{fields['id']}"
            case "POST", "prompt":
                self._spawn(session.prompt(fields["message"].strip(), fields.get("clientMessageId")))
            case "POST", "session/retry":
                if session.streaming or (session.leases and not self.old):
                    raise _Refusal(409, _BUSY)
                if not session.can_retry():
                    raise _Refusal(409, "There is no failed or incomplete response to retry.")
                self._spawn(session.retry())
            case "POST", "abort":
                session.abort()
            case "POST", "sessions/delete":
                if session.streaming:
                    raise _Refusal(409, _BUSY)
                del self.sessions[session.id]
                session.tell("session_deleted")
            case _:
                raise _Refusal(404, "Unknown API route")
        return None


async def _write(socket, outbox):
    """A number in the outbox is a close code."""
    while not socket.closed:
        item = await outbox.get()
        try:
            await (socket.close(code=item) if isinstance(item, int) else socket.send_str(item))
        except ConnectionError:
            return


def _row(session):
    times = {"created": session.created, "modified": session.modified}
    names = {"id": session.id, "name": session.name, "firstMessage": session.first_message()}
    return {**names, **times, "cwd": session.cwd, "runtime": session.runtime()}


def _lifecycle(session):
    leases = {"leases": session.leases, "workLeases": len(session.leases)}
    return {"sessionId": session.id, "isStreaming": session.streaming, "isCompacting": False, **leases}
