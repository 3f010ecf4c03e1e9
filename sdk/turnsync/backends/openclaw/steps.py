"""One session's messages as they stream.

The Gateway gives a step its id only when it stores it. Until then the step is a provisional message, a draft.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import count

from attrs import Factory, define, evolve

from turnsync.backends import wire
from turnsync.backends.openclaw import records
from turnsync.backends.openclaw.records import Record
from turnsync.backends.wire import Json
from turnsync.models import Message, Part, ReasoningPart, Role, TextPart, ToolPart
from turnsync.store.facts import Delta, Fact, MessageRemoved, MessageUpdated, Outdated, PartUpdated

TextKind = type[TextPart] | type[ReasoningPart]
_REMEMBERED_DRAFTS = 8
_draft_numbers = count(1)


@define
class _Draft:
    run_id: str
    began_at: int
    id: str = Factory(lambda: f"draft-{next(_draft_numbers)}")
    item_id: str = ""
    texts: dict[TextKind, str] = Factory(dict)
    takes_deltas: bool = False
    """The store is known to hold exactly `texts`."""

    def part_id(self, kind: TextKind) -> str:
        return f"{self.id}:{kind.__name__}"


class Steps:
    def __init__(self, session_id: str) -> None:
        self._session_id = session_id
        self._draft: _Draft | None = None
        self._replaced: deque[str] = deque(maxlen=_REMEMBERED_DRAFTS)
        self._stored_item = ""
        self._stored_at = 0
        self._calls: dict[str, tuple[str, ToolPart]] = {}

    def distrust(self) -> None:
        """Frames were lost, so the store's text may stop at a hole."""
        if self._draft:
            self._draft.takes_deltas = False

    def on_text(self, kind: TextKind, run_id: str, at: int, data: Json) -> list[Fact]:
        """Each frame has the step's whole text so far, which heals whatever was missed."""
        text, item_id = _readable(data.get("text")), wire.text(data.get("itemId")) if kind is TextPart else ""
        if at < self._stored_at or (item_id and item_id == self._stored_item):
            return []
        facts: list[Fact] = []
        if draft := self._draft:
            had = draft.texts.get(kind, "")
            same_step = run_id == draft.run_id and (not item_id or draft.item_id in ("", item_id))
            if text and run_id == draft.run_id and not same_step:
                return [Outdated(self._session_id)]  # It has overtaken the news that the draft is stored.
            if same_step and text and had.startswith(text) and not data.get("replace"):
                return []
            if not (same_step and text.startswith(had)):
                facts = self.discard()
        if text:
            self._draft = self._draft or _Draft(run_id, at, takes_deltas=True)
            self._draft.item_id = item_id or self._draft.item_id
            facts += self._grow(self._draft, kind, text)
        return facts

    def _grow(self, draft: _Draft, kind: TextKind, text: str) -> list[Fact]:
        facts: list[Fact] = []
        if kind not in draft.texts or not draft.takes_deltas:
            draft.texts[kind] = "" if draft.takes_deltas else text
            facts.append(self._as_message(draft))
        if piece := text[len(draft.texts[kind]) :]:
            facts.append(Delta(self._session_id, draft.part_id(kind), piece))
        draft.texts[kind], draft.takes_deltas = text, True
        return facts

    def discard(self) -> list[Fact]:
        draft, self._draft = self._draft, None
        if draft is None:
            return []
        self._replaced.append(draft.id)
        return [MessageRemoved(self._session_id, draft.id)]

    def on_record(self, record: Record) -> list[Fact]:
        news, draft = record.news, self._draft
        message = news.message
        removed = self._take_note([record])
        cut = any(isinstance(part, TextPart) and part.truncated for part in message.parts)
        if message.role is Role.ASSISTANT and (cut or (news.continues and not message.text)):
            # Only history has the text before a tool call, and the whole of a long text.
            streamed = draft.texts.get(TextPart, "") if draft and removed else ""
            text = TextPart(records.text_id(message.id), streamed, done=False)
            thoughts = [part for part in message.parts if isinstance(part, ReasoningPart)]
            calls = [part for part in message.parts if isinstance(part, ToolPart)]
            parts: list[Part] = [*thoughts, *([text] if streamed or cut else []), *calls]
            news = evolve(news, message=evolve(message, parts=tuple(parts)))
        return [*removed, news]

    def on_tool_result(self, data: Json, at: int) -> list[Fact]:
        if (known := self._calls.pop(wire.name(data["toolCallId"]), None)) is None:
            return [Outdated(self._session_id)]
        result = {**wire.table(data.get("result")), "isError": data.get("isError"), "timestamp": at}
        return [PartUpdated(self._session_id, known[0], records.finished(known[1], result))]

    def catch_up(
        self, stored: Sequence[Record], history: Json
    ) -> tuple[list[MessageRemoved], list[MessageUpdated]]:
        """Take a fetched history. Returns the drafts that it replaces, and the one that follows it."""
        self._take_note(stored)
        row, flight = history["sessionInfo"], wire.table(history.get("inFlightRun"))
        if row.get("status") == "done" and not row.get("hasActiveRun"):
            self._outdate(wire.count(row.get("endedAt")))  # The run kept its text to itself.
        newest = max((each.stored_at for each in stored), default=0)
        if newest >= self._stored_at and (text := _unstored(flight, stored)):
            run_id = wire.name(flight["runId"])
            draft = self._draft = self._draft or _Draft(run_id, newest + 1)
            if draft.run_id == run_id and text.startswith(draft.texts.get(TextPart, "")):
                draft.texts[TextPart] = text
        self.distrust()
        replaced = [MessageRemoved(self._session_id, each) for each in self._replaced]
        return replaced, [self._as_message(self._draft)] if self._draft else []

    def _take_note(self, stored: Sequence[Record]) -> list[Fact]:
        steps = [each for each in stored if each.news.message.role is Role.ASSISTANT]
        if steps and steps[-1].stored_at >= self._stored_at:
            self._calls = dict(_open_calls(steps[-1].news.message))
        return self._outdate(max((each.stored_at for each in stored), default=0))

    def _outdate(self, stored_at: int) -> list[Fact]:
        """Steps never overlap, so whatever is stored after a draft began is that step or comes after it."""
        self._stored_at = max(self._stored_at, stored_at)
        if self._draft is None or stored_at < self._draft.began_at:
            return []
        self._stored_item = self._draft.item_id
        return self.discard()

    def _as_message(self, draft: _Draft) -> MessageUpdated:
        parts = tuple(kind(draft.part_id(kind), text, done=False) for kind, text in draft.texts.items())
        message = Message(draft.id, Role.ASSISTANT, parts, done=False, created_at=wire.moment(draft.began_at))
        return MessageUpdated(self._session_id, message, provisional=True)


def _readable(text: object) -> str:
    """Without the first half of an emoji whose second half is still to come."""
    if isinstance(text, str) and "\ud800" <= text[-1:] <= "\udbff":
        text = text[:-1]
    return wire.text(text).strip()


def _unstored(flight: Json, stored: Sequence[Record]) -> str:
    """The text in flight is that of the whole run, so it begins with the steps that streamed before."""
    text = _readable(flight.get("text"))
    for each in stored:
        if each.run_id == flight.get("runId") and each.news.message.role is Role.ASSISTANT:
            said = each.news.message.text
            text = "" if said.startswith(text) else text.removeprefix(said).lstrip()
    return text


def _open_calls(message: Message) -> Iterator[tuple[str, tuple[str, ToolPart]]]:
    for part in message.parts:
        if isinstance(part, ToolPart) and not part.done:
            yield part.id, (message.id, part)
