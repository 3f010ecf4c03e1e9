"""opencode 2.x's stream as facts. Its `durable.seq` has holes with nothing lost, so it is not used."""

from collections.abc import Sequence

from httpx_sse import ServerSentEvent

from turnsync.backends import opencode, wire
from turnsync.backends.base import unknown
from turnsync.backends.opencode2 import values
from turnsync.backends.wire import Json
from turnsync.models import Status
from turnsync.store import facts
from turnsync.store.facts import Delta, Fact

_DELTAS = {"session.text.delta": "text", "session.reasoning.delta": "reasoning"}
_TOOL_STATUS = {"called": "running", "progress": "running", "success": "completed", "failed": "error"}
_REDUNDANT = {"step.streamed", "tool.input.ended", "tool.input.delta", "idle", "status"}
_MOST_REMEMBERED = 1000


class Frames:
    def __init__(self) -> None:
        self.undelivered: dict[str, str] = {}
        """Our own prompts that may still be in an inbox, with their sessions."""
        # Later frames say nothing of what these were: inbox items, compactions and shell commands.
        self._begun: dict[str, Json] = {}

    def decode(self, frame: Json, event: ServerSentEvent) -> Sequence[Fact]:
        kind = frame["type"]
        body = frame.get("data") or {}
        if part_kind := _DELTAS.get(kind):
            session_id, text = wire.name(body["sessionID"]), body["delta"]
            if type(text) is not str:
                raise TypeError("a delta is not a string")
            return (
                Delta(
                    session_id, values.text_id(body["assistantMessageID"], part_kind, body["ordinal"]), text
                ),
            )
        match kind.split("."):
            case ["session", *words] if (news := self._about_session(words, body, frame)) is not None:
                return news
            case ["server", "connected"]:
                return (facts.Greeted(),)
            case ["permission", "asked"]:
                request = values.permission(body)
                return (facts.RequestOpened(request.session_id, request),)
            case ["form", "created"]:
                request = values.form(body["form"])
                return (facts.RequestOpened(request.session_id, request),)
            case ["permission" | "form", "replied" | "cancelled"]:
                request_id = wire.name(body.get("requestID") or body["id"])
                return (
                    facts.RequestClosed(
                        wire.name(body["sessionID"]), request_id, body.get("reply") == "reject"
                    ),
                )
        return (unknown(kind, body),)

    def _about_session(self, words: list[str], body: Json, frame: Json) -> Sequence[Fact] | None:
        if ".".join(words) in _REDUNDANT:
            return ()
        if "sessionID" not in body:
            return None
        session_id, at = wire.name(body["sessionID"]), frame.get("created")
        match words:
            case ["step" | "text" | "reasoning" | "tool", *_]:
                return _about_step(words, session_id, body, at)
            case ["execution", "started" | "succeeded" | "failed" | "interrupted" as phase]:
                return (opencode.execution(phase, body, at),)
            case ["retry", "scheduled"]:
                return (facts.StatusReported(session_id, Status.RETRY, retry=values.retry(body)),)
            case ["created"]:
                row = {**body, "id": session_id, "time": {"created": at, "updated": at}}
                return (opencode.session_info(row, fresh="fork" not in body),)
            case ["renamed"]:
                return (facts.SessionInfo(session_id, title=wire.name(body["title"])),)
            case ["usage", "updated"]:
                tokens, cost = opencode.tokens(body.get("tokens")), wire.number(body.get("cost"))
                return (facts.SessionInfo(session_id, tokens=tokens, cost=cost),)
            case ["deleted"]:
                return (facts.SessionDeleted(session_id),)
            case ["forked" | "moved"]:
                return (facts.Outdated(),)
            case ["revert", "committed"]:
                return (facts.MessageRemoved(session_id, wire.name(body["to"]), and_later=True),)
            case ["synthetic"]:
                return (values.written(session_id, _message_id(frame), "synthetic", body, at),)
            case ["inbox", "enqueued" | "delivered" as phase]:
                return self._about_inbox(phase, session_id, body, at)
            case ["compaction", "started" | "delta" | "ended" | "failed" as phase]:
                return self._about_compaction(phase, session_id, body, frame)
            case ["shell", "started" | "ended" as phase]:
                shell = body["shell"]
                begun = self._recall(
                    wire.name(shell["id"]), frame, first=phase == "started", last=phase == "ended"
                )
                if begun is None:
                    return (facts.Outdated(session_id),)
                return (
                    values.shell(
                        session_id, _message_id(begun), shell, body.get("output"), begun.get("created")
                    ),
                )
        return None

    def _recall(self, key: str, value: Json, *, first: bool, last: bool) -> Json | None:
        if first:
            self._begun[key] = value
            if len(self._begun) > _MOST_REMEMBERED:
                del self._begun[next(iter(self._begun))]
        return self._begun.pop(key, None) if last else self._begun.get(key)

    def _about_inbox(self, phase: str, session_id: str, body: Json, at: object) -> Sequence[Fact]:
        message_id, delivered = wire.name(body["inboxID"]), phase == "delivered"
        enqueued = self._recall(message_id, body, first=not delivered, last=delivered)
        if not delivered:
            return ()
        self.undelivered.pop(message_id, None)
        if enqueued is None:
            return (facts.Outdated(session_id),)
        kind, payload = enqueued["item"]["type"], enqueued["item"]["payload"]
        return (values.written(session_id, message_id, kind, payload, at),) if "text" in payload else ()

    def _about_compaction(self, phase: str, session_id: str, body: Json, frame: Json) -> Sequence[Fact]:
        done = phase in ("ended", "failed")
        begun = self._recall(session_id, frame, first=phase == "started", last=done)
        if begun is None:
            return (facts.Outdated(session_id),) if done else ()
        message_id = wire.text(begun["data"].get("inputID")) or _message_id(begun)
        if phase == "delta":
            return (Delta(session_id, values.text_id(message_id, "text", 0), wire.text(body["text"])),)
        return (values.compaction(session_id, message_id, body, begun.get("created"), done=done),)


def _message_id(frame: Json) -> str:
    """A message that an event makes is named after that event."""
    return "msg_" + wire.name(frame["id"]).removeprefix("evt_")


def _about_step(words: list[str], session_id: str, body: Json, at: object) -> Sequence[Fact] | None:
    message_id = wire.name(body["assistantMessageID"])
    match words:
        case ["step", "started"]:
            opened = values.step(session_id, message_id, body, {"created": body.get("started", at)})
            return (facts.StatusReported(session_id, Status.BUSY), opened)
        case ["step", "ended" | "failed"]:
            return (values.step(session_id, message_id, body, {"completed": at}),)
        case ["text" | "reasoning" as kind, "started" | "ended" as phase]:
            text = body["text"] if phase == "ended" else ""
            part = values.text_part(message_id, kind, body["ordinal"], text, done=phase == "ended")
        case ["tool", "input", "started"]:
            part = values.tool(body, {"status": "streaming"})
        case ["tool", phase] if status := _TOOL_STATUS.get(phase):
            started = wire.moment(at) if phase == "called" else None
            part = values.tool(
                body, {**body, "status": status}, started, None if status == "running" else wire.moment(at)
            )
        case _:
            return None
    return (facts.PartUpdated(session_id, message_id, part),)
