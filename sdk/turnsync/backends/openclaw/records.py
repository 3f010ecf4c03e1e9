"""The Gateway's stored messages. One record can be several rows, and a tool's result is its own record."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from attrs import define, evolve

from turnsync.backends import wire
from turnsync.backends.base import Prompt
from turnsync.backends.wire import Json
from turnsync.models import (
    CompactionPart,
    FilePart,
    Message,
    Outcome,
    Part,
    ReasoningPart,
    Role,
    TextPart,
    Tokens,
    ToolPart,
    ToolState,
)
from turnsync.store.facts import Ending, MessageUpdated

# Ends the key of a prompt that no person typed, since only an administrator may mark one otherwise.
_CONTINUATION = ".continue"
NO_REPLY = "The model gave no reply."
_OUTCOMES = {"error": Outcome.FAILED, "aborted": Outcome.ABORTED}
_ROW_OUTCOMES = {
    "done": Outcome.COMPLETED,
    "failed": Outcome.FAILED,
    "timeout": Outcome.FAILED,
    "killed": Outcome.ABORTED,
}


@define
class Record:
    news: MessageUpdated
    run_id: str
    stored_at: int
    """The Gateway's time, in milliseconds."""


def meta(row: Json) -> Json:
    return wire.table(row.get("__openclaw"))


def run_id(prompt: Prompt) -> str:
    """The key to send a prompt under, which becomes the id of its run."""
    return prompt.id + _CONTINUATION * prompt.continuation


def _key(row: Json) -> str:
    return wire.text(row.get("idempotencyKey")).removesuffix(":user")


def prompt_id(row: Json) -> str | None:
    return _key(row).removesuffix(_CONTINUATION) or None


def text_id(message_id: str) -> str:
    return f"{message_id}:text"


def read(session_id: str, rows: Iterable[Any]) -> list[Record]:
    """`rows` are oldest first."""
    siblings: dict[str, list[Json]] = {}
    results: dict[tuple[str, str], Json] = {}
    step = ""

    def file(row: Json) -> None:
        nonlocal step
        if row["role"] == "toolResult":
            results[step, wire.name(row["toolCallId"])] = row
        else:
            record_id = wire.name(meta(row)["id"])
            siblings.setdefault(record_id, []).append(row)
            step = record_id if row["role"] == "assistant" else step

    def answered(rows: list[Json]) -> Record:
        found = record(session_id, rows)
        message = found.news.message
        parts = tuple(
            finished(part, result)
            if isinstance(part, ToolPart) and (result := results.get((message.id, part.id)))
            else part
            for part in message.parts
        )
        found.news.message = evolve(message, parts=parts)
        # Only history says reliably which prompts steered.
        if message.role is Role.USER and not _is_from_gateway(rows[0]):
            found.news.starts_turn = not meta(rows[0]).get("steerTargetRunId")
        return found

    wire.rows(rows, file)
    return wire.rows(siblings.values(), answered)


def record(session_id: str, rows: Sequence[Json]) -> Record:
    row = {name: value for each in rows for name, value in each.items()}
    about = meta(row)
    message_id = wire.name(about["id"])
    stored_at = wire.count(about.get("recordTimestampMs") or row.get("timestamp"))
    blocks = [block for each in rows for block in _blocks(each.get("content"))]
    truncated = any(meta(each).get("truncated") for each in rows)
    if row["role"] == "assistant":
        news = _step(session_id, message_id, row, tuple(_output(message_id, blocks, truncated)), stored_at)
        return Record(news, wire.text(about.get("runId")), stored_at)
    text = TextPart(text_id(message_id), _text(blocks), truncated=truncated)
    if row["role"] != "user":
        part = CompactionPart(message_id) if about.get("kind") == "compaction" else text
        marker = Message(message_id, Role.SYSTEM, (part,), synthetic=True, created_at=wire.moment(stored_at))
        return Record(MessageUpdated(session_id, marker), "", stored_at)
    prompt = Message(
        message_id,
        Role.USER,
        (text, *_files(message_id, about)),
        synthetic=_is_from_gateway(row) or _key(row).endswith(_CONTINUATION),
        # A prompt that waited its turn begins when it is stored. One that steers belongs to the turn before.
        created_at=wire.moment(row.get("timestamp") if about.get("steerTargetRunId") else stored_at),
    )
    return Record(MessageUpdated(session_id, prompt, prompt_id=prompt_id(row)), _key(row), stored_at)


