"""opencode 1.x's stream, with amicode's additions, as facts."""

from collections.abc import Sequence

from httpx_sse import ServerSentEvent

from turnsync.backends import opencode, wire
from turnsync.backends.base import unknown
from turnsync.backends.opencode1 import values
from turnsync.backends.opencode1.cursor import Cursor, Step
from turnsync.backends.wire import Json
from turnsync.models import ToolPart, ToolState
from turnsync.store import facts
from turnsync.store.facts import Delta, Fact, Gap

_REDUNDANT = {"session.idle", "session.diff", "session.compacted", "server.heartbeat"}


class Frames:
    def __init__(self) -> None:
        self.cursor = Cursor()
        self.greetings = 0
        self._last_id = ""

    def decode(self, frame: Json, event: ServerSentEvent) -> Sequence[Fact]:
        payload = frame.get("payload", frame)
        kind = payload["type"]
        body = payload.get("properties") or payload.get("data") or {}
        if kind == "message.part.delta":
            session_id, part_id, text = body["sessionID"], body["partID"], body["delta"]
            if not (type(session_id) is type(part_id) is type(text) is str):
                raise TypeError("a delta's fields are not all strings")
            news: Sequence[Fact] = (
                (Delta(wire.name(session_id), part_id, text),) if body.get("field", "text") == "text" else ()
            )
        elif kind == "sync":
            return ()
        elif kind == "amicode.sync.gap":
            return (Gap("the server reported a gap"),)
        elif kind == "server.cursor.unservable":
            self.cursor.reset()
            return ()
        elif kind == "server.connected":
            self.greetings += 1
            resumed = event.id == self.cursor.value
            self._last_id = event.id
            self.cursor.reset(event.id)
            return (facts.Greeted(resumed),)
        else:
            news = _translate(wire.name(kind), body, payload)
        return self._in_sequence(event.id, kind, news) if event.id else news

    def _in_sequence(self, frame_id: str, kind: str, news: Sequence[Fact]) -> Sequence[Fact]:
        # httpx-sse hands out the very same string again for a frame that has no id of its own.
        if frame_id is self._last_id:
            return news
        self._last_id = frame_id
        step = self.cursor.advance(frame_id, control=kind == "server.heartbeat")
        if step is Step.JUMP:
            return (Gap("the stream's cursor skipped frames"), *news)
        return news if step is Step.NEXT else ()


def _translate(kind: str, body: Json, payload: Json) -> Sequence[Fact]:
    match kind.split("."):
        case ["message", "part", "updated"]:
            return _part(body["part"])
        case ["message", "updated"]:
            return (values.message(body["info"]),)
        case ["session", "status"]:
            status, retry = values.status(body["status"])
            seq = wire.number(body.get("seq"))
            return (facts.StatusReported(_session(body), status, None if seq is None else int(seq), retry),)
        case ["session", "created" | "updated" as change]:
            return (opencode.session_info(body["info"], fresh=change == "created"),)
        case ["session", "deleted"]:
            return (facts.SessionDeleted(wire.name(body.get("sessionID") or body["info"]["id"])),)
        case ["session", "error"] if body.get("sessionID"):
            return (facts.ErrorReported(_session(body), values.failure(body.get("error"))),)
        case ["session", "execution", "started" | "succeeded" | "failed" | "interrupted" as phase]:
            return (opencode.execution(phase, body, payload.get("created")),)
        case ["permission" | "question", "asked" | "updated"]:
            request = values.request(body)
            return (facts.RequestOpened(request.session_id, request),)
        case ["permission" | "question", "replied" | "rejected" as change]:
            rejected = change == "rejected" or (body.get("reply") or body.get("response")) == "reject"
            request_id = wire.name(body.get("requestID") or body["permissionID"])
            return (facts.RequestClosed(_session(body), request_id, rejected),)
        case ["message", "removed"]:
            return (facts.MessageRemoved(_session(body), wire.name(body["messageID"])),)
        case ["message", "part", "removed"]:
            return (
                facts.PartRemoved(_session(body), wire.name(body["messageID"]), wire.name(body["partID"])),
            )
        case ["todo", "updated"]:
            return (facts.TodosUpdated(_session(body), values.todos(body["todos"])),)
        case ["server", "instance", "disposed"]:
            return (facts.ScopeDisposed(wire.name(body["directory"])),)
        case ["global", "disposed"]:
            return (facts.ScopeDisposed(),)
    return () if kind in _REDUNDANT else (unknown(kind, body),)


def _session(body: Json) -> str:
    return wire.name(body["sessionID"])


def _part(value: Json) -> Sequence[Fact]:
    part = values.part(value)
    if part is None:
        return ()
    # A fork copies tools that were running, but a call is pending only while the model is writing it.
    live = isinstance(part, ToolPart) and part.state is ToolState.PENDING
    return (facts.PartUpdated(_session(value), wire.name(value["messageID"]), part, live),)
