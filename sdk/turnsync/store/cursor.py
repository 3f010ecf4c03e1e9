"""Reads a turn's text as it grows, never past a hole and never twice."""

from collections.abc import Iterator
from itertools import islice

from turnsync.models import TextPart
from turnsync.store.entry import Entry, OpenText
from turnsync.store.log import Log
from turnsync.store.runs import Ticket

_BREAK = "\n\n"


class TextCursor:
    def __init__(self) -> None:
        self._source: object = None
        self._entries: list[Entry] = []
        self._entry = self._part = self._offset = 0
        self._read: list[str] = []
        # Text that was handed out before the transcript was rewritten, and has not been met again yet.
        self._owed = ""

    def finish(self, text: str) -> str:
        """What is still new in the turn's final text."""
        self._restart(None)
        return self._unseen(text)

    def read(self, ticket: Ticket, log: Log) -> str:
        """The text that is new since the last call."""
        if ticket.run is None:
            return ""
        source = (
            log,
            log.revision,
            ticket.run,
            id(ticket.run.entries),
            ticket.prompt or ticket.is_in_anothers_run,
        )
        if source != self._source or not self._entries:
            self._restart(source)
            self._entries, self._entry = ticket.span()
        return self._unseen("".join(self._advance(log)))

    @property
    def text(self) -> str:
        """The whole text so far, as the transcript has it now."""
        self._read = ["".join(self._read)] if self._read else []
        return self._read[0] if self._read else ""

    def _restart(self, source: object) -> None:
        self._source, self._owed = source, self.text + self._owed
        self._read, self._part, self._offset = [], 0, 0

    def _advance(self, log: Log) -> Iterator[str]:
        started = bool(self._read)
        while self._entry < len(self._entries):
            entry = self._entries[self._entry]
            if entry.is_step and not entry.info.summary:
                for part in islice(entry.parts.values(), self._part, None):
                    # Whatever was missed may belong before the next part.
                    if log.stale and not self._offset:
                        return
                    growing = isinstance(part, OpenText) and part.kind is TextPart
                    piece = ""
                    if isinstance(part, TextPart):
                        piece = part.text[self._offset :]
                    elif isinstance(part, OpenText) and growing:
                        piece = part.since(self._offset)
                    if piece:
                        yield _BREAK + piece if started and not self._offset else piece
                        started = True
                        self._offset += len(piece)
                    if growing and not entry.interrupted:
                        return
                    self._part, self._offset = self._part + 1, 0
                if not entry.info.done and not entry.interrupted:
                    return
            self._entry, self._part = self._entry + 1, 0

    def _unseen(self, piece: str) -> str:
        if not piece:
            return ""
        owed = self._owed
        self._read.append(piece)
        if not owed:
            return piece
        if owed.startswith(piece) or piece.startswith(owed):
            self._owed = owed[len(piece) :]
            return piece[len(owed) :]
        # The server discarded text that it had sent. Start its paragraph again.
        self._owed = ""
        agreed = len(self.text) - len(piece) + next(at for at, char in enumerate(piece) if char != owed[at])
        paragraph = self.text.rfind(_BREAK, 0, agreed)
        return self.text[paragraph:] if paragraph >= 0 else _BREAK + self.text
