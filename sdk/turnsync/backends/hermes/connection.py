"""One Socket.IO connection. It needs python-socketio, so import it inside `needs_extra`."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from types import SimpleNamespace
from typing import Any

import aiohttp
import httpx
import socketio  # type: ignore[import-untyped]
from socketio import packet

from turnsync.backends import wire
from turnsync.backends.address import is_loopback
from turnsync.backends.base import FrameTooLarge
from turnsync.backends.http import Http, NoEffect
from turnsync.backends.watchdog import Watchdog
from turnsync.errors import AuthError, ConnectError, ProtocolError

_NAMESPACE = "/chat-run"
_CLOSE_TIMEOUT = 1.0
# The library logs whole packets, the token included. This logger is outside the logging tree.
_MUTE = logging.Logger("turnsync.socketio", logging.CRITICAL + 1)


class _Packet(packet.Packet):  # type: ignore[misc]
    """The library would drop a malformed packet. This one becomes an event that holds the error."""

    json = SimpleNamespace(loads=wire.parse, dumps=json.dumps)
    packet_type: int
    data: Any

    def decode(self, encoded_packet: Any) -> Any:
        try:
            attachments = super().decode(encoded_packet)
            if self.packet_type == packet.EVENT:
                wire.name(wire.items(self.data)[0])
            elif self.packet_type not in (packet.CONNECT, packet.DISCONNECT, packet.CONNECT_ERROR):
                raise ValueError(f"unexpected packet type {self.packet_type}")
            return attachments
        except wire.MALFORMED as error:
            self.packet_type, self.namespace, self.id = packet.EVENT, _NAMESPACE, None
            self.data = ["malformed", error]
            return 0


class Connection:
    def __init__(self, http: Http, timeout: float) -> None:
        self._http = http
        self._timeout = timeout
        self._inbox: asyncio.Queue[tuple[str, Any]] = asyncio.Queue()
        self._transport: asyncio.Transport | None = None
        self._handshake: aiohttp.ClientResponse | None = None
        self._watchdog = Watchdog()
        self._failure: Exception | None = None
        self._session = self._http_session()
        self._client = socketio.AsyncClient(
            reconnection=False,
            handle_sigint=False,
            logger=_MUTE,
            engineio_logger=_MUTE,
            serializer=_Packet,
            http_session=self._session,
            websocket_extra_options={
                "max_msg_size": wire.MAX_EVENT_BYTES + 1,
                "headers": dict(http.credentials.headers),
            },
        )
        self._client.on("*", self._put, _NAMESPACE)
        for event in ("connect", "connect_error", "disconnect"):
            self._client.on(event, lambda *data, event=event: self._put(event, *data), _NAMESPACE)

    async def emit(self, event: str, data: wire.Json) -> None:
        if _NAMESPACE not in self._client.namespaces:
            raise NoEffect(f"The connection to {self._http.root} is down.")
        await self._client.emit(event, data, _NAMESPACE)

    async def receive(self) -> tuple[str, Any]:
        """The next event. Raises `ConnectError`, `FrameTooLarge`, or one of `wire.MALFORMED`."""
        event, data = await self._inbox.get()
        if isinstance(data, Exception):
            raise data
        if event == "disconnect":
            raise self._failure or ConnectError(f"The connection to {self._http.root} closed.")
        return event, data

    def _put(self, event: str, data: Any = None, *_: Any) -> None:
        self._inbox.put_nowait((event, data))

    async def _open(self, token: str) -> None:
        root = self._http.root
        try:
            await self._client.connect(
                root,
                auth={"token": token},
                transports=["websocket"],
                namespaces=[_NAMESPACE],
                socketio_path=httpx.URL(root).raw_path.decode().rstrip("/") + "/socket.io",
                wait=False,
            )
        except (socketio.exceptions.ConnectionError, aiohttp.ClientError, OSError, *wire.MALFORMED):
            raise self._failure or NoEffect(
                f"Could not open a Socket.IO connection to {root}. Check that the server is running, "
                "and that any proxy before it passes WebSockets on."
            ) from None
        event, data = await self.receive()
        if event != "connect":
            said = self._http.quote(wire.text(wire.table(data).get("message")))
            if "auth" in said.lower() or "denied" in said.lower():
                raise AuthError(f"{root} refused access ({said}). Check the password or token.")
            raise ProtocolError(f"{root} refused the connection ({said}). Check that it is Hermes Studio.")

    async def _close(self) -> None:
        self._watchdog.stop()
        if self._transport:
            self._transport.abort()
        try:
            if reader := self._client.eio.read_loop_task:
                await asyncio.wait([reader], timeout=_CLOSE_TIMEOUT)
        finally:
            if self._handshake:
                self._handshake.close()
            await self._session.close()

    def _http_session(self) -> aiohttp.ClientSession:
        """The library reports every failure alike, so the causes are picked up underneath it."""
        connection = self

        class WebSocket(aiohttp.ClientWebSocketResponse):
            async def receive(self, timeout: float | None = None) -> Any:
                message = await super().receive(timeout)
                if getattr(message.data, "code", None) == aiohttp.WSCloseCode.MESSAGE_TOO_BIG:
                    connection._failure = FrameTooLarge()
                return message

        async def on_answer(_session: object, _context: object, trace: Any) -> None:
            await self._on_handshake(trace.response)

        tracing = aiohttp.TraceConfig()
        tracing.on_request_redirect.append(on_answer)
        tracing.on_request_end.append(on_answer)
        return aiohttp.ClientSession(
            ws_response_class=WebSocket, trace_configs=[tracing], trust_env=not is_loopback(self._http.root)
        )

    async def _on_handshake(self, answer: aiohttp.ClientResponse) -> None:
        """Raising here is what keeps aiohttp from following a redirect."""
        self._handshake = answer
        if answer.status >= 300:
            headers = [
                each for each in answer.raw_headers if each[0].lower() in (b"location", b"retry-after")
            ]
            refused = httpx.Response(answer.status, headers=headers)
            raise await self._http.refusal("GET", "/socket.io/", refused, changes_state=False)
        if answer.connection and (transport := answer.connection.transport):
            self._watch(transport)

    def _watch(self, transport: asyncio.Transport) -> None:
        protocol: Any = transport.get_protocol()
        deliver = protocol.data_received

        def data_received(data: bytes) -> None:
            self._watchdog.heard()
            deliver(data)

        protocol.data_received = data_received
        transport.set_protocol(protocol)
        self._transport = transport
        silence = ConnectError(f"{self._http.root} sent nothing for {self._timeout:g} s.")
        self._watchdog.start(self._timeout, lambda: self._put("disconnect", silence))


@asynccontextmanager
async def open_connection(http: Http, token: str, timeout: float) -> AsyncIterator[Connection]:
    """`timeout` is the watchdog."""
    connection = Connection(http, timeout)
    try:
        await connection._open(token)
        yield connection
    finally:
        await connection._close()
