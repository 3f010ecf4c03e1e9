"""A WebSocket of JSON frames to one server. It needs `websockets`, so import it inside `needs_extra`."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import httpx
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.frames import CloseCode

from turnsync.backends import wire
from turnsync.backends.address import is_loopback
from turnsync.backends.base import FrameTooLarge, Sink, unreadable
from turnsync.backends.http import Http, NoEffect
from turnsync.backends.watchdog import Watchdog
from turnsync.errors import ConnectError, ProtocolError
from turnsync.store.facts import Fact

_OPEN_TIMEOUT = 10.0
_CLOSE_TIMEOUT = 0.2
# The library logs headers and frames, credentials included. This logger is outside the logging tree.
_MUTE = logging.Logger("turnsync.websocket", logging.CRITICAL + 1)


class SocketClosed(ConnectError):
    """`code` is the server's close code, or None if the connection just broke."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class _Connection(ClientConnection):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.watchdog = Watchdog()

    def data_received(self, data: bytes) -> None:
        self.watchdog.heard()
        super().data_received(data)


class _ConnectWithoutRedirects(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        return exc


class Socket:
    def __init__(self, http: Http, connection: _Connection, timeout: float) -> None:
        self._http = http
        self._connection = connection
        self._silent_for = 0.0
        connection.watchdog.start(timeout, lambda: self._give_up(timeout))

    async def send(self, frame: Any) -> None:
        """Raises `SocketClosed`, after which the frame may or may not have arrived."""
        try:
            await self._connection.send(json.dumps(frame, separators=(",", ":")))
        except ConnectionClosed as closed:
            raise self._explain(closed) from None

    async def receive(self) -> Any:
        """The next frame. Raises `SocketClosed`, `FrameTooLarge`, or one of `wire.MALFORMED`."""
        try:
            return wire.parse(await self._connection.recv())
        except ConnectionClosed as closed:
            if closed.sent and closed.sent.code == CloseCode.MESSAGE_TOO_BIG and not closed.rcvd_then_sent:
                raise FrameTooLarge from None
            raise self._explain(closed) from None

    async def read(self, decode: Callable[[Any], Sequence[Fact]], sink: Sink) -> None:
        """Feed `sink` until the socket closes, which always raises. A malformed frame is a gap."""
        while True:
            try:
                facts = decode(await self.receive())
            except wire.MALFORMED as error:
                facts = [unreadable(error)]
            if facts:
                sink(facts)

    @contextmanager
    def expecting_bytes(self, timeout: float) -> Iterator[None]:
        """While an answer is due, total silence shows a dead connection sooner than the heartbeat would."""
        loop = self._connection.loop
        asked_at = loop.time()

        def check() -> None:
            if self._connection.watchdog.heard_at < asked_at:
                self._give_up(timeout)

        timer = loop.call_later(timeout, check)
        try:
            yield
        finally:
            timer.cancel()

    async def close(self) -> None:
        self._connection.watchdog.stop()
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._connection.close(), _CLOSE_TIMEOUT)
        finally:
            self._connection.transport.abort()

    def _give_up(self, silent_for: float) -> None:
        self._silent_for = silent_for
        self._connection.transport.abort()

    def _explain(self, closed: ConnectionClosed) -> SocketClosed:
        root = self._http.root
        if self._silent_for:
            return SocketClosed(f"{root} sent nothing for {self._silent_for:g} s.")
        if closed.rcvd is None:
            return SocketClosed(f"The connection to {root} broke.")
        said = self._http.quote(f"{closed.rcvd.code} {closed.rcvd.reason}".strip())
        return SocketClosed(f"{root} closed the connection ({said}).", closed.rcvd.code)


@asynccontextmanager
async def open_socket(
    http: Http,
    path: str,
    timeout: float,
    params: Mapping[str, Any] | None = None,
    *,
    ping: bool = False,
) -> AsyncIterator[Socket]:
    """`timeout` is the watchdog. With `ping`, our own pings keep a server without heartbeats talking."""
    url = httpx.URL(http.root + path, params=params)
    try:
        connection = await _ConnectWithoutRedirects(
            str(url.copy_with(scheme=url.scheme.replace("http", "ws"))),
            additional_headers=list(http.headers.items()),
            proxy=None if is_loopback(http.root) else True,
            open_timeout=_OPEN_TIMEOUT,
            ping_interval=timeout / 2.5 if ping else None,
            ping_timeout=None,
            max_size=wire.MAX_EVENT_BYTES,
            logger=_MUTE,
            create_connection=_Connection,
        )
    except InvalidStatus as error:
        raise await refusal(http, path, error) from None
    except (OSError, EOFError, ImportError, WebSocketException) as error:
        cause = http.quote(str(error)) or type(error).__name__
        raise NoEffect(
            f"Could not open a WebSocket to {http.root} ({cause}). "
            "Check that the server is running, and that the host, port and scheme are right."
        ) from None
    assert isinstance(connection, _Connection)
    socket = Socket(http, connection, timeout)
    try:
        yield socket
    finally:
        await socket.close()


async def refusal(http: Http, path: str, error: InvalidStatus) -> Exception:
    answer = error.response
    if answer.status_code < 300:
        return ProtocolError(
            f"{http.root}{path} answered with a page, and not with a WebSocket. "
            "Check the URL, and that any proxy before the server passes WebSockets on."
        )
    headers = {
        name: values[0] for name in ("location", "retry-after") if (values := answer.headers.get_all(name))
    }
    response = httpx.Response(answer.status_code, headers=headers, content=bytes(answer.body or b""))
    return await http.refusal("GET", path, response, changes_state=False)
