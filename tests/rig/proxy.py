"""A fault proxy over real sockets, on its own thread, in front of a loopback HTTP or WebSocket server.

    with FaultProxy(server.url) as proxy:
        client = turnsync.connect(proxy.url, password=server.password)
        lost = proxy.swallow(lambda frame: "execution.succeeded" in frame)
        ...
        assert lost.hits

Controls can be called from any thread, and are in force when they return. Predicates run on the
proxy's thread; one that raises makes `close()` raise. A frame is the text of one SSE frame without
its closing blank line. WebSocket traffic is relayed as bytes: only cuts and outages affect it.
"""

import asyncio
import json
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

from tests.rig.process import wait_for
from tests.rig.wire import Head, chunk, read_body, read_head, split_frames

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: str
    body: bytes = field(repr=False)


@dataclass
class Rule:
    """A fault that applies to what `predicate` accepts, `times` times or without limit."""

    predicate: Callable[[Any], object]
    times: int | None = None
    seconds: float = 0
    hits: list[Any] = field(default_factory=list)

    def wait_hit(self, timeout: float = 30) -> None:
        wait_for(lambda: self.hits, timeout, "the fault to strike")

    def remove(self) -> None:
        self.times = 0

    def takes(self, item: object) -> bool:
        if (self.times is not None and len(self.hits) >= self.times) or not self.predicate(item):
            return False
        self.hits.append(item)
        return True


@dataclass(eq=False)
class _Link:
    """One client connection, and the server connection of its current request."""

    client: asyncio.StreamWriter
    task: asyncio.Task
    silent: bool
    server: asyncio.StreamWriter | None = None
    streaming: bool = False
    held: list[bytes] = field(default_factory=list)

    def send(self, data: bytes) -> None:
        if not self.silent and not self.client.is_closing():
            self.client.write(data)

    def flush(self) -> None:
        self.send(b"".join(self.held))
        self.held.clear()

    def cut(self) -> None:
        self.client.transport.abort()
        self.task.cancel()


