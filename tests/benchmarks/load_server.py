"""As much of opencode as it takes to flood one reader. It prints its URL, and serves until stdin closes."""

import json
import sys
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

from tests.benchmarks import load
from tests.benchmarks.load_wires import WIRES, session_row

_HEARTBEAT = 10


@lru_cache(maxsize=4)
def _flood(wire, position, events, sessions, size, run):
    return b"".join(
        wire.delta(load.owner(number, sessions, run), position, load.piece(number, size))
        for number in range(events)
    )


class Stage:
    """One measurement's server. Session 0 has `history` messages of `size` characters.

    `begin` opens turns. `flood`, `paced` and `tool` prepare frames, and `go` sends them. The first session
    that gets none is the marker: its turn ends after the last frame, while the others stay open, so their
    text can only have come from the stream.
    """

    def __init__(self, backend="opencode1", known=60, directories=1, history=0, size=1000):
        self.backend = backend
        self.wire = WIRES["/global/event" if backend == "opencode1" else "/api/event"]
        self.rows = [session_row(number, f"/project{number % directories}") for number in range(known)]
        self.messages = defaultdict(list)
        self.messages[0] = [
            self.wire.message(0, at, "assistant" if at % 2 else "user", load.piece(at, size))
            for at in range(history)
        ]
        self.busy, self.asked = set(), Counter()
        self.retired = threading.Event()
        self._step = history + 1
        self._stream, self._writing = None, threading.Lock()
        self._frames, self._marker, self._ended = (), None, None

    def send(self, data):
        with self._writing, suppress(OSError):
            if self._stream:
                self._stream.sendall(data)

    def stream(self, connection, wire):
        self._stream, self.wire = connection, wire
        self.send(wire.frame("server.connected"))
        while not self.retired.wait(_HEARTBEAT):
            self.send(wire.frame("server.heartbeat") if self.backend == "opencode1" else b"3\r\n:\n\n\r\n")

    def begin(self, sessions, pause=0):
        for number in range(sessions):
            prompt = self.wire.message(number, self._step - 1, "user", "Go on")
            step = self.wire.message(number, self._step, "assistant")
            self.messages[number] += [prompt, step]
            self.busy.add(number)
            self.send(self.wire.begin(number, prompt, step))
            time.sleep(pause)

    def _end(self, number):
        self._ended = self.wire.message(number, self._step, "assistant", "Done")
        self.send(self.wire.end(number, self._ended))

    def _transcript(self, session_id):
        # REST tells of the end only once the reader has got there. Otherwise a status check would show
        # turnsync that its stream is behind, and it would drop the very backlog that is being timed.
        number = int(session_id.removeprefix("ses_"))
        if self._ended and number == self._marker:
            self.messages[number][-1] = self._ended
            self.busy.discard(number)
        return self.messages[number]

    def flood(self, events, sessions, size=8, run=1):
        """Deltas as fast as they are read, each in an HTTP chunk of its own."""
        self._frames, self._marker = [_flood(self.wire, self._step, events, sessions, size, run)], sessions

    def paced(self, events, rate):
        """Deltas for session 0, each holding the time at which it was sent."""

        def frames():
            began = time.monotonic()
            for number in range(1, events + 1):
                time.sleep(max(0, began + number / rate - time.monotonic()))
                yield self.wire.delta(0, self._step, f"{time.monotonic():.6f} ")

        self._frames, self._marker = frames(), 1

    def tool(self, updates, size):
        """A running tool in session 0 that sends all of its output again and again."""
        part = self.messages[0][-1]["parts"][0] | {"id": load.identifier("prt", 0), "type": "tool"}

        def frames():
            for number in range(updates):
                output = (load.piece(number, 79) + "\n") * (size // 80)
                state = {"status": "running", "input": {"command": "make"}, "metadata": {"output": output}}
                yield self.wire.part(part | {"tool": "bash", "callID": "call_0", "state": state})

        self._frames, self._marker = frames(), 1

    def go(self):
        def play():
            for data in self._frames:
                self.send(data)
            if self._marker in self.busy:
                self._end(self._marker)

        threading.Thread(target=play, daemon=True).start()

    def requests(self):
        return self.asked

    def get(self, path, query):
        """The answer's JSON and headers, or None for an unknown path."""
        self.asked[path] += 1
        return self._get1(path, query) if self.backend == "opencode1" else self._get2(path, query)

    def _get1(self, path, query):
        match path.split("/")[1:]:
            case ["global", "health"]:
                return {"healthy": True, "version": "1.19.5"}, {}
            case ["path"]:
                return {"directory": "/project0"}, {}
            case ["experimental", "session"]:
                return _page(self.rows, query, "cursor")
            case ["session", "status"]:
                rows = (self.rows[number] for number in list(self.busy))
                return {
                    row["id"]: {"type": "busy"} for row in rows if row["directory"] == query["directory"]
                }, {}
            case ["permission" | "question"] | ["session", _, "todo"]:
                return [], {}
            case ["session", session_id, "message"]:
                return _page(self._transcript(session_id), query, "before", backwards=True)
        return None

    def _get2(self, path, query):
        match path.split("/")[2:]:
            case ["info"]:
                return {"pid": 1, "version": "2.2.5"}, {}
            case ["session"]:
                return {"data": self.rows}, {}
            case ["session", "active"]:
                return {"data": {load.session_id(number): {} for number in list(self.busy)}}, {}
            case ["permission", "request"] | ["form"]:
                return {"data": []}, {}
            case ["session", session_id, "message"]:
                return {"data": self._transcript(session_id)[::-1]}, {}
        return None


def _page(rows, query, cursor, backwards=False):
    start = int(query.get(cursor, "at0")[2:])
    end = start + int(query["limit"])
    page = rows[max(0, len(rows) - end) : len(rows) - start] if backwards else rows[start:end]
    return page, {"X-Next-Cursor": f"at{end}"} if end < len(rows) else {}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        path, _, query = self.path.partition("?")
        if path in WIRES:
            self._head(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
            self.close_connection = True
            self.server.stage.stream(self.connection, WIRES[path])
        elif answer := self.server.stage.get(path, dict(parse_qsl(query))):
            self._json(200, *answer)
        else:
            self._json(404, {}, {})

    def do_POST(self):
        action = self.path.removeprefix("/order/")
        arguments = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if action == "stage":
            self.server.stage.retired.set()
            self.server.stage, answer = Stage(**arguments), None
        else:
            answer = getattr(self.server.stage, action)(**arguments)
        self._json(200, answer, {})

    def _json(self, status, value, headers):
        body = json.dumps(value).encode()
        self._head(status, {"Content-Type": "application/json", "Content-Length": len(body), **headers})
        self.wfile.write(body)

    def _head(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def handle(self):
        with suppress(ConnectionError):
            super().handle()


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    stage = Stage()


if __name__ == "__main__":
    server = Server(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    sys.stdin.read()
