"""A server's address and credentials, from what people paste."""

from __future__ import annotations

import base64
import ipaddress
import re
from collections.abc import Mapping
from contextlib import suppress

import httpx
from attrs import field, frozen

from turnsync.errors import ConnectError

_URL_IN_TEXT = re.compile(r"\b(?:https?|wss?)://\S+", re.IGNORECASE)
# Endpoints and pages of a server, which get pasted in place of its root.
_PAGE = re.compile(
    r"/(?:[\w=-]+/session(?:/ses_\w+)?|(?:global|api|session|event|doc|openapi\.json|chat|ws)(?:/.*)?)$"
)
# An @ beyond the host may end a password that holds one of / ? #. In a parameter's value it is harmless.
_LATE_AT = re.compile(r"://[^/?#]*/[^?#]*@|[?#][^=]*@")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_TEXT = re.compile(r"[\t -~]*")


@frozen
class Credentials:
    username: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(factory=dict, repr=False)

    def basic(self, default_username: str) -> str:
        pair = f"{self.username or default_username}:{self.password or ''}"
        return base64.b64encode(pair.encode()).decode()


@frozen
class Address:
    """`roots` are the http(s) URLs, with no final slash, at which the server may be, likeliest first."""

    roots: tuple[str, ...]
    credentials: Credentials


def parse_address(
    text: str,
    username: str | None = None,
    password: str | None = None,
    token: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> Address:
    url = _parse_url(str(text))
    given = {**httpx.QueryParams(url.fragment), **url.params}
    url_username, url_password = url.username, url.password
    if "auth_token" in given:
        with suppress(ValueError):
            pair = base64.b64decode(given["auth_token"].replace(" ", "+") + "==").decode()
            url_username, _, url_password = pair.partition(":")
    # A secret that was read from a file often brings its line end along.
    credentials = Credentials(
        (username or url_username).strip() or None,
        (password or url_password).rstrip("\r\n") or None,
        _header_value("token", token or given.get("token", "")) or None,
        _headers(headers or {}),
    )
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(url.host, url.host)
    origin = httpx.URL(scheme=url.scheme.replace("ws", "http"), host=host, port=url.port)
    path = url.raw_path.decode().partition("?")[0].rstrip("/")
    shorter = [path[:at] for at in reversed(range(len(path))) if _PAGE.match(path, at)]
    roots = tuple(f"{str(origin).rstrip('/')}{each}" for each in (path, *shorter))
    return Address(roots, credentials)


def is_loopback(url: str) -> bool:
    """Such a server is never behind the environment's proxy."""
    host = httpx.URL(url).host
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _parse_url(text: str) -> httpx.URL:
    found = _URL_IN_TEXT.search(text)
    cut_at_a_space = found and "@" in text[found.end() :].partition("\n")[0]
    text = (found.group() if found else text).strip().strip("\ufeff\u200b<>\"'`“”‘’(),;.")  # noqa: RUF001
    if "://" not in text:
        text = "http://" + re.sub(r"^:?(?=\d+$)", "127.0.0.1:", text.removeprefix("//"))
    # Neither the text nor the parser's complaint is repeated, since they may hold a password.
    with suppress(httpx.InvalidURL, UnicodeError):
        url = httpx.URL(text)
        hidden_password = cut_at_a_space or _LATE_AT.search(text)
        usable = url.scheme in ("http", "https", "ws", "wss") and (url.port or 0) < 2**16
        if usable and re.fullmatch(r"[\w.:-]+", url.host) and not hidden_password:
            return url
    raise ConnectError(
        "That is not a server's URL. It should look like http://127.0.0.1:4096. "
        "If it holds a password with special characters, pass that as password= instead. "
        "An @ in its path is written %40."
    )


def _headers(given: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(given, Mapping) or not all(isinstance(each, str) for each in (*given, *given.values())):
        raise TypeError("headers must map names to values, all of them str.")
    # A bad name is not repeated, since it may be a whole header line.
    if not all(_HEADER_NAME.fullmatch(name.strip()) for name in given):
        raise ValueError("A header's name is empty, or holds a space, a colon or the like.")
    return {name.strip(): _header_value(f"header {name!r}", value) for name, value in given.items()}


def _header_value(what: str, value: str) -> str:
    value = value.strip()
    if not _HEADER_TEXT.fullmatch(value):
        raise ValueError(f"The {what} holds a line break or a character that an HTTP header cannot carry.")
    return value
