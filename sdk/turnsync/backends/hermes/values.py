"""Hermes Studio's rows and payloads as neutral values."""

from contextlib import suppress
from datetime import datetime
from typing import Any

from attrs import evolve

from turnsync.backends import wire
from turnsync.backends.base import Prompt
from turnsync.backends.wire import Json
from turnsync.models import (
    FilePart,
    Message,
    Part,
    Question,
    Request,
    RequestKind,
    Role,
    TextPart,
    ToolPart,
    ToolState,
)
from turnsync.store.facts import SessionInfo

# The server has no flag for a prompt that no person typed, so the text carries one.
_SYNTHETIC = "[automatic retry] "


def moment(epoch_seconds: object) -> datetime | None:
    return wire.moment((wire.number(epoch_seconds) or 0) * 1000)


def piece(text: object) -> str:
    """Not `wire.text`, which would spoil half an emoji whose other half is still to come."""
    if not isinstance(text, str):
        raise TypeError(f"expected text, not {type(text).__name__}")
    return text


def session_info(row: Json) -> SessionInfo:
    """`parent_session_id` is left out: it names the origin of a fork, which does not work on its behalf."""
    return SessionInfo(
        wire.name(row["id"]),
        title=wire.text(row.get("title")),
        directory=wire.text(row.get("workspace")) or None,
        created_at=moment(row.get("started_at")),
        updated_at=moment(row.get("last_active")),
        cost=wire.number(row.get("actual_cost_usd")) or wire.number(row.get("estimated_cost_usd")),
    )


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return wire.parse(text)
    return None


def _blocks(content: str) -> list[Json]:
    """A prompt that was sent as content blocks is stored as their JSON."""
    blocks = _parsed(content) if content.startswith("[{") else None
    is_blocks = blocks and all(wire.table(each).get("type") in ("text", "image", "file") for each in blocks)
    return list(blocks or ()) if is_blocks else []


def prompt_text(prompt: Prompt) -> str:
    return wire.text(_SYNTHETIC + prompt.text if prompt.continuation else prompt.text)


def run_input(prompt: Prompt) -> str | list[Json]:
    """In a block, text stays text. As a string, "/clear" would be run as a command."""
    text = prompt_text(prompt)
    return [{"type": "text", "text": text}] if text.lstrip("\ufeff").lstrip()[:1] in "/[" else text


def prompt_message(message_id: str, row: Json) -> Message:
    content = wire.text(row.get("display_content") or row.get("content"))
    parts: list[Part] = []
    for at, block in enumerate(_blocks(content) or [{"type": "text", "text": content}]):
        part_id = f"{message_id}.{at}"
        if block["type"] == "text":
            parts.append(TextPart(part_id, wire.text(block.get("text"))))
        else:
            name, mime, path = (wire.text(block.get(key)) for key in ("name", "media_type", "path"))
            parts.append(FilePart(part_id, name, mime, path))
    message = Message(message_id, Role.USER, tuple(parts), created_at=moment(row.get("timestamp")))
    return evolve(message, synthetic=message.text.startswith(_SYNTHETIC))


def running_tool(part_id: str, call_id: object, call: Json, at: datetime | None) -> ToolPart:
    arguments = wire.details(_parsed(wire.text(call.get("arguments"))))
    name = wire.text(call.get("name")) or "tool"
    return ToolPart(part_id, name, ToolState.RUNNING, arguments, started_at=at, call_id=wire.text(call_id))


def finished_tool(tool: ToolPart, output: str, at: datetime | None) -> ToolPart:
    """Neither a failure nor a denial is flagged outside the tool's own output."""
    result = wire.table(_parsed(output))
    error = wire.text(result.get("error")) or None
    if result.get("status") == "blocked":
        state = ToolState.REJECTED
    elif error or wire.count(result.get("exit_code")) or result.get("success") is False:
        state = ToolState.FAILED
    else:
        state = ToolState.COMPLETED
    return evolve(tool, state=state, output=output, error=error, ended_at=at)


def request_id(data: Json) -> str:
    return wire.name(data.get("approval_id") or data["clarify_id"])


def request(session_id: str, data: Json, message_id: str | None, tool: ToolPart | None) -> Request:
    choices, description = wire.texts(data.get("choices")), wire.text(data.get("description"))
    asked = Request(
        request_id(data),
        session_id,
        RequestKind.QUESTION,
        message_id=message_id,
        call_id=tool.call_id if tool else None,
    )
    if "approval_id" not in data:
        question = Question(wire.text(data.get("question")), "", choices, ("",) * len(choices))
        return evolve(asked, questions=(question,))
    return evolve(
        asked,
        kind=RequestKind.PERMISSION,
        action=tool.name if tool else "terminal",
        targets=wire.texts(data.get("command")),
        always=wire.texts(description) if {"always", "session"} & set(choices) else (),
        details={"description": description, "choices": choices},
    )


def approval_choice(request: Request, approved: bool, always: bool) -> str:
    if not approved:
        return "deny"
    lasting = (each for each in ("always", "session") if always and each in request.details["choices"])
    return next(lasting, "once")
