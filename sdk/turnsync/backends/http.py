"""HTTP to one server: credentials, limits, and errors that name their cause and cure."""

import json
import ssl
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote, quote_plus

import httpx

from turnsync.backends import wire
from turnsync.backends.address import Credentials, is_loopback
from turnsync.errors import AuthError, ConnectError, ProtocolError, SessionNotFound, TurnsyncError

_CONNECT_TIMEOUT = 5.0
_READ_TIMEOUT = 10.0
_COMMAND_TIMEOUT = 30.0
_MAX_BODY_BYTES = 16 * wire.MAX_EVENT_BYTES
_LONGEST_ID = 2000
_LONGEST_RETRY_AFTER = 3600.0
_NEVER_LEFT = (httpx.ConnectTimeout, httpx.PoolTimeout)


class NoEffect(ConnectError):
    """The request failed, and certainly changed nothing on the server."""


class Refused(TurnsyncError):
    """The server understood the request and said no."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def segment(identifier: str) -> str:
    """An id as one path segment."""
    if not identifier.strip(".") or len(identifier) > _LONGEST_ID or wire.text(identifier) != identifier:
        raise SessionNotFound(f"{identifier[:80]!r} is not an id. Take one from client.sessions.")
    return quote(identifier, safe="")


def own_client(root: str) -> httpx.AsyncClient:
    secure = root.startswith("https:")
    # Loading the certificate store takes longer than a whole local connect.
    verify = secure or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return httpx.AsyncClient(verify=verify, trust_env=secure or not is_loopback(root))


class Http:
    def __init__(self, client: httpx.AsyncClient, root: str, credentials: Credentials) -> None:
        self.client = client
        self.root = root
        self.credentials = credentials
        self.authorization: str | None = None
        """The Authorization header, unless the user gave their own."""

    @property
    def headers(self) -> httpx.Headers:
        headers = httpx.Headers({"Authorization": self.authorization} if self.authorization else {})
        headers.update(self.credentials.headers)
        return headers

    async def get(self, path: str, params: Mapping[str, Any] | None = None) -> Any:
        return (await self.exchange("GET", path, params=params))[0]

    async def post(self, path: str, body: Any = None, params: Mapping[str, Any] | None = None) -> Any:
        return (await self.exchange("POST", path, params=params, body=body))[0]

    async def delete(self, path: str, params: Mapping[str, Any] | None = None) -> Any:
        return (await self.exchange("DELETE", path, params=params))[0]

    async def probe(self, path: str) -> wire.Json:
        """The JSON object at a path that only some servers have; empty if this one does not."""
        with suppress(ProtocolError, Refused):
            return wire.table(await self.get(path))
        return {}

    async def exchange(
        self,
        method: str,
        path: str,
        *,
        params: Mapping[str, Any] | None = None,
        body: Any = None,
        changes_state: bool | None = None,
    ) -> tuple[Any, httpx.Headers]:
        """The answer's JSON (None if it is empty) and headers."""
        async with self.open(method, path, params=params, body=body, changes_state=changes_state) as response:
            content = await _read(response, _MAX_BODY_BYTES)
        if len(content) > _MAX_BODY_BYTES:
            raise ProtocolError(f"The answer to {self._name(method, path)} is over {_MAX_BODY_BYTES} bytes.")
        try:
            return (wire.parse(content) if content else None), response.headers
        except (ValueError, RecursionError):
            raise self.wrong_kind(method, path, response, "JSON") from None

    def wrong_kind(self, method: str, path: str, response: httpx.Response, wanted: str) -> ProtocolError:
        kind = response.headers.get("content-type", "")
        got = "an HTML page" if "html" in kind else f"something else ({self.quote(kind) or 'no type'})"
        return ProtocolError(
            f"{self._name(method, path)} should answer with {wanted}, but sent {got}. "
            "Check that the URL is the agent server's own, and that no login page stands in front of it."
        )

    @asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        *,
        params: Mapping[str, Any] | None = None,
        body: Any = None,
        headers: Mapping[str, str] | None = None,
        read_timeout: float | None = None,
        changes_state: bool | None = None,
    ) -> AsyncIterator[httpx.Response]:
        """A successful response whose body is still to be read. Redirects are never followed."""
        changes_state = method != "GET" if changes_state is None else changes_state
        read_timeout = read_timeout or (_COMMAND_TIMEOUT if changes_state else _READ_TIMEOUT)
        sent = self.headers
        sent.update({"Accept": "application/json", **(headers or {})})
        try:
            request = self.client.build_request(
                method,
                self.root + path,
                params={key: value for key, value in (params or {}).items() if value is not None} or None,
                json=body,
                headers=sent,
                timeout=httpx.Timeout(read_timeout, connect=_CONNECT_TIMEOUT),
            )
        except (httpx.InvalidURL, UnicodeError):
            why = "it is too long, or holds half of a character"
            raise Refused(f"A request to {self.root} was not sent, since {why}.", 400) from None
        try:
            async with aclosing(
                await self.client.send(request, stream=True, follow_redirects=False)
            ) as response:
                if not response.is_success:
                    raise await self.refusal(method, path, response, changes_state)
                yield response
        except Exception as error:
            if not _is_from_transport(error):
                raise
            kind = ConnectError if changes_state and not _never_left(error) else NoEffect
            cause = (
                "no answer in time" if isinstance(error, httpx.TimeoutException) else self.quote(str(error))
            )
            raise kind(
                f"Could not reach {self.root} ({cause or type(error).__name__}). "
                "Check that the server is running, and that the host, port and scheme are right."
            ) from error

    async def refusal(
        self, method: str, path: str, response: httpx.Response, changes_state: bool
    ) -> Exception:
        status = response.status_code
        if status in (401, 403):
            cure = (
                "Check the password or token."
                if "Authorization" in self.headers
                else "It needs a password or token."
            )
            challenge = response.headers.get("www-authenticate", "")
            return AuthError(f"{self.root} refused access (HTTP {status}). {cure}", challenge=challenge)
        if response.is_redirect:
            target = self.quote(response.headers.get("location", "").partition("?")[0])
            return ConnectError(
                f"{self._name(method, path)} redirects to {target}. Connect to the final URL."
            )
        message = f"{self._name(method, path)} answered HTTP {status}"
        with suppress(*wire.MALFORMED):
            answer = wire.parse(await _read(response, 2**16))
            places = (answer, *(wire.table(answer.get(key)) for key in ("data", "status")))
            said = next(filter(None, (place.get("message") for place in places)), None)
            message += f": {self.quote(str(said or answer.get('error') or answer['detail']))}"
        if status >= 500 or status in (408, 429):
            kind = ConnectError if changes_state and status != 429 else NoEffect
            pause = min(_retry_after(response), _LONGEST_RETRY_AFTER)
            return kind(f"{message}. Check the server and any proxy before it.", retry_after=pause)
        return Refused(message, status)

    def _name(self, method: str, path: str) -> str:
        return f"{method} {self.root}{path}"

    def quote(self, text: str) -> str:
        """Someone else's words, fit for an error: one line, without our secrets even if they echo them."""
        given = self.credentials
        secrets = [given.password, given.token, *given.headers.values(), self.authorization]
        forms = {form for secret in filter(None, secrets) for form in _spellings(secret) if len(form) > 3}
        # Longest first, since one secret can be a part of another.
        for form in sorted(forms, key=len, reverse=True):
            text = text.replace(form, "***")
        return wire.printable(text)


