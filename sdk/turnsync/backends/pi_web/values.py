"""pi-web's sessions, messages and dialogs as our values.

Frames do not carry a message's stored id, but frames and history both carry its creation time in
milliseconds, so ids are made from that.
"""

import zlib
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from turnsync.backends import wire
from turnsync.backends.wire import Json
from turnsync.models import (
    CompactionPart,
    FilePart,
    Message,
    Outcome,
    Part,
    Question,
    ReasoningPart,
    Request,
    RequestKind,
    Role,
    Status,
    TextPart,
    Tokens,
    ToolPart,
    ToolState,
)
from turnsync.store.facts import MessageUpdated, Running, SessionInfo

DIALOGS = ("confirm", "select", "input", "editor")
_STOPS = {"error": Outcome.FAILED, "aborted": Outcome.ABORTED}
# After an abort during a tool call, the next model call ends as an error with Node's own words for it.
_ABORT_ERROR = "This operation was aborted"
_TOKEN_KEYS = ("input", "output", "cacheRead", "cacheWrite")
_UNTITLED = "New session"
_TITLE_LENGTH = 80


def tokens(value: object) -> Tokens:
    used = wire.table(value)
    new, output, read, written = (wire.count(used.get(key)) for key in _TOKEN_KEYS)
    return Tokens(new, output, cache_read=read, cache_write=written)


def listed_session(row: Json) -> SessionInfo:
    first = wire.text(row.get("firstMessage"))
    # Cut as the server cuts it in a session's state, so that the title does not change between the two.
    preview = first if len(first) <= _TITLE_LENGTH else first[: _TITLE_LENGTH - 1] + "…"
    return SessionInfo(
        wire.name(row["id"]),
        title=wire.text(row.get("name")) or preview or None,
        directory=wire.text(row.get("cwd")) or None,
        created_at=wire.iso_time(row.get("created")),
        updated_at=wire.iso_time(row.get("modified")),
    )


def session_state(state: Json, *, fresh: bool = False) -> SessionInfo:
    title, stats = wire.text(state.get("sessionTitle")), wire.table(state.get("stats"))
    return SessionInfo(
        wire.name(state["sessionId"]),
        title=wire.text(state.get("sessionName")) or (title if title not in ("", _UNTITLED) else None),
        directory=wire.text(state.get("cwd")) or None,
        tokens=tokens(stats.get("tokens")) if stats else None,
        cost=wire.number(stats.get("cost")),
        fresh=fresh,
    )


def running(state: Json) -> Running | None:
    """Where the runtime says idle during a Retry, the run's start time is still set."""
    runtime = state["runtime"]
    started_at = wire.iso_time(runtime.get("startedAt") or state.get("runtimeStartedAt"))
    if not (runtime["isRunning"] or started_at):
        return None
    return Running(None if runtime.get("isRetrying") else Status.BUSY, started_at=started_at)


def step_id(message: Json) -> str:
    return f"assistant-{int(message['timestamp'])}"


def part_id(message_id: str, index: object) -> str:
    return f"{message_id}/{index}"


def _blocks(content: object) -> list[Json]:
    if isinstance(content, list):
        return [wire.table(block) for block in content]
    return [{"type": "text", "text": content}]


def output_of(result: object) -> str:
    return "\n".join(
        filter(None, (wire.text(each.get("text")) for each in _blocks(wire.table(result).get("content"))))
    )


def tool(call_id: str, name: object, arguments: object, state: ToolState, **fields: Any) -> ToolPart:
    return ToolPart(call_id, wire.text(name), state, wire.details(arguments), call_id=call_id, **fields)


def finished_tool(call_id: str, name: object, arguments: object, result: Json) -> ToolPart:
    text, ended_at = output_of(result), wire.moment(result.get("timestamp"))
    if result.get("isError"):
        return tool(call_id, name, arguments, ToolState.FAILED, error=text, ended_at=ended_at)
    cut = bool(wire.table(wire.table(result.get("details")).get("truncation")).get("truncated"))
    return tool(call_id, name, arguments, ToolState.COMPLETED, output=text, truncated=cut, ended_at=ended_at)


def _parts(message_id: str, message: Json, results: Mapping[str, Json]) -> tuple[Part, ...]:
    parts: list[Part] = []
    stop = message.get("stopReason")
    for index, block in enumerate(_blocks(message.get("content"))):
        own_id = part_id(message_id, index)
        match block.get("type"):
            case "text":
                parts.append(TextPart(own_id, wire.text(block.get("text")), truncated=stop == "length"))
            case "thinking":
                parts.append(ReasoningPart(own_id, wire.text(block.get("thinking"))))
            case "image":
                mime = wire.text(block.get("mimeType"))
                parts.append(FilePart(own_id, "", mime, f"data:{mime};base64,{wire.text(block.get('data'))}"))
            case "toolCall":
                call = (wire.text(block.get("id")) or own_id, block.get("name"), block.get("arguments"))
                if call[0] in results:
                    parts.append(finished_tool(*call, results[call[0]]))
                elif started_at := wire.iso_time(block.get("startedAt")):
                    parts.append(tool(*call, ToolState.RUNNING, started_at=started_at))
                else:
                    parts.append(tool(*call, ToolState.INTERRUPTED if stop in _STOPS else ToolState.PENDING))
    return tuple(parts)