class FaultProxy:
    """Serves at `url` from construction until `close()`. `requests` logs every request it read."""

    def __init__(self, upstream: str) -> None:
        address = urlsplit(upstream)
        if address.hostname not in ("127.0.0.1", "localhost", "::1") or not address.port:
            raise ValueError(f"{upstream!r} is not a loopback URL with a port")
        self._upstream = (address.hostname, address.port)
        self.requests: list[Request] = []
        self._links: set[_Link] = set()
        self._errors: list[Exception] = []
        self._rules: dict[str, list[Rule]] = {}
        self._bad_gateway = self._black_hole = self._buffering = self._buffering_headers = False
        self._listener: asyncio.Server | None = None
        # Bound but not listening: it keeps the port ours while connections are refused.
        self._reservation = _bind(0)
        self.port = self._reservation.getsockname()[1]
        self.url = f"{address.scheme}://127.0.0.1:{self.port}"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="fault-proxy", daemon=True)
        self._thread.start()
        self.restore()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._loop.is_closed():
            return
        self.refuse()
        asyncio.run_coroutine_threadsafe(_finish_other_tasks(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._reservation.close()
        if self._errors:
            raise self._errors[0]

    def count(self, method: str | None = None, path: str = "") -> int:
        """How many requests had that method, and a path that ends in `path`."""
        return sum(method in (None, each.method) and each.path.endswith(path) for each in self.requests)

    @property
    def streams(self) -> int:
        """How many event streams are open."""
        return self._call(lambda: len(self._streams()))

    def cut(self, streams_only: bool = False) -> None:
        """Drop the open connections, or only the event streams. New ones work."""
        self._call(lambda: self._cut(lambda link: link.streaming or not streams_only))

    def refuse(self) -> None:
        """An outage: drop the open connections, and refuse new ones."""

        def stop_listening() -> None:
            if self._listener:
                self._listener.close()
                self._listener = None

        self._call(stop_listening)
        self.cut()

    def bad_gateway(self) -> None:
        """Drop the open connections, and answer every request with 502."""
        self._bad_gateway = True
        self.cut()

    def black_hole(self) -> None:
        """Open and new connections stay up, and nothing passes either way."""

        def silence() -> None:
            self._black_hole = True
            for link in self._links:
                link.silent = True

        self._call(silence)

    def buffer(self, headers: bool = False) -> None:
        """Hold back the frames of event streams, or their headers too, until `restore()`. REST works."""
        self._buffering, self._buffering_headers = True, headers

    def delay(
        self, seconds: float, when: Callable[[Request], object] = bool, times: int | None = None
    ) -> Rule:
        """Hold replies after the server has given them, so that they arrive stale."""
        return self._add("delay", Rule(when, times, seconds))

    def swallow(self, when: Callable[[str], object], times: int | None = None) -> Rule:
        """Drop the SSE frames that `when` accepts."""
        return self._add("swallow", Rule(when, times))

    def lose_reply(self, when: Callable[[Request], object], times: int | None = 1) -> Rule:
        """Forward the next matching request, and cut when the server replies to it."""
        return self._add("lose_reply", Rule(when, times))

    def lose_request(self, when: Callable[[Request], object], times: int | None = 1) -> Rule:
        """Cut on the next matching request. The server never sees it."""
        return self._add("lose_request", Rule(when, times))

    def inject(self, frame: dict[str, Any] | str | bytes) -> None:
        """Send a dict as a JSON frame, a string as a frame's text, or bytes as they are, on every stream."""
        text = f"data: {json.dumps(frame)}" if isinstance(frame, dict) else frame
        data = f"{text}\n\n".encode() if isinstance(text, str) else text
        if not self._call(lambda: [self._emit(link, data) for link in self._streams()]):
            raise RuntimeError("no event stream is open to inject into")

    def restore(self, cut_silent: bool = True) -> None:
        """End every fault. With `cut_silent=False`, black-holed connections stay open and dead."""

        async def heal() -> None:
            self._rules.clear()
            self._bad_gateway = self._black_hole = self._buffering = False
            self._cut(lambda link: link.silent and cut_silent)
            for link in self._links:
                link.flush()
            if not self._listener:
                self._listener = await asyncio.start_server(self._serve, sock=_bind(self.port), backlog=512)

        asyncio.run_coroutine_threadsafe(heal(), self._loop).result()

    def _call(self, action: Callable[[], T]) -> T:
        async def run() -> T:
            return action()

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result()

    def _add(self, fault: str, rule: Rule) -> Rule:
        self._call(lambda: self._rules.setdefault(fault, []).append(rule))
        return rule

    def _strikes(self, fault: str, item: object) -> Rule | None:
        return next((rule for rule in self._rules.get(fault, ()) if rule.takes(item)), None)

    def _streams(self) -> list[_Link]:
        return [link for link in self._links if link.streaming and not link.silent]

    def _cut(self, when: Callable[[_Link], bool]) -> None:
        for link in list(filter(when, self._links)):
            self._links.discard(link)
            link.cut()

    def _emit(self, link: _Link, data: bytes) -> None:
        link.held.append(chunk(data))
        if not self._buffering:
            link.flush()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link = _Link(writer, asyncio.current_task(), silent=self._black_hole)
        self._links.add(link)
        try:
            while self._listener and await self._exchange(link, reader):
                pass
            while link.silent and await reader.read(65536):  # a black hole hides the server's close too
                pass
        except (OSError, EOFError, asyncio.CancelledError):
            pass
        except Exception as error:
            self._errors.append(error)
        finally:
            self._links.discard(link)
            writer.close()

    async def _exchange(self, link: _Link, client: asyncio.StreamReader) -> bool:
        """Serve one request. Returns whether the connection can take another."""
        head = await read_head(client)
        method, target, _ = head.start
        path, _, query = target.partition("?")
        request = Request(method, path, query, b"".join([data async for data in read_body(client, head)]))
        self.requests.append(request)
        if link.silent or self._strikes("lose_request", request):
            return False
        if self._bad_gateway:
            link.send(_BAD_GATEWAY)
            return False
        try:
            server, link.server = await asyncio.open_connection(*self._upstream)
            link.server.write(head.with_length(len(request.body)).encode() + request.body)
            reply = await read_head(server)
            if self._strikes("lose_reply", request):
                return False
            if rule := self._strikes("delay", request):
                await asyncio.sleep(rule.seconds)
            return await self._relay(link, request, reply, client, server) and not head.closes
        except (OSError, EOFError):
            return False
        finally:
            link.streaming = False
            if link.server:
                link.server.close()

    async def _relay(
        self,
        link: _Link,
        request: Request,
        reply: Head,
        client: asyncio.StreamReader,
        server: asyncio.StreamReader,
    ) -> bool:
        status = reply.start[1]
        if status == "101":
            link.send(reply.encode())
            await _race(_pipe(link, client, link.server), _pipe(link, server, link.client))
            return False
        if request.method == "HEAD" or status in ("204", "304"):
            link.send(reply.encode())
        elif reply.get("content-type").startswith("text/event-stream"):
            link.streaming = True
            link.held.append(reply.chunked().encode())
            if not (self._buffering and self._buffering_headers):
                link.flush()
            await _race(self._relay_frames(link, reply, server), client.read(1))
            return False
        else:
            link.send(reply.chunked().encode())
            async for data in read_body(server, reply, until_close=True):
                link.send(chunk(data))
                await link.client.drain()
            link.send(chunk(b""))
        return not reply.closes

    async def _relay_frames(self, link: _Link, reply: Head, server: asyncio.StreamReader) -> None:
        async for frames in split_frames(read_body(server, reply, until_close=True)):
            if self._rules.get("swallow") and not link.silent:
                frames = [
                    frame
                    for frame in frames
                    if not self._strikes("swallow", frame.decode(errors="replace").rstrip("\r\n"))
                ]
            if frames:
                self._emit(link, b"".join(frames))
                await link.client.drain()
        link.flush()
        link.send(chunk(b""))


_BAD_GATEWAY = (
    b"HTTP/1.1 502 Bad Gateway\r\nContent-Type: text/html\r\nContent-Length: 20\r\nConnection: close\r\n\r\n"
    b"<h1>Bad Gateway</h1>"
)


def _bind(port: int) -> socket.socket:
    bound = socket.socket()
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    bound.bind(("127.0.0.1", port))
    return bound


async def _pipe(link: _Link, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    while data := await source.read(65536):
        if not link.silent:
            sink.write(data)
            await sink.drain()


async def _race(*coroutines: Any) -> None:
    """Run until the first one ends, and raise what it raised."""
    tasks = [asyncio.ensure_future(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _finish_other_tasks() -> None:
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
