"""opencode 2.x's JSON values."""

from collections import Counter
from datetime import datetime
from typing import Any

from attrs import evolve

from turnsync.backends import opencode, wire
from turnsync.backends.wire import Json
from turnsync.models import (
    CompactionPart,
    FilePart,
    Message,
    Outcome,
    Part,
    ReasoningPart,
    Request,
    RequestKind,
    Retry,
    Role,
    TextPart,
    ToolPart,
    ToolState,
)
from turnsync.store.facts import MessageUpdated

_TOOL_STATES = {"streaming": ToolState.PENDING, "completed": ToolState.COMPLETED, "error": ToolState.FAILED}
_REJECTIONS = ("The user declined", "The user dismissed")
_SHELL_STATES = {"running": ToolState.RUNNING, "exited": ToolState.COMPLETED}


def text_id(message_id: str, kind: str, ordinal: int) -> str:
    """Text and reasoning have no ids of their own."""
    return f"{message_id}:{kind}:{ordinal}"


def text_part(message_id: str, kind: str, ordinal: int, text: object, *, done: bool) -> Part:
    if not isinstance(text, str):
        raise TypeError("a part's text is not a string")
    return (TextPart if kind == "text" else ReasoningPart)(text_id(message_id, kind, ordinal), text, done)


def retry(value: Json) -> Retry:
    reason = opencode.error_text(value.get("error"))
    return Retry(wire.count(value.get("attempt")), reason, wire.moment(value.get("at")))


def tool(call: Json, state: Json, started: datetime | None = None, ended: datetime | None = None) -> ToolPart:
    details, error = wire.table(state.get("metadata")), wire.table(state.get("error"))
    problem = opencode.error_text(error) if error else ""
    progress = _TOOL_STATES.get(wire.name(state["status"]), ToolState.RUNNING)
    if error.get("type") == "permission.rejected" or problem.startswith(_REJECTIONS):
        progress = ToolState.REJECTED
    elif error.get("type") == "aborted":
        progress = ToolState.INTERRUPTED
    call_id = wire.name(call["id"])
    return ToolPart(
        call_id,
        wire.text(call.get("name")),
        progress,
        wire.details(state.get("input")),
        "\n".join(wire.texts([each.get("text") for each in state.get("content") or ()])),
        problem or None,
        started_at=started,
        ended_at=ended,
        child_session_id=wire.text(details.get("sessionID")) or None,
        truncated=details.get("truncated") is True,
        call_id=call_id,
    )


def step(
    session_id: str, message_id: str, value: Json, times: Json, parts: tuple[Part, ...] = ()
) -> MessageUpdated:
    error, finish, model = value.get("error"), value.get("finish"), wire.table(value.get("model"))
    message = Message(
        message_id,
        Role.ASSISTANT,
        parts,
        "completed" in times,
        opencode.error_text(error) if error else None,
        created_at=wire.moment(times.get("created")),
        completed_at=wire.moment(times.get("completed")),
        model="/".join(wire.texts([model.get("providerID"), model.get("id")])) or None,
        agent=wire.text(value.get("agent")) or None,
        tokens=opencode.tokens(value.get("tokens")),
        cost=wire.number(value.get("cost")) or 0.0,
    )
    news = MessageUpdated(session_id, message, retry=retry(value["retry"]) if value.get("retry") else None)
    if not message.done:
        return news
    if wire.table(error).get("type") == "aborted" or not (error or finish):
        # A stop is on record in the idle marker. Without one, the step was cut off.
        news.outcome = Outcome.INTERRUPTED
    elif error:
        news.outcome, news.continues = Outcome.FAILED, news.retry is not None
    elif finish in ("tool-calls", "unknown"):
        news.continues = True
    else:
        news.outcome = Outcome.COMPLETED
    return news


def written(session_id: str, message_id: str, kind: str, value: Json, created: object) -> MessageUpdated:
    """A message that arrives whole: a prompt, or a note from the server."""
    parts: list[Part] = [text_part(message_id, "text", 0, value["text"], done=True)]
    for index, file in enumerate(value.get("files") or ()):
        mime = wire.text(file.get("mime"))
        url = f"data:{mime};base64,{wire.text(file.get('data'))}"
        parts.append(FilePart(text_id(message_id, "file", index), wire.text(file.get("name")), mime, url))
    role = Role.USER if kind in ("user", "synthetic") else Role.SYSTEM
    message = Message(
        message_id, role, tuple(parts), synthetic=kind != "user", created_at=wire.moment(created)
    )
    return MessageUpdated(session_id, message)