def step(session_id: str, message: Json, results: Mapping[str, Json]) -> MessageUpdated:
    """A model's answer with the results of its tool calls. It is open until all of them are in."""
    message_id, usage = step_id(message), wire.table(message.get("usage"))
    parts = _parts(message_id, message, results)
    calls = [part for part in parts if isinstance(part, ToolPart)]
    error = wire.text(message.get("errorMessage")) or "The model reported an error."
    stopped = Outcome.ABORTED if error == _ABORT_ERROR else _STOPS.get(wire.text(message.get("stopReason")))
    value = Message(
        message_id,
        Role.ASSISTANT,
        parts,
        done=all(call.done for call in calls),
        error=error if stopped is Outcome.FAILED else None,
        created_at=wire.moment(message["timestamp"]),
        model="/".join(filter(None, (wire.text(message.get(key)) for key in ("provider", "model")))) or None,
        tokens=tokens(usage),
        cost=wire.number(wire.table(usage.get("cost")).get("total")) or 0.0,
    )
    continues = bool(calls) and not stopped
    return MessageUpdated(session_id, value, None if continues else stopped or Outcome.COMPLETED, continues)


def whole_message(session_id: str, message: Json) -> MessageUpdated | None:
    """A message that is not streamed. None for what is meant only for the model."""
    kind, at = message["role"], wire.moment(message["timestamp"])
    said = output_of(message) or wire.text(message.get("summary") or message.get("command"))
    # Several of these can be made in the same millisecond.
    own_id = f"{kind}-{message['timestamp']}-{zlib.crc32(said.encode()):08x}"
    parts: tuple[Part, ...] = _parts(own_id, message, {})
    match kind:
        case "user":
            value = Message(own_id, Role.USER, parts, created_at=at)
        case "custom" if message.get("display") is not False:
            value = Message(own_id, Role.SYSTEM, parts, synthetic=True, created_at=at)
        case "compactionSummary" | "branchSummary":
            marks = (CompactionPart(own_id),) if kind == "compactionSummary" else ()
            parts = (*marks, TextPart(part_id(own_id, 0), said))
            value = Message(own_id, Role.SYSTEM, parts, summary=True, created_at=at)
        case "bashExecution":
            result = {"content": message.get("output"), "isError": message.get("exitCode") != 0}
            parts = (finished_tool(own_id, "bash", {"command": said}, result),)
            value = Message(own_id, Role.SYSTEM, parts, created_at=at)
        case _:
            return None
    return MessageUpdated(session_id, value)


def stored_messages(session_id: str, rows: list[Any]) -> list[MessageUpdated]:
    """Reads each row's `raw`, since its `text` is a preview that an error replaces."""
    results: dict[str, Json] = {}

    def decode(row: Json) -> MessageUpdated | None:
        message = row["raw"]
        if message["role"] == "toolResult":
            results[message["toolCallId"]] = message
            return None
        if message["role"] != "assistant":
            return whole_message(session_id, message)
        news = step(session_id, message, results)
        # Some providers number their calls afresh in each answer.
        results.clear()
        return news

    return wire.rows(reversed(rows), decode)[::-1]


def dialog(frame: Json, kind: str, payload: Json) -> Request:
    title, message = wire.text(payload.get("title")), wire.text(payload.get("message"))
    details = {"kind": kind} | {
        key: wire.text(payload[key]) for key in ("placeholder", "prefill") if key in payload
    }
    if timeout := wire.number(frame.get("timeout")):
        details["expires_at"] = (datetime.now(UTC) + timedelta(milliseconds=timeout)).isoformat()
    ids = wire.name(frame["id"]), wire.name(frame["sessionId"])
    if kind == "confirm":
        return Request(*ids, RequestKind.PERMISSION, title, wire.texts(message), details=details)
    options = wire.texts(payload.get("options"))
    question = Question(title, options=options, descriptions=("",) * len(options))
    return Request(*ids, RequestKind.QUESTION, questions=(question,), details=details)


def has_expired(request: Request) -> bool:
    expires_at = wire.iso_time(request.details.get("expires_at"))
    return expires_at is not None and expires_at <= datetime.now(UTC)
