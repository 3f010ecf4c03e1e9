"""Agenta's HTTP surface on loopback, over rows that a subclass keeps: a replay, or a scripted agent.

Routes and bodies follow v0.113.0. A request of any other shape is refused, and makes `close()` raise.
"""

import contextlib
import json
import queue
import re
import threading
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from tests.rig.wire import chunk

KEY = "lab.secret-key"
APPLICATION = {"id": "01a2d530-a373-72d1-a126-61678bbada4a", "slug": "lab-agent"}
_PATIENCE = 30


class Refusal(Exception):
    def __init__(self, status, detail):
        self.status, self.body = status, detail if isinstance(detail, dict) else {"detail": detail}


@dataclass
class Stored:
    row: dict | None = None
    records: list = field(default_factory=list)
    interactions: list = field(default_factory=list)


@dataclass
class Stream:
    """A reply that stays open until None is put."""

    content_type: str
    chunks: queue.SimpleQueue = field(default_factory=queue.SimpleQueue)
    on_close: object = lambda: None

    def put(self, text):
        self.chunks.put(text)


def flags(*, alive, running=False):
    return {"is_alive": alive, "is_running": running, "is_attached": False}


def _only(body, *allowed):
    assert set(body) <= set(allowed), f"unknown fields in {body}"


class AgentaServer:
    def __init__(self):
        self.lock = threading.Condition()
        self.sessions = {}
        self.applications = [APPLICATION]
        self.watchers = {}
        self.requests = []
        self.log_reads = 0
        self.clock_offset = timedelta()
        self._streams = []
        self._errors = []
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        self._http.shutdown()
        self._http.server_close()
        self.end_streams()
        if self._errors:
            raise self._errors[0]

    def end_streams(self):
        with self.lock:
            while self._streams:
                self._streams.pop().put(None)

    def now(self):
        return datetime.now(UTC) + self.clock_offset

    def stamp(self):
        return self.now().isoformat().replace("+00:00", "Z")

    def wait(self, condition):
        with self.lock:
            assert self.lock.wait_for(condition, _PATIENCE), "the server waited in vain"

    def count(self, ending):
        return sum(path.endswith(ending) for _, path, _ in self.requests)

    def stream(self, content_type):
        self._streams.append(stream := Stream(content_type))
        return stream

    def notify(self, session_id, frame):
        for watcher in self.watchers.get(session_id, ()):
            watcher.put(frame)
        self.lock.notify_all()

    def hint(self, session_id, kind, **fields):
        data = json.dumps({"type": kind, "session_id": session_id, **fields})
        self.notify(session_id, f"event: {kind}\ndata: {data}\n\n")

    def name(self, session_id, name=None):
        """Name a session, which creates it if need be."""
        stored = self.sessions.setdefault(session_id, Stored())
        stored.row = stored.row or {
            "id": str(uuid.uuid4()),
            "session_id": session_id,
            "created_at": self.stamp(),
            "flags": flags(alive=False),
            "turn_id": None,
            "name": None,
        }
        stored.row |= {"name": name or stored.row["name"], "updated_at": self.stamp()}
        return stored

    def invoke(self, body):
        """Returns the reply's `Stream`."""
        raise NotImplementedError

    def answered(self, interaction, answer):
        raise NotImplementedError

    def cancel(self, session_id):
        raise NotImplementedError

    def route(self, method, path, params, body):
        session_id = params.get("session_id", body.get("session_id"))
        if session_id is not None and not re.fullmatch(r"[\w-]{1,128}", session_id, re.ASCII):
            raise Refusal(400, "session_id contains invalid characters or is empty.")
        stored = self.sessions.get(session_id) or Stored()
        match method, *path.removeprefix("/api").split("/")[1:]:
            case "POST", "services", "agent", "v0", "invoke":
                _only(body, "session_id", "references", "data")
                return self.invoke(body)
            case "POST", "applications", "query":
                return {"count": len(self.applications), "applications": self.applications}
            case "POST", "sessions", "query":
                _only(body, "windowing")
                return self._list(body["windowing"])
            case "GET", "sessions", "streams", "":
                return {"stream": stored.row}
            case "GET", "sessions", "streams", "watch":
                return self._watch(session_id)
            case "PUT", "sessions", "streams", "header":
                _only(body, "name")
                return {"stream": self.name(session_id, body["name"]).row}
            case "POST", "sessions", "streams", "":
                _only(body, "session_id")
                self.cancel(session_id)
                return {"mode": "cancel", "session_id": session_id}
            case ("DELETE", "sessions", "streams", "") | ("DELETE", "sessions", ""):
                stored.row = None
                self.hint(session_id, "lifecycle", state="ended")
                return {"ok": True}
            case "POST", "sessions", "records", "query":
                _only(body, "session_id")
                self.log_reads += 1
                return {"count": len(stored.records), "records": stored.records}
            case "POST", "sessions", "interactions", "query":
                _only(body, "query", "windowing")
                return self._query_interactions(body["query"])
            case "POST", "sessions", "interactions", "transition":
                _only(body, "session_id", "token", "status")
                return self._settle({"token": body["token"]}, body["status"], 404)
            case "POST", "sessions", "interactions", interaction_id, "respond":
                _only(body, "answer")
                answer = self._settle({"id": interaction_id}, "responded", 409)
                self.answered(answer["interaction"], body["answer"])
                return answer
        raise Refusal(404, "Not Found")

    def _list(self, windowing):
        assert 1 <= windowing["limit"] <= 200

        def place(row):
            return row["updated_at"], row["id"]

        rows = sorted((each.row for each in self.sessions.values() if each.row), key=place, reverse=True)
        if "next" in windowing:
            rows = [row for row in rows if place(row) < (windowing["newest"], windowing["next"])]
        page = rows[: windowing["limit"]]
        answer = {"count": len(page), "sessions": page}
        if len(page) == windowing["limit"]:
            answer["windowing"] = windowing | {"newest": page[-1]["updated_at"], "next": page[-1]["id"]}
        return answer

    def _watch(self, session_id):
        stream = self.stream("text/event-stream; charset=utf-8")
        self.watchers.setdefault(session_id, []).append(stream)
        stream.on_close = lambda: self.watchers[session_id].remove(stream)
        stream.put("retry: 5000\n\nevent: ready\ndata: {}\n\n")
        return stream

    def _interactions(self, wanted):
        rows = (row for stored in self.sessions.values() for row in stored.interactions)
        return [row for row in rows if wanted.items() <= row.items()]

    def _query_interactions(self, query):
        _only(query, "session_id", "status", "actionable_only")
        wanted = {key: value for key, value in query.items() if key != "actionable_only"}
        rows = self._interactions(wanted | ({"status": "pending"} if query.get("actionable_only") else {}))
        return {"count": len(rows), "interactions": rows}

    def _settle(self, wanted, status, if_settled):
        rows = self._interactions(wanted)
        if not rows:
            raise Refusal(404, "Interaction not found")
        if rows[0]["status"] != "pending":
            raise Refusal(if_settled, "Interaction is no longer pending")
        self.move(rows[0], status)
        return {"count": 1, "interaction": rows[0]}

    def move(self, interaction, status):
        interaction |= {"status": status, "updated_at": self.stamp()}
        self.hint(interaction["session_id"], "interaction", status="resolved")


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        """Clients hang up at will."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        owner, url = self.server.owner, urlsplit(self.path)
        length = int(self.headers.get("Content-Length", 0))
        # A request that was cut short fails to parse, which ends its connection.
        body = json.loads(self.rfile.read(length)) if length else {}
        with owner.lock:
            owner.requests.append((self.command, url.path, body))
            status, answer = self._answer(owner, url, body)
            content = None if isinstance(answer, Stream) else json.dumps(answer).encode()
            date = format_datetime(owner.now(), usegmt=True)
            owner.lock.notify_all()
        self.send_response_only(status)
        self.send_header("Date", date)
        if content is None:
            self._stream(owner, answer)
            return
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = _serve

    def _answer(self, owner, url, body):
        try:
            if not url.path.startswith(("/api/", "/services/")):
                raise Refusal(404, "Not Found")
            if self.headers.get("Authorization") != f"ApiKey {KEY}":
                raise Refusal(401, {"detail": {"message": "Unauthorized"}})
            return 200, owner.route(self.command, url.path, dict(parse_qsl(url.query)), body)
        except Refusal as refusal:
            return refusal.status, refusal.body
        except Exception as error:
            owner._errors.append(error)
            return 422, {"detail": repr(error)}

    def _stream(self, owner, stream):
        self.close_connection = True
        threading.Thread(target=self._await_hang_up, args=(stream,), daemon=True).start()
        try:
            self.send_header("Content-Type", stream.content_type)
            self.send_header("Transfer-Encoding", "chunked")
            self.send_header("Connection", "close")
            self.end_headers()
            while (text := stream.chunks.get()) is not None:
                self.wfile.write(chunk(text.encode()))
            self.wfile.write(chunk(b""))
        finally:
            with owner.lock:
                stream.on_close()
                owner.lock.notify_all()

    def _await_hang_up(self, stream):
        with contextlib.suppress(OSError):
            self.connection.recv(1)
        stream.put(None)