def compaction(
    session_id: str, message_id: str, value: Json, created: object, *, done: bool
) -> MessageUpdated:
    summary = value.get("summary") or value.get("text") or ""
    marker = CompactionPart(text_id(message_id, "compaction", 0), value.get("reason") != "manual")
    parts = (marker, text_part(message_id, "text", 0, summary, done=done))
    news = step(session_id, message_id, value, {"created": created}, parts)
    news.message = evolve(news.message, done=done, summary=True)
    if done:
        news.outcome, news.continues = (
            Outcome.FAILED if value.get("error") else Outcome.COMPLETED,
            marker.automatic,
        )
    return news


def shell(session_id: str, message_id: str, value: Json, output: object, created: object) -> MessageUpdated:
    """A command that a person ran in the session."""
    state = _SHELL_STATES.get(wire.name(value["status"]), ToolState.INTERRUPTED)
    text = wire.text(wire.table(output).get("output"))
    call = ToolPart(message_id, "shell", state, {"command": wire.text(value.get("command"))}, text)
    return MessageUpdated(
        session_id, Message(message_id, Role.SYSTEM, (call,), call.done, created_at=wire.moment(created))
    )


def stored_messages(session_id: str, rows: list[Any]) -> list[MessageUpdated]:
    messages: list[MessageUpdated] = []

    def take(row: Json) -> None:
        if row["type"] != "idle":
            messages.extend(filter(None, [_stored(session_id, row)]))
        elif messages and messages[-1].ends is None:
            messages[-1].ends = opencode.ending(row["outcome"], row.get("error"))

    wire.rows(rows, take)
    return messages


def _stored(session_id: str, row: Json) -> MessageUpdated | None:
    kind, message_id, times = row["type"], wire.name(row["id"]), wire.table(row.get("time"))
    if kind == "assistant":
        return step(session_id, message_id, row, times, _content(message_id, row, "completed" in times))
    if kind == "compaction":
        return compaction(session_id, message_id, row, times.get("created"), done=row["status"] != "running")
    if kind == "shell":
        return shell(session_id, message_id, row, row.get("output"), times.get("created"))
    return written(session_id, message_id, kind, row, times.get("created")) if "text" in row else None


def _content(message_id: str, row: Json, closed: bool) -> tuple[Part, ...]:
    ordinals: Counter[str] = Counter()

    def decode(item: Json) -> Part | None:
        kind, times = item["type"], wire.table(item.get("time"))
        if kind == "tool":
            return tool(
                item, item["state"], wire.moment(times.get("ran")), wire.moment(times.get("completed"))
            )
        if kind not in ("text", "reasoning"):
            return None
        ordinals[kind] += 1
        # An open part is stored empty until it ends.
        return text_part(
            message_id, kind, ordinals[kind] - 1, item["text"], done=closed or bool(item["text"])
        )

    return tuple(wire.rows(wire.items(row["content"]), decode))


def permission(value: Json) -> Request:
    source = wire.table(value.get("source"))
    return Request(
        wire.name(value["id"]),
        wire.name(value["sessionID"]),
        RequestKind.PERMISSION,
        wire.text(value.get("action")),
        wire.texts(value.get("resources")),
        wire.texts(value.get("save")),
        details=wire.details(value.get("metadata")),
        message_id=wire.text(source.get("messageID")) or None,
        call_id=wire.text(source.get("id")) or None,
    )


def form(value: Json) -> Request:
    source = wire.table(wire.table(value.get("metadata")).get("tool"))
    fields = [field for field in wire.items(value["fields"]) if not field.get("hidden")]
    questions = tuple(
        opencode.question(
            field.get("description"),
            field.get("title"),
            field.get("options"),
            multiple=field["type"] == "multiselect",
        )
        for field in fields
    )
    return Request(
        wire.name(value["id"]),
        wire.name(value["sessionID"]),
        RequestKind.QUESTION,
        questions=questions,
        details=wire.details({"fields": fields}),
        message_id=wire.text(source.get("messageID")) or None,
        call_id=wire.text(source.get("id")) or None,
    )


def form_answer(field: Json, chosen: tuple[str, ...]) -> Any:
    by_label = {option.get("label"): option.get("value") for option in field.get("options") or ()}
    picked = [by_label.get(label) or label for label in chosen]
    if field["type"] == "multiselect":
        return picked
    answer = ", ".join(picked)
    if field["type"] == "boolean":
        return answer.lower() in ("true", "yes", "y", "1")
    return {"number": float, "integer": int}.get(field["type"], str)(answer)
