"""A prompt and its reply, built alike from events, from a snapshot's rows and from stored rows.

The three share no message id. They do share a prompt's time and text, so those make its id, and the
reply's ids follow from it: one message, with a step for each tool call.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime
from hashlib import sha256

from attrs import evolve

from turnsync.backends import wire
from turnsync.backends.hermes import values
from turnsync.backends.wire import Json
from turnsync.models import Message, Outcome, Part, ReasoningPart, Role, TextPart, ToolPart, ToolState
from turnsync.store.facts import Delta, Fact, MessageUpdated, PartUpdated
from turnsync.store.text import TextBuffer

_BLANK_LINES = re.compile(r"\A\s*\n")
_ID = re.compile(r"(\d+)-[0-9a-f]{8}-\d+(\.reply)?")
_NO_PROMPT = "0-00000000-0"


def second_of(row: Json) -> int:
    return wire.count(row.get("timestamp"))


def second_in(message_id: str) -> int | None:
    """When the turn of one of these messages began."""
    found = _ID.fullmatch(message_id)
    return int(found[1]) if found else None


class Turn:
    """The methods that take news return it as facts."""

    def __init__(self, session_id: str, prompt: Message | None = None) -> None:
        self.session_id = session_id
        self.prompt = prompt
        self.id = prompt.id if prompt else _NO_PROMPT
        self.reply_id = f"{self.id}.reply"
        self.sent_as: str | None = None
        """The id that we gave the prompt, if it is ours."""
        self.may_repeat = False
        """The server lost the text of this step, and may send it again."""
        self.tools: list[ToolPart] = []
        self._earlier: dict[str, Part] = {}
        self._thought = TextBuffer()
        self._text = TextBuffer()
        self._blank = ""
        self._written_at: datetime | None = None

    @property
    def ends_with_text(self) -> bool:
        return self._text.length > 0

    def think(self, piece: str) -> list[Fact]:
        facts = self._grow(ReasoningPart, self._thought, piece)
        return self._updates(self._reasoning(done=True)) if facts and self.ends_with_text else facts

    def say(self, piece: str) -> list[Fact]:
        if self.ends_with_text:
            return self._grow(TextPart, self._text, piece)
        # The server holds blank text over for the next step, and starts a step with blank lines.
        piece, self._blank = self._blank + piece, ""
        if not piece.strip():
            self._blank = piece
            return []
        facts = self._grow(TextPart, self._text, _BLANK_LINES.sub("", piece))
        return facts and self._updates(self._reasoning(done=True)) + facts

    def call(self, call_id: object, call: Json, at: datetime | None = None) -> list[Fact]:
        tool = values.running_tool(self._part_id(ToolPart), call_id, call, at)
        step = [*self._step(done=True), tool]
        self._earlier |= {part.id: part for part in step}
        self.tools.append(tool)
        self._thought, self._text = TextBuffer(), TextBuffer()
        return self._updates(step)

    def finish_call(self, call_id: object, output: object, at: datetime | None = None) -> list[Fact]:
        for place in reversed(range(len(self.tools))):
            if (tool := self.tools[place]).call_id == call_id and not tool.done:
                tool = self.tools[place] = values.finished_tool(tool, wire.text(output), at)
                self._earlier[tool.id], self.may_repeat = tool, False
                return self._updates([tool])
        return []

    def messages(self, *, over: bool) -> list[MessageUpdated]:
        parts = [*self._earlier.values(), *self._step(done=over)]
        outcome = None
        if over:
            parts = [_stopped(part) for part in parts]
            # No outcome is stored. Empty parts stand where the store may hold text that the server lost.
            outcome = Outcome.COMPLETED if self.ends_with_text else Outcome.INTERRUPTED
            if not self.ends_with_text:
                parts += [] if self._thought.length else [ReasoningPart(self._part_id(ReasoningPart))]
                parts.append(TextPart(self._part_id(TextPart)))
        began = self.prompt.created_at if self.prompt else None
        reply = Message(self.reply_id, Role.ASSISTANT, tuple(parts), over, created_at=began)
        reply = evolve(reply, completed_at=self._written_at if over else None)
        asked = [MessageUpdated(self.session_id, self.prompt, prompt_id=self.sent_as)] if self.prompt else []
        return [*asked, MessageUpdated(self.session_id, reply, outcome)]

    def read(self, row: Json, is_last: bool) -> None:
        at, content = values.moment(row.get("timestamp")), values.piece(row.get("content") or "")
        if row["role"] == "tool":
            self.finish_call(row.get("tool_call_id"), content, at)
        elif row["role"] == "assistant":
            calls = row.get("tool_calls") or ()
            # In a snapshot, a row of blank text repeats the reasoning of the row after it.
            if content.strip() or calls or is_last:
                self.think(values.piece(row.get("reasoning") or ""))
            self.say(content)
            for call in calls:
                self.call(call.get("id"), call["function"], at)
        else:
            return
        self._written_at = at

    def _part_id(self, kind: type) -> str:
        return f"{self.reply_id}.{len(self.tools)}.{kind.__name__.removesuffix('Part').lower()}"

    def _reasoning(self, *, done: bool) -> list[Part]:
        thought = self._thought.whole()
        return [ReasoningPart(self._part_id(ReasoningPart), thought, done)] if thought else []

    def _step(self, *, done: bool) -> list[Part]:
        if not self.ends_with_text:
            return self._reasoning(done=done)
        return [*self._reasoning(done=True), TextPart(self._part_id(TextPart), self._text.whole(), done)]

    def _grow(self, kind: type[TextPart | ReasoningPart], text: TextBuffer, piece: str) -> list[Fact]:
        is_open = text.length > 0
        if not (piece := piece and text.append(piece)):
            return []
        delta = Delta(self.session_id, self._part_id(kind), piece)
        if is_open:
            return [delta]
        if self.may_repeat:
            return self._updates([kind(delta.part_id, piece, done=False)])
        return [*self._updates([kind(delta.part_id, done=False)]), delta]

    def _updates(self, parts: Iterable[Part]) -> list[Fact]:
        return [PartUpdated(self.session_id, self.reply_id, part) for part in parts]


def _stopped(part: Part) -> Part:
    return evolve(part, state=ToolState.INTERRUPTED) if isinstance(part, ToolPart) and not part.done else part


def read_turns(session_id: str, rows: Sequence[Json], *, newest_only: bool = False) -> list[Turn]:
    """Rows before any prompt make a turn without one. With `newest_only`, other replies stay empty."""
    prompts = [at for at, row in enumerate(rows) if row.get("role") == "user"]
    first_read = prompts[-1] if newest_only and prompts else 0
    turns = [Turn(session_id)] if rows and prompts[:1] != [0] else []
    seen: Counter[str] = Counter()

    def read(at: int) -> None:
        row = rows[at]
        if row.get("role") == "user":
            stem = f"{second_of(row)}-{sha256(wire.text(row.get('content')).encode()).hexdigest()[:8]}"
            seen[stem] += 1
            turns.append(Turn(session_id, values.prompt_message(f"{stem}-{seen[stem]}", row)))
        elif at >= first_read:
            turns[-1].read(row, at == len(rows) - 1)

    wire.rows(range(len(rows)), read)
    return [turn for turn in turns if turn.prompt or turn.tools or turn.ends_with_text]
