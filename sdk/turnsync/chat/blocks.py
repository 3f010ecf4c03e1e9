"""A transcript as chat bubbles."""

import json
from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum
from html import escape
from itertools import groupby
from operator import itemgetter

from attrs import frozen

from turnsync.chat.wording import ending
from turnsync.display.text import inert, one_line
from turnsync.models import (
    CompactionPart,
    FilePart,
    Message,
    Outcome,
    ReasoningPart,
    Request,
    Role,
    TextPart,
    ToolPart,
    ToolState,
    TurnResult,
)

STYLE = """
.ts-block { overflow-wrap: anywhere; white-space: normal }
.ts-block > :last-child { margin-bottom: 0 }
.ts-block.ts-verbatim, .ts-block pre { white-space: pre-wrap }
.ts-block pre { margin: .4em 0; padding: .5em .7em; border-radius: 6px; background: #8882; font-size: .85em }
.ts-block code { padding: .1em .3em; border-radius: 4px; background: #8882; font-size: .9em }
.ts-block pre code { padding: 0; background: none; font-size: 1em }
.ts-block th, .ts-block td { padding: .2em .6em; border: 1px solid #8885 }
.ts-block summary { cursor: pointer; font-size: .9em; opacity: .75 }
details.ts-block > pre { max-height: 20em; overflow: auto }
.ts-note { font-size: .9em; font-style: italic; opacity: .75 }
.ts-error { padding: .4em .7em; border-left: 3px solid #e5484d; border-radius: 4px; background: #e5484d1a }
"""
"""CSS for `Block.html`, for light and dark pages."""

_TOOL_STATES = {
    ToolState.PENDING: "starting",
    ToolState.COMPLETED: "done",
    ToolState.DEFERRED: "deferred, not run",
    ToolState.OUTCOME_UNKNOWN: "approved, result not seen",
}
_LONGEST_SUBJECT = 80
_LONGEST_DETAIL = 10_000


class BlockKind(StrEnum):
    """What a block holds. Only `markdown` is meant to be formatted."""

    PLAIN = "plain"
    MARKDOWN = "markdown"
    REASONING = "reasoning"
    TOOL = "tool"
    NOTE = "note"
    ERROR = "error"


@frozen
class Block:
    """One piece of a bubble. One with a `title` is meant to be folded. Both texts are untrusted."""

    kind: BlockKind
    text: str
    title: str = ""
    unfolded: bool = False
    """A tool is still printing its output."""

    def html(self, markdown: Callable[[str], str] | None = None) -> str:
        """Escaped HTML. `markdown` formats answers, and must itself let no HTML, image or link through."""
        text, classes = inert(self.text), f"ts-block ts-{self.kind}"
        if self.title:
            summary = f"<summary>{escape(one_line(self.title))}</summary>"
            opened = " open" if self.unfolded else ""
            return f'<details class="{classes}"{opened}>{summary}<pre>{escape(text)}</pre></details>'
        if markdown and self.kind is BlockKind.MARKDOWN:
            return f'<div class="{classes}">{markdown(text)}</div>'
        return f'<div class="{classes} ts-verbatim">{escape(text)}</div>'


@frozen
class Bubble:
    """One prompt, or all that the agent did between two prompts."""

    role: Role
    blocks: tuple[Block, ...]


def bubbles(
    messages: Iterable[Message], turns: Iterable[TurnResult] = (), requests: Iterable[Request] = ()
) -> tuple[Bubble, ...]:
    """Group a transcript for a chat.

    With `client.turns(id)`, turns that did not complete say why. With `session.requests`, a call that
    waits for a person does not read as running.
    """
    held = {request.call_id for request in requests if request.call_id}
    endings = {turn.messages[-1].id: turn for turn in turns if turn.messages}
    placed: list[tuple[tuple[Role, str], Block]] = []
    agent = (Role.ASSISTANT, "")
    for message in messages:
        for block in _blocks(message, held):
            is_prompt = message.role is Role.USER and not message.synthetic
            placed.append(((Role.USER, message.id) if is_prompt else agent, block))
        if (turn := endings.get(message.id)) and (words := ending(turn)):
            kind = BlockKind.ERROR if turn.outcome is Outcome.FAILED else BlockKind.NOTE
            placed.append((agent, Block(kind, words)))
    groups = groupby(placed, itemgetter(0))
    return tuple(Bubble(role, tuple(block for _, block in group)) for (role, _), group in groups)


def _blocks(message: Message, held: set[str]) -> Iterator[Block]:
    is_spoken = not (message.synthetic or message.summary or message.role is Role.SYSTEM)
    for part in message.parts:
        match part:
            case TextPart() if is_spoken and not part.synthetic and part.text.strip():
                kind = BlockKind.PLAIN if message.role is Role.USER else BlockKind.MARKDOWN
                yield Block(kind, part.text)
                if part.incomplete or part.truncated:
                    yield Block(BlockKind.NOTE, "Part of this text has not arrived.")
            case ReasoningPart() if part.text.strip():
                yield Block(BlockKind.REASONING, part.text, "Reasoning")
            case ToolPart():
                yield _tool(part, is_held=part.call_id in held and not part.done)
            case FilePart():
                yield Block(BlockKind.NOTE, f"Attached: {part.name or part.mime or 'a file'}")
            case CompactionPart():
                yield Block(BlockKind.NOTE, "The conversation was condensed here.")


def _tool(tool: ToolPart, *, is_held: bool) -> Block:
    first_text = next((each for each in tool.input.values() if isinstance(each, str)), "")
    subject = one_line((tool.title or first_text)[: 4 * _LONGEST_SUBJECT])
    if len(subject) > _LONGEST_SUBJECT:
        subject = subject[: _LONGEST_SUBJECT - 1] + "…"
    state = "waiting for you" if is_held else _TOOL_STATES.get(tool.state, tool.state)
    title = " · ".join(filter(None, (tool.name, "" if subject == tool.name else subject, state)))
    arguments = "\n".join(
        f"{name}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)}"
        for name, value in tool.input.items()
    )
    failed = tool.state is ToolState.FAILED
    sections = [arguments, tool.output, tool.error if failed else "", "[cut by the server]" * tool.truncated]
    text = "\n\n".join(_shortened(each.rstrip()) for each in sections if each)
    return Block(
        BlockKind.ERROR if failed else BlockKind.TOOL, text, title, bool(tool.output) and not tool.done
    )


def _shortened(text: str) -> str:
    half, excess = _LONGEST_DETAIL // 2, len(text) - _LONGEST_DETAIL
    return f"{text[:half]}\n[{excess} characters not shown]\n{text[-half:]}" if excess > 0 else text
