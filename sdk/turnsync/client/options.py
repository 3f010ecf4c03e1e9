"""The options of `connect` and `send`, checked before anything is sent."""

import base64
import mimetypes
import os
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import TypedDict, Unpack

import httpx
from attrs import frozen

from turnsync.backends import candidates
from turnsync.backends.address import Address, parse_address
from turnsync.backends.base import Prompt, Settings
from turnsync.models import FilePart, Request
from turnsync.store.core import TRANSCRIPT_BUDGET
from turnsync.store.text import well_formed

Answers = str | Sequence[str | Sequence[str]]
Decision = bool | Answers | None
RequestHandler = Callable[[Request], Decision | Awaitable[Decision]]
HttpClient = httpx.AsyncClient | Callable[[], httpx.AsyncClient]


class ConnectOptions(TypedDict, total=False):
    backend: str | None
    username: str | None
    password: str | None
    token: str | None
    headers: Mapping[str, str] | None
    http_client: HttpClient | None
    directory: str | os.PathLike[str] | None
    recheck_after: float
    turn_timeout: float
    stream_timeout: float | None
    transcript_budget: int
    key_file: str | os.PathLike[str] | None


@frozen
class Config:
    address: Address
    backends: list[str]
    settings: Settings
    http_client: HttpClient | None
    recheck_after: float
    turn_timeout: float
    transcript_budget: int


def configure(url: str, **options: Unpack[ConnectOptions]) -> Config:
    _refuse_unknown(options, ConnectOptions)
    check_text(**{name: options.get(name) for name in ("backend", "username", "password", "token")})
    http_client = options.get("http_client")
    if isinstance(http_client, type) or not (http_client is None or callable(http_client)):
        check_http_client(http_client if isinstance(http_client, type) else type(http_client))
    stream_timeout, key_file = options.get("stream_timeout"), options.get("key_file")
    address = parse_address(
        url, options.get("username"), options.get("password"), options.get("token"), options.get("headers")
    )
    return Config(
        address,
        candidates(options.get("backend")),
        Settings(
            tidy_directory(options.get("directory")),
            None if stream_timeout is None else positive("stream_timeout", stream_timeout),
            Path(key_file).expanduser() if key_file else None,
        ),
        http_client,
        positive("recheck_after", options.get("recheck_after", 2.0)),
        positive("turn_timeout", options.get("turn_timeout", 300.0)),
        int(positive("transcript_budget", options.get("transcript_budget", TRANSCRIPT_BUDGET))),
    )


def _refuse_unknown(options: Mapping[str, object], known: type) -> None:
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(
            f"Unknown option {min(unknown)!r}. The options are: {', '.join(known.__annotations__)}."
        )


def positive(name: str, value: float) -> float:
    if not isinstance(value, int | float) or not value > 0:
        raise ValueError(f"{name} must be a number above 0, not {value!r}.")
    return value


def seconds(name: str, value: float) -> float:
    if not isinstance(value, int | float) or not value >= 0:
        raise ValueError(f"{name} must be a number of seconds, not {value!r}.")
    return value


def check_text(**given: object) -> None:
    for name, value in given.items():
        if not isinstance(value, str | None):
            raise TypeError(f"{name} must be a str, not {type(value).__name__}.")


def check_http_client(kind: type) -> None:
    if not issubclass(kind, httpx.AsyncClient):
        raise TypeError("http_client must be or make an httpx.AsyncClient, for the blocking client too.")


def check_session_id(session_id: object) -> None:
    if not isinstance(session_id, str):
        raise TypeError(f"Pass a session's id, not a {type(session_id).__name__}.")


def check_callable(name: str, function: object) -> None:
    if not callable(function):
        raise TypeError(f"{name} must be callable, not a {type(function).__name__}.")


def check_handler(on_request: RequestHandler | None) -> None:
    if on_request is not None:
        check_callable("on_request", on_request)


def tidy_directory(directory: str | os.PathLike[str] | None) -> str | None:
    """The path is the server's, so it is not resolved here."""
    text = os.fspath(directory).strip() if directory else ""
    return text.rstrip("/\\") or text or None


class WhenBusy(StrEnum):
    """What `send` does while the session is working."""

    QUEUE = "queue"
    STEER = "steer"
    REJECT = "reject"


@frozen
class StallRecovery:
    """Send a prompt again in a fresh session if it has produced nothing `after` this many seconds."""

    after: float
    compacted_only: bool = True

    def __attrs_post_init__(self) -> None:
        positive("after", self.after)


class SendOptions(TypedDict, total=False):
    when_busy: WhenBusy | str
    on_request: RequestHandler | None
    recover: StallRecovery | None
    model: str | None
    agent: str | None
    attachments: Sequence[str | os.PathLike[str] | FilePart]


def compose(text: str, options: SendOptions) -> tuple[Prompt, WhenBusy]:
    _refuse_unknown(options, SendOptions)
    when_busy = options.get("when_busy", WhenBusy.QUEUE)
    if when_busy not in tuple(WhenBusy):
        raise ValueError(f"when_busy must be 'queue', 'steer' or 'reject', not {when_busy!r}.")
    if not isinstance(text, str):
        raise TypeError(f"The prompt must be a str, not {type(text).__name__}.")
    if not isinstance(options.get("recover"), StallRecovery | None):
        raise TypeError("recover must be a turnsync.StallRecovery.")
    check_text(model=options.get("model"), agent=options.get("agent"))
    check_handler(options.get("on_request"))
    given = options.get("attachments") or ()
    files = tuple(map(_attach, [given] if isinstance(given, str | os.PathLike | FilePart) else given))
    if not (text.strip() or files):
        raise ValueError("The prompt is empty. Give it text or an attachment.")
    model, agent, steer = options.get("model"), options.get("agent"), when_busy == WhenBusy.STEER
    prompt = Prompt(new_prompt_id(), well_formed(text), model, agent, files, steer)
    return prompt, WhenBusy(when_busy)


def new_prompt_id() -> str:
    # In opencode's form, time first, since some of its forks order messages by id.
    return f"msg_{time.time_ns() // 10**6 * 4096 % 2**48:012x}{secrets.token_hex(7)}"


def _attach(file: str | os.PathLike[str] | FilePart) -> FilePart:
    if isinstance(file, FilePart):
        return file
    if not isinstance(file, str | os.PathLike):
        raise TypeError(f"An attachment is a path or a turnsync.FilePart, not a {type(file).__name__}.")
    path = Path(file).expanduser()
    mime = mimetypes.guess_type(path.name)[0] or ""
    # Models take pictures and PDFs as they are, and everything else only as plain text.
    if not (mime.startswith("image/") or mime == "application/pdf") or mime.endswith("xml"):
        mime = "text/plain"
    content = base64.b64encode(path.read_bytes()).decode()
    return FilePart(path.name, path.name, mime, f"data:{mime};base64,{content}")
