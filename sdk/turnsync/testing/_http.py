"""A small threaded HTTP/1.1 server whose connections can be cut at any moment."""

import json
import selectors
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qsl

import attrs

from ._base import Monitor, encode


@attrs.frozen
class HttpRequest:
    """A request that the server received. `path` is as sent; header names are lower case."""

    method: str
    path: str
    query: Mapping[str, str]
    headers: Mapping[str, str] = attrs.field(repr=False)
    body: bytes = attrs.field(repr=False)

    @property
    def json(self) -> Any:
        """The decoded body, or `None` if there was none."""
        return json.loads(self.body) if self.body else None

    def matches(self, route: str) -> bool:
        """Whether it fits a route such as `"/session/status"` or `"POST /session/*/abort"`."""
        method, _, path = route.rpartition(" ")
        return method in ("", self.method) and fnmatchcase(self.path, path)


@attrs.frozen
class Response:
    status: int = 200
    body: bytes = b""
    headers: Mapping[str, str] = attrs.Factory(dict)
    # Takes over the socket once the headers are out, and returns when the stream has ended.
    stream: Callable[[socket.socket], None] | None = None


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(status, encode(value), {"Content-Type": "application/json", **(headers or {})})


def cut(connection: socket.socket) -> None:
    """End a connection and wake whichever thread is blocked on it; that thread closes it."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class Listener:
    """Serves each connection on a thread. When `respond` returns `None`, it hangs up instead."""

    def __init__(self, monitor: Monitor, port: int, respond: Callable[[HttpRequest], Response | None]):
        self.respond = respond
        self.connections: set[socket.socket] = set()
        self._monitor = monitor
        self._socket = socket.create_server(("127.0.0.1", port), backlog=512)
        self._socket.setblocking(False)
        self._stop_signal, self._stop = socket.socketpair()
        self.port: int = self._socket.getsockname()[1]
        monitor.spawn("accept", self._accept)

    def close(self) -> None:
        self._stop.close()
        for connection in self.connections:
            cut(connection)

    def _accept(self) -> None:
        with self._socket, self._stop_signal, selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            selector.register(self._stop_signal, selectors.EVENT_READ)
            while True:
                selector.select()
                with self._monitor, suppress(BlockingIOError, ConnectionError):
                    if self._monitor.closed:
                        return
                    connection, address = self._socket.accept()
                    self.connections.add(connection)
                    self._monitor.spawn("connection", partial(self._serve, connection, address))

    def _serve(self, connection: socket.socket, address: Any) -> None:
        try:
            with suppress(OSError):
                connection.setblocking(True)
                _Handler(connection, address, self)  # type: ignore[arg-type]
        finally:
            with self._monitor:
                self.connections.discard(connection)
                connection.close()
                self._monitor.notify_all()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Listener  # type: ignore[assignment]

    def _handle(self) -> None:
        length = self.headers.get("Content-Length", "0")
        if not length.isdecimal() or "Transfer-Encoding" in self.headers:
            self.send_error(411, "The scripted server needs a Content-Length")
            return
        path, _, query = self.path.partition("?")
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(length))
        response = self.server.respond(HttpRequest(self.command, path, dict(parse_qsl(query)), headers, body))
        if response is None:
            self.close_connection = True
            return
        self.send_response_only(response.status)
        for name, value in response.headers.items():
            self.send_header(name, value)
        if response.stream:
            self.send_header("Transfer-Encoding", "chunked")
            # Or a client would reuse the socket after a clean end, just as it closes.
            self.send_header("Connection", "close")
        elif response.status != 204:
            self.send_header("Content-Length", str(len(response.body)))
        self.end_headers()
        if response.stream:
            response.stream(self.connection)
        elif response.body and self.command != "HEAD":
            self.wfile.write(response.body)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = _handle

    def log_message(self, format: str, *args: Any) -> None:
        """Keep the test's output clean: `ScriptedServer.requests` is the log."""
