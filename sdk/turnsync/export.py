"""A transcript as the role/content messages that chat widgets and model APIs take."""

import json
from collections.abc import Iterable, Iterator

from turnsync.models import FilePart, Message, Role, TextPart, ToolPart, ToolState

_TRUNCATED = "[truncated by the server]"
_TOOL_NOTES = {
    ToolState.PENDING: "has not started yet.",
    ToolState.RUNNING: "is still running.",
    ToolState.REJECTED: "was rejected by the user and did not run.",
    ToolState.INTERRUPTED: "was interrupted before it finished.",
    ToolState.DEFERRED: "was skipped for another approval and did not run. Issue it again.",
    ToolState.OUTCOME_UNKNOWN: (
        "was approved and may have run, but its result was not seen. Do not repeat it if it has side effects."
    ),
}


def to_chat_messages(messages: Iterable[Message], *, tools: bool = True) -> list[dict[str, str]]:
    """`{"role": ..., "content": ...}` dicts, with the steps of one answer joined into one message.

    Reasoning, compaction summaries and synthetic prompts are left out. Tool calls become bracketed notes
    in the text unless `tools` is false.
    """
    exported: list[dict[str, str]] = []
    for message in messages:
        content = "" if message.summary or message.synthetic else "\n\n".join(_blocks(message, tools))
        if not content:
            continue
        if message.role is Role.ASSISTANT and exported and exported[-1]["role"] == message.role:
            exported[-1]["content"] += "\n\n" + content
        else:
            exported.append({"role": message.role.value, "content": content})
    return exported


def _blocks(message: Message, tools: bool) -> Iterator[str]:
    for part in message.parts:
        if isinstance(part, TextPart) and part.text and not part.synthetic:
            yield f"{part.text} {_TRUNCATED}" if part.truncated else part.text
        elif isinstance(part, FilePart):
            yield f"[Attached file: {part.name or part.mime}]"
        elif isinstance(part, ToolPart) and tools:
            yield _tool_note(part)


def _tool_note(call: ToolPart) -> str:
    result = _TOOL_NOTES.get(call.state)
    if result is None:
        failed = call.state is ToolState.FAILED
        result = f"failed: {call.error or call.output}" if failed else f"returned: {call.output}"
    arguments = json.dumps(dict(call.input), ensure_ascii=False)
    return f"[Tool call {call.name} {arguments} {result}]" + (f" {_TRUNCATED}" if call.truncated else "")
