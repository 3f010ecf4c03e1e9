"""The scripted server as a test sees it."""

import base64
import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, Self

from ._agents import echo_agent
from ._base import Monitor, encode, new_id
from ._engine import Agent, Engine
from ._faults import Action, Gate, check_route
from ._http import HttpRequest, Listener, Response, cut
from ._routes import Call, error_response
from ._sessions import Prompt, SessionStore
from ._streams import Hub
from ._turn import ScriptedTurn


class ScriptedServer:
    """An opencode 1.x server on loopback that does what the test says. It serves until closed.

    Args:
        agent: Called with the turn, on a thread of its own, for each prompt that a client sends.
            The turn finishes when it returns. What it raises fails the turn, and `close` re-raises it.
        manual: Run no agent; the test takes each client's turn with `next_turn`.
        directory: The server's working directory, where sessions go by default.
        password: Require HTTP Basic authentication, as `username`.
        port: A free one by default.
        heartbeat: Seconds between heartbeats, or `None` for none.
        timeout: Seconds after which a wait raises `TimeoutError`, unless it is given its own.
        execution_events: Send amicode's `session.execution.*` events, in this envelope.
        status_seq: Number each session's status frames, as amicode does.
        cursors: Give the global stream SSE ids, and replay up to `replay_limit` events on resume.

    A `route` is a path with optional method and wildcards: `"POST /session/*/prompt_async"`.
    """

    def __init__(
        self,
        agent: Agent = echo_agent,
        *,
        manual: bool = False,
        directory: str = "/project",
        username: str = "opencode",
        password: str | None = None,
        port: int = 0,
        heartbeat: float | None = 10,
        timeout: float = 10,
        execution_events: Literal["properties", "data"] | None = None,
        status_seq: bool = False,
        cursors: bool = False,
        replay_limit: int = 10_000,
    ) -> None:
        if execution_events not in (None, "properties", "data"):
            raise ValueError(f"execution_events is 'properties', 'data' or None, not {execution_events!r}")
        if not callable(agent) or (manual and agent is not echo_agent):
            raise ValueError("give either an agent, which is a function of a turn, or manual=True")
        self.directory = directory
        self.username = username
        self.password = password
        """Checked on each request, so a test can change it under a connected client."""
        self.requests: list[HttpRequest] = []
        """Every HTTP request, logged once it has had its effect."""
        self._monitor = Monitor(timeout)
        self._hub = Hub(self._monitor, heartbeat, cursors, replay_limit)
        self._store = SessionStore(self._hub, status_seq, execution_events)
        self._engine = Engine(self._monitor, self._store, None if manual else agent)
        self.prompts: list[Prompt] = self._engine.prompts
        """Every prompt that a client sent, repeats included."""
        self._gates: list[Gate] = []
        self._listener = Listener(self._monitor, port, self._respond)
        self.url = f"http://127.0.0.1:{self._listener.port}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<ScriptedServer {self.url}>"

    def close(self) -> None:
        """Stop every turn, thread and socket, then raise the first error of an agent, if any."""
        with self._monitor:
            self._monitor.closed = True
            self._engine.kill()
            self._listener.close()
            self._monitor.notify_all()
        self._monitor.join_threads()
        errors, self._engine.agent_errors = self._engine.agent_errors, []
        if errors:
            raise errors[0]

    # Sessions and turns

    def create_session(
        self,
        title: str | None = None,
        *,
        directory: str | None = None,
        parent_id: str | None = None,
        age: float = 0,
    ) -> str:
        """Create a session, last used `age` seconds ago, and return its id."""
        with self._monitor:
            inherited = self._store.get(parent_id).directory if parent_id else self.directory
            return self._store.create(title, directory or inherited, parent_id, age).id

    def rename_session(self, session_id: str, title: str) -> None:
        """Give a session another title."""
        with self._monitor:
            self._store.get(session_id).update(title=title)

    def delete_session(self, session_id: str) -> None:
        """Delete a session and its children. As on the real server, a running turn stays busy."""
        with self._monitor:
            self._store.delete(self._store.get(session_id))

    def start_turn(
        self, session_id: str, prompt: str = "Hello", *, reports_status: bool = True
    ) -> ScriptedTurn:
        """Start a turn as another client would, and return it for the test to drive.

        With `reports_status=False` the server calls the session idle all through the turn.
        """
        with self._monitor:
            session = self._store.get(session_id)
            if session_id in self._engine.turns:
                raise RuntimeError(f"{session_id} already has a running turn; end that one first")
            stored = session.add_prompt({"parts": [{"type": "text", "text": prompt}]})
            return self._engine.begin(session, stored, reports_status=reports_status)

    def next_turn(self, timeout: float | None = None) -> ScriptedTurn:
        """Wait for the next turn that a client's prompt starts. Needs `manual=True`."""
        if self._engine.agent:
            raise RuntimeError("an agent answers this server's prompts; use ScriptedServer(manual=True)")
        with self._monitor:
            self._monitor.until(lambda: self._engine.unclaimed, "a prompt", timeout)
            return self._engine.unclaimed.popleft()

    def running_turn(self, session_id: str) -> ScriptedTurn | None:
        """The session's running turn, whoever drives it."""
        return self._engine.turns.get(session_id)

    def messages(self, session_id: str) -> list[dict[str, Any]]:
        """The stored transcript, as the REST API gives it."""
        with self._monitor:
            return copy.deepcopy([each.wire() for each in self._store.get(session_id).messages.values()])

    def remove_message(self, session_id: str, message_id: str) -> None:
        """Remove a message, as a revert does."""
        with self._monitor:
            self._store.get(session_id).remove_message(message_id)

    # Waiting

    @property
    def open_streams(self) -> int:
        """How many event streams are connected."""
        return len(self._hub.streams)

    def wait_until(self, predicate: Callable[[], object], timeout: float | None = None) -> None:
        """Wait until something about the server is true. Wakes on each change, without polling."""
        self._monitor.until(predicate, "the condition to hold", timeout)

    def wait_for_stream(self, count: int = 1, timeout: float | None = None) -> None:
        """Wait until `count` streams are connected, not counting silenced or held ones."""
        self._monitor.until(
            lambda: sum(not (each.silences or each.holds) for each in self._hub.streams) >= count,
            f"{count} live event stream(s)",
            timeout,
        )

    def requests_to(self, route: str) -> list[HttpRequest]:
        """The logged requests that match `route`."""
        check_route(route)
        return [request for request in self.requests if request.matches(route)]

    def wait_for_request(self, route: str, count: int = 1, timeout: float | None = None) -> HttpRequest:
        """Wait until the log has `count` requests to `route`, earlier ones included; return the last."""
        what = f"{count} request(s) to {route}"
        self._monitor.until(lambda: len(self.requests_to(route)) >= count, what, timeout)
        return self.requests_to(route)[count - 1]

    # Faults on the stream

    @contextmanager
    def swallowing(self, *types: str) -> Iterator[None]:
        """Lose events of these types (wildcards allowed), or all, while the state still changes.

        Heartbeats go on. Lost events use up their `seq` and cursor, as if lost on the way.
        """
        patterns = types or ("*",)
        with self._monitor:
            self._hub.swallowed.extend(patterns)
        try:
            yield
        finally:
            with self._monitor:
                for pattern in patterns:
                    self._hub.swallowed.remove(pattern)

    @contextmanager
    def silence(self) -> Iterator[None]:
        """Turn the open streams into black holes that lose even heartbeats. New streams work."""
        with self._monitor:
            streams = list(self._hub.streams)
            for stream in streams:
                stream.silences += 1
        try:
            yield
        finally:
            with self._monitor:
                for stream in streams:
                    stream.silences -= 1
                self._monitor.notify_all()

    @contextmanager
    def delaying(self) -> Iterator[None]:
        """Hold back all that the open streams carry until the block ends. New streams work."""
        with self._monitor:
            streams = list(self._hub.streams)
            for stream in streams:
                stream.holds += 1
        try:
            yield
        finally:
            with self._monitor:
                for stream in streams:
                    stream.release()
                self._monitor.notify_all()

    @contextmanager
    def buffering(self) -> Iterator[None]:
        """Act as a buffering proxy: REST works, but no stream gets a frame until the block ends."""
        with self._monitor:
            self._hub.buffering += 1
            for stream in self._hub.streams:
                stream.holds += 1
        try:
            yield
        finally:
            with self._monitor:
                self._hub.buffering -= 1
                for stream in self._hub.streams:
                    stream.release()
                self._monitor.notify_all()

    def stray_idle(self, session_id: str, *, seq: int | None = None) -> None:
        """Send an idle that is not true. With `status_seq` its `seq` is stale, unless one is given."""
        with self._monitor:
            session = self._store.get(session_id)
            if seq is None and self._store.status_seq:
                seq = max(0, session.status_seq - 1)
            session.publish_status({"type": "idle"}, seq)

    def gap(self) -> None:
        """Send the frame with which amicode's relay says that it lost events."""
        data = encode({"type": "amicode.sync.gap", "namespaces": ["local"]})
        self.send_raw(b"event: amicode.sync.gap\ndata: " + data + b"\n\n")

    def emit(self, event: Mapping[str, Any], *, directory: str | None = None) -> None:
        """Send any `{"type": ..., "properties": ...}` in each stream's envelope. No state changes."""
        with self._monitor:
            self._hub.publish({"id": new_id("evt"), **event}, directory or self.directory)

    def send_raw(self, data: bytes) -> None:
        """Send bytes on every stream as they are, in one HTTP chunk."""
        with self._monitor:
            for stream in self._hub.streams if data else ():
                stream.send(data)

    # Faults on connections

    def drop_connections(self, *, cleanly: bool = False) -> None:
        """Cut every connection, after the frames sent so far. `cleanly` just ends the streams."""
        with self._monitor:
            streams = list(self._hub.streams)
            if not cleanly:
                for connection in self._listener.connections - {each.connection for each in streams}:
                    cut(connection)
            for stream in streams:
                self._hub.end(stream, cleanly=cleanly)

    @contextmanager
    def outage(self, status: int | None = None) -> Iterator[None]:
        """Cut every connection, then hang up on each request, or answer `status` as a proxy would."""
        answer = Response(status or 0, b"<h1>Unavailable</h1>", {"Content-Type": "text/html"})
        gate = Gate(self._monitor, "*", None, answer if status else "lose_request")
        with self._monitor:
            self._gates.insert(0, gate)
            self.drop_connections()
        with gate:
            yield

    def restart(self) -> None:
        """Die and come back, as after `kill -9`.

        Sessions and messages remain. Running turns are left unfinished with their streamed text
        lost; statuses and requests are gone; `seq` and cursors start again.
        """
        with self._monitor:
            self.drop_connections()
            self._engine.kill()

    def dispose(self, directory: str | None = None) -> None:
        """Unload a directory: abort its turns, forget its requests and end its own streams."""
        with self._monitor:
            self._engine.dispose(directory or self.directory)

    # Faults on requests. Each catches the next `times` requests, or with `None` all until released.

    def fail_next(
        self,
        route: str,
        status: int = 500,
        *,
        times: int | None = 1,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
    ) -> Gate:
        """Answer with `status`, and perhaps a `body` of any shape, without acting on the request."""
        usual = error_response(status, "UnknownError", "Scripted failure")
        answer = Response(status, usual.body if body is None else body, {**usual.headers, **(headers or {})})
        return self._set(route, times, answer)

    def hold_next(self, route: str, *, times: int | None = 1) -> Gate:
        """Act on the request and compute its response, but send that only once released."""
        return self._set(route, times, "hold")

    def lose_reply(self, route: str, *, times: int | None = 1) -> Gate:
        """Act on the request, then hang up without a response."""
        return self._set(route, times, "lose_reply")

    def lose_request(self, route: str, *, times: int | None = 1) -> Gate:
        """Hang up without acting on the request. To a client this looks like `lose_reply`."""
        return self._set(route, times, "lose_request")

    def _set(self, route: str, times: int | None, action: Action) -> Gate:
        with self._monitor:
            self._gates.append(Gate(self._monitor, route, times, action))
            return self._gates[-1]

    def _authorized(self, request: HttpRequest) -> bool:
        token = base64.b64encode(f"{self.username}:{self.password}".encode()).decode()
        given = (request.headers.get("authorization"), f"Basic {request.query.get('auth_token')}")
        return not self.password or f"Basic {token}" in given

    def _respond(self, request: HttpRequest) -> Response | None:
        with self._monitor:
            gate = next((gate for gate in self._gates if gate._catches(request)), None)
            action = gate._action if gate else None
            response: Response | None
            if self._monitor.closed or action == "lose_request":
                response = None
            elif isinstance(action, Response):
                response = action
            elif self._authorized(request):
                response = Call(self._engine, request, self.directory).respond()
            else:
                response = Response(401, headers={"WWW-Authenticate": 'Basic realm="Secure Area"'})
            self.requests.append(request)
            self._monitor.notify_all()
            if gate:
                gate.caught.append(request)
                if action == "hold":
                    self._monitor.wait_for(lambda: gate._released or self._monitor.closed)
            return None if action == "lose_reply" else response
