"""opencode 1.x's JSON values."""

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
    Status,
    TextPart,
    Todo,
    ToolPart,
    ToolState,
)
from turnsync.store.facts import Ending, MessageUpdated, Running

_TOOL_STATES = {"pending": ToolState.PENDING, "completed": ToolState.COMPLETED, "error": ToolState.FAILED}
_REJECTIONS = ("The user rejected permission", "The user dismissed")


def status(value: Json) -> tuple[Status, Retry | None]:
    kind = wire.name(value["type"])
    if kind == "retry":
        reason = wire.text(value.get("message"))
        return Status.RETRY, Retry(wire.count(value.get("attempt")), reason, wire.moment(value.get("next")))
    return (Status.IDLE if kind == "idle" else Status.BUSY), None


def running(statuses: Json) -> dict[str, Running]:
    decoded = {session_id: status(value) for session_id, value in statuses.items()}
    return {session_id: Running(*each) for session_id, each in decoded.items() if each[0] is not Status.IDLE}


def failure(error: object) -> Ending:
    aborted = wire.table(error).get("name") == "MessageAbortedError"
    return opencode.ending("interrupted" if aborted else "failed", error)


def message(info: Json, parts: tuple[Part, ...] = ()) -> MessageUpdated:
    times = wire.table(info.get("time"))
    role = Role(info["role"])
    error, finish = info.get("error"), info.get("finish")
    done = role is not Role.ASSISTANT or times.get("completed") is not None
    summary = info.get("summary") is True
    model = "/".join(wire.texts([info.get("providerID"), info.get("modelID")]))
    value = Message(
        wire.name(info["id"]),
        role,
        parts,
        done,
        opencode.error_text(error) if error else None,
        summary=summary,
        created_at=wire.moment(times.get("created")),
        completed_at=wire.moment(times.get("completed")),
        model=model or None,
        agent=wire.text(info.get("agent")) or None,
        tokens=opencode.tokens(info.get("tokens")),
        cost=wire.number(info.get("cost")) or 0.0,
    )
    news = MessageUpdated(wire.name(info["sessionID"]), value)
    if role is not Role.ASSISTANT or not done:
        return news
    if error:
        news.outcome = failure(error).outcome
    elif finish is None and not parts:
        # A context overflow closes its step like this and goes on; so does an abort between retries.
        news.outcome, news.continues = Outcome.ABORTED, True
    elif finish in ("tool-calls", "unknown"):
        news.continues = True
    else:
        news.outcome, news.continues = Outcome.COMPLETED, summary
    return news


def stored_message(row: Json) -> MessageUpdated:
    return message(row["info"], tuple(wire.rows(wire.items(row["parts"]), part)))


def part(value: Json) -> Part | None:
    """None for bookkeeping: step limits, snapshots and patches."""
    kind, part_id = value["type"], wire.name(value["id"])
    if kind in ("text", "reasoning"):
        text = value.get("text", "")
        if not isinstance(text, str):
            raise TypeError("a part's text is not a string")
        # A prompt's parts have no times.
        done = wire.table(value["time"]).get("end") is not None if "time" in value else bool(text)
        if kind == "reasoning":
            return ReasoningPart(part_id, text, done)
        return TextPart(part_id, text, done, synthetic=value.get("synthetic") is True)
    if kind == "tool":
        return _tool(value, wire.table(value.get("state")))
    if kind == "file":
        return FilePart(part_id, *(wire.text(value.get(key)) for key in ("filename", "mime", "url")))
    if kind == "compaction":
        return CompactionPart(part_id, value.get("auto") is True)
    return None


def _tool(value: Json, state: Json) -> ToolPart:
    details, times = wire.table(state.get("metadata")), wire.table(state.get("time"))
    error = wire.text(state.get("error"))
    progress = _TOOL_STATES.get(wire.name(state["status"]), ToolState.RUNNING)
    if details.get("interrupted") is True:
        progress = ToolState.INTERRUPTED
    elif error.startswith(_REJECTIONS):
        progress = ToolState.REJECTED
    return ToolPart(
        wire.name(value["id"]),
        wire.name(value["tool"]),
        progress,
        wire.details(state.get("input")),
        wire.text(state.get("output", details.get("output"))),
        error or None,
        wire.text(state.get("title")),
        wire.moment(times.get("start")),
        wire.moment(times.get("end")),
        wire.text(details.get("sessionId")) or None,
        details.get("truncated") is True,
        wire.text(value.get("callID")),
    )


def request(value: Json) -> Request:
    """A permission, in its current or its older spelling, or a question."""
    tool = wire.table(value.get("tool")) or value
    questions = tuple(
        opencode.question(
            each["question"], each.get("header"), each.get("options"), multiple=bool(each.get("multiple"))
        )
        for each in value.get("questions", ())
    )
    return Request(
        wire.name(value["id"]),
        wire.name(value["sessionID"]),
        RequestKind.QUESTION if "questions" in value else RequestKind.PERMISSION,
        wire.text(value.get("permission") or value.get("type")),
        wire.texts(value.get("patterns") or value.get("pattern") or value.get("title")),
        wire.texts(value.get("always")),
        questions,
        wire.details(value.get("metadata")),
        wire.text(tool.get("messageID")) or None,
        wire.text(tool.get("callID")) or None,
    )


def todos(values: object) -> tuple[Todo, ...]:
    fields = ("content", "status", "priority")
    return tuple(Todo(*(wire.text(each.get(key)) for key in fields)) for each in wire.items(values))
