"""One message while it is being built. Merges only move forward, so the order of news does not matter."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeVar

from attrs import evolve

from turnsync.models import (
    Message,
    Outcome,
    Part,
    ReasoningPart,
    Retry,
    Role,
    TextPart,
    ToolPart,
    ToolState,
)
from turnsync.store.facts import Ending, MessageUpdated
from turnsync.store.text import TextBuffer, well_formed

_Value = TypeVar("_Value", Message, ToolPart)
_FINAL_TOOL_STATES = (ToolState.COMPLETED, ToolState.FAILED, ToolState.REJECTED)
_CUT_SHORT = (Outcome.ABORTED, Outcome.INTERRUPTED)
_KEPT_UNLESS_SAID = {
    Message: ("created_at", "model", "agent", "trace_id", "synthetic", "summary"),
    ToolPart: ("name", "input", "output", "title", "started_at", "child_session_id", "call_id"),
}


def _filled(new: _Value, old: _Value) -> _Value:
    names = _KEPT_UNLESS_SAID[type(new)]
    unsaid = {name: getattr(old, name) for name in names if not getattr(new, name) and getattr(old, name)}
    return evolve(new, **unsaid) if unsaid else new


class OpenText(TextBuffer):
    """A text or reasoning part that still takes deltas."""

    __slots__ = ("entry", "id", "incomplete", "kind", "opened")

    def __init__(self, part: TextPart | ReasoningPart, entry: Entry, opened: int, incomplete: bool) -> None:
        super().__init__(part.text)
        self.id = part.id
        self.kind = type(part)
        self.entry = entry
        self.opened = opened
        self.incomplete = incomplete

    def frozen(self) -> TextPart | ReasoningPart:
        return self.kind(self.id, self.whole(), self.entry.interrupted, self.incomplete)


class Entry:
    __slots__ = (
        "after_hole",
        "announced",
        "born",
        "continues",
        "ends",
        "heard",
        "id",
        "info",
        "interrupted",
        "opens",
        "outcome",
        "parts",
        "prompt_id",
        "provisional",
        "retry",
        "starts_turn",
        "tick",
        "typed",
        "view",
    )

    def __init__(self, message: Message, tick: int) -> None:
        self.id = message.id
        self.info = Message(message.id, message.role, done=False)
        self.parts: dict[str, Part | OpenText] = {}
        self.born = self.tick = tick
        self.outcome: Outcome | None = None
        self.continues = False
        self.retry: Retry | None = None
        self.prompt_id: str | None = None
        self.provisional = self.starts_turn = False
        self.typed = False
        # The stream has spoken of it, and not only snapshots.
        self.heard = False
        # It was streamed after frames were lost, and no snapshot has shown what came before it.
        self.after_hole = False
        # The end of its turn has been told.
        self.announced = False
        self.interrupted = False
        self.ends: Ending | None = None
        # Whether the stream showed this message opening a turn or joining one. None: it did not show.
        self.opens: bool | None = None
        self.view: Message | None = None

    @property
    def is_prompt(self) -> bool:
        return self.typed and not self.info.synthetic

    @property
    def is_step(self) -> bool:
        return self.info.role is Role.ASSISTANT

    @property
    def is_last_step(self) -> bool:
        """The message is closed, and nothing in it calls for another step."""
        return self.is_step and self.info.done and not self.info.paused and not self.continues

    def tools(self) -> Iterator[ToolPart]:
        return (part for part in self.parts.values() if isinstance(part, ToolPart))

    def open_texts(self) -> list[OpenText]:
        return [part for part in self.parts.values() if isinstance(part, OpenText)]

    @property
    def has_open_parts(self) -> bool:
        return bool(self.open_texts()) or not all(tool.done for tool in self.tools())

    def update(self, news: MessageUpdated) -> None:
        """Take the message's own fields. A closed message never reopens."""
        self.ends, self.starts_turn = news.ends or self.ends, news.starts_turn
        self.prompt_id = news.prompt_id or self.prompt_id
        message = news.message
        if self.info.done and not message.done:
            return
        self.info = _filled(evolve(message, parts=()) if message.parts else message, self.info)
        self.outcome, self.continues = news.outcome, news.continues
        self.retry, self.provisional = news.retry, news.provisional
        self.view = None

    def put(self, part: Part, tick: int, *, streamed: bool) -> bool:
        """Take a whole part. True if text that could be read before is now different."""
        self.view = None
        old = self.parts.get(part.id)
        if isinstance(part, TextPart | ReasoningPart):
            return self._put_text(part, old, tick, streamed)
        if isinstance(part, ToolPart) and isinstance(old, ToolPart):
            if old.state in _FINAL_TOOL_STATES and part.state not in _FINAL_TOOL_STATES:
                return False
            if old.state is ToolState.INTERRUPTED and not part.done:
                return False
            if old.state is ToolState.RUNNING and part.state is ToolState.PENDING and not self.info.paused:
                return False
            part = _filled(part, old)
        self.parts[part.id] = part
        return False

    def _put_text(
        self, part: TextPart | ReasoningPart, old: Part | OpenText | None, tick: int, streamed: bool
    ) -> bool:
        if (text := well_formed(part.text)) is not part.text:
            part = evolve(part, text=text)
        had = old.whole() if isinstance(old, OpenText) else getattr(old, "text", "")
        if part.done:
            # A cut-off message keeps what was streamed, although the server stored none of it.
            if had and not text and self._was_cut:
                part = evolve(part, text=had)
            self.parts[part.id] = part
            return not part.text.startswith(had)
        if isinstance(old, OpenText) and had.startswith(text):
            # Its opening frame, come after a snapshot of it, means that every delta is still to come.
            old.incomplete &= not (streamed and had == text)
        elif old is None or isinstance(old, OpenText):
            opened = old.opened if old else tick if streamed else 0
            self.parts[part.id] = OpenText(part, self, opened, incomplete=not streamed)
            return not text.startswith(had)
        return False

    @property
    def _was_cut(self) -> bool:
        return self.interrupted or (self.is_last_step and self.outcome in _CUT_SHORT)

    def set_interrupted(self, interrupted: bool) -> None:
        if self.interrupted != interrupted:
            self.interrupted, self.view = interrupted, None

    def frozen(self) -> Message:
        if self.view is None:
            parts = (self._frozen_part(part) for part in self.parts.values())
            # An empty text part is only the server's placeholder.
            shown = tuple(
                part
                for part in parts
                if not isinstance(part, TextPart | ReasoningPart) or part.text or not part.done
            )
            interrupted = self._was_cut
            synthetic = self.info.synthetic or (
                self.info.role is Role.USER and bool(shown) and not self.typed
            )
            self.view = evolve(self.info, parts=shown, interrupted=interrupted, synthetic=synthetic)
        return self.view

    def _frozen_part(self, part: Part | OpenText) -> Part:
        if isinstance(part, OpenText):
            return part.frozen()
        if self.interrupted and isinstance(part, ToolPart) and not part.done:
            return evolve(part, state=ToolState.INTERRUPTED)
        return part