def _is_from_gateway(row: Json) -> bool:
    return wire.table(row.get("provenance")).get("kind") == "internal_system"


def _step(
    session_id: str, message_id: str, row: Json, parts: tuple[Part, ...], stored_at: int
) -> MessageUpdated:
    usage, error = wire.table(row.get("usage")), None
    stop = "aborted" if row.get("openclawAbort") else wire.text(row.get("stopReason"))
    outcome = _OUTCOMES.get(stop, Outcome.COMPLETED if parts else Outcome.FAILED)
    if outcome is Outcome.FAILED:
        # The Gateway stores its own complaint as if the model had said it.
        said = [part.text for part in parts if isinstance(part, TextPart)]
        error = wire.text(row.get("errorMessage")) or " ".join(said) or NO_REPLY
        parts = tuple(part for part in parts if not isinstance(part, TextPart))
    names = ("input", "output", "reasoningTokens", "cacheRead", "cacheWrite")
    message = Message(
        message_id,
        Role.ASSISTANT,
        parts,
        error=error,
        created_at=wire.moment(row.get("timestamp")),
        completed_at=wire.moment(stored_at),
        model="/".join(wire.texts([row.get("provider"), row.get("model")])) or None,
        tokens=Tokens(*(wire.count(usage.get(name)) for name in names)),
        cost=wire.number(wire.table(usage.get("cost")).get("total")) or 0.0,
    )
    # Text that came before a tool call can be stored alone, with no reason for stopping.
    if outcome is Outcome.COMPLETED and (not stop or any(isinstance(part, ToolPart) for part in parts)):
        return MessageUpdated(session_id, message, continues=True)
    return MessageUpdated(session_id, message, outcome)


def _blocks(content: object) -> list[Json]:
    if isinstance(content, list):
        return [wire.table(each) for each in content]
    return [{"type": "text", "text": content}]


def _text(blocks: Iterable[Json], kind: str = "text") -> str:
    return "\n\n".join(wire.texts([each.get(kind) for each in blocks if each.get("type") == kind]))


def _output(message_id: str, blocks: Sequence[Json], truncated: bool) -> Iterator[Part]:
    # The Gateway trims the text that it streams, and not the text that it stores.
    if thought := _text(blocks, "thinking").strip():
        yield ReasoningPart(f"{message_id}:thinking", thought)
    if text := _text(blocks).strip():
        yield TextPart(text_id(message_id), text, truncated=truncated)
    for block in blocks:
        if block.get("type") == "toolCall":
            call_id, given = wire.name(block["id"]), wire.details(block.get("arguments"))
            yield ToolPart(call_id, wire.name(block["name"]), ToolState.RUNNING, given, call_id=call_id)


def _files(message_id: str, about: Json) -> Iterator[FilePart]:
    for at, file in enumerate(map(wire.table, about.get("media") or ())):
        name, mime, url = (wire.text(file.get(field)) for field in ("fileName", "contentType", "url"))
        yield FilePart(f"{message_id}:{at}", name, mime, url)


def finished(call: ToolPart, result: Json) -> ToolPart:
    output, failed = _text(_blocks(result.get("content"))), bool(result.get("isError"))
    refused = output.startswith("Exec denied") and "user-denied" in output.partition("\n")[0]
    return evolve(
        call,
        state=ToolState.REJECTED if refused else ToolState.FAILED if failed else ToolState.COMPLETED,
        output="" if failed else output,
        error=output if failed else None,
        ended_at=wire.moment(result.get("timestamp")),
        child_session_id=wire.text(wire.table(result.get("details")).get("childSessionKey")) or None,
        truncated=bool(meta(result).get("truncated")),
    )


def ending(row: Json, last: Record) -> Ending | None:
    """How the session's row says that the run which wrote `last` ended."""
    outcome = _ROW_OUTCOMES.get(wire.text(row.get("status")))
    if outcome is None or row.get("hasActiveRun") or row.get("lastRunId") != last.run_id:
        return None
    # The row also says "killed" of a run that gave up on an empty reply.
    if outcome is Outcome.FAILED or (outcome is Outcome.ABORTED and last.news.outcome is Outcome.FAILED):
        return Ending(Outcome.FAILED, wire.text(row.get("lastRunError")) or last.news.message.error)
    return Ending(outcome)