def _spellings(secret: str) -> Iterator[str]:
    for piece in (secret, secret.rpartition(" ")[2]):
        raw = piece.encode(errors="replace")
        yield from (piece, quote(raw), quote(raw, safe=""), quote_plus(raw), repr(piece)[1:-1])
        yield from (json.dumps(piece, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False))


def _is_from_transport(error: Exception) -> bool:
    # httpx-aiohttp lets aiohttp's own errors through when the answer is not valid HTTP.
    return isinstance(error, httpx.HTTPError | OSError) or type(error).__module__.startswith("aiohttp.")


def _never_left(error: Exception) -> bool:
    # Some transports also report a connection that broke after the request as a ConnectError.
    cause: BaseException | None = error
    while cause and not isinstance(cause, ConnectionRefusedError):
        cause = (
            cause.exceptions[0] if isinstance(cause, ExceptionGroup) else cause.__cause__ or cause.__context__
        )
    return cause is not None or isinstance(error, _NEVER_LEFT)


async def _read(response: httpx.Response, limit: int) -> bytearray:
    content = bytearray()
    async for chunk in response.aiter_bytes():
        content += chunk
        if len(content) > limit:
            break
    return content


def _retry_after(response: httpx.Response) -> float:
    value = response.headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0.0, wire.number(float(value)) or 0.0)
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0.0
