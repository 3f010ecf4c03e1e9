"""A stand-in for Hermes Studio 0.6.23: REST and real Socket.IO on loopback, on a thread of its own.

    with Studio() as studio:
        client = turnsync.connect(studio.url, token=TOKEN)
        studio.prompt("s", "Hello")                       # someone else's prompt
        studio.publish("s", "run.started", run_id="r")    # the test plays the agent

By itself it keeps sessions and answers `resume`. Other commands only land in `received`, unless a
subclass has a method for them: see `hermes_agent.ScriptedStudio`. Controls work from any thread.
"""

import asyncio
import copy
import functools
import itertools
import json
import threading
import time
from collections import defaultdict

import socketio
from aiohttp import web

from tests.rig.hermes_state import Conversation
from tests.rig.process import wait_for

NAMESPACE = "/chat-run"
USERNAME, PASSWORD, TOKEN = "admin", "hermes-password", "hermes-token"


def on_loop(method):
    @functools.wraps(method)
    def call(self, *args, **kwargs):
        async def run():
            return method(self, *args, **kwargs)

        if threading.current_thread() is self._thread:
            return method(self, *args, **kwargs)
        return self._await(run())

    return call


class Studio:
    def __init__(self, prefix=""):
        self.now = None
        """Set it to stop the clock."""
        self.token = TOKEN
        self.agent_is_down = False
        self.received = []
        """(event, data) for all that clients emitted."""
        self.routes = {}
        """Paths, each with a function that makes the response in place of the usual one."""
        self.sender = None
        """The socket that emitted the latest `run`."""
        self.requests = []
        self.conversations = {}
        self._rooms = defaultdict(set)
        self._row_ids = itertools.count(1000)
        self._prefix = prefix
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="hermes", daemon=True)
        self._thread.start()
        self.url = self._await(self._start())

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._await(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def clock(self):
        return self.now or int(time.time())

    def conversation(self, session_id):
        return self.conversations.setdefault(session_id, Conversation(session_id, self.clock, self._row_ids))

    def commands(self, event, session_id=None):
        sent = [data for name, data in self.received if name == event]
        return [data for data in sent if session_id in (None, data["session_id"])]

    def await_command(self, event, count=1):
        return wait_for(lambda: self.commands(event)[count - 1 :], what=event)[0]

    @on_loop
    def add_session(self, session_id, age=0, turns=(), workspace="/project"):
        """A stored session, last active `age` seconds ago, with these (prompt, answer) pairs."""
        conversation = self.conversation(session_id)
        conversation.create(session_id, workspace)
        conversation.info["last_active"] -= age
        for place, pair in enumerate(turns):
            for role, content in zip(("user", "assistant"), pair, strict=True):
                conversation.store(role, content, timestamp=self.clock() - age - (len(turns) - place) // 3)
        conversation.restart()
        return conversation

    @on_loop
    def do(self, action):
        """Call a function that changes the state, between two events."""
        return action()

    @on_loop
    def prompt(self, session_id, content, sender=None, queue_id=None, workspace=None):
        content = content if isinstance(content, str) else json.dumps(content, separators=(",", ":"))
        row = self.conversation(session_id).take_prompt(content, workspace)
        message = {"message": row | {"id": queue_id or row["id"]}}
        self.send(self._rooms[session_id] - {sender}, session_id, "run.peer_user_message", message)

    @on_loop
    def publish(self, session_id, event, /, **data):
        self.conversation(session_id).note(event, data)
        self.send(self._rooms[session_id], session_id, event, data)

    @on_loop
    def send(self, sockets, session_id, event, data):
        data = copy.deepcopy({**data, "session_id": session_id})
        for socket in sockets:
            self._outbox.put_nowait(
                functools.partial(self._io.emit, event, data, socket, namespace=NAMESPACE)
            )

    @on_loop
    def inject(self, packet):
        """Send the text of a Socket.IO packet, as it is, to every client."""
        for socket in self._io.eio.sockets:
            self._outbox.put_nowait(functools.partial(self._io.eio.send, socket, packet))

    @on_loop
    def cut(self):
        for handler in self._runner.server.connections:
            if handler.transport:
                handler.transport.abort()

    @on_loop
    def restart(self):
        """The server is killed and comes back with what is on disk."""
        self.cut()
        self._rooms.clear()
        for conversation in self.conversations.values():
            conversation.restart()

    def on_resume(self, socket, session_id):
        self._rooms[session_id].add(socket)
        conversation = self.conversation(session_id)
        if self.agent_is_down and not conversation.working:
            self.publish(session_id, "run.reattach_failed", error="read ECONNRESET")
        self.send([socket], session_id, "resumed", conversation.snapshot())

    def _on_event(self, event, socket, data):
        if event == "run":
            self.sender = socket
        if handler := getattr(self, "on_" + event.replace(".", "_"), None):
            handler(socket, **data)
        self.received.append((event, data))

    def _on_connect(self, socket, environ, auth):
        if (auth or {}).get("token") != self.token:
            raise socketio.exceptions.ConnectionRefusedError("Authentication failed")

    def _await(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _start(self):
        self._io = socketio.AsyncServer(async_mode="aiohttp", async_handlers=False, monitor_clients=False)
        self._io.on("connect", self._on_connect, NAMESPACE)
        self._io.on("*", self._on_event, NAMESPACE)
        app = web.Application(middlewares=[self._intercept])
        self._io.attach(app, f"{self._prefix}/socket.io")
        app.router.add_route("*", self._prefix + "/{path:.*}", self._serve)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self._outbox = asyncio.Queue()
        self._pumping = asyncio.create_task(self._pump())
        return f"http://127.0.0.1:{self._runner.addresses[0][1]}{self._prefix}"

    async def _pump(self):
        """One queue keeps snapshots and events in the order in which they were made."""
        while True:
            send = await self._outbox.get()
            await send()

    async def _stop(self):
        self.cut()
        await self._runner.cleanup()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    @web.middleware
    async def _intercept(self, request, handler):
        self.requests.append((request.method, request.path_qs))
        return self.routes[request.path]() if request.path in self.routes else await handler(request)

    async def _serve(self, request):
        body = await request.json() if request.can_read_body else None
        path = request.rel_url.parts[1 + self._prefix.count("/") :]
        status, answer = 401, {"error": "Unauthorized"}
        if path == ("health",):
            status, answer = 200, {"status": "ok", "platform": "hermes-agent", "webui_version": "0.6.23"}
        elif path == ("api", "auth", "login") and body == {"username": USERNAME, "password": PASSWORD}:
            status, answer = 200, {"token": self.token}
        elif path[0] != "api":
            return web.Response(text="<!doctype html>", content_type="text/html")
        elif request.headers.get("Authorization") == f"Bearer {self.token}":
            answer = self.rest(request.method, path[1:], request.query, body)
            # It looks for unknown messages in its agent's database, which the first turn creates.
            lacks_database = path[-1] == "paginated" and not any(
                c.stored for c in self.conversations.values()
            )
            status, answer = (200, answer) if answer else (500 if lacks_database else 404, {"error": "No"})
        return web.json_response(answer, status=status)

    def rest(self, method, path, query, body=None):
        stored = {key: each for key, each in self.conversations.items() if each.info}
        match method, *path:
            case "GET", "hermes", "sessions":
                newest = sorted((each.info for each in stored.values()), key=lambda row: -row["last_active"])
                return {"sessions": newest[: int(query.get("limit", 2000))]}
            case "GET", "hermes", "sessions", "conversations", key, "messages", "paginated" if key in stored:
                rows, info = stored[key].stored, stored[key].info
                end = max(0, len(rows) - int(query.get("offset", 0)))
                start = max(0, end - int(query.get("limit", 150)))
                session = {name: value for name, value in info.items() if name != "workspace"}
                return {"session": session, "messages": rows[start:end], "hasMore": start > 0}
            case "GET", "hermes", "sessions", key if key in stored:
                return {"session": stored[key].info}
            case "POST", "hermes", "sessions", key, "rename" if key in stored:
                stored[key].info["title"] = body["title"]
                return {"ok": True}
            case "DELETE", "hermes", "sessions", key:
                if key in stored:
                    stored[key].info, stored[key].stored = None, []
                return {"ok": True}
        return None
