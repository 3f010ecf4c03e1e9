"""Requests to the Gateway. They travel on the stream's socket, and their answers come between its events."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import TYPE_CHECKING, Any

from turnsync.backends import wire
from turnsync.backends.http import Http, NoEffect, Refused
from turnsync.backends.wire import Json
from turnsync.errors import ConnectError

if TYPE_CHECKING:
    from turnsync.backends.websocket import Socket

_RECONNECT_WAIT = 2.0
_FIRST_BYTE_TIMEOUT = 15.0
_ANSWER_TIMEOUT = 60.0


class Denied(Refused):
    """`reason` is the Gateway's own code for it."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message, 400)
        self.reason = reason


def request(request_id: str, method: str, params: Json) -> Json:
    said = {name: value for name, value in params.items() if value is not None}
    return {"type": "req", "id": request_id, "method": method, "params": said}


def failure(http: Http, method: str, error: Json, *, changes_state: bool) -> Exception:
    message = f"{http.root} refused {method}: {http.quote(wire.text(error.get('message')))}"
    if error.get("code") == "UNAVAILABLE" and (error.get("retryable") or not changes_state):
        return NoEffect(message, retry_after=wire.count(error.get("retryAfterMs")) / 1000)
    details = wire.table(error.get("details"))
    return Denied(message, wire.text(details.get("code") or details.get("reason") or error.get("code")))


class Calls:
    def __init__(self, http: Http) -> None:
        self._http = http
        self._socket: Socket | None = None
        self._connected = asyncio.Event()
        self._ids = count(1)
        self._waiting: dict[str, asyncio.Future[Json | None]] = {}

    @contextmanager
    def over(self, socket: "Socket") -> Iterator[None]:
        self._socket = socket
        self._connected.set()
        try:
            yield
        finally:
            self._socket = None
            self._connected.clear()
            for request_id in list(self._waiting):
                self.settle(request_id, None)

    def settle(self, request_id: str, answer: Json | None) -> None:
        if (future := self._waiting.get(request_id)) and not future.done():
            future.set_result(answer)

    async def ask(self, method: str, **params: Any) -> Any:
        """A request that changes nothing."""
        return await self._call(method, params, changes_state=False)

    async def order(self, method: str, **params: Any) -> Any:
        return await self._call(method, params, changes_state=True)

    async def _call(self, method: str, params: Json, *, changes_state: bool) -> Any:
        with suppress(TimeoutError):
            async with asyncio.timeout(_RECONNECT_WAIT):
                await self._connected.wait()
        if (socket := self._socket) is None:
            raise NoEffect(f"There is no connection to {self._http.root}. Check that the Gateway is running.")
        request_id, answer = str(next(self._ids)), None
        future = self._waiting[request_id] = asyncio.get_running_loop().create_future()
        try:
            with suppress(TimeoutError, ConnectError), socket.expecting_bytes(_FIRST_BYTE_TIMEOUT):
                async with asyncio.timeout(_ANSWER_TIMEOUT):
                    await socket.send(request(request_id, method, params))
                    answer = await future
        finally:
            del self._waiting[request_id]
        if answer is None:
            kind = ConnectError if changes_state else NoEffect
            raise kind(f"{self._http.root} gave no answer to {method}. Check that the Gateway is running.")
        if not answer["ok"]:
            raise failure(self._http, method, answer["error"], changes_state=changes_state)
        return answer.get("payload")
