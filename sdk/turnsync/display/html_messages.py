"""Messages, transcripts and turn results, as HTML."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from turnsync.display import markup
from turnsync.display.markup import badge, box, folded, head, left_out, line, muted
from turnsync.display.text import duration
from turnsync.models import (
    FilePart,
    Message,
    Outcome,
    Part,
    ReasoningPart,
    TextPart,
    ToolPart,
    ToolState,
    TurnResult,
)

T = TypeVar("T")
_ITEMS = 50
_BUDGET = 100_000
_TEXT = 10_000
_ASIDE = 2_000
_TOOL_NOTES = {
    ToolState.DEFERRED: "Not run: it was skipped while another call waited for approval.",
    ToolState.OUTCOME_UNKNOWN: "It was approved and may have run, but its result was not seen.",
}


def _latest(items: Sequence[T], draw: Callable[[T], str], noun: str) -> str:
    """As many of the last items as fit, since the notebook's file keeps every output."""
    drawn: list[str] = []
    size = 0
    for item in reversed(items[-_ITEMS:]):
        if size > _BUDGET:
            break
        drawn.append(draw(item))
        size += len(drawn[-1])
    return left_out(len(items) - len(drawn), f"earlier {noun}") + "".join(reversed(drawn))


def transcript(messages: Sequence[Message]) -> str:
    return _latest(messages, message, "message") or muted("No messages")


def message(each: Message) -> str:
    marks = {
        "paused": each.paused,
        "interrupted": each.interrupted,
        "running": not (each.done or each.paused or each.interrupted),
        "summary": each.summary,
        "synthetic": each.synthetic,
    }
    heading = head(
        f"<b>{each.role.capitalize()}</b>",
        *_badges(marks),
        muted(" · ".join(filter(None, (markup.moment(each.created_at), line(each.model or ""))))),
        markup.usage(each.tokens.total, each.cost),
    )
    body = _latest(each.parts, _part, "part") + _reason(each.error, is_failure=not each.interrupted)
    return box(each.role, heading + body)


def result(turn: TurnResult) -> str:
    took = (turn.ended_at - turn.started_at).total_seconds() if turn.started_at and turn.ended_at else None
    tokens = sum(each.tokens.total for each in turn.messages)
    parts = [part for each in turn.messages for part in each.parts if isinstance(part, TextPart)]
    marks = {
        "incomplete": any(part.incomplete for part in parts),
        "truncated": any(part.truncated for part in parts),
    }
    html = head(
        badge(turn.outcome),
        *_badges(marks),
        muted("" if took is None else duration(took)),
        markup.usage(tokens, turn.cost),
        muted(line(turn.session_id)),
    )
    html += markup.text(turn.text, _TEXT) + _reason(turn.error, is_failure=turn.outcome is Outcome.FAILED)
    if turn.messages:
        html += folded(muted(markup.count(len(turn.messages), "message")), transcript(turn.messages))
    return html


def _badges(marks: dict[str, bool]) -> list[str]:
    return [badge(word) for word, applies in marks.items() if applies]


def _reason(error: str | None, *, is_failure: bool) -> str:
    if not error:
        return ""
    return box("failed", markup.text(error, _ASIDE)) if is_failure else markup.text(error, _ASIDE, "muted")


def _part(part: Part) -> str:
    if isinstance(part, TextPart | ReasoningPart):
        marks = " ".join(_badges({"incomplete": part.incomplete, "truncated": part.truncated}))
        if not part.text:
            return marks
        if isinstance(part, TextPart) and not part.synthetic:
            return markup.text(part.text, _TEXT) + marks
        label = "Reasoning" if isinstance(part, ReasoningPart) else "Added by the server"
        return folded(f"{muted(label)} {marks}", markup.text(part.text, _ASIDE))
    if isinstance(part, ToolPart):
        return _tool(part)
    if isinstance(part, FilePart):
        # Never a link or an image: opening the notebook would then fetch a URL that the server chose.
        return f"<div>{muted('File')} {line(part.name)} {muted(line(part.mime))}</div>"
    return f"<div>{muted('The conversation was compacted here.')}</div>"


def _tool(part: ToolPart) -> str:
    candidates = (part.title, *part.input.values())
    subject = next((each for each in candidates if isinstance(each, str) and each not in ("", part.name)), "")
    marks = _badges({part.state: True, "truncated": part.truncated})
    body = (
        markup.fields(part.input, _ASIDE)
        + (markup.text(part.output, _ASIDE, "code") if part.output else "")
        + _reason(part.error or _TOOL_NOTES.get(part.state), is_failure=part.state is ToolState.FAILED)
    )
    return folded(" ".join((f"<b>{line(part.name)}</b>", muted(line(subject)), *marks)), body)
